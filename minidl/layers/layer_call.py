"""One trace of a layer's `forward`, together with the prologues and epilogues that are fused into it."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from minidl.kernels.fusion import Epilogue, Prologue
from minidl.layers import Layer, LayerContext, Shape
from minidl.tracing import Node, Trace, Tracer, call_traced
from minidl.tracing.execution import Executor, RandomStream
from minidl.tracing.random_numbers import TracedGenerator

MASK_KEY = "mask"


class LayerCall:
    """A trace for `layer`. A parameter's node has the Parameter as its key.

    Tracers are annotated as Any, since NumPy's stubs do not accept them.
    """

    def __init__(self, layer: Layer, training: bool) -> None:
        self.layer = layer
        self.training = training
        self.trace = Trace(layer.dtype)
        self.executor = Executor(layer.dtype, {}, RandomStream(layer.counters, layer.index))
        self.parameters = {
            self.trace.add_input(parameter, parameter.shape): parameter
            for parameter in layer.parameters.values()
        }

    def add_input(self, key: Hashable, shape: Shape) -> Any:
        """Return the tracer of an input that has no array yet."""
        return Tracer(self.trace, self.trace.add_input(key, shape))

    def read_array(self, array: np.ndarray) -> Any:
        """Return the tracer of a contiguous `array`. A kernel reads it once, however often it is passed."""
        for node, known_array in self.executor.arrays.items():
            if node.operation == "input" and known_array is array:
                return Tracer(self.trace, node)
        tracer = self.add_input(object(), array.shape)
        self.executor.arrays[tracer.node] = array
        return tracer

    def read_parameters(self) -> None:
        """Give the executor the parameters' arrays."""
        self.executor.arrays |= {node: parameter.value for node, parameter in self.parameters.items()}

    def _apply_affine(self, value: Any, steps: Prologue | Epilogue) -> Any:
        """Return `value` * scale + shift + addend, with those of them that `steps` has."""
        if steps.scale is not None:
            value = value * self.read_array(steps.scale)
        if steps.shift is not None:
            value = value + self.read_array(steps.shift)
        if steps.addend is not None:
            value = value + self.read_array(steps.addend).reshape(value.shape)
        return value

    def read_prologue(self, prologue: Prologue) -> Any:
        """Return the value of `prologue`, as a node of its own, so that it has its own gradient."""
        if prologue.segments or prologue.addend_scale is not None:
            prologue = Prologue(prologue.materialize())
        value = self._apply_affine(self.read_array(prologue.values), prologue)
        value = value.clip(0, prologue.relu_max) if prologue.relu_max else value
        return value.wrap_node(self.trace.add_node("stop_gradient", [value.node], value.shape, object()))

    def apply_epilogue(self, node: Node, epilogue: Epilogue) -> Any:
        """Return what `epilogue` makes of `node`, apart from its `activation` and its `sums`."""
        value = self._apply_affine(Tracer(self.trace, node), epilogue)
        if epilogue.relu_max:
            value = value.clip(0, epilogue.relu_max)
        if gate := epilogue.relu_input:
            relu_input = self._apply_affine(self.read_array(gate.values), gate)
            is_active = relu_input > 0
            if gate.relu_max < math.inf:
                is_active = is_active & (relu_input < gate.relu_max)
            value = np.where(is_active, value, 0)
        if epilogue.multiplier is not None:
            value = value * self.read_array(epilogue.multiplier)
        return value

    def sum_gradient(self, gradient: Any, epilogue: Epilogue) -> list[Node]:
        """Return the rows of a backward epilogue's `sums`. A bias needs only the first."""
        terms = [gradient]
        if epilogue.norm_input is not None and epilogue.norm_mean is not None:
            terms.append(
                gradient * (self.read_array(epilogue.norm_input) - self.read_array(epilogue.norm_mean))
            )
        return [term.sum(tuple(range(term.ndim - 1))).node for term in terms]

    def call_forward(self, inputs: Sequence[Tracer], mask: Any = None) -> Node:
        """Return the output for `inputs`. `mask` (N, length, 1), 0 at padding, gives `layer.lengths`."""
        lengths = None if mask is None else mask.sum((1, 2))
        generator: Any = TracedGenerator(self.trace)
        for node, parameter in self.parameters.items():
            parameter.tracer = Tracer(self.trace, node)
        try:
            with self.layer.bind_context(LayerContext(self.training, lengths=lengths, rng=generator)):
                return call_traced(self.layer.forward, *inputs).node
        finally:
            for parameter in self.parameters.values():
                parameter.tracer = None
