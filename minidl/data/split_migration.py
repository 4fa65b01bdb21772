"""Recovers the split of a model file of format 1 or 2, which stored only its fingerprint."""

import collections
import contextlib
import csv
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from minidl.data.assignment import SplitAssignment
from minidl.data.leakage.union_find import UnionFind
from minidl.data.pipeline import Pipeline
from minidl.data.samples import Samples
from minidl.data.source import Source
from minidl.data.splitting import get_held_out_fractions, get_strata, split_groups


def recover_assignment(
    source: Source,
    splits: Mapping[str, Samples],
    pipeline: Pipeline,
    seed: int,
    fold_count: int,
    splits_csv: Path | None,
) -> SplitAssignment | None:
    """Return the assignment that has the pipeline's fingerprint, or None if no candidate has."""
    for assignment in _iterate_candidates(source, splits, pipeline, seed, fold_count, splits_csv):
        if assignment.compute_fingerprint(splits) == pipeline.fingerprint:
            return assignment
    return None


def _iterate_candidates(
    source: Source,
    splits: Mapping[str, Samples],
    pipeline: Pipeline,
    seed: int,
    fold_count: int,
    splits_csv: Path | None,
) -> Iterator[SplitAssignment]:
    """Yield the split in splits.csv, then the random splits with and without exact duplicates grouped."""
    samples = splits["train"]
    fractions = get_held_out_fractions(source, splits)
    if splits_csv is not None:
        with contextlib.suppress(OSError, ValueError, csv.Error):  # the file may be absent or edited
            yield _read_splits_file(splits_csv, splits, list(fractions), fold_count)
    union_find = UnionFind(len(samples))
    for keys in (samples.groups, samples.origins):
        if keys is not None:
            union_find.merge_equal(keys)
    rows = np.arange(len(samples))
    strata = get_strata(samples, pipeline)
    yield split_groups(rows, union_find.roots.copy(), strata, None, fractions, seed, fold_count)
    union_find.merge_equal(samples.input_hashes)
    yield split_groups(rows, union_find.roots, strata, None, fractions, seed, fold_count)


def _read_splits_file(
    path: Path, splits: Mapping[str, Samples], held_out_names: list[str], fold_count: int
) -> SplitAssignment:
    """Return the assignment in a splits.csv, whose rows are an entry's name and its split or "fold N"."""
    with open(path, newline="", encoding="utf-8", errors="surrogateescape") as file:
        listed_names, listed_labels = zip(*list(csv.reader(file))[1:], strict=True)
    labels_by_name: dict[str, collections.deque[str]] = collections.defaultdict(collections.deque)
    for name, label in zip(_remove_common_prefix(listed_names), listed_labels, strict=True):
        labels_by_name[name].append(label)

    samples = splits["train"]
    first_rows = samples.find_first_indices(np.arange(len(samples)))
    names = [samples.name(row) for row in first_rows.tolist()]
    names += [other.name(0) for other in splits.values()]  # the listing's prefix is common to these too
    entry_labels = [
        labels_by_name[name].popleft() if labels_by_name[name] else "excluded"
        for name in _remove_common_prefix(tuple(names))[: len(first_rows)]
    ]
    labels = np.array(entry_labels).repeat(np.diff(first_rows, append=len(samples)))

    is_fold = np.strings.startswith(labels, "fold ")
    rows = {"train": np.flatnonzero(is_fold | (labels == "train"))}
    for name in held_out_names:
        if name != "val" or fold_count == 1 or (labels == "val").any():
            rows[name] = np.flatnonzero(labels == name)
    folds = None
    if fold_count > 1:
        folds = np.array([int(label.removeprefix("fold ")) - 1 for label in labels[is_fold]], np.int8)
    return SplitAssignment(len(samples), rows, folds)


def _remove_common_prefix(names: tuple[str, ...]) -> list[str]:
    """Return `names` without the directory or table path that they share, since the data may have moved."""
    prefix = re.sub(r"[^/:]*$", "", os.path.commonprefix(names))  # noqa: RUF071
    return [name.removeprefix(prefix) for name in names]
