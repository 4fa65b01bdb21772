"""Metrics. Each is computed from totals over samples, so none depends on the batch size."""

import math
from typing import Any, ClassVar

import numpy as np

from minidl.config import Options, Registry
from minidl.tasks import intervals
from minidl.tasks.base import Task
from minidl.tasks.class_metrics import (
    DECISION_THRESHOLD,
    compute_class_metrics,
    compute_defined_mean,
    count_outcomes,
)
from minidl.tasks.curves import MAX_RANKED_CLASSES, compute_roc_auc, count_by_threshold
from minidl.tasks.intervals import Interval, SamplingError

MIN_PROBABILITY = 1e-38  # keeps a logarithm finite in float32


class Metric(Options):
    """The `statistics` of all batches are added up, and `score` turns the totals into a number."""

    type: ClassVar[str]
    higher_is_better: ClassVar[bool] = True
    tasks: ClassVar[tuple[str, ...]] = ()  # the types of task that it applies to; by default, all
    is_final_only: ClassVar[bool] = False  # whether epochs skip it, unless the config names it
    _task: Task

    @classmethod
    def applies_to(cls, task: Task) -> bool:
        return not cls.tasks or task.type in cls.tasks or cls.type in task.metrics

    def setup(self, task: Task) -> None:
        self._task = task

    def flatten_rows(self, values: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a batch of the task's values and targets as `statistics` takes it."""
        return self._task.flatten_rows(values, targets)

    def statistics(self, predicted: np.ndarray, targets: np.ndarray) -> Any:
        """Return sums over one batch, as an array. Both arguments are read-only.

        For classification and segmentation, `predicted` is (samples or pixels, classes) probabilities and
        `targets` has the class indices; ignored pixels are omitted. For multilabel, `targets` has a 0 or 1
        for each probability. For regression both are (rows, targets), in the targets' units.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a statistics method")

    def add(self, totals: Any, statistics: Any) -> Any:
        """Return `totals` combined with further `statistics`. It may modify `totals`."""
        return np.add(totals, statistics, dtype=np.float64)

    def score(self, totals: Any) -> float:
        """Return the metric. By default it is the first total over the second: a sum over a count."""
        return float(totals[0] / totals[1])

    def compute_interval(self, estimate: float, error: SamplingError) -> Interval:
        """Return the 95% confidence interval around the metric's value `estimate`."""
        radius = error.quantile * error.standard_error
        return estimate - radius, estimate + radius


_METRIC_MODULES = {
    "neighbor_accuracy": "minidl.tasks.embedding",
    "detection_rate": "minidl.tasks.anomaly",
    "false_alarm_rate": "minidl.tasks.anomaly",
    "psnr": "minidl.tasks.image_to_image",
    "mean_output": "minidl.tasks.unsupervised",
    "map": "minidl.tasks.box_metrics",
    "map50": "minidl.tasks.box_metrics",
    "mase": "minidl.tasks.forecast",
    "cer": "minidl.tasks.transcription",
    "sequence_accuracy": "minidl.tasks.transcription",
}
METRICS: Registry[Metric] = Registry("metric", _METRIC_MODULES, replaceable=_METRIC_MODULES)
register_metric = METRICS.register


class CountingMetric(Metric):
    """A metric of the true positives, the support and the predicted positives of each class."""

    tasks: ClassVar[tuple[str, ...]] = ("classification", "segmentation", "multilabel")

    def statistics(self, predicted: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return (3, classes + 1). The last column has the number of correct rows, then of all rows."""
        counts = count_outcomes(self._task.apply_class_weights(predicted), targets)
        if targets.ndim == 1:
            correct_count = counts[0].sum()
        else:
            correct_count = ((predicted >= DECISION_THRESHOLD) == targets).all(1).sum()
        return np.column_stack([counts, [correct_count, len(targets), 0]])

    def compute_interval(self, estimate: float, error: SamplingError) -> Interval:
        return intervals.compute_proportion_interval(estimate, error)

    def _compute_foreground_mean(self, totals: np.ndarray, key: str) -> float:
        values = compute_class_metrics(totals[:, :-1])[key]
        return compute_defined_mean(values[np.arange(len(values)) != self._task.get_background_index()])

    def _compute_for_minority(self, totals: np.ndarray, key: str) -> float:
        """Return a metric of the rarest training class: NaN if that is absent, 0 if it is never predicted."""
        index = find_minority_class(self._task.counts)
        if not totals[1, index]:
            return math.nan
        return float(np.nan_to_num(compute_class_metrics(totals[:, :-1])[key][index]))


def find_minority_class(class_counts: list[int]) -> int:
    """Return the index of the smallest count above 0."""
    counts = np.array(class_counts or [1])
    return int(np.argmin(np.where(counts > 0, counts, np.inf)))


@register_metric("accuracy")
class Accuracy(CountingMetric):
    """The fraction of samples, pixels or tokens whose class is correct; for multilabel, every label."""

    def score(self, totals: np.ndarray) -> float:
        return float(totals[0, -1] / max(totals[1, -1], 1))

    def compute_interval(self, estimate: float, error: SamplingError) -> Interval:
        if error.has_independent_rows:
            return intervals.compute_wilson_interval(estimate, error.unit_count)
        return super().compute_interval(estimate, error)


@register_metric("f1")
class MacroF1(CountingMetric):
    """Macro F1: the mean over classes of the harmonic mean of precision and recall."""

    def score(self, totals: np.ndarray) -> float:
        return compute_defined_mean(compute_class_metrics(totals[:, :-1])["f1"])


@register_metric("micro_f1")
class MicroF1(CountingMetric):
    """Micro F1: F1 of the counts of all classes together, so that frequent classes weigh more."""

    def score(self, totals: np.ndarray) -> float:
        return compute_defined_mean(compute_class_metrics(totals[:, :-1].sum(1, keepdims=True))["f1"])


@register_metric("minority_precision")
class MinorityPrecision(CountingMetric):
    """The precision of the class with the fewest training samples."""

    is_final_only = True

    def score(self, totals: np.ndarray) -> float:
        return self._compute_for_minority(totals, "precision")


@register_metric("minority_recall")
class MinorityRecall(CountingMetric):
    """The recall of the class with the fewest training samples."""

    is_final_only = True

    def score(self, totals: np.ndarray) -> float:
        return self._compute_for_minority(totals, "recall")


@register_metric("dice")
class Dice(CountingMetric):
    """Twice the intersection over the sum of the areas, over all pixels; the mean of foreground classes."""

    def score(self, totals: np.ndarray) -> float:
        return self._compute_foreground_mean(totals, "f1")


@register_metric("iou")
class IntersectionOverUnion(CountingMetric):
    """The intersection over the union, over all pixels; the mean of foreground classes."""

    def score(self, totals: np.ndarray) -> float:
        return self._compute_foreground_mean(totals, "iou")


class RankingMetric(Metric):
    """The one-vs-rest mean over the classes that occur. Of two classes, the second is the positive one."""

    tasks = ("classification", "multilabel")
    is_final_only = True  # it sorts all samples

    def statistics(self, predicted: np.ndarray, targets: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the batch's probabilities and indicators, each (N, classes), as a list of one pair."""
        class_count = predicted.shape[1]
        if class_count > MAX_RANKED_CLASSES or self._task.has_row_per_position:
            return []
        if targets.ndim == 2:
            return [(predicted, targets > 0)]
        is_positive = targets[:, None] == np.arange(class_count)
        if class_count == 2:
            return [(predicted[:, 1:], is_positive[:, 1:])]
        return [(predicted, is_positive)]

    def add(self, totals: list[Any], statistics: list[Any]) -> list[Any]:
        totals += statistics
        return totals

    def score(self, totals: list[Any]) -> float:
        if not totals:
            return math.nan
        probabilities, is_positive = map(np.concatenate, zip(*totals, strict=True))
        areas = [
            self.compute_area(*count_by_threshold(column, indicators))
            for column, indicators in zip(probabilities.T, is_positive.T, strict=True)
            if 0 < indicators.sum() < len(indicators)
        ]
        return float(np.mean(areas)) if areas else math.nan

    def compute_area(self, positives: np.ndarray, negatives: np.ndarray) -> float:
        """Return one class's metric from its counts at each distinct probability, the highest first."""
        raise NotImplementedError


@register_metric("auc")
class RocAuc(RankingMetric):
    """The area under the ROC curve: the probability that a positive sample outranks a negative one."""

    def compute_area(self, positives: np.ndarray, negatives: np.ndarray) -> float:
        return compute_roc_auc(positives, negatives)


@register_metric("average_precision")
class AveragePrecision(RankingMetric):
    """The area under the precision-recall curve: the mean precision at each positive sample."""

    def compute_area(self, positives: np.ndarray, negatives: np.ndarray) -> float:
        precisions = np.cumsum(positives) / np.cumsum(positives + negatives)
        return float(positives @ precisions / positives.sum())


class LossMetric(Metric):
    """A positive metric that a better model lowers."""

    higher_is_better = False

    def compute_interval(self, estimate: float, error: SamplingError) -> Interval:
        return intervals.compute_log_interval(estimate, error)


class ResidualMetric(Metric):
    """A metric of the differences between predictions and targets."""

    tasks = ("regression",)
    # The rows of the totals, which have a column for each target.
    COUNT, ABSOLUTE_ERRORS, SQUARED_ERRORS, SQUARED_DEVIATIONS, MEAN = range(5)

    def statistics(self, predicted: np.ndarray, targets: np.ndarray) -> np.ndarray:
        residuals = predicted - targets
        mean = targets[0] + (targets - targets[0]).mean(0)
        summands = np.broadcast_arrays(1, np.abs(residuals), residuals**2, (targets - mean) ** 2)
        sums = np.array(summands).sum(1)
        return np.vstack([sums, np.broadcast_to(mean, sums.shape[1:])])

    def add(self, totals: np.ndarray, statistics: np.ndarray) -> np.ndarray:
        """Merge variances as Chan et al. do. A plain sum of squares would lose that of timestamps."""
        merged = totals + statistics
        shift = statistics[self.MEAN] - totals[self.MEAN]
        new_fraction = statistics[self.COUNT] / merged[self.COUNT]
        merged[self.SQUARED_DEVIATIONS] += shift**2 * totals[self.COUNT] * new_fraction
        merged[self.MEAN] = totals[self.MEAN] + shift * new_fraction
        return merged


@register_metric("rmse")
class RootMeanSquaredError(ResidualMetric, LossMetric):
    """The root mean squared error, in the target's units."""

    def score(self, totals: np.ndarray) -> float:
        return float(np.sqrt(totals[self.SQUARED_ERRORS].sum() / totals[self.COUNT].sum()))


@register_metric("mae")
class MeanAbsoluteError(ResidualMetric, LossMetric):
    """The mean absolute error, in the target's units."""

    def score(self, totals: np.ndarray) -> float:
        return float(totals[self.ABSOLUTE_ERRORS].sum() / totals[self.COUNT].sum())


@register_metric("r2")
class CoefficientOfDetermination(ResidualMetric):
    """The fraction of each target's variance that is explained, averaged over targets; 0 for a constant."""

    def score(self, totals: np.ndarray) -> float:
        deviations = totals[self.SQUARED_DEVIATIONS]
        unexplained = np.ones_like(deviations)
        np.divide(totals[self.SQUARED_ERRORS], deviations, out=unexplained, where=deviations > 0)
        return float(1 - unexplained.mean())


def compute_pinball_losses(predicted: np.ndarray, targets: np.ndarray, level: float) -> np.ndarray:
    """Return the elementwise loss whose mean is lowest at the targets' `level` quantile."""
    return ((predicted > targets) - level) * (predicted - targets)


@register_metric("pinball_loss")
class PinballLoss(LossMetric):
    """The pinball loss at the `quantile` loss's level (otherwise 0.5), in the target's units."""

    tasks = ("regression",)

    def statistics(self, predicted: np.ndarray, targets: np.ndarray) -> np.ndarray:
        level = getattr(self._task, "quantile", None) or 0.5
        losses = compute_pinball_losses(predicted, targets, level)
        return np.array([losses.sum(), losses.size])


@register_metric("quantile_coverage")
class QuantileCoverage(Metric):
    """The fraction of targets at or below their prediction. It should equal the `quantile` loss's level."""

    tasks = ("regression",)

    def statistics(self, predicted: np.ndarray, targets: np.ndarray) -> np.ndarray:
        is_covered = targets <= predicted
        return np.array([is_covered.sum(), is_covered.size])


def compute_cross_entropies(probabilities: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Return the negative log-probability of `tokens` (...) under `probabilities` (..., classes)."""
    selected = np.take_along_axis(probabilities, tokens[..., None], -1)[..., 0]
    return -np.log(np.maximum(selected, MIN_PROBABILITY))


@register_metric("perplexity")
class Perplexity(LossMetric):
    """The exponential of the mean cross-entropy of the next token."""

    tasks = ("next_token",)

    def statistics(self, predicted: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.array([compute_cross_entropies(predicted, targets).sum(dtype=np.float64), len(targets)])

    def score(self, totals: np.ndarray) -> float:
        return float(np.exp(super().score(totals)))
