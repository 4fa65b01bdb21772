"""Rules for the normalization operators."""

import numpy as np

from minidl.onnx.importing.arithmetic import add_values, multiply_values
from minidl.onnx.importing.draft import DraftLayer, View, is_uniform
from minidl.onnx.importing.layout import apply_layer
from minidl.onnx.importing.operator import Operator, register_rule

_DEFAULT_EPS = 1e-5
MIN_EPS = 1e-30  # stands for 0, which the layers reject


def shorten_float(value: float) -> float:
    """Return the shortest decimal number that is the same float32 as `value`."""
    return float(str(np.float32(value)))


def _get_eps(operator: Operator) -> float:
    return max(shorten_float(operator.get_option("epsilon", _DEFAULT_EPS)), MIN_EPS)


def normalize_axes(x: View, axes: tuple[int, ...], layer_type: str, eps: float) -> View:
    """Return `x` normalized over `axes`, with a scale of 1 and a bias of 0 that later factors merge into."""
    order = [*(axis for axis in range(x.ndim) if axis not in axes), *axes]
    transposed = x.transpose(*order)
    rows = transposed.reshape(*transposed.shape[: -len(axes)], -1)
    source = x.layer
    group_count = x.size // rows.shape[-1]
    if layer_type == "layer_norm" and source.size > source.shape[-1] and _has_channel_groups(rows):
        options = {"groups": group_count, "eps": eps}
        weights = _make_identity_weights("group_norm", source.shape[-1])
        return View(DraftLayer("group_norm", [source], source.shape, options, weights), x.indices)
    result = apply_layer(rows, -1, layer_type, _make_identity_weights(layer_type, rows.shape[-1]), eps=eps)
    return result.reshape(*transposed.shape).transpose(*np.argsort(order).tolist())


def _has_channel_groups(rows: View) -> bool:
    """Return whether each row holds one group of adjacent channels of its layer, at all positions."""
    indices = rows.indices.reshape(-1, rows.shape[-1])
    channels = rows.layer.shape[-1]
    if channels % len(indices) or not rows.is_permutation():
        return False
    groups = indices % channels // (channels // len(indices))
    return bool((groups == groups[:, :1]).all())


def _make_identity_weights(layer_type: str, channels: int) -> dict[str, np.ndarray]:
    weights = {}
    if layer_type != "l2_normalize":
        weights["weight"] = np.ones(channels, np.float32)
    if layer_type in ("layer_norm", "group_norm"):
        weights["bias"] = np.zeros(channels, np.float32)
    return weights


def _scale_and_shift(x: View, operator: Operator, shape: tuple[int, ...] | None = None) -> View:
    """Apply the operator's inputs 1 and 2, reshaped to `shape`, unless they change nothing."""
    for index, neutral_value, combine in ((1, 1, multiply_values), (2, 0, add_values)):
        value = operator.inputs[index] if index < len(operator.inputs) else None
        if isinstance(value, View) or (value is not None and (value != neutral_value).any()):
            x = combine(x, value.reshape(*shape) if shape else value)
    return x


@register_rule("LayerNormalization", "RMSNormalization")
def convert_layer_norm(operator: Operator) -> View:
    x = operator.get_view()
    axes = tuple(range(operator.get_option("axis", -1) % x.ndim, x.ndim))
    layer_type = "rms_norm" if operator.type == "RMSNormalization" else "layer_norm"
    return _scale_and_shift(normalize_axes(x, axes, layer_type, _get_eps(operator)), operator)


@register_rule("InstanceNormalization", "GroupNormalization")
def convert_group_norm(operator: Operator) -> View:
    x = operator.get_view()
    groups = x.reshape(x.shape[0], operator.get_option("num_groups", x.shape[1]), -1)
    normalized = normalize_axes(groups, (2,), "layer_norm", _get_eps(operator))
    scale_count = operator.inputs[1].size  # one for each channel, or for each group in opset 18
    return _scale_and_shift(normalized.reshape(x.shape[0], scale_count, -1), operator, (-1, 1)).reshape(
        *x.shape
    )


@register_rule("LpNormalization")
def convert_l2_norm(operator: Operator) -> View:
    operator.require_option("p", 2)
    return apply_layer(operator.get_view(), operator.get_option("axis", -1), "l2_normalize")


@register_rule("BatchNormalization")
def convert_batch_norm(operator: Operator) -> View:
    operator.require_option("spatial", 1)
    operator.require_option("training_mode", 0)
    names = ("weight", "bias", "running_mean", "running_var")
    weights = {name: operator.get_constant(index) for index, name in enumerate(names, 1)}
    options = {} if _get_eps(operator) == _DEFAULT_EPS else {"eps": _get_eps(operator)}
    return apply_layer(operator.get_view(), 1, "batch_norm", weights, **options)


@register_rule("LRN")
def convert_lrn(operator: Operator) -> View:
    alpha, beta, k = (
        shorten_float(operator.get_option(name, default))
        for name, default in (("alpha", 1e-4), ("beta", 0.75), ("bias", 1))
    )
    size = operator.get_option("size")
    return apply_layer(operator.get_view(), 1, "lrn", size=size, alpha=alpha, beta=beta, k=k)


def find_exported_lrn(operator: Operator) -> View | None:
    """Return the `lrn` layer that minidl exports as x * Conv(x * x) ** -beta, if `operator` ends one.

    As a convolution, the window's weights would be trained, and could make the power's base negative.
    """
    chain = [operator]
    for operator_type, index in (("Pow", 1), ("Reshape", 0), ("Conv", 0), ("Reshape", 0), ("Mul", 0)):
        producer = chain[-1].get_producer(index) if operator.type == "Mul" else None
        if producer is None or producer.type != operator_type:
            return None
        chain.append(producer)
    _, power, _, window_sum, _, square = chain
    x = operator.inputs[0]
    constants = [*window_sum.inputs[1:], power.inputs[1]]
    if len(constants) != 3 or not all(isinstance(c, np.ndarray) and is_uniform(c) for c in constants):
        return None
    size = constants[0].size
    is_across_channels = window_sum.inputs[0].shape[1:3] == (1, x.shape[1])
    has_centered_window = window_sum.get_option("pads") == [(size - 1) // 2, 0, size // 2, 0]
    if any(factor is not x for factor in square.inputs) or not (is_across_channels and has_centered_window):
        return None
    factor, k, exponent = (float(constant.flat[0]) for constant in constants)
    options = {
        "alpha": float(f"{factor * size:.7g}"),
        "beta": shorten_float(-exponent),
        "k": shorten_float(k),
    }
    return apply_layer(x, 1, "lrn", {}, size=size, **options)
