# The direct convolution, as an implicit GEMM: the im2col matrix of a row block times the weights.

cdef enum:
    ROW_BLOCK_PIXELS = 256
    COLUMN_CHUNK = 48   # rows of the im2col matrix's gradient that are held at one time
    ALIASING_STRIDE = 128   # rows that are a multiple of so many values apart map to few cache sets


cdef inline bint needs_no_padding(const Window* window) noexcept nogil:
    """Return whether every window lies entirely inside the image."""
    return (
        window.pad_y == window.pad_x == 0
        and (window.out_height - 1) * window.stride_y + (window.filter_y - 1) * window.dilation_y < window.height
        and (window.out_width - 1) * window.stride_x + (window.filter_x - 1) * window.dilation_x < window.width
    )


cdef class DirectConv(RowBlockKernel):
    """The geometry and the im2col offset tables that the forward and backward kernels share."""

    cdef Prologue x
    cdef Py_ssize_t filters, groups, taps, group_channels, group_filters
    cdef Py_ssize_t partition_count     # of the weights; each thread works on one
    cdef const real* weights
    cdef PanelLayout panels
    # The im2col matrix is normally implicit: its rows are read from the patch through offset tables. It is built
    # explicitly for a dilated filter, which has no long contiguous runs, and for a strided 1x1 filter, whose pixels
    # would map to few cache sets. A pointwise (1x1, stride 1) filter needs no patch.
    cdef bint is_pointwise, skips_pixels, uses_im2col
    cdef bint reads_in_place            # with no padding and an identity prologue, the input serves as the patch
    cdef const Py_ssize_t* pixel_offsets
    cdef const Py_ssize_t* tap_offsets
    cdef ThreadScratch column_scratch

    cdef void set_geometry(self, window, batch_size, filters, groups) except *:
        """Derive the sizes, the FLOP count and the im2col strategy from the convolution's shape."""
        self.filters = filters
        self.groups = groups
        self.taps = window.filter_y * window.filter_x
        self.group_channels = window.channels // groups
        self.group_filters = filters // groups
        self.skips_pixels = self.taps == 1 and window.stride_y * window.stride_x > 1
        self.is_pointwise = (
            self.taps == window.stride_y == window.stride_x == 1
            and (window.height, window.width) == (window.out_height, window.out_width)
        )
        self.uses_im2col = groups == 1 and (self.skips_pixels or (window.dilation_x > 1 and window.filter_x > 1))
        self.flops = 2.0 * batch_size * window.out_height * window.out_width * self.taps * self.group_channels * filters

    cdef void bind_im2col_input(self, x) except *:
        """Bind the prologue `x`, allocate its scratch buffers and build the offset tables.

        Call `partition_work` first.
        """
        cdef const Window* window = &self.window
        cdef Py_ssize_t row_size = self.taps * window.channels
        self.x = bind_prologue(self, x, self.batch_size * window.height * window.width, window.channels)
        self.reads_in_place = is_identity(&self.x) and needs_no_padding(window)
        if self.reads_in_place:
            self.padded_layout.padded_width = window.width
            self.patch_rows = window.height
            self.patch_size = window.height * window.width * window.channels
        elif not self.is_pointwise:
            self.allocate_patches(self.max_samples, self.max_rows, window.out_width, 1, 1)
        if self.is_pointwise or self.uses_im2col:
            self.column_scratch = allocate_thread_scratch(self, self.max_pixels * row_size)
            pixel_offsets = build_offset_table((self.max_pixels, row_size))
            tap_offsets = build_offset_table((self.taps * self.group_channels, 1))
        else:
            pixel_offsets = self.build_pixel_offsets()
            tap_offsets = self.build_tap_offsets(self.group_channels)
        self.pixel_offsets = bind_offsets(self, pixel_offsets)
        self.tap_offsets = bind_offsets(self, tap_offsets)

    cdef const real* read_im2col_matrix(self, RowBlock block, bint is_first_item, int thread_index) noexcept nogil:
        """Return the base address at which the two offset tables find the im2col matrix of `block`."""
        if self.is_pointwise:
            return read_pixels(&self.x, block.first_pixel, block.pixels, get_scratch(self.column_scratch, thread_index))
        cdef Window window = self.window
        cdef const real* patch
        if self.reads_in_place:
            patch = (
                self.x.values
                + (block.first_sample * window.height + block.first_row * window.stride_y) * window.width
                * window.channels
            )
        else:
            patch = self.read_patch(&self.x, block, is_first_item, thread_index)
        if not self.uses_im2col:
            return patch
        cdef Py_ssize_t pixels = block.rows * window.out_width
        cdef Py_ssize_t i
        window.height = self.patch_rows
        window.width = self.padded_layout.padded_width
        window.pad_y = 0
        window.pad_x = 0
        for i in range(block.samples):
            im2col_rows(
                &window, patch + i * self.patch_size,
                get_scratch(self.column_scratch, thread_index) + i * pixels * self.taps * window.channels, 0, pixels,
            )
        return get_scratch(self.column_scratch, thread_index)


cdef class DirectConvForward(DirectConv):
    """The output, from weights that PackWeights made of (1, taps * channels / groups, groups, filters / groups)."""

    cdef bint prefetch_output   # the output does not fit the cache

    def __init__(self, window, batch_size, filters, groups, x, packed, epilogue):
        self.set_geometry(window, batch_size, filters, groups)
        self.panels = get_panel_layout(self.taps * self.group_channels, self.group_filters)
        self.weights = bind_input(self, packed, groups * self.panels.size)
        cdef Py_ssize_t pixels = batch_size * window.out_height * window.out_width
        # If the weights are larger than the images, the threads partition the filters, so that each reads only its own.
        cdef bint has_large_weights = (
            groups == 1 and pixels < self.taps * filters and pixels < ROW_BLOCK_PIXELS * get_pool_size()
        )
        self.partition_count = choose_panel_partitions(
            get_pool_size(), self.panels, filters if has_large_weights else 1
        )
        self.plan_row_blocks(window, batch_size, ROW_BLOCK_PIXELS, 1, get_pool_size() // self.partition_count)
        cdef double cost = self.flops / FLOPS_PER_COST_UNIT + pixels * filters
        self.partition_work(self.block_count * self.partition_count, cost)
        self.prefetch_output = self.partition_count == 1 and pixels * filters > 4 * L2_BLOCK_SIZE * self.thread_count
        self.bind_im2col_input(x)
        self.bind_epilogue(epilogue, pixels, filters)

    cdef void compute_item(
        self, Py_ssize_t item, bint is_first_item, const Epilogue* epilogue, int thread_index
    ) noexcept nogil:
        """Compute one partition of the filters for one row block."""
        cdef RowBlock block = self.get_row_block(item % self.block_count)
        cdef Span filter_range = get_partition_columns(self.filters, item // self.block_count, self.partition_count)
        cdef Py_ssize_t group
        cdef const real* columns = self.read_im2col_matrix(block, is_first_item, thread_index)
        cdef real* output = epilogue.values + block.first_pixel * self.filters
        cdef PrefetchQueue queue
        queue.count = 0
        if not self.skips_pixels:
            self.queue_next_block(&queue, item % self.block_count, &self.x, NULL)
        queue_prefetch(&queue, epilogue.addend, block.first_pixel * self.filters, block.pixels * self.filters)
        queue_prefetch(
            &queue, epilogue.values if self.prefetch_output else NULL, block.first_pixel * self.filters,
            block.pixels * self.filters,
        )
        cdef GemmArgs args = create_gemm_args()
        set_packed_operand(&args, self.panels)
        args.a_row_offsets = self.pixel_offsets
        args.a_depth_offsets = self.tap_offsets
        args.prefetch_queue = &queue
        args.c_stride = self.filters
        args.rows = block.pixels
        args.accumulate = False
        args.columns = (filter_range.end - filter_range.begin) // self.groups
        args.b_end = self.weights + self.groups * self.panels.size
        cdef PostOps post_ops
        cdef bint uses_post_ops = fits_post_ops(epilogue)
        for group in range(self.groups):
            args.a = columns + group * self.group_channels
            args.b = self.weights + group * self.panels.size + filter_range.begin * args.depth
            args.c = output + group * self.group_filters + filter_range.begin
            if uses_post_ops:
                post_ops = get_post_ops(epilogue, block.first_pixel, group * self.group_filters + filter_range.begin)
                args.post_ops = &post_ops
            gemm_sparse(&args, DEPTH_BLOCK)
        if not uses_post_ops:
            apply_epilogue_to_channels(
                epilogue, output, block.first_pixel, block.pixels, filter_range.begin, filter_range.end
            )


cdef class DirectConvBackward(DirectConv):
    """The input gradient, if there is an `epilogue`, and the weight gradient, if there is an `x`.

    Each row of `partials` receives the sum over some of the pixels; a single row is `weight_grad` itself. Without an
    epilogue, up to `max_partitions` threads share a row, each with its own range of the weights.

    `packed` holds the transposes of (1, taps * channels, 1, filters) or, with groups, of (taps, channels / groups,
    groups, filters / groups).
    """

    cdef Prologue dy
    cdef real* partial_sums
    cdef public object partials     # the caller sums and then releases them
    cdef Py_ssize_t dy_stride
    cdef const Py_ssize_t* dy_row_offsets
    cdef const Py_ssize_t* unit_offsets
    cdef ThreadScratch input_scratch, column_grad_scratch

    def __init__(self, window, batch_size, filters, groups, x, dy, packed, epilogue, weight_grad, max_partitions):
        self.set_geometry(window, batch_size, filters, groups)
        if x is not None and epilogue is not None:
            self.flops *= 2
        cdef Py_ssize_t pixels = batch_size * window.out_height * window.out_width
        cdef double cost = self.flops / FLOPS_PER_COST_UNIT + pixels * filters
        self.partition_work(get_pool_size(), cost)
        self.partition_count = min(max_partitions, self.thread_count) if epilogue is None else 1
        while self.thread_count % self.partition_count:
            self.partition_count -= 1
        # The halo rows above a row block are computed twice, so a block is several times as tall as its halo.
        cdef Py_ssize_t halo_rows = (
            (window.filter_y - 1) * window.dilation_y // window.stride_y if epilogue is not None else 0
        )
        self.plan_row_blocks(
            window, batch_size, max(ROW_BLOCK_PIXELS, 16 * halo_rows * window.out_width), 1,
            self.thread_count // self.partition_count,
        )
        self.partition_work(self.block_count * self.partition_count, cost)
        self.dy = bind_prologue(self, dy, pixels, filters)
        # The weight gradient rereads each panel of dy many times, so its rows must not map to the same cache sets.
        self.dy_stride = pad_stride(filters) if x is not None and filters % ALIASING_STRIDE == 0 else filters
        self.input_scratch = allocate_thread_scratch(
            self, (self.max_pixels + halo_rows * window.out_width) * self.dy_stride
        )
        self.bind_epilogue(epilogue, batch_size * window.height * window.width, window.channels)
        if epilogue is not None:
            self.panels = get_panel_layout(self.group_filters, self.group_channels * (self.taps if groups == 1 else 1))
            self.weights = bind_input(self, packed, (1 if groups == 1 else self.taps * groups) * self.panels.size)
            self.dy_row_offsets = bind_offsets(
                self, build_offset_table((max(self.max_pixels, COLUMN_CHUNK), self.dy_stride))
            )
            self.unit_offsets = bind_offsets(self, build_offset_table((self.group_filters, 1)))
            self.column_grad_scratch = allocate_thread_scratch(self, COLUMN_CHUNK * self.taps * window.channels)
        if x is not None:
            self.bind_im2col_input(x)
            copy_count = self.thread_count // self.partition_count
            size = self.taps * self.group_channels * filters
            self.partials = weight_grad if copy_count == 1 else allocate_array((copy_count, size), get_real_dtype())
            self.partial_sums = bind_output(self, self.partials, copy_count * size)

    cdef void compute_item(
        self, Py_ssize_t item, bint is_first_item, const Epilogue* epilogue, int thread_index
    ) noexcept nogil:
        """Compute both gradients for one row block, so that dy is read once."""
        cdef RowBlock block = self.get_row_block(item % self.block_count)
        cdef Py_ssize_t halo_rows = 0 if epilogue.values == NULL else min(block.first_row, self.count_halo_rows())
        cdef Py_ssize_t halo_pixels = halo_rows * self.window.out_width
        cdef const real* dy = get_scratch(self.input_scratch, thread_index)
        # The microkernel reads whole vectors, and only the scratch buffer is padded for that.
        if self.group_filters % LANES or self.dy_stride != self.filters:
            apply_prologue(
                &self.dy, block.first_pixel - halo_pixels, block.pixels + halo_pixels,
                get_scratch(self.input_scratch, thread_index), self.dy_stride,
            )
        else:
            dy = read_pixels(
                &self.dy, block.first_pixel - halo_pixels, block.pixels + halo_pixels,
                get_scratch(self.input_scratch, thread_index),
            )
        cdef RowBlock owned_inputs = self.get_owned_inputs(block)
        cdef PrefetchQueue queue
        self.queue_next_block(&queue, item % self.block_count, &self.x, &self.dy)
        queue_epilogue_prefetch(&queue, epilogue, owned_inputs.first_pixel, owned_inputs.pixels)
        if self.partial_sums != NULL:
            self.accumulate_weight_gradient(
                block, item // self.block_count, dy + halo_pixels * self.dy_stride, is_first_item, thread_index, &queue
            )
        if epilogue.values != NULL:
            self.compute_input_gradient(
                block, owned_inputs, halo_rows, dy, epilogue.values + owned_inputs.first_pixel * epilogue.channels,
                thread_index, &queue,
            )
            apply_epilogue(epilogue, owned_inputs.first_pixel, owned_inputs.pixels)

    cdef void accumulate_weight_gradient(
        self, RowBlock block, Py_ssize_t partition, const real* dy, bint is_first_item, int thread_index,
        PrefetchQueue* queue,
    ) noexcept nogil:
        """Add the transposed im2col matrix of `block` times `dy` to one partition of this thread's partial gradient."""
        cdef const real* columns = self.read_im2col_matrix(block, is_first_item, thread_index)
        cdef Py_ssize_t rows = self.taps * self.group_channels
        cdef Py_ssize_t top = partition * rows // self.partition_count
        cdef Py_ssize_t group
        cdef real* sums = (
            self.partial_sums + (thread_index % (self.thread_count // self.partition_count) * rows + top) * self.filters
        )
        cdef GemmArgs args = create_gemm_args()
        args.prefetch_queue = queue
        args.prefetch_c = rows * self.filters > L2_BLOCK_SIZE * self.partition_count
        # Swapping the two offset tables transposes the matrix.
        args.a_row_offsets = self.tap_offsets + top
        args.a_depth_offsets = self.pixel_offsets
        args.b_stride = self.dy_stride
        args.b_panel_stride = PANEL_WIDTH
        args.c_stride = self.filters
        args.accumulate = not is_first_item
        args.rows = (partition + 1) * rows // self.partition_count - top
        args.columns = self.group_filters
        args.depth = block.pixels
        for group in range(self.groups):
            args.a = columns + group * self.group_channels
            args.b = dy + group * self.group_filters
            args.c = sums + group * self.group_filters
            gemm_sparse(&args, DEPTH_BLOCK)

    cdef void compute_column_gradient(
        self, const real* dy, Py_ssize_t pixels, real* columns, PrefetchQueue* queue
    ) noexcept nogil:
        """Write the gradient of `pixels` rows of the im2col matrix, `dy` times the transposed weights, to `columns`."""
        cdef Py_ssize_t matrix
        cdef GemmArgs args = create_gemm_args()
        set_packed_operand(&args, self.panels)
        args.a_row_offsets = self.dy_row_offsets
        args.a_depth_offsets = self.unit_offsets
        args.rows = pixels
        args.accumulate = False
        args.c_stride = self.taps * self.window.channels
        args.prefetch_queue = queue
        args.b_end = self.weights + (1 if self.groups == 1 else self.taps * self.groups) * self.panels.size
        for matrix in range(1 if self.groups == 1 else self.taps * self.groups):
            args.a = dy + matrix % self.groups * self.group_filters
            args.b = self.weights + matrix * self.panels.size
            args.c = columns + matrix * self.group_channels
            gemm_sparse(&args, DEPTH_BLOCK)

    cdef void compute_input_gradient(
        self, RowBlock block, RowBlock owned_inputs, Py_ssize_t halo_rows, const real* dy, real* dx, int thread_index,
        PrefetchQueue* queue,
    ) noexcept nogil:
        """Write the gradient of `owned_inputs` to `dx`. `dy` starts `halo_rows` rows above `block`."""
        cdef Window window = self.window
        cdef real* columns = get_scratch(self.column_grad_scratch, thread_index)
        cdef Py_ssize_t sample_pixels = (block.rows + halo_rows) * window.out_width
        cdef Py_ssize_t start, stop, pixel, sample, end
        if self.is_pointwise:
            self.compute_column_gradient(dy, block.pixels, dx, queue)
        elif owned_inputs.rows:
            # Treat the owned input rows as a whole image, so that col2im skips the rows of other row blocks.
            window.pad_y += owned_inputs.first_row - (block.first_row - halo_rows) * window.stride_y
            window.height = owned_inputs.rows
            window.out_height = block.rows + halo_rows
            fill_zeros(dx, owned_inputs.pixels * window.channels)
            for start from 0 <= start < block.samples * sample_pixels by COLUMN_CHUNK:
                pixel = start
                stop = min(start + COLUMN_CHUNK, block.samples * sample_pixels)
                self.compute_column_gradient(dy + start * self.dy_stride, stop - start, columns, queue)
                while pixel < stop:
                    sample = pixel // sample_pixels
                    end = min(stop, (sample + 1) * sample_pixels)
                    col2im_rows(
                        &window, columns + (pixel - start) * self.taps * window.channels,
                        dx + sample * window.height * window.width * window.channels, pixel - sample * sample_pixels,
                        end - sample * sample_pixels,
                    )
                    pixel = end
