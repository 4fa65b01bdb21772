"""Creates the records of histograms.jsonl from arrays, and resamples them to even bins for display."""

import functools
import json
import math
from typing import Any

import numpy as np

from minidl.utils.formatting import to_json_number

type LogRecord = dict[str, Any]

LOGARITHMIC_BINNING = {"log": [1e-12, 1e20, 1.1]}
_ASCII_LEVELS = " .:-=+*#@"
_BLOCK_LEVELS = " \u2581\u2582\u2583\u2584\u2585\u2586\u2587\u2588"


def create_histogram_record(array: np.ndarray, binning: dict[str, Any]) -> LogRecord:
    """Return the statistics and non-empty histogram slots of `array`. `binning` is for `ops.histogram`."""
    from minidl import ops

    histogram = ops.histogram(array, **binning)
    nan_count = int(histogram.counts[-1])
    number_count = array.size - nan_count
    infinity_count = 0 if math.isfinite(histogram.sum) else int(np.count_nonzero(np.isinf(array)))
    mean = variance = math.nan
    if number_count:
        mean = float(histogram.sum) / number_count
        variance = float(histogram.sum_squares) / number_count - mean * mean
    slots = np.flatnonzero(histogram.counts)
    return {
        "count": array.size,
        "min": to_json_number(float(histogram.min)),
        "max": to_json_number(float(histogram.max)),
        "mean": to_json_number(mean),
        "std": to_json_number(math.sqrt(max(variance, 0))),
        "zeros": int(np.count_nonzero(array == 0)) / array.size,
        "non_finite": (nan_count + infinity_count) / array.size,
        "binning": binning,
        "slots": slots.tolist(),
        "counts": histogram.counts[slots].tolist(),
    }


@functools.cache
def _compute_slot_edges(binning_json: str) -> np.ndarray:
    """Return the edges of all slots, from -inf to inf, for a binning that is given as JSON."""
    from minidl import ops

    edges = ops.histogram(np.empty(0), **json.loads(binning_json)).edges
    return np.concatenate([[-np.inf], edges, [np.inf]])


def has_finite_range(record: LogRecord) -> bool:
    return record["min"] is not None and record["max"] is not None


def get_buckets(record: LogRecord) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the left edges, right edges and counts of the non-empty slots of `record`, without NaN's.

    The edges are clipped to the range of the values.
    """
    edges = np.clip(_compute_slot_edges(json.dumps(record["binning"])), record["min"], record["max"])
    slots = np.array(record["slots"], int)
    counts = np.array(record["counts"], float)
    is_number = slots < len(edges) - 1
    return edges[slots[is_number]], edges[slots[is_number] + 1], counts[is_number]


def compute_bin_heights(record: LogRecord, low: float, high: float, bin_count: int) -> np.ndarray:
    """Return heights (bin_count,) in [0, 1] for even bins from `low` to `high`.

    They are square roots of the counts, so that a spike at zero does not flatten the rest.
    """
    if high <= low:
        return (np.arange(bin_count) == bin_count // 2).astype(float)
    left_edges, right_edges, counts = get_buckets(record)
    cumulative_counts = np.cumsum(counts)
    cdf_x = np.column_stack([left_edges, right_edges]).ravel()
    cdf_y = np.column_stack([cumulative_counts - counts, cumulative_counts]).ravel()
    inner_edges = np.linspace(low, high, bin_count + 1)[1:-1]
    bin_counts = np.diff(np.interp(inner_edges, cdf_x, cdf_y), prepend=0, append=float(cumulative_counts[-1]))
    heights = np.sqrt(bin_counts.clip(0))
    return heights / heights.max()


def format_sparkline(record: LogRecord, ascii_only: bool = False, width: int = 24) -> str:
    """Return the histogram of `record` as `width` characters."""
    if not has_finite_range(record):
        return "not finite"
    levels = _ASCII_LEVELS if ascii_only else _BLOCK_LEVELS
    heights = compute_bin_heights(record, record["min"], record["max"], width)
    return "".join(levels[math.ceil((len(levels) - 1) * height)] for height in heights)
