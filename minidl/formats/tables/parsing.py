"""Parses one text as a number or a date. The result depends only on the text and the given format."""

import array
import contextlib
import datetime
import functools
import math
import re
from collections.abc import Iterable

from minidl.utils.names import normalize_text

MISSING_MARKERS = ("", "na", "n/a", "nan", "null", "none", "?", "-", "--", ".", "#n/a", "<na>", "nat", "\\n")
"""In lower case."""
NUMERIC_MISSING_MARKERS = frozenset(
    (*MISSING_MARKERS, "nd", "n.d.", "n.a.", "bdl", "<lod", "<loq", "missing", "..", "\u2013", "\u2014")
)
"""The markers among numbers and dates. The additional ones may be real categories."""
BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}
CENSORING_SIGN = re.compile(r"^([<>]=?|[≤≥~]) ?|(?<=\d)\+$")
"""As in <0.5 and 65+."""
AMBIGUOUS_NUMBER = re.compile(r"[^\d.,]*[1-9]\d{0,2}[.,]\d{3}(\D*|[eE][+-]?\d+)")
"""A number whose only mark may separate decimals or thousands, such as 1.250."""
POSIX_CENTURY_START = 1969
"""The earliest year that strptime gives for two digits."""

_SECONDS_PER_DAY = 86_400
_EPOCH = datetime.datetime(1970, 1, 1)
_MAX_DATE_LENGTH = 60

_PLAIN_NUMBERS = {mark: re.compile(rf"-?[0-9]{{1,18}}([{mark}][0-9]+)?") for mark in ".,"}
_FORMATTED_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(([1-9]\d{{0,2}}([{thousands_mark} '\u2019]\d{{3}})+|[1-9]\d?(,\d\d)+,\d{{3}}|\d+)"
        rf"([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?%?"
    )
    for mark, thousands_mark in (".,", ",.")
}
_CURRENCY = re.compile(r" ?((R|US|[AC])?\$|[¢-¥\u20a0-\u20bf]|\b(USD|EUR|GBP|CHF)\b) ?| (?=%)")
_ACCOUNTING_NEGATIVE = re.compile(r"\(([^+-]+)\)|([^+-]+)-")
_TIME = r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:\.\d+)?))? ?(?P<meridiem>[ap]m)?"
_TIME_OR_DURATION = re.compile(rf"((?P<days>-?\d+) days?,? \+?)?{_TIME}|(?P<whole_days>-?\d+) days", re.I)
_TRAILING_TIME = re.compile(rf"[ T,]+{_TIME}(?: ?(?:Z|UTC|GMT|[+-]\d\d:?\d\d))?$", re.I)
_WEEKDAY_OR_ORDINAL = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? |(?<=\d)(st|nd|rd|th)\b", re.I)
_QUARTERS = (
    re.compile(r"(?P<year>\d{4})[ -]?Q(?P<quarter>[1-4])"),
    re.compile(r"Q(?P<quarter>[1-4])[ -](?P<year>\d{4})"),
)
_ISO_PREFIX = re.compile(r"\d{4}-|\d{8}T\d")
_ISO_INTERVAL_END = re.compile(r"(?<=-\d\d)/\d{4}-\d\d-\d\d$")
DATE_LIKE = re.compile(r"\d{4}\W?\w|\w\W+\d{4}|\d\W+\w+\W+\d|^[A-Za-z]{3}-\d\d$")
"""A quick necessary condition for a date."""


def _list_date_formats() -> list[str]:
    """Return the strptime formats that are tried on a column of dates."""
    formats: list[str] = []
    for separator in "-/.":
        formats.append(separator.join(["%Y", "%m", "%d"]))
    for separator in "/.-":
        for fields in ("%d %m %Y", "%d %m %y", "%m %d %Y", "%m %d %y"):
            formats.append(fields.replace(" ", separator))
    with_month_name = ["%d %b %Y", "%b %d, %Y", "%b %d %Y", "%d-%b-%Y", "%b %Y", "%b-%Y", "%Y %b", "%Y-%b"]
    formats += with_month_name
    formats += [date_format.replace("%b", "%B") for date_format in with_month_name]
    formats += ["%d-%b-%y", "%d %b %y", "%d%b%Y", "%b-%y", "%Y-%m", "%Y/%m", "%m/%Y", "%m-%Y", "%YM%m"]
    formats += ["%Y%m%d", "%Y年%m月%d日", "%Y年%m月", "%Y년 %m월 %d일", "%Y. %m. %d."]
    return formats


DATE_FORMATS = _list_date_formats()


def parse_number(text: str, decimal_mark: str) -> float | None:
    """Return the value of `text`, or None if it is not a finite number with `decimal_mark`.

    Thousands separators, a currency and a percent sign are allowed. A time or a duration is in hours.
    """
    if _PLAIN_NUMBERS[decimal_mark].fullmatch(text):
        return float(text.replace(",", "."))
    text = CENSORING_SIGN.sub("", normalize_text(text))
    text = _CURRENCY.sub("", text).replace("\u2212", "-")
    if negative := _ACCOUNTING_NEGATIVE.fullmatch(text):
        text = "-" + (negative[1] or negative[2])
    if not _FORMATTED_NUMBERS[decimal_mark].fullmatch(text) or text.count(decimal_mark) > 1:
        return _parse_hours(text)
    value = float(re.sub(rf"[^\deE+{decimal_mark}-]", "", text).replace(",", "."))
    if not math.isfinite(value):
        return None
    return value / 100 if text.endswith("%") else value


def find_valid_marks(text: str) -> str:
    """Return the decimal marks with which `text` is a number: "", ".", "," or ".,"."""
    return "".join(mark for mark in ".," if parse_number(text, mark) is not None)


def is_number(text: str) -> bool:
    return parse_number(text, ".") is not None or parse_number(text, ",") is not None


def parse_numeric_markers(markers: Iterable[str]) -> list[float]:
    """Return the values of the missing-value `markers` that are numbers, also as rounded to float32."""
    values = []
    for marker in filter(is_number, markers):
        values.append(parse_number(marker, find_valid_marks(marker)[0]) or 0.0)
    return sorted({*values, *array.array("f", values)})


def _parse_hours(text: str) -> float | None:
    """Return a time of day, such as 9:30 pm, or a duration, such as 2 days 01:30:00, in hours."""
    match = _TIME_OR_DURATION.fullmatch(text)
    if not match:
        return None
    if match["whole_days"]:
        return 24.0 * int(match["whole_days"])
    return (int(match["days"] or 0) * _SECONDS_PER_DAY + _count_seconds(match)) / 3600


def _count_seconds(time_match: re.Match[str]) -> float:
    """Return the seconds since midnight for a match that has the groups of `_TIME`."""
    hour = int(time_match["hour"])
    if time_match["meridiem"]:
        hour %= 12
        if time_match["meridiem"].lower() == "pm":
            hour += 12
    return 3600 * hour + 60 * int(time_match["minute"]) + float(time_match["second"] or 0)


def parse_date(text: str, date_format: str, century_start: int = POSIX_CENTURY_START) -> float | None:
    """Return `text` as days since 1970-01-01, or None if it matches neither `date_format` nor ISO 8601.

    A time of day is the fraction. It is the local time as written, whatever zone follows it.
    A two-digit year lies within the 100 years from `century_start`.
    """
    text = _expand_quarter(normalize_text(text).replace("Sept ", "Sep "))
    if date_format == "%Y%m%d" and text.isdecimal() and len(text) != len("YYYYMMDD"):
        return None
    if _ISO_PREFIX.match(text) and not date_format.startswith("%Y-%d"):
        with contextlib.suppress(ValueError):
            return _count_days(datetime.datetime.fromisoformat(_ISO_INTERVAL_END.sub("", text)))
    seconds = 0.0
    format_has_time = "%H" in date_format or "%I" in date_format
    time_match = None if format_has_time else _TRAILING_TIME.search(text)
    if time_match:
        seconds = _count_seconds(time_match)
        text = text[: time_match.start()]
    if "%a" not in date_format.lower():
        text = _WEEKDAY_OR_ORDINAL.sub("", text)
    days = _parse_with_format(text, date_format, century_start)
    return None if days is None else days + seconds / _SECONDS_PER_DAY


def is_date(text: str) -> bool:
    """Return whether `text` is a date in any of DATE_FORMATS."""
    if len(text) >= _MAX_DATE_LENGTH or not DATE_LIKE.search(text):
        return False
    return any(parse_date(text, date_format) is not None for date_format in DATE_FORMATS)


def _expand_quarter(text: str) -> str:
    """Return a quarter, such as 2024Q4, as the ISO date of its first day, and other `text` unchanged."""
    for pattern in _QUARTERS:
        if match := pattern.fullmatch(text):
            return f"{match['year']}-{3 * int(match['quarter']) - 2:02}-01"
    return text


@functools.lru_cache(2**16)
def _parse_with_format(text: str, date_format: str, century_start: int) -> float | None:
    """Return the date `text` in days, or None. A two-digit year is in the 100 from `century_start`."""
    try:
        timestamp = datetime.datetime.strptime(text, date_format)
        if "%y" in date_format:
            timestamp = timestamp.replace(year=century_start + (timestamp.year - century_start) % 100)
    except ValueError, re.error:
        return None
    return _count_days(timestamp)


def _count_days(timestamp: datetime.datetime) -> float:
    return (timestamp.replace(tzinfo=None) - _EPOCH).total_seconds() / _SECONDS_PER_DAY
