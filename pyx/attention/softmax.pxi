# The softmax down the columns of a (keys, queries) block with row `stride`, for VECTORS vectors of queries.

cdef inline void softmax_over_keys(
    real* scores, Py_ssize_t key_count, Py_ssize_t stride, vec scale, int VECTORS
) noexcept nogil:
    """Replace `scores` with the softmax of scores * scale."""
    cdef vec maximum[4]
    cdef vec total[4]
    cdef vec weight
    cdef Py_ssize_t offset
    cdef int v
    for v in range(VECTORS):
        maximum[v] = splat(-INFINITY)
        total[v] = splat(0)
    for offset from 0 <= offset < key_count * stride by stride:
        for v in range(VECTORS):
            maximum[v] = vmax(maximum[v], load(scores + offset + v * LANES))
    for offset from 0 <= offset < key_count * stride by stride:
        for v in range(VECTORS):
            weight = vexp_nonpositive((load(scores + offset + v * LANES) - maximum[v]) * scale)
            store(scores + offset + v * LANES, weight)
            total[v] = total[v] + weight
    for v in range(VECTORS):
        total[v] = splat(1) / total[v]
    for offset from 0 <= offset < key_count * stride by stride:
        for v in range(VECTORS):
            store(scores + offset + v * LANES, load(scores + offset + v * LANES) * total[v])


cdef inline void softmax_over_keys_backward(
    const real* weights, real* grads, Py_ssize_t key_count, Py_ssize_t stride, vec scale, int VECTORS
) noexcept nogil:
    """Replace `grads`, the gradient of the attention `weights`, with the gradient of the scores."""
    cdef vec mean[4]
    cdef Py_ssize_t offset, i
    cdef int v
    for v in range(VECTORS):
        mean[v] = splat(0)
    for offset from 0 <= offset < key_count * stride by stride:
        for v in range(VECTORS):
            mean[v] = mean[v] + load(weights + offset + v * LANES) * load(grads + offset + v * LANES)
    for offset from 0 <= offset < key_count * stride by stride:
        for v in range(VECTORS):
            i = offset + v * LANES
            store(grads + i, (load(grads + i) - mean[v]) * load(weights + i) * scale)


cdef inline Py_ssize_t run_softmax(
    real* weights, real* grads, Py_ssize_t query, Py_ssize_t key_count, Py_ssize_t stride, real scale, int VECTORS
) noexcept nogil:
    """Run the softmax or, if `grads` is not NULL, its backward pass from column `query` on.

    Returns the number of columns processed.
    """
    if grads == NULL:
        softmax_over_keys(weights + query, key_count, stride, splat(scale), VECTORS)
    else:
        softmax_over_keys_backward(weights + query, grads + query, key_count, stride, splat(scale), VECTORS)
    return VECTORS * LANES
