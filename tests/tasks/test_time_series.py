import numpy as np
import pandas as pd
import pytest
from support.small_data import write_table

import minidl
from minidl.tasks.reporting import TimeSeries
from minidl.tasks.time_series import build_naive_forecasts, fit_linear_trend

DAYS = 18_000 + np.arange(600.0)


def fit_slope(targets, covariates=()):
    slopes, _ = fit_linear_trend(DAYS, targets[:, None], list(covariates))
    return slopes.item()


def test_a_linear_trend_is_recovered_beside_a_column_that_tracks_time():
    noise = np.random.default_rng(0).normal(0, 5, 600)
    assert fit_slope(0.5 * DAYS + noise, [DAYS, DAYS // 300]) == pytest.approx(0.5, rel=0.01)


@pytest.mark.parametrize("pattern", ["noise", "plateau", "season", "explained by a column"])
def test_a_trend_that_does_not_continue_has_no_slope(pattern):
    rng = np.random.default_rng(0)
    steps = np.arange(600)
    column = steps / 300 + rng.normal(size=600)
    signal = {
        "noise": np.zeros(600),
        "plateau": np.minimum(steps, 350) / 10,
        "season": 10 * np.sin(2 * np.pi * steps / 365),
        "explained by a column": 10 * column,
    }[pattern]
    assert fit_slope(signal + rng.normal(size=600), [column]) == 0


def test_naive_forecasts_match_shifted_series():
    months = pd.date_range("2015-01-01", periods=60, freq="MS")
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(60, 3)) + 20 * rng.normal(size=(12, 3))[months.month - 1], months)
    rows = table.stack().sample(frac=1, random_state=0)
    dates, series_ids = rows.index.get_level_values(0), rows.index.get_level_values(1)
    evaluated_rows = np.flatnonzero(dates >= months[50])
    times = (dates - pd.Timestamp(0)).days.to_numpy(float)
    data = TimeSeries(times, series_ids.to_numpy(), rows.to_numpy()[:, None], evaluated_rows)
    last_value, seasonal = (baseline.predict(slice(None))[:, 0] for baseline in build_naive_forecasts(data))
    np.testing.assert_allclose(last_value, table.iloc[49][series_ids[evaluated_rows]])
    np.testing.assert_allclose(seasonal, table.shift(12).stack()[rows.index[evaluated_rows]])


@pytest.mark.parametrize("loss", ["mse", "poisson"])
def test_predictions_continue_a_trend(cli, loss):
    rng = np.random.default_rng(0)
    days = np.datetime64("2020-01-01") + np.arange(800, dtype="m8[D]")
    write_table(
        "t.csv",
        day=days[:400].astype(str),
        noise=rng.random(400),
        y=100 + np.arange(400) + rng.normal(0, 5, 400),
    )
    cli.init_and_train("t.csv", overrides=["train.folds=1", f"loss={loss}"])
    assert cli.evaluate()["rmse"] < 15  # a flat forecast has 35
    later = {"day": days[[399, 599, 799]].astype(str), "noise": [0.5] * 3}
    np.testing.assert_allclose(minidl.load("run").predict(later).predictions, [499, 699, 899], rtol=0.05)


def test_a_model_that_is_worse_than_seasonal_naive_is_reported(cli):
    rng = np.random.default_rng(0)
    months = pd.date_range("2005-01-01", periods=180, freq="MS")
    sales = 500 + 100 * rng.normal(size=12)[months.month - 1] + rng.normal(size=180)
    write_table("t.csv", month=months.astype(str), noise=rng.random(180), y=sales)
    overrides = ["data.split=time", "data.time=month", "train.folds=1", "train.epochs=3"]
    assert "baseline-not-beaten" in cli.init_and_train("t.csv", overrides=overrides).codes
    baseline = cli.evaluate()["baseline"]
    assert "seasonal naive" in baseline["name"] and baseline["rmse"] < 2
