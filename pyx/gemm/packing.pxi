# Kernels that pack weights for the GEMM microkernel, and that sum per-thread partial gradients.

cdef class Transpose(Kernel):
    """Copies `source` (N, rows, columns) to `target` (N, columns, rows)."""

    cdef const real* source
    cdef real* target
    cdef Py_ssize_t rows, columns

    def __init__(self, source, target):
        samples, self.rows, self.columns = source.shape
        self.source = bind_input(self, source, source.size)
        self.target = bind_output(self, target, source.size)
        self.partition_work(samples, 2 * source.size)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Transpose the matrices in [begin, end)."""
        cdef Py_ssize_t i, offset
        for i in range(begin, end):
            offset = i * self.rows * self.columns
            pack_panel(
                self.source + offset, self.columns, True, self.columns, self.rows, self.target + offset, self.rows
            )


cdef Py_ssize_t choose_panel_partitions(
    Py_ssize_t thread_count, PanelLayout layout, Py_ssize_t max_count
) noexcept nogil:
    """Return the largest partition count, up to `max_count`, that divides both the threads and the panels."""
    cdef Py_ssize_t partition_count = max(1, min(max_count, thread_count, layout.count))
    while thread_count % partition_count or layout.count % partition_count:
        partition_count -= 1
    return partition_count


cdef inline Span get_partition_columns(
    Py_ssize_t columns, Py_ssize_t partition, Py_ssize_t partition_count
) noexcept nogil:
    """Return the columns of one of `partition_count` partitions, each of which has whole panels."""
    cdef Py_ssize_t size = ceil_div(columns, PANEL_WIDTH) // partition_count * PANEL_WIDTH
    return Span(partition * size, min(columns, (partition + 1) * size))


def get_packed_size(depth, columns):
    """Return the number of values in a packed (depth, columns) matrix."""
    return get_panel_layout(depth, columns).size


cdef class PackWeights(Kernel):
    """Packs `weights` (matrices, rows, groups, columns), or their transposes, into (matrices, groups, packed size).

    A work item is up to LANES rows of one panel of one group, in every matrix.
    """

    cdef const real* weights
    cdef real* packed
    cdef PanelLayout panels
    cdef Py_ssize_t matrix_count, rows, groups, columns
    cdef bint transposed

    def __init__(self, weights, transposed, packed):
        self.bind_weights(weights, transposed)
        self.packed = bind_output(self, packed, self.matrix_count * self.groups * self.panels.size)
        self.partition_work(self.groups * self.panels.count * ceil_div(self.panels.depth, LANES), 2 * weights.size)

    cdef void bind_weights(self, weights, bint transposed) except *:
        """Bind `weights` (matrices, rows, groups, columns), and derive the panel layout."""
        self.matrix_count, self.rows, self.groups, self.columns = weights.shape
        self.weights = bind_input(self, weights, weights.size)
        self.transposed = transposed
        self.panels = (
            get_panel_layout(self.columns, self.rows) if transposed else get_panel_layout(self.rows, self.columns)
        )

    cdef Py_ssize_t get_item_offset(self, Py_ssize_t item, Py_ssize_t* size) noexcept nogil:
        """Return the offset of work item `item` within one packed matrix, and write its value count to `size`."""
        cdef Py_ssize_t row_block_count = ceil_div(self.panels.depth, LANES)
        cdef Py_ssize_t k = item % row_block_count * LANES
        size[0] = min(LANES, self.panels.depth - k) * self.panels.width
        return (item // row_block_count * self.panels.depth + k) * self.panels.width

    cdef void pack_item(self, Py_ssize_t item, real* target, Py_ssize_t to_stride) noexcept nogil:
        """Pack work item `item` of every matrix to `target`, with `target_stride` values between matrices."""
        cdef Py_ssize_t row_block_count = ceil_div(self.panels.depth, LANES)
        cdef Py_ssize_t stride = self.groups * self.columns
        cdef Py_ssize_t k = item % row_block_count * LANES
        cdef Py_ssize_t j = item // row_block_count % self.panels.count * PANEL_WIDTH
        cdef Py_ssize_t group = item // row_block_count // self.panels.count
        cdef Py_ssize_t row, column, _
        cdef Py_ssize_t depth = min(LANES, self.panels.depth - k)
        cdef Py_ssize_t columns = min(PANEL_WIDTH, self.panels.columns - j)
        cdef const real* start = self.weights + group * self.columns
        start += j * stride + k if self.transposed else k * stride + j
        for _ in range(self.matrix_count):
            pack_panel(start, stride, self.transposed, depth, columns, target, self.panels.width)
            # The next work item spans more rows than the hardware prefetcher can track.
            if self.transposed and k + 2 * LANES < self.panels.depth:
                for row in range(columns):
                    prefetch(start + row * stride + 2 * LANES)
            elif not self.transposed:
                for row in range(LANES, min(2 * LANES, self.panels.depth - k)):
                    for column from 0 <= column < columns by CACHE_LINE_BYTES // sizeof(real):
                        prefetch(start + row * stride + column)
            start += self.rows * stride
            target += to_stride

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Pack the work items in [begin, end)."""
        cdef Py_ssize_t item, size
        for item in range(begin, end):
            self.pack_item(item, self.packed + self.get_item_offset(item, &size), self.groups * self.panels.size)


cdef enum:
    SUM_CHUNK_SIZE = 2048


cdef class SumPartials(Kernel):
    """Sums `partials` (count, total.size) over its first axis into `total`."""

    cdef const real* partials
    cdef real* total
    cdef Py_ssize_t count, size

    def __init__(self, partials, total):
        self.count = len(partials)
        self.size = total.size
        self.partials = bind_input(self, partials, self.count * self.size)
        self.total = bind_output(self, total, self.size)
        self.partition_work(ceil_div(self.size, LANES), (self.count + 1) * self.size)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Sum the vectors in [begin, end)."""
        # One chunk of one row at a time: many rows at once, a power of two apart, would evict each other from the
        # cache.
        cdef Py_ssize_t stop = min(end * LANES, self.size)
        cdef Py_ssize_t start, index, size
        for start from begin * LANES <= start < stop by SUM_CHUNK_SIZE:
            size = min(SUM_CHUNK_SIZE, stop - start)
            memcpy(self.total + start, self.partials + start, size * sizeof(real))
            for index in range(1, self.count):
                copy_or_accumulate(self.total + start, <real*>self.partials + index * self.size + start, size, True)
