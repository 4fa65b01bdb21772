"""A table's ONNX graph takes the raw cells, and agrees with `predict`."""

from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import minidl

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "compat/format1/table"


def run_graph(frame, date_names=(), date_format=None):
    """Return the first output of model.onnx for `frame`, converted as the docs tell a client to."""
    for name in date_names:
        frame[name] = (pd.to_datetime(frame[name], format=date_format) - pd.Timestamp(0)) / pd.Timedelta(
            days=1
        )
    session = onnxruntime.InferenceSession("model.onnx")
    feeds = {}
    for graph_input in session.get_inputs():
        column = frame[graph_input.name]
        if graph_input.type == "tensor(string)":
            feeds[graph_input.name] = column.fillna("").astype(str).to_numpy(object)
        else:
            feeds[graph_input.name] = column.to_numpy("float64")
    return session.run(None, feeds)[0]


def train_and_export(frame, loss="mse", size=1, **data_options):
    frame.to_csv("t.csv", index=False)
    config = {
        "layers": [
            {"type": "data", "size": 1},
            {"type": "fc", "size": 8, "act": "tanh"},
            {"type": "fc", "size": size},
        ],
        "loss": loss,
        "data": {"type": "table", "path": "t.csv", "target": "y", **data_options},
        "train": {"epochs": 2},
    }
    model = minidl.train(config, "run", quiet=True)
    assert minidl.export_onnx(model, "model.onnx").difference < 1e-4
    return model


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch, diagnostics):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("target", "loss", "size"), [("kind", "cross_entropy", 2), ("price", "poisson", 1)])
def test_raw_columns_with_missing_values_and_an_unseen_category(target, loss, size):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "Mass (g)": rng.choice([np.nan, -999, *rng.normal(4000, 500, 40)], 200),
            "stamp": 1.7e9 + rng.normal(0, 3, 200),
            "seen": np.datetime64("1969-06-01T00:00") + rng.integers(0, 10**6, 200).astype("m8[m]"),
            "sex": rng.choice(["Female", "Male", "NA"], 200),
            "town": rng.choice(["McAllen", "Москва", "", "12"], 200),
            "gene": rng.choice(["AA", "Aa", "aa"], 200),
            "kind": rng.choice(["cat", "dog"], 200),
            "price": rng.lognormal(size=200),
        }
    )
    model = train_and_export(frame, loss, size, target=target, missing=["-999"])
    frame.loc[:2, "town"] = ["Lyon", "MCALLEN", "12.0"]
    frame.loc[3, "stamp"] = 1e300
    frame.to_csv("new.csv", index=False)
    result = model.predict("new.csv")
    expected = result.probabilities if size > 1 else result.predictions
    np.testing.assert_allclose(run_graph(pd.read_csv("new.csv"), ["seen"]), expected, atol=1e-4)


def test_cells_that_pandas_converts_keep_their_category():
    rng = np.random.default_rng(0)
    cells_by_name = {
        "veneer": ["None", "Brick", "Stone"],
        "fence": ["None", "", "NA", "Wood"],
        "zip": ["01234", "02139", "", "90210"],
        "flag": ["True", "False"],
    }
    frame = pd.DataFrame({name: rng.choice(cells, 100) for name, cells in cells_by_name.items()})
    model = train_and_export(frame.assign(y=rng.random(100)))
    expected = model.predict("t.csv").predictions
    for converted in (pd.read_csv("t.csv"), pd.read_csv("t.csv").astype({"flag": int})):
        np.testing.assert_allclose(model.predict(converted).predictions, expected, atol=1e-6)
        converted["zip"] = converted["zip"].astype(object)
        np.testing.assert_allclose(run_graph(converted).ravel(), expected.ravel(), atol=1e-4)


def test_times_beyond_the_training_period():
    days = pd.date_range("2020-01-01", periods=300)
    frame = pd.DataFrame({"day": days, "y": np.arange(300) + np.random.default_rng(0).normal(size=300)})
    model = train_and_export(frame[:200], split="time")
    expected = model.predict(frame).predictions
    np.testing.assert_allclose(run_graph(frame, ["day"]).ravel(), expected.ravel(), atol=1e-2)


def test_input_names_never_collide():
    values = np.random.default_rng(0).normal(size=(40, 3))
    train_and_export(pd.DataFrame(values, columns=["values", "values_input", "y"]))
    names = [graph_input.name for graph_input in onnxruntime.InferenceSession("model.onnx").get_inputs()]
    assert names == ["values_input_input", "values_input"]


def test_format_1_model():
    model = minidl.load(FORMAT_1_DIRECTORY / "run")
    minidl.export_onnx(model, "model.onnx")
    (encoder,) = model.pipeline.encoders.values()
    date_names = [column.name for column in encoder.table if column.kind == "date"]
    actual = run_graph(pd.read_csv(FORMAT_1_DIRECTORY / "data.csv"), date_names, "%d/%m/%Y")
    np.testing.assert_allclose(actual, np.load(FORMAT_1_DIRECTORY / "expected.npz")["predictions"], rtol=1e-4)
