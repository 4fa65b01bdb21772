"""Detection's metrics against pycocotools, and its ONNX graph against `predict`."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import yaml
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from support.box_datasets import draw_scene, draw_scenes, make_detector_config, write_box_dataset

import minidl
from minidl.tasks import METRICS, TASKS
from minidl.tasks.boxes import ImageObjects


def score_with_pycocotools(content, results):
    """Return mAP and mAP50."""
    ground_truth = COCO()
    ground_truth.dataset = content
    ground_truth.createIndex()
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[:2]


def convert_to_coco(image_id, row):
    xmin, ymin, xmax, ymax, class_index = row[:5].tolist()
    return {
        "image_id": image_id,
        "category_id": int(class_index),
        "bbox": [xmin, ymin, xmax - xmin, ymax - ymin],
    }


@pytest.mark.parametrize("seed", range(8))
def test_metrics_equal_pycocotools(seed):
    """With crowds, ties, over 100 detections, empty images and a class without objects."""
    rng = np.random.default_rng(seed)
    values, targets, instances, results = [], [], [], []
    for image_id, count in enumerate([0, 130, *rng.integers(12, size=6)]):
        corners = rng.integers(30, size=(count, 2))
        boxes = np.hstack([corners, corners + rng.integers(8, 20, (count, 2))])
        objects = np.column_stack(
            [boxes, rng.integers(2, size=count), rng.random(count) < 0.15, range(count)]
        )
        detections = np.vstack([objects[:, :6].repeat(2, 0), [0, 0, 9, 9, 2, 0], [5, 5, 19, 19, 0, 0]])
        detections[:, :4] += rng.integers(-2, 3, (len(detections), 4))
        detections[:, 5] = rng.random(len(detections)).round(2)
        values.append(detections[np.argsort(-detections[:, 5], kind="stable")])
        targets.append(ImageObjects(objects, None))
        results += [convert_to_coco(image_id, row) | {"score": row[5]} for row in values[-1]]
        for row in objects:
            instances.append(
                convert_to_coco(image_id, row) | {"id": len(instances) + 1, "iscrowd": row[5], "area": 1}
            )
    content = {"annotations": instances, "images": [{"id": index} for index in range(len(values))]}
    content["categories"] = [{"id": index} for index in range(3)]
    for name, expected in zip(("map", "map50"), score_with_pycocotools(content, results), strict=True):
        metric = METRICS.create(name)
        metric.setup(TASKS["detection"](classes=["a", "b", "c"]))
        assert metric.score(metric.statistics(values, targets)) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("options", [{}, {"resize": "tile", "zoom": 1.3}])
def test_eval_equals_pycocotools_on_the_results_of_predict(cli, options):
    splits = {"train": draw_scenes(20, size=(50, 90)), "test": draw_scenes(10, seed=1, size=(70, 80))}
    write_box_dataset("set", "coco", **splits)
    Path("net.yaml").write_text(yaml.safe_dump(make_detector_config("set", **options)))
    cli.run("train", "net.yaml", "--out", "run")
    cli.run("predict", "run", "set/images/test", "--out", "results.json")
    metrics = cli.evaluate()
    content = json.loads(Path("set/annotations/instances_test.json").read_text())
    expected = score_with_pycocotools(content, "results.json")
    assert 0.02 < expected[0] < 0.9
    np.testing.assert_allclose([metrics["map"], metrics["map50"]], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "size", "is_mirrored"),
    [({}, (40, 90), False), ({"resize": "stretch"}, (60, 70), True), ({"resize": "tile"}, (48, 64), False)],
)
def test_the_onnx_graph_returns_the_rows_of_predict(tmp_path, options, size, is_mirrored):
    write_box_dataset(tmp_path / "set", "voc", train=draw_scenes(60))
    config = make_detector_config(tmp_path / "set", task={"type": "detection", "threshold": 0.25}, **options)
    config["train"]["mirrored"] = is_mirrored
    model = minidl.train(config, tmp_path / "run")
    minidl.export_onnx(model, tmp_path / "model.onnx")
    rng = np.random.default_rng(1)
    images = [draw_scene(rng, size, count)[0] for count in (4, 0, 2)]
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (batch,) = session.run(["detections"], {"input": np.array(images, np.float32)})
    predictions = model.predict(images).predictions
    assert len(predictions[0]) > 1
    for detections, rows in zip(batch, predictions, strict=True):
        assert not detections[len(rows) :].any()
        for detection, row in zip(detections, rows, strict=False):
            np.testing.assert_allclose(
                detection[:4], [row[key] for key in ("xmin", "ymin", "xmax", "ymax")], atol=0.3
            )
            assert detection[4] == pytest.approx(row["probability"], abs=0.02)
            assert model.pipeline.classes[int(detection[5])] == row["prediction"]
