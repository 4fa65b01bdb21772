"""The audit of a data set that `minidl check` prints: split sizes, targets, leaky columns and duplicates."""

import numpy as np

from minidl.data import Data, Split
from minidl.data.dependence import report_leaky_columns
from minidl.data.leakage.duplicates import find_duplicates
from minidl.data.protocols import iterate_columns
from minidl.utils.formatting import format_number
from minidl.utils.terminal import print_info, print_table

_MAX_TABLE_ROWS = 50


def print_audit(data: Data) -> None:
    """Print the splits' sizes and targets, and report target leakage and duplicates, for `check`."""
    pipeline = data.pipeline
    splits = data.get_distinct_splits()
    task_types = " and ".join(task.type for task in pipeline.tasks.values())
    input_sizes = " and ".join(encoder.describe() for encoder in pipeline.encoders.values())
    print_info(f"\nData for {task_types}: inputs of {input_sizes}\n")
    rows = _summarize_splits(splits)
    print_table(["", *splits], rows[:_MAX_TABLE_ROWS])
    if len(rows) > _MAX_TABLE_ROWS:
        print_info(f"and {len(rows) - _MAX_TABLE_ROWS:,} more classes")
    print_info()
    _report_target_leakage(data.train)
    for line in _describe_duplicates(list(splits.values())):
        print_info(line)


def _summarize_splits(splits: dict[str, Split]) -> list[list[str]]:
    """Return table rows with a label, and then a cell for each of `splits`."""
    rows = [["samples", *(f"{split.entry_count:,}" for split in splits.values())]]
    if any(len(split) != split.entry_count for split in splits.values()):
        rows.append(["tiles or windows", *(f"{len(split):,}" for split in splits.values())])
    tasks = splits["train"].pipeline.tasks
    for output_name, task in tasks.items():
        summaries = [
            task.summarize_targets(split.iterate_targets(output_name), name) for name, split in splits.items()
        ]
        prefix = f"{output_name}: " if len(tasks) > 1 else ""
        for label in summaries[0]:
            rows.append([prefix + label, *(format_number(summary[label], 5) for summary in summaries)])
    return rows


def _report_target_leakage(split: Split) -> None:
    """Report the input columns that predict a scalar target alone."""
    samples = split.samples
    encoders = split.pipeline.encoders
    tasks = split.pipeline.tasks
    for output_name, task in tasks.items():
        target_columns = task.get_target_columns(samples.targets[output_name])
        if not target_columns:
            continue
        targets = np.column_stack([column.values for column in target_columns])
        if task.title != output_name:
            title = repr(task.title)
        else:
            title = f"the output {output_name!r}" if len(tasks) > 1 else "the target"
        for input_name, raw in samples.inputs.items():
            columns = [
                (name, values)
                for name, values in iterate_columns(encoders[input_name], raw)
                if not (split.is_time_split and _is_time_column(values, samples.times))
            ]
            qualifier = input_name if len(encoders) > 1 else ""
            report_leaky_columns(columns, targets, target_columns[0].is_categorical, title, qualifier)


def _is_time_column(values: np.ndarray, times: np.ndarray | None) -> bool:
    """Return whether `values` rise with `times`. Such a column predicts a trend, which is no leak."""
    return times is not None and not (np.diff(values[np.argsort(times, kind="stable")]) < 0).any()


def _describe_duplicates(splits: list[Split]) -> list[str]:
    """Return lines on the duplicate entries: how many there are, cross splits, or have other labels."""
    pipeline = splits[0].pipeline
    distinct_samples = list(dict.fromkeys(split.samples for split in splits))
    ids_by_samples = dict(zip(distinct_samples, find_duplicates(distinct_samples, pipeline), strict=True))
    entry_rows = [(split.samples, split.rows[split.first_indices]) for split in splits]
    ids = np.concatenate([ids_by_samples[samples][rows] for samples, rows in entry_rows])
    split_numbers = np.arange(len(splits)).repeat([split.entry_count for split in splits])
    indices = np.concatenate([split.first_indices for split in splits])
    _, first_entries, id_numbers = np.unique(ids, return_index=True, return_inverse=True)
    originals = first_entries[id_numbers]

    masks = {
        "are duplicates or near-duplicates of an earlier one": originals != np.arange(len(ids)),
        "duplicate a sample of another split": split_numbers[originals] != split_numbers,
    }
    for output_name, task in pipeline.tasks.items():
        if task.get_strata(splits[0].samples.targets[output_name]) is not None:
            targets = [
                task.reshape_targets(samples.targets[output_name][rows]) for samples, rows in entry_rows
            ]
            labels = np.concatenate(targets)
            masks["have another class than their duplicate"] = labels[originals] != labels

    def get_entry_name(entry: int) -> str:
        return splits[split_numbers[entry]].get_name(indices[entry])

    lines = []
    for description, mask in masks.items():
        if mask.any():
            example = int(mask.argmax())
            lines.append(
                f"duplicates: {np.count_nonzero(mask):,} samples {description}, "
                f"such as {get_entry_name(example)} and {get_entry_name(originals[example])}"
            )
    return lines or ["no duplicates"]
