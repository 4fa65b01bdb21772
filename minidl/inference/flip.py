"""Test-time augmentation: averages the outputs for each image and for its horizontal flip."""

from collections.abc import Callable, Mapping

import numpy as np

from minidl.layers import Exporter
from minidl.tasks import Task
from minidl.utils.shapes import Arrays, Shape

_WIDTH_AXIS = 2  # of a batch (N, height, width, channels)


def _flip_images(batch: np.ndarray) -> np.ndarray:
    """Return `batch` flipped horizontally if it holds images, and otherwise unchanged."""
    return np.flip(batch, _WIDTH_AXIS) if batch.ndim == 4 else batch


def average_over_flip(
    compute_outputs: Callable[[Arrays], Arrays], inputs: Arrays, tasks: Mapping[str, Task]
) -> Arrays:
    """Return the mean of the outputs for `inputs` and for their flips, with dense outputs flipped back."""
    outputs = compute_outputs(inputs)
    flipped_outputs = compute_outputs({name: _flip_images(batch) for name, batch in inputs.items()})
    for name, task in tasks.items():
        if name in outputs and (signs := task.get_flip_signs()) is not None:
            flipped_outputs[name] *= signs
    return {name: (outputs[name] + _flip_images(flipped_outputs[name])) / 2 for name in outputs}


def _export_flip(graph: Exporter, batch: str, shape: Shape) -> str:
    if len(shape) != 3:
        return batch
    return graph.op("Gather", batch, range(shape[1])[::-1], axis=_WIDTH_AXIS)


def export_doubled_batch(graph: Exporter, batch: str, shape: Shape) -> str:
    """Return the ONNX value of `batch` (N, *shape) followed by its flips, so that weights are stored once."""
    return graph.op("Concat", batch, _export_flip(graph, batch, shape), axis=0)


def export_batch_halves(
    graph: Exporter, batch: str, shape: Shape, signs: np.ndarray | None = None
) -> list[str]:
    """Return the halves of a doubled batch's output `batch` (2N, *shape), the second flipped back.

    `signs` are those of the task's `get_flip_signs`.
    """
    original, flipped = graph.op_with_outputs(2, "Split", batch, axis=0)
    if signs is not None:
        flipped = graph.op("Mul", flipped, signs)
    return [original, _export_flip(graph, flipped, shape)]
