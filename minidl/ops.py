"""Standalone kernels on NumPy arrays: LRN, bilinear interpolation, im2col and histograms.

They take float32 or float64 arrays with any strides. `layout` is "nhwc" (channels last) or "nchw" (channels
second). `out`, if given, must have the result's shape and dtype; it may be strided, or overlap an input.
"""

import functools
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from minidl import kernels
from minidl.errors import UserError
from minidl.kernels import columns
from minidl.kernels.bilinear import resample_images
from minidl.kernels.histogram import Histogram, choose_bins
from minidl.kernels.lrn import Convention, LrnOptions, Region, compute_lrn

__all__ = [
    "Histogram",
    "bilinear",
    "bilinear_backward",
    "col2im",
    "histogram",
    "im2col",
    "lrn",
    "lrn_backward",
]

Layout = Literal["nhwc", "nchw"]
Size = int | Sequence[int]
MAX_INTEGER = 2**31 - 1  # of a size, so that products of sizes cannot overflow in the kernels
MIN_ALIGNED_SIZE = 16384  # values; aligning a smaller result takes longer than it saves
_FLOAT_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))


def lrn(
    x: ArrayLike,
    size: int = 5,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    region: Region = "across",
    convention: Convention = "paddle",
    *,
    layout: Layout = "nhwc",
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Return the local response normalization x * (k + a * windowed sum of x ** 2) ** -beta.

    `x` has a batch axis, a channel axis and 0 to 3 spatial axes. The window spans `size` channels (`across`)
    or `size` positions on every spatial axis (`within`). `convention` determines how a is derived from
    `alpha`, and how a window of even size is aligned.
    """
    return _run_lrn(x, None, (size, alpha, beta, k, region, convention), layout, out)


def lrn_backward(
    x: ArrayLike,
    dy: ArrayLike,
    size: int = 5,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    region: Region = "across",
    convention: Convention = "paddle",
    *,
    layout: Layout = "nhwc",
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Return the gradient of `x`, given the gradient `dy` of `lrn(x)` with the same options."""
    return _run_lrn(
        x, _as_contiguous_array(dy, "dy"), (size, alpha, beta, k, region, convention), layout, out
    )


def bilinear(
    x: ArrayLike,
    out_size: Size,
    align_corners: bool = True,
    *,
    layout: Layout = "nhwc",
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Return images `x` resized to `out_size`, without antialiasing. `align_corners` is as in PyTorch."""
    return _resize_images(
        _as_contiguous_array(x, "x"), _parse_pair(out_size, "out_size"), align_corners, False, layout, out
    )


def bilinear_backward(
    dy: ArrayLike,
    in_size: Size,
    align_corners: bool = True,
    *,
    layout: Layout = "nhwc",
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Return the gradient of input images of size `in_size`, given the gradient `dy` of `bilinear`."""
    return _resize_images(
        _as_contiguous_array(dy, "dy"), _parse_pair(in_size, "in_size"), align_corners, True, layout, out
    )


def im2col(
    x: ArrayLike,
    filter_size: Size,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    *,
    layout: Layout = "nhwc",
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Return every receptive field: (N, oh*ow, kh*kw*C) for nhwc, and (N, C*kh*kw, oh*ow) for nchw."""
    x = _as_contiguous_array(x, "x")
    channels_last = _is_channels_last(layout)
    window = _build_window(x.shape, channels_last, filter_size, stride, padding, dilation)
    shape = (len(x), *window.get_matrix_shape(channels_last))
    return _run_kernel(out, shape, lambda result: columns.im2col(x, result, window, channels_last), x)


def col2im(
    cols: ArrayLike,
    image_shape: Sequence[int],
    filter_size: Size,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    *,
    layout: Layout = "nhwc",
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Return the adjoint of `im2col`, of `image_shape`: each pixel is the sum of its entries in `cols`."""
    cols = _as_contiguous_array(cols, "cols")
    channels_last = _is_channels_last(layout)
    shape = _parse_integers(image_shape, "image_shape", 4, 0)
    window = _build_window(shape, channels_last, filter_size, stride, padding, dilation)
    expected = (shape[0], *window.get_matrix_shape(channels_last))
    if cols.shape != expected:
        raise UserError(f"cols must have shape {expected} for {layout} images of {shape}, not {cols.shape}")
    return _run_kernel(out, shape, lambda result: columns.col2im(cols, result, window, channels_last), cols)


def histogram(
    x: ArrayLike,
    bins: int | None = None,
    range: Sequence[float] | None = None,
    *,
    edges: ArrayLike | None = None,
    log: Sequence[float] | None = None,
) -> Histogram:
    """Return the bin counts and statistics of `x`, which may have any shape and is never copied.

    Give `range` (low, high) for `bins` uniform bins (200 by default), or sorted `edges`, or `log` (min, max,
    rate) for bins that grow by `rate` on both sides of zero. The default is log=(1e-12, 1e20, 1.1).
    """
    if bins is not None:
        bins = _parse_integer(bins, "bins", 1, math.inf)
    return choose_bins(bins, range, edges, log).count_values(_as_float_array(x, "x"))


def _as_float_array(values: ArrayLike, name: str) -> np.ndarray:
    """Return `values` as an array, or raise UserError unless its dtype is float32 or float64."""
    array = np.asarray(values)
    if array.dtype not in _FLOAT_DTYPES:
        raise UserError(f"{name} must hold float32 or float64, not {array.dtype}; convert it with astype")
    return array


def _as_contiguous_array(values: ArrayLike, name: str) -> np.ndarray:
    """Return `values` as an aligned C-contiguous float array, copying only if needed."""
    array = _as_float_array(values, name)
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()


def _run_kernel(
    out: Any, shape: tuple[int, ...], write_result: Callable[[np.ndarray], object], *inputs: np.ndarray
) -> np.ndarray:
    """Call `write_result` on an array of `shape`, and return that array, or `out` if it is given.

    If `out` is strided or overlaps one of `inputs`, the kernel writes to a new array that is then copied.
    """
    dtype = inputs[0].dtype
    size = math.prod(shape)
    if out is not None and not (
        isinstance(out, np.ndarray) and out.shape == shape and out.dtype == dtype and out.flags.writeable
    ):
        raise UserError(f"out must be a writable array of {dtype} with shape {shape}")
    if out is not None and out.flags.carray and not any(np.may_share_memory(out, x) for x in inputs):
        result = out
    elif size < MIN_ALIGNED_SIZE:
        result = np.empty(shape, dtype)
    else:
        result = kernels.allocate_aligned(shape, dtype)
    if size:
        write_result(result)
    if out is None or out is result:
        return result
    out[...] = result
    return out


def _is_channels_last(layout: str) -> bool:
    """Return whether `layout` is "nhwc", or raise UserError if it is unknown."""
    if layout not in ("nhwc", "nchw"):
        raise UserError(f"layout must be 'nhwc' or 'nchw', not {layout!r}")
    return layout == "nhwc"


def _parse_integer(value: Any, name: str, minimum: int, maximum: float = MAX_INTEGER) -> int:
    """Return `value` as an int from `minimum` to `maximum`, or raise UserError that names `name`."""
    try:
        integer = operator.index(value)
    except TypeError:
        integer = None
    if integer is not None and minimum <= integer <= maximum:
        return integer
    bounds = f"from {minimum} to {maximum:,}" if maximum < math.inf else f"of at least {minimum}"
    raise UserError(f"{name} must be an integer {bounds}, not {value!r}")


def _parse_integers(values: Any, name: str, count: int, minimum: int) -> tuple[int, ...]:
    """Return `values` as `count` ints of at least `minimum`, or raise UserError."""
    if not hasattr(values, "__len__") or len(values) != count:
        raise UserError(f"{name} must be {count} integers, not {values!r}")
    return tuple([_parse_integer(value, name, minimum) for value in values])


def _parse_pair(value: Any, name: str, minimum: int = 1) -> tuple[int, ...]:
    """Return (height, width) from a pair, or from one integer that stands for both."""
    if isinstance(value, tuple | list) or getattr(value, "ndim", 0) > 0:
        return _parse_integers(value, name, 2, minimum)
    integer = _parse_integer(value, name, minimum)
    return integer, integer


def _get_image_shape(shape: tuple[int, ...], channels_last: bool) -> tuple[int, ...]:
    """Return (height, width, channels) from the shape of a batch, or raise UserError."""
    if len(shape) == 4:
        image_shape = shape[1:] if channels_last else (*shape[2:], shape[1])
        if 0 not in image_shape[:2]:
            return image_shape
    axes = "(N, H, W, C)" if channels_last else "(N, C, H, W)"
    raise UserError(f"images must have shape {axes} with non-empty H and W, not {shape}")


def _resize_images(
    source: np.ndarray, size: tuple[int, ...], align_corners: bool, backward: bool, layout: str, out: Any
) -> np.ndarray:
    """Implement `bilinear` and `bilinear_backward`. `size` is the result's (height, width)."""
    channels_last = _is_channels_last(layout)
    channels = _get_image_shape(source.shape, channels_last)[2]
    shape = (len(source), *size, channels) if channels_last else (len(source), channels, *size)
    return _run_kernel(
        out,
        shape,
        lambda result: resample_images(source, result, bool(align_corners), backward, channels_last),
        source,
    )


def _build_window(
    shape: tuple[int, ...],
    channels_last: bool,
    filter_size: Size,
    stride: Size,
    padding: Size,
    dilation: Size,
) -> columns.Window:
    """Validate the options of `im2col` for images of `shape`, and return their Window."""
    image_shape = _get_image_shape(shape, channels_last)
    filter_size = _parse_pair(filter_size, "filter_size")
    stride = _parse_pair(stride, "stride")
    padding = _parse_pair(padding, "padding", 0)
    dilation = _parse_pair(dilation, "dilation")
    out_size = []
    for axis in (0, 1):
        filter_extent = (filter_size[axis] - 1) * dilation[axis] + 1
        out_size.append((image_shape[axis] + 2 * padding[axis] - filter_extent) // stride[axis] + 1)
    if min(out_size) < 1:
        raise UserError(
            f"filter_size {filter_size} with dilation {dilation} does not fit images of size "
            f"{image_shape[:2]} with padding {padding}"
        )
    return columns.Window(*image_shape, *out_size, *filter_size, *stride, *padding, *dilation)


@functools.lru_cache(maxsize=64, typed=True)
def _parse_lrn_options(
    size: int, alpha: float, beta: float, k: float, region: Region, convention: Convention
) -> LrnOptions:
    """Validate the options of `lrn`, and return them as one tuple."""
    for name, value in (("alpha", alpha), ("beta", beta)):
        if not isinstance(value, numbers.Real) or not 0 <= value < math.inf:
            raise UserError(f"{name} must be a finite number >= 0, not {value!r}")
    if not isinstance(k, numbers.Real) or not 0 < k < math.inf:
        raise UserError(f"k must be a finite number > 0, not {k!r}")
    for name, choice, choices in (("region", region, Region), ("convention", convention, Convention)):
        if choice not in get_args(choices):
            raise UserError(f"{name} must be one of {', '.join(get_args(choices))}, not {choice!r}")
    return LrnOptions(
        _parse_integer(size, "size", 1), float(alpha), float(beta), float(k), region, convention
    )


def _run_lrn(
    values: ArrayLike, dy: np.ndarray | None, options: tuple[Any, ...], layout: str, out: Any
) -> np.ndarray:
    """Implement `lrn` and, given `dy`, `lrn_backward`. `options` are those of `_parse_lrn_options`."""
    try:
        settings = _parse_lrn_options(*options)
    except TypeError:  # an unhashable option: the uncached function raises the error that names it
        settings = _parse_lrn_options.__wrapped__(*options)
    x = _as_contiguous_array(values, "x")
    channels_last = _is_channels_last(layout)
    if not 2 <= x.ndim <= 5:
        raise UserError(f"x must have 2 to 5 axes (batch, channels and up to 3 spatial), not shape {x.shape}")
    if settings.region == "within" and x.ndim == 2:
        raise UserError(f"region 'within' needs a spatial axis, but x has shape {x.shape}")
    if dy is not None and (dy.shape != x.shape or dy.dtype != x.dtype):
        raise UserError(f"dy must match x, {x.shape} of {x.dtype}, not {dy.shape} of {dy.dtype}")
    inputs = (x,) if dy is None else (x, dy)
    return _run_kernel(
        out, x.shape, lambda result: compute_lrn(x, dy, result, settings, channels_last), *inputs
    )
