"""Tests of whether targets depend on time, on an id, or on a single input column.

`targets` is always (N,): class ids if `is_categorical`, and otherwise numbers.
"""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from minidl.diagnostics import report_critical

_MIN_AUTOCORRELATION = 0.2  # at which a random split lets a model interpolate between neighbors in time
_MIN_Z_SCORE = 4
_MIN_TIME_COUNT = 20
_MANY_TIMES = (
    100  # with fewer, for many rows each, similar targets only mean that rows were gathered in batches
)
_MAX_TIME_ROWS = 100_000
_MAX_SERIES_COLUMNS = 200
_MIN_SERIES_LENGTH = 10
_MAX_REPEATED_TIME_FRACTION = 0.1  # within one series

_MIN_CONSTANT_AGREEMENT = 0.95  # beyond chance; a few mislabeled rows do not make a subject's label vary

_MIN_LEAKY_AUTOCORRELATION = 0.95  # of the targets, sorted by a column that predicts them alone
_MIN_LEAKY_ROWS = 20
_MAX_LEAKY_ROWS = 20_000
_MAX_LEAKY_TARGETS = 20


class Autocorrelation(NamedTuple):
    is_autocorrelated: bool
    series: np.ndarray | None = None
    """(N,) ids, if the targets are autocorrelated within several series."""


def compute_autocorrelation(targets: np.ndarray, is_categorical: bool) -> float:
    """Return how similar each target is to the next: 0 as by chance, 1 if equal.

    Numbers are compared by rank.
    """
    _, ids, counts = np.unique(targets, return_inverse=True, return_counts=True)
    if is_categorical:
        adjacent_difference = np.mean(ids[1:] != ids[:-1])
        expected_difference = 1 - np.sum(counts * (counts - 1.0)) / len(ids) / (len(ids) - 1)
    else:
        ranks = (np.cumsum(counts) - counts / 2)[ids]
        adjacent_difference = np.mean(np.diff(ranks) ** 2)
        expected_difference = 2 * ranks.var()
    return float(1 - adjacent_difference / expected_difference) if expected_difference else 0.0


def compute_autocorrelation_along(keys: np.ndarray, targets: np.ndarray, is_categorical: bool) -> float:
    """Return the autocorrelation in the order of `keys`.

    Ties are shuffled, as the file may be sorted by target.
    """
    permutation = np.random.default_rng(0).permutation(len(keys))
    order = np.argsort(keys[permutation], kind="stable")
    return compute_autocorrelation(targets[permutation][order], is_categorical)


def detect_autocorrelation(
    times: np.ndarray, targets: np.ndarray, is_categorical: bool, columns: Iterable[np.ndarray] = ()
) -> Autocorrelation:
    """Test whether a random split would let a model infer each target from its neighbors in `times` (N,).

    One of `columns`, each (N,), may separate series that were measured at the same times, such as shops.
    """
    rows = np.flatnonzero(~np.isnan(times))
    rows = rows[np.argsort(times[rows], kind="stable")[-_MAX_TIME_ROWS:]]
    times = times[rows]
    targets = targets[rows]
    time_count = len(np.unique(times))
    if time_count < _MIN_TIME_COUNT:
        return Autocorrelation(False)
    threshold = max(_MIN_AUTOCORRELATION, _MIN_Z_SCORE / math.sqrt(len(rows)))
    best_gain = threshold
    best_column = None
    for column in itertools.islice(columns, _MAX_SERIES_COLUMNS if time_count < len(rows) else 0):
        gain = _compute_series_gain(column[rows], times, targets, is_categorical, time_count)
        if gain > best_gain:
            best_gain = gain
            best_column = column
    if best_column is not None:
        return Autocorrelation(True, np.unique(best_column, return_inverse=True)[1])
    has_enough_times = time_count >= min(_MANY_TIMES, len(rows) / 2)
    return Autocorrelation(
        has_enough_times and compute_autocorrelation_along(times, targets, is_categorical) > threshold
    )


def _compute_series_gain(
    column: np.ndarray, times: np.ndarray, targets: np.ndarray, is_categorical: bool, time_count: int
) -> float:
    """Return the autocorrelation within the series that `column` defines, beyond that of their levels.

    The rows are sorted by `times`, of which `time_count` are distinct.
    """
    ordered = np.sort(column)  # far faster than numbering the values. NaN, at the end, counts once
    if (
        np.count_nonzero((ordered[1:] != ordered[:-1]) & ~np.isnan(ordered[:-1]))
        >= len(column) / _MIN_SERIES_LENGTH
    ):
        return 0.0
    series = np.unique(column, return_inverse=True)[1].astype(np.uint16)  # which sorts fastest
    if time_count < _MANY_TIMES:
        repeated_fraction = np.mean(np.diff(times[np.argsort(series, kind="stable")]) == 0)
        if repeated_fraction >= _MAX_REPEATED_TIME_FRACTION:
            return 0.0
    baseline = compute_autocorrelation_along(series, targets, is_categorical)
    order = np.lexsort((np.random.default_rng(0).random(len(column)), times, series))
    return (compute_autocorrelation(targets[order], is_categorical) - baseline - 1e-9) / max(
        1 - baseline, 1e-12
    )


def depends_on_time(
    times: np.ndarray | None, targets: np.ndarray, is_categorical: bool, columns: Iterable[np.ndarray] = ()
) -> bool:
    """Return the verdict of `detect_autocorrelation`. Of `targets` (N, outputs), the first is tested."""
    if times is None or targets.ndim > 2:
        return False
    first_target = targets.reshape(len(targets), -1)[:, 0]
    return detect_autocorrelation(times, first_target, is_categorical, columns).is_autocorrelated


def is_constant_within(ids: np.ndarray, targets: np.ndarray) -> bool:
    """Return whether the rows of each of `ids` (N,) have equal targets, too often for that to be chance."""
    order = np.lexsort((np.random.default_rng(0).random(len(ids)), ids))
    is_same_id = ids[order[1:]] == ids[order[:-1]]
    pair_count = int(is_same_id.sum())
    counts = np.unique(targets, return_counts=True)[1]
    expected_mismatches = pair_count * (
        1 - np.sum(counts * (counts - 1.0)) / max(1, len(ids) * (len(ids) - 1))
    )
    ordered_targets = targets[order]
    mismatches = np.count_nonzero((ordered_targets[1:] != ordered_targets[:-1]) & is_same_id)
    return bool(
        expected_mismatches >= _MIN_Z_SCORE
        and mismatches <= (1 - _MIN_CONSTANT_AGREEMENT) * expected_mismatches
    )


def is_informative_id(ids: np.ndarray, targets: np.ndarray, is_categorical: bool) -> bool:
    """Return whether `ids` (N,) can be a useful input.

    If an id fixes its target, it is a subject to group by.
    """
    columns = targets.reshape(len(targets), -1).T
    return not all(is_constant_within(np.unique(ids, return_inverse=True)[1], column) for column in columns)


def report_leaky_columns(
    columns: Iterable[tuple[str, np.ndarray]],
    targets: np.ndarray,
    is_categorical: bool,
    target_title: str,
    input_name: str = "",
) -> None:
    """Report each of the named `columns` (N,) that alone predicts one of `targets` (N,) or (N, outputs).

    `input_name` is given if the network has several inputs. A network's only feature is never reported.
    """
    columns = list(columns)
    if len(targets) < _MIN_LEAKY_ROWS or targets.ndim > 2 or (len(columns) < 2 and not input_name):
        return
    step = len(targets) // _MAX_LEAKY_ROWS + 1
    target_columns = targets[::step].reshape(-1, targets[0].size).T[:_MAX_LEAKY_TARGETS]
    qualifier = f" of the input {input_name!r}" if input_name else ""
    for name, column in columns:
        scores = (
            compute_autocorrelation_along(column[::step], values, is_categorical) for values in target_columns
        )
        if any(score >= _MIN_LEAKY_AUTOCORRELATION for score in scores):
            report_critical(
                "leaky-column",
                f"The column {name!r}{qualifier} predicts {target_title} nearly alone, which may be target "
                "leakage. Exclude it, unless new data will have it before the target is known.",
            )
