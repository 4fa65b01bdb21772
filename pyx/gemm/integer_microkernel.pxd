# The integer GEMM microkernel, for operands that quantization.pxd has prepared. Upper-case parameters are constants.
from gemm.microkernel cimport GemmArgs, PostOps, offset_post_ops, store_accumulators
from gemm.quantization cimport BLOCK_WORDS, INITIAL_SUM_ROW, INTEGER_PANEL_WIDTH, PACKED_BLOCK_SIZE, SCALE_ROW
from simd.vec cimport (
    LANES, add_int16, dot_int8, dot_int16, from_bits, integer, ivec, load_int, pin_int_in_register, real, splat,
    splat_int, to_real, vec,
)

cdef enum:
    INTEGER_TILE_ROWS = 6

cdef struct QuantizedRows:
    integer* words  # (rows, block_count, BLOCK_WORDS)
    real* scales    # (rows, block_count)
    Py_ssize_t block_count


cdef inline void run_integer_microkernel(
    const QuantizedRows* a, const integer* panel, vec* totals, int ROWS, int BITS
) noexcept nogil:
    """Write the product of ROWS rows of `a` and a `panel` of weights to `totals` (2, INTEGER_TILE_ROWS).

    A block's sums are exact integers in registers. They are then scaled, and added to the totals in memory.
    """
    cdef ivec sums[INTEGER_TILE_ROWS][2]
    cdef ivec weights[2]
    cdef ivec word, total
    cdef const integer* words = a.words
    cdef Py_ssize_t block_count = a.block_count
    cdef Py_ssize_t block
    cdef vec row_scale, scaled
    cdef int i, r, v
    for r in range(ROWS):
        totals[r] = totals[INTEGER_TILE_ROWS + r] = splat(0)
    for block in range(block_count):
        for r in range(ROWS):
            for v in range(2):
                sums[r][v] = load_int(panel + INITIAL_SUM_ROW * INTEGER_PANEL_WIDTH + v * LANES)
        for i in range(BLOCK_WORDS):
            for v in range(2):
                weights[v] = load_int(panel + i * INTEGER_PANEL_WIDTH + v * LANES)
            for r in range(ROWS):
                word = splat_int(words[r * block_count * BLOCK_WORDS + i])
                for v in range(2):
                    if BITS == 8:
                        total = add_int16(sums[r][v], dot_int8(word, weights[v]))
                    else:
                        total = sums[r][v] + dot_int16(word, weights[v])
                    sums[r][v] = pin_int_in_register(total)
        for r in range(ROWS):
            row_scale = splat(a.scales[r * block_count + block])
            for v in range(2):
                total = dot_int16(sums[r][v], splat_int(0x00010001)) if BITS == 8 else sums[r][v]
                scaled = to_real(total) * from_bits(load_int(panel + SCALE_ROW * INTEGER_PANEL_WIDTH + v * LANES))
                totals[v * INTEGER_TILE_ROWS + r] += scaled * row_scale
        words += BLOCK_WORDS
        panel += PACKED_BLOCK_SIZE


cdef inline QuantizedRows skip_rows(QuantizedRows rows, Py_ssize_t count) noexcept nogil:
    """Return `rows` without the first `count`."""
    cdef Py_ssize_t blocks = count * rows.block_count
    return QuantizedRows(rows.words + blocks * BLOCK_WORDS, rows.scales + blocks, rows.block_count)


cdef inline void multiply_tile(QuantizedRows a, const integer* panel, const GemmArgs* args, int BITS) noexcept nogil:
    """Write up to INTEGER_TILE_ROWS rows of `a` times `panel` to args.c, through args.post_ops.

    Of `args`, it also reads only c_stride, rows and columns.
    """
    cdef vec totals[2 * INTEGER_TILE_ROWS]
    cdef GemmArgs store_args
    cdef PostOps post_ops
    cdef Py_ssize_t column
    cdef vec* column_totals
    if args.rows >= INTEGER_TILE_ROWS:
        run_integer_microkernel(&a, panel, totals, INTEGER_TILE_ROWS, BITS)
    elif args.rows == 5:
        run_integer_microkernel(&a, panel, totals, 5, BITS)
    elif args.rows == 4:
        run_integer_microkernel(&a, panel, totals, 4, BITS)
    elif args.rows == 3:
        run_integer_microkernel(&a, panel, totals, 3, BITS)
    elif args.rows == 2:
        run_integer_microkernel(&a, panel, totals, 2, BITS)
    else:
        run_integer_microkernel(&a, panel, totals, 1, BITS)
    store_args.c_stride = args.c_stride
    store_args.accumulate = False
    store_args.post_ops = &post_ops if args.post_ops else NULL
    for column from 0 <= column < min(args.columns, <Py_ssize_t>INTEGER_PANEL_WIDTH) by LANES:
        store_args.c = args.c + column
        column_totals = totals + (column > 0) * INTEGER_TILE_ROWS
        if args.post_ops:
            post_ops = offset_post_ops(args.post_ops, column, column)
        if args.rows >= INTEGER_TILE_ROWS and args.columns - column >= LANES:   # constants unroll the loops
            store_accumulators(&store_args, 0, column_totals, LANES, INTEGER_TILE_ROWS, 1)
        else:
            store_accumulators(
                &store_args, 0, column_totals, args.columns - column, min(args.rows, <Py_ssize_t>INTEGER_TILE_ROWS), 1
            )
