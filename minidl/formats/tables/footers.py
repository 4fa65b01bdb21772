"""Finds the rows of a text file or a sheet that are not data: totals, footnotes and repeated headers."""

import re

import numpy as np

from minidl.formats.tables.header import is_value
from minidl.formats.tables.parsing import parse_number
from minidl.formats.tables.table import Cells, Table

_MAX_FOOTER_COUNT = 50
_MAX_SUMMARY_ROW_COUNT = 5  # such as a mean below a total
_MIN_SUMMARIZED_ROW_COUNT = 3
_MAX_ROUNDING_ERROR = 0.01  # of a total or a mean, in standard deviations of its column
_SUMMARY_LABEL = re.compile(r"((grand |sub)?totals?|sum|mean|average):?", re.IGNORECASE)
_FOOTNOTE = re.compile(r"(\S+ )?\S+: |[*#]")  # "Source: a survey", "* estimated"
_SENTENCE = re.compile(r"(\S+ ){3}")


def find_footer_rows(table: Table, rows: np.ndarray, has_targets: bool) -> np.ndarray:
    """Return the totals and footnotes at the end of `rows`, the indices of the non-blank rows.

    The first column must be loaded. If the table `has_targets`, a row with one cell cannot be a sample.
    """
    end = len(rows)
    while end > 1 and len(rows) - end < _MAX_FOOTER_COUNT and _ends_in_footer(table, rows[:end], has_targets):
        end -= 1
    return rows[end:]


def find_repeated_headers(table: Table) -> np.ndarray:
    """Return a (rows,) mask of the rows that repeat the header, as in concatenated files."""
    is_header = np.full(table.row_count, table.has_header and len(table.columns) > 1)
    for index, cells in table.columns.items():
        if table.names[index] not in cells.texts:
            return np.zeros_like(is_header)
        is_header &= cells.codes == cells.texts.index(table.names[index])
    return is_header


def _ends_in_footer(table: Table, rows: np.ndarray, has_targets: bool) -> bool:
    """Return whether the last of `rows` is a total or a footnote. A row that could be data is data."""
    first_column = table.columns[0]
    row = int(rows[-1])
    text = first_column.get_text(row)
    if not text or is_value(text) or len(table.names) < 2:
        return False
    assert first_column.codes is not None
    if (first_column.codes[rows[:-1]] == first_column.codes[row]).any():
        return False

    top_text = first_column.get_text(rows[0])
    is_below_values = not first_column.is_empty(rows[0]) and (not top_text or is_value(top_text))
    other_columns = [cells for index, cells in table.columns.items() if index]
    has_one_cell = bool(other_columns) and all(cells.is_empty(row) for cells in other_columns)
    if _SUMMARY_LABEL.fullmatch(text):
        if is_below_values or (has_one_cell and has_targets):
            return True
        data_rows = _exclude_summary_rows(first_column, rows)
        return any(_is_sum_or_mean(cells, data_rows, row) for cells in other_columns)

    is_prose = bool(_FOOTNOTE.match(text) or _SENTENCE.match(text))
    lacks_delimiters = table.ragged_cell_counts is not None and table.ragged_cell_counts[row] == 1
    if has_targets or is_below_values:
        return (lacks_delimiters and len(table.names) > 2) or (has_one_cell and is_prose)
    return lacks_delimiters and bool(_FOOTNOTE.match(text))


def _exclude_summary_rows(first_column: Cells, rows: np.ndarray) -> np.ndarray:
    """Return `rows` without the last ones that have a label such as "Total"."""
    end = len(rows)
    min_end = max(1, end - _MAX_SUMMARY_ROW_COUNT)
    while end > min_end and _SUMMARY_LABEL.fullmatch(first_column.get_text(rows[end - 1])):
        end -= 1
    return rows[:end]


def _is_sum_or_mean(cells: Cells, data_rows: np.ndarray, row: int) -> bool:
    """Return whether the cell in `row` is the sum or the mean of those in `data_rows`."""
    for decimal_mark in ".,":
        values = cells.values
        if cells.codes is not None:
            parsed_texts = np.array([parse_number(text, decimal_mark) for text in (*cells.texts, "")], float)
            values = np.where(
                cells.codes >= 0, parsed_texts[cells.codes], np.nan if values is None else values
            )
        assert values is not None
        column = values[data_rows]
        column = column[~np.isnan(column)]
        if len(column) < _MIN_SUMMARIZED_ROW_COUNT or np.isnan(values[row]) or column.min() == column.max():
            continue
        decimal_count = len(f"{values[row]:.10f}".rstrip("0").partition(".")[2])
        tolerance = min(0.5 * 10.0**-decimal_count, _MAX_ROUNDING_ERROR * column.std())
        if min(abs(values[row] - column.sum()), abs(values[row] - column.mean())) <= tolerance:
            return True
    return False
