"""Reads and writes TIFF files: stacks of pages, with any bit depth and channel count."""

import contextvars
import logging
import math
from typing import Any, BinaryIO

import numpy as np
import tifffile
from PIL import Image, ImageOps

from minidl.formats.raster import DecodedImage, Raster, is_plausible_alpha
from minidl.utils.sandbox import check_decoded_size

MAX_DECODED_BYTES = 2**31
MAX_CHANNEL_COUNT = 1024
_MAX_UNLABELED_CHANNEL_COUNT = 16  # a longer last axis of an array without axis names is its width
_GDAL_NODATA_TAG = 42113
_ORIENTATION_TAG = 274
_INK_SET_TAG = 332
_CMYK_INK_SET = 1
_ALPHA_SAMPLES = {tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA}
_AUXILIARY_SERIES_NAMES = ("Thumbnail", "Label", "Macro")  # added by slide scanners
_logged_errors = contextvars.ContextVar[list[str] | None]("logged_errors", default=None)


def _capture_log_record(record: logging.LogRecord) -> bool:
    """Collect what tifffile logs during `read_tiff`: it returns a truncated stack without raising."""
    errors = _logged_errors.get()
    if errors is None:
        return True
    if record.levelno >= logging.ERROR:
        errors.append(record.getMessage().rpartition("> ")[2])
    return False


logging.getLogger("tifffile").addFilter(_capture_log_record)


def read_tiff(file: BinaryIO, apply_tags: bool = True) -> list[DecodedImage]:
    """Return the pages of `file`, rotated upright. Raises ValueError if it is damaged or over a limit.

    `apply_tags=False` decodes as format 2 models were trained: any last band may be alpha, CMYK is converted
    only where Pillow reads it, and GDAL_NODATA is ignored if it is 0 or the file has 8 bits.
    """
    errors: list[str] = []
    with _logged_errors.set(errors), tifffile.TiffFile(file, _multifile=False) as tiff:
        pages = []
        for series in _select_series(tiff):
            pages += _read_series(file, series, apply_tags)
    if errors or not pages:
        raise ValueError(f"the TIFF file is damaged: {errors[0] if errors else 'it holds no image'}")
    return pages


def _select_series(tiff: tifffile.TiffFile) -> list[Any]:
    """Return the series of `tiff` that hold data, without previews and transparency masks."""
    candidates = [
        series
        for series in tiff.series
        if series.name not in _AUXILIARY_SERIES_NAMES and not series.keyframe.is_mask
    ]
    selected = [series for series in candidates if not series.keyframe.is_reduced] or candidates[:1]
    check_decoded_size("", sum(series.size for series in selected), "samples")
    byte_count = sum(series.nbytes for series in selected)
    if byte_count > MAX_DECODED_BYTES:
        raise ValueError(
            f"it decodes to {byte_count / 2**30:,.1f} GiB, and the limit is {MAX_DECODED_BYTES >> 30} GiB"
        )
    return selected


def _read_series(file: BinaryIO, series: Any, apply_tags: bool) -> list[DecodedImage]:
    """Return the upright pages of a tifffile `series`. `apply_tags` is false for format 2 models."""
    page = series.keyframe
    no_data_value = _get_no_data_value(page)
    if not apply_tags and (no_data_value == 0 or series.dtype.itemsize == 1):
        no_data_value = None
    if _is_pillow_image(series):
        images = _read_with_pillow(file, series)
        return [_mark_missing_pixels(image, no_data_value) for image in images]
    rasters: list[DecodedImage] = []
    for stored_values in _read_values(file, series):
        values = _rotate_upright(stored_values, page.tags.valueof(_ORIENTATION_TAG, 1))
        if apply_tags and _is_cmyk(page):
            values = _convert_cmyk_to_rgb(values)
        declares_alpha = bool(_ALPHA_SAMPLES.intersection(page.extrasamples))
        has_alpha = (declares_alpha or not apply_tags) and is_plausible_alpha(values)
        rasters.append(Raster(values, has_alpha, _find_missing_values(values, no_data_value)))
    return rasters


def _get_axes(series: Any) -> str:
    """Return tifffile's axis codes. It saves a plain (H, W, C) array as H pages with unnamed axes."""
    if series.axes == "QYX":
        height, width, channel_count = series.shape
        if channel_count <= _MAX_UNLABELED_CHANNEL_COUNT and channel_count < min(height, width):
            return "YXS"
    return series.axes


def _is_pillow_image(series: Any) -> bool:
    """Return whether Pillow reads each page of `series` without dropping bits or bands."""
    page = series.keyframe
    is_8_bit = page.bitspersample <= 8 and page.sampleformat == tifffile.SAMPLEFORMAT.UINT
    is_interleaved = page.planarconfig == tifffile.PLANARCONFIG.CONTIG and page.imagedepth == 1
    pages_are_images = _get_axes(series) == series.axes and "C" not in series.axes
    return is_8_bit and is_interleaved and pages_are_images and not (page.extrasamples or series.is_truncated)


def _read_with_pillow(file: BinaryIO, series: Any) -> list[Image.Image]:
    """Return the upright pages of a tifffile `series`, decoded by Pillow."""
    page_indices = [page.index for page in series.pages]
    file.seek(0)
    stack = Image.open(file, formats=["TIFF"])
    images = []
    for page_index in page_indices:
        stack.seek(page_index)
        stack.load()
        images.append(ImageOps.exif_transpose(stack))
    return images


def _read_values(file: BinaryIO, series: Any) -> np.ndarray:
    """Return `series` as (pages, height, width, channels), whatever the order of its axes."""
    axes = _get_axes(series)
    channel_axes = [axis for axis, code in enumerate(axes) if code in "CS"]
    height = series.shape[axes.index("Y")]
    width = series.shape[axes.index("X")]
    channel_count = math.prod(series.shape[axis] for axis in channel_axes)
    if channel_count > MAX_CHANNEL_COUNT:
        raise ValueError(f"it has {channel_count:,} channels, and the limit is {MAX_CHANNEL_COUNT:,}")
    max_pixel_count = 2 * (Image.MAX_IMAGE_PIXELS or math.inf)  # where Pillow raises too
    if height * width > max_pixel_count:
        raise ValueError(f"it has {height * width:,} pixels, and the limit is {max_pixel_count:,}")
    try:
        values = series.asarray(maxworkers=1)
    except (ValueError, NotImplementedError, ImportError) as error:
        if "imagecodecs" not in str(error) and not isinstance(error, ImportError):
            raise
        values = _decompress_with_pillow(file, series)
    if series.keyframe.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
        values = 1 - values if values.dtype.kind == "f" else ~values
    image_axes = [axes.index("Y"), axes.index("X"), *channel_axes]
    values = np.moveaxis(values, image_axes, range(-len(image_axes), 0))
    values = values.reshape(-1, height, width, channel_count)
    return values * np.uint8(255) if values.dtype == bool else values


def _decompress_with_pillow(file: BinaryIO, series: Any) -> np.ndarray:
    """Return `series` in its own shape where tifffile lacks the codec, if Pillow drops no band or bit."""
    page = series.keyframe
    try:
        values = np.stack([np.asarray(image) for image in _read_with_pillow(file, series)])
    except OSError:
        values = np.empty(0)
    if values.size != series.size or values.itemsize < series.dtype.itemsize:
        raise ValueError(f"its {page.compression.name} compression requires: pip install imagecodecs")
    if page.axes == "SYX":
        values = np.moveaxis(values, -1, 1)
    return values.reshape(series.shape).astype(series.dtype)


def _rotate_upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Apply the TIFF `orientation`, from 1 to 8, to `values` (height, width, channels)."""
    if orientation not in range(2, 9):
        return values
    if orientation > 4:
        values = values.swapaxes(0, 1)
    row_step, column_step = [(1, 1), (1, -1), (-1, -1), (-1, 1)][(orientation - 1) % 4]
    return values[::row_step, ::column_step]


def _is_cmyk(page: Any) -> bool:
    is_separated = page.photometric == tifffile.PHOTOMETRIC.SEPARATED
    has_cmyk_inks = page.tags.valueof(_INK_SET_TAG, _CMYK_INK_SET) == _CMYK_INK_SET
    return is_separated and has_cmyk_inks and page.samplesperpixel >= 4


def _convert_cmyk_to_rgb(values: np.ndarray) -> np.ndarray:
    """Return `values` (height, width, 4 or more) with RGB in place of CMYK, by Pillow's formula."""
    is_float = values.dtype.kind == "f"
    full_scale = 1.0 if is_float else float(np.iinfo(values.dtype).max)
    rgb = (full_scale - values[..., :3]) * (1 - values[..., 3:4] / full_scale)
    if not is_float:
        rgb = rgb.round()
    return np.concatenate([rgb.astype(values.dtype), values[..., 4:]], -1)


def _get_no_data_value(page: Any) -> float | None:
    text = page.tags.valueof(_GDAL_NODATA_TAG, "").strip()
    return float(text.replace(",", ".")) if text else None


def _find_missing_values(values: np.ndarray, no_data_value: float | None) -> np.ndarray | None:
    """Return where `values` (height, width, channels) has no data, or None without a `no_data_value`."""
    if no_data_value is None:
        return None
    with np.errstate(over="ignore"):
        is_missing = values == no_data_value
    if values.itemsize == 1:  # 0 and 255 occur in single channels of saturated colors
        return np.broadcast_to(is_missing.all(-1, keepdims=True), values.shape)
    return is_missing


def _mark_missing_pixels(image: Image.Image, no_data_value: float | None) -> DecodedImage:
    """Return a gray or RGB `image` as a raster if the file declares a `no_data_value`."""
    if no_data_value is None or image.mode not in ("L", "RGB"):
        return image
    values = np.atleast_3d(np.asarray(image))
    return Raster(values, is_missing=_find_missing_values(values, no_data_value))


def write_tiff_stack(file: Any, masks: np.ndarray, palette: list[int]) -> None:
    """Write `masks`, (pages, height, width) values or (pages, height, width, 3) colors, to a binary `file`.

    `palette` holds the red, green and blue of each 8-bit value in turn, or is empty.
    """
    options: dict[str, Any] = {"photometric": "rgb" if masks.ndim == 4 else "minisblack"}
    if palette and masks.ndim == 3 and masks.dtype == np.uint8:
        colormap = np.resize(np.array(palette, np.uint16), (256, 3)).T * 257
        options = {"photometric": "palette", "colormap": colormap}
    tifffile.imwrite(file, masks, compression="zlib", metadata=None, **options)
