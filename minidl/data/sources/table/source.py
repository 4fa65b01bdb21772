"""The `table` source: reads rows for training, evaluation and prediction."""

import dataclasses
import functools
import os
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from minidl.data.encoder import ENCODERS, Encoder
from minidl.data.encoders.table.encoder import ColumnsEncoder
from minidl.data.encoders.values import is_array_file, read_array_file
from minidl.data.manifest import Manifest, concatenate_manifests, get_paths, zip_manifests
from minidl.data.pipeline import Pipeline
from minidl.data.samples import Samples
from minidl.data.source import InitOptions, register_data_source
from minidl.data.sources.array_axes import infer_layout
from minidl.data.sources.table import column_inputs, id_columns
from minidl.data.sources.table.options import COLUMN_KEYS, TableOptions
from minidl.data.sources.table.rows import TableRows
from minidl.data.sources.table.targets import TargetColumns, find_present_targets, requires_labels
from minidl.data.sources.table.times import find_time_axes
from minidl.errors import UserError
from minidl.formats.tables.data_frames import MemoryTable, create_memory_table
from minidl.formats.tables.reading import TABLE_SUFFIXES
from minidl.layers import TensorSpec
from minidl.tasks import Targets
from minidl.utils.names import format_names

# Prediction checks each column of a decoded batch separately, which costs more than a forward pass.
_BATCHES_PER_DECODE = 32


@register_data_source("table")
class TableSource(TableOptions):
    """A CSV, JSON Lines or Parquet file, or a workbook. The other columns predict the target."""

    @classmethod
    def recognises(cls, init_options: InitOptions) -> int:
        path = init_options.path
        if not path.is_file():
            return 0
        has_table_suffix = _is_table(path) and path.suffix.lower() != ".txt"
        return 2 if has_table_suffix or init_options.targets else 1

    @classmethod
    def get_location_options(cls, init_options: InitOptions) -> dict[str, Any]:
        options = super().get_location_options(InitOptions(init_options.path, masks=init_options.masks))
        targets = init_options.targets
        if targets:
            options["target"] = targets[0] if len(targets) == 1 else targets
        return options

    @classmethod
    def adapt_in_memory(
        cls, inputs: Any, targets: Any, is_requested: bool
    ) -> tuple[dict[str, Any], Any] | None:
        """Accept a data frame, or a two-dimensional array whose rows are not signals."""
        if not hasattr(inputs, "columns") and not (is_requested and isinstance(inputs, Mapping)):
            if isinstance(inputs, Mapping):
                return None
            inputs = np.asarray(inputs)
            if inputs.ndim != 2 or (not is_requested and _holds_signals(inputs)):
                return None
        table = create_memory_table(inputs, ())
        if len(set(table.names)) < len(table.names):
            raise UserError("the data frame has two columns with one name; rename one")
        if targets is None:
            return {}, inputs
        columns = dict(zip(table.names, table.source_columns, strict=True))
        names_by_output = {}
        for output_name, values in (targets if isinstance(targets, Mapping) else {"target": targets}).items():
            target_columns = _split_target_columns(values, output_name, columns)
            names_by_output[output_name] = list(target_columns)
            columns |= target_columns
        joined_table = MemoryTable(table.path, list(columns), list(columns.values()), ())
        joined_table.index_names = table.index_names
        target = names_by_output if isinstance(targets, Mapping) else names_by_output["target"]
        return {"target": target}, joined_table

    def create_encoders(self, ports: Mapping[str, TensorSpec]) -> dict[str, Encoder]:
        unknown_names = [name for name in self.inputs if name not in ports]
        if unknown_names:
            raise UserError(
                f"data.inputs has {format_names(unknown_names)}, "
                f"but the data layers are {format_names(list(ports))}"
            )
        feature_specs = [spec for name, spec in ports.items() if name not in self.inputs]
        if len(feature_specs) > 1 or any(len(spec.shape) > 1 for spec in feature_specs):
            raise UserError(
                "a table's columns need one input, a data layer with a `size`. Any other data layer needs "
                "a column of its own, as in data.inputs: {LAYER: {column: file, type: pictures}}"
            )
        encoders: dict[str, Encoder] = {}
        for name, spec in ports.items():
            if name not in self.inputs:
                encoders[name] = ColumnsEncoder(name=name, shape=spec.shape, uses_arrow_schema=True)
                continue
            encoder = ENCODERS.create(
                {**self.inputs[name].copy_without(*COLUMN_KEYS), "name": name, "shape": spec.shape}
            )
            encoder.column = str(self.inputs[name]["column"])
            if self.folder and self.path:
                encoder.folders = {column_inputs.hash_path(self.path): column_inputs.hash_path(self.folder)}
            encoders[name] = encoder
        return encoders

    def _get_feature_encoder(self, pipeline: Pipeline) -> ColumnsEncoder | None:
        """Return the encoder of the columns that have no input of their own, if there are any."""
        for name, encoder in pipeline.encoders.items():
            if name not in self.inputs:
                if not isinstance(encoder, ColumnsEncoder):
                    raise UserError(f"{self.path} is a table, but this model was not trained on one")
                return encoder
        return None

    # Training and evaluation.

    def read(self, pipeline: Pipeline) -> Samples:
        encoder = self._get_feature_encoder(pipeline)
        if not self.target_names:
            if not self.is_one_class:
                raise UserError("data: target is required: name the column to predict")
            self.target = TableRows(self, self.table_data, encoder).find_label_names()
        names_by_output = self.assign_target_columns(list(pipeline.tasks))
        label_names = [
            names[0]
            for output, names in names_by_output.items()
            if names and requires_labels(pipeline.tasks[output], names)
        ]
        if pipeline.is_fitted:
            rows = self._load_stored_schema(encoder, label_names)
        else:
            rows = self._load_and_infer_schema(encoder, label_names)
        numeric_target_names = [name for name in self.target_names if name not in label_names]
        rows.collect_decimal_marks(encoder.table if encoder else [], numeric_target_names)
        targets = {
            output: pipeline.tasks[output].read_targets(TargetColumns(rows, names))
            for output, names in names_by_output.items()
        }
        has_target = np.all(list(map(find_present_targets, targets.values())), 0)
        rows.drop_rows_without_target(has_target)
        for output_targets in targets.values():
            output_targets.values = output_targets.values[has_target]

        samples = self._read_inputs(rows, pipeline, next(iter(targets.values())))
        origins = slice(None) if samples.origins is None else samples.origins
        samples.targets = {output: targets[output].values[origins] for output in targets}
        samples.labels = {output: targets[output].labels for output in targets}
        if self.in_memory:
            samples.weights = self.in_memory.get_weights(np.flatnonzero(has_target)[origins])
        return samples

    def _load_stored_schema(self, encoder: ColumnsEncoder | None, label_names: list[str]) -> TableRows:
        """Load what a fitted model reads, and whichever columns that define the split the table has."""
        rows = TableRows(self, self.table_data, encoder)
        rows.align_positional_names()
        time_names = [self.time] if self.time else self.exclude
        value_names = [*self.target_names, *rows.select_existing_names(time_names)]
        text_names = [*label_names, *rows.select_existing_names([self.group] if self.group else [])]
        rows.load_stored_columns(value_names, text_names, has_targets=True)
        return rows

    def _load_and_infer_schema(self, encoder: ColumnsEncoder | None, label_names: list[str]) -> TableRows:
        """Load the whole table, and give the unfitted `encoder` its columns."""
        rows = TableRows(self, self.table_data)
        table = rows.table
        if self.time:
            table.find_column(self.time)  # raises an error for a misspelled name
        columns = rows.infer_columns(label_names)
        if encoder:
            if not columns:
                raise UserError(
                    f"{table.path} has no column to predict {format_names(self.target_names)} from"
                )
            other_indices = rows.find_columns([*self.target_names, *table.index_names])
            encoder.table = columns
            encoder.order = [name for index, name in enumerate(table.names) if index not in other_indices]
            encoder.delimiter = table.delimiter
        return rows

    def _read_inputs(self, rows: TableRows, pipeline: Pipeline, targets: Targets) -> Samples:
        """Return the samples of `rows` without targets. `targets`, of one output, reveal subject ids."""
        table = rows.table
        encoder = self._get_feature_encoder(pipeline)
        samples = Samples({}, name=table.format_location)
        if self.group and table.match_columns(self.group):
            samples.groups = rows.read_ids(self.group)
        feature_names = [column.name for column in encoder.table] if encoder else []
        time_axes = find_time_axes(rows, [*feature_names, *rows.select_existing_names(self.exclude)])
        if time_axes:
            samples.times = time_axes[0].values
        candidates = {}
        if not pipeline.is_fitted:
            candidates = id_columns.read_excluded_candidates(rows)
            samples.inferred_options = rows.get_inferred_options()
            if self.ids is None and (row_id_names := id_columns.find_row_id_names(rows)):
                samples.inferred_options["ids"] = row_id_names

        samples_by_input = {}
        file_ids = None
        for name, entry in self.inputs.items():
            samples_by_input[name], column_file_ids = column_inputs.decode_column(
                rows, entry, pipeline.encoders[name]
            )
            samples.subjects |= samples_by_input[name].subjects
            file_ids = column_file_ids if file_ids is None else file_ids
        if encoder:
            raw = rows.read_features(encoder)
            if not pipeline.is_fitted:
                candidates |= id_columns.list_input_candidates(rows, encoder, raw)
                raw = self._assign_id_columns(samples, encoder, raw, candidates, targets)
                encoder.time_column = _select_time_column(encoder, time_axes[0].names if time_axes else [])
            values_by_name = dict(encoder.columns(raw))
            samples.subjects |= {name: _number_ids(values_by_name[name]) for name in encoder.id_columns}
            samples_by_input[encoder.name] = Samples(raw)
        table.columns = {}
        if samples.groups is None:
            samples.groups = file_ids
        if not self.inputs:
            return dataclasses.replace(samples, inputs=raw)
        aligned_samples = column_inputs.align_inputs(samples_by_input, table.row_count)
        table.line_numbers = table.line_numbers[aligned_samples.origins]
        return _expand_row_metadata(samples, aligned_samples)

    def _assign_id_columns(
        self,
        samples: Samples,
        encoder: ColumnsEncoder,
        raw: np.ndarray,
        candidates: dict[str, id_columns.IdCandidate],
        targets: Targets,
    ) -> np.ndarray:
        """Record the id columns in `samples` and `encoder`. Return `raw` without a subject id."""
        subject_name, entity_names = id_columns.find_id_columns(
            candidates, targets, len(self.inputs) > len(samples.subjects), samples.times is not None
        )
        is_input = [column.name != subject_name for column in encoder.table]
        encoder.id_columns = [column.name for column in encoder.table if column.name in entity_names]
        if subject_name is None or not any(is_input):
            return raw
        id_columns.report_subject_column(subject_name)
        samples.groups = _number_ids(candidates[subject_name].values)
        samples.inferred_options["group"] = subject_name
        encoder.table = [column for column in encoder.table if column.name != subject_name]
        return raw[:, is_input]

    # Prediction.

    def read_new(self, given: Any, pipeline: Pipeline) -> Manifest:
        encoder = self._get_feature_encoder(pipeline)
        if not encoder and len(pipeline.encoders) == 1 and not _is_table(given):
            return next(iter(pipeline.encoders.values())).read_new(given, self.prediction_options)
        try:
            paths = get_paths(given)
        except UserError as error:  # it may be the texts of one column, and not paths
            raise UserError(f"{error}; {self._describe_expected_table(encoder)}") from None
        return concatenate_manifests(
            [self._read_new_table(data, pipeline, encoder) for data in paths or [given]]
        )

    def _describe_expected_table(self, encoder: ColumnsEncoder | None) -> str:
        names = [column.name for column in encoder.table] if encoder else []
        return f"this model takes a table with the columns {format_names([*names, *self.input_column_names])}"

    def _read_new_table(self, data: Any, pipeline: Pipeline, encoder: ColumnsEncoder | None) -> Manifest:
        """Return a manifest with one entry for each row of `data`, a path or rows in memory."""
        if isinstance(data, str) and is_array_file(data):
            data = read_array_file(data, "", {})
        elif isinstance(data, str) and (os.path.isdir(data) or _is_media_file(data)):
            raise UserError(f"{data}: {self._describe_expected_table(encoder)}")
        rows = TableRows(self, data, encoder)
        rows.align_positional_names()
        rows.load_stored_columns([], [], has_targets=False)
        file_columns = [
            str(entry["column"])
            for name, entry in self.inputs.items()
            if getattr(pipeline.encoders[name], "file_type", None)
        ]
        if file_columns and rows.table.is_blank.any():  # a blank row names no file
            rows.drop_blank_rows()
        names = [f"{rows.table.path}:{line}" for line in rows.table.line_numbers.tolist()]
        manifests = {
            name: column_inputs.read_new_column(rows, entry, pipeline.encoders[name])
            for name, entry in self.inputs.items()
        }
        if encoder:
            rows.collect_decimal_marks(encoder.table, [])
            raw = rows.read_features(encoder)
            rows.check_missing_values(encoder, raw)
            features = Manifest.from_arrays(encoder.name, names, [raw])
            manifests[encoder.name] = Manifest(
                names, lambda size: features.decode_batches(size * _BATCHES_PER_DECODE)
            )
        manifest = zip_manifests(manifests) if len(manifests) > 1 else next(iter(manifests.values()))
        id_names = [*file_columns, *(encoder.id_columns if encoder else [])]
        id_names += [str(entry["column"]) for entry in self.inputs.values() if entry["type"] == "ids"]
        read_columns = functools.partial(id_columns.read_copied_columns, rows, id_names)
        return Manifest(names, manifest.decode_batches, read_columns)


def _is_table(given: Any) -> bool:
    """Return whether `given`, or its first item, is a table's path, a data frame or a mapping."""
    first = given[0] if isinstance(given, list | tuple) and given else given
    if isinstance(first, str | os.PathLike):
        return os.fspath(first).lower().endswith(TABLE_SUFFIXES)
    return isinstance(first, Mapping) or hasattr(first, "columns")


def _is_media_file(path: str) -> bool:
    if _is_table(path):
        return False
    file_types = (getattr(encoder_class, "file_type", None) for encoder_class in ENCODERS.iterate_classes())
    return any(file_type and file_type.matches(path) for file_type in file_types)


def _holds_signals(array: np.ndarray) -> bool:
    return array.dtype.kind in "biuf" and len(infer_layout([array], None, None).shape) > 1


def _split_target_columns(targets: Any, name: str, used_names: Collection[str]) -> dict[str, np.ndarray]:
    """Return the columns of `targets` (N,) or (N, k) under names from `name` that are not in `used_names`."""
    array = np.asarray(targets).reshape(len(targets), -1)
    names = [name] if array.shape[1] == 1 else [f"{name}_{number}" for number in range(1, array.shape[1] + 1)]
    while any(name in used_names for name in names):
        names = [f"{name}_" for name in names]
    return dict(zip(names, array.T, strict=True))


def _select_time_column(encoder: ColumnsEncoder, time_names: list[str]) -> str:
    """Return the first of `time_names`, such as the year before the month, if it is a numeric input."""
    numeric_names = [column.name for column in encoder.table if column.kind != "category"]
    return time_names[0] if time_names and time_names[0] in numeric_names else ""


def _number_ids(values: np.ndarray) -> np.ndarray:
    """Return (N,) consecutive integers for the distinct `values`. All NaNs are one value."""
    return np.unique(values, return_inverse=True)[1]


def _expand_row_metadata(row_samples: Samples, aligned_samples: Samples) -> Samples:
    """Return `aligned_samples` with the groups, times and ids that `row_samples` has for their table rows."""
    origins = aligned_samples.origins
    return dataclasses.replace(
        aligned_samples,
        name=row_samples.name,
        groups=None if row_samples.groups is None else row_samples.groups[origins],
        times=None if row_samples.times is None else row_samples.times[origins],
        subjects={name: ids[origins] for name, ids in row_samples.subjects.items()},
        inferred_options=row_samples.inferred_options,
    )
