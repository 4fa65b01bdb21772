"""Infers whether a column holds numbers, dates or categories, from its values alone."""

import re
from collections import Counter
from typing import Literal

import numpy as np

from minidl.formats.tables.conversion import ColumnConverter, sample_evenly
from minidl.formats.tables.parsing import CENSORING_SIGN, is_date, is_number, parse_date
from minidl.formats.tables.table import Cells

ColumnType = Literal["number", "date", "category"]

# A few invalid cells must not change a column's type, so that conversion reports them by line.
_MIN_VALID_FRACTION = 0.9
_DISTINCT_SAMPLE_SIZE = 5000
_MANY_DISTINCT_VALUES = 20
# Beside enough distinct values, a few distinct words are undeclared missing-value markers, however frequent.
_SEVERAL_DISTINCT_VALUES = 5
_MAX_FREQUENT_MARKER_COUNT = 2
_MAX_MINORITY_MARKER_COUNT = 10
_MIN_ZERO_PADDED_FRACTION = 0.2  # of cells; fewer make a code only if the width is fixed
_ZERO_PADDED = re.compile(r"0\d+")
_LONG_INTEGER = re.compile(r"\d{17,}")
_NUMBER_WITH_UNIT = re.compile(r"[+-]?[\d.,]*\d ?[^\d\s.,]{1,4}")
_YEAR_RANGE = (1900, 2100)
_UNIX_SECONDS_RANGE = (3e8, 4.2e9)  # 1979 to 2103
_UNIX_TICKS_PER_SECOND = (1, 1e3, 1e6, 1e9)


def infer_column_type(converter: ColumnConverter, index: int) -> ColumnType:
    """Return the type of the loaded column at `index`."""
    cells = converter.table.columns[index]
    sample = converter.sample_texts(index)
    native_values = cells.get_present_values()
    if cells.is_categorical or converter.is_wholly_missing(index) or _has_codes(sample, native_values):
        return "category"
    if not sample:
        return "date" if cells.is_date or _are_packed_dates(native_values) else "number"

    numeric_texts = _select_numeric_texts(sample, cells)
    if _is_mostly_valid(sample, numeric_texts, native_values, not cells.is_date):
        has_only_packed_dates = all(map(str.isdecimal, sample)) and _are_packed_dates(
            np.append(native_values, list(map(float, sample)))
        )
        return "date" if has_only_packed_dates else "number"
    other_texts = [text for text in sample if text not in numeric_texts]

    def is_date_text(text: str) -> bool:
        date_format = converter.date_format
        return is_date(text) or (date_format is not None and parse_date(text, date_format) is not None)

    date_texts = set()
    if any(map(is_date_text, sample_evenly(other_texts))):
        date_texts = set(filter(is_date_text, other_texts))
    return "date" if _is_mostly_valid(sample, date_texts, native_values, cells.is_date) else "category"


def find_time_range(low: float, high: float) -> tuple[float, float] | None:
    """Return the range of calendar years or of Unix timestamps that contains `low` to `high`, if any."""
    first_second, last_second = _UNIX_SECONDS_RANGE
    ranges = [(first_second * scale, last_second * scale) for scale in _UNIX_TICKS_PER_SECOND]
    if float(low).is_integer() and float(high).is_integer():
        ranges.append(_YEAR_RANGE)
    for start, end in ranges:
        if start <= low and high <= end:
            return start, end
    return None


def _has_codes(sample: Counter[str], native_values: np.ndarray) -> bool:
    """Return whether the column's digits are codes, which as numbers would lose zeros or last digits."""
    long_integers = [float(text) for text in sample if _LONG_INTEGER.fullmatch(text)]
    if long_integers and not find_time_range(min(long_integers), max(long_integers)):
        return True
    padded_texts = list(filter(_ZERO_PADDED.fullmatch, sample))
    padded_count = sum(sample[text] for text in padded_texts)
    if padded_count < 2:
        return False
    cell_count = sample.total() + len(native_values)
    width = len(padded_texts[0])
    same_width_count = sum(count for text, count in sample.items() if len(text) == width)
    same_width_count += int(np.count_nonzero(np.floor(np.log10(native_values.clip(1))) == width - 1))
    has_fixed_width = same_width_count >= _MIN_VALID_FRACTION * cell_count
    return has_fixed_width or padded_count >= _MIN_ZERO_PADDED_FRACTION * cell_count


def _are_packed_dates(values: np.ndarray) -> bool:
    """Return whether all of `values` are dates written as integers, such as 20241231."""
    if not _YEAR_RANGE[0] * 10_000 < values.min() < values.max() < _YEAR_RANGE[1] * 10_000:
        return False
    texts = (str(value).removesuffix(".0") for value in np.unique(values).tolist())
    return all(parse_date(text, "%Y%m%d") is not None for text in texts)


def _count_distinct(values: np.ndarray) -> int:
    return len(np.unique(values[:_DISTINCT_SAMPLE_SIZE]))


def _select_numeric_texts(sample: Counter[str], cells: Cells) -> set[str]:
    """Return the texts of `sample` that are evidence of a numeric column."""
    numeric_texts = set(filter(is_number, sample))
    censored_texts = set(filter(CENSORING_SIGN.search, numeric_texts))
    exact_count = len(numeric_texts - censored_texts) + _count_distinct(cells.get_present_values())
    if exact_count <= max(len(censored_texts), 2):  # <5 and >5 alone are two categories
        numeric_texts -= censored_texts
    # Measurements such as "12 kg" count as numbers, so that conversion rejects them by line.
    # "2024 Jan" has the same form.
    texts_with_units = set(filter(_NUMBER_WITH_UNIT.fullmatch, sample)) - numeric_texts
    min_count = max(_MANY_DISTINCT_VALUES, _MIN_VALID_FRACTION * (len(sample) + exact_count))
    if len(texts_with_units) > min_count and not all(map(is_date, sample_evenly(sorted(texts_with_units)))):
        numeric_texts |= texts_with_units
    return numeric_texts


def _is_mostly_valid(
    sample: Counter[str], valid_texts: set[str], native_values: np.ndarray, are_native_values_valid: bool
) -> bool:
    """Return whether the cells that are invalid for a type are few, or have few distinct texts."""
    valid_count = sum(sample[text] for text in valid_texts)
    distinct_valid_count = len(valid_texts)
    if are_native_values_valid:
        valid_count += len(native_values)
        distinct_valid_count += _count_distinct(native_values)
    valid_fraction = valid_count / (sample.total() + len(native_values))
    if valid_fraction >= _MIN_VALID_FRACTION:
        return True
    marker_count = len(sample) - len(valid_texts)
    if distinct_valid_count > _MANY_DISTINCT_VALUES and valid_fraction > 0.5:
        return marker_count <= _MAX_MINORITY_MARKER_COUNT
    return distinct_valid_count > _SEVERAL_DISTINCT_VALUES and marker_count <= _MAX_FREQUENT_MARKER_COUNT
