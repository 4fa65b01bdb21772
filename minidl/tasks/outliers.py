"""Tells mistyped regression targets from rare large ones."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from minidl.utils.chunks import compute_inlier_range

MIN_GENUINE_OUTLIERS = 2  # nothing tells a single one from a typo
SIGNIFICANCE_LEVEL = 0.05  # for the test that an input column explains outliers, over all columns

# A nonnegative target has a long tail, and suits a log link, beyond all of these.
MIN_SAMPLE_COUNT = 100
MIN_SKEWNESS = 1.0
MIN_COEFFICIENT_OF_VARIATION = 0.2


def has_long_tail(targets: np.ndarray) -> bool:
    """Return whether `targets` (N,) are nonnegative and right-skewed, apart from their outliers."""
    if len(targets) < MIN_SAMPLE_COUNT or not np.isfinite(targets).all() or targets.min() < 0:
        return False
    targets = targets.astype(np.float64)
    targets = targets.clip(*compute_inlier_range(targets))
    deviations = targets - targets.mean()
    is_skewed = np.mean(deviations**3) > MIN_SKEWNESS * deviations.std() ** 3
    return bool(is_skewed and deviations.std() > MIN_COEFFICIENT_OF_VARIATION * targets.mean())


def has_rare_large_values(targets: np.ndarray) -> bool:
    """Return whether `targets` (N,) are nonnegative, with several high outliers that may be genuine."""
    if not np.isfinite(targets).all() or targets.min() < 0:
        return False
    _, high = compute_inlier_range(targets.astype(np.float64))
    return bool(np.count_nonzero(targets > high) >= MIN_GENUINE_OUTLIERS)


def compute_target_range(
    targets: np.ndarray, read_columns: Callable[[], Iterator[np.ndarray]]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (size,) minimum and maximum of `targets` (N, size), without the outliers that are errors.

    `read_columns` yields the (N,) values of each input column. An outlier is genuine if it is one of
    several that some column explains. Where the inputs have no columns, being one of several is enough.
    """
    low, high = compute_inlier_range(targets)
    for index, values in enumerate(targets.T):
        for is_outlier in (values < low[index], values > high[index]):
            genuine = values[_select_genuine_outliers(np.flatnonzero(is_outlier), read_columns)]
            low[index] = genuine.min(initial=low[index])
            high[index] = genuine.max(initial=high[index])
    return low, high


def _select_genuine_outliers(
    rows: np.ndarray, read_columns: Callable[[], Iterator[np.ndarray]]
) -> np.ndarray:
    """Return those of the outliers' `rows` that are not errors."""
    if len(rows) < MIN_GENUINE_OUTLIERS:
        return rows[:0]
    clusters = [_find_tightest_cluster(column, rows) for column in read_columns()]
    if not clusters:
        return rows
    log_p_value, cluster_rows = min(clusters, key=lambda cluster: cluster[0])
    is_significant = log_p_value < math.log(SIGNIFICANCE_LEVEL / len(clusters))  # Bonferroni's correction
    return cluster_rows if is_significant else rows[:0]


def _find_tightest_cluster(column: np.ndarray, rows: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the least likely concentration, in `column` (N,), of all `rows` or of their majority.

    The result is a bound on the log-probability that random rows are as concentrated, and those rows.
    """
    sorted_column = np.sort(column)
    rows = rows[np.argsort(column[rows])]
    first_ranks = np.searchsorted(sorted_column, column[rows], "left")
    end_ranks = np.searchsorted(sorted_column, column[rows], "right")
    clusters = []
    for size in (len(rows), len(rows) // 2 + 1):
        spans = end_ranks[size - 1 :] - first_ranks[: len(rows) - size + 1]
        start = spans.argmin()
        log_combinations = math.log(math.comb(len(rows), size) * size)
        log_p_value = log_combinations + (size - 1) * math.log(spans[start] / len(column))
        is_inside = (first_ranks >= first_ranks[start]) & (end_ranks <= end_ranks[start + size - 1])
        clusters.append((log_p_value, rows[is_inside]))
    return min(clusters, key=lambda cluster: cluster[0])
