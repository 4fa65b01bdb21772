# The weight gradient of a dense layer. It uses blocking.pxi.

cdef enum:
    # Both operands are packed, in blocks so shallow that a panel of dy and the cache lines of x that multiply it fit
    # the L1 cache together.
    GRADIENT_DEPTH_BLOCK = 64
    GRADIENT_ROW_BLOCK = 512


cdef class DenseWeightGradient(Kernel):
    """Fills each matrix of `partials` (copies, inputs, outputs) with x.T @ dy over an equal range of the rows.

    If `splits_rows`, the threads that share a matrix partition its rows, however many columns it has.
    """

    cdef const real* x
    cdef const real* dy
    cdef real* partials
    cdef SequenceLengths sequences
    cdef OutputPartitioning partitioning
    cdef Py_ssize_t rows, copy_count, depth_block, column_block, x_stride
    cdef const Py_ssize_t* unit_offsets
    cdef const Py_ssize_t* row_offsets
    cdef ThreadScratch x_scratch, dy_scratch

    def __init__(self, x, dy, lengths, partials, splits_rows):
        cdef Py_ssize_t inputs, outputs
        self.copy_count, inputs, outputs = partials.shape
        self.rows = len(x)
        self.sequences = bind_sequence_lengths(self, lengths, len(x))
        self.x = bind_input(self, x, self.rows * inputs)
        self.dy = bind_input(self, dy, self.rows * outputs)
        self.partials = bind_output(self, partials, partials.size)
        self.flops = 2.0 * self.rows * inputs * outputs
        cdef double cost = self.flops / FLOPS_PER_COST_UNIT + x.size + dy.size
        self.partition_work(self.copy_count * inputs * ceil_div(outputs, LANES), cost)
        self.partitioning = partition_output(
            inputs, outputs, LANES, GRADIENT_ROW_BLOCK, ceil_div(self.thread_count, self.copy_count), splits_rows
        )
        self.partition_work(
            self.copy_count * self.partitioning.row_partitions * self.partitioning.column_partitions, cost
        )
        self.depth_block = self.rows if self.rows <= 2 * GRADIENT_DEPTH_BLOCK else GRADIENT_DEPTH_BLOCK
        self.column_block = min(L2_BLOCK_SIZE // GRADIENT_DEPTH_BLOCK, round_up(outputs, PANEL_WIDTH))
        self.x_stride = pad_stride(ceil_div(inputs, self.partitioning.row_partitions))
        self.unit_offsets = bind_offsets(self, build_offset_table((self.x_stride, 1)))
        self.row_offsets = bind_offsets(self, build_offset_table((self.depth_block, self.x_stride)))
        self.x_scratch = allocate_thread_scratch(self, self.depth_block * self.x_stride)
        self.dy_scratch = allocate_thread_scratch(self, self.depth_block * self.column_block)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Compute the work items in [begin, end). Each is one rectangle of one copy."""
        cdef Py_ssize_t items_per_copy = self.partitioning.row_partitions * self.partitioning.column_partitions
        cdef Py_ssize_t item, j
        cdef OutputRange output_range
        for item in range(begin, end):
            output_range = get_output_range(self.partitioning, item % items_per_copy)
            for j from output_range.left <= j < output_range.right by self.column_block:
                self.compute_column_block(item // items_per_copy, output_range, j, thread_index)

    cdef void compute_column_block(
        self, Py_ssize_t copy_index, OutputRange output_range, Py_ssize_t j, int thread_index
    ) noexcept nogil:
        """Compute the block of `output_range` that starts at column `j`, packing only the unpadded rows of x and dy."""
        cdef Py_ssize_t row = copy_index * self.rows // self.copy_count
        cdef Py_ssize_t end = (copy_index + 1) * self.rows // self.copy_count
        cdef Py_ssize_t count
        cdef Py_ssize_t inputs = self.partitioning.rows
        cdef Py_ssize_t outputs = self.partitioning.columns
        cdef Py_ssize_t x_stride = self.x_stride
        cdef real* x_block = get_scratch(self.x_scratch, thread_index)
        cdef real* dy_block = get_scratch(self.dy_scratch, thread_index)
        cdef PrefetchQueue queue
        cdef GemmArgs args = GemmArgs(
            a=x_block,
            a_row_offsets=self.unit_offsets,
            a_depth_offsets=self.row_offsets,
            b=dy_block,
            b_stride=min(PANEL_WIDTH, round_up(outputs, LANES)),
            b_panel_stride=self.depth_block * PANEL_WIDTH,
            c=self.partials + (copy_index * inputs + output_range.top) * outputs + j,
            c_stride=outputs,
            rows=output_range.bottom - output_range.top,
            columns=min(self.column_block, output_range.right - j),
            depth=0,
            accumulate=False,
            prefetch_c=inputs * outputs > L2_BLOCK_SIZE * self.thread_count,
            prefetch_queue=&queue,
            b_end=NULL,
            b_next_offset=0,
            post_ops=NULL,
        )
        while row < end or not args.accumulate:
            args.depth = 0
            while row < end and args.depth < self.depth_block:
                count = count_consecutive_rows(
                    self.sequences, row, min(self.depth_block - args.depth, end - row), padded=False, stride=1
                )
                pack_panel(
                    self.x + row * inputs + output_range.top, inputs, False, count,
                    output_range.bottom - output_range.top, x_block + args.depth * x_stride, x_stride,
                )
                pack_rows(self.dy + row * outputs + j, outputs, count, &args, dy_block + args.depth * args.b_stride)
                args.depth += count
                row += (
                    count
                    + count_consecutive_rows(self.sequences, row + count, end - row - count, padded=True, stride=1)
                )
            queue.count = 0
            count = min(self.depth_block, end - row)
            queue_prefetch(&queue, self.x if 2 * args.rows >= inputs else NULL, row * inputs, count * inputs)
            queue_prefetch(&queue, self.dy if 2 * args.columns >= outputs else NULL, row * outputs, count * outputs)
            gemm_sparse(&args, MAX_DEPTH_BLOCK)
            args.accumulate = True
