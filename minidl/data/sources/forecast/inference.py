"""Infers the options that a forecast's config omits. The run stores them."""

from collections import Counter
from typing import Any

import numpy as np

from minidl.data.encoders.history.structural import DAYS_PER_WEEK
from minidl.data.sources.forecast.options import MAX_SEASON, ForecastOptions
from minidl.data.sources.forecast.panel import Panel, combine_ids, read_category_keys, read_series_ids
from minidl.data.sources.forecast.times import infer_time_options, is_time_name, read_times
from minidl.data.sources.table.rows import TableRows
from minidl.data.sources.table.targets import TargetColumns
from minidl.diagnostics import report_warning
from minidl.tasks.time_series import SEASON_LENGTHS
from minidl.utils.names import format_names

_MAX_REPEATED_FRACTION = 0.05  # of the rows; so few repeated times are errors, and not further series
_MIN_ID_DENSITY = 0.5  # a column of numbers identifies series only if each has this fraction of the times
_MAX_CATEGORY_COUNT = 12  # of a known column; each is a channel
_MIN_SEASON_COUNT = 3  # in the longest series, to compare a season with others
_MIN_SEASONAL_CORRELATION = 0.3  # where the calendar implies no season
_CORRELATION_TOLERANCE = 0.9  # a multiple of the season is as correlated, so the shortest near the best wins


def infer_layout(rows: TableRows, options: ForecastOptions) -> dict[str, Any]:
    """Load `rows`, and set and return the unset options among `time`, `calendar`, `series` and `known`."""
    columns = {column.name: column.kind for column in rows.infer_columns([])}
    inferred: dict[str, Any] = rows.get_inferred_options()

    def set_options(values: dict[str, Any]) -> None:
        inferred.update(values)
        for key, value in values.items():
            setattr(options, key, value)

    def list_other_names() -> list[str]:
        used_indices = rows.find_columns([*options.time_names, *options.series_names, *(options.known or [])])
        return [name for name in columns if rows.table.find_column(name) not in used_indices]

    if options.time is None and options.calendar is None:
        set_options(infer_time_options(rows, list_other_names()))
    times = read_times(rows, options)[0] if options.time_names else np.arange(rows.table.row_count)
    if options.time and columns.get(options.time) == "date" and options.time not in options.columns:
        date_format = rows.converter.resolve_date_format(rows.table.find_column(options.time))
        declared = {name: spec.get_option_values() for name, spec in options.columns.items()}
        inferred["columns"] = declared | {options.time: {"type": "date", "format": date_format}}
    non_time_names = [name for name in columns if columns[name] != "date" and not is_time_name(name)]
    if options.series is None:
        column_types = {name: columns[name] for name in list_other_names() if name in non_time_names}
        set_options({"series": _infer_series_names(rows, times, column_types)})
    if options.known is None:
        candidates = [name for name in list_other_names() if name in non_time_names]
        set_options({"known": _infer_known_names(rows, options, times, candidates)})
        if unused_names := list_other_names():
            message = (
                f"the forecast does not use {format_names(unused_names)}. If a column's future values are "
                "known, such as a price's, list it in data.known"
            )
            report_warning("column-excluded", message, rows.table.path)
    return inferred


def _infer_series_names(rows: TableRows, times: np.ndarray, column_types: dict[str, Any]) -> list[str]:
    """Return the fewest of the columns in `column_types` that, with `times` (rows,), tell the rows apart."""
    time_ids = np.unique(times, return_inverse=True)[1]
    candidates = {}
    for name, column_type in column_types.items():
        ids = rows.read_ids(name)
        density = (combine_ids(time_ids, ids).max() + 1) / (time_ids.max() + 1) / (ids.max() + 1)
        if column_type == "category" or density >= _MIN_ID_DENSITY:
            candidates[name] = ids
    names = []
    keys = time_ids
    while candidates and keys.max() + 1 < (1 - _MAX_REPEATED_FRACTION) * len(keys):
        combined = {name: combine_ids(keys, ids) for name, ids in candidates.items()}
        best_name = max(candidates, key=lambda name: (combined[name].max(), -candidates[name].max()))
        if combined[best_name].max() == keys.max():
            break
        names.append(best_name)
        keys = combined[best_name]
        del candidates[best_name]
    return names


def _infer_known_names(
    rows: TableRows, options: ForecastOptions, times: np.ndarray, candidates: list[str]
) -> list[str]:
    """Return the `candidates` that change within a series, and are filled in rows after every target."""
    has_target = ~np.isnan(TargetColumns(rows, options.target_names).read_numbers().values[:, 0])
    series_ids = read_series_ids(rows, options.series_names)
    last_times = np.full(series_ids.max() + 1, -np.inf)
    np.maximum.at(last_times, series_ids[has_target], times[has_target])
    is_future = times > last_times[series_ids]
    if np.bincount(series_ids[is_future], minlength=len(last_times)).min() < (options.horizon or 1):
        return []
    return [
        name
        for name in candidates
        if not all(map(rows.converter.is_missing, read_category_keys(rows, name)[is_future]))
        and combine_ids(series_ids, rows.read_ids(name)).max() > series_ids.max()
    ]


def list_categories(rows: TableRows, names: list[str]) -> dict[str, list[str]]:
    """Return the most frequent categories of each of the columns `names`, or [] for a column of numbers."""
    categories: dict[str, list[str]] = {}
    for name in names:
        categories[name] = []
        if rows.infer_type(rows.table.find_column(name)) != "number":
            counts = Counter(filter(None, read_category_keys(rows, name)))
            categories[name] = sorted(key for key, _ in counts.most_common(_MAX_CATEGORY_COUNT))
    return categories


def infer_season(panel: Panel) -> int:
    """Return the number of steps in a season, or 1 for none. A day yields to a week that repeats better."""
    season = _find_shortest_season(panel)
    week = DAYS_PER_WEEK * season
    longest = max(series.length for series in panel.series)
    may_be_day = panel.grid.unit != "month" and season > 1
    if not may_be_day or week > min(MAX_SEASON, longest / _MIN_SEASON_COUNT):
        return season
    return week if _compute_naive_error(panel, week) < _compute_naive_error(panel, season) else season


def _compute_naive_error(panel: Panel, lag: int) -> float:
    """Return the mean absolute change over `lag` steps, of all series together."""
    changes = [series.values[lag:, 0] - series.values[:-lag, 0] for series in panel.series]
    return float(np.nanmean(abs(np.concatenate(changes))))


def _find_shortest_season(panel: Panel) -> int:
    """Return the shortest usual cycle at which the series' changes are autocorrelated, or 1 for none."""
    cycle_lengths = [length for length in panel.grid.list_cycle_lengths() if length <= MAX_SEASON]
    max_length = max(series.length for series in panel.series) / _MIN_SEASON_COUNT
    is_calendar = bool(cycle_lengths) or panel.grid.unit != "number"
    candidates = cycle_lengths[:1] if is_calendar else SEASON_LENGTHS
    correlations = {lag: _compute_autocorrelation(panel, lag) for lag in candidates if lag <= max_length}
    best = max(correlations.values(), default=0)
    if best < _MIN_SEASONAL_CORRELATION:
        return cycle_lengths[0] if cycle_lengths else 1
    return next(
        lag for lag, correlation in correlations.items() if correlation >= _CORRELATION_TOLERANCE * best
    )


def _compute_autocorrelation(panel: Panel, lag: int) -> float:
    """Return the mean correlation of each series' changes with those `lag` steps earlier."""
    total = 0.0
    count = 0
    for series in panel.series:
        changes = np.diff(series.values[:, 0])
        present_changes = changes[~np.isnan(changes)]
        if len(present_changes) > lag and present_changes.std() > 0:
            changes = (changes - present_changes.mean()) / present_changes.std()
            products = changes[lag:] * changes[:-lag]
            total += np.nansum(products)
            count += int(np.count_nonzero(~np.isnan(products)))
    return total / max(count, 1)
