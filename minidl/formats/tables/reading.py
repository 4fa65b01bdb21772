"""Opens a table in any container, and loads its data rows."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from minidl.diagnostics import report_warning
from minidl.errors import UserError
from minidl.formats.tables.conversion import ColumnConverter
from minidl.formats.tables.data_frames import create_memory_table
from minidl.formats.tables.delimited import DelimitedTable
from minidl.formats.tables.excel import SheetTable
from minidl.formats.tables.footers import find_footer_rows, find_repeated_headers
from minidl.formats.tables.json_lines import JsonLinesTable
from minidl.formats.tables.parquet import ParquetTable
from minidl.formats.tables.plain_numbers import read_plain_numbers
from minidl.formats.tables.table import ReadOptions, Table
from minidl.formats.tables.type_inference import infer_column_type

_DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab", ".psv", ".txt", ".dat", ".data")
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_TEXT_SUFFIXES = (*_DELIMITED_SUFFIXES, *_JSON_LINES_SUFFIXES)
_BINARY_SUFFIXES = (".parquet", ".pq", ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLE_SUFFIXES = (*_TEXT_SUFFIXES, *(f"{suffix}.gz" for suffix in _TEXT_SUFFIXES), *_BINARY_SUFFIXES)
_PARQUET_SIGNATURE = b"PAR1"
_WORKBOOK_SIGNATURES = (b"PK\3\4", b"\xd0\xcf\x11\xe0")


class NumericColumns(NamedTuple):
    names: list[str]
    values: np.ndarray
    """(rows, len(names)) float64, with NaN for missing values."""
    has_header: bool
    other_names: list[str]
    """The columns that were skipped because they are not numeric."""


def open_table(path: str, expected_names: Sequence[str], options: ReadOptions | None = None) -> Table:
    """Read the header of `path`. `expected_names` help to find the sheet, the delimiter and the header."""
    options = options or ReadOptions()
    try:
        with open(path, "rb") as file:
            signature = file.read(4)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    lowercase_path = path.lower().removesuffix(".gz")
    if signature == _PARQUET_SIGNATURE and not lowercase_path.endswith(_TEXT_SUFFIXES):
        return ParquetTable(path, expected_names, options.uses_arrow_schema)
    if signature in _WORKBOOK_SIGNATURES:
        return SheetTable(path, expected_names, options)
    if lowercase_path.endswith(_JSON_LINES_SUFFIXES):
        return JsonLinesTable(path, expected_names, options.encoding)
    return DelimitedTable(path, expected_names, options)


def load_rows(
    table: Table,
    indices: Collection[int],
    text_indices: Collection[int] = (),
    marks: Mapping[int, str] | None = None,
    has_targets: bool = True,
) -> None:
    """Load the columns at `indices`, without footers and repeated headers. See `Table.load`.

    Blank rows are dropped if the table `has_targets`. Otherwise they are samples with only missing values,
    unless several of them pad the end.
    """
    if not table.has_free_layout:
        table.load(sorted(indices), text_indices, marks or {})
        return
    table.load(sorted({0, *indices}), text_indices, marks or {})
    is_data = _find_data_rows(table, has_targets)
    if not is_data.all():
        table.select_rows(is_data)
    table.check_size(table.row_count)
    if table.ragged_cell_counts is not None and table.ragged_cell_counts.any():
        row = int(np.argmax(table.ragged_cell_counts > 0))
        raise table.create_ragged_row_error(table.format_location(row), table.ragged_cell_counts[row])
    if 0 not in indices:
        del table.columns[0]


def _find_data_rows(table: Table, has_targets: bool) -> np.ndarray:
    """Return a (rows,) mask of the loaded rows that are data, and report the others."""
    is_data = ~table.is_blank if has_targets else np.ones(table.row_count, bool)
    filled_rows = np.flatnonzero(~table.is_blank)
    if not len(filled_rows):
        return is_data
    footer_rows = find_footer_rows(table, filled_rows, has_targets)
    for row in footer_rows.tolist():
        message = f"skipped the footer {table.columns[0].get_text(row)[:40]!r}, below the data"
        report_warning("footer-skipped", message, table.format_location(row))
    end = int(filled_rows[-1 - len(footer_rows)]) + 1
    trailing_count = table.row_count - end
    if len(footer_rows) or trailing_count > 1:
        is_data[end:] = False
    if not len(footer_rows) and trailing_count > 1 and not has_targets:
        message = f"skipped {trailing_count:,} blank rows at the end"
        report_warning("blank-rows-skipped", message, table.format_location(end))
    is_repeated_header = find_repeated_headers(table)
    if is_repeated_header.any():
        location = table.format_location(int(is_repeated_header.argmax()))
        report_warning("repeated-header-skipped", "skipped every repetition of the header", location)
    return is_data & ~is_repeated_header


def read_numeric_columns(
    source: Any, column_names: Sequence[str], header: bool | None = None
) -> NumericColumns:
    """Return the columns `column_names`, or else all numeric ones, of a path or a data frame `source`.

    `header` says whether a file has one, and is inferred if it is None. Blank rows are missing values.
    """
    table: Table
    if isinstance(source, str):
        plain_table = read_plain_numbers(source, column_names) if header is None else None
        table = plain_table or open_table(source, column_names, ReadOptions(header=header))
    else:
        table = create_memory_table(source, column_names)
    indices = list(map(table.find_column, column_names)) or list(range(len(table.names)))
    load_rows(table, indices, has_targets=False)
    converter = ColumnConverter(table)
    other_names = []
    if not column_names and table.has_header:
        types = [infer_column_type(converter, index) for index in indices]
        other_names = [table.names[index] for index in indices if types[index] != "number"]
        indices = [index for index in indices if types[index] == "number"]
        if not indices:
            raise UserError(f"{table.path} has no numeric column")
    converter.collect_file_marks(indices)
    values = np.column_stack([converter.convert_numbers(index) for index in indices])
    return NumericColumns([table.names[index] for index in indices], values, table.has_header, other_names)
