"""The table interface that every container implements: named columns, which are loaded on request."""

import dataclasses
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from minidl.config import suggest_name
from minidl.errors import UserError
from minidl.utils.names import format_names, normalize_text
from minidl.utils.sandbox import check_decoded_size

MAX_COLUMN_COUNT = 10_000
MAX_ROW_COUNT = 50_000_000
MAX_CELL_COUNT = 500_000_000
MAX_EXACT_INTEGER = 2**53  # float64 loses the last digits of larger integers
HEADER_SEARCH_ROW_COUNT = 100
UNNAMED_TIME_INDEX = "index"  # the column name of a pandas DatetimeIndex that has no name
# Punctuation that only separates words. A minus sign, or a mark between digits, is significant.
_WORD_SEPARATORS = re.compile(r"(?<!\d)[\s_.]+|[\s_.]+(?!\d)|-(?!\d|$)|[()\[\]:\"']")


@dataclass(frozen=True)
class ReadOptions:
    """How to read a file. What is None is inferred from the file."""

    delimiter: str | None = None
    header: bool | None = None
    quoting: bool | None = None
    """Whether double quotes may enclose delimiters and line breaks."""
    encoding: str | None = None
    legacy_encoding: str | None = None
    """Without `encoding`, the encoding of a file that is in no Unicode encoding."""
    sheet: str | None = None
    uses_arrow_schema: bool = True
    """Whether to apply the time zones, durations and periods in a Parquet file's Arrow schema."""


@dataclass
class Cells:
    """One column. Each cell is a native value (a number or a date), a text, or empty."""

    values: np.ndarray | None = None
    """(rows,) float64 numbers, or days since 1970 if `is_date`; NaN where the cell is a text or empty."""
    codes: np.ndarray | None = None
    """(rows,) int32 indices into `texts`; -1 where the cell is a value or empty."""
    texts: list[str] = field(default_factory=list)
    is_date: bool = False
    decimal_mark: str = ""
    """The decimal mark with which `values` were parsed, if they come from a text file."""
    is_categorical: bool = False
    """Whether the container declares the column categorical."""

    @classmethod
    def from_texts(cls, texts: Sequence[str]) -> Cells:
        """Return the column that has one of `texts` in each row."""
        code_by_text = {"": -1}
        codes = [code_by_text.setdefault(text.strip(), len(code_by_text) - 1) for text in texts]
        return cls(codes=np.array(codes, np.int32), texts=list(code_by_text)[1:])

    def __getitem__(self, rows: np.ndarray | slice) -> Cells:
        """Return the column of `rows` alone, without the texts that only other rows have."""
        values = None if self.values is None else self.values[rows]
        if self.codes is None:
            return dataclasses.replace(self, values=values)
        codes = self.codes[rows]
        is_used = np.bincount(codes + 1, minlength=len(self.texts) + 1)[1:] > 0
        new_codes = np.append(np.cumsum(is_used) - 1, -1).astype(np.int32)
        texts = [self.texts[code] for code in np.flatnonzero(is_used).tolist()]
        return dataclasses.replace(self, values=values, codes=new_codes[codes], texts=texts)

    def get_present_values(self) -> np.ndarray:
        """Return the native values, without the NaN of the other cells."""
        if self.values is None:
            return np.empty(0)
        return self.values[~np.isnan(self.values)]

    def get_text(self, row: int) -> str:
        """Return the text of the cell in `row`, or "" if it is a native value or empty."""
        if self.codes is None or self.codes[row] < 0:
            return ""
        return self.texts[self.codes[row]]

    def is_empty(self, row: int) -> bool:
        has_value = self.values is not None and not np.isnan(self.values[row])
        return not has_value and not self.get_text(row)

    def count_texts(self) -> np.ndarray:
        """Return the number of cells with each of `texts`."""
        if self.codes is None:
            return np.zeros(len(self.texts), int)
        return np.bincount(self.codes + 1, minlength=len(self.texts) + 1)[1:]

    def format_as_text(self) -> tuple[np.ndarray, list[str]]:
        """Return (rows,) indices into a list of texts that also has the formatted native values.

        The list ends with "", so the index -1 of an empty cell is valid.
        """
        if self.values is None:
            assert self.codes is not None
            return self.codes, [*self.texts, ""]
        codes = np.full(len(self.values), -1, np.int32) if self.codes is None else self.codes.copy()
        is_present = ~np.isnan(self.values)
        distinct_values, inverse = np.unique(self.values[is_present], return_inverse=True)
        codes[is_present] = len(self.texts) + inverse
        if self.is_date:
            timestamps = np.round(distinct_values * 86_400_000).astype("datetime64[ms]")
            formatted = np.datetime_as_string(timestamps, "auto").tolist()
        else:
            formatted = [str(value).removesuffix(".0") for value in distinct_values.tolist()]
        return codes, [*self.texts, *formatted, ""]


def make_column_key(name: str) -> str:
    """Return a key that is equal for column names that differ only in letter case and word separators."""
    return _WORD_SEPARATORS.sub("", normalize_text(name).casefold()) or name


class Table:
    """A table whose header has been read. `load` reads its cells.

    `expected_names` are the columns that the caller knows. Inexact name matching never maps one to another.
    """

    delimiter = ""
    """Empty unless the table is delimited text."""
    encoding = ""
    """Empty unless the table is a text file."""
    has_header = True
    has_free_layout = False
    """Whether the container allows titles, footers and repeated headers around the data."""
    index_names: Sequence[str] = ()
    """The columns that are a data frame's index."""
    sample_rows: Sequence[list[str]] = ()
    """The first data rows of delimited text."""

    def __init__(self, path: str, names: Sequence[str], expected_names: Iterable[str]) -> None:
        if len(names) > MAX_COLUMN_COUNT:
            raise UserError(
                f"{path} has {len(names):,} columns, and the limit is {MAX_COLUMN_COUNT:,}; use .npy arrays"
            )
        self.path = path
        self.expected_names = list(expected_names)
        self.columns: dict[int, Cells] = {}
        """The loaded columns, by index."""
        self.line_numbers = np.empty(0, np.int64)
        """(rows,) each row's line in a text file or a sheet, or else its row number."""
        self.is_blank = np.empty(0, bool)
        """(rows,) whether all of a row's cells are empty, in unloaded columns too."""
        self.ragged_cell_counts: np.ndarray | None = None
        """(rows,) the number of cells in each row that does not match the header, and 0 in the others."""
        self.set_names(names)

    @property
    def row_count(self) -> int:
        return len(self.line_numbers)

    def set_names(self, names: Sequence[str]) -> None:
        """Set the column names. An empty one becomes "column N"."""
        self.names = [normalize_text(name) or f"column {number}" for number, name in enumerate(names, 1)]
        self._indices_by_name: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            self._indices_by_name.setdefault(name, []).append(index)
        self.__dict__.pop("_indices_by_key", None)

    @functools.cached_property
    def _indices_by_key(self) -> dict[str, list[int]]:
        """The columns that have no expected name, by key. A key of several absent names matches none."""
        indices_by_key = defaultdict(list)
        expected_names = set(map(normalize_text, self.expected_names))
        for index, name in enumerate(self.names):
            if name not in expected_names:
                indices_by_key[make_column_key(name)].append(index)
        absent_counts = Counter(map(make_column_key, expected_names.difference(self.names)))
        return {key: indices for key, indices in indices_by_key.items() if absent_counts[key] <= 1}

    def match_columns(self, name: str) -> list[int]:
        """Return the indices of the columns named `name`, or else of those with the same key."""
        exact_matches = self._indices_by_name.get(name) or self._indices_by_name.get(normalize_text(name))
        return exact_matches or self._indices_by_key.get(make_column_key(name), [])

    def find_column(self, name: str) -> int:
        """Return the index of the only column that matches `name`, or raise UserError."""
        matches = self.match_columns(name)
        if len(matches) > 1:
            raise UserError(f"{self.path} has {len(matches)} columns named {name!r}; rename all but one")
        if matches:
            return matches[0]
        hint = suggest_name(name, self.names) if self.has_header else self.describe_missing_header()
        if self.has_free_layout and not any(map(self.match_columns, self.expected_names)):
            hint += f". The header must be within the limit of the first {HEADER_SEARCH_ROW_COUNT} rows"
        raise UserError(f"{self.path} has no column {name!r}; {hint}")

    def describe_missing_header(self) -> str:
        return (
            f"it appears to have no header, so its columns are named 1 to {len(self.names)} "
            "(data.header=true reads the first row as names)"
        )

    def format_location(self, row: int) -> str:
        """Return "path:line" for the loaded row with the index `row`."""
        return f"{self.path}:{self.line_numbers.item(row)}"

    def load(self, indices: Collection[int], text_indices: Collection[int], marks: Mapping[int, str]) -> None:
        """Read the columns at `indices`, and set `columns`, `line_numbers` and `is_blank`.

        In a text file, the columns at `text_indices` keep their spelling, so 1.10 differs from 1.1, and a
        column with a decimal mark in `marks` is not parsed with the other mark.
        """
        raise NotImplementedError

    def select_rows(self, rows: np.ndarray) -> None:
        """Discard all but `rows`, a boolean mask."""
        self.line_numbers = self.line_numbers[rows]
        self.is_blank = self.is_blank[rows]
        if self.ragged_cell_counts is not None:
            self.ragged_cell_counts = self.ragged_cell_counts[rows]
        for index, cells in self.columns.items():
            self.columns[index] = cells[rows]

    def create_ragged_row_error(self, location: str, cell_count: int) -> UserError:
        reference = "the header has" if self.has_header else "the other rows have"
        return UserError(
            f"{location}: the row has {cell_count} cells, but {reference} {len(self.names)}; "
            f"text that contains the separator {self.delimiter!r} needs quotes"
        )

    def check_size(self, row_count: int) -> None:
        """Raise UserError if `row_count` is 0, or if that many rows exceed the limits."""
        if not row_count:
            raise UserError(f"{self.path} has a header ({format_names(self.names)}), but no rows under it")
        check_decoded_size(self.path, row_count, "rows")
        check_decoded_size(self.path, row_count * len(self.names), "cells")
        if row_count > MAX_ROW_COUNT or row_count * len(self.names) > MAX_CELL_COUNT:
            raise UserError(
                f"{self.path} is too large: the limits are {MAX_ROW_COUNT:,} rows "
                f"and {MAX_CELL_COUNT:,} cells"
            )
