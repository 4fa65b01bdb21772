# The integer product of a dense layer or a convolution. It uses blocking.pxi and conv/row_blocks.pxi.
from gemm.integer_microkernel cimport INTEGER_TILE_ROWS, QuantizedRows, multiply_tile, skip_rows
from gemm.quantization cimport (
    BLOCK_WORDS, INTEGER_PANEL_WIDTH, PACKED_BLOCK_SIZE, get_block_depth, quantize_blocks, quantize_weight_rows,
)

cdef enum:
    INTEGER_BLOCK_WORDS = 32768     # of each operand, which stay in the L2 cache beside the next block of weights
    MIN_INTEGER_ROW_BLOCK = 4 * INTEGER_TILE_ROWS
    MAX_INTEGER_ROW_BLOCK = 24 * INTEGER_TILE_ROWS


def get_quantized_shape(Py_ssize_t depth, Py_ssize_t columns, int bits):
    """Return the shape of a (depth, columns) matrix once QuantizeWeights has packed it."""
    if bits not in (8, 16) or sizeof(real) != 4:
        raise ValueError(f"integer products need float32 and 8 or 16 bits, not {get_real_dtype()} and {bits}")
    return ceil_div(columns, INTEGER_PANEL_WIDTH), ceil_div(depth, get_block_depth(bits)), PACKED_BLOCK_SIZE


cdef class QuantizeWeights(Kernel):
    """Quantizes `weights` (depth, columns) to `bits` bits, into `packed`, int32 of `get_quantized_shape`."""

    cdef const real* weights
    cdef integer* packed
    cdef Py_ssize_t depth, columns
    cdef int bits

    def __init__(self, weights, bits, packed):
        self.depth, self.columns = weights.shape
        self.bits = bits
        panel_count, block_count, _ = get_quantized_shape(self.depth, self.columns, bits)
        self.weights = bind_input(self, weights, weights.size)
        self.packed = <integer*>self.bind_array(packed, "int32", panel_count * block_count * PACKED_BLOCK_SIZE, True)
        self.partition_work(block_count, 2 * weights.size)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Quantize the blocks [begin, end) of every column."""
        cdef Py_ssize_t block
        for block in range(begin, end):
            if self.bits == 8:
                quantize_weight_rows(self.weights, self.columns, self.depth, self.columns, block, self.packed, 8)
            else:
                quantize_weight_rows(self.weights, self.columns, self.depth, self.columns, block, self.packed, 16)


cdef class IntegerProduct(FusedKernel):
    """Writes the prologue `x` (rows, depth) times the `packed` matrix of QuantizeWeights through an epilogue.

    With a `window`, x is a batch of evaluated images, and its im2col matrix takes its place. Each row block is
    quantized once, and then multiplies one block of the weights' columns at a time.
    """

    cdef Prologue x
    cdef Window window
    cdef bint has_window
    cdef const integer* packed
    cdef int bits
    cdef SequenceLengths sequences
    cdef OutputPartitioning partitioning
    cdef Py_ssize_t depth, block_count, row_block, column_block
    cdef ThreadScratch input_scratch, word_scratch, scale_scratch

    def __init__(self, x, window, Py_ssize_t depth, Py_ssize_t columns, packed, bits, lengths, epilogue):
        cdef Py_ssize_t rows = epilogue.values.size // columns
        cdef Py_ssize_t channels = x.values.shape[x.values.ndim - 1]
        cdef Py_ssize_t pixels = rows * depth // channels
        self.depth = depth
        self.bits = bits
        panel_count, self.block_count, _ = get_quantized_shape(depth, columns, bits)
        self.packed = <integer*>self.bind_array(
            packed, "int32", panel_count * self.block_count * PACKED_BLOCK_SIZE, False
        )
        self.has_window = window is not None
        if self.has_window:
            self.window = window._asdict()
            pixels = len(x.values) * window.height * window.width
            matrix_shape = len(x.values) * window.out_height * window.out_width, window.filter_y * window.filter_x
            if not x.is_identity or channels != window.channels or (rows, depth / <double>channels) != matrix_shape:
                raise ValueError(f"{window} does not give {rows} rows of {depth} values from {x.values.shape}")
        elif depth % channels:
            raise ValueError(f"rows of {depth} values cannot hold pixels of {channels} channels")
        self.x = bind_prologue(self, x, pixels, channels)
        self.sequences = bind_sequence_lengths(self, lengths, rows)
        self.flops = 2.0 * rows * columns * depth
        cdef double cost = self.flops / FLOPS_PER_COST_UNIT * self.bits / 32 + rows * depth + packed.size
        self.partition_work(rows * panel_count, cost)
        self.partitioning = partition_output(rows, columns, INTEGER_PANEL_WIDTH, rows, self.thread_count)
        self.partition_work(self.partitioning.row_partitions * self.partitioning.column_partitions, cost)
        self.bind_epilogue(epilogue, rows, columns)
        cdef Py_ssize_t cached_count = ceil_div(INTEGER_BLOCK_WORDS, self.block_count * BLOCK_WORDS)
        self.row_block = round_up(clamp(cached_count, MIN_INTEGER_ROW_BLOCK, MAX_INTEGER_ROW_BLOCK), INTEGER_TILE_ROWS)
        self.column_block = round_up(ceil_div(columns, ceil_div(columns, cached_count)), INTEGER_PANEL_WIDTH)
        self.input_scratch = allocate_thread_scratch(self, LANES * self.block_count * get_block_depth(bits))
        self.word_scratch = allocate_thread_scratch(self, self.row_block * self.block_count * BLOCK_WORDS)
        self.scale_scratch = allocate_thread_scratch(self, self.row_block * self.block_count)

    cdef void compute_item(
        self, Py_ssize_t item, bint is_first_item, const Epilogue* epilogue, int thread_index
    ) noexcept nogil:
        """Compute one rectangle of the output."""
        cdef OutputRange output_range = get_output_range(self.partitioning, item)
        cdef OutputRange block = output_range
        cdef Py_ssize_t row, count, next_left
        cdef PrefetchQueue queue
        cdef QuantizedRows quantized = QuantizedRows(
            <integer*>get_scratch(self.word_scratch, thread_index), get_scratch(self.scale_scratch, thread_index),
            self.block_count,
        )
        while block.top < output_range.bottom:
            block.bottom = min(block.top + self.row_block, output_range.bottom)
            row = block.top
            while row < block.bottom:
                count = min(<Py_ssize_t>LANES, block.bottom - row)
                count = count_consecutive_rows(self.sequences, row, count, padded=False, stride=1)
                self.quantize_rows(row, count, skip_rows(quantized, row - block.top), thread_index)
                row += max(count, 1)
            block.left = output_range.left
            while block.left < output_range.right:
                block.right = min(block.left + self.column_block, output_range.right)
                next_left = block.right if block.right < output_range.right else output_range.left
                queue.count = 0
                queue_prefetch(
                    &queue, <real*>self.get_panel(next_left), 0,
                    self.get_panel(min(next_left + self.column_block, output_range.right)) - self.get_panel(next_left),
                )
                self.multiply_block(quantized, block, epilogue, &queue)
                block.left = block.right
            block.top = block.bottom

    cdef const integer* get_panel(self, Py_ssize_t column) noexcept nogil:
        """Return the packed weights from `column` on."""
        return self.packed + ceil_div(column, INTEGER_PANEL_WIDTH) * self.block_count * PACKED_BLOCK_SIZE

    cdef void quantize_rows(
        self, Py_ssize_t row, Py_ssize_t count, QuantizedRows target, int thread_index
    ) noexcept nogil:
        """Quantize `count` rows, at most LANES, from `row` on."""
        cdef Py_ssize_t stride = self.block_count * get_block_depth(self.bits)
        cdef real* buffer = get_scratch(self.input_scratch, thread_index)
        cdef const real* values = buffer
        cdef Py_ssize_t i
        if stride == self.depth and is_identity(&self.x) and not self.has_window:
            values = self.x.values + row * stride
        else:
            for i in range(count):
                self.read_row(row + i, buffer + i * stride)
                fill_zeros(buffer + i * stride + self.depth, stride - self.depth)
        if self.bits == 8:
            quantize_blocks(values, count * self.block_count, target.words, target.scales, 8)
        else:
            quantize_blocks(values, count * self.block_count, target.words, target.scales, 16)

    cdef void read_row(self, Py_ssize_t row, real* target) noexcept nogil:
        """Evaluate one row of the left operand into `target`."""
        cdef const Window* window = &self.window
        cdef Py_ssize_t pixel_count = self.depth // self.x.channels
        if not self.has_window:
            apply_prologue(&self.x, row * pixel_count, pixel_count, target, self.x.channels)
            return
        cdef Py_ssize_t sample = row // (window.out_height * window.out_width)
        cdef Py_ssize_t pixel = row % (window.out_height * window.out_width)
        cdef const real* image = self.x.values + sample * window.height * window.width * window.channels
        im2col_rows(window, image, target, pixel, pixel + 1)

    cdef void multiply_block(
        self, QuantizedRows quantized, OutputRange block, const Epilogue* epilogue, PrefetchQueue* queue
    ) noexcept nogil:
        """Compute the rectangle `block` from its `quantized` rows, and write zeros to its padded rows."""
        cdef Py_ssize_t columns = epilogue.channels
        cdef Py_ssize_t row = block.top
        cdef Py_ssize_t count
        cdef Py_ssize_t line_count = ceil_div(
            self.block_count * PACKED_BLOCK_SIZE * sizeof(integer) // CACHE_LINE_BYTES,
            ceil_div(block.bottom - block.top, INTEGER_TILE_ROWS),
        )
        while row < block.bottom:
            count = min(<Py_ssize_t>INTEGER_TILE_ROWS, block.bottom - row)
            count = count_consecutive_rows(self.sequences, row, count, padded=False, stride=1)
            if count:
                self.multiply_rows(
                    skip_rows(quantized, row - block.top),
                    OutputRange(row, row + count, block.left, block.right), epilogue, queue, line_count,
                )
            else:
                fill_zeros(epilogue.values + row * columns + block.left, block.right - block.left)
                if epilogue.derivatives:
                    fill_zeros(epilogue.derivatives + row * columns + block.left, block.right - block.left)
            row += max(count, 1)

    cdef void multiply_rows(
        self, QuantizedRows a, OutputRange tile, const Epilogue* epilogue, PrefetchQueue* queue, Py_ssize_t line_count
    ) noexcept nogil:
        """Compute a `tile` of up to INTEGER_TILE_ROWS rows. Each panel prefetches `line_count` lines of `queue`."""
        cdef real* output = epilogue.values + tile.top * epilogue.channels
        cdef Py_ssize_t row, column
        cdef PostOps post_ops
        cdef GemmArgs args = create_gemm_args()
        args.rows = tile.bottom - tile.top
        args.c_stride = epilogue.channels
        args.post_ops = &post_ops if fits_post_ops(epilogue) else NULL
        for column from tile.left <= column < tile.right by INTEGER_PANEL_WIDTH:
            args.c = output + column
            args.columns = tile.right - column
            post_ops = get_post_ops(epilogue, tile.top, column)
            issue_prefetches(queue, line_count)
            for row in range(args.rows):
                prefetch_l1(args.c + row * args.c_stride)
                if post_ops.addend:
                    prefetch_l1(post_ops.addend + row * args.c_stride)
            if self.bits == 8:
                multiply_tile(a, self.get_panel(column), &args, 8)
            else:
                multiply_tile(a, self.get_panel(column), &args, 16)
        if not args.post_ops:
            apply_epilogue_to_channels(epilogue, output, tile.top, args.rows, tile.left, tile.right)
