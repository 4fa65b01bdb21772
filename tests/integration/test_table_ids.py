import contextlib

import numpy as np
import pandas as pd
import pytest
import yaml

import minidl
from minidl import cli


@pytest.fixture(scope="module")
def ratings():
    """Return rows whose rating is a user's bias plus an item's, with noise of 0.3."""
    rng = np.random.default_rng(0)
    users, items = rng.integers(250, size=(2, 10_000))
    user_biases, item_biases = rng.standard_normal((2, 250))
    values = user_biases[users] + item_biases[items] + 0.3 * rng.standard_normal(len(users))
    return pd.DataFrame({"user": users, "item_id": [f"B{item:03}x" for item in items], "rating": values})


@pytest.fixture(scope="module")
def run_directory(ratings, tmp_path_factory):
    # Nested, since `init` would look for images named after the ids in other tests' sibling directories.
    directory = tmp_path_factory.mktemp("ratings") / "data"
    directory.mkdir()
    ratings.to_csv(directory / "ratings.csv", index=False)
    arguments = ["init", directory / "ratings.csv", "--target", "rating", "--out", directory / "net.yaml"]
    with contextlib.suppress(SystemExit):
        cli.main(list(map(str, arguments)))
    minidl.train(directory / "net.yaml", directory / "run", ["train.folds=1", "train.epochs=10"], quiet=True)
    return directory / "run"


def test_init_gives_each_id_column_an_embedding(run_directory, ratings):
    config = yaml.safe_load((run_directory.parent / "net.yaml").read_text())
    assert list(config["data"]["inputs"].values()) == [
        {"column": "user", "type": "ids"},
        {"column": "item_id", "type": "ids"},
    ]
    predictions = minidl.load(run_directory).predict(ratings).predictions
    assert np.std(predictions - ratings["rating"]) < 0.36


def test_unseen_and_missing_ids_share_a_token_and_spellings_match(run_directory):
    rows = pd.DataFrame({"user": [7.0, 7.0, 9999, None], "item_id": ["B001x", " b001x", "new", ""]})
    result = minidl.load(run_directory).predict(rows)
    assert result.predictions[0] == result.predictions[1] != result.predictions[2] == result.predictions[3]
    assert any("9999" in note for note in result.notes)


def test_exported_graph_takes_the_ids_as_text(run_directory, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = minidl.load(run_directory)
    minidl.export_onnx(model, tmp_path / "model.onnx")
    cells = {
        "user": np.array(["7", "8", "9999"], object),
        "item_id": np.array(["B001x", "", "B002x"], object),
    }
    (values,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["values"], cells)
    np.testing.assert_allclose(values, model.predict(cells).predictions, atol=1e-5)


def test_estimator_embeds_ids_beside_other_columns(ratings):
    prices = np.random.default_rng(1).standard_normal(len(ratings))
    inputs = ratings[["user", "item_id"]].assign(price=prices)
    targets = ratings["rating"] + prices
    regressor = minidl.Regressor(overrides=["train.folds=1", "train.epochs=10"]).fit(inputs, targets)
    assert [encoder.type for encoder in regressor.model_.pipeline.encoders.values()] == [
        "ids",
        "ids",
        "columns",
    ]
    assert regressor.score(inputs, targets) > 0.9


def test_ids_that_differ_in_case_stay_distinct(tmp_path):
    (tmp_path / "rows.csv").write_text("key,y\n" + "aB,1\nAb,2\nc,3\n" * 20)
    config = {
        "layers": [
            {"name": "key", "type": "data", "token_conf": {"vocabulary": 1, "length": 1}},
            {"type": "embedding", "size": 2},
            {"type": "fc", "size": 1},
        ],
        "loss": "mse",
        "train": {"epochs": 1},
        "data": {"type": "table", "path": str(tmp_path / "rows.csv"), "target": "y"},
    }
    config["data"]["inputs"] = {"key": {"column": "key", "type": "ids"}}
    model = minidl.train(config, tmp_path / "run", quiet=True)
    assert len(set(model.predict({"key": ["aB", "Ab", "c", "other"]}).predictions)) == 4
