"""Data that comes from Python, where it meets other features."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support.small_data import write_table

import minidl
from minidl.errors import UserError

FAST_TRAINING = ["train.folds=1", "train.epochs=2"]
COLUMNS = {"size": np.random.default_rng(0).uniform(0.5, 9, 40), "grade": ["a", "b"] * 20}
TEXTS = [f"order {number} came {word} today" for number, word in enumerate(["late", "early"] * 20)]

pytestmark = pytest.mark.usefixtures("diagnostics")


def test_run_on_in_memory_data_needs_it_again(cli):
    write_table("rows.csv", **COLUMNS)
    cli.run("init", "rows.csv", "--target", "grade", "--out", "net.yaml")
    minidl.train("net.yaml", out="run", data=pd.DataFrame(COLUMNS), overrides=FAST_TRAINING, quiet=True)
    with pytest.raises(UserError, match="`data`"):
        minidl.train(resume="run", overrides=["train.epochs=3"], quiet=True)
    assert "from Python" in cli.run_failing("eval", "run")
    assert cli.evaluate("rows.csv")["samples"] == 40


def test_integers_are_not_taken_for_names_of_nearby_images(cli):
    Path("images").mkdir()
    for number in range(40):
        Image.new("L", (8, 8), number).save(f"images/{number}.png")
    data_frame = pd.DataFrame({"age": np.random.default_rng(0).permutation(40), "size": COLUMNS["size"]})
    model = minidl.Classifier(overrides=FAST_TRAINING, pretrained="none").fit(data_frame, COLUMNS["grade"])
    assert len(model.predict(data_frame + 1)) == 40


@pytest.mark.filterwarnings("ignore:X ")
@pytest.mark.parametrize("width", [1, 2])
def test_array_may_include_the_columns_that_training_excluded(width):
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(40), rng.normal(size=(40, width)), np.zeros(40)])
    model = minidl.Regressor(overrides=FAST_TRAINING).fit(x, x[:, 1])
    expected = model.model_.predict({str(index + 1): values for index, values in enumerate(x.T)}).predictions
    for inputs in (x, pd.DataFrame(x)):
        np.testing.assert_array_equal(model.predict(inputs), expected)
    np.testing.assert_array_equal(model.model_.predict(x[:, 1:-1]).predictions, expected)
    with pytest.raises(UserError, match="shape"):
        model.model_.predict(x[:, 1:])


def test_array_may_have_text_where_the_data_frame_had():
    data_frame = pd.DataFrame({"review": TEXTS, "size": COLUMNS["size"]})
    model = (
        minidl.Classifier(overrides=FAST_TRAINING, pretrained="none").fit(data_frame, COLUMNS["grade"]).model_
    )
    assert len(model.pipeline.encoders) == 2
    expected = model.predict(data_frame).probabilities
    np.testing.assert_array_equal(model.predict(data_frame.to_numpy()).probabilities, expected)


def test_targets_may_be_columns_of_the_data_frame_or_a_dict(cli):
    data_frame = pd.DataFrame(COLUMNS).assign(price=np.random.default_rng(1).normal(size=40))
    data_frame.to_csv("rows.csv", index=False)
    cli.run("init", "rows.csv", "--target", "grade", "--target", "price", "--out", "net.yaml")
    targets = {"predicts_grade": data_frame["grade"], "predicts_price": data_frame["price"]}
    predictions = []
    for data in (data_frame, (data_frame[["size"]], targets)):
        model = minidl.train("net.yaml", data=data, overrides=FAST_TRAINING, quiet=True)
        predictions.append(model.predict(data_frame)["predicts_price"].predictions)
    np.testing.assert_array_equal(*predictions)


def test_series_channels_of_a_data_frame_match_by_name(cli):
    rng = np.random.default_rng(0)
    for index in range(12):
        Path("series", "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        path = f"series/{'ab'[index % 2]}/{index}.csv"
        write_table(path, time=range(20), x=rng.normal(index % 2, 1, 20), y=rng.normal(size=20))
    cli.init_and_train("series", overrides=FAST_TRAINING)
    model = minidl.load("run")
    data_frame = pd.read_csv(path)
    expected = model.predict(path).probabilities
    reordered = data_frame[["y", "x"]]
    for inputs in (data_frame, reordered, [reordered], data_frame[["x", "y"]].to_numpy()):
        np.testing.assert_allclose(model.predict(inputs).probabilities, expected, atol=1e-5)
    with pytest.raises(UserError, match="'y'"):
        model.predict(data_frame[["time", "x"]])
