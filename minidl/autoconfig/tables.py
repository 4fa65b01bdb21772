"""Profiles a table for `init`: its outputs and inputs, how to read and split it, and its hyperparameters."""

import copy
import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minidl.autoconfig.profile import BackboneSpec, DatasetProfile
from minidl.autoconfig.table_inputs import ColumnInput, find_column_inputs, find_id_inputs
from minidl.data.dependence import depends_on_time, report_leaky_columns
from minidl.data.encoders.table.categories import is_id_name
from minidl.data.encoders.table.columns import Column
from minidl.data.encoders.table.encoder import ColumnsEncoder
from minidl.data.source import InitOptions
from minidl.data.sources.table import id_columns
from minidl.data.sources.table.options import COLUMN_KEYS, TableOptions
from minidl.data.sources.table.rows import TableRows
from minidl.data.sources.table.targets import TargetColumns, find_present_targets, requires_labels
from minidl.data.sources.table.times import TimeAxis, find_time_axes
from minidl.diagnostics import report_info, report_warning
from minidl.errors import UserError
from minidl.formats.tables.parsing import is_number
from minidl.formats.tables.type_inference import find_time_range
from minidl.tasks import TASKS, Proposal, TargetColumn, Targets, propose_task
from minidl.tasks.regression import RARE_VALUES_LOSS
from minidl.utils.names import format_names

_TARGET_NAMES = ("target", "label", "labels", "class", "y")
_INDEX_NAME = re.compile(r"(?i)index|row.?(number|names?)?|column 1|unnamed: 0|__index_level_\d+__")
_MAX_FITTED_ROW_COUNT = 200_000  # only to size the input layer; training fits the columns again
_MIN_ROW_ID_COUNT = 6  # fewer distinct integers say nothing about being an id
_MAX_MEDIAN_INDEX_STEP = 3  # of a row index from which rows were filtered out
# A category with more distinct values than both limits has too few rows for each.
_MAX_DISTINCT_FRACTION = 0.5
_MAX_ALWAYS_USED_CATEGORY_COUNT = 20
_FULL_REGULARIZATION_ROW_COUNT = 3000  # beyond it, regularization decreases
_MIN_WIDE_ROW_COUNT = 10_000  # in smaller tables, kernel ridge regression adds more than a larger network
_KERNEL_SAMPLE_COUNT = 5000  # their kernel matrix takes 100 MB
_MAX_KERNEL_OUTPUT_COUNT = 16  # the solver's time is proportional to it


class _Output(NamedTuple):
    proposal: Proposal
    column_names: list[str]
    targets: Targets

    @property
    def target_columns(self) -> list[TargetColumn]:
        return TASKS.create(self.proposal.task).get_target_columns(self.targets.values)

    @property
    def is_categorical(self) -> bool:
        return any(column.is_categorical for column in self.target_columns)


def profile_dataset(source: TableOptions, init_options: InitOptions) -> DatasetProfile:
    """Read the table of `source`, and return the inputs, outputs and `data` options for its config."""
    if not source.target_names:
        source = copy.copy(source)
        if source.is_one_class:
            source.target = TableRows(source, source.table_data).find_label_names()
        else:
            source.target = _infer_target_name(source)
    rows = TableRows(source, source.table_data)
    columns = rows.infer_columns([])
    rows.collect_decimal_marks(columns, [name for name in source.target_names if _is_numeric(rows, name)])
    outputs = _propose_outputs(rows, init_options.task)
    header_message = (
        "" if rows.table.has_header else " It has no header, so its columns are named 1, 2 and so on."
    )
    report_info("table-read", f"A table of {rows.table.row_count:,} rows.{header_message}")
    has_target = np.all([find_present_targets(output.targets) for output in outputs.values()], 0)
    rows.drop_rows_without_target(has_target)
    for output in outputs.values():
        output.targets.values = output.targets.values[has_target]

    profile = DatasetProfile(
        sample_count=rows.table.row_count,
        inputs={},
        outputs={name: output.proposal for name, output in outputs.items()},
        data={"target": _format_target_option(outputs), **rows.get_inferred_options()},
    )
    init_options.output_count = sum(proposal.size for proposal in profile.outputs.values())
    input_column_names = _add_column_inputs(profile, rows, find_column_inputs(rows, columns, init_options))
    columns = [column for column in columns if column.name not in input_column_names]
    _add_features(profile, rows, columns, list(outputs.values()))
    return profile


# Outputs.


def _infer_target_name(source: TableOptions) -> str:
    """Return the only column with a conventional target name, or raise UserError."""
    table = TableRows(source, source.table_data, extra_names=_TARGET_NAMES).table
    names = [name for name in table.names if name.casefold() in _TARGET_NAMES]
    if len(names) != 1:
        hint = table.describe_missing_header()
        if table.has_header:
            hint = f"{table.path} has {format_names(table.names, 40)}"
        raise UserError(f"name the column to predict with --target; {hint}")
    report_info(
        "target-inferred", f"Inferred that {names[0]!r} is the column to predict; --target names another."
    )
    return names[0]


def _is_numeric(rows: TableRows, name: str) -> bool:
    return rows.infer_type(rows.table.find_column(name)) == "number"


def _propose_outputs(rows: TableRows, task_type: str | None) -> dict[str, _Output]:
    """Return the outputs by layer name. `task_type` is the task that the user requested, if any.

    Columns of plain numbers share an output, and so do columns of 0 and 1. Others get one each.
    """
    options = rows.options
    if isinstance(options.target, dict):
        names_by_output = options.assign_target_columns(list(options.target))
        return {output: _propose_output(rows, names, task_type) for output, names in names_by_output.items()}
    names = options.target_names
    are_numeric = all(_is_numeric(rows, name) for name in names)
    shares_output = len(names) <= 1
    if are_numeric and not shares_output:
        are_binary = np.isin(np.nan_to_num(TargetColumns(rows, names).read_numbers().values), (0, 1)).all()
        is_numeric_task = task_type is not None and not requires_labels(TASKS.create(task_type), names[:1])
        shares_output = bool(are_binary or is_numeric_task)
    if not shares_output:
        separate_outputs = [_propose_output(rows, [name], task_type) for name in names]
        if not are_numeric or any(output.proposal.size > 1 for output in separate_outputs):
            return dict(zip(_make_layer_names(names, "predicts"), separate_outputs, strict=True))
    return {"output": _propose_output(rows, names, task_type)}


def _propose_output(rows: TableRows, names: list[str], task_type: str | None) -> _Output:
    """Return the task and the targets for the columns `names`. `task_type` is the user's, if any."""
    reader = TargetColumns(rows, names)
    classes = rows.options.classes or ()
    if task_type:
        reads_labels = requires_labels(TASKS.create(task_type), names)
    else:
        reads_labels = len(names) == 1 and not _is_numeric(rows, names[0])
    targets = reader.read_labels(classes, False) if reads_labels else reader.read_numbers()
    is_present = find_present_targets(targets)
    if not is_present.any():
        raise UserError(f"{rows.table.path}: no row has a value for {format_names(names)}")
    proposal = propose_task([dataclasses.replace(targets, values=targets.values[is_present])], (), task_type)
    if reads_labels:  # the task decides whether an empty cell is a label
        task = TASKS.create(proposal.task)
        task.classes = list(classes)
        targets = task.read_targets(reader)
    if names:
        proposal = proposal._replace(description=f"It predicts {format_names(names)}. {proposal.description}")
    return _Output(proposal, names, targets)


def _format_target_option(outputs: dict[str, _Output]) -> Any:
    """Return the shortest value of `data.target` for `outputs`."""
    if list(outputs) != ["output"]:
        return {name: output.column_names for name, output in outputs.items()}
    names = outputs["output"].column_names
    return names[0] if len(names) == 1 else names


def _make_layer_names(column_names: Sequence[str], prefix: str) -> list[str]:
    """Return a layer name for each column. They differ from each other and from those in recipes."""
    stems = [re.sub(r"\W+", "_", name).strip("_") for name in column_names]
    layer_names = []
    for number, stem in enumerate(stems, 1):
        suffix = "" if stems.count(stem) == 1 else f"_{number}"
        layer_names.append(f"{prefix}_{stem}{suffix}")
    return layer_names


# Inputs.


def _add_column_inputs(
    profile: DatasetProfile, rows: TableRows, column_inputs: list[ColumnInput]
) -> set[str]:
    """Add `column_inputs` to `profile`. Return the columns that they read."""
    declared_layer_names = {str(entry["column"]): name for name, entry in rows.options.inputs.items()}
    default_layer_names = _make_layer_names([item.entry["column"] for item in column_inputs], "reads")
    entries = {}
    for default_name, (entry, column_profile) in zip(default_layer_names, column_inputs, strict=True):
        layer_name = declared_layer_names.get(entry["column"], default_name)
        entries[layer_name] = entry
        profile.inputs[layer_name] = column_profile.backbone
        profile.data |= column_profile.data
    if entries:
        profile.data["inputs"] = profile.data.get("inputs", {}) | entries
    return {entry[key] for entry in entries.values() for key in COLUMN_KEYS if key in entry}


def _add_features(
    profile: DatasetProfile, rows: TableRows, columns: list[Column], outputs: list[_Output]
) -> None:
    """Choose the split and the usable `columns`, and add them to `profile` as one input."""
    time_axes = find_time_axes(rows, [*(column.name for column in columns), *rows.options.exclude])
    type_hints = {column.name: _describe_non_numeric_cell(rows, column) for column in columns}
    candidates = id_columns.read_excluded_candidates(rows)
    encoder = ColumnsEncoder(name="row", shape=(1,), table=columns)
    raw = rows.read_features(encoder)
    values_by_name = dict(encoder.columns(raw))

    candidates |= id_columns.list_input_candidates(rows, encoder, raw)
    subject_name, _ = id_columns.find_id_columns(
        candidates, outputs[0].targets, bool(profile.inputs), bool(time_axes)
    )
    if subject_name:
        id_columns.report_subject_column(subject_name)
        profile.data["group"] = subject_name
        columns = [column for column in columns if column.name != subject_name]
    reasons = _find_exclusion_reasons(rows, columns, values_by_name, bool(profile.inputs))
    if rows.options.is_one_class:
        reasons |= _prepare_for_distances(profile, rows, columns, time_axes)
    used_values = {
        column.name: values_by_name[column.name] for column in columns if column.name not in reasons
    }
    learned_outputs = [output for output in outputs if output.target_columns]
    if not (rows.options.split or rows.options.group or subject_name):
        profile.data |= _choose_time_split(time_axes, learned_outputs, list(used_values.values()))
    is_time_split = "time" in (rows.options.split, profile.data.get("split"))
    _report_leaks(used_values, learned_outputs, time_axes if is_time_split else [])

    for name, reason in reasons.items():
        report_warning("column-excluded", f"Excluded the column {name!r}: {reason}.{type_hints[name]}")
    excluded_names = list(reasons)
    for name in rows.table.index_names:
        if name in used_values and len(used_values) > 1 and not is_time_split:
            report_info("index-excluded", f"The split is not by time, so the index {name!r} is not an input.")
            excluded_names.append(name)
    if rows.options.exclude or excluded_names:
        profile.data["exclude"] = rows.options.exclude + excluded_names
    encoder.table = [column for column in columns if column.name not in excluded_names]
    _add_encoded_inputs(profile, rows, encoder, values_by_name, outputs)


def _add_encoded_inputs(
    profile: DatasetProfile,
    rows: TableRows,
    encoder: ColumnsEncoder,
    values_by_name: dict[str, np.ndarray],
    outputs: list[_Output],
) -> None:
    """Add an embedding for each column of `encoder` that has many ids, and one input for the others."""
    is_linear = "linear" in (rows.options.numbers, profile.data.get("numbers"))
    if not is_linear:  # distances are not trained, so they cannot use an embedding
        id_names = _add_column_inputs(profile, rows, find_id_inputs(rows, encoder.table, values_by_name))
        encoder.table = [column for column in encoder.table if column.name not in id_names]
    if not encoder.table:
        return
    _add_schema(profile, encoder.table)
    stride = profile.sample_count // _MAX_FITTED_ROW_COUNT + 1
    encoder.fit_columns((values_by_name[column.name][::stride] for column in encoder.table), is_linear)
    arguments = _choose_hyperparameters(outputs, profile.sample_count, len(encoder.table))
    if profile.inputs:
        arguments["kernel_ridge"] = 0
    profile.inputs["row"] = BackboneSpec(encoder.tensor_spec, "table", arguments)


def _prepare_for_distances(
    profile: DatasetProfile, rows: TableRows, columns: list[Column], time_axes: list[TimeAxis]
) -> dict[str, str]:
    """Set the `data` options of a one-class task. Return why the times among `columns` are useless."""
    profile.data["numbers"] = "linear"
    time_names = {name for axis in time_axes for name in axis.names}
    for axis in time_axes[:1]:
        steps = np.diff(axis.values[~np.isnan(axis.values)])
        is_sorted = (steps >= 0).all() or (steps <= 0).all()
        if is_sorted and not (rows.options.split or rows.options.group or "group" in profile.data):
            report_info("time-split", "The rows are in time order, so the latest set the threshold.")
            profile.data["split"] = "time"
    return {
        column.name: "every later time would be an anomaly"
        for column in columns
        if column.name in time_names and not rows.is_declared(column.name)
    }


def _report_leaks(
    values_by_name: dict[str, np.ndarray], outputs: list[_Output], time_axes: list[TimeAxis]
) -> None:
    """Report each column that predicts a target alone. A trend along one of `time_axes` is no leak."""
    time_names = {name for axis in time_axes for name in axis.names}
    columns = [(name, values) for name, values in values_by_name.items() if name not in time_names]
    for output in outputs:
        report_leaky_columns(columns, output.targets.values, output.is_categorical, output.targets.title)


def _describe_non_numeric_cell(rows: TableRows, column: Column) -> str:
    """Return a sentence that names a cell that keeps a mostly numeric `column` from being a number, or ""."""
    if column.kind != "category":
        return ""
    index = rows.table.find_column(column.name)
    texts = rows.converter.sample_texts(index)
    non_numeric_texts = [text for text in texts if not is_number(text)]
    if not 0 < len(non_numeric_texts) < len(texts) / 2:
        return ""
    return f" Many of its cells are numbers, but {rows.converter.describe_cell(index, non_numeric_texts[0])}."


def _find_exclusion_reasons(
    rows: TableRows, columns: list[Column], values_by_name: dict[str, np.ndarray], has_other_inputs: bool
) -> dict[str, str]:
    """Return why each of `columns` that should not be an input is useless. A declared column is kept."""
    reasons = {}
    for column in columns:
        reason = _find_exclusion_reason(column, values_by_name[column.name])
        if reason and not rows.is_declared(column.name):
            reasons[column.name] = reason
    if has_other_inputs or len(reasons) < len(columns):
        return reasons
    category_names = [column.name for column in columns if column.kind != "number"]
    if len(category_names) < len(columns):  # the only numeric input may well count 1, 2, 3
        return {name: reasons[name] for name in category_names}
    details = "".join(f"; {name!r} is excluded: {reason}" for name, reason in list(reasons.items())[:5])
    target_names = format_names(rows.options.target_names)
    raise UserError(f"{rows.table.path} has no column to predict {target_names} from{details}")


def _find_exclusion_reason(column: Column, values: np.ndarray) -> str | None:
    """Return why the raw `values` (N,) of `column` cannot generalize to new rows, or None if they may."""
    present_values = values[~np.isnan(values)]
    if len(present_values) == len(values) and present_values.min() == present_values.max():
        return "it is constant"
    if column.kind == "category":
        max_count = max(_MAX_DISTINCT_FRACTION * len(present_values), _MAX_ALWAYS_USED_CATEGORY_COUNT)
        distinct_count = len(np.unique(present_values))
        is_unique_id = is_id_name(column.name) and distinct_count == len(values) >= _MIN_ROW_ID_COUNT
        if distinct_count > max_count or is_unique_id:
            return "its values rarely repeat, as in a row id or free text"
    elif column.kind == "number" and _is_row_id(column.name, present_values):
        return "it only numbers the rows. To use it, declare it a number under data.columns"
    return None


def _is_row_id(name: str, values: np.ndarray) -> bool:
    """Return whether `values` (N,) are distinct integers that enumerate the rows, or are named as an id."""
    if len(values) < _MIN_ROW_ID_COUNT or (values[:1000] % 1).any():
        return False
    distinct_values = np.unique(values)
    if len(distinct_values) < len(values):
        return False
    if is_id_name(name) or _INDEX_NAME.fullmatch(name):
        return True
    if distinct_values[0] in (0, 1) and (np.diff(distinct_values) == 1).all():
        return True
    if find_time_range(distinct_values[0], distinct_values[-1]):
        return False
    steps = np.diff(values)
    return bool(steps.min() == 1 and np.median(steps) <= _MAX_MEDIAN_INDEX_STEP)


def _choose_time_split(
    time_axes: list[TimeAxis], outputs: list[_Output], columns: list[np.ndarray]
) -> dict[str, str]:
    """Return the `data` options for a split by time, if any target is autocorrelated along an axis."""
    for output in outputs:
        for axis in time_axes:
            if depends_on_time(axis.values, output.targets.values, output.is_categorical, columns):
                report_info(
                    "time-split",
                    f"The target is autocorrelated in {' + '.join(axis.names)!r}, so the split is by time: "
                    "the latest rows are held out.",
                )
                return {"split": "time", "time": axis.names[0]} if len(axis.names) == 1 else {"split": "time"}
    return {}


def _add_schema(profile: DatasetProfile, columns: list[Column]) -> None:
    """Report the type of each of `columns`, and write all but plain numbers into `data.columns`."""
    names_by_type: dict[str, list[str]] = {}
    specs: dict[str, Any] = {}
    for column in columns:
        names_by_type.setdefault(column.kind, []).append(column.name)
        if column.kind == "category":
            specs[column.name] = column.kind
        elif column.style not in ("", "."):
            specs[column.name] = {"type": column.kind, "format": column.style}
    for column_type, names in names_by_type.items():
        report_info("column-types", f"Inputs read as a {column_type}: {format_names(names, 12)}.")
    if specs:
        profile.data["columns"] = specs


def _choose_hyperparameters(outputs: list[_Output], row_count: int, column_count: int) -> dict[str, float]:
    """Return the arguments of the `table` recipe.

    A class carries less information than a number, so classification is regularized more.
    """
    if all(output.is_categorical for output in outputs):
        learning_rate, sparsity, dropout = 0.02, 0.12, 0.25
    else:
        learning_rate, sparsity, dropout = 0.01, 0.05, 0.1
    if any(output.proposal.loss == "poisson" for output in outputs):
        learning_rate = 0.005  # its gradient is unbounded
    if any(output.proposal.loss == RARE_VALUES_LOSS for output in outputs):
        learning_rate = 0.003  # at a higher one, what a few rows teach is forgotten between them
    regularization = min(1, _FULL_REGULARIZATION_ROW_COUNT / row_count)
    sparsity = max(0.015, sparsity * regularization)
    sparsity += 0.25 * min(1, column_count / row_count)  # among many columns, some fit by chance
    batch_size = 256
    if row_count < 10_000:
        batch_size = 32 if row_count < 500 else 128
    is_small = row_count < _MIN_WIDE_ROW_COUNT
    has_few_outputs = len(outputs) == 1 and outputs[0].proposal.size <= _MAX_KERNEL_OUTPUT_COUNT
    folds = 5 if row_count < 100_000 else 1
    return {
        "width": 64 if is_small else 128,
        "kernel_ridge": _KERNEL_SAMPLE_COUNT if has_few_outputs and folds > 1 else 0,
        "lr": learning_rate,
        "sparsity": round(sparsity, 3),
        "dropout": round(dropout * regularization**0.5, 2),
        "batch_size": batch_size,
        "steps": round((20 if is_small else 40) * row_count**0.5),
        "folds": folds,
    }
