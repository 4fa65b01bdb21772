"""Infers which columns of series files are channels. A column is never excluded for its name alone."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minidl.data.workers import UnreadableFilesError, has_small_files, map_in_threads
from minidl.diagnostics import report_warning
from minidl.errors import UserError
from minidl.formats.series import TimeSeries, read_series

_MAX_INSPECTED_FILE_COUNT = 100
_TIME_NAME = re.compile(
    r"(t|time(stamp|step)?|seconds|step|sample|frame|index|id)(s|ms|us|ns|sec|elapsed)?|column1|unnamed0"
)
_AMBIGUOUS_NAMES = ("T", "steps", "Steps")  # more often a temperature and a pedometer's count
_LABEL_NAME = re.compile(r"(class)?(label|class|target|subject|user|activity)(id)?")
_MAX_STEP_SPREAD = 0.05  # the standard deviation of a time axis's steps, as a fraction of their mean
_MAX_LABEL_CHANGE_FRACTION = 0.05  # of a file's steps; a label is piecewise constant


class ChannelSelection(NamedTuple):
    channel_names: list[str]
    """Empty if the files have no columns, as .npy files have none."""
    reasons_by_excluded_name: dict[str, str]

    def report_exclusions(self) -> None:
        for name, reason in self.reasons_by_excluded_name.items():
            report_warning("channel-excluded", f"the column {name!r} is not a channel: {reason}")


def read_sampled_series(paths: Sequence[str]) -> dict[int, TimeSeries]:
    """Return the readable series among an evenly spaced sample of `paths`, by their indices."""
    indices = range(0, len(paths), -(-len(paths) // _MAX_INSPECTED_FILE_COUNT))
    results = list(
        map_in_threads(
            lambda index: read_series(paths[index], []),
            indices,
            "inspecting",
            is_serial=has_small_files(paths),
        )
    )
    series_by_index = {
        index: result
        for index, result in zip(indices, results, strict=True)
        if not isinstance(result, UserError)
    }
    if not series_by_index:
        raise UnreadableFilesError(list(map(str, results)), "No readable file is left")
    return series_by_index


def select_channels(
    series_by_index: dict[int, TimeSeries], class_ids: Sequence[int] | None = None
) -> ChannelSelection:
    """Return the most common set of columns, less time axes and labels. `class_ids` has each file's class."""
    name_counts = Counter(tuple(series.column_names) for series in series_by_index.values())
    names = list(name_counts.most_common(1)[0][0])
    indices = [index for index, series in series_by_index.items() if series.column_names == names]
    first_series = series_by_index[indices[0]]
    file_classes = [class_ids[index] for index in indices] if class_ids else None
    reasons = {}
    for column_index, name in enumerate(names):
        columns = [series_by_index[index].values[:, column_index] for index in indices]
        columns = [column[~np.isnan(column)] for column in columns]
        if min(map(len, columns)) < 2:
            continue
        is_unnamed_first_column = column_index == 0 and not first_series.has_header
        is_named_as_time = _matches_name(_TIME_NAME, name) and name not in _AMBIGUOUS_NAMES
        if _is_time_axis(columns, is_unnamed_first_column or is_named_as_time):
            reasons[name] = "it increases steadily in every file, as a time axis does"
        elif _is_label(columns, _matches_name(_LABEL_NAME, name), file_classes):
            reasons[name] = "it hardly changes within a file, as a label or an id does"
    if len(reasons) == len(names):
        reasons = {}
    channel_names = [name for name in names if name not in reasons]
    return ChannelSelection(
        channel_names, dict.fromkeys(first_series.text_column_names, "it is not numeric") | reasons
    )


def drop_surplus_columns(series: TimeSeries, channel_count: int) -> np.ndarray:
    """Return the values for a model that stores no channel names, as one trained on .npy files.

    If the file has too many columns, those that are named as a time axis or a label are dropped.
    """
    names = series.column_names
    if not series.has_header or len(names) <= channel_count:
        return series.values
    surplus_names = [
        name for name in names if _matches_name(_TIME_NAME, name) or _matches_name(_LABEL_NAME, name)
    ]
    if len(surplus_names) == len(names):
        surplus_names.pop()
    ChannelSelection(
        [], dict.fromkeys(surplus_names, f"the model has only {channel_count}")
    ).report_exclusions()
    return series.values[:, [name not in surplus_names for name in names]]


def _matches_name(pattern: re.Pattern[str], name: str) -> bool:
    return bool(pattern.fullmatch(re.sub(r"[\W_]+", "", name.casefold())))


def _is_time_axis(columns: list[np.ndarray], is_named_as_time: bool) -> bool:
    """Return whether a column rises in every file, in a way that carries no signal.

    Unless it is named as a time, its steps must be uniform, and equal in all files. A cumulative counter or
    a rising temperature fails that test.
    """
    steps = [np.diff(column) for column in columns]
    if any(file_steps.min() < 0 or not file_steps.any() for file_steps in steps):
        return False
    all_steps = np.concatenate(steps)
    return is_named_as_time or bool(all_steps.std() <= _MAX_STEP_SPREAD * all_steps.mean())


def _is_label(columns: list[np.ndarray], is_named_as_label: bool, file_classes: list[int] | None) -> bool:
    """Return whether a column is piecewise constant and named as a label, or encodes `file_classes`."""
    change_fractions = [np.mean(np.diff(column) != 0) for column in columns]
    if is_named_as_label:
        return bool(np.mean(change_fractions) <= _MAX_LABEL_CHANGE_FRACTION)
    if not file_classes or any(change_fractions):
        return False
    file_values = [column[0] for column in columns]
    pair_count = len(set(zip(file_values, file_classes, strict=True)))
    return 1 < pair_count == len(set(file_values)) == len(set(file_classes)) < len(columns)
