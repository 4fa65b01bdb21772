"""`SplitAssignment`: which rows train, validate and test. It is computed once and stored with the model."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from minidl.data.samples import SPLIT_NAMES, Samples, hash_arrays

_STORED_NAMES = (*SPLIT_NAMES, "purged")


@dataclass
class SplitAssignment:
    """The division of the N rows that a source returns as "train". Rows in no split are excluded."""

    row_count: int
    rows: dict[str, np.ndarray]
    """The ascending rows of "train", and of each split that is held out of them.

    "purged" rows overlap the validation rows in time, so only a refitted model trains on them.
    """
    folds: np.ndarray | None = None
    """The fold of each training row, if several models are trained."""
    groups: np.ndarray | None = None
    """(N,) the first row that each row depends on, or None if all rows are independent."""
    series: np.ndarray | None = None
    """(N,) series ids, if the split is by time and the data has several series."""
    is_by_time: bool = False
    needs_refit: bool = False
    """Whether the final model should train on the validation rows too: they are the latest, or are many."""

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return small integer arrays that compress well, for the model file."""
        split_numbers = np.full(self.row_count, -1, np.int8)
        for name, rows in self.rows.items():
            split_numbers[rows] = _STORED_NAMES.index(name)
        arrays = {
            "splits": np.array([_STORED_NAMES.index(name) for name in self.rows], np.int8),
            "split_of_row": split_numbers,
            "by_time": np.array([self.is_by_time], np.int8),
            "refit": np.array([self.needs_refit], np.int8),
        }
        if self.folds is not None:
            arrays["folds"] = self.folds
        if self.groups is not None:
            arrays["group_offsets"] = (np.arange(self.row_count) - self.groups).astype(np.int32)
        if self.series is not None:
            arrays["series"] = self.series.astype(np.int32)
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """The inverse of `to_arrays`."""
        split_numbers = arrays["split_of_row"]
        row_count = len(split_numbers)
        rows = {_STORED_NAMES[number]: np.flatnonzero(split_numbers == number) for number in arrays["splits"]}
        groups = np.arange(row_count) - arrays["group_offsets"] if "group_offsets" in arrays else None
        return cls(
            row_count,
            rows,
            folds=arrays.get("folds"),
            groups=groups,
            series=arrays.get("series"),
            is_by_time=bool(arrays["by_time"][0]),
            needs_refit=bool(arrays["refit"][0]),
        )

    def compute_fingerprint(self, splits: Mapping[str, Samples]) -> str:
        """Return a hash of the validated `splits` of the source and of this assignment.

        Stored runs of every format are verified by it, so its definition cannot change.
        """
        digest = hashlib.sha256()
        for samples in splits.values():
            digest.update(samples.input_hashes.tobytes() + hash_arrays(samples.targets).tobytes())
        arrays = {name: np.arange(len(samples)) for name, samples in splits.items()} | self.rows
        if self.folds is not None:
            arrays["folds"] = self.folds
        for name, array in arrays.items():
            digest.update(name.encode() + array.astype(np.int64).tobytes())
        return digest.hexdigest()[:32]
