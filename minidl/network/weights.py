"""Stores all trainable parameters in one flat array, so that an update or an all-reduce is one call."""

from typing import NamedTuple

import numpy as np

from minidl import kernels
from minidl.kernels.copying import transpose_matrices
from minidl.kernels.fusion import Epilogue, Prologue, copy_fused
from minidl.kernels.recording import cache_for_inference, record_call
from minidl.layers import Parameter
from minidl.network.graph import Graph

PARAMETER_ALIGNMENT = 16  # in values, which is one 64-byte cache line of float32


class Replica(NamedTuple):
    """An array outside the flat arrays that a layer uses as the value or the gradient of `parameter`."""

    array: np.ndarray
    parameter: Parameter
    is_transposed: bool = False


class FlatWeights:
    """Moves the trainable parameters of `graph` into the flat arrays `values` and `grads`.

    Replicas are synchronized in each pass. A tied parameter needs one for its gradient, because kernels
    overwrite gradients, and one for its value if it is transposed. So does an array that a layer has kept
    from its `setup`, which ran before the flat arrays existed.
    """

    slices: dict[str, slice]
    """The range of each trainable parameter, by LAYER.PARAMETER."""
    segments: list[tuple[int, int, float]]
    """The start, the aligned stop and the `lr_scale` of each of them."""

    def __init__(self, graph: Graph) -> None:
        self.slices = {}
        self.segments = []
        self._value_replicas: list[Replica] = []
        self._tied_grad_replicas: list[Replica] = []
        self._setup_grad_replicas: list[Replica] = []

        total_size = self._assign_offsets(graph)
        self.values = kernels.allocate_aligned((total_size,), graph.dtype)
        self.grads = kernels.allocate_aligned((total_size,), graph.dtype)
        self.values.fill(0)
        self.grads.fill(0)
        parameters = graph.get_parameters()
        for name, indices in self.slices.items():
            self.values[indices] = parameters[name].value.ravel()
            self._replace_value(parameters[name], self.values[indices])
            old_grad = parameters[name].replace_grad(self.grads[indices])
            if old_grad is not None:
                self._setup_grad_replicas.append(Replica(old_grad, parameters[name]))

        for node in graph.nodes:
            for parameter in node.layer.parameters.values():
                if parameter.owner:
                    is_trained = parameter.learned and node.is_trainable and node in graph.live_nodes
                    self._tie_parameter(parameter, parameter.owner, is_trained)

    def _assign_offsets(self, graph: Graph) -> int:
        """Fill `slices` and `segments`, and return the size of the flat arrays."""
        start = 0
        for node in graph.live_nodes:
            for name, parameter in node.parameters.items():
                if parameter.learned and not node.layer.frozen:
                    aligned_stop = start + parameter.size + -parameter.size % PARAMETER_ALIGNMENT
                    self.slices[f"{node.name}.{name}"] = slice(start, start + parameter.size)
                    self.segments.append((start, aligned_stop, node.layer.lr_scale))
                    start = aligned_stop
        return start

    def _replace_value(self, parameter: Parameter, storage: np.ndarray) -> None:
        """Make `storage` the value of `parameter`. Its old array becomes a replica if it is in use."""
        old_value = parameter.replace_value(storage)
        if old_value is not None:
            self._value_replicas.append(Replica(old_value, parameter))

    def _tie_parameter(self, parameter: Parameter, owner: Parameter, is_trained: bool) -> None:
        """Make `parameter` follow the value of `owner` and, if `is_trained`, contribute to its gradient."""
        is_transposed = parameter.stored_axes != owner.stored_axes
        if is_transposed:
            self._value_replicas.append(Replica(parameter.value, owner, is_transposed))
        else:
            self._replace_value(parameter, owner.value)
        if is_trained:
            self._tied_grad_replicas.append(Replica(parameter.grad, owner, is_transposed))

    def record_value_copies(self) -> None:
        """Record the update of each value replica, at the start of a forward pass."""
        for replica in self._value_replicas:
            _copy_value(replica)

    def record_gradient_reset(self) -> None:
        """Record the zeroing of each gradient kept from `setup`, and of its parameter's."""
        for replica in self._setup_grad_replicas:
            record_call(replica.array.fill, 0)
            record_call(replica.parameter.grad.fill, 0)

    def record_gradient_sums(self) -> None:
        """Record the addition of each gradient replica to its parameter's, at the end of a backward pass."""
        for replica in (*self._setup_grad_replicas, *self._tied_grad_replicas):
            addend = replica.array
            total = replica.parameter.grad
            if replica.is_transposed:
                addend = transpose_matrices(addend[None], kernels.allocate_array(total.shape, total.dtype))
            copy_fused(Prologue(total), Epilogue(total, addend=addend))


@cache_for_inference
def _copy_value(replica: Replica) -> None:
    """Copy a parameter's value into its `replica`."""
    if replica.is_transposed:
        transpose_matrices(replica.parameter.value[None], replica.array)
    else:
        copy_fused(Prologue(replica.parameter.value), Epilogue(replica.array))
