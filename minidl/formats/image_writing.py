"""Writes images of any bit depth and channel count without loss."""

import struct
import zlib
from typing import BinaryIO

import numpy as np

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_COLOR_TYPES = {(): 0, (3,): 2}  # gray and RGB, by the shape of a pixel


def select_image_suffix(pages: np.ndarray) -> str:
    """Return ".png" if PNG can hold `pages` (pages, height, width[, channels]), and otherwise ".tif"."""
    is_png = len(pages) == 1 and pages.shape[3:] in _PNG_COLOR_TYPES and pages.dtype in (np.uint8, np.uint16)
    return ".png" if is_png else ".tif"


def write_image(file: BinaryIO, pages: np.ndarray) -> None:
    """Write `pages` (pages, height, width[, channels]) in the format that `select_image_suffix` names."""
    if select_image_suffix(pages) == ".png":
        _write_png(file, pages[0])
        return
    import tifffile  # it is slow to import

    photometric = "rgb" if pages.shape[3:] == (3,) else "minisblack"
    layout = "contig" if pages.ndim == 4 else None
    tifffile.imwrite(
        file, pages, photometric=photometric, planarconfig=layout, compression="zlib", metadata=None
    )


def _write_png(file: BinaryIO, pixels: np.ndarray) -> None:
    """Write uint8 or uint16 `pixels`. Pillow cannot write 16-bit color."""
    height, width = pixels.shape[:2]
    rows = pixels.astype(pixels.dtype.newbyteorder(">"), "C").reshape(height, -1).view(np.uint8)
    differences = np.diff(rows, axis=0, prepend=np.uint8(0))
    scanlines = np.insert(differences, 0, 2, axis=1)  # filter 2 is the difference from the row above
    color_type = _PNG_COLOR_TYPES[pixels.shape[2:]]
    header = struct.pack(">2I5B", width, height, 8 * pixels.itemsize, color_type, 0, 0, 0)
    file.write(_PNG_SIGNATURE)
    for kind, data in ((b"IHDR", header), (b"IDAT", zlib.compress(scanlines.tobytes())), (b"IEND", b"")):
        file.write(struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data)))
