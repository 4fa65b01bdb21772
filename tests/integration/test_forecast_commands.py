from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from starlette.testclient import TestClient

import minidl
from minidl.serving.app import create_app
from minidl.training.data_loading import load_config_data

QUICK = ["train.epochs=2"]


def make_sales(length=72, seed=0):
    """Return three shops' monthly sales, which are seasonal and of very different sizes."""
    rng = np.random.default_rng(seed)
    steps = np.arange(length)
    dates = pd.date_range("2015-01-01", periods=length, freq="MS").strftime("%Y-%m-%d")
    tables = []
    for shop, size in {"north": 1e6, "south": 10, "east": 300}.items():
        units = size * (3 + np.sin(steps * np.pi / 6) + steps / 50 + 0.05 * rng.standard_normal(length))
        tables.append(pd.DataFrame({"date": dates, "shop": shop, "units": units.round(2)}))
    return pd.concat(tables, ignore_index=True)


def train_forecast(cli, table, *arguments, overrides=QUICK):
    table.to_csv("sales.csv", index=False)
    return cli.init_and_train(
        "sales.csv", "--target", "units", "--horizon", 6, *arguments, overrides=overrides
    )


def get_predictions(rows):
    return np.array([float(row["prediction"]) for row in rows])


def test_forecast_through_every_command(cli):
    table = make_sales(78)
    history, future = table[table.date < "2021"], table[table.date >= "2021"]
    assert "A season has 12 steps" in train_forecast(cli, history).output
    rows = cli.predict("sales.csv", "--interval", 0.9)
    assert [(row["shop"], row["date"]) for row in rows] == list(zip(future.shop, future.date, strict=True))
    predictions = get_predictions(rows)
    assert predictions == pytest.approx(future.units, rel=0.06)
    is_covered = [
        float(row["lower"]) < units < float(row["upper"])
        for row, units in zip(rows, future.units, strict=True)
    ]
    assert np.mean(is_covered) > 0.7
    assert minidl.load("run").predict(history).predictions.ravel() == pytest.approx(predictions)
    records = TestClient(create_app(minidl.load("run"), 2**20)).post(
        "/predict", json=history.to_dict("records")
    )
    assert get_predictions(records.json()) == pytest.approx(predictions)
    assert "seasonal naive" in Path("run/report.html").read_text()

    table.to_csv("longer.csv", index=False)
    metrics = cli.evaluate("longer.csv")
    scales = history.groupby("shop").units.agg(lambda units: units.diff(12).abs().mean())
    errors = np.abs(predictions - future.units)
    assert metrics["samples"] == 3
    assert metrics["mae"] == pytest.approx(errors.mean(), rel=1e-3)
    assert metrics["mase"] == pytest.approx((errors / future.shop.map(scales)).mean(), rel=1e-3)
    assert "evaluated-on-training-data" in cli.run("eval", "run", "sales.csv").codes


@pytest.mark.parametrize(("weekend_factor", "season"), [(1, 24), (0.5, 168)])
def test_hourly_season_is_a_week_only_if_weekdays_differ(cli, weekend_factor, season):
    hours = np.arange(24 * 35)
    rng = np.random.default_rng(0)
    units = (2 + np.sin(hours * np.pi / 12)) * np.where(hours // 24 % 7 > 4, weekend_factor, 1)
    pd.DataFrame({"units": units + 0.01 * rng.standard_normal(len(hours)).cumsum()}).to_csv(
        "a.csv", index=False
    )
    result = cli.run("init", "a.csv", "--target", "units", "--horizon", 2, "--out", "net.yaml")
    assert f"A season has {season} steps" in result.output


def test_resumed_run_equals_an_uninterrupted_one(cli):
    train_forecast(cli, make_sales(), overrides=["train.epochs=3"])
    minidl.train("net.yaml", "other", ["train.epochs=3"], callbacks=[lambda *_: True], quiet=True)
    cli.run("train", "--resume", "other")
    assert cli.run("predict", "other", "sales.csv").stdout == cli.run("predict", "run", "sales.csv").stdout


def test_data_frame_trains_as_its_file_does(cli):
    table = make_sales()
    train_forecast(cli, table)
    model = minidl.train("net.yaml", overrides=QUICK, data=table, quiet=True)
    assert model.predict(table).predictions.ravel() == pytest.approx(
        get_predictions(cli.predict("sales.csv"))
    )


def test_no_training_target_is_in_a_held_out_period(cli):
    train_forecast(cli, make_sales(120), "data.test=0.1")
    data = load_config_data(minidl.load("run").config)
    times = {name: split.samples.times[split.rows] for name, split in data.get_splits().items()}
    assert times["train"].max() + 6 <= times["val"].min()
    assert times["val"].max() + 6 <= times["test"].min()
    refit = data.merge_validation().train
    assert refit.samples.times[refit.rows].max() + 6 == times["test"].min()


def test_untidy_history_gives_the_same_forecasts(cli):
    table = make_sales()
    train_forecast(cli, table)
    expected = {(row["shop"], row["date"]): row["prediction"] for row in cli.predict("sales.csv")}
    untidy = table.sample(frac=1, random_state=0).assign(date=pd.to_datetime(table.date).dt.strftime("%b %Y"))
    text = untidy.rename(columns=str.upper).to_csv(index=False, sep=";", decimal=",")
    Path("untidy.csv").write_text(f"Monthly sales\n\n{text}\n")
    assert {(row["shop"], row["date"]): row["prediction"] for row in cli.predict("untidy.csv")} == expected
    table[table.shop == "east"].to_csv("east.csv", index=False)
    alone = get_predictions(cli.predict("east.csv"))
    assert alone == pytest.approx([float(value) for (shop, _), value in expected.items() if shop == "east"])


def test_gaps_zeros_and_short_series_all_get_forecasts(cli):
    table = make_sales().drop([30, 31, 100])
    table.loc[50, "units"] = np.nan
    closed = table[table.shop == "east"].assign(shop="closed", units=0)
    new = table.tail(1).assign(shop="new", units=5)
    assert "steps-interpolated" in train_forecast(cli, pd.concat([table, closed, new])).codes
    predictions = get_predictions(cli.predict("sales.csv")).reshape(5, 6)
    assert predictions[3:].tolist() == [[0] * 6, [5] * 6]
    assert predictions[:3].ravel() == pytest.approx(make_sales(78).query("date >= '2021'").units, rel=0.12)


def test_known_future_column_is_learned_and_others_are_not_read(cli):
    rng = np.random.default_rng(0)
    promotions = rng.random(300) < 0.2
    promotions[-6:] = [False, True, False, False, True, False]
    units = 100 + 30 * promotions + rng.standard_normal(300)
    table = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=300), "units": units})
    table = table.assign(offer=np.where(promotions, "yes", "no"), revenue=2 * units)
    table.loc[294:, ["units", "revenue"]] = np.nan
    result = train_forecast(cli, table, overrides=())
    assert "does not use 'revenue'" in result.output
    assert get_predictions(cli.predict("sales.csv")) == pytest.approx(units[-6:], abs=6)
    table.drop(296).to_csv("gap.csv", index=False)
    assert "value-imputed" in cli.run("predict", "run", "gap.csv").codes
    table[:-2].to_csv("short.csv", index=False)
    assert "short.csv:295: the series needs 6 rows" in cli.run_failing("predict", "run", "short.csv")


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (
            {"year": 2020 + np.arange(40) // 4, "quarter": np.arange(40) % 4 + 1},
            {"year": "2030", "quarter": "1"},
        ),
        ({"time": (2020 + np.arange(40) / 4)}, {"time": "2030"}),
        ({"at": pd.date_range("2024-01-01 08:00", periods=40, freq="h")}, {"at": "2024-01-03T00:00"}),
        ({}, {"step": "41"}),
    ],
)
def test_future_times_have_the_columns_of_the_history(cli, columns, expected):
    train_forecast(cli, pd.DataFrame(columns | {"units": np.arange(40) % 4}))
    rows = cli.predict("sales.csv")
    assert expected.items() <= rows[0].items()
    assert get_predictions(rows) == pytest.approx([0, 1, 2, 3, 0, 1], abs=0.2)


@pytest.mark.parametrize(
    ("row", "date", "message"),
    [
        (5, "2024-01-29", "sales.csv:7: the row repeats the time of"),
        (5, "2024-02-08", "not an integer number of steps of 7 days"),
        (5, "", "sales.csv:7: the row has no valid time"),
        (39, "2204-09-30", "sales.csv:41: "),
    ],
)
def test_bad_time_is_named_by_its_line(cli, row, date, message):
    table = pd.DataFrame(
        {"date": pd.date_range("2024-01-01", periods=40, freq="7D").astype(str), "units": range(40)}
    )
    table.loc[row, "date"] = date
    table.to_csv("sales.csv", index=False)
    assert message in cli.run_failing(
        "init", "sales.csv", "--target", "units", "--horizon", 4, "--out", "net.yaml"
    )
