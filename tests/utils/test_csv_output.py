import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from minidl.utils.csv_output import write_csv


@pytest.mark.parametrize("to_cell", [int, str])
@given(text=st.text(st.sampled_from('=+-@\r\n\t,"2a\udce9'), min_size=1, max_size=6))
def test_any_text_stays_one_cell_and_is_no_formula(tmp_path_factory, to_cell, text):
    path = tmp_path_factory.getbasetemp() / "cells.csv"
    write_csv(path, ["name", "n"], [[f"photo{text}", to_cell(1)], [text, to_cell(2)]], overwrite=True)
    with path.open(newline="") as file:
        rows = list(csv.reader(file))
    assert [row[1:] for row in rows] == [["n"], ["1"], ["2"]]
    assert not rows[2][0].lstrip().startswith(("=", "@"))
