"""im2col and its adjoint, col2im, on whole batches in the channels-last and channels-first layouts."""
from minidl.kernels.runtime cimport Kernel

from conv.columns cimport Span, Window, col2im_rows, copy_or_accumulate, fill_zeros_inline, get_valid_range, im2col_rows
from runtime.pointers cimport bind_input, bind_output
from simd.vec cimport LANES, blend, ceil_div, less, load, load_partial, real, splat, store_partial, vec


cdef inline void transfer_plane(
    Window window, real* plane, real* columns, vec lane_columns, bint to_image
) noexcept nogil:
    """Run im2col or, if `to_image`, col2im on one (height, width) plane of a channels-first image.

    `columns` holds one shifted copy of the plane per tap. `lane_columns` holds each lane's index modulo the width.
    """
    cdef Py_ssize_t position_count = window.out_height * window.out_width
    cdef Py_ssize_t ky, kx, top, left, y, count
    cdef Span valid_rows, valid_columns
    cdef real* pixels
    cdef real* values
    # Rows shorter than a vector are faster as one block, if their stride is the same on both sides.
    cdef bint as_block = window.stride_x == window.stride_y == 1 and window.out_width == window.width < LANES
    for ky in range(window.filter_y):
        top = ky * window.dilation_y - window.pad_y
        valid_rows = get_valid_range(top, window.stride_y, window.out_height, window.height)
        for kx in range(window.filter_x):
            left = kx * window.dilation_x - window.pad_x
            valid_columns = get_valid_range(left, window.stride_x, window.out_width, window.width)
            count = valid_columns.end - valid_columns.begin
            if not to_image and (valid_rows.end - valid_rows.begin) * count < position_count:
                fill_zeros_inline(columns, position_count)
            for y in range(valid_rows.begin, valid_rows.end if count else 0):
                pixels = (
                    plane + (top + y * window.stride_y) * window.width + left + valid_columns.begin * window.stride_x
                )
                values = columns + y * window.out_width + valid_columns.begin
                if as_block:
                    transfer_block(pixels, values, valid_rows.end - y, count, window.width, lane_columns, to_image)
                    break
                if window.stride_x == 1:
                    copy_or_accumulate(pixels, values, count, to_image)
                elif window.stride_x == 2:
                    transfer_strided(pixels, 2, values, count, to_image)
                else:
                    transfer_strided(pixels, window.stride_x, values, count, to_image)
            columns += position_count


cdef inline void transfer_block(
    real* pixels, real* values, Py_ssize_t rows, Py_ssize_t count, Py_ssize_t width, vec column, bint to_image
) noexcept nogil:
    """Transfer the first `count` values of `rows` rows as one flat range, masking the lanes between rows."""
    cdef Py_ssize_t length = (rows - 1) * width + count
    cdef Py_ssize_t vector, i
    cdef vec column_increment = splat(LANES % width)
    cdef vec value
    for vector in range(ceil_div(length, LANES)):
        i = vector * LANES
        value = load_partial((values if to_image else pixels) + i, length - i)
        value = blend(less(column, splat(count)), value, splat(0))
        if to_image:
            store_partial(pixels + i, load_partial(pixels + i, length - i) + value, length - i)
        else:
            store_partial(values + i, value, length - i)
        column = blend(
            less(column + column_increment, splat(width)), column + column_increment,
            column + (column_increment - splat(width)),
        )


cdef inline void transfer_strided(
    real* pixels, Py_ssize_t stride, real* values, Py_ssize_t count, bint to_image
) noexcept nogil:
    """Transfer `count` pixels that are `stride` apart. The compiler vectorizes this for a constant stride."""
    cdef Py_ssize_t i
    for i in range(count):
        if to_image:
            pixels[i * stride] += values[i]
        else:
            values[i] = pixels[i * stride]


cdef class Im2Col(Kernel):
    """Fills `columns` from `images` or, with `to_image`, `images` from `columns`.

    `window` holds the fields of a Window in order. For channels-first data a work item is a plane. For channels-last
    data it is a row of the side that is written, so that even one image uses every thread.
    """

    cdef Window window
    cdef real* images
    cdef real* columns
    cdef Py_ssize_t image_size, matrix_size
    cdef bint channels_last, to_image

    def __init__(self, images, columns, tuple window, bint channels_last, bint to_image):
        cdef Window* geometry = &self.window
        cdef Py_ssize_t batch_size = len(images)
        geometry.height, geometry.width, geometry.channels, geometry.out_height, geometry.out_width = window[:5]
        geometry.filter_y, geometry.filter_x, geometry.stride_y, geometry.stride_x = window[5:9]
        geometry.pad_y, geometry.pad_x, geometry.dilation_y, geometry.dilation_x = window[9:]
        if not channels_last:
            batch_size = batch_size * geometry.channels
            geometry.channels = 1
        self.channels_last = channels_last
        self.to_image = to_image
        self.image_size = geometry.height * geometry.width * geometry.channels
        self.matrix_size = (
            geometry.out_height * geometry.out_width * geometry.filter_y * geometry.filter_x * geometry.channels
        )
        if to_image:
            self.images = bind_output(self, images, batch_size * self.image_size)
            self.columns = <real*>bind_input(self, columns, batch_size * self.matrix_size)
        else:
            self.images = <real*>bind_input(self, images, batch_size * self.image_size)
            self.columns = bind_output(self, columns, batch_size * self.matrix_size)
        self.partition_work(
            batch_size * self.count_items_per_image(), batch_size * (self.image_size + self.matrix_size)
        )

    cdef inline Py_ssize_t count_items_per_image(self) noexcept nogil:
        """Return the number of work items in one image or plane."""
        if not self.channels_last:
            return 1
        return self.window.height if self.to_image else self.window.out_height

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Compute the work items in [begin, end), which may span several images."""
        cdef Py_ssize_t rows = self.count_items_per_image()
        cdef Py_ssize_t index, start, stop
        cdef Py_ssize_t width = self.window.out_width
        cdef Py_ssize_t row_size = self.matrix_size // self.window.out_height
        cdef real* image
        cdef real* matrix
        cdef real lane_columns[LANES]
        for index in range(LANES):
            lane_columns[index] = index % width
        for index in range(begin // rows, ceil_div(end, rows)):
            image = self.images + index * self.image_size
            matrix = self.columns + index * self.matrix_size
            start = max(begin - index * rows, 0)
            stop = min(end - index * rows, rows)
            if self.channels_last and self.to_image:
                accumulate_image_rows(self.window, matrix, row_size, image, start, stop)
            elif self.channels_last:
                im2col_rows(&self.window, image, matrix + start * row_size, start * width, stop * width)
            elif self.to_image:
                fill_zeros_inline(image, self.image_size)
                transfer_plane(self.window, image, matrix, load(lane_columns), True)
            else:
                transfer_plane(self.window, image, matrix, load(lane_columns), False)


cdef void accumulate_image_rows(
    Window window, const real* matrix, Py_ssize_t row_size, real* image, Py_ssize_t start, Py_ssize_t stop
) noexcept nogil:
    """Run col2im for image rows [start, stop), by treating them as a whole image and all other rows as padding."""
    cdef Py_ssize_t filter_extent = (window.filter_y - 1) * window.dilation_y
    window.height = stop - start
    window.pad_y += start
    image += start * window.width * window.channels
    fill_zeros_inline(image, window.height * window.width * window.channels)
    cdef Span rows = get_valid_range(
        filter_extent - window.pad_y, window.stride_y, window.out_height, window.height + filter_extent
    )
    col2im_rows(
        &window, matrix + rows.begin * row_size, image, rows.begin * window.out_width, rows.end * window.out_width
    )
