"""The TensorFlow engine: one `tf.function` for the whole step, oneDNN or XLA, and fused updates."""

import contextlib
import math
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from .description import (
    Options,
    Step,
    Weights,
    expand_to_pair,
    generate_inputs,
    generate_targets,
    get_section,
)
from .functional_network import (
    Array,
    FunctionalNetwork,
    compute_average_pool_scales,
    get_pool_window,
    get_weight_decay,
)

tf.get_logger().setLevel("ERROR")

# "SAME", "VALID", SEPARATE_PAD, or the explicit [before, after] amounts for each NHWC axis.
Padding = str | list[list[int]]
SEPARATE_PAD = "SEPARATE_PAD"  # tf.pad, followed by a "VALID" convolution


def find_padding_name(
    x: Array, window_size: Sequence[int], stride: Sequence[int], amounts: Sequence[int]
) -> str | None:
    """Return "SAME" or "VALID" if it equals padding `x` by `amounts`; the fastest kernels need one."""
    if not any(amounts):
        return "VALID"
    for extent, size, step, amount in zip(x.shape[1:3], window_size, stride, amounts, strict=True):
        same_output_size = math.ceil(extent / step)
        same_amount = ((same_output_size - 1) * step + size - extent) // 2
        output_size = (extent + 2 * amount - size) // step + 1
        if same_amount != amount or same_output_size != output_size:
            return None
    return "SAME"


def expand_padding(amounts: Sequence[int]) -> list[list[int]]:
    """Return [before, after] for each NHWC axis, given the (height, width) `amounts`."""
    return [[amount, amount] for amount in (0, *amounts, 0)]


def time_convolution(convolve: Callable[..., Array], x: Array, filters: Array, padding: Padding) -> float:
    """Return the minimum seconds of `convolve(x, filters, padding)` with both of its gradients."""

    @tf.function(autograph=False)
    def compute_gradients(*operands: Array) -> list[Array]:
        with tf.GradientTape() as tape:
            tape.watch(operands)
            y = convolve(*operands, padding)
        return tape.gradient(y, operands, y)

    filter_tensor = tf.identity(filters)
    return min(timeit.repeat(lambda: compute_gradients(x, filter_tensor), number=1, repeat=4))


class Network(FunctionalNetwork):
    """`compiled` says whether XLA will compile the network, which changes the fastest formulation."""

    xp = tf
    create_variable = staticmethod(tf.Variable)
    softmax = staticmethod(tf.nn.softmax)
    sigmoid = staticmethod(tf.sigmoid)
    concatenate = staticmethod(tf.concat)
    add_bias = staticmethod(tf.nn.bias_add)

    def __init__(self, config: Options, weights: Weights, compiled: bool) -> None:
        super().__init__(config, weights)
        self.compiled = compiled
        self.fastest_paddings: dict[str, Padding] = {}  # by layer name, timed in the first, eager call

    def scan(self, function: Callable[..., Array], state: Array, inputs: Array, reverse: bool) -> Array:
        """As jax.lax.scan, for a `function` whose output is the first element of its state."""
        if self.compiled:
            states = tf.scan(lambda state, x: function(state, x)[0], inputs, state, reverse=reverse)
            final_index = 0 if reverse else -1
            return [sequence[final_index] for sequence in states], states[0]
        # Unrolled, because without XLA the overhead of a graph loop exceeds the cost of its body.
        time_steps = tf.unstack(inputs)
        if reverse:
            time_steps.reverse()
        outputs = []
        for x in time_steps:
            state, output = function(state, x)
            outputs.append(output)
        if reverse:
            outputs.reverse()
        return state, tf.stack(outputs)

    def apply_conv(self, layer: Options, x: Array) -> Array:
        filters = self.get_filters(layer)
        stride = expand_to_pair(layer.get("stride", 1))
        dilation = expand_to_pair(layer.get("dilation", 1))
        amounts = expand_to_pair(layer.get("padding", 0))
        groups = layer.get("groups", 1)
        is_depthwise = groups > 1 and groups == x.shape[-1] == layer["num_filters"]

        def convolve(x: Array, filters: Array, padding: Any) -> Array:
            if padding == SEPARATE_PAD:
                x = tf.pad(x, expand_padding(amounts))
                padding = "VALID"
            if is_depthwise:
                filters = tf.reshape(filters, (*filters.shape[:2], -1, 1))
                return tf.nn.depthwise_conv2d(x, filters, (1, *stride, 1), padding)
            return tf.nn.conv2d(x, filters, stride, padding, dilations=dilation)

        dilated_size = [(size - 1) * rate + 1 for size, rate in zip(filters.shape[:2], dilation, strict=True)]
        padding_name = find_padding_name(x, dilated_size, stride, amounts)
        if padding_name:
            padding: Padding = padding_name
        elif self.compiled:
            padding = expand_padding(amounts)
        elif groups > 1 and not is_depthwise:
            padding = SEPARATE_PAD  # a grouped convolution with explicit padding has no gradient
        else:
            if layer["name"] not in self.fastest_paddings:
                # Either can be up to twice as fast as the other, depending on the layer and the processor.
                self.fastest_paddings[layer["name"]] = min(
                    [SEPARATE_PAD, expand_padding(amounts)],
                    key=lambda candidate: time_convolution(convolve, x, filters, candidate),
                )
            padding = self.fastest_paddings[layer["name"]]
        return self.add_layer_bias(layer, convolve(x, filters, padding))

    def apply_pool(self, layer: Options, x: Array) -> Array:
        size, stride, amounts = get_pool_window(layer)
        is_max = layer["pool_type"] == "max"
        pool = tf.nn.max_pool2d if is_max else tf.nn.avg_pool2d
        padding_name = find_padding_name(x, size, stride, amounts)
        if padding_name:
            return pool(x, size, stride, padding_name)
        padded = tf.pad(x, expand_padding(amounts), constant_values=-1e30 if is_max else 0.0)
        y = pool(padded, size, stride, "VALID")
        if is_max:
            return y
        return y * (math.prod(size) * compute_average_pool_scales(layer, x.shape[1:3]))

    def apply_global_pool(self, layer: Options, x: Array) -> Array:
        reduce_axes = tf.reduce_max if layer.get("pool_type") == "max" else tf.reduce_mean
        return reduce_axes(x, tuple(range(1, x.ndim - 1)))

    def apply_lrn(self, layer: Options, x: Array) -> Array:
        size = layer.get("size", 5)
        alpha = layer.get("alpha", 1e-4) / size
        return tf.nn.local_response_normalization(
            x, size // 2, layer.get("k", 1), alpha, layer.get("beta", 0.75)
        )

    def apply_bilinear_interp(self, layer: Options, x: Array) -> Array:
        align_corners = layer.get("align_corners", True)
        size = (layer["out_size_y"], layer["out_size_x"])
        return tf.compat.v1.image.resize_bilinear(
            x, size, align_corners, half_pixel_centers=not align_corners
        )

    def apply_batch_norm(self, layer: Options, x: Array) -> Array:
        images = x if x.ndim == 4 else x[:, None, None, :]
        scale, shift = self.get_scale_and_shift(layer)
        y, mean, variance = tf.compat.v1.nn.fused_batch_norm(images, scale, shift, epsilon=1e-5)
        for key, value in (("mean", mean), ("variance", variance)):
            running_value = self.get_running_statistic(f"{layer['name']}.{key}", x.shape[-1])
            running_value.assign_add(0.1 * (value - running_value))
        return y if x.ndim == 4 else tf.reshape(y, x.shape)

    def apply_layer_norm(self, layer: Options, x: Array) -> Array:
        scale, shift = self.get_scale_and_shift(layer)
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        return (x - mean) * tf.math.rsqrt(variance + layer.get("eps", 1e-5)) * scale + shift

    def apply_embedding(self, layer: Options, tokens: Array) -> Array:
        return tf.gather(self.get_parameter(layer, "weight"), tokens)

    def apply_dropout(self, layer: Options, x: Array) -> Array:
        return tf.nn.dropout(x, layer["rate"])

    def apply_relu(self, layer: Options, x: Array) -> Array:
        return tf.nn.relu(x)

    def apply_relu6(self, layer: Options, x: Array) -> Array:
        return tf.nn.relu6(x)

    def apply_leaky_relu(self, layer: Options, x: Array) -> Array:
        return tf.nn.leaky_relu(x, 0.01)

    def apply_gelu(self, layer: Options, x: Array) -> Array:
        return tf.nn.gelu(x)

    def apply_silu(self, layer: Options, x: Array) -> Array:
        return tf.nn.silu(x)


def update_parameter(
    options: Options, step_number: Array, parameter: Array, gradient: Array, moments: list[Array]
) -> None:
    """Apply one SGD, Adam or AdamW update, counted from 1, to `parameter` and its two `moments` in place."""
    learning_rate = options["lr"]
    weight_decay = get_weight_decay(options)
    gradient = tf.convert_to_tensor(gradient)  # an embedding's gradient is sparse, but every row is updated
    if options["type"] == "adamw":
        parameter.assign(parameter * (1 - learning_rate * weight_decay))
    elif weight_decay:
        gradient += weight_decay * parameter
    if options["type"] == "sgd":
        tf.raw_ops.ResourceApplyMomentum(
            var=parameter.handle,
            accum=moments[0].handle,
            lr=learning_rate,
            grad=gradient,
            momentum=options.get("momentum", 0.0),
            use_nesterov=options.get("nesterov", False),
        )
    else:
        tf.raw_ops.ResourceApplyAdam(
            var=parameter.handle,
            m=moments[0].handle,
            v=moments[1].handle,
            beta1_power=0.9**step_number,
            beta2_power=0.999**step_number,
            lr=learning_rate,
            beta1=0.9,
            beta2=0.999,
            epsilon=1e-8,
            grad=gradient,
        )


def create_training_step(
    config: Options, weights: Weights, batch_size: int, thread_count: int, compiled: bool = False
) -> Step:
    with contextlib.suppress(RuntimeError):  # the thread count can be set only before the first operation
        tf.config.threading.set_intra_op_parallelism_threads(thread_count)
    network = Network(config, weights, compiled)
    optimizer_options = get_section(config, "optimizer")
    inputs = tf.constant(generate_inputs(config, batch_size))
    targets = tf.constant(generate_targets(config, tuple(network(inputs).shape)))
    parameters = list(network.parameters.values())
    all_moments = []
    for parameter in parameters:
        all_moments.append([tf.Variable(tf.zeros_like(parameter)), tf.Variable(tf.zeros_like(parameter))])
    step_counter = tf.Variable(0.0)

    @tf.function(autograph=False, jit_compile=compiled)
    def run_step(inputs: Array, targets: Array) -> Array:
        with tf.GradientTape() as tape:
            outputs = network(inputs)
            if get_section(config, "loss")["type"] == "cross_entropy":
                loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(targets, outputs))
            else:
                loss = tf.reduce_mean(tf.math.squared_difference(outputs, targets))
        step_number = tf.identity(step_counter.assign_add(1.0))
        gradients = tape.gradient(loss, parameters)
        for parameter, gradient, moments in zip(parameters, gradients, all_moments, strict=True):
            update_parameter(optimizer_options, step_number, parameter, gradient, moments)
        return loss

    traced_step = run_step.get_concrete_function(inputs, targets)
    return lambda: float(traced_step(inputs, targets))
