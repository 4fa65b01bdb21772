"""The task of a network whose losses all take no targets."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from minidl.tasks.base import Task, register_task
from minidl.tasks.core import Proposal
from minidl.tasks.metrics import Metric, register_metric
from minidl.tasks.reporting import Details, Example
from minidl.tasks.targets import SpatialTransform, TargetColumn, Targets
from minidl.utils.formatting import format_number
from minidl.utils.shapes import Shape


@register_task("unsupervised")
class UnsupervisedTask(Task):
    """An output that is itself the loss. Any targets in the data are ignored, and there is no baseline."""

    loss: ClassVar[Any] = "mean"
    metrics: ClassVar[tuple[str, ...]] = ("mean_output",)

    @classmethod
    def propose(cls, splits: list[Targets], spatial_shape: Shape, is_requested: bool) -> Proposal | None:
        return None

    def validate_targets(self, splits: list[Targets]) -> list[np.ndarray]:
        return [np.zeros(len(split.values), np.float32) for split in splits]

    def bind_token_input(self, token_input: str) -> str:
        return ""

    def augment_targets(self, targets: np.ndarray, transform: SpatialTransform) -> np.ndarray:
        return targets

    def get_target_columns(self, targets: np.ndarray) -> list[TargetColumn]:
        return []

    def summarize_targets(self, target_batches: Iterator[np.ndarray], split_name: str) -> dict[str, float]:
        return {}

    def flatten_rows(self, values: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.errors(values, targets)[:, None], targets

    def baseline(self) -> tuple[np.ndarray, str]:
        return np.array(math.nan), ""

    def errors(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return values.reshape(len(values), -1).mean(1)

    def build_example(self, values: np.ndarray, target: np.ndarray) -> Example:
        return Example(prediction=format_number(float(values.mean())))

    def build_details(self, batch_statistics: list[Any], metrics: dict[str, float]) -> Details:
        return {}


@register_metric("mean_output")
class MeanOutput(Metric):
    """The mean of an output that is itself the loss."""

    tasks: ClassVar[tuple[str, ...]] = ("unsupervised",)
    higher_is_better = False

    def statistics(self, predicted: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.array([predicted.sum(dtype=np.float64), len(predicted)])
