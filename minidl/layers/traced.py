"""Runs a layer that defines only `forward`. Each plan traces that method again for its own shapes.

A plan records a network's kernels for one batch shape. A `Prologue` is an input array, and an `Epilogue` an
output array, each with the neighboring layers' per-channel operations that are fused into the kernel.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minidl import kernels
from minidl.diagnostics import report_warning
from minidl.errors import UserError
from minidl.kernels.fusion import Epilogue, Prologue, copy_fused
from minidl.kernels.interpreter import convert_to_float64
from minidl.kernels.tokens import zero_padding
from minidl.layers import Exporter, Layer, Parameter, Shape
from minidl.layers.layer_call import MASK_KEY, LayerCall
from minidl.layers.trace_properties import PROBE_BATCH_SIZES, TraceProperties
from minidl.tracing import Node, TraceError, Tracer
from minidl.tracing.gradients import differentiate_output
from minidl.tracing.purity import is_builtin_method
from minidl.tracing.tracer import stop_gradient
from minidl.tracing.ufuncs import select_values

_OWN_BACKWARD_ADVICE = "Otherwise give the layer a backward method, and forward then runs in NumPy"


class PendingBackward(NamedTuple):
    """What a forward pass leaves in `layer.saved`."""

    call: LayerCall
    output_gradient: Node
    input_gradients: list[Node | None]
    parameter_gradients: dict[Parameter, Node]


class TracedLayer:
    """The passes and the ONNX rule of `layer`. With one input, it has the interface of an `Operator`.

    If `runs_in_numpy`, `layer.forward` itself runs at every step, and only the ONNX rule is used.
    """

    keeps_inputs = False  # `layer.saved` has those that the backward pass reads
    is_max_pooling = False
    output_bias = None

    def __init__(self, layer: Layer, properties: TraceProperties, runs_in_numpy: bool) -> None:
        self.layer = layer
        self.properties = properties
        self.runs_in_numpy = runs_in_numpy
        self.get_grad = layer.get_grad

    def forward(self, *arrays: np.ndarray) -> np.ndarray:
        """Launch the forward pass for unpadded or full-length `arrays`, as a recorded layer does."""
        y = kernels.allocate_array((len(arrays[0]), *self.properties.output_shape), self.layer.dtype)
        self.launch_forward([Prologue(array) for array in arrays], Epilogue(y))
        return y

    def backward(self, dy: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
        """Launch the backward pass for all inputs, as a recorded layer does."""
        input_grads = [kernels.allocate_array(x.shape, x.dtype) for x in arrays]
        self.launch_backward(dy, [Epilogue(dx) for dx in input_grads])
        return input_grads

    def forward_fused(self, x: Prologue, output: Epilogue) -> None:
        """Launch the forward pass for one input, with the fused operations of `x` and `output`."""
        self.launch_forward([x], output)

    def backward_fused(self, x: Prologue, dy: Prologue, dx: Epilogue | None) -> None:
        """Launch the backward pass for one input. Its gradient is written through `dx`, if given."""
        self.launch_backward(dy.materialize(), [dx])

    def _trace_output(self, call: LayerCall, inputs: list[Any], expected_shape: Shape) -> Node:
        """Return the output of `call` for a plan's `inputs`, or raise UserError."""
        call.read_parameters()
        subject = f"layer {self.layer.name!r}"
        try:
            output = self._trace_with_padding(call, inputs)
        except TraceError as error:
            raise UserError(f"{subject}: for a batch of shape {inputs[0].shape}, {error}") from error
        if output.shape != expected_shape:
            raise UserError(f"{subject}: forward must return the shape {expected_shape}, not {output.shape}")
        return output

    def _trace_with_padding(self, call: LayerCall, inputs: list[Any]) -> Node:
        """Return the output of `call` for `inputs`, with a padding mask if the layer needs one."""
        properties = self.properties
        lengths = self.layer.lengths
        sequence = next((x for x in inputs if x.ndim == 3), None)
        needs_guard = properties.needs_padding_guard
        if lengths is None or sequence is None or not (properties.reads_lengths or needs_guard):
            return call.call_forward(inputs)
        ones = np.ones((*sequence.shape[:2], 1), self.layer.dtype)
        mask = call.read_array(zero_padding(ones, lengths, kernels.allocate_array(ones.shape, ones.dtype)))
        if not needs_guard:
            return call.call_forward(inputs, mask)
        # Padding may be outside the function's domain, and 0 * NaN would reach the weights' gradients. So it
        # is replaced by the first position, which is itself padding only in an empty sequence.
        inputs = [np.where(mask, x, stop_gradient(x)[:, :1]) if x.ndim == 3 else x for x in inputs]
        output = Tracer(call.trace, call.call_forward(inputs, mask if properties.reads_lengths else None))
        return select_values(mask, output, 0).node

    def launch_forward(self, prologues: Sequence[Prologue], epilogue: Epilogue) -> None:
        """Write the output for the inputs `prologues` through `epilogue`. In training, set `layer.saved`."""
        assert epilogue.values is not None
        if epilogue.activation or epilogue.sums is not None:
            y = kernels.allocate_array(epilogue.values.shape, self.layer.dtype)
            self.launch_forward(prologues, Epilogue(y))
            copy_fused(Prologue(y), epilogue)
            return
        call = LayerCall(self.layer, self.layer.training)
        inputs = [call.read_prologue(x) for x in prologues]
        output = self._trace_output(call, inputs, epilogue.values.shape)
        gradients = self._prepare_backward(call, inputs, output) if self.layer.training else []
        call.executor.compute_forward(call.apply_epilogue(output, epilogue).node, epilogue.values, gradients)

    def _prepare_backward(self, call: LayerCall, inputs: list[Tracer], output: Node) -> list[Node]:
        """Trace the gradients that are needed, set `layer.saved`, and return their nodes."""
        layer = self.layer
        trained = {
            node: value for node, value in call.parameters.items() if value.learned and not layer.frozen
        }
        sources = [x.node for x, needs_grad in zip(inputs, layer.needs_grad, strict=True) if needs_grad]
        sources += trained
        dy = call.trace.add_input("dy", output.shape)
        gradients = dict(zip(sources, differentiate_output(call.trace, output, dy, sources), strict=True))
        input_gradients = [gradients.get(x.node) for x in inputs]
        parameter_gradients = {parameter: gradients[node] for node, parameter in trained.items()}
        layer.saved = PendingBackward(call, dy, input_gradients, parameter_gradients)
        return list(gradients.values())

    def launch_backward(self, dy: np.ndarray, epilogues: Sequence[Epilogue | None]) -> None:
        """Fill the parameters' gradients, and write each input's through its entry in `epilogues`, if any."""
        call, output_gradient, input_gradients, parameter_gradients = self.layer.saved
        call.executor.arrays[output_gradient] = dy
        destinations = [(node, parameter.grad) for parameter, node in parameter_gradients.items()]
        sum_rows: list[tuple[Node, np.ndarray]] = []
        for node, epilogue in zip(input_gradients, epilogues, strict=True):
            if epilogue:
                gradient = call.apply_epilogue(node, epilogue)
                destinations.append((gradient.node, epilogue.values))
                if epilogue.sums is not None:
                    sum_rows += zip(call.sum_gradient(gradient, epilogue), epilogue.sums, strict=False)
        totals = call.executor.compute_nodes([node for node, _ in sum_rows], destinations)
        for total, (_, row) in zip(totals, sum_rows, strict=True):
            convert_to_float64(total, row)

    def launch_activation(self, x: Prologue, has_backward: bool) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the activation of `x` and, if `has_backward`, its derivative at each value."""
        call = LayerCall(self.layer, self.layer.training)
        value = call.read_prologue(x)
        outputs = [self._trace_output(call, [value], value.shape)]
        if has_backward:
            outputs += differentiate_output(
                call.trace,
                outputs[0],
                call.trace.broadcast(call.trace.add_constant(1), value.shape),
                [value.node],
            )
        results = call.executor.compute_nodes(outputs)
        return results[0], results[1] if has_backward else None

    def export_onnx(self, graph: Exporter, *names: str) -> str:
        """Add the layer's operators to `graph`, as a layer's `export_onnx` does."""
        from minidl.tracing.onnx_export import OnnxTranslator

        inputs: dict[Any, Any] = dict(enumerate(names))
        inputs |= {parameter: parameter.value for parameter in self.layer.parameters.values()}
        outputs = []
        for batch_size in PROBE_BATCH_SIZES:
            call = LayerCall(self.layer, False)
            tracers = [
                call.add_input(index, (batch_size, *shape))
                for index, shape in enumerate(self.properties.shapes)
            ]
            mask = None
            if graph.lengths and self.properties.reads_lengths:
                inputs[MASK_KEY] = graph.fill_padding(graph.op("Identity", 1.0))
                mask = call.add_input(MASK_KEY, (batch_size, self.properties.shapes[0][0], 1))
            outputs.append(call.call_forward(tracers, mask))
        output = OnnxTranslator(graph.op, inputs, names[0], PROBE_BATCH_SIZES).translate_output(*outputs)
        return graph.fill_padding(output) if graph.lengths and self.properties.needs_padding_guard else output


def prepare_tracing(layer: Layer, shapes: Sequence[Shape], input_needs_grad: bool) -> TracedLayer | None:
    """Trace a set-up `layer`, and derive the properties that it does not declare.

    If it cannot be traced, raise TraceError if it needs a gradient, and otherwise return None.
    """
    is_trained = not layer.frozen and any(parameter.learned for parameter in layer.parameters.values())
    is_builtin = is_builtin_method(layer.forward)
    try:
        properties = TraceProperties(layer, shapes)
    except TraceError as error:
        if is_builtin:
            raise
        layer.trace_error = f"forward cannot be traced: {error}"
        if is_trained or (input_needs_grad and not layer.frozen):
            raise TraceError(f"{layer.trace_error}. {_OWN_BACKWARD_ADVICE}") from error
        return None

    runs_in_numpy = layer.frozen and not (input_needs_grad or is_builtin)
    if properties.is_positionwise:
        layer.stream_limit = layer.stream_limit or math.inf
        if layer.padded_places == "refused" and not (runs_in_numpy and properties.needs_padding_guard):
            layer.padded_places = "ignored"
    if not hasattr(layer, "export_onnx"):
        is_layout_free = properties.is_activation and not properties.needs_padding_guard
        layer.onnx_channels = "either" if is_layout_free else "last"
    if properties.batch_dependence:
        report_warning(
            "batch-dependent-layer",
            f"the output of layer {layer.name!r} for a sample depends on the rest of the batch, even in "
            "inference; axis 0 is the batch, so give each reduction an `axis`",
            properties.batch_dependence.location,
        )
    return TracedLayer(layer, properties, runs_in_numpy)
