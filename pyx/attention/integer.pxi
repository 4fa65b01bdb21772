# Attention with both of its products in int8. It extends AttentionForward.
from gemm.integer_microkernel cimport INTEGER_TILE_ROWS, QuantizedRows, multiply_tile, skip_rows
from gemm.microkernel cimport create_gemm_args
from gemm.quantization cimport (
    BLOCK_WORDS, INTEGER_PANEL_WIDTH, PACKED_BLOCK_SIZE, quantize_blocks, quantize_weight_rows,
)
from simd.vec cimport ceil_div, integer

cdef enum:
    INT8_BLOCK_DEPTH = 4 * BLOCK_WORDS
    MIN_INTEGER_LENGTH = 96     # with fewer keys or queries, quantizing costs more than it saves

integer_head_multiple = INT8_BLOCK_DEPTH


cdef class IntegerAttentionForward(AttentionForward):
    """The keys and the transposed values are the microkernel's rows, and a block of queries gives its columns.

    A causal mask is not supported, since later keys would change the scales of earlier ones.
    """

    cdef ThreadScratch word_scratch, scale_scratch, packed_scratch
    cdef Py_ssize_t head_block_count    # of the keys of one head, and at most of its values

    def __init__(self, queries, keys, options, out):
        AttentionForward.__init__(self, queries, keys, options, out)
        if self.causal or self.head_size % INT8_BLOCK_DEPTH or sizeof(real) != 4:
            raise ValueError(f"int8 needs float32, no causal mask and heads of a multiple of 64 channels: {options}")
        cdef Py_ssize_t key_blocks = ceil_div(self.key_length, INT8_BLOCK_DEPTH)
        self.head_block_count = key_blocks * self.head_size
        self.word_scratch = allocate_thread_scratch(self, 2 * self.head_block_count * BLOCK_WORDS)
        self.scale_scratch = allocate_thread_scratch(self, 2 * self.head_block_count)
        cdef Py_ssize_t panel_size = max(key_blocks, self.head_size // INT8_BLOCK_DEPTH) * PACKED_BLOCK_SIZE
        self.packed_scratch = allocate_thread_scratch(self, panel_size)
        self.key_scratch = allocate_thread_scratch(self, self.head_block_count * INT8_BLOCK_DEPTH)

    cdef QuantizedRows get_quantized_rows(self, bint are_values, Py_ssize_t depth, int thread_index) noexcept nogil:
        """Return this thread's quantized keys or transposed values, whose rows have `depth` values."""
        cdef Py_ssize_t first_block = are_values * self.head_block_count
        return QuantizedRows(
            <integer*>get_scratch(self.word_scratch, thread_index) + first_block * BLOCK_WORDS,
            get_scratch(self.scale_scratch, thread_index) + first_block,
            ceil_div(depth, INT8_BLOCK_DEPTH),
        )

    cdef Head load_head(self, Py_ssize_t item, PrefetchQueue* queue, int thread_index) noexcept nogil:
        """Return the Head of work item `item`, and quantize its keys and values if it is long."""
        cdef Head head = AttentionKernel.load_head(self, item, queue, thread_index)
        if is_short_head(&head):
            return head
        cdef Py_ssize_t size = self.head_size
        cdef Py_ssize_t padded_length = round_up(head.key_length, INT8_BLOCK_DEPTH)
        cdef QuantizedRows keys = self.get_quantized_rows(False, size, thread_index)
        cdef QuantizedRows values = self.get_quantized_rows(True, head.key_length, thread_index)
        # The softmax ignores the keys' mean, which would take up much of the integers' range.
        subtract_column_means(head.keys, head.key_length, size)
        quantize_int8_blocks(head.keys, head.key_length * keys.block_count, keys)
        memset(head.keys, 0, size * padded_length * sizeof(real))
        pack_panel(head.values, size, True, size, head.key_length, head.keys, padded_length)
        quantize_int8_blocks(head.keys, size * values.block_count, values)
        return head

    cdef void compute_dot_products(
        self, const Head* head, const real* key_rows, const real* query_rows, Py_ssize_t stride, real* target,
        int thread_index,
    ) noexcept nogil:
        """Write target[key][query] for the block of queries."""
        if is_short_head(head):
            AttentionKernel.compute_dot_products(self, head, key_rows, query_rows, stride, target, thread_index)
            return
        cdef real* transposed = get_scratch(self.transpose_scratch, thread_index)
        pack_panel(query_rows, stride, True, self.head_size, head.query_count, transposed, self.query_block)
        cdef GemmArgs args = create_gemm_args()
        args.b, args.b_stride = transposed, self.query_block
        args.c, args.c_stride = target, self.weight_stride
        args.rows, args.depth, args.columns = head.key_count, self.head_size, round_up(head.query_count, LANES)
        self.multiply_rows(False, &args, thread_index)

    cdef void write_block_output(self, const Head* head, real* out, int thread_index) noexcept nogil:
        """Write the weighted sums of the values for the block of queries."""
        if is_short_head(head):
            AttentionForward.write_block_output(self, head, out, thread_index)
            return
        cdef GemmArgs args = create_gemm_args()
        args.b, args.b_stride = head.weights, self.weight_stride
        args.c, args.c_stride = get_scratch(self.transpose_scratch, thread_index), self.query_block
        args.rows, args.depth, args.columns = self.head_size, head.key_count, round_up(head.query_count, LANES)
        self.multiply_rows(True, &args, thread_index)
        out += head.first_query * self.channels
        pack_panel(args.c, args.c_stride, True, head.query_count, self.head_size, out, self.channels)

    cdef void multiply_rows(self, bint are_values, const GemmArgs* args, int thread_index) noexcept nogil:
        """Write the quantized keys or values times args.b to args.c. Each panel of b is quantized as it is needed."""
        cdef QuantizedRows a = self.get_quantized_rows(are_values, args.depth, thread_index)
        cdef integer* panel = <integer*>get_scratch(self.packed_scratch, thread_index)
        cdef GemmArgs tile_args = args[0]
        cdef Py_ssize_t column, block, row
        tile_args.post_ops = NULL
        for column from 0 <= column < args.columns by INTEGER_PANEL_WIDTH:
            tile_args.columns = min(<Py_ssize_t>INTEGER_PANEL_WIDTH, args.columns - column)
            for block in range(a.block_count):
                quantize_weight_rows(args.b + column, args.b_stride, args.depth, tile_args.columns, block, panel, 8)
            for row from 0 <= row < args.rows by INTEGER_TILE_ROWS:
                tile_args.rows = args.rows - row
                tile_args.c = args.c + row * args.c_stride + column
                multiply_tile(skip_rows(a, row), panel, &tile_args, 8)


cdef inline bint is_short_head(const Head* head) noexcept nogil:
    """Return whether `head` stays in floats. That depends on its own sample, and never on the batch."""
    return min(head.query_length, head.key_length) < MIN_INTEGER_LENGTH


cdef void quantize_int8_blocks(const real* x, Py_ssize_t block_count, QuantizedRows target) noexcept nogil:
    """Quantize `block_count` consecutive blocks of `x` into `target`."""
    quantize_blocks(x, block_count, target.words, target.scales, 8)


cdef void subtract_column_means(real* matrix, Py_ssize_t rows, Py_ssize_t columns) noexcept nogil:
    """Center each column of `matrix` (rows, columns). `columns` is a multiple of LANES."""
    cdef Py_ssize_t column, i
    cdef vec mean
    for column from 0 <= column < columns by LANES:
        mean = splat(0)
        for i from column <= i < rows * columns by columns:
            mean = mean + load(matrix + i)
        mean = mean / splat(rows)
        for i from column <= i < rows * columns by columns:
            store(matrix + i, load(matrix + i) - mean)
