"""Decodes a small JPEG file without `Image.open`, whose header parsing takes as long as the decoding.

On 32x32 photos this saves a fifth of `check` and a tenth of `predict`.
"""

import struct

from PIL import Image

MAX_SMALL_FILE_BYTES = 2**16
_MAX_SIDE = 1024  # far below Pillow's decompression bomb limit, which this path does not check
_START_OF_IMAGE = b"\xff\xd8"
_START_OF_FRAME_MARKERS = b"\xc0\xc1\xc2"  # baseline, extended and progressive
_START_OF_SCAN_MARKER = 0xDA
# Huffman and quantization tables, the restart interval, the JFIF header and comments. EXIF is not among them.
_SKIPPED_MARKERS = b"\xc4\xdb\xdd\xe0\xfe"
_MODE_BY_CHANNEL_COUNT = {1: "L", 3: "RGB"}


def decode_small_jpeg(content: bytes, min_side: int | None) -> Image.Image | None:
    """Return the image in `content`, or None if `Image.open` could give any other result.

    That is so for other formats, for metadata, for damage, and for a size that `min_side` lets it reduce.
    """
    if not content.startswith(_START_OF_IMAGE):
        return None
    try:
        bit_depth, height, width, channel_count = _parse_frame_header(content)
        mode = _MODE_BY_CHANNEL_COUNT[channel_count]
        is_reducible = min_side is not None and min(height, width) >= 2 * min_side
        if bit_depth != 8 or is_reducible or not (0 < height <= _MAX_SIDE and 0 < width <= _MAX_SIDE):
            return None
        return Image.frombytes(mode, (width, height), content, "jpeg", mode, "")
    except LookupError, ValueError, OSError, struct.error:
        return None


def _parse_frame_header(content: bytes) -> tuple[int, ...]:
    """Return the bit depth, height, width and channel count. Raises ValueError at any other marker."""
    frame_header: tuple[int, ...] = ()
    offset = len(_START_OF_IMAGE)
    while content[offset] == 0xFF:
        marker = content[offset + 1]
        if marker == _START_OF_SCAN_MARKER:
            return frame_header
        if marker in _START_OF_FRAME_MARKERS and not frame_header:
            frame_header = struct.unpack_from(">BHHB", content, offset + 4)
        elif marker not in _SKIPPED_MARKERS:
            break
        offset += 2 + int.from_bytes(content[offset + 2 : offset + 4])
    raise ValueError(f"unexpected marker at byte {offset}")
