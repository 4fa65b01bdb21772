"""Networks with several inputs and outputs, through every command."""

import signal
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax
from support.multi_output import MULTI_OUTPUT_CONFIG, make_multi_output_data
from support.small_data import write_table
from support.small_runs import call_during_step, read_log, read_run_files

import minidl
from minidl.config import dump_yaml


@pytest.fixture
def inputs(cli):
    """Write set.npz and net.yaml, and return the inputs."""
    inputs, targets = make_multi_output_data()
    np.savez("set.npz", **inputs, **targets)
    Path("net.yaml").write_text(dump_yaml(MULTI_OUTPUT_CONFIG))
    return inputs


def test_the_loss_and_its_gradient_are_the_weighted_sum():
    model = minidl.build(MULTI_OUTPUT_CONFIG, overrides=["optimizer={type: sgd, lr: 1}"])
    x, y = make_multi_output_data(9)
    y["price"] /= 100
    outputs = model.forward(x)
    joined = model.forward(x, layer="joined")
    initial_weights = model.state_dict()
    np.testing.assert_allclose(joined, np.hstack([x["image"].mean((1, 2)), x["features"]]), atol=1e-6)
    probabilities = softmax(outputs["category"], axis=1)
    residuals = outputs["price"][:, 0] - y["price"]
    expected_loss = -np.log(probabilities[np.arange(9), y["category"]]).mean() + 0.5 * np.mean(residuals**2)
    assert model.train_batch(x, y) == pytest.approx(expected_loss, rel=1e-5)
    gradients = {name: initial_weights[name] - weights for name, weights in model.state_dict().items()}
    np.testing.assert_allclose(gradients["price.weight"][0], residuals @ joined / 9, atol=1e-5)
    logit_gradients = probabilities - np.eye(3)[y["category"]]
    np.testing.assert_allclose(gradients["category.weight"], logit_gradients.T @ joined / 9, atol=1e-5)
    assert model.forward(x["image"], layer="pooled").shape == (9, 3)
    for inputs, targets in ((x["image"], y), ({**x, "feature": 1}, y), (x, y["category"])):
        with pytest.raises(minidl.UserError, match=r"'image', 'features'|'category', 'price'"):
            model.train_batch(inputs, targets)


def test_every_command(cli, inputs):
    assert "category: '2'" in cli.run("check", "net.yaml").stdout
    cli.run("gradcheck", "net.yaml")
    assert "price" in cli.run("time", "net.yaml", "--seconds", "0").stdout
    assert "val price RMSE" in cli.run("train", "net.yaml", "--out", "run").stdout
    metrics = cli.evaluate()["outputs"]
    assert metrics["category"]["accuracy"] > 0.9 and metrics["price"]["r2"] > 0.9
    monitored_layers = {record["layer"] for record in read_log("run", "histograms.jsonl")}
    assert {"image", "features", "category", "price"} <= monitored_layers
    report = Path("run/report.html").read_text()
    assert "confusion matrix" in report and "predicted against actual" in report
    rows = cli.predict("set.npz")
    results = minidl.load("run").predict(inputs)
    assert [int(row["prediction_category"]) for row in rows] == results["category"].predictions.tolist()
    np.testing.assert_allclose([float(row["prediction_price"]) for row in rows], results["price"].predictions)
    cli.run("predict", "run", "set.npz", "--layer", "joined", "--out", "features.npy")
    assert np.load("features.npy").shape == (200, 7)


def test_a_resumed_run_equals_an_uninterrupted_one(inputs, monkeypatch):
    minidl.train("net.yaml", "uninterrupted", quiet=True)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        call_during_step(patch, 20, lambda trainer: signal.raise_signal(signal.SIGINT))
        minidl.train("net.yaml", "run", quiet=True)
    minidl.train(resume="run", quiet=True)
    assert read_run_files("run") == read_run_files("uninterrupted")


def test_a_layer_that_feeds_no_output_is_an_error():
    with pytest.raises(minidl.ConfigError, match="'price'"):
        minidl.build(MULTI_OUTPUT_CONFIG | {"outputs": {"category": None}})


@pytest.mark.parametrize(
    ("targets", "headings"),
    [
        (
            ["color", "cost"],
            ["prediction_color", "probability_color_blue", "probability_color_red", "prediction_cost"],
        ),
        (["cost", "weight"], ["prediction_cost", "prediction_weight"]),
        (["big", "wet"], ["prediction", "probability_big", "probability_wet"]),
    ],
)
def test_a_table_with_several_targets(cli, targets, headings):
    a, b = np.random.default_rng(0).normal(size=(2, 300))
    columns = {
        "color": np.where(a > 0, "red", "blue"),
        "cost": a + b,
        "weight": a - b,
        "big": (a > b).astype(int),
        "wet": (b > 0).astype(int),
    }
    write_table("t.csv", a=a, b=b, **{name: columns[name] for name in targets})
    cli.init_and_train("t.csv", "--target", targets[0], "--target", targets[1], overrides=["train.epochs=20"])
    write_table("new.csv", a=[1.0], b=[0.5])  # no target has become an input
    (row,) = cli.predict("new.csv")
    assert list(row)[1:] == headings
    if "cost" in targets:
        assert float(row["prediction_cost"]) == pytest.approx(1.5, abs=0.3)
