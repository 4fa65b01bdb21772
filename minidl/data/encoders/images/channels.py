"""Converts a decoded image to the network's channels: alpha, grayscale, missing values and bit depth.

Values run from 0 to 255 at 8 and at 16 bits. Floats are unchanged.
"""

import numpy as np
from PIL import Image

from minidl.errors import UserError
from minidl.formats.raster import DecodedImage, Raster, convert_to_raster

LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # ITU-R BT.601, as in Pillow
SCALE_16_TO_8_BITS = 257
# Conventional no-data values. One counts as missing if it is the image's minimum, even without a tag.
_CONVENTIONAL_NO_DATA_VALUES = (-9999, -32767, -32768, -99999, -(2**31))
_MAX_MAGNITUDE = 1e30  # the extremes of float32 and float64 mark missing values too


def stack_pages_as_channels(pages: list[DecodedImage], name: str) -> DecodedImage:
    """Return one image whose channels are those of `pages`. `name` identifies the file in errors."""
    if len(pages) == 1:
        return pages[0]
    rasters = list(map(convert_to_raster, pages))
    if len({raster.values.shape for raster in rasters}) > 1:
        raise UserError(f"{name}: its pages differ in size, so they cannot be channels")
    values = np.concatenate([raster.values for raster in rasters], -1)
    return Raster(values, is_missing=np.concatenate(list(map(_get_declared_missing, rasters)), -1))


def split_into_planes(image: DecodedImage, channel_count: int, name: str) -> list[Image.Image]:
    """Return images that Pillow can resize: one in mode L or RGB, or else one for each channel.

    Alpha is blended over white, unless `channel_count` includes it. Gray stays one plane for an RGB network.
    """
    is_gray_or_rgb = channel_count in (1, 3)
    if isinstance(image, Image.Image) and is_gray_or_rgb:
        return [_convert_pillow_mode(image, "L" if channel_count == 1 else "RGB")]
    raster = convert_to_raster(image)
    band_count = raster.values.shape[-1]
    blends_alpha = raster.has_alpha and band_count != channel_count
    is_convertible = is_gray_or_rgb and band_count - int(blends_alpha) in (1, 3)
    if band_count != channel_count and not is_convertible:
        raise UserError(
            f"{name}: the image has {band_count} channels, but the network's input has {channel_count}"
        )
    values = _fill_missing_values(raster, name)
    if values.dtype == np.uint8 and is_gray_or_rgb:
        return split_into_planes(
            Image.fromarray(values[..., 0] if band_count == 1 else values), channel_count, name
        )
    if blends_alpha:
        values = 255 - (255 - values[..., :-1]) * (values[..., -1:] / np.float32(255))
    if values.shape[-1] > channel_count:
        values = (values @ np.array(LUMA_WEIGHTS, np.float32))[..., None]
    return [Image.fromarray(plane) for plane in np.moveaxis(values, -1, 0)]


def _convert_pillow_mode(image: Image.Image, mode: str) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _get_declared_missing(raster: Raster) -> np.ndarray:
    return np.zeros(raster.values.shape, bool) if raster.is_missing is None else raster.is_missing


def _find_missing_values(raster: Raster) -> np.ndarray:
    """Return booleans in the shape of `raster.values`: no data by the file's tag or by convention."""
    values = raster.values
    is_missing = _get_declared_missing(raster)
    if values.dtype.kind == "f":
        is_missing = is_missing | ~(np.abs(values) < np.float32(_MAX_MAGNITUDE))
    if values.dtype.kind in "fi":
        minimum = values.min(initial=0, where=~is_missing)
        if minimum.item() in _CONVENTIONAL_NO_DATA_VALUES:
            is_missing = is_missing | (values == minimum)
    return is_missing


def _fill_missing_values(raster: Raster, name: str) -> np.ndarray:
    """Return the values of `raster` with each channel's mean imputed: uint8 as uint8, others as float32."""
    dtype = raster.values.dtype
    if dtype.kind not in "biuf":
        raise UserError(f"{name}: the image holds {dtype} values; expected real numbers")
    if dtype == np.uint8 and raster.is_missing is None:
        return raster.values
    is_missing = _find_missing_values(raster)
    with np.errstate(over="ignore"):
        values = raster.values.astype(np.float32)
    if is_missing.any():
        if is_missing.all((0, 1)).any():
            raise UserError(f"{name}: a whole channel is the no-data value {raster.values[is_missing][0]}")
        channel_means = values.mean((0, 1), np.float64, where=~is_missing).astype(np.float32)
        values = np.where(is_missing, channel_means, values)
    if dtype == np.uint8:
        return values.round().astype(np.uint8)
    if dtype.kind in "iu" and dtype.itemsize > 1:
        return values / np.float32(SCALE_16_TO_8_BITS)
    return values
