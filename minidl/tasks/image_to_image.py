"""Image to image: an output image for each input image, as in denoising and upscaling.

A target is (height, width, channels + 1), in its file's units. The extra channel is 0 at a pixel that is
padding or that belongs to another tile, so that metrics count each pixel of an image once.
"""

import functools
import math
from collections.abc import Collection, Iterator
from typing import Any, Literal

import numpy as np

from minidl.config import Positive
from minidl.errors import UserError
from minidl.tasks.base import Task, register_task
from minidl.tasks.core import Proposal
from minidl.tasks.metrics import Metric, register_metric
from minidl.tasks.predictions import (
    Canvas,
    DecodedPredictions,
    MaskCanvas,
    PredictionChunk,
    PredictionSink,
    TileCollector,
)
from minidl.tasks.reporting import Baseline, Details, Example, TimeSeries
from minidl.tasks.segmentation import MaskCollector, gather_maps
from minidl.tasks.targets import Targets
from minidl.utils.chunks import compute_mean_and_std
from minidl.utils.shapes import Shape

TASK_TYPE = "image_to_image"
MAX_PSNR = 200.0  # stands for the infinite PSNR of equal images, which JSON cannot hold

PixelType = Literal["uint8", "uint16", "int16", "float32"]


@register_task(TASK_TYPE)
class ImageToImageTask(Task):
    """An image for each image. Its source is `image_pairs`, which sets the options."""

    metrics = ("psnr",)
    map_noun = "image"

    pixel_type: PixelType = "uint8"
    """The dtype of the targets and of the predictions."""
    scale: int = 1
    """The size of a target over that of its input."""
    mean: list[float] = [0.0]
    """Of each channel of the training targets."""
    std: list[Positive] = [1.0]
    """The standard deviation of each channel."""
    limits: tuple[float, float] = (0.0, 255.0)
    """The range of `pixel_type`, or for floats that of the training targets. PSNR's peak is its width."""

    @classmethod
    def propose(cls, splits: list[Targets], spatial_shape: Shape, is_requested: bool) -> Proposal | None:
        return None

    # Targets.

    def bind_loss(self, loss: Any) -> None:
        if loss.link:
            raise UserError(f"{self.type} needs a loss of differences, such as mse, not {loss.type}")

    def validate_targets(self, splits: list[Targets]) -> list[np.ndarray]:
        if any(split.values.shape[1:] != (*self.shape[:-1], self.shape[-1] + 1) for split in splits):
            raise UserError(f"{self.type} needs data.type: image_pairs; for arrays, use regression")
        return [split.values for split in splits]

    def reshape_targets(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def fit(self, target_batches: Iterator[np.ndarray]) -> None:
        extremes = []

        def record_extremes(targets: np.ndarray) -> np.ndarray:
            pixels = _select_counted_pixels(targets, targets)[:, :-1]
            extremes.extend([pixels.min(), pixels.max()])
            return pixels

        self.mean, self.std = compute_mean_and_std(map(record_extremes, target_batches), self.shape[-1])
        if self.pixel_type != "float32":
            extremes = [np.iinfo(self.pixel_type).min, np.iinfo(self.pixel_type).max]
        self.limits = float(min(extremes)), float(max(extremes))

    def _repeat_along_width(self, channel_values: list[float]) -> np.ndarray:
        """Return (width, channels), since NumPy is slow to broadcast along a few channels."""
        return np.full(self.shape[1:], channel_values, np.float32)

    def for_loss(self, targets: np.ndarray) -> np.ndarray:
        pixels = np.stack([targets[..., channel] for channel in range(self.shape[-1])], -1, dtype=np.float32)
        return (pixels - self._repeat_along_width(self.mean)) / self._repeat_along_width(self.std)

    # Predictions.

    def interpret(self, outputs: np.ndarray) -> np.ndarray:
        values = outputs * self._repeat_along_width(self.std) + self._repeat_along_width(self.mean)
        return values if self.pixel_type == "float32" else values.clip(*self.limits)

    def export_onnx(self, graph: Any, outputs: str) -> str:
        values = graph.op("Add", graph.op("Mul", outputs, self.std), self.mean)
        return values if self.pixel_type == "float32" else graph.op("Clip", values, *self.limits)

    def decode_predictions(self, values: np.ndarray) -> np.ndarray:
        """Return `values` as `pixel_type`. A gray image has no channel axis."""
        pixels = self._round_values(values).astype(self.pixel_type)
        return pixels[..., 0] if self.shape[-1] == 1 else pixels

    def _round_values(self, values: np.ndarray) -> np.ndarray:
        return values if self.pixel_type == "float32" else np.rint(values).clip(*self.limits)

    def can_stitch_tiles(self, input_shape: Shape) -> bool:
        return True

    def create_collector(self, canvas: Canvas | None, extra_maps: Collection[str]) -> TileCollector:
        if extra_maps:
            raise UserError(f"--{next(iter(extra_maps))} is for masks, and this model predicts images")
        assert isinstance(canvas, MaskCanvas)
        return MaskCollector(canvas, {"masks": self.decode_predictions})

    def gather_predictions(self, chunks: list[PredictionChunk]) -> DecodedPredictions:
        return DecodedPredictions(gather_maps(chunks), None, [])

    def write_predictions(self, chunk: PredictionChunk, sink: PredictionSink) -> None:
        assert chunk.maps is not None and chunk.canvas is not None
        sink.write_maps(chunk.maps, chunk.canvas, {})

    # Evaluation.

    def flatten_rows(self, values: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pixels = self._round_values(_select_counted_pixels(values, targets))
        return pixels, _select_counted_pixels(targets, targets)[:, :-1]

    def errors(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return super().errors(values, targets[..., :-1])

    def baseline(self) -> tuple[np.ndarray, str]:
        return self._repeat_along_width(self.mean), "always the mean color"

    def list_baselines(self, time_series: TimeSeries | None) -> list[Baseline]:
        name = "the unchanged input" if self.scale == 1 else "the input with bicubic upscaling"
        return [Baseline(name, self._convert_inputs, takes_inputs=True), *super().list_baselines(time_series)]

    def _convert_inputs(self, tiles: np.ndarray) -> np.ndarray:
        """Return raw input `tiles`, which have a margin and run from 0 to 255, as values of the output."""
        from PIL import Image

        values = tiles.astype(np.float32)
        if values.shape[-1] != self.shape[-1]:
            values = values.mean(-1, keepdims=True)
        if np.dtype(self.pixel_type).itemsize == 2:
            values *= np.iinfo(np.uint16).max / np.iinfo(np.uint8).max
        height, width = self.shape[:2]
        margin = (values.shape[1] - height // self.scale) // 2
        box = (margin, margin, values.shape[2] - margin, values.shape[1] - margin)
        resize = functools.partial(Image.Image.resize, resample=Image.Resampling.BICUBIC, box=box)
        planes = np.moveaxis(values, -1, 1).reshape(-1, *values.shape[1:3])
        resized = np.stack([np.asarray(resize(Image.fromarray(plane), (width, height))) for plane in planes])
        return np.moveaxis(resized.reshape(len(tiles), -1, height, width), 1, -1)

    def collect_statistics(self, values: np.ndarray, targets: np.ndarray) -> None:
        return None

    def build_details(self, batch_statistics: list[Any], metrics: dict[str, float]) -> Details:
        return {}

    def build_example(self, values: np.ndarray, target: np.ndarray) -> Example:
        images = {"target": target[..., :-1].astype(np.float32), "prediction": values}
        low, high = self.limits
        if self.pixel_type != "uint8":  # which seldom fills its range
            low, high = images["target"].min(), images["target"].max()
        for caption, image in images.items():
            shown_channels = image if self.shape[-1] == 3 else image[..., :1]
            images[caption] = ((shown_channels - low) * 255 / (high - low or 1)).clip(0, 255).astype(np.uint8)
        return Example(images=images)

    def summarize_targets(self, target_batches: Iterator[np.ndarray], split_name: str) -> dict[str, float]:
        return super().summarize_targets((targets[..., :-1] for targets in target_batches), split_name)


@register_metric("psnr")
class PeakSignalToNoiseRatio(Metric):
    """The peak signal-to-noise ratio in decibels, from the mean squared error over all pixels."""

    tasks = (TASK_TYPE,)

    def statistics(self, predicted: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.array([np.square(predicted - targets).sum(dtype=np.float64), targets.size])

    def score(self, totals: np.ndarray) -> float:
        low, high = require_image_task(self._task).limits
        relative_error = super().score(totals) / (high - low or 1.0) ** 2
        return -10 * math.log10(relative_error) if relative_error else MAX_PSNR


def require_image_task(task: Task) -> ImageToImageTask:
    """Return `task`, or raise a UserError if it cannot learn target images."""
    if not isinstance(task, ImageToImageTask) or len(task.shape) != 3:
        raise UserError(
            f"target images need the task {TASK_TYPE} and an output of (height, width, channels), "
            f"not {task.type} and {task.shape}"
        )
    return task


def _select_counted_pixels(pixels: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return (count, channels) of `pixels` (N, height, width, channels) where `targets` are counted."""
    return pixels.reshape(-1, pixels.shape[-1]).compress(targets[..., -1].ravel() > 0, 0)
