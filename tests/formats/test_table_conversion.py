"""Type inference and conversion of loaded columns."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minidl.errors import UserError
from minidl.formats.tables.conversion import ColumnConverter
from minidl.formats.tables.plain_numbers import read_plain_numbers
from minidl.formats.tables.reading import load_rows, open_table, read_numeric_columns
from minidl.formats.tables.type_inference import infer_column_type


@pytest.fixture
def load_column(tmp_path):
    """Return a function that gives the converter of a file whose column 0 has `cells`."""

    def load(cells, delimiter="\t", marks=None):
        path = tmp_path / "t.csv"
        path.write_text(f"v{delimiter}y\n" + "".join(f"{cell}{delimiter}a\n" for cell in cells))
        table = open_table(str(path), ["v", "y"])
        load_rows(table, [0, 1], marks=marks)
        return ColumnConverter(table)

    return load


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["08", *range(10, 900, 5)], "number"),
        (["08", *range(10, 99)], "number"),
        (["07", "08", "09", *range(10, 900, 5)], "number"),
        (["01234", "02139", *range(10_000, 90_000, 500)], "category"),
        ([f"{month:02}" for month in range(1, 13)], "category"),
        ([f"{year} Jan" for year in range(1980, 2020)], "date"),
        ([17 * 10**17 + index * 10**11 for index in range(30)], "number"),
        ([9 * 10**18 + index for index in range(30)], "category"),
        ([f"201410{day:02}T000000" for day in range(1, 30)], "date"),
        ([*range(20141001, 20141030), "NA"], "date"),
        (["<30", ">30", "NO"] * 10, "category"),
    ],
)
def test_column_type(load_column, cells, expected):
    assert infer_column_type(load_column(cells), 0) == expected


@pytest.mark.parametrize(
    ("cells", "delimiter", "expected"),
    [
        (["5.000", "980"], ",", [5, 980]),
        (["5.000", "980", "1.200.000"], "\t", [5000, 980, 1_200_000]),
        (["5.000", "980", "0.5"], "\t", [5, 980, 0.5]),
        (["5.000", "2,5"], ";", [5000, 2.5]),
    ],
)
def test_decimal_mark_is_inferred_from_evidence(load_column, cells, delimiter, expected):
    assert load_column(cells, delimiter).convert_numbers(0).tolist() == expected


@pytest.mark.parametrize(
    ("cells", "delimiter"), [(["5.000", "980"], "\t"), (["5.000"], "\t"), (["5,000"], ";")]
)
def test_ambiguous_decimal_mark_names_the_option(load_column, cells, delimiter):
    with pytest.raises(UserError, match=r"t\.csv:2: .*data\.decimal"):
        load_column(cells, delimiter).convert_numbers(0)


def test_other_rows_never_change_a_cell_that_the_stored_mark_decides(load_column):
    assert load_column(["1.250"], ";", {0: ","}).resolve_decimal_mark(0, ",") == ","
    assert load_column(["2.5"], ";", {0: ","}).resolve_decimal_mark(0, ",") == "."
    with pytest.raises(UserError, match=r"'1\.250'.*data\.decimal"):
        load_column(["1.250", "2.5"], ";", {0: ","}).resolve_decimal_mark(0, ",")


def test_file_from_another_locale_is_never_assumed_to_have_thousands_marks(load_column):
    assert load_column(["1.250"], ",").resolve_decimal_mark(0, ",", ";") == "."
    assert load_column(["1,250"], ";").resolve_decimal_mark(0, ".", ",") == ","
    assert load_column(["1.250", "2.5"], "\t").resolve_decimal_mark(0, ",", ";") == "."
    with pytest.raises(UserError, match=r"data\.decimal"):
        load_column(["1.250"], "\t").resolve_decimal_mark(0, ",", ";")


def test_other_rows_never_change_a_date_that_the_stored_format_decides(load_column):
    assert load_column(["01/02/2024"]).resolve_date_format(0, "%d/%m/%Y") == "%d/%m/%Y"
    assert load_column(["12/31/2024"]).resolve_date_format(0, "%d/%m/%Y") == "%m/%d/%Y"
    with pytest.raises(UserError, match=r"'01/02/2024'.*data\.date_format"):
        load_column(["01/02/2024", "12/31/2024"]).resolve_date_format(0, "%d/%m/%Y")


@pytest.mark.parametrize(
    "years", [range(1935, 2006, 5), range(1955, 1966), range(2021, 2025), range(1995, 2040)]
)
def test_two_digit_years_span_the_shortest_plausible_period(load_column, years):
    days = load_column([f"06/15/{year % 100:02}" for year in years]).convert_dates(0)
    assert days.tolist() == [np.datetime64(f"{year}-06-15").astype(int) for year in years]


def test_numeric_columns_of_a_file_and_of_a_data_frame(tmp_path):
    frame = pd.DataFrame({"a": [1.5, None, 3], "who": list("xyz"), "b": [4, 5, 6]})
    frame.to_csv(tmp_path / "t.csv", index=False)
    for source in (str(tmp_path / "t.csv"), frame):
        columns = read_numeric_columns(source, [])
        assert (columns.names, columns.other_names) == (["a", "b"], ["who"])
        np.testing.assert_array_equal(read_numeric_columns(source, ["B", "a"]).values, frame[["b", "a"]])


NUMBER_TEXTS = st.sampled_from(["0.5", "-0.25", "1.250", "980", "1e3", "+7", ".5", "3."])


@given(
    st.lists(st.tuples(NUMBER_TEXTS, NUMBER_TEXTS), min_size=1, max_size=6), st.sampled_from(["\n", "\r\n"])
)
def test_fast_path_agrees_with_the_general_reader(tmp_path, rows, line_end):
    path = tmp_path / "t.csv"
    path.write_bytes(line_end.join(map(",".join, [("a", "b"), *rows])).encode())
    assert read_plain_numbers(str(path), []) is not None
    fast, general = (read_numeric_columns(str(path), ["b", "a"], header) for header in (None, True))
    assert fast.values.tolist() == general.values.tolist() == [[float(b), float(a)] for a, b in rows]
