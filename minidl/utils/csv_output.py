"""Writes CSV files in which no cell can run as a spreadsheet formula."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from minidl.utils.files import write_atomically
from minidl.utils.terminal import escape_text

BLOCK_ROW_COUNT = 4096  # rows in one block
_FORMULA_PREFIXES = r"=+\-@\uff1d\uff0b\uff0d\uff20"
_FORMULA = re.compile(rf"\s*[{_FORMULA_PREFIXES}]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_POSSIBLE_FORMULA_LINE = re.compile(rf"\n[\s{_FORMULA_PREFIXES}]")


class FormattedNumbers(list[str]):
    """A column of numbers as text, which needs neither quoting nor escaping."""


def write_csv(
    path: Path | None,
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    command: str = "",
    overwrite: bool = False,
) -> None:
    """Write `header` and `rows` to `path`, or to standard output if it is None.

    `command` and `overwrite` are those of `write_atomically`.
    """
    row_blocks = itertools.batched(rows, BLOCK_ROW_COUNT, strict=False)
    column_blocks = (list(zip(*block, strict=True)) for block in row_blocks)
    write_columns(path, header, column_blocks, command, overwrite)


def write_columns(
    path: Path | None,
    header: Sequence[str],
    blocks: Iterable[Sequence[Sequence[object]]],
    command: str = "",
    overwrite: bool = False,
) -> None:
    """Like `write_csv`, but each of `blocks` holds some rows as a sequence of columns."""
    header_block = [[name] for name in header]
    all_blocks = itertools.chain([header_block], blocks)
    if path is None:
        for block in all_blocks:
            print(_format_block([_escape_for_terminal(column) for column in block]), end="")
        return
    with write_atomically(path, command, overwrite) as file:
        for block in all_blocks:
            file.write(_format_block(block).encode(errors="backslashreplace"))


def _escape_for_terminal(column: Sequence[object]) -> Sequence[object]:
    """Return `column` with its control characters escaped."""
    if isinstance(column, FormattedNumbers):
        return column
    return [escape_text(cell) for cell in column]


def _format_block(columns: Sequence[Sequence[Any]]) -> str:
    """Return the CSV lines of `columns`."""
    # str.join is over three times as fast as csv.writer, which would add 15% to `predict` on a large table.
    if len(columns) > 1 and all(_is_plain_text(column) for column in columns):
        return "".join(f"{line}\n" for line in map(",".join, zip(*columns, strict=True)))
    buffer = io.StringIO()
    escaped_columns = [map(_escape_formula, column) for column in columns]
    csv.writer(buffer, lineterminator="\n").writerows(zip(*escaped_columns, strict=True))
    return buffer.getvalue()


def _is_plain_text(column: Sequence[Any]) -> bool:
    """Return True only if every cell of `column` is a string that needs neither quoting nor escaping."""
    if isinstance(column, FormattedNumbers):
        return True
    try:
        text = "\n".join(["", *column])
    except TypeError:
        return False
    if text.count("\n") != len(column) or any(character in text for character in '",\r'):
        return False
    return not _POSSIBLE_FORMULA_LINE.search(text)


def _escape_formula(cell: object) -> object:
    """Return `cell`, prefixed with an apostrophe if a spreadsheet would run it as a formula."""
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell
