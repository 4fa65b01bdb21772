"""Reads each row's time, and writes future times under the same columns."""

import numpy as np

from minidl.data.sources.forecast.options import ForecastOptions
from minidl.data.sources.table.rows import TableRows
from minidl.data.sources.table.times import find_time_axes
from minidl.errors import UserError
from minidl.formats.tables.table import Cells, make_column_key
from minidl.utils.names import format_names

_FIELD_BY_KEY = {"yr": "year", "mnth": "month", "hr": "hour"} | {
    field: field for field in ("year", "quarter", "month", "day", "hour")
}
_INDEX_KEYS = ("time", "date", "timestamp", "period", "step", "t", "week")
_DEFAULT_YEAR = 2000  # a leap year, so that every month and day exists
_HOURS_PER_DAY = 24
_SIGNIFICANT_STEP_DIGITS = 5  # of a numeric time


def is_time_name(name: str) -> bool:
    return make_column_key(name) in (*_FIELD_BY_KEY, *_INDEX_KEYS)


def infer_time_options(rows: TableRows, names: list[str]) -> dict[str, str | list[str]]:
    """Return the option `time` or `calendar` for the loaded columns `names`."""
    axes = find_time_axes(rows, names)
    if len(axes) > 1 and not all(np.array_equal(axis.values, axes[0].values, True) for axis in axes):
        candidates = format_names([axis.names[0] for axis in axes])
        raise UserError(f"{rows.table.path} has several time columns, {candidates}; set data.time to one")
    if axes and len(axes[0].names) > 1:
        return {"calendar": axes[0].names}
    time_names = axes[0].names if axes else list(filter(is_time_name, names))
    if len(time_names) > 1:
        raise UserError(
            f"{rows.table.path} has several time columns, {format_names(time_names)}; set data.time to one, "
            "or data.calendar=[] if the rows are in order"
        )
    return {"time": time_names[0]} if time_names else {"calendar": []}


def read_times(rows: TableRows, options: ForecastOptions) -> tuple[np.ndarray, bool]:
    """Return the (rows,) times, and whether they are dates, as days since 1970."""
    table = rows.table
    if options.time:
        index = table.find_column(options.time)
        are_dates = rows.infer_type(index) != "number"
        times = rows.read_dates(index) if are_dates else rows.converter.convert_numbers(index)
    else:
        are_dates = True
        fields = {
            _get_field(name): rows.converter.convert_numbers(table.find_column(name))
            for name in options.time_names
        }
        times = _combine_fields(fields)
    if np.isnan(times).any():
        location = table.format_location(int(np.isnan(times).argmax()))
        raise UserError(f"{location}: the row has no valid time in {format_names(options.time_names)}")
    return times, are_dates


def format_times(times: np.ndarray, options: ForecastOptions, step: float | None) -> dict[str, list[str]]:
    """Return `times` (N,) as the text of their columns. `step` is their interval if they are not dates."""
    if options.calendar and not options.time:
        fields = _split_fields(times)
        return {name: list(map(str, fields[_get_field(name)].tolist())) for name in options.calendar}
    if step is not None:
        times = times.round(_SIGNIFICANT_STEP_DIGITS - 1 - int(np.floor(np.log10(step))))
    codes, texts = Cells(times, is_date=step is None).format_as_text()
    if step is None and (times % 1).any():  # midnight alone would have no time of day
        texts = [text if "T" in text else f"{text}T00:00" for text in texts]
    return {options.time or "step": np.array(texts, object)[codes].tolist()}


def _get_field(name: str) -> str:
    if make_column_key(name) not in _FIELD_BY_KEY:
        raise UserError(f"data.calendar has {name!r}; expected year, quarter, month, day or hour")
    return _FIELD_BY_KEY[make_column_key(name)]


def _combine_fields(fields: dict[str, np.ndarray]) -> np.ndarray:
    """Return the days since 1970 of (N,) calendar `fields`, with NaN for a date that does not exist."""
    is_valid = np.isfinite(np.stack(list(fields.values()))).all(0)
    numbers = {field: np.where(is_valid, values, 1) for field, values in fields.items()}
    month = numbers.get("month", 3 * numbers.get("quarter", np.ones(len(is_valid))) - 2)
    months = (12 * (numbers.get("year", _DEFAULT_YEAR) - 1970) + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]").astype(float) + numbers.get("day", 1) - 1
    for field, values in _split_fields(days).items():
        if field in numbers and field != "hour":
            is_valid &= values == numbers[field]
    return np.where(is_valid, days + numbers.get("hour", 0) / _HOURS_PER_DAY, np.nan)


def _split_fields(days: np.ndarray) -> dict[str, np.ndarray]:
    """Return every calendar field of `days` (N,) since 1970, as integers."""
    hours = np.rint(days * _HOURS_PER_DAY).astype("datetime64[h]")
    months = hours.astype("datetime64[M]")
    years, month_indices = np.divmod(months.astype(int), 12)
    day_indices, hour = np.divmod((hours - months).astype(int), _HOURS_PER_DAY)
    return {
        "year": 1970 + years,
        "quarter": month_indices // 3 + 1,
        "month": month_indices + 1,
        "day": day_indices + 1,
        "hour": hour,
    }
