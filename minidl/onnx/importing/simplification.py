"""Merges draft layers into the layers that a person would write."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from minidl.layers import LAYERS
from minidl.onnx.importing.arithmetic import format_scalar
from minidl.onnx.importing.draft import DraftLayer, list_layers

MAX_MERGED_FORMULA_LENGTH = 160  # a longer formula is harder to read than two layers
_NORMS = ("batch_norm", "layer_norm", "group_norm")
_LINEAR_LAYERS = ("fc", "conv", "conv_transpose")
_IDENTITY_TOLERANCE = 1e-6  # factors whose product is this close to 1 cancel


def simplify_layers(outputs: list[DraftLayer]) -> list[DraftLayer]:
    """Return the layers that `outputs` need, in order. Each output keeps its identity."""
    for merge_pair in (_merge_affine, _merge_identity, _merge_output_projection, _merge_position):
        _merge_pairs(outputs, merge_pair)
    for layer in list_layers(outputs):
        _complete_layer(layer)
    for merge_pair in (_merge_formula, _merge_activation):
        _merge_pairs(outputs, merge_pair)
    return list_layers(outputs)


def _merge_pairs(outputs: list[DraftLayer], merge_pair: Callable[[DraftLayer, DraftLayer], None]) -> None:
    """Call `merge_pair(source, layer)` for each layer and each input that only it reads."""
    layers = list_layers(outputs)
    reader_counts = Counter([*outputs, *(source for layer in layers for source in layer.inputs)])
    for layer in layers:
        for source in list(layer.inputs):
            if reader_counts[source] == 1:
                merge_pair(source, layer)


def _absorb_source(layer: DraftLayer, source: DraftLayer) -> None:
    """Make `layer` a copy of `source`, which has been changed to do the work of both."""
    vars(layer).update(vars(source), name=source.name or layer.name)


def _merge_affine(source: DraftLayer, layer: DraftLayer) -> None:
    """Merge a constant factor and addend into a norm or another affine layer, and an addend into a bias."""
    if layer.type != "affine":
        return
    factor, addend = layer.weights["weight"], layer.weights["bias"]
    weights = source.weights
    if source.type in (*_NORMS, "affine") or (source.type == "rms_norm" and not addend.any()):
        merged = {"weight": weights["weight"] * factor, "bias": weights.get("bias", 0) * factor + addend}
        source.weights = weights | {name: merged[name] for name in merged.keys() & weights.keys()}
    elif source.type in _LINEAR_LAYERS and (factor == 1).all():
        source.weights = weights | {
            "bias": np.zeros(source.shape[-1], np.float32) + addend + weights.get("bias", 0)
        }
    else:
        return
    _absorb_source(layer, source)


def _merge_output_projection(source: DraftLayer, layer: DraftLayer) -> None:
    """Make the `fc` `layer` the output projection of the attention `source`, if that has none yet."""
    lacks_projection = source.type == "attention" and "out_proj.weight" not in source.weights
    if lacks_projection and layer.type == "fc" and layer.shape == source.shape:
        source.weights |= {f"out_proj.{name}": array for name, array in layer.weights.items()}
        layer.name = (layer.name or "").rpartition(".")[0]
        _absorb_source(layer, source)


def _merge_identity(source: DraftLayer, layer: DraftLayer) -> None:
    """Remove `layer` if it multiplies by 1 and adds 0, as a sum divided by its count leaves it."""
    if layer.type != "affine" or layer.weights["weight"].ndim or source.type == "data":
        return
    if abs(layer.weights["weight"] - 1) < _IDENTITY_TOLERANCE and not layer.weights["bias"].any():
        _absorb_source(layer, source)


def _merge_position(source: DraftLayer, layer: DraftLayer) -> None:
    """Merge two `position` layers. One that only fills a padded first position is a class token."""
    if layer.type != "position":
        return
    table = layer.weights["weight"]
    if source.type == "position":
        layer.inputs, layer.weights = source.inputs, {"weight": table + source.weights["weight"]}
    elif source.type == "pad" and source.options["padding"] == [1, 0] and not table[1:].any():
        layer.type, layer.inputs, layer.weights = "class_token", source.inputs, {"weight": table[:1]}


def _complete_layer(layer: DraftLayer) -> None:
    """Give `layer` a real type, and the options and weights that no later operator has supplied."""
    channels = layer.shape[-1]
    if layer.type in _LINEAR_LAYERS and "bias" not in layer.weights:
        layer.options["bias"] = False
    elif layer.type == "attention":
        layer.weights.setdefault("out_proj.weight", np.eye(channels, dtype=np.float32))
        layer.weights.setdefault("out_proj.bias", np.zeros(channels, np.float32))
    elif layer.type == "affine":
        _complete_affine(layer)


def _complete_affine(layer: DraftLayer) -> None:
    """Turn the affine `layer` into a `scale`, or an `expression` whose vectors are parameters."""
    factor, addend = layer.weights["weight"], layer.weights["bias"]
    layer.type, layer.weights = "expression", {}
    formula = "{0}"
    for name, symbol, value, neutral_value in (("weight", "*", factor, 1), ("bias", "+", addend, 0)):
        if value.ndim and ((value != neutral_value).any() or (name == "weight" and not addend.any())):
            layer.weights[name] = value
            layer.options.setdefault("params", {})[name] = neutral_value
            formula += f" {symbol} {name}"
        elif (value != neutral_value).any():
            formula += f" {symbol} {format_scalar(value)}"
    layer.options = {"formula": formula} | layer.options
    if formula == "{0} * weight":
        layer.type, layer.options = "scale", {}
    if layer.weights and layer.inputs[0].type == "data":  # the normalization of the input
        layer.options["frozen"] = True


def _get_formula(layer: DraftLayer) -> str | None:
    """Return the formula of a layer that can be written inside another layer's formula."""
    if layer.type == "reshape":
        return f"reshape({{0}}, {(-1, *layer.shape)})"
    return layer.options["formula"] if layer.type == "expression" and not layer.weights else None


def _merge_formula(source: DraftLayer, layer: DraftLayer) -> None:
    """Substitute the formula of `source` into that of `layer`, if it is read once and the result is short."""
    inner_formula = _get_formula(source)
    if layer.type != "expression" or layer.weights or inner_formula is None:
        return
    outer_formula = layer.options["formula"]
    if outer_formula.count(f"{{{layer.inputs.index(source)}}}") > 1:
        return
    inputs = list(
        dict.fromkeys(x for old in layer.inputs for x in (source.inputs if old is source else [old]))
    )
    inner_formula = inner_formula.format(*(f"{{{inputs.index(x)}}}" for x in source.inputs))
    terms = [f"({inner_formula})" if x is source else f"{{{inputs.index(x)}}}" for x in layer.inputs]
    formula = outer_formula.format(*terms)
    if len(formula) <= MAX_MERGED_FORMULA_LENGTH:
        layer.inputs = inputs
        layer.options = {"formula": formula}


def _merge_activation(source: DraftLayer, layer: DraftLayer) -> None:
    """Make the activation `layer` the `act` of `source`, if it has the default options."""
    is_activation = LAYERS[layer.type].activation and not layer.options
    takes_activation = source.weights or source.type == "addto"
    if is_activation and layer.type != "softmax" and takes_activation and "act" not in source.options:
        source.options = source.options | {"act": layer.type}
        _absorb_source(layer, source)
