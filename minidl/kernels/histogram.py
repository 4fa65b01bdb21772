"""Histograms. Uniform and logarithmic bins are converted to edges, so one exact kernel counts all three."""

import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from minidl.errors import UserError
from minidl.kernels.dispatch import load_kernel_module

if TYPE_CHECKING:
    from minidl.kernels.compiled_modules import HistogramModule

DEFAULT_BIN_COUNT = 200
DEFAULT_LOG_BINS = (1e-12, 1e20, 1.1)  # minimum, maximum and growth rate
MAX_BIN_COUNT = 1_000_000
MAX_LANE_COUNT = 16  # of any variant; the kernel may load one vector past the last edge
CELLS_PER_EDGE = (2, 8)  # the grid resolutions to try; a coarse grid keeps its table in the cache


class Histogram(NamedTuple):
    """`counts[i]` values have exactly i of the `edges` at or below them; the last slot counts NaN.

    The four statistics ignore NaN. If there is no other value, `min` is inf and `max` is -inf.
    """

    counts: np.ndarray
    edges: np.ndarray
    min: float
    max: float
    sum: float
    sum_squares: float


class CellGrid(NamedTuple):
    """A monotonic map from values, clamped to [low, high], to integer cells.

    With a nonzero `scale` the cells are uniform in the value. Otherwise a cell is the value's bit pattern
    without its `shift` lowest bits, which is roughly logarithmic.
    """

    low: np.floating
    high: np.floating
    scale: float
    shift: int

    def compute_cells(self, values: np.ndarray) -> np.ndarray:
        """Return the cell of each value, with exactly the kernel's arithmetic."""
        clamped = np.clip(values, self.low, self.high)
        if self.scale:
            return ((clamped - self.low) * self.scale).astype(np.int64)
        return _to_ordered_bits(clamped) >> self.shift


class LookupTables(NamedTuple):
    """The fields of the struct BinGrid in pyx/features/histogram.pyx, which documents them."""

    grid: CellGrid
    first_cell: int
    search_step: int
    tolerance: float
    bins_per_unit: float
    first_slots: np.ndarray
    edges: np.ndarray


def _to_ordered_bits(values: np.ndarray) -> np.ndarray:
    """Return the bit patterns of `values` as int64 that sort in the same order as the floats."""
    magnitudes = abs(values).view(f"i{values.itemsize}").astype(np.int64)
    return np.where(values < 0, -magnitudes, magnitudes)


def _list_grids(edges: np.ndarray) -> list[CellGrid]:
    """Return candidate grids that span `edges`, in order of preference."""
    max_float = np.finfo(edges.dtype).max
    bounds = np.clip(edges[[0, -1]], -max_float, max_float)
    low, high = bounds
    low_bits, high_bits = _to_ordered_bits(bounds).tolist()
    grids = []
    for cells_per_edge in CELLS_PER_EDGE:
        cell_count = len(edges) * cells_per_edge
        scale = cell_count / (high - low)
        if 0 < scale < np.inf:
            grids.append(CellGrid(low, high, float(scale), 0))
        shift = min(((high_bits - low_bits) // cell_count).bit_length(), 8 * edges.itemsize - 1)
        grids.append(CellGrid(low, high, 0, shift))
    return grids


def _count_search_steps(grid: CellGrid, edges: np.ndarray) -> int:
    """Return the number of binary search steps for the cell that holds the most edges."""
    cells = grid.compute_cells(edges)
    return int(np.bincount(cells - cells[0]).max()).bit_length()


@np.errstate(all="ignore")  # edges may exceed the range of float32, or all be equal
def _build_lookup_tables(exact_edges: np.ndarray, dtype: np.dtype) -> LookupTables:
    """Return the tables for counting values of `dtype` between the float64 `exact_edges`."""
    # Rounding up makes `value >= rounded edge` equivalent to `value >= exact edge` for values of this dtype.
    edges = exact_edges.astype(dtype)
    edges = np.where(edges < exact_edges, np.nextafter(edges, np.inf), edges)

    grid = min(_list_grids(edges), key=lambda candidate: _count_search_steps(candidate, edges))
    cells = grid.compute_cells(edges)
    search_step = 2 ** (_count_search_steps(grid, edges) - 1)
    first_slots = np.append(np.searchsorted(cells, np.arange(cells[0], cells[-1] + 1)), len(edges) + 1)
    padded_edges = np.append(edges, np.full(2 + 2 * search_step + MAX_LANE_COUNT, np.nan, dtype))

    # The error of the kernel's arithmetic for uniform bins, measured on the edges themselves.
    bins_per_unit = (len(edges) - 1) / (grid.high - grid.low)
    positions = (edges - grid.low) * bins_per_unit + 1
    tolerance = abs(positions - np.arange(1, len(edges) + 1)).max() + np.finfo(dtype).eps
    return LookupTables(
        grid,
        int(cells[0]),
        search_step,
        tolerance,
        float(bins_per_unit),
        first_slots.astype(np.int32),
        padded_edges,
    )


class Bins:
    """Sorted float64 edges, with cached lookup tables for each compiled variant."""

    def __init__(self, edges: np.ndarray) -> None:
        self.edges = edges
        edges.flags.writeable = False
        self._lookups: dict[HistogramModule, HistogramModule.BinLookup] = {}

    def count_values(self, x: np.ndarray) -> Histogram:
        """Return the histogram of `x`, a float32 or float64 array of any shape and strides."""
        module = load_kernel_module("histogram", x.dtype)
        if module not in self._lookups:
            self._lookups[module] = module.BinLookup(_build_lookup_tables(self.edges, x.dtype))
        if not x.flags.forc:  # visit the values in memory order
            x = x.squeeze()
            x = x.transpose(np.argsort([-abs(stride) for stride in x.strides]))
        kernel = module.HistogramCount(x, self._lookups[module]).launch()
        return Histogram(kernel.counts, self.edges, *kernel.statistics)


def _check_bin_count(bin_count: float, parameter: str) -> None:
    """Raise UserError, naming `parameter`, if `bin_count` exceeds the limit."""
    if bin_count > MAX_BIN_COUNT:
        raise UserError(f"{parameter} gives {bin_count:,.0f} bins; a histogram has at most {MAX_BIN_COUNT:,}")


@functools.lru_cache(maxsize=8)
def _create_uniform_bins(bin_count: int, low: float, high: float) -> Bins:
    """Return `bin_count` equal bins from `low` to `high`."""
    _check_bin_count(bin_count, "bins")
    if not 0 < high - low < math.inf:
        raise UserError(f"range must be finite, with low < high, not ({low}, {high})")
    return Bins(np.linspace(low, high, bin_count + 1))


@functools.lru_cache(maxsize=8)
def _create_log_bins(minimum: float, maximum: float, rate: float) -> Bins:
    """Return bins that grow by the factor `rate` from `minimum` to `maximum`, on both sides of zero."""
    if not (0 < minimum < maximum and maximum / minimum < math.inf and 1 < rate < math.inf):
        raise UserError(
            f"log needs 0 < min < max and rate > 1, with max/min finite, not ({minimum}, {maximum}, {rate})"
        )
    bins_per_side = math.log(maximum / minimum) / math.log(rate)
    _check_bin_count(2 * bins_per_side, "log")
    # A bin excludes its edge nearer to zero, but the outermost slots include max and -max.
    limits = np.minimum(minimum * rate ** np.arange(math.ceil(bins_per_side)), np.nextafter(maximum, 0))
    return Bins(np.concatenate([-limits[::-1], np.nextafter(limits, np.inf)]))


class _EdgeBytes(bytes):
    """The bytes of float64 edges, as a cache key."""

    def __hash__(self) -> int:
        return len(self)  # comparing thousands of edges is much faster than hashing them


@functools.lru_cache(maxsize=8)
def _create_explicit_bins(edge_bytes: _EdgeBytes) -> Bins:
    """Return the bins between the given edges, after checking their order."""
    edges = np.frombuffer(edge_bytes)
    if np.isnan(edges).any() or (edges[1:] < edges[:-1]).any():
        raise UserError("edges must be sorted in ascending order, and contain no NaN")
    return Bins(edges)


def _parse_floats(values: Any, count: int, requirement: str) -> list[float]:
    """Return `values` as `count` floats, or raise UserError with the text `requirement`."""
    try:
        if len(values) == count:
            return [float(value) for value in values]
    except TypeError, ValueError:
        pass
    raise UserError(f"{requirement}, not {values!r}")


def _parse_edges(values: Any) -> _EdgeBytes:
    """Return `values` as float64 bytes, or raise UserError unless they are a flat list of numbers."""
    try:
        edges = np.asarray(values, np.float64)
    except TypeError, ValueError:
        edges = np.empty(0)
    if edges.ndim != 1 or edges.size == 0:
        raise UserError("edges must be a flat list of one or more numbers")
    _check_bin_count(len(edges) - 1, "edges")
    return _EdgeBytes(edges.tobytes())


def choose_bins(bin_count: int | None, value_range: Any, edges: Any, log: Any) -> Bins:
    """Return the bins for the unvalidated options of `ops.histogram`. The default is logarithmic bins."""
    is_uniform = bin_count is not None or value_range is not None
    if [is_uniform, edges is not None, log is not None].count(True) > 1:
        raise UserError("give only one of: bins with range, edges, log")
    if is_uniform:
        low, high = _parse_floats(value_range, 2, "uniform bins need a range of two numbers, (low, high)")
        return _create_uniform_bins(bin_count or DEFAULT_BIN_COUNT, low, high)
    if edges is not None:
        return _create_explicit_bins(_parse_edges(edges))
    if log is None:
        return _create_log_bins(*DEFAULT_LOG_BINS)
    return _create_log_bins(*_parse_floats(log, 3, "log must be (min, max, rate)"))
