"""Metric learning: the output is a vector that lies near those of the same class."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from minidl.errors import UserError
from minidl.tasks.base import Task, register_task
from minidl.tasks.classification import index_labels
from minidl.tasks.core import Proposal
from minidl.tasks.intervals import Interval, SamplingError, compute_wilson_interval
from minidl.tasks.metrics import Metric, register_metric
from minidl.tasks.reporting import Details, Example
from minidl.tasks.targets import TargetColumn, TargetReader, Targets
from minidl.utils.shapes import Shape

MAX_QUERY_COUNT = 2000  # each is compared with every sample, so this keeps evaluation linear
MAX_DISTANCE_COUNT = 2**20  # that are held at a time


@register_task("embedding")
class EmbeddingTask(Task):
    """A vector for each sample, trained on class labels. Evaluation accepts classes that are new."""

    loss: ClassVar[Any] = "triplet"
    metrics: ClassVar[tuple[str, ...]] = ("neighbor_accuracy",)

    @classmethod
    def propose(cls, splits: list[Targets], spatial_shape: Shape, is_requested: bool) -> Proposal | None:
        return None

    def read_targets(self, reader: TargetReader) -> Targets:
        self.columns = list(reader.names)
        return reader.read_labels([], empty_is_label=False)

    def validate_targets(self, splits: list[Targets]) -> list[np.ndarray]:
        """Return each split's int32 class ids (N,). A class may occur in only one split."""
        if len(self.shape) > 1:
            raise UserError(f"an embedding is a vector, but the layer {self.name!r} outputs {self.shape}")
        class_ids: dict[str, int] = {}
        results = []
        for split in map(index_labels, splits):
            ids = [class_ids.setdefault(str(label), len(class_ids)) for label in split.labels or ()]
            results.append(np.array(ids, np.int32)[split.values])
        if not 1 < len(np.unique(results[0])) < len(results[0]):
            raise UserError("an embedding needs at least two classes, and a class with two samples")
        return results

    def reshape_targets(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def get_strata(self, targets: np.ndarray) -> np.ndarray | None:
        return targets

    def get_target_columns(self, targets: np.ndarray) -> list[TargetColumn]:
        return [TargetColumn(targets, True)]

    def summarize_targets(self, target_batches: Iterator[np.ndarray], split_name: str) -> dict[str, float]:
        return {"classes": len(np.unique(np.concatenate(list(target_batches))))}

    def flatten_rows(self, values: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return values, targets

    def baseline(self) -> tuple[np.ndarray, str]:
        """Return a constant prediction and its description."""
        return np.zeros(self.shape), "one vector for all samples"

    def errors(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return whether each sample's nearest neighbor in this batch has another class."""
        return 1 - match_nearest_neighbors(values, targets, np.arange(len(targets)))

    def build_example(self, values: np.ndarray, target: np.ndarray) -> Example:
        return Example("a neighbor of its class", "one of another")

    def collect_statistics(self, values: np.ndarray, targets: np.ndarray) -> Any:
        return None

    def build_details(self, batch_statistics: list[Any], metrics: dict[str, float]) -> Details:
        return {}


def match_nearest_neighbors(vectors: np.ndarray, labels: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return, for each of the rows `queries`, the fraction of its nearest other rows that have its label.

    `vectors` is (N, size) and `labels` (N,). The fraction is 0 or 1 unless distances tie.
    """
    vectors = vectors - vectors.mean(0, dtype=np.float64)
    half_norms = np.square(vectors).sum(1) / 2
    fractions = []
    for rows in np.array_split(queries, math.ceil(len(queries) * len(vectors) / MAX_DISTANCE_COUNT)):
        similarities = vectors[rows] @ vectors.T - half_norms
        similarities[np.arange(len(rows)), rows] = -np.inf
        is_nearest = similarities == similarities.max(1, keepdims=True)
        is_match = is_nearest & (labels[rows, None] == labels)
        fractions.append(np.count_nonzero(is_match, 1) / np.count_nonzero(is_nearest, 1).clip(1))
    return np.concatenate(fractions)


@register_metric("neighbor_accuracy")
class NeighborAccuracy(Metric):
    """Recall@1: the fraction of samples whose nearest other evaluated sample has the same class."""

    tasks: ClassVar[tuple[str, ...]] = ("embedding",)

    def statistics(self, predicted: np.ndarray, targets: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the batch's vectors (N, size) and labels (N,), since neighbors span batches."""
        return [(predicted.copy(), targets.copy())]

    def add(self, totals: Any, statistics: Any) -> Any:
        totals += statistics
        return totals

    def score(self, totals: Any) -> float:
        """Return recall@1 over at most MAX_QUERY_COUNT queries, or NaN if no class has two samples."""
        vectors, labels = map(np.concatenate, zip(*totals, strict=True))
        _, class_indices, counts = np.unique(labels, return_inverse=True, return_counts=True)
        # Sorting makes the queries independent of the batches. The only sample of a class has no match.
        order = np.lexsort((vectors[:, 0], labels))
        has_partner = counts[class_indices] > 1
        queries = order[has_partner[order]]
        if not len(queries):
            return math.nan
        queries = queries[:: math.ceil(len(queries) / MAX_QUERY_COUNT)]
        return float(match_nearest_neighbors(vectors, labels, queries).mean())

    def compute_interval(self, estimate: float, error: SamplingError) -> Interval:
        """Return the Wilson interval of `estimate`, for the number of queries that were scored."""
        stride = math.ceil(error.unit_count / MAX_QUERY_COUNT)
        return compute_wilson_interval(estimate, error.unit_count // stride)
