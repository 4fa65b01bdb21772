"""How a task reads, validates, augments and is fitted to its targets."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from minidl.errors import UserError
from minidl.tasks.core import Proposal, TaskCore
from minidl.utils.names import format_names
from minidl.utils.shapes import Shape, check_finite

PROBABILITY_SUM_TOLERANCE = 1e-3  # admits probabilities that were rounded for a text file
NO_LABEL = ""  # the label that a source gives every sample where a one-class task's data has none

type Calibrator = Callable[[np.ndarray, np.ndarray, list[float] | None], None]
"""Fits a calibration to held-out values and targets, given the loss's class weights."""


@dataclass
class Targets:
    """One output's targets in one split, as a source read them."""

    values: np.ndarray
    """(N, ...) numbers, or (N,) indices into `labels`."""
    labels: list[Any] | None = None
    get_sample_name: Callable[[int], str] = "sample {}".format
    """Returns the location of the sample at an index, for error messages."""
    title: str = "the targets"
    """What messages call these targets, such as a quoted column name."""


class TargetColumn(NamedTuple):
    """One scalar of each sample's target, for tests of data leakage and autocorrelation."""

    values: np.ndarray
    """(N,)"""
    is_categorical: bool


class TrainingSet(NamedTuple):
    """The N samples of the training split. Nothing is read until a task asks for it."""

    read_targets: Callable[[], Iterator[np.ndarray]]
    """Yields the output's reshaped targets in batches."""
    read_columns: Callable[[], Iterator[np.ndarray]]
    """Yields the (N,) raw values of each input column."""
    times: np.ndarray | None = None
    """(N,) float64, if the split is by time and the time is an input."""


class TargetReader(Protocol):
    """The columns of a table that hold one output's targets."""

    @property
    def names(self) -> Sequence[str]: ...

    def read_numbers(self) -> Targets:
        """Return (N, columns) float64 values, with NaN for a missing value."""

    def read_labels(self, classes: Sequence[str], empty_is_label: bool) -> Targets:
        """Return the only column as indices into `Targets.labels`, with -1 for a missing value.

        A cell that spells one of `classes` is never missing, nor is an empty one if `empty_is_label`.
        """

    def read_texts(self) -> Targets:
        """Return the only column as `read_labels` does, but exactly as written. An empty cell is missing."""


class SpatialTransform(Protocol):
    """The geometric augmentation that was applied to each input of a batch."""

    def warp_maps(self, maps: np.ndarray, nearest: bool) -> np.ndarray:
        """Return `maps` (N, *spatial shape, channels) transformed likewise, with unchanged intensities.

        With `nearest`, values are never interpolated.
        """

    def warp_boxes(self, boxes: np.ndarray, spatial_shape: Shape) -> np.ndarray:
        """Return `boxes` (N, count, 4), whose corners are fractions of the image, transformed likewise.

        `spatial_shape` has the image's aspect ratio.
        """


def is_distribution(values: np.ndarray) -> np.ndarray:
    """Return whether each row along the last axis of `values` is probabilities that sum to 1."""
    return (values >= 0).all(-1) & (abs(values.sum(-1) - 1) <= PROBABILITY_SUM_TOLERANCE)


class TargetHooks(TaskCore):
    """The methods that `init`, data loading and training call."""

    @classmethod
    def propose(cls, splits: list[Targets], spatial_shape: Shape, is_requested: bool) -> Proposal | None:
        """Return the output that `init` should write for these targets, or None if the task does not apply.

        `splits` has the targets of each split, the training split first. `spatial_shape` is the input's
        (height, width), (length,) or (). `is_requested` is whether `--task` names this task.
        """
        if not is_requested:
            return None
        return Proposal(cls.type, splits[0].values[0].size, cls.loss)

    @classmethod
    def has_optional_labels(cls) -> bool:
        """Return whether it learns from normal samples alone, and uses any labels only for evaluation."""
        return False

    def read_targets(self, reader: TargetReader) -> Targets:
        """Read the targets from a table, and store the names of their columns."""
        self.columns = list(reader.names)
        return reader.read_numbers()

    def validate_targets(self, splits: list[Targets]) -> list[np.ndarray]:
        """Return each split's targets as an array, or raise a UserError that names an invalid sample."""
        for split in splits:
            if split.labels is not None:
                raise UserError(
                    f"the targets are classes ({format_names(split.labels)}); use the cross_entropy loss"
                )
            check_finite(split.values, split.get_sample_name, "the targets")
        return [split.values for split in splits]

    def reshape_targets(self, targets: np.ndarray) -> np.ndarray:
        """Return a batch of validated targets in the shape and dtype that the other methods take."""
        return targets.reshape(len(targets), -1).astype(np.float64)

    def reshape_training_targets(self, targets: np.ndarray) -> np.ndarray:
        """`reshape_targets` for the loss, which may take more than the metrics do, such as soft labels."""
        return self.reshape_targets(targets)

    def augment_targets(self, targets: np.ndarray, transform: SpatialTransform) -> np.ndarray:
        """Return the reshaped `targets` of a batch whose inputs `transform` has moved."""
        return self._warp_targets(targets, transform, nearest=False)

    def _warp_targets(self, targets: np.ndarray, transform: SpatialTransform, nearest: bool) -> np.ndarray:
        if len(self.shape) == 1:
            return targets
        maps = targets.reshape(len(targets), *self.shape[:-1], -1)
        return transform.warp_maps(maps, nearest).reshape(targets.shape)

    def get_strata(self, targets: np.ndarray) -> np.ndarray | None:
        """Return the (N,) ids by which splits are stratified, or None."""
        return None

    def find_untrainable_rows(self, targets: np.ndarray) -> np.ndarray | None:
        """Return an (N,) mask of the samples that may only be evaluated, or None."""
        return None

    def get_target_columns(self, targets: np.ndarray) -> list[TargetColumn]:
        """Return the scalars of validated `targets`. An output for each pixel or position has none."""
        if len(self.shape) > 1 or targets.ndim > 2:
            return []
        return [TargetColumn(column, False) for column in targets.reshape(len(targets), -1).T]

    def fit_training_set(self, training_set: TrainingSet) -> None:
        """Fit the task. Override this in place of `fit` where the inputs matter too."""
        self.fit(training_set.read_targets())

    def bind_loss(self, loss: Any) -> None:
        """Take the link function of the output's `loss`, and give the loss the class counts."""
        self.link = loss.link
        if self.counts:
            loss.set_class_counts(self.counts)

    def bind_token_input(self, token_input: str) -> str:
        """Receive the name of the token input whose positions the output has, or "".

        Return the name of the input whose padding also marks the targets to ignore, or "".
        """
        return token_input

    def get_fitted_layer_options(self) -> dict[str, Any]:
        """Return the options of the output layer that follow from the data, such as a vocabulary size."""
        return {}

    def validate_network(self, compute_outputs: Callable[[np.ndarray], np.ndarray], shape: Shape) -> None:
        """Raise a UserError if the network cannot learn this task honestly.

        `compute_outputs` runs the network on a batch of its first input, whose sample shape is `shape`.
        """

    def get_calibrator(self) -> Calibrator | None:
        """Return the function that calibrates `interpret`, or None if the task has no calibration."""
        return None

    def rename_classes(self, labels: np.ndarray) -> None:
        """Replace each class by the label at its index in `labels`."""
        if len(labels) != len(self.classes):
            raise ValueError(f"y has {len(labels)} classes, but the network has {len(self.classes)} outputs")
        self.classes = list(map(str, labels))
        self.values = labels.tolist() if labels.dtype.kind in "biuf" else []
