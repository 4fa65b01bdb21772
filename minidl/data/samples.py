"""`Samples`: raw arrays with their metadata, as a decoder, the cache or a source returns them."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minidl.tasks.predictions import Canvas
from minidl.utils.chunks import hash_rows

SPLIT_NAMES = ("train", "val", "test")
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # odd, so that multiplying by it loses no bits


@dataclass(eq=False)
class Samples:
    """N raw samples, one for each index of the first axis. Memory-mapped arrays stay on disk.

    For a network with several inputs or outputs, `inputs`, `targets` and `labels` are dicts by layer name.
    After `read_samples`, `inputs` and `targets` are always such dicts.
    """

    inputs: Any
    targets: Any = None
    """Labels (numbers or text), values, or masks of class ids with -1 for an ignored pixel."""
    name: Callable[[int], str] = "sample {}".format
    """Return the location of a row, such as its file's path, for messages and reports."""
    labels: Any = None
    """If given, `targets` holds indices into this list."""
    groups: np.ndarray | None = None
    """(N,) ids. Rows with equal ids stay in one split."""
    origins: np.ndarray | None = None
    """(N,) ascending: the entry (file or table row) of each row, if entries are cut into tiles or skipped."""
    digests: np.ndarray | None = None
    """(N,) uint64 hashes of the inputs, if the source has them already. It has then validated the inputs."""
    times: np.ndarray | None = None
    """(N,) float: when each row was measured, with NaN if unknown. Dates are days since 1970."""
    series: np.ndarray | None = None
    """(N,) ids that separate time series which were measured at the same times."""
    subjects: dict[str, np.ndarray] = field(default_factory=dict)
    """(N,) repeated ids that are also inputs, such as a shop or a user, by column name."""
    weights: np.ndarray | None = None
    """(N,) sample weights. Rows are drawn in proportion to them, in training and in validation."""
    signatures: np.ndarray | None = None
    """(N, words) from `compute_signatures`, of the whole image that each row was cut from."""
    continuous: bool = False
    """Whether the rows are consecutive windows of one sequence, which training may cut at other offsets."""
    backtest_rows: dict[str, np.ndarray] | None = None
    """The rows of each split, as in `SplitAssignment`, if the source has split the rows by time itself."""
    errors: list[str] = field(default_factory=list)
    """Why each entry that has no row could not be decoded."""
    canvas: Canvas | None = None
    """In prediction, if the rows are the tiles of one image: what merges their predictions."""
    inferred_options: dict[str, Any] = field(default_factory=dict)
    """The `data` options that the config omits and the source inferred. The run stores them."""

    def __len__(self) -> int:
        first_input = next(iter(self.inputs.values())) if isinstance(self.inputs, dict) else self.inputs
        return len(first_input)

    @functools.cached_property
    def input_hashes(self) -> np.ndarray:
        """(N,) uint64 hashes of the inputs, which must be a dict."""
        return hash_arrays(self.inputs) if self.digests is None else self.digests

    def count_rows_per_entry(self) -> np.ndarray | None:
        """Return the number of rows of each entry, or None if each entry is one row."""
        return None if self.origins is None else np.bincount(self.origins)

    def find_first_indices(self, rows: np.ndarray) -> np.ndarray:
        """Return the index in `rows` at which each entry begins, so that a file's tiles count once."""
        if self.origins is None:
            return np.arange(len(rows))
        return np.unique(self.origins[rows], return_index=True)[1]


def hash_arrays(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return (N,) uint64: one hash of each row across all `arrays` (N, ...)."""
    first_array, *other_arrays = arrays.values()
    hashes = hash_rows(first_array)
    for array in other_arrays:
        hashes = hashes * _HASH_MULTIPLIER + hash_rows(array)
    return hashes
