"""Rules for the operators that move, select, join or pad values."""

import math

import numpy as np

from minidl.onnx.importing.arithmetic import apply_formula, format_scalar
from minidl.onnx.importing.draft import DraftLayer, Value, View, make_indices
from minidl.onnx.importing.layout import Layout, get_memory_order, make_sequence
from minidl.onnx.importing.movement import express_gather, express_view
from minidl.onnx.importing.operator import Operator, register_rule
from minidl.utils.shapes import Shape

_FLOAT_ONLY_OPERATORS = ("DepthToSpace", "SpaceToDepth")  # in ONNX Runtime


@register_rule("Identity", "CastLike")
def convert_identity(operator: Operator) -> Value:
    return operator.inputs[0]


@register_rule("Flatten", "Squeeze", "Unsqueeze")
def convert_flatten(operator: Operator) -> View:
    return operator.get_view().reshape(*operator.infer_output_shape())


@register_rule("Reshape")
def convert_reshape(operator: Operator) -> View:
    x = operator.get_view()
    shape = [size or x.shape[axis] for axis, size in enumerate(operator.get_constant(1).tolist())]
    batch_size = operator.state.batch_size
    if batch_size > 1:
        shape = _divide_batch_axis(shape, x.shape, batch_size)
    return x.reshape(*shape)


def _divide_batch_axis(shape: list[int], input_shape: Shape, batch_size: int) -> list[int]:
    """Return a `shape` that may have been computed for `batch_size` samples, for one sample."""
    axes = [axis for axis, size in enumerate(shape) if size > 0 and size % batch_size == 0]
    if -1 in shape:  # the batch is in the inferred axis, unless it is spelled out or nothing else fits
        fits = math.prod(input_shape) % math.prod(shape) == 0
        is_spelled_out = shape[0] == batch_size and input_shape[0] != batch_size
        if fits and not is_spelled_out:
            return shape
    elif math.prod(shape) == math.prod(input_shape):
        return shape
    changed_axes = [axis for axis in axes if tuple(shape[: axis + 1]) != input_shape[: axis + 1]]
    batch_axis = min(changed_axes or axes, key=lambda axis: input_shape[axis : axis + 1] != (1,) and axis > 0)
    return [size // batch_size if axis == batch_axis else size for axis, size in enumerate(shape)]


@register_rule("Expand")
def convert_expand(operator: Operator) -> View:
    x = operator.get_view()
    shape = operator.get_constant(1).tolist()
    if len(shape) == x.ndim and shape[0] == x.shape[0] * operator.state.batch_size:
        shape[0] = x.shape[0]
    shape = np.broadcast_shapes(x.shape, shape)
    make_indices(shape)  # checks the size
    return View(x.layer, np.broadcast_to(x.indices, shape), x.probes)


@register_rule("Transpose", "Slice", "Split", "Tile", "GatherND", "GatherElements", *_FLOAT_ONLY_OPERATORS)
def move_values(operator: Operator) -> list[View]:
    """Run an operator that only copies values on the indices of its input."""
    x = operator.get_view()
    arguments = [operator.get_constant(index) for index in range(1, len(operator.inputs))]

    def run_operator(view: View) -> list[View]:
        indices = view.indices.astype(np.int32)
        if operator.type in _FLOAT_ONLY_OPERATORS:
            indices = indices.view(np.float32)
        outputs = operator.state.evaluator.run_node(operator.node, [indices, *arguments])
        return [View(view.layer, output.view(np.int32)) for output in outputs]

    results = run_operator(x)
    if all(result.size and express_view(result) for result in results):
        return results
    layout = Layout(get_memory_order(x), list(range(x.ndim)))
    layout.kept_axes = [
        axis for axis in layout.order if x.shape[axis] > 1 or results[0].shape[axis:][:1] > (1,)
    ]
    results = run_operator(layout.make_view(layout.make_layer(x), x.shape))
    return [_ensure_regular(result, layout) for result in results]


def _ensure_regular(view: View, layout: Layout) -> View:
    """Return `view`, copied by a layer if its strides are irregular. An empty one only suits Concat."""
    if view.size == 0 or express_view(view):
        return view
    sample = view.transpose(*layout.order).reshape(*layout.get_sample_shape(view.shape))
    return layout.make_view(express_gather(sample), view.shape)


@register_rule("Gather")
def convert_gather(operator: Operator) -> View | list[View]:
    data_layer = operator.state.token_layers.get(operator.node.input[1])
    if data_layer is None:
        operator.get_constant(1)
        return move_values(operator)
    table, tokens = operator.get_constant(0), operator.inputs[1]
    if tokens.size > data_layer.size:  # the placeholder has the graph's fixed batch size
        tokens = tokens.take([0], tokens.shape.index(tokens.size // data_layer.size))
    if table.ndim != 2 or operator.get_option("axis", 0) != 0 or tokens.squeeze().ndim > 1:
        raise ValueError(f"expected a matrix with a row for each token, not the shape {table.shape}")
    vocabulary, size = table.shape
    if data_layer.options["token_conf"].setdefault("vocabulary", vocabulary) != vocabulary:
        raise ValueError("two embeddings of the same tokens must have the same number of rows")
    layer = DraftLayer("embedding", [data_layer], (tokens.size, size), {"size": size}, {"weight": table})
    layer.weight_source = operator.get_initializer_name(0)
    return View(layer, make_indices((*tokens.shape, size)))


@register_rule("Concat")
def convert_concat(operator: Operator) -> View:
    return concatenate_values(operator.inputs, operator.get_option("axis"))


def concatenate_values(values: list[Value], axis: int) -> View:
    """Return the concatenation of `values` along the ONNX `axis`."""
    largest = max((value for value in values if isinstance(value, View)), key=lambda view: view.size)
    axis %= largest.ndim
    one_sample = tuple(slice(None if index == axis else size) for index, size in enumerate(largest.shape))
    values = [value if isinstance(value, View) else value[one_sample] for value in values if value.size]
    if len(values) == 1:
        return largest
    length = sum(value.shape[axis] for value in values)
    shape = (*largest.shape[:axis], length, *largest.shape[axis + 1 :])
    is_single_channel = largest.shape[axis] == largest.layer.shape[-1] == 1
    layout = Layout.from_view(largest, shape, axis if is_single_channel else None)
    sample_shape = layout.get_sample_shape(shape)
    prefix = [value for value in values[:-1] if isinstance(value, np.ndarray)]
    if len(sample_shape) == 2 and axis == layout.kept_axes[0] and len(prefix) == len(values) - 1:
        tokens = np.concatenate(prefix, axis).transpose(layout.order).reshape(-1, sample_shape[1])
        return layout.make_view(_prepend_tokens(layout.make_layer(largest), tokens), shape)
    inputs = layout.make_layers(values)
    if axis == layout.kept_axes[-1]:
        return layout.make_view(DraftLayer("concat", inputs, sample_shape), shape)
    terms = ", ".join(f"{{{index}}}" for index in range(len(inputs)))
    formula = f"concatenate([{terms}], axis={layout.get_formula_axis(axis)})"
    return layout.make_view(DraftLayer("expression", inputs, sample_shape, {"formula": formula}), shape)


def _prepend_tokens(layer: DraftLayer, tokens: np.ndarray) -> DraftLayer:
    """Return the sequence `layer` after the rows of `tokens` (count, channels)."""
    length, channels = make_sequence(layer).shape
    if layer.type == "reshape" and layer.inputs[0].shape[-1] == channels:  # class_token takes an image too
        layer = layer.inputs[0]
    for count, token in enumerate(tokens[::-1], 1):
        layer = DraftLayer("class_token", [layer], (length + count, channels), {}, {"weight": token[None]})
    return layer


@register_rule("Pad")
def convert_pad(operator: Operator) -> View | list[View]:
    if operator.get_option("mode", "constant") != "constant":
        return move_values(operator)
    x = operator.get_view()
    pads = np.zeros((x.ndim, 2), int)
    pads[operator.get_constant(3, slice(None))] = np.reshape(operator.get_option("pads", None, 1), (2, -1)).T
    kept = tuple(slice(max(-start, 0), min(end, 0) or None) for start, end in pads)
    x = View(x.layer, x.indices[kept])
    pads = pads.clip(0)
    padded = pad_with_zeros(x, pads)
    fill_value = np.asarray(operator.get_option("value", 0, 2)).item()
    if fill_value == 0:
        return padded
    is_inside = np.pad(np.ones(np.where(pads.any(1), x.shape, 1)), pads)
    return apply_formula(f"where({{1}} > 0, {{0}}, {format_scalar(fill_value)})", padded, is_inside)


def pad_with_zeros(x: View, pads: np.ndarray, layout: Layout | None = None) -> View:
    """Return `x` with `pads` (axes, 2) zeros before and after each axis."""
    if not pads.any():
        return x
    shape = tuple(map(int, x.shape + pads.sum(1)))
    make_indices(shape)  # checks the size
    layout = layout or Layout.from_view(x, shape)
    *spatial_axes, channel_axis = layout.kept_axes
    if len(spatial_axes) in (1, 2) and not pads[channel_axis].any():
        options = {"padding": pads[spatial_axes].ravel().tolist()}
        layer = layout.make_layer(x).derive_layer("pad", layout.get_sample_shape(shape), **options)
        return layout.make_view(layer, shape)
    for axis, sizes in enumerate(pads):
        before, after = (np.zeros((*x.shape[:axis], size, *x.shape[axis + 1 :])) for size in sizes)
        x = concatenate_values([before, x, after], axis)
    return x
