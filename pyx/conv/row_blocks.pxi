# Splits a sliding window's output into row blocks that fit the cache: some rows of one image, or several whole images.

cdef struct RowBlock:
    Py_ssize_t first_sample, samples
    Py_ssize_t first_row, rows
    Py_ssize_t first_pixel, pixels  # the same outputs as a flat range


cdef inline void fill_zeros(real* values, Py_ssize_t size) noexcept nogil:
    """Set `size` values to 0. `size` may be negative."""
    if size > 0:
        memset(values, 0, size * sizeof(real))


cdef inline Py_ssize_t clamp(Py_ssize_t value, Py_ssize_t low, Py_ssize_t high) noexcept nogil:
    """Return `value` limited to [low, high]."""
    return max(low, min(value, high))


cdef struct PaddedLayout:
    # The layout of an image in a padded copy. An input dilation above 1 inserts zeros between its pixels.
    Py_ssize_t height, width
    Py_ssize_t pad_left, padded_width
    Py_ssize_t input_dilation_y, input_dilation_x


cdef void read_padded_rows(
    const Prologue* prologue, const PaddedLayout* layout, Py_ssize_t sample, Py_ssize_t top, Py_ssize_t rows,
    real* target,
) noexcept nogil:
    """Evaluate rows [top, top + rows) of one image of `prologue` into `target`, in the padded `layout`.

    Rows outside the image are zeroed. The caller must have zeroed the side padding and the dilation gaps.
    """
    cdef Py_ssize_t row_size = layout.padded_width * prologue.channels
    cdef Py_ssize_t row, y
    for row in range(rows):
        y = (top + row) // layout.input_dilation_y if layout.input_dilation_y > 1 else top + row
        if 0 <= y < layout.height and y * layout.input_dilation_y == top + row:
            apply_prologue(
                prologue, (sample * layout.height + y) * layout.width, layout.width,
                target + row * row_size + layout.pad_left * prologue.channels,
                layout.input_dilation_x * prologue.channels,
            )
        else:
            fill_zeros(target + row * row_size, row_size)


cdef class RowBlockKernel(FusedKernel):
    """A kernel whose work items are row blocks of a window's output."""

    cdef Window window
    cdef Py_ssize_t batch_size, block_count, blocks_per_image, row_multiple
    cdef Py_ssize_t max_samples, max_rows, max_pixels   # in any row block
    # The patch: a padded copy of a row block's input.
    cdef PaddedLayout padded_layout
    cdef Py_ssize_t patch_rows, patch_size
    cdef ThreadScratch patch_scratch

    cdef void plan_row_blocks(
        self, window, Py_ssize_t batch_size, Py_ssize_t pixels, Py_ssize_t row_multiple, int thread_count
    ) except *:
        """Plan row blocks of about `pixels` outputs and a multiple of `row_multiple` rows.

        Their number is adjusted so that `thread_count` threads share them evenly.
        """
        self.window = window._asdict()
        self.batch_size = batch_size
        self.row_multiple = row_multiple
        cdef Py_ssize_t image_pixels = self.window.out_height * self.window.out_width
        cdef Py_ssize_t row_group_count = ceil_div(self.window.out_height, row_multiple)
        cdef Py_ssize_t blocks_per_image = clamp(
            max((image_pixels + pixels // 2) // pixels, ceil_div(thread_count, batch_size)), 1, row_group_count
        )
        while (
            1 < blocks_per_image < row_group_count
            and blocks_per_image * batch_size % thread_count
            and blocks_per_image * batch_size < 8 * thread_count
        ):
            blocks_per_image += 1
        self.blocks_per_image = blocks_per_image
        self.block_count = batch_size * blocks_per_image
        if blocks_per_image == 1:
            self.block_count = min(
                batch_size, round_up(ceil_div(batch_size, max(1, pixels // image_pixels)), thread_count)
            )
        self.max_samples = ceil_div(batch_size, self.block_count)
        self.max_rows = ceil_div(row_group_count, blocks_per_image) * row_multiple
        self.max_pixels = self.max_samples * self.max_rows * self.window.out_width

    cdef RowBlock get_row_block(self, Py_ssize_t index) noexcept nogil:
        """Return the outputs of row block `index`."""
        cdef RowBlock block
        cdef Py_ssize_t blocks_per_image = self.blocks_per_image
        cdef Py_ssize_t height = self.window.out_height
        cdef Py_ssize_t row_group_count = ceil_div(height, self.row_multiple)
        if blocks_per_image == 1:
            block.first_sample = index * self.batch_size // self.block_count
            block.samples = (index + 1) * self.batch_size // self.block_count - block.first_sample
            block.first_row = 0
            block.rows = height
        else:
            block.first_sample = index // blocks_per_image
            block.samples = 1
            block.first_row = index % blocks_per_image * row_group_count // blocks_per_image * self.row_multiple
            block.rows = (
                min(height, (index % blocks_per_image + 1) * row_group_count // blocks_per_image * self.row_multiple)
                - block.first_row
            )
        block.first_pixel = (block.first_sample * height + block.first_row) * self.window.out_width
        block.pixels = block.samples * block.rows * self.window.out_width
        return block

    cdef RowBlock get_owned_inputs(self, RowBlock block) noexcept nogil:
        """Return the input rows that only `block` writes in a backward pass.

        They run from the top of its first window to the top of the next block's.
        """
        cdef const Window* window = &self.window
        cdef Py_ssize_t end = block.first_row + block.rows
        end = (
            window.height if end == window.out_height else clamp(end * window.stride_y - window.pad_y, 0, window.height)
        )
        block.first_row = clamp(block.first_row * window.stride_y - window.pad_y, 0, window.height)
        block.rows = end - block.first_row
        block.first_pixel = (block.first_sample * window.height + block.first_row) * window.width
        block.pixels = block.samples * block.rows * window.width
        return block

    cdef void queue_next_block(
        self, PrefetchQueue* queue, Py_ssize_t index, const Prologue* input_prologue, const Prologue* output_prologue
    ) noexcept nogil:
        """Reset `queue` to what row block `index + 1` will read.

        `input_prologue` has the input's shape. `output_prologue` has the output's, and may be NULL.
        """
        queue.count = 0
        if index + 1 >= self.block_count:
            return
        cdef RowBlock block = self.get_row_block(index + 1)
        cdef const Window* window = &self.window
        cdef Py_ssize_t top = block.first_row * window.stride_y - window.pad_y
        cdef Py_ssize_t input_dilation = max(self.padded_layout.input_dilation_y, 1)
        cdef Py_ssize_t begin = clamp(top // input_dilation, 0, window.height)
        cdef Py_ssize_t end = clamp(ceil_div(top + self.count_input_rows(block.rows), input_dilation), 0, window.height)
        if output_prologue != NULL:
            queue_prologue_prefetch(queue, output_prologue, block.first_pixel, block.pixels)
        end += (block.samples - 1) * window.height
        queue_prologue_prefetch(
            queue, input_prologue, (block.first_sample * window.height + begin) * window.width,
            (end - begin) * window.width,
        )

    cdef Py_ssize_t count_halo_rows(self) noexcept nogil:
        """Return the number of output rows above a row block whose windows overlap its inputs."""
        return (self.window.filter_y - 1) * self.window.dilation_y // self.window.stride_y

    cdef Py_ssize_t count_input_rows(self, Py_ssize_t rows) noexcept nogil:
        """Return the number of padded input rows that `rows` output rows read."""
        cdef const Window* window = &self.window
        return (round_up(rows, self.row_multiple) - 1) * window.stride_y + (window.filter_y - 1) * window.dilation_y + 1

    cdef void allocate_patches(
        self, Py_ssize_t samples, Py_ssize_t rows, Py_ssize_t columns, Py_ssize_t input_dilation_y,
        Py_ssize_t input_dilation_x,
    ) except *:
        """Allocate each thread's patch, for the input of (samples, rows, columns) outputs.

        Call `partition_work` first.
        """
        cdef const Window* window = &self.window
        cdef Py_ssize_t padded_width = (columns - 1) * window.stride_x + (window.filter_x - 1) * window.dilation_x + 1
        padded_width = max(padded_width, window.pad_x + (window.width - 1) * input_dilation_x + 1)
        self.padded_layout = PaddedLayout(
            window.height, window.width, window.pad_x, padded_width, input_dilation_y, input_dilation_x
        )
        self.patch_rows = self.count_input_rows(rows)
        self.patch_size = self.patch_rows * padded_width * window.channels
        self.patch_scratch = allocate_thread_scratch(self, samples * self.patch_size)

    cdef real* read_patch(
        self, const Prologue* prologue, RowBlock block, bint is_first_item, int thread_index
    ) noexcept nogil:
        """Return this thread's patch, filled with the padded input of `block`. Its images are `patch_size` apart."""
        cdef real* patch = get_scratch(self.patch_scratch, thread_index)
        cdef Py_ssize_t rows = self.count_input_rows(block.rows)
        cdef Py_ssize_t top = block.first_row * self.window.stride_y - self.window.pad_y
        cdef Py_ssize_t i
        if is_first_item:
            fill_zeros(patch, self.patch_scratch.size)
        for i in range(block.samples):
            read_padded_rows(
                prologue, &self.padded_layout, block.first_sample + i, top, rows, patch + i * self.patch_size
            )
        return patch

    cdef object build_pixel_offsets(self):
        """Return the offset in the patch of each output's window."""
        cdef const Window* window = &self.window
        return build_offset_table(
            (self.max_samples, self.patch_size),
            (self.max_rows, window.stride_y * self.padded_layout.padded_width * window.channels),
            (window.out_width, window.stride_x * window.channels),
        )

    cdef object build_tap_offsets(self, Py_ssize_t channels):
        """Return the offsets, from a window's start, of the first `channels` channels of each of its pixels."""
        cdef const Window* window = &self.window
        return build_offset_table(
            (window.filter_y, window.dilation_y * self.padded_layout.padded_width * window.channels),
            (window.filter_x, window.dilation_x * window.channels),
            (channels, 1),
        )
