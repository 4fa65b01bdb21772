"""Elementwise arithmetic on views and constants, as named layers where possible and otherwise as formulas."""

import numpy as np

from minidl.onnx.importing.draft import DraftLayer, Value, View
from minidl.onnx.importing.layout import (
    Layout,
    apply_layer,
    arrange_rows,
    expand_rank,
    make_sequence,
)
from minidl.onnx.importing.movement import reshape_layer

MIN_MASK_MAGNITUDE = 1e4  # the original BERT masks a logit by adding -10000


def format_scalar(value: object) -> str:
    """Return the shortest text in a formula for a float32 `value`."""
    text = str(np.float32(np.asarray(value).item())).removesuffix(".0")
    return f"({text})" if text.startswith("-") else text


def apply_formula(formula: str, *operands: Value) -> View:
    """Return `formula`, in which {0}, {1}... are `operands`, applied to each value with broadcasting."""
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    variables: dict[int, Value] = {}
    terms = []
    for operand in operands:
        if not isinstance(operand, View) and operand.size == 1:
            terms.append(format_scalar(operand))
        else:
            variables[id(operand)] = _drop_repeats(operand)
            terms.append(f"{{{list(variables).index(id(operand))}}}")
    layout, inputs = _arrange_operands(list(variables.values()), len(shape))
    sample_shape = np.broadcast_shapes(*(layer.shape for layer in inputs))
    layer = DraftLayer("expression", inputs, sample_shape, {"formula": formula.format(*terms)})
    distinct_shape = np.broadcast_shapes((1,) * len(shape), *(value.shape for value in variables.values()))
    return View(layer, np.broadcast_to(layout.make_view(layer, distinct_shape).indices, shape))


def _drop_repeats(value: Value) -> Value:
    """Return `value` with size 1 along the axes that an Expand has repeated."""
    if not isinstance(value, View):
        return value
    indices = value.indices
    for axis in range(indices.ndim):
        line = np.moveaxis(indices, axis, -1)[(0,) * (indices.ndim - 1)]
        if len(line) > 1 and line[0] == line[-1] and (indices == indices.take([0], axis)).all():
            indices = indices.take([0], axis)
    return View(value.layer, indices)


def _arrange_operands(operands: list[Value], rank: int) -> tuple[Layout, list[DraftLayer]]:
    """Return a layer for each operand, in the layout of the largest view."""
    operands = [expand_rank(operand, rank) for operand in operands]
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    largest = max((operand for operand in operands if isinstance(operand, View)), key=lambda view: view.size)
    if any(operand.shape != shape or not isinstance(operand, View) for operand in operands):
        layout = Layout.from_view(largest, shape)
        return layout, layout.make_layers(operands)
    layout, reference = arrange_rows(largest)
    return layout, [
        reference if operand is largest else reshape_layer(layout.make_layer(operand), reference.shape)
        for operand in operands
    ]


def add_values(a: Value, b: Value) -> View:
    """Return a + b, at least one of which is a View."""
    if not isinstance(a, View):
        a, b = b, a
    assert isinstance(a, View)
    if not isinstance(b, View):
        return (
            _apply_affine(a, np.ones_like(b), b) or _add_positions(a, b) or apply_formula("{0} + {1}", a, b)
        )
    result = apply_formula("{0} + {1}", a, b)
    if len(result.layer.inputs) == 2 and len({layer.shape for layer in result.layer.inputs}) == 1:
        result.layer.type, result.layer.options = "addto", {}
    return result


def multiply_values(a: Value, b: Value) -> View:
    """Return a * b, at least one of which is a View."""
    if not isinstance(a, View):
        a, b = b, a
    assert isinstance(a, View)
    if not isinstance(b, View):
        return _apply_affine(a, b, np.zeros_like(b)) or apply_formula("{0} * {1}", a, b)
    result = apply_formula("{0} * {1}", a, b)
    layer = result.layer
    if len(layer.inputs) == 2:
        smaller, larger = sorted(layer.inputs, key=lambda source: source.size)
        if smaller.shape == larger.shape:
            layer.type, layer.options = "multiply", {}
        elif smaller.size == smaller.shape[-1] == larger.shape[-1]:
            layer.type, layer.options = "multiply", {}
            layer.inputs = [larger, reshape_layer(smaller, (smaller.size,))]
    return result


def _apply_affine(x: View, weight: np.ndarray, bias: np.ndarray) -> View | None:
    """Return x * weight + bias, or None unless the constants are scalars or vary along one axis of `x`."""
    shape = np.broadcast_shapes(x.shape, weight.shape)
    if np.prod(shape) != x.size or not (np.isfinite(weight).all() and np.isfinite(bias).all()):
        return None
    x = x.reshape(*shape)
    weights = {"weight": weight.astype(np.float32).squeeze(), "bias": bias.astype(np.float32).squeeze()}
    if weight.size == 1:  # the view is kept, so that attention can find its projections
        return View(DraftLayer("affine", [x.layer], x.layer.shape, {}, weights), x.indices)
    if weights["weight"].ndim > 1:
        return None
    return apply_layer(x, int(np.argmax(expand_rank(weight, x.ndim).shape)), "affine", weights)


def _add_positions(x: View, table: np.ndarray) -> View | None:
    """Return x + table as a `position` layer, or None unless `table` has a vector for each position."""
    if table.ndim > x.ndim or expand_rank(table, x.ndim).shape != x.shape:
        return None
    layout = Layout.from_view(x, x.shape)
    source = make_sequence(layout.make_layer(x))
    weight = table.reshape(x.shape).transpose(layout.order).reshape(source.shape)
    if not (abs(weight) < MIN_MASK_MAGNITUDE).all():
        return None
    return layout.make_view(DraftLayer("position", [source], source.shape, {}, {"weight": weight}), x.shape)
