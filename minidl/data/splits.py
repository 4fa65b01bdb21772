"""Grouped, stratified and time-ordered splits of row indices.

`groups` is always (N,) ids below N, and rows with equal ids stay together. `strata` is (N,) class ids.
`fractions` maps the name of each held-out split to its fraction of the rows.
"""

import numpy as np

from minidl.errors import UserError


def split_randomly(
    groups: np.ndarray, strata: np.ndarray, fractions: dict[str, float], seed: int
) -> dict[str, np.ndarray]:
    """Return the ascending rows of "train" and of each held-out split. A group's id must be one of its rows.

    Each stratum's groups are shuffled and laid along the interval [0, 1], whose start is held out.
    """
    group_sizes = np.bincount(groups)
    group_ids = np.random.default_rng([seed, 1]).permutation(np.flatnonzero(group_sizes))
    group_ids = group_ids[np.argsort(strata[group_ids], kind="stable")]
    group_sizes = group_sizes[group_ids]
    group_strata = strata[group_ids]
    stratum_sizes = np.bincount(group_strata, group_sizes)
    stratum_starts = np.cumsum(stratum_sizes) - stratum_sizes
    ends = np.cumsum(group_sizes) - stratum_starts[group_strata]
    positions = (ends - group_sizes / 2) / stratum_sizes[group_strata]
    is_available = ends < stratum_sizes[group_strata]  # each stratum keeps its last group for training
    split_of_group = np.zeros(len(groups), np.int8)
    boundary = 0.0
    for split_number, fraction in enumerate(fractions.values(), start=1):
        if not fraction:
            continue
        boundary += fraction
        is_selected = is_available & (positions < boundary)
        if is_available.any() and not is_selected.any():  # every group is larger than the fraction
            is_selected[np.flatnonzero(is_available)[positions[is_available].argmin()]] = True
        split_of_group[group_ids[is_selected]] = split_number
        is_available &= ~is_selected
    return _list_rows(split_of_group[groups], fractions)


def split_by_time(
    groups: np.ndarray, times: np.ndarray, fractions: dict[str, float]
) -> dict[str, np.ndarray]:
    """Like `split_randomly`, but each held-out split takes the latest rows that remain.

    A group counts at its earliest time, and a NaN in `times` (N,) is the earliest of all.
    """
    group_times = np.full(len(groups), np.inf)
    np.minimum.at(group_times, groups, np.nan_to_num(times, nan=-np.inf))
    _, time_of_row, row_counts = np.unique(group_times[groups], return_inverse=True, return_counts=True)
    later_fractions = (len(groups) - np.cumsum(row_counts) + row_counts / 2) / len(groups)
    split_of_time = np.zeros(len(row_counts), np.int8)
    boundary = 0.0
    end = len(row_counts)
    for split_number, fraction in enumerate(fractions.values(), start=1):
        boundary += fraction
        max_start = end - 1 if fraction else end  # it gets at least one time, and so does training
        start = max(1, min(max_start, int(np.count_nonzero(later_fractions >= boundary))))
        split_of_time[start:end] = split_number
        end = min(start, end)
    return _list_rows(split_of_time[time_of_row], fractions)


def _list_rows(split_numbers: np.ndarray, fractions: dict[str, float]) -> dict[str, np.ndarray]:
    return {
        name: np.flatnonzero(split_numbers == number) for number, name in enumerate(["train", *fractions])
    }


def assign_folds(groups: np.ndarray, strata: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Return (N,) int8 folds for stratified group k-fold: groups go round-robin, by stratum and then size."""
    _, first_rows, group_of_row, group_sizes = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    group_count = len(first_rows)
    if group_count < fold_count:
        raise UserError(
            f"train.folds is {fold_count}, but the data has only {group_count} distinct samples or groups"
        )
    order = np.random.default_rng([seed, 3]).permutation(group_count)
    order = order[np.lexsort((-group_sizes[order], strata[first_rows][order]))]
    fold_of_group = np.empty(group_count, np.int8)
    fold_of_group[order] = np.arange(group_count) % fold_count
    return fold_of_group[group_of_row]


def resample_by_weight(weights: np.ndarray, count: int, offset: float = 0.5) -> np.ndarray:
    """Return `count` ascending indices into `weights` by systematic resampling. `offset` is in [0, 1)."""
    positions = (np.arange(count) + offset) * weights.sum() / count
    return np.searchsorted(np.cumsum(weights), positions, "right")
