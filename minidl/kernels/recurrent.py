"""LSTM and GRU over sequences (N, length, C), and their gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from minidl.kernels.dense import compute_dense, compute_dense_backward
from minidl.kernels.dispatch import load_kernel_module
from minidl.kernels.fusion import Epilogue, Prologue
from minidl.kernels.memory import allocate_array
from minidl.kernels.packing import pack_weights
from minidl.kernels.recording import cache_for_inference

LSTM_GATE_COUNT = 4


class RecurrentParameters(NamedTuple):
    """The parameters of one direction, or their gradients."""

    input_weights: np.ndarray  # (C, gate_count * hidden_size)
    state_weights: np.ndarray  # (hidden_size, gate_count * hidden_size)
    input_bias: np.ndarray  # (gate_count * hidden_size,)
    state_bias: np.ndarray


class Sequences(NamedTuple):
    """The input of a recurrent layer."""

    values: np.ndarray
    """(N, length, C) or, with a `table`, int32 tokens (N, length)."""
    lengths: np.ndarray | None = None
    """int32 (N,). Later positions are padding: they are not read, and y and dx are 0 there."""
    table: np.ndarray | None = None
    """The embedding table (vocabulary, C) that the tokens index. dx is then the table's gradient."""


@cache_for_inference
def _project_embeddings(table: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return table @ weights, so that a token's input projection is one row lookup."""
    projections = allocate_array((len(table), weights.shape[1]), table.dtype)
    compute_dense(Prologue(table), weights, Epilogue(projections))
    return projections


def _pack_parameters(
    parameters: RecurrentParameters, table: np.ndarray | None, backward: bool
) -> RecurrentParameters:
    """Return one direction's parameters in the kernel's format, transposed if `backward`.

    With a `table`, the input weights are replaced by the projected table or, if `backward`, by an
    uninitialized array for its gradient.
    """
    if table is None:
        input_weights = pack_weights(parameters.input_weights, 1, 1, backward)
    elif backward:
        input_weights = allocate_array((len(table), parameters.input_weights.shape[1]), table.dtype)
    else:
        input_weights = _project_embeddings(table, parameters.input_weights)
    state_weights = pack_weights(parameters.state_weights, 1, 1, backward)
    return RecurrentParameters(input_weights, state_weights, parameters.input_bias, parameters.state_bias)


@dataclass(frozen=True)
class Recurrence:
    """An LSTM (4 gates) or a GRU (3 gates). A second entry in `parameters` makes it bidirectional."""

    gate_count: int
    hidden_size: int
    last_only: bool

    def forward(
        self,
        x: Sequences,
        parameters: Sequence[RecurrentParameters],
        y: np.ndarray,
        save_activations: bool,
        decode_state: np.ndarray | None = None,
    ) -> np.ndarray | None:
        """Fill `y`: (N, length, directions * hidden_size), without the length axis if `last_only`.

        Returns the activations that `backward` needs, if requested. The decode state, (directions, N, 2,
        hidden_size), gives the initial hidden and cell states and receives the final ones.
        """
        module = load_kernel_module("recurrent", y.dtype)
        saved = None
        if save_activations:
            stride = module.get_saved_stride(self.gate_count == LSTM_GATE_COUNT, self.hidden_size)
            saved = allocate_array((len(parameters), *x.values.shape[:2], stride), y.dtype)
        packed = [_pack_parameters(direction, x.table, backward=False) for direction in parameters]
        module.RecurrentForward(
            self,
            x=x.values,
            lengths=x.lengths,
            parameters=packed,
            y=y,
            saved=saved,
            decode_state=decode_state,
        ).launch()
        return saved

    def backward(
        self,
        x: Sequences,
        parameters: Sequence[RecurrentParameters],
        saved: np.ndarray,
        dy: np.ndarray,
        dx: np.ndarray | None,
        grads: Sequence[RecurrentParameters] | None,
    ) -> None:
        """Fill the input gradient `dx` and the parameter gradients `grads`, from the result of `forward`.

        Either may be None, but an input with a table requires `grads`.
        """
        packed = [_pack_parameters(direction, x.table, backward=True) for direction in parameters]
        if x.table is None or grads is None:
            self._launch_backward(x, packed, saved, dy, dx, grads)
            return

        # The kernel gives the gradient of the projected table, which is then backpropagated as a dense layer.
        kernel_grads = []
        for grad, packed_parameters in zip(grads, packed, strict=True):
            kernel_grads.append(grad._replace(input_weights=packed_parameters.input_weights))
        self._launch_backward(x, packed, saved, dy, None, kernel_grads)
        dx_partials = None if dx is None else allocate_array((len(parameters), *dx.shape), dx.dtype)
        for direction, grad in enumerate(grads):
            projection_grad = Prologue(kernel_grads[direction].input_weights)
            epilogue = None if dx_partials is None else Epilogue(dx_partials[direction])
            input_weights = parameters[direction].input_weights
            compute_dense_backward(
                Prologue(x.table), projection_grad, input_weights, grad.input_weights, epilogue
            )
        if dx is not None and dx_partials is not None:
            load_kernel_module("operators", dy.dtype).SumPartials(dx_partials, dx).launch()

    def _launch_backward(
        self,
        x: Sequences,
        packed: Sequence[RecurrentParameters],
        saved: np.ndarray,
        dy: np.ndarray,
        dx: np.ndarray | None,
        grads: Sequence[RecurrentParameters] | None,
    ) -> None:
        """Launch backpropagation through time, then sum its per-direction and per-thread partial results."""
        pending_sums: list[tuple[np.ndarray, np.ndarray]] = []

        def allocate_copies(total: np.ndarray, copy_count: int) -> np.ndarray:
            if copy_count == 1:
                return total
            partials = allocate_array((copy_count, total.size), total.dtype)
            pending_sums.append((partials, total))
            return partials

        def allocate_partials(direction: int, copy_count: int) -> list[np.ndarray]:
            assert grads is not None
            return [allocate_copies(grad, copy_count) for grad in grads[direction]]

        load_kernel_module("recurrent", dy.dtype).RecurrentBackward(
            self,
            x=x.values,
            lengths=x.lengths,
            parameters=packed,
            saved=saved,
            dy=dy,
            dx=None if dx is None else allocate_copies(dx, len(packed)),
            allocate_partials=None if grads is None else allocate_partials,
        ).launch()
        for partials, total in pending_sums:
            load_kernel_module("operators", dy.dtype).SumPartials(partials, total).launch()
