"""The values that reach the network are those that were written to the TIFF file."""

import subprocess
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image
from support.media_files import decode_image, write_tiff

from minidl.errors import UserError

WORDS = np.random.default_rng(0).integers(0, 2**16, (20, 24, 6), np.uint16)
BYTES = (WORDS >> 8).astype(np.uint8)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


def decode(path, channel_count, **options):
    return decode_image(path, (20, 24, channel_count), **options)


def make_no_data_tags(value):
    return [(42113, "s", 0, str(value))]


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "i4", "f4", "f8"])
@pytest.mark.parametrize("channel_count", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("layout", ["unlabeled", "contig", "separate", "ome"])
def test_every_channel_keeps_its_bit_depth(path, dtype, channel_count, layout):
    offset = 0 if dtype[0] == "u" else 1000
    values = (WORDS[..., :channel_count] / 7 - offset).astype(np.int32).astype(dtype)
    planes = np.moveaxis(values, -1, 0)
    if layout == "unlabeled" or channel_count == 1:
        write_tiff(path, values, photometric="rgb" if channel_count in (3, 4) else None)
    elif layout == "ome":
        write_tiff(path, planes, ome=True, photometric="minisblack", metadata={"axes": "CYX"})
    else:
        stored = values if layout == "contig" else planes
        write_tiff(path, stored, planarconfig=layout, photometric="minisblack", compression="zlib")
    scale = 257 if dtype in ("u2", "i2", "i4") else 1
    np.testing.assert_allclose(decode(path, channel_count), values[None].astype(float) / scale, rtol=1e-6)


@pytest.mark.parametrize("values", [BYTES, WORDS])
def test_stack_gives_slices_and_hyperstack_gives_channels(path, values):
    pages = np.moveaxis(values, -1, 0)
    scale = 257 ** (values.itemsize - 1)
    np.testing.assert_allclose(decode(write_tiff(path, pages), 1)[..., 0], pages / scale, rtol=1e-6)
    np.testing.assert_allclose(decode(path, 6, pages="channels")[0], values / scale, rtol=1e-6)
    hyperstack = pages.reshape(3, 2, 20, 24)
    write_tiff(path, hyperstack, imagej=True, metadata={"axes": "ZCYX"})
    np.testing.assert_allclose(decode(path, 2), np.moveaxis(hyperstack, 1, -1) / scale, rtol=1e-6)
    with tifffile.TiffWriter(path) as file:
        for page in pages:
            file.write(page)
        file.write(pages[0, ::2, ::2], subfiletype=1)  # a preview
    np.testing.assert_allclose(decode(path, 1)[..., 0], pages / scale, rtol=1e-6)


@pytest.mark.parametrize("values", [BYTES[..., 0], WORDS[..., 0]])
def test_white_is_zero(path, values):
    decoded = decode(write_tiff(path, ~values, photometric="miniswhite"), 1)
    np.testing.assert_allclose(decoded[0, ..., 0], values / 257 ** (values.itemsize - 1), rtol=1e-6)


def write_compressed_pages(path, values, compression, has_predictor):
    """Write two pages in strips of seven rows, and return the values that they should decode to."""
    tags = {278: 7}
    if has_predictor and "tiff" in compression:
        tags[317] = 3 if values.dtype.kind == "f" else 2
    second_page = Image.fromarray(values[::-1])
    Image.fromarray(values).save(
        path, compression=compression, tiffinfo=tags, save_all=True, append_images=[second_page]
    )
    expected = np.atleast_3d(values) / (257 if values.dtype == np.uint16 else 1)
    return np.stack([expected, expected[::-1]])


COMPRESSED_VALUES = [BYTES[..., :3], BYTES[..., :4], WORDS[..., 0], WORDS[..., 0] / np.float32(9)]


@pytest.mark.parametrize("compression", ["tiff_lzw", "tiff_adobe_deflate", "packbits"])
@pytest.mark.parametrize("values", COMPRESSED_VALUES)
@pytest.mark.parametrize("has_predictor", [False, True])
def test_compressed_pages(path, compression, values, has_predictor):
    expected = write_compressed_pages(path, values, compression, has_predictor)
    np.testing.assert_allclose(decode(path, expected.shape[-1]), expected, rtol=1e-6)


def test_without_imagecodecs_pillow_decodes_lzw_or_the_package_is_named(tmp_path):
    pytest.importorskip("imagecodecs")
    for index, values in enumerate(COMPRESSED_VALUES):
        write_compressed_pages(tmp_path / f"{index}.tif", values, "tiff_lzw", has_predictor=True)
    write_tiff(tmp_path / "deep.tif", WORDS[..., :3], photometric="rgb", compression="lzw")
    program = """
import sys, numpy as np
sys.modules["imagecodecs"] = None
from minidl.formats.image import read_image_pages
from minidl.formats.raster import convert_to_raster
for index in range(4):
    first_page, _ = read_image_pages(f"{sys.argv[1]}/{index}.tif")
    np.save(f"{sys.argv[1]}/{index}", convert_to_raster(first_page).values)
read_image_pages(f"{sys.argv[1]}/deep.tif")
"""
    process = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert "deep.tif: its LZW compression requires: pip install imagecodecs" in process.stderr
    for index, values in enumerate(COMPRESSED_VALUES):
        assert np.array_equal(np.load(tmp_path / f"{index}.npy"), np.atleast_3d(values))


@pytest.mark.parametrize(
    ("mode", "compression"), [("RGB", "jpeg"), ("P", None), ("1", "group4"), ("CMYK", None)]
)
def test_8_bit_modes_match_pillow(path, mode, compression):
    Image.fromarray(BYTES[..., :3]).convert(mode).save(path, compression=compression)
    assert np.array_equal(decode(path, 3)[0], Image.open(path).convert("RGB"))


@pytest.mark.parametrize(("scale", "layout"), [(np.uint8(1), "separate"), (np.uint16(257), "contig")])
def test_planar_and_16_bit_cmyk_become_rgb(path, scale, layout):
    inks = BYTES[..., :4] * scale
    stored = inks if layout == "contig" else np.moveaxis(inks, -1, 0)
    write_tiff(path, stored, photometric="separated", planarconfig=layout)
    expected = Image.frombytes("CMYK", (24, 20), BYTES[..., :4].tobytes()).convert("RGB")
    np.testing.assert_allclose(decode(path, 3)[0], expected, atol=1)


def test_fourth_band_is_alpha_only_if_declared_and_plausible(path):
    saturated = np.dstack([BYTES[..., :3], np.full((20, 24), 255, np.uint8)])
    assert np.array_equal(
        decode(write_tiff(path, saturated, extrasamples=["unassalpha"]), 3)[0], BYTES[..., :3]
    )
    for values, declaration in ((BYTES[..., :4], "unassalpha"), (saturated, "unspecified")):
        write_tiff(path, values, photometric="rgb", extrasamples=[declaration])
        assert np.array_equal(decode(path, 4)[0], values)
        with pytest.raises(UserError, match=r"a\.tif: the image has 4 channels"):
            decode(path, 3)
    assert np.array_equal(decode(path, 3, decoder_version=1)[0], BYTES[..., :3])


@pytest.mark.parametrize(
    ("dtype", "no_data_value", "is_tagged"),
    [
        ("f8", -1.7e308, False),
        ("f4", -3.4e38, False),
        ("f4", np.nan, False),
        ("f4", -9999, False),
        ("f4", -5, True),
        ("f4", 0, True),
        ("u2", 65535, True),
        ("u2", 0, True),
        ("u1", 0, True),
        ("u1", 255, True),
    ],
)
def test_missing_values_take_the_channel_mean(path, dtype, no_data_value, is_tagged):
    values = (1 + WORDS[..., 0] // 300).astype(dtype)
    expected = values.astype(float)
    expected[:2] = expected[2:].mean().round() if dtype == "u1" else expected[2:].mean()
    values[:2] = no_data_value
    tags = make_no_data_tags(no_data_value) if is_tagged else []
    decoded = decode(write_tiff(path, values, extratags=tags), 1)[0, ..., 0]
    np.testing.assert_allclose(decoded * (257 if dtype == "u2" else 1), expected, rtol=1e-5)
    with pytest.raises(UserError, match=r"a\.tif: a whole channel is the no-data value"):
        decode(write_tiff(path, values[:2], extratags=tags), 1)


def test_color_is_missing_only_if_all_its_channels_are(path):
    values = np.full((20, 24, 3), [200, 0, 0], np.uint8)
    values[:2] = 0
    write_tiff(path, values, extratags=make_no_data_tags(0))
    assert (decode(path, 3) == [200, 0, 0]).all()
    assert np.array_equal(decode(path, 3, decoder_version=1)[0], values)


def test_oversized_file_is_rejected(path):
    tifffile.imwrite(path, shape=(9, 12_000, 12_000), dtype="u2")  # a sparse file
    with pytest.raises(UserError, match=r"2\.4 GiB, and the limit is 2"):
        decode(path, 1)


@pytest.mark.parametrize(
    "options", [{}, {"imagej": True}, {"metadata": None}, {"metadata": None, "compression": "zlib"}]
)
def test_truncated_stack_is_rejected(path, options):
    content = write_tiff(path, np.moveaxis(WORDS, -1, 0), **options).read_bytes()
    path.write_bytes(content[: len(content) // 2])
    with pytest.raises(UserError, match=r"a\.tif"):
        decode(path, 1)
