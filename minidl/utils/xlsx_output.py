"""Writes Excel workbooks in which no cell is a formula."""

import itertools
import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from minidl.errors import UserError
from minidl.utils.csv_output import FormattedNumbers
from minidl.utils.files import write_atomically

# The limits of the format.
MAX_ROW_COUNT = 1_048_575  # below the header
MAX_COLUMN_COUNT = 16_384
MAX_TEXT_LENGTH = 32_767
MIN_COLUMN_WIDTH = 14  # characters, which a float32 needs
# A number that a spreadsheet shows in this very spelling: 12.5, but not 007, 1.10 or a 12-digit id.
_CANONICAL_NUMBER = re.compile(r"(?=.{1,11}$)(0|-?[1-9][0-9]*|-?(0|[1-9][0-9]*)\.[0-9]*[1-9])")


def are_canonical_numbers(texts: Iterable[str]) -> bool:
    """Return whether each of `texts` is empty, or keeps its spelling as a numeric cell."""
    return all(_CANONICAL_NUMBER.fullmatch(text) for text in texts if text)


def check_row_count(path: Path, row_count: int) -> None:
    """Raise UserError if a sheet cannot hold `row_count` rows below its header."""
    if row_count > MAX_ROW_COUNT:
        raise UserError(
            f"{path}: a workbook's limit is {MAX_ROW_COUNT:,} rows, and there are more; write a CSV"
        )


def write_workbook(
    path: Path,
    header: Sequence[str],
    blocks: Iterable[Sequence[Sequence[Any]]],
    command: str,
    overwrite: bool,
) -> None:
    """Like `write_columns`, for one sheet. Integers and `FormattedNumbers` become numeric cells."""
    import xlsxwriter

    if len(header) > MAX_COLUMN_COUNT:
        raise UserError(f"{path}: a workbook's limit is {MAX_COLUMN_COUNT:,} columns, not {len(header):,}")
    with (
        write_atomically(path, command, overwrite) as file,
        tempfile.TemporaryDirectory() as directory,
        xlsxwriter.Workbook(file, {"constant_memory": True, "tmpdir": directory, "use_zip64": True}) as book,
    ):
        sheet = book.add_worksheet()
        sheet.freeze_panes(1, 0)
        for index, heading in enumerate(header):
            sheet.set_column(index, index, max(MIN_COLUMN_WIDTH, len(heading) + 1))
        row_index = 0
        for block in itertools.chain([[[heading] for heading in header]], blocks):
            is_numeric = [isinstance(column, FormattedNumbers) for column in block]
            for row in zip(*block, strict=True):
                check_row_count(path, row_index)
                for index, cell in enumerate(row):
                    if isinstance(cell, str) and len(cell) > MAX_TEXT_LENGTH:
                        raise UserError(
                            f"{path}: {header[index][:40]!r} has {len(cell):,} characters in row "
                            f"{row_index + 1}, but a cell's limit is {MAX_TEXT_LENGTH:,}; write a CSV"
                        )
                    _write_cell(sheet, row_index, index, cell, is_numeric[index])
                row_index += 1


def _write_cell(sheet: Any, row_index: int, column_index: int, cell: Any, is_numeric: bool) -> None:
    """Write `cell` to an XlsxWriter `sheet`: as a number if it is one, and otherwise as literal text."""
    if cell == "":
        return
    if type(cell) is int or (is_numeric and cell[-1].isdigit()):  # nan and inf stay text
        sheet.write_number(row_index, column_index, float(cell))
        return
    text = str(cell).encode(errors="backslashreplace").decode()  # a file's name may hold surrogates
    if text.startswith("<r>"):  # write_string would take it for rich-text markup, and not escape it
        sheet.write_rich_string(row_index, column_index, text[0], text[1], text[2:])
    else:
        sheet.write_string(row_index, column_index, text)
