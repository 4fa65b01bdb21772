"""Object detection: any number of boxes in an image, each with a class.

A tile's values are each grid cell's box and probabilities. Once an image's tiles are merged, its values are
its detections and its target is its `ImageObjects`, each an element of an (N,) array of objects.
"""

import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Annotated, Any

import numpy as np

from minidl.config import Count, Fraction, Limits
from minidl.diagnostics import report_warning
from minidl.errors import UserError
from minidl.tasks import box_coding, box_metrics, boxes
from minidl.tasks.base import TASKS, Task, register_task
from minidl.tasks.box_coding import BOX_CHANNEL_COUNT
from minidl.tasks.box_metrics import Matches
from minidl.tasks.boxes import CLASS_COLUMN, PROBABILITY_COLUMN, ImageObjects
from minidl.tasks.class_metrics import build_class_table, compute_class_metrics, report_unlearned_classes
from minidl.tasks.classification import PROBABILITY_DECIMALS
from minidl.tasks.core import Proposal
from minidl.tasks.curves import MAX_CURVES
from minidl.tasks.predictions import (
    BoxCanvas,
    Canvas,
    DecodedPredictions,
    PredictionChunk,
    PredictionSink,
    TileCollector,
)
from minidl.tasks.reporting import Details, Example
from minidl.tasks.targets import Calibrator, SpatialTransform, Targets
from minidl.utils.formatting import to_json_number
from minidl.utils.names import format_names
from minidl.utils.shapes import Arrays, Shape

MIN_PROBABILITY = 0.05  # of the detections that metrics and COCO results rank; lower ones add no precision
MAX_TILE_CANDIDATES = 3000  # bounds the time that suppression takes for an untrained network
MAX_ONNX_DETECTIONS = 300
CANDIDATE_THRESHOLDS = np.arange(10, 91, 2) / 100
PIXEL_DECIMALS = 2
SIGNIFICANT_DIGITS = 8
CORNER_HEADINGS = ("xmin", "ymin", "xmax", "ymax")
_UNTRAINED_MESSAGE = "the detection task needs a model that is trained with `data: {type: boxes}`"


class BoxCollector(TileCollector):
    """Keeps only the candidates of each tile, so that a large image's cells are never all in memory."""

    def __init__(self, task: DetectionTask, canvas: BoxCanvas, extra_maps: Collection[str]) -> None:
        super().__init__()
        self.task = task
        self.canvas = canvas
        self.has_overlay = "overlays" in extra_maps

    def add_batch(self, values: np.ndarray) -> None:
        self.batches += map(self.task.select_candidates, values)

    def build_chunk(self, tile_counts: np.ndarray | None) -> PredictionChunk:
        task = self.task
        detections = task.merge_candidates(self.batches, self.canvas.windows)
        maps = {}
        if self.has_overlay:
            maps["overlays"] = task.draw_boxes(self.canvas.get_image(), task.apply_threshold(detections))
        return PredictionChunk(_to_object_array([detections]), maps, self.canvas)


@register_task("detection")
class DetectionTask(Task):
    """Any number of boxes in an image, each with a class. The output is (rows, columns, 4 + classes)."""

    loss = "detection"
    metrics = ("map50", "map")
    _min_probability = MIN_PROBABILITY

    threshold: Fraction | None = None
    """The probability from which `predict` writes a box. By default, that of the best validation F1."""
    fitted_threshold: Fraction = 0.3
    """The default of `threshold`. Training sets it, if there is validation data."""
    max_iou: Annotated[float, Limits(gt=0, le=1)] = 0.5
    """Non-maximum suppression drops a box whose IoU with a more probable one of its class exceeds this."""
    max_detections: Count = 100
    """The detections of each class in an image that the metrics count, as in COCO. `predict` has no limit."""
    has_large_objects: bool = True
    """Whether a training object is too large for the tiles' overlap, so that coarser scales count too."""

    @classmethod
    def propose(cls, splits: list[Targets], spatial_shape: Shape, is_requested: bool) -> Proposal | None:
        return None  # boxes come only from annotation files, whose profiler proposes this task

    # Targets.

    def set_classes(self, class_ids: dict[str, Any]) -> None:
        """Take the classes from `class_ids`, unless they are configured. COCO ids default to 1, 2, 3..."""
        self.classes = self.classes or list(class_ids)
        self.values = [class_ids.get(name) for name in self.classes]
        if None in self.values:
            max_id = max((value for value in self.values if isinstance(value, int)), default=0)
            free_ids = itertools.count(max_id + 1)
            self.values = [next(free_ids) if value is None else value for value in self.values]
        channel_count = BOX_CHANNEL_COUNT + len(self.classes)
        if len(self.shape) != 3 or self.shape[-1] != channel_count:
            raise UserError(
                f"the data has {len(self.classes)} classes ({format_names(self.classes)}), so the layer "
                f"{self.name!r} must be a conv with num_filters: {channel_count}; it gives {self.shape}"
            )

    def validate_targets(self, splits: list[Targets]) -> list[np.ndarray]:
        if not self.values:
            raise UserError(_UNTRAINED_MESSAGE)
        return [split.values for split in splits]

    def reshape_targets(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def fit(self, target_batches: Iterator[np.ndarray]) -> None:
        batches = list(target_batches)
        self.counts = self._count_objects(batches).tolist()
        fractions = (boxes.convert_to_fractions(batch[:, 1:], batch[:, 0]) for batch in batches)
        max_side = max(boxes.get_sizes(batch).max(initial=0) for batch in fractions)
        self.has_large_objects = bool(max_side > boxes.MIN_COARSE_DETECTION_SIDE)

    def _count_objects(self, target_batches: Iterable[np.ndarray]) -> np.ndarray:
        """Return each class's number of objects. One that several tiles show counts for each."""
        classes = np.concatenate([batch[:, 1:, CLASS_COLUMN].ravel() for batch in target_batches])
        return np.bincount(classes[classes >= 0].astype(np.intp), minlength=len(self.classes))

    def augment_targets(self, targets: np.ndarray, transform: SpatialTransform) -> np.ndarray:
        fractions = boxes.convert_to_fractions(targets[:, 1:], targets[:, 0])
        augmented = targets.copy()
        augmented[:, 0, :4] = 0, 0, 1, 1  # the window, now that boxes are fractions of it
        augmented[:, 1:, :4] = transform.warp_boxes(fractions, self.shape[:2])
        return augmented

    def for_loss(self, targets: np.ndarray) -> np.ndarray:
        objects = targets[:, 1:].copy()
        objects[..., :4] = boxes.convert_to_fractions(objects, targets[:, 0])
        return np.stack([box_coding.encode_objects(tile_objects, self.shape) for tile_objects in objects])

    def get_calibrator(self) -> Calibrator:
        return self._fit_threshold

    def _fit_threshold(self, values: np.ndarray, targets: np.ndarray, _: list[float] | None) -> None:
        """Set the threshold with the best macro F1; of equally good ones, the middle one."""
        matches = self.match_images(values, targets)
        scores = []
        for threshold in CANDIDATE_THRESHOLDS:
            counts = box_metrics.count_outcomes(matches, len(self.classes), threshold)
            scores.append(np.nansum(compute_class_metrics(counts)["f1"]))
        if max(scores):
            self.fitted_threshold = float(np.median(CANDIDATE_THRESHOLDS[np.equal(scores, max(scores))]))

    # Predictions.

    def interpret(self, outputs: np.ndarray) -> np.ndarray:
        return box_coding.decode_outputs(outputs)

    def get_flip_signs(self) -> np.ndarray:
        return np.where(np.arange(self.shape[-1]) == 0, -1, 1).astype(np.float32)  # the x offset

    def set_threshold(self, threshold: float) -> bool:
        self.threshold = self._min_probability = threshold
        return True

    def get_threshold(self) -> float:
        return self.fitted_threshold if self.threshold is None else self.threshold

    def apply_threshold(self, detections: np.ndarray) -> np.ndarray:
        return detections[detections[:, PROBABILITY_COLUMN] >= self.get_threshold()]

    def select_candidates(self, values: np.ndarray) -> np.ndarray:
        """Return the detections (count, 6) before suppression, for one tile's `values` (cells, channels)."""
        probabilities = values[:, BOX_CHANNEL_COUNT:]
        cells, classes = np.nonzero(probabilities >= min(self._min_probability, self.get_threshold()))
        candidates = np.column_stack([values[cells, :4], classes, probabilities[cells, classes]])
        return candidates[np.argsort(-candidates[:, PROBABILITY_COLUMN], kind="stable")[:MAX_TILE_CANDIDATES]]

    def merge_candidates(self, candidates: list[np.ndarray], windows: np.ndarray) -> np.ndarray:
        """Return an image's detections (count, 6) in its pixels, given the `candidates` of each tile."""
        return boxes.merge_detections(candidates, windows, self.max_iou, self.has_large_objects)

    def can_stitch_tiles(self, input_shape: Shape) -> bool:
        return True

    def create_collector(self, canvas: Canvas | None, extra_maps: Collection[str]) -> TileCollector:
        if not isinstance(canvas, BoxCanvas):
            raise UserError(_UNTRAINED_MESSAGE)
        if "probabilities" in extra_maps:
            raise UserError("--probabilities is for masks; each box has its probability in its row")
        return BoxCollector(self, canvas, extra_maps)

    def table(self, values: np.ndarray) -> Arrays:
        """Return a row for each of one image's detections `values` (count, 6)."""
        return {
            "prediction": np.array(self.classes, object)[values[:, CLASS_COLUMN].astype(np.intp)],
            "probability": values[:, PROBABILITY_COLUMN].round(PROBABILITY_DECIMALS),
            **dict(zip(CORNER_HEADINGS, values[:, :4].round(PIXEL_DECIMALS).T, strict=True)),
        }

    def gather_predictions(self, chunks: list[PredictionChunk]) -> DecodedPredictions:
        images = []
        for chunk in chunks:
            table = self.table(self.apply_threshold(_get_detections(chunk)))
            rows = zip(*(column.tolist() for column in table.values()), strict=True)
            images.append([dict(zip(table, row, strict=True)) for row in rows])
        return DecodedPredictions(images, None, self.classes)

    def write_predictions(self, chunk: PredictionChunk, sink: PredictionSink) -> None:
        assert isinstance(chunk.canvas, BoxCanvas)
        detections = _get_detections(chunk)
        if sink.suffix == ".json":
            sink.add_records(self._format_coco_results(detections, chunk.canvas))
        elif sink.accepts_rows:
            detections = self.apply_threshold(detections)
            sink.add_rows(self.table(detections), SIGNIFICANT_DIGITS, [len(detections)])
        else:
            raise UserError("boxes are written as rows or as COCO results; pass --out FILE.csv or FILE.json")
        if chunk.maps:
            colors = zip(self.classes, self._assign_colors(), strict=False)
            legend = ", ".join(f"{name!r} is {color}" for name, color in colors)
            sink.write_maps(chunk.maps, chunk.canvas, {"overlays": legend})

    def _format_coco_results(self, detections: np.ndarray, canvas: BoxCanvas) -> list[dict[str, Any]]:
        """Return one image's `detections` (count, 6), in pixels, as records of COCO's results format."""
        image_id, category_ids = canvas.find_coco_ids()
        records = []
        for xmin, ymin, xmax, ymax, class_index, probability in detections.tolist():
            name = self.classes[int(class_index)]
            record = {
                "image_id": image_id,
                "category_id": category_ids.get(name, self.values[int(class_index)]),
                "bbox": [
                    round(value, PIXEL_DECIMALS + 1) for value in (xmin, ymin, xmax - xmin, ymax - ymin)
                ],
                "score": round(probability, PROBABILITY_DECIMALS),
                "file_name": canvas.name,
                "category_name": name,
            }
            records.append(record)
        return records

    # ONNX export.

    def export_onnx(self, graph: Any, outputs: str) -> str:
        return box_coding.export_decoding(graph, outputs, self.shape)

    def export_predictions(self, graph: Any, values: str, window: str) -> dict[str, tuple[str, Shape]]:
        """Return `detections` (N, count, 6), best first, in the input's pixels and padded with zeros."""
        if not window:
            raise UserError(_UNTRAINED_MESSAGE)
        op = graph.op
        cell_count = self.shape[0] * self.shape[1]
        count = min(MAX_ONNX_DETECTIONS, cell_count)
        channel_counts = [BOX_CHANNEL_COUNT, len(self.classes)]
        corners, probabilities = graph.op_with_outputs(2, "Split", values, channel_counts, axis=-1)
        start, end, image_size = (op("Gather", window, [index, index + 1] * 2) for index in (0, 2, 4))
        corners = op(
            "Min", op("Relu", op("Add", op("Mul", corners, op("Sub", end, start)), start)), image_size
        )
        minima, maxima = graph.op_with_outputs(2, "Split", corners, axis=-1)
        has_area = op("Sign", op("ReduceMin", op("Sub", maxima, minima), axes=[-1]))
        scores = op("Transpose", op("Mul", probabilities, has_area), perm=[0, 2, 1])
        kept = op(
            "NonMaxSuppression",
            corners,
            scores,
            [count],
            [float(self.max_iou)],
            [float(self.get_threshold())],
        )
        scores = op("ScatterND", op("Mul", scores, 0.0), kept, op("GatherND", scores, kept))
        scores, indices = graph.op_with_outputs(2, "TopK", op("Flatten", scores), [count])
        scores, indices = (op("Unsqueeze", value, [-1]) for value in (scores, indices))
        corners = op("GatherND", corners, op("Mod", indices, cell_count), batch_dims=1)
        classes = op("CastLike", op("Div", indices, cell_count), 1.0)
        detections = op("Mul", op("Concat", corners, scores, classes, axis=-1), op("Sign", scores))
        return {"detections": (detections, (count, 6))}

    # Evaluation.

    def select_evaluation_starts(self, first_tiles: np.ndarray, tile_count: int) -> np.ndarray:
        return first_tiles

    def merge_tiles(
        self, values: np.ndarray, targets: np.ndarray, starts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        images = list(map(boxes.unpack_targets, np.split(targets, starts[1:])))
        all_detections = []
        for image, tile_values in zip(images, np.split(values, starts[1:]), strict=True):
            candidates = list(map(self.select_candidates, tile_values))
            all_detections.append(self.merge_candidates(candidates, image.windows))
        return _to_object_array(all_detections), _to_object_array(images)

    def flatten_rows(self, values: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return values, targets

    def match_images(self, values: Any, targets: Any) -> Matches:
        """Return the matches of each image's detections in `values` with its objects in `targets`."""
        all_matches = [
            box_metrics.match_detections(detections, image.objects, self.max_detections)
            for detections, image in zip(values, targets, strict=True)
        ]
        return box_metrics.concatenate_matches(all_matches)

    def baseline(self) -> tuple[np.ndarray, str]:
        return _to_object_array([np.zeros((0, 6))]), "no boxes"

    def errors(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return each image's number of missed objects and false detections."""
        error_counts = []
        for detections, image in zip(values, targets, strict=True):
            true_count, object_count, detection_count = self._count_outcomes([detections], [image]).sum(1)
            error_counts.append(object_count + detection_count - 2 * true_count)
        return np.array(error_counts, float)

    def _count_outcomes(self, values: Any, targets: Any) -> np.ndarray:
        matches = self.match_images(values, targets)
        return box_metrics.count_outcomes(matches, len(self.classes), self.get_threshold())

    def collect_statistics(self, values: np.ndarray, targets: np.ndarray) -> tuple[Matches, int]:
        """Return the batch's matches, and its largest number of objects of one class in one image."""
        counts = [np.unique_counts(image.objects[:, CLASS_COLUMN]).counts.max(initial=0) for image in targets]
        return self.match_images(values, targets), int(max(counts))

    def build_details(self, batch_statistics: list[Any], metrics: dict[str, float]) -> Details:
        all_matches, max_counts = zip(*batch_statistics, strict=True)
        if max(max_counts) > self.max_detections:
            report_warning(
                "detections-limited",
                f"An image has {max(max_counts):,} objects of one class, but the metrics count only "
                f"{self.max_detections} detections, as COCO's do; raise the task's max_detections.",
            )
        matches = box_metrics.concatenate_matches(list(all_matches))
        counts = box_metrics.count_outcomes(matches, len(self.classes), self.get_threshold())
        report_unlearned_classes(self.classes, counts, self.counts, row_count=np.iinfo(np.int64).max)
        details = build_class_table(self.classes, counts, "objects", show_overlap=False)
        details["class_scores"] |= {"ap50": "AP50", "ap": "AP"}
        precisions = box_metrics.compute_precisions(
            matches, len(self.classes), len(box_metrics.IOU_THRESHOLDS)
        )
        for row, class_precisions in zip(details["classes"], precisions, strict=True):
            row["ap50"] = to_json_number(class_precisions[0].mean())
            row["ap"] = to_json_number(class_precisions.mean())
        return details | {"charts": self._build_precision_charts(precisions[:, 0])}

    def _build_precision_charts(self, precisions: np.ndarray) -> list[dict[str, Any]]:
        """Return a chart of the curves in `precisions` (classes, 101) with the lowest area, if any exist."""
        series = {}
        for index in np.argsort(precisions.mean(1))[:MAX_CURVES]:
            if not np.isnan(precisions[index, 0]):
                points = np.column_stack([box_metrics.RECALL_LEVELS, precisions[index]])
                series[f"{self.classes[index]}, AP {precisions[index].mean():.3f}"] = points.tolist()
        chart = {
            "title": "precision-recall curve",
            "note": "at an IoU of 0.5",
            "x": "recall",
            "y": "precision",
        }
        return [chart | {"series": series, "has_diagonal": False}] if series else []

    def build_example(self, values: np.ndarray, target: Any) -> Example:
        """Show the tile whose objects and detections are densest."""
        windows = target.windows
        layers = {"target": target.objects, "prediction": self.apply_threshold(values)}
        tile_sizes = boxes.get_sizes(windows).prod(1)
        centers = boxes.get_centers(np.vstack([layer[:, :4] for layer in layers.values()]))
        is_inside = ((centers >= windows[:, None, :2]) & (centers <= windows[:, None, 2:4])).all(-1)
        index = int((is_inside.sum(1) / tile_sizes).argmax())
        example = Example(index=index)
        for caption, layer in layers.items():
            fractions = boxes.convert_to_fractions(layer, windows[index])
            example.boxes[caption] = np.column_stack([fractions, layer[:, CLASS_COLUMN]])
        return example

    def summarize_targets(self, target_batches: Iterator[np.ndarray], split_name: str) -> dict[str, float]:
        counts = self._count_objects(target_batches).tolist()
        return {f"boxes of {name!r}": count for name, count in zip(self.classes, counts, strict=True)}


def is_box_task(task_type: str) -> bool:
    """Return whether the task `task_type` can learn from bounding boxes."""
    return issubclass(TASKS[task_type], DetectionTask)


def require_box_task(task: Task) -> DetectionTask:
    """Return `task`, or raise a UserError if it or its loss cannot learn boxes."""
    if not isinstance(task, DetectionTask) or task.link != "boxes":
        raise UserError(f"boxes need `loss: detection` and the task of that name; the task is {task.type}")
    return task


def _get_detections(chunk: PredictionChunk) -> np.ndarray:
    assert chunk.values is not None
    return chunk.values[0]


def _to_object_array(items: list[np.ndarray] | list[ImageObjects]) -> np.ndarray:
    return np.fromiter(items, object, len(items))
