"""Builds a batch from raw images in one pass: geometric augmentation, brightness and contrast, and normalization."""
from libc.math cimport cos, fabs, sin
from libc.stdint cimport uint8_t
from minidl.kernels.runtime cimport Kernel

from runtime.pointers cimport (
    ThreadScratch, allocate_thread_scratch, bind_input, bind_offsets, bind_output, get_real_dtype, get_scratch,
)
from simd.vec cimport real

ctypedef fused pixel_type:
    uint8_t
    real

# The crop that an output image is read from, in fractions of the image size; a negative size flips. `angle` rotates
# about the center, in radians. The square cutout is set to 0.
cdef struct Augmentation:
    double top, height, left, width, transposed, angle, cutout_top, cutout_left, cutout_side, gain, bias

# One output row or column: the offsets of its two neighbors in the input, and the weight of the second.
cdef struct Tap:
    Py_ssize_t low, high
    real weight


cdef inline Tap compute_tap(
    double start, double extent, double i, Py_ssize_t size, Py_ssize_t stride, bint interpolate
) noexcept nogil:
    """Return the Tap of output coordinate `i`, for a crop of `start` and `extent` along an axis of `size` pixels."""
    cdef double position = start * size + extent * (i + 0.5) - 0.5
    cdef Tap result
    position = min(position if position > 0 else 0, size - 1)
    result.low = <Py_ssize_t>(position if interpolate else position + 0.5)
    result.weight = position - result.low
    result.high = min(result.low + 1, size - 1) * stride
    result.low *= stride
    return result


cdef inline void resample_row(
    const pixel_type* image, Tap row, const Tap* columns, Py_ssize_t width, Py_ssize_t channels, bint interpolate,
    bint is_row_copy, real* row_buffer, real* out,
) noexcept nogil:
    """Write one output row of `width` pixels to `out`, bilinearly if `interpolate`, else from the nearest pixel."""
    cdef const pixel_type* upper = image + row.low
    cdef const pixel_type* lower = image + row.high
    cdef Py_ssize_t x, c
    cdef real left, right
    cdef Tap column
    if is_row_copy:
        for x in range(width * channels):
            out[x] = upper[x]
    elif not interpolate:
        for c in range(channels):
            for x in range(width):
                out[x * channels + c] = upper[columns[x].low + c]
    elif row_buffer != NULL:    # both input rows are contiguous, so interpolate them first
        for x in range(width * channels):
            row_buffer[x] = upper[x] + row.weight * (lower[x] - <real>upper[x])
        for c in range(channels):
            for x in range(width):
                left = row_buffer[columns[x].low + c]
                out[x * channels + c] = left + columns[x].weight * (row_buffer[columns[x].high + c] - left)
    else:
        for c in range(channels):
            for x in range(width):
                column = columns[x]
                left = upper[column.low + c]
                right = upper[column.high + c]
                left += row.weight * (lower[column.low + c] - left)
                right += row.weight * (lower[column.high + c] - right)
                out[x * channels + c] = left + column.weight * (right - left)


cdef inline void resample_rotated_row(
    const pixel_type* image, Augmentation augmentation, Py_ssize_t y, Py_ssize_t height, Py_ssize_t width,
    Py_ssize_t channels, bint interpolate, real* out,
) noexcept nogil:
    """Write output row `y` of a rotated image to `out`. Each pixel has its own taps on both axes."""
    cdef Py_ssize_t row_size = width * channels
    cdef Py_ssize_t x
    cdef double cosine = cos(augmentation.angle)
    cdef double sine = sin(augmentation.angle)
    cdef double center_y = (height - 1) / 2.0
    cdef double center_x = (width - 1) / 2.0
    cdef Tap row, column
    for x in range(width):
        row = compute_tap(
            augmentation.top, augmentation.height, center_y + cosine * (y - center_y) + sine * (x - center_x), height,
            channels if augmentation.transposed else row_size, interpolate,
        )
        column = compute_tap(
            augmentation.left, augmentation.width, center_x + cosine * (x - center_x) - sine * (y - center_y), width,
            row_size if augmentation.transposed else channels, interpolate,
        )
        resample_row(image, row, &column, 1, channels, interpolate, False, NULL, out + x * channels)


cdef inline Py_ssize_t to_pixel_index(double fraction, Py_ssize_t size) noexcept nogil:
    """Return `fraction` of `size`, rounded and clamped to [0, size]."""
    return <Py_ssize_t>min(max(fraction * size + 0.5, 0), size)


cdef class Warp(Kernel):
    """out[n] = warp(images[indices[n]], augmentations[n]) * gain * scale + bias * center.

    `images` is (N, H, W, C), of uint8 or reals. `scale` and `center` are (W * C,). Resized or rotated images are
    interpolated bilinearly, unless `nearest` is set, as it is for masks.
    """

    cdef const void* images
    cdef const Py_ssize_t* indices
    cdef const Augmentation* augmentations
    cdef const real* scale
    cdef const real* center
    cdef real* out
    cdef Py_ssize_t height, width, channels
    cdef bint is_uint8, nearest
    cdef ThreadScratch tap_scratch, row_scratch

    def __init__(self, images, indices, augmentations, scale, center, out, bint nearest):
        cdef Py_ssize_t count = indices.size
        cdef Py_ssize_t image_count, n
        image_count, self.height, self.width, self.channels = images.shape
        self.is_uint8 = images.dtype.char == "B"
        self.nearest = nearest
        self.images = self.bind_array(images, "uint8" if self.is_uint8 else get_real_dtype(), images.size, False)
        self.indices = bind_offsets(self, indices)
        self.augmentations = <Augmentation*>self.bind_array(
            augmentations, "float64", sizeof(Augmentation) // sizeof(double) * count, False
        )
        self.scale = bind_input(self, scale, self.width * self.channels)
        self.center = bind_input(self, center, self.width * self.channels)
        self.out = bind_output(self, out, count * self.height * self.width * self.channels)
        for n in range(count):
            if not 0 <= self.indices[n] < image_count:
                raise IndexError(f"image index {self.indices[n]} is out of range for {image_count} images")
            if self.augmentations[n].transposed and self.height != self.width:
                raise ValueError(f"only square images can be transposed, not {self.height}x{self.width}")
        self.partition_work(count, out.size)
        self.tap_scratch = allocate_thread_scratch(self, self.width * sizeof(Tap) // sizeof(real))
        self.row_scratch = allocate_thread_scratch(self, self.width * self.channels)

    cdef void compute_range(self, Py_ssize_t begin, Py_ssize_t end, int thread_index) noexcept nogil:
        """Write the output images in [begin, end)."""
        cdef Py_ssize_t height = self.height
        cdef Py_ssize_t width = self.width
        cdef Py_ssize_t channels = self.channels
        cdef Py_ssize_t n, y, x, start, cutout_begin, cutout_end
        cdef Py_ssize_t row_size = width * channels
        cdef const real* scale = self.scale
        cdef const real* center = self.center
        cdef Tap* columns = <Tap*>get_scratch(self.tap_scratch, thread_index)
        cdef real* out = self.out + begin * height * row_size
        cdef real* row_buffer
        cdef real gain, bias
        cdef bint interpolate, is_row_copy
        cdef Augmentation augmentation
        cdef Tap row
        for n in range(begin, end):
            augmentation = self.augmentations[n]
            start = self.indices[n] * height * row_size
            gain = augmentation.gain
            bias = augmentation.bias
            interpolate = (
                not self.nearest
                and (fabs(augmentation.height) != 1 or fabs(augmentation.width) != 1 or augmentation.angle != 0)
            )
            is_row_copy = (
                not interpolate and not augmentation.transposed and augmentation.left == 0 and augmentation.width == 1
            )
            row_buffer = NULL if augmentation.transposed else get_scratch(self.row_scratch, thread_index)
            for x in range(0 if is_row_copy else width):
                columns[x] = compute_tap(
                    augmentation.left, augmentation.width, x, width, row_size if augmentation.transposed else channels,
                    interpolate,
                )
            for y in range(height):
                row = compute_tap(
                    augmentation.top, augmentation.height, y, height, channels if augmentation.transposed else row_size,
                    interpolate,
                )
                if augmentation.angle and self.is_uint8:
                    resample_rotated_row(
                        <uint8_t*>self.images + start, augmentation, y, height, width, channels, interpolate, out
                    )
                elif augmentation.angle:
                    resample_rotated_row(
                        <real*>self.images + start, augmentation, y, height, width, channels, interpolate, out
                    )
                elif self.is_uint8:
                    resample_row(
                        <uint8_t*>self.images + start, row, columns, width, channels, interpolate, is_row_copy,
                        row_buffer, out,
                    )
                else:
                    resample_row(
                        <real*>self.images + start, row, columns, width, channels, interpolate, is_row_copy, row_buffer,
                        out,
                    )
                for x in range(row_size):
                    out[x] = out[x] * gain * scale[x] + bias * center[x]
                if (
                    to_pixel_index(augmentation.cutout_top, height)
                    <= y
                    < to_pixel_index(augmentation.cutout_top + augmentation.cutout_side, height)
                ):
                    cutout_begin = to_pixel_index(augmentation.cutout_left, width)
                    cutout_end = to_pixel_index(augmentation.cutout_left + augmentation.cutout_side, width)
                    for x in range(cutout_begin * channels, cutout_end * channels):
                        out[x] = 0
                out += row_size
