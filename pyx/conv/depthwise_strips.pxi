# The loops for common depthwise filters. The lanewise GEMM loads one value per multiply-add; here each loaded value
# serves every tap of a filter row. The image is read without padding: the zeros of the padding, and those that a
# stride inserts between the pixels of dy, are skipped.
#
# A strip is a few columns wide. It is computed from top to bottom, so that the input rows which consecutive outputs
# share stay in the cache. Upper-case parameters are compile-time constants.

cdef enum:
    STRIP_WIDTH = 8     # output columns at stride 1; stride 2 has half as many

cdef struct StripArgs:
    Window window
    int dilation_shift_y, dilation_shift_x  # log2 of the input dilation: 0 or 1
    const real* image
    Py_ssize_t ring_mask                    # image row y is stored at row y & ring_mask of a ring buffer
    real* filters  # (taps, channels rounded up to LANES): the weights, or their gradient's sums
    Span rows                               # of the output
    real* output                            # the first of those rows; an input of the weight gradient
    const Epilogue* epilogue                # if not NULL, its scale, shift and ReLU are applied before the store
    PrefetchQueue* prefetch_queue
    Py_ssize_t prefetch_rate                # cache lines to prefetch for each vector of a strip's row

cdef struct StripRow:
    # One output row of a strip, and the input pixels that it reads.
    real* output
    const real* pixels      # the strip's first input column, in image row 0
    real* filters           # the filter row that multiplies the first input row
    Py_ssize_t output_count
    Span rows
    unsigned column_mask    # bit i is set if input column i of the strip is not padding


cdef inline bint supports_strips(const Window* window) noexcept nogil:
    """Return whether these loops support the filter of `window`."""
    return window.dilation_y == window.dilation_x == 1 and window.filter_x in (3, 5, 7) and window.stride_x <= 2


cdef inline void compute_strip_vector(
    const StripArgs* args, const StripRow* strip, int TAPS, int STRIDE, bint WEIGHT_GRAD, Py_ssize_t channel,
    Py_ssize_t lane_count,
) noexcept nogil:
    """Compute one vector of channels of one strip row.

    Normally the taps are given and the outputs are accumulated. With WEIGHT_GRAD it is the reverse.
    """
    cdef Py_ssize_t channels = args.window.channels
    cdef Py_ssize_t tap_stride = round_up(channels, LANES)
    cdef Py_ssize_t row
    cdef const real* pixel
    cdef real* output = strip.output + channel
    cdef real* filters = strip.filters + channel
    cdef vec outputs[STRIP_WIDTH]
    cdef vec taps[7]
    cdef vec value, scale, shift
    cdef int i, tap
    for i in range(STRIP_WIDTH // STRIDE):
        outputs[i] = (
            load_partial(output + i * channels, lane_count) if WEIGHT_GRAD and i < strip.output_count else splat(0)
        )
    for row in range(strip.rows.begin, strip.rows.end):
        pixel = strip.pixels + (row & args.ring_mask) * args.window.width * channels + channel
        for tap in range(TAPS):
            taps[tap] = splat(0) if WEIGHT_GRAD else load(filters + tap * tap_stride)
        for i in range(STRIP_WIDTH - STRIDE + TAPS):
            if strip.column_mask & 1 << i:
                value = load_partial(pixel, lane_count)
                pixel += channels
                for tap in range(TAPS):
                    if 0 <= i - tap < STRIP_WIDTH and (i - tap) % STRIDE == 0:
                        if WEIGHT_GRAD:
                            taps[tap] += value * outputs[(i - tap) // STRIDE]
                        else:
                            outputs[(i - tap) // STRIDE] += value * taps[tap]
        if WEIGHT_GRAD:
            for tap in range(TAPS):
                store(filters + tap * tap_stride, load(filters + tap * tap_stride) + taps[tap])
        filters += TAPS * tap_stride << args.dilation_shift_y
    if WEIGHT_GRAD:
        return
    if args.epilogue:
        scale = load_partial(args.epilogue.scale + channel, lane_count) if args.epilogue.scale else splat(1)
        shift = load_partial(args.epilogue.shift + channel, lane_count) if args.epilogue.shift else splat(0)
        for i in range(STRIP_WIDTH // STRIDE):
            outputs[i] = outputs[i] * scale + shift
        apply_relu(outputs, STRIP_WIDTH // STRIDE, 1, args.epilogue.clamp_max)
    for i in range(STRIP_WIDTH // STRIDE):
        if i < strip.output_count:
            store_partial(output, outputs[i], lane_count)
            output += channels


cdef inline Span get_unpadded_range(
    Py_ssize_t start, Py_ssize_t count, Py_ssize_t size, int dilation_shift
) noexcept nogil:
    """Return the pixels, of `size` along an axis, that lie in `count` dilated positions from `start` on."""
    return Span(
        max(0, start + dilation_shift >> dilation_shift), min(size, start + count + dilation_shift >> dilation_shift)
    )


cdef inline void compute_strips(const StripArgs* shared_args, int TAPS, int STRIDE, bint WEIGHT_GRAD) noexcept nogil:
    """Compute every strip of the output rows `args.rows`."""
    cdef StripArgs args = shared_args[0]    # a local copy cannot alias the stores
    cdef const Window* window = &args.window
    cdef Py_ssize_t full_vector_channels = window.channels - window.channels % LANES
    cdef Py_ssize_t x, y, i, top, left, channel
    cdef Span rows, columns
    cdef StripRow strip
    for x from 0 <= x < window.out_width by STRIP_WIDTH // STRIDE:
        left = x * STRIDE - window.pad_x
        columns = get_unpadded_range(left, STRIP_WIDTH - STRIDE + TAPS, window.width, args.dilation_shift_x)
        strip.column_mask = 0
        strip.output_count = window.out_width - x
        for i in range(columns.begin, columns.end):
            strip.column_mask |= 1 << (i << args.dilation_shift_x) - left
        for y in range(args.rows.begin, args.rows.end):
            top = y * window.stride_y - window.pad_y
            rows = get_unpadded_range(top, window.filter_y, window.height, args.dilation_shift_y)
            strip.rows = rows
            strip.pixels = args.image + columns.begin * window.channels
            strip.filters = (
                args.filters + ((rows.begin << args.dilation_shift_y) - top) * TAPS * round_up(window.channels, LANES)
            )
            strip.output = args.output + ((y - args.rows.begin) * window.out_width + x) * window.channels
            for channel from 0 <= channel < full_vector_channels by LANES:
                issue_prefetches(args.prefetch_queue, args.prefetch_rate)
                compute_strip_vector(&args, &strip, TAPS, STRIDE, WEIGHT_GRAD, channel, LANES)
            if full_vector_channels < window.channels:
                compute_strip_vector(
                    &args, &strip, TAPS, STRIDE, WEIGHT_GRAD, full_vector_channels,
                    window.channels - full_vector_channels,
                )


cdef inline void dispatch_strip_stride(const StripArgs* args, int TAPS, bint is_weight_grad) noexcept nogil:
    """Call compute_strips with a constant stride. The weight gradient's stride is always 1."""
    if is_weight_grad:
        compute_strips(args, TAPS, 1, True)
    elif args.window.stride_x == 1:
        compute_strips(args, TAPS, 1, False)
    else:
        compute_strips(args, TAPS, 2, False)


cdef void run_strips(const StripArgs* args, bint is_weight_grad) noexcept nogil:
    """Compute the output or the weight gradient, with the filter width as a constant so that the loops unroll."""
    if args.window.filter_x == 3:
        dispatch_strip_stride(args, 3, is_weight_grad)
    elif args.window.filter_x == 5:
        dispatch_strip_stride(args, 5, is_weight_grad)
    else:
        dispatch_strip_stride(args, 7, is_weight_grad)
