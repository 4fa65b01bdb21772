"""A decoded image: a Pillow image, or a raster of any depth and channel count."""

from typing import NamedTuple

import numpy as np
from PIL import Image

# Writers declare the last band of any four-band TIFF to be alpha, infrared included. In real alpha, more than
# this fraction of the pixels is fully opaque or fully transparent.
_MIN_SATURATED_ALPHA_FRACTION = 0.5


class Raster(NamedTuple):
    """An image that Pillow's 8-bit modes cannot hold."""

    values: np.ndarray
    """(height, width, channels), in the file's own dtype."""
    has_alpha: bool = False
    """Whether the last channel is opacity and not data."""
    is_missing: np.ndarray | None = None
    """Booleans in the shape of `values`, true where the file declares that there is no data."""


type DecodedImage = Image.Image | Raster


def get_image_size(image: DecodedImage) -> tuple[int, int]:
    """Return the height and width of `image`."""
    if isinstance(image, Raster):
        return image.values.shape[0], image.values.shape[1]
    return image.height, image.width


def count_channels(image: DecodedImage) -> int:
    """Return the number of channels of `image`, without alpha. Palette and CMYK images have 3."""
    if isinstance(image, Raster):
        return image.values.shape[-1] - int(image.has_alpha)
    return 1 if image.mode in ("1", "L", "LA") else 3


def can_have_alpha(values: np.ndarray) -> bool:
    """Return whether `values` (height, width, channels) has the layout of gray or RGB with alpha."""
    return values.shape[-1] in (2, 4) and values.dtype in (np.uint8, np.uint16)


def is_plausible_alpha(values: np.ndarray) -> bool:
    """Return whether the last channel of `values` (height, width, channels) is distributed like opacity."""
    if not can_have_alpha(values):
        return False
    opaque_fraction = np.mean(values[..., -1] == np.iinfo(values.dtype).max)
    transparent_fraction = np.mean(values[..., -1] == 0)
    saturated_fraction = opaque_fraction + transparent_fraction
    return bool(opaque_fraction > 0 and saturated_fraction > _MIN_SATURATED_ALPHA_FRACTION)


def convert_to_raster(image: DecodedImage) -> Raster:
    """Return `image` as a raster. Pillow modes other than gray, gray with alpha and RGBA become RGB."""
    if isinstance(image, Raster):
        return image
    if image.mode not in ("L", "LA", "RGBA"):
        image = image.convert("RGB")
    return Raster(np.atleast_3d(np.asarray(image)), has_alpha=image.mode in ("LA", "RGBA"))
