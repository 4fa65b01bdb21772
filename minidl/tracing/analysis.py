"""Finds out how a traced function depends on one axis of its inputs: the batch, or a sequence's positions."""

import itertools
import math
from collections.abc import Hashable, Mapping
from typing import Any

from minidl.tracing.graph import ELEMENTWISE_OPERATIONS, REDUCTIONS, Node, list_ancestors
from minidl.tracing.scheduling import ALIASES

_MIXED = 0  # in place of a stride: the node combines or moves values along the axis


def _describe_computation(output: Node) -> list[tuple[Hashable, Node]]:
    """Return a description of each step toward `output` that omits the sizes of any axes it preserves."""
    steps: list[tuple[Hashable, Node]] = []
    for node in list_ancestors([output]):
        detail: Hashable = None
        if node.operation in ("reshape", "broadcast", "transpose"):
            continue
        if node.operation == "constant":
            detail = node.argument.tobytes()
        elif node.operation == "input":
            detail = node.argument
        elif node.operation == "slice":
            axes = zip(node.argument, node.inputs[0].shape, strict=True)
            detail = tuple(indices for indices, size in axes if indices != range(size))
        elif node.operation in REDUCTIONS:
            detail = node.inputs[0].size // node.size
        elif node.operation == "matmul":
            detail = node.inputs[0].shape[-1]
        steps.append(((node.operation, detail), node))
    return steps


def find_difference(first: Node, second: Node) -> Node | None:
    """Return the first node at which two traces' outputs are computed differently, apart from sizes."""
    pairs = itertools.zip_longest(_describe_computation(first), _describe_computation(second))
    for step, other_step in pairs:
        if step is None or other_step is None or step[0] != other_step[0]:
            return (step or other_step)[1]
    return None


def is_same_graph(first: Node, second: Node) -> bool:
    """Return whether two traces' outputs are computed identically."""

    def describe_graph(output: Node) -> list[Any]:
        nodes = list_ancestors([output])
        indices = {node: index for index, node in enumerate(nodes)}
        return [(node.signature, [indices[source] for source in node.inputs]) for node in nodes]

    return describe_graph(first) == describe_graph(second)


def find_mixing(output: Node, inputs: list[Node], axis: int) -> Node | None:
    """Return the first node at which one index of `axis` of `inputs` reaches another, or None if none does.

    Each node's values along that axis are tracked by their stride in its row-major order, which a reshape
    preserves. In `output`, they must be back at the same axis.
    """
    size = inputs[0].shape[axis]
    if size == 1:
        return None
    strides = {node: math.prod(node.shape[axis + 1 :]) for node in inputs}
    for node in list_ancestors([output]):
        candidates = {
            _propagate_stride(node, index, strides, size)
            for index, source in enumerate(node.inputs)
            if source in strides
        }
        if len(candidates) > 1 or _MIXED in candidates:
            return node
        if candidates:
            strides[node] = candidates.pop()
    expected_stride = math.prod(output.shape[axis + 1 :])
    if output.shape[axis : axis + 1] != (size,) or strides.get(output, expected_stride) != expected_stride:
        return output
    return None


def _propagate_stride(node: Node, index: int, strides: Mapping[Node, int], size: int) -> int:
    """Return the stride in `node` of the `size` tracked values of its input number `index`."""
    source = node.inputs[index]
    if node.operation in ELEMENTWISE_OPERATIONS or node.operation in ALIASES:
        return strides[source]
    for axis, axis_size in enumerate(source.shape):
        stride_in_axis, remainder = divmod(strides[source], math.prod(source.shape[axis + 1 :]))
        if remainder == 0 and axis_size % (stride_in_axis * size) == 0:
            if node.operation == "transpose":
                return stride_in_axis * math.prod(node.shape[node.argument.index(axis) + 1 :])
            if _preserves_axis(node, index, axis):
                return stride_in_axis * math.prod(node.shape[axis + 1 :])
    return _MIXED


def _preserves_axis(node: Node, index: int, axis: int) -> bool:
    """Return whether `node` keeps each index along `axis` of its input number `index` in place."""
    size = node.inputs[index].shape[axis]
    if node.operation == "matmul":
        return axis != 2 - index  # the depth
    if node.operation == "slice":
        return node.argument[axis] == range(size)
    return node.shape[axis] == size
