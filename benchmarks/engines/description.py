"""Reads a config as plain data, without minidl, so that the reference implementations stay independent."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

# A config, or one of its layers or sections.
Options = dict[str, Any]
# As `Model.state_dict` returns them: PyTorch's layouts, under minidl's names.
Weights = dict[str, np.ndarray]
# Runs one step on a fixed batch. Returns the loss in training, and the first output value in inference.
Step = Callable[[], float]


def expand_to_pair(value: int | list[int]) -> tuple[int, ...]:
    """Return a (height, width) option that may be written as one integer."""
    if isinstance(value, int):
        return value, value
    return tuple(value)


def get_section(config: Options, key: str) -> Options:
    """Return the `loss` or `optimizer` section as a mapping, also if it is written as a type name."""
    if isinstance(config[key], str):
        return {"type": config[key]}
    return config[key]


def expand_layers(config: Options) -> list[Options]:
    """Return the layers with `name` and `inputs` filled in, and each `act` as a separate layer."""
    layers: list[Options] = []
    unnamed_counts: Counter[str] = Counter()
    output_names: dict[str, str] = {}  # a layer's name -> that of its activation, if it has one
    for layer_config in config["layers"]:
        layer = {key: value for key, value in layer_config.items() if value is not None}
        if "name" not in layer:
            unnamed_counts[layer["type"]] += 1
            layer["name"] = f"{layer['type']}_{unnamed_counts[layer['type']]}"
        layer["inputs"] = [output_names[name] for name in layer.get("inputs", [])]
        if layers and not layer["inputs"]:
            layer["inputs"] = [layers[-1]["name"]]
        layers.append(layer)
        if "act" in layer:
            layers.append({"type": layer["act"], "name": f"{layer['name']}:act", "inputs": [layer["name"]]})
        output_names[layer["name"]] = layers[-1]["name"]
    return layers


def get_image_shape(image_conf: Options) -> tuple[int, ...]:
    """Return (height, width, channels), after the depth if it is a volume's."""
    width = image_conf["img_size"]
    height = image_conf.get("img_size_y") or width
    depths = [image_conf["img_size_z"]] if image_conf.get("img_size_z") else []
    return *depths, height, width, image_conf["channels"]


def get_input_shape(config: Options) -> tuple[int, ...]:
    """Return the shape of one input sample, channels last."""
    data_layer = config["layers"][0]
    if data_layer.get("image_conf"):
        return get_image_shape(data_layer["image_conf"])
    if data_layer.get("signal_conf"):
        return data_layer["signal_conf"]["length"], data_layer["signal_conf"]["channels"]
    if data_layer.get("token_conf"):
        return (data_layer["token_conf"]["length"],)
    return (data_layer["size"],)


def get_vocabulary_size(config: Options) -> int:
    """Return the number of distinct input tokens, or 0 if the input is not tokens."""
    token_conf = config["layers"][0].get("token_conf")
    return token_conf["vocabulary"] if token_conf else 0


def generate_inputs(config: Options, batch_size: int, seed: int = 0) -> np.ndarray:
    """Return a batch of uniform token ids or standard normal float32 values, channels last."""
    rng = np.random.default_rng(seed)
    shape = (batch_size, *get_input_shape(config))
    vocabulary_size = get_vocabulary_size(config)
    if vocabulary_size:
        return rng.integers(vocabulary_size, size=shape)
    return rng.standard_normal(shape, dtype=np.float32)


def generate_targets(config: Options, output_shape: tuple[int, ...], seed: int = 1) -> np.ndarray:
    """Return class indices or regression targets for outputs of `output_shape` (batch, ..., channels)."""
    rng = np.random.default_rng(seed)
    if get_section(config, "loss")["type"] in ("cross_entropy", "sum", "triplet"):
        return rng.integers(output_shape[-1], size=output_shape[:-1])
    if get_section(config, "loss")["type"] == "ctc":  # a label for every fourth position; 0 is the blank
        return rng.integers(1, output_shape[2], size=(output_shape[0], output_shape[1] // 4))
    return rng.standard_normal(output_shape, dtype=np.float32)
