"""Classification: one class for each sample."""

import math
import re
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from minidl.diagnostics import report_info, report_warning
from minidl.errors import UserError
from minidl.tasks import curves
from minidl.tasks.base import Task, register_task
from minidl.tasks.calibration import fit_temperature_scaling
from minidl.tasks.class_metrics import build_class_table, report_unlearned_classes
from minidl.tasks.core import Proposal
from minidl.tasks.metrics import find_minority_class
from minidl.tasks.reporting import Details, Example
from minidl.tasks.targets import (
    Calibrator,
    SpatialTransform,
    TargetColumn,
    TargetReader,
    Targets,
    is_distribution,
)
from minidl.utils.names import format_names, make_natural_sort_key, match_names
from minidl.utils.shapes import Arrays, Shape, check_finite

MAX_CLASSES = 100_000  # beyond it, the output layer outgrows a small network
MAX_CONFUSION_CLASSES = 1000  # a larger confusion matrix would dominate memory and the JSON output
PROBABILITY_DECIMALS = 7  # in a CSV file; float32 resolves no more near 1
# Accuracy hides the errors on a class with less than this fraction of the mean class count.
MINORITY_COUNT_FRACTION = 0.4

# Without --task, `init` infers classes only where labels recur.
MAX_INFERRED_INTEGER_CLASSES = 1000
MIN_SAMPLES_PER_INTEGER_CLASS = 5
MIN_SAMPLES_PER_TEXT_CLASS = 2
SMALL_CLASS_COUNT = 20  # so few text labels are classes even if they do not recur
_CLASS_COLUMN_NAME = re.compile(r"(?i)(?<![a-z])(class(es)?|labels?|category|cluster)(?![a-z])")


class ClassStatistics(NamedTuple):
    """What the report needs of one batch."""

    cells: np.ndarray
    """The flat indices of the confusion matrix's cells that occur."""
    cell_counts: np.ndarray
    calibration_sums: np.ndarray
    ranking: tuple[np.ndarray, np.ndarray] | None
    """The probabilities and targets, for ROC curves."""


class ProbabilityTask(Task):
    """The base of tasks whose values are the probabilities of `classes`."""

    def augment_targets(self, targets: np.ndarray, transform: SpatialTransform) -> np.ndarray:
        return self._warp_targets(targets, transform, nearest=True)

    def get_target_columns(self, targets: np.ndarray) -> list[TargetColumn]:
        return [TargetColumn(column.values, True) for column in super().get_target_columns(targets)]

    def get_probabilities(self, values: np.ndarray) -> np.ndarray:
        return values

    def get_onnx_output(self) -> tuple[str, np.dtype]:
        return "probabilities", np.dtype(np.float32)

    def _build_table(self, predictions: np.ndarray, probabilities: np.ndarray) -> Arrays:
        """Return the columns of `predictions` (N,) and of `probabilities` (N, classes)."""
        names = self.classes or range(probabilities.shape[1])
        columns = probabilities.astype(np.float64).round(PROBABILITY_DECIMALS).T
        table = {f"probability_{name}": column for name, column in zip(names, columns, strict=True)}
        return {"prediction": predictions, **table}

    def _summarize_counts(self, counts: list[int], split_name: str, prefix: str = "") -> dict[str, float]:
        """Return each class's count by row label, and report the classes that have none."""
        if absent := [name for name, count in zip(self.classes, counts, strict=True) if not count]:
            report_warning("class-absent", f"the {split_name} split has no target of {format_names(absent)}")
        return {f"{prefix}{name!r}": count for name, count in zip(self.classes, counts, strict=True)}


@register_task("classification")
class ClassificationTask(ProbabilityTask):
    """One class for each sample. A single output with a sigmoid is the probability of the second of two."""

    loss: ClassVar[Any] = "cross_entropy"
    metrics: ClassVar[tuple[str, ...]] = ("accuracy", "f1", "auc")

    sharpness: float = 1.0
    """The inverse temperature of temperature scaling, which multiplies the logits."""
    shifts: list[float] = []
    """Added to the scaled logits. Empty if the model is not calibrated."""
    weights: list[float] = []
    """The loss's class weights. Calibration removes them from the probabilities, not from the decision."""

    _threshold: float | None = None

    def validate(self) -> None:
        if len(set(self.classes)) < len(self.classes):
            raise ValueError("classes lists a name twice")

    @property
    def class_count(self) -> int:
        return max(2, self.shape[-1])

    @property
    def unit(self) -> str:
        """The plural of what has a class."""
        return {1: "samples", 2: "positions"}.get(len(self.shape), "pixels")

    @classmethod
    def is_default_for(cls, link: str | None, shape: Shape, targets: Targets | None) -> bool:
        return len(shape) == 1 and (link == "softmax" or (link == "sigmoid" and shape == (1,)))

    @classmethod
    def propose(cls, splits: list[Targets], spatial_shape: Shape, is_requested: bool) -> Proposal | None:
        values = splits[0].values
        if values[0].size > 1:
            if values.ndim == 2 and is_one_hot(values):
                return Proposal(cls.type, values.shape[1], cls.loss)
            return None
        if not is_requested and not _has_class_like_values(splits[0]):
            return None
        names = _collect_class_names(list(map(index_labels, splits)))
        max_inferred = max(SMALL_CLASS_COUNT, len(values) / MIN_SAMPLES_PER_TEXT_CLASS)
        if len(names) > MAX_CLASSES or (not is_requested and len(names) > max_inferred):
            return None
        description = f"The {len(names):,} classes are {format_names(names)}."
        return Proposal(cls.type, len(names), cls.loss, description)

    # Targets.

    def read_targets(self, reader: TargetReader) -> Targets:
        if len(reader.names) > 1:  # one-hot columns
            return super().read_targets(reader)
        self.columns = list(reader.names)
        return reader.read_labels(self.classes, empty_is_label=False)

    def validate_targets(self, splits: list[Targets]) -> list[np.ndarray]:
        soft_labels = list(map(self._find_soft_labels, splits))
        splits = [
            index_labels(split) if probabilities is None else _harden_labels(split)
            for split, probabilities in zip(splits, soft_labels, strict=True)
        ]
        if not self.classes:
            self.classes = _collect_class_names(splits)
            all_indices = list(map(str, range(self.class_count)))
            if set(self.classes) < set(all_indices):  # the labels are class indices, and some do not occur
                self.classes = all_indices
        self._require_class_count()
        if not self.counts:
            labels = [label for split in splits for label in split.labels or ()]
            self.values = _match_typed_labels(self.classes, labels)
        return [
            self._encode_classes(split) if probabilities is None else probabilities
            for split, probabilities in zip(splits, soft_labels, strict=True)
        ]

    def _find_soft_labels(self, split: Targets) -> np.ndarray | None:
        """Return the (N, classes) probabilities of `split`, or None if it has labels or one-hot rows."""
        values = split.values
        is_numeric = split.labels is None and values.dtype.kind == "f"
        if not is_numeric or values.shape[1:] != (self.class_count,) or is_one_hot(values):
            return None
        if len(invalid_rows := np.flatnonzero(~is_distribution(values))):
            row = int(invalid_rows[0])
            raise UserError(
                f"{split.get_sample_name(row)}: soft labels must be probabilities that sum to 1, but these "
                f"sum to {values[row].sum():.4g}, and the least is {values[row].min():.4g}; "
                "for several labels, use the binary_cross_entropy loss"
            )
        return values

    def _require_class_count(self) -> None:
        if len(self.classes) != self.class_count:
            option = "size" if len(self.shape) == 1 else "num_filters"
            raise UserError(
                f"the data has {len(self.classes)} classes ({format_names(self.classes)}), but the layer "
                f"{self.name!r} has {self.shape[-1]} outputs; set its {option} to {len(self.classes)}"
            )

    def _encode_classes(self, split: Targets) -> np.ndarray:
        """Return the (N,) indices in `classes` of the labels of `split`."""
        labels = list(map(str, split.labels or ()))
        class_indices = np.array(match_names(labels, self.classes), np.int32)[split.values]
        if class_indices.min() < 0:
            row = int(class_indices.argmin())
            raise UserError(
                f"{split.get_sample_name(row)}: unknown class {labels[split.values[row]]!r}; "
                f"the classes are {format_names(self.classes)}"
            )
        return class_indices

    def _is_soft(self, targets: np.ndarray) -> bool:
        return len(self.shape) == 1 and targets.ndim == 2

    def reshape_targets(self, targets: np.ndarray) -> np.ndarray:
        """Return class indices. Of soft labels, metrics take the most probable class."""
        return targets.argmax(1) if self._is_soft(targets) else targets

    def reshape_training_targets(self, targets: np.ndarray) -> np.ndarray:
        return targets if self._is_soft(targets) else self.reshape_targets(targets)

    def get_strata(self, targets: np.ndarray) -> np.ndarray | None:
        return self.reshape_targets(targets)

    def get_target_columns(self, targets: np.ndarray) -> list[TargetColumn]:
        return super().get_target_columns(targets.argmax(1) if self._is_soft(targets) else targets)

    def fit(self, target_batches: Iterator[np.ndarray]) -> None:
        self.counts = self._count_classes(target_batches).tolist()

    def _count_classes(self, target_batches: Iterator[np.ndarray]) -> np.ndarray:
        counts = np.zeros(self.class_count, np.int64)
        for batch in target_batches:
            counts += np.bincount(batch[batch >= 0].astype(np.intp), minlength=len(counts))
        return counts

    def for_loss(self, targets: np.ndarray) -> np.ndarray:
        if self._is_soft(targets):
            return targets[:, -self.shape[-1] :].astype(np.float32)
        if self.shape[-1] == 1:
            return targets[..., None].astype(np.float32)
        return targets.astype(np.int32, copy=False)

    # Predictions.

    def interpret(self, outputs: np.ndarray) -> np.ndarray:
        if self.shifts:
            outputs = outputs * self.sharpness + np.array(self.shifts, outputs.dtype)
        probabilities = super().interpret(outputs)
        if self.shape[-1] == 1:
            return np.concatenate([1 - probabilities, probabilities], axis=-1)
        return probabilities

    def export_onnx(self, graph: Any, outputs: str) -> str:
        if self.shifts:
            outputs = graph.op("Add", graph.op("Mul", outputs, self.sharpness), self.shifts)
        probabilities = super().export_onnx(graph, outputs)
        if self.shape[-1] == 1:
            return graph.op("Concat", graph.op("Sub", 1.0, probabilities), probabilities, axis=-1)
        return probabilities

    def get_calibrator(self) -> Calibrator | None:
        return self._fit_calibration if len(self.shape) == 1 else None

    def _fit_calibration(
        self, probabilities: np.ndarray, targets: np.ndarray, class_weights: list[float] | None
    ) -> None:
        """Fit the inverse temperature and logit shifts to held-out `probabilities` (N, classes)."""
        # The floors keep the logarithms of a zero weight and of an underflowed probability finite.
        log_weights = np.log(np.maximum(class_weights or np.ones(self.class_count), 1e-6))
        log_probabilities = np.log(probabilities + 1e-30, dtype=float) - log_weights
        log_priors = np.log1p(self.counts)
        self.sharpness, prior_coefficient = fit_temperature_scaling(log_probabilities, targets, log_priors)
        shifts = prior_coefficient * log_priors - self.sharpness * log_weights
        self.shifts = (shifts - shifts[0])[-self.shape[-1] :].tolist()
        self.weights = class_weights or []

    def apply_class_weights(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities * self.weights if self.weights else probabilities

    def set_threshold(self, threshold: float) -> bool:
        if self.class_count != 2 or len(self.shape) > 1:
            return False
        self._threshold = threshold
        negative, positive = self.classes or ("0", "1")
        message = f"predicting {positive!r} where its probability is at least {threshold}, else {negative!r}"
        report_info("threshold-applied", message)
        return True

    def _select_classes(self, probabilities: np.ndarray) -> np.ndarray:
        if self._threshold is not None:
            return (probabilities[..., 1] >= self._threshold).astype(np.intp)
        return self.apply_class_weights(probabilities).argmax(-1)

    def decode_predictions(self, values: np.ndarray) -> np.ndarray:
        labels = self.values or self.classes or range(self.class_count)
        dtype = object if isinstance(labels[0], str) else None
        return np.array(labels, dtype)[self._select_classes(values)]

    def table(self, values: np.ndarray) -> Arrays:
        names = np.array(self.classes or range(self.class_count), object)
        return self._build_table(names[self._select_classes(values)], values)

    # Evaluation.

    def _is_imbalanced(self) -> bool:
        if len(self.shape) > 1 or not self.counts:
            return False
        minority_count = self.counts[find_minority_class(self.counts)]
        return bool(minority_count < MINORITY_COUNT_FRACTION * np.mean(self.counts))

    def get_metric_names(self) -> tuple[str, ...]:
        if self._is_imbalanced():
            return (*self.metrics, "minority_precision", "minority_recall")
        return self.metrics

    def get_metric_label(self, metric_name: str) -> str:
        if metric_name in ("minority_precision", "minority_recall"):
            class_name = self.classes[find_minority_class(self.counts)]
            return f"{metric_name.removeprefix('minority_')} of {class_name!r}"
        return super().get_metric_label(metric_name)

    def flatten_rows(self, values: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values = values.reshape(-1, values.shape[-1])
        targets = targets.ravel()
        is_labeled = targets >= 0
        if is_labeled.all():
            return values, targets
        return values[is_labeled], targets[is_labeled]

    def baseline(self) -> tuple[np.ndarray, str]:
        return self._build_constant_baseline(int(np.argmax(self.counts)))

    def _build_constant_baseline(self, class_index: int) -> tuple[np.ndarray, str]:
        probabilities = np.zeros(self.class_count)
        probabilities[class_index] = 1
        return probabilities, f"always {self.classes[class_index]!r}"

    def create_linear_task(self) -> Self | None:
        """Return a task without this network's calibration. Two classes need only one logit."""
        if len(self.shape) > 1:
            return None
        if self.class_count == 2:
            return type(self)(shape=(1,), link="sigmoid")
        return type(self)(shape=self.shape, link="softmax")

    def errors(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the 0-1 loss, with ties broken by the probability of the true class."""
        tie_breakers = 1e-4 * (1 - values[np.arange(len(targets)), targets].astype(np.float64))
        return (self._select_classes(values) != targets) + tie_breakers

    def _compute_occlusion_scores(self, values: np.ndarray, reference: np.ndarray) -> np.ndarray:
        """Return the drop in the predicted class's log-odds. Its probability would saturate."""
        predicted = self._select_classes(reference)
        probabilities = np.vstack([reference, values]) + 1e-300
        others = np.delete(probabilities, predicted, 1).sum(1)
        log_odds = np.log(probabilities[:, predicted]) - np.log(others)
        return log_odds[0] - log_odds[1:]

    def build_example(self, values: np.ndarray, target: np.ndarray) -> Example:
        predicted = self._select_classes(values)
        return Example(self.classes[target], self.classes[predicted], float(values[predicted]))

    def collect_statistics(self, values: np.ndarray, targets: np.ndarray) -> Any:
        predicted = self._select_classes(values)
        cell_indices = targets.astype(np.int64) * self.class_count + predicted
        cells, cell_counts = np.unique(cell_indices, return_counts=True)
        # The calibration curve is of the positive class where there is one, else of the predicted class.
        events = np.ones_like(predicted) if self.class_count == 2 else predicted
        sums = curves.sum_calibration_bins(values[np.arange(len(values)), events], events == targets)
        is_ranked = len(self.shape) == 1 and self.class_count <= curves.MAX_RANKED_CLASSES
        return ClassStatistics(cells, cell_counts, sums, (values, targets) if is_ranked else None)

    def build_details(self, batch_statistics: list[ClassStatistics], metrics: dict[str, float]) -> Details:
        cells = np.concatenate([batch.cells for batch in batch_statistics])
        cell_counts = np.concatenate([batch.cell_counts for batch in batch_statistics])
        size = self.class_count
        actual, predicted = np.divmod(cells, size)
        true_positives = np.bincount(actual, cell_counts * (actual == predicted), size)
        support = np.bincount(actual, cell_counts, size)
        counts = np.array([true_positives, support, np.bincount(predicted, cell_counts, size)])
        report_unlearned_classes(self.classes, counts, self.counts, int(cell_counts.sum()))
        details = build_class_table(self.classes, counts, self.unit, self.primary_metric == "dice")
        if size <= MAX_CONFUSION_CLASSES:
            matrix = np.bincount(cells, cell_counts, size**2).astype(int)
            details["confusion"] = matrix.reshape(size, size).tolist()
        details["charts"] = self._build_charts(batch_statistics)
        return details

    def _build_charts(self, batch_statistics: list[ClassStatistics]) -> list[curves.Chart]:
        """Return the ROC charts, if the batches have rankings, and the calibration chart."""
        is_binary = self.class_count == 2
        sums = np.sum([batch.calibration_sums for batch in batch_statistics], 0)
        event_name = repr(self.classes[1]) if is_binary else "the predicted class"
        calibration_chart = curves.build_calibration_chart(sums, event_name)
        rankings = [batch.ranking for batch in batch_statistics if batch.ranking]
        if not rankings:
            return [calibration_chart]
        probabilities, targets = map(np.concatenate, zip(*rankings, strict=True))
        first = 1 if is_binary else 0  # the two curves of a binary task are mirror images
        is_positive = targets[:, None] == np.arange(first, self.class_count)
        roc_charts = curves.build_roc_charts(self.classes[first:], probabilities[:, first:], is_positive)
        return [*roc_charts, calibration_chart]

    def summarize_targets(self, target_batches: Iterator[np.ndarray], split_name: str) -> dict[str, float]:
        prefix = "" if len(self.shape) == 1 else f"{self.unit} of "
        return self._summarize_counts(self._count_classes(target_batches).tolist(), split_name, prefix)


def is_one_hot(values: np.ndarray) -> bool:
    """Return whether every row along the last axis of `values` has a single 1 among zeros."""
    return bool(((values == 0) | (values == 1)).all() and (values.sum(-1) == 1).all())


def _has_class_like_values(targets: Targets) -> bool:
    """Return whether `targets` are text, two integers, or recurring integers that are no quantity."""
    values = targets.values
    if targets.labels is not None or values.dtype.kind not in "iuf":
        return True
    distinct = np.unique(values)
    if (distinct % 1).any() or len(distinct) > MAX_INFERRED_INTEGER_CLASSES:
        return False
    if len(distinct) <= 2:
        return True
    is_declared = values.dtype.kind != "f" or _CLASS_COLUMN_NAME.search(targets.title) is not None
    return is_declared and len(distinct) <= len(values) / MIN_SAMPLES_PER_INTEGER_CLASS


def _collect_class_names(splits: list[Targets]) -> list[str]:
    """Return the sorted class names. Splits may spell a class differently, but one split's labels differ."""
    names: list[str] = []
    for split in splits:
        labels = list(map(str, split.labels or ()))
        matches = match_names(labels, names)
        names += [label for label, index in zip(labels, matches, strict=True) if index < 0]
    if len(names) < 2:
        raise UserError(f"the data has only the class {format_names(names)}; at least two are needed")
    return sorted(names, key=make_natural_sort_key)


def _harden_labels(targets: Targets) -> Targets:
    """Return the most probable class of each row of the soft labels `targets`, named by its index."""
    labels = list(range(targets.values.shape[1]))
    return Targets(targets.values.argmax(1), labels, targets.get_sample_name, targets.title)


def index_labels(targets: Targets) -> Targets:
    """Return `targets`, which may be labels or one-hot rows, as indices into a list of labels."""
    if targets.labels is not None:
        return targets
    values = targets.values.reshape(len(targets.values), math.prod(targets.values.shape[1:]))
    if values.shape[1] > 1:
        if not is_one_hot(values):
            raise UserError(
                f"classification needs one label for each sample, not {targets.values.shape[1:]}; "
                "for several labels, use the binary_cross_entropy loss"
            )
        values = values.argmax(1)
    if values.dtype.kind == "f":
        check_finite(values, targets.get_sample_name, "the labels")
        fractional_rows = np.flatnonzero(values % 1)
        if fractional_rows.size:
            row = int(fractional_rows[0])
            raise UserError(
                f"{targets.get_sample_name(row)}: the label {values.flat[row]} is not an integer; "
                "to predict numbers, use the mse loss"
            )
        values = values.astype(np.int64)
    distinct, indices = np.unique(values.ravel(), return_inverse=True)
    labels = [
        label.decode(errors="replace") if isinstance(label, bytes) else label for label in distinct.tolist()
    ]
    return Targets(indices, labels, targets.get_sample_name, targets.title)


def _match_typed_labels(class_names: list[str], labels: list[Any]) -> list[Any]:
    """Return the number or boolean among `labels` for each of `class_names`, or [] if they are text."""
    has_integer_labels = all(type(label) is int for label in labels)
    if has_integer_labels and all(re.fullmatch(r"-?\d+", name) for name in class_names):
        return list(map(int, class_names))
    labels_by_name = {str(label): label for label in labels if isinstance(label, bool | int | float)}
    if labels_by_name.keys() >= set(class_names):
        return [labels_by_name[name] for name in class_names]
    return []
