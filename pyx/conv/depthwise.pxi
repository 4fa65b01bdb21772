# Depthwise convolution, with one filter per channel. It uses depthwise_strips.pxi if it can, else the lanewise GEMM.

cdef enum:
    # A step of the strip loops has about so many outputs, and enough pixels to amortize the epilogue's sums.
    STEP_VALUES = 1024
    STEP_PIXELS = 24


cdef class DepthwiseConv(RowBlockKernel):
    """Convolves `source` into the epilogue, and correlates it with `grad_operand` into `partials`.

    In the forward pass, `source` is x. In the backward pass it is dy, dilated by the stride, the filters are `flipped`,
    and `grad_operand` is x. One read of dy then serves both gradients.
    """

    cdef Prologue source, grad_operand
    cdef const real* weights
    cdef real* partial_sums
    cdef public object partials                 # the caller sums and then releases them
    cdef Py_ssize_t taps, pixels_per_vector, padded_channels
    cdef Py_ssize_t rows_per_step, ring_mask    # for strips: output rows at a time, and the input ring buffer's mask
    cdef Py_ssize_t pass_count                  # 2 if both the output and the weight gradient are computed
    cdef bint flipped, uses_strips
    cdef bint needs_prefetch                    # the arrays do not fit the L2 cache
    cdef const Py_ssize_t* pixel_offsets
    cdef const Py_ssize_t* tap_offsets
    cdef ThreadScratch weight_scratch, gradient_scratch, input_scratch

    def __init__(self, window, batch_size, input_dilation, flipped, source, weights, epilogue, grad_operand):
        cdef Py_ssize_t channels = window.channels
        cdef Py_ssize_t pixels = batch_size * window.out_height * window.out_width
        self.taps = window.filter_y * window.filter_x
        self.pass_count = 2 if epilogue is not None and grad_operand is not None else 1
        self.flipped = flipped
        self.pixels_per_vector = 1
        self.flops = 2.0 * pixels * channels * self.taps * self.pass_count / (input_dilation[0] * input_dilation[1])
        if can_fold_pixels(channels) and window.stride_x == 1 and window.out_width * channels % LANES == 0:
            self.pixels_per_vector = LANES // channels
        self.window = window._asdict()
        self.uses_strips = self.pixels_per_vector == 1 and supports_strips(&self.window) and max(input_dilation) <= 2
        block_pixels = max(L1_BLOCK_SIZE // channels, 3 * window.filter_y * window.out_width)
        if self.uses_strips:    # its row blocks need not fit the cache, only balance the threads
            block_pixels = max(block_pixels, pixels // (8 * get_pool_size() - 7))
        self.plan_row_blocks(window, batch_size, block_pixels, 1, get_pool_size())
        self.partition_work(self.block_count, pixels * channels * (2 + self.taps // 4))
        self.needs_prefetch = (
            max(pixels, batch_size * window.height * window.width) * channels > L2_BLOCK_SIZE * self.thread_count
        )
        self.padded_channels = round_up(channels, LANES)
        self.weight_scratch = allocate_thread_scratch(self, self.taps * self.padded_channels)
        self.gradient_scratch = allocate_thread_scratch(self, self.taps * self.padded_channels)
        if self.uses_strips:
            # With no prologue to evaluate, tall strips use the cache better.
            self.plan_steps(
                input_dilation[0], input_dilation[1], STRIP_WIDTH if self.pass_count == 1 and source.is_identity else 1
            )
        else:
            self.allocate_patches(
                self.max_samples, self.max_rows, window.out_width, input_dilation[0], input_dilation[1]
            )
            self.pixel_offsets = bind_offsets(self, self.build_pixel_offsets()[::self.pixels_per_vector].copy())
            self.tap_offsets = bind_offsets(self, self.build_tap_offsets(1))
        self.source = bind_prologue(self, source, batch_size * window.height * window.width, channels)
        self.grad_operand = bind_prologue(self, grad_operand, pixels, channels)
        self.weights = bind_input(self, weights, self.taps * channels)
        self.bind_epilogue(epilogue, pixels, channels)
        if grad_operand is not None:
            self.input_scratch = allocate_thread_scratch(
                self, (self.rows_per_step * window.out_width if self.uses_strips else self.max_pixels) * channels
            )
            self.partials = allocate_array((self.thread_count, self.taps * channels), get_real_dtype())
            self.partial_sums = bind_output(self, self.partials, self.partials.size)

    cdef void plan_steps(self, Py_ssize_t input_dilation_y, Py_ssize_t input_dilation_x, Py_ssize_t min_rows) except *:
        """Choose the output rows per step of the strip loops, and allocate a ring buffer for their input rows."""
        cdef const Window* window = &self.window
        cdef Py_ssize_t rows = max(
            min_rows, ceil_div(max(STEP_PIXELS, STEP_VALUES // window.channels), window.out_width)
        )
        self.padded_layout.input_dilation_y = input_dilation_y
        self.padded_layout.input_dilation_x = input_dilation_x
        self.rows_per_step = ceil_div(self.max_rows, max(1, self.max_rows // rows))
        while (
            self.ring_mask + 1
            < min(window.height, ceil_div(self.count_input_rows(self.rows_per_step), input_dilation_y))
        ):
            self.ring_mask = 2 * self.ring_mask + 1
        self.patch_scratch = allocate_thread_scratch(self, (self.ring_mask + 1) * window.width * window.channels)

    cdef inline Py_ssize_t get_tap_offset(self, Py_ssize_t tap) noexcept nogil:
        """Return the offset of `tap` in weight_scratch and gradient_scratch."""
        return (self.taps - 1 - tap if self.flipped else tap) * self.padded_channels

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Pad the weights, compute row blocks [begin, end), and store this thread's partial gradient."""
        cdef Py_ssize_t channels = self.window.channels
        cdef Py_ssize_t tap, c
        cdef real* padded_weights = get_scratch(self.weight_scratch, thread_index)
        cdef real* sums = get_scratch(self.gradient_scratch, thread_index)
        for tap in range(self.taps):
            for c from 0 <= c < channels by LANES:
                store(
                    padded_weights + self.get_tap_offset(tap) + c,
                    load_channel_vector(self.weights + tap * channels, c, channels, 0),
                )
        if self.partial_sums != NULL:
            fill_zeros(sums, self.taps * self.padded_channels)
        FusedKernel.compute_range(self, begin, end, thread_index)
        if self.partial_sums != NULL:
            for tap in range(self.taps):
                sum_partials(
                    sums + self.get_tap_offset(tap), self.pixels_per_vector, channels, channels, 1,
                    self.partial_sums + (thread_index * self.taps + tap) * channels,
                )

    cdef void compute_item(
        self, Py_ssize_t item, bint is_first_item, const Epilogue* epilogue, int thread_index
    ) noexcept nogil:
        """Compute the output and the weight gradient of one row block."""
        cdef RowBlock block = self.get_row_block(item)
        if self.uses_strips:
            self.compute_with_strips(block, epilogue, thread_index)
            return
        cdef PrefetchQueue queue
        self.queue_next_block(&queue, item, &self.source, &self.grad_operand)
        cdef GemmArgs args = create_gemm_args()
        args.prefetch_queue = &queue
        args.a = self.read_patch(&self.source, block, is_first_item, thread_index)
        args.columns = self.pixels_per_vector * self.window.channels
        if self.partial_sums != NULL:
            apply_prologue(
                &self.grad_operand, block.first_pixel, block.pixels, get_scratch(self.input_scratch, thread_index),
                self.window.channels,
            )
            args.a_row_offsets = self.tap_offsets
            args.a_depth_offsets = self.pixel_offsets
            args.rows = self.taps
            args.depth = block.pixels // self.pixels_per_vector
            args.b = get_scratch(self.input_scratch, thread_index)
            args.b_stride = args.columns
            args.c = get_scratch(self.gradient_scratch, thread_index)
            args.c_stride = self.padded_channels
            args.accumulate = True
            gemm_lanewise(&args)
        if epilogue.values != NULL:
            args.a_row_offsets = self.pixel_offsets
            args.a_depth_offsets = self.tap_offsets
            args.rows = block.pixels // self.pixels_per_vector
            args.depth = self.taps
            args.b = get_scratch(self.weight_scratch, thread_index)
            args.b_stride = self.padded_channels
            args.c = epilogue.values + block.first_pixel * self.window.channels
            args.c_stride = args.columns
            args.accumulate = False
            gemm_lanewise(&args)
            apply_epilogue(epilogue, block.first_pixel, block.pixels)

    cdef void compute_with_strips(self, RowBlock block, const Epilogue* epilogue, int thread_index) noexcept nogil:
        """Compute `block` a few rows at a time, so that they stay in the L1 cache from the prologue to the epilogue."""
        cdef const Window* window = &self.window
        cdef Py_ssize_t pixel = block.first_pixel
        cdef Py_ssize_t sample, top, next_input_row, count, pixels, input_pixels, image_pixel
        cdef Py_ssize_t strip_count = (
            ceil_div(window.out_width, STRIP_WIDTH // window.stride_x) * max(1, window.channels // LANES)
        )
        cdef Span input_rows
        cdef PrefetchQueue queue
        cdef StripArgs args = StripArgs(
            window[0],
            self.padded_layout.input_dilation_y - 1,
            self.padded_layout.input_dilation_x - 1,
            image=get_scratch(self.patch_scratch, thread_index),
            ring_mask=self.ring_mask,
            filters=NULL,
            rows=Span(0, 0),
            output=NULL,
            epilogue=epilogue,
            prefetch_queue=&queue,
            prefetch_rate=0,
        )
        if epilogue.addend or not fits_post_ops(epilogue):
            args.epilogue = NULL
        for sample in range(block.first_sample, block.first_sample + block.samples):
            next_input_row = 0
            image_pixel = sample * window.height * window.width
            for top from block.first_row <= top < block.first_row + block.rows by self.rows_per_step:
                args.rows = Span(top, min(top + self.rows_per_step, block.first_row + block.rows))
                count = args.rows.end - top
                input_rows = get_unpadded_range(
                    top * window.stride_y - window.pad_y, self.count_input_rows(count), window.height,
                    args.dilation_shift_y,
                )
                pixels = count * window.out_width
                next_input_row = max(next_input_row, input_rows.begin)
                if is_identity(&self.source):
                    args.image = self.source.values + image_pixel * window.channels
                    args.ring_mask = -1
                    next_input_row = max(0, input_rows.end)
                while next_input_row < input_rows.end:
                    count = min(input_rows.end, (next_input_row | args.ring_mask) + 1) - next_input_row
                    apply_prologue(
                        &self.source, image_pixel + next_input_row * window.width, count * window.width,
                        get_scratch(self.patch_scratch, thread_index)
                        + (next_input_row & args.ring_mask) * window.width * window.channels,
                        window.channels,
                    )
                    next_input_row += count
                input_pixels = ceil_div(self.rows_per_step * window.stride_y, 1 + args.dilation_shift_y) * window.width
                self.queue_next_step(
                    &queue, epilogue, image_pixel + next_input_row * window.width, input_pixels, pixel + pixels
                )
                args.prefetch_rate = ceil_div(
                    count_queued_lines(&queue), strip_count * (args.rows.end - top) * self.pass_count
                )
                if self.partial_sums != NULL:
                    args.filters = get_scratch(self.gradient_scratch, thread_index)
                    args.output = <real*>read_pixels(
                        &self.grad_operand, pixel, pixels, get_scratch(self.input_scratch, thread_index)
                    )
                    run_strips(&args, is_weight_grad=True)
                if epilogue.values != NULL:
                    args.filters = get_scratch(self.weight_scratch, thread_index)
                    args.output = epilogue.values + pixel * window.channels
                    run_strips(&args, is_weight_grad=False)
                    if not args.epilogue:
                        apply_epilogue(epilogue, pixel, pixels)
                pixel += pixels

    cdef inline void queue_next_step(
        self, PrefetchQueue* queue, const Epilogue* epilogue, Py_ssize_t input_pixel, Py_ssize_t input_count,
        Py_ssize_t output_pixel,
    ) noexcept nogil:
        """Reset `queue` to what the next step will access, from `input_pixel` and `output_pixel` on."""
        cdef const Window* window = &self.window
        cdef Py_ssize_t output_count = min(
            self.rows_per_step * window.out_width, self.batch_size * window.out_height * window.out_width - output_pixel
        )
        queue.count = 0
        if self.needs_prefetch:
            queue_epilogue_prefetch(queue, epilogue, output_pixel, output_count)
            queue_prologue_prefetch(queue, &self.grad_operand, output_pixel, output_count)
            queue_prologue_prefetch(
                queue, &self.source, input_pixel,
                min(input_count, self.batch_size * window.height * window.width - input_pixel),
            )
