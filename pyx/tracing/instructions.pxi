# The interpreter's instructions. Each reads up to three registers and writes one. A register holds a block of values,
# (rows, columns) without padding, or one value for each row. minidl/tracing/graph.py documents the operations.

cdef enum:
    COPY, ADD, SUBTRACT, MULTIPLY, DIVIDE, MULTIPLY_ADD, CHAIN, CHAIN_ADD, MAXIMUM, MINIMUM, CLIP, WHERE, LESS
    LESS_EQUAL, EQUAL, STEP, WITHIN, ABSOLUTE, SIGN, RINT, SQRT, EXP, EXPM1, LOG, LOG1P, TANH, SIGMOID, SOFTPLUS, ERF
    SIN, COS, ARCTAN, POWER, ROW_SUM, ROW_MAX, ROW_BROADCAST

OPCODE_NAMES = (
    "copy", "add", "subtract", "multiply", "divide", "multiply_add", "chain", "chain_add", "maximum", "minimum",
    "clip", "where", "less", "less_equal", "equal", "step", "within", "absolute", "sign", "rint", "sqrt", "exp",
    "expm1", "log", "log1p", "tanh", "sigmoid", "softplus", "erf", "sin", "cos", "arctan", "power", "row_sum",
    "row_max", "row_broadcast",
)

cdef enum:
    UNROLLED_VECTORS = 4
    UNROLLED_SIZE = UNROLLED_VECTORS * LANES    # an instruction processes a multiple of this many values

cdef struct Instruction:
    int32_t opcode, is_per_row, target, a, b, c

cdef struct Register:
    real* values
    Py_ssize_t step     # UNROLLED_SIZE, or 0 for a scalar, so that it takes no room in the cache


cdef inline bint maps_whole_block(const Instruction* instruction) noexcept nogil:
    """Return whether `instruction` is elementwise, on all values of a block."""
    return not instruction.is_per_row and instruction.opcode < ROW_SUM


cdef inline vec evaluate_operation(int opcode, vec a, vec b, vec c) noexcept nogil:
    """Return the result of an elementwise operation. Booleans are 0 and 1."""
    cdef vec zero = splat(0)
    cdef vec one = splat(1)
    if opcode == ADD:
        return a + b
    if opcode == SUBTRACT:
        return a - b
    if opcode == MULTIPLY:
        return a * b
    if opcode == DIVIDE:
        return a / b
    if opcode == MULTIPLY_ADD:
        return a * b + c
    if opcode == CHAIN:
        return blend(equal(a, zero), zero, a * b)
    if opcode == CHAIN_ADD:
        return blend(equal(a, zero), c, a * b + c)
    if opcode == MAXIMUM:
        return propagate_max(a, b)
    if opcode == MINIMUM:
        return blend(equal(a, a), vmin(a, b), a)
    if opcode == CLIP:
        return vmin(c, vmax(b, a))
    if opcode == WHERE:
        return blend(equal(a, zero), c, b)
    if opcode == LESS:
        return blend(less(a, b), one, zero)
    if opcode == LESS_EQUAL:
        return blend(less_equal(a, b), one, zero)
    if opcode == EQUAL:
        return blend(equal(a, b), one, zero)
    if opcode == STEP:
        return blend(less(b, a), one, blend(equal(a, b), splat(0.5), zero))
    if opcode == WITHIN:
        return blend(less_equal(b, a) & less_equal(a, c), one, zero)
    if opcode == ABSOLUTE:
        return vabs(a)
    if opcode == SIGN:
        return blend(less(zero, a), one, blend(less(a, zero), splat(-1), a))
    if opcode == RINT:
        return round_to_even(a)
    if opcode == SQRT:
        return vsqrt(a)
    if opcode == EXP:
        return compute_exp(a)
    if opcode == EXPM1:
        return compute_expm1(a)
    if opcode == LOG:
        return vlog(a)
    if opcode == LOG1P:
        return compute_log1p(a)
    if opcode == TANH:
        return vtanh(a)
    if opcode == SIGMOID:
        return compute_logistic(a)
    if opcode == SOFTPLUS:
        return compute_softplus(a)
    if opcode == ERF:
        return compute_erf(a)
    if opcode == SIN:
        return compute_sine(a, False)
    if opcode == COS:
        return compute_sine(a, True)
    if opcode == ARCTAN:
        return compute_arctan(a)
    if opcode == POWER:
        return compute_power(a, b)
    return a


cdef inline void map_registers(
    int OPCODE, real* target, Register a, Register b, Register c, Py_ssize_t count, Register upcoming
) noexcept nogil:
    """Apply an elementwise operation to at least `count` values. `target` may be one of the sources.

    Meanwhile, prefetch the memory at `upcoming`.
    """
    cdef real* end = target + count
    cdef vec results[UNROLLED_VECTORS]
    cdef int i
    while target < end:
        for i in range(UNROLLED_VECTORS):
            results[i] = evaluate_operation(
                OPCODE, load(a.values + i * LANES), load(b.values + i * LANES), load(c.values + i * LANES)
            )
        for i in range(UNROLLED_VECTORS):
            store(target + i * LANES, results[i])
        prefetch(upcoming.values)
        upcoming.values += upcoming.step
        target += UNROLLED_SIZE
        a.values += a.step
        b.values += b.step
        c.values += c.step


cdef inline vec combine_vectors(bint IS_MAX, vec a, vec b) noexcept nogil:
    """Return the maximum or the sum."""
    return propagate_max(a, b) if IS_MAX else a + b


cdef inline vec reduce_to_vector(bint IS_MAX, const real* row, Py_ssize_t columns) noexcept nogil:
    """Return a vector whose lanes have the same sum or maximum as the `columns` values of `row`."""
    cdef vec identity = splat(-INFINITY if IS_MAX else 0)
    cdef vec first = identity
    cdef vec second = identity  # two accumulators halve the latency of a long row
    cdef vec tail
    while columns >= 2 * LANES:
        first = combine_vectors(IS_MAX, first, load(row))
        second = combine_vectors(IS_MAX, second, load(row + LANES))
        row += 2 * LANES
        columns -= 2 * LANES
    if columns >= LANES:
        first = combine_vectors(IS_MAX, first, load(row))
        row += LANES
        columns -= LANES
    if columns > 0:
        tail = blend(less(to_real(get_lane_indices()), splat(columns)), load_partial(row, columns), identity)
        second = combine_vectors(IS_MAX, second, tail)
    return combine_vectors(IS_MAX, first, second)


cdef inline vec reduce_rows(bint IS_MAX, const real* block, Py_ssize_t rows, Py_ssize_t columns) noexcept nogil:
    """Return the sum or maximum of row i of `block` in lane i. Each round of zips halves the number of vectors."""
    cdef vec partials[LANES]
    cdef vec lower, upper
    cdef int count = LANES
    cdef int i, _
    for i in range(LANES):
        partials[i] = reduce_to_vector(IS_MAX, block + i * columns, columns) if i < rows else splat(0)
    for _ in range((LANES >= 2) + (LANES >= 4) + (LANES >= 8) + (LANES >= 16)):
        count //= 2
        for i in range(count):
            lower = partials[i]
            upper = partials[i + count]
            partials[i] = combine_vectors(IS_MAX, zip_low(lower, upper), zip_high(lower, upper))
    return partials[0]


cdef inline void broadcast_rows(
    const real* values, Py_ssize_t stride, real* block, Py_ssize_t rows, Py_ssize_t columns
) noexcept nogil:
    """Fill each row of `block` with one of `values`, `stride` apart. It writes up to a vector past the end."""
    cdef Py_ssize_t row, column
    cdef vec value
    for row in range(rows):
        value = splat(values[row * stride])
        for column from 0 <= column < columns by LANES:
            store(block + row * columns + column, value)


cdef void run_instruction(
    const Instruction* instruction, const Register* registers, Py_ssize_t rows, Py_ssize_t columns, Register upcoming
) noexcept nogil:
    """Run one instruction on a block. Each branch passes a constant opcode, which specializes the inlined loop."""
    cdef int opcode = instruction.opcode
    cdef real* target = registers[instruction.target].values
    cdef Register a = registers[instruction.a]
    cdef Register b = registers[instruction.b]
    cdef Register c = registers[instruction.c]
    cdef Py_ssize_t count = rows if instruction.is_per_row else rows * columns
    cdef Py_ssize_t row
    if opcode == COPY:
        map_registers(COPY, target, a, b, c, count, upcoming)
    elif opcode == ADD:
        map_registers(ADD, target, a, b, c, count, upcoming)
    elif opcode == SUBTRACT:
        map_registers(SUBTRACT, target, a, b, c, count, upcoming)
    elif opcode == MULTIPLY:
        map_registers(MULTIPLY, target, a, b, c, count, upcoming)
    elif opcode == DIVIDE:
        map_registers(DIVIDE, target, a, b, c, count, upcoming)
    elif opcode == MULTIPLY_ADD:
        map_registers(MULTIPLY_ADD, target, a, b, c, count, upcoming)
    elif opcode == CHAIN:
        map_registers(CHAIN, target, a, b, c, count, upcoming)
    elif opcode == CHAIN_ADD:
        map_registers(CHAIN_ADD, target, a, b, c, count, upcoming)
    elif opcode == MAXIMUM:
        map_registers(MAXIMUM, target, a, b, c, count, upcoming)
    elif opcode == MINIMUM:
        map_registers(MINIMUM, target, a, b, c, count, upcoming)
    elif opcode == CLIP:
        map_registers(CLIP, target, a, b, c, count, upcoming)
    elif opcode == WHERE:
        map_registers(WHERE, target, a, b, c, count, upcoming)
    elif opcode == LESS:
        map_registers(LESS, target, a, b, c, count, upcoming)
    elif opcode == LESS_EQUAL:
        map_registers(LESS_EQUAL, target, a, b, c, count, upcoming)
    elif opcode == EQUAL:
        map_registers(EQUAL, target, a, b, c, count, upcoming)
    elif opcode == STEP:
        map_registers(STEP, target, a, b, c, count, upcoming)
    elif opcode == WITHIN:
        map_registers(WITHIN, target, a, b, c, count, upcoming)
    elif opcode == ABSOLUTE:
        map_registers(ABSOLUTE, target, a, b, c, count, upcoming)
    elif opcode == SIGN:
        map_registers(SIGN, target, a, b, c, count, upcoming)
    elif opcode == RINT:
        map_registers(RINT, target, a, b, c, count, upcoming)
    elif opcode == SQRT:
        map_registers(SQRT, target, a, b, c, count, upcoming)
    elif opcode == EXP:
        map_registers(EXP, target, a, b, c, count, upcoming)
    elif opcode == EXPM1:
        map_registers(EXPM1, target, a, b, c, count, upcoming)
    elif opcode == LOG:
        map_registers(LOG, target, a, b, c, count, upcoming)
    elif opcode == LOG1P:
        map_registers(LOG1P, target, a, b, c, count, upcoming)
    elif opcode == TANH:
        map_registers(TANH, target, a, b, c, count, upcoming)
    elif opcode == SIGMOID:
        map_registers(SIGMOID, target, a, b, c, count, upcoming)
    elif opcode == SOFTPLUS:
        map_registers(SOFTPLUS, target, a, b, c, count, upcoming)
    elif opcode == ERF:
        map_registers(ERF, target, a, b, c, count, upcoming)
    elif opcode == SIN:
        map_registers(SIN, target, a, b, c, count, upcoming)
    elif opcode == COS:
        map_registers(COS, target, a, b, c, count, upcoming)
    elif opcode == ARCTAN:
        map_registers(ARCTAN, target, a, b, c, count, upcoming)
    elif opcode == POWER:
        map_registers(POWER, target, a, b, c, count, upcoming)
    elif opcode == ROW_SUM:
        for row from 0 <= row < rows by LANES:
            store(target + row, reduce_rows(False, a.values + row * columns, rows - row, columns))
    elif opcode == ROW_MAX:
        for row from 0 <= row < rows by LANES:
            store(target + row, reduce_rows(True, a.values + row * columns, rows - row, columns))
    elif opcode == ROW_BROADCAST:
        broadcast_rows(a.values, 1, target, rows, columns)
