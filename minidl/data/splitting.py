"""Computes a split without data leakage: dependent rows stay together, and later rows are held out."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from minidl.data.assignment import SplitAssignment
from minidl.data.dependence import detect_autocorrelation
from minidl.data.leakage.duplicates import find_duplicates, get_comparable_rows
from minidl.data.leakage.overlap import group_overlapping_windows
from minidl.data.leakage.subjects import group_inferred_subjects, group_input_ids
from minidl.data.leakage.union_find import UnionFind
from minidl.data.pipeline import Pipeline
from minidl.data.protocols import iterate_columns
from minidl.data.samples import Samples
from minidl.data.source import Source
from minidl.data.splits import assign_folds, split_by_time, split_randomly
from minidl.diagnostics import report_critical, report_info, report_warning
from minidl.errors import UserError
from minidl.utils.chunks import count_distinct
from minidl.utils.formatting import format_count

_MAX_TOLERATED_LEAK = 0.01  # of a held-out split; fewer duplicates cannot move a metric by over a point
_MAX_EXCLUDED_FRACTION = 0.5  # of the training rows, for having duplicates in a given held-out split
_MIN_VALIDATION_GROUPS = 20
_MAX_VALIDATION_FRACTION = 1 / 3


def assign_splits(
    source: Source, splits: Mapping[str, Samples], pipeline: Pipeline, seed: int, fold_count: int
) -> SplitAssignment:
    """Divide `splits["train"]` into training rows, `fold_count` folds, and the splits that the data lacks."""
    samples = splits["train"]
    if samples.backtest_rows is not None:
        if fold_count > 1:
            raise UserError(f"train.folds is {fold_count}, but a backtest validates this data; set it to 1")
        needs_refit = len(samples.backtest_rows.get("val", ())) > 0
        return SplitAssignment(len(samples), samples.backtest_rows, is_by_time=True, needs_refit=needs_refit)
    fractions = get_held_out_fractions(source, splits)
    strata = get_strata(samples, pipeline)
    splits = {"train": samples, **splits}
    duplicate_ids = dict(zip(splits, find_duplicates(list(splits.values()), pipeline), strict=True))
    is_included = _exclude_leaked_rows(duplicate_ids)
    if samples.weights is not None:
        is_included &= samples.weights > 0

    union_find = UnionFind(len(samples))
    for keys in (samples.groups, samples.origins, duplicate_ids["train"]):
        if keys is not None:
            union_find.merge_equal(keys)
    times = series = None
    if any(fractions.values()) or fold_count > 1:
        times, series = _select_times(source, samples, pipeline, any(fractions.values()))
        if times is None:
            is_included &= group_overlapping_windows(union_find, samples, pipeline, strata)
            group_input_ids(union_find, samples, pipeline, seed)
        if times is None and source.split is None and samples.groups is None:
            group_inferred_subjects(union_find, splits, pipeline, strata)

    rows = np.flatnonzero(is_included)
    if times is not None:
        needs_refit = not samples.continuous  # the end of a text matters no more than its start
    else:
        # Similar rows of numbers may be independent if their columns are correlated, so those do not count.
        is_rows = get_comparable_rows(samples, pipeline) is not None
        sample_count = (
            count_distinct(duplicate_ids["train"]) if is_rows else len(samples.find_first_indices(rows))
        )
        may_enlarge = fold_count == 1 and samples.groups is None
        needs_refit = may_enlarge and _enlarge_validation(fractions, sample_count, union_find.roots[rows])
    assignment = split_groups(rows, union_find.roots, strata, times, fractions, seed, fold_count)
    assignment.series = series
    assignment.needs_refit = needs_refit and len(assignment.rows.get("val", ())) > 0
    _hold_out_untrainable_rows(assignment, samples, pipeline)
    return assignment


def _hold_out_untrainable_rows(assignment: SplitAssignment, samples: Samples, pipeline: Pipeline) -> None:
    """Move the training rows that a task can only evaluate to "val"; if the data has its own, drop them."""
    for name, task in pipeline.tasks.items():
        mask = task.find_untrainable_rows(samples.targets[name])
        if mask is None or not mask.any():
            continue
        rows = assignment.rows
        is_moved = mask[rows["train"]]
        if is_moved.all():
            raise UserError("the training split has no normal sample; add some, or lower data.validation")
        if "val" in rows:
            rows["val"] = np.union1d(rows["val"], rows["train"][is_moved])
        rows["train"] = rows["train"][~is_moved]
        assignment.needs_refit = False
        count = format_count(len(samples.find_first_indices(np.flatnonzero(mask))), "sample")
        message = f"training omits {count} labeled as anomalies, such as {samples.name(int(mask.argmax()))}"
        report_info("anomalies-held-out", message)


def _enlarge_validation(fractions: dict[str, float], sample_count: int, groups: np.ndarray) -> bool:
    """Raise the default `fractions["val"]` if `sample_count` samples form few `groups`.

    Return whether it was raised. On a few independent samples, the best of many epochs can score anything.
    """
    if fractions.get("val") != Source.validation:
        return False
    group_count = count_distinct(groups)
    fraction = min(
        _MIN_VALIDATION_GROUPS / group_count, _MAX_VALIDATION_FRACTION * (1 - fractions.get("test", 0))
    )
    if 2 * group_count > sample_count or fraction <= fractions["val"]:
        return False
    fractions["val"] = fraction
    report_info(
        "validation-enlarged",
        f"the samples form only {group_count} independent groups, so {fraction:.0%} are "
        "held out for validation",
    )
    return True


def get_held_out_fractions(source: Source, splits: Mapping[str, Samples]) -> dict[str, float]:
    """Return the fraction to hold out for each split that the data does not come with."""
    fractions = {"test": source.test, "val": source.validation}
    return {name: fraction for name, fraction in fractions.items() if name not in splits}


def get_strata(samples: Samples, pipeline: Pipeline) -> np.ndarray:
    """Return the (N,) class ids of the first output that has any, or zeros."""
    for name, task in pipeline.tasks.items():
        strata = task.get_strata(samples.targets[name])
        if strata is not None:
            return strata
    return np.zeros(len(samples), np.int32)


def split_groups(
    rows: np.ndarray,
    groups: np.ndarray,
    strata: np.ndarray,
    times: np.ndarray | None,
    fractions: dict[str, float],
    seed: int,
    fold_count: int,
) -> SplitAssignment:
    """Assign `rows` by `times`, or randomly if that is None. `groups`, `strata` and `times` are (N,).

    In a random split, cross-validation replaces the validation split. In a split by time it cannot, since
    each fold's model has seen the times around its fold.
    """
    _, first_indices, group_numbers = np.unique(groups[rows], return_index=True, return_inverse=True)
    local_groups = first_indices[group_numbers]
    if times is not None:
        indices = split_by_time(local_groups, times[rows], fractions)
    else:
        if fold_count > 1:
            fractions = {name: fraction for name, fraction in fractions.items() if name != "val"}
        indices = split_randomly(local_groups, strata[rows], fractions, seed)
    assignment = SplitAssignment(
        row_count=len(groups),
        rows={name: rows[split_indices] for name, split_indices in indices.items()},
        groups=groups if len(first_indices) < len(rows) else None,
        is_by_time=times is not None,
    )
    if fold_count > 1:
        train_indices = indices["train"]
        train_strata = strata[rows[train_indices]]
        assignment.folds = assign_folds(local_groups[train_indices], train_strata, fold_count, seed)
    return assignment


def merge_validation_rows(assignment: SplitAssignment, strata: np.ndarray, seed: int) -> SplitAssignment:
    """Return `assignment` with its validation rows added to training, and its folds drawn again."""
    merged_names = assignment.rows.keys() - {"test"}
    train_rows = np.sort(np.concatenate([assignment.rows[name] for name in merged_names]))
    rows = assignment.rows | {"train": train_rows, "val": train_rows[:0]}
    folds = None
    if assignment.folds is not None:
        groups = train_rows if assignment.groups is None else assignment.groups[train_rows]
        folds = assign_folds(groups, strata[train_rows], int(assignment.folds.max()) + 1, seed)
    return dataclasses.replace(assignment, rows=rows, folds=folds, needs_refit=False)


def _select_times(
    source: Source, samples: Samples, pipeline: Pipeline, may_infer: bool
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Return the (N,) times to split by, or None for a random split; and the (N,) series ids, if any."""
    is_requested = source.split == "time"
    if not is_requested and not (may_infer and source.split is None and samples.groups is None):
        return None, None
    if samples.times is None:
        return (np.arange(len(samples), dtype=float) if is_requested else None), None
    if samples.series is not None:
        series = np.unique(samples.series, return_inverse=True)[1]
        candidates = [series]
    else:
        series = None
        candidates = [
            values
            for name, raw in samples.inputs.items()
            for _, values in iterate_columns(pipeline.encoders[name], raw)
        ]
    for name, task in pipeline.tasks.items():
        for target in task.get_target_columns(samples.targets[name])[:1]:
            result = detect_autocorrelation(samples.times, target.values, target.is_categorical, candidates)
            if result.is_autocorrelated:
                if not is_requested:
                    report_info(
                        "split-by-time", "the targets are autocorrelated, so the latest samples are held out"
                    )
                return samples.times, (result.series if series is None else series)
    return (samples.times, series) if is_requested else (None, None)


def _exclude_leaked_rows(duplicate_ids: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return (N,) bool: the training rows to keep, given each split's ids that are equal for duplicates.

    A held-out split that comes with the data stays whole, so its duplicates leave the training split.
    """
    train_ids = duplicate_ids["train"]
    is_included = np.ones(len(train_ids), bool)
    for name, ids in duplicate_ids.items():
        if name == "train":
            continue
        leaked_fraction = np.isin(ids, train_ids).mean()
        if leaked_fraction <= _MAX_TOLERATED_LEAK:
            continue
        is_duplicate = np.isin(train_ids, ids)
        if (is_duplicate | ~is_included).mean() > _MAX_EXCLUDED_FRACTION:
            report_critical(
                "data-leakage",
                f"Data leakage: {leaked_fraction:.0%} of the {name} split duplicates training samples, "
                "so its metrics are too optimistic.",
            )
        else:
            is_included &= ~is_duplicate
            sample_count = format_count(int(is_duplicate.sum()), "training sample")
            report_warning("duplicates-excluded", f"excluded {sample_count} that the {name} split has too")
    return is_included
