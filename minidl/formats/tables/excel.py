"""One sheet of an Excel or OpenDocument workbook."""

import os
import re
import zipfile
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import IO, Any, NamedTuple
from xml.parsers import expat

import numpy as np

from minidl.config import suggest_name
from minidl.diagnostics import report_info
from minidl.errors import UserError
from minidl.formats.tables.data_frames import convert_column, format_cell
from minidl.formats.tables.header import HEAD_ROW_COUNT, Header, find_header, is_blank_row
from minidl.formats.tables.table import ReadOptions, Table, make_column_key
from minidl.formats.text_files import check_uncompressed_size
from minidl.utils.names import format_names, match_names
from minidl.utils.sandbox import check_decoded_size

MAX_SHEET_CELL_COUNT = 50_000_000
_XML_BLOCK_SIZE = 2**22
_XML_BLOCK_OVERLAP = 200  # longer than a cell's start tag
_XLSX_SHEET_PATH = re.compile(r"worksheets/[^/]+\.xml$")
_XLSX_FILLED_CELL = re.compile(rb"""[<:]c\s[^>]*?\br=["']([A-Z]{1,8})(\d{1,12})["'][^>]*(?<!/)>""")

type _CellRange = tuple[tuple[int, int], tuple[int, int]]


class _Sheet(NamedTuple):
    rows: list[list[Any]]
    """From the sheet's first row, so that rows keep their numbers, and from its first used column."""
    merged_ranges: list[_CellRange]
    """The first and last (row, column) of each, as indices into `rows`."""
    header: Header
    """Its `first_data_row` is an index into `rows`."""


class SheetTable(Table):
    """The sheet that `options` names, or else the only visible one with most `expected_names`."""

    has_free_layout = True

    def __init__(self, path: str, expected_names: Sequence[str], options: ReadOptions) -> None:
        sheets = _read_sheets(path, expected_names, options)
        name = _select_sheet(path, sheets, expected_names)
        if len(sheets) > 1:
            report_info("sheet-selected", f"read the sheet {name!r}; data.sheet selects another", path)
        sheet = sheets[name]
        super().__init__(path, sheet.header.names, expected_names)
        self.has_header = sheet.header.is_present
        self._first_row = sheet.header.first_data_row
        data_rows = sheet.rows[self._first_row :]
        self.check_size(len(data_rows))
        self._cells = np.array(data_rows, object).reshape(len(data_rows), len(self.names))
        for (top, left), (bottom, right) in sheet.merged_ranges:
            is_footnote = top == bottom and left == 0
            if self._first_row <= top < len(sheet.rows) and 0 <= left < len(self.names) and not is_footnote:
                rows = slice(top - self._first_row, bottom + 1 - self._first_row)
                self._cells[rows, left : right + 1] = sheet.rows[top][left]

    def load(self, indices: Collection[int], text_indices: Collection[int], marks: Mapping[int, str]) -> None:
        """Load the columns `indices`. Cells have their own types, so the other arguments are not needed."""
        self.columns = {index: convert_column(self._cells[:, index]) for index in indices}
        self.line_numbers = np.arange(len(self._cells)) + self._first_row + 1
        self.is_blank = np.equal(self._cells, np.array(None)).all(1)


def _read_sheets(path: str, expected_names: Sequence[str], options: ReadOptions) -> dict[str, _Sheet]:
    """Return the candidate sheets that are not empty, by name."""
    from python_calamine import CalamineError, CalamineWorkbook

    sheets = {}
    try:
        ods_merged_ranges = _scan_archive(path)
        is_ods = ods_merged_ranges is not None
        with open(path, "rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            for name in _list_candidate_names(path, workbook, options.sheet):
                content = workbook.get_sheet_by_name(name, load_merged_cells=not is_ods)
                if ods_merged_ranges is None:
                    merged_ranges = content.merged_cell_ranges
                else:  # python-calamine does not provide them
                    merged_ranges = ods_merged_ranges.get(name, [])
                sheet = _read_sheet(content, merged_ranges, expected_names, options.header)
                if sheet:
                    sheets[name] = sheet
    except (CalamineError, OSError, zipfile.BadZipFile, zlib.error, EOFError, expat.ExpatError) as error:
        raise UserError(
            f"cannot read {path} as a workbook ({error}). If it is an archive, extract it"
        ) from None
    if not sheets:
        raise UserError(f"{path} is empty")
    return sheets


def _list_candidate_names(path: str, workbook: Any, requested_sheet: str | None) -> list[str]:
    """Return the name of the sheet with the name or number `requested_sheet`, or else of all visible ones."""
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    worksheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    if requested_sheet is None:
        return [sheet.name for sheet in worksheets if sheet.visible == SheetVisibleEnum.Visible]
    names = [sheet.name for sheet in worksheets]
    (index,) = match_names([requested_sheet], names)
    if index < 0 and requested_sheet.isdecimal() and 1 <= int(requested_sheet) <= len(names):
        index = int(requested_sheet) - 1
    if index < 0:
        raise UserError(f"{path} has no sheet {requested_sheet!r}; {suggest_name(requested_sheet, names)}")
    return [names[index]]


def _read_sheet(
    sheet: Any, merged_ranges: list[_CellRange], expected_names: Sequence[str], has_header: bool | None
) -> _Sheet | None:
    """Return the content of a python-calamine `sheet`, or None if its head is blank."""
    from python_calamine import CellError

    first_row, first_column = sheet.start or (0, 0)
    rows = sheet.to_python(preserve_errors=True, empty_as_none=True)
    for cells in rows:
        if CellError in map(type, cells):  # such as #DIV/0!, which must not become a missing value
            cells[:] = [cell.value if isinstance(cell, CellError) else cell for cell in cells]
    head = {}
    for row, cells in enumerate(rows[:HEAD_ROW_COUNT], first_row):
        texts = list(map(format_cell, cells))
        if not is_blank_row(texts):
            head[row] = texts
    if not head:
        return None
    header = find_header(list(head.values()), expected_names, has_header)
    head_rows = list(head)
    if header.is_present:
        header = header._replace(first_data_row=head_rows[header.first_data_row - 1] + 1)
    else:
        header = header._replace(first_data_row=head_rows[header.first_data_row])
    shifted_ranges = []
    for (top, left), (bottom, right) in merged_ranges:
        shifted_ranges.append(((top, left - first_column), (bottom, right - first_column)))
    return _Sheet([[None] * sheet.width] * first_row + rows, shifted_ranges, header)


def _select_sheet(path: str, sheets: dict[str, _Sheet], expected_names: Sequence[str]) -> str:
    """Return the name of the only sheet with most `expected_names`, or raise UserError."""
    expected_keys = set(map(make_column_key, expected_names))
    match_counts = {
        name: len(expected_keys.intersection(map(make_column_key, sheet.header.names)))
        for name, sheet in sheets.items()
    }
    best_names = [name for name, count in match_counts.items() if count == max(match_counts.values())]
    if len(best_names) > 1:
        raise UserError(f"{path} has the sheets {format_names(best_names)}; choose one with data.sheet=NAME")
    return best_names[0]


def _scan_archive(path: str) -> dict[str, list[_CellRange]] | None:
    """Check a workbook's size. Return each sheet's merged ranges if it is OpenDocument, and otherwise None.

    python-calamine allocates the whole rectangle up to a sheet's last cell, and aborts if it cannot.
    """
    if not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        uncompressed_bytes = sum(member.file_size for member in archive.infolist())
        check_uncompressed_size(path, os.path.getsize(path), uncompressed_bytes)
        for name in archive.namelist():
            if _XLSX_SHEET_PATH.search(name):
                with archive.open(name) as member:
                    _check_xlsx_extent(path, member)
            elif name == "content.xml":
                with archive.open(name) as member:
                    return _OdsScanner(path).scan_content(member)
    return None


def _check_extent(path: str, row_count: int, column_count: int) -> None:
    """Raise UserError if a sheet of this size exceeds the limit on cells."""
    check_decoded_size(path, row_count * column_count, "cells")
    if row_count * column_count > MAX_SHEET_CELL_COUNT:
        raise UserError(
            f"{path} has cells up to column {column_count:,} and row {row_count:,}; "
            f"the limit for a sheet is {MAX_SHEET_CELL_COUNT:,} cells, empty ones included"
        )


def _check_xlsx_extent(path: str, sheet_xml: IO[bytes]) -> None:
    """Check the extent of the cell references, such as AB12, in one worksheet."""
    row_count = 0
    last_letters = b"A"
    overlap = b""
    while block := sheet_xml.read(_XML_BLOCK_SIZE):
        references = _XLSX_FILLED_CELL.findall(overlap + block)
        overlap = block[-_XML_BLOCK_OVERLAP:]
        row_count = max([row_count, *(int(row) for _, row in references)])
        column_letters = {last_letters, *(letters for letters, _ in references)}
        last_letters = max(column_letters, key=lambda letters: (len(letters), letters))
        column_count = 0
        for letter in last_letters:
            column_count = 26 * column_count + letter - ord("A") + 1
        _check_extent(path, row_count, column_count)


class _OdsScanner:
    """Tracks cell positions in OpenDocument XML, whose rows and cells have repeat counts."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.row_count = 0
        self.column_position = 0
        self.column_count = 0
        self.sheet_name = ""
        self.merged_ranges: dict[str, list[_CellRange]] = {}

    def scan_content(self, content_xml: IO[bytes]) -> dict[str, list[_CellRange]]:
        """Check each sheet's extent, and return its merged ranges by its name."""
        parser = expat.ParserCreate()
        parser.StartElementHandler = self._handle_element
        parser.ParseFile(content_xml)
        return self.merged_ranges

    def _handle_element(self, tag: str, attributes: dict[str, str]) -> None:
        """Advance past the start `tag` of a sheet, row or cell, and check the extent of a filled cell."""
        if tag == "table:table":
            self.sheet_name = attributes.get("table:name", "")
            self.row_count = 0
            self.column_count = 0
        elif tag == "table:table-row":
            self.row_count += _parse_count(attributes, "rows-repeated")
            self.column_position = 0
        elif tag in ("table:table-cell", "table:covered-table-cell"):
            self.column_position += _parse_count(attributes, "columns-repeated")
            if any(name.startswith("office:") or name == "table:formula" for name in attributes):
                self.column_count = max(self.column_count, self.column_position)
                _check_extent(self.path, self.row_count, self.column_count)
                self._record_merged_range(attributes)

    def _record_merged_range(self, attributes: dict[str, str]) -> None:
        """Record the range of the current cell, if its `attributes` make it span several."""
        top = self.row_count - 1
        left = self.column_position - 1
        bottom = top + _parse_count(attributes, "rows-spanned") - 1
        right = left + _parse_count(attributes, "columns-spanned") - 1
        if (bottom, right) != (top, left):
            self.merged_ranges.setdefault(self.sheet_name, []).append(((top, left), (bottom, right)))


def _parse_count(attributes: dict[str, str], name: str) -> int:
    """Return the attribute table:number-`name`, which defaults to 1."""
    text = attributes.get(f"table:number-{name}", "1")
    return int(text[:20]) if text.isdecimal() else 1
