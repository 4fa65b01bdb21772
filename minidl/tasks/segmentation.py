"""Segmentation: one class for each pixel of an image, each position of a signal, or each token."""

import itertools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from minidl.errors import UserError
from minidl.tasks.base import TASKS, Task, register_task
from minidl.tasks.classification import ClassificationTask, is_one_hot
from minidl.tasks.core import Proposal
from minidl.tasks.predictions import (
    Canvas,
    DecodedPredictions,
    MaskCanvas,
    PredictionChunk,
    PredictionSink,
    TileCollector,
    concatenate_values,
)
from minidl.tasks.reporting import Example
from minidl.tasks.targets import Targets
from minidl.utils.chunks import iterate_chunks
from minidl.utils.names import format_names
from minidl.utils.shapes import Shape, check_finite, reshape_samples

IGNORED_INDEX = -1
MAX_MASK_VALUES = 2**16  # a 16-bit mask has no more

# For `init`.
MAX_INFERRED_CLASSES = 256  # an 8-bit mask has no more
MAX_TYPICAL_CLASSES = 16  # float masks with more values are quantities; integer ones may be instance ids
INSPECTED_MASK_COUNT = 64

# Instance masks number their objects 1, 2, 3..., or never reuse an id. These allow for deleted objects.
MIN_CONSECUTIVE_FRACTION = 0.9
MIN_UNIQUE_ID_FRACTION = 0.8
MIN_INSTANCE_COUNT = 6  # up to 5 consecutive values are more likely classes
MAX_CONSECUTIVE_CLASSES = 64

type MapFunctions = dict[str, Callable[[np.ndarray], np.ndarray]]
"""By kind of map, the function that computes it from the probabilities of a batch of tiles."""


class MaskCollector(TileCollector):
    """Decodes each batch of tiles at once, so that a large image's probabilities are never all in memory."""

    def __init__(self, canvas: MaskCanvas, map_functions: MapFunctions) -> None:
        super().__init__()
        self.canvas = canvas
        self.map_functions = map_functions
        self.map_batches: dict[str, list[np.ndarray]] = {kind: [] for kind in map_functions}

    def add_batch(self, values: np.ndarray) -> None:
        for kind, compute_map in self.map_functions.items():
            self.map_batches[kind].append(compute_map(values))
        if self.canvas.is_single_tile:
            super().add_batch(values)

    def build_chunk(self, tile_counts: np.ndarray | None) -> PredictionChunk:
        values = super().build_chunk(tile_counts).values if self.batches else None
        maps = {
            kind: self.canvas.stitch(itertools.chain.from_iterable(batches))
            for kind, batches in self.map_batches.items()
        }
        return PredictionChunk(values, maps, self.canvas)


def gather_maps(chunks: list[PredictionChunk]) -> np.ndarray | list[np.ndarray]:
    """Return the predicted map of each of `chunks`: in one array, or in a list if their sizes differ."""
    maps = [chunk.maps["masks"] for chunk in chunks if chunk.maps]
    return np.stack(maps) if len({pixels.shape for pixels in maps}) == 1 else maps


@register_task("segmentation")
class SegmentationTask(ClassificationTask):
    """One class for each pixel of an image, position of a signal or token. A target of -1 is ignored."""

    loss = {"type": "sum", "losses": ["cross_entropy", "dice"]}
    metrics = ("dice", "iou", "accuracy")

    background: str | None = None
    """The class, or its value, that Dice and IoU omit. By default the more frequent of two, else none."""
    objects: bool = False
    """Whether masks give each object its own number, so that all values above 0 are one class."""
    per_token: bool = False
    """Whether the positions are those of a token input. It follows from the network."""

    @property
    def unit(self) -> str:
        return "tokens" if self.per_token else super().unit

    @classmethod
    def is_default_for(cls, link: str | None, shape: Shape, targets: Targets | None) -> bool:
        return len(shape) > 1 and super().is_default_for(link, shape[-1:], targets)

    @classmethod
    def propose(cls, splits: list[Targets], spatial_shape: Shape, is_requested: bool) -> Proposal | None:
        masks = _convert_to_label_maps(splits[0].values, spatial_shape)
        if masks is None or masks.dtype.kind not in "biuf":
            return None
        inspected_masks = masks[:: len(masks) // INSPECTED_MASK_COUNT + 1]
        labels = splits[0].labels
        if labels is None:
            labels = _collect_values(
                [_convert_to_label_maps(split.values, spatial_shape) for split in splits]
            )
            is_quantity = masks.dtype.kind == "f" and len(labels) > MAX_TYPICAL_CLASSES
            if not labels or (is_quantity and not is_requested):
                return None
            if not is_requested and are_instance_masks(list(inspected_masks)):
                task = {"type": cls.type, "objects": True}
                description = (
                    "The masks seem to number objects, which become one class; --task overrides that."
                )
                return Proposal(task, 2, cls._propose_loss(inspected_masks, 2), description, is_dense=True)
            if len(labels) > MAX_INFERRED_CLASSES:
                return None
        loss = cls._propose_loss(inspected_masks, len(labels))
        description = f"The classes are {format_names(labels, 30)}."
        return Proposal(cls.type, len(labels), loss, description, is_dense=True)

    @classmethod
    def _propose_loss(cls, masks: np.ndarray, class_count: int) -> Any:
        """Return the loss. By default Dice omits class 0, which is right only if that is the background."""
        if class_count == 2:
            foreground_count = np.count_nonzero(masks > masks[masks >= 0].min())
            if 2 * foreground_count <= masks.size:
                return cls.loss
        return cls.loss | {"losses": ["cross_entropy", {"type": "dice", "background": True}]}

    # Targets.

    def get_mask_labels(self) -> tuple[list[Any], list[str]]:
        """Return each class's value in mask files, and its name."""
        return self.values or list(range(len(self.classes))), self.classes

    def set_mask_labels(self, values: list[Any], names: list[str] | None) -> None:
        """Name the classes of the mask `values`: by `names`, else as configured, else by value."""
        self.classes = names or self.classes or list(map(str, values))
        if len(values) != len(self.classes):
            raise UserError(f"data.classes has {len(self.classes)} names for {format_names(values, 30)}")

    def bind_token_input(self, token_input: str) -> str:
        self.per_token = bool(token_input)
        return token_input

    def validate_targets(self, splits: list[Targets]) -> list[np.ndarray]:
        arrays = list(map(self._reshape_masks, splits))
        if not self.counts and not self.values:
            labels = splits[0].labels or ([] if self.objects else _collect_values(arrays))
            if len(labels) == self.class_count:
                self.values = list(labels)
        self.classes = self.classes or list(map(str, self.values or range(self.class_count)))
        self._require_class_count()
        self.get_background_index()  # rejects an unknown `background` before training
        return [self._encode_masks(masks, split) for masks, split in zip(arrays, splits, strict=True)]

    def _reshape_masks(self, split: Targets) -> np.ndarray:
        """Return the masks of `split` as (N, *spatial shape) finite values."""
        subject = "the token labels" if self.per_token else "the masks"
        masks = _convert_to_label_maps(split.values, self.shape[:-1])
        masks = reshape_samples(split.values if masks is None else masks, self.shape[:-1], subject)
        check_finite(masks, split.get_sample_name, subject)
        return np.minimum(masks, 1).astype(np.int8) if self.objects else masks

    def _encode_masks(self, masks: np.ndarray, split: Targets) -> np.ndarray:
        """Return `masks` as class indices. If they already are, they stay where they are, even on disk."""
        indices = list(range(self.class_count))
        class_values = indices if split.labels is not None else self.values or indices
        self._require_class_values(masks, class_values, split)
        if class_values == indices:
            return masks
        order = np.argsort([IGNORED_INDEX, *class_values])
        sorted_values = np.sort([IGNORED_INDEX, *class_values])
        sorted_indices = (order - 1).astype(np.int16)
        chunks = [sorted_indices[np.searchsorted(sorted_values, chunk)] for chunk in iterate_chunks(masks)]
        return np.concatenate(chunks)

    def _require_class_values(self, masks: np.ndarray, class_values: list[Any], split: Targets) -> None:
        """Raise a UserError that names the first of `masks` with a value outside `class_values` and -1."""
        can_check_range = class_values == list(range(self.class_count)) and masks.dtype.kind != "f"
        first_row = 0
        for chunk in iterate_chunks(masks):
            is_in_range = can_check_range and chunk.min() >= IGNORED_INDEX and chunk.max() < self.class_count
            if not is_in_range:
                is_invalid = ~np.isin(chunk, [IGNORED_INDEX, *class_values])
                if is_invalid.any():
                    row = first_row + int(np.argwhere(is_invalid)[0, 0])
                    raise UserError(
                        f"{split.get_sample_name(row)}: the target holds {chunk[is_invalid][0]}, but the "
                        f"{self.class_count} classes are {format_names(class_values)}, and -1 is ignored"
                    )
            first_row += len(chunk)

    def get_strata(self, targets: np.ndarray) -> np.ndarray | None:
        return None

    # Predictions.

    def decode_predictions(self, values: np.ndarray) -> np.ndarray:
        """Return each pixel's value in the user's masks: a number, or an RGB triple."""
        labels = self.values or list(range(self.class_count))
        if any(isinstance(label, str) for label in labels):
            labels = list(map(_convert_to_rgb, labels))
        dtype = np.result_type(*map(np.min_scalar_type, np.ravel(labels)))
        return np.array(labels, dtype).take(values.argmax(-1), 0)

    def can_stitch_tiles(self, input_shape: Shape) -> bool:
        return self.shape[:-1] == input_shape[:-1]

    def create_collector(self, canvas: Canvas | None, extra_maps: Collection[str]) -> TileCollector:
        if not isinstance(canvas, MaskCanvas):
            return TileCollector()
        functions: MapFunctions = {"masks": self.decode_predictions}
        if "overlays" in extra_maps:
            functions["overlays"] = lambda values: values.argmax(-1).astype(
                np.min_scalar_type(values.shape[-1])
            )
        if "probabilities" in extra_maps:
            functions["probabilities"] = lambda values: values.astype(np.float32, copy=False)
        return MaskCollector(canvas, functions)

    def gather_predictions(self, chunks: list[PredictionChunk]) -> DecodedPredictions:
        if not any(chunk.maps for chunk in chunks):
            return super().gather_predictions(chunks)._replace(classes=self.classes)
        return DecodedPredictions(gather_maps(chunks), concatenate_values(chunks), self.classes)

    def write_predictions(self, chunk: PredictionChunk, sink: PredictionSink) -> None:
        if chunk.canvas is None or chunk.maps is None:
            super().write_predictions(chunk, sink)
            return
        maps = dict(chunk.maps)
        if "overlays" in maps:
            maps["overlays"] = self.draw_overlay(chunk.canvas.get_image(), maps["overlays"])
        names = self.classes or list(map(str, range(self.shape[-1])))
        colors = zip(names, self._assign_colors(), strict=False)
        legends = {
            "overlays": ", ".join(f"{name!r} is {color or 'clear'}" for name, color in colors),
            "probabilities": f"the last axis is {', '.join(map(repr, names))}",
        }
        sink.write_maps(maps, chunk.canvas, legends)

    def get_client_steps(self) -> dict[str, Any]:
        return {"mask_values": self.values} if self.values else {}

    # Evaluation.

    def get_metric_names(self) -> tuple[str, ...]:
        return ("accuracy", "f1") if self.per_token else self.metrics

    def get_metric_label(self, metric_name: str) -> str:
        if self.per_token and metric_name == "accuracy":
            return "token accuracy"
        return super().get_metric_label(metric_name)

    def get_background_index(self) -> int | None:
        if self.background is None:
            return int(np.argmax(self.counts)) if len(self.counts) == 2 else None
        for names in (self.classes, list(map(str, self.values))):
            if self.background in names:
                return names.index(self.background)
        raise UserError(
            f"the background {self.background!r} is none of the classes {format_names(self.classes)}"
        )

    def baseline(self) -> tuple[np.ndarray, str]:
        if self.per_token:
            return super().baseline()
        is_foreground = np.arange(self.class_count) != self.get_background_index()
        return self._build_constant_baseline(int(np.argmax(np.where(is_foreground, self.counts, -1))))

    def errors(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        is_wrong = (values.argmax(-1) != targets) & (targets != IGNORED_INDEX)
        return is_wrong.reshape(len(targets), -1).mean(1)

    def build_example(self, values: np.ndarray, target: np.ndarray) -> Example:
        if target.ndim == 3:  # a volume is shown by its middle slice
            values, target = values[len(target) // 2], target[len(target) // 2]
        target_mask, predicted_mask = np.atleast_2d(target.astype(int), values.argmax(-1))
        return Example(masks={"target": target_mask, "prediction": predicted_mask})


def is_mask_task(task_type: str) -> bool:
    """Return whether the task `task_type` can learn from mask files."""
    return issubclass(TASKS[task_type], SegmentationTask)


def require_mask_task(task: Task, input_shape: Shape) -> SegmentationTask:
    """Return `task`, or raise a UserError if it cannot learn masks of inputs of `input_shape`."""
    if not isinstance(task, SegmentationTask) or not task.can_stitch_tiles(input_shape):
        raise UserError(
            "masks need a loss such as cross_entropy, and an output with the input's spatial shape "
            f"{input_shape[:-1]}; this network gives {task.shape}"
        )
    return task


def are_instance_masks(masks: list[np.ndarray]) -> bool:
    """Return whether the values of `masks` are instance ids rather than classes."""
    ids_by_mask = [values[values > 0] for values in map(np.unique, masks)]
    id_counts = list(map(len, ids_by_mask))
    distinct_count = len(np.unique(np.concatenate(ids_by_mask)))
    if distinct_count > MAX_TYPICAL_CLASSES and distinct_count >= MIN_UNIQUE_ID_FRACTION * sum(id_counts):
        return True
    is_consecutive = [len(ids) >= MIN_CONSECUTIVE_FRACTION * ids.max(initial=0) for ids in ids_by_mask]
    if np.mean(is_consecutive) < MIN_CONSECUTIVE_FRACTION:
        return False
    count_varies = len(set(id_counts)) > 2 and np.median(id_counts) < MIN_CONSECUTIVE_FRACTION * max(
        id_counts
    )
    return (
        bool(count_varies and max(id_counts) >= MIN_INSTANCE_COUNT)
        or distinct_count > MAX_CONSECUTIVE_CLASSES
    )


def _convert_to_rgb(label: str | int) -> list[int]:
    """Return the color "#rrggbb", or a gray level, as three bytes."""
    return list(bytes.fromhex(label[1:])) if isinstance(label, str) else [label] * 3


def _convert_to_label_maps(masks: np.ndarray, spatial_shape: Shape) -> np.ndarray | None:
    """Return `masks` as (N, *spatial_shape), or None if they have no such form.

    They may have a channel axis, first or last, of size 1 or one-hot.
    """
    if not spatial_shape:
        return None
    if masks.shape[1:] == spatial_shape:
        return masks
    if masks.ndim != len(spatial_shape) + 2:
        return None
    for channels_last in (masks, np.moveaxis(masks, 1, -1)):
        if channels_last.shape[1:-1] != spatial_shape:
            continue
        if channels_last.shape[-1] == 1:
            return channels_last[..., 0]
        if all(map(is_one_hot, iterate_chunks(channels_last))):
            chunks = [chunk.argmax(-1).astype(np.int16) for chunk in iterate_chunks(channels_last)]
            return np.concatenate(chunks)
    return None


def _collect_values(mask_arrays: list[Any]) -> list[int]:
    """Return the distinct values in `mask_arrays` except -1, or [] if they are fractional or too many."""
    values = np.empty(0)
    for chunk in itertools.chain.from_iterable(map(iterate_chunks, mask_arrays)):
        values = np.union1d(values, np.unique(chunk))
        if (values % 1).any() or len(values) > MAX_MASK_VALUES:
            return []
    return values[values != IGNORED_INDEX].astype(int).tolist()
