"""Cuts series into windows, and lays out the rolling backtest.

A window's origin is the index of its first future step. The step before an origin always has a target.
"""

from typing import NamedTuple

import numpy as np

from minidl.data.encoders.history.encoder import HistoryEncoder
from minidl.data.encoders.history.structural import count_models
from minidl.data.samples import Samples
from minidl.data.sources.forecast.options import ForecastOptions
from minidl.data.sources.forecast.panel import Panel, Series
from minidl.errors import UserError
from minidl.tasks.forecast import stack_forecast_targets

# Consecutive windows are nearly equal, so a sample of them is enough. These bound memory and encoding time.
_MAX_WINDOW_COUNT = 30_000
_MAX_WINDOW_VALUES = 2**24
_MAX_ENCODING_PRODUCTS = 3e10
_MAX_BACKTEST_FRACTION = 1 / 3  # of the targets, unless `validation` is larger
_BACKTEST_HORIZONS = 2  # a shorter backtest has too few origins to select an epoch and to fit intervals


class Origins(NamedTuple):
    """N windows. Each field is (N,)."""

    series: np.ndarray
    """Indices into the panel's series, in ascending order."""
    indices: np.ndarray
    """The origin within the series."""
    steps: np.ndarray
    """The origin on the panel's grid."""
    future_counts: np.ndarray
    """The number of steps from the origin to the series' last target."""
    rows: np.ndarray
    """The table's row of the step before the origin."""

    def select(self, selection: np.ndarray) -> Origins:
        return Origins(*(field[selection] for field in self))


def list_origins(panel: Panel, encoder: HistoryEncoder) -> Origins:
    """Return every origin that has a future target, and a past of a season or of half its series."""
    first_step = min(series.first_step for series in panel.series)
    fields = []
    for number, series in enumerate(panel.series):
        observed = np.flatnonzero(~np.isnan(series.values[:, 0]))
        indices = observed[:-1][np.diff(observed) <= encoder.horizon] + 1
        indices = indices[indices >= min(encoder.season, series.length // 2)]
        steps = indices + round(series.first_step - first_step)
        future_counts = series.length - indices
        fields.append(
            [np.full_like(indices, number), indices, steps, future_counts, series.rows[indices - 1]]
        )
    return Origins(*np.hstack(fields))


def select_backtest(origins: Origins, is_held_out: np.ndarray, horizon: int) -> np.ndarray:
    """Return which of the held-out origins to evaluate: those with a whole horizon, else each series' first.

    Shorter horizons are easier, so they would make the metrics too optimistic.
    """
    is_complete = is_held_out & (origins.future_counts >= horizon)
    if is_complete.any():
        return is_complete
    held_out = np.flatnonzero(is_held_out)
    first_indices = held_out[np.unique(origins.series[held_out], return_index=True)[1]]
    return np.isin(np.arange(len(is_held_out)), first_indices)


def split_origins(origins: Origins, options: ForecastOptions, horizon: int) -> np.ndarray:
    """Return each origin's split. "test" has the latest ones, then "val", and "train" ends before both.

    An origin whose future reaches into the validation period is "purged", and one that reaches into the test
    period is "".
    """
    splits = np.full(len(origins.steps), "train", object)
    ends = origins.steps + np.minimum(horizon, origins.future_counts)
    for name, fraction, overlap_name in (("test", options.test, ""), ("val", options.validation, "purged")):
        is_available = splits == "train"
        steps = origins.steps[is_available]
        if not fraction or not len(steps):
            continue
        start, earliest_start = np.quantile(steps, [1 - fraction, 1 - _MAX_BACKTEST_FRACTION]).round()
        end = ends[is_available].max()
        start = min(start, max(earliest_start, end - _BACKTEST_HORIZONS * horizon))
        splits[is_available & (ends > start)] = overlap_name
        splits[select_backtest(origins, is_available & (origins.steps >= start), horizon)] = name
    if "train" not in splits:
        raise UserError(
            f"the longest series has {origins.indices.max(initial=0) + 1} steps, too few to learn and "
            f"validate a horizon of {horizon}; lower the horizon, or set data.validation=0"
        )
    return splits


def sample_origins(origin_count: int, encoder: HistoryEncoder) -> np.ndarray:
    """Return the ascending indices of as many origins as the limits allow."""
    product_count = 2 * count_models(encoder.history_length) * encoder.history_length * encoder.shape[0]
    value_count = encoder.shape[0] * encoder.shape[1]
    max_count = min(
        _MAX_WINDOW_COUNT, _MAX_WINDOW_VALUES // value_count, _MAX_ENCODING_PRODUCTS // product_count
    )
    return np.sort(np.random.default_rng(0).permutation(origin_count)[: int(max_count)])


def fill_gaps(values: np.ndarray, season: int) -> np.ndarray:
    """Return `values` (T,), which begin and end with a number, with each NaN interpolated.

    A gap follows the latest earlier season, shifted to meet the values at both of its ends. So a window never
    depends on a value after its own last one.
    """
    is_present = ~np.isnan(values)
    if is_present.all():
        return values
    steps = np.arange(len(values))
    padded_steps = np.append(np.where(is_present, steps, 0), np.zeros(-len(values) % season, int))
    latest_steps = np.maximum.accumulate(padded_steps.reshape(-1, season)).ravel()
    pattern = values[np.append(np.zeros(season, int), latest_steps)[: len(values)]] * (season > 1)
    return pattern + np.interp(steps, steps[is_present], (values - pattern)[is_present])


def _cut_windows(values: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    """Return the (N, length, ...) windows of `values` (T, ...) from `starts` (N,), with NaN outside it."""
    indices = starts[:, None] + np.arange(length)
    windows = values.take(indices, 0, mode="clip")
    windows[(indices < 0) | (indices >= len(values))] = np.nan
    return windows


def cut_samples(
    series: Series, indices: np.ndarray, encoder: HistoryEncoder
) -> tuple[np.ndarray, np.ndarray]:
    """Return the encoder's raw samples and the task's targets at the origins `indices` (N,)."""
    season = encoder.season
    values = series.values[: series.length, 0]
    filled_channels = series.values.copy()
    filled_channels[: series.length, 0] = fill_gaps(values, season)
    raw = _cut_windows(filled_channels, indices - encoder.history_length, encoder.shape[0])
    raw[:, encoder.history_length :, 0] = np.nan

    same_phase_steps = indices[:, None] - season + np.arange(encoder.horizon) % season
    seasonal_naive = filled_channels[
        np.where(same_phase_steps >= 0, same_phase_steps, indices[:, None] - 1), 0
    ]
    errors = np.append(np.full(season, np.nan), abs(values[season:] - values[:-season]))[: len(values)]
    error_counts = np.cumsum(~np.isnan(errors))[indices - 1]
    naive_errors = np.nancumsum(errors)[indices - 1] / np.maximum(error_counts, 1)
    future = _cut_windows(values, indices, encoder.horizon)
    return raw, stack_forecast_targets(future, seasonal_naive, encoder.get_context(raw), naive_errors)


def build_samples(panel: Panel, origins: Origins, encoder: HistoryEncoder) -> Samples:
    """Return a sample for each of `origins`, named by the row before it."""
    numbers, starts = np.unique(origins.series, return_index=True)
    pairs = zip(numbers, np.split(origins.indices, starts[1:]), strict=True)
    parts = [cut_samples(panel.series[number], indices, encoder) for number, indices in pairs]
    inputs, targets = map(np.concatenate, zip(*parts, strict=True))

    def get_name(row: int) -> str:
        return panel.rows.table.format_location(origins.rows[row])

    # Forecasts are dependent within a series; of a single series, where their futures overlap.
    groups = origins.series if len(numbers) > 1 else origins.steps // encoder.horizon
    return Samples(
        inputs,
        targets,
        get_name,
        groups=groups,
        times=origins.steps.astype(float),
        backtest_rows={"train": np.arange(len(groups))},
    )
