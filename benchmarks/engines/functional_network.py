"""A config as a function of channels-last arrays: the code that the TensorFlow and JAX engines share."""

from collections.abc import Callable
from functools import partial, reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from .description import Options, Weights, expand_layers, expand_to_pair

# A tensor of either framework, or a nested structure of them.
Array = Any


class FunctionalNetwork:
    """Runs each layer by calling `apply_<type>(layer, *inputs)`, where `layer` holds its options.

    A subclass supplies the primitives below, and the `apply_` methods that depend on the framework.
    """

    xp: Any  # the framework's module, for the functions that both frameworks name as NumPy does
    create_variable: Callable[[np.ndarray], Array]
    softmax: Callable[[Array], Array]
    sigmoid: Callable[[Array], Array]
    concatenate: Callable[[list[Array], int], Array]
    apply_dropout: Callable[[Options, Array], Array]
    scan: Callable[..., tuple[Array, Array]]  # (function, state, inputs, reverse), as jax.lax.scan

    def __init__(self, config: Options, weights: Weights) -> None:
        self.layers = expand_layers(config)
        self.initial_weights = weights
        self.parameters: dict[str, Array] = {}
        self.running_statistics: dict[str, Array] = {}

    def __call__(self, x: Array) -> Array:
        activations = {self.layers[0]["name"]: x}
        for layer in self.layers[1:]:
            inputs = [activations[name] for name in layer["inputs"]]
            x = getattr(self, f"apply_{layer['type']}")(layer, *inputs)
            activations[layer["name"]] = x
        return x

    def get_parameter(
        self, layer: Options, key: str, convert_layout: Callable[[np.ndarray], np.ndarray] = np.asarray
    ) -> Array:
        """Return a parameter, created on first use by applying `convert_layout` to PyTorch's layout."""
        name = f"{layer['name']}.{key}"
        if name not in self.parameters:
            initial_value = convert_layout(self.initial_weights[name])
            self.parameters[name] = self.create_variable(np.ascontiguousarray(initial_value))
        return self.parameters[name]

    def get_running_statistic(self, name: str, channel_count: int) -> Array:
        """Return a running mean or variance of batch norm, created as zeros on first use."""
        if name not in self.running_statistics:
            self.running_statistics[name] = self.create_variable(np.zeros(channel_count, np.float32))
        return self.running_statistics[name]

    def get_filters(self, layer: Options) -> Array:
        """Return a convolution's weights as (height, width, input channels / groups, output channels)."""
        return self.get_parameter(layer, "weight", lambda weight: weight.transpose(2, 3, 1, 0))

    def get_scale_and_shift(self, layer: Options) -> tuple[Array, Array]:
        """Return the affine parameters of a normalization layer."""
        return self.get_parameter(layer, "weight"), self.get_parameter(layer, "bias")

    def add_bias(self, y: Array, bias: Array) -> Array:
        return y + bias

    def add_layer_bias(self, layer: Options, y: Array) -> Array:
        """Add the layer's bias to `y`, unless it has `bias: false`."""
        if not layer.get("bias", True):
            return y
        return self.add_bias(y, self.get_parameter(layer, "bias"))

    def project_channels(self, layer: Options, x: Array, weight_key: str, bias_key: str | None) -> Array:
        """Apply a linear map to the last axis of `x`, as one 2-D matrix multiplication."""
        y = self.xp.reshape(x, (-1, x.shape[-1])) @ self.get_parameter(layer, weight_key, np.transpose)
        if bias_key:
            y = self.add_bias(y, self.get_parameter(layer, bias_key))
        return self.xp.reshape(y, (*x.shape[:-1], -1))

    def apply_fc(self, layer: Options, x: Array) -> Array:
        if not layer.get("flatten", True):
            return self.project_channels(layer, x, "weight", "bias" if layer.get("bias", True) else None)

        def convert_layout(weight: np.ndarray) -> np.ndarray:
            # PyTorch flattens with the channels first.
            output_size = len(weight)
            return weight.reshape(output_size, x.shape[-1], -1).T.reshape(-1, output_size)

        y = self.xp.reshape(x, (x.shape[0], -1)) @ self.get_parameter(layer, "weight", convert_layout)
        return self.add_layer_bias(layer, y)

    def apply_addto(self, layer: Options, *inputs: Array) -> Array:
        return reduce(add, inputs)

    def apply_concat(self, layer: Options, *inputs: Array) -> Array:
        return self.concatenate(list(inputs), -1)

    def apply_tanh(self, layer: Options, x: Array) -> Array:
        return self.xp.tanh(x)

    def apply_position(self, layer: Options, x: Array) -> Array:
        return x + self.get_parameter(layer, "weight")

    def apply_attention(self, layer: Options, x: Array) -> Array:
        xp = self.xp
        batch_size, length, channel_count = x.shape
        head_count = layer["heads"]
        projections = xp.split(self.project_channels(layer, x, "in_proj_weight", "in_proj_bias"), 3, -1)
        query, key, value = (
            xp.transpose(xp.reshape(projection, (batch_size, length, head_count, -1)), (0, 2, 1, 3))
            for projection in projections
        )
        logits = xp.einsum("nhqc,nhkc->nhqk", query * (head_count / channel_count) ** 0.5, key)
        if layer.get("causal"):
            logits += np.triu(np.full((length, length), -1e9, np.float32), 1)
        attention_weights = self.softmax(logits)
        if layer.get("dropout"):
            attention_weights = self.apply_dropout({"rate": layer["dropout"]}, attention_weights)
        context = xp.reshape(xp.transpose(attention_weights @ value, (0, 2, 1, 3)), x.shape)
        return self.project_channels(layer, context, "out_proj.weight", "out_proj.bias")

    def apply_lstm(self, layer: Options, x: Array) -> Array:
        return self.run_recurrence(layer, x, self.run_lstm_cell, state_count=2)

    def apply_gru(self, layer: Options, x: Array) -> Array:
        return self.run_recurrence(layer, x, self.run_gru_cell, state_count=1)

    def run_recurrence(
        self, layer: Options, x: Array, run_cell: Callable[..., Array], state_count: int
    ) -> Array:
        """Scan `run_cell` over `x` (batch, length, channels), projecting all time steps' inputs at once."""
        time_major_inputs = self.xp.transpose(x, (1, 0, 2))
        initial_state = (self.xp.zeros((x.shape[0], layer["size"]), "float32"),) * state_count
        directions = ["l0", "l0_reverse"] if layer.get("bidirectional") else ["l0"]
        outputs = []
        for direction in directions:
            input_gates = self.project_channels(
                layer, time_major_inputs, f"weight_ih_{direction}", f"bias_ih_{direction}"
            )
            weight = self.get_parameter(layer, f"weight_hh_{direction}", np.transpose)
            bias = self.get_parameter(layer, f"bias_hh_{direction}")
            final_state, hidden_states = self.scan(
                partial(run_cell, weight, bias), initial_state, input_gates, reverse=direction != "l0"
            )
            if layer.get("output") == "last":
                outputs.append(final_state[0])
            else:
                outputs.append(self.xp.transpose(hidden_states, (1, 0, 2)))
        return self.concatenate(outputs, -1)

    def run_lstm_cell(self, weight: Array, bias: Array, state: Array, input_gates: Array) -> Array:
        """Return the next (hidden, cell) state and the output, given one time step's projected input."""
        hidden, cell = state
        gates = input_gates + self.add_bias(hidden @ weight, bias)
        input_gate, forget_gate, candidate, output_gate = self.xp.split(gates, 4, -1)
        cell = self.sigmoid(forget_gate) * cell + self.sigmoid(input_gate) * self.xp.tanh(candidate)
        hidden = self.sigmoid(output_gate) * self.xp.tanh(cell)
        return (hidden, cell), hidden

    def run_gru_cell(self, weight: Array, bias: Array, state: Array, input_gates: Array) -> Array:
        """Return the next (hidden,) state and the output, given one time step's projected input."""
        (hidden,) = state
        input_reset, input_update, input_candidate = self.xp.split(input_gates, 3, -1)
        hidden_gates = self.add_bias(hidden @ weight, bias)
        hidden_reset, hidden_update, hidden_candidate = self.xp.split(hidden_gates, 3, -1)
        candidate = self.xp.tanh(
            input_candidate + self.sigmoid(input_reset + hidden_reset) * hidden_candidate
        )
        hidden = candidate + self.sigmoid(input_update + hidden_update) * (hidden - candidate)
        return (hidden,), hidden


class PoolWindow(NamedTuple):
    """The geometry of a `pool` layer. Each field is (height, width)."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]


def get_pool_window(layer: Options) -> PoolWindow:
    return PoolWindow(
        size=expand_to_pair(layer["size"]),
        stride=expand_to_pair(layer.get("stride", layer["size"])),
        padding=expand_to_pair(layer.get("padding", 0)),
    )


def compute_average_pool_scales(layer: Options, spatial_shape: tuple[int, ...]) -> np.ndarray:
    """Return 1 / (each window's pixels that are not padding), as (output height, output width, 1)."""
    counts_by_axis = []
    for extent, size, stride, padding in zip(spatial_shape, *get_pool_window(layer), strict=True):
        starts = np.arange(-padding, extent + padding - size + 1, stride)
        counts_by_axis.append(np.minimum(starts + size, extent) - np.maximum(starts, 0))
    return (1 / np.outer(*counts_by_axis)).astype(np.float32)[..., None]


def get_weight_decay(optimizer_options: Options) -> float:
    """Return the optimizer's `weight_decay`, with PyTorch's default."""
    default = 0.01 if optimizer_options["type"] == "adamw" else 0.0
    return optimizer_options.get("weight_decay", default)
