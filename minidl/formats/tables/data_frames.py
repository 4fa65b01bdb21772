"""Tables in memory: data frames, dicts of columns, lists of dicts, and two-dimensional arrays."""

import datetime
import itertools
import json
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any, SupportsFloat, cast

import numpy as np

from minidl.errors import UserError
from minidl.formats.tables.table import MAX_EXACT_INTEGER, UNNAMED_TIME_INDEX, Cells, Table
from minidl.utils.names import format_names
from minidl.utils.sandbox import check_decoded_size

_EPOCH = np.datetime64(0, "us")
_NUMERIC_TYPES = {int, float, np.float64, np.int64, type(None)}
_NULL_TEXTS = ("None", "nan", "<NA>", "NaT")  # str() of the missing values of Python, NumPy and pandas
_MAX_LISTED_NAME_COUNT = 30


class MemoryTable(Table):
    """Columns that are arrays, series or lists. Rows are numbered from 0, as in Python."""

    def __init__(
        self, path: str, names: Sequence[str], columns: Sequence[Any], expected_names: Sequence[str]
    ) -> None:
        super().__init__(path, names, expected_names)
        self.source_columns = [[item] if _is_single_cell(item) else item for item in columns]
        lengths = sorted(set(map(len, self.source_columns)))
        if len(lengths) != 1 or lengths == [0]:
            raise UserError(f"the columns must have one length above 0, but have the lengths {lengths}")

    def load(self, indices: Collection[int], text_indices: Collection[int], marks: Mapping[int, str]) -> None:
        self.columns = {index: convert_column(self.source_columns[index]) for index in indices}
        self.line_numbers = np.arange(len(self.source_columns[0]))
        self.is_blank = np.zeros(self.row_count, bool)


def _is_single_cell(item: Any) -> bool:
    return not isinstance(item, list) and (item is None or np.isscalar(item))


def create_memory_table(
    data: Any, expected_names: Sequence[str], used_names: Sequence[str] = (), all_names: Sequence[str] = ()
) -> MemoryTable:
    """Return `data` as a table. A pandas index is a column if it holds times or has an expected name.

    An array's columns are `all_names`, or only the `used_names` among them, or else "1", "2" and so on.
    """
    index_columns = {}
    if isinstance(data, MemoryTable):
        names, columns = list(data.names), list(data.source_columns)
    elif isinstance(data, list | tuple) and data and isinstance(data[0], Mapping):
        names, columns = transpose_records(data)
    elif hasattr(data, "items"):
        names = [name for name, _ in data.items()]
        columns = [column for _, column in data.items()]
        index_columns = _get_index_columns(data, expected_names)
    elif hasattr(data, "columns"):  # Polars and Arrow
        names = list(getattr(data, "column_names", data.columns))
        columns = [data[name] for name in names]
    else:
        names, columns = _split_array(data, used_names, all_names)
    names = [*map(str, names), *index_columns]
    table = MemoryTable("row", names, [*columns, *index_columns.values()], expected_names)
    table.index_names = data.index_names if isinstance(data, MemoryTable) else list(index_columns)
    return table


def transpose_records(records: Sequence[Mapping[Any, Any]]) -> tuple[list[Any], list[Any]]:
    """Return the keys of `records` in order of appearance, and the list of values of each key."""
    names = list(dict.fromkeys(itertools.chain.from_iterable(records)))
    check_decoded_size("records", len(names) * len(records), "cells")
    columns = []
    for name in names:
        columns.append([record.get(name) for record in records])
    return names, columns


def _get_index_columns(data: Any, expected_names: Sequence[str]) -> dict[str, Any]:
    """Return the levels of a pandas data frame's index that count as columns, by name."""
    if not hasattr(data, "columns"):
        return {}
    index_columns = {}
    for level, name in enumerate(data.index.names):
        values = data.index.get_level_values(level)
        is_time = values.dtype.kind == "M" or hasattr(values.dtype, "freq")
        if name is None and is_time:
            name = UNNAMED_TIME_INDEX
        if (is_time or str(name) in expected_names) and name not in data.columns:
            index_columns[str(name)] = values.to_series()
    return index_columns


def _split_array(
    data: Any, used_names: Sequence[str], all_names: Sequence[str]
) -> tuple[list[Any], list[Any]]:
    """Return the column names and the columns of the array-like `data`."""
    array = data if isinstance(data, np.ndarray) else np.asarray(data, object)
    names = list(all_names)
    is_single_column = array.ndim == 1 and len(used_names) == 1
    if array.shape[-1:] != (len(names),) or is_single_column:
        names = [name for name in all_names if name in used_names] or list(used_names)
    if names and array.ndim < 2 and len(names) in (1, array.size):
        array = array.reshape(-1, len(names))
    if names and array.shape[1:] != (len(names),):
        listed_names = format_names(names, _MAX_LISTED_NAME_COUNT)
        raise UserError(
            f"the rows have the shape {array.shape}, but the model reads the columns {listed_names}"
        )
    if array.ndim != 2:
        raise UserError(f"the rows have the shape {array.shape}; expected (rows, columns)")
    return names or list(range(1, array.shape[1] + 1)), list(array.T)


def convert_column(column: Any) -> Cells:
    """Return an array, a series or a list as `Cells`. Times are local, and durations are in hours."""
    if isinstance(column, list | tuple):
        return _convert_objects(column)
    array = _convert_to_array(column)
    if array.dtype.kind == "M":
        return Cells((array - _EPOCH) / np.timedelta64(1, "s") / 86400, is_date=True)
    if array.dtype.kind == "m":
        return Cells(array / np.timedelta64(1, "h"))
    values = array.astype(np.float64) if array.dtype.kind in "iuf" else None
    is_exact = values is not None and not (np.abs(values) >= MAX_EXACT_INTEGER).any()
    cells = Cells(values) if is_exact else _convert_objects(array.tolist())
    cells.is_categorical = str(getattr(column, "dtype", "")) == "category"
    return cells


def _convert_to_array(column: Any) -> np.ndarray:
    """Return `column` as a (rows,) array. NumPy alone would convert zoned timestamps to UTC."""
    dtype = getattr(column, "dtype", None)
    if getattr(dtype, "tz", None):  # pandas
        column = column.dt.tz_localize(None)
    elif getattr(dtype, "time_zone", None):  # Polars
        column = column.dt.replace_time_zone(None)
    elif getattr(getattr(column, "type", None), "tz", None):  # Arrow
        column = column.to_pylist()
        return np.fromiter(column, object, len(column))
    array = np.asarray(column)
    if array.size != len(array):
        raise UserError(f"a column has the shape {array.shape}; expected one cell for each row")
    return array.ravel()


def _convert_objects(items: Sequence[Any]) -> Cells:
    """Return a column of numbers, texts or other objects."""
    types = set(map(type, items))
    if types == {str}:
        return Cells.from_texts(items)
    # `max` skips a NaN unless it comes first.
    if types <= _NUMERIC_TYPES and max([0, *map(abs, filter(None, items))]) < MAX_EXACT_INTEGER:
        return Cells(np.array(items, np.float64))
    if types & {list, set, dict, np.ndarray}:
        items = [
            format_cell(item) if isinstance(item, list | set | dict | np.ndarray) else item for item in items
        ]
    try:
        code_by_item = {item: code for code, item in enumerate(dict.fromkeys(items))}
    except TypeError as error:
        raise UserError(f"a cell must be a number, a date, a text or a list of labels ({error})") from None
    values = np.array([_convert_number(item) for item in code_by_item])
    texts = [
        format_cell(item) if np.isnan(value) else "" for item, value in zip(code_by_item, values, strict=True)
    ]
    distinct_cells = Cells.from_texts(texts)
    if not np.isnan(values).all():
        distinct_cells.values = values
    return distinct_cells[np.fromiter(map(code_by_item.__getitem__, items), np.intp, len(items))]


def _convert_number(item: Any) -> float:
    """Return `item` as a float, or NaN if it is not a number or must stay a text to keep its digits."""
    if isinstance(item, datetime.timedelta):
        return item.total_seconds() / 3600
    if isinstance(item, int) and abs(item) >= MAX_EXACT_INTEGER:  # it may overflow a float
        return np.nan
    if isinstance(item, numbers.Number) and not isinstance(item, bool | complex):
        value = float(cast("SupportsFloat", item))
        return value if abs(value) < MAX_EXACT_INTEGER else np.nan
    return np.nan


def format_cell(item: Any) -> str:
    """Return `item` as a CSV file would hold it. A list becomes labels separated by semicolons."""
    if isinstance(item, str):
        return item.strip()
    if isinstance(item, tuple | list | set | np.ndarray):
        return ";".join(map(format_cell, item))
    if isinstance(item, dict):
        return json.dumps(item, default=str)
    if isinstance(item, bytes):
        return item.decode(errors="replace").strip()
    text = str(item)
    return "" if text in _NULL_TEXTS else text.removesuffix(".0")
