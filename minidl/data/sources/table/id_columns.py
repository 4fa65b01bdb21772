"""Finds columns of repeated ids, such as patients or shops, whose rows are not independent.

A *subject* id only ties rows together: they stay in one split, and it is not an input. An *entity* id is a
useful input, and evaluation reports known and new ids separately.
"""

import copy
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from minidl.data.dependence import is_informative_id
from minidl.data.encoders.table.categories import is_id_name
from minidl.data.encoders.table.encoder import ColumnsEncoder
from minidl.data.sources.table.rows import TableRows
from minidl.diagnostics import report_warning
from minidl.formats.tables.table import make_column_key
from minidl.tasks import TargetColumn, Targets

_SUBJECT_NAME = re.compile(r"(patient|subject|participant|speaker|donor|volunteer)(id|no|nr|number|code|#)?")
_MIN_NAMED_ID_COUNT = 5  # one for each cross-validation fold
_MIN_SUBJECT_COUNT = 10  # a "subject" with fewer values is probably a topic
_MIN_UNNAMED_ID_COUNT = 20
_MIN_ROW_ID_DISTINCT_FRACTION = 0.95  # a few rows may be duplicates, or lack their id
_MIN_PAIR_COUNT = 20
_MIN_ROWS_PER_ENTITY = 2  # on average; with fewer, an id's effect cannot be learned
# Intraclass correlations: 0 if rows with one id are as different as any rows, and 1 if they are equal.
_MIN_CLUSTERED_CORRELATION = 0.5
_MAX_ADJACENT_ID_CORRELATION = 0.3  # beyond it, an integer column is a quantity
_MIN_FEATURE_COUNT = 2
# These bound the cost on large tables. Rows are sampled in blocks, since an id's rows are often adjacent.
_MAX_FEATURE_COUNT = 30
_MAX_UNNAMED_CANDIDATE_COUNT = 50
_BLOCK_ROW_COUNT = 5000
_BLOCK_COUNT = 4


class IdCandidate(NamedTuple):
    values: np.ndarray
    """(N,) float64 numbers or category hashes, with NaN for missing values."""
    is_category: bool
    may_be_subject: bool
    """False if the options declare the column an input, or choose the split."""


class IdColumns(NamedTuple):
    subject_name: str | None
    entity_names: list[str]


class _Pairs(NamedTuple):
    """Pairs of rows, as two (pairs,) arrays of row indices."""

    first: np.ndarray
    second: np.ndarray


def read_excluded_candidates(rows: TableRows) -> dict[str, IdCandidate]:
    """Return the excluded columns that are named like ids. They tie rows together, although unused."""
    if rows.options.group is not None or rows.options.split is not None:
        return {}
    names = [name for name in rows.options.exclude if is_id_name(name) or _is_subject_name(name)]
    return {name: IdCandidate(rows.read_ids(name), True, True) for name in names}


def find_row_id_names(rows: TableRows) -> list[str]:
    """Return the excluded columns that identify a row, although their names do not say so."""
    names = []
    for name in rows.select_existing_names(rows.options.exclude):
        cells = rows.table.columns[rows.table.find_column(name)]
        values = cells.get_present_values()
        distinct_count = len(np.unique(values)) + len(cells.texts)
        is_distinct = distinct_count >= _MIN_ROW_ID_DISTINCT_FRACTION * rows.table.row_count
        if is_distinct and not (values % 1).any() and not is_id_name(name):
            names.append(name)
    return names


def read_copied_columns(rows: TableRows, id_names: list[str], names: Sequence[str]) -> dict[str, list[str]]:
    """Return the loaded rows' text in the id columns, such as `id_names`, and in the columns `names`."""
    options = rows.options
    id_names = [*filter(is_id_name, rows.table.names), *id_names, *(options.ids or [])]
    id_names += filter(None, [options.group])
    indices = rows.find_columns(rows.select_existing_names(id_names))
    indices -= rows.find_columns(rows.select_existing_names(options.target_names))
    indices |= rows.find_columns(names)
    if not indices:
        return {}
    table = copy.copy(rows.table)  # loaded again as text, since the model may have parsed the same columns
    table.load(sorted(indices), indices, {})
    row_indices = np.searchsorted(table.line_numbers, rows.table.line_numbers)
    columns = {}
    for index in sorted(indices):
        codes, texts = table.columns[index].format_as_text()
        columns[table.names[index]] = np.array(texts, object)[codes[row_indices]].tolist()
    return columns


def list_input_candidates(
    rows: TableRows, encoder: ColumnsEncoder, raw: np.ndarray
) -> dict[str, IdCandidate]:
    """Return the numbers and categories among the input columns, whose raw rows are `raw`."""
    may_infer_subjects = rows.options.group is None and rows.options.split is None
    candidates = {}
    for column, values in zip(encoder.table, raw.T, strict=True):
        if column.kind != "date":
            may_be_subject = may_infer_subjects and not rows.is_declared(column.name)
            candidates[column.name] = IdCandidate(values, column.kind == "category", may_be_subject)
    return candidates


def find_id_columns(
    columns: Mapping[str, IdCandidate], targets: Targets, has_other_inputs: bool, has_times: bool
) -> IdColumns:
    """Return the id columns among `columns`.

    `has_other_inputs` means images, audio or text beside them, and `has_times` a time for each row.
    """
    row_indices = np.arange(len(targets.values))
    stride = -(-len(row_indices) // (_BLOCK_ROW_COUNT * _BLOCK_COUNT))
    rows = row_indices[row_indices // _BLOCK_ROW_COUNT % stride == 0]
    target = TargetColumn(targets.values[rows].reshape(len(rows), -1)[:, 0], targets.labels is not None)
    numeric_names = [name for name, column in columns.items() if not column.is_category]
    features = {name: columns[name].values[rows] for name in numeric_names[:_MAX_FEATURE_COUNT]}

    names = [name for name in columns if is_id_name(name) or _is_subject_name(name)]
    names = [name for name in names if _is_repeated_id(name, columns[name])]
    if not names:
        for name in list(columns)[:_MAX_UNNAMED_CANDIDATE_COUNT]:
            other_features = [values for other_name, values in features.items() if other_name != name]
            candidate = columns[name]._replace(values=columns[name].values[rows])
            if _is_unnamed_id(candidate, target, other_features, has_other_inputs):
                names.append(name)

    subject_names = []
    if len(columns) > 1 or has_other_inputs:  # the only input stays one
        subject_names = [name for name in names if _is_subject(name, columns[name], rows, target, has_times)]
    # Of nested ids, such as patients and their visits, the coarsest keeps the others together too.
    subject_name = min(subject_names, key=lambda name: _count_distinct(columns[name].values), default=None)
    return IdColumns(
        subject_name, [name for name in names if name != subject_name and columns[name].is_category]
    )


def _is_subject_name(name: str) -> bool:
    return bool(_SUBJECT_NAME.fullmatch(make_column_key(name)))


def _count_distinct(values: np.ndarray) -> int:
    return len(np.unique(values[~np.isnan(values)]))


def _is_repeated_id(name: str, column: IdCandidate) -> bool:
    """Return whether a column that is named like an id has enough distinct values, and repeats some."""
    values = column.values[~np.isnan(column.values)]
    min_count = _MIN_NAMED_ID_COUNT if is_id_name(name) else _MIN_SUBJECT_COUNT
    return not (values % 1).any() and min_count <= _count_distinct(values) < len(values)


def _is_unnamed_id(
    column: IdCandidate, target: TargetColumn, features: list[np.ndarray], has_other_inputs: bool
) -> bool:
    """Return whether both the target and the `features` cluster by the values of `column`."""
    values = column.values[~np.isnan(column.values)]
    if (values % 1).any():
        return False
    distinct_values = np.unique(values)
    if len(distinct_values) < _MIN_UNNAMED_ID_COUNT:
        return False
    same_id_pairs, adjacent_id_pairs = _pair_rows(column.values, features)
    if _compute_correlation(same_id_pairs, target.values, target.is_categorical) < _MIN_CLUSTERED_CORRELATION:
        return False
    if column.is_category:
        if has_other_inputs and not is_informative_id(column.values, *target):
            return True
        return _correlate_features(same_id_pairs, features) >= _MIN_CLUSTERED_CORRELATION
    is_enumeration = np.ptp(distinct_values) < 2 * len(distinct_values) or (np.diff(values) >= 0).all()
    return bool(
        is_enumeration
        and _correlate_features(same_id_pairs, features) >= _MIN_CLUSTERED_CORRELATION
        and _correlate_features(adjacent_id_pairs, features) <= _MAX_ADJACENT_ID_CORRELATION
    )


def _is_subject(
    name: str, column: IdCandidate, rows: np.ndarray, target: TargetColumn, has_times: bool
) -> bool:
    """Return whether an id column is a subject and not an entity. `target` is that of the sampled `rows`."""
    if not column.may_be_subject:
        return False
    if _is_subject_name(name) or len(column.values) < _MIN_ROWS_PER_ENTITY * _count_distinct(column.values):
        return True
    if not is_informative_id(column.values[rows], *target):  # as an input, the id would only be memorized
        return True
    # Any other name means that the features cluster by this id. With times, it names a panel's series.
    return not is_id_name(name) and not has_times


def _pair_rows(ids: np.ndarray, features: list[np.ndarray]) -> tuple[_Pairs, _Pairs]:
    """Return pairs of rows with the same id, and pairs of rows with consecutive distinct `ids`.

    Duplicate rows are not paired, since they would make any column look like an id.
    """
    order = np.argsort(ids, kind="stable")[: np.count_nonzero(~np.isnan(ids))]
    first = order[:-1]
    second = order[1:]
    is_same_id = ids[first] == ids[second]
    is_duplicate = np.full(len(first), len(features) >= _MIN_FEATURE_COUNT)
    for values in features:
        is_duplicate &= ~(np.abs(values[first] - values[second]) > 0)
    is_paired = is_same_id & ~is_duplicate
    return _Pairs(first[is_paired], second[is_paired]), _Pairs(first[~is_same_id], second[~is_same_id])


def _compute_correlation(pairs: _Pairs, values: np.ndarray, is_categorical: bool) -> float:
    """Return the intraclass correlation of `values` (N,) within `pairs`: of ranks, or of equality."""
    if len(pairs.first) < _MIN_PAIR_COUNT:
        return 0.0
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    if is_categorical:
        within_pairs = np.mean(codes[pairs.first] != codes[pairs.second])
        by_chance = 1 - np.sum(np.square(counts / len(values)))
    else:
        ranks = (np.cumsum(counts) - counts / 2)[codes]
        within_pairs = np.mean(np.square(ranks[pairs.first] - ranks[pairs.second]))
        by_chance = 2 * ranks.var()
    return float(1 - within_pairs / by_chance) if by_chance else 0.0


def _correlate_features(pairs: _Pairs, features: list[np.ndarray]) -> float:
    """Return the median intraclass correlation of `features` within `pairs`, or 0 if they are too few."""
    if len(features) < _MIN_FEATURE_COUNT:
        return 0.0
    return float(np.median([_compute_correlation(pairs, values, False) for values in features]))


def report_subject_column(name: str) -> None:
    report_warning(
        "subjects-grouped",
        f"The column {name!r} identifies subjects, so it is not an input, and each subject's rows stay in "
        "one split (data.group). To use it as an input, list it under data.categorical.",
    )
