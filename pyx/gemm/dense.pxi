# The output and the input gradient of a dense layer. It uses FusedKernel (fusion/fused_kernel.pxi) and blocking.pxi.

cdef enum:
    DENSE_ROW_BLOCK = 8 * MICROKERNEL_ROWS


cdef class Dense(FusedKernel):
    """Writes `x` (rows, depth) times `weights`, or their transpose, through an epilogue.

    `packed` may hold that matrix as PackWeights makes it. A block of the matrix stays in the cache while it multiplies
    each row block of x, and the epilogue runs on a row block as soon as it is complete.
    """

    cdef const real* x
    cdef const real* weights
    cdef const real* packed
    cdef bint transposed
    cdef SequenceLengths sequences
    cdef OutputPartitioning partitioning
    cdef PanelLayout panels
    cdef Py_ssize_t depth_block, column_block, row_block
    cdef const Py_ssize_t* unit_offsets
    cdef const Py_ssize_t* row_offsets
    cdef ThreadScratch packing_scratch

    def __init__(self, x, weights, transposed, packed, lengths, epilogue):
        cdef Py_ssize_t rows = len(x)
        cdef Py_ssize_t depth = x.shape[1]
        cdef Py_ssize_t columns = weights.shape[0 if transposed else 1]
        self.panels = get_panel_layout(depth, columns)
        self.sequences = bind_sequence_lengths(self, lengths, rows)
        self.x = bind_input(self, x, rows * depth)
        self.transposed = transposed
        self.weights = bind_input(self, weights if packed is None else None, depth * columns)
        self.packed = bind_input(self, packed, self.panels.size)
        self.flops = 2.0 * rows * columns * depth
        cdef double cost = self.flops / FLOPS_PER_COST_UNIT + x.size + weights.size
        self.partition_work(rows * ceil_div(columns, LANES), cost)
        self.partitioning = partition_output(
            rows, columns, PANEL_WIDTH if self.packed else LANES, rows, self.thread_count
        )
        self.partition_work(self.partitioning.row_partitions * self.partitioning.column_partitions, cost)
        self.bind_epilogue(epilogue, rows, columns)
        self.depth_block = ceil_div(depth, ceil_div(depth, MAX_DEPTH_BLOCK))
        self.column_block = L2_BLOCK_SIZE // self.depth_block // SPARSE_COLUMNS * SPARSE_COLUMNS
        self.column_block = min(self.column_block, self.panels.count * PANEL_WIDTH)
        # Rows that all fit the cache need no prefetching, and as one block they reuse each panel more.
        self.row_block = rows if rows * (depth + columns) <= L2_BLOCK_SIZE * self.thread_count else DENSE_ROW_BLOCK
        self.unit_offsets = bind_offsets(self, build_offset_table((self.depth_block, 1)))
        self.row_offsets = bind_offsets(self, build_offset_table((self.row_block, depth)))
        self.packing_scratch = allocate_thread_scratch(self, 0 if self.packed else self.depth_block * self.column_block)

    cdef void compute_item(
        self, Py_ssize_t item, bint is_first_item, const Epilogue* epilogue, int thread_index
    ) noexcept nogil:
        """Compute one rectangle of the output, one block of the weights at a time."""
        cdef OutputRange output_range = get_output_range(self.partitioning, item)
        cdef Py_ssize_t j, k
        cdef GemmArgs args = create_gemm_args()
        args.a_row_offsets = self.row_offsets
        args.a_depth_offsets = self.unit_offsets
        args.c_stride = self.partitioning.columns
        for j from output_range.left <= j < output_range.right by self.column_block:
            for k from 0 <= k < self.panels.depth by self.depth_block:
                args.columns = min(self.column_block, output_range.right - j)
                args.depth = min(self.depth_block, self.panels.depth - k)
                args.accumulate = k > 0
                self.load_weight_block(
                    &args, k, j, output_range.bottom - output_range.top, get_scratch(self.packing_scratch, thread_index)
                )
                self.multiply_row_blocks(&args, k, j, output_range, epilogue)

    cdef void load_weight_block(
        self, GemmArgs* args, Py_ssize_t k, Py_ssize_t j, Py_ssize_t rows, real* buffer
    ) noexcept nogil:
        """Point args.b at the block of the weights that starts at row `k` and column `j`.

        If necessary, the block is packed into `buffer`. `rows` is the number of rows that it will multiply.
        """
        cdef Py_ssize_t depth = self.panels.depth
        cdef Py_ssize_t columns = self.panels.columns
        cdef Py_ssize_t i
        args.b = buffer
        args.b_stride = self.panels.width
        args.b_panel_stride = args.depth * PANEL_WIDTH
        if self.packed:
            args.b = self.packed + j * depth + k * args.b_stride
            args.b_panel_stride = depth * PANEL_WIDTH
            args.b_end = self.packed + self.panels.size
        elif self.transposed:
            for i from 0 <= i < args.columns by PANEL_WIDTH:
                pack_panel(
                    self.weights + (j + i) * depth + k, depth, True, args.depth, min(PANEL_WIDTH, args.columns - i),
                    buffer + i * args.depth, args.b_stride,
                )
        elif rows <= MICROKERNEL_ROWS and args.columns % LANES == 0:    # it is read only once, so packing would not pay
            args.b = self.weights + k * columns + j
            args.b_stride = columns
            args.b_panel_stride = PANEL_WIDTH
        else:
            pack_rows(self.weights + k * columns + j, columns, args.depth, args, buffer)

    cdef void multiply_row_blocks(
        self, const GemmArgs* block_args, Py_ssize_t k, Py_ssize_t j, OutputRange output_range, const Epilogue* epilogue
    ) noexcept nogil:
        """Multiply the rows of `output_range` by the weight block at (k, j), skipping padded rows.

        After the last depth block, apply the epilogue, to which the skipped rows are zeros.
        """
        cdef GemmArgs args = block_args[0]
        cdef Py_ssize_t row = output_range.top
        cdef Py_ssize_t depth = self.panels.depth
        cdef Py_ssize_t next_row, skipped_row, next_row_count
        cdef PostOps post_ops
        cdef PrefetchQueue queue
        args.prefetch_queue = &queue
        while row < output_range.bottom:
            args.a = self.x + row * depth + k
            args.c = epilogue.values + row * args.c_stride + j
            args.rows = count_consecutive_rows(
                self.sequences, row, min(self.row_block, output_range.bottom - row), padded=False,
                stride=MICROKERNEL_ROWS,
            )
            next_row = row + args.rows
            next_row += count_consecutive_rows(
                self.sequences, next_row, output_range.bottom - next_row, padded=True, stride=1
            )
            queue.count = 0
            next_row_count = min(self.row_block, output_range.bottom - next_row)
            if args.columns == args.c_stride:
                queue_epilogue_prefetch(&queue, epilogue, next_row, next_row_count)
                queue_prefetch(&queue, epilogue.gate_input, next_row * args.c_stride, next_row_count * args.c_stride)
                queue_prefetch(&queue, epilogue.derivatives, next_row * args.c_stride, next_row_count * args.c_stride)
            if args.depth == depth:
                queue_prefetch(&queue, self.x, next_row * depth, next_row_count * depth)
            args.post_ops = NULL
            if k + args.depth == depth and next_row == row + args.rows and fits_post_ops(epilogue):
                post_ops = get_post_ops(epilogue, row, j)
                args.post_ops = &post_ops
            gemm_sparse(&args, MAX_DEPTH_BLOCK)
            if k + args.depth == depth and not args.post_ops:
                for skipped_row in range(args.rows, next_row - row):
                    memset(args.c + skipped_row * args.c_stride, 0, args.columns * sizeof(real))
                apply_epilogue_to_channels(epilogue, args.c - j, row, next_row - row, j, j + args.columns)
            row = next_row
