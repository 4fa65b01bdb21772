"""Recognizes softmax(q @ k) @ v over linear projections as an `attention` layer."""

import math
from typing import Any, NamedTuple

import numpy as np

from minidl.onnx.importing.arithmetic import MIN_MASK_MAGNITUDE, add_values, multiply_values
from minidl.onnx.importing.draft import DraftLayer, View, is_uniform, make_indices
from minidl.onnx.importing.layout import apply_layer, make_sequence
from minidl.onnx.importing.operator import Operator, register_rule
from minidl.onnx.importing.products import multiply_matrices
from minidl.utils.shapes import Arrays

_MASKED_LOGIT = np.float32(-1e30)
_TRANSPARENT_OPERATORS = ("Identity", "Cast", "Dropout", "Reshape")


class Projection(NamedTuple):
    """The queries, keys or values of each head, as a linear function of the sequence `source`."""

    source: DraftLayer
    weight: np.ndarray
    """(heads, head size, channels)"""
    bias: np.ndarray
    """(heads, head size)"""
    repeat_count: int
    """The number of adjacent heads that are the same, in grouped-query attention."""
    rotary_base: float | None


class Logits(NamedTuple):
    """`queries` @ `keys`.T * `scale` + `mask`, where both are (..., heads, length, head size)."""

    queries: View
    keys: View
    scale: float
    mask: np.ndarray


@register_rule("MatMul")
def convert_matmul(operator: Operator) -> View:
    a, b = operator.inputs
    logits = _trace_logits(operator) if isinstance(a, View) and isinstance(b, View) else None
    if logits and (result := _make_attention(logits, b)):
        return result
    return multiply_matrices(a, b, operator.get_initializer_name(0) or operator.get_initializer_name(1))


def _get_data_input(operator: Operator) -> int | None:
    """Return the index of the operator's only view, ignoring a condition that tests for NaN."""
    indices = [index for index, value in enumerate(operator.inputs) if isinstance(value, View)]
    condition = operator.get_producer(0) if operator.type == "Where" else None
    if condition and condition.type == "IsNaN":
        indices.remove(0)
    return indices[0] if len(indices) == 1 else None


def _trace_logits(product: Operator) -> Logits | None:
    """Return the logits whose softmax is the first factor of `product`, if they have that form."""
    operator = product.get_producer(0)
    while operator and operator.type in (*_TRANSPARENT_OPERATORS, "Where"):
        index = _get_data_input(operator)
        if index is None or (operator.type == "Where" and not isinstance(operator.inputs[0], View)):
            return None
        operator = operator.get_producer(index)
    if operator is None or operator.type != "Softmax":
        return None
    shape = operator.get_view().shape
    default_axis = -1 if operator.state.evaluator.opset_version >= 13 else 1
    if operator.get_option("axis", default_axis) % len(shape) != len(shape) - 1:
        return None
    scale, mask = 1.0, np.zeros((), np.float32)
    operator = operator.get_producer(0)
    while operator and operator.type != "MatMul":
        index = _get_data_input(operator)
        step = None if index is None else _get_affine_step(operator, index)
        if index is None or step is None or operator.inputs[index].shape[-2:] != shape[-2:]:
            return None
        scale, mask = scale * step[0], mask + step[1] * np.float32(scale)
        operator = operator.get_producer(index)
    if operator is None or not all(isinstance(value, View) for value in operator.inputs):
        return None
    return Logits(operator.get_view(0), operator.get_view(1).swapaxes(-1, -2), scale, mask)


def _get_affine_step(operator: Operator, index: int) -> tuple[float, np.ndarray] | None:
    """Return the factor and the addend that `operator` applies to its input `index`, if it is affine."""
    zero = np.zeros((), np.float32)
    if operator.type in _TRANSPARENT_OPERATORS:
        return 1.0, zero
    if operator.type == "Where" and isinstance(operator.inputs[0], np.ndarray):
        is_kept = operator.inputs[0] == (index == 1)
        is_mask = (operator.inputs[3 - index] <= -MIN_MASK_MAGNITUDE).all()
        return (1.0, np.where(is_kept, zero, _MASKED_LOGIT)) if is_mask or is_kept.all() else None
    if operator.type not in ("Add", "Sub", "Mul", "Div") or (index and operator.type in ("Sub", "Div")):
        return None
    constant = operator.inputs[1 - index]
    if operator.type in ("Add", "Sub"):
        return 1.0, (constant if operator.type == "Add" else -constant).clip(_MASKED_LOGIT)
    if not is_uniform(constant):
        return None
    return float(constant.flat[0]) ** (1 if operator.type == "Mul" else -1), zero


def _find_projection(heads: View) -> Projection | None:
    """Return the `fc` and the constant factors and addends that compute `heads` (..., length, head size)."""
    indices = heads.indices.reshape(-1, *heads.shape[-2:])
    layer, rotary_base = heads.layer, None
    scale: Any = np.float32(1)
    while layer.type == "affine" and not layer.weights["weight"].ndim and not layer.weights["bias"]:
        layer, scale = layer.inputs[0], scale * layer.weights["weight"]
    if layer.rotation:
        unrotated, rotary_base = layer.rotation
        layer, indices = unrotated.layer, unrotated.indices[indices]
    rows, columns = np.divmod(indices, layer.shape[-1])
    length = heads.shape[-2]
    if layer.size != length * layer.shape[-1] or (columns != columns[:, :1]).any():
        return None
    factor, bias = np.full(layer.shape[-1], scale), np.zeros(layer.shape[-1], np.float32)
    while layer.type in ("affine", "reshape") and layer.inputs[0].shape[-1] == len(bias):
        bias = bias + factor * layer.weights.get("bias", 0)
        factor = factor * layer.weights.get("weight", 1)
        layer = layer.inputs[0]
    if layer.type != "fc" or len(layer.shape) == 1 or (rows != np.arange(length)[:, None]).any():
        return None
    weight = factor[:, None] * layer.weights["weight"]
    head_columns = columns[:, 0]
    repeat_count = int((head_columns == head_columns[0]).all(1).sum())
    return Projection(
        make_sequence(layer.inputs[0]), weight[head_columns], bias[head_columns], repeat_count, rotary_base
    )


def _make_attention(logits: Logits, values: View) -> View | None:
    """Return the layer for softmax(logits) @ values, or None if the layer cannot express it.

    Its output projection is the identity, into which the `fc` that follows is merged later.
    """
    query, key, value = map(_find_projection, (logits.queries, logits.keys, values))
    if not (query and key and value) or key.source is not value.source or value.rotary_base:
        return None
    head_count, head_size, channels = query.weight.shape
    length = logits.queries.shape[-2]
    inputs = list(dict.fromkeys([query.source, key.source]))
    options = _get_mask_options(logits.mask, length if len(inputs) == 1 else 0)
    have_equal_heads = query.bias.shape == key.bias.shape == value.bias.shape
    if options is None or not have_equal_heads or head_count * head_size != channels:
        return None
    if query.rotary_base != key.rotary_base or key.repeat_count != value.repeat_count:
        return None
    if key.repeat_count > 1:
        options["kv_heads"] = head_count // key.repeat_count
    if key.rotary_base:
        options |= {"rotary": True, "rotary_base": key.rotary_base}

    query_factor = np.float32(logits.scale * math.sqrt(head_size))  # the layer divides by sqrt(head size)
    distinct = slice(None, None, key.repeat_count)
    matrices = [
        heads.reshape(-1, heads.shape[-1])
        for heads in (query.weight * query_factor, key.weight[distinct], value.weight[distinct])
    ]
    weights: Arrays = dict(zip(("q_proj_weight", "k_proj_weight", "v_proj_weight"), matrices, strict=True))
    if key.source.shape[-1] == channels:
        weights = {"in_proj_weight": np.vstack(matrices)}
    biases = (query.bias * query_factor, key.bias[distinct], value.bias[distinct])
    weights["in_proj_bias"] = np.concatenate(list(biases)).ravel()
    layer = DraftLayer("attention", inputs, query.source.shape, {"heads": head_count, **options}, weights)
    shape = (*values.shape[:-2], length, head_size)
    return View(layer, make_indices((length, head_count, head_size)).swapaxes(0, 1).reshape(shape))


def _get_mask_options(mask: np.ndarray, length: int) -> dict[str, Any] | None:
    """Return the layer's options for an additive `mask`, or None unless it is empty or causal."""
    if not mask.any():
        return {}
    if mask.shape[-2:] != (length, length):
        return None
    is_visible = np.tri(length, dtype=bool)
    return {"causal": True} if np.where(is_visible, mask == 0, mask <= -MIN_MASK_MAGNITUDE).all() else None


@register_rule("Attention")
def convert_attention(operator: Operator) -> View:
    operator.require_option("softcap", 0)
    if any(value is not None for value in operator.inputs[4:]):
        raise ValueError("a KV cache is not supported; export the model without one")
    queries, keys, values = map(operator.get_view, range(3))
    is_flat = queries.ndim == 3
    if is_flat:
        queries, keys, values = (
            view.reshape(*view.shape[:2], operator.get_option(name), -1).swapaxes(1, 2)
            for view, name in ((queries, "q_num_heads"), (keys, "kv_num_heads"), (values, "kv_num_heads"))
        )
    group_size = queries.shape[1] // keys.shape[1]
    keys, values = (View(view.layer, view.indices.repeat(group_size, 1)) for view in (keys, values))
    mask = operator.get_constant(3, np.zeros((), np.float32))
    mask = np.where(mask, 0, _MASKED_LOGIT) if mask.dtype == bool else mask.clip(_MASKED_LOGIT)
    mask = mask[:1] if mask.ndim == 4 else mask
    if operator.get_option("is_causal"):
        mask = np.where(np.tri(queries.shape[2], keys.shape[2], dtype=bool), mask, _MASKED_LOGIT)
    scale = operator.get_option("scale", queries.shape[-1] ** -0.5)
    result = _make_attention(Logits(queries, keys, scale, mask), values)
    if result is None:
        logits = multiply_values(multiply_matrices(queries, keys.swapaxes(2, 3)), np.array(scale))
        result = multiply_matrices(apply_layer(add_values(logits, mask), -1, "softmax"), values)
    return result.swapaxes(1, 2).reshape(1, queries.shape[2], -1) if is_flat else result
