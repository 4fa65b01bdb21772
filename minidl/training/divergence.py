"""Detects a NaN or an infinity in training, and locates the layer where it first appeared."""

import math
from typing import Any

import numpy as np

from minidl.errors import UserError
from minidl.network import Node
from minidl.training.model import Model
from minidl.utils.shapes import Arrays


class DivergenceError(UserError):
    """Training produced a non-finite value at the given time (`when`) and `location`."""

    def __init__(self, when: str, location: str) -> None:
        super().__init__(
            f"a NaN or an infinity appeared {when}, first in {location}. Training stopped, and no saved "
            "model holds it. A lower optimizer.lr usually prevents this"
        )


def is_finite(array: np.ndarray) -> bool:
    """Return whether every element of `array` is finite."""
    # The dot product is the faster test, but it can overflow where the elements themselves are finite.
    return math.isfinite(np.vdot(array, array)) or bool(np.isfinite(array).all())


def require_finite(arrays: Arrays, step: int) -> None:
    """Raise DivergenceError if any of the named `arrays`, as of `step`, has a non-finite element."""
    for name, array in arrays.items():
        if not is_finite(array):
            raise DivergenceError(f"by step {step}", f"the tensor {name!r}")


def locate_non_finite_value(model: Model, inputs: Any, targets: Any, first_sample: int = 0) -> str:
    """Repeat a batch layer by layer, and describe the first non-finite parameter, output or gradient."""
    non_finite: dict[str, set[str]] = {"activation": set(), "gradient": set()}

    def check_array(node: Node, tensor_type: str, array: np.ndarray) -> None:
        if not is_finite(array):
            non_finite[tensor_type].add(node.name)

    model.inspect_batch(inputs, targets, check_array, first_sample)
    forward_location = _search_forward_pass(model, non_finite["activation"])
    return forward_location or _search_backward_pass(model, non_finite["gradient"])


def _search_forward_pass(model: Model, non_finite_outputs: set[str]) -> str | None:
    """Describe the first parameter or output that is not finite, or return None if all are finite."""
    for node in model.graph.live_nodes:
        for name, parameter in node.layer.parameters.items():
            if parameter.learned and not is_finite(parameter.value):
                return f"the {name} of {_format_node(node)}, after the previous update"
        if node.name in non_finite_outputs:
            return f"the output of {_format_node(node)}"
    return None


def _search_backward_pass(model: Model, non_finite_gradients: set[str]) -> str:
    """Describe the loss or layer at which the gradient first stops being finite."""
    for node in model.network.output_nodes.values():
        if node.name in non_finite_gradients:
            return f"the loss, on the output of {_format_node(node)}"
    for node in reversed(model.graph.live_nodes):
        grads = [parameter.grad for parameter in node.layer.parameters.values() if parameter.learned]
        if not non_finite_gradients.isdisjoint(node.inputs) or not all(map(is_finite, grads)):
            return f"the backward pass of {_format_node(node)}"
    return f"the loss, on the output of {_format_node(model.graph.live_nodes[-1])}"


def _format_node(node: Node) -> str:
    return f"layer {node.name!r} ({node.layer.type})"
