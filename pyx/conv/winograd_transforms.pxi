# Winograd's transforms along one axis, for tile sizes 4, 6 and 8. Tile size 1, for a single tap, is a copy.
#
# They evaluate polynomials at 0, at pairs of points +-p, and at infinity, in that order. A pair shares its even and odd
# terms, which halves the work. Upper-case parameters are constants, so every coefficient is folded at compile time.

cdef struct WinogradAxis:
    int tile_size, m, taps      # F(m, taps): `m` outputs from `tile_size` products
    int stride, dilation
    int phases, phase_offset    # the subfilter count, and the distance between their first taps

cdef enum:
    INPUT_TRANSFORM     # `tile_size` inputs to `tile_size` points: the matrix B^T
    FILTER_TRANSFORM    # `count` values to `tile_size` points: A, or G without the point weights
    OUTPUT_TRANSFORM    # `tile_size` points to `count` outputs: A^T


cdef inline double get_point(int tile_size, int pair) noexcept nogil:
    """Return the positive point of `pair`. Points near 1, with products near 1, minimize the rounding error."""
    if tile_size == 6:
        return 0.625 if pair == 0 else 1.5
    return 1 if pair == 0 else 0.5 if pair == 1 else 2


cdef inline void compute_root_polynomial(int tile_size, int skipped_pair, double* coefficients) noexcept nogil:
    """Write the 4 coefficients, lowest power first, of the product of (s - p^2) over every pair but `skipped_pair`."""
    cdef int pair, i
    for i in range(4):
        coefficients[i] = i == 0
    for pair in range(tile_size // 2 - 1):
        if pair != skipped_pair:
            for i in range(3, -1, -1):
                coefficients[i] = (coefficients[i - 1] if i else 0) - get_point(tile_size, pair) ** 2 * coefficients[i]


cdef double compute_point_weight(int tile_size, int index) noexcept nogil:
    """Return the Lagrange factor of point `index`: 1 over the product of its distances to the other points."""
    cdef double coefficients[4]
    cdef double square = get_point(tile_size, (index - 1) // 2) ** 2
    if index == tile_size - 1:
        return 1
    compute_root_polynomial(tile_size, (index - 1) // 2 if index else -1, coefficients)
    return (
        1
        / (
            2 * square * (coefficients[0] + square * (coefficients[1] + square * coefficients[2]))
            if index
            else coefficients[0]
        )
    )


cdef inline vec combine_monic(const double* coefficients, int degree, const vec* values) noexcept nogil:
    """Return the sum of coefficients[i] * values[2 * i] for i <= `degree`, where the last coefficient is 1."""
    cdef vec total = values[2 * degree]
    cdef int i
    for i in range(degree):
        total = total + splat(coefficients[i]) * values[2 * i]
    return total


cdef inline void transform_input(int tile_size, const vec* values, vec* result) noexcept nogil:
    """Write B^T times `tile_size` `values` to `result`."""
    cdef double coefficients[4]
    cdef vec even, odd
    cdef int pair_count = tile_size // 2 - 1
    cdef int pair
    compute_root_polynomial(tile_size, -1, coefficients)
    result[0] = combine_monic(coefficients, pair_count, values)
    result[tile_size - 1] = combine_monic(coefficients, pair_count, values + 1)
    for pair in range(pair_count):
        compute_root_polynomial(tile_size, pair, coefficients)
        even = combine_monic(coefficients, pair_count - 1, values + 2)
        odd = combine_monic(coefficients, pair_count - 1, values + 1)
        result[2 * pair + 1] = even + splat(get_point(tile_size, pair)) * odd
        result[2 * pair + 2] = even - splat(get_point(tile_size, pair)) * odd


cdef inline void transform_filter(int tile_size, int count, const vec* values, vec* result) noexcept nogil:
    """Evaluate the polynomial whose `count` coefficients are `values` at the `tile_size` points."""
    cdef vec even, odd
    cdef double power
    cdef int pair, i
    result[0] = values[0]
    result[tile_size - 1] = values[count - 1]
    for pair in range(tile_size // 2 - 1):
        even = values[0]
        odd = values[1]
        power = 1
        for i in range(2, count):
            if i % 2:
                odd = odd + splat(power) * values[i]
            else:
                power *= get_point(tile_size, pair) ** 2
                even = even + splat(power) * values[i]
        result[2 * pair + 1] = even + splat(get_point(tile_size, pair)) * odd
        result[2 * pair + 2] = even - splat(get_point(tile_size, pair)) * odd


cdef inline void transform_output(int tile_size, int count, const vec* values, vec* result) noexcept nogil:
    """Write A^T times `tile_size` `values` to the `count` elements of `result`."""
    cdef vec even, odd, term
    cdef double power
    cdef int pair, i
    result[0] = values[0]
    result[count - 1] = values[tile_size - 1]
    for pair in range(tile_size // 2 - 1):
        even = values[2 * pair + 1] + values[2 * pair + 2]
        odd = values[2 * pair + 1] - values[2 * pair + 2]
        power = 1
        for i in range(count):
            term = splat(power) * (odd if i % 2 else even)
            result[i] = result[i] + term if pair or i == 0 or i == count - 1 else term
            power *= get_point(tile_size, pair)


cdef struct Loop:
    # One loop level, with the distances that each iteration advances the source and the target.
    Py_ssize_t count, source_stride, target_stride

cdef struct TransformLoops:
    # `length` adjacent transforms at each iteration of two nested loops. The source is read in whole vectors.
    Py_ssize_t length
    Loop inner, outer
    Loop points     # over the values of one transform; its count is the number of results stored
    const real* source
    real* target


cdef inline Loop create_single_loop() noexcept nogil:
    """Return a loop of one iteration."""
    return Loop(1, 0, 0)


cdef inline Loop swap_loop_strides(Loop loop) noexcept nogil:
    """Return `loop` with its source and target exchanged."""
    return Loop(loop.count, loop.target_stride, loop.source_stride)


cdef inline void transform_vector(
    int KIND, int TILE_SIZE, int COUNT, const real* source, Py_ssize_t source_stride, real* target,
    Py_ssize_t target_stride, Py_ssize_t lane_count, Py_ssize_t stored_count,
) noexcept nogil:
    """Apply one transform to a vector of `lane_count` channels. An output transform stores `stored_count` results."""
    cdef vec values[8]
    cdef vec result[8]
    cdef int i
    # Advance a single pointer. Otherwise the compiler keeps an offset for each point, and spills them all.
    for i in range(COUNT if KIND == FILTER_TRANSFORM else TILE_SIZE):
        values[i] = load(source)
        source = pin_in_register(source + source_stride)
    if TILE_SIZE == 1:
        result[0] = values[0]
    elif KIND == INPUT_TRANSFORM:
        transform_input(TILE_SIZE, values, result)
    elif KIND == FILTER_TRANSFORM:
        transform_filter(TILE_SIZE, COUNT, values, result)
    else:
        transform_output(TILE_SIZE, COUNT, values, result)
    for i in range(COUNT if KIND == OUTPUT_TRANSFORM else TILE_SIZE):
        if KIND != OUTPUT_TRANSFORM or i < stored_count:
            store_partial(target, result[i], lane_count)
            target = <real*>pin_in_register(target + target_stride)


cdef inline void run_transform_loops(
    int KIND, int TILE_SIZE, int COUNT, bint PARTIAL, Py_ssize_t length, const TransformLoops* shared_loops
) noexcept nogil:
    """Run the loop nest. PARTIAL means that the last vector, or the last outputs of a tile, must not be stored."""
    cdef TransformLoops loops = shared_loops[0]
    cdef Py_ssize_t source_stride = loops.points.source_stride
    cdef Py_ssize_t target_stride = loops.points.target_stride
    cdef Py_ssize_t outer_index, i, inner_index
    cdef const real* source
    cdef real* target
    for outer_index in range(loops.outer.count):
        source = loops.source + outer_index * loops.outer.source_stride
        target = loops.target + outer_index * loops.outer.target_stride
        for inner_index in range(loops.inner.count):
            for i from 0 <= i < length by LANES:
                transform_vector(
                    KIND, TILE_SIZE, COUNT, source + i, source_stride, target + i, target_stride,
                    length - i if PARTIAL else LANES, loops.points.count if PARTIAL else COUNT,
                )
            source += loops.inner.source_stride
            target += loops.inner.target_stride


cdef inline void dispatch_transform_length(
    int KIND, int TILE_SIZE, int COUNT, const TransformLoops* loops
) noexcept nogil:
    """Call run_transform_loops, specialized for partial stores and for a single vector."""
    # Only the output transform writes to unpadded arrays. The others write whole vectors to scratch.
    if KIND == OUTPUT_TRANSFORM and (loops.length % LANES or loops.points.count < COUNT):
        run_transform_loops(KIND, TILE_SIZE, COUNT, True, loops.length, loops)
    elif loops.length <= LANES:
        run_transform_loops(KIND, TILE_SIZE, COUNT, False, LANES, loops)
    else:
        run_transform_loops(KIND, TILE_SIZE, COUNT, False, loops.length, loops)


cdef inline void dispatch_transform_count(
    int KIND, int TILE_SIZE, int count, const TransformLoops* loops
) noexcept nogil:
    """Turn `count` into a compile-time constant."""
    if count == 2:
        dispatch_transform_length(KIND, TILE_SIZE, 2, loops)
    elif count == 3 or TILE_SIZE == 4:
        dispatch_transform_length(KIND, TILE_SIZE, 3, loops)
    elif count == 4:
        dispatch_transform_length(KIND, TILE_SIZE, 4, loops)
    elif count == 5 or TILE_SIZE == 6:
        dispatch_transform_length(KIND, TILE_SIZE, 5, loops)
    elif count == 6:
        dispatch_transform_length(KIND, TILE_SIZE, 6, loops)
    else:
        dispatch_transform_length(KIND, TILE_SIZE, 7, loops)


cdef inline void dispatch_transform_kind(
    int kind, int TILE_SIZE, int count, const TransformLoops* loops
) noexcept nogil:
    """Turn `kind` into a compile-time constant."""
    if kind == INPUT_TRANSFORM:
        dispatch_transform_length(INPUT_TRANSFORM, TILE_SIZE, 0, loops)
    elif kind == FILTER_TRANSFORM:
        dispatch_transform_count(FILTER_TRANSFORM, TILE_SIZE, count, loops)
    else:
        dispatch_transform_count(OUTPUT_TRANSFORM, TILE_SIZE, count, loops)


cdef void dispatch_transform_size(int kind, int tile_size, int count, const TransformLoops* loops) noexcept nogil:
    """Turn `tile_size` into a compile-time constant."""
    if tile_size == 1 and kind == OUTPUT_TRANSFORM:
        dispatch_transform_length(OUTPUT_TRANSFORM, 1, 1, loops)
    elif tile_size == 1:
        dispatch_transform_length(INPUT_TRANSFORM, 1, 1, loops)
    elif tile_size == 4:
        dispatch_transform_kind(kind, 4, count, loops)
    elif tile_size == 6:
        dispatch_transform_kind(kind, 6, count, loops)
    else:
        dispatch_transform_kind(kind, 8, count, loops)


cdef inline void apply_transforms(
    int kind, int tile_size, int count, Py_ssize_t length, Loop inner, Loop outer, Loop points, const real* source,
    real* target,
) noexcept nogil:
    """Apply transforms of one `kind` between `tile_size` points and `count` values. See TransformLoops for the rest."""
    # Passed by address, because copying a struct that was just written stalls on store forwarding.
    cdef TransformLoops loops = TransformLoops(length, inner, outer, points, source, target)
    dispatch_transform_size(kind, tile_size, count, &loops)
