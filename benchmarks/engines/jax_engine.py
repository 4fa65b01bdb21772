"""The JAX engine: one `jit` for the whole step, with its state donated."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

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


class Network(FunctionalNetwork):
    xp = jnp
    create_variable = staticmethod(jnp.array)
    softmax = staticmethod(jax.nn.softmax)
    sigmoid = staticmethod(jax.nn.sigmoid)
    concatenate = staticmethod(jnp.concatenate)
    scan = staticmethod(lax.scan)
    dropout_key: Array

    def apply_conv(self, layer: Options, x: Array) -> Array:
        y = lax.conv_general_dilated(
            x,
            self.get_filters(layer),
            expand_to_pair(layer.get("stride", 1)),
            [(amount, amount) for amount in expand_to_pair(layer.get("padding", 0))],
            rhs_dilation=expand_to_pair(layer.get("dilation", 1)),
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=layer.get("groups", 1),
        )
        return self.add_layer_bias(layer, y)

    def apply_pool(self, layer: Options, x: Array) -> Array:
        window = get_pool_window(layer)
        size = (1, *window.size, 1)
        stride = (1, *window.stride, 1)
        padding = [(amount, amount) for amount in (0, *window.padding, 0)]
        if layer["pool_type"] == "max":
            return lax.reduce_window(x, -jnp.inf, lax.max, size, stride, padding)
        sums = lax.reduce_window(x, 0.0, lax.add, size, stride, padding)
        return sums * compute_average_pool_scales(layer, x.shape[1:3])

    def apply_global_pool(self, layer: Options, x: Array) -> Array:
        spatial_axes = tuple(range(1, x.ndim - 1))
        return x.max(spatial_axes) if layer.get("pool_type") == "max" else x.mean(spatial_axes)

    def apply_lrn(self, layer: Options, x: Array) -> Array:
        size = layer.get("size", 5)
        sums = lax.reduce_window(x * x, 0.0, lax.add, (1, 1, 1, size), (1, 1, 1, 1), "SAME")
        return x * (layer.get("k", 1) + layer.get("alpha", 1e-4) / size * sums) ** -layer.get("beta", 0.75)

    def apply_bilinear_interp(self, layer: Options, x: Array) -> Array:
        shape = (len(x), layer["out_size_y"], layer["out_size_x"], x.shape[-1])
        if not layer.get("align_corners", True):
            return jax.image.resize(x, shape, "bilinear", antialias=False)
        scale = (jnp.array(shape[1:3]) - 1) / (jnp.array(x.shape[1:3]) - 1)
        return jax.image.scale_and_translate(x, shape, (1, 2), scale, (1 - scale) / 2, "bilinear", False)

    def apply_batch_norm(self, layer: Options, x: Array) -> Array:
        axes = tuple(range(x.ndim - 1))
        mean = x.mean(axes)
        variance = x.var(axes)
        for key, value in (("mean", mean), ("variance", variance)):
            name = f"{layer['name']}.{key}"
            self.running_statistics[name] = 0.9 * self.get_running_statistic(name, x.shape[-1]) + 0.1 * value
        scale, shift = self.get_scale_and_shift(layer)
        return (x - mean) * (scale * lax.rsqrt(variance + 1e-5)) + shift

    def apply_layer_norm(self, layer: Options, x: Array) -> Array:
        scale, shift = self.get_scale_and_shift(layer)
        return jax.nn.standardize(x, epsilon=layer.get("eps", 1e-5)) * scale + shift

    def apply_embedding(self, layer: Options, tokens: Array) -> Array:
        return self.get_parameter(layer, "weight")[tokens]

    def apply_dropout(self, layer: Options, x: Array) -> Array:
        keep_probability = 1 - layer["rate"]
        keep_mask = jax.random.bernoulli(self.dropout_key, keep_probability, x.shape)
        return jnp.where(keep_mask, x / keep_probability, 0)

    def apply_relu(self, layer: Options, x: Array) -> Array:
        return jax.nn.relu(x)

    def apply_relu6(self, layer: Options, x: Array) -> Array:
        return jax.nn.relu6(x)

    def apply_leaky_relu(self, layer: Options, x: Array) -> Array:
        return jax.nn.leaky_relu(x)

    def apply_gelu(self, layer: Options, x: Array) -> Array:
        return jax.nn.gelu(x, approximate=False)

    def apply_silu(self, layer: Options, x: Array) -> Array:
        return jax.nn.silu(x)


def update_parameter(
    options: Options, step_number: Array, parameter: Array, gradient: Array, moments: Array
) -> tuple[Array, Array]:
    """Return `parameter` and its two `moments` after one SGD, Adam or AdamW update, counted from 1."""
    learning_rate = options["lr"]
    weight_decay = get_weight_decay(options)
    first_moment, second_moment = moments
    if options["type"] == "adamw":
        parameter = parameter * (1 - learning_rate * weight_decay)
    elif weight_decay:
        gradient = gradient + weight_decay * parameter
    if options["type"] == "sgd":
        momentum = options.get("momentum", 0.0)
        first_moment = momentum * first_moment + gradient
        direction = gradient + momentum * first_moment if options.get("nesterov") else first_moment
    else:
        first_moment = 0.9 * first_moment + 0.1 * gradient
        second_moment = 0.999 * second_moment + 0.001 * gradient * gradient
        denominator = jnp.sqrt(second_moment / (1 - 0.999**step_number)) + 1e-8
        direction = first_moment / (1 - 0.9**step_number) / denominator
    return parameter - learning_rate * direction, (first_moment, second_moment)


def create_training_step(config: Options, weights: Weights, batch_size: int, thread_count: int) -> Step:
    """`thread_count` is unused: JAX takes its thread count from the process's CPU affinity."""
    network = Network(config, weights)
    optimizer_options = get_section(config, "optimizer")
    inputs = jnp.array(generate_inputs(config, batch_size))

    @jax.jit
    def initialize_network(inputs: Array) -> Array:
        network.dropout_key = jax.random.key(0)
        return network(inputs).shape, network.parameters, network.running_statistics

    output_shape, parameters, statistics = initialize_network(inputs)
    targets = jnp.array(generate_targets(config, tuple(map(int, output_shape))))

    def compute_loss(parameters: Array, statistics: Array, inputs: Array, targets: Array) -> Array:
        network.parameters = parameters
        network.running_statistics = dict(statistics)
        outputs = network(inputs)
        if get_section(config, "loss")["type"] == "cross_entropy":
            loss = -jnp.take_along_axis(jax.nn.log_softmax(outputs), targets[..., None], -1).mean()
        else:
            loss = jnp.square(outputs - targets).mean()
        return loss, network.running_statistics

    @partial(jax.jit, donate_argnums=0)
    def update_state(state: Array, inputs: Array, targets: Array) -> Array:
        parameters, moments, statistics, step_number = state
        network.dropout_key = jax.random.key(step_number)
        compute_gradients = jax.value_and_grad(compute_loss, has_aux=True)
        (loss, statistics), gradients = compute_gradients(parameters, statistics, inputs, targets)
        for name, gradient in gradients.items():
            parameters[name], moments[name] = update_parameter(
                optimizer_options, step_number, parameters[name], gradient, moments[name]
            )
        return (parameters, moments, statistics, step_number + 1), loss

    moments = {name: (jnp.zeros_like(value), jnp.zeros_like(value)) for name, value in parameters.items()}
    state = (parameters, moments, statistics, jnp.int32(1))

    def run_step() -> float:
        nonlocal state
        state, loss = jax.block_until_ready(update_state(state, inputs, targets))
        return float(loss)

    return run_step
