import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minidl.formats.tables.parsing import AMBIGUOUS_NUMBER, is_date, parse_date, parse_number


@given(st.floats(-1e12, 1e12))
def test_numbers_round_trip_with_either_decimal_mark(value):
    text = f"{value:,}"
    assert parse_number(text, ".") == value
    assert parse_number(text.translate(str.maketrans(",.", ".,")), ",") == value


@given(st.from_regex(r"[-$(]?[0-9]{1,4}([.,][0-9]{2,4}){1,2}[%)]?", fullmatch=True))
def test_every_text_with_two_values_is_recognized_as_ambiguous(text):
    values = {parse_number(text, mark) for mark in ".,"}
    assert len(values - {None}) < 2 or AMBIGUOUS_NUMBER.fullmatch(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(1,200.5)", -1200.5),
        ("3-", -3),
        ("₹1,23,456", 123456),
        ("<0.5", 0.5),
        ("65+", 65),
        ("1:30 pm", 13.5),
        ("2 days 01:30:00", 49.5),
        ("-1 days +23:00:00", -1),
        ("12_34", None),
    ],
)
def test_formatted_numbers(text, expected):
    assert parse_number(text, ".") == expected


def test_dates_are_distinguished_from_similar_texts():
    dates = [
        "1949-01",
        "Jan 1949",
        "1949Q1",
        "Mon, 3rd Jan 1949",
        "1949年1月3日",
        "01/1949",
        "19490103T000000",
    ]
    assert all(map(is_date, dates))
    assert not any(map(is_date, ["1949", "1949-50", "A-12", "1.2.3", "10-20"]))


@pytest.mark.parametrize(
    ("text", "date_format"),
    [("19550615T120000", ""), ("1955-06-15 12:00:00+09:00", ""), ("06/15/55 12:00", "%m/%d/%y")],
)
def test_date_is_local_days_since_1970(text, date_format):
    expected = (datetime.date(1955, 6, 15) - datetime.date(1970, 1, 1)).days + 0.5
    assert parse_date(text, date_format, century_start=1930) == expected
