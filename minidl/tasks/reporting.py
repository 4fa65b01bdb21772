"""How a task's predictions are evaluated and shown in `check`, `eval` and the report."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from minidl.tasks import overlays
from minidl.tasks.core import TaskCore
from minidl.tasks.predictions import average_tiles
from minidl.utils.formatting import format_metric_name, format_number
from minidl.utils.shapes import Arrays

Details = dict[str, Any]
"""A task's section of the report and of `eval`, as JSON data. Every key is optional.

- classes: for each class a dict of name, count, precision, recall, f1 and iou
- class_scores: the keys of those dicts to show, with their headings
- unit: what `count` counts
- confusion: the confusion matrix, with a row for each true class
- points, targets: rows of true values followed by predicted values, and the names of those values
- charts: curves in the unit square, each with title, note, the axis labels x and y, and series of points
"""

type OcclusionScorer = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Takes the values (N, size) of occluded copies of an image and its own (size,). Returns (N,) scores."""

MAX_PLOTTED_POINTS = 2000  # keeps the report's scatter plots small
MAX_PLOTTED_TARGETS = 6  # more targets share one scatter plot
MAX_SHOWN_VALUES = 4  # in the caption of one example
MAX_SUMMARIZED_VALUES = 10_000  # of each batch; enough for the digits that `check` prints


@dataclass
class Example:
    """One sample with its target and prediction, for display."""

    target: str = ""
    """The target."""
    prediction: str = ""
    confidence: float | None = None
    """The probability of the predicted class."""
    masks: Arrays = field(default_factory=dict)
    """(height, width) class indices by caption, with -1 for an ignored pixel."""
    boxes: Arrays = field(default_factory=dict)
    """(count, 5) by caption: xmin, ymin, xmax and ymax as fractions of the image, and the class index."""
    images: Arrays = field(default_factory=dict)
    """Gray or RGB bytes by caption, which are shown beside the input."""
    index: int = 0
    """The shown tile's index: among the sample's tiles as a task returns it, and then in the split."""
    name: str = ""
    text: str = ""
    image: np.ndarray | None = None
    """The input as gray or RGB bytes."""


class Baseline(NamedTuple):
    """A predictor that a useful model must beat."""

    name: str
    predict: Callable[[np.ndarray], np.ndarray]
    """Takes (N,) indices into the evaluated split, and returns values that broadcast to (N, *shape)."""
    takes_inputs: bool = False
    """Whether `predict` takes the first input's raw samples in place of their indices."""


class TimeSeries(NamedTuple):
    """All N samples of a data set that is split by time."""

    times: np.ndarray
    """(N,), with NaN for an unknown time."""
    series_ids: np.ndarray | None
    """(N,), where several series are observed at the same times."""
    targets: np.ndarray
    """(N, ...) validated targets."""
    evaluated_rows: np.ndarray
    """The samples of the evaluated split. Earlier ones are the history."""


class ReportHooks(TaskCore):
    """The methods that evaluation and the report call."""

    @property
    def primary_metric(self) -> str:
        return self.get_metric_names()[0]

    @property
    def has_row_per_position(self) -> bool:
        """Whether `flatten_rows` gives a row for each pixel or position, and not for each sample."""
        return len(self.shape) > 1

    def get_metric_names(self) -> tuple[str, ...]:
        """Return the metrics to report, the primary one first."""
        return self.metrics

    def offers_metric(self, metric_name: str) -> bool:
        """Return whether `train.best` can name this metric without `train.metrics` listing it."""
        return metric_name in (*self.get_metric_names(), *self.metrics)

    def get_metric_label(self, metric_name: str) -> str:
        """Return what users read for a metric."""
        return format_metric_name(metric_name)

    def select_evaluation_starts(self, first_tiles: np.ndarray, tile_count: int) -> np.ndarray:
        """Return the index of the first tile of each unit that is evaluated as one sample.

        `first_tiles` has the index of each file's first tile, among `tile_count` tiles. A file's values
        are averaged, unless the output has a prediction for each pixel or position.
        """
        return first_tiles if len(self.shape) == 1 else np.arange(tile_count)

    def merge_tiles(
        self, values: np.ndarray, targets: np.ndarray, starts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the values and the target of each sample, given those of tiles and each sample's first."""
        if len(starts) == len(values):
            return values, targets
        return average_tiles(values, np.diff(starts, append=len(values))), targets[starts]

    def remove_context(self, targets: np.ndarray, context: np.ndarray | None) -> np.ndarray:
        """Return the `targets` that the network itself should predict: the inverse of `apply_context`."""
        return targets

    def flatten_rows(self, values: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a batch as metrics take it, with a row for each sample or pixel that is not ignored."""
        return values.reshape(-1, values.shape[-1]), targets.reshape(-1, targets.shape[-1])

    def apply_class_weights(self, probabilities: np.ndarray) -> np.ndarray:
        """Return `probabilities` (N, classes) times the class weights with which a class is chosen."""
        return probabilities

    def get_background_index(self) -> int | None:
        """Return the class that Dice and IoU omit and that overlays leave uncolored, if there is one."""
        return None

    def list_baselines(self, time_series: TimeSeries | None) -> list[Baseline]:
        """Return the candidate baselines. Evaluation reports the one with the best primary metric."""
        values, name = self.baseline()
        return [Baseline(name, lambda indices: values)]

    def create_linear_task(self) -> Self | None:
        """Return the task whose `link`, `for_loss` and `interpret` the linear baseline uses, or None."""
        return None

    def collect_statistics(self, values: np.ndarray, targets: np.ndarray) -> Any:
        """Return what `build_details` needs of one batch from `flatten_rows`."""
        width = values.shape[1] if values.shape[1] <= MAX_PLOTTED_TARGETS else 1
        columns = [array.reshape(-1, width) for array in np.broadcast_arrays(targets, values)]
        return _subsample_points(np.hstack(columns))

    def build_details(self, batch_statistics: list[Any], metrics: dict[str, float]) -> Details:
        """Return the task's section of the report, and report diagnostics on what was not learned."""
        points = _subsample_points(np.concatenate(batch_statistics))
        width = points.shape[1] // 2
        names = self.columns
        if len(names) != width:
            names = [f"target {index + 1}" for index in range(width)]
        return {"points": points[np.isfinite(points).all(1)].tolist(), "targets": names}

    def build_example(self, values: np.ndarray, target: np.ndarray) -> Example:
        """Return the display form of one sample's `values` and `target`."""
        return Example(_format_values(target), _format_values(values))

    def summarize_targets(self, target_batches: Iterator[np.ndarray], split_name: str) -> dict[str, float]:
        """Return the statistics of one split's targets that `check` prints, by row label."""
        samples = [batch.ravel()[:: batch.size // MAX_SUMMARIZED_VALUES + 1] for batch in target_batches]
        values = np.concatenate(samples)
        return {"target mean": values.mean(), "target standard deviation": values.std()}

    def get_occlusion_scorer(self) -> OcclusionScorer | None:
        """Return the function that scores occlusions, or None if an occlusion map would show nothing."""
        return self._compute_occlusion_scores if len(self.shape) == 1 else None

    def _compute_occlusion_scores(self, values: np.ndarray, reference: np.ndarray) -> np.ndarray:
        return np.abs(values - reference).sum(1)

    def draw_overlay(self, image: np.ndarray, class_indices: np.ndarray) -> np.ndarray:
        """Return `image` (..., channels) as RGB bytes, tinted by its pixels' `class_indices`."""
        return overlays.draw_overlay(image, class_indices, self._assign_colors())

    def draw_boxes(self, image: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """Return `image` as RGB bytes, with `boxes` (count, 5+), in pixels, outlined by class."""
        return overlays.draw_boxes(image, boxes, self._assign_colors())

    def get_overlay_legend(self) -> list[tuple[str, str | None]]:
        """Return each class's name and hexadecimal color (None: uncolored), and last those of index -1."""
        colors = [color and overlays.COLORS[color] for color in self._assign_colors()]
        return [*zip(self.classes, colors, strict=False), ("ignored", overlays.IGNORED_COLOR)]

    def _assign_colors(self) -> list[str | None]:
        class_count = max(len(self.classes), self.shape[-1], 2)
        return overlays.assign_colors(class_count, self.get_background_index())


def _subsample_points(points: np.ndarray) -> np.ndarray:
    return points[:: len(points) // MAX_PLOTTED_POINTS + 1]


def _format_values(values: np.ndarray) -> str:
    return "; ".join(map(format_number, values.ravel()[:MAX_SHOWN_VALUES]))
