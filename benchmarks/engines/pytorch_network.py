"""Builds a config as a PyTorch module, which the benchmarks time and the parity tests use as their oracle.

Tensors are indexed (batch, channels, ...), as in PyTorch. NumPy arrays are channels-last, as in minidl.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from .description import (
    Options,
    Weights,
    expand_layers,
    expand_to_pair,
    get_image_shape,
    get_input_shape,
    get_section,
    get_vocabulary_size,
)
from .pytorch_sequences import GRU, LSTM, Attention, Embedding, MaskedModule, PositionEmbedding, SequencePool

Operation = Callable[..., Tensor]


def to_torch(array: np.ndarray) -> Tensor:
    """Return a (batch, channels, ...) view of a channels-last array, which keeps its memory format."""
    return torch.from_numpy(array).movedim(-1, 1)


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Return a channels-last view of a (batch, channels, ...) tensor."""
    return tensor.detach().movedim(1, -1).numpy()


def convert_targets(targets: np.ndarray) -> Tensor:
    """Convert class indices, which have no channel axis, or channels-last regression targets."""
    if targets.dtype.kind == "i":
        return torch.from_numpy(targets)
    return to_torch(targets)


def get_spatial_option(layer: Options, key: str, default: Any, x: Tensor) -> tuple[int, ...]:
    """Return the option `key` with one value for each spatial axis of `x`."""
    value = layer.get(key, default)
    return (value,) * (x.ndim - 2) if isinstance(value, int) else tuple(value)


def build_conv(layer: Options, x: Tensor) -> Operation:
    """Build `conv` or `conv_transpose`."""
    options = {
        "kernel_size": get_spatial_option(layer, "filter_size", None, x),
        "stride": get_spatial_option(layer, "stride", 1, x),
        "dilation": get_spatial_option(layer, "dilation", 1, x),
        "groups": layer.get("groups", 1),
        "bias": layer.get("bias", True),
    }
    if layer.get("padding") == "same":
        options["padding"] = "same"
    else:
        options["padding"] = get_spatial_option(layer, "padding", 0, x)
    class_prefix = "Conv"
    if layer["type"] == "conv_transpose":
        class_prefix = "ConvTranspose"
        options["output_padding"] = get_spatial_option(layer, "output_padding", 0, x)
    module_class = getattr(nn, f"{class_prefix}{x.ndim - 2}d")
    return module_class(x.shape[1], layer["num_filters"], **options)


def build_pool(layer: Options, x: Tensor) -> Operation:
    pool_type = layer.get("pool_type", "max")
    options = {
        "kernel_size": get_spatial_option(layer, "size", None, x),
        "stride": get_spatial_option(layer, "stride", layer["size"], x),
        "padding": get_spatial_option(layer, "padding", 0, x),
        "ceil_mode": layer.get("ceil_mode", False),
    }
    if pool_type == "avg":
        options["count_include_pad"] = False
    return partial(getattr(functional, f"{pool_type}_pool{x.ndim - 2}d"), **options)


def pool_pyramid(pool_type: str, level_count: int, x: Tensor) -> Tensor:
    """Return the spatial pyramid pooling of `x` as (batch, features). One level is global pooling."""
    adaptive_pool = getattr(functional, f"adaptive_{pool_type}_pool{x.ndim - 2}d")
    levels = [adaptive_pool(x, 2**level).flatten(1) for level in range(level_count)]
    return torch.cat(levels, 1) if level_count > 1 else levels[0]


def build_spp(layer: Options, x: Tensor) -> Operation:
    return partial(pool_pyramid, layer.get("pool_type", "max"), layer.get("pyramid_height", 3))


def build_global_pool(layer: Options, x: Tensor) -> Operation:
    pool_type = layer.get("pool_type", "avg")
    if x.ndim == 3:
        return SequencePool(pool_type)
    return partial(pool_pyramid, pool_type, 1)


def build_lrn(layer: Options, x: Tensor) -> Operation:
    size = layer.get("size", 5)
    if size % 2 == 0 and layer.get("convention") != "pytorch":
        raise NotImplementedError(f"lrn: the even size {size} matches PyTorch only with convention: pytorch")
    return nn.LocalResponseNorm(size, layer.get("alpha", 1e-4), layer.get("beta", 0.75), layer.get("k", 1.0))


def build_bilinear(layer: Options, x: Tensor) -> Operation:
    if "scale" in layer:
        size = tuple(int(extent * layer["scale"]) for extent in x.shape[2:])
    else:
        size = expand_to_pair(layer.get("out_size") or [layer["out_size_y"], layer["out_size_x"]])
    if layer.get("mode") == "nearest":
        return partial(functional.interpolate, size=size)
    return partial(
        functional.interpolate, size=size, mode="bilinear", align_corners=layer.get("align_corners", True)
    )


def build_batch_norm(layer: Options, x: Tensor) -> Operation:
    module_class = getattr(nn, f"BatchNorm{max(x.ndim - 2, 1)}d")
    return module_class(x.shape[1], layer.get("eps", 1e-5), layer.get("momentum", 0.1))


def build_pad(layer: Options, x: Tensor) -> Operation:
    amounts = []
    for amount in reversed(get_spatial_option(layer, "padding", None, x)):
        amounts += [amount, amount]
    return partial(functional.pad, pad=amounts)


def build_crop(layer: Options, x: Tensor) -> Operation:
    """Build a center crop."""
    slices = []
    for extent, size in zip(x.shape[2:], get_spatial_option(layer, "size", None, x), strict=True):
        start = (extent - size) // 2
        slices.append(slice(start, start + size))
    return lambda x: x[..., *slices]


def build_maxout(layer: Options, x: Tensor) -> Operation:
    return lambda x: x.unflatten(1, (-1, layer["groups"])).max(2).values


def build_reshape(layer: Options, x: Tensor) -> Operation:
    """Build a reshape that keeps the channels-last order of the values."""
    return lambda x: x.movedim(1, -1).reshape(-1, *layer["shape"]).movedim(-1, 1)


def multiply_inputs(first: Tensor, second: Tensor) -> Tensor:
    """Multiply elementwise, broadcasting a (batch, channels) operand over the spatial axes of the other."""
    while first.ndim < second.ndim:
        first = first.unsqueeze(-1)
    while second.ndim < first.ndim:
        second = second.unsqueeze(-1)
    return first * second


class FlattenedLinear(nn.Linear):
    """A linear layer over all values of a sample."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(1))


class ChannelLinear(nn.Linear):
    """A linear layer over the channels at each position."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class ChannelLayerNorm(nn.LayerNorm):
    """Layer normalization over the channels at each position."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class ChannelRmsNorm(nn.RMSNorm):
    """RMS normalization over the channels at each position."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


def build_linear(layer: Options, x: Tensor) -> Operation:
    if layer.get("flatten", True):
        return FlattenedLinear(math.prod(x.shape[1:]), layer["size"], layer.get("bias", True))
    return ChannelLinear(x.shape[1], layer["size"], layer.get("bias", True))


class DropPath(nn.Dropout):
    """Stochastic depth: dropout of whole samples."""

    def forward(self, x: Tensor) -> Tensor:
        return x * super().forward(x.new_ones(len(x), *[1] * (x.ndim - 1)))


class GaussianSample(nn.Module):
    def forward(self, mean: Tensor, log_variance: Tensor) -> Tensor:
        return mean + (0.5 * log_variance).exp() * torch.randn_like(mean) if self.training else mean


class Expression(nn.Module):
    """A formula whose functions have the same names in PyTorch. It runs as Python, so must be trusted."""

    def __init__(self, layer: Options, x: Tensor) -> None:
        super().__init__()
        for name in layer.get("params", {}):
            self.register_parameter(name, nn.Parameter(torch.zeros(x.shape[1])))
        input_count = len(layer["inputs"])
        names = ["x"] if input_count == 1 else [f"x{index + 1}" for index in range(input_count)]
        names += layer.get("params", {})
        self.function = eval(f"lambda {', '.join(names)}: {layer['formula']}", dict(vars(torch)))

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*(x.movedim(1, -1) for x in inputs), *self.parameters()).movedim(-1, 1)


def build_transpose(layer: Options, x: Tensor) -> Operation:
    axes = [0, *(axis + 1 for axis in layer["axes"])]
    return lambda x: x.movedim(1, -1).permute(axes).movedim(-1, 1)


# By layer type. Each builder takes the layer's options and an example of its first input.
OPERATION_BUILDERS: dict[str, Callable[[Options, Tensor], Operation]] = {
    "conv": build_conv,
    "conv_transpose": build_conv,
    "pool": build_pool,
    "global_pool": build_global_pool,
    "spp": build_spp,
    "lrn": build_lrn,
    "bilinear_interp": build_bilinear,
    "batch_norm": build_batch_norm,
    "layer_norm": lambda layer, x: ChannelLayerNorm(x.shape[1], layer.get("eps", 1e-5)),
    "rms_norm": lambda layer, x: ChannelRmsNorm(x.shape[1], layer.get("eps")),
    "group_norm": lambda layer, x: nn.GroupNorm(layer["groups"], x.shape[1], layer.get("eps", 1e-5)),
    "l2_normalize": lambda layer, x: functional.normalize,
    "expression": Expression,
    "transpose": build_transpose,
    "drop_path": lambda layer, x: DropPath(layer["rate"]),
    "gaussian_sample": lambda layer, x: GaussianSample(),
    "hard_swish": lambda layer, x: functional.hardswish,
    "hard_sigmoid": lambda layer, x: functional.hardsigmoid,
    "fc": build_linear,
    "embedding": lambda layer, x: Embedding(layer["vocabulary_size"], layer["size"]),
    "position": PositionEmbedding,
    "attention": Attention,
    "lstm": LSTM,
    "gru": GRU,
    "addto": lambda layer, x: lambda *inputs: reduce(torch.add, inputs),
    "concat": lambda layer, x: lambda *inputs: torch.cat(inputs, 1),
    "multiply": lambda layer, x: multiply_inputs,
    "maxout": build_maxout,
    "pad": build_pad,
    "crop": build_crop,
    "reshape": build_reshape,
    "dropout": lambda layer, x: nn.Dropout(layer.get("rate", 0.5)),
    "histogram": lambda layer, x: nn.Identity(),
    "prelu": lambda layer, x: nn.PReLU(x.shape[1], layer.get("init", 0.25)),
    "relu": lambda layer, x: functional.relu,
    "leaky_relu": lambda layer, x: nn.LeakyReLU(layer.get("slope", 0.01)),
    "relu6": lambda layer, x: functional.relu6,
    "sigmoid": lambda layer, x: torch.sigmoid,
    "tanh": lambda layer, x: torch.tanh,
    "gelu": lambda layer, x: functional.gelu,
    "silu": lambda layer, x: functional.silu,
    "softmax": lambda layer, x: nn.Softmax(1),
}


def apply_image_conf(layer: Options, x: Tensor) -> Tensor:
    """Reshape a flat input to the image shape that the layer's `image_conf` gives, if it has one."""
    if x.ndim > 2 or "image_conf" not in layer:
        return x
    *spatial_shape, channels = get_image_shape(layer["image_conf"])
    return x.reshape(-1, channels, *spatial_shape)


class Network(nn.Module):
    """The network of a config with one input, whose last layer is its output.

    Any other `outputs` have the loss `mean`, and `forward` leaves their weighted sum in `auxiliary_loss`.
    """

    def __init__(self, config: Options) -> None:
        super().__init__()
        data_layer, *self.layers = expand_layers(config)
        self.input_name = data_layer["name"]
        self.auxiliary_weights = {
            name: output["weight"]
            for name, output in config.get("outputs", {}).items()
            if get_section(output, "loss")["type"] == "mean"
        }
        self.auxiliary_loss: Tensor | None = None
        self.operations: list[Operation] = []
        self.modules_by_layer: dict[str, nn.Module] = {}
        # Running one sample through the layers gives each builder its input shape.
        activations = {self.input_name: to_torch(np.zeros((1, *get_input_shape(config)), np.float32))}
        for layer in self.layers:
            inputs = [apply_image_conf(layer, activations[name]) for name in layer["inputs"]]
            options = layer | {"vocabulary_size": get_vocabulary_size(config)}
            operation = OPERATION_BUILDERS[layer["type"]](options, inputs[0])
            if isinstance(operation, nn.Module):
                self.modules_by_layer[layer["name"]] = operation.eval().requires_grad_(
                    not layer.get("frozen")
                )
            self.operations.append(operation)
            activations[layer["name"]] = operation(*inputs)
        self.registered_modules = nn.ModuleList(self.modules_by_layer.values())
        self.output_shape = to_numpy(activations[self.layers[-1]["name"]]).shape[1:]
        # Keeping an activation after its last use would inflate PyTorch's peak memory.
        self.last_consumers: dict[str, str] = {}
        for layer in self.layers:
            for name in layer["inputs"]:
                self.last_consumers[name] = layer["name"]
        self.train()

    def forward(self, x: Tensor) -> Tensor:
        activations = {self.input_name: x}
        terms = []
        for layer, operation in zip(self.layers, self.operations, strict=True):
            x = operation(*[apply_image_conf(layer, activations[name]) for name in layer["inputs"]])
            activations[layer["name"]] = x
            if layer["name"] in self.auxiliary_weights:
                terms.append(self.auxiliary_weights[layer["name"]] * x.mean())
            for name in layer["inputs"]:
                if self.last_consumers[name] == layer["name"]:
                    activations.pop(name, None)
        if terms:
            self.auxiliary_loss = reduce(torch.add, terms)
        return x

    def train(self, mode: bool = True) -> Network:
        """Set the training mode. Frozen batch norm layers keep using their running statistics."""
        super().train(mode)
        for layer in self.layers:
            if layer.get("frozen") and layer["type"] == "batch_norm":
                self.modules_by_layer[layer["name"]].eval()
        return self

    def set_token_mask(self, token_mask: Tensor | None) -> None:
        """Set the (batch, length) mask, False at padding, for later batches. None means no padding."""
        for module in self.registered_modules:
            if isinstance(module, MaskedModule):
                module.token_mask = token_mask

    def load_weights(self, weights: Weights) -> Network:
        """Copy in `weights`, which must have exactly this network's names and shapes."""
        tensors = self.get_named_tensors()
        expected_shapes = {name: tensor.shape for name, tensor in tensors.items()}
        assert {name: array.shape for name, array in weights.items()} == expected_shapes
        for name, tensor in tensors.items():
            tensor.copy_(torch.from_numpy(weights[name]))
        return self

    def get_named_tensors(self) -> dict[str, Tensor]:
        """Return the parameters and running statistics under minidl's names, without copying them."""
        tensors = {}
        for layer_name, module in self.modules_by_layer.items():
            for key, tensor in module.state_dict().items():
                if key != "num_batches_tracked":
                    tensors[f"{layer_name}.{key}"] = tensor
        return tensors


def build_optimizer(config: Options, network: nn.Module, **extra_options: bool) -> torch.optim.Optimizer:
    """Return the config's optimizer over the trainable parameters of `network`."""
    options = dict(get_section(config, "optimizer"))
    optimizer_classes = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
    optimizer_class = optimizer_classes[options.pop("type")]
    clip_norm = options.pop("clip_norm", None)
    trainable_parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer = optimizer_class(trainable_parameters, **options, **extra_options)

    def clip_gradients(*_: object) -> None:
        nn.utils.clip_grad_norm_(trainable_parameters, clip_norm, foreach=True)

    if clip_norm:
        optimizer.register_step_pre_hook(clip_gradients)
    return optimizer
