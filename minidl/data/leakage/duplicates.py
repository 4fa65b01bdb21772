"""Finds duplicate and near-duplicate samples, within a split and across the splits that the data comes in."""

import math
from collections.abc import Sequence

import numpy as np

from minidl.data.image_signatures import compute_signatures
from minidl.data.leakage.images import group_similar_images
from minidl.data.leakage.rows import group_similar_rows
from minidl.data.leakage.union_find import UnionFind
from minidl.data.pipeline import Pipeline
from minidl.data.protocols import DuplicateKeys
from minidl.data.samples import Samples, hash_arrays
from minidl.utils.chunks import get_mapped_file, iterate_chunks
from minidl.utils.shapes import reshape_samples

MAX_COMPARED_COLUMNS = 256  # wider rows never repeat by chance, and are compared at a stride

# Inputs with few possible values repeat, as new data will repeat them. Such rows are not duplicates.
_MAX_EXPECTED_COUNT = 0.1  # of a duplicate row, if the columns were independent
# Correlated columns make the most frequent rows look unlikely, so those need stronger evidence.
_FREQUENT_FRACTION = 0.02
_FREQUENT_COUNT = 10
_MAX_EXPECTED_COUNT_IF_FREQUENT = 1e-7
_MIN_DISTINCT_COUNT = 16  # with fewer distinct rows there is no such evidence
# If more repeats than both of these have another target than their first occurrence, none is a duplicate.
_MAX_CONFLICT_FRACTION = 0.2
_MAX_CONFLICT_COUNT = 10
_PSEUDOCOUNT = 1e-3  # for a value that no other row has

_MIN_SHARED_IMAGE_FRACTION = 0.05  # the splits of a large set share this many near-duplicates by chance


def find_duplicates(splits: Sequence[Samples], pipeline: Pipeline) -> list[np.ndarray]:
    """Return an id for each row of the validated `splits`, training first. Duplicates have equal ids."""
    split_ends = np.cumsum([len(samples) for samples in splits])
    union_find = UnionFind(int(split_ends[-1]))
    _merge_exact_duplicates(union_find, splits)
    _merge_similar_images(union_find, splits, pipeline)
    _merge_similar_rows(union_find, splits, pipeline)
    for name, encoder in pipeline.encoders.items():
        if isinstance(encoder, DuplicateKeys):
            split_keys = [encoder.compute_duplicate_keys(samples.inputs[name]) for samples in splits]
            keys = np.concatenate(
                [np.zeros(0, np.uint64), *(keys for keys in split_keys if keys is not None)]
            )
            union_find.merge_equal(keys[keys != 0], np.flatnonzero(keys))
    return np.split(union_find.roots, split_ends[:-1])


def _merge_exact_duplicates(union_find: UnionFind, splits: Sequence[Samples]) -> None:
    """Merge the rows of `splits` that have equal inputs, unless the repeats could be coincidental."""
    hashes = np.concatenate([samples.input_hashes for samples in splits])
    _, first_rows, distinct_numbers, counts = np.unique(
        hashes, return_index=True, return_inverse=True, return_counts=True
    )
    if len(first_rows) == len(hashes):
        return
    rows = np.arange(len(hashes))
    originals = first_rows[distinct_numbers]
    column_count = sum(math.prod(raw.shape[1:]) for raw in splits[0].inputs.values())
    if column_count <= MAX_COMPARED_COLUMNS and all(samples.digests is None for samples in splits):
        target_hashes = np.concatenate([hash_arrays(samples.targets) for samples in splits])
        has_conflict = target_hashes != target_hashes[originals]
        repeat_count = len(rows) - len(first_rows)
        if has_conflict.sum() > max(_MAX_CONFLICT_COUNT, _MAX_CONFLICT_FRACTION * repeat_count):
            return
        is_consistent = np.bincount(distinct_numbers, has_conflict) == 0
        rows = rows[_exceeds_chance(splits, first_rows, counts, is_consistent)[distinct_numbers]]
    union_find.merge_pairs(rows, originals[rows])


def _exceeds_chance(
    splits: Sequence[Samples], first_rows: np.ndarray, counts: np.ndarray, is_consistent: np.ndarray
) -> np.ndarray:
    """Return whether each distinct row's repeats are too unlikely to be chance.

    For each distinct row, `first_rows` has its index, `counts` its occurrences, and `is_consistent` whether
    they all have one target.
    """
    row_count = counts.sum()
    log_expected_counts = np.full(len(first_rows), math.log(row_count))
    for name in splits[0].inputs:
        inputs = np.concatenate([samples.inputs[name].reshape(len(samples), -1) for samples in splits])
        for column in inputs[first_rows].T:
            value_numbers = np.unique(column, return_inverse=True)[1]
            # A row's own repeats are in question, so they are no evidence that its values are common.
            other_counts = np.bincount(value_numbers, counts)[value_numbers] - counts
            log_expected_counts += np.log((other_counts + _PSEUDOCOUNT) / row_count)
    is_frequent = counts > max(_FREQUENT_COUNT, _FREQUENT_FRACTION * row_count)
    is_unlikely = log_expected_counts <= math.log(_MAX_EXPECTED_COUNT)
    is_implausible = is_consistent & (log_expected_counts <= math.log(_MAX_EXPECTED_COUNT_IF_FREQUENT))
    return np.where(is_frequent, is_implausible & (len(first_rows) >= _MIN_DISTINCT_COUNT), is_unlikely)


def compute_entry_signatures(samples: Samples, pipeline: Pipeline) -> np.ndarray | None:
    """Return the signature of each entry's middle row in the first image input, or None if there is none.

    The rows' signatures are cached in `samples`.
    """
    for name, spec in pipeline.ports.items():
        raw = samples.inputs[name]
        is_flattened_image = len(spec.shape) == 1 and raw.ndim in (3, 4) and raw.dtype == np.uint8
        if len(spec.shape) != 3 and not is_flattened_image:
            continue
        if samples.signatures is None:
            chunks = iterate_chunks(raw)
            if not is_flattened_image:
                chunks = (reshape_samples(chunk, spec.shape) for chunk in chunks)
            samples.signatures = np.concatenate([compute_signatures(chunk) for chunk in chunks])
        first_rows = samples.find_first_indices(np.arange(len(samples)))
        return samples.signatures[first_rows + np.diff(first_rows, append=len(samples)) // 2]
    return None


def _merge_similar_images(union_find: UnionFind, splits: Sequence[Samples], pipeline: Pipeline) -> None:
    """Merge the rows of `splits` whose images are near-duplicates, if the inputs have signatures."""
    output_name, task = next(iter(pipeline.tasks.items()))
    signatures = []
    classes = []
    row_counts = []
    for samples in splits:
        entry_signatures = compute_entry_signatures(samples, pipeline)
        if entry_signatures is None:
            return
        signatures.append(entry_signatures)
        first_rows = samples.find_first_indices(np.arange(len(samples)))
        row_counts.append(np.diff(first_rows, append=len(samples)))
        strata = task.get_strata(samples.targets[output_name])
        classes.append(np.zeros_like(first_rows) if strata is None else strata[first_rows])
    groups = group_similar_images(np.concatenate(signatures), np.concatenate(classes))
    first_groups, *other_groups = np.split(groups, np.cumsum([len(ids) for ids in classes])[:-1])
    for number, split_groups in enumerate(other_groups, start=1):
        if np.isin(split_groups, first_groups).mean() < _MIN_SHARED_IMAGE_FRACTION:
            split_groups += number * len(groups)  # a view of `groups`, whose ids are now this split's alone
    union_find.merge_equal(groups.repeat(np.concatenate(row_counts)))


def get_comparable_rows(samples: Samples, pipeline: Pipeline) -> np.ndarray | None:
    """Return the inputs as (N, columns) if they are one array of real rows or signals in memory, or None."""
    if len(samples.inputs) > 1:
        return None
    (raw,) = samples.inputs.values()
    kinds = "fiu" if len(pipeline.input_shape) == 2 else "f"  # a signal may be an instrument's integers
    if raw.ndim not in (2, 3) or raw.dtype.kind not in kinds or get_mapped_file(raw):
        return None
    if len(samples.find_first_indices(np.arange(len(raw)))) < len(raw):
        return None
    rows = raw.reshape(len(raw), -1)
    return rows[:, :: rows.shape[1] // MAX_COMPARED_COLUMNS + 1]


def _merge_similar_rows(union_find: UnionFind, splits: Sequence[Samples], pipeline: Pipeline) -> None:
    arrays = [get_comparable_rows(samples, pipeline) for samples in splits]
    comparable_arrays = [rows for rows in arrays if rows is not None]
    if len(comparable_arrays) < len(arrays) or len({rows.shape[1] for rows in comparable_arrays}) > 1:
        return
    rows = comparable_arrays[0] if len(arrays) == 1 else np.concatenate(comparable_arrays)
    union_find.merge_pairs(np.arange(len(rows)), group_similar_rows(rows))
