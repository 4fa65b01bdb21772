# Products that skip the zeros of their left operand, such as a ReLU leaves in its output and its gradient.
#
# One row's accumulators fill the registers, and a bit mask selects the rows of b that it needs. That takes one load
# per multiply-add, so it is faster only if enough are skipped. Terms are added in the same order as in the dense
# microkernel, so the choice changes no result, unless a skipped zero would have multiplied an infinity or a NaN.

cdef enum:
    SPARSE_VECTORS = 8
    SPARSE_COLUMNS = SPARSE_VECTORS * LANES
    SPARSE_PANELS = SPARSE_COLUMNS // PANEL_WIDTH
    SPARSE_ROWS = 16 * MICROKERNEL_ROWS             # rows of `a` per block
    CHUNK_DEPTH = 64 >> (LANES > 8)                 # rows of b that stay in the L1 cache; one mask bit each
    MAX_CHUNKS = MAX_DEPTH_BLOCK // CHUNK_DEPTH
    DENSITY_SAMPLES = 64
    MAX_NONZERO_SAMPLES = 40 - 12 * (LANES > 8)     # shorter chunks must skip more to be faster


cdef bint is_sparse_enough(const GemmArgs* args) noexcept nogil:
    """Return whether skipping zeros should be faster, judging by a fixed sample of the values of `a`."""
    cdef Py_ssize_t nonzero_count = 0
    cdef Py_ssize_t i, row, column
    if args.columns < SPARSE_COLUMNS or args.depth < CHUNK_DEPTH // 4 or args.rows == 0:
        return False
    if args.rows * PANEL_VECTORS <= 4:  # the dense microkernel would have too few accumulators to hide latency
        return True
    for i in range(DENSITY_SAMPLES):
        row = i * args.rows // DENSITY_SAMPLES
        column = i * 40503 % 65536 * args.depth >> 16   # 40503 / 65536 is 1 / the golden ratio: an even scatter
        nonzero_count += args.a[args.a_row_offsets[row] + args.a_depth_offsets[column]] != 0
    return nonzero_count <= MAX_NONZERO_SAMPLES


cdef inline uint64_t compute_row_mask(
    const real* row, const Py_ssize_t* depth_offsets, Py_ssize_t depth
) noexcept nogil:
    """Return a mask whose bit k is set if row[depth_offsets[k]] is nonzero, for k < `depth` <= 64."""
    cdef uint64_t zeros = 0
    cdef Py_ssize_t k = 0
    if depth == CHUNK_DEPTH and is_contiguous(depth_offsets, CHUNK_DEPTH):
        for k from 0 <= k < CHUNK_DEPTH by LANES:
            zeros |= <uint64_t>mask_to_bits(equal(load(row + depth_offsets[0] + k), splat(0))) << k
    while k < depth:
        if k + LANES <= depth and is_contiguous(depth_offsets + k, LANES):
            zeros |= <uint64_t>mask_to_bits(equal(load(row + depth_offsets[k]), splat(0))) << k
            k += LANES
        else:
            zeros |= <uint64_t>(row[depth_offsets[k]] == 0) << k
            k += 1
    return ~zeros & ~<uint64_t>0 >> 64 - depth


cdef inline void compute_interleaved_masks(
    const real* rows, const Py_ssize_t* depth_offsets, Py_ssize_t depth, uint64_t* masks
) noexcept nogil:
    """Write the masks of LANES rows that start at consecutive addresses, as those of a transposed matrix do."""
    cdef integer halves[2][LANES]
    cdef ivec bits
    cdef vec lowest_bit_set = from_bits(splat_int(1))
    cdef Py_ssize_t half, k, i
    for half in range(2):
        bits = splat_int(0)
        for k in range(min(depth, 32 * half + 32) - 1, 32 * half - 1, -1):
            bits = bits << 1 | to_bits(blend(equal(load(rows + depth_offsets[k]), splat(0)), splat(0), lowest_bit_set))
        store_int(halves[half], bits)
    for i in range(LANES):
        masks[i] = <uint32_t>halves[0][i] | <uint64_t><uint32_t>halves[1][i] << 32


cdef void compute_masks(const GemmArgs* args, Py_ssize_t k, Py_ssize_t depth, uint64_t* masks) noexcept nogil:
    """Write one mask for each row of `a`, of its nonzero values in columns [k, k + depth)."""
    cdef Py_ssize_t row = 0
    while row < args.rows:
        if row + LANES <= args.rows and is_contiguous(args.a_row_offsets + row, LANES):
            compute_interleaved_masks(args.a + args.a_row_offsets[row], args.a_depth_offsets + k, depth, masks + row)
            row += LANES
        else:
            masks[row] = compute_row_mask(args.a + args.a_row_offsets[row], args.a_depth_offsets + k, depth)
            row += 1


cdef struct DepthChunk:
    const real* panels[SPARSE_PANELS]   # the chunk's first row in each panel of b
    Py_ssize_t k, depth
    const uint64_t* masks
    Py_ssize_t prefetch_offset          # to the chunk of b to prefetch, or 0 for none


cdef inline void accumulate_row(
    vec* accumulators, const real* a, const Py_ssize_t* depth_offsets, uint64_t bits, const real** panels,
    Py_ssize_t b_stride, bint CONTIGUOUS,
) noexcept nogil:
    """For each set bit i of `bits`, add element i of the row `a` times row i of `panels` to `accumulators`."""
    cdef Py_ssize_t i, v, offset
    cdef vec value
    a = pin_in_register(a)
    while bits:
        i = count_trailing_zeros(bits)
        bits &= bits - 1
        value = splat(a[i if CONTIGUOUS else depth_offsets[i]])
        offset = <Py_ssize_t>pin_in_register(<real*>(i * b_stride))    # one index register serves all panels
        for v in range(SPARSE_VECTORS):
            accumulators[v] = (
                accumulators[v] + value * load(panels[v // PANEL_VECTORS] + offset + v % PANEL_VECTORS * LANES)
            )


cdef inline void prefetch_values(const real* values, int COUNT, bint INTO_L1) noexcept nogil:
    """Prefetch COUNT values into the L1 or the L2 cache."""
    cdef int i
    for i from 0 <= i < COUNT by CACHE_LINE_BYTES // sizeof(real):
        if INTO_L1:
            prefetch_l1(values + i)
        else:
            prefetch(values + i)


cdef inline void multiply_chunk_rows(
    const GemmArgs* args, const DepthChunk* chunk, real* partials, bint CONTIGUOUS
) noexcept nogil:
    """Multiply every row of `a` by one chunk of b. `partials` (rows, SPARSE_COLUMNS) holds the sums between chunks.

    CONTIGUOUS means that the values of a row of `a` are consecutive.
    """
    cdef vec accumulators[SPARSE_VECTORS]
    cdef const real* panels[SPARSE_PANELS]
    cdef const Py_ssize_t* depth_offsets = <Py_ssize_t*>pin_in_register(<real*>(args.a_depth_offsets + chunk.k))
    cdef const real* a = args.a + depth_offsets[0] * CONTIGUOUS
    cdef Py_ssize_t prefetches_per_row = ceil_div(CHUNK_DEPTH, args.rows) if chunk.prefetch_offset else 0
    cdef Py_ssize_t row, prefetch_row, i, v
    cdef bint is_last_chunk = chunk.k + chunk.depth == args.depth
    for v in range(SPARSE_PANELS):
        panels[v] = chunk.panels[v]
    for row in range(args.rows):
        prefetch_row = min(row + 2, args.rows - 1)
        issue_prefetches(args.prefetch_queue, SPARSE_VECTORS)
        for i in range(row * prefetches_per_row, min(CHUNK_DEPTH, (row + 1) * prefetches_per_row)):
            for v in range(SPARSE_PANELS):
                prefetch_values(panels[v] + chunk.prefetch_offset + i * args.b_stride, PANEL_WIDTH, False)
        if is_last_chunk:
            prefetch_values(args.c + prefetch_row * args.c_stride, SPARSE_COLUMNS, False)
            if args.post_ops and args.post_ops.addend:
                prefetch_values(args.post_ops.addend + prefetch_row * args.c_stride, SPARSE_COLUMNS, False)
        if CONTIGUOUS:
            prefetch_values(a + args.a_row_offsets[prefetch_row], CHUNK_DEPTH, True)
        for v in range(SPARSE_VECTORS):
            accumulators[v] = load(partials + v * LANES) if chunk.k else splat(0)
        accumulate_row(
            accumulators, a + args.a_row_offsets[row], depth_offsets, chunk.masks[row], panels,
            PANEL_WIDTH if CONTIGUOUS else args.b_stride, CONTIGUOUS,
        )
        if is_last_chunk:
            store_accumulators(args, row, accumulators, LANES, 1, SPARSE_VECTORS)
        else:
            for v in range(SPARSE_VECTORS):
                store(partials + v * LANES, accumulators[v])
        partials += SPARSE_COLUMNS


cdef void multiply_chunk(const GemmArgs* args, const DepthChunk* chunk, real* partials) noexcept nogil:
    """Call the specialization of multiply_chunk_rows that suits the operands' layout."""
    if args.b_stride == PANEL_WIDTH and is_contiguous(args.a_depth_offsets + chunk.k, chunk.depth):
        multiply_chunk_rows(args, chunk, partials, True)
    else:
        multiply_chunk_rows(args, chunk, partials, False)


ctypedef void (*ChunkFunction)(const GemmArgs*, const DepthChunk*, real*) noexcept nogil


cdef void multiply_sparse_columns(GemmArgs* args, PostOps* post_ops) noexcept nogil:
    """Compute every complete group of SPARSE_COLUMNS columns, and advance `args` and `post_ops` to the remainder."""
    cdef uint64_t masks[MAX_CHUNKS][SPARSE_ROWS]
    cdef real partials_buffer[SPARSE_ROWS * SPARSE_COLUMNS + CACHE_LINE_BYTES]
    cdef DepthChunk chunk
    cdef Py_ssize_t k, v
    # If this function were inlined, its addresses would be recomputed for each multiply-add.
    cdef volatile ChunkFunction opaque_function = multiply_chunk
    for k from 0 <= k < args.depth by CHUNK_DEPTH:
        compute_masks(args, k, min(CHUNK_DEPTH, args.depth - k), masks[k // CHUNK_DEPTH])
    while args.columns >= SPARSE_COLUMNS:
        for k from 0 <= k < args.depth by CHUNK_DEPTH:
            chunk.k = k
            chunk.depth = min(CHUNK_DEPTH, args.depth - k)
            chunk.masks = masks[k // CHUNK_DEPTH]
            for v in range(SPARSE_PANELS):
                chunk.panels[v] = args.b + v * args.b_panel_stride + k * args.b_stride
            chunk.prefetch_offset = (
                CHUNK_DEPTH * args.b_stride
                if k + CHUNK_DEPTH < args.depth
                else SPARSE_PANELS * args.b_panel_stride - k * args.b_stride
            )
            # Do not prefetch past the end of b, or for so few rows that they read only part of the chunk.
            if (
                not args.b_end
                or args.rows < 4
                or chunk.prefetch_offset + CHUNK_DEPTH * args.b_stride > args.b_end - chunk.panels[SPARSE_PANELS - 1]
            ):
                chunk.prefetch_offset = 0
            opaque_function(args, &chunk, <real*>round_up(<Py_ssize_t>&partials_buffer[0], CACHE_LINE_BYTES))
        args.b = args.b + SPARSE_PANELS * args.b_panel_stride
        args.c = args.c + SPARSE_COLUMNS
        args.columns = args.columns - SPARSE_COLUMNS
        post_ops[0] = offset_post_ops(post_ops, SPARSE_COLUMNS, SPARSE_COLUMNS)


cdef void gemm_sparse(const GemmArgs* full_args, Py_ssize_t depth_block) noexcept nogil:
    """Compute the same product as `gemm`, skipping zeros if `a` has enough of them.

    A block of `a`, at most `depth_block` deep, stays in the L2 cache while it is multiplied by every panel.
    """
    cdef GemmArgs args = full_args[0]
    cdef PostOps post_ops = PostOps(NULL, NULL, NULL, 0)
    cdef bint is_sparse = is_sparse_enough(full_args)
    cdef Py_ssize_t row_block = args.rows
    cdef Py_ssize_t block_count = max(1, ceil_div(args.depth, depth_block))
    cdef Py_ssize_t top, block, k
    if is_sparse or (args.columns > SPARSE_COLUMNS and args.rows * args.depth > SPARSE_ROWS * depth_block):
        row_block = round_up(ceil_div(args.rows, ceil_div(args.rows, SPARSE_ROWS)), 2 * MICROKERNEL_ROWS)
    for top from 0 <= top < full_args.rows by row_block:
        args.a_row_offsets = full_args.a_row_offsets + top
        args.rows = min(row_block, full_args.rows - top)
        for block in range(block_count):
            k = block * full_args.depth // block_count
            args.a_depth_offsets = full_args.a_depth_offsets + k
            args.b = full_args.b + k * args.b_stride
            args.c = full_args.c + top * args.c_stride
            args.depth = (block + 1) * full_args.depth // block_count - k
            args.columns = full_args.columns
            args.accumulate = full_args.accumulate or block > 0
            args.post_ops = NULL
            if full_args.post_ops and block == block_count - 1:
                post_ops = offset_post_ops(full_args.post_ops, top * args.c_stride, 0)
                args.post_ops = &post_ops
            if is_sparse:
                multiply_sparse_columns(&args, &post_ops)
            if args.columns:
                gemm_unblocked(&args)
