"""Mean average precision of boxes, as COCO defines it and pycocotools computes it."""

import math
from typing import Any, ClassVar, NamedTuple

import numpy as np

from minidl.tasks import intervals
from minidl.tasks.boxes import CLASS_COLUMN, CROWD_COLUMN, PROBABILITY_COLUMN, compute_ious
from minidl.tasks.metrics import Metric, register_metric

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_LEVELS = np.linspace(0, 1, 101)
FALSE_POSITIVE, TRUE_POSITIVE, IGNORED = range(3)


class Matches(NamedTuple):
    """The outcome of the detections of some images."""

    detections: np.ndarray
    """(count, 6)"""
    outcomes: np.ndarray
    """(count, 10): FALSE_POSITIVE, TRUE_POSITIVE or IGNORED, at each of IOU_THRESHOLDS."""
    object_classes: np.ndarray
    """(objects,) without crowds."""


def match_detections(detections: np.ndarray, objects: np.ndarray, max_count: int) -> Matches:
    """Match one image's `detections` (count, 6), most probable first, with its `objects` (count, 7).

    Only the first `max_count` detections of each class count.
    """
    object_classes = objects[objects[:, CROWD_COLUMN] == 0, CLASS_COLUMN].astype(np.intp)
    all_matches = [Matches(detections[:0], np.zeros((0, len(IOU_THRESHOLDS)), np.int8), object_classes)]
    for class_index in np.unique(detections[:, CLASS_COLUMN]):
        is_class_detection = detections[:, CLASS_COLUMN] == class_index
        is_class_object = objects[:, CLASS_COLUMN] == class_index
        class_detections = detections[is_class_detection][:max_count]
        outcomes = _match_within_class(class_detections, objects[is_class_object])
        all_matches.append(Matches(class_detections, outcomes, object_classes[:0]))
    return concatenate_matches(all_matches)


def _match_within_class(detections: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """A detection matches the unmatched object with the highest IoU, or else is ignored if in a crowd."""
    objects = objects[::-1]  # of equal overlaps, COCO takes the last
    is_crowd = objects[:, CROWD_COLUMN] > 0
    ious = compute_ious(detections, objects, is_crowd)
    is_in_crowd = ious[:, is_crowd].max(1, initial=0)[:, None] >= IOU_THRESHOLDS
    outcomes = np.where(is_in_crowd, IGNORED, FALSE_POSITIVE).astype(np.int8)
    ious = ious[:, ~is_crowd]
    is_unmatched = np.ones((len(IOU_THRESHOLDS), ious.shape[1]), bool)
    for index in np.flatnonzero(ious.max(1, initial=0) >= IOU_THRESHOLDS[0]):
        candidate_ious = ious[index] * is_unmatched
        is_match = candidate_ious.max(1) >= IOU_THRESHOLDS
        outcomes[index, is_match] = TRUE_POSITIVE
        is_unmatched[is_match, candidate_ious.argmax(1)[is_match]] = False
    return outcomes


def concatenate_matches(all_matches: list[Matches]) -> Matches:
    return Matches(*map(np.concatenate, zip(*all_matches, strict=True)))


def compute_precisions(matches: Matches, class_count: int, threshold_count: int) -> np.ndarray:
    """Return the interpolated precision (classes, thresholds, 101) at RECALL_LEVELS; NaN without objects."""
    order = np.argsort(-matches.detections[:, PROBABILITY_COLUMN], kind="stable")
    classes = matches.detections[order, CLASS_COLUMN]
    precisions = np.full((class_count, threshold_count, len(RECALL_LEVELS)), np.nan)
    for class_index, object_count in zip(*np.unique_counts(matches.object_classes), strict=True):
        class_outcomes = matches.outcomes[order[classes == class_index], :threshold_count]
        for threshold_index, outcomes in enumerate(class_outcomes.T):
            true_counts = np.cumsum(outcomes[outcomes != IGNORED] == TRUE_POSITIVE)
            curve = np.append(true_counts / np.arange(1, len(true_counts) + 1), 0)
            envelope = np.maximum.accumulate(curve[::-1])[::-1]
            indices = np.searchsorted(true_counts / object_count, RECALL_LEVELS)
            precisions[class_index, threshold_index] = envelope[indices]
    return precisions


def count_outcomes(matches: Matches, class_count: int, min_probability: float) -> np.ndarray:
    """Return (3, classes): the true positives at an IoU of 0.5, the objects and the detections."""
    classes = matches.detections[:, CLASS_COLUMN].astype(np.intp)
    outcomes = matches.outcomes[:, 0]
    is_counted = (matches.detections[:, PROBABILITY_COLUMN] >= min_probability) & (outcomes != IGNORED)
    groups = classes[is_counted & (outcomes == TRUE_POSITIVE)], matches.object_classes, classes[is_counted]
    return np.array([np.bincount(group, minlength=class_count) for group in groups])


@register_metric("map")
class MeanAveragePrecision(Metric):
    """COCO's mean average precision of boxes, over the classes and the IoU thresholds 0.5, 0.55 ... 0.95."""

    tasks = ("detection",)
    threshold_count: ClassVar[int] = len(IOU_THRESHOLDS)
    _task: Any

    def statistics(self, predicted: np.ndarray, targets: np.ndarray) -> list[Matches]:
        return [self._task.match_images(predicted, targets)]

    def add(self, totals: list[Matches], statistics: list[Matches]) -> list[Matches]:
        totals += statistics
        return totals

    def score(self, totals: list[Matches]) -> float:
        matches = concatenate_matches(totals)
        if not len(matches.object_classes):
            return math.nan
        return float(np.nanmean(compute_precisions(matches, len(self._task.classes), self.threshold_count)))

    def compute_interval(self, estimate: float, error: intervals.SamplingError) -> intervals.Interval:
        return intervals.compute_proportion_interval(estimate, error)


@register_metric("map50")
class MeanAveragePrecision50(MeanAveragePrecision):
    """COCO's mean average precision of boxes, over the classes, at an IoU of 0.5."""

    threshold_count = 1
