"""`Manifest`: the entries to predict, by name, and a function that decodes them in batches."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from minidl.data.samples import Samples
from minidl.data.workers import map_or_raise
from minidl.errors import UserError
from minidl.utils.chunks import release_pages
from minidl.utils.sandbox import get_sandbox

type Decoder[Reference] = Callable[[Reference], Samples]
"""Returns one entry's rows, such as a file's tiles, as a bare array in `inputs`, or raises UserError.

One decoder serves `init` (`map_in_threads`), training (`decode_cached`) and `Manifest.from_references`.
"""


@dataclasses.dataclass
class Manifest:
    names: list[str]
    """The file, line or index of each entry. Each entry gets one prediction."""
    decode_batches: Callable[[int], Iterator[Samples]]
    """Yield the entries in order, about that many rows at a time, with `inputs` as a dict by input name.

    `origins` counts from the batch's first entry. The predictions for the rows of one entry are averaged.
    """
    read_columns: Callable[[Sequence[str]], dict[str, list[str]]] | None = None
    """If the entries are a table's rows: return the text of its id columns and of the named ones."""

    @classmethod
    def from_arrays(cls, input_name: str, names: list[str], arrays: Sequence[np.ndarray]) -> Manifest:
        """Return a manifest with an entry for each row of `arrays`."""

        def decode_batches(batch_size: int) -> Iterator[Samples]:
            for array in arrays:
                for start in range(0, len(array), batch_size):
                    yield Samples({input_name: array[start : start + batch_size]})
                    release_pages(array)

        return cls(names, decode_batches)

    @classmethod
    def from_references[Reference](
        cls,
        input_name: str,
        names: list[str],
        references: Sequence[Reference],
        decoder: Decoder[Reference],
        prefetch: bool = True,
        is_serial: bool = False,
    ) -> Manifest:
        """Return a manifest of `references`, which are decoded on threads unless `is_serial`.

        With `prefetch`, a batch of entries is decoded ahead. Turn it off for entries that are large.
        """

        def decode_batches(batch_size: int) -> Iterator[Samples]:
            entries = map_or_raise(decoder, references, batch_size if prefetch else 0, is_serial)
            return _batch_entries(input_name, entries, batch_size)

        return cls(names, decode_batches)


def _batch_entries(input_name: str, entries: Iterator[Samples], batch_size: int) -> Iterator[Samples]:
    """Join `entries` into batches of at least `batch_size` rows. An entry with a canvas is a batch itself."""
    pending: list[np.ndarray] = []
    row_count = 0
    for entry in entries:
        if entry.canvas is not None:
            if pending:
                yield _join_entries({input_name: pending})
                pending, row_count = [], 0
            origins = np.zeros(len(entry), np.intp)
            yield Samples({input_name: entry.inputs}, origins=origins, canvas=entry.canvas)
            continue
        pending.append(entry.inputs)
        row_count += len(entry)
        if row_count >= batch_size:
            yield _join_entries({input_name: pending})
            pending, row_count = [], 0
    if pending:
        yield _join_entries({input_name: pending})


def _join_entries(entries: Mapping[str, Sequence[np.ndarray]]) -> Samples:
    """Return one batch, given each input's (rows, ...) array for each entry."""
    row_counts = [len(raw) for raw in next(iter(entries.values()))]
    inputs = {name: np.concatenate(arrays) for name, arrays in entries.items()}
    return Samples(inputs, origins=np.arange(len(row_counts)).repeat(row_counts))


def concatenate_manifests(manifests: Sequence[Manifest]) -> Manifest:
    """Return the entries of `manifests`, one manifest after another."""

    if len(manifests) == 1:
        return manifests[0]

    def decode_batches(batch_size: int) -> Iterator[Samples]:
        for manifest in manifests:
            yield from manifest.decode_batches(batch_size)

    def read_columns(column_names: Sequence[str]) -> dict[str, list[str]]:
        tables = [
            manifest.read_columns(column_names) if manifest.read_columns else {} for manifest in manifests
        ]
        columns: dict[str, list[str]] = {name: [] for table in tables for name in table}
        for manifest, table in zip(manifests, tables, strict=True):
            for name, cells in columns.items():
                cells += table.get(name) or [""] * len(manifest.names)
        return columns

    names = [name for manifest in manifests for name in manifest.names]
    has_columns = any(manifest.read_columns for manifest in manifests)
    return Manifest(names, decode_batches, read_columns if has_columns else None)


def zip_manifests(manifests: Mapping[str, Manifest]) -> Manifest:
    """Return one manifest for several inputs, given each input's. The names are the first input's.

    An input with fewer rows for an entry, such as a table row beside an audio clip's windows, is repeated.
    """
    entry_counts = {name: len(manifest.names) for name, manifest in manifests.items()}
    if len(set(entry_counts.values())) > 1:
        raise UserError(f"every input needs one entry for each sample, but their numbers are {entry_counts}")

    def decode_batches(batch_size: int) -> Iterator[Samples]:
        iterators = [_iterate_entries(manifest, name, batch_size) for name, manifest in manifests.items()]
        for batch in itertools.batched(zip(*iterators, strict=True), batch_size, strict=False):
            entries: dict[str, list[np.ndarray]] = {name: [] for name in manifests}
            for entry in batch:
                row_count = max(map(len, entry))
                for name, raw in zip(manifests, entry, strict=True):
                    entries[name].append(np.resize(raw, (row_count, *raw.shape[1:])))
            yield _join_entries(entries)

    return Manifest(next(iter(manifests.values())).names, decode_batches)


def _iterate_entries(manifest: Manifest, input_name: str, batch_size: int) -> Iterator[np.ndarray]:
    """Yield the (rows, ...) array of each entry."""
    for batch in manifest.decode_batches(batch_size):
        raw = batch.inputs[input_name]
        row_counts = batch.count_rows_per_entry()
        if row_counts is None:
            yield from raw[:, None]
        else:
            yield from np.split(raw, np.cumsum(row_counts)[:-1])


def get_paths(given: Any) -> list[str]:
    """Return `given` as a list of existing paths if it is a path or a list of paths, and otherwise []."""
    paths = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        return []
    sandbox = get_sandbox()
    for path in paths:
        if sandbox and not sandbox.contains_path(os.fspath(path)):
            raise UserError(f"the server opens no path from a request, such as {path!r}; upload the file")
        if not os.path.exists(path):
            raise UserError(f"{path} does not exist")
    return [os.fspath(path) for path in paths]
