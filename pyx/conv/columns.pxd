# The im2col matrix of one channels-last image: a row for each output position, ordered (ky, kx, channel).
# The direct convolution and minidl.ops share these loops.
from simd.vec cimport LANES, ceil_div, load, load_masked, real, splat, store, store_masked

cdef struct Window:
    # The geometry of a convolution or pooling. It mirrors the class in minidl/kernels/columns.py.
    Py_ssize_t height, width, channels
    Py_ssize_t out_height, out_width
    Py_ssize_t filter_y, filter_x
    Py_ssize_t stride_y, stride_x
    Py_ssize_t pad_y, pad_x     # the top and left padding
    Py_ssize_t dilation_y, dilation_x

cdef struct Span:
    # The half-open range [begin, end).
    Py_ssize_t begin, end


cdef inline Span get_valid_range(
    Py_ssize_t origin, Py_ssize_t stride, Py_ssize_t count, Py_ssize_t size
) noexcept nogil:
    """Return the range of i < `count` for which 0 <= origin + i * stride < size."""
    cdef Span span
    span.begin = 0
    span.end = count
    if origin < 0:
        span.begin = min(ceil_div(-origin, stride), count)
    if origin + (count - 1) * stride >= size:
        span.end = max(ceil_div(size - origin, stride), span.begin)
    return span


cdef inline void fill_zeros_inline(real* target, Py_ssize_t count) noexcept nogil:
    """Set `count` values to 0."""
    # Most ranges are a few vectors long, and these loops finish them before memset has chosen a strategy.
    cdef Py_ssize_t i = 0
    while i + LANES <= count:
        store(target + i, splat(0))
        i += LANES
    if i < count:
        store_masked(target + i, splat(0), count - i)


cdef inline void copy_or_accumulate(real* image, real* columns, Py_ssize_t count, bint to_image) noexcept nogil:
    """Copy `count` values from `image` to `columns` or, if `to_image`, add `columns` to `image`."""
    cdef Py_ssize_t i = 0
    while i + LANES <= count:
        if to_image:
            store(image + i, load(image + i) + load(columns + i))
        else:
            store(columns + i, load(image + i))
        i += LANES
    if i < count and to_image:
        store_masked(image + i, load_masked(image + i, count - i) + load_masked(columns + i, count - i), count - i)
    elif i < count:
        store_masked(columns + i, load_masked(image + i, count - i), count - i)


cdef inline void transfer_patches(
    Window window, real* image, real* columns, Py_ssize_t begin, Py_ssize_t end, bint to_image
) noexcept nogil:
    """Run im2col or, if `to_image`, col2im for output positions [begin, end), whose rows start at `columns`."""
    cdef Py_ssize_t patch_row_size = window.filter_x * window.channels
    cdef Py_ssize_t patch_size = window.filter_y * patch_row_size
    cdef Py_ssize_t out_y = begin // window.out_width
    cdef Py_ssize_t out_x = begin % window.out_width
    cdef Py_ssize_t top, left, ky, kx
    cdef Span valid_rows, valid_columns
    cdef real* pixels
    cdef real* values
    for _ in range(begin, end):
        top = out_y * window.stride_y - window.pad_y
        left = out_x * window.stride_x - window.pad_x
        valid_rows = get_valid_range(top, window.dilation_y, window.filter_y, window.height)
        valid_columns = get_valid_range(left, window.dilation_x, window.filter_x, window.width)
        if (
            not to_image
            and (
                valid_rows.end - valid_rows.begin < window.filter_y
                or valid_columns.end - valid_columns.begin < window.filter_x
            )
        ):
            fill_zeros_inline(columns, patch_size)
        for ky in range(valid_rows.begin, valid_rows.end):
            pixels = (
                image
                + ((top + ky * window.dilation_y) * window.width + left + valid_columns.begin * window.dilation_x)
                * window.channels
            )
            values = columns + ky * patch_row_size + valid_columns.begin * window.channels
            if window.dilation_x == 1:
                copy_or_accumulate(
                    pixels, values, (valid_columns.end - valid_columns.begin) * window.channels, to_image
                )
            else:
                for kx in range(valid_columns.end - valid_columns.begin):
                    copy_or_accumulate(
                        pixels + kx * window.dilation_x * window.channels, values + kx * window.channels,
                        window.channels, to_image,
                    )
        columns += patch_size
        out_x += 1
        if out_x == window.out_width:
            out_y = out_y + 1
            out_x = 0


cdef inline void im2col_rows(
    const Window* window, const real* image, real* columns, Py_ssize_t begin, Py_ssize_t end
) noexcept nogil:
    """Write the rows of output positions [begin, end), starting at columns[0]."""
    transfer_patches(window[0], <real*>image, columns, begin, end, False)


cdef inline void col2im_rows(
    const Window* window, const real* columns, real* image, Py_ssize_t begin, Py_ssize_t end
) noexcept nogil:
    """Add the rows of output positions [begin, end), which start at columns[0], to `image`."""
    transfer_patches(window[0], image, <real*>columns, begin, end, True)
