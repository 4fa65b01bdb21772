"""Reads mask files as integer codes: a gray level, a palette index, or a packed color for each pixel."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from minidl.errors import UserError
from minidl.formats.image import read_image_pages
from minidl.formats.raster import DecodedImage, Raster

type MaskValue = int | str
"""As a config gives it: a number, or a color such as "#ff0000"."""

NO_DATA_CODE = -1
_COLOR_OFFSET = 1 << 24  # distinguishes a packed color from a gray level and a palette index
# A file is a plausible mask if it has few values or is mostly flat, and differs from its image.
_MAX_PLAUSIBLE_VALUE_COUNT = 32
_MIN_FLAT_FRACTION = 0.5
_MAX_COPY_DIFFERENCE = 3  # in gray levels; JPEG compression changes a copy by less


def encode_mask_value(value: MaskValue) -> int:
    """Return the code of `value`. A gray color has the code of its level."""
    if isinstance(value, int):
        return value
    if not re.fullmatch("#[0-9a-fA-F]{6}", value):
        raise ValueError(f"a mask value must be a number or a color such as '#ff0000', got {value!r}")
    return int(_pack_colors(np.array(list(bytes.fromhex(value[1:])))))


def decode_mask_value(code: int) -> MaskValue:
    """Return `code` as a config gives it."""
    return f"#{code - _COLOR_OFFSET:06x}" if code >= _COLOR_OFFSET else int(code)


def _pack_colors(colors: np.ndarray) -> np.ndarray:
    """Return the codes of `colors` (..., 3)."""
    red, green, blue = np.moveaxis(colors.astype(np.int32), -1, 0)
    is_gray = (red == green) & (red == blue)
    return np.where(is_gray, red, _COLOR_OFFSET + (red << 16) + (green << 8) + blue)


def unpack_colors(codes: np.ndarray) -> np.ndarray:
    """Return the red, green and blue of `codes`, along a new last axis."""
    codes = codes[..., None]
    return np.where(codes < _COLOR_OFFSET, codes, (codes >> [16, 8, 0]) & 255)


def pack_palette(palette: Sequence[int]) -> np.ndarray:
    """Return the codes of the 256 colors of `palette`, a flat list of red, green and blue."""
    return _pack_colors(np.pad(np.array(palette, int), (0, 3 * 256 - len(palette))).reshape(256, 3))


class Mask(NamedTuple):
    """One page of a mask file."""

    codes: np.ndarray
    """The distinct codes, in ascending order."""
    code_indices: np.ndarray
    """(height, width) indices into `codes`."""
    palette: list[int]
    """If not empty, `codes` are indices into it."""

    @property
    def color_codes(self) -> np.ndarray:
        """The codes of the displayed colors; or `codes`, if two of them have the same color."""
        if not self.palette:
            return self.codes
        color_codes = pack_palette(self.palette)[self.codes]
        return color_codes if len(np.unique(color_codes)) == len(color_codes) else self.codes

    def find_flat_blocks(self) -> np.ndarray:
        """Return the code index of every 2x2 block whose pixels are equal."""
        indices = self.code_indices
        corners = indices[:-1, :-1]
        is_flat = (corners == indices[1:, :-1]) & (corners == indices[:-1, 1:]) & (corners == indices[1:, 1:])
        return corners[is_flat]


def read_masks(path: str) -> list[Mask]:
    """Return each page of the mask file `path`."""
    masks = []
    for page in read_image_pages(path):
        pixel_codes = _convert_to_codes(page, path)
        if pixel_codes.dtype == np.uint8:  # counting is faster than sorting
            is_present = np.bincount(pixel_codes.ravel()) > 0
            codes = np.flatnonzero(is_present)
            code_indices = (is_present.cumsum() - 1).astype(np.uint8).take(pixel_codes)
        else:
            codes = np.unique(pixel_codes)
            code_indices = np.searchsorted(codes, pixel_codes)
        palette = page.getpalette() if isinstance(page, Image.Image) and page.mode == "P" else None
        masks.append(Mask(codes.astype(np.int64), code_indices, palette or []))
    return masks


def _convert_to_codes(page: DecodedImage, path: str) -> np.ndarray:
    """Return the (height, width) codes of `page`. Transparent pixels are black."""
    if isinstance(page, Raster):
        values = page.values
        channel_count = values.shape[-1]
        if channel_count == 1:
            return _round_to_codes(values[..., 0], path)
        if channel_count > 4 or values.dtype not in (np.uint8, np.uint16):
            raise UserError(
                f"{path}: a mask has one channel or colors, got {channel_count} channels of {values.dtype}"
            )
        high_bytes = values >> 8 * (values.itemsize - 1)
        page = Image.fromarray(high_bytes.astype(np.uint8))
    if page.mode in ("P", "L"):
        return np.asarray(page)
    if page.has_transparency_data:
        page = Image.alpha_composite(Image.new("RGBA", page.size, "black"), page.convert("RGBA"))
    return _pack_colors(np.asarray(page.convert("RGB")))


def _round_to_codes(values: np.ndarray, path: str) -> np.ndarray:
    """Return `values` as integers. Negative values and NaN become `NO_DATA_CODE`."""
    if values.dtype == np.uint8:
        return values
    if (values >= _COLOR_OFFSET).any():
        raise UserError(f"{path}: the mask holds {values.max()}; expected values below {_COLOR_OFFSET:,}")
    return np.where(values >= 0, values.round(), np.int32(NO_DATA_CODE)).astype(np.int32)


def is_plausible_mask(mask_path: str, image_path: str) -> bool:
    """Return whether the file `mask_path` has few values or large flat areas, and is no copy of the image."""
    try:
        mask = read_masks(mask_path)[0]
        image = read_image_pages(image_path)[0]
    except UserError:
        return True  # decoding for training reports the file
    has_few_values = len(mask.codes) <= _MAX_PLAUSIBLE_VALUE_COUNT
    if not has_few_values and len(mask.find_flat_blocks()) <= _MIN_FLAT_FRACTION * mask.code_indices.size:
        return False
    if not isinstance(image, Image.Image) or image.size != mask.code_indices.shape[::-1]:
        return True
    mask_colors = unpack_colors(mask.color_codes)[mask.code_indices]
    return bool(np.abs(mask_colors - np.asarray(image.convert("RGB"))).mean() > _MAX_COPY_DIFFERENCE)
