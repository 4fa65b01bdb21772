"""Groups the samples of one subject, such as a patient, a speaker or an object.

A subject may have an id that is also an input, an id in the file names, or no id but isolated clusters of
rows.
"""

import os
import re
from collections.abc import Iterator, Mapping

import numpy as np

from minidl.data.dependence import compute_autocorrelation_along, is_constant_within
from minidl.data.image_signatures import get_thumbnails
from minidl.data.leakage.clusters import find_clusters
from minidl.data.leakage.duplicates import compute_entry_signatures, get_comparable_rows
from minidl.data.leakage.images import normalize_thumbnails
from minidl.data.leakage.neighbors import find_neighbors
from minidl.data.leakage.union_find import UnionFind
from minidl.data.pipeline import Pipeline
from minidl.data.samples import Samples
from minidl.diagnostics import report_info
from minidl.tasks import TargetColumn
from minidl.utils.chunks import count_distinct

_OPT_OUT = "each stays in one split; data.split=random turns that off"
_MIN_SUBJECTS_PER_CLASS = 3  # on average; fewer are the classes themselves
_MAX_SAMPLE_SIZE = 2000  # of the files whose nearest neighbors are found

# Ids that are inputs. Some are held out whole, so that there are metrics for new ids as well as known ones.
_NEW_ID_FRACTION = 1 / 8
_MIN_ID_COUNT = 24  # of fewer ids, every one is needed for training

# Ids in file names.
_FIELD_PATTERNS = (re.compile(r"[^\W_]+"), re.compile(r"[^\W\d_]+|\d+"))  # p12_a3 is p12 a3, or p 12 a 3
_MAX_FIELD_COUNT = 8
_MIN_SUBJECT_COUNT = 5  # fewer values are a category, such as a camera or a side
_MIN_NEIGHBOR_AGREEMENT = 0.3  # beyond chance, with which a file's nearest neighbor has the same id
_MIN_Z_SCORE = 4

_MIN_TARGET_AUTOCORRELATION = 0.7  # within clusters of rows; less is not worth memorizing


def group_input_ids(union_find: UnionFind, samples: Samples, pipeline: Pipeline, seed: int) -> None:
    """Merge by each column of `samples.subjects` that fixes the target, and by some ids of one other."""
    targets = _get_target_columns(samples, pipeline)
    id_columns = []
    for column_name, ids in samples.subjects.items():
        ids = np.unique(ids, return_inverse=True)[1]
        if targets and all(is_constant_within(ids, target.values) for target in targets):
            union_find.merge_equal(ids)
            report_info(
                "subjects-grouped", f"the column {column_name!r} identifies subjects; each stays in one split"
            )
        elif ids.max() + 1 >= _MIN_ID_COUNT:
            id_columns.append(ids)
    if id_columns:
        # Two columns would chain most rows together. That with the fewest ids has the fewest new ids by
        # chance.
        ids = min(id_columns, key=np.max)
        id_count = ids.max() + 1
        is_new = np.random.default_rng([seed, 4]).permutation(id_count) < _NEW_ID_FRACTION * id_count
        rows = np.flatnonzero(is_new[ids])
        union_find.merge_equal(ids[rows], rows)


def _get_target_columns(samples: Samples, pipeline: Pipeline) -> list[TargetColumn]:
    columns = []
    for name, task in pipeline.tasks.items():
        columns += task.get_target_columns(samples.targets[name])
    return columns


def find_id_subsets(
    samples: Samples,
    rows: np.ndarray,
    folds: np.ndarray | None,
    train_rows: np.ndarray,
    train_folds: np.ndarray | None,
) -> dict[str, np.ndarray]:
    """Return masks of the held-out `rows` whose id in each column of `samples.subjects` is known or new.

    If `folds` is given, the rows are training rows, and an id is known if it occurs in another fold.
    """
    subsets = {}
    for column_name, ids in samples.subjects.items():
        ids = np.unique(ids, return_inverse=True)[1]
        if folds is None or train_folds is None:
            is_known = np.isin(ids[rows], ids[train_rows])
        else:
            counts = np.zeros((ids.max() + 1, train_folds.max() + 1), np.int64)
            np.add.at(counts, (ids[train_rows], train_folds), 1)
            is_known = counts.sum(1)[ids[rows]] > counts[ids[rows], folds]
        if is_known.any() and not is_known.all():
            subsets[f"known {column_name!r}"] = is_known
            subsets[f"new {column_name!r}"] = ~is_known
    return subsets


def group_inferred_subjects(
    union_find: UnionFind, splits: Mapping[str, Samples], pipeline: Pipeline, strata: np.ndarray
) -> None:
    """Merge the rows of `splits["train"]` whose file names or values show one subject. `strata` is (N,)."""
    samples = splits["train"]
    if samples.digests is not None and os.path.isfile(samples.name(0)):
        _group_by_file_name(union_find, splits, pipeline, strata)
    rows = get_comparable_rows(samples, pipeline)
    if rows is not None and not samples.subjects and len(pipeline.input_shape) < 3:
        clusters = find_clusters(rows, union_find.roots)
        if clusters is not None:
            _group_clusters(union_find, clusters, _get_target_columns(samples, pipeline), strata)


def _group_by_file_name(
    union_find: UnionFind, splits: Mapping[str, Samples], pipeline: Pipeline, strata: np.ndarray
) -> None:
    """Merge by the field of the file names that best identifies subjects, if any does."""
    samples = splits["train"]
    first_rows = samples.find_first_indices(np.arange(len(samples)))
    classes = strata[first_rows]
    neighbors = None
    candidates = []
    for field_key, values in _iterate_fields(samples):
        distinct_values, ids, counts = np.unique(values, return_inverse=True, return_counts=True)
        if len(counts) < _MIN_SUBJECT_COUNT or (counts[ids] > 1).mean() < 0.5:
            continue
        is_nested = classes.any() and is_constant_within(ids, classes)
        if is_nested and len(counts) < _MIN_SUBJECTS_PER_CLASS * len(np.unique(classes)):
            continue
        if not is_nested:
            if neighbors is None:
                neighbors = _find_nearest_entries(samples, pipeline, union_find.roots[first_rows])
            if not _predicts_neighbors(ids, classes, *neighbors):
                continue
        # If the given test split has the same subjects, new data is expected to have them too.
        held_out = [other for name, other in splits.items() if name != "train"]
        held_out_values = [dict(_iterate_fields(other)).get(field_key, [""]) for other in held_out]
        if not any(np.isin(other, distinct_values).mean() > 0.5 for other in held_out_values):
            candidates.append((not is_nested, len(counts), values[0], ids))
    if candidates:
        _, subject_count, example, ids = min(candidates, key=lambda candidate: candidate[:2])
        union_find.merge_equal(ids, first_rows)
        report_info(
            "subjects-grouped",
            f"the file names have {subject_count:,} subject ids, such as {example!r}; {_OPT_OUT}",
        )


def _iterate_fields(samples: Samples) -> Iterator[tuple[tuple[int, int], list[str]]]:
    """Yield a key for each field of the entries' relative paths, and its value in each path."""
    paths = [samples.name(row) for row in samples.find_first_indices(np.arange(len(samples))).tolist()]
    prefix_length = len(os.path.commonpath({os.path.dirname(path) for path in paths}))
    # The first directory is the class, whose name may have any number of fields.
    stems = [path[prefix_length + 1 :].split(os.sep, 1)[-1].rpartition(".")[0] for path in paths]
    previous_fields = None
    for pattern_number, pattern in enumerate(_FIELD_PATTERNS):
        fields = [pattern.findall(stem) for stem in stems]
        if fields == previous_fields:
            return
        previous_fields = fields
        for index in range(min(_MAX_FIELD_COUNT, *map(len, fields))):
            yield (pattern_number, index), [path_fields[index] for path_fields in fields]


def _find_nearest_entries(
    samples: Samples, pipeline: Pipeline, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return some entries and the entry most similar to each.

    Of each of `groups` (entries,), one takes part.
    """
    entries = np.unique(groups, return_index=True)[1]
    entries = np.sort(np.random.default_rng(0).permutation(entries)[:_MAX_SAMPLE_SIZE])
    signatures = compute_entry_signatures(samples, pipeline)
    if signatures is not None:
        points = normalize_thumbnails(get_thumbnails(signatures[entries]))
    else:
        raw = next(iter(samples.inputs.values()))
        first_rows = samples.find_first_indices(np.arange(len(samples)))
        step = raw[0].size // 1024 | 1  # odd, so that it does not follow the channels
        points = np.nan_to_num(
            np.stack([raw[row].ravel()[::step] for row in first_rows[entries]]).astype(np.float32)
        )
    if len(entries) < 2:
        return entries, entries
    return entries, entries[find_neighbors(points, np.arange(len(entries)), 1)[0][:, 0]]


def _predicts_neighbors(
    ids: np.ndarray, classes: np.ndarray, entries: np.ndarray, neighbors: np.ndarray
) -> bool:
    """Return whether `entries` share `ids` with their `neighbors` more often than their `classes` explain."""
    counts = np.zeros((classes.max() + 1, ids.max() + 1))
    np.add.at(counts, (classes[entries], ids[entries]), 1)
    neighbor_classes = classes[neighbors]
    is_same_class = neighbor_classes == classes[entries]  # then the entry itself is counted
    other_counts = (counts.sum(1)[neighbor_classes] - is_same_class).clip(1)
    same_id_counts = counts[neighbor_classes, ids[entries]] - is_same_class
    chance = np.mean(same_id_counts / other_counts)
    excess = np.mean(ids[entries] == ids[neighbors]) - chance
    # Neighbors are often mutual, so only half of the pairs are independent.
    standard_error = np.sqrt(2 * max(chance, 1 / len(entries)) * (1 - chance) / len(entries))
    return bool(
        chance < 0.5 and excess > max(_MIN_NEIGHBOR_AGREEMENT * (1 - chance), _MIN_Z_SCORE * standard_error)
    )


def _group_clusters(
    union_find: UnionFind, clusters: np.ndarray, targets: list[TargetColumn], strata: np.ndarray
) -> None:
    """Merge `clusters` (N,) if they predict a target, and are not the classes themselves."""
    cluster_count = count_distinct(clusters)
    if cluster_count < _MIN_SUBJECTS_PER_CLASS * len(np.unique(strata)):
        return
    # Of the adjacent pairs in a random order of the clusters, only this fraction lies within one.
    pair_fraction = 1 - cluster_count / len(clusters)
    shuffled_clusters = np.random.default_rng(0).permutation(len(clusters))[clusters]
    autocorrelations = (compute_autocorrelation_along(shuffled_clusters, *target) for target in targets)
    if any(value >= _MIN_TARGET_AUTOCORRELATION * pair_fraction for value in autocorrelations):
        union_find.merge_equal(clusters)
        report_info(
            "subjects-grouped",
            f"the rows form {cluster_count:,} isolated clusters with similar targets, as repeated "
            f"measurements of subjects do; {_OPT_OUT}",
        )
