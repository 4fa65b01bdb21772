"""Finds each row's time, for a split by time."""

import contextlib
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minidl.data.sources.table.rows import TableRows
from minidl.errors import UserError
from minidl.formats.tables.table import make_column_key

# The lengths are approximate, but they keep the order.
_DAYS_BY_CALENDAR_FIELD = {
    **dict.fromkeys(("year", "yr"), 372.0),
    "quarter": 93.0,
    **dict.fromkeys(("month", "mnth"), 31.0),
    "day": 1.0,
    **dict.fromkeys(("hour", "hr"), 1 / 24),
}
_TIMESTAMP_NAME = re.compile(r"(unix|epoch)?(time(stamp)?|date(time)?|epoch|ts)(s|ms|utc)?")
_MIN_UNIX_SECONDS = 1e8  # a smaller "time" that is not sorted is probably a duration


class TimeAxis(NamedTuple):
    names: list[str]
    """One column, or several calendar fields from the longest to the shortest."""
    values: np.ndarray
    """(rows,) float64, with NaN where the time is missing."""


def find_time_axes(rows: TableRows, names: Sequence[str]) -> list[TimeAxis]:
    """Return the candidates for the rows' time among the loaded columns `names`, best first.

    They are the column of the option `time`; or else a data frame's index and the columns of dates; or else
    numeric timestamps; or else the sum of calendar fields such as year and month.
    """
    table = rows.table
    converter = rows.converter
    if rows.options.time and table.match_columns(rows.options.time):
        index = table.find_column(rows.options.time)
        convert = converter.convert_numbers if rows.infer_type(index) == "number" else rows.read_dates
        return [TimeAxis([table.names[index]], convert(index))]

    date_axes = []
    timestamp_axes = []
    calendar_fields = []
    for name in sorted(names, key=lambda name: name not in table.index_names):
        with contextlib.suppress(UserError):  # the column may be excluded, and then need not be readable
            index = table.find_column(name)
            key = make_column_key(name)
            column_type = rows.infer_type(index)
            if column_type == "date":
                date_axes.append(TimeAxis([name], rows.read_dates(index)))
            elif column_type == "number" and _TIMESTAMP_NAME.fullmatch(key):
                values = converter.convert_numbers(index)
                if np.nanmin(values) > _MIN_UNIX_SECONDS or (np.diff(values) >= 0).all():
                    timestamp_axes.append(TimeAxis([name], values))
            elif key in _DAYS_BY_CALENDAR_FIELD:  # 01 to 12 are categories as inputs, but numbers here
                calendar_fields.append((_DAYS_BY_CALENDAR_FIELD[key], name, converter.convert_numbers(index)))
    return date_axes or timestamp_axes or _combine_calendar_fields(calendar_fields)


def _combine_calendar_fields(fields: list[tuple[float, str, np.ndarray]]) -> list[TimeAxis]:
    """Return the time axis, if any, of `fields`: each one's length in days, its name and its values."""
    fields = sorted(fields, key=lambda field: -field[0])
    if len(fields) < 2 or fields[0][0] <= 1:
        return []
    days = np.sum([length * values for length, _, values in fields], 0)
    return [TimeAxis([name for _, name, _ in fields], days)]
