import csv
import datetime
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.datasets import get_all_samples, load_test_data

from minidl.errors import UserError

HEADER = ["weight", "town", "seen", "kind"]
TOWNS = ["Århus", "NA", "Bonn, Rhein"]
ROWS = [
    [f"{1000 + 37.25 * index}", TOWNS[index % 3], f"2024-01-{index + 2:02}", ["cat", "dog"][index % 2]]
    for index in range(24)
]


def format_csv(rows=ROWS, header=HEADER, **dialect):
    output = io.StringIO()
    csv.writer(output, lineterminator="\n", **dialect).writerows([header, *rows])
    return output.getvalue()


def change_cells(column, change, only_row=None):
    """Return ROWS with `change` applied to the cells of one column, in all rows or in `only_row`."""
    rows = [list(row) for row in ROWS]
    for row in rows if only_row is None else [rows[only_row]]:
        row[column] = change(row[column])
    return rows


def format_with_dates(date_format, row_count=None):
    rows = change_cells(2, lambda cell: datetime.date.fromisoformat(cell).strftime(date_format))
    return format_csv(rows[:row_count])


def load_table(tmp_path, content, output_size=2, **options):
    (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    data = {"type": "table", "path": tmp_path / "t.csv", "target": "kind", "validation": 0, **options}
    return load_test_data(data, (12,), (output_size,), "mse" if output_size == 1 else "cross_entropy")


def load_columns(tmp_path, columns, **options):
    """Load a regression table that has `columns`, a dict with the target "y"."""
    content = format_csv(zip(*columns.values(), strict=True), list(columns))
    return load_table(tmp_path, content, 1, **{"target": "y", **options})


def get_raw_rows(data):
    return data.train.samples.inputs["x"]


def get_columns(data):
    return {column.name: column for column in data.pipeline.encoders["x"].table}


CLEAN = format_csv()
DATE_FORMATS = ("%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%Y%m%d", "%d %b %Y", "%B %d, %Y", "%Y/%m/%d 12:00 AM")
EQUIVALENT_FILES = {
    "decimal commas": format_csv(change_cells(0, lambda cell: cell.replace(".", ",")), delimiter=";"),
    "thousands": format_csv(change_cells(0, lambda cell: f"${float(cell):,}")),
    "tabs": format_csv(delimiter="\t"),
    "pipes, all quoted": format_csv(delimiter="|", quoting=csv.QUOTE_ALL),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "concatenated files": format_csv(ROWS[:9]) + format_csv(ROWS[9:]),
    "UTF-16": CLEAN.encode("utf-16"),
    "cp1252": CLEAN.encode("cp1252"),
    "row of units": format_csv([["kg", "", "", ""], *ROWS]),
    "title": "Animals, 2024\n\nTarget,kind\n" + CLEAN,
    "separator line": "sep=,\n" + CLEAN,
    "column groups": "Size,,Record,\n" + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n-,-,-,-\n,,,\n  \n", 3),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "total and footnote": CLEAN + "Total,,,\nSource: a survey\n",
    "spaces and upper case": format_csv(
        change_cells(1, lambda cell: f" {cell.upper()} ", 0), ["Weight ", "town", "seen", "KIND"]
    ),
    "decomposed accent": CLEAN.replace("Å", "A\u030a", 1),
    "class in upper case": format_csv(change_cells(3, str.upper, 5)),
    "compact ISO dates": format_with_dates("%Y%m%dT000000"),
    **{date_format: format_with_dates(date_format) for date_format in DATE_FORMATS},
}


def test_features_match_their_definitions(tmp_path):
    data = load_table(tmp_path, format_csv(change_cells(0, lambda cell: "n/a", 3)))
    inputs, targets = get_all_samples(data.train)
    weights = 1000 + 37.25 * np.arange(24)
    present_weights = np.delete(weights, 3)
    weights[3] = np.median(present_weights)
    names = [name for column in get_columns(data).values() for name in column.list_feature_names()]
    features = dict(zip(names, inputs.T, strict=True))
    lower, median, upper = np.quantile(present_weights, [0.25, 0.5, 0.75])
    scaled = (weights - median) / (upper - lower)
    np.testing.assert_allclose(features["weight"], scaled / np.sqrt(1 + scaled**2 / 9), atol=1e-6)
    bin_sum = sum(values for name, values in features.items() if name.startswith("weight: bin"))
    ranks = np.searchsorted(present_weights, weights)
    np.testing.assert_allclose(bin_sum, ranks - 11, atol=1e-4)  # with so few rows, each value is a bin edge
    assert features["weight is missing"].tolist() == [index == 3 for index in range(24)]
    assert features["town = na"].tolist() == [0, 1, 0] * 8
    weekly_cosine = np.cos(2 * np.pi * (np.arange(24) - 2) / 7)
    np.testing.assert_allclose(features["seen: cos of the week"], weekly_cosine, atol=1e-6)
    assert targets.tolist() == [0, 1] * 12
    assert data.train.get_name(0).endswith("t.csv:2")


@pytest.mark.parametrize("variant", EQUIVALENT_FILES)
def test_equivalent_file_gives_the_clean_result(tmp_path, diagnostics, variant):
    clean_fingerprint = load_table(tmp_path, CLEAN).fingerprint
    data = load_table(tmp_path, EQUIVALENT_FILES[variant])
    assert data.fingerprint == clean_fingerprint
    assert data.pipeline.classes == ["cat", "dog"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (format_csv([]), "no rows"),
        (CLEAN.replace("kind", "kinds"), "no column 'kind'; did you mean 'kinds'"),
        (CLEAN.replace("town", "weight"), "2 columns named 'weight'"),
        (CLEAN.replace('"', ""), "t.csv:4: the row has 5 cells"),
        (CLEAN + '1,"open,2024-01-01,cat\n', "t.csv:26: .*quotes"),
        (format_csv([["kg", "", "", "name"], *ROWS]), "t.csv:2: the column 'weight' holds 'kg'"),
        (
            format_csv(change_cells(0, lambda cell: "#DIV/0!", 4)),
            "t.csv:6: .*'#DIV/0!', which is not a number",
        ),
        (format_csv(change_cells(0, lambda cell: "inf", 4)), "t.csv:6: .*'inf'"),
        (format_csv(change_cells(0, lambda cell: f"{cell} kg")), "t.csv:2: .*'1000.0 kg'"),
        (format_csv(change_cells(0, lambda cell: f"1,{cell[1:4]}")), "data.decimal"),
        ("a;b;weight;kind\n1,5;2.5;3.750;cat\n2,5;1.5;4.100;dog\n", "'3.750', which may have decimals"),
        (format_csv(change_cells(2, lambda cell: "2024-02-30", 1)), "t.csv:3: .*not a date"),
        (format_with_dates("%d/%m/%Y", 8), "t.csv:2: .*data.date_format to %d/%m/%Y or %m/%d/%Y"),
    ],
    ids=lambda value: value[:25] if "\n" not in value else "",
)
def test_invalid_or_ambiguous_table_is_rejected_with_its_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        load_table(tmp_path, content)


def test_options_resolve_ambiguities(tmp_path):
    expected = load_table(tmp_path, CLEAN).fingerprint
    assert load_table(tmp_path, CLEAN.encode("cp850"), encoding="cp850").fingerprint == expected
    expected = load_table(tmp_path, format_csv(ROWS[:8])).fingerprint
    for options in (
        {"date_format": "%d/%m/%Y"},
        {"columns": {"seen": {"type": "date", "format": "%d/%m/%Y"}}},
    ):
        assert load_table(tmp_path, format_with_dates("%d/%m/%Y", 8), **options).fingerprint == expected
    for decimal_mark, second_weight in ((",", 1.037), (".", 1037)):
        data = load_table(
            tmp_path, format_csv(change_cells(0, lambda cell: f"1,{cell[1:4]}")), decimal=decimal_mark
        )
        assert get_raw_rows(data)[1, 0] == second_weight


@pytest.mark.parametrize(
    ("marker", "cells"), [("-999", ["-999", "-999.0", "-9.99e2"]), ("unknown", ["Unknown"])]
)
def test_missing_marker_matches_every_spelling(tmp_path, marker, cells):
    data = load_columns(tmp_path, {"a": [*cells, *range(20)], "y": range(20 + len(cells))}, missing=[marker])
    assert np.isnan(get_raw_rows(data)[:, 0]).tolist() == [True] * len(cells) + [False] * 20


def test_censored_values_are_numbers_and_months_are_dates(tmp_path, diagnostics):
    months = [f"{1949 + index // 12}-{index % 12 + 1:02}" for index in range(60)]
    lead = [("<0.5", "ND")[index % 2] if index % 5 == 0 else index / 8 for index in range(60)]
    data = load_columns(
        tmp_path, {"lead": lead, "month": months, "stay": ["<30", ">30", "NO"] * 20, "y": range(60)}
    )
    assert [column.kind for column in get_columns(data).values()] == ["number", "date", "category"]
    np.testing.assert_array_equal(get_raw_rows(data)[[0, 1, 5], 0], [0.5, 1 / 8, np.nan])
    np.testing.assert_array_equal(get_raw_rows(data)[:, 1], np.array(months, "datetime64[D]").astype(float))
    assert "censored-value" in [diagnostic.code for diagnostic in diagnostics]
    with pytest.raises(UserError, match=r"t\.csv:47: .*'trace'"):
        load_columns(tmp_path, {"lead": [*range(45), *["trace", "low", "lost"] * 5], "y": range(60)})


def test_category_case_is_preserved_unless_rare(tmp_path):
    columns = {"gene": ["AA", "Aa", "aa"] * 20, "seen": ["YES", *["no", "yes"] * 29, "no"], "y": range(60)}
    gene, seen = get_columns(load_columns(tmp_path, columns)).values()
    assert (gene.categories, seen.categories) == (["AA", "Aa", "aa"], ["no", "yes"])


def test_rare_categories_past_the_first_hundred_have_no_feature(tmp_path):
    towns = [f"town {index}" for index in range(150)] * 10 + [f"rare {index}" for index in range(50)]
    data = load_columns(tmp_path, {"town": towns, "y": range(len(towns))})
    assert get_columns(data)["town"].categories == sorted(towns[:150])


def test_rows_without_a_target_are_reported_and_classes_may_look_like_markers(tmp_path, diagnostics):
    classes = ["yes", "no", "on", "None"]
    rows = [[*row[:3], (*classes, "", "NA")[index % 6]] for index, row in enumerate(ROWS)]
    data = load_table(tmp_path, format_csv(rows), 4, classes=classes)
    assert get_all_samples(data.train)[1].tolist() == [0, 1, 2, 3] * 4
    (diagnostic,) = [diagnostic for diagnostic in diagnostics if diagnostic.code == "target-missing"]
    assert "8 rows" in diagnostic.message
    assert diagnostic.location.endswith("t.csv:6")


def test_empty_cell_is_an_empty_label_set(tmp_path):
    tags = ["red;big", "red", "big", "", "big;old", "red;old"]
    (tmp_path / "t.csv").write_text(format_csv(enumerate(tags * 5), ["a", "tags"]))
    options = {"type": "table", "path": tmp_path / "t.csv", "target": "tags", "validation": 0}
    data = load_test_data(options, (1,), (3,), "binary_cross_entropy")
    assert get_all_samples(data.train)[1][:4].tolist() == [[1, 0, 1], [0, 0, 1], [1, 0, 0], [0, 0, 0]]


def test_categories_come_from_the_training_rows_and_a_group_is_no_input(tmp_path):
    rows = [[*row, f"0{index // 8}", f"subject {index // 8}"] for index, row in enumerate(ROWS)]
    content = format_csv(rows, [*HEADER, "code", "who"])
    data = load_table(tmp_path, content, group="who", exclude=["seen"], validation=0.3)
    assert list(get_columns(data)) == ["weight", "town", "code"]
    assert len(data.val) == 8
    assert get_columns(data)["code"].categories == sorted({f"0{row // 8}" for row in data.train.rows})


@pytest.mark.parametrize("options", [{}, {"exclude": ["patient_id"]}])
def test_subjects_are_grouped_without_init(tmp_path, diagnostics, options):
    rng = np.random.default_rng(0)
    patients = rng.permutation(120) // 3
    columns = {"patient_id": patients, "a": rng.random(120).round(4), "y": rng.random(120).round(4)}
    data = load_columns(tmp_path, columns, validation=0.3, **options)
    assert list(get_columns(data)) == ["a"]
    assert not set(patients[data.train.rows]) & set(patients[data.val.rows])
    assert data.inferred_options["group"] == "patient_id"


@pytest.mark.parametrize("options", [{"exclude": ["day"]}, {"time": "order"}])
def test_time_split_follows_an_excluded_date_or_the_named_column(tmp_path, options):
    rng = np.random.default_rng(0)
    order = rng.permutation(60)
    days = np.datetime64("2024-01-01") + order.astype("m8[D]")
    columns = {"a": rng.random(60).round(4), "day": days, "order": -order, "y": rng.random(60).round(4)}
    data = load_columns(tmp_path, columns, split="time", validation=0.15, **options)
    times = -order if "time" in options else order
    assert times[data.val.rows].min() > times[data.train.rows].max()


def test_text_target_for_mse_is_explained(tmp_path):
    with pytest.raises(UserError, match="use the cross_entropy loss"):
        load_table(tmp_path, CLEAN, output_size=1)


@given(st.lists(st.text('ab1.,;" \t-/', max_size=6), min_size=1, max_size=3))
def test_arbitrary_lines_are_read_as_the_csv_module_does_or_rejected_by_line(tmp_path, diagnostics, lines):
    clean_lines = "x,cat\ny,dog\n" * 3
    inserted_lines = "".join(f"{line},cat\n" for line in lines)
    content = f"a,kind\n{clean_lines}{inserted_lines}{clean_lines}"
    options = {"separator": ",", "categorical": ["a"], "classes": ["cat", "dog"]}
    try:
        rows = list(csv.reader(io.StringIO(content), skipinitialspace=True, strict=True))[1:]
    except csv.Error:
        return
    if all(row[1:] in (["cat"], ["dog"]) for row in rows):
        targets = get_all_samples(load_table(tmp_path, content, **options).train)[1]
        assert targets.tolist() == [row[1] == "dog" for row in rows]
    else:
        with pytest.raises(UserError, match=r"t\.csv:(8|9|10): "):
            load_table(tmp_path, content, **options)
