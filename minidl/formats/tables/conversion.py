"""Converts a table's columns to numbers and dates. Every container shares this one conversion.

A column has one format. The format stored in training decides an ambiguous cell. Where the other cells
contradict that format, conversion stops with an error, and never changes the ambiguous cell's value.
"""

import datetime
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minidl.diagnostics import report_warning
from minidl.errors import UserError
from minidl.formats.tables.parsing import (
    AMBIGUOUS_NUMBER,
    BOOLEAN_VALUES,
    CENSORING_SIGN,
    DATE_FORMATS,
    DATE_LIKE,
    NUMERIC_MISSING_MARKERS,
    POSIX_CENTURY_START,
    find_valid_marks,
    parse_date,
    parse_number,
    parse_numeric_markers,
)
from minidl.formats.tables.table import Cells, Table
from minidl.utils.names import normalize_text

_SAMPLED_TEXT_COUNT = 1000  # distinct texts that decide a column's type and format
_PROBED_TEXT_COUNT = 20  # texts on which every date format is tried
# So many distinct cells like 1.250, with no integer among them, have a fixed precision of three decimals.
_MIN_FIXED_PRECISION_COUNT = 5
_MAX_YEARS_AHEAD = 20  # as in Java's SimpleDateFormat
_MARK_BY_DELIMITER = {",": ".", ";": ","}
_MAX_QUOTED_LENGTH = 60


def is_same_locale(stored_mark: str, stored_delimiter: str | None, delimiter: str) -> bool:
    """Return whether a table with `delimiter` should have the training file's decimal mark `stored_mark`."""
    return (
        delimiter == ""
        or stored_delimiter in (None, delimiter)
        or _MARK_BY_DELIMITER.get(delimiter) == stored_mark
    )


def sample_evenly(items: Any, max_count: int = _PROBED_TEXT_COUNT) -> Any:
    """Return at most `max_count` of `items`, a list or an array, at equal intervals."""
    return items[:: len(items) // max_count + 1]


def center_century(days: np.ndarray) -> int:
    """Return the first of the 100 years that are centered on the dates `days` (days since 1970, or NaN)."""
    years = _extract_years(days)
    return int(years.min() + years.max()) // 2 - 49 if len(years) else POSIX_CENTURY_START


def _extract_years(days: np.ndarray) -> np.ndarray:
    """Return the distinct years of the dates `days`, in ascending order."""
    dates = np.floor(days[~np.isnan(days)]).astype(np.int64).astype("datetime64[D]")
    return np.unique(dates.astype("datetime64[Y]").astype(np.int64)) + 1970


@functools.lru_cache(16)
def _parse_missing_markers(markers: tuple[str, ...]) -> tuple[set[str], list[float]]:
    """Return the case-folded texts and the numbers that mean a missing value, given the user's `markers`."""
    keys = {*NUMERIC_MISSING_MARKERS, *(normalize_text(marker).casefold() for marker in markers)}
    return keys, parse_numeric_markers(markers)


class ColumnConverter:
    """Converts the loaded columns of `table`, which are given by index.

    `missing_markers` are additional texts that mean a missing value. `decimal_mark` and `date_format` are
    the user's options, which take precedence over stored formats.
    """

    def __init__(
        self,
        table: Table,
        missing_markers: Sequence[str] = (),
        decimal_mark: str | None = None,
        date_format: str | None = None,
    ) -> None:
        self.table = table
        self.decimal_mark = decimal_mark
        self.date_format = date_format
        self._missing_keys, self._missing_values = _parse_missing_markers(tuple(missing_markers))
        self._samples: dict[int, Counter[str]] = {}
        self._file_marks: set[str] = set()

    def is_missing(self, text: str) -> bool:
        return normalize_text(text).casefold() in self._missing_keys

    def sample_texts(self, index: int) -> Counter[str]:
        """Return a sample of the column's distinct non-missing texts, with the cells that each represents."""
        if index not in self._samples:
            cells = self.table.columns[index]
            counts = cells.count_texts()
            stride = len(cells.texts) // _SAMPLED_TEXT_COUNT + 1
            sample: Counter[str] = Counter()
            for code in range(0, len(cells.texts), stride):
                if not self.is_missing(cells.texts[code]):
                    sample[cells.texts[code]] += int(counts[code]) * stride
            self._samples[index] = sample
        return self._samples[index]

    def count_native_values(self, index: int) -> int:
        values = self.table.columns[index].values
        return 0 if values is None else int(np.count_nonzero(~np.isnan(values)))

    def is_wholly_missing(self, index: int) -> bool:
        return not self.count_native_values(index) and not self.sample_texts(index)

    def select_rows(self, rows: np.ndarray) -> None:
        """Discard all but `rows`, a boolean mask, from the table."""
        self.table.select_rows(rows)
        self._samples.clear()

    def describe_cell(self, index: int, text: str) -> str:
        """Return the location, column and content of the first cell with `text`, to start a message."""
        cells = self.table.columns[index]
        row = int(np.argmax(cells.codes == cells.texts.index(text)))
        location = self.table.format_location(row)
        return f"{location}: the column {self.table.names[index]!r} holds {text[:_MAX_QUOTED_LENGTH]!r}"

    # Numbers.

    def collect_file_marks(self, numeric_indices: Sequence[int]) -> None:
        """Let these columns decide the decimal mark of a column that shows none and has none stored."""
        self._file_marks = set()
        for index in numeric_indices:
            cells = self.table.columns[index]
            if cells.texts or cells.decimal_mark:
                self._file_marks.update(self._count_marks(index))

    def resolve_decimal_mark(
        self, index: int, stored_mark: str = "", stored_delimiter: str | None = None
    ) -> str:
        """Return the column's decimal mark, or "" if it has only integers. Raise UserError if in doubt.

        `stored_mark` and `stored_delimiter` are the training file's.
        """
        cells = self.table.columns[index]
        mark_counts = self._count_marks(index)
        shown_mark = mark_counts.most_common(1)[0][0] if mark_counts else ""
        ambiguous_text = next(filter(AMBIGUOUS_NUMBER.fullmatch, cells.texts), None)
        if ambiguous_text is None:
            known_mark = shown_mark or self.decimal_mark or stored_mark
            if known_mark or cells.values is None:
                return known_mark
            fractions, _ = np.modf(sample_evenly(cells.values, _SAMPLED_TEXT_COUNT))
            return "." if (np.abs(fractions) > 0).any() else ""
        expected_mark = stored_mark
        if stored_mark and not is_same_locale(stored_mark, stored_delimiter, self.table.delimiter):
            # The file may come from another locale, so no thousands mark is assumed.
            default_mark = _MARK_BY_DELIMITER.get(self.table.delimiter, stored_mark)
            expected_mark = default_mark if default_mark in ambiguous_text else ""
        expected_mark = self.decimal_mark or expected_mark
        marks = {shown_mark, expected_mark} - {""} or self._file_marks
        if len(marks) == 1:
            return next(iter(marks))
        if not marks and "." in ambiguous_text and self._implies_decimal_point(index):
            return "."
        raise UserError(
            f"{self.describe_cell(index, ambiguous_text)}, which may have decimals or thousands; "
            "set data.decimal to . or , to give the file's decimal mark"
        )

    def convert_numbers(self, index: int, decimal_mark: str | None = None) -> np.ndarray:
        """Return the column as (rows,) float64, with NaN for missing values.

        `decimal_mark` is a result of `resolve_decimal_mark`, which is called if it is None.
        """
        self._format_native_values(index, keeps_dates=False)
        if decimal_mark is None:
            decimal_mark = self.resolve_decimal_mark(index)
        mark = decimal_mark or "."

        def parse(text: str) -> float | None:
            value = parse_number(text, mark)
            return BOOLEAN_VALUES.get(text.casefold()) if value is None else value

        values = self._convert_cells(index, parse, "a number")
        for missing_value in self._missing_values:
            values[values == missing_value] = np.nan
        if not self.table.columns[index].texts:
            return values
        censored_text = next(filter(CENSORING_SIGN.search, self.sample_texts(index)), None)
        if censored_text:
            message = f"{self.describe_cell(index, censored_text)}; a censored value is read as its limit"
            report_warning("censored-value", message)
        return values

    def _count_marks(self, index: int) -> Counter[str]:
        """Return the number of sampled cells that are a number with only one decimal mark, by that mark."""
        mark_counts: Counter[str] = Counter()
        native_mark = self.table.columns[index].decimal_mark
        if native_mark:
            mark_counts[native_mark] = self.count_native_values(index)
        for text in self.sample_texts(index):
            if "." in text or "," in text:
                marks = find_valid_marks(text)
                if len(marks) == 1:
                    mark_counts[marks] += 1
        return mark_counts

    def _implies_decimal_point(self, index: int) -> bool:
        """Return whether 1.250 means 1.25 in this column, although no cell shows the decimal mark."""
        if self.table.delimiter in ("", ","):
            return True
        sample = self.sample_texts(index)
        if self.table.delimiter == ";" or self.count_native_values(index):
            return False
        return len(sample) >= _MIN_FIXED_PRECISION_COUNT and all("." in text for text in sample)

    # Dates.

    def resolve_date_format(self, index: int, stored_format: str = "") -> str:
        """Return the strptime format that fits most cells. Raise UserError if a cell is ambiguous."""
        self._format_native_values(index, keeps_dates=True)
        preferred_formats = list(filter(None, [self.date_format, stored_format]))
        formats = list(dict.fromkeys([*preferred_formats, *DATE_FORMATS]))
        texts = [text for text in self.sample_texts(index) if self.date_format or DATE_LIKE.search(text)]
        texts = [text for text in texts if parse_date(text, "") is None]  # ISO dates fit every format
        days_by_format = {}
        for candidate in formats:
            probed_days = (parse_date(text, candidate) for text in sample_evenly(texts))
            if candidate in preferred_formats or any(days is not None for days in probed_days):
                days_by_format[candidate] = [parse_date(text, candidate) for text in texts]
        if not days_by_format:
            return formats[0]
        failure_counts = {candidate: days.count(None) for candidate, days in days_by_format.items()}
        best_format = min(failure_counts, key=failure_counts.__getitem__)
        if best_format in preferred_formats:
            return best_format
        for other_format, other_days in days_by_format.items():
            is_tied = failure_counts[other_format] == failure_counts[best_format]
            if not is_tied and other_format not in preferred_formats:
                continue
            for text, best_day, other_day in zip(texts, days_by_format[best_format], other_days, strict=True):
                if best_day != other_day and (is_tied or other_day is not None):
                    raise UserError(
                        f"{self.describe_cell(index, text)}, a date that can be read two ways; "
                        f"set data.date_format to {best_format} or {other_format}"
                    )
        return best_format

    def infer_century_start(self, index: int, date_format: str) -> int:
        """Return the first of the 100 years in which to place the column's two-digit years.

        The years span as short a period as possible, whose middle is at most 20 years in the future.
        """
        if "%y" not in date_format:
            return POSIX_CENTURY_START
        days = [parse_date(text, date_format) for text in self.sample_texts(index)]
        years = _extract_years(np.array(days, float))
        if not len(years):
            return POSIX_CENTURY_START
        years_to_next = np.diff(years, append=years[0] + 100)
        widest = int(years_to_next.argmax())
        middle_year = int(years[widest]) - (100 - int(years_to_next[widest])) // 2
        latest_year = datetime.date.today().year + _MAX_YEARS_AHEAD
        return latest_year - (latest_year - middle_year) % 100 - 49

    def convert_dates(
        self, index: int, date_format: str | None = None, century_start: int | None = None
    ) -> np.ndarray:
        """Return the column as (rows,) float64 days since 1970, with NaN for missing values.

        `date_format` and `century_start` are inferred if they are None.
        """
        self._format_native_values(index, keeps_dates=True)
        pattern = date_format or self.resolve_date_format(index)
        first_year = century_start or self.infer_century_start(index, pattern)
        expected = f"a date in the format {pattern}"
        return self._convert_cells(index, lambda text: parse_date(text, pattern, first_year), expected)

    def _format_native_values(self, index: int, keeps_dates: bool) -> None:
        """Turn native values of the wrong type into text, which is then parsed (20241231) or rejected."""
        cells = self.table.columns[index]
        if cells.values is not None and cells.is_date != keeps_dates:
            codes, texts = cells.format_as_text()
            self.table.columns[index] = Cells(codes=codes, texts=texts)
            self._samples.pop(index, None)

    def _convert_cells(self, index: int, parse: Callable[[str], float | None], expected: str) -> np.ndarray:
        """Return the column's native values merged with its parsed texts. `expected` names the type."""
        cells = self.table.columns[index]
        if cells.values is not None and np.count_nonzero(np.isinf(cells.values)):
            location = self.table.format_location(int(np.isinf(cells.values).argmax()))
            name = self.table.names[index]
            raise UserError(f"{location}: the column {name!r} holds 'inf', which is not {expected}")
        if cells.codes is None:
            assert cells.values is not None
            return cells.values
        parsed_values = [np.nan if self.is_missing(text) else parse(text) for text in cells.texts]
        if None in parsed_values:
            is_invalid = np.array([value is None for value in [*parsed_values, np.nan]])
            invalid_text = cells.get_text(int(is_invalid[cells.codes].argmax()))
            raise UserError(
                f"{self.describe_cell(index, invalid_text)}, which is not {expected}. Fix the cell, or list "
                "the text under data.missing, or the column under data.categorical or data.exclude"
            )
        values = np.array([*parsed_values, np.nan])[cells.codes]
        if cells.values is None:
            return values
        return np.where(cells.codes < 0, cells.values, values)
