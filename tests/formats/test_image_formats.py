import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from support.media_files import decode_image, write_image

from minidl.errors import UserError
from minidl.formats.image import read_image_pages
from minidl.formats.small_jpeg import decode_small_jpeg

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)


def make_exif(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif


def encode_image(file_format, mode="RGB", size=(21, 13), **options):
    file = io.BytesIO()
    Image.fromarray(PIXELS).resize(size).convert(mode).save(file, file_format, **options)
    return file.getvalue()


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, orientation, suffix):
    # The direction of the stored rows and columns in the upright image, from the TIFF specification.
    row_step, column_step = [(1, 1), (1, -1), (-1, -1), (-1, 1)][(orientation - 1) % 4]
    stored = PIXELS[::row_step, ::column_step]
    if orientation > 4:
        stored = stored.swapaxes(0, 1)
    path = write_image(tmp_path / f"a.{suffix}", stored, exif=make_exif(orientation))
    assert np.array_equal(decode_image(path, (6, 9, 3))[0], PIXELS)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("a.JPG", "CMYK"),
        ("a.jpeg", "L"),
        ("a.png", "P"),
        ("a.png", "LA"),
        ("a.TIFF", "RGBA"),
        ("a.bmp", "RGB"),
        ("a.webp", "RGB"),
        ("a.avif", "RGB"),
    ],
)
@pytest.mark.parametrize("channel_count", [1, 3])
def test_every_format_and_mode_gives_the_same_gray(tmp_path, name, mode, channel_count):
    path = write_image(tmp_path / name, Image.new("RGB", (40, 30), (102, 102, 102)).convert(mode))
    decoded = decode_image(path, (4, 4, channel_count), resize="crop")
    np.testing.assert_allclose(decoded, np.full((1, 4, 4, channel_count), 102), atol=2)


@pytest.mark.parametrize(("color_type", "channel_count"), [(0, 1), (4, 1), (2, 3), (6, 3)])
def test_16_bit_png_keeps_both_bytes(tmp_path, color_type, channel_count):
    def make_chunk(chunk_type, body):
        return (
            struct.pack(">I", len(body))
            + chunk_type
            + body
            + struct.pack(">I", zlib.crc32(chunk_type + body))
        )

    expected = np.random.default_rng(0).integers(0, 2**16, (20, 24, channel_count))
    values = np.dstack([expected, np.full((20, 24, color_type // 4), 65535)])
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = make_chunk(b"IHDR", struct.pack(">IIBBBBB", 24, 20, 16, color_type, 0, 0, 0))
    chunks = header + make_chunk(b"IDAT", zlib.compress(rows)) + make_chunk(b"IEND", b"")
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)
    np.testing.assert_allclose(decode_image(tmp_path / "a.png", expected.shape)[0] * 257, expected, atol=0.1)


@pytest.mark.parametrize(
    ("content", "format_name"),
    [
        (b"\0\0\0\x18ftypheic" + bytes(99), "HEIC"),
        (bytes(128) + b"DICM" + bytes(99), "DICOM"),
        (b"\n<!DOCTYPE html><p>Not found", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (b"", "empty"),
    ],
)
def test_unsupported_content_is_rejected_by_its_actual_format(tmp_path, content, format_name):
    (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(UserError, match=rf"a\.jpg.*{format_name}"):
        read_image_pages(str(tmp_path / "a.jpg"))


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize(
    "options",
    [{}, {"progressive": True, "subsampling": 0}, {"comment": "a note", "restart_marker_blocks": 1}],
)
def test_small_jpeg_matches_pillow(mode, options):
    content = encode_image("JPEG", mode, **options)
    image = decode_small_jpeg(content, 8)
    assert image.mode == mode
    assert np.array_equal(image, Image.open(io.BytesIO(content)))


@pytest.mark.parametrize(
    "content",
    [
        encode_image("JPEG", exif=make_exif(6)),
        encode_image("JPEG", "CMYK"),
        encode_image("JPEG", size=(16, 16)),  # Pillow would decode it at half the size
        encode_image("PNG"),
    ],
    ids=len,
)
def test_other_images_are_left_to_pillow(content):
    assert decode_small_jpeg(content, 8) is None


def test_small_jpeg_with_a_flipped_bit_matches_pillow_or_is_left_to_it():
    intact = encode_image("JPEG", size=(9, 7))
    decoded_count = 0
    for offset in range(len(intact)):
        content = intact[:offset] + bytes([intact[offset] ^ 2]) + intact[offset + 1 :]
        image = decode_small_jpeg(content, None)
        if image is not None:
            decoded_count += 1
            assert np.array_equal(image, Image.open(io.BytesIO(content)))
    assert len(intact) // 4 < decoded_count < len(intact) - 20


@pytest.mark.parametrize("file_format", ["JPEG", "PNG"])
def test_every_truncation_of_the_pixels_is_rejected(file_format):
    intact = encode_image(file_format)
    png_trailer_size = 24  # checksums and the end chunk, without which every pixel is still present
    for length in range(0, len(intact) - png_trailer_size, 5):
        with pytest.raises(UserError, match="upload"):
            read_image_pages(intact[:length], "upload")
