"""The encoding of a table's columns as ONNX operators, so that an exported graph takes the raw cells."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.data.encoders.table.categories import BOOLEAN_SPELLINGS, normalize_label, parse_label_value
from minidl.data.encoders.table.columns import CYCLES, MAX_SCALED_VALUE, Column, hash_category
from minidl.formats.tables.parsing import parse_numeric_markers
from minidl.layers import TensorSpec

_OUTPUT_NAMES = ("probabilities", "values", "last_layer")
_MISSING_INDEX = -1
_UNSEEN_INDEX = -2
_SAMPLE_MISSING_FRACTION = 0.2


def describe_inputs(columns: Sequence[Column]) -> dict[str, TensorSpec]:
    """Return a graph input for each column. One that is named like an output gets the suffix "_input"."""
    used_names = {*_OUTPUT_NAMES, *(column.name for column in columns)}
    inputs = {}
    for column in columns:
        name = column.name
        while column.name in _OUTPUT_NAMES and name in used_names:
            name += "_input"
        inputs[name] = TensorSpec((), np.dtype(object if column.kind == "category" else np.float64))
    return inputs


def add_features(
    graph: Any, column: Column, input_name: str, markers: list[str], bounds: tuple[float, float] | None
) -> list[str]:
    """Add the operators that encode `column`, and return its features as tensors (N, k), in order.

    `markers` mean a missing value. `bounds` clip the first feature of a numeric column.
    """
    cells = graph.op("Unsqueeze", input_name, [1])
    if column.kind == "category":
        features, is_missing = _add_one_hot(graph, column, cells, markers)
    else:
        is_missing = add_missing_mask(graph, column, cells, markers)
        values = graph.op("Where", is_missing, graph.add_float64_constant(column.fill), cells)
        features = _add_numeric_features(graph, column, values)
        if bounds:
            features[0] = graph.op("Clip", features[0], *bounds)
    if column.has_gaps:
        features.append(graph.add_cast(is_missing, np.float32))
    return features


def add_missing_mask(graph: Any, column: Column, values: str, markers: list[str]) -> str:
    """Return a boolean tensor that marks the float64 `values` that are NaN or one of `markers`."""
    is_missing = graph.op("Not", graph.op("Equal", values, values))
    if column.kind == "number":
        for marker in parse_numeric_markers(markers):
            is_missing = graph.op(
                "Or", is_missing, graph.op("Equal", values, graph.add_float64_constant(marker))
            )
    return is_missing


def _add_numeric_features(graph: Any, column: Column, values: str) -> list[str]:
    """Return the ONNX values that encode a column's float64 `values`: scaled, binned and cyclic."""
    op = graph.op
    scaled = op(
        "Div",
        op("Sub", values, graph.add_float64_constant(column.centre)),
        graph.add_float64_constant(column.spread),
    )
    scaled = op(
        "Clip",
        scaled,
        graph.add_float64_constant(-MAX_SCALED_VALUE),
        graph.add_float64_constant(MAX_SCALED_VALUE),
    )
    scaled = graph.add_cast(scaled, np.float32)
    features = [scaled]
    if column.limit:
        ratio = op("Div", scaled, float(column.limit))
        features = [op("Div", scaled, op("Sqrt", op("Add", op("Mul", ratio, ratio), 1.0)))]
    if column.edges:
        lower_edges, widths, offsets = column.compute_bin_ramps()
        fractions = op("Clip", op("Div", op("Sub", scaled, lower_edges), widths), 0.0, 1.0)
        features.append(op("Add", fractions, offsets))
    if column.kind == "date":
        for period in CYCLES.values():
            phase = op(
                "Mod",
                op("Div", values, graph.add_float64_constant(period)),
                graph.add_float64_constant(1),
                fmod=1,
            )
            angle = op("Mul", graph.add_cast(phase, np.float32), 2 * np.pi)
            features += [op("Sin", angle), op("Cos", angle)]
    return features


def add_category_indices(graph: Any, column: Column, cells: str, markers: list[str]) -> str:
    """Return the index in `column.categories` of each of the strings `cells`, or a negative number."""
    index_by_text = _index_spellings(column, markers)
    return graph.op(
        "LabelEncoder",
        cells,
        domain="ai.onnx.ml",
        keys_strings=list(index_by_text),
        values_int64s=list(index_by_text.values()),
        default_int64=_UNSEEN_INDEX,
    )


def _add_one_hot(graph: Any, column: Column, cells: str, markers: list[str]) -> tuple[list[str], str]:
    """Return the one-hot features of the strings `cells`, and the mask of missing values."""
    indices = add_category_indices(graph, column, cells, markers)
    features = []
    if column.categories:
        features.append(
            graph.add_cast(graph.op("Equal", indices, np.arange(len(column.categories))), np.float32)
        )
    return features, graph.op("Equal", indices, _MISSING_INDEX)


def _index_spellings(column: Column, markers: list[str]) -> dict[str, int]:
    """Return the category index of each probable text. ONNX has no portable case folding."""
    spellings = [*column.categories, *BOOLEAN_SPELLINGS, "0", "1"]
    for value in map(parse_label_value, list(spellings)):
        if value is not None:
            spellings += [str(value), str(value).removesuffix(".0")]
    texts = [*column.spellings, *column.null_labels, *markers, ""]
    for spelling in spellings:
        texts += [spelling, spelling.upper(), spelling.title(), spelling.capitalize()]
    # minidl's readers strip cells, so `spellings` lacks the padding that a client's reader may keep.
    texts += [padded for text in texts for padded in (f" {text}", f"{text} ")]

    index_by_key = {"": _MISSING_INDEX} | {key: index for index, key in enumerate(column.categories)}
    index_by_key[""] = index_by_key[column.gap_as]
    index_by_text = dict.fromkeys(["nan", "<NA>"], index_by_key[""])  # str() of a data frame's missing value
    for text, key in zip(texts, _make_keys(column, texts, markers), strict=True):
        if key in index_by_key:
            index_by_text[text] = index_by_key[key]
    return index_by_text


def _make_keys(column: Column, texts: list[str], markers: list[str]) -> list[str]:
    return column.make_keys(list(map(normalize_label, texts)), set(map(normalize_label, markers)))


def generate_cells(
    column: Column, rng: np.random.Generator, count: int, markers: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return `count` random cells, with missing values and unseen categories, and their raw values."""
    if column.kind != "category":
        values = column.centre + column.spread * rng.standard_normal(count)
        values[rng.random(count) < _SAMPLE_MISSING_FRACTION] = np.nan
        return values, values
    texts = [*column.categories, *column.spellings, "", "a category that was never seen"]
    cells = [texts[index] for index in rng.integers(len(texts), size=count)]
    return np.array(cells, object), np.array(list(map(hash_category, _make_keys(column, cells, markers))))
