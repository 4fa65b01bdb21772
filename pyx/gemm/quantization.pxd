# Block quantization of both operands of an integer product, to int8 or int16.
#
# A block is 16 words of 32 bits along the depth, with a scale of its own. Word i packs the values i, 16 + i and so on,
# so a block has 64 values in int8 and 32 in int16. The microkernel sums each group of 32 values in an integer that is
# only twice as wide as they are. A block's scale therefore limits the Euclidean norm of its groups, and by the
# Cauchy-Schwarz inequality the product of the two operands' limits bounds that sum.
from simd.vec cimport (
    LANES, add_int16, ceil_div, dot_int8, integer, ivec, load, load_partial, real, round_up, splat, splat_int, store,
    store_int, store_partial, sum_lanes_of_each, to_bits, vec, vmax, vsqrt,
)
from simd.vecmath cimport vabs

cdef enum:
    BLOCK_WORDS = 16
    # Rounding adds at most sqrt(32) / 2 to a norm, and (127 + 2.83) * (249 + 2.83) < 2**15.
    MAX_INT8 = 127
    MAX_INT8_WEIGHT_NORM = 249
    MAX_INT16_NORM = 32760
    INT8_ZERO_POINT = 128   # of the activations, since dot_int8 takes one unsigned operand
    # A panel of packed weights is (blocks, PACKED_BLOCK_ROWS, INTEGER_PANEL_WIDTH). After its words, a block has the
    # initial sums, which cancel the zero point, and the scales.
    INITIAL_SUM_ROW = BLOCK_WORDS
    SCALE_ROW = BLOCK_WORDS + 1
    PACKED_BLOCK_ROWS = BLOCK_WORDS + 2
    INTEGER_PANEL_WIDTH = 2 * LANES
    PACKED_BLOCK_SIZE = PACKED_BLOCK_ROWS * INTEGER_PANEL_WIDTH


cdef inline Py_ssize_t get_block_depth(int bits) noexcept nogil:
    """Return the number of values in a block."""
    return BLOCK_WORDS * 32 // bits


cdef inline vec get_max_norm(vec first_squares, vec second_squares) noexcept nogil:
    """Return the larger norm of two groups, given their sums of squares, or NaN if either sum is not finite."""
    cdef vec total = first_squares + second_squares
    # The constant keeps the norm positive, and an upper bound where the squares underflow.
    return vsqrt(vmax(first_squares, second_squares) + splat(1e-36)) + (total - total)


cdef inline ivec round_to_field(vec value, vec inverse_scale, int zero_point, int field, int BITS) noexcept nogil:
    """Return value * inverse_scale + zero_point, rounded, as the integer of BITS bits at index `field` in a word."""
    # Adding 1.5 * 2**23 rounds to an integer, and leaves it in the lowest bits.
    cdef ivec rounded = to_bits(value * inverse_scale + splat(12582912 + zero_point))
    return (rounded & splat_int((1 << BITS) - 1)) << (field * BITS)


cdef inline void quantize_blocks(
    const real* x, Py_ssize_t block_count, integer* words, real* scales, int BITS
) noexcept nogil:
    """Quantize `block_count` consecutive blocks of activations. LANES of them share each reduction and division."""
    cdef vec squares[2][LANES]
    cdef real inverse_scales[LANES]
    cdef vec value, scale, total
    cdef ivec word
    cdef Py_ssize_t count, block
    cdef int group, field, i
    while block_count > 0:
        count = min(<Py_ssize_t>LANES, block_count)
        for block in range(LANES):
            for group in range(2):
                total = splat(0)
                if block < count and group < 16 // BITS:
                    for i from 0 <= i < 2 * BLOCK_WORDS by LANES:
                        value = load(x + block * get_block_depth(BITS) + group * 2 * BLOCK_WORDS + i)
                        total = total + value * value
                squares[group][block] = total
        scale = get_max_norm(sum_lanes_of_each(squares[0]), sum_lanes_of_each(squares[1]) if BITS == 8 else splat(0))
        scale = scale * splat(1.0 / <double>(MAX_INT8 if BITS == 8 else MAX_INT16_NORM))
        store_partial(scales, scale, count)
        store(inverse_scales, splat(1) / scale)
        for block in range(count):
            scale = splat(inverse_scales[block])
            for i from 0 <= i < BLOCK_WORDS by LANES:
                word = splat_int(0)
                for field in range(32 // BITS):
                    value = load(x + field * BLOCK_WORDS + i)
                    word |= round_to_field(value, scale, INT8_ZERO_POINT if BITS == 8 else 0, field, BITS)
                store_int(words + i, word)
            x += get_block_depth(BITS)
            words += BLOCK_WORDS
        scales += count
        block_count -= count


cdef inline vec compute_weight_scale(const vec* values, int BITS) noexcept nogil:
    """Return the scales of a block of weights, which has one column in each lane of `values`."""
    cdef vec squares[2]
    cdef vec peak = splat(0)
    cdef vec first, second
    cdef int group, i
    squares[0] = squares[1] = splat(0)
    for group in range(16 // BITS):
        for i in range(BLOCK_WORDS):
            first = values[2 * group * BLOCK_WORDS + i]
            second = values[(2 * group + 1) * BLOCK_WORDS + i]
            squares[group] = squares[group] + (first * first + second * second)
            # dot_int8 multiplies this pair by up to 255, and would saturate if the rounded sum exceeded 128.
            peak = vmax(peak, vmax(vabs(first + second), vmax(vabs(first), vabs(second))))
    cdef vec norm = get_max_norm(squares[0], squares[1])
    if BITS == 16:
        return norm / splat(MAX_INT16_NORM)
    return vmax(peak / splat(MAX_INT8), norm / splat(MAX_INT8_WEIGHT_NORM))


cdef inline void quantize_weight_block(const vec* values, integer* target, int BITS) noexcept nogil:
    """Write one vector of each row of a packed block."""
    cdef vec scale = compute_weight_scale(values, BITS)
    cdef vec inverse_scale = splat(1) / scale
    cdef ivec zero_point_sums = splat_int(0)
    cdef ivec word
    cdef int field, i
    for i in range(BLOCK_WORDS):
        word = splat_int(0)
        for field in range(32 // BITS):
            word |= round_to_field(values[field * BLOCK_WORDS + i], inverse_scale, 0, field, BITS)
        store_int(target + i * INTEGER_PANEL_WIDTH, word)
        zero_point_sums = add_int16(zero_point_sums, dot_int8(splat_int(<integer>0x80808080), word))
    cdef ivec negated_sums = add_int16(~zero_point_sums, splat_int(0x00010001))
    store_int(target + INITIAL_SUM_ROW * INTEGER_PANEL_WIDTH, negated_sums if BITS == 8 else splat_int(0))
    store_int(target + SCALE_ROW * INTEGER_PANEL_WIDTH, to_bits(scale))


cdef inline void quantize_weight_rows(
    const real* weights, Py_ssize_t stride, Py_ssize_t depth, Py_ssize_t columns, Py_ssize_t block, integer* packed,
    int BITS,
) noexcept nogil:
    """Quantize and pack the block at index `block` of each column of `weights` (depth, columns), padded with zeros."""
    cdef vec values[4 * BLOCK_WORDS]
    cdef Py_ssize_t block_depth = get_block_depth(BITS)
    cdef Py_ssize_t row_count = min(block_depth, depth - block * block_depth)
    cdef Py_ssize_t column, row, packed_block
    weights += block * block_depth * stride
    for column from 0 <= column < round_up(columns, INTEGER_PANEL_WIDTH) by LANES:
        if row_count == block_depth and columns - column >= LANES:
            for row in range(block_depth):
                values[row] = load(weights + row * stride + column)
        else:
            for row in range(block_depth):
                values[row] = splat(0)
                if row < row_count and column < columns:
                    values[row] = load_partial(weights + row * stride + column, columns - column)
        packed_block = column // INTEGER_PANEL_WIDTH * ceil_div(depth, block_depth) + block
        quantize_weight_block(values, packed + packed_block * PACKED_BLOCK_SIZE + column % INTEGER_PANEL_WIDTH, BITS)
