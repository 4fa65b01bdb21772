# Winograd convolution. Along each axis, a tile of m outputs takes m + taps - 1 products instead of m * taps. Each
# position in the tile is a GEMM over the channels.
#
# With dilation d, a group of m * d outputs holds d interleaved tiles. With stride s, the s phases of the input act as
# extra channels, which leaves a filter of size / s taps at stride 1. A filter too long for any tile is split into
# segments, and the input of each segment is a phase in the same way.
#
# Start with the diagram in winograd_layout.pxi, then read `compute_item`. The transforms are in
# winograd_transforms.pxi, and RowBlockKernel is in row_blocks.pxi. winograd_filters.pxi transforms the weights
# beforehand and their gradient afterwards.
from simd.prefetch_queue cimport PrefetchQueue
from gemm.panels cimport PanelLayout, get_panel_layout, pad_stride, set_packed_operand
from gemm.microkernel cimport PANEL_WIDTH, GemmArgs, create_gemm_args, gemm


cdef class WinogradConv(RowBlockKernel):
    """Convolves `source` into the epilogue, and correlates it with `grad_operand` into `partials`.

    In the forward pass, `source` is x. In the backward pass it is dy, the filters are flipped and `grad_operand` is x,
    so that one transform of dy serves both gradients. For the weight gradient alone, `source` is x and `grad_operand`
    is dy. `plan` is a WinogradPlan from minidl/kernels/winograd.py.
    """

    cdef WinogradAxis y, x
    cdef WinogradLayout layout
    cdef bint flipped, has_weight_grad
    cdef Py_ssize_t depth, output_channels      # of an input tile (counting phases), and of an output tile
    cdef Py_ssize_t groups, partition_count     # each thread works on one partition of the output channels
    cdef Prologue source, grad_operand
    cdef const real* weights                    # (positions, groups, packed size)
    cdef PanelLayout panels
    cdef public object partials  # (copies, weights), which the caller sums; a single copy is `weight_grad` itself
    cdef real* partial_sums
    # Each thread accumulates its gradient per position in its own cache, and writes out only the taps, which are fewer.
    cdef ThreadScratch position_sums
    cdef Py_ssize_t position_stride
    cdef real point_weights[MAX_POSITIONS]
    cdef const Py_ssize_t* input_tile_offsets   # of each row of an input plane
    cdef const Py_ssize_t* output_tile_offsets  # of each row of an output plane
    cdef const Py_ssize_t* unit_offsets         # of each channel
    cdef ThreadScratch operand_scratch, line_scratch, plane_scratch

    def __init__(self, plan, *, source, packed, epilogue, grad_operand, weight_grad):
        window = plan.window
        y = plan.y
        x = plan.x
        cdef Py_ssize_t batch_size = len(source.values)
        cdef Py_ssize_t pixels = batch_size * window.out_height * window.out_width
        self.y = y._asdict()
        self.x = x._asdict()
        self.flipped = plan.flipped
        self.has_weight_grad = grad_operand is not None
        self.depth = plan.depth
        self.output_channels = plan.output_channels
        self.groups = plan.groups
        self.panels = get_panel_layout(self.depth // self.groups, self.output_channels // self.groups)
        # By convention this counts the direct algorithm's FLOPs, so that rates are comparable.
        self.flops = (
            2.0 * pixels * window.filter_y * window.filter_x * window.channels * self.output_channels / self.groups
        )
        if epilogue is not None and self.has_weight_grad:
            self.flops *= 2
        self.plan_work_items(plan, batch_size, pixels)
        self.source = bind_prologue(self, source, batch_size * window.height * window.width, window.channels)
        self.grad_operand = bind_prologue(self, grad_operand, pixels, self.output_channels)
        self.bind_epilogue(epilogue, pixels, self.output_channels)
        self.weights = bind_input(self, packed, y.tile_size * x.tile_size * self.groups * self.panels.size)
        self.allocate_buffers(weight_grad)

    cdef void plan_work_items(self, plan, Py_ssize_t batch_size, Py_ssize_t pixels) except *:
        """Partition the work. A work item is one row block of tiles and one partition of the output channels."""
        window = plan.window
        y = plan.y
        x = plan.x
        cdef Py_ssize_t tile_count = batch_size * y.count_tiles(window.out_height) * x.count_tiles(window.out_width)
        # The algorithm takes roughly half the time of the direct one, whose FLOPs are counted.
        cdef double cost = self.flops / 2 / FLOPS_PER_COST_UNIT + pixels * self.output_channels
        self.partition_work(get_pool_size(), cost)
        # If the weights are larger than a thread's tiles, the threads partition the weights and their gradient instead.
        max_partitions = self.thread_count * self.output_channels // (2 * tile_count) if self.groups == 1 else 1
        self.partition_count = choose_panel_partitions(self.thread_count, self.panels, max_partitions)
        self.plan_row_blocks(
            window._replace(filter_y=y.taps * y.phases, filter_x=x.taps * x.phases), batch_size,
            pixels=max(1, plan.tiles_per_block * pixels // tile_count), row_multiple=y.m * y.dilation,
            thread_count=self.thread_count // self.partition_count,
        )
        self.partition_work(self.block_count * self.partition_count, cost)

    cdef void allocate_buffers(self, weight_grad) except *:
        """Allocate the scratch buffers, the offset tables and the partial gradients."""
        cdef Py_ssize_t group_width = self.x.m * self.x.dilation
        cdef Py_ssize_t tile_groups = ceil_div(self.window.out_width, group_width)
        self.allocate_patches(
            samples=1, rows=self.row_multiple, columns=tile_groups * group_width, input_dilation_y=1, input_dilation_x=1
        )
        self.layout = plan_winograd_layout(
            self.y,
            self.x,
            tile_rows=self.max_samples * self.max_rows // self.y.m,
            tile_groups=tile_groups,
            input_width=self.padded_layout.padded_width,
            channels=self.window.channels,
            output_channels=self.output_channels,
            has_weight_grad=self.has_weight_grad,
        )
        self.line_scratch = allocate_thread_scratch(self, self.layout.lines.size)
        self.plane_scratch = allocate_thread_scratch(self, self.layout.planes.size)
        self.input_tile_offsets = bind_offsets(
            self, build_offset_table((self.layout.max_tiles, self.layout.input_tile_stride))
        )
        self.output_tile_offsets = bind_offsets(
            self, build_offset_table((self.layout.max_tiles, self.layout.output_tile_stride))
        )
        self.unit_offsets = bind_offsets(self, build_offset_table((max(self.depth, self.output_channels), 1)))
        if self.has_weight_grad:
            self.operand_scratch = allocate_thread_scratch(
                self, self.row_multiple * tile_groups * group_width * self.output_channels
            )
            size = self.panels.depth * get_partition_columns(self.output_channels, 0, self.partition_count).end
            self.position_stride = pad_stride(size)
            self.position_sums = allocate_thread_scratch(
                self, self.y.tile_size * self.x.tile_size * self.position_stride
            )
            copy_count = self.thread_count // self.partition_count
            size = self.y.taps * self.x.taps * self.panels.depth * self.output_channels
            self.partials = weight_grad if copy_count == 1 else allocate_array((copy_count, size), get_real_dtype())
            self.partial_sums = bind_output(self, self.partials, copy_count * size)
            fill_point_weights(self.y, self.x, self.point_weights)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Compute the work items in [begin, end), then transform this thread's weight gradient back to taps."""
        FusedKernel.compute_range(self, begin, end, thread_index)
        if not self.has_weight_grad:
            return
        cdef Span channel_range = get_partition_columns(
            self.output_channels, begin // self.block_count, self.partition_count
        )
        cdef Py_ssize_t depth = self.panels.depth
        cdef Py_ssize_t width = channel_range.end - channel_range.begin
        cdef Py_ssize_t row
        cdef Py_ssize_t taps = self.y.taps * self.x.taps
        cdef Py_ssize_t tap_stride = depth * self.output_channels
        cdef real* gradient = (
            self.partial_sums + thread_index % (self.thread_count // self.partition_count) * taps * tap_stride
        )
        # This thread's output channels are rows of a flipped filter's matrix, and columns otherwise.
        cdef Py_ssize_t row_count = 1 if self.flipped or self.partition_count == 1 else depth
        cdef Py_ssize_t length = depth * width // row_count
        if self.flipped:    # the taps are produced in reverse order
            gradient = gradient + (taps - 1) * tap_stride + channel_range.begin * depth
            tap_stride = -tap_stride
        else:
            gradient += channel_range.begin
        for row in range(row_count):
            transform_weight_gradient(
                self.y, self.x, self.point_weights, get_scratch(self.position_sums, thread_index) + row * length,
                self.position_stride, length, gradient + row * self.output_channels, tap_stride,
            )

    cdef void compute_item(
        self, Py_ssize_t item, bint is_first_item, const Epilogue* epilogue, int thread_index
    ) noexcept nogil:
        """Transform one row block, run the GEMMs of each position, and transform the results back."""
        cdef const WinogradLayout* layout = &self.layout
        cdef RowBlock block = self.get_row_block(item % self.block_count)
        cdef Span channel_range = get_partition_columns(
            self.output_channels, item // self.block_count, self.partition_count
        )
        cdef real* input_lines = get_scratch(self.line_scratch, thread_index) + layout.lines.input_offset
        cdef real* output_lines = get_scratch(self.line_scratch, thread_index) + layout.lines.output_offset
        cdef real* inputs = get_scratch(self.plane_scratch, thread_index) + layout.planes.input_offset
        cdef real* outputs = get_scratch(self.plane_scratch, thread_index) + layout.planes.output_offset
        cdef Py_ssize_t tile_rows = self.transform_vertically(
            block, input_lines, output_lines, is_first_item, thread_index
        )
        cdef Py_ssize_t tile_count = tile_rows * layout.tiles_per_row
        cdef Py_ssize_t position_y, position_x, position, plane_offset
        cdef PrefetchQueue queue
        self.queue_next_block(&queue, item % self.block_count, &self.source, &self.grad_operand)
        if self.partition_count == 1:
            queue_epilogue_prefetch(&queue, epilogue, block.first_pixel, block.pixels)
        for position_y in range(self.y.tile_size):
            self.transform_input_lines(tile_rows, input_lines + position_y * layout.lines.stride, inputs)
            if self.has_weight_grad:
                self.transform_output_lines(
                    FILTER_TRANSFORM, tile_rows, channel_range, output_lines + position_y * layout.lines.stride, outputs
                )
            for position_x in range(self.x.tile_size):
                position = position_y * self.x.tile_size + position_x
                plane_offset = position_x * layout.planes.stride
                if self.has_weight_grad:
                    self.accumulate_position_gradient(
                        inputs + plane_offset, outputs + plane_offset, tile_count, channel_range,
                        accumulate=not is_first_item,
                        sums=get_scratch(self.position_sums, thread_index) + position * self.position_stride,
                        queue=&queue,
                    )
                if epilogue.values != NULL:
                    self.multiply_position(
                        inputs + plane_offset, position, tile_count, channel_range, outputs + plane_offset, &queue
                    )
            if epilogue.values != NULL:
                self.transform_output_lines(
                    OUTPUT_TRANSFORM, tile_rows, channel_range, output_lines + position_y * layout.lines.stride, outputs
                )
        if epilogue.values != NULL:
            self.write_output_rows(block, channel_range, output_lines, epilogue)

    cdef Py_ssize_t transform_vertically(
        self, RowBlock block, real* input_lines, real* output_lines, bint is_first_item, int thread_index
    ) noexcept nogil:
        """Fill `input_lines` from the source and `output_lines` from grad_operand. Returns the number of tile rows."""
        cdef const WinogradLayout* layout = &self.layout
        cdef const WinogradAxis* y = &self.y
        cdef real* patch = get_scratch(self.patch_scratch, thread_index)
        cdef real* operand_rows = get_scratch(self.operand_scratch, thread_index)
        cdef PaddedLayout operand_layout = PaddedLayout(
            self.window.out_height,
            self.window.out_width,
            pad_left=0,
            padded_width=layout.tiles_per_row * self.x.m,
            input_dilation_y=1,
            input_dilation_x=1,
        )
        cdef Py_ssize_t row_size = self.padded_layout.padded_width * self.window.channels
        cdef Py_ssize_t operand_row_size = operand_layout.padded_width * self.output_channels
        cdef Py_ssize_t tile_rows = 0
        cdef Py_ssize_t overlap_rows = self.patch_rows - self.row_multiple * y.stride
        cdef Py_ssize_t sample, top, count, kept_rows
        if is_first_item:
            fill_zeros(patch, self.patch_scratch.size)
            fill_zeros(operand_rows, self.operand_scratch.size)
        for sample in range(block.first_sample, block.first_sample + block.samples):
            for top from block.first_row <= top < block.first_row + block.rows by self.row_multiple:
                # The patch moves down the image and keeps the overlapping rows, so that it stays in the L1 cache.
                kept_rows = overlap_rows if top > block.first_row else 0
                memmove(patch, patch + (self.patch_rows - kept_rows) * row_size, kept_rows * row_size * sizeof(real))
                read_padded_rows(
                    &self.source, &self.padded_layout, sample, top=top * y.stride - self.window.pad_y + kept_rows,
                    rows=self.patch_rows - kept_rows, target=patch + kept_rows * row_size,
                )
                count = min(y.dilation, block.first_row + block.rows - top)     # interleaved rows of tiles
                apply_transforms(
                    INPUT_TRANSFORM,
                    y.tile_size,
                    y.m,
                    row_size,
                    inner=Loop(count * y.phases, y.phase_offset * row_size, layout.input_line_stride),
                    outer=create_single_loop(),
                    points=Loop(y.tile_size, y.stride * y.dilation * row_size, layout.lines.stride),
                    source=patch,
                    target=input_lines + tile_rows * y.phases * layout.input_line_stride,
                )
                if self.has_weight_grad:
                    read_padded_rows(&self.grad_operand, &operand_layout, sample, top, self.row_multiple, operand_rows)
                    apply_transforms(
                        FILTER_TRANSFORM,
                        y.tile_size,
                        y.m,
                        operand_row_size,
                        inner=Loop(count, operand_row_size, layout.output_line_stride),
                        outer=create_single_loop(),
                        points=Loop(y.tile_size, y.dilation * operand_row_size, layout.lines.stride),
                        source=operand_rows,
                        target=output_lines + tile_rows * layout.output_line_stride,
                    )
                tile_rows += count
        return tile_rows

    cdef void transform_input_lines(self, Py_ssize_t tile_rows, real* lines, real* planes) noexcept nogil:
        """Transform one slot of input `lines` into `planes`.

        The phases become adjacent channels of a tile. Those of a horizontal stride are adjacent already.
        """
        cdef Py_ssize_t line_stride = self.layout.input_line_stride
        cdef Py_ssize_t channels = self.x.stride * self.window.channels
        cdef Py_ssize_t phase_y, segment
        for phase_y in range(self.y.phases):
            for segment in range(self.x.phases // self.x.stride):
                self.transform_horizontally(
                    INPUT_TRANSFORM,
                    tile_rows,
                    lines + phase_y * line_stride + segment * self.x.phase_offset * channels,
                    line_stride=self.y.phases * line_stride,
                    channels=channels,
                    channel_range=Span(0, channels),
                    planes=planes,
                    tile_stride=self.layout.input_tile_stride,
                )
                planes += channels

    cdef void transform_output_lines(
        self, int kind, Py_ssize_t tile_rows, Span channel_range, real* lines, real* planes
    ) noexcept nogil:
        """Transform one slot of output `lines` into `planes` or, for OUTPUT_TRANSFORM, the reverse."""
        self.transform_horizontally(
            kind,
            tile_rows,
            lines,
            line_stride=self.layout.output_line_stride,
            channels=self.output_channels,
            channel_range=channel_range,
            planes=planes,
            tile_stride=self.layout.output_tile_stride,
        )

    cdef void transform_horizontally(
        self, int kind, Py_ssize_t tile_rows, real* lines, Py_ssize_t line_stride, Py_ssize_t channels,
        Span channel_range, real* planes, Py_ssize_t tile_stride,
    ) noexcept nogil:
        """Transform `channel_range` of one slot of `lines` into a row of `planes`.

        OUTPUT_TRANSFORM goes from the planes to the lines.
        """
        cdef const WinogradLayout* layout = &self.layout
        cdef const WinogradAxis* x = &self.x
        cdef Py_ssize_t pixel_stride = x.dilation * channels
        cdef Py_ssize_t length = channel_range.end - channel_range.begin
        cdef Py_ssize_t _
        cdef Loop group_loop = Loop(layout.tile_groups, x.m * pixel_stride, tile_stride)
        cdef Loop row_loop = Loop(tile_rows, line_stride, layout.tiles_per_row * tile_stride)
        lines = lines + channel_range.begin
        planes = planes + channel_range.begin
        for _ in range(x.dilation):     # each interleaved tile of a group
            if kind == OUTPUT_TRANSFORM:
                apply_transforms(
                    kind,
                    x.tile_size,
                    x.m,
                    length,
                    inner=swap_loop_strides(group_loop),
                    outer=swap_loop_strides(row_loop),
                    points=Loop(x.m, layout.planes.stride, pixel_stride),
                    source=planes,
                    target=lines,
                )
            else:
                apply_transforms(
                    kind,
                    x.tile_size,
                    x.m,
                    length,
                    inner=group_loop,
                    outer=row_loop,
                    points=Loop(x.tile_size, pixel_stride, layout.planes.stride),
                    source=lines,
                    target=planes,
                )
            lines += channels
            planes += layout.tile_groups * tile_stride

    cdef void multiply_position(
        self, const real* inputs, Py_ssize_t position, Py_ssize_t tile_count, Span channel_range, real* outputs,
        PrefetchQueue* queue,
    ) noexcept nogil:
        """Compute one position's output plane: its input plane times its weights."""
        cdef Py_ssize_t group
        cdef GemmArgs args = create_gemm_args()
        set_packed_operand(&args, self.panels)
        args.a_row_offsets = self.input_tile_offsets
        args.a_depth_offsets = self.unit_offsets
        args.c_stride = self.layout.output_tile_stride
        args.rows = tile_count
        args.columns = (channel_range.end - channel_range.begin) // self.groups
        args.accumulate = False
        args.prefetch_queue = queue
        args.b_end = self.weights + self.y.tile_size * self.x.tile_size * self.groups * self.panels.size
        for group in range(self.groups):
            args.a = inputs + group * args.depth
            args.c = outputs + channel_range.begin + group * args.columns
            args.b = (
                self.weights + (position * self.groups + group) * self.panels.size + channel_range.begin * args.depth
            )
            gemm(&args)

    cdef void accumulate_position_gradient(
        self, const real* inputs, const real* operand_plane, Py_ssize_t tile_count, Span channel_range, bint accumulate,
        real* sums, PrefetchQueue* queue,
    ) noexcept nogil:
        """Compute one position's weight gradient into `sums`: the transposed plane of x times the plane of dy."""
        cdef Py_ssize_t group_outputs = (channel_range.end - channel_range.begin) // self.groups
        cdef Py_ssize_t group
        cdef GemmArgs args = create_gemm_args()
        args.a_row_offsets = self.unit_offsets
        args.b_panel_stride = PANEL_WIDTH
        args.depth = tile_count
        args.accumulate = accumulate
        args.prefetch_queue = queue
        args.prefetch_c = self.position_sums.size > 4 * L2_BLOCK_SIZE
        if self.flipped:
            args.a = operand_plane + channel_range.begin
            args.a_depth_offsets = self.output_tile_offsets
            args.b = inputs
            args.b_stride = self.layout.input_tile_stride
            args.rows = group_outputs
            args.columns = self.panels.depth
            args.c_stride = self.depth
        else:
            args.a = inputs
            args.a_depth_offsets = self.input_tile_offsets
            args.b = operand_plane + channel_range.begin
            args.b_stride = self.layout.output_tile_stride
            args.rows = self.panels.depth
            args.columns = group_outputs
            args.c_stride = channel_range.end - channel_range.begin
        for group in range(self.groups):
            args.c = sums + group * args.columns
            gemm(&args)
            args.a += args.rows
            args.b += args.columns

    cdef void write_output_rows(
        self, RowBlock block, Span channel_range, const real* lines, const Epilogue* epilogue
    ) noexcept nogil:
        """Transform the output `lines` vertically, and apply the epilogue to each group of rows while it is cached."""
        cdef const WinogradAxis* y = &self.y
        cdef Py_ssize_t pixel = block.first_pixel
        cdef Py_ssize_t width = self.window.out_width
        cdef Py_ssize_t _, top, row, rows
        cdef Py_ssize_t row_size = width * self.output_channels
        cdef Py_ssize_t length = row_size if self.partition_count == 1 else channel_range.end - channel_range.begin
        cdef Loop pixel_loop = Loop(
            1 if self.partition_count == 1 else width, self.output_channels, self.output_channels
        )
        cdef real* raw
        for _ in range(block.samples):
            for top from 0 <= top < block.rows by self.row_multiple:
                rows = min(self.row_multiple, block.rows - top)
                raw = epilogue.values + pixel * self.output_channels
                for row in range(min(y.dilation, rows)):
                    apply_transforms(
                        OUTPUT_TRANSFORM,
                        y.tile_size,
                        y.m,
                        length,
                        inner=pixel_loop,
                        outer=create_single_loop(),
                        points=Loop(ceil_div(rows - row, y.dilation), self.layout.lines.stride, y.dilation * row_size),
                        source=lines + channel_range.begin,
                        target=raw + row * row_size + channel_range.begin,
                    )
                    lines += self.layout.output_line_stride
                apply_epilogue_to_channels(epilogue, raw, pixel, rows * width, channel_range.begin, channel_range.end)
                pixel += rows * width
