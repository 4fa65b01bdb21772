"""Finds the columns of a table that need an input of their own: file names, free text and ids."""

import dataclasses
import importlib
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from minidl.autoconfig.profile import BackboneSpec, ColumnProfile
from minidl.data.encoder import ENCODERS
from minidl.data.encoders.table.categories import is_entity_name, is_id_name
from minidl.data.encoders.table.columns import MAX_CATEGORY_COUNT, Column
from minidl.data.source import InitOptions
from minidl.data.sources.table import column_inputs
from minidl.data.sources.table.file_references import FileResolver
from minidl.data.sources.table.rows import TableRows
from minidl.diagnostics import report_info, report_warning
from minidl.errors import UserError
from minidl.formats.tables.table import make_column_key
from minidl.layers import TensorSpec
from minidl.utils.names import format_names

# The module whose `profile_column` serves each encoder type, in the order in which they are tried.
_PROFILER_MODULES = {"pictures": "images", "series": "series", "sound": "audio", "sentences": "text"}
_MAX_METADATA_COLUMN_COUNT = 4  # more columns beside absent files are features that were computed from them
_SAMPLED_ROW_COUNT = 2000
# Below either count, one-hot features are cheap enough, and allow `train.kernel_ridge`.
_MIN_EMBEDDED_ID_COUNT = 200
_MIN_EMBEDDED_ROW_COUNT = 10_000
_MAX_ENSEMBLE_ROW_COUNT = 200_000
_ID_PENALTY = 30  # L2, in the summed loss
_FILE_NUMBER_NAME = re.compile(r"(?i)(^|[\W_])(no|nr|number|row|index)\.?$")
_INTERVAL_NAMES = {
    key: re.compile(rf"(t|time|segment|event)?({words})(time)?(s|secs?|seconds|ms)?")
    for key, words in (("start", "start|begin|onset|from"), ("end", "end|stop|offset|to"))
}


class ColumnInput(NamedTuple):
    entry: dict[str, Any]
    """For `data.inputs`: the columns, the encoder's type and its options."""
    profile: ColumnProfile


def find_column_inputs(
    rows: TableRows, columns: Sequence[Column], init_options: InitOptions
) -> list[ColumnInput]:
    """Return the inputs that `data.inputs` declares, and those that are found among `columns`."""
    finder = _InputFinder(rows, columns)
    is_alone = (
        sum(not is_id_name(column.name) and not _is_file_number_name(column.name) for column in columns) == 1
    )
    init_options = dataclasses.replace(init_options, is_only_input=is_alone)
    entries: list[Mapping[str, Any]] = list(rows.options.inputs.values())
    entries += [{"column": column.name} for column in columns if _may_be_input(rows, column)]
    inputs = []
    for entry in entries:
        column_input = finder.profile_entry(
            entry, dataclasses.replace(init_options, is_declared="type" in entry)
        )
        if column_input:
            inputs.append(column_input)
            if (
                "pretrained" in column_input.profile.backbone.prefix_network
            ):  # a config loads one pretrained model
                init_options = dataclasses.replace(init_options, pretrained="none")
    return inputs


def find_id_inputs(
    rows: TableRows, columns: Sequence[Column], values_by_name: Mapping[str, np.ndarray]
) -> list[ColumnInput]:
    """Return an embedding for each of `columns` with many repeated ids, given the columns' raw values.

    One such column keeps its one-hot features, unless those would leave ids out.
    """
    row_count = rows.table.row_count
    if row_count < _MIN_EMBEDDED_ROW_COUNT:
        return []
    id_counts = {}
    for column in columns:
        if column.kind == "category":
            counts = np.unique(values_by_name[column.name], return_counts=True)[1]
            if (id_count := int(np.count_nonzero(counts > 1))) >= _MIN_EMBEDDED_ID_COUNT:
                id_counts[column.name] = id_count
    if len(id_counts) < len(columns):  # beside other columns, it may be an ordinary category
        id_counts = {
            name: count for name, count in id_counts.items() if is_entity_name(name) or rows.is_declared(name)
        }
    if len(id_counts) == 1 and max(id_counts.values()) <= MAX_CATEGORY_COUNT:
        return []
    return [
        create_id_input({"column": name, "type": "ids"}, id_count, row_count, len(id_counts) < len(columns))
        for name, id_count in id_counts.items()
    ]


def create_id_input(
    entry: Mapping[str, Any], id_count: int, row_count: int, has_features: bool
) -> ColumnInput:
    """Return the input for the `entry` of a column that has `id_count` repeated ids in `row_count` rows.

    `has_features` means that the table has other columns, which take more steps to learn.
    """
    message = f"The column {entry['column']!r} has {id_count:,} repeated ids, and each gets an embedding."
    report_info("id-column", message)
    arguments = {
        "weight_decay": float(f"{_ID_PENALTY / row_count:.2g}"),
        "steps": round((5 if has_features else 2) * row_count**0.5),
        "folds": 5 if row_count < _MAX_ENSEMBLE_ROW_COUNT else 1,
    }
    spec = TensorSpec((1,), np.dtype(np.int32), id_count + 1)
    return ColumnInput(dict(entry), ColumnProfile(BackboneSpec(spec, "ids", arguments)))


def _is_file_number_name(name: str) -> bool:
    return bool(_FILE_NUMBER_NAME.search(name))


def _may_be_input(rows: TableRows, column: Column) -> bool:
    """Return whether an undeclared `column` holds text, or mostly distinct integers that may name files."""
    if rows.is_declared(column.name) or column.kind == "date":
        return False
    if column.kind == "category":
        return True
    index = rows.table.find_column(column.name)
    if not (index == 0 or is_id_name(column.name) or _is_file_number_name(column.name)):
        return False
    _, texts = rows.table.columns[index][:_SAMPLED_ROW_COUNT].format_as_text()
    return all(map(str.isdecimal, texts[:-1])) and 2 * len(texts[:-1]) > min(
        rows.table.row_count, _SAMPLED_ROW_COUNT
    )


class _InputFinder:
    """Profiles candidate columns, searching the file system once for each file type."""

    def __init__(self, rows: TableRows, columns: Sequence[Column]) -> None:
        self.rows = rows
        self.columns = columns
        self.resolvers = {}
        for encoder_type in _PROFILER_MODULES:
            file_type = getattr(ENCODERS[encoder_type], "file_type", None)
            if file_type:
                self.resolvers[encoder_type] = FileResolver(file_type, rows.table.path, rows.options.folder)
        self.used_paths: list[list[str]] = []

    def profile_entry(self, entry: Mapping[str, Any], init_options: InitOptions) -> ColumnInput | None:
        """Return the input for the column of `entry`, or None. Its type is inferred if `entry` has none."""
        cells = self.rows.read_texts(str(entry["column"]))
        encoder_type = entry.get("type") or self._infer_encoder_type(cells)
        if encoder_type == "ids":
            id_count = sum(count > 1 for count in Counter(cells).values())
            return create_id_input(entry, id_count, len(cells), bool(self.columns))
        if encoder_type not in _PROFILER_MODULES:
            raise UserError(
                f"data.inputs: init has no recipe for the encoder {encoder_type!r}; "
                f"expected {format_names([*_PROFILER_MODULES, 'ids'])}"
            )
        entry = {"column": str(entry["column"]), "type": encoder_type, **entry}
        references: list[Any] = cells
        if encoder_type in self.resolvers:
            paths = self._resolve_files(entry, cells, init_options.is_declared)
            if not paths:
                return None
            if self.resolvers[encoder_type].file_type.supports_intervals and not init_options.is_declared:
                entry |= self._find_interval_columns(paths)
            references = list(filter(None, column_inputs.attach_intervals(self.rows, entry, paths)))
        module = importlib.import_module(f"minidl.autoconfig.{_PROFILER_MODULES[encoder_type]}")
        profile = module.profile_column(references, init_options)
        return ColumnInput({**entry, **profile.options}, profile) if profile else None

    def _infer_encoder_type(self, cells: list[str]) -> str:
        # Data in memory has no directory of its own, so files that lie nearby must not match its ids.
        allows_bare_names = bool(self.rows.options.folder or not self.rows.options.in_memory)
        for encoder_type, resolver in self.resolvers.items():
            if resolver.is_file_column(cells, allows_bare_names):
                return encoder_type
        return "sentences"

    def _resolve_files(self, entry: Mapping[str, Any], cells: list[str], is_declared: bool) -> list[str]:
        """Return the path of each cell, or [] if the column is not to be an input."""
        resolver = self.resolvers[entry["type"]]
        paths = resolver.resolve_paths(cells)
        existing_paths = list(filter(None, paths))
        if existing_paths in self.used_paths:  # an id beside the file name
            return []
        if not existing_paths and not is_declared and len(self.columns) > _MAX_METADATA_COLUMN_COUNT:
            message = (
                f"found none of the files that {entry['column']!r} names; data.folder gives their directory"
            )
            report_warning("files-not-found", message, self.rows.table.path)
            return []
        errors = column_inputs.list_missing_files(self.rows, cells, paths)
        column_inputs.reject_or_skip_files(self.rows, errors, bool(existing_paths))
        self.used_paths.append(existing_paths)
        directory = os.path.commonpath(list(map(os.path.dirname, existing_paths)))
        report_info(
            "file-column", f"The column {entry['column']!r} names {resolver.file_type.plural} in {directory}."
        )
        return paths

    def _find_interval_columns(self, paths: list[str]) -> dict[str, str]:
        """Return the `start` and `end` columns, if rows are intervals of the audio files `paths`, or {}.

        Where each file has one row, the files are usually cut already, and the times refer to their source.
        """
        interval_columns: dict[str, str] = {}
        for key, pattern in _INTERVAL_NAMES.items():
            for column in self.columns:
                if column.kind == "number" and pattern.fullmatch(make_column_key(column.name)):
                    interval_columns.setdefault(key, column.name)
        if len(interval_columns) < len(_INTERVAL_NAMES) or len(set(paths)) == len(paths):
            return {}
        starts, ends = (column_inputs.read_seconds(self.rows, name) for name in interval_columns.values())
        if np.median(np.nan_to_num(ends - starts)) <= 0:
            return {}
        message = (
            f"Each row is the interval from {interval_columns['start']!r} to {interval_columns['end']!r}."
        )
        report_info("audio-intervals", message)
        return interval_columns
