"""Anomaly detection through the commands, for each modality, against scikit-learn."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from starlette.testclient import TestClient
from support.media_files import write_audio

import minidl
from minidl.data.encoders.images.heat_maps import ResizedCanvas
from minidl.data.encoders.images.resizing import ResizeOptions, resize_and_pad_image
from minidl.errors import UserError
from minidl.formats.raster import Raster
from minidl.serving.app import create_app
from minidl.tasks.anomaly import AnomalyTask


def make_table(normal_count, anomaly_count=0, seed=0):
    """Return rows whose x and y are correlated, except in the last `anomaly_count`."""
    rng = np.random.default_rng(seed)
    is_anomaly = np.arange(normal_count + anomaly_count) >= normal_count
    x = rng.normal(size=len(is_anomaly))
    y = 100 * (x + rng.normal(0, 0.1, len(x)) + 2 * is_anomaly)
    return pd.DataFrame({"x": x, "y": y, "site": rng.choice(["a", "b"], len(x)), "label": is_anomaly * 1})


def predict_rows(cli, *arguments):
    return list(csv.DictReader(io.StringIO(cli.run("predict", "run", *arguments).stdout)))


def evaluate_run(cli, *arguments):
    return json.loads(cli.run("eval", "run", *arguments, "--json").stdout)


def test_table_without_labels(cli):
    make_table(2000).drop(columns="label").to_csv("train.csv", index=False)
    result = cli.init_and_train("train.csv", "--task", "anomaly", "data.task.false_alarm_rate=0.1")
    assert {"model-stores-samples", "threshold-selected"} <= result.codes
    assert not json.loads(Path("run/summary.json").read_text())["findings"]

    test = make_table(2000, 100, seed=1)
    test.to_csv("test.csv", index=False)
    rows = pd.DataFrame(predict_rows(cli, "test.csv"))
    assert list(rows) == ["input", "prediction", "score"]
    metrics = evaluate_run(cli, "test.csv")
    assert metrics["auc"] == pytest.approx(roc_auc_score(test.label, rows.score.astype(float)), abs=1e-5)
    assert metrics["auc"] > 0.98
    assert metrics["false_alarm_rate"] == np.mean(rows.prediction[test.label == 0] == "anomaly")
    assert metrics["false_alarm_rate"] == pytest.approx(0.1, abs=0.04)
    assert evaluate_run(cli)["auc"] is None

    # One extreme value is neither clipped nor rejected.
    record = {"x": 0.0, "y": 1e6, "site": "a"}
    model = minidl.load("run")
    prediction = model.predict([record])
    assert prediction.predictions.tolist() == ["anomaly"]
    assert prediction.scores[0] > 1000
    assert not prediction.notes
    (served,) = TestClient(create_app(model, 2**16)).post("/predict", json=[record]).json()
    assert (served["prediction"], served["score"]) == ("anomaly", pytest.approx(prediction.scores[0]))


def test_labeled_anomalies_are_only_evaluated(cli):
    table = make_table(200, 20)
    table["label"] = np.where(table.label, "worn", "new")
    table.insert(0, "day", np.datetime64("2020-01-01") + np.arange(len(table)).astype("m8[D]"))
    table.to_csv("train.csv", index=False)
    cli.run("init", "train.csv", "--task", "anomaly", "--out", "net.yaml")
    assert "data.task.normal" in cli.run_failing("train", "net.yaml", "--out", "run")
    assert "'old'" in cli.run_failing("train", "net.yaml", "data.task.normal=old", "--out", "run")

    result = cli.run("train", "net.yaml", "data.task.normal=new", "data.split=random", "--out", "run")
    assert "anomalies-held-out" in result.codes
    assert set(pd.read_csv("run/splits.csv").split[200:]) == {"val"}
    assert evaluate_run(cli)["auc"] > 0.98
    assert minidl.load("run").predict(table.drop(columns="day")).scores.shape == (220,)


def test_resumed_run_has_the_same_threshold(cli):
    make_table(100).to_csv("train.csv", index=False)
    cli.init_and_train("train.csv", "--task", "anomaly")
    expected_rows = predict_rows(cli, "train.csv")
    cli.run("train", "--resume", "run", "train.epochs=2")
    assert predict_rows(cli, "train.csv") == expected_rows
    for override, cause in [("train.folds=2", "train.folds=1"), ("data.validation=0", "no threshold")]:
        assert cause in cli.run_failing("train", "net.yaml", override, "--out", "other", "--overwrite")


def write_fabric(path, rng, has_stain=False):
    pixels = 128 + 40 * np.sin(np.arange(80) / 2) + rng.normal(0, 8, (48, 80))
    if has_stain:
        pixels[8:16, 60:68] = 255
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)


def test_images_in_mvtec_layout(cli):
    rng = np.random.default_rng(0)
    counts = {
        "train/good": 12,
        "test/good": 6,
        "test/stain": 6,
        "ground_truth/stain": 1,
        "ground_truth/cut": 1,
    }
    for directory, count in counts.items():
        for index in range(count):
            write_fabric(f"set/{directory}/{index}.png", rng, "stain" in directory)
    result = cli.init_and_train("set", "--task", "anomaly", "--pretrained", "none")
    assert "false-alarm-rate-not-met" in result.codes
    assert "heat map" in Path("run/report.html").read_text()
    assert evaluate_run(cli)["auc"] == evaluate_run(cli, "set/test")["auc"] == 1

    rows = predict_rows(cli, "set/test/stain", "--overlays", "heat")
    assert [row["prediction"] for row in rows] == ["anomaly"] * 6
    overlay = np.asarray(Image.open("heat/0.png"), int)
    assert overlay.shape == (48, 80, 3)
    is_red = overlay[..., 0] - overlay[..., 1] > 80
    assert is_red[10:14, 62:66].all()
    assert not is_red[:, :40].any()
    array_scores = minidl.load("run").predict(np.asarray(Image.open("set/test/stain/0.png"))).scores
    assert array_scores == pytest.approx([float(rows[0]["score"])])


@pytest.mark.parametrize("resize", ["pad", "crop", "stretch"])
@pytest.mark.parametrize("size", [(60, 100), (100, 60)])
def test_heat_map_inverts_resizing(resize, size):
    image = np.zeros((*size, 1), np.uint8)
    image[30:40, 35:45] = 255
    options = ResizeOptions(resize=resize, crop_fraction=0.9 if resize == "crop" else 1)
    resized = resize_and_pad_image(Raster(image), (50, 40, 1), options, "")
    projected = ResizedCanvas((50, 40, 1), options, lambda: [image]).project_map(resized[..., 0], 0)
    assert np.argwhere(projected > 127).mean(0) == pytest.approx([34.5, 39.5], abs=1)


def test_short_event_in_long_clip(cli):
    rng = np.random.default_rng(0)

    def write_hum(path, seconds, has_click=False):
        times = np.arange(int(8000 * seconds)) / 8000
        waveform = 0.2 * np.sin(2 * np.pi * rng.uniform(195, 205) * times) + rng.normal(0, 0.01, len(times))
        waveform[4000:4400] += has_click * rng.normal(0, 0.1, 400)
        write_audio(path, waveform)

    for index in range(30):
        write_hum(f"set/{index}.wav", 0.6)
    cli.init_and_train("set", "--task", "anomaly")
    for index in range(3):
        write_hum(f"new/normal/{index}.wav", 6)
        write_hum(f"new/click/{index}.wav", 6, has_click=True)
    scores = [float(row["score"]) for row in predict_rows(cli, "new")]
    assert min(scores[:3]) > 2 * max(scores[3:])
    assert evaluate_run(cli, "new")["detection_rate"] == 1


@pytest.mark.parametrize("has_files", [False, True])
def test_signals(cli, has_files):
    rng = np.random.default_rng(0)
    signals = np.sin(np.arange(64) / 3 + rng.uniform(0, 7, (100, 1))) + rng.normal(0, 0.05, (100, 64))
    signals[90:, 30:36] = 0
    Path("set").mkdir()
    if has_files:
        for index, signal in enumerate(signals[:80]):
            np.save(f"set/{index}.npy", signal)
        for index, signal in enumerate(signals[80:]):
            directory = Path("new", "dropout" if index >= 10 else "ok")
            directory.mkdir(parents=True, exist_ok=True)
            np.save(directory / f"{index}.npy", signal)
    else:
        np.save("set/x.npy", signals[:80, :, None])
        np.savez("new.npz", x=signals[80:, :, None], y=np.arange(20) >= 10)
    cli.init_and_train("set", "--task", "anomaly")
    assert evaluate_run(cli, "new" if has_files else "new.npz")["auc"] > 0.95


@pytest.mark.parametrize("count", [19, 50, 200])
def test_threshold_has_the_stated_rate(count):
    rng = np.random.default_rng(0)
    task = AnomalyTask()
    rates = []
    for _ in range(500):
        task.get_interval_calibrator()(rng.random((count, 1)), np.zeros(count), None)
        rates.append(1 - task.threshold)
    assert np.mean(rates) == pytest.approx((count + 1) // 20 / (count + 1), abs=0.005)


@pytest.mark.parametrize(("size", "count"), [(40, 40), (64, 7), (5, 40)])
def test_layer_matches_scikit_learn(size, count, diagnostics):
    layers = [{"type": "data", "size": 6}, {"name": "out", "type": "nearest_neighbors", "size": size}]
    layers[1]["neighbors"] = 3
    model = minidl.build({"layers": layers, "loss": "mean"})
    layer = model.graph.outputs["out"].layer
    vectors, queries = np.split(np.random.default_rng(0).normal(1, 1, (count + 9, 6)).astype("f4"), [count])
    with pytest.raises(UserError, match="only 2 vectors"):
        layer.fit_batches(iter([vectors[:2]]))
    layer.fit_batches(iter(np.array_split(vectors, 3)))
    stored = layer.memory.value.T[:count]
    assert len(set(map(bytes, stored)) & set(map(bytes, vectors))) == min(size, count)
    expected, _ = NearestNeighbors(n_neighbors=3).fit(stored).kneighbors(queries)
    np.testing.assert_allclose(model.forward(queries)[:, 0], expected.mean(1), rtol=1e-5)
