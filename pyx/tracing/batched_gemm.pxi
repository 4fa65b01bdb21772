# Matrix products with a different right operand for each index of a batch.

cdef enum:
    GEMM_COLUMN_BLOCK = 4 * PANEL_WIDTH     # the packed block of the right operand stays in the L2 cache


cdef class BatchedGemm(Kernel):
    """Writes `a` (batch, rows, depth) times `b` (batch, depth, columns) to the contiguous `c`.

    `a` may have any strides. `b` must be contiguous along one of its last two axes.
    """

    cdef const real* a
    cdef const real* b
    cdef real* c
    cdef Py_ssize_t rows, depth, columns, column_blocks, a_batch_stride, b_batch_stride, b_stride
    cdef bint is_transposed
    cdef const Py_ssize_t* row_offsets
    cdef const Py_ssize_t* depth_offsets
    cdef ThreadScratch packing_scratch

    def __init__(self, a, b, c):
        cdef Py_ssize_t batch_size, a_row_stride, a_depth_stride, b_depth_stride, b_column_stride
        batch_size, self.rows, self.depth = a.shape
        self.columns = b.shape[2]
        self.a_batch_stride, a_row_stride, a_depth_stride = [stride // a.itemsize for stride in a.strides]
        self.b_batch_stride, b_depth_stride, b_column_stride = [stride // b.itemsize for stride in b.strides]
        if b.shape[:2] != (batch_size, self.depth) or not a.dtype == b.dtype == get_real_dtype():
            raise ValueError(f"cannot multiply {a.shape} of {a.dtype} by {b.shape} of {b.dtype}")
        self.is_transposed = b_column_stride != 1 and self.columns > 1
        if self.is_transposed and b_depth_stride != 1:
            raise ValueError(f"b must be contiguous along one axis, but its strides are {b.strides}")
        self.b_stride = b_column_stride if self.is_transposed else b_depth_stride
        self.arrays += [a, b]
        self.a = <real*><size_t>a.__array_interface__["data"][0]
        self.b = <real*><size_t>b.__array_interface__["data"][0]
        self.c = bind_output(self, c, batch_size * self.rows * self.columns)
        self.row_offsets = bind_offsets(self, build_offset_table((self.rows, a_row_stride)))
        self.depth_offsets = bind_offsets(self, build_offset_table((self.depth, a_depth_stride)))
        self.column_blocks = ceil_div(self.columns, GEMM_COLUMN_BLOCK)
        self.flops = 2.0 * c.size * self.depth
        self.partition_work(batch_size * self.column_blocks, self.flops / FLOPS_PER_COST_UNIT + a.size + b.size)
        self.packing_scratch = allocate_thread_scratch(self, DEPTH_BLOCK * GEMM_COLUMN_BLOCK)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Compute the work items in [begin, end). Each is one block of columns of one product."""
        cdef real* packed = get_scratch(self.packing_scratch, thread_index)
        cdef GemmArgs args = create_gemm_args()
        cdef Py_ssize_t item, index, j, k
        args.a_row_offsets = self.row_offsets
        args.b = packed
        args.b_stride = PANEL_WIDTH
        args.c_stride = self.columns
        args.rows = self.rows
        for item in range(begin, end):
            index = item // self.column_blocks
            j = item % self.column_blocks * GEMM_COLUMN_BLOCK
            args.a = self.a + index * self.a_batch_stride
            args.c = self.c + index * self.rows * self.columns + j
            args.columns = min(<Py_ssize_t>GEMM_COLUMN_BLOCK, self.columns - j)
            for k from 0 <= k < self.depth by DEPTH_BLOCK:
                args.depth = min(<Py_ssize_t>DEPTH_BLOCK, self.depth - k)
                args.a_depth_offsets = self.depth_offsets + k
                args.b_panel_stride = args.depth * PANEL_WIDTH
                args.accumulate = k > 0
                self.pack_block(self.b + index * self.b_batch_stride, k, j, &args, packed)
                gemm(&args)

    cdef void pack_block(
        self, const real* matrix, Py_ssize_t k, Py_ssize_t j, const GemmArgs* args, real* packed
    ) noexcept nogil:
        """Pack the block of `matrix` that starts at row `k` and column `j`."""
        cdef Py_ssize_t i, offset
        for i from 0 <= i < args.columns by PANEL_WIDTH:
            offset = (j + i) * self.b_stride + k if self.is_transposed else k * self.b_stride + j + i
            pack_panel(
                matrix + offset, self.b_stride, self.is_transposed, args.depth,
                min(<Py_ssize_t>PANEL_WIDTH, args.columns - i), packed + i * args.depth, PANEL_WIDTH,
            )
