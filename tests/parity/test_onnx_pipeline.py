"""An exported graph holds the whole pipeline, and the examples in docs/export.md agree with `predict`."""

import os
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from scipy.special import softmax
from support.cli_runner import run_subprocess
from support.datasets import write_class_directories
from support.multi_output import MULTI_OUTPUT_CONFIG, make_multi_output_data
from support.small_data import make_dense_config, write_table

import minidl

REPOSITORY = Path(__file__).parents[2]

pytestmark = pytest.mark.usefixtures("cli", "diagnostics")


def run_documented_example(file_name):
    """Run the Python example in docs/export.md that names `file_name`, and return its variables."""
    examples = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/export.md").read_text(), re.DOTALL)
    (example,) = [example for example in examples if f'InferenceSession("{file_name}")' in example]
    variables = {}
    exec(example, variables)
    return variables


def train_image_classifier(**data_options):
    layers = [
        {"type": "data", "image_conf": {"channels": 3, "img_size": 12, "img_size_y": 10}},
        {"type": "fc", "size": 2},
    ]
    data = {
        "type": "folders",
        "path": write_class_directories(Path("photos").absolute(), ["a", "b"]),
        **data_options,
    }
    return minidl.train({"layers": layers, "data": data, "train": {"epochs": 1}}, "run", quiet=True)


def test_the_documented_array_example(cli):
    model = minidl.train("digits", "run", ["train.epochs=1"], quiet=True)
    assert "largest difference" in cli.run("export", "run", "--out", "digits.onnx").stdout
    variables = run_documented_example("digits.onnx")
    np.testing.assert_allclose(
        variables["probabilities"], model.predict(variables["raw"]).probabilities, atol=1e-5
    )
    raw = np.random.default_rng(0).uniform(0, 16, (7, 8, 8, 1)).astype(np.float32)
    probabilities = variables["session"].run(None, {"input": raw})[0]
    expected = model.predict(raw)
    np.testing.assert_allclose(probabilities, expected.probabilities, atol=1e-5)
    assert [variables["classes"][index] for index in probabilities.argmax(1)] == list(
        expected.predictions.astype(str)
    )
    assert "ONNX" in cli.run_failing("predict", "digits.onnx", "run")


def test_the_documented_image_example_with_a_transparent_png():
    model = train_image_classifier()
    minidl.export_onnx(model, "photos.onnx")
    pixels = np.random.default_rng(0).integers(256, size=(10, 12, 4), dtype=np.uint8)
    pixels[:6] = 0  # transparent black
    Image.fromarray(pixels).save("new.png")
    actual = run_documented_example("photos.onnx")["probabilities"]
    np.testing.assert_allclose(actual, model.predict("new.png", force=True).probabilities, atol=5e-3)


def test_the_documented_table_example(cli):
    rng = np.random.default_rng(0)
    garages = rng.choice(["None", "Attached", "Detached", ""], 200)
    areas = rng.uniform(50, 150, 200).round(1)
    columns = {
        "garage": garages,
        "area": np.where(rng.random(200) < 0.1, "", areas.astype(str)),
        "district": rng.choice(["01234", "04567", "10115"], 200),
        "renovated": rng.random(200) < 0.5,
    }
    write_table("houses.csv", **columns, price=areas + 100 * (garages == "None") + 30 * columns["renovated"])
    cli.init_and_train("houses.csv", "--target", "price", overrides=["train.epochs=10", "train.folds=1"])
    cli.run("export", "run", "--out", "houses.onnx")
    actual = run_documented_example("houses.onnx")["values"]
    np.testing.assert_allclose(actual, minidl.load("run").predict("houses.csv").predictions, rtol=1e-5)


@pytest.mark.parametrize(
    "resize_options",
    [
        {"resize": "stretch"},
        {"resize": "pad"},
        {"resize": "pad", "interpolation": "bicubic"},
        {"resize": "crop", "crop_fraction": 0.9, "interpolation": "bicubic"},
    ],
)
def test_the_graph_resizes_images_of_any_size(resize_options):
    model = train_image_classifier(**resize_options)
    assert minidl.export_onnx(model, "model.onnx").difference < 1e-4
    assert os.fsencode(Path.cwd()) not in Path("model.onnx").read_bytes()
    session = onnxruntime.InferenceSession("model.onnx")
    for size in ((97, 41), (5, 8), (12, 10)):
        Image.open("photos/a/0.png").resize(size).save("new.png")
        (actual,) = session.run(
            ["probabilities"], {"input": np.asarray(Image.open("new.png"), np.float32)[None]}
        )
        # `predict` rounds the resized image to bytes.
        np.testing.assert_allclose(actual, model.predict("new.png").probabilities, atol=5e-3)


@pytest.mark.parametrize("fold_count", [1, 3])
def test_several_inputs_and_outputs(fold_count):
    x, y = make_multi_output_data()
    overrides = [f"train.folds={fold_count}", "train.calibrate=true"]
    model = minidl.train(MULTI_OUTPUT_CONFIG, "run", overrides, data=(x, y), quiet=True)
    minidl.export_onnx(model, "model.onnx")
    inputs = {name: array.astype(np.float32) for name, array in x.items()}
    session = onnxruntime.InferenceSession("model.onnx")
    probabilities, prices = session.run(["category.probabilities", "price.values"], inputs)
    np.testing.assert_allclose(probabilities, model.predict(x)["category"].probabilities, atol=1e-4)
    np.testing.assert_allclose(prices, model.predict(x)["price"].predictions, rtol=1e-5)


@pytest.mark.parametrize(
    "output_layer", [{"type": "fc", "size": 3}, {"type": "conv", "num_filters": 3, "filter_size": 3}]
)
def test_the_test_time_flip_averages_both_views(output_layer):
    layers = [{"type": "data", "image_conf": {"channels": 2, "img_size": 7, "img_size_y": 5}}, output_layer]
    model = minidl.build({"layers": layers, "train": {"mirrored": True}})
    x = np.random.default_rng(0).normal(size=(3, 5, 7, 2)).astype(np.float32)
    flipped_logits = model.forward(x[:, :, ::-1])
    if flipped_logits.ndim == 4:
        flipped_logits = flipped_logits[:, :, ::-1]
    expected = softmax((model.forward(x) + flipped_logits) / 2, axis=-1)
    np.testing.assert_allclose(model.predict(x).probabilities, expected, atol=1e-6)
    minidl.export_onnx(model, "model.onnx")
    actual = onnxruntime.InferenceSession("model.onnx").run(None, {"input": x})[0]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("loss", ["mse", "poisson"])
def test_the_graph_continues_a_trend(cli, loss):
    days = np.arange(300)
    dates = (np.datetime64("1970-01-01") + days.astype("m8[D]")).astype(str)
    write_table("t.csv", day=dates[:200], y=50 + days[:200] + np.random.default_rng(0).normal(size=200))
    cli.init_and_train("t.csv", overrides=["train.folds=1", "train.epochs=20", f"loss={loss}"])
    cli.run("export", "run", "--out", "model.onnx")
    actual = onnxruntime.InferenceSession("model.onnx").run(None, {"day": days.astype(float)})[0]
    np.testing.assert_allclose(actual, minidl.load("run").predict({"day": dates}).predictions, rtol=1e-4)
    assert actual[-1] > actual[200] + 80


def test_an_input_named_like_an_output_is_renamed():
    layers = [
        {"name": "values", "type": "data", "size": 2},
        {"name": "values_input", "type": "data", "size": 2},
        {"type": "addto", "inputs": ["values", "values_input"]},
    ]
    result = minidl.export_onnx(minidl.build({"layers": layers, "loss": "mse"}), "model.onnx")
    assert len(result.inputs.keys() - result.outputs.keys()) == 2


def test_export_needs_no_loss_plugin():
    x = np.random.default_rng(0).normal(size=(40, 2))
    np.savez("set.npz", x=x, y=x.sum(1))
    Path("plugin.py").write_text(
        "import minidl\n"
        "@minidl.register_loss('custom_mse')\n"
        "class CustomMse(minidl.Loss):\n"
        "    def compute(self, output, targets, gradient):\n"
        "        if gradient is not None:\n"
        "            gradient[...] = 2 * (output - targets) / output.size\n"
        "        return float(((output - targets) ** 2).sum()), output.size\n"
    )
    Path("net.yaml").write_text(str(make_dense_config(2, 1, "custom_mse", epochs=1)))
    assert run_subprocess("train", "net.yaml", "--out", "run", "--plugin", "plugin.py").returncode == 0
    result = run_subprocess("export", "run", "--out", "model.onnx")
    assert result.returncode == 0, result.stderr
