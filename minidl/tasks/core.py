"""The core of a task: its stored fields, and the hooks that a plugin overrides.

Three kinds of array pass through a task, each with a leading axis of N samples:

- targets: what the network should predict, in the user's units, or as class indices
- outputs: the network's last layer, such as logits
- values: the outputs in the targets' terms, such as probabilities. Metrics compare values with targets
"""

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np

from minidl.config import Count, Options
from minidl.utils.shapes import Arrays


class Proposal(NamedTuple):
    """What `init` writes for one output."""

    task: Any
    """The task's type, or a mapping with `type` and options."""
    size: int
    """The number of units or channels of the output layer."""
    loss: Any
    """The loss's type, or a mapping with `type` and options."""
    description: str = ""
    """A sentence for the user about the targets."""
    is_dense: bool = False
    """Whether the output has a prediction for each pixel or position of the input."""


class TaskCore(Options):
    """The defaults suit unscaled real numbers. Annotated fields are options, stored in the model file."""

    type: ClassVar[str]
    loss: ClassVar[Any] = "mse"  # for a config that names none
    metrics: ClassVar[tuple[str, ...]] = ("rmse", "mae", "r2")  # the first is the primary metric

    name: str = ""
    """The name of the output layer."""
    shape: tuple[Count, ...] = (1,)
    """The shape of one sample's output."""
    link: str | None = None
    """The inverse link function that the loss applies to the output: softmax, sigmoid, exp or none."""
    columns: list[str] = []
    """The names of the target columns, if the data is a table."""
    classes: list[str] = []
    """The class names, in the order of the outputs."""
    values: list[Any] = []
    """Each class's label in the user's data, where that is not its name."""
    counts: list[int] = []
    """The number of training targets in each class."""

    @property
    def title(self) -> str:
        """The name that users know the output by: its only target column, or else its layer."""
        return self.columns[0] if len(self.columns) == 1 else self.name

    def fit(self, target_batches: Iterator[np.ndarray]) -> None:
        """Set the fields that depend on the training targets, such as their mean."""

    def for_loss(self, targets: np.ndarray) -> np.ndarray:
        """Return a batch of targets as the loss takes it."""
        return targets

    def interpret(self, outputs: np.ndarray) -> np.ndarray:
        """Return the values for a batch of `outputs` (N, *shape)."""
        if self.link == "sigmoid":
            return np.exp(-np.logaddexp(0, -outputs))
        if self.link == "softmax":
            # NumPy reduces slowly along a short last axis.
            logits = outputs.reshape(-1, outputs.shape[-1]).T.copy()
            exponentials = np.exp(logits - logits.max(0))
            return (exponentials / exponentials.sum(0)).T.reshape(outputs.shape)
        return outputs

    def export_onnx(self, graph: Any, outputs: str) -> str:
        """Add the operators of `interpret` to an ONNX `graph`, and return the name of their result."""
        return graph.op(self.link.capitalize(), outputs) if self.link else outputs

    def table(self, values: np.ndarray) -> Arrays:
        """Return the (N,) columns that `predict` writes for `values` (N, size), by heading."""
        size = values.shape[1]
        if size == 1:
            return {"prediction": values[:, 0]}
        names = self.columns if len(self.columns) == size else range(size)
        return {f"prediction_{name}": column for name, column in zip(names, values.T, strict=True)}

    def baseline(self) -> tuple[np.ndarray, str]:
        """Return one sample's values from a predictor that ignores the input, and that predictor's name."""
        raise NotImplementedError(f"the task {self.type!r} defines no baseline()")

    def errors(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return each sample's error (N,), which ranks the samples and compares them with the baseline."""
        return np.square(values - targets).reshape(len(targets), -1).mean(1)
