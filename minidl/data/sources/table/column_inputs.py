"""Columns that are inputs of their own, such as image paths or free text. Their encoders decode them."""

import dataclasses
import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minidl.data.encoder import Encoder
from minidl.data.manifest import Manifest
from minidl.data.protocols import ColumnDecoder
from minidl.data.samples import Samples
from minidl.data.sources.table.file_references import FileResolver
from minidl.data.sources.table.rows import TableRows
from minidl.data.workers import UnreadableFilesError
from minidl.diagnostics import report_warning
from minidl.errors import UserError
from minidl.formats.file_types import FileType
from minidl.formats.tables.table import make_column_key
from minidl.utils.sandbox import get_sandbox

_ADVICE = "Fix or remove those rows, or give the files' directory with data.folder"
_SECONDS_PER_HOUR = 3600


class DecodedColumn(NamedTuple):
    samples: Samples
    """Its `origins` are table rows."""
    file_ids: np.ndarray | None
    """(rows,) equal for the rows that name one file, or None if no file is named twice."""


def hash_path(path: str) -> str:
    """Return a digest by which a model recognizes `path` without disclosing it."""
    return hashlib.sha256(os.fsencode(os.path.abspath(path))).hexdigest()[:16]


def list_missing_files(rows: TableRows, cells: Sequence[str], paths: Sequence[str]) -> list[str]:
    """Return an error message for each of `cells` whose entry of `paths` is empty."""
    errors = []
    for row, (cell, path) in enumerate(zip(cells, paths, strict=True)):
        if not path:
            reason = f"cannot find {cell!r}" if cell else "the row names no file"
            errors.append(f"{rows.table.format_location(row)}: {reason}")
    return errors


def reject_or_skip_files(rows: TableRows, errors: Sequence[str], has_readable_files: bool) -> None:
    """Raise an error that lists `errors`, or report them if the options allow skipping those rows."""
    if not errors:
        return
    if not has_readable_files:
        raise UnreadableFilesError(list(errors), _ADVICE)
    if not rows.options.skip_unreadable:
        raise UnreadableFilesError(list(errors), f"{_ADVICE}, or skip them with data.skip_unreadable=true")
    report_warning("files-skipped", f"skipped {len(errors):,} unreadable files; the first is {errors[0]}")


def attach_intervals(rows: TableRows, entry: Mapping[str, Any], paths: list[str]) -> list[Any]:
    """Return `paths`, as audio intervals if the `entry` of `data.inputs` has a start or an end column."""
    if "start" not in entry and "end" not in entry:
        return paths

    from minidl.formats.audio import AudioInterval

    unknown = np.full(len(paths), np.nan)
    starts = read_seconds(rows, str(entry["start"])) if "start" in entry else unknown
    ends = read_seconds(rows, str(entry["end"])) if "end" in entry else unknown
    intervals: list[Any] = []
    for path, start, end in zip(paths, np.nan_to_num(starts).tolist(), ends.tolist(), strict=True):
        intervals.append(AudioInterval(path, start, None if np.isnan(end) else end) if path else "")
    return intervals


def read_seconds(rows: TableRows, name: str) -> np.ndarray:
    """Return the column `name` of seconds, mm:ss, hh:mm:ss, or milliseconds if so named, in seconds."""
    index = rows.table.find_column(name)
    values = rows.converter.convert_numbers(index)
    if make_column_key(name).endswith("ms"):
        return values / 1000
    codes, texts = rows.table.columns[index].format_as_text()
    # A text with colons was parsed as hh:mm or hh:mm:ss, in hours.
    scale_by_colon_count = {1: _SECONDS_PER_HOUR / 60, 2: _SECONDS_PER_HOUR}
    return values * np.array([scale_by_colon_count.get(text.count(":"), 1) for text in texts])[codes]


def decode_column(rows: TableRows, entry: Mapping[str, Any], encoder: Encoder) -> DecodedColumn:
    """Decode the column of one `entry` of `data.inputs`, for training or evaluation."""
    decoder = _require_column_decoder(encoder, entry)
    column_name = str(entry["column"])
    references: list[Any] = rows.read_texts(column_name)
    found_rows = np.arange(len(references))
    errors = []
    file_ids = None
    if decoder.file_type:
        paths = _resolve_paths(rows, references, decoder.file_type, encoder.folders)
        errors = list_missing_files(rows, references, paths)
        found_rows = np.flatnonzero(list(map(bool, paths)))
        if not rows.options.skip_unreadable or not len(found_rows):  # before the slow decoding
            reject_or_skip_files(rows, errors, len(found_rows) > 0)
        if len(set(paths)) < len(paths):
            file_ids = np.unique(paths, return_inverse=True)[1]
        references = attach_intervals(rows, entry, paths)
    cache_key = Path(rows.table.path, column_name)
    samples = decoder.decode_cells([references[row] for row in found_rows.tolist()], cache_key)
    origins = found_rows if samples.origins is None else found_rows[samples.origins]
    reject_or_skip_files(rows, [*errors, *samples.errors], len(origins) > 0)
    return DecodedColumn(dataclasses.replace(samples, origins=origins), file_ids)


def read_new_column(rows: TableRows, entry: Mapping[str, Any], encoder: Encoder) -> Manifest:
    """Return the manifest of the column of one `entry` of `data.inputs`, for prediction."""
    decoder = _require_column_decoder(encoder, entry)
    references: list[Any] = rows.read_texts(str(entry["column"]))
    if decoder.file_type:
        paths = _resolve_paths(rows, references, decoder.file_type, encoder.folders)
        errors = list_missing_files(rows, references, paths)
        if errors:
            raise UnreadableFilesError(errors, _ADVICE)
        references = attach_intervals(rows, entry, paths)
    return decoder.read_new_cells(references, rows.options.prediction_options)


def align_inputs(samples_by_input: Mapping[str, Samples], row_count: int) -> Samples:
    """Return the samples of all inputs side by side, with `origins` into the table's `row_count` rows.

    An input with fewer samples for a row, such as its features beside a clip's windows, is repeated. A row
    that any input lacks is dropped.
    """
    counts_by_input = {}
    for name, samples in samples_by_input.items():
        origins = np.arange(row_count) if samples.origins is None else samples.origins
        counts_by_input[name] = np.bincount(origins, minlength=row_count)
    all_counts = list(counts_by_input.values())
    sample_counts = np.where(np.all(all_counts, 0), np.max(all_counts, 0), 0)
    origins = np.arange(row_count).repeat(sample_counts)
    offsets_in_row = np.arange(len(origins)) - (np.cumsum(sample_counts) - sample_counts)[origins]
    inputs = {}
    for name, counts in counts_by_input.items():
        inputs[name] = samples_by_input[name].inputs
        if not np.array_equal(counts, sample_counts):
            row_starts = np.cumsum(counts) - counts
            inputs[name] = inputs[name][row_starts[origins] + offsets_in_row % counts[origins]]
    digests = next(iter(samples_by_input.values())).digests if len(inputs) == 1 else None
    return Samples(inputs, origins=origins, digests=digests)


def _require_column_decoder(encoder: Encoder, entry: Mapping[str, Any]) -> ColumnDecoder:
    """Return `encoder`, or raise UserError if it cannot read the columns of `entry` of data.inputs."""
    if not isinstance(encoder, ColumnDecoder):
        raise UserError(f"data.inputs: the encoder {encoder.type!r} cannot read a column of a table")
    if ("start" in entry or "end" in entry) and not (
        encoder.file_type and encoder.file_type.supports_intervals
    ):
        raise UserError(
            f"data.inputs: start and end apply only to audio, not to the encoder {encoder.type!r}"
        )
    return encoder


def _resolve_paths(
    rows: TableRows, cells: list[str], file_type: FileType, training_directories: Mapping[str, str]
) -> list[str]:
    """Return each cell's path or "". `training_directories` maps the training table to its `data.folder`.

    For another table, that directory is the last resort, since its files may have the same names.
    """
    if sandbox := get_sandbox():
        return list(map(sandbox.resolve_attachment, cells))
    table_path = rows.table.path
    directory = rows.options.folder
    # Format 2 stored the paths themselves.
    is_training_table = not {os.path.abspath(table_path), hash_path(table_path)}.isdisjoint(
        training_directories
    )
    directory_keys = {directory, hash_path(directory)} if directory else set()
    if not is_training_table and not directory_keys.isdisjoint(training_directories.values()):
        paths = FileResolver(file_type, table_path, None).resolve_paths(cells)
        if any(paths):
            return paths
    return FileResolver(file_type, table_path, directory).resolve_paths(cells)
