# The transform of the weights into the Winograd domain, and of their gradient back from it.

cdef enum:
    FILTER_CHUNK = 64   # weights that are transformed at one time
    MAX_POSITIONS = 64  # in a tile of the largest size, 8 by 8


cdef void fill_point_weights(WinogradAxis y, WinogradAxis x, real* weights) noexcept nogil:
    """Write the product of the two axes' Lagrange factors for each position of a tile."""
    cdef int position
    for position in range(y.tile_size * x.tile_size):
        weights[position] = (
            compute_point_weight(y.tile_size, position // x.tile_size)
            * compute_point_weight(x.tile_size, position % x.tile_size)
        )


cdef class GatherRows(Kernel):
    """target[i] = source[row_indices[i]], or zeros for a negative index. It sorts a filter's taps by phase."""

    cdef const real* source
    cdef const Py_ssize_t* rows
    cdef real* target
    cdef Py_ssize_t width

    def __init__(self, source, row_indices, target):
        self.width = source.shape[source.ndim - 1]
        if row_indices.max() * self.width >= source.size:
            raise ValueError("row_indices contains an index past the last row of source")
        self.source = bind_input(self, source, source.size)
        self.rows = bind_offsets(self, row_indices)
        self.target = bind_output(self, target, row_indices.size * self.width)
        self.partition_work(row_indices.size, 2 * target.size)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Copy the rows in [begin, end)."""
        cdef Py_ssize_t width = self.width
        cdef Py_ssize_t i
        for i in range(begin, end):
            if self.rows[i] < 0:
                fill_zeros(self.target + i * width, width)
            else:
                memcpy(self.target + i * width, self.source + self.rows[i] * width, width * sizeof(real))


cdef class WinogradFilterTransform(PackWeights):
    """Transforms `weights` (taps, rows, groups, columns) into `packed` (positions, groups, packed size).

    If `flipped`, the taps are reversed and each matrix is transposed.
    """

    cdef WinogradAxis y, x
    cdef real point_weights[MAX_POSITIONS]
    cdef ThreadScratch tap_scratch
    cdef bint is_nontemporal    # the result would be evicted before it is read, so the stores bypass the cache

    def __init__(self, weights, flipped, y, x, packed):
        self.y = y._asdict()
        self.x = x._asdict()
        self.bind_weights(weights.reshape(y.taps * x.taps, *weights.shape[1:]), flipped)
        self.packed = bind_output(self, packed, y.tile_size * x.tile_size * self.groups * self.panels.size)
        self.partition_work(self.groups * self.panels.count * ceil_div(self.panels.depth, LANES), 2 * packed.size)
        self.is_nontemporal = packed.nbytes > MAX_CACHED_BYTES and <size_t>self.packed % CACHE_LINE_BYTES == 0
        self.tap_scratch = allocate_thread_scratch(self, self.matrix_count * pad_stride(LANES * PANEL_WIDTH))
        fill_point_weights(self.y, self.x, self.point_weights)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Pack every tap of the work items in [begin, end), then transform them vertically and horizontally."""
        cdef real results[2][MAX_POSITIONS * FILTER_CHUNK]
        cdef real* one_axis = results[0]
        cdef real* both_axes = results[1]
        cdef real* taps = get_scratch(self.tap_scratch, thread_index)
        cdef WinogradAxis y = self.y
        cdef WinogradAxis x = self.x
        cdef Py_ssize_t item, i, j, offset, chunk_size, length
        cdef Py_ssize_t stride = pad_stride(LANES * PANEL_WIDTH)
        cdef Py_ssize_t position_stride = self.groups * self.panels.size
        for item in range(begin, end):
            if self.transposed:
                self.pack_item(item, taps + (self.matrix_count - 1) * stride, -stride)
            else:
                self.pack_item(item, taps, stride)
            offset = self.get_item_offset(item, &length)
            for i from 0 <= i < length by FILTER_CHUNK:
                chunk_size = min(FILTER_CHUNK, length - i)
                apply_transforms(
                    FILTER_TRANSFORM,
                    y.tile_size,
                    y.taps,
                    chunk_size,
                    inner=Loop(x.taps, stride, FILTER_CHUNK),
                    outer=create_single_loop(),
                    points=Loop(y.tile_size, x.taps * stride, x.taps * FILTER_CHUNK),
                    source=taps + i,
                    target=one_axis,
                )
                apply_transforms(
                    FILTER_TRANSFORM,
                    x.tile_size,
                    x.taps,
                    chunk_size,
                    inner=Loop(y.tile_size, x.taps * FILTER_CHUNK, x.tile_size * FILTER_CHUNK),
                    outer=create_single_loop(),
                    points=Loop(x.tile_size, FILTER_CHUNK, FILTER_CHUNK),
                    source=one_axis,
                    target=both_axes,
                )
                for j in range(y.tile_size * x.tile_size):
                    self.store_scaled(
                        both_axes + j * FILTER_CHUNK, chunk_size, self.point_weights[j],
                        self.packed + j * position_stride + offset + i,
                    )
        store_fence()

    cdef inline void store_scaled(self, const real* values, Py_ssize_t count, real factor, real* target) noexcept nogil:
        """Write `count` `values` times `factor` to `target`, in whole vectors."""
        cdef Py_ssize_t i
        for i from 0 <= i < count by LANES:
            if self.is_nontemporal:
                store_nontemporal(target + i, load(values + i) * splat(factor))
            else:
                store(target + i, load(values + i) * splat(factor))


cdef void transform_weight_gradient(
    WinogradAxis y, WinogradAxis x, const real* point_weights, const real* sums, Py_ssize_t sums_stride,
    Py_ssize_t length, real* gradient, Py_ssize_t tap_stride,
) noexcept nogil:
    """Apply the adjoint of WinogradFilterTransform: from `length` sums per position to `length` values per tap."""
    cdef real results[2][MAX_POSITIONS * FILTER_CHUNK]
    cdef real* one_axis = results[0]
    cdef real* both_axes = results[1]
    cdef const real* row
    cdef Py_ssize_t start, position, chunk_size, prefetch_end, i
    for start from 0 <= start < length by FILTER_CHUNK:
        chunk_size = min(FILTER_CHUNK, length - start)
        prefetch_end = min(start + 2 * chunk_size, length)
        for position in range(y.tile_size * x.tile_size):
            row = sums + position * sums_stride
            # There are more streams than the hardware prefetcher can track.
            for i from start + chunk_size <= i < prefetch_end by CACHE_LINE_BYTES // sizeof(real):
                prefetch(row + i)
            sum_partials(row + start, 1, 0, chunk_size, point_weights[position], both_axes + position * FILTER_CHUNK)
        apply_transforms(
            OUTPUT_TRANSFORM,
            x.tile_size,
            x.taps,
            chunk_size,
            inner=Loop(y.tile_size, x.tile_size * FILTER_CHUNK, x.taps * FILTER_CHUNK),
            outer=create_single_loop(),
            points=Loop(x.taps, FILTER_CHUNK, FILTER_CHUNK),
            source=both_axes,
            target=one_axis,
        )
        apply_transforms(
            OUTPUT_TRANSFORM,
            y.tile_size,
            y.taps,
            chunk_size,
            inner=Loop(x.taps, FILTER_CHUNK, tap_stride),
            outer=create_single_loop(),
            points=Loop(y.taps, x.taps * FILTER_CHUNK, x.taps * tap_stride),
            source=one_axis,
            target=gradient + start,
        )
