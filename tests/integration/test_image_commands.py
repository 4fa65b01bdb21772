"""Images as people save them, from `init` to `predict`."""

import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageEnhance
from support.datasets import get_all_samples, load_test_data, write_class_directories, write_shape_images
from support.media_files import run_init, write_columns, write_image, write_tiff

import minidl


def test_without_the_hub_photos_are_learned_from_scratch(cli):
    write_shape_images(Path("set"), 48, 32)
    write_shape_images(Path("new"), 100, 32, seed=1)
    assert "hub-unreachable" in cli.init_and_train("set").codes
    assert cli.evaluate("new")["accuracy"] >= 0.9


@pytest.mark.parametrize("has_masks", [False, True])
def test_exposures_of_one_scene_stay_in_one_split(cli, has_masks):
    rng = np.random.default_rng(0)
    for index in range(20):
        scene = Image.fromarray(rng.integers(0, 256, (9, 9, 3), np.uint8)).resize((140, 40))
        directory = "images" if has_masks else "ab"[index % 2]
        for gain in (6, 8, 10, 12, 15):
            write_image(
                f"set/{directory}/{index}-{gain}.jpg", ImageEnhance.Brightness(scene).enhance(gain / 10)
            )
            if has_masks:
                write_image(f"set/masks/{index}-{gain}.png", np.asarray(scene)[..., 0] > 128)
    cli.init_and_train("set", overrides=["train.epochs=1"])
    assert "80 " in cli.run("check", "net.yaml").output
    rows = csv.DictReader(Path("run/splits.csv").read_text().splitlines())
    scene_splits = {(row["sample"].rpartition("-")[0], row["split"]) for row in rows}
    assert len(scene_splits) == 20
    assert {split for _, split in scene_splits} == {"train", "val"}


@pytest.mark.parametrize("channel_count", [2, 4, 5])
def test_class_that_shows_only_in_the_last_band_is_learned(cli, channel_count):
    rng = np.random.default_rng(0)
    for index in range(32):
        bands = rng.integers(0, 60, (16, 16, channel_count), np.uint8)
        bands[..., -1] += index % 2 * 100
        bands[:2, :2] = 0
        if channel_count == 5:
            bands = bands.astype(np.float64)
            bands[:2, :2] = -1.7e308 if index == 3 else 0
        photometric = "rgb" if channel_count == 4 else "minisblack"
        write_tiff(
            f"set/{'ab'[index % 2]}/{index}.tif", bands, photometric=photometric, planarconfig="contig"
        )
    cli.init_and_train("set", overrides=["train.epochs=20"])
    assert list(minidl.load("run").predict("set").predictions) == ["a"] * 16 + ["b"] * 16


def test_model_of_8_bit_images_rejects_12_bit_ones(cli):
    rng = np.random.default_rng(0)
    for index in range(16):  # of any contrast, so that only the bit depth distinguishes them
        image = 100 + rng.integers(0, 2 + 10 * index, (12, 12), np.uint8)
        write_image(f"set/{'ab'[index % 2]}/{index}.png", image)
        write_image(f"twelve/{index}.png", image * np.uint16(16))
        write_image(f"sixteen/{index}.png", image * np.uint16(257))
    cli.init_and_train("set", overrides=["train.epochs=1"])
    assert "12 bits" in " ".join(cli.run_failing("predict", "run", "twelve").split())
    cli.run("predict", "run", "sixteen")


def test_ends_of_an_elongated_image_are_not_cropped(cli):
    write_class_directories(Path("set"), "ab", 4, size=(40, 60))
    strip = np.zeros((10, 200, 3), np.uint8)
    strip[:, :20] = 255
    write_image("set/a/0.png", strip)
    for options in ({"type": "folders", "path": "set"}, run_init(cli)):
        data = load_test_data(options | {"mean": [0], "std": [1], "validation": 0}, (20, 20, 3), (2,))
        assert get_all_samples(data.train)[0][0].max() == 255


def test_table_of_paths_and_labels_trains_on_the_images(cli):
    paths = sorted(write_class_directories(Path("set"), "ab", 10).glob("*/*"))
    write_columns("labels.csv", {"file": paths, "label": [path.parent.name for path in paths]})
    cli.init_and_train("labels.csv", "--target", "label", overrides=["train.epochs=20"])
    assert list(minidl.load("run").predict("set").predictions) == ["a"] * 10 + ["b"] * 10
