"""Paired images, from `init` to the files and responses that users get."""

import base64
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import yaml
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from starlette.testclient import TestClient
from support.image_pairs import add_noise, halve_size, read_images, remove_color, write_image_pairs

import minidl
from minidl.data.encoders.images.margins import MarginCanvas, TileAxis, cut_tiles
from minidl.formats.image import read_image_pages
from minidl.formats.raster import convert_to_raster
from minidl.serving.app import create_app

PAIR_ARGUMENTS = ("input", "--target", "target")
TEST_SIZES = [(70, 46), (6, 2), (34, 100)]
ONE_EPOCH = ["train.epochs=1"]


def compute_psnr(images, targets, peak=255):
    pairs = zip(images, targets, strict=True)
    differences = np.concatenate([np.subtract(image, target, dtype=float).ravel() for image, target in pairs])
    return 10 * np.log10(peak**2 / np.mean(differences**2))


def keep_mosaic(rng, pixels):
    """Return the one channel of each pixel that a Bayer sensor has."""
    rows, columns = np.indices(pixels.shape[:2])
    return pixels[rows, columns, rows % 2 + columns % 2]


@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 40), st.integers(0, 9), st.integers(1, 3))
def test_tile_centers_stitch_to_the_image(height, width, step, margin, scale):
    image = np.arange(height * width).reshape(height, width, 1)
    axes = [TileAxis.create(length, step) for length in (height, width)]
    tiles = cut_tiles(image, axes, margin)
    padded = np.pad(image, [(margin, step + margin)] * 2 + [(0, 0)], "symmetric")
    np.testing.assert_array_equal(tiles[0], padded[: step + 2 * margin, : step + 2 * margin])
    centers = tiles[:, margin:, margin:][:, :step, :step].repeat(scale, 1).repeat(scale, 2)
    output_axes = [TileAxis.create(length, step, scale) for length in (height, width)]
    stitched = MarginCanvas(output_axes, 1).stitch(iter(centers))
    np.testing.assert_array_equal(stitched, image.repeat(scale, 0).repeat(scale, 1))
    assert output_axes[0].get_stitching_mask().sum() == height * scale


def test_denoising_gains_at_other_sizes_and_eval_agrees_with_the_files(cli):
    write_image_pairs(".", [(32, 32)] * 24)
    write_image_pairs("new", TEST_SIZES, seed=1)
    cli.init_and_train(*PAIR_ARGUMENTS, overrides=["train.epochs=15"])
    assert "Wrote 3 images" in cli.run("predict", "run", "new/input", "--out", "restored").output
    targets = read_images("new/target")
    psnr = compute_psnr(read_images("restored"), targets)
    input_psnr = compute_psnr(read_images("new/input"), targets)
    assert psnr > input_psnr + 6
    metrics = cli.evaluate("new/input", "--target", "new/target")
    assert metrics["psnr"] == pytest.approx(psnr, abs=1e-3)
    assert metrics["baseline"]["psnr"] == pytest.approx(input_psnr, abs=1e-3)
    assert 'alt="prediction"' in Path("run/report.html").read_text()
    assert "--target" in cli.run_failing("eval", "run", "new/input")
    assert "--overlays" in cli.run_failing("predict", "run", "new/input", "--overlays", "overlays")

    client = TestClient(create_app(minidl.load("run"), 2**20))
    (record,) = client.post("/predict", files={"file": Path("new/input/0.png").read_bytes()}).json()
    served = Image.open(io.BytesIO(base64.b64decode(record["prediction"].partition(",")[2])))
    np.testing.assert_array_equal(served, read_images("restored")[0])


@pytest.mark.parametrize(("degrade", "scale"), [(add_noise, 1), (halve_size, 2), (remove_color, 1)])
def test_a_prediction_does_not_depend_on_where_tiles_are_cut(cli, degrade, scale):
    write_image_pairs(".", [(32, 48)] * 8, degrade)
    cli.init_and_train(*PAIR_ARGUMENTS, overrides=["train.epochs=3"])
    model = minidl.load("run")
    image = degrade(np.random.default_rng(0), np.tile(read_images("target")[0], (3, 2, 1)))[:-1, :-3]
    shift = 6
    whole, shifted = model.predict([image, image[shift:, shift:]]).predictions
    assert whole.shape == (scale * image.shape[0], scale * image.shape[1], 3)
    interior = np.s_[15 * scale :, 15 * scale :]
    np.testing.assert_allclose(whole[shift * scale :, shift * scale :][interior], shifted[interior], atol=1)


def test_the_baseline_of_upscaling_is_bicubic(cli):
    write_image_pairs(".", [(32, 48)] * 8, halve_size)
    write_image_pairs("new", [(120, 90)], halve_size, seed=1)
    cli.init_and_train(*PAIR_ARGUMENTS, overrides=ONE_EPOCH)
    upscaled = Image.open("new/input/0.png").resize((90, 120), Image.Resampling.BICUBIC)
    baseline = cli.evaluate("new/input", "--target", "new/target")["baseline"]
    assert baseline["psnr"] == pytest.approx(compute_psnr([upscaled], read_images("new/target")), abs=0.5)


@pytest.mark.parametrize(
    ("degrade", "expected"),
    [
        (add_noise, {"flip": True, "vertical_flip": True}),
        (halve_size, {"flip": True, "vertical_flip": True}),
        (
            lambda rng, pixels: pixels // 2 + np.roll(pixels, 2, 1) // 2,
            {"flip": False, "vertical_flip": True},
        ),
        (keep_mosaic, {"flip": False, "vertical_flip": False}),
    ],
)
def test_only_a_symmetric_degradation_is_flipped(cli, degrade, expected):
    write_image_pairs(".", [(96, 96)] * 12, degrade)
    cli.run("init", *PAIR_ARGUMENTS, "--out", "net.yaml")
    assert yaml.safe_load(Path("net.yaml").read_text())["data"]["augment"] == expected


def test_a_moved_data_set_resumes(cli):
    write_image_pairs("set", [(16, 16)] * 8)
    cli.init_and_train("set/input", "--target", "set/target", overrides=ONE_EPOCH)
    assert yaml.safe_load(Path("net.yaml").read_text())["data"]["target_path"] == "set/target"
    shutil.move("set", "moved")
    paths = ["data.path=moved/input", "data.target_path=moved/target"]
    cli.run("train", "net.yaml", *paths, "train.epochs=2", "--resume", "run")
    assert len(Path("run/metrics.jsonl").read_text().splitlines()) == 2


@pytest.mark.parametrize(
    ("dtype", "factor", "shape", "suffix"),
    [
        ("uint16", 257, (16, 24, 3), ".png"),
        ("uint16", 16, (16, 24), ".png"),
        ("int16", -8, (2, 16, 24), ".tif"),
        ("float32", 0.01, (16, 24, 5), ".tif"),
    ],
)
def test_predictions_keep_the_depth_channels_and_pages_of_the_targets(cli, dtype, factor, shape, suffix):
    rng = np.random.default_rng(0)
    options = {"photometric": "rgb" if shape[-1] == 3 else "minisblack", "metadata": None}
    options["planarconfig"] = "contig" if shape[-1] == 5 else None
    for index in range(6):
        target = rng.uniform(60, 190, shape)
        for role, values in (("input", rng.normal(target, 1)), ("target", target)):
            Path(role).mkdir(exist_ok=True)
            tifffile.imwrite(f"{role}/{index}.tif", (values * factor).astype(dtype), **options)
    cli.init_and_train(*PAIR_ARGUMENTS, overrides=ONE_EPOCH)
    cli.run("predict", "run", "input/0.tif", "--out", "restored")
    predicted = np.squeeze(
        [convert_to_raster(page).values for page in read_image_pages(f"restored/0{suffix}")]
    )
    assert predicted.dtype == dtype
    np.testing.assert_allclose(predicted, tifffile.imread("target/0.tif"), atol=20 * abs(factor))
    assert cli.evaluate()["baseline"]["psnr"] > 40


def test_mixed_formats_and_depths_give_the_metrics_of_uniform_files(cli):
    write_image_pairs(".", [(16, 24)] * 8)
    cli.init_and_train(*PAIR_ARGUMENTS, overrides=ONE_EPOCH)
    expected = cli.evaluate(*PAIR_ARGUMENTS)["psnr"]
    for path in map(Path, ("input/1.png", "target/2.png")):
        tifffile.imwrite(path.with_suffix(".TIF"), np.asarray(Image.open(path)) * np.uint16(257))
        path.unlink()
    Image.open("target/3.png").convert("RGBA").save("target/3.webp", lossless=True)
    Path("target/3.png").unlink()
    assert cli.evaluate(*PAIR_ARGUMENTS)["psnr"] == pytest.approx(expected, abs=1e-3)


def test_unpaired_and_mismatched_files_are_named_or_skipped(cli):
    write_image_pairs(".", [(16, 24)] * 10)
    Path("input/0.png").unlink()
    Path("target/1.png").unlink()
    Image.new("RGB", (25, 16)).save("target/2.png")
    assert "files-unpaired" in cli.run("init", *PAIR_ARGUMENTS, "--out", "net.yaml").codes
    message = cli.run_failing("train", "net.yaml", "--out", "run")
    assert "target/0.png: no file of this name among the inputs" in message
    assert "input/1.png: no file of this name among the targets" in message
    assert "target/2.png: the target is 25x16; expected 24x16" in message
    result = cli.run("train", "net.yaml", *ONE_EPOCH, "data.skip_unreadable=true", "--out", "run")
    assert "files-unreadable" in result.codes


def test_options_that_would_train_on_wrong_targets_are_rejected(cli):
    write_image_pairs(".", [(16, 24)] * 4, halve_size)
    for paths, expected in [
        (("target", "--target", "input"), "integer multiple"),
        (("input", "--target", "input"), "does not hold"),
        (("input", "--target", "absent"), "must be a directory"),
    ]:
        assert expected in cli.run_failing("init", *paths, "--out", "net.yaml")
    cli.run("init", *PAIR_ARGUMENTS, "--out", "net.yaml")
    for override, expected in [("data.augment={shift: 2}", "shift"), ("data.scale=3", "data.scale")]:
        assert expected in cli.run_failing("train", "net.yaml", override, "--out", "run")
