import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minidl.data.encoders.history import structural
from minidl.data.encoders.history.time_grid import TimeGrid
from minidl.data.sources.forecast.windows import fill_gaps


def forecast(history, horizon, season):
    history = np.atleast_2d(history)
    return history[:, -1:] + structural.forecast_changes(history, history[:, -1:], horizon, season)


def test_variogram_matches_a_simulation():
    prior = dict.fromkeys(structural._PRIOR_RANGES, 0.3)
    rng = np.random.default_rng(0)
    count, length = 40_000, 12

    def simulate_autoregression(std):
        values = std * rng.standard_normal((count, length))
        for step in range(1, length):
            values[:, step] = 0.7 * values[:, step - 1] + np.sqrt(1 - 0.7**2) * values[:, step]
        return values

    paths = np.sqrt(0.3) * rng.standard_normal((count, length)) + simulate_autoregression(np.sqrt(0.7))
    slopes = simulate_autoregression(0.3) + 0.3 * rng.standard_normal((count, 1))
    paths += (slopes + 0.3 * rng.standard_normal((count, length))).cumsum(1)
    expected = (paths - paths[:, :1]).var(0)
    assert structural._compute_variogram(np.arange(length), 1, prior) == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("season", [1, 4, 12])
def test_noiseless_patterns_are_continued(season):
    steps = np.arange(108)
    pattern = np.random.default_rng(0).standard_normal(season)[steps % season]
    for series in (3 * pattern - 0.5 * steps, np.exp(0.2 * pattern + 0.02 * steps), np.full(108, 7.0)):
        errors = forecast(series[:96], 12, season)[0] - series[96:]
        assert np.abs(errors).max() <= 0.02 * np.ptp(series) + 1e-9


@given(st.integers(0, 99), st.integers(2, 30), st.floats(1e-6, 1e9))
def test_forecast_follows_the_unit_and_ignores_padding(seed, length, unit):
    history = 20 + np.random.default_rng(seed).standard_normal(length).cumsum()
    padded = [np.append(np.full(size - length, np.nan), history) for size in (30, 40)]
    expected = forecast(padded[0], 3, 4)
    assert forecast(unit * padded[1], 3, 4) / unit == pytest.approx(expected, abs=1e-2)


@given(st.integers(0, 999), st.integers(1, 7))
def test_filled_gap_depends_on_no_value_after_its_end(seed, season):
    rng = np.random.default_rng(seed)
    values = np.where(rng.random(40) < 0.4, np.nan, rng.standard_normal(40))
    values[[0, 20, -1]] = 1, 2, 3
    filled = fill_gaps(values, season)
    assert filled[~np.isnan(values)] == pytest.approx(values[~np.isnan(values)])
    assert filled[:21] == pytest.approx(fill_gaps(values[:21], season))


@pytest.mark.parametrize("frequency", ["15min", "h", "D", "B", "W", "28D", "MS", "ME", "QE", "YS"])
def test_future_times_match_pandas(frequency):
    dates = pd.date_range("2023-01-01", periods=60, freq=frequency)
    days = ((dates - pd.Timestamp(0)) / pd.Timedelta(days=1)).to_numpy()
    history = np.delete(days[:40], [5, 6, 20])
    grid = TimeGrid.from_times(history[:-1], history[1:], are_dates=True)
    assert grid.list_future_times(history[-1:], 20)[0] == pytest.approx(days[40:], abs=1e-7)
