"""Groups rows of numbers that are equal but for rounding or a little noise."""

import numpy as np

from minidl.data.leakage.union_find import UnionFind

# In standard deviations of each column. The widest one that chance would not satisfy is used.
_TOLERANCES = (0.1, 0.02, 0.004)
_MAX_EXPECTED_MATCHES = 0.01  # for one row, if the columns were independent
_MAX_GROUP_SIZE = 50  # a larger group is a dense region of the data
_MAX_SAMPLE_SIZE = 4000
_NORMAL_DECILE_RANGE = 2.56  # standard deviations between the first and the last decile
_CELL_SIDE = 10  # in tolerances
_HASHED_COLUMN_COUNT = 8
_ROUND_COUNT = 6


def estimate_column_scales(rows: np.ndarray) -> np.ndarray:
    """Return each column's standard deviation, estimated robustly from its deciles."""
    low, high = np.quantile(rows, [0.1, 0.9], axis=0)
    return np.where(high > low, (high - low) / _NORMAL_DECILE_RANGE, rows.std(0) + 1e-30)


def group_similar_rows(rows: np.ndarray) -> np.ndarray:
    """Return (N,) group ids for `rows` (N, columns). Exact duplicates alone form no groups here.

    Each round sorts the rows by their cell in a randomly shifted grid, and compares adjacent rows.
    """
    rng = np.random.default_rng(0)
    sample = np.nan_to_num(
        rows[rng.integers(len(rows), size=min(_MAX_SAMPLE_SIZE, 4 * len(rows)))].astype(float)
    )
    scales = estimate_column_scales(sample)
    differences = np.abs(np.diff(sample, axis=0)) / scales
    for tolerance in _TOLERANCES:
        match_probabilities = (differences < tolerance).mean(0)
        if len(rows) * match_probabilities.prod() < _MAX_EXPECTED_MATCHES:
            break
    else:
        return np.arange(len(rows))

    columns = np.argsort(match_probabilities)  # the most selective first
    union_find = UnionFind(len(rows))
    for _ in range(_ROUND_COUNT):
        order = _sort_by_cell(rows, columns[:_HASHED_COLUMN_COUNT], scales * tolerance * _CELL_SIDE, rng)
        left, right = order[:-1], order[1:]
        for column in columns:
            left_values = np.nan_to_num(rows[left, column].astype(float))
            right_values = np.nan_to_num(rows[right, column].astype(float))
            is_close = np.abs(right_values - left_values) <= tolerance * scales[column]
            left, right = left[is_close], right[is_close]
        if np.array_equal(rows[left], rows[right], equal_nan=True):
            break
        union_find.merge_pairs(left, right)
    return np.where(union_find.get_set_sizes() > _MAX_GROUP_SIZE, np.arange(len(rows)), union_find.roots)


def _sort_by_cell(
    rows: np.ndarray, columns: np.ndarray, cell_sides: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the row indices ordered by grid cell, and within a cell along a random direction."""
    keys = np.zeros(len(rows))
    for column in columns:
        positions = np.nan_to_num(rows[:, column]) / cell_sides[column]
        cells = np.floor(positions + rng.random())
        keys += cells * rng.uniform(1, 1e4) + positions * rng.uniform(-1e-3, 1e-3)
    return np.argsort(keys)
