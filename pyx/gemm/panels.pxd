# Packing of the GEMM's right operand into panels of PANEL_WIDTH columns, which the microkernel reads sequentially.
from gemm.microkernel cimport PANEL_WIDTH, GemmArgs
from simd.vec cimport LANES, ceil_div, load_partial, real, round_up, splat, store, store_partial, transpose, vec

cdef struct PanelLayout:
    # A packed (depth, columns) matrix is (count, depth, width), with `size` values in total.
    Py_ssize_t depth, columns, width, count, size


cdef inline PanelLayout get_panel_layout(Py_ssize_t depth, Py_ssize_t columns) noexcept nogil:
    """Return the layout of a packed (depth, columns) matrix."""
    cdef Py_ssize_t width = min(PANEL_WIDTH, round_up(columns, LANES))
    cdef Py_ssize_t count = ceil_div(columns, PANEL_WIDTH)
    return PanelLayout(depth, columns, width, count, count * depth * width)


cdef inline void set_packed_operand(GemmArgs* args, PanelLayout layout) noexcept nogil:
    """Set the sizes and strides in `args` for a right operand that is packed in `layout`."""
    args.b_stride = layout.width
    args.b_panel_stride = layout.depth * layout.width
    args.depth = layout.depth
    args.columns = layout.columns


cdef inline void pack_panel(
    const real* matrix, Py_ssize_t stride, bint transposed, Py_ssize_t depth, Py_ssize_t columns, real* target,
    Py_ssize_t to_stride,
) noexcept nogil:
    """Copy a (depth, columns) block: target[k][j] = matrix[k][j], or matrix[j][k] if `transposed`.

    `stride` and `target_stride` are the row strides. Each target row is padded with zeros to a whole vector.
    """
    cdef vec block[LANES]
    cdef Py_ssize_t k, j, i
    if not transposed:
        for k in range(depth):
            for j from 0 <= j < columns by LANES:
                store(target + k * to_stride + j, load_partial(matrix + k * stride + j, columns - j))
        return
    for j from 0 <= j < columns by LANES:
        for k from 0 <= k < depth by LANES:
            for i in range(LANES):
                block[i] = load_partial(matrix + (j + i) * stride + k, depth - k) if j + i < columns else splat(0)
            transpose(block)
            for i in range(LANES):
                if k + i < depth:
                    store_partial(target + (k + i) * to_stride + j, block[i], to_stride - j)


cdef inline Py_ssize_t pad_stride(Py_ssize_t size) noexcept nogil:
    """Round `size` up to an odd number of cache lines, so that rows with this stride use all cache sets."""
    return (ceil_div(size, 16) | 1) * 16


cdef inline void sum_partials(
    const real* partials, Py_ssize_t count, Py_ssize_t stride, Py_ssize_t size, real factor, real* target
) noexcept nogil:
    """Write `factor` times the sum of `count` arrays of `size` values, `stride` apart, in a fixed order."""
    cdef Py_ssize_t i, index
    cdef vec total
    for i from 0 <= i < size by LANES:
        total = load_partial(partials + i, size - i)
        for index in range(1, count):
            total = total + load_partial(partials + index * stride + i, size - i)
        store_partial(target + i, total * splat(factor), size - i)
