"""Tables that are easily misread, through `init`, `train` and `predict`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import minidl
from minidl.errors import UserError

A, B = np.random.default_rng(0).uniform(1, 9, (2, 60)).round(2).tolist()


def write_csv(path, header, *columns, delimiter=",", encoding="utf-8"):
    lines = [delimiter.join(map(str, row)) for row in zip(*columns, strict=True)]
    Path(path).write_text("\n".join([header, *lines] if header else lines) + "\n", encoding)
    return path


def cycle_values(*values):
    return [values[index % len(values)] for index in range(60)]


def train_model(cli, *init_arguments, path="t.csv"):
    cli.init_and_train(path, *init_arguments, overrides=["train.epochs=2", "train.folds=2"])
    return minidl.load("run")


def assert_same_predictions(model, actual_input, expected_input):
    np.testing.assert_array_equal(
        model.predict(actual_input).predictions, model.predict(expected_input).predictions
    )


def test_without_a_header_no_row_is_lost_and_new_rows_may_lack_the_target(cli):
    targets = cycle_values(3, 1, 4, 2.5)
    write_csv("t.csv", "", targets, A, B)
    assert "no header" in cli.run_failing("init", "t.csv", "--out", "no.yaml")
    model = train_model(cli, "--target", "1")
    expected = model.predict("t.csv").predictions
    assert len(expected) == 60
    np.testing.assert_array_equal(model.predict(write_csv("new.csv", "", A, B)).predictions, expected)
    np.testing.assert_allclose(
        model.predict(write_csv("new.csv", "", A[:1], B[:1])).predictions, expected[:1], 1e-5
    )
    with pytest.raises(UserError, match="4 columns and no header"):
        model.predict(write_csv("new.csv", "", targets, targets, A, B))


@pytest.mark.parametrize(
    ("used_name", "excluded_name", "given_name"),
    [("change %", "n", "change"), ("t-1", "n", "t1"), ("x1.1", "n", "x11"), ("Age", "age", "age")],
)
def test_column_is_never_mistaken_for_another(cli, used_name, excluded_name, given_name):
    write_csv("t.csv", f"{used_name},{excluded_name},Body Mass,y", A, cycle_values(1), B, A)
    model = train_model(cli)
    assert len(model.predict({used_name: [2], "body_mass": [3]}).predictions) == 1
    with pytest.raises(UserError, match=f"no column '{used_name}'"):
        model.predict({given_name: [2], "body_mass": [3]})


def test_unused_columns_have_no_effect_and_a_blank_row_gets_a_prediction(cli, diagnostics):
    write_csv("t.csv", "a,b,y", A, B, A)
    model = train_model(cli)
    write_csv("new.csv", "note,a,b", ['"3,7"', "", "x", ""], ["1.250", "", "2.500", ""], [2, "", 3, ""])
    expected = model.predict({"a": [1.25, None, 2.5, None], "b": [2, None, 3, None]}).predictions
    rows = cli.predict("new.csv")
    assert [row["input"] for row in rows] == [f"new.csv:{line}" for line in range(2, 6)]
    np.testing.assert_allclose([float(row["prediction"]) for row in rows], expected, rtol=1e-5)


def test_new_missing_values_are_reported_and_a_wholly_missing_column_is_rejected(cli):
    write_csv("t.csv", "a,b,y", A, B, A)
    train_model(cli)
    result = cli.run("predict", "run", write_csv("new.csv", "a,b", [2, 3], [4, ""]))
    assert [item.location for item in result.diagnostics if item.code == "value-imputed"] == ["new.csv:3"]
    pd.DataFrame({"a": [2, 3], "b": ["=A2*2", "=A3*2"]}).to_excel("new.xlsx", index=False, engine="openpyxl")
    assert "the column 'b' has no values" in cli.run_failing("predict", "run", "new.xlsx")


def test_missing_marker_applies_in_prediction(cli):
    write_csv("t.csv", "a,y", ["-999", *A[1:]], B)
    predictions = train_model(cli, 'data.missing=["-999"]').predict({"a": [-999.0, np.nan]}).predictions
    assert predictions[0] == predictions[1]


def test_stored_formats_decide_ambiguous_cells(cli):
    prices = [f"{200 * value:.2f}".replace(".", ",") for value in A]
    births = [f"{index % 28 + 1:02}/06/{(40 + index) % 100}" for index in range(60)]
    towns = cycle_values("Plzeň", "Łódź", "Kraków")
    write_csv("t.csv", "price;born;town;y", prices, births, towns, B, delimiter=";", encoding="cp1250")
    model = train_model(cli)
    write_csv(
        "new.csv", "price;born;town", ["1.250"], ["01/02/55"], ["Plzeň"], delimiter=";", encoding="cp1250"
    )
    assert_same_predictions(model, "new.csv", {"price": [1250], "born": ["1955-02-01"], "town": ["Plzeň"]})
    write_csv("new.csv", "price;born;town", ["1.250", "2.5"], births[:2], towns[:2], delimiter=";")
    assert "data.decimal" in cli.run_failing("predict", "run", "new.csv")


@pytest.mark.parametrize(
    ("training_cells", "new_cells"),
    [
        (("True", "False"), (1, 0)),
        ((1, 0), (True, False)),
        (("yes", "no"), (True, False)),
        (("007", "012"), (7, 12)),
    ],
)
def test_cells_match_by_value_across_containers(cli, training_cells, new_cells):
    write_csv("t.csv", "flag,y", cycle_values(*training_cells), B)
    model = train_model(cli)
    assert len(set(model.predict({"flag": new_cells}).predictions)) == 2
    assert_same_predictions(model, {"flag": new_cells}, write_csv("new.csv", "flag", training_cells))


def test_classes_keep_their_case_and_their_type(cli):
    write_csv("t.csv", "a,gene,label", A, cycle_values("AA", "Aa", "aa"), cycle_values(0, 1, 2, 2))
    assert train_model(cli, "--target", "gene").pipeline.classes == ["AA", "Aa", "aa"]
    predictions = train_model(cli).predict("t.csv").predictions
    assert predictions.dtype.kind == "i"
    assert set(predictions) <= {0, 1, 2}


def test_input_size_follows_the_data(cli):
    write_csv("t.csv", "a,town,y", cycle_values(1, 2, 3, 5), cycle_values("Bonn", "Köln"), B)
    cli.run("init", "t.csv", "--out", "net.yaml")
    write_csv("t.csv", "a,town,y", cycle_values(1, 2, 3, 5), cycle_values("Bonn", "Köln", "Ulm"), B)
    cli.run("train", "net.yaml", "--out", "run", "train.epochs=1", "data.categorical=[a]")
    assert minidl.load("run").pipeline.input_shape == (7,)


def test_targets_of_different_types_get_an_output_each(cli):
    tags = cycle_values("red;big", "red", "big", "", "big;old", "red;old")
    write_csv("t.csv", "a,kind,price,tags", A, cycle_values("cat", "dog"), B, tags)
    model = train_model(cli, "--target", "kind", "--target", "price", "--target", "tags")
    assert [task.type for task in model.pipeline.tasks.values()] == [
        "classification",
        "regression",
        "multilabel",
    ]
    assert len(cli.predict("t.csv")) == 60


def test_outlier_is_clipped_and_a_column_in_other_units_is_rejected(cli, diagnostics):
    days = np.datetime64("2024-01-01") + np.random.default_rng(0).permutation(60).astype("m8[D]")
    write_csv("t.csv", "a,day,y", A, days, A)
    model = train_model(cli)
    assert np.abs(model.predict({"a": [1e9, *A[1:]], "day": days}).predictions).max() < 50
    assert len(model.predict({"a": A, "day": days + np.timedelta64(3000, "D")}).predictions) == 60
    for factor in (1e4, 1e-4):
        with pytest.raises(UserError, match="the column 'a'"):
            model.predict({"a": np.multiply(A, factor), "day": days})


@pytest.mark.parametrize(
    ("values", "later_value"),
    [
        (cycle_values(2007, 2008, 2009), 2030),
        ([1_700_000_000 + 60 * index for index in range(60)], 1_800_000_000),
    ],
)
def test_later_year_or_timestamp_is_predicted_but_another_unit_is_rejected(cli, values, later_value):
    write_csv("t.csv", "built,a,y", values, A, B)
    model = train_model(cli)
    assert len(model.predict({"built": [later_value], "a": [2]}).predictions) == 1
    with pytest.raises(UserError, match="the column 'built'"):
        model.predict({"built": [later_value * 1000], "a": [2]})
