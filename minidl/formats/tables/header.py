"""Finds the header and the first data row among the first rows of a text file or a sheet."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from minidl.formats.tables.parsing import NUMERIC_MISSING_MARKERS, is_date, is_number, parse_number
from minidl.formats.tables.table import HEADER_SEARCH_ROW_COUNT, make_column_key

HEAD_ROW_COUNT = 2 * HEADER_SEARCH_ROW_COUNT
"""The rows to pass to `find_header`: the candidates, and enough data below them."""
_LETTER = re.compile(r"[^\W\d]")
_MAX_VOTING_COLUMN_COUNT = 64
_SAMPLED_CELL_COUNT = 10


class Header(NamedTuple):
    first_data_row: int
    names: list[str]
    """"1", "2" and so on if the table has no header."""
    is_present: bool


def is_blank_row(cells: Iterable[str]) -> bool:
    """Return whether a row is empty, a rule of dashes, or a Markdown code fence."""
    return not "".join(cells).strip(" \t-`")


def is_value(text: str) -> bool:
    """Return whether `text` is a number or a date."""
    return is_number(text) or is_date(text)


def match_name_cells(cells: list[str], expected_keys: set[str]) -> list[int]:
    """Return the indices of the `cells` that spell a column name with one of `expected_keys`."""
    if not expected_keys:
        return []
    return [
        index
        for index, cell in enumerate(cells)
        if cell in expected_keys or (_LETTER.search(cell) and make_column_key(cell) in expected_keys)
    ]


def find_header(rows: list[list[str]], expected_names: Iterable[str], has_header: bool | None) -> Header:
    """Return the header among the non-blank `rows`. It is the first wide row with most `expected_names`.

    `has_header` is inferred if it is None.
    """
    width = sorted(map(len, rows))[len(rows) // 2]
    positional_names = [str(number) for number in range(1, width + 1)]
    if not has_header:  # these may refer to the columns of a file without a header
        expected_names = set(expected_names).difference(positional_names)
    expected_keys = set(map(make_column_key, expected_names))
    filled_counts = [len(cells) - cells.count("") for cells in rows]
    median_filled_count = sorted(filled_counts)[len(rows) // 2]

    # A title may name a column too, so the row must also be as wide as the data.
    ranks = []
    for row, cells in enumerate(rows[:HEADER_SEARCH_ROW_COUNT]):
        name_count = _count_expected_names(rows, row, expected_keys)
        ranks.append((name_count, filled_counts[row] >= median_filled_count - 1, len(cells) >= min(width, 2)))
        if ranks[-1] >= (len(expected_keys), True, True):
            break
    best_row = ranks.index(max(ranks))
    if has_header is None:
        has_header = ranks[best_row][0] > 0 or _is_header(rows[best_row], rows[best_row + 1 :])
    if has_header:
        return Header(best_row + 1, rows[best_row], True)

    # A title is narrower than the data, or is one text. A first row with missing values is data.
    for row, cells in enumerate(rows[:best_row]):
        if len(cells) >= width and (filled_counts[row] > 1 or any(map(is_value, cells))):
            return Header(row, positional_names, False)
    return Header(best_row, positional_names, False)


def _count_expected_names(rows: list[list[str]], row: int, expected_keys: set[str]) -> int:
    """Return the number of expected names in `rows[row]`. One that recurs in its column is a category."""
    indices = match_name_cells(rows[row], expected_keys)
    if len(indices) == 1 and _get_column(rows, indices[0]).count(rows[row][indices[0]]) > 2:
        return 0
    return len(indices)


def _get_column(rows: list[list[str]], index: int) -> list[str]:
    return [cells[index] for cells in rows if index < len(cells)]


def _is_header(candidate: list[str], rows_below: list[list[str]]) -> bool:
    """Return whether the row `candidate` is a header, by a vote of the columns.

    A word above numbers or dates votes for a header. A cell like those below it votes against.
    """
    votes = 0
    unseen_category_count = 0
    has_value_column = False
    for index in range(0, len(candidate), len(candidate) // _MAX_VOTING_COLUMN_COUNT + 1):
        column = _get_column(rows_below, index)
        sample = [cell for cell in column if cell.casefold() not in NUMERIC_MISSING_MARKERS]
        sample = sample[:_SAMPLED_CELL_COUNT]
        if candidate[index].casefold() in NUMERIC_MISSING_MARKERS or not sample:
            continue
        if sum(map(is_value, sample)) > len(sample) / 2:
            has_value_column = True
            votes += -1 if is_value(candidate[index]) else 2
        elif candidate[index] in column:
            votes -= 1
        elif len(set(column)) < len(column) / 2:
            unseen_category_count += 1
    if not has_value_column:  # beside numbers, an unseen text may just be a rare category
        votes += unseen_category_count
    if votes >= 0:
        return True
    return _is_arithmetic_sequence(candidate) and not any(map(_is_arithmetic_sequence, rows_below[:3]))


def _is_arithmetic_sequence(cells: list[str]) -> bool:
    """Return whether a row's numbers rise in equal steps, as 0, 1, 2 or years or wavelengths do."""
    parsed_cells = [parse_number(cell, ".") for cell in cells]
    numbers = [number for number in parsed_cells if number is not None]
    steps = np.diff(numbers).tolist()
    if len(numbers) == 2:  # as in 0,1,label
        return steps[0] == 1 and len(cells) > 2 and cells[0] == "0" and cells[-1].isidentifier()
    return len(numbers) > 2 and steps[0] > 0 and np.allclose(steps, steps[0]) and numbers[0] % 1 == 0
