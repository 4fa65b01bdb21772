# Layer norm. It writes through an epilogue, so its gradient fuses with a residual's and with the previous bias's sums.
#
# It processes LANES rows at a time. Each row's sum is first a vector. They are then reduced together, and the
# per-row square root and division are vectorized across the rows.
from simd.vec cimport get_lane_indices, sum_lanes_of_each, to_real, vsqrt

cdef struct RowStatistics:
    # For LANES rows. The mean is origin + mean_offset, where origin is the row's first value, so that a large mean
    # loses no precision.
    real origin[LANES]
    real mean_offset[LANES]
    real inverse_std[LANES]


cdef inline vec load_centered(const real* x, Py_ssize_t remaining, real origin, real mean_offset) noexcept nogil:
    """Load up to `remaining` values of a row, minus its mean. Lanes past the row's end are 0."""
    if remaining >= LANES:
        return load(x) - splat(origin) - splat(mean_offset)
    cdef vec values = load_partial(x, remaining) - splat(origin) - splat(mean_offset)
    return blend(less(to_real(get_lane_indices()), splat(remaining)), values, splat(0))


cdef inline void compute_row_statistics(
    const real* x, Py_ssize_t rows, Py_ssize_t channels, real eps, RowStatistics* statistics
) noexcept nogil:
    """Fill `statistics` for `x` (rows, channels), where rows <= LANES."""
    cdef vec sums[LANES]
    cdef vec total, value
    cdef Py_ssize_t i, c
    for i in range(LANES):
        total = splat(0)
        statistics.origin[i] = x[i * channels] if i < rows else 0
        for c from 0 <= c < (channels if i < rows else 0) by LANES:
            total = total + load_centered(x + i * channels + c, channels - c, statistics.origin[i], 0)
        sums[i] = total
    store(statistics.mean_offset, sum_lanes_of_each(sums) / splat(channels))
    for i in range(LANES):
        total = splat(0)
        for c from 0 <= c < (channels if i < rows else 0) by LANES:
            value = load_centered(x + i * channels + c, channels - c, statistics.origin[i], statistics.mean_offset[i])
            total = total + value * value
        sums[i] = total
    store(statistics.inverse_std, splat(1) / vsqrt(sum_lanes_of_each(sums) / splat(channels) + splat(eps)))


cdef class LayerNorm(FusedKernel):
    """Writes the layer norm of `x` (..., channels) through the epilogue or, given `dy`, the gradient of x.

    In the backward pass the epilogue is optional, and so is the pair of parameter gradients.
    """

    cdef const real* x
    cdef const real* dy
    cdef const real* weight
    cdef const real* bias
    cdef real* weight_grad
    cdef real* bias_grad
    cdef Py_ssize_t rows, channels, rows_per_item
    cdef real eps
    cdef ThreadScratch gradient_scratch     # (2, channels): each thread's partial weight and bias gradients

    def __init__(self, x, dy, epilogue, weight, bias, real eps, weight_grad=None, bias_grad=None):
        self.channels = weight.size
        self.eps = eps
        self.rows = x.size // self.channels
        self.rows_per_item = round_up(max(MIN_COLUMN_ROWS, L1_BLOCK_SIZE // 2 // self.channels), LANES)
        self.x = bind_input(self, x, self.rows * self.channels)
        self.dy = bind_input(self, dy, x.size)
        self.weight = bind_input(self, weight, self.channels)
        self.bias = bind_input(self, bias, self.channels)
        self.weight_grad = bind_output(self, weight_grad, self.channels)
        self.bias_grad = bind_output(self, bias_grad, self.channels)
        self.partition_work(ceil_div(self.rows, self.rows_per_item), 4.0 * x.size)
        self.bind_epilogue(epilogue, self.rows, self.channels)
        self.gradient_scratch = allocate_thread_scratch(self, 2 * get_sums_stride(self.channels))

    cdef void compute_item(
        self, Py_ssize_t item, bint is_first_item, const Epilogue* epilogue, int thread_index
    ) noexcept nogil:
        """Process one block of `rows_per_item` rows."""
        cdef Py_ssize_t begin = item * self.rows_per_item
        cdef Py_ssize_t end = min(begin + self.rows_per_item, self.rows)
        cdef Py_ssize_t row, rows
        cdef RowStatistics statistics
        if is_first_item:
            memset(get_scratch(self.gradient_scratch, thread_index), 0, self.gradient_scratch.size * sizeof(real))
        for row from begin <= row < end by LANES:
            rows = min(<Py_ssize_t>LANES, end - row)
            compute_row_statistics(self.x + row * self.channels, rows, self.channels, self.eps, &statistics)
            if self.dy:
                self.backward(
                    row * self.channels, rows, &statistics, epilogue.values,
                    get_scratch(self.gradient_scratch, thread_index),
                )
            else:
                self.forward(row * self.channels, rows, &statistics, epilogue.values)
        if epilogue.values:
            apply_epilogue(epilogue, begin, end - begin)

    cdef void forward(
        self, Py_ssize_t offset, Py_ssize_t rows, const RowStatistics* statistics, real* y
    ) noexcept nogil:
        """Write the output of up to LANES `rows`, which start at `offset` in both x and `y`."""
        cdef const real* x = self.x
        cdef const real* weight = self.weight
        cdef const real* bias = self.bias
        cdef Py_ssize_t channels = self.channels
        cdef Py_ssize_t i, c, remaining
        cdef real origin, mean_offset
        cdef vec inverse_std, normalized
        for i in range(rows):
            origin = statistics.origin[i]
            mean_offset = statistics.mean_offset[i]
            inverse_std = splat(statistics.inverse_std[i])
            for c from 0 <= c < channels by LANES:
                remaining = channels - c
                normalized = load_centered(x + offset + c, remaining, origin, mean_offset) * inverse_std
                store_partial(
                    y + offset + c,
                    normalized * load_partial(weight + c, remaining) + load_partial(bias + c, remaining), remaining,
                )
            offset += channels

    cdef void backward(
        self, Py_ssize_t offset, Py_ssize_t rows, const RowStatistics* statistics, real* dx, real* sums
    ) noexcept nogil:
        """Write the gradient of up to LANES `rows` to `dx`, if not NULL, and add the parameter gradients to `sums`.

        With g = dy * weight, dx = (g - mean(g) - normalized * mean(g * normalized)) * inverse_std.
        """
        cdef const real* x = self.x + offset
        cdef const real* dy = self.dy + offset
        cdef Py_ssize_t channels = self.channels
        cdef Py_ssize_t sums_stride = get_sums_stride(channels)
        cdef Py_ssize_t i, c, remaining, index
        cdef vec grad_sums[LANES]
        cdef vec projection_sums[LANES]
        cdef real grad_mean[LANES]
        cdef real projection_mean[LANES]
        cdef vec total, projection, weight, normalized, gradient
        for i in range(LANES):
            total = projection = splat(0)
            for c from 0 <= c < (channels if i < rows else 0) by LANES:
                remaining = channels - c
                index = i * channels + c
                gradient = load_partial(dy + index, remaining) * load_partial(self.weight + c, remaining)
                total = total + gradient
                projection = (
                    projection
                    + gradient * load_centered(x + index, remaining, statistics.origin[i], statistics.mean_offset[i])
                )
            grad_sums[i] = total
            projection_sums[i] = projection
        store(grad_mean, sum_lanes_of_each(grad_sums) / splat(channels))
        store(projection_mean, sum_lanes_of_each(projection_sums) / splat(channels) * load(statistics.inverse_std))
        for c from 0 <= c < channels by LANES:
            remaining = channels - c
            total = splat(0)
            projection = splat(0)
            weight = load_partial(self.weight + c, remaining)
            for i in range(rows):
                index = i * channels + c
                normalized = (
                    load_centered(x + index, remaining, statistics.origin[i], statistics.mean_offset[i])
                    * splat(statistics.inverse_std[i])
                )
                gradient = load_partial(dy + index, remaining)
                total = total + gradient
                projection = projection + gradient * normalized
                if dx:
                    gradient = gradient * weight - splat(grad_mean[i]) - normalized * splat(projection_mean[i])
                    store_partial(dx + offset + index, gradient * splat(statistics.inverse_std[i]), remaining)
            store(sums + c, load(sums + c) + projection)
            store(sums + sums_stride + c, load(sums + sums_stride + c) + total)

    cdef void reduce_partials(self) noexcept nogil:
        """Sum the threads' weight and bias gradients, in a fixed order."""
        cdef Py_ssize_t c
        cdef int thread_index
        FusedKernel.reduce_partials(self)
        for c in range(self.channels if self.weight_grad and self.bias_grad else 0):
            self.weight_grad[c] = self.bias_grad[c] = 0
            for thread_index in range(self.thread_count):
                self.weight_grad[c] += get_scratch(self.gradient_scratch, thread_index)[c]
                self.bias_grad[c] += (
                    get_scratch(self.gradient_scratch, thread_index)[get_sums_stride(self.channels) + c]
                )
