"""Decodes image files at their own size and bit depth."""

import io
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps

from minidl.errors import UserError
from minidl.formats.file_types import FileType
from minidl.formats.raster import DecodedImage, Raster, can_have_alpha, is_plausible_alpha
from minidl.formats.small_jpeg import MAX_SMALL_FILE_BYTES, decode_small_jpeg
from minidl.utils.sandbox import check_decoded_size

IMAGE_FILES = FileType(
    (".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp", ".avif"),
    "images",
    "JPEG, PNG, TIFF, BMP, WebP or AVIF",
)

_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "GIF", "AVIF")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ORIENTATION_KEYS = {"exif", "xmp", "XML:com.adobe.xmp", "Raw profile type exif"}
# Pillow keeps only the high byte of a 16-bit color PNG. For each of its raw modes, the one for the low byte.
_LOW_BYTE_RAW_MODES = {"RGB;16B": "RGB;16L", "RGBA;16B": "RGBA;16L", "LA;16B": "RGBA"}


def read_image_pages(
    source: str | bytes, name: str = "", min_side: int | None = None, decoder_version: int = 2
) -> list[DecodedImage]:
    """Return the pages of an image file, rotated upright. Only a TIFF file has more than one.

    `source` is a path or the file's content, and `name` identifies content in errors. A large JPEG may be
    decoded at a reduced size, with sides of at least `min_side`. `decoder_version` 1 reproduces the
    inputs of format 2 models: it ignores some TIFF tags, and reads a translucent 16-bit PNG at 8 bits.
    """
    name = source if isinstance(source, str) else name
    try:
        with open(source, "rb") if isinstance(source, str) else io.BytesIO(source) as file:
            header = file.read(MAX_SMALL_FILE_BYTES)
            if len(header) < MAX_SMALL_FILE_BYTES and (image := decode_small_jpeg(header, min_side)):
                return [image]
            file.seek(0)
            if header.startswith(_TIFF_SIGNATURES):
                from minidl.formats.tiff import read_tiff  # tifffile is slow to import

                return read_tiff(file, apply_tags=decoder_version > 1)
            return [_decode_with_pillow(file, min_side, decoder_version)]
    except MemoryError:
        raise
    except Image.UnidentifiedImageError:
        raise UserError(f"{name}: {IMAGE_FILES.describe_mismatch(header)}") from None
    except Exception as error:  # a damaged file makes the decoders raise errors of almost any type
        raise UserError(f"{name}: {getattr(error, 'strerror', None) or error}") from None


def convert_pillow_image(image: Image.Image) -> DecodedImage:
    """Return an image that the caller opened with Pillow as `read_image_pages` would return it."""
    return _wrap_deep_grayscale(ImageOps.exif_transpose(image))


def _decode_with_pillow(file: BinaryIO, min_side: int | None, decoder_version: int) -> DecodedImage:
    """Return the upright image in `file`. A JPEG may be reduced, to sides of at least `min_side`."""
    image = Image.open(file, formats=_PILLOW_FORMATS)
    if min_side:
        image.draft(None, (min_side, min_side))
    check_decoded_size("", image.width * image.height, "pixels")
    raw_mode = str(image.tile[0].args) if image.format == "PNG" else ""
    _load_upright(image)
    if raw_mode not in _LOW_BYTE_RAW_MODES:
        return _wrap_deep_grayscale(image)
    raster = _decode_16_bit_png(file, image, raw_mode)
    if decoder_version == 1 and raster.has_alpha and not is_plausible_alpha(raster.values):
        return image
    return raster


def _wrap_deep_grayscale(image: Image.Image) -> DecodedImage:
    """Return integer and float grayscale as a raster, since Pillow's conversions clip it to 8 bits."""
    if image.mode[0] not in "IF":
        return image
    values = np.asarray(image)
    return Raster(values.astype(values.dtype.newbyteorder("="), copy=False)[..., None])


def _load_upright(image: Image.Image) -> None:
    """Decode the pixels of `image`, and apply its EXIF orientation in place."""
    image.load()
    if image.info.keys() & _ORIENTATION_KEYS:
        ImageOps.exif_transpose(image, in_place=True)


def _decode_16_bit_png(file: BinaryIO, high_byte_image: Image.Image, raw_mode: str) -> Raster:
    """Decode `file` again for the low bytes, and combine them with those of `high_byte_image`."""
    file.seek(0)
    low_byte_image = Image.open(file, formats=["PNG"])
    low_byte_image.tile = [low_byte_image.tile[0]._replace(args=_LOW_BYTE_RAW_MODES[raw_mode])]
    _load_upright(low_byte_image)
    high_bytes = np.asarray(high_byte_image, np.uint16)
    low_bytes = np.asarray(low_byte_image)
    if raw_mode.startswith("LA"):  # Pillow expands gray with alpha to RGBA
        high_bytes = high_bytes[..., ::3]
        low_bytes = low_bytes[..., 1::2]
    values = high_bytes << 8 | low_bytes
    return Raster(values, has_alpha=can_have_alpha(values))
