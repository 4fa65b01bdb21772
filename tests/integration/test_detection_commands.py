"""Detection from `init` to `predict`, on rectangles whose boxes are known."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image
from starlette.testclient import TestClient
from support.box_datasets import (
    CLASS_NAMES,
    draw_scene,
    draw_scenes,
    make_detector_config,
    write_box_dataset,
)

import minidl
from minidl.serving.app import create_app

CORNERS = ["xmin", "ymin", "xmax", "ymax"]
TEST_SCENES = draw_scenes(10, seed=2)


@pytest.fixture(scope="module")
def trained_root(tmp_path_factory):
    """A directory with the COCO data set `set` and its run."""
    root = tmp_path_factory.mktemp("detection")
    write_box_dataset(
        root / "set", "coco", train=draw_scenes(80), val=draw_scenes(10, seed=1), test=TEST_SCENES
    )
    minidl.train(make_detector_config(root / "set", augment={"flip": True}), root / "run")
    return root


@pytest.fixture
def trained_cli(cli, trained_root):
    for name in ("set", "run"):
        Path(name).symlink_to(trained_root / name)
    return cli


def assert_rows_match(rows, objects, tolerance):
    assert len(rows) == len(objects)
    for class_index, *box in objects:
        errors = [
            np.abs([float(row[key]) for key in CORNERS] - np.array(box)).max()
            for row in rows
            if row["prediction"] == CLASS_NAMES[class_index]
        ]
        assert min(errors) < tolerance


def test_the_recipe_learns_boxes(cli):
    options = {"size": (32, 48), "side_range": (8, 16)}
    write_box_dataset("set", "yolo", train=draw_scenes(60, **options), val=draw_scenes(15, seed=1, **options))
    cli.init_and_train("set", "--pretrained", "none", overrides=["train.epochs=8"])
    metrics = cli.evaluate()
    assert metrics["map50"] > 0.9 and metrics["map"] > 0.5
    assert not metrics["findings"]
    assert "detection" in cli.run("check", "net.yaml").stdout


def test_predict_writes_a_row_for_each_box(trained_cli):
    rows = trained_cli.predict("set/images/test")
    assert list(rows[0]) == ["input", "prediction", "probability", *CORNERS]
    for stem, (_, objects) in TEST_SCENES.items():
        assert_rows_match([row for row in rows if Path(row["input"]).stem == stem], objects, 3)
    assert trained_cli.run("predict", "run", "set/images/test/s2_4.png").stdout.count("\n") == 1
    assert trained_cli.predict("set/images/test", "--threshold", 1) == []
    assert len(trained_cli.predict("set/images/test", "--threshold", 0.001)) > len(rows)


def test_the_server_returns_a_record_for_each_box(trained_root):
    client = TestClient(create_app(minidl.load(trained_root / "run"), 2**20))
    for stem in ("s2_0", "s2_4"):
        content = (trained_root / f"set/images/test/{stem}.png").read_bytes()
        response = client.post("/predict", files={"file": ("a.png", content)})
        assert_rows_match(response.json(), TEST_SCENES[stem][1], 3)


def test_boxes_are_in_the_pixels_of_an_image_of_another_size(trained_root):
    model = minidl.load(trained_root / "run")
    pixels, objects = draw_scene(np.random.default_rng(1), size=(30, 64))
    large_objects = [(class_index, *np.multiply(box, 3)) for class_index, *box in objects]
    images = [pixels.repeat(3, 0).repeat(3, 1), Image.fromarray(pixels)]
    large_rows, rows = model.predict(images).predictions
    assert_rows_match(rows, objects, 3)
    assert_rows_match(large_rows, large_objects, 9)
    model.config.train.mirrored = True
    assert_rows_match(model.predict(pixels).predictions[0], objects, 3)


def test_coco_results_have_the_ids_of_the_annotation_file(trained_cli):
    trained_cli.run("predict", "run", "set/images/test", "--out", "results.json")
    results = json.loads(Path("results.json").read_text())
    for instance in json.loads(Path("set/annotations/instances_test.json").read_text())["annotations"]:
        assert any(
            (result["image_id"], result["category_id"]) == (instance["image_id"], instance["category_id"])
            and np.allclose(result["bbox"], instance["bbox"], atol=4)
            for result in results
        )
    assert "FILE.json" in trained_cli.run_failing("predict", "run", "set/images/test", "--out", "a.npy")


def test_overlays_and_the_report_draw_the_boxes(trained_cli):
    row = trained_cli.predict("set/images/test/s2_0.png", "--overlays", "drawn")[0]
    overlay = np.asarray(Image.open("drawn/s2_0.png"))
    left, top = (round(float(row[key])) for key in CORNERS[:2])
    assert overlay[top, left].tobytes().hex() == {"blue": "f58220", "red": "2f6bff"}[row["prediction"]]
    assert (overlay == TEST_SCENES["s2_0"][0]).mean() > 0.9
    assert not Path("predictions").exists()
    report = Path("run/report.html").read_text()
    assert all(text in report for text in ('alt="target"', 'alt="prediction"', "precision-recall", "AP50"))


def test_eval_gives_the_same_metrics_in_any_format(trained_cli):
    expected = trained_cli.evaluate()
    assert expected["samples"] == 10 and expected["map50"] > 0.95
    for file_format in ("voc", "yolo", "yolo_polygons"):
        metrics = trained_cli.evaluate(write_box_dataset(file_format, file_format, test=TEST_SCENES))
        assert metrics["map"] == pytest.approx(expected["map"])
    assert trained_cli.evaluate("yolo/images/test")["map"] == pytest.approx(expected["map"])
    metrics = trained_cli.evaluate("set/images/test", "--masks", "set/annotations/instances_test.json")
    assert metrics["map"] == pytest.approx(expected["map"])


def test_small_objects_in_large_images_are_found_through_tiles(cli):
    options = {"size": (90, 160), "object_count": 20, "side_range": (6, 11)}
    write_box_dataset("set", "voc", train=draw_scenes(10, **options), val=draw_scenes(3, seed=1, **options))
    config = make_detector_config("set", size=(96, 96), epochs=24, resize="tile", augment={"flip": True})
    Path("net.yaml").write_text(yaml.safe_dump(config))
    cli.run("train", "net.yaml", "--out", "run")
    metrics = cli.evaluate()
    assert metrics["samples"] == 3 and metrics["map50"] > 0.9
    pixels, objects = draw_scene(np.random.default_rng(5), (300, 400), 30, (7, 11))
    (rows,) = minidl.load("run").predict(pixels).predictions
    assert_rows_match(rows[: len(objects)], objects, 3)


def test_init_tiles_only_where_objects_are_small(cli):
    for name, side_range in (("small", (8, 16)), ("large", (100, 200))):
        write_box_dataset(name, "voc", train=draw_scenes(2, size=(600, 800), side_range=side_range))
        cli.run("init", name, "--pretrained", "none", "--out", f"{name}.yaml")
    assert yaml.safe_load(Path("small.yaml").read_text())["data"]["resize"] == "tile"
    assert "resize" not in yaml.safe_load(Path("large.yaml").read_text())["data"]


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_init_flips_only_objects_that_look_the_same_flipped(cli, axis):
    scenes = draw_scenes(30)
    for pixels, objects in scenes.values():
        for _, xmin, ymin, xmax, ymax in objects if axis is not None else []:
            pixels[ymin:ymax, xmin:xmax].swapaxes(0, axis)[:4] = 255
    cli.run(
        "init", write_box_dataset("set", "voc", train=scenes), "--pretrained", "none", "--out", "net.yaml"
    )
    augmentation = yaml.safe_load(Path("net.yaml").read_text())["data"]["augment"]
    assert (augmentation["vertical_flip"], augmentation["flip"]) == (axis != 0, axis != 1)


def test_validation_images_without_objects_have_no_map(cli):
    write_box_dataset("set", "voc", train=draw_scenes(8), val=draw_scenes(2, seed=1, object_count=0))
    Path("net.yaml").write_text(yaml.safe_dump(make_detector_config("set", epochs=2)))
    assert "undefined" in cli.run_failing("train", "net.yaml", "train.best=map", "--out", "rejected")
    assert "class-not-evaluated" in cli.run("train", "net.yaml", "--out", "run").codes
    assert cli.evaluate()["map50"] is None


def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path):
    write_box_dataset(tmp_path / "set", "voc", train=draw_scenes(12))
    config = make_detector_config(tmp_path / "set", augment={"flip": True, "crop": 0.8})
    config["train"] = {"batch_size": 4, "epochs": 3}
    minidl.train(config, tmp_path / "whole")
    minidl.train(config, tmp_path / "resumed", ["train.epochs=1"])
    minidl.train(config, resume=tmp_path / "resumed")
    whole, resumed = (minidl.load(tmp_path / name / "last.safetensors") for name in ("whole", "resumed"))
    np.testing.assert_array_equal(whole.values, resumed.values)
