# The GEMM microkernel: the inner loop of every matrix product. Fill in a GemmArgs and call `gemm`.
#
# Upper-case parameters are compile-time constants. All functions here are inlined, so loops over them are unrolled.
from libc.math cimport INFINITY
from libc.string cimport memset

from simd.prefetch_queue cimport CACHE_LINE_BYTES, PrefetchQueue, issue_prefetches
from simd.vec cimport (
    HAS_OUTER_PRODUCT, LANES, REGISTERS, add_outer_product, ceil_div, load, load_partial, pin_in_register, prefetch,
    real, splat, store_partial, vec, vmax, vmin,
)

cdef enum:
    UNROLL_COUNT = 4                            # outer products per iteration of the unrolled loop
    MIN_UNROLLED_DEPTH = 8
    FMAS_PER_PREFETCH = 12                      # prefetching at this rate roughly matches the memory bandwidth
    MAX_PREFETCHES_PER_CALL = 32                # cache lines; a longer burst would stall the microkernel
    FLOPS_PER_COST_UNIT = 16                    # converts FLOPs to the cost of Kernel.partition_work
    PANEL_VECTORS = REGISTERS // 8
    PANEL_WIDTH = PANEL_VECTORS * LANES         # the columns that one microkernel call covers
    # A microkernel one vector wide is bound by its loads. With panels of two vectors, a last panel of one vector is
    # therefore merged into the previous one.
    MAX_PANEL_WIDTH = PANEL_WIDTH + LANES * (PANEL_VECTORS == 2)
    DEPTH_BLOCK = 256 >> (PANEL_WIDTH > 32)     # so many rows of a panel stay in the L1 cache

cdef struct PostOps:
    # Applied to the accumulators before they are stored: multiply by scale, add shift, add addend, and clamp to
    # [0, clamp_max]. A NULL pointer, or a clamp_max of 0, omits that step.
    const real* scale   # (columns,)
    const real* shift   # (columns,)
    const real* addend  # with the layout of c
    real clamp_max

cdef struct GemmArgs:
    # c = a b, or c += a b if `accumulate`, for a (rows, depth) and b (depth, columns). a[r][k] is at a_row_offsets[r] +
    # a_depth_offsets[k], so `a` can be a matrix, a transposed matrix or an image's implicit im2col matrix, without a
    # copy. The rows of b are read in whole vectors.
    const real* a
    const Py_ssize_t* a_row_offsets
    const Py_ssize_t* a_depth_offsets
    const real* b
    Py_ssize_t b_stride, b_panel_stride     # between the rows of b, and between its panels
    real* c
    Py_ssize_t c_stride
    Py_ssize_t rows, columns, depth
    bint accumulate
    bint prefetch_c                         # c does not fit the cache, so each call prefetches the next call's rows
    # The pointers below may be NULL.
    PrefetchQueue* prefetch_queue
    const real* b_end                       # the end of the packed weights, and the limit of their prefetching
    Py_ssize_t b_next_offset                # from b to the block that is multiplied next; set by `gemm`
    const PostOps* post_ops

cdef struct PanelLoop:
    bint is_unrolled, is_contiguous     # select the form of the inner loop
    Py_ssize_t b_prefetch_offset        # from a row of b to the same row of the next block
    Py_ssize_t queued_line_count        # the cache lines of prefetch_queue that each call prefetches
    const real* c_prefetch              # rows with the layout of c that are needed after the main loop, or NULL

ctypedef const GemmArgs* GemmArgsPointer
ctypedef void (*GemmFunction)(const GemmArgs*) noexcept nogil


cdef inline GemmArgs create_gemm_args() noexcept nogil:
    """Return a GemmArgs whose fields are all 0 or NULL."""
    cdef GemmArgs args
    memset(&args, 0, sizeof(args))
    return args


cdef inline bint is_contiguous(const Py_ssize_t* offsets, Py_ssize_t count) noexcept nogil:
    """Return whether `count` ascending `offsets` are consecutive."""
    return offsets[count - 1] - offsets[0] == count - 1


cdef inline PostOps offset_post_ops(const PostOps* post_ops, Py_ssize_t offset, Py_ssize_t column) noexcept nogil:
    """Return `post_ops` for the block of c that starts `offset` values further on, `column` columns to the right."""
    cdef PostOps shifted = post_ops[0]
    shifted.scale += column if shifted.scale else 0
    shifted.shift += column if shifted.shift else 0
    shifted.addend += offset if shifted.addend else 0
    return shifted


cdef inline void apply_relu(vec* values, int ROWS, int VECTORS, real clamp_max) noexcept nogil:
    """Clamp ROWS * VECTORS `values` to [0, clamp_max]. Does nothing if `clamp_max` is 0."""
    cdef int r, v   # nested loops, because GCC does not unroll a single loop of 24 iterations
    if clamp_max > 0:
        for r in range(ROWS):
            for v in range(VECTORS):
                values[r * VECTORS + v] = vmax(splat(0), values[r * VECTORS + v])
        if clamp_max < INFINITY:
            for r in range(ROWS):
                for v in range(VECTORS):
                    values[r * VECTORS + v] = vmin(splat(clamp_max), values[r * VECTORS + v])


cdef inline void add_rows(
    vec* accumulators, const real* rows, Py_ssize_t stride, Py_ssize_t lane_count, int ROWS, int VECTORS
) noexcept nogil:
    """Add a (ROWS, VECTORS) block of `rows` to `accumulators`. Each row's last vector has `lane_count` values."""
    cdef int r, v
    for r in range(ROWS):
        for v in range(VECTORS):
            accumulators[r * VECTORS + v] += load_partial(rows + v * LANES, lane_count if v == VECTORS - 1 else LANES)
        rows += stride


cdef inline void store_accumulators(
    const GemmArgs* args, Py_ssize_t row, vec* accumulators, Py_ssize_t lane_count, int ROWS, int VECTORS
) noexcept nogil:
    """Apply the post-ops to `accumulators` and store them in c from `row` on.

    Only the first `lane_count` lanes of each row's last vector are valid.
    """
    cdef Py_ssize_t stride = args.c_stride
    cdef Py_ssize_t remaining
    cdef real* c = args.c + row * stride
    cdef const PostOps* post_ops = args.post_ops
    cdef vec scale, shift
    cdef int r, v
    if args.accumulate:
        add_rows(accumulators, c, stride, lane_count, ROWS, VECTORS)
    if post_ops:
        for v in range(VECTORS):
            remaining = lane_count if v == VECTORS - 1 else LANES
            scale = load_partial(post_ops.scale + v * LANES, remaining) if post_ops.scale else splat(1)
            shift = load_partial(post_ops.shift + v * LANES, remaining) if post_ops.shift else splat(0)
            for r in range(ROWS):
                accumulators[r * VECTORS + v] = accumulators[r * VECTORS + v] * scale + shift
        if post_ops.addend:
            add_rows(accumulators, post_ops.addend + row * stride, stride, lane_count, ROWS, VECTORS)
        apply_relu(accumulators, ROWS, VECTORS, post_ops.clamp_max)
    for r in range(ROWS):
        for v in range(VECTORS):
            store_partial(c + v * LANES, accumulators[r * VECTORS + v], lane_count if v == VECTORS - 1 else LANES)
        c += stride


cdef inline int get_prefetch_interval(bint is_contiguous) noexcept nogil:
    """Return the distance between the rows of b that one call of the unrolled loop prefetches."""
    return 2 if is_contiguous else UNROLL_COUNT


cdef inline PanelLoop plan_panel_loop(const GemmArgs* args, int ROWS, int VECTORS) noexcept nogil:
    """Return the values that all microkernel calls on one panel share."""
    cdef PanelLoop loop
    loop.is_contiguous = (
        args.depth > 0 and args.b_stride == PANEL_WIDTH and is_contiguous(args.a_depth_offsets, args.depth)
    )
    # With too few calls, the unrolled loop would prefetch only some rows of the next block of packed weights.
    cdef bint has_enough_calls = args.rows > (get_prefetch_interval(loop.is_contiguous) - 1) * ROWS
    loop.is_unrolled = args.depth >= MIN_UNROLLED_DEPTH and (has_enough_calls or not args.b_end)
    # Prefetching stops at b_end: a prefetch of an unmapped page walks the page tables, which can make a product ten
    # times slower.
    loop.b_prefetch_offset = 0
    if args.b_end:
        loop.b_prefetch_offset = min(args.b_next_offset, args.b_end - args.b - args.depth * args.b_stride)
    loop.queued_line_count = min(MAX_PREFETCHES_PER_CALL, args.depth * ROWS * VECTORS // FMAS_PER_PREFETCH + 1)
    loop.c_prefetch = NULL
    if args.prefetch_c:
        loop.c_prefetch = args.c + ROWS * args.c_stride
    elif args.post_ops and args.post_ops.addend:
        loop.c_prefetch = args.post_ops.addend
    elif args.accumulate:
        loop.c_prefetch = args.c
    return loop


cdef inline void accumulate_outer_product(
    vec* accumulators, const real** a_rows, Py_ssize_t offset, const real* b, Py_ssize_t b_panel_stride, int ROWS,
    int VECTORS, bint LANEWISE,
) noexcept nogil:
    """Add the column at `offset` of `a_rows` times the row `b` to `accumulators`.

    If LANEWISE, each element of `a_rows` is a vector, as in a depthwise convolution, and is not broadcast.
    """
    cdef vec b_vectors[4]
    cdef vec a_value
    cdef int r, v
    for v in range(VECTORS):
        b_vectors[v] = load(b + (v * LANES if v < PANEL_VECTORS else b_panel_stride))
    if HAS_OUTER_PRODUCT and not LANEWISE:
        add_outer_product(accumulators, a_rows, offset, b_vectors, ROWS, VECTORS)
        return
    for r in range(ROWS):
        a_value = load(a_rows[r] + offset) if LANEWISE else splat(a_rows[r][offset])
        for v in range(VECTORS):
            accumulators[r * VECTORS + v] = accumulators[r * VECTORS + v] + a_value * b_vectors[v]


cdef inline void run_plain_loop(
    vec* accumulators, const GemmArgs* args, const real** a_rows, Py_ssize_t prefetch_offset, size_t call_index,
    int ROWS, int VECTORS, bint LANEWISE,
) noexcept nogil:
    """Add all outer products to `accumulators`, one at a time, while prefetching the block at b + prefetch_offset."""
    cdef const real* b = args.b
    cdef const Py_ssize_t* depth_offsets = args.a_depth_offsets
    cdef const Py_ssize_t* depth_offsets_end = depth_offsets + args.depth
    cdef Py_ssize_t b_stride = args.b_stride
    cdef Py_ssize_t b_panel_stride = args.b_panel_stride
    # Each call prefetches one vector of each row, or two if there are too few calls to cover a row's cache lines.
    cdef bint has_wide_rows = PANEL_WIDTH * sizeof(real) > 2 * CACHE_LINE_BYTES
    cdef bint prefetch_two = has_wide_rows and args.rows < 6 * PANEL_VECTORS
    if has_wide_rows:
        prefetch_offset += call_index * (1 + prefetch_two) % VECTORS * LANES
    while depth_offsets < depth_offsets_end:
        if VECTORS == PANEL_VECTORS:
            prefetch(b + prefetch_offset)
            if prefetch_two:
                prefetch(b + prefetch_offset + LANES)
        accumulate_outer_product(accumulators, a_rows, depth_offsets[0], b, b_panel_stride, ROWS, VECTORS, LANEWISE)
        depth_offsets += 1
        b += b_stride


cdef inline void run_unrolled_loop(
    vec* accumulators, const GemmArgs* args, const real** a_rows, Py_ssize_t prefetch_offset, size_t call_index,
    int ROWS, int VECTORS, bint CONTIGUOUS,
) noexcept nogil:
    """The equivalent of run_plain_loop in fewer instructions, which matters where two threads share a core.

    If CONTIGUOUS, b is packed and the rows of `a` are contiguous, so every address is a pointer plus a constant.
    """
    cdef const real* b = args.b
    cdef const Py_ssize_t* depth_offsets = args.a_depth_offsets
    cdef Py_ssize_t b_stride = PANEL_WIDTH if CONTIGUOUS else args.b_stride
    cdef Py_ssize_t b_panel_stride = args.b_panel_stride
    cdef Py_ssize_t k = depth_offsets[0] if CONTIGUOUS else 0
    cdef Py_ssize_t unrolled_end = k + <size_t>args.depth // UNROLL_COUNT * UNROLL_COUNT
    cdef Py_ssize_t end = k + args.depth
    cdef int prefetch_interval = get_prefetch_interval(CONTIGUOUS)
    cdef int i
    prefetch_offset += call_index % prefetch_interval * b_stride    # the calls prefetch alternate rows
    while True:
        for i in range(UNROLL_COUNT):
            if VECTORS == PANEL_VECTORS and i % prefetch_interval == 0:
                prefetch(b + prefetch_offset)
            accumulate_outer_product(
                accumulators, a_rows, k + i if CONTIGUOUS else depth_offsets[k + i], b, b_panel_stride, ROWS, VECTORS,
                False,
            )
            b = b + b_stride if CONTIGUOUS else pin_in_register(b + b_stride)
        k += UNROLL_COUNT
        if k == unrolled_end:
            break
    while k < end:
        accumulate_outer_product(
            accumulators, a_rows, k if CONTIGUOUS else depth_offsets[k], b, b_panel_stride, ROWS, VECTORS, False
        )
        b += b_stride
        k += 1


cdef inline void run_microkernel(
    const GemmArgs* args, const PanelLoop* loop, Py_ssize_t row, int ROWS, int VECTORS, bint LANEWISE
) noexcept nogil:
    """Compute ROWS rows by VECTORS vectors of c, from `row` on, with the accumulators in registers."""
    cdef vec accumulators[24]
    cdef const real* a_rows[12]
    cdef const real* prefetch_row
    cdef size_t call_index = ceil_div(row, 6)
    cdef int r, v, _
    issue_prefetches(args.prefetch_queue, loop.queued_line_count)
    if VECTORS > 1 and loop.c_prefetch and (not args.prefetch_c or row + 2 * ROWS <= args.rows):
        prefetch_row = loop.c_prefetch + row * args.c_stride
        for _ in range(ROWS):
            for v in range(VECTORS):
                prefetch(prefetch_row + v * LANES)
            prefetch_row += args.c_stride
    for r in range(ROWS):
        a_rows[r] = pin_in_register(args.a + args.a_row_offsets[row + r])
        for v in range(VECTORS):
            accumulators[r * VECTORS + v] = splat(0)
    # Only AVX2 is unrolled. Elsewhere an outer product takes long enough to amortize the plain loop's instructions.
    if not (HAS_OUTER_PRODUCT and ROWS >= 4 and VECTORS > 1 and loop.is_unrolled):
        run_plain_loop(accumulators, args, a_rows, loop.b_prefetch_offset, call_index, ROWS, VECTORS, LANEWISE)
    elif loop.is_contiguous:
        run_unrolled_loop(accumulators, args, a_rows, loop.b_prefetch_offset, call_index, ROWS, VECTORS, True)
    else:
        run_unrolled_loop(accumulators, args, a_rows, loop.b_prefetch_offset, call_index, ROWS, VECTORS, False)
    # Reloading the pointer through a volatile stops the compiler from computing the store addresses before the main
    # loop and spilling them.
    cdef volatile GemmArgsPointer reloaded_args = args
    args = reloaded_args
    cdef Py_ssize_t lane_count = args.columns - (VECTORS - 1) * LANES
    if lane_count >= LANES:
        store_accumulators(args, row, accumulators, LANES, ROWS, VECTORS)
    else:
        store_accumulators(args, row, accumulators, lane_count, ROWS, VECTORS)


cdef inline void run_all_rows(const GemmArgs* args, int ROWS, int VECTORS, bint LANEWISE) noexcept nogil:
    """Run the microkernel over all rows of c: ROWS at a time, then fewer for the remainder."""
    cdef Py_ssize_t row = 0
    cdef Py_ssize_t row_count = args.rows
    cdef PanelLoop loop = plan_panel_loop(args, ROWS, VECTORS)
    # Two calls of four rows are faster than one of six and one of two.
    while row_count - row >= ROWS and not (ROWS == 6 and row_count - row == 8):
        run_microkernel(args, &loop, row, ROWS, VECTORS, LANEWISE)
        row += ROWS
    while ROWS > 4 and row_count - row >= 4:
        run_microkernel(args, &loop, row, 4, VECTORS, LANEWISE)
        row += 4
    if row_count - row == 3:
        run_microkernel(args, &loop, row, 3, VECTORS, LANEWISE)
    elif row_count - row == 2:
        run_microkernel(args, &loop, row, 2, VECTORS, LANEWISE)
    elif row_count - row == 1:
        run_microkernel(args, &loop, row, 1, VECTORS, LANEWISE)


cdef inline void run_panel(const GemmArgs* args) noexcept nogil:
    """Compute one panel of c, with the microkernel shape that suits its width."""
    if args.columns <= LANES:
        run_all_rows(args, 8, 1, False)
    elif args.columns > PANEL_WIDTH and MAX_PANEL_WIDTH > PANEL_WIDTH:
        run_all_rows(args, 4, 3, False)
    elif args.columns > PANEL_WIDTH - LANES:
        run_all_rows(args, 6, PANEL_VECTORS, False)
    elif PANEL_VECTORS == 4:
        if args.columns <= 2 * LANES:
            run_all_rows(args, 8, 2, False)
        else:
            run_all_rows(args, 8, 3, False)


cdef inline Py_ssize_t count_panels(Py_ssize_t columns) noexcept nogil:
    """Return the number of gemm_panel calls for a product with `columns` columns."""
    return max(1, ceil_div(columns - (MAX_PANEL_WIDTH - PANEL_WIDTH), PANEL_WIDTH))


cdef inline Py_ssize_t get_panel_width(Py_ssize_t remaining_columns) noexcept nogil:
    """Return the width of the next panel."""
    return remaining_columns if remaining_columns <= MAX_PANEL_WIDTH else PANEL_WIDTH


cdef inline void run_blocked(const GemmArgs* args) noexcept nogil:
    """Compute a product one panel and one depth block at a time, so that the block of b stays in the L1 cache."""
    cdef GemmArgs block_args = args[0]
    cdef PostOps post_ops
    cdef Py_ssize_t block_count = ceil_div(args.depth, DEPTH_BLOCK)
    cdef Py_ssize_t block, panel, k
    for panel in range(count_panels(args.columns)):
        block_args.c = args.c + panel * PANEL_WIDTH
        block_args.columns = get_panel_width(args.columns - panel * PANEL_WIDTH)
        if args.post_ops:
            post_ops = offset_post_ops(args.post_ops, panel * PANEL_WIDTH, panel * PANEL_WIDTH)
        k = 0
        for block in range(block_count):
            block_args.depth = (args.depth if block == block_count - 1 else (block + 1) * args.depth // block_count) - k
            block_args.a_depth_offsets = args.a_depth_offsets + k
            block_args.b = args.b + panel * args.b_panel_stride + k * args.b_stride
            block_args.b_next_offset = block_args.depth * args.b_stride
            block_args.accumulate = args.accumulate or block > 0
            block_args.post_ops = &post_ops if args.post_ops and block == block_count - 1 else NULL
            gemm_panel(&block_args)
            k += block_args.depth


cdef inline void gemm_lanewise(const GemmArgs* args) noexcept nogil:
    """Compute c[r][j] (+)= the sum over k of a[r][k][j] * b[k][j]: an independent product for each column j."""
    cdef GemmArgs vector_args = args[0]
    cdef Py_ssize_t column
    for column from 0 <= column < args.columns by LANES:
        vector_args.a = args.a + column
        vector_args.b = args.b + column
        vector_args.c = args.c + column
        vector_args.columns = args.columns - column
        run_all_rows(&vector_args, 9, 1, True)


cdef inline void call_without_inlining(GemmFunction function, const GemmArgs* args) noexcept nogil:
    """Call `function` through a volatile pointer, so that a module has one copy of it and not one per call site."""
    cdef volatile GemmFunction opaque_function = function
    opaque_function(args)


cdef inline void gemm_panel(const GemmArgs* args) noexcept nogil:
    """Compute a product of at most MAX_PANEL_WIDTH columns."""
    call_without_inlining(run_panel, args)


cdef inline void gemm(GemmArgs* args) noexcept nogil:
    """Compute the product that `args` describes, of any size."""
    if args.depth <= DEPTH_BLOCK and args.columns <= MAX_PANEL_WIDTH:
        args.b_next_offset = args.b_panel_stride
        gemm_panel(args)
    else:
        call_without_inlining(run_blocked, args)
