"""Reads one time series from an .npy or CSV file."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from minidl.errors import UserError
from minidl.formats.file_types import FileType
from minidl.formats.numpy_files import open_arrays
from minidl.formats.tables.reading import read_numeric_columns

SERIES_FILES = FileType((".npy", ".csv", ".tsv"), "series", "NPY, CSV or TSV")
_MAX_SMALL_FILE_BYTES = 2**19
_NUMERIC_LINE = re.compile(rb"[-+.\deE,;\s]+")


class TimeSeries(NamedTuple):
    values: np.ndarray
    """(steps, columns) if there are `column_names`; otherwise, the two axes are in either order."""
    column_names: list[str] = []
    """The columns of a file without a header are named "1", "2" and so on."""
    has_header: bool = False
    text_column_names: list[str] = []
    """The columns that are not numeric, and so are not in `values`."""


def read_series(path: str, column_names: list[str]) -> TimeSeries:
    """Return the series in `path`. Of a table, read `column_names`, or by default every numeric column."""
    if path.lower().endswith(".npy"):
        (values,) = open_arrays(Path(path)).values()
        if values.ndim not in (1, 2) or not values.size or values.dtype.kind not in "biuf":
            raise UserError(
                f"{path} holds {values.dtype} of shape {values.shape}; expected numbers with one or two axes"
            )
        return TimeSeries(values.reshape(len(values), -1))
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_SMALL_FILE_BYTES)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    first_line = content.partition(b"\n")[0]
    # The table reader would take a file's only line for its header.
    is_headerless = b"." in first_line and bool(_NUMERIC_LINE.fullmatch(first_line))
    if column_names and len(content) < _MAX_SMALL_FILE_BYTES:
        series = _parse_numeric_csv(content, column_names, is_headerless)
        if series:
            return series
    table = read_numeric_columns(path, column_names, header=False if is_headerless else None)
    has_row_for_each_step = table.has_header or len(table.values) > len(table.names)
    if not has_row_for_each_step:
        return TimeSeries(table.values)
    return TimeSeries(table.values, table.names, table.has_header, table.other_names)


def _parse_numeric_csv(content: bytes, column_names: list[str], is_headerless: bool) -> TimeSeries | None:
    """Parse comma-separated numbers with NumPy, or return None if the table reader has anything to infer.

    For thousands of small files, this makes `check` three times as fast.
    """
    lines = content.decode(errors="replace").splitlines()
    if len(lines) < 2 or not all(lines):
        return None
    names = lines[0].split(",")
    if is_headerless:
        names = [str(number) for number in range(1, len(names) + 1)]
    elif not any(map(str.isalpha, lines.pop(0))):
        return None
    if any(names.count(name) != 1 for name in column_names):
        return None
    try:
        values = np.loadtxt(lines, delimiter=",", comments=None, ndmin=2)
    except ValueError:
        return None
    if values.shape[1] != len(names) or not np.isfinite(values).all():
        return None
    return TimeSeries(values[:, list(map(names.index, column_names))], column_names, not is_headerless)
