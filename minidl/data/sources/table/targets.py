"""Reads a table's target columns for a task."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.data.encoders.table.categories import infer_case_sensitivity, label_cells, make_label_key
from minidl.data.sources.table.rows import TableRows
from minidl.errors import UserError
from minidl.formats.tables.parsing import MISSING_MARKERS
from minidl.tasks import Targets, Task
from minidl.tasks.targets import NO_LABEL
from minidl.utils.names import format_names

_INTEGER = re.compile(r"-?(0|[1-9]\d{0,17})")
_CLASS_LIKE_MARKERS = ("none", "-")  # among classes these are more often real than missing


class TargetColumns:
    """The `TargetReader` for the loaded columns `names` of `rows`."""

    def __init__(self, rows: TableRows, names: Sequence[str]) -> None:
        self.rows = rows
        self.names = list(names)

    def read_numbers(self) -> Targets:
        table = self.rows.table
        converter = self.rows.converter
        columns = []
        for name in self.names:
            index = table.find_column(name)
            texts = list(converter.sample_texts(index))
            is_boolean = {text.casefold() for text in texts} <= {"true", "false"}
            if (
                not is_boolean
                and not converter.count_native_values(index)
                and not re.search(r"\d", "".join(texts))
            ):
                raise UserError(
                    f"the target {name!r} holds text ({format_names(texts, 3)}); "
                    "to predict classes, use the cross_entropy loss"
                )
            columns.append(converter.convert_numbers(index))
        return Targets(np.stack(columns, 1), None, table.format_location, format_names(self.names))

    def read_labels(self, classes: Sequence[str], empty_is_label: bool) -> Targets:
        """Given `classes`, spellings stay distinct, and the task matches them to the classes."""
        table = self.rows.table
        if not self.names:
            return Targets(np.zeros(table.row_count, np.int32), [NO_LABEL], table.format_location)
        cells = table.columns[table.find_column(self.names[0])]
        codes, labels, counts = label_cells(cells)
        counts[""] += 0
        markers = _select_missing_markers(labels, classes, empty_is_label)
        label_counts = {
            label: count
            for label, count in counts.most_common()
            if label.casefold() not in markers and label not in self.rows.missing_labels
        }
        sensitivity = infer_case_sensitivity(label_counts, True if classes else self.rows.options.match_case)
        if sensitivity.ambiguous_spellings:
            raise UserError(
                f"the target {self.names[0]!r} has the spellings "
                f"{format_names(sensitivity.ambiguous_spellings)}; "
                "set data.match_case=false if they are one class, or true if they are not"
            )
        case_sensitive_keys = set(sensitivity.keys)
        class_names: list[str] = []  # the most frequent spelling of each
        index_by_key: dict[str, int] = {}
        index_by_label = {}
        for label in label_counts:
            index = index_by_key.setdefault(make_label_key(label, case_sensitive_keys), len(class_names))
            index_by_label[label] = index
            if index == len(class_names):
                class_names.append(label)
        indices = np.array([index_by_label.get(label, -1) for label in labels], np.int32)
        may_be_integers = bool(table.delimiter) or cells.values is not None
        typed_names = _restore_types(class_names, may_be_integers)
        return Targets(indices[codes], typed_names, table.format_location, format_names(self.names))

    def read_texts(self) -> Targets:
        table = self.rows.table
        codes, texts = table.columns[table.find_column(self.names[0])].format_as_text()
        return Targets(codes, texts[:-1], table.format_location, format_names(self.names))


class _LabelProbe:
    """A `TargetReader` with no rows, which records whether a task asks for labels."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self.has_read_labels = False

    def read_numbers(self) -> Targets:
        return Targets(np.empty((0, len(self.names))))

    def read_labels(self, classes: Sequence[str], empty_is_label: bool) -> Targets:
        self.has_read_labels = True
        return Targets(np.empty(0, np.int32), [])

    def read_texts(self) -> Targets:
        return self.read_labels((), empty_is_label=False)


def requires_labels(task: Task, column_names: Sequence[str]) -> bool:
    """Return whether `task` reads its target columns as labels, which must be loaded as text."""
    probe = _LabelProbe(column_names)
    task.read_targets(probe)
    return probe.has_read_labels


def find_present_targets(targets: Targets) -> np.ndarray:
    """Return a (rows,) mask of the rows that have all their target values."""
    if targets.labels is not None:
        return targets.values >= 0
    return ~np.isnan(targets.values).any(1)


def _select_missing_markers(labels: list[str], classes: Sequence[str], empty_is_label: bool) -> set[str]:
    """Return the lower-case texts that mean a missing target in a column with `labels`."""
    markers = set(MISSING_MARKERS).difference(_CLASS_LIKE_MARKERS, map(str.casefold, classes))
    if all(len(label) in (0, 2) and label == label.upper() for label in labels):  # NA is a country code
        markers.discard("na")
    if empty_is_label:
        markers.discard("")
    return markers


def _restore_types(labels: list[str], may_be_integers: bool) -> list[Any]:
    """Return `labels` as integers or booleans if they all spell such values."""
    if may_be_integers and all(map(_INTEGER.fullmatch, labels)):
        return list(map(int, labels))
    if set(labels) <= {"True", "False"}:
        return [label == "True" for label in labels]
    return labels
