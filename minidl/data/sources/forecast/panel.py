"""`Panel`: the series of a table, on a regular grid of times."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from minidl.data.encoders.history.time_grid import TimeGrid
from minidl.data.encoders.table.categories import label_cells, make_label_key
from minidl.data.sources.forecast.options import ForecastOptions
from minidl.data.sources.forecast.times import read_times
from minidl.data.sources.table.rows import TableRows
from minidl.data.sources.table.targets import TargetColumns
from minidl.diagnostics import report_warning
from minidl.errors import UserError
from minidl.utils.formatting import format_count
from minidl.utils.names import format_names

_MAX_STEP_OFFSET = 0.3  # of a time from the grid; half months have 14 to 17 days
_MAX_STEPS_PER_ROW = 5  # beyond it, most of the series would be interpolated


class Series(NamedTuple):
    """T consecutive steps, from the first row that has a target to the last row."""

    values: np.ndarray
    """(T, channels), as in a raw sample of the history encoder, with NaN where a value is missing."""
    rows: np.ndarray
    """(T,) each step's row in the table, or -1."""
    length: int
    """The number of steps up to the last target. Later ones hold only known columns."""
    first_step: float
    """The grid's step at which it begins."""

    @property
    def last_row(self) -> int:
        """The table's row of the last target."""
        return int(self.rows[self.length - 1])


@dataclass
class Panel:
    rows: TableRows
    times: np.ndarray
    """(rows,)"""
    grid: TimeGrid
    series: list[Series]
    """In the order in which the table first has them."""


def read_category_keys(rows: TableRows, name: str) -> np.ndarray:
    """Return the (rows,) keys of a column's cells, which are equal for the spellings of one label."""
    cells = label_cells(rows.table.columns[rows.table.find_column(name)])
    return np.array([make_label_key(label, ()) for label in cells.labels], object)[cells.codes]


def combine_ids(first_ids: np.ndarray, second_ids: np.ndarray) -> np.ndarray:
    """Return consecutive ids (N,) for the distinct pairs of two arrays of consecutive ids."""
    return np.unique(first_ids * (second_ids.max() + 1) + second_ids, return_inverse=True)[1]


def read_series_ids(rows: TableRows, names: list[str]) -> np.ndarray:
    """Return the (rows,) ids of the series that the columns `names` identify, by first appearance."""
    ids = np.zeros(rows.table.row_count, np.int64)
    for name in names:
        ids = combine_ids(ids, rows.read_ids(name))
    first_rows = np.unique(ids, return_index=True)[1]
    return np.argsort(np.argsort(first_rows))[ids]


def read_panel(
    rows: TableRows, options: ForecastOptions, categories: dict[str, list[str]], grid: TimeGrid | None
) -> Panel:
    """Return the loaded `rows` as series. `categories` and any `grid` are the encoder's."""
    series_ids = read_series_ids(rows, options.series_names)
    if options.time_names:
        times, are_dates = read_times(rows, options)
    else:
        times, are_dates = _number_rows(series_ids), False
    order = np.lexsort((times, series_ids))
    is_continuation = np.diff(series_ids[order]) == 0
    earlier_rows, later_rows = order[:-1][is_continuation], order[1:][is_continuation]
    is_distinct = times[earlier_rows] < times[later_rows]
    if grid is None:
        grid = TimeGrid()
        if is_distinct.any():
            grid = TimeGrid.from_times(
                times[earlier_rows[is_distinct]], times[later_rows[is_distinct]], are_dates
            )
    elif are_dates == (grid.unit == "number"):
        expected = "numbers" if are_dates else "dates"
        raise UserError(
            f"{rows.table.path}: {format_names(options.time_names)} must hold {expected}, as in training"
        )
    steps = grid.convert_to_steps(times)
    _validate_steps(rows, grid, steps[later_rows] - steps[earlier_rows], earlier_rows, later_rows)

    targets = TargetColumns(rows, options.target_names).read_numbers().values
    channels = [_read_known_column(rows, name, keys) for name, keys in categories.items()]
    values = np.hstack([targets, *channels])
    row_lists = np.split(order, np.flatnonzero(~is_continuation) + 1)
    empty_rows = {indices[0] for indices in row_lists if np.isnan(targets[indices]).all()}
    if len(empty_rows) == len(row_lists):
        raise UserError(f"{rows.table.path}: no row has a value of {options.target_names[0]!r}")
    if empty_rows:
        message = f"skipped {len(empty_rows):,} series with no target, of which this is the first"
        report_warning("target-missing", message, rows.table.format_location(min(empty_rows)))
    series = [_build_series(indices, steps, values) for indices in row_lists if indices[0] not in empty_rows]
    return Panel(rows, times, grid, series)


def _number_rows(series_ids: np.ndarray) -> np.ndarray:
    """Return each row's number within its series, from 1."""
    counts = np.bincount(series_ids)
    ranks = np.argsort(np.argsort(series_ids, kind="stable"))
    return 1.0 + ranks - (np.cumsum(counts) - counts)[series_ids]


def _validate_steps(
    rows: TableRows, grid: TimeGrid, distances: np.ndarray, earlier_rows: np.ndarray, later_rows: np.ndarray
) -> None:
    """Raise UserError unless the `distances` (N,) between consecutive rows of a series are integers."""

    def create_error(pair: int, problem: str) -> UserError:
        earlier, later = map(rows.table.format_location, (earlier_rows[pair], later_rows[pair]))
        return UserError(f"{later}: {problem.format(earlier)}")

    step_counts = np.rint(distances)
    if not step_counts.all():
        raise create_error(
            int(step_counts.argmin()),
            "the row repeats the time of {}. Sum or remove such rows, or name the columns that tell the "
            "series apart in data.series",
        )
    offsets = abs(distances - step_counts)
    if (offsets > _MAX_STEP_OFFSET).any():
        raise create_error(
            int(offsets.argmax()),
            f"the time is not an integer number of steps of {grid.describe()} after that of {{}}. Resample "
            "the rows to regular times, or set data.calendar=[] to take them as consecutive steps",
        )
    if step_counts.sum() > _MAX_STEPS_PER_ROW * len(step_counts):
        raise create_error(
            int(step_counts.argmax()),
            f"most steps of {grid.describe()} have no row, such as {step_counts.max() - 1:,.0f} after "
            "{}. If they are zeros, add their rows; if the times are dates, give the format in data.columns",
        )


def _read_known_column(rows: TableRows, name: str, categories: list[str]) -> np.ndarray:
    """Return a column as (rows, 1) numbers, or as (rows, categories) indicators."""
    if not categories:
        return rows.converter.convert_numbers(rows.table.find_column(name))[:, None]
    keys = read_category_keys(rows, name)
    indicators = keys[:, None] == np.array(categories, object)
    is_unseen = ~indicators.any(1) & (keys != "")
    if is_unseen.any():
        row = int(is_unseen.argmax())
        count = format_count(int(is_unseen.sum()), "row")
        message = f"the model has no feature for the {name!r} of {count}, such as {keys[row]!r}"
        report_warning("category-unseen", message, rows.table.format_location(row))
    return indicators


def _build_series(indices: np.ndarray, steps: np.ndarray, values: np.ndarray) -> Series:
    """Return the series of the table rows `indices`, which are in time order and have at least one target."""
    first_present = np.isnan(values[indices, 0]).argmin()
    indices = indices[first_present:]
    positions = np.append(0, np.rint(np.diff(steps[indices])).cumsum()).astype(int)
    step_values = np.full((positions[-1] + 1, values.shape[1]), np.nan)
    step_values[positions] = values[indices]
    step_rows = np.full(len(step_values), -1)
    step_rows[positions] = indices
    length = int(np.flatnonzero(~np.isnan(step_values[:, 0]))[-1]) + 1
    return Series(step_values, step_rows, length, float(steps[indices[0]]))
