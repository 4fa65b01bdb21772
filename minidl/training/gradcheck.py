"""Gradient checking: compares each layer's backward pass with central finite differences, in float64."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from minidl.config import Config
from minidl.layers import LAYERS, Layer, LayerContext
from minidl.layers.shape_inference import infer_output_shape
from minidl.network import Graph, Node, build_graph
from minidl.network.stages import make_read_only
from minidl.network.tokens import PADDING, TokenInput
from minidl.training.losses import Loss
from minidl.training.objective import create_objectives
from minidl.utils.shapes import Arrays, Shape

BATCH_SIZE = 3  # with two samples, batch norm of flat rows has almost no gradient
DIRECTION_COUNT = 2  # random directions for each tensor
RELATIVE_TOLERANCE = 1e-4
# A correct gradient matches at one of these step sizes, and a wrong one at none. The small steps avoid
# crossing a kink, such as ReLU's; the large one exceeds the rounding error of an ill-conditioned layer.
STEP_SIZES = (1e-6, 1e-8, 1e-10, 1e-4)
MIN_GRADIENT_SCALE = 1e-5  # relative to the output gradient; below it, errors are measured absolutely
JITTER = 0.01  # the fraction of noise that is mixed into inputs


class GradientError(AssertionError):
    """A backward pass does not match its forward pass."""


class GradientResult(NamedTuple):
    """The outcome of checking the gradient of one tensor."""

    layer: str
    tensor: str
    error: float
    """The relative error, or NaN if it could not be measured."""
    failure: str = ""
    """Why the check failed, or "" if it passed."""

    def __str__(self) -> str:
        return f"layer {self.layer!r}, {self.tensor}: {self.failure}"


def check_layer(
    layer: Layer | type[Layer] | Mapping[str, Any] | str,
    *inputs: int | Sequence[int] | np.ndarray,
    seed: int = 0,
) -> dict[str, float]:
    """Return the relative error of each input's and parameter's gradient, or raise GradientError.

    `layer` is an instance (which is not modified), a class, a registered type or a config's mapping.
    Each of `inputs` is one sample's shape, for random values, or an array (N, ...), as tokens must be.
    """
    if not inputs:
        raise TypeError("check_layer needs a shape or an array for each of the layer's inputs")
    if isinstance(layer, Mapping | str):
        layer = LAYERS.create(layer)
    instance = layer() if isinstance(layer, type) else copy.deepcopy(layer)
    instance.name = instance.name or getattr(instance, "type", type(instance).__name__)
    instance.dtype = np.dtype(np.float64)
    instance.parameters = {}

    rng = np.random.default_rng(seed)
    batch_size = next((len(array) for array in inputs if isinstance(array, np.ndarray)), BATCH_SIZE)
    arrays = []
    for shape_or_array in inputs:
        if isinstance(shape_or_array, np.ndarray):
            arrays.append(shape_or_array)
        else:
            arrays.append(rng.standard_normal((batch_size, *np.atleast_1d(shape_or_array))))
    if instance.takes_tokens:
        instance.vocabulary = int(arrays[0].max()) + 1
    output_shape = infer_output_shape(instance, [array.shape[1:] for array in arrays], input_needs_grad=True)

    input_names = ["input"] if len(arrays) == 1 else [f"input {index + 1}" for index in range(len(arrays))]
    results = list(_LayerChecker(instance, arrays, output_shape, rng).check_gradients(input_names))
    failures = [str(result) for result in results if result.failure]
    if failures:
        raise GradientError("\n".join(failures))
    return {result.tensor: result.error for result in results}


def check_network(config: Config) -> Iterator[GradientResult]:
    """Check each layer on the activations that random input produces, and then each output's loss."""
    graph = build_graph(config, np.float64, config.train.seed)
    rng = np.random.default_rng(config.train.seed)
    objectives = create_objectives(config, graph)
    logit_names = {
        name: graph.get_logit_node(name, objective.loss.link).name for name, objective in objectives.items()
    }
    activations = {name: _create_random_input(node, graph, rng) for name, node in graph.inputs.items()}
    yield from _check_layers(graph, activations, set(logit_names.values()), rng)

    for name, objective in objectives.items():
        logits = activations.get(logit_names[name])
        # A loss that does not fit its output is reported by `train`; inference does not need it.
        if logits is not None and not objective.config_error:
            role = f"the loss of {name}" if len(objectives) > 1 else "the loss"
            error, failure = _check_loss(objective.loss, logits, rng)
            yield GradientResult(f"{objective.loss.type} ({role})", "input", error, failure)


def _check_layers(
    graph: Graph, activations: Arrays, retained_names: set[str], rng: np.random.Generator
) -> Iterator[GradientResult]:
    """Check the layers in order. `activations` starts with the inputs, and ends with `retained_names`."""
    lengths = {}
    for name, tokens in activations.items():
        if graph[name].token_input:
            lengths[name] = (tokens >= 0).sum(1, dtype=np.int32)
    last_consumers = {name: node for node in graph.live_nodes for name in node.inputs}

    for node in graph.live_nodes:
        if not node.inputs:
            continue
        inputs = [activations[name] for name in node.inputs]
        for name in set(node.inputs) - retained_names:
            if last_consumers[name] is node:
                del activations[name]
        if node.layer.passthrough:
            activations[node.name] = inputs[0]
            continue
        if node.layer.outputs_tokens:
            activations[node.name] = inputs[0][:, : node.shape[0]]
            lengths[node.name] = lengths[node.inputs[0]].clip(max=node.shape[0])
            continue
        checker = _LayerChecker(node.layer, inputs, node.shape, rng, lengths.get(node.padded_by))
        node.layer.plan_context.memory_lengths = lengths.get(node.memory_padded_by)
        yield from checker.check_gradients([f"input {name!r}" for name in node.inputs])
        if checker.output is None:
            return  # the later layers have no input
        activations[node.name] = checker.output


def _create_random_input(node: Node, graph: Graph, rng: np.random.Generator) -> np.ndarray:
    """Return a batch for a data layer. The last token sequence is half padding, if the network allows it."""
    if not node.tensor_spec.vocabulary:
        return rng.standard_normal((BATCH_SIZE, *node.shape))
    tokens = rng.integers(node.tensor_spec.vocabulary, size=(BATCH_SIZE, *node.shape))
    token_nodes = [
        other for other in graph.live_nodes if node.name in other.inputs and other.layer.outputs_tokens
    ]
    if not any(TokenInput(other, graph.live_nodes).unsupported_layer for other in (node, *token_nodes)):
        tokens[-1, (node.shape[0] + 1) // 2 :] = PADDING
    return tokens


def _add_jitter(array: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `array` moved off the ties and kinks of ReLU and padding, but within x >= 0 or |x| <= 1."""
    return np.ascontiguousarray((1 - JITTER) * array.astype(np.float64) + JITTER * rng.random(array.shape))


class _LayerChecker:
    """Checks one set-up float64 `layer` on `inputs` (N, ...). `lengths` (N,) are any sequences' lengths."""

    def __init__(
        self,
        layer: Layer,
        inputs: list[np.ndarray],
        output_shape: Shape,
        rng: np.random.Generator,
        lengths: np.ndarray | None = None,
    ) -> None:
        self._layer = layer
        self._passes = layer.traced or layer
        self._rng = rng
        self._lengths = lengths
        self._output_shape = (len(inputs[0]), *output_shape)
        if layer.takes_tokens:
            self._inputs = [array.astype(np.int32) for array in inputs]
        else:
            self._inputs = [_add_jitter(array, rng) for array in inputs]
        self.output: np.ndarray | None = None
        """The layer's output, once `check_gradients` has found it valid."""
        needs_grad = (not layer.takes_tokens,) * len(inputs)
        layer.plan_context = LayerContext(needs_grad=needs_grad, lengths=lengths)

        parameters = layer.parameters.values()
        self._initial_state = [(state, state.value.copy()) for state in parameters if not state.learned]
        self._trainable = [parameter for parameter in parameters if parameter.learned and not layer.frozen]
        for parameter in self._trainable:
            # A weight of 1 or a bias of 0 would hide a term that the backward pass omits.
            parameter.value[parameter.value == 0] = 0.1
            parameter.value *= rng.uniform(0.5, 1.5, parameter.shape)
            parameter.grad.fill(0)

    def forward(self) -> np.ndarray:
        """Run the forward pass as a pure function: from the same state, with the same random numbers."""
        for state, initial_value in self._initial_state:
            state.value[...] = initial_value
        self._layer.start_step(training=True)
        return np.array(self._passes.forward(*map(make_read_only, self._inputs)))

    def check_gradients(self, input_names: list[str]) -> Iterator[GradientResult]:
        """Yield a result for each floating-point input and each trainable parameter."""
        layer_name = str(self._layer.name)
        output = self.forward()
        failure = self._validate_output(output)
        if failure:
            yield GradientResult(layer_name, "output", np.nan, failure)
            return
        self.output = output

        output_gradient = self._create_output_gradient()
        returned = self._passes.backward(make_read_only(output_gradient), *map(make_read_only, self._inputs))
        gradients = list(returned) if isinstance(returned, tuple | list) else [returned]
        if len(gradients) != len(self._inputs):
            input_count = len(self._inputs)
            failure = f"backward must return {input_count} gradients, one per input, not {len(gradients)}"
            yield GradientResult(layer_name, "inputs", np.nan, failure)
            return

        gradients += [parameter.grad for parameter in self._trainable]
        gradients = [np.array(gradient) for gradient in gradients]  # later passes may overwrite the buffers
        names = input_names + [f"parameter {parameter.name!r}" for parameter in self._trainable]
        arrays = self._inputs + [parameter.value for parameter in self._trainable]
        for name, array, gradient in zip(names, arrays, gradients, strict=True):
            if array.dtype.kind == "f":  # tokens have no gradient
                error, failure = _compare_gradient(self.forward, output_gradient, array, gradient, self._rng)
                yield GradientResult(layer_name, name, error, failure)

    def _create_output_gradient(self) -> np.ndarray:
        """Return a random gradient for the output, which is 0 at padded positions."""
        gradient = self._rng.standard_normal(self._output_shape)
        is_sequence = gradient.shape[1:-1] == self._inputs[0].shape[1:2]
        if self._lengths is not None and is_sequence:
            gradient[np.arange(gradient.shape[1]) >= self._lengths[:, None]] = 0
        return gradient

    def _validate_output(self, output: np.ndarray) -> str:
        """Return why `output` cannot be differentiated numerically, or ""."""
        if output.shape != self._output_shape:
            return f"forward returned the shape {output.shape}, but setup declared {self._output_shape}"
        if output.dtype != np.float64:
            return (
                f"forward returned {output.dtype} for float64 input, too imprecise to check; use self.dtype"
            )
        if not np.isfinite(output).all():
            return "forward returned a NaN or an infinity"
        if not np.array_equal(output, self.forward()):
            return "two forward passes differ; draw from self.rng, and keep mutable state in self.state"
        return ""


def _check_loss(loss: Loss, output: np.ndarray, rng: np.random.Generator) -> tuple[float, str]:
    """Check the gradient of `loss` near `output` (N, ...) on random targets. Return (error, failure)."""
    output = _add_jitter(output, rng)
    targets = loss.prepare_targets(loss.generate_targets(rng, len(output)), len(output))

    def compute_mean_loss() -> np.ndarray:
        total, weight = loss.compute(output, targets, None)
        return np.array(total / (weight or 1))

    gradient = np.zeros(output.shape)
    loss.compute(output, targets, gradient)
    return _compare_gradient(compute_mean_loss, np.ones(()), output, gradient, rng)


def _compare_gradient(
    forward: Callable[[], np.ndarray],
    output_gradient: np.ndarray,
    array: np.ndarray,
    gradient: np.ndarray,
    rng: np.random.Generator,
) -> tuple[float, str]:
    """Compare `gradient` with that of sum(output_gradient * forward()) with respect to `array`.

    `forward` must read `array`, which is perturbed in place. Return the relative error and any failure.
    """
    if gradient.shape != array.shape:
        actual = "None" if gradient.dtype == object else f"the shape {gradient.shape}"
        return np.nan, f"its gradient must have the shape {array.shape}, not {actual}"
    if not np.isfinite(gradient).all():
        return np.nan, "its gradient has a NaN or an infinity"
    # The derivative along a random direction is about as large as the gradient's norm.
    scale = max(float(np.linalg.norm(gradient)), MIN_GRADIENT_SCALE * float(np.linalg.norm(output_gradient)))
    max_error = 0.0
    for _ in range(DIRECTION_COUNT):
        direction = rng.standard_normal(array.shape)
        analytic = float(np.vdot(gradient, direction))
        attempts = []
        for step_size in STEP_SIZES:
            difference = _compute_central_difference(forward, array, step_size * direction)
            numerical = float(np.vdot(difference, output_gradient)) / (2 * step_size)
            error = abs(numerical - analytic) / max(scale, abs(numerical))
            attempts.append((error if np.isfinite(error) else np.inf, numerical))
            if error < RELATIVE_TOLERANCE:
                break
        error, numerical = min(attempts)
        if error >= RELATIVE_TOLERANCE:
            return error, f"analytic gradient {analytic:.6g}, numerical gradient {numerical:.6g}"
        max_error = max(max_error, error)
    return max_error, ""


def _compute_central_difference(
    forward: Callable[[], np.ndarray], array: np.ndarray, step: np.ndarray
) -> np.ndarray:
    """Return forward() at `array + step` minus forward() at `array - step`, and restore `array`."""
    original = array.copy()
    array[...] = original + step
    upper_output = forward()
    array[...] = original - step
    lower_output = forward()
    array[...] = original
    return upper_output - lower_output
