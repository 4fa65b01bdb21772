"""Traces a layer for a few small shapes when the graph is built, to find its errors and its properties."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from minidl.layers import Layer, Shape
from minidl.layers.layer_call import MASK_KEY, LayerCall
from minidl.tracing import Node, TraceError
from minidl.tracing.analysis import find_difference, find_mixing, is_same_graph
from minidl.tracing.graph import ELEMENTWISE_OPERATIONS, list_ancestors
from minidl.tracing.purity import copy_for_tracing, is_builtin_method, require_pure_function

# Primes, which rarely equal another axis and so hide a wrong broadcast.
PROBE_BATCH_SIZES = (11, 13)
# Operations whose value or derivative can be infinite or NaN for arguments of an ordinary size.
_SINGULAR_OPERATIONS = ("divide", "power", "sqrt", "log", "log1p")


class Probe(NamedTuple):
    """The nodes of a trace that is only analyzed."""

    inputs: list[Node]
    output: Node
    training: bool


class TraceProperties:
    """What `layer.forward` does with inputs of the sample shapes `shapes`. It may raise TraceError."""

    def __init__(self, layer: Layer, shapes: Sequence[Shape]) -> None:
        if layer.takes_tokens:
            raise TraceError("its input is tokens")
        self.layer = layer
        self.shapes = shapes
        self.reads_lengths = layer.padded_places != "refused" and any(len(shape) == 2 for shape in shapes)
        self._require_current_parameters()
        layer_copy: Any = copy_for_tracing(layer)
        layer_copy.counters = None  # a trace would fix the step
        self._copy = layer_copy

        inference, training = (self._trace_pure_probe(training) for training in (False, True))
        probes = [inference] if is_same_graph(inference.output, training.output) else [inference, training]
        nodes = [node for probe in probes for node in list_ancestors([probe.output])]
        self.output_shape = inference.output.shape[1:]
        self.is_activation = len(shapes) == 1 and all(_is_activation_node(node, shapes[0]) for node in nodes)
        """Whether it is a function of each value alone, which the previous layer's stage can apply."""
        self.batch_dependence, *_ = [self._find_batch_dependence(probe) for probe in probes]
        """The node that makes a prediction depend on the other samples or on their number, if any."""
        is_random = any(node.operation == "uniform" for node in nodes)
        self.is_deterministic = len(probes) == 1 and not (self.batch_dependence or is_random)
        self.is_positionwise = all(self._is_positionwise(probe) for probe in probes)
        """Whether each position of its sequences depends only on that position, and not on their length."""
        self.needs_padding_guard = self.is_positionwise and any(_is_singular(node) for node in nodes)
        """Whether its output at padded positions could be infinite or NaN."""

    def _require_current_parameters(self) -> None:
        for parameter in self.layer.parameters.values():
            if parameter.is_value_referenced():
                raise TraceError(
                    f"setup keeps the array of the parameter {parameter.name!r}, which a trace takes for "
                    "a constant; keep the parameter itself, and read its .value in forward"
                )

    def _trace_probe(self, training: bool, batch_size: int = PROBE_BATCH_SIZES[0], length: int = 0) -> Probe:
        """Trace for `batch_size` samples, and for sequences of `length` positions unless it is 0."""
        call = LayerCall(self._copy, training)
        inputs = []
        mask = None
        for index, shape in enumerate(self.shapes):
            if len(shape) == 2:
                shape = (length or shape[0], shape[1])
                if self.reads_lengths and mask is None:
                    mask = call.add_input(MASK_KEY, (batch_size, shape[0], 1))
            inputs.append(call.add_input(index, (batch_size, *shape)))
        output = call.call_forward(inputs, mask)
        if len(output.shape) < 2 or output.shape[0] != batch_size:
            raise TraceError(
                f"{output.location}: for {batch_size} samples it returns the shape {output.shape}, "
                f"but expected ({batch_size}, ...)"
            )
        return Probe([x.node for x in inputs] + ([] if mask is None else [mask.node]), output, training)

    def _trace_pure_probe(self, training: bool) -> Probe:
        if not is_builtin_method(self.layer.forward):
            require_pure_function(self._copy, lambda: self._trace_probe(training).output)
        return self._trace_probe(training)

    def _find_batch_dependence(self, probe: Probe) -> Node | None:
        """Return a node that makes a sample's output depend on other samples or the batch size, or None."""
        other = self._trace_probe(probe.training, PROBE_BATCH_SIZES[1])
        if other.output.shape[1:] != self.output_shape:
            raise TraceError(
                f"{other.output.location}: a sample's output shape must not depend on the batch size or on "
                f"self.training, but it is both {self.output_shape} and {other.output.shape[1:]}"
            )
        return find_mixing(probe.output, probe.inputs, 0) or find_difference(probe.output, other.output)

    def _is_positionwise(self, probe: Probe) -> bool:
        """Return whether each position's output is independent of other positions and of the length."""
        lengths = {shape[0] for shape in self.shapes if len(shape) == 2}
        if len(lengths) != 1 or len(self.output_shape) != 2 or self.batch_dependence:
            return False
        try:
            # The shortest length that can show mixing also crosses any threshold on the length.
            other = self._trace_probe(probe.training, length=3 if lengths == {2} else 2)
        except TraceError:
            return False
        for trace in (probe, other):
            if find_mixing(trace.output, [node for node in trace.inputs if len(node.shape) == 3], 1):
                return False
        return find_difference(probe.output, other.output) is None


def _is_singular(node: Node) -> bool:
    is_scaling = node.operation == "divide" and node.inputs[1].scalar is not None
    return node.operation in _SINGULAR_OPERATIONS and not is_scaling


def _is_activation_node(node: Node, shape: Shape) -> bool:
    if node.operation == "input":
        return node.argument == 0
    if node.operation == "broadcast":
        return node.scalar is not None and node.shape[1:] == shape
    return node.scalar is not None or node.operation in ELEMENTWISE_OPERATIONS
