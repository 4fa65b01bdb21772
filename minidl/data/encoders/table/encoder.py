"""The `columns` encoder: a table's numbers, dates and categories as one feature vector."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from minidl.data.encoder import OnnxEncoder, register_encoder
from minidl.data.encoders.scaling import find_columns_outside, format_range, is_far_outside
from minidl.data.encoders.table import onnx_export
from minidl.data.encoders.table.columns import Column, build_layout
from minidl.diagnostics import report_warning
from minidl.formats.tables.type_inference import find_time_range
from minidl.kernels import encoding
from minidl.layers import TensorSpec
from minidl.utils.formatting import format_count
from minidl.utils.names import format_names

_MAX_BINS_PER_COLUMN = 32
_MAX_TOTAL_BIN_COUNT = 1024  # bounds the cost of a training step


@register_encoder("columns")
class ColumnsEncoder(OnnxEncoder):
    """Encodes raw rows (N, columns) of float64, which the `columns` module describes."""

    # The kernel encodes a row sooner than its features are read from beyond the CPU cache.
    max_cached_bytes: ClassVar[int] = 2**25

    table: list[Column] = []
    """The input columns."""
    order: list[str] = []
    """All the training table's columns but the targets, which name the columns of an array."""
    ranges: dict[str, tuple[float, float]] = {}
    """The inlier range of each numeric column in the training rows."""
    missing: list[str] = []
    """The source's missing-value markers, for an exported graph."""
    delimiter: str | None = None
    """The training file's delimiter, "" for another container, or None if it is unknown."""
    uses_arrow_schema: bool = False
    """Whether Parquet timestamps are local times and durations are hours, as in a data frame."""
    id_columns: list[str] = []
    """The input columns of repeated ids, for which evaluation separates known and new ids."""
    time_column: str = ""
    """The input column that holds each row's time."""
    time_bounds: tuple[float, float] | None = None
    """With a split by time, the training range of that column's first feature, to which it is clipped.

    The network is then constant beyond the training period, apart from seasons, and the task adds the trend.
    """

    def validate(self) -> None:
        self.key_by_code: dict[float, str] = {}  # the category of each hash that the source has read

    def fit(self, raw: np.ndarray, rows: np.ndarray, options: Mapping[str, Any]) -> None:
        self.fit_columns((values[rows] for values in raw.T), options.get("numbers") == "linear")
        self.missing = list(options.get("missing", []))
        self.time_bounds = None
        if self.time_column and options.get("split") == "time":
            times = raw[rows, self._time_index]
            times = np.nan_to_num(times, nan=self.table[self._time_index].fill)
            extreme_rows = rows[[times.argmin(), times.argmax()]]
            low, high = self.encode(raw[extreme_rows])[:, self._time_feature_index].tolist()
            self.time_bounds = low, high

    def fit_columns(self, values_by_column: Iterable[np.ndarray], is_linear: bool = False) -> None:
        """Fit each column to its raw training values (N,), and set `shape`. See the option `numbers`."""
        numeric_count = sum(column.kind != "category" for column in self.table)
        bin_count = max(1, min(_MAX_BINS_PER_COLUMN, _MAX_TOTAL_BIN_COUNT // max(1, numeric_count)))
        for column, values in zip(self.table, values_by_column, strict=True):
            inlier_range = column.fit(values, self.key_by_code, bin_count)
            if is_linear and inlier_range:
                column.remove_bins(float(np.nanstd(values.clip(*inlier_range))))
            if inlier_range and column.kind == "number":
                self.ranges[column.name] = inlier_range
        self.shape = (max(1, _count_features(self.table)),)
        for name in ("_layout", "_time_feature_index", "_column_ranges"):
            self.__dict__.pop(name, None)

    @functools.cached_property
    def _layout(self) -> encoding.TableEncoding:
        return build_layout(self.table, self.shape[0])

    @functools.cached_property
    def _column_ranges(self) -> tuple[np.ndarray, np.ndarray]:
        """Each column's lowest and highest inlier (columns,). A column without a range is unbounded."""
        low, high = np.array([self.ranges.get(column.name, (-np.inf, np.inf)) for column in self.table]).T
        return low, high

    @property
    def _time_index(self) -> int:
        return [column.name for column in self.table].index(self.time_column)

    @functools.cached_property
    def _time_feature_index(self) -> int:
        return _count_features(self.table[: self._time_index])

    def encode(self, raw: np.ndarray, augmentation: np.ndarray | None = None) -> np.ndarray:
        """Return the features (N, *shape) of `raw`. Positions past the last feature hold zeros."""
        features = encoding.encode_table(raw, self._layout)
        if self.time_bounds:
            time_feature = features[:, self._time_feature_index]
            time_feature.clip(*self.time_bounds, out=time_feature)
        return features

    def get_context(self, raw: np.ndarray) -> np.ndarray | None:
        """Return each row's time (N,), or None unless the model was trained with a split by time."""
        return raw[:, self._time_index] if self.time_bounds else None

    def columns(self, raw: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each column's name and its values (N,), as a view of `raw`."""
        return zip((column.name for column in self.table), raw.T, strict=True)

    def describe(self) -> str:
        return f"{self.shape[0]}, from {format_count(len(self.table), 'column')}"

    def detect_outliers(self, raw: np.ndarray) -> dict[str, np.ndarray]:
        """Return a mask (N,) of values far outside the training range, under a description of each column.

        Times are expected to advance, so a year or a Unix timestamp is an outlier only in another unit.
        """
        masks = {}
        for index in find_columns_outside(raw, *self._column_ranges):
            name = self.table[index].name
            values = raw[:, index]
            is_outlier = is_far_outside(values, *self.ranges[name])
            time_range = find_time_range(*self.ranges[name])
            if time_range:
                is_outlier &= (values < time_range[0]) | (values > time_range[1])
            elif name == self.time_column:
                continue
            masks[f"the column {name!r}, {format_range(*self.ranges[name])}"] = is_outlier
        return masks

    def get_onnx_inputs(self, name: str) -> dict[str, TensorSpec]:
        return onnx_export.describe_inputs(self.table)

    def export_onnx(self, graph: Any, *inputs: str) -> str:
        features = []
        for column, input_name in zip(self.table, inputs, strict=True):
            bounds = self.time_bounds if column.name == self.time_column else None
            features += onnx_export.add_features(graph, column, input_name, self.missing, bounds)
        date_names = [column.name for column in self.table if column.kind == "date"]
        if date_names:
            message = (
                f"give {format_names(date_names)} as days since 1970-01-01, with the time as the fraction"
            )
            report_warning("onnx-date-input", message)
        concatenated = graph.op("Concat", *features, axis=1)
        padding = self.shape[0] - _count_features(self.table)
        return graph.op("Pad", concatenated, [0, 0, 0, padding]) if padding else concatenated

    def export_context(self, graph: Any, inputs: Sequence[str]) -> str | None:
        """Return the graph's equivalent of `get_context`, given the names of its `inputs`."""
        if not self.time_bounds:
            return None
        column = self.table[self._time_index]
        times = inputs[self._time_index]
        is_missing = onnx_export.add_missing_mask(graph, column, times, self.missing)
        return graph.op("Where", is_missing, graph.add_float64_constant(np.nan), times)

    def generate_onnx_samples(
        self, rng: np.random.Generator, count: int
    ) -> tuple[list[np.ndarray], np.ndarray]:
        graph_inputs = []
        raw_columns = []
        for column in self.table:
            cells, raw_values = onnx_export.generate_cells(column, rng, count, self.missing)
            graph_inputs.append(cells)
            raw_columns.append(raw_values)
        return graph_inputs, self.encode(np.stack(raw_columns, 1))


def _count_features(columns: Sequence[Column]) -> int:
    return sum(len(column.list_feature_names()) for column in columns)
