# Writing through an Epilogue: `apply_epilogue` applies its operations to a kernel's raw output, and stores the result.
from simd.prefetch_queue cimport PrefetchQueue, queue_prefetch
from simd.channel_vectors cimport can_fold_pixels, load_channel_vector

cdef enum:
    # The operations, in the order in which they are applied.
    OP_AFFINE = 1                   # multiply by scale, and add shift
    OP_ADD = 2                      # add a residual, or another consumer's contribution to a gradient
    OP_RELU = 4                     # clamp to [0, clamp_max]
    OP_RELU_BACKWARD = 8            # 0 unless 0 < gate_input * gate_scale + gate_shift < gate_max
    OP_ACTIVATION_BACKWARD = 16     # multiply by gate_input, which then holds the activation's derivatives
    OP_SUM_SQUARES = 32             # sum y and y * y: batch norm's statistics, or a bias gradient
    OP_SUM_PRODUCTS = 64            # sum y and y * (norm_input - norm_mean): batch norm's gradient
    OP_ACTIVATION = 128             # any other activation; it combines only with OP_AFFINE and OP_ADD

cdef enum:
    L1_BLOCK_SIZE = 4096    # values that stay in the L1 cache from one pass over them to the next
    MIN_COLUMN_ROWS = 32    # a column of this many rows amortizes loading its per-channel operands
    MAX_COLUMN_ROWS = 256   # a longer column would lose accuracy in its single-precision sums

cdef struct Epilogue:
    int operations, activation
    Py_ssize_t channels
    real clamp_max, gate_max, negative_slope
    # These arrays are (pixels, channels).
    real* values        # NULL if only the sums are needed
    real* derivatives   # of the activation, for the backward pass; may be NULL
    const real* addend
    const real* gate_input
    const real* norm_input
    # These arrays are (channels,).
    const real* scale
    const real* shift
    const real* gate_scale
    const real* gate_shift
    const real* norm_mean
    double* sums        # this thread's two rows, get_sums_stride(channels) apart


cdef inline Py_ssize_t get_sums_stride(Py_ssize_t channels) noexcept nogil:
    """Return the distance between the two rows of a thread's sums."""
    return round_up(channels, LANES)


cdef inline void apply_epilogue_to_column(
    const Epilogue* shared_epilogue, const real* raw, Py_ssize_t offset, Py_ssize_t channel, Py_ssize_t rows,
    Py_ssize_t stride, Py_ssize_t lane_count, int operations,
) noexcept nogil:
    """Apply `operations` to `rows` vectors of `lane_count` values, `stride` apart, from `raw` to values[offset].

    Lane 0 holds `channel`.
    """
    cdef Epilogue epilogue = shared_epilogue[0]     # a local copy cannot alias the stores, so it stays in registers
    cdef vec scale = splat(1)
    cdef vec shift = splat(0)
    cdef vec gate_scale = splat(1)
    cdef vec gate_shift = splat(0)
    cdef vec pivot = splat(0)
    cdef vec first_sum = splat(0)
    cdef vec second_sum = splat(0)
    cdef vec value, pre_activation
    cdef bint needs_store = (
        operations & ~(OP_SUM_SQUARES | OP_SUM_PRODUCTS)
        or (epilogue.values != NULL and raw != epilogue.values + offset)
    )
    cdef Py_ssize_t row, i
    if operations & OP_AFFINE:
        scale = load_channel_vector(epilogue.scale, channel, epilogue.channels, 1)
        shift = load_channel_vector(epilogue.shift, channel, epilogue.channels, 0)
    if operations & OP_RELU_BACKWARD:
        gate_scale = load_channel_vector(epilogue.gate_scale, channel, epilogue.channels, 1)
        gate_shift = load_channel_vector(epilogue.gate_shift, channel, epilogue.channels, 0)
    if operations & OP_SUM_SQUARES:
        # Sums are taken relative to the first value, so that a large mean does not cancel the variance.
        pivot = load_partial(raw, lane_count)
    if operations & OP_SUM_PRODUCTS:
        pivot = load_channel_vector(epilogue.norm_mean, channel, epilogue.channels, 0)
    for row in range(rows):
        i = offset + row * stride
        value = load_partial(raw + row * stride, lane_count)
        if operations & OP_AFFINE:
            value = value * scale + shift
        if operations & OP_ADD:
            value = value + load_partial(epilogue.addend + i, lane_count)
        if operations & OP_RELU:
            value = vmin(splat(epilogue.clamp_max), vmax(splat(0), value))
        if operations & OP_RELU_BACKWARD:
            pre_activation = load_partial(epilogue.gate_input + i, lane_count) * gate_scale + gate_shift
            value = blend(
                less(splat(0), pre_activation) & less(pre_activation, splat(epilogue.gate_max)), value, splat(0)
            )
        if operations & OP_ACTIVATION_BACKWARD:
            value = value * load_partial(epilogue.gate_input + i, lane_count)
        if needs_store:
            store_partial(epilogue.values + i, value, lane_count)
        if operations & OP_SUM_SQUARES:
            first_sum = first_sum + (value - pivot)
            second_sum = second_sum + (value - pivot) * (value - pivot)
        if operations & OP_SUM_PRODUCTS:
            first_sum = first_sum + value
            second_sum = second_sum + value * (load_partial(epilogue.norm_input + i, lane_count) - pivot)
    if operations & (OP_SUM_SQUARES | OP_SUM_PRODUCTS):
        pivot = pivot if operations & OP_SUM_SQUARES else splat(0)
        accumulate_sums(epilogue.sums + channel, get_sums_stride(epilogue.channels), first_sum, second_sum, pivot, rows)


cdef inline void apply_activation_to_column(
    const Epilogue* shared_epilogue, const real* raw, Py_ssize_t offset, Py_ssize_t channel, Py_ssize_t rows,
    Py_ssize_t stride, Py_ssize_t lane_count, int activation,
) noexcept nogil:
    """The equivalent of apply_epilogue_to_column for an epilogue with OP_ACTIVATION."""
    cdef Epilogue epilogue = shared_epilogue[0]
    cdef vec scale = load_channel_vector(epilogue.scale, channel, epilogue.channels, 1)
    cdef vec shift = load_channel_vector(epilogue.shift, channel, epilogue.channels, 0)
    cdef vec value, derivative
    cdef Py_ssize_t row, i
    for row in range(rows):
        i = offset + row * stride
        value = load_partial(raw + row * stride, lane_count) * scale + shift
        if epilogue.addend:
            value = value + load_partial(epilogue.addend + i, lane_count)
        store_partial(
            epilogue.values + i, evaluate_activation(activation, splat(epilogue.negative_slope), value, &derivative),
            lane_count,
        )
        if epilogue.derivatives:
            store_partial(epilogue.derivatives + i, derivative, lane_count)


cdef void dispatch_activation_column(
    const Epilogue* epilogue, const real* raw, Py_ssize_t offset, Py_ssize_t channel, Py_ssize_t rows,
    Py_ssize_t stride, Py_ssize_t lane_count,
) noexcept nogil:
    """Call apply_activation_to_column, specialized for whole vectors of the most expensive activations."""
    if lane_count >= LANES and epilogue.activation == GELU:
        apply_activation_to_column(epilogue, raw, offset, channel, rows, stride, LANES, GELU)
    elif lane_count >= LANES and epilogue.activation == SILU:
        apply_activation_to_column(epilogue, raw, offset, channel, rows, stride, LANES, SILU)
    else:
        apply_activation_to_column(epilogue, raw, offset, channel, rows, stride, lane_count, epilogue.activation)


cdef inline void accumulate_sums(
    double* sums, Py_ssize_t stride, vec first_sum, vec second_sum, vec pivot, double count
) noexcept nogil:
    """Add two sums of `count` values, taken relative to `pivot`, to the float64 rows `sums` and `sums + stride`.

    Lanes past the end of a column must be 0.
    """
    cdef real first_sums[LANES]
    cdef real second_sums[LANES]
    cdef real pivots[LANES]
    cdef double center, total
    cdef int i
    store(first_sums, first_sum)
    store(second_sums, second_sum)
    store(pivots, pivot)
    for i in range(LANES):
        center = pivots[i]
        total = first_sums[i]
        sums[i] += total + count * center
    for i in range(LANES):
        center = pivots[i]
        total = first_sums[i]
        sums[stride + i] += center * (2 * total + count * center) + second_sums[i]


cdef void dispatch_epilogue_column(
    const Epilogue* epilogue, const real* raw, Py_ssize_t offset, Py_ssize_t channel, Py_ssize_t rows,
    Py_ssize_t stride, Py_ssize_t lane_count,
) noexcept nogil:
    """Call apply_epilogue_to_column. Common sets of operations are passed as constants, to get branch-free loops."""
    cdef int operations = epilogue.operations
    if operations & OP_ACTIVATION:
        dispatch_activation_column(epilogue, raw, offset, channel, rows, stride, lane_count)
    elif lane_count < LANES:
        apply_epilogue_to_column(epilogue, raw, offset, channel, rows, stride, lane_count, operations)
    elif operations == OP_SUM_SQUARES:
        apply_epilogue_to_column(epilogue, raw, offset, channel, rows, stride, LANES, OP_SUM_SQUARES)
    elif operations == OP_AFFINE:
        apply_epilogue_to_column(epilogue, raw, offset, channel, rows, stride, LANES, OP_AFFINE)
    elif operations == OP_AFFINE | OP_RELU:
        apply_epilogue_to_column(epilogue, raw, offset, channel, rows, stride, LANES, OP_AFFINE | OP_RELU)
    elif operations == OP_AFFINE | OP_ADD:
        apply_epilogue_to_column(epilogue, raw, offset, channel, rows, stride, LANES, OP_AFFINE | OP_ADD)
    elif operations == OP_AFFINE | OP_ADD | OP_RELU:
        apply_epilogue_to_column(epilogue, raw, offset, channel, rows, stride, LANES, OP_AFFINE | OP_ADD | OP_RELU)
    elif operations == OP_RELU_BACKWARD | OP_SUM_PRODUCTS:
        apply_epilogue_to_column(
            epilogue, raw, offset, channel, rows, stride, LANES, OP_RELU_BACKWARD | OP_SUM_PRODUCTS
        )
    elif operations == OP_ADD | OP_RELU_BACKWARD | OP_SUM_PRODUCTS:
        apply_epilogue_to_column(
            epilogue, raw, offset, channel, rows, stride, LANES, OP_ADD | OP_RELU_BACKWARD | OP_SUM_PRODUCTS
        )
    elif operations == OP_ACTIVATION_BACKWARD | OP_SUM_PRODUCTS:
        apply_epilogue_to_column(
            epilogue, raw, offset, channel, rows, stride, LANES, OP_ACTIVATION_BACKWARD | OP_SUM_PRODUCTS
        )
    else:
        apply_epilogue_to_column(epilogue, raw, offset, channel, rows, stride, LANES, operations)


cdef void apply_epilogue_to_channels(
    const Epilogue* epilogue, const real* raw, Py_ssize_t pixel, Py_ssize_t count, Py_ssize_t begin, Py_ssize_t end
) noexcept nogil:
    """Apply the epilogue to channels [begin, end) of `count` pixels, from index `pixel` on.

    `begin` is a multiple of LANES. `raw` points to the first of these pixels, and may point into epilogue.values.
    """
    cdef Py_ssize_t stride = epilogue.channels
    cdef Py_ssize_t offset = pixel * stride
    cdef Py_ssize_t tail = 0
    cdef Py_ssize_t channel, rows, row_block
    if epilogue.operations == 0 and raw == epilogue.values + offset:
        return
    if can_fold_pixels(stride):     # treat it as one column of whole vectors, and a tail
        tail = count * stride % LANES
        count = count * stride // LANES
        stride = end = LANES
    row_block = max(MIN_COLUMN_ROWS, min(MAX_COLUMN_ROWS, L1_BLOCK_SIZE // stride))
    if epilogue.operations & OP_ACTIVATION and stride >= 256:
        row_block = 8   # rows that are a power of two apart compete for a few cache sets
    while count > 0:
        rows = min(row_block, count)
        channel = begin
        while channel < end:
            dispatch_epilogue_column(epilogue, raw + channel, offset + channel, channel, rows, stride, end - channel)
            channel += LANES
        count -= rows
        raw += rows * stride
        offset += rows * stride
    if tail:
        dispatch_epilogue_column(epilogue, raw, offset, channel=0, rows=1, stride=0, lane_count=tail)


cdef inline void apply_epilogue(const Epilogue* epilogue, Py_ssize_t pixel, Py_ssize_t count) noexcept nogil:
    """Apply the epilogue in place to `count` raw pixels that the kernel has just written to epilogue.values."""
    apply_epilogue_to_channels(
        epilogue, epilogue.values + pixel * epilogue.channels, pixel, count, 0, epilogue.channels
    )


cdef inline bint fits_post_ops(const Epilogue* epilogue) noexcept nogil:
    """Return whether the microkernel's PostOps can apply the whole epilogue while the results are in registers."""
    return epilogue.operations and not epilogue.operations & ~(OP_AFFINE | OP_ADD | OP_RELU)


cdef inline PostOps get_post_ops(const Epilogue* epilogue, Py_ssize_t pixel, Py_ssize_t channel) noexcept nogil:
    """Return the epilogue as PostOps for the block of the output that starts at `pixel` and `channel`."""
    cdef PostOps post_ops = PostOps(epilogue.scale, epilogue.shift, epilogue.addend, epilogue.clamp_max)
    return offset_post_ops(&post_ops, pixel * epilogue.channels + channel, channel)


cdef inline void queue_epilogue_prefetch(
    PrefetchQueue* queue, const Epilogue* epilogue, Py_ssize_t pixel, Py_ssize_t count
) noexcept nogil:
    """Queue what `apply_epilogue` will access, except gate_input, which the weight gradient has just read."""
    queue_prefetch(queue, epilogue.values, pixel * epilogue.channels, count * epilogue.channels)
    queue_prefetch(queue, epilogue.addend, pixel * epilogue.channels, count * epilogue.channels)
    if epilogue.norm_input != epilogue.gate_input:
        queue_prefetch(queue, epilogue.norm_input, pixel * epilogue.channels, count * epilogue.channels)
