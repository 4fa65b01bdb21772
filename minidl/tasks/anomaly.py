"""Anomaly detection: a score for each sample, and a threshold from held-out normal samples."""

import math
from collections.abc import Collection, Iterator
from typing import Annotated, Any, ClassVar, Protocol, cast

import numpy as np

from minidl.config import Limits
from minidl.diagnostics import report_critical, report_info
from minidl.errors import UserError
from minidl.tasks import overlays
from minidl.tasks.base import Task, register_task
from minidl.tasks.class_metrics import build_class_table, count_outcomes
from minidl.tasks.classification import index_labels
from minidl.tasks.conformal import RANK_TOLERANCE
from minidl.tasks.core import Proposal
from minidl.tasks.curves import build_roc_charts
from minidl.tasks.metrics import Metric, register_metric
from minidl.tasks.predictions import (
    Canvas,
    DecodedPredictions,
    PredictionChunk,
    PredictionSink,
    TileCollector,
)
from minidl.tasks.reporting import Details, Example, OcclusionScorer
from minidl.tasks.targets import NO_LABEL, Calibrator, SpatialTransform, TargetColumn, TargetReader, Targets
from minidl.utils.formatting import format_count, format_number
from minidl.utils.names import format_names, make_name_key
from minidl.utils.shapes import Arrays, Shape

CLASSES = ("normal", "anomaly")
NORMAL_WORDS = (NO_LABEL, "normal", "good", "ok")
NEGATIVE_VALUES = ("0", "false", "no")  # of a column such as is_anomaly
TOP_FRACTION = 0.01  # of a map's positions, whose mean is the score; one position alone is noisier
MIN_USEFUL_AUC = 0.6
# The bands of a heat map: the multiple of the threshold at which each begins, and its color.
HEAT_BANDS = {0.9: "yellow", 1.0: "orange", 1.25: "red"}


class HeatMapCanvas(Canvas, Protocol):
    """One image that was resized to the network's input."""

    def project_map(self, values: np.ndarray, page_index: int) -> np.ndarray:
        """Return the map `values` (rows, columns) at each pixel of a page, which `get_image` then gives."""


class ScoreCollector(TileCollector):
    """Keeps each input's most anomalous tile, and with a `canvas` its heat map."""

    def __init__(self, task: AnomalyTask, canvas: HeatMapCanvas | None) -> None:
        super().__init__()
        self.task = task
        self.canvas = canvas

    def build_chunk(self, tile_counts: np.ndarray | None) -> PredictionChunk:
        values = np.concatenate(self.batches)
        scores = self.task.compute_scores(values)
        maps = None
        if self.canvas is not None:
            page_index = int(scores.argmax())
            maps = {"overlays": self.canvas.project_map(values[page_index].max(-1), page_index)}
        if tile_counts is not None:
            scores = np.maximum.reduceat(scores, np.cumsum(tile_counts) - tile_counts)
        return PredictionChunk(scores[:, None], maps, self.canvas)


@register_task("anomaly")
class AnomalyTask(Task):
    """Learns from normal samples alone. The output is a distance from them, or a map of distances."""

    loss: ClassVar[Any] = "mean"
    metrics: ClassVar[tuple[str, ...]] = ("auc", "average_precision", "detection_rate", "false_alarm_rate")

    false_alarm_rate: Annotated[float, Limits(gt=0, lt=1)] = 0.05
    """The fraction of normal samples that may be predicted as anomalies."""
    normal: list[str | int | bool] | str | int | bool = []
    """The label or labels of normal samples. By default the only training label, or one such as good or 0."""
    threshold: float | None = None
    """A sample with a higher score is an anomaly. The end of training sets it."""

    @classmethod
    def propose(cls, splits: list[Targets], spatial_shape: Shape, is_requested: bool) -> Proposal | None:
        if not is_requested:
            return None
        description = "Held-out normal samples set its threshold, for data.task.false_alarm_rate"
        return Proposal(cls.type, 1, cls.loss, f"{description} (default {cls.false_alarm_rate}).")

    # Targets: 0 for a normal sample, and 1 for an anomaly.

    @classmethod
    def has_optional_labels(cls) -> bool:
        return True

    def read_targets(self, reader: TargetReader) -> Targets:
        if len(reader.names) > 1:
            raise UserError(f"anomalies take one column of labels or none, not {format_names(reader.names)}")
        self.columns = list(reader.names)
        return reader.read_labels([], empty_is_label=False)

    def validate_targets(self, splits: list[Targets]) -> list[np.ndarray]:
        splits = list(map(index_labels, splits))
        if not self.classes:  # this is the training data
            self.classes = list(CLASSES)
            self.normal = self._select_normal_labels(splits[0])
            if self._encode_labels(splits[0]).all():
                raise UserError(
                    f"data.task.normal is {self.normal!r}, but the training samples' labels are "
                    f"{format_names(splits[0].labels or [])}"
                )
        elif all(split.labels == [NO_LABEL] for split in splits) and self.threshold is not None:
            report_info("labels-absent", "the data has no labels, so every sample counts as normal")
        return list(map(self._encode_labels, splits))

    def _select_normal_labels(self, training_split: Targets) -> list[Any]:
        """Return the labels of normal samples, or [] if a conventional name is to identify them."""
        if self.normal != []:
            return self.normal if isinstance(self.normal, list) else [self.normal]
        labels = [str(label) for label in training_split.labels or []]
        return labels if len(labels) == 1 and labels != [NO_LABEL] else []

    def _encode_labels(self, split: Targets) -> np.ndarray:
        """Return int32 (N,): 0 for each normal sample of `split`, and 1 for each anomaly."""
        labels = [str(label) for label in split.labels or []]
        normal_keys = {make_name_key(str(label)) for label in cast(list, self.normal) or NEGATIVE_VALUES}
        is_anomaly = np.array([make_name_key(label) not in {*normal_keys, *NORMAL_WORDS} for label in labels])
        if is_anomaly.all() and not self.normal:
            raise UserError(
                f"{split.title} are {format_names(labels)}, and none is known to mean normal, as good, "
                f"normal or 0 would; train with the normal ones named, as in data.task.normal={labels[0]}"
            )
        return is_anomaly.astype(np.int32)[split.values]

    def reshape_targets(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def augment_targets(self, targets: np.ndarray, transform: SpatialTransform) -> np.ndarray:
        return targets

    def get_strata(self, targets: np.ndarray) -> np.ndarray | None:
        return targets

    def get_target_columns(self, targets: np.ndarray) -> list[TargetColumn]:
        return []

    def find_untrainable_rows(self, targets: np.ndarray) -> np.ndarray | None:
        return targets > 0

    def summarize_targets(self, target_batches: Iterator[np.ndarray], split_name: str) -> dict[str, float]:
        counts = np.bincount(np.concatenate(list(target_batches)), minlength=len(CLASSES))
        return dict(zip(CLASSES, counts.tolist(), strict=True))

    # The score and the threshold.

    def _count_top_positions(self) -> int:
        return math.ceil(TOP_FRACTION * math.prod(self.shape))

    def compute_scores(self, values: np.ndarray) -> np.ndarray:
        """Return the (N,) means of the largest of `values` (N, *shape)."""
        return np.sort(values.reshape(len(values), -1))[:, -self._count_top_positions() :].mean(1)

    def get_interval_calibrator(self) -> Calibrator | None:
        """The threshold is the bound of a one-sided conformal interval."""
        return self._fit_threshold

    def _fit_threshold(self, values: np.ndarray, targets: np.ndarray, class_weights: object) -> None:
        """Set `threshold`. A new normal score is equally likely to lie in each gap of the held-out ones."""
        scores = np.sort(self.compute_scores(values)[targets == 0])
        if not len(scores):
            raise UserError("the validation split has no normal sample, so it cannot set the threshold")
        rank = math.floor((len(scores) + 1) * self.false_alarm_rate + RANK_TOLERANCE)
        self.threshold = float(scores[-max(rank, 1)])
        message = (
            f"The threshold is a score of {format_number(self.threshold)}. From "
            f"{format_count(len(scores), 'held-out normal sample')}, the expected false alarm rate is "
            f"{max(rank, 1) / (len(scores) + 1):.1%}"
        )
        if rank:
            report_info("threshold-selected", f"{message}.")
        else:
            required_count = math.ceil(1 / self.false_alarm_rate - RANK_TOLERANCE) - 1
            report_critical(
                "false-alarm-rate-not-met",
                f"{message}; false_alarm_rate {self.false_alarm_rate:g} needs {required_count:,} of them.",
            )

    def get_threshold(self) -> float:
        if self.threshold is None:
            raise UserError(
                "the model has no threshold, which the end of training sets on the validation split; "
                "let the run finish, with data.validation above 0"
            )
        return self.threshold

    # Predictions. Their values are the (N, 1) scores.

    def accepts_outliers(self) -> bool:
        return True

    def can_draw_heat_map(self) -> bool:
        return len(self.shape) == 3

    def create_collector(self, canvas: Canvas | None, extra_maps: Collection[str]) -> TileCollector:
        self.get_threshold()
        return ScoreCollector(self, cast(HeatMapCanvas, canvas) if "overlays" in extra_maps else None)

    def decode_predictions(self, values: np.ndarray) -> np.ndarray:
        return np.array(CLASSES)[(values[:, 0] > self.get_threshold()).astype(int)]

    def gather_predictions(self, chunks: list[PredictionChunk]) -> DecodedPredictions:
        scores = np.concatenate([cast(np.ndarray, chunk.values) for chunk in chunks])
        return DecodedPredictions(self.decode_predictions(scores), None, self.classes, scores=scores[:, 0])

    def table(self, values: np.ndarray) -> Arrays:
        return {"prediction": self.decode_predictions(values), "score": values[:, 0]}

    def write_predictions(self, chunk: PredictionChunk, sink: PredictionSink) -> None:
        super().write_predictions(chunk, sink)
        if chunk.canvas is not None and chunk.maps is not None:
            overlay = self.draw_overlay(chunk.canvas.get_image(), self._assign_bands(chunk.maps["overlays"]))
            legend = ", ".join(f"{color} from {ratio:.0%}" for ratio, color in HEAT_BANDS.items())
            sink.write_maps({"overlays": overlay}, chunk.canvas, {"overlays": f"{legend} of the threshold"})

    def _assign_bands(self, distances: np.ndarray) -> np.ndarray:
        """Return the index of each distance's band in HEAT_BANDS, counted from 1; below all, 0."""
        return np.searchsorted(self.get_threshold() * np.array(list(HEAT_BANDS)), distances)

    def _assign_colors(self) -> list[str | None]:
        return [None, *HEAT_BANDS.values()]

    def get_overlay_legend(self) -> list[tuple[str, str | None]]:
        bands = [
            (f"from {ratio:.0%} of the threshold", overlays.COLORS[color])
            for ratio, color in HEAT_BANDS.items()
        ]
        return [("normal", None), *bands]

    def get_onnx_output(self) -> tuple[str, np.dtype]:
        return "distances", np.dtype(np.float32)

    def export_onnx(self, graph: Any, outputs: str) -> str:
        return graph.op("Squeeze", outputs, [1]) if self.shape == (1,) else outputs

    def export_predictions(self, graph: Any, values: str, window: str) -> dict[str, tuple[str, Shape]]:
        rows = graph.op("Reshape", values, [-1, math.prod(self.shape)])
        largest, _ = graph.op_with_outputs(2, "TopK", rows, [self._count_top_positions()])
        scores = graph.op("ReduceMean", largest, axes=[1], keepdims=0)
        is_anomaly = graph.add_cast(graph.op("Greater", scores, self.get_threshold()), np.float32)
        return {"score": (scores, ()), "is_anomaly": (is_anomaly, ())}

    # Evaluation.

    @property
    def has_row_per_position(self) -> bool:
        return False

    def select_evaluation_starts(self, first_tiles: np.ndarray, tile_count: int) -> np.ndarray:
        return first_tiles

    def merge_tiles(
        self, values: np.ndarray, targets: np.ndarray, starts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Keep each sample's most anomalous tile, so that a long clip does not dilute a short event."""
        if len(starts) == len(values):
            return values, targets
        score_runs = np.split(self.compute_scores(values), starts[1:])
        return values[starts + [scores.argmax() for scores in score_runs]], targets[starts]

    def flatten_rows(self, values: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.compute_scores(values)[:, None], targets[:, None]

    def baseline(self) -> tuple[np.ndarray, str]:
        """There is none: a constant score has an AUC of 0.5, with which `build_details` compares."""
        return np.zeros(self.shape, np.float32), ""

    def errors(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return how far each score lies on the wrong side of the threshold."""
        return (self.compute_scores(values) - self.get_threshold()) * (1 - 2 * targets)

    def get_occlusion_scorer(self) -> OcclusionScorer | None:
        return None

    def build_example(self, values: np.ndarray, target: np.ndarray) -> Example:
        prediction = self.decode_predictions(self.compute_scores(values[None])[:, None]).item()
        masks = {"heat map": self._assign_bands(values.max(-1))} if values.ndim == 3 else {}
        return Example(CLASSES[int(target)], prediction, masks=masks)

    def collect_statistics(self, values: np.ndarray, targets: np.ndarray) -> Any:
        return values, targets

    def build_details(self, batch_statistics: list[Any], metrics: dict[str, float]) -> Details:
        scores, targets = map(np.concatenate, zip(*batch_statistics, strict=True))
        if metrics["auc"] < MIN_USEFUL_AUC:
            report_critical(
                "anomalies-not-separated",
                f"The scores do not separate anomalies from normal samples: the AUC is {metrics['auc']:.2f}, "
                "and chance gives 0.5.",
            )
        is_alarm = scores > self.get_threshold()
        counts = count_outcomes(np.hstack([~is_alarm, is_alarm]), targets[:, 0])
        details = build_class_table(self.classes, counts, "samples", False) if targets.any() else {}
        return details | {"charts": build_roc_charts(["anomaly"], scores, targets > 0)}


class AlarmRate(Metric):
    """The fraction of the samples of the class `class_index` whose score exceeds the threshold."""

    tasks: ClassVar[tuple[str, ...]] = ("anomaly",)
    is_final_only = True  # the threshold is set after the last epoch
    class_index: ClassVar[int]

    def statistics(self, predicted: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return the numbers of alarms and of samples, (2, classes)."""
        is_alarm = predicted[:, 0] > cast(AnomalyTask, self._task).get_threshold()
        return np.array([np.bincount(targets[:, 0], weights, len(CLASSES)) for weights in (is_alarm, None)])

    def score(self, totals: np.ndarray) -> float:
        alarm_count, sample_count = totals[:, self.class_index]
        return float(alarm_count / sample_count) if sample_count else math.nan


@register_metric("false_alarm_rate")
class FalseAlarmRate(AlarmRate):
    """The fraction of normal samples that are predicted as anomalies."""

    higher_is_better = False
    class_index = 0


@register_metric("detection_rate")
class DetectionRate(AlarmRate):
    """The fraction of anomalies that are predicted as such."""

    class_index = 1
