"""Rules for elementwise operators and reductions."""

import functools
import math

import numpy as np
import onnx

from minidl.onnx.importing.arithmetic import add_values, apply_formula, format_scalar, multiply_values
from minidl.onnx.importing.draft import DraftLayer, Probe, Value, View, is_uniform
from minidl.onnx.importing.layout import Layout, apply_layer, expand_rank, make_sequence
from minidl.onnx.importing.normalization import find_exported_lrn, normalize_axes, shorten_float
from minidl.onnx.importing.operator import Operator, register_rule
from minidl.onnx.importing.recognition import Match, compute_probes, find_match, get_probes
from minidl.onnx.importing.rotary import detect_rotation

_SAME_NAMES = "Abs Ceil Cos Cosh Erf Exp Floor Log Relu Round Sigmoid Sign Sin Sinh Softplus Sqrt Tan Tanh"
# Names in braces are attributes. A boolean tensor is a layer that outputs 0 or 1.
_FORMULAS = {name: f"{name.lower()}({{0}})" for name in _SAME_NAMES.split()} | {
    "Acos": "arccos({0})",
    "Acosh": "arccosh({0})",
    "Add": "{0} + {1}",
    "And": "{0} * {1}",
    "Asin": "arcsin({0})",
    "Asinh": "arcsinh({0})",
    "Atan": "arctan({0})",
    "Atanh": "arctanh({0})",
    "Celu": "where({0} > 0, {0}, {alpha} * expm1(minimum({0}, 0) / {alpha}))",
    "Div": "{0} / {1}",
    "Elu": "where({0} > 0, {0}, {alpha} * expm1(minimum({0}, 0)))",
    "Equal": "where({0} == {1}, 1, 0)",
    "Gelu": "0.5 * {0} * (1 + erf({0} / sqrt(2)))",
    "Greater": "where({0} > {1}, 1, 0)",
    "GreaterOrEqual": "where({0} >= {1}, 1, 0)",
    "HardSigmoid": "clip({alpha} * {0} + {beta}, 0, 1)",
    "HardSwish": "{0} * clip({0} / 6 + 0.5, 0, 1)",
    "IsInf": "where(abs({0}) == inf, 1, 0)",
    "IsNaN": "where({0} == {0}, 0, 1)",
    "LeakyRelu": "where({0} > 0, {0}, {alpha} * {0})",
    "Less": "where({0} < {1}, 1, 0)",
    "LessOrEqual": "where({0} <= {1}, 1, 0)",
    "Mish": "{0} * tanh(softplus({0}))",
    "Mul": "{0} * {1}",
    "Neg": "-{0}",
    "Not": "1 - {0}",
    "Or": "maximum({0}, {1})",
    "Pow": "{0} ** {1}",
    "PRelu": "where({0} > 0, {0}, {1} * {0})",
    "Reciprocal": "1 / {0}",
    "Selu": "{gamma} * where({0} > 0, {0}, {alpha} * expm1(minimum({0}, 0)))",
    "Shrink": "where(abs({0}) > {lambd}, {0} - sign({0}) * {bias}, 0)",
    "Softsign": "{0} / (1 + abs({0}))",
    "Sub": "{0} - {1}",
    "Swish": "{0} * sigmoid({alpha} * {0})",
    "ThresholdedRelu": "where({0} > {alpha}, {0}, 0)",
    "Where": "where({0} > 0, {1}, {2})",
    "Xor": "abs({0} - {1})",
}
_REDUCTION_FORMULAS = {
    "ReduceL1": "sum(abs({0}), {axes})",
    "ReduceL2": "norm({0}, {axes})",
    "ReduceLogSumExp": "max({0}, {axes}) - max(log_softmax({0}, {axis}), {axes})",
    "ReduceMax": "max({0}, {axes})",
    "ReduceMean": "mean({0}, {axes})",
    "ReduceMin": "min({0}, {axes})",
    "ReduceProd": "prod({0}, {axes})",
    "ReduceSum": "sum({0}, {axes})",
    "ReduceSumSquare": "sum({0} ** 2, {axes})",
}
_GLOBAL_POOLS = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}
_POOL_TYPES = {"ReduceMean": "avg", "ReduceSum": "avg", "ReduceMax": "max"}


@register_rule(*_FORMULAS, "Cast", "Clip", "Max", "Min", "Sum", "Mean")
def convert_elementwise(operator: Operator) -> Value:
    operands = _take_one_sample(operator)
    shape = np.broadcast_shapes(*(value.shape for value in operands if value is not None))
    operands = [
        _collapse_constant(value, bool(operator.get_initializer_name(index)))
        for index, value in enumerate(operands)
    ]
    if operator.type == "Where" and isinstance(operands[0], np.ndarray) and operands[0].size == 1:
        selected = operands[1 if operands[0].item() else 2]
        if isinstance(selected, View) and selected.shape == shape:
            return selected
    if operator.type == "Cast" and _get_cast_kind(operator) not in "biu":
        return operator.get_view()
    probes = compute_probes(operator, operands)
    if match := find_match(probes, shape):
        result = _apply_match(match)
    else:
        result = find_exported_lrn(operator) or _apply_operator(operator, operands)
        if operator.type == "Add":
            detect_rotation(operator, result)
    return View(result.layer, np.broadcast_to(result.indices, shape), probes)


def _get_cast_kind(operator: Operator) -> str:
    return onnx.helper.tensor_dtype_to_np_dtype(operator.get_option("to")).kind


def _take_one_sample(operator: Operator) -> list:
    """Return the inputs. A constant that has a copy for each sample of a fixed batch keeps only the first."""
    shape = np.broadcast_shapes(*(value.shape for value in operator.inputs if isinstance(value, View)))
    operands = []
    for value in operator.inputs:
        is_batch = isinstance(value, np.ndarray) and 0 < value.ndim == len(shape)
        if is_batch and len(value) == shape[0] * operator.state.batch_size:
            value = value[: shape[0]]
        operands.append(value)
    return operands


def _collapse_constant(value: Value | None, is_stored: bool) -> Value | None:
    """Return a uniform constant as a scalar, unless it is a stored tensor of weights."""
    if not isinstance(value, np.ndarray) or (is_stored and value.dtype.kind == "f" and value.size > 1):
        return value
    return np.array(value.flat[0]) if is_uniform(value) else value


def _apply_match(match: Match) -> View:
    """Return the output of the layer that `match` describes, applied to its origin."""
    if match.layer_type == "identity":
        return match.origin
    if match.axes:
        return normalize_axes(match.origin, match.axes, match.layer_type, match.options["eps"])
    return apply_layer(match.origin, None, match.layer_type, **match.options)


def _apply_operator(operator: Operator, operands: list) -> View:
    """Return the result of an operator that is not a known function of one tensor."""
    match operator.type, operands:
        case "Add" | "Sum", _:
            return functools.reduce(add_values, sorted(operands, key=lambda x: isinstance(x, np.ndarray)))
        case "Mean", _:
            return multiply_values(functools.reduce(add_values, operands), np.array(1 / len(operands)))
        case "Mul", [a, b]:
            return multiply_values(a, b)
        case "Sub", [View() as a, np.ndarray() as b]:
            return add_values(a, -b.astype(np.float32))
        case "Div", [View() as a, np.ndarray() as b] if b.dtype.kind == "f" and b.all():
            return multiply_values(a, np.asarray(1 / b))
        case "PRelu", [View() as x, np.ndarray() as slope] if slope.squeeze().ndim == 1:
            axis = int(np.argmax(expand_rank(slope, x.ndim).shape))
            return apply_layer(x, axis, "prelu", {"weight": slope.ravel()})
        case "Clip", [x, *_]:
            low, high = (operator.get_option(*entry) for entry in (("min", None, 1), ("max", None, 2)))
            bounds = ["None" if bound is None else format_scalar(bound) for bound in (low, high)]
            return apply_formula(f"clip({{0}}, {', '.join(bounds)})", x)
    return apply_formula(_get_formula(operator), *operands)


def _get_formula(operator: Operator) -> str:
    """Return the operator's formula, with its attributes filled in and {0}, {1}... as its inputs."""
    variables = [f"{{{index}}}" for index in range(len(operator.inputs))]
    if operator.type in ("Max", "Min"):
        return functools.reduce(lambda a, b: f"{operator.type.lower()}imum({a}, {b})", variables)
    if operator.type == "Cast":
        return "where({0} == 0, 0, 1)" if _get_cast_kind(operator) == "b" else "trunc({0})"
    schema = onnx.defs.get_schema(operator.type, operator.state.evaluator.opset_version)
    attributes = {
        name: format_scalar(operator.get_option(name, attribute.default_value.f))
        for name, attribute in schema.attributes.items()
        if attribute.default_value.type == onnx.AttributeProto.FLOAT
    }
    return _FORMULAS[operator.type].format(*variables, **attributes)


@register_rule(*_REDUCTION_FORMULAS, *_GLOBAL_POOLS)
def convert_reduction(operator: Operator) -> View:
    x = operator.get_view()
    reduction = _GLOBAL_POOLS.get(operator.type, operator.type)
    axes = range(2, x.ndim) if operator.type in _GLOBAL_POOLS else operator.get_option("axes", None, 1)
    if not axes:
        axes = [] if operator.get_option("noop_with_empty_axes") else range(x.ndim)
    axes = tuple(sorted(np.lib.array_utils.normalize_axis_tuple(axes, x.ndim)))
    result = _reduce_axes(x, axes, reduction)
    if not operator.get_option("keepdims", 1):
        return View(result.layer, result.indices.squeeze(axes))
    return View(result.layer, result.indices, _reduce_probes(x, axes, reduction))


def _reduce_axes(x: View, axes: tuple[int, ...], reduction: str) -> View:
    """Return the `reduction` of `x`, with size 1 along `axes`."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    layout = Layout.from_view(x, x.shape)
    reduced_axes = [axis for axis in layout.kept_axes if axis in axes]
    if not reduced_axes:
        if reduction in ("ReduceL1", "ReduceL2", "ReduceSumSquare"):
            return apply_formula("{0} ** 2" if reduction == "ReduceSumSquare" else "abs({0})", x)
        return x
    source = layout.make_layer(x)
    if reduction in _POOL_TYPES and reduced_axes == layout.kept_axes[:-1]:
        source = source if len(source.shape) <= 3 else make_sequence(source)
        layer = DraftLayer("global_pool", [source], source.shape[-1:], {"pool_type": _POOL_TYPES[reduction]})
        result = layout.make_view(layer, shape)
        return multiply_values(result, np.array(x.size / result.size)) if reduction == "ReduceSum" else result
    formula_axes = tuple(map(layout.get_formula_axis, reduced_axes))
    axis = f"axis={formula_axes if len(formula_axes) > 1 else formula_axes[0]}"
    formula = _REDUCTION_FORMULAS[reduction].format("{0}", axis=axis, axes=f"{axis}, keepdims=True")
    layer = DraftLayer("expression", [source], layout.get_sample_shape(shape), {"formula": formula})
    return layout.make_view(layer, shape)


def _reduce_probes(x: View, axes: tuple[int, ...], reduction: str) -> dict[View, Probe]:
    """Return the probes of the reductions that normalizations use. A sum is the mean times the true count."""
    count = math.prod(x.shape[axis] for axis in axes)
    probes = {}
    for origin, probe in get_probes(x).items():
        if origin.shape != x.shape or probe.axes not in ((), axes):
            continue
        with np.errstate(all="ignore"):
            values = probe.values.astype(np.float64)
            mean_square = (values**2).mean(-1, keepdims=True)
            results = {
                "ReduceMean": values.mean(-1, keepdims=True),
                "ReduceSum": values.mean(-1, keepdims=True) * count,
                "ReduceSumSquare": mean_square * count,
                "ReduceL2": np.sqrt(mean_square * count),
            }
            if reduction in results:
                probes[origin] = Probe(results[reduction].astype(np.float32), axes)
    return probes


@register_rule("Softmax", "LogSoftmax")
def convert_softmax(operator: Operator) -> View:
    x = operator.get_view()
    rows = x
    if operator.state.evaluator.opset_version >= 13:
        axis = operator.get_option("axis", -1)
    else:  # all axes from `axis` on are one
        axis = operator.get_option("axis", 1) % x.ndim
        rows = x.reshape(*x.shape[:axis], -1)
    if operator.type == "Softmax":
        return apply_layer(rows, axis, "softmax").reshape(*x.shape)
    return apply_layer(rows, axis, "expression", formula="log_softmax({0}, axis=-1)").reshape(*x.shape)


@register_rule("CumSum")
def convert_cumulative_sum(operator: Operator) -> View:
    operator.require_option("exclusive", 0)
    operator.require_option("reverse", 0)
    axis = operator.get_constant(1).item()
    return apply_layer(operator.get_view(), axis, "expression", formula="cumsum({0}, axis=-1)")


@register_rule("Dropout")
def convert_dropout(operator: Operator) -> View:
    rate = shorten_float(operator.get_option("ratio", 0.5, 1))
    return apply_layer(operator.get_view(), None, "dropout", rate=rate) if rate else operator.get_view()
