"""Makes a backbone of an image network's own config, such as one that `minidl import` wrote."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from minidl import hub
from minidl.config import load_config
from minidl.config.options import to_plain_data
from minidl.diagnostics import report_info
from minidl.errors import UserError
from minidl.hub.tensors import read_tensors
from minidl.network import Graph
from minidl.training.model import Model

_IMAGENET_NORMALIZATION = {"mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375]}
_OUTPUT_TYPES = ("softmax", "sigmoid", "expression", "reshape")  # what may follow a classifier
_MAX_PIXEL = 255
_MAX_NORMALIZED_MAGNITUDE = 20  # normalized pixels are within about 3, and raw ones reach 255


def load_config_backbone(path: str) -> hub.Backbone:
    """Return the network of the config `path`, without its classifier and with a vector as its output."""
    config = load_config(path)
    graph = Graph(config.layers)
    data_layers = [layer for layer in config.layers if layer["type"] == "data"]
    input_shape = graph[data_layers[0]["name"]].shape
    if (
        len(data_layers) > 1
        or len(input_shape) != 3
        or input_shape[-1] not in (1, 3)
        or not config.pretrained
    ):
        raise UserError(
            f"--pretrained {path} must have one input, a gray or color image, and `pretrained` weights"
        )
    layers = _remove_classifier(to_plain_data(config.layers), graph)
    if len(layers) == 1:
        raise UserError(f"--pretrained {path} has no layer before its classifier")
    if len(graph.nodes_by_layer[layers[-1]["name"]].shape) > 1:
        layers.append({"name": "pooled_features", "type": "global_pool", "pool_type": "avg"})
    source = config.pretrained["source"]
    weights_path = Path(config.pretrained.resolve_path(source, "source"))

    preprocessing = {
        key: value for key, value in to_plain_data(config.data or {}).items() if key in ("mean", "std")
    }
    if len(preprocessing) < 2:
        preprocessing = _infer_normalization(layers, weights_path, input_shape)
        report_info(
            "backbone-normalization",
            f"{path} does not say how it expects pixels to be scaled, so data.mean and data.std are "
            f"assumed to be {preprocessing['mean']} and {preprocessing['std']}; "
            "check them against the model's documentation.",
        )
    # The generated config has a data layer of its own name, so the layers that name this one read a copy.
    data_name = layers[0]["name"]
    if any(data_name in layer.get("inputs", []) for layer in layers):
        for layer in layers[1:]:
            if "inputs" in layer:
                layer["inputs"] = ["pixels_copy" if name == data_name else name for name in layer["inputs"]]
        layers.insert(1, {"name": "pixels_copy", "type": "addto"})
    return hub.Backbone(
        config=path,
        blocks={},
        layers=layers,
        pretrained={"source": str(weights_path) if weights_path.exists() else source},
        data=preprocessing | {"interpolation": "bicubic"},
        tokenizer=None,
        fixed_shape=input_shape,
    )


def _remove_classifier(layers: list[dict[str, Any]], graph: Graph) -> list[dict[str, Any]]:
    """Return the `layers` that compute the input of the final `fc`, or the last layer if there is none."""
    sources = {
        layer["name"]: layer.get("inputs") or [previous["name"]]
        for previous, layer in itertools.pairwise(layers)
    }
    types = {layer["name"]: layer["type"] for layer in layers}
    last_name = name = layers[-1]["name"]
    while types[name] in _OUTPUT_TYPES and len(sources[name]) == 1:
        name = sources[name][0]
    if types[name] == "fc" and len(graph.nodes_by_layer[name].shape) == 1:
        last_name = sources[name][0]
    while types[last_name] in ("dropout", "softmax"):
        last_name = sources[last_name][0]
    required_names = {last_name}
    for layer in reversed(layers[1:]):
        if layer["name"] in required_names:
            required_names.update(sources[layer["name"]])
    return [layer for layer in layers if layer["name"] in required_names]


def _infer_normalization(
    layers: list[dict[str, Any]], weights_path: Path, shape: tuple[int, ...]
) -> dict[str, Any]:
    """Return ImageNet's mean and std, or if the first layer normalizes pixels, the range that it expects."""
    if layers[1]["type"] not in ("expression", "scale") or not weights_path.is_file():
        return _IMAGENET_NORMALIZATION if shape[-1] == 3 else {"mean": [0], "std": [_MAX_PIXEL]}
    model = Model(load_config({"layers": layers[:2], "loss": "mse"}))
    tensors = read_tensors(weights_path)
    model.load_state_dict({name: tensors[name] for name in model.state_dict() if name in tensors})
    black, white = model.forward(np.stack([np.zeros(shape), np.full(shape, _MAX_PIXEL)]))
    expects_bytes = max(abs(white).max(), abs(black).max()) < _MAX_NORMALIZED_MAGNITUDE or (
        black.min() < -_MAX_NORMALIZED_MAGNITUDE  # it subtracts a mean in bytes
    )
    return {"mean": [0] * shape[-1], "std": [1 if expects_bytes else _MAX_PIXEL] * shape[-1]}
