"""`predict`'s copied columns, workbooks, decision threshold and intervals."""

import numpy as np
import openpyxl
import pandas as pd
import pytest

import minidl
from minidl.serialization.model_file import read_model_file, write_model_file
from minidl.utils import xlsx_output

TEXTS = ["=1+1", "@SUM(A1)", "<r><t>a</t></r>", "<r>&", "https://example.org", "NA", "1.10", "a\nb", "{=A1}"]


def make_table(row_count, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, row_count).round(3)
    return pd.DataFrame(
        {
            "order": [f"{number:04}" for number in rng.permutation(row_count)],
            "x": x,
            "price": np.exp(2 * x + 0.3 * rng.normal(size=row_count)).round(4),
            "change": (x + 0.3 * rng.normal(size=row_count)).round(4),
            "label": np.where(x + 0.5 * rng.normal(size=row_count) > 0, "yes", "no"),
            "tags": np.char.add(np.where(x > 0, "a;", ""), np.where(rng.random(row_count) > 0.5, "b", "c")),
        }
    )


def train_model(outputs, row_count=300, overrides=()):
    """Train into `run`. `outputs` has the (size, loss) of each target column."""
    table = make_table(row_count)
    table.to_csv("train.csv", index=False)
    layers = [
        {"type": "data", "name": "row", "size": 1},
        {"type": "fc", "name": "hidden", "size": 8, "act": "tanh"},
    ]
    layers += [
        {"type": "fc", "name": name, "size": size, "inputs": ["hidden"]}
        for name, (size, _) in outputs.items()
    ]
    excluded_names = [name for name in table if name not in ("x", *outputs)]
    config = {
        "layers": layers,
        "outputs": {name: {"loss": loss} for name, (_, loss) in outputs.items()},
        "data": {"type": "table", "path": "train.csv", "target": list(outputs), "exclude": excluded_names},
        "optimizer": {"type": "adam", "lr": 0.02},
        "train": {"epochs": 5},
    }
    minidl.train(config, "run", overrides, quiet=True, overwrite=True)
    return minidl.load("run")


def read_workbook(path):
    sheet = openpyxl.load_workbook(path).active
    assert all(cell.data_type != "f" and not cell.hyperlink for row in sheet.rows for cell in row)
    return {heading: list(cells) for heading, *cells in zip(*sheet.values, strict=True)}


@pytest.fixture
def classifier(cli):
    return train_model({"label": (2, "cross_entropy")})


def test_id_columns_and_kept_columns_are_copied_verbatim(cli, classifier):
    text = (
        'note,x,user_id,order,prediction,change\n"a\nb",0.50,007,0012,p,1\n,-1e-1,9007199254740993,NA,q,2\n'
    )
    with open("new.csv", "w") as file:
        file.write(text + "note,x,user_id,order,prediction,change\nc,1,1.10,3,r,3\n")
    rows = cli.predict("new.csv", "--keep", "x", "--keep", "prediction")
    assert list(rows[0])[:6] == ["input", "x", "user_id", "order", "input_prediction", "prediction"]
    expected = {"x": ["0.50", "-1e-1", "1"], "user_id": ["007", "9007199254740993", "1.10"]}
    expected["order"] = ["0012", "NA", "3"]
    assert {name: [row[name] for row in rows] for name in expected} == expected
    assert classifier.predict("new.csv", keep="x").columns == expected
    assert "'nope'" in cli.run_failing("predict", "run", "new.csv", "--keep", "nope")


def test_an_id_column_that_one_file_lacks_is_empty_there(cli, classifier):
    pd.DataFrame({"x": [0.5]}).to_csv("first.csv", index=False)
    pd.DataFrame({"x": [0.1, 0.2], "id": [5, 6]}).to_parquet("second.parquet")
    assert [row["id"] for row in cli.predict("first.csv", "second.parquet")] == ["", "5", "6"]


def test_a_workbook_has_text_as_text_and_numbers_as_numbers(cli, classifier):
    new = make_table(len(TEXTS), seed=1).assign(**{"=note": TEXTS, "id": range(len(TEXTS))})
    new.to_csv("new.csv", index=False)
    cli.run("predict", "run", "new.csv", "--keep", "=note", "--out", "result.xlsx")
    columns = read_workbook("result.xlsx")
    assert columns["=note"] == TEXTS
    assert columns["order"] == new["order"].tolist()
    assert columns["id"] == new["id"].tolist()
    expected = classifier.predict(new)
    assert columns["prediction"] == expected.predictions.tolist()
    np.testing.assert_allclose(columns["probability_yes"], expected.probabilities[:, 1], atol=1e-6)
    classifier.write_predictions("new.csv", "python.xlsx", keep=["=note"])
    assert read_workbook("python.xlsx") == columns


def test_a_workbook_beyond_its_limits_is_rejected(cli, classifier, monkeypatch, tmp_path):
    pd.DataFrame({"x": [0.5], "id": ["a" * 32_768]}).to_csv("new.csv", index=False)
    assert "32,767" in cli.run_failing("predict", "run", "new.csv", "--out", "result.xlsx")
    monkeypatch.setattr(xlsx_output, "MAX_ROW_COUNT", 299)
    assert "299 rows" in cli.run_failing("predict", "run", "train.csv", "--out", "result.xlsx")
    assert not (tmp_path / "result.xlsx").exists()


def test_a_threshold_decides_between_two_classes(cli, classifier):
    default = classifier.predict("train.csv")
    expected = np.where(default.probabilities[:, 1] >= 0.8, "yes", "no").tolist()
    assert expected != default.predictions.tolist()
    assert classifier.predict("train.csv", threshold=0.8).predictions.tolist() == expected
    assert [row["prediction"] for row in cli.predict("train.csv", "--threshold", 0.8)] == expected
    assert classifier.predict("train.csv").predictions.tolist() == default.predictions.tolist()
    assert "from 0 to 1" in cli.run_failing("predict", "run", "train.csv", "--threshold", "nan")
    assert "regression" in cli.run_failing("predict", "run", "train.csv", "--interval", 0.9)


def test_a_threshold_applies_to_each_label(cli):
    result = train_model({"tags": (3, "binary_cross_entropy")}).predict("train.csv", threshold=0.2)
    np.testing.assert_array_equal(result.predictions, result.probabilities >= 0.2)
    expected = [";".join(np.compress(row, result.classes)) for row in result.predictions]
    assert [row["prediction"] for row in cli.predict("train.csv", "--threshold", 0.2)] == expected


@pytest.mark.parametrize("overrides", [["train.folds=3"], ["data.validation=0.4", "data.split=time"]])
def test_intervals_of_several_outputs_cover_new_rows(cli, overrides):
    outputs = {"price": (1, "poisson"), "change": (1, "mse"), "label": (2, "cross_entropy")}
    model = train_model(outputs, 2000, overrides)
    assert (model.validated_file is not None) == ("data.split=time" in overrides)
    new = make_table(3000, seed=1)
    new.to_csv("new.csv", index=False)
    results = model.predict(new, interval=0.9)
    rows = pd.DataFrame(cli.predict("new.csv", "--interval", 0.9))
    assert results["label"].lower is None
    for name in ("price", "change"):
        is_covered = new[name].between(results[name].lower, results[name].upper)
        assert 0.87 < is_covered.mean() < 0.93
        assert 0.84 < is_covered[new.x > 0.3].mean() < 0.96
        np.testing.assert_allclose(rows[f"upper_{name}"].astype(float), results[name].upper, atol=1e-5)


def test_impossible_intervals_are_rejected(cli, tmp_path):
    train_model({"change": (1, "mse")}, overrides=["data.validation=0.1"])
    arguments = ["predict", "run", "train.csv"]
    assert "at most 0.935" in cli.run_failing(*arguments, "--interval", 0.95)
    assert "between 0 and 1" in cli.run_failing(*arguments, "--interval", 90)
    assert ".npy" in cli.run_failing(*arguments, "--interval", 0.9, "--out", "result.npy")
    assert "two classes" in cli.run_failing(*arguments, "--threshold", 0.9)
    path = tmp_path / "run" / "best.safetensors"
    contents = read_model_file(path)
    del contents.description["pipeline"]["outputs"][0]["residuals"]
    write_model_file(path, contents, overwrite=True)
    assert "held-out residuals" in cli.run_failing(*arguments, "--interval", 0.9)
