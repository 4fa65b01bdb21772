"""Every container and dialect gives the same cells."""

import csv
import datetime
import gzip
import io
import zipfile

import duckdb
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minidl import kernels
from minidl.errors import UserError
from minidl.formats.tables import delimited
from minidl.formats.tables.conversion import ColumnConverter
from minidl.formats.tables.data_frames import create_memory_table
from minidl.formats.tables.duckdb_reader import open_connection
from minidl.formats.tables.reading import load_rows, open_table
from minidl.formats.tables.table import ReadOptions
from minidl.formats.tables.type_inference import infer_column_type

NAMES = ["size", "day", "town"]
DAYS = [datetime.date(2024, 1, 1) + datetime.timedelta(index) for index in range(30)]
ROWS = [
    [None if index == 3 else index / 4, day, ("Zürich", "Besançon")[index % 2]]
    for index, day in enumerate(DAYS)
]


@pytest.fixture(params=["csv module", "duckdb"])
def text_parser(request, monkeypatch):
    """Run a test with each of the two parsers of delimited text."""
    if request.param == "duckdb":
        monkeypatch.setattr(delimited, "SMALL_FILE_LENGTH", 0)


def format_csv(rows, **dialect):
    output = io.StringIO()
    csv.writer(output, lineterminator="\n", **dialect).writerows(rows)
    return output.getvalue()


def load_all(table, text_indices=()):
    load_rows(table, range(len(table.names)), text_indices)
    return table


def read_table(path, content=None, expected_names=("town",), **options):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_all(open_table(str(path), expected_names, ReadOptions(**options)))


def get_texts(table, index):
    codes, texts = table.columns[index].format_as_text()
    return [texts[code] for code in codes]


def assert_has_rows(table):
    converter = ColumnConverter(table)
    assert [infer_column_type(converter, index) for index in range(3)] == ["number", "date", "category"]
    np.testing.assert_array_equal(converter.convert_numbers(0), np.array([row[0] for row in ROWS], float))
    assert converter.convert_dates(1).tolist() == [(day - datetime.date(1970, 1, 1)).days for day in DAYS]
    assert get_texts(table, 2) == [row[2] for row in ROWS]


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def write_ods(path, rows_xml):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        table_xml = f'<table:table table:name="S">{rows_xml}</table:table>'
        archive.writestr("content.xml", f"<office:document-content>{table_xml}</office:document-content>")
    return path


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_encodings_and_compression(tmp_path, text_parser, encoding, compress):
    content = format_csv([NAMES, *ROWS]).replace("\n", "\r\n").encode(encoding)
    assert_has_rows(read_table(tmp_path / "t.csv", compress(content)))


@pytest.mark.parametrize("has_header", [True, False])
@pytest.mark.parametrize("delimiter", [",", ";", "\t", "|", " ", "   ", ", "])
def test_delimiters_with_and_without_a_header(tmp_path, text_parser, delimiter, has_header):
    rows = [NAMES, *ROWS] if has_header else ROWS
    lines = [delimiter.join(map(str, row)).replace("None", "NA") for row in rows]
    table = read_table(tmp_path / "t.txt", "\n".join(lines), ["town" if has_header else "3"])
    assert table.names == (NAMES if has_header else ["1", "2", "3"])
    assert table.line_numbers.tolist() == list(range(1 + has_header, 31 + has_header))
    assert_has_rows(table)


@pytest.mark.parametrize(
    ("first_line", "other_line", "expected_names", "has_header"),
    [
        ("0,1,2", "0.5,7,1", ["2"], True),
        ("land,2019,2020", "Chad,5,7", ["2020"], True),
        ("0,1,kind", "0.5,7,oak", [], True),
        ("0.3,2,oak", "0.5,7,oak", ["oak"], False),
        ("p,x,s", "p,x,y", ["1"], False),
        ("cap,gill,stalk", "p,x,y", [], True),
        ("cap,y", "x,y", ["y"], True),
        (",,4,5", "1,7,3,9", ["4"], False),
        ("5,7,1", "5,3,1", ["3"], False),
    ],
)
def test_header_is_inferred_or_given(tmp_path, first_line, other_line, expected_names, has_header):
    content = first_line + f"\n{other_line}" * 20
    assert read_table(tmp_path / "t.csv", content, expected_names).row_count == 21 - has_header
    overridden = read_table(tmp_path / "t.csv", content, expected_names, header=not has_header)
    assert overridden.row_count == 20 + has_header


def test_header_is_found_up_to_the_limit_which_the_error_names(tmp_path):
    content = format_csv([NAMES, *ROWS])
    assert_has_rows(read_table(tmp_path / "t.csv", "a note\n" * 99 + content))
    (tmp_path / "t.csv").write_text("a note\n" * 100 + content, "utf-8")
    with pytest.raises(UserError, match="limit of the first 100 rows"):
        open_table(str(tmp_path / "t.csv"), ["town"]).find_column("town")


def test_r_row_names_have_no_header_cell(tmp_path, text_parser):
    table = read_table(tmp_path / "t.txt", '"size" "town"\n"1" 2.5 "New York"\n"2" 3.5 "Bonn"\n')
    assert get_texts(table, table.find_column("town")) == ["New York", "Bonn"]


def test_every_container_gives_the_same_rows(tmp_path):
    frame = pd.DataFrame(ROWS, columns=NAMES)
    (tmp_path / "t.csv").write_text(format_csv([NAMES, *ROWS]), "utf-8")
    duckdb.sql(f"COPY (FROM '{tmp_path}/t.csv') TO '{tmp_path}/t.parquet'")
    assert_has_rows(read_table(tmp_path / "t.parquet"))
    frame.to_json(tmp_path / "t.jsonl.gz", orient="records", lines=True, date_format="iso")
    assert_has_rows(read_table(tmp_path / "t.jsonl.gz"))
    sheet = read_table(
        write_workbook(tmp_path / "t.xlsx", S=[["Towns"], [], NAMES, *ROWS, ["Total", None, None]])
    )
    assert_has_rows(sheet)
    assert sheet.line_numbers[0] == 4
    zoned = frame.assign(day=pd.to_datetime(frame.day).dt.tz_localize("Asia/Tokyo")).convert_dtypes()
    frames = [frame, zoned, pl.from_pandas(zoned), pa.Table.from_pandas(zoned)]
    for data in (*frames, frame.to_dict("list"), frame.to_dict("records")):
        assert_has_rows(load_all(create_memory_table(data, NAMES)))


@pytest.mark.parametrize("time_zone", ["Asia/Tokyo", "America/New_York", "-03:30", "UTC"])
def test_parquet_gives_the_values_of_the_saved_data_frame(tmp_path, time_zone):
    frame = pd.DataFrame(
        {
            "time": pd.to_datetime(["2024-01-01 06:00", "2024-07-01 06:00"]).tz_localize(time_zone),
            "month": pd.PeriodIndex(["1970-02", None], freq="M"),
            "duration": pd.to_timedelta([90, None], "min"),
            "flag": [True, False],
            "code": pd.Categorical([7, 9]),
        },
        index=[5, 2],
    )
    frame.to_parquet(tmp_path / "t.parquet")
    for table in (read_table(tmp_path / "t.parquet"), load_all(create_memory_table(frame, []))):
        converter = ColumnConverter(table)
        assert table.names == list(frame.columns)
        assert converter.convert_dates(0).tolist() == [19723.25, 19905.25]
        np.testing.assert_array_equal(converter.convert_dates(1), [31, np.nan])
        np.testing.assert_array_equal(converter.convert_numbers(2), [1.5, np.nan])
        assert get_texts(table, 3) == ["True", "False"]
        assert infer_column_type(converter, 4) == "category"


@pytest.mark.parametrize("index_name", [None, "day"])
def test_datetime_index_is_a_column(tmp_path, index_name):
    frame = pd.DataFrame({"size": [1, 2]}, pd.date_range("1970-01-02", periods=2, name=index_name))
    frame.to_parquet(tmp_path / "t.parquet")
    for table in (read_table(tmp_path / "t.parquet"), load_all(create_memory_table(frame, []))):
        assert table.names == ["size", index_name or "index"]
        assert ColumnConverter(table).convert_dates(1).tolist() == [1, 2]


def test_json_lines_keep_line_numbers_and_name_an_invalid_line(tmp_path):
    table = read_table(
        tmp_path / "t.jsonl", '{"town": "a", "tags": ["x", "y"]}\n\n{"size": 2, "town": null}\n'
    )
    assert table.line_numbers.tolist() == [1, 3]
    assert [get_texts(table, index) for index in range(3)] == [["a", ""], ["x;y", ""], ["", "2"]]
    for line in ('{"town": ', "[1]"):
        with pytest.raises(UserError, match=r"t\.jsonl:2: "):
            read_table(tmp_path / "t.jsonl", f'{{"town": "a"}}\n{line}\n')


def test_sheet_is_selected_by_its_columns_or_by_the_option(tmp_path):
    path = write_workbook(tmp_path / "t.xlsx", Notes=[["Read me"], ["first"]], Data=[NAMES, *ROWS])
    assert_has_rows(read_table(path))
    write_workbook(path, Old=[NAMES, [1, 2, "a"]], New=[NAMES, *ROWS])
    with pytest.raises(UserError, match=r"sheets 'Old', 'New'; choose one with data\.sheet"):
        read_table(path)
    for sheet in ("new", "2"):
        assert_has_rows(read_table(path, sheet=sheet))


def test_merged_cells_are_filled(tmp_path):
    frame = pd.DataFrame({"town": list("aaabb"), "floor": [1, 2, 3, 1, 2], "size": 7}).set_index(
        ["town", "floor"]
    )
    frame.to_excel(tmp_path / "t.xlsx", startrow=2, startcol=1)
    assert get_texts(read_table(tmp_path / "t.xlsx"), 0) == list("aaabb")


def test_merged_cells_of_an_ods_file_are_filled(tmp_path):
    cell = '<table:table-cell office:value-type="string" office:string-value="{}" {}/>'
    rows = [
        cell.format("town", "") + cell.format("size", ""),
        cell.format("a", 'table:number-rows-spanned="2"') + cell.format("S", ""),
        "<table:covered-table-cell/>" + cell.format("M", ""),
    ]
    path = write_ods(tmp_path / "t.ods", "".join(f"<table:table-row>{row}</table:table-row>" for row in rows))
    assert get_texts(read_table(path), 0) == ["a", "a"]


def test_spreadsheet_error_is_not_a_missing_value(tmp_path):
    table = read_table(write_workbook(tmp_path / "t.xlsx", S=[NAMES, *ROWS, ["#DIV/0!", DAYS[0], "a"]]))
    with pytest.raises(UserError, match=r"t\.xlsx:32: .*'#DIV/0!'"):
        ColumnConverter(table).convert_numbers(0)


@pytest.mark.parametrize("name", ["[a]'*", "b\\x[1]", "caf\udce9", "link/../a"])
@pytest.mark.posix
def test_path_names_exactly_one_file(tmp_path, monkeypatch, text_parser, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "b/inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to("b/inner")
    for path, size in (("a", 1), ("b/x[1]", 1), (name, 2)):
        (tmp_path / f"{path}.parquet").write_bytes(pd.DataFrame({"size": [size]}).to_parquet())
        (tmp_path / f"{path}.csv").write_text(f"size,town\n{size},a\n")
    files_before = set(tmp_path.rglob("*"))
    for suffix in (".parquet", ".csv"):
        assert get_texts(read_table(name + suffix), 0) == ["2"]
    assert set(tmp_path.rglob("*")) == files_before


@pytest.mark.parametrize("thread_count", [1, 2])
def test_duckdb_uses_the_configured_thread_count(thread_count):
    with kernels.override_settings(None, thread_count), open_connection() as connection:
        assert connection.sql("SELECT current_setting('threads')").fetchall() == [(thread_count,)]


def test_small_files_that_expand_past_the_limits_are_rejected(tmp_path):
    with pytest.raises(UserError, match="over 200 times its size"):
        read_table(tmp_path / "t.csv.gz", gzip.compress(b"1,2\n" * 2**20) * 500)
    with zipfile.ZipFile(tmp_path / "t.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", b" " * 70_000_000)
    with pytest.raises(UserError, match="over 200 times its size"):
        read_table(tmp_path / "t.xlsx")
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = "town"
    workbook.active["XFD1048576"] = 1
    workbook.save(tmp_path / "t.xlsx")
    with pytest.raises(UserError, match="column 16,384 and row 1,048,576"):
        read_table(tmp_path / "t.xlsx")
    with pytest.raises(UserError, match="10,001 columns"):
        read_table(tmp_path / "t.csv", "a," * 10_000 + "town\n" + "1," * 10_000 + "1\n")


def test_ods_limit_counts_repeated_cells_only_before_a_filled_one(tmp_path):
    cell = '<table:table-cell office:value-type="string" office:string-value="{}"/>'
    padding = '<table:table-cell table:number-columns-repeated="16000"/>'
    rows = "".join(
        f"<table:table-row>{cell.format(text)}{padding}</table:table-row>" for text in ("town", "a")
    )
    rows += f'<table:table-row table:number-rows-repeated="1000000">{padding}</table:table-row>'
    assert get_texts(read_table(write_ods(tmp_path / "t.ods", rows)), 0) == ["a"]
    far_row = f"<table:table-row>{padding}{cell.format('far')}</table:table-row>"
    with pytest.raises(UserError, match="column 16,001 and row 1,000,003; the limit"):
        read_table(write_ods(tmp_path / "t.ods", rows + far_row))


@pytest.mark.parametrize("name", ["t.csv.gz", "t.parquet", "t.xlsx"])
def test_truncated_file_is_named(tmp_path, name):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(format_csv([NAMES, *ROWS]).encode()))
    duckdb.sql(f"COPY (FROM range(99)) TO '{tmp_path}/t.parquet'")
    write_workbook(tmp_path / "t.xlsx", S=ROWS)
    with pytest.raises(UserError, match=f"cannot read .*{name}"):
        read_table(tmp_path / name, (tmp_path / name).read_bytes()[:-40])


def test_quotes_may_be_escaped_with_backslashes(tmp_path, text_parser):
    path = tmp_path / "t.csv"
    assert get_texts(read_table(path, 'town,n\n"a \\"b\\", c",1\n"d",2\n'), 0) == ['a "b", c', "d"]
    assert get_texts(read_table(path, 'town,n\n"c:\\",1\n"a ""b""",2\n'), 0) == ["c:\\", 'a "b"']


@pytest.mark.parametrize("texts", [['"a', "b", 'c"'], ['"a', "b", "c"], ['"Hi" she said', 'a 5" disk', "c"]])
def test_quotes_in_an_unquoted_tsv_file_are_literal(tmp_path, text_parser, texts):
    content = "town\tn\n" + "".join(f"{text}\t1\n" for text in texts)
    assert get_texts(read_table(tmp_path / "t.tsv", content), 0) == texts


def test_quoted_line_breaks_join_lines_unless_quoting_is_off(tmp_path, text_parser, diagnostics):
    assert get_texts(read_table(tmp_path / "t.tsv", 'town\tn\n"a\nb"\t1\nc\t2\n'), 0) == ["a\nb", "c"]
    assert not diagnostics
    content = 'town,n\n"a,1\nb,2\nc",3\nd,4\n'
    assert read_table(tmp_path / "t.csv", content).row_count == 2
    assert [diagnostic.code for diagnostic in diagnostics] == ["lines-joined"]
    assert get_texts(read_table(tmp_path / "t.csv", quoting=False), 0) == ['"a', "b", 'c"', "d"]


@pytest.mark.parametrize("row_count", [300, 100_000])
@pytest.mark.parametrize(
    ("row", "message"),
    [("1", "has 1 cells"), ("1,a,b", "has 3 cells"), ("1,a,b,c,d,e", "has 6 cells"), ('1,"a', "quotes")],
)
def test_invalid_row_is_located_past_empty_lines_and_line_breaks(tmp_path, row_count, row, message):
    content = 'Title\nn,town\n1,"a\n\nb"\n\n' + "2,c\n" * row_count + f"{row}\n3,d\n"
    with pytest.raises(UserError, match=rf"t\.csv:{row_count + 7}: .*{message}"):
        read_table(tmp_path / "t.csv", content)


def test_late_cells_may_be_formatted_unlike_the_first(tmp_path, text_parser):
    table = read_table(tmp_path / "t.csv", "n;m;town\n" + "1;0,5;a\n" * 300 + "1.250;1.000,5;a\nn/a;-2;a\n")
    converter = ColumnConverter(table)
    converter.collect_file_marks([0, 1])
    np.testing.assert_array_equal(converter.convert_numbers(0)[-3:], [1, 1250, np.nan])
    assert converter.convert_numbers(1)[-3:].tolist() == [0.5, 1000.5, -2]


def test_underscore_is_not_a_thousands_separator(tmp_path, text_parser):
    table = read_table(tmp_path / "t.csv", "n,town\n" + "1,a\n" * 300 + "12_34,a\n")
    with pytest.raises(UserError, match=r"t\.csv:302: .*'12_34'"):
        ColumnConverter(table).convert_numbers(0)


@settings(max_examples=50)
@given(st.lists(st.lists(st.text('ab1 ,;"\né', max_size=5), min_size=2, max_size=2), min_size=1, max_size=8))
def test_cells_and_lines_match_what_the_csv_module_wrote(tmp_path, text_parser, cells):
    rows = [["town", "a", "b"], *([index, *row] for index, row in enumerate(cells))]
    (tmp_path / "t.csv").write_text(format_csv(rows), "utf-8")
    options = ReadOptions(encoding="utf-8", quoting=True)
    table = load_all(open_table(str(tmp_path / "t.csv"), ["town", "b"], options), range(3))
    for index in (1, 2):
        assert [text.split() for text in get_texts(table, index)] == [row[index].split() for row in rows[1:]]
    expected_lines = [format_csv(rows[:count]).count("\n") + 1 for count in range(1, len(rows))]
    assert table.line_numbers.tolist() == expected_lines
