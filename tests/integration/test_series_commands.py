"""Time series in arrays and in files, from `init` to `predict`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.media_files import make_parent, make_ragged_sines, make_sines, run_init, write_columns

import minidl
from minidl.data.sources.array_axes import infer_layout
from minidl.errors import UserError

RNG = np.random.default_rng(0)
SHORT_TRAINING = ["train.folds=1", "train.epochs=20"]


def pad_with_nan(all_series):
    length = max(map(len, all_series))
    return np.stack(
        [np.pad(series, ((0, length - len(series)), (0, 0)), constant_values=np.nan) for series in all_series]
    )


SMOOTH_IMAGES = RNG.standard_normal((100, 16, 24)).cumsum(1).cumsum(2)
FLATTENED_IMAGES = np.kron(RNG.random((100, 4, 4)), np.ones((4, 4))).reshape(100, -1)


@pytest.mark.parametrize(
    ("raw", "shape"),
    [
        (make_sines(40, 100)[0][..., 0], (100, 1)),
        (make_sines(60, 64)[0][..., 0], (64, 1)),
        (make_sines(60, 25, 12)[0], (25, 12)),
        (make_sines(60, 25, 12)[0].swapaxes(1, 2), (25, 12)),
        (make_sines(60, 20, 40)[0], (20, 40)),
        (pad_with_nan(make_ragged_sines(40, 3)[0]).swapaxes(1, 2), (60, 3)),
        (RNG.standard_normal((200, 40)), (40,)),
        (RNG.standard_normal((200, 40)) + RNG.standard_normal((200, 1)), (40,)),
        (make_sines(200, 40)[0][..., 0] * 10 ** RNG.uniform(-2, 2, 40), (40,)),
        (FLATTENED_IMAGES, (256,)),
        (SMOOTH_IMAGES, (16, 24, 1)),
    ],
)
def test_axes_are_inferred_from_the_values(raw, shape):
    assert infer_layout([raw], None, None).shape == shape


@pytest.mark.parametrize(
    ("option", "shape"), [("form=rows", (600,)), ("form=pictures", (20, 30, 1)), ("channels=first", (30, 20))]
)
def test_options_override_the_inferred_axes(cli, option, shape):
    x, y = make_sines(20, 20, 30)
    np.savez("set.npz", x=x, y=y)
    assert f"shape {shape}" in cli.run("init", "set.npz", f"data.{option}", "--out", "net.yaml").output


def test_recipe_learns_from_thirty_series_without_a_channel_axis(cli):
    x, y = make_sines(230, 120, noise=1.2)
    np.savez("set.npz", x_train=x[:30, :, 0], y_train=y[:30], x_test=x[30:, :, 0], y_test=y[30:])
    assert "signals" in cli.init_and_train("set.npz").output
    assert cli.evaluate()["accuracy"] > 0.9
    with pytest.raises(UserError, match=r"\(120, 1\)"):
        minidl.load("run").predict(x[:3, :100, 0])


def test_recipe_learns_a_regression(cli):
    rng = np.random.default_rng(0)
    frequencies = rng.uniform(0.2, 1, 160)
    x = np.sin(frequencies[:, None] * np.arange(60) + rng.uniform(0, 7, (160, 1)))
    x += 0.2 * rng.standard_normal((160, 60))
    np.savez("set.npz", x_train=x[:80], y_train=frequencies[:80], x_test=x[80:], y_test=frequencies[80:])
    cli.init_and_train("set.npz", overrides=["train.folds=1"])
    assert cli.evaluate()["r2"] > 0.9


def test_recipe_learns_a_label_for_each_step(cli):
    x = np.random.default_rng(0).standard_normal((60, 40)).cumsum(1)
    np.savez("set.npz", x=x, y=(x > 0).astype(int))
    cli.init_and_train("set.npz", overrides=["train.epochs=15"])
    assert cli.evaluate()["iou"] > 0.85


def test_channels_first_with_as_many_channels_as_steps(cli):
    x, y = make_sines(80, 20, 20)
    np.savez("set.npz", x=x[:60].swapaxes(1, 2), y=y[:60])
    cli.init_and_train("set.npz", overrides=SHORT_TRAINING)
    model = minidl.load("run")
    new_inputs = x[60:].swapaxes(1, 2)
    assert np.array_equal(model.pipeline.encoders["signal"].reshape_samples(new_inputs), x[60:])
    assert np.mean(model.predict(new_inputs).predictions == y[60:]) > 0.9


def test_padding_changes_no_prediction_and_a_missing_value_is_named(cli):
    training_series, training_labels = make_ragged_sines(40, 2)
    new_series, new_labels = make_ragged_sines(20, 2, seed=1)
    np.savez("set.npz", x=pad_with_nan(training_series), y=training_labels)
    cli.init_and_train("set.npz", overrides=SHORT_TRAINING)
    model = minidl.load("run")
    assert model.pipeline.encoders["signal"].lengths == "both"
    expected = model.predict(new_series)
    assert np.mean(expected.predictions == new_labels) > 0.9
    padded = pad_with_nan([*new_series, np.ones((90, 2))])[:-1]
    for inputs in (padded, padded.swapaxes(1, 2)):
        assert np.allclose(model.predict(inputs).probabilities, expected.probabilities, atol=1e-4)
    assert np.allclose(model.predict(new_series[3]).probabilities, expected.probabilities[3], atol=1e-4)
    padded[4, 9, 1] = np.nan
    with pytest.raises(UserError, match=r"input\[4\].*NaN"):
        model.predict(padded)


def write_with_header(path, series, order=1):
    columns = {
        "Time (s)": np.arange(len(series)) / 50,
        "ax": series[:, 0],
        "ay": series[:, 1],
        "label": [0] * len(series),
    }
    write_columns(path, dict(list(columns.items())[::order]))


WRITERS = {
    "header.csv": write_with_header,
    "time.csv": lambda path, series: np.savetxt(
        path, np.column_stack([np.arange(len(series)), series]), delimiter=","
    ),
    "transposed.npy": lambda path, series: np.save(path, series.T),
    "column.csv": lambda path, series: np.savetxt(path, series[:, 0]),
    "row.csv": lambda path, series: np.savetxt(path, series[:, :1].T, delimiter=","),
}


@pytest.mark.parametrize("file_name", WRITERS)
def test_one_file_for_each_series(cli, file_name):
    for directory, count, seed in (("set", 20, 0), ("new", 10, 1)):
        for index, (series, label) in enumerate(zip(*make_ragged_sines(count, 2, seed), strict=True)):
            path = make_parent(Path(directory, ("slow", "fast")[label], f"{index}{file_name}"))
            WRITERS[file_name](path, series)
    channel_count = 1 if file_name in ("column.csv", "row.csv") else 2
    assert f"shape (59, {channel_count})" in cli.init_and_train("set", overrides=SHORT_TRAINING).output
    is_correct = [Path(row["input"]).parent.name == row["prediction"] for row in cli.predict("new")]
    assert len(is_correct) == 10
    assert np.mean(is_correct) == cli.evaluate("new")["accuracy"] > 0.8
    if file_name == "header.csv":  # columns are matched by name
        write_with_header("reversed.csv", series, -1)
        model = minidl.load("run")
        for inputs in ("reversed.csv", pd.read_csv("reversed.csv")):
            assert np.allclose(
                model.predict(inputs).probabilities, model.predict(path).probabilities, atol=1e-5
            )


def test_channels_named_like_times_or_labels_are_used_and_stored(cli):
    rng = np.random.default_rng(0)
    for index in range(10):
        channels = {"T": rng.normal(20, 1, 30), "steps": rng.poisson(5, 30), "activity": rng.random(30)}
        write_columns(
            f"set/{'ab'[index % 2]}/{index}.csv", {"time": range(30), **channels, "site": ["north"] * 30}
        )
    assert run_init(cli)["channel_names"] == ["T", "steps", "activity"]
    result = cli.run(
        "train", "net.yaml", "data.channel_names=[]", "train.epochs=1", "train.folds=1", "--out", "run"
    )
    messages = " ".join(
        diagnostic.message for diagnostic in result.diagnostics if diagnostic.code == "channel-excluded"
    )
    assert "'time'" in messages
    assert "'site'" in messages
    assert minidl.load("run").pipeline.encoders["series"].channel_names == ["T", "steps", "activity"]


def test_column_of_source_file_names_is_a_category(cli):
    write_columns(
        "all.csv",
        {"source": ["may.csv", "june.csv"] * 20, "size": RNG.random(40), "kind": ["a"] * 20 + ["b"] * 20},
    )
    cli.run("init", "all.csv", "--target", "kind", "--out", "net.yaml")
    assert "series" not in Path("net.yaml").read_text()
