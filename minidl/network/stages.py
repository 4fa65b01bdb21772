"""Stages, the units of execution. A stage runs one layer, or several fused layers.

A stage belongs to one plan. Its `forward` and `backward` run once, while that plan is recorded.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from minidl import kernels
from minidl.errors import UserError
from minidl.kernels.fusion import Epilogue, Prologue, create_placeholder
from minidl.kernels.memory import detach_from_arena
from minidl.kernels.recording import record_call
from minidl.network.gradients import GradientAccumulator
from minidl.network.node import Node
from minidl.utils.shapes import Shape


def make_read_only(array: np.ndarray) -> np.ndarray:
    """Return a read-only view of `array` that does not keep its memory reserved in the arena."""
    view = detach_from_arena(array).view()
    view.flags.writeable = False
    return view


class Stage:
    """Reads the values named in `inputs`, and computes the value of the last of its `nodes`."""

    def __init__(self, nodes: list[Node], inputs: list[str]) -> None:
        self.nodes = nodes
        self.inputs = inputs
        self.saved_inputs: list[np.ndarray] = []
        # The plan sets these two before it calls `forward`.
        self.output_shape: Shape = ()  # including the batch axis
        self.needs_grad: tuple[bool, ...] = ()  # for each input

    @property
    def output(self) -> str:
        """The name of the value that it computes."""
        return self.nodes[-1].name

    @property
    def name(self) -> str:
        """Its nodes' names, such as conv1+relu for the nodes conv1 and conv1.relu."""
        names = []
        previous_name = ""
        for node in self.nodes:
            names.append(node.name.removeprefix(f"{previous_name}."))
            previous_name = node.name
        return "+".join(names)

    def forward(self, inputs: list[Prologue], has_backward: bool) -> Prologue:
        """Record the forward pass and return its output. `has_backward` is whether `backward` will follow."""
        raise NotImplementedError

    def prepare_backward(self, gradients: GradientAccumulator) -> None:
        """Register hooks with `gradients`, before any stage's backward pass is recorded."""

    def backward(self, gradients: GradientAccumulator) -> None:
        """Record the backward pass: take the output's gradient from `gradients`, and add the inputs'."""
        raise NotImplementedError

    def release_arrays(self) -> None:
        """Drop all references to the plan's arrays, so that later stages can reuse their memory."""
        self.saved_inputs = []
        for node in self.nodes:
            node.layer.saved = None


class LayerStage(Stage):
    """A single recorded layer. It validates the shapes that the layer returns."""

    def forward(self, inputs: list[Prologue], has_backward: bool) -> Prologue:
        layer = self.nodes[0].layer
        if layer.passthrough:
            return inputs[0]
        arrays = [x.materialize() for x in inputs]
        if layer.keeps_inputs:
            self.saved_inputs = arrays
        else:
            self.saved_inputs = [create_placeholder(array.shape, array.dtype) for array in arrays]
        y = layer.forward(*arrays)
        self.check_shape(y, self.output_shape, "forward's output")
        return Prologue(y)

    def backward(self, gradients: GradientAccumulator) -> None:
        layer = self.nodes[0].layer
        dy = gradients.pop_gradient(self.output)
        input_grads: list[Any] = [dy]
        if not layer.passthrough:
            input_grads = self.validate_gradients(layer.backward(dy, *self.saved_inputs), self.saved_inputs)
        self.accumulate_gradients(input_grads, gradients)

    def accumulate_gradients(self, input_grads: list[Any], gradients: GradientAccumulator) -> None:
        """Add each of `input_grads` to `gradients`, if its input needs one."""
        for name, dx, needs_grad in zip(self.inputs, input_grads, self.needs_grad, strict=True):
            if needs_grad:
                gradients.add_gradient(name, Prologue(dx))

    def validate_gradients(self, result: Any, inputs: list[np.ndarray]) -> list[Any]:
        """Return the `result` of the layer's `backward` as a list with one entry for each of `inputs`."""
        input_grads = list(result) if isinstance(result, tuple | list) else [result]
        if len(input_grads) != len(inputs):
            raise self._make_error(
                f"backward must return {len(inputs)} gradients, one for each input, not {len(input_grads)}"
            )
        for name, dx, x, needs_grad in zip(self.inputs, input_grads, inputs, self.needs_grad, strict=True):
            if needs_grad:
                self.check_shape(dx, x.shape, f"backward's gradient for {name!r}")
        return input_grads

    def check_shape(self, array: Any, expected_shape: Shape, description: str) -> None:
        """Raise UserError, naming `description`, unless `array` is an array of `expected_shape`."""
        if not isinstance(array, np.ndarray) or array.shape != expected_shape:
            actual = f"shape {array.shape}" if isinstance(array, np.ndarray) else type(array).__name__
            raise self._make_error(f"{description} must be an array of shape {expected_shape}, not {actual}")

    def _make_error(self, message: str) -> UserError:
        return UserError(f"layer {self.output!r} ({self.nodes[0].layer.type}): {message}")


class TracedStage(Stage):
    """A layer whose kernels derive from a trace of its `forward`."""

    def forward(self, inputs: list[Prologue], has_backward: bool) -> Prologue:
        layer = self.nodes[0].layer
        self.saved_inputs = [create_placeholder(x.values.shape, layer.dtype) for x in inputs]
        y = kernels.allocate_array(self.output_shape, layer.dtype)
        layer.traced.launch_forward(inputs, Epilogue(y))
        return Prologue(y)

    def backward(self, gradients: GradientAccumulator) -> None:
        dy = gradients.pop_gradient(self.output)
        epilogues: list[Epilogue | None] = []
        repeated_gradients = []  # of a value that is several of the inputs, which one kernel cannot sum
        for name, x, needs_grad in zip(self.inputs, self.saved_inputs, self.needs_grad, strict=True):
            if needs_grad and self.inputs.count(name) > 1:
                dx = kernels.allocate_array(x.shape, x.dtype)
                repeated_gradients.append((name, Prologue(dx)))
                epilogues.append(Epilogue(dx))
            else:
                epilogues.append(gradients.create_epilogue(name, x) if needs_grad else None)
        self.nodes[0].layer.traced.launch_backward(dy, epilogues)
        for name, gradient in repeated_gradients:
            gradients.add_gradient(name, gradient)


class PythonStage(LayerStage):
    """A layer that is not recorded. Its Python code runs at every step, between the recorded kernels."""

    def forward(self, inputs: list[Prologue], has_backward: bool) -> Prologue:
        layer = self.nodes[0].layer
        context = layer.plan_context
        self.saved_inputs = [x.materialize() for x in inputs]
        y = kernels.allocate_array(self.output_shape, layer.dtype)
        input_views = [make_read_only(array) for array in self.saved_inputs]
        output_view = detach_from_arena(y)

        def run_forward() -> None:
            with layer.bind_context(context):
                layer.start_step(context.training)
                result = self._call_method(layer.forward, *input_views)
            self.check_shape(result, output_view.shape, "forward's output")
            output_view[...] = result
            if not has_backward:
                context.saved = None

        record_call(run_forward)
        return Prologue(y)

    def backward(self, gradients: GradientAccumulator) -> None:
        layer = self.nodes[0].layer
        context = layer.plan_context
        dy = gradients.pop_gradient(self.output)
        dy_view = make_read_only(dy)
        input_views = [make_read_only(array) for array in self.saved_inputs]
        input_grads = [kernels.allocate_array(x.shape, x.dtype) for x in input_views]
        grad_views = [detach_from_arena(dx) for dx in input_grads]

        def run_backward() -> None:
            for parameter in layer.parameters.values():
                parameter.grad.fill(0)
            with layer.bind_context(context):
                result = self._call_method(layer.backward, dy_view, *input_views)
            result = self.validate_gradients(result, input_views)
            for grad_view, dx, needs_grad in zip(grad_views, result, self.needs_grad, strict=True):
                if needs_grad:
                    grad_view[...] = dx
            context.saved = None

        record_call(run_backward)
        self.accumulate_gradients(input_grads, gradients)

    def _call_method(self, method: Callable[..., Any], *arrays: np.ndarray) -> Any:
        """Return `method(*arrays)`. An exception gets a note that names the layer."""
        try:
            return method(*arrays)
        except Exception as error:
            error.add_note(f"in the {method.__name__} pass of layer {self.output!r}")
            raise
