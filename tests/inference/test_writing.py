"""The CSV file of `predict`, against what `Model.predict` returns."""

import csv

import numpy as np
import pytest
from support.small_data import make_dense_config

import minidl
from minidl.tasks import TASKS
from minidl.utils.csv_output import BLOCK_ROW_COUNT, write_csv


@pytest.fixture
def inputs(cli, diagnostics):
    """Train a classifier into `run`, and return more rows than one block of the CSV writer holds."""
    x = 3 * np.random.default_rng(0).normal(size=(BLOCK_ROW_COUNT + 100, 2))
    np.savez("set.npz", x=x[:300], y=np.where(x[:300, 0] > 0, "yes", "no"))
    np.save("new.npy", x)
    minidl.train(make_dense_config(2, 2, epochs=10), "run", quiet=True)
    return x


def test_rows_have_the_probabilities_rounded_to_seven_decimals(cli, inputs):
    expected = minidl.load("run").predict(inputs)
    rows = cli.predict("new.npy")
    assert [row["prediction"] for row in rows] == expected.predictions.tolist()
    probabilities = [[float(row["probability_no"]), float(row["probability_yes"])] for row in rows]
    assert probabilities == expected.probabilities.astype(float).round(7).tolist()


def test_a_table_with_too_few_rows_is_rejected(cli, inputs, monkeypatch):
    monkeypatch.setattr(TASKS["classification"], "table", lambda self, values: {"prediction": values[1:, 0]})
    assert f"{len(inputs):,} inputs" in cli.run_failing("predict", "run", "new.npy")


def test_a_missing_input_is_named(cli, inputs):
    assert "new.cvs" in cli.run_failing("predict", "run", "new.cvs")


@pytest.mark.parametrize("formula", ["=1", " \u2003+a", "\t", "\uff20a", "\n-a"])
def test_one_formula_among_plain_names_is_escaped(tmp_path, formula):
    write_csv(tmp_path / "out.csv", ["a"], [["b"], [formula], ["c"]])
    with (tmp_path / "out.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [["a"], ["b"], [f"'{formula}"], ["c"]]
