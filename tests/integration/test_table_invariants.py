"""Property tests over generated tables.

Every row and column is accounted for, and a prediction depends only on its row's values.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

import minidl
from minidl.diagnostics import collect_diagnostics
from minidl.errors import UserError
from minidl.formats.tables import delimited

ROW_COUNT = 48
NAMES = [
    "Reynolds number",
    "NO",
    "key",
    "row",
    "values",
    "Total",
    "steps",
    "T",
    "a b",
    "größe",
    "count",
    "note",
]
CATEGORY_SETS = [
    ["None", "Brick", "Stone"],
    ["NA", "EU", "AS"],
    ["Total", "Average", "Source: a survey", "* see the note"],
    ['"Open', 'close"', 'a 5" disk', "one, two; three"],
    ["Å", "Ä", "Ö"],
    ["007", "012", "130"],
    ["it was very late", "it came very quickly"],
]


def generate_column(rng):
    """Return a series of a random type, with missing values half of the time."""
    integers = rng.integers(0, 5000, ROW_COUNT)
    timestamps = pd.Timestamp("2023-01-01") + pd.to_timedelta(integers, "h")
    columns = [
        pd.Series(integers / 1000),
        pd.Series(integers, dtype="Int64"),
        pd.Series(integers % 2 == 0, dtype="boolean"),
        pd.Series(timestamps.normalize()),
        pd.Series(timestamps.tz_localize("Asia/Tokyo")),
        pd.Series(pd.to_timedelta(integers, "min")),
        *[pd.Series(rng.choice(CATEGORY_SETS[rng.integers(len(CATEGORY_SETS))], ROW_COUNT))] * 3,
    ]
    column = columns[rng.integers(len(columns))]
    return column.mask(rng.random(ROW_COUNT) < rng.choice([0, 0.3]))


def generate_table(rng):
    names = rng.choice(NAMES, rng.integers(2, 6), replace=False)
    frame = pd.DataFrame({str(name): generate_column(rng) for name in names})
    return frame.assign(size=rng.normal(size=ROW_COUNT).round(4), y=rng.normal(size=ROW_COUNT).round(4))


def convert_to_containers(frame):
    """Return `frame` in each container, as a path or an object."""
    frame.to_csv("comma.csv", index=False)
    frame.to_csv("semicolon.csv", index=False, sep=";", decimal=",", encoding="utf-16")
    frame.to_csv("tabs.tsv", index=False, sep="\t")
    frame.to_parquet("t.parquet")
    local_frame = frame.copy()
    for name in frame.select_dtypes("datetimetz"):
        local_frame[name] = frame[name].dt.tz_localize(None)
    for name in frame.select_dtypes("timedelta"):
        local_frame[name] = frame[name] / pd.Timedelta(hours=1)
    local_frame.to_excel("t.xlsx", index=False)
    records = frame.astype(object).where(frame.notna(), None).to_dict("records")
    Path("t.jsonl").write_text("".join(json.dumps(record, default=str) + "\n" for record in records))
    return {
        **{
            path: path
            for path in ("comma.csv", "semicolon.csv", "tabs.tsv", "t.parquet", "t.xlsx", "t.jsonl")
        },
        "pandas": frame,
        "polars": pl.from_pandas(frame),
        "records": records,
        "read_csv": pd.read_csv("comma.csv"),
    }


def train_model(cli, rng, frame):
    """Train on `frame` in a random file format. Return the model and the result of the commands."""
    path = rng.choice([path for path in convert_to_containers(frame).values() if isinstance(path, str)])
    result = cli.init_and_train(path, "--pretrained", "none", overrides=["train.epochs=1", "train.folds=1"])
    return minidl.load("run"), result


def predict_rows(model, data):
    with collect_diagnostics():
        return model.predict(data, force=True).predictions


@pytest.mark.parametrize("seed", range(10))
def test_every_row_and_column_is_accounted_for(cli, seed):
    rng = np.random.default_rng(seed)
    frame = generate_table(rng).assign(constant=1, position=range(ROW_COUNT))
    frame.loc[rng.random(ROW_COUNT) < 0.1, "y"] = np.nan
    model, result = train_model(cli, rng, frame)

    assert len(pd.read_csv("run/splits.csv")) == frame.y.count()
    assert ("target-missing" in result.codes) == frame.y.hasnans
    used_names = [column.name for column in model.pipeline.encoders["row"].table]
    assert used_names == list(frame.columns[:-3])
    warnings = " ".join(item.message for item in result.diagnostics if item.code == "column-excluded")
    assert "'constant'" in warnings
    assert "'position'" in warnings

    new_frame = frame[used_names].copy()
    for name in used_names[1:]:  # rows with only a first cell resemble footnotes
        new_frame[name] = new_frame[name].mask(new_frame.index >= ROW_COUNT - 8)
    new_frame = new_frame.dropna(how="all")
    for container, data in convert_to_containers(new_frame).items():
        assert len(predict_rows(model, data)) == len(new_frame), container


@pytest.mark.parametrize("seed", range(10, 22))
def test_prediction_depends_only_on_its_row(cli, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    frame = generate_table(rng)
    model, _ = train_model(cli, rng, frame)
    expected = predict_rows(model, frame)
    assert len(set(expected)) > ROW_COUNT / 2
    for rows in (rng.permutation(ROW_COUNT), rng.choice(ROW_COUNT, 1), rng.choice(ROW_COUNT, 1)):
        for container, data in convert_to_containers(frame.iloc[rows]).items():
            try:
                actual = predict_rows(model, data)
            except UserError as error:  # a lone 1.250 in a TSV file, after training with decimal commas
                assert (container, len(rows)) == ("tabs.tsv", 1)
                assert "data.decimal" in str(error)
            else:
                np.testing.assert_allclose(actual, expected[rows], atol=1e-5, err_msg=container)
    convert_to_containers(frame)
    monkeypatch.setattr(delimited, "SMALL_FILE_LENGTH", 0)  # as for large files
    for path in ("comma.csv", "semicolon.csv"):
        np.testing.assert_allclose(predict_rows(model, path), expected, atol=1e-5, err_msg=path)
