"""Multilabel classification: any number of labels for each sample, including none."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from minidl.errors import UserError
from minidl.tasks import curves
from minidl.tasks.base import register_task
from minidl.tasks.class_metrics import (
    DECISION_THRESHOLD,
    build_class_table,
    count_outcomes,
    report_unlearned_classes,
)
from minidl.tasks.classification import ProbabilityTask, is_one_hot
from minidl.tasks.core import Proposal
from minidl.tasks.reporting import Details, Example
from minidl.tasks.targets import TargetReader, Targets
from minidl.utils.chunks import iterate_chunks
from minidl.utils.names import format_names, make_natural_sort_key, match_names
from minidl.utils.shapes import Arrays, Shape, reshape_samples

MAX_LABELS = 10_000  # the indicator matrix is dense
DEFAULT_SEPARATOR = ";"
LIST_SEPARATORS = ";|"  # these hardly occur within the name of a class
# Ties go to the earlier one. Hyphens, periods and underscores join words, so they are not candidates.
OTHER_SEPARATORS = ",\n\t #/\\+&:~^@*\u3001\uff0c\uff1b"
_LIST_SYNTAX = re.compile(r"^[\s\['\"]+|[\s\]'\"]+$")  # around a label in a Python or JSON list


class LabelStatistics(NamedTuple):
    """What the report needs of one batch."""

    counts: np.ndarray
    row_count: int
    calibration_sums: np.ndarray
    ranking: tuple[np.ndarray, np.ndarray] | None
    """The probabilities and indicators, for ROC curves."""


@register_task("multilabel")
class MultilabelTask(ProbabilityTask):
    """Several binary labels for each sample, given as a 0 or 1 for each, or as lists such as "a;b"."""

    loss = "binary_cross_entropy"
    metrics = ("f1", "micro_f1", "accuracy", "auc")

    separator: str = ""
    """The text between the labels in a list. By default it is inferred from the lists."""
    total: int = 0
    """The number of training samples."""

    _threshold: float = DECISION_THRESHOLD

    @classmethod
    def is_default_for(cls, link: str | None, shape: Shape, targets: Targets | None) -> bool:
        has_fractions = targets is not None and targets.labels is None and not _is_binary(targets.values)
        return link == "sigmoid" and shape[-1] > 1 and not has_fractions

    @classmethod
    def propose(cls, splits: list[Targets], spatial_shape: Shape, is_requested: bool) -> Proposal | None:
        cells = _collect_cells(splits)
        if not cells:
            return cls._propose_for_indicators(splits[0].values, spatial_shape, is_requested)
        separator = infer_separator(cells)
        labels = _collect_labels(cells, separator)
        if not 1 < len(labels) <= MAX_LABELS or not (is_requested or _are_label_lists(cells, separator)):
            return None
        description = f"The labels are {format_names(labels)}; --task overrides that."
        return Proposal({"type": cls.type, "separator": separator}, len(labels), cls.loss, description)

    @classmethod
    def _propose_for_indicators(
        cls, values: np.ndarray, spatial_shape: Shape, is_requested: bool
    ) -> Proposal | None:
        """Return a proposal if `values` has a 0 or 1 for each label. One-hot ones need `is_requested`."""
        is_dense = len(spatial_shape) == 2 and values.shape[1:-1] == spatial_shape
        if not (values.ndim == 2 or is_dense) or values.shape[-1] == 1 or not _is_binary(values):
            return None
        if not is_requested and all(map(is_one_hot, iterate_chunks(values))):
            return None
        return Proposal(cls.type, values.shape[-1], cls.loss, is_dense=is_dense)

    def read_targets(self, reader: TargetReader) -> Targets:
        if len(reader.names) > 1:  # a column of 0 and 1 for each label
            return super().read_targets(reader)
        self.columns = list(reader.names)
        return reader.read_labels(self.classes, empty_is_label=True)

    def validate_targets(self, splits: list[Targets]) -> list[np.ndarray]:
        cells = _collect_cells(splits)
        size = self.shape[-1]
        if cells and not self.separator:
            self.separator = infer_separator(cells)
        default_names = self.columns if len(self.columns) == size else list(map(str, range(size)))
        self.classes = self.classes or _collect_labels(cells, self.separator) or default_names
        if len(self.classes) != size:
            raise UserError(
                f"the data has {len(self.classes)} labels ({format_names(self.classes)}), but the layer "
                f"{self.name!r} has {size} outputs; set its size to {len(self.classes)}"
            )
        return [
            self._validate_indicators(split) if split.labels is None else self._encode_lists(split)
            for split in splits
        ]

    def _validate_indicators(self, split: Targets) -> np.ndarray:
        self.reshape_targets(split.values[:1])
        if not _is_binary(split.values):
            row = int(np.argwhere((split.values != 0) & (split.values != 1))[0, 0])
            raise UserError(f"{split.get_sample_name(row)}: each label must be 0 or 1")
        return split.values

    def _encode_lists(self, split: Targets) -> np.ndarray:
        """Return the (N, classes) indicators of the label lists of `split`."""
        label_lists = [_split_cell(cell, self.separator) for cell in _collect_cells([split])]
        labels = list(set().union(*label_lists))
        class_indices = dict(zip(labels, match_names(labels, self.classes), strict=True))
        indicators = np.zeros((len(label_lists), len(self.classes)), np.int8)
        for cell_index, label_list in enumerate(label_lists):
            for label in label_list:
                if class_indices[label] < 0:
                    location = split.get_sample_name(int(np.argmax(split.values == cell_index)))
                    raise UserError(
                        f"{location}: unknown label {label!r}; the labels are {format_names(self.classes)}"
                    )
                indicators[cell_index, class_indices[label]] = 1
        return indicators[split.values]

    def reshape_targets(self, targets: np.ndarray) -> np.ndarray:
        return reshape_samples(targets, self.shape, "the labels").astype(np.float32)

    def fit(self, target_batches: Iterator[np.ndarray]) -> None:
        self.total, self.counts = self._count_labels(target_batches)

    def _count_labels(self, target_batches: Iterator[np.ndarray]) -> tuple[int, list[int]]:
        """Return the number of rows, and the number of positives of each label."""
        row_count = 0
        counts = np.zeros(self.shape[-1], np.int64)
        for batch in target_batches:
            rows = batch.reshape(-1, len(counts))
            row_count += len(rows)
            counts += np.count_nonzero(rows, 0)
        return row_count, counts.tolist()

    def set_threshold(self, threshold: float) -> bool:
        self._threshold = threshold
        return True

    def decode_predictions(self, values: np.ndarray) -> np.ndarray:
        return (values >= self._threshold).astype(np.int8)

    def _join_labels(self, probabilities: np.ndarray) -> str:
        """Return the list of the labels that `probabilities` (classes,) predict."""
        indices = np.flatnonzero(probabilities >= self._threshold)
        return (self.separator or DEFAULT_SEPARATOR).join(self.classes[index] for index in indices)

    def table(self, values: np.ndarray) -> Arrays:
        return self._build_table(np.array(list(map(self._join_labels, values)), object), values)

    def baseline(self) -> tuple[np.ndarray, str]:
        # This constant has the highest F1. Predicting no label has an F1 of 0, which noise would beat.
        return np.ones(len(self.classes)), "always every label"

    def create_linear_task(self) -> Self | None:
        return self if len(self.shape) == 1 and self.link in (None, "sigmoid") else None

    def errors(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the balanced error: a label's positives weigh as much in total as its negatives."""
        prevalence = (np.array(self.counts) + 1) / (self.total + 2)
        is_wrong = (values >= DECISION_THRESHOLD) != targets
        weighted_errors = is_wrong / np.where(targets, prevalence, 1 - prevalence)
        return weighted_errors.reshape(len(targets), -1).mean(1)

    def build_example(self, values: np.ndarray, target: np.ndarray) -> Example:
        def format_labels(array: np.ndarray) -> str:
            return self._join_labels(array.reshape(-1, array.shape[-1]).max(0)) or "(none)"

        return Example(format_labels(target), format_labels(values))

    def collect_statistics(self, values: np.ndarray, targets: np.ndarray) -> Any:
        is_ranked = len(self.shape) == 1 and self.shape[0] <= curves.MAX_RANKED_CLASSES
        return LabelStatistics(
            count_outcomes(values, targets),
            len(targets),
            curves.sum_calibration_bins(values, targets),
            (values, targets > 0) if is_ranked else None,
        )

    def build_details(self, batch_statistics: list[LabelStatistics], metrics: dict[str, float]) -> Details:
        counts = np.sum([batch.counts for batch in batch_statistics], 0)
        row_count = sum(batch.row_count for batch in batch_statistics)
        report_unlearned_classes(self.classes, counts, self.counts, row_count)
        charts = []
        if rankings := [batch.ranking for batch in batch_statistics if batch.ranking]:
            probabilities, is_positive = map(np.concatenate, zip(*rankings, strict=True))
            charts = curves.build_roc_charts(self.classes, probabilities, is_positive)
        sums = np.sum([batch.calibration_sums for batch in batch_statistics], 0)
        charts.append(curves.build_calibration_chart(sums, "a label"))
        return build_class_table(self.classes, counts, "samples", show_overlap=False) | {"charts": charts}

    def summarize_targets(self, target_batches: Iterator[np.ndarray], split_name: str) -> dict[str, float]:
        _, counts = self._count_labels(target_batches)
        return self._summarize_counts(counts, split_name)


def infer_separator(cells: list[str]) -> str:
    """Return the separator of the label lists `cells`: the one that leaves the fewest distinct labels."""
    characters = set().union(*cells)
    for separator in LIST_SEPARATORS:
        if separator in characters:
            return separator
    # A character that divides no cell, such as the + of "C++", is part of the labels.
    candidates = [
        separator
        for separator in OTHER_SEPARATORS
        if separator in characters and any(len(_split_cell(cell, separator)) > 1 for cell in cells)
    ]
    return min(candidates, key=lambda mark: len(_collect_labels(cells, mark)), default=DEFAULT_SEPARATOR)


def _are_label_lists(cells: list[str], separator: str) -> bool:
    """Return whether the distinct `cells` combine labels, as "cat dog" does and "strongly agree" does not."""
    label_lists = [_split_cell(cell, separator) for cell in set(cells)]
    label_count = len(set().union(*label_lists))
    if separator in LIST_SEPARATORS:
        return sum(map(len, label_lists)) > label_count
    # A modifier never occurs alone. Lists consist of labels that do.
    standalone_labels = {labels[0] for labels in label_lists if len(labels) == 1}
    combinations = [labels for labels in label_lists if len(labels) > 1]
    list_count = sum(standalone_labels.issuperset(labels) for labels in combinations)
    return len(label_lists) > label_count and list_count >= min(len(combinations) / 2, label_count)


def _is_binary(values: np.ndarray) -> bool:
    if values.dtype.kind not in "biuf":
        return False
    return all(((chunk == 0) | (chunk == 1)).all() for chunk in iterate_chunks(values))


def _collect_cells(splits: list[Targets]) -> list[str]:
    """Return the distinct text values of each split's targets."""
    return [str(label) for split in splits for label in split.labels or ()]


def _split_cell(cell: str, separator: str) -> list[str]:
    labels = [_LIST_SYNTAX.sub("", field) for field in cell.split(separator)]
    return [label for label in labels if label]


def _collect_labels(cells: list[str], separator: str) -> list[str]:
    labels = {label for cell in cells for label in _split_cell(cell, separator)}
    return sorted(labels, key=make_natural_sort_key)
