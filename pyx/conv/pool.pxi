# Max and average pooling. `argmax` holds each maximum's index within its window, clipped to the image, as a real.

cdef inline Span clip_window(
    Py_ssize_t output_index, Py_ssize_t stride, Py_ssize_t pad, Py_ssize_t window_size, Py_ssize_t image_size
) noexcept nogil:
    """Return the range of the window of `output_index` that lies inside the image, along one axis."""
    cdef Py_ssize_t start = output_index * stride - pad
    return Span(max(start, 0), min(start + window_size, image_size))


cdef inline void pool_window(
    const real* window_start, Py_ssize_t row_stride, Py_ssize_t channels, Py_ssize_t rows, Py_ssize_t columns,
    bint is_max, real* output, real* argmax,
) noexcept nogil:
    """Write the maximum or mean of one (rows, columns, channels) window to `output`. `argmax` may be NULL."""
    cdef vec value, maximum_value, max_index, total, row_total
    cdef Py_ssize_t c, y, x
    for c from 0 <= c < channels by LANES:
        maximum_value = splat(-INFINITY)
        max_index = splat(0)
        total = splat(0)
        for y in range(rows):
            row_total = splat(0)
            for x in range(columns):
                value = load_partial(window_start + y * row_stride + x * channels + c, channels - c)
                row_total = row_total + value
                if is_max:
                    max_index = blend(less(maximum_value, value), splat(y * columns + x), max_index)
                    maximum_value = vmax(value, maximum_value)
            total = total + row_total
        # vmax discards NaN, but the sum propagates it.
        value = blend(equal(total, total), maximum_value, total) if is_max else total * splat(1.0 / (rows * columns))
        store_partial(output + c, value, channels - c)
        if is_max and argmax != NULL:
            store_partial(argmax + c, max_index, channels - c)


cdef inline void pool_window_backward(
    real* window_start, Py_ssize_t row_stride, Py_ssize_t channels, Py_ssize_t rows, Py_ssize_t columns, bint is_max,
    Py_ssize_t begin, Py_ssize_t end, const real* dy, const real* argmax,
) noexcept nogil:
    """Add one output's gradient `dy` (channels,) to rows [begin, end) of its window."""
    cdef vec gradient, max_index, contribution
    cdef Py_ssize_t c, y, x
    cdef real* target
    for c from 0 <= c < channels by LANES:
        gradient = load_partial(dy + c, channels - c)
        max_index = load_partial(argmax + c, channels - c) if is_max else splat(0)
        contribution = gradient * splat(1.0 / (rows * columns))
        for y in range(rows):
            if begin <= y < end:
                for x in range(columns):
                    if is_max:
                        contribution = blend(equal(max_index, splat(y * columns + x)), gradient, splat(0))
                    target = window_start + y * row_stride + x * channels + c
                    store_partial(target, load_partial(target, channels - c) + contribution, channels - c)


cdef inline void pool_row(
    const Window* window, real* image, Span rows, Py_ssize_t begin, Py_ssize_t end, real* pooled, real* argmax,
    bint IS_MAX, bint BACKWARD, PrefetchQueue* queue,
) noexcept nogil:
    """Run the forward or backward pass on one row of windows, which covers `rows` of `image`.

    The backward pass writes only image rows [begin, end). Small square windows get constant sizes, so that their loops
    unroll.
    """
    cdef Py_ssize_t height = rows.end - rows.begin
    cdef Py_ssize_t channels = window.channels
    cdef Py_ssize_t row_stride = window.width * channels
    cdef Py_ssize_t x, width
    cdef Py_ssize_t prefetch_lines = ceil_div(
        window.stride_x * window.stride_y * channels * sizeof(real), CACHE_LINE_BYTES
    )
    cdef Span columns
    cdef real* window_start
    begin = begin - rows.begin
    end = end - rows.begin
    for x in range(window.out_width):
        columns = clip_window(x, window.stride_x, window.pad_x, window.filter_x, window.width)
        window_start = image + rows.begin * row_stride + columns.begin * channels
        width = columns.end - columns.begin
        issue_prefetches(queue, prefetch_lines)
        if height == width == 2:
            dispatch_pool_window(window_start, row_stride, channels, 2, 2, IS_MAX, BACKWARD, begin, end, pooled, argmax)
        elif height == width == 3:
            dispatch_pool_window(window_start, row_stride, channels, 3, 3, IS_MAX, BACKWARD, begin, end, pooled, argmax)
        else:
            dispatch_pool_window(
                window_start, row_stride, channels, height, width, IS_MAX, BACKWARD, begin, end, pooled, argmax
            )
        pooled += channels
        if argmax != NULL:
            argmax += channels


cdef inline void dispatch_pool_window(
    real* window_start, Py_ssize_t row_stride, Py_ssize_t channels, Py_ssize_t rows, Py_ssize_t columns, bint is_max,
    bint backward, Py_ssize_t begin, Py_ssize_t end, real* pooled, real* argmax,
) noexcept nogil:
    """Call pool_window or pool_window_backward. `pooled` is the output or its gradient."""
    if backward:
        pool_window_backward(window_start, row_stride, channels, rows, columns, is_max, begin, end, pooled, argmax)
    else:
        pool_window(window_start, row_stride, channels, rows, columns, is_max, pooled, argmax)


cdef class PoolKernel(RowBlockKernel):
    """The state that the forward and backward kernels share."""

    cdef Prologue prologue
    cdef real* argmax
    cdef bint is_max
    cdef ThreadScratch input_scratch

    cdef void plan_pooling(self, window, batch_size, is_max, argmax) except *:
        """Plan the row blocks, and bind `argmax`, which has the output's shape."""
        cdef Py_ssize_t inputs_per_output = (
            window.channels * window.height * window.width // (window.out_height * window.out_width)
        )
        cdef Py_ssize_t block_pixels = max(1, 2 * L1_BLOCK_SIZE // max(inputs_per_output, 1))
        self.plan_row_blocks(window, batch_size, block_pixels, 1, get_pool_size())
        self.partition_work(self.block_count, 2 * batch_size * window.height * window.width * window.channels)
        self.is_max = is_max
        self.argmax = bind_output(self, argmax, batch_size * window.out_height * window.out_width * window.channels)


cdef class PoolForward(PoolKernel):
    """Writes the pooled `x` through an epilogue. `argmax` may be None."""

    def __init__(self, window, batch_size, is_max, x, epilogue, argmax):
        self.plan_pooling(window, batch_size, is_max, argmax)
        self.prologue = bind_prologue(self, x, batch_size * window.height * window.width, window.channels)
        self.bind_epilogue(epilogue, batch_size * window.out_height * window.out_width, window.channels)
        self.input_scratch = allocate_thread_scratch(
            self, self.count_input_rows(self.max_rows) * window.width * window.channels
        )

    cdef void compute_item(
        self, Py_ssize_t item, bint is_first_item, const Epilogue* epilogue, int thread_index
    ) noexcept nogil:
        """Pool one row block."""
        cdef Window window = self.window
        cdef RowBlock block = self.get_row_block(item)
        cdef Span rows
        cdef Span input_rows = clip_window(
            block.first_row, window.stride_y, window.pad_y, self.count_input_rows(block.rows), window.height
        )
        cdef Py_ssize_t offset = block.first_pixel * window.channels
        cdef Py_ssize_t sample, y
        cdef real* image
        cdef real* argmax
        cdef PrefetchQueue queue
        self.queue_next_block(&queue, item, &self.prologue, NULL)
        for sample in range(block.first_sample, block.first_sample + block.samples):
            image = (
                <real*>read_pixels(
                    &self.prologue, (sample * window.height + input_rows.begin) * window.width,
                    (input_rows.end - input_rows.begin) * window.width, get_scratch(self.input_scratch, thread_index),
                )
                - input_rows.begin * window.width * window.channels
            )
            for y in range(block.first_row, block.first_row + block.rows):
                rows = clip_window(y, window.stride_y, window.pad_y, window.filter_y, window.height)
                if self.is_max:
                    argmax = NULL if self.argmax == NULL else self.argmax + offset
                    pool_row(&window, image, rows, 0, 0, epilogue.values + offset, argmax, True, False, &queue)
                else:
                    pool_row(&window, image, rows, 0, 0, epilogue.values + offset, NULL, False, False, &queue)
                offset += window.out_width * window.channels
        apply_epilogue(epilogue, block.first_pixel, block.pixels)


cdef class PoolBackward(PoolKernel):
    """Writes the input gradient through an epilogue."""

    def __init__(self, window, batch_size, is_max, dy, epilogue, argmax):
        if is_max and argmax is None:
            raise ValueError("the backward pass of max pooling requires argmax")
        self.plan_pooling(window, batch_size, is_max, argmax)
        self.prologue = bind_prologue(self, dy, batch_size * window.out_height * window.out_width, window.channels)
        self.bind_epilogue(epilogue, batch_size * window.height * window.width, window.channels)
        self.input_scratch = allocate_thread_scratch(self, window.out_width * window.channels)

    cdef void compute_item(
        self, Py_ssize_t item, bint is_first_item, const Epilogue* epilogue, int thread_index
    ) noexcept nogil:
        """Compute the gradient of one row block's owned input rows, from every window that overlaps them."""
        cdef Window window = self.window
        cdef RowBlock block = self.get_row_block(item)
        cdef RowBlock owned_inputs = self.get_owned_inputs(block)
        cdef Py_ssize_t sample, y, pixel
        cdef Py_ssize_t end = owned_inputs.first_row + owned_inputs.rows
        cdef real* dy
        cdef real* image
        cdef Span rows
        cdef PrefetchQueue queue
        queue.count = 0
        queue_prefetch(
            &queue, epilogue.values, (owned_inputs.first_pixel + owned_inputs.pixels) * window.channels,
            owned_inputs.pixels * window.channels,
        )
        queue_prefetch(
            &queue, epilogue.gate_input, owned_inputs.first_pixel * window.channels,
            owned_inputs.pixels * window.channels,
        )
        fill_zeros(epilogue.values + owned_inputs.first_pixel * window.channels, owned_inputs.pixels * window.channels)
        for sample in range(block.first_sample, block.first_sample + block.samples):
            image = epilogue.values + sample * window.height * window.width * window.channels
            for y in range(max(0, block.first_row - self.count_halo_rows()), block.first_row + block.rows):
                pixel = (sample * window.out_height + y) * window.out_width
                dy = <real*>read_pixels(
                    &self.prologue, pixel, window.out_width, get_scratch(self.input_scratch, thread_index)
                )
                rows = clip_window(y, window.stride_y, window.pad_y, window.filter_y, window.height)
                if self.is_max:
                    pool_row(
                        &window, image, rows, owned_inputs.first_row, end, dy, self.argmax + pixel * window.channels,
                        True, True, &queue,
                    )
                else:
                    pool_row(&window, image, rows, owned_inputs.first_row, end, dy, NULL, False, True, &queue)
        apply_epilogue(epilogue, owned_inputs.first_pixel, owned_inputs.pixels)
