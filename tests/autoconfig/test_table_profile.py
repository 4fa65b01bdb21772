"""What `init` infers from a table: targets, column types, excluded columns, subjects and the split."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from minidl.config import load_config

ROW_COUNT = 240


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def noise(rng):
    """A data frame of independent uniform columns a, b, c and y."""
    return pd.DataFrame(rng.random((ROW_COUNT, 4)).round(4), columns=list("abcy"))


def run_init(cli, frame, *arguments, footer=""):
    """Return the command's result, and the `data` section that it wrote."""
    Path("t.csv").write_text(frame.to_csv(index=False) + footer, "utf-8")
    result = cli.run("init", "t.csv", *arguments, "--pretrained", "none", "--out", "net.yaml", "--overwrite")
    return result, load_config("net.yaml").data


def get_messages(result, code):
    return " ".join(diagnostic.message for diagnostic in result.diagnostics if diagnostic.code == code)


def test_schema_is_written_to_the_config(cli, noise):
    days = pd.date_range("2024-01-01", periods=ROW_COUNT).strftime("%d/%m/%Y")
    frame = noise.assign(day=days, town=["Zürich", "Besançon"] * (ROW_COUNT // 2))[["a", "day", "town", "y"]]
    frame.to_csv("t.csv", index=False, sep=";", decimal=",", encoding="cp1252")
    cli.run("init", "t.csv", "--out", "net.yaml")
    data = load_config("net.yaml").data
    assert data["detected_encoding"] == "cp1252"
    assert data["columns"] == {
        "a": {"type": "number", "format": ","},
        "day": {"type": "date", "format": "%d/%m/%Y"},
        "town": "category",
    }


@pytest.mark.parametrize("name", ["Reynolds number", "NO", "key size", "serial nr"])
def test_no_column_is_excluded_for_its_name(cli, noise, rng, name):
    _, data = run_init(cli, noise.assign(**{name: rng.choice(90_000, ROW_COUNT, replace=False)}))
    assert "exclude" not in data


def test_columns_that_only_number_the_rows_are_excluded_with_a_warning(cli, noise, rng):
    excluded_columns = {
        "shuffled": rng.permutation(ROW_COUNT),
        "filtered": np.sort(rng.choice(400, ROW_COUNT, replace=False)) + 500,
        "order_id": rng.choice(10**6, ROW_COUNT, replace=False),
        "code": [f"x{index}" for index in range(ROW_COUNT)],
        "constant": 1,
    }
    frame = noise.assign(**excluded_columns, sweep=np.arange(ROW_COUNT) * 50 + 100)
    result, data = run_init(cli, frame)
    assert data["exclude"] == list(excluded_columns)
    assert all(repr(name) in get_messages(result, "column-excluded") for name in excluded_columns)
    assert "filtered" not in run_init(cli, frame, "data.columns={filtered: number}")[1]["exclude"]


def test_repeated_integer_ids_are_categories(cli, noise, rng):
    frame = noise.assign(movieId=rng.integers(100, size=ROW_COUNT), user_id=rng.integers(30, size=ROW_COUNT))
    _, data = run_init(cli, frame)
    assert data["columns"] == {"movieId": "category", "user_id": "category"}
    assert "group" not in data


@pytest.mark.parametrize("id_format", ["P{}", "{}"])
@pytest.mark.parametrize("name", ["patient_id", "subject#", "sampleID", "who"])
def test_subject_ids_become_the_group(cli, rng, name, id_format):
    subjects = np.arange(ROW_COUNT) // 3
    frame = pd.DataFrame(rng.normal(size=(80, 5))[subjects] + rng.normal(0, 0.2, (ROW_COUNT, 5))).add_prefix(
        "x"
    )
    frame[name] = list(map(id_format.format, subjects))
    frame["y"] = rng.choice(["a", "b"], 80)[subjects]
    result, data = run_init(cli, frame)
    assert data["group"] == name
    assert "subjects-grouped" in result.codes
    for override in (f'data.categorical=["{name}"]', "data.split=random"):
        assert "group" not in run_init(cli, frame, override)[1]


@pytest.mark.parametrize("id_format", ["city {}", "{}"])
def test_series_of_a_panel_are_split_by_time_and_not_grouped(cli, rng, id_format):
    series, steps = np.divmod(np.arange(25 * 40), 40)
    values = rng.normal(0, 10, (25, 4))[series] + rng.normal(size=(25, 40, 4)).cumsum(1).reshape(-1, 4)
    frame = pd.DataFrame(values, columns=list("abcy"))
    frame["where"] = list(map(id_format.format, series))
    frame["day"] = pd.date_range("2024-01-01", periods=40)[steps]
    _, data = run_init(cli, frame)
    assert (data["split"], data.get("group")) == ("time", None)


def test_integer_that_drives_the_other_columns_is_no_subject(cli, rng):
    age = rng.integers(20, 60, ROW_COUNT)
    frame = pd.DataFrame(age[:, None] + rng.normal(size=(ROW_COUNT, 4)), columns=list("abcy")).assign(age=age)
    assert "group" not in run_init(cli, frame)[1]


def test_duplicate_rows_make_no_column_a_subject(cli, noise, rng):
    frame = noise[:80].assign(town=[f"town {index % 60}" for index in range(80)])
    assert "group" not in run_init(cli, pd.concat([frame] * 3))[1]


@pytest.mark.parametrize("names", [("Year", "Month"), ("timestamp", "n")])
def test_autocorrelated_target_is_split_by_time_without_a_date_column(cli, rng, names):
    months = rng.permutation(ROW_COUNT)
    times = 2000 + months // 12 if names[0] == "Year" else 10**9 + months * 2_600_000
    random_walk = np.cumsum(rng.normal(0.5, 1, ROW_COUNT)).round(2)
    frame = pd.DataFrame({names[0]: times, names[1]: months % 12 + 1, "y": random_walk[months]})
    result, data = run_init(cli, frame)
    assert data["split"] == "time"
    assert "leaky-column" not in result.codes
    cli.run("train", "net.yaml", "train.epochs=1", "train.folds=1", "--out", "run")
    splits = pd.read_csv("run/splits.csv")
    is_validation = np.zeros(ROW_COUNT, bool)
    is_validation[
        [int(name.rpartition(":")[2]) - 2 for name in splits["sample"][splits["split"] == "val"]]
    ] = True
    assert months[is_validation].min() > months[~is_validation].max()


@pytest.mark.parametrize(
    ("footer", "extra_row_count"),
    [
        ("Average,2.5,7.25", 1),
        ("Total,2.5,7.25\nTotal,3.5,7", 2),
        ("Total,{sums.a:.4f},{sums.y:.4f}\nAverage,{means.a:.4f},{means.y:.4f}", 0),
        ("Total,,\nSource: a survey,,", 0),
    ],
)
def test_last_row_is_skipped_only_if_it_is_not_data(cli, noise, footer, extra_row_count):
    frame = noise.assign(rating=["Good", "Poor"] * (ROW_COUNT // 2))[["rating", "a", "y"]]
    result, _ = run_init(cli, frame, footer=footer.format(sums=noise.sum(), means=noise.mean()))
    assert f"{ROW_COUNT + extra_row_count} rows" in get_messages(result, "table-read")
    assert ("footer-skipped" in result.codes) == (extra_row_count == 0)


def test_two_frequent_spellings_of_a_class_need_the_option(cli, noise):
    frame = noise.assign(y=["yes", "Yes", "no"] * (ROW_COUNT // 3))
    frame.to_csv("t.csv", index=False)
    assert "data.match_case" in cli.run_failing("init", "t.csv", "--out", "net.yaml")
    for match_case, class_count in (("false", 2), ("true", 3)):
        run_init(cli, frame, f"data.match_case={match_case}")
        assert load_config("net.yaml").layers[-1]["size"] == class_count


@pytest.mark.parametrize(
    ("cells", "loss"),
    [
        (("a;b", "b;c", "c;a"), "binary_cross_entropy"),
        (("a b", "a", "b", "b c"), "binary_cross_entropy"),
        (("New York", "New Delhi"), "cross_entropy"),
    ],
)
def test_label_lists_are_distinguished_from_names_of_several_words(cli, noise, cells, loss):
    run_init(cli, noise.assign(y=cells * (ROW_COUNT // len(cells))))
    assert load_config("net.yaml").loss["type"] == loss
