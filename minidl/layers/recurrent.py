"""Recurrent layers: LSTM and GRU, with PyTorch's formulas and tensor names."""

import itertools
import math
from typing import Any, ClassVar, Literal

import numpy as np

from minidl.config import Count
from minidl.kernels.recurrent import Recurrence, RecurrentParameters, Sequences
from minidl.layers import Exporter, Shape, register_layer
from minidl.layers.parameter import make_uniform_initializer
from minidl.layers.traits import InputProjection
from minidl.layers.windows import check_sequence_shape

_ONNX_INT32 = 6  # TensorProto.INT32
_TENSORS_PER_DIRECTION = 4  # two weights and two biases


class Recurrent(InputProjection):
    """One recurrent layer over sequences (N, length, channels), starting from a state of zeros."""

    size: Count
    """The hidden size."""
    bidirectional: bool = False
    """Whether to add a reverse direction. The output concatenates the channels of both."""
    output: Literal["all", "last"] = "all"
    """The hidden state at every position, or each direction's final hidden state as a vector."""

    recorded = True
    padded_places = "ignored"
    onnx_operator: ClassVar[str]
    onnx_attributes: ClassVar[dict[str, Any]] = {}
    onnx_gate_order: ClassVar[list[int]]  # for each of ONNX's gates, its index in PyTorch's order

    @property
    def direction_count(self) -> int:
        return 2 if self.bidirectional else 1

    def setup(self, shape: Shape) -> Shape:
        check_sequence_shape(shape)
        length, channels = shape
        self.kernel = Recurrence(len(self.onnx_gate_order), self.size, self.output == "last")
        self.stream_limit = 0 if self.bidirectional else math.inf
        gates_size = len(self.onnx_gate_order) * self.size
        self.saved_size = self.direction_count * length * (gates_size + 2 * self.size)
        initializer = make_uniform_initializer(self.size)
        for suffix in ("", "_reverse")[: self.direction_count]:
            self.param(f"weight_ih_l0{suffix}", (channels, gates_size), initializer, stored_axes=(1, 0))
            self.param(f"weight_hh_l0{suffix}", (self.size, gates_size), initializer, stored_axes=(1, 0))
            self.param(f"bias_ih_l0{suffix}", gates_size, initializer)
            self.param(f"bias_hh_l0{suffix}", gates_size, initializer)
        return self._get_output_shape(length)

    def _get_output_shape(self, length: int) -> Shape:
        """Return one sample's output shape for sequences of `length`."""
        channels = self.direction_count * self.size
        return (channels,) if self.output == "last" else (length, channels)

    def _get_weights(self) -> list[RecurrentParameters]:
        return _group_by_direction([parameter.value for parameter in self.parameters.values()])

    def forward(self, x: np.ndarray, *, table: np.ndarray | None = None) -> np.ndarray:
        y = self.buffer((len(x), *self._get_output_shape(x.shape[1])))
        saves_gates = self.training and (self.needs_grad[0] or not self.frozen)
        # In a stream, the hidden state and the cell state persist between calls.
        state = self.carry.allocate_zeros((1, len(x), 2, self.size), self.dtype) if self.carry else None
        sequences = Sequences(x, self.lengths, table)
        self.saved = self.kernel.forward(sequences, self._get_weights(), y, saves_gates, state)
        return y

    def backward(
        self,
        dy: np.ndarray,
        x: np.ndarray,
        *,
        table: np.ndarray | None = None,
        table_grad: np.ndarray | None = None,
    ) -> np.ndarray | None:
        dx = self.buffer(x.shape) if self.needs_grad[0] and table is None else table_grad
        grads = None
        if not self.frozen:
            grads = _group_by_direction([parameter.grad for parameter in self.parameters.values()])
        sequences = Sequences(x, self.lengths, table)
        self.kernel.backward(sequences, self._get_weights(), self.saved, dy, dx, grads)
        return dx

    def export_onnx(self, graph: Exporter, x: str) -> str:
        tensors = []
        for tensor in self.get_stored_weights():
            gates = np.split(tensor, len(self.onnx_gate_order))
            tensors.append(np.concatenate([gates[index] for index in self.onnx_gate_order]))
        # ONNX stacks the directions along the first axis.
        input_weights, hidden_weights, input_bias, hidden_bias = (
            np.stack(tensors[index::_TENSORS_PER_DIRECTION]) for index in range(_TENSORS_PER_DIRECTION)
        )
        all_states, last_state = graph.op_with_outputs(
            2,
            self.onnx_operator,
            graph.op("Transpose", x, perm=[1, 0, 2]),
            input_weights,
            hidden_weights,
            np.hstack([input_bias, hidden_bias]),
            graph.op("Cast", graph.lengths, to=_ONNX_INT32) if graph.lengths else "",
            hidden_size=self.size,
            direction="bidirectional" if self.bidirectional else "forward",
            **self.onnx_attributes,
        )
        if self.output == "last":
            y = graph.op("Transpose", last_state, perm=[1, 0, 2])  # from (directions, N, size)
        else:
            y = graph.op("Transpose", all_states, perm=[2, 0, 1, 3])  # from (length, directions, N, size)
        return graph.op("Reshape", y, [0, *graph.output_shape])


def _group_by_direction(arrays: list[np.ndarray]) -> list[RecurrentParameters]:
    """Return the parameters' values or gradients, given in declaration order, for each direction."""
    return [
        RecurrentParameters(*group)
        for group in itertools.batched(arrays, _TENSORS_PER_DIRECTION, strict=True)
    ]


@register_layer("lstm")
class Lstm(Recurrent):
    """A long short-term memory layer, as in PyTorch."""

    onnx_operator = "LSTM"
    onnx_gate_order: ClassVar = [0, 3, 1, 2]


@register_layer("gru")
class Gru(Recurrent):
    """A gated recurrent unit, as in PyTorch."""

    onnx_operator = "GRU"
    onnx_attributes: ClassVar = {"linear_before_reset": 1}
    onnx_gate_order: ClassVar = [1, 0, 2]
