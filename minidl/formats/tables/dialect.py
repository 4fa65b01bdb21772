"""Infers the delimiter of a text table, and splits text into rows with the csv module."""

import contextlib
import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from minidl.formats.tables.header import is_blank_row, match_name_cells
from minidl.formats.tables.table import HEADER_SEARCH_ROW_COUNT, make_column_key
from minidl.formats.text_files import MAX_LINE_LENGTH

DELIMITERS = "\t;|, "
"""Of two that fit equally, the earlier is less likely to be part of a cell. A space stands for any run."""
RARELY_QUOTED_DELIMITERS = "\t|"
"""Files with these delimiters are often written with no quoting, so that a quote is a literal character."""
CODE_FENCE = "```"

type RowsByLine = dict[int, list[str]]


def normalize_whitespace(text: str, delimiter: str) -> str:
    """Return whole lines of `text` without the spaces that align columns.

    An empty line becomes one space, so that DuckDB counts it.
    """
    if delimiter == " ":
        text = re.sub(r"[ \t]{2,}|\t", " ", text).replace(" \n", "\n").replace("\n ", "\n").lstrip(" ")
    elif '"' in text and '  "' in text:
        text = re.sub(rf'{re.escape(delimiter)} +"', lambda _: delimiter + '"', text)
    if "\n\n" in text:
        text = text.replace("\n\n", "\n \n").replace("\n\n", "\n \n")
    return " " + text if text.startswith("\n") else text


def is_rectangular(lines: Iterable[str], delimiter: str) -> bool:
    """Return whether all non-blank `lines` contain `delimiter` equally often, and at least once."""
    delimiter_counts = {line.count(delimiter) for line in lines if line.strip()}
    return len(delimiter_counts) == 1 and 0 not in delimiter_counts


def quote_literal_cells(text: str, delimiter: str) -> str:
    """Return unquoted delimited `text` as RFC 4180 text. Quotes around a whole cell are dropped."""

    def quote_cell(cell: str) -> str:
        if '"' not in cell or re.fullmatch(r'"([^"]|"")*"', cell):
            return cell
        return '"' + cell.replace('"', '""') + '"'

    lines = [delimiter.join(map(quote_cell, line.split(delimiter))) for line in text.split("\n")]
    return "\n".join(lines)


def iterate_rows(lines: Iterable[str], delimiter: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's first line number, counted from 1, and its cells.

    With `strict`, invalid quoting raises csv.Error, whose last argument is the row's first line number.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line_number = 1
    try:
        for cells in reader:
            yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(str(error), line_number) from None


def split_head(text: str, delimiter: str, quoting: bool | None) -> RowsByLine:
    """Return the stripped cells of each non-blank row of `text`, by its first line number."""
    if quoting is None and delimiter in RARELY_QUOTED_DELIMITERS:
        quoting = not is_rectangular(text.split("\n"), delimiter)
    if quoting is False:
        text = quote_literal_cells(text, delimiter)
    rows = {}
    lines = io.StringIO(normalize_whitespace(text, delimiter))
    with contextlib.suppress(csv.Error):  # loading reports the error
        for line_number, cells in iterate_rows(lines, delimiter, strict=False):
            if not is_blank_row(cells) and not cells[0].startswith(CODE_FENCE):
                rows[line_number] = [cell.strip() for cell in cells]
    return rows


def infer_delimiter(text: str, expected_names: Iterable[str], quoting: bool | None) -> str:
    """Return the delimiter that reveals most `expected_names` in `text`, then gives the most even rows."""
    expected_keys = set(map(make_column_key, expected_names))
    candidates = [delimiter for delimiter in DELIMITERS if delimiter in text]
    # A delimiter that does not occur reads the text as a single column.
    absent_delimiters = [delimiter for delimiter in DELIMITERS if delimiter not in text]
    candidates = sorted(candidates + absent_delimiters[:1], key=DELIMITERS.index)
    scores = [
        _score_delimiter(split_head(text, delimiter, quoting), expected_keys) for delimiter in candidates
    ]
    return candidates[scores.index(max(scores))]


def _score_delimiter(rows_by_line: RowsByLine, expected_keys: set[str]) -> tuple[int, bool, float]:
    """Return the most expected names in a row, whether it has several cells, and the rows' evenness."""
    rows = list(rows_by_line.values())
    if not rows:
        return -1, False, 0
    name_count, has_several_cells = max(
        (len(match_name_cells(cells, expected_keys)), len(cells) > 1)
        for cells in rows[:HEADER_SEARCH_ROW_COUNT]
    )
    modal_width, modal_count = Counter(map(len, rows)).most_common(1)[0]
    if has_several_cells and modal_width == 1:
        return name_count, True, 0
    return name_count, has_several_cells, modal_count / len(rows)
