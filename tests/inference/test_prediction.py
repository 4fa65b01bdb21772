"""Every input gets one prediction, and inputs unlike the training data are reported or rejected."""

import numpy as np
import pytest
from PIL import Image
from support.small_data import write_table

import minidl
from minidl.data import Source
from minidl.diagnostics import DiagnosticWarning


@pytest.fixture
def houses(cli):
    """Train `run` on house prices, and return its input columns."""
    rng = np.random.default_rng(0)
    columns = {"income": rng.uniform(1, 10, 400), "rooms": rng.uniform(2, 8, 400)}
    write_table("t.csv", **columns, price=40_000 * columns["income"] + 9_000 * columns["rooms"])
    cli.init_and_train("t.csv", "--target", "price", overrides=["train.epochs=5"])
    return columns


def test_one_outlier_gets_a_bounded_prediction_and_a_warning(cli, houses):
    houses["income"][3] = 83_000
    write_table("new.csv", **houses)
    assert float(cli.predict("new.csv")[3]["prediction"]) < 750_000
    (diagnostic,) = cli.run("predict", "run", "new.csv").diagnostics
    assert (diagnostic.code, diagnostic.location) == ("input-out-of-range", "new.csv:5")
    with pytest.warns(DiagnosticWarning) as warnings:
        result = minidl.load("run").predict("new.csv")
    assert [warning.message.diagnostic for warning in warnings if warning.category is DiagnosticWarning] == [
        diagnostic
    ]
    assert result.notes == [str(diagnostic)]


@pytest.mark.parametrize("factor", [1e4, 1e-3])
def test_a_column_in_other_units_is_rejected_by_name(cli, houses, factor):
    write_table("new.csv", income=houses["income"] * factor, rooms=houses["rooms"])
    result = cli.invoke("predict", "run", "new.csv")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "'income'" in result.stderr and "--force" in result.stderr
    assert len(cli.predict("new.csv", "--force")) == 400


@pytest.mark.parametrize("column", ["date", "year", "timestamp"])
def test_later_times_are_predicted(cli, column):
    steps = np.arange(100)
    times, later_times = {
        "date": [
            (np.datetime64(start) + steps.astype("m8[D]")).astype(str)
            for start in ("2020-01-01", "2028-03-19")
        ],
        "year": (2007 + steps % 3, 2015 + steps % 3),
        "timestamp": (1_700_000_000 + 60 * steps, 1_700_086_400 + 60 * steps),
    }[column]
    write_table("t.csv", **{column: times}, size=steps % 7 + 0.5, cost=steps % 7 + 0.25)
    cli.init_and_train("t.csv", "--target", "cost", overrides=["train.epochs=2"])
    write_table("new.csv", **{column: later_times}, size=steps % 7 + 0.5)
    rows = cli.predict("new.csv")
    assert len(rows) == 100 and all(-4 < float(row["prediction"]) < 10 for row in rows)


@pytest.mark.parametrize("factor", [16, 1 / 255])
def test_images_of_another_bit_depth_are_rejected(cli, factor):
    classes = np.arange(60, dtype=np.uint8) % 2
    images = (
        np.random.default_rng(0).integers(0, 150, (60, 8, 8, 1), np.uint8) + 80 * classes[:, None, None, None]
    )
    np.savez("set.npz", x=images, y=classes)
    cli.init_and_train("set.npz", "--pretrained", "none", overrides=["train.epochs=1"])
    model = minidl.load("run")
    assert not model.predict(images).notes
    with pytest.raises(minidl.UserError, match="--force"):
        model.predict(images * np.float32(factor))
    Image.fromarray(images[0, ..., 0].astype(np.uint16) * 16).save("deep.png")
    with pytest.raises(minidl.UserError, match=r"deep\.png"):
        model.predict("deep.png")


@pytest.mark.parametrize("name_count", [2, 4])
def test_a_source_that_drops_or_adds_inputs_is_rejected(monkeypatch, name_count):
    read_new = Source.read_new

    def read_with_wrong_names(self, inputs, pipeline):
        manifest = read_new(self, inputs, pipeline)
        manifest.names = ["row"] * name_count
        return manifest

    monkeypatch.setattr(Source, "read_new", read_with_wrong_names)
    model = minidl.build({"layers": [{"type": "data", "size": 2}, {"type": "fc", "size": 2}]})
    with pytest.raises(minidl.UserError, match=f"listed {name_count} inputs but decoded 3"):
        model.predict(np.zeros((3, 2)))
