# Reading through a Prologue: `apply_prologue` evaluates some of its pixels into a buffer, and `read_pixels` does so
# only if there is something to evaluate.
from simd.prefetch_queue cimport PrefetchQueue, queue_prefetch
from simd.channel_vectors cimport can_fold_pixels, load_channel_vector

cdef struct Prologue:
    # Represents values * scale + shift, followed by either a ReLU or + addend * addend_scale. NULL omits a step.
    const real* values          # (pixels, channels)
    const real* scale           # (channels,)
    const real* shift           # (channels,)
    const real* addend          # (pixels, channels)
    const real* addend_scale    # (channels,)
    bint has_relu
    real clamp_max              # the ReLU's upper bound, or infinity
    Py_ssize_t channels
    Prologue* segments          # if not NULL, this is their concatenation along the channels, and has no values
    Py_ssize_t segment_count


cdef Prologue bind_prologue(Kernel kernel, prologue, Py_ssize_t pixels, Py_ssize_t channels) except *:
    """Bind the arrays of a Python Prologue of shape (pixels, channels). None gives a Prologue without values."""
    cdef Prologue bound
    memset(&bound, 0, sizeof(bound))
    bound.channels = channels
    if prologue is None:
        return bound
    if prologue.segments:
        widths = [segment.values.shape[segment.values.ndim - 1] for segment in prologue.segments]
        if sum(widths) != channels:
            raise ValueError(f"the concatenated inputs have {widths} channels, expected {channels} in total")
        bound.segment_count = len(widths)
        byte_count = bound.segment_count * sizeof(Prologue)
        bound.segments = <Prologue*>kernel.bind_array(np.empty(byte_count, np.uint8), "uint8", byte_count, True)
        for i, segment in enumerate(prologue.segments):
            bound.segments[i] = bind_prologue(kernel, segment, pixels, widths[i])
        return bound
    bound.values = bind_input(kernel, prologue.values, pixels * channels)
    bound.addend = bind_input(kernel, prologue.addend, pixels * channels)
    bound.scale = bind_input(kernel, prologue.scale, channels)
    bound.shift = bind_input(kernel, prologue.shift, channels)
    bound.addend_scale = bind_input(kernel, prologue.addend_scale, channels)
    bound.has_relu = prologue.relu_max > 0
    bound.clamp_max = prologue.relu_max if bound.has_relu else INFINITY
    return bound


cdef inline bint is_identity(const Prologue* prologue) noexcept nogil:
    """Return whether `prologue` leaves its values unchanged."""
    return not (prologue.scale or prologue.shift or prologue.addend or prologue.has_relu or prologue.segments)


cdef inline void apply_prologue_to_column(
    const Prologue* prologue, Py_ssize_t offset, Py_ssize_t channel, Py_ssize_t rows, Py_ssize_t stride,
    Py_ssize_t lane_count, real* target, Py_ssize_t to_stride,
) noexcept nogil:
    """Evaluate `rows` vectors of `lane_count` values, `stride` apart from values[offset], into `target`.

    Lane 0 holds `channel`.
    """
    cdef vec scale = load_channel_vector(prologue.scale, channel, prologue.channels, 1)
    cdef vec shift = load_channel_vector(prologue.shift, channel, prologue.channels, 0)
    cdef vec clamp_min = splat(0 if prologue.has_relu else -INFINITY)
    cdef vec clamp_max = splat(prologue.clamp_max)
    cdef vec addend_scale, value
    cdef const real* values = prologue.values + offset
    cdef const real* addend
    cdef Py_ssize_t row
    if prologue.addend != NULL:
        addend = prologue.addend + offset
        addend_scale = load_channel_vector(prologue.addend_scale, channel, prologue.channels, 1)
        for row in range(rows):
            value = load_partial(addend + row * stride, lane_count) * addend_scale + shift
            store_partial(
                target + row * to_stride, load_partial(values + row * stride, lane_count) * scale + value, lane_count
            )
    else:
        for row in range(rows):
            value = load_partial(values + row * stride, lane_count) * scale + shift
            store_partial(target + row * to_stride, vmin(clamp_max, vmax(clamp_min, value)), lane_count)


cdef inline void apply_prologue_to_rows(
    const Prologue* shared_prologue, Py_ssize_t offset, Py_ssize_t rows, real* target, Py_ssize_t to_stride,
    bint HAS_ADDEND,
) noexcept nogil:
    """Evaluate `rows` wide pixels from values[offset] in memory order, which suits the hardware prefetcher."""
    cdef Prologue prologue = shared_prologue[0]
    cdef vec clamp_min = splat(0 if prologue.has_relu else -INFINITY)
    cdef vec clamp_max = splat(prologue.clamp_max)
    cdef vec value
    cdef const real* values = prologue.values + offset
    cdef const real* addend = prologue.addend + offset if HAS_ADDEND else values
    cdef Py_ssize_t _, c
    for _ in range(rows):
        for c from 0 <= c < prologue.channels by LANES:
            value = load(prologue.shift + c)
            if HAS_ADDEND:
                value = load(addend + c) * load(prologue.addend_scale + c) + value
            value = load(values + c) * load(prologue.scale + c) + value
            store(target + c, value if HAS_ADDEND else vmin(clamp_max, vmax(clamp_min, value)))
        values = values + prologue.channels
        addend = addend + prologue.channels
        target = target + to_stride


cdef void apply_prologue(
    const Prologue* prologue, Py_ssize_t pixel, Py_ssize_t count, real* target, Py_ssize_t stride
) noexcept nogil:
    """Evaluate `count` pixels, from index `pixel` on, into `target`, with `stride` values between pixels."""
    cdef Py_ssize_t channels = prologue.channels
    cdef Py_ssize_t offset = pixel * channels
    cdef Py_ssize_t size = count * channels
    cdef Py_ssize_t channel, rows, row_block, segment
    cdef bint is_wide = channels >= 4 * LANES and channels % LANES == 0 and prologue.scale and prologue.shift
    if prologue.segments != NULL:
        for segment in range(prologue.segment_count):
            apply_prologue(prologue.segments + segment, pixel, count, target, stride)
            target += prologue.segments[segment].channels
    elif stride == channels and is_identity(prologue):
        memcpy(target, prologue.values + offset, size * sizeof(real))
    elif stride == channels and can_fold_pixels(channels):
        rows = size // LANES
        apply_prologue_to_column(
            prologue, offset, channel=0, rows=rows, stride=LANES, lane_count=LANES, target=target, to_stride=LANES
        )
        if size % LANES:
            offset = offset + rows * LANES
            target = target + rows * LANES
            apply_prologue_to_column(
                prologue, offset, channel=0, rows=1, stride=0, lane_count=size % LANES, target=target, to_stride=0
            )
    elif is_wide and prologue.addend and prologue.addend_scale:
        apply_prologue_to_rows(prologue, offset, count, target, stride, True)
    elif is_wide and not prologue.addend:
        apply_prologue_to_rows(prologue, offset, count, target, stride, False)
    else:
        # A column keeps its scale and shift in registers, and short columns keep the reads almost sequential.
        row_block = count if channels <= LANES else 16
        while count > 0:
            rows = min(row_block, count)
            channel = 0
            while channel + LANES <= channels:
                apply_prologue_to_column(
                    prologue, offset + channel, channel, rows, channels, LANES, target + channel, stride
                )
                channel += LANES
            if channel < channels:
                apply_prologue_to_column(
                    prologue, offset + channel, channel, rows, channels, channels - channel, target + channel, stride
                )
            count -= rows
            offset += rows * channels
            target += rows * stride


cdef inline const real* read_pixels(
    const Prologue* prologue, Py_ssize_t pixel, Py_ssize_t count, real* buffer
) noexcept nogil:
    """Return `count` evaluated pixels from index `pixel` on: in place for an identity, and otherwise in `buffer`."""
    if is_identity(prologue):
        return prologue.values + pixel * prologue.channels
    apply_prologue(prologue, pixel, count, buffer, prologue.channels)
    return buffer


cdef void queue_prologue_prefetch(
    PrefetchQueue* queue, const Prologue* prologue, Py_ssize_t pixel, Py_ssize_t count
) noexcept nogil:
    """Queue what `apply_prologue` will read for `count` pixels from index `pixel` on."""
    cdef Py_ssize_t segment
    for segment in range(prologue.segment_count):
        queue_prologue_prefetch(queue, prologue.segments + segment, pixel, count)
    queue_prefetch(queue, prologue.values, pixel * prologue.channels, count * prologue.channels)
    queue_prefetch(queue, prologue.addend, pixel * prologue.channels, count * prologue.channels)
