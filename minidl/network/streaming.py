"""Incremental decoding: inference on one position at a time, without recomputing the earlier positions."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from minidl.errors import UserError
from minidl.kernels.memory import Arena
from minidl.layers import LayerContext, Shape
from minidl.layers.context import DecodeState
from minidl.network.graph import Graph
from minidl.network.node import Node
from minidl.network.plan import Plan
from minidl.network.subgraph import Subgraph
from minidl.network.tokens import TokenInput
from minidl.network.weights import FlatWeights


def _is_sequence(node: Node) -> bool:
    return len(node.shape) == 2 or node.tensor_spec.vocabulary > 0


def _get_max_length(graph: Graph, node: Node) -> float:
    """Return the number of positions that `node` can process one at a time, or 0 if it cannot."""
    if not node.inputs:
        return math.inf if _is_sequence(node) else 0
    sequence_count = sum(_is_sequence(graph[name]) for name in node.inputs)
    if sequence_count == len(node.inputs):
        return node.layer.stream_limit
    # A layer on vectors reads a summary of the sequence so far, such as a final hidden state.
    return math.inf if sequence_count == 0 and len(node.shape) == 1 else 0


class StreamPlan(Plan):
    """An inference plan whose sequences have one position, and whose layers share a `decode_state`."""

    def __init__(self, subgraph: Subgraph, weights: FlatWeights, arena: Arena, batch_size: int) -> None:
        padded_lengths = {token_input.name: 1 for token_input in subgraph.token_inputs}
        super().__init__(subgraph, weights, arena, False, batch_size, padded_lengths)
        self.decode_state = DecodeState()

    def get_batch_shape(self, node: Node) -> Shape:
        if _is_sequence(node):
            return (self.batch_size, 1, *node.shape[1:])
        return (self.batch_size, *node.shape)

    def create_context(self, node: Node, needs_grad: tuple[bool, ...]) -> LayerContext:
        context = super().create_context(node, needs_grad)
        context.carry = self.decode_state
        return context


class Stream:
    """Called with the next position of each input, returns the outputs there. `Network.stream` creates it.

    Arrays have no position axis: tokens are (N,), and other values (N, channels). After `limit` positions it
    needs a `restart`.
    """

    def __init__(self, plan: StreamPlan, replay_forward: Callable[[Plan], None]) -> None:
        self._plan = plan
        self._replay_forward = replay_forward
        nodes = list(plan.subgraph.inputs.values())
        nodes += [node for node in plan.subgraph.nodes if not node.layer.passthrough]
        self._limiting_node = min(nodes, key=lambda node: _get_max_length(plan.graph, node))
        self.limit = _get_max_length(plan.graph, self._limiting_node)
        self._check_position()
        self._token_inputs = {name: TokenInput(plan.graph[name], []) for name in plan.padded_lengths}
        plan.record_passes(input_gradient=False)

    @property
    def position(self) -> int:
        """The number of positions processed since the last restart."""
        return int(self._plan.decode_state.position[0])

    def restart(self) -> None:
        """Start new sequences."""
        self._plan.decode_state.reset()

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        self._check_position()
        plan = self._plan
        for name, target in plan.inputs.items():
            x = np.asarray(inputs[name])
            expected_shape = target[:, 0].shape
            if x.shape != expected_shape:
                raise UserError(
                    f"one position of {name!r} must have the shape {expected_shape}, not {x.shape}"
                )
            if name in self._token_inputs:
                plan.lengths[name][:] = self._token_inputs[name].measure_lengths(x[:, None], first_sample=0)
                if not plan.lengths[name].all():
                    raise UserError(f"layer {name!r}: a stream does not accept the padding token -1")
            target[:, 0] = x
        self._replay_forward(plan)
        plan.decode_state.position += 1
        return {name: (y[:, 0] if y.ndim == 3 else y).copy() for name, y in plan.outputs.items()}

    def _check_position(self) -> None:
        """Raise UserError if a layer cannot process the next position."""
        if self.position < self.limit:
            return
        subject = f"layer {self._limiting_node.name!r} ({self._limiting_node.layer.type})"
        if self.limit == 0:
            raise UserError(f"{subject} cannot process a sequence one position at a time")
        raise UserError(
            f"{subject}: position {self.position + 1} exceeds the maximum sequence length {self.limit}; "
            "call stream.restart()"
        )
