"""Rules for convolution, pooling and resizing."""

import itertools
from typing import Any

import numpy as np

from minidl.layers.windows import create_window
from minidl.onnx.importing.draft import DraftLayer, View
from minidl.onnx.importing.layout import Layout
from minidl.onnx.importing.operator import Operator, register_rule
from minidl.onnx.importing.products import multiply_by_matrix
from minidl.onnx.importing.shaping import pad_with_zeros
from minidl.utils.shapes import Shape

_MATRIX_TOLERANCE = 1e-3  # of an interpolation weight, whose position ONNX Runtime computes in float32


def _format_options(**options: tuple[Any, Any]) -> dict[str, Any]:
    """Return the options, given as (value for each axis, default), that differ from their defaults."""
    formatted = {}
    for name, (values, default) in options.items():
        values = np.ravel(values).tolist()
        if set(values) != {default}:
            formatted[name] = values[0] if len(set(values)) == 1 else values
    return formatted


class Window:
    """The attributes of a sliding window over the `operator`'s input, each an array by spatial axis."""

    def __init__(self, operator: Operator, size: Any) -> None:
        self.input_size = np.array(operator.get_view().shape[2:])
        self.output_shape = operator.infer_output_shape()
        self.output_size = np.array(self.output_shape[2:])
        self.layout = Layout.from_channels_first(operator.get_view().shape)
        rank = len(self.input_size)
        self.size = np.array(size)
        self.stride = np.array(operator.get_option("strides", [1] * rank))
        self.dilation = np.array(operator.get_option("dilations", [1] * rank))
        self.span = (self.size - 1) * self.dilation + 1
        self.pads = np.reshape(operator.get_option("pads", [0] * 2 * rank), (2, rank)).T
        self.auto_pad = operator.get_option("auto_pad", "NOTSET")
        if self.auto_pad.startswith("SAME"):
            self.pads = self.split_padding(self.get_same_padding(), self.auto_pad == "SAME_UPPER")

    def get_same_padding(self) -> np.ndarray:
        """Return the total padding that gives ceil(input / stride) outputs."""
        return ((self.input_size - 1) // self.stride * self.stride + self.span - self.input_size).clip(0)

    def split_padding(self, total: np.ndarray, has_extra_last: bool = True) -> np.ndarray:
        """Return the padding (axes, 2) before and after each axis."""
        pads = np.stack([total // 2, total - total // 2], 1)
        return pads if has_extra_last else pads[:, ::-1]

    def pad_input(self, x: View) -> DraftLayer:
        """Return a layer that outputs `x` with the padding."""
        return self.layout.make_layer(pad_with_zeros(x, np.pad(self.pads, ((2, 0), (0, 0))), self.layout))

    def crop_output(self, layer: DraftLayer, starts: np.ndarray) -> View:
        """Return the operator's output, which begins at `starts` in that of `layer`."""
        view = self.layout.make_view(layer, (1, layer.shape[-1], *layer.shape[:-1]))
        box = map(slice, starts, starts + self.output_size, strict=True)
        return View(layer, view.indices[:, :, *box])


def _get_conv_weights(operator: Operator) -> dict[str, np.ndarray]:
    weights = {"weight": operator.get_constant(1), "bias": operator.get_constant(2)}
    return {name: array for name, array in weights.items() if array is not None}


def _make_conv_layer(
    operator: Operator, layer_type: str, source: DraftLayer, size: Any, window: Window, **options: Any
) -> DraftLayer:
    """Return a convolution of `source` whose output has the spatial `size`."""
    filter_count = window.output_shape[1]
    options = {
        "num_filters": filter_count,
        **_format_options(
            filter_size=(window.size, None),
            stride=(window.stride, 1),
            dilation=(window.dilation, 1),
            groups=(operator.get_option("group", 1), 1),
        ),
        **options,
    }
    shape = (*map(int, size), filter_count)
    layer = DraftLayer(layer_type, [source], shape, options, _get_conv_weights(operator))
    layer.weight_source = operator.get_initializer_name(1)
    return layer


@register_rule("Conv")
def convert_conv(operator: Operator) -> View:
    x, weight = operator.get_view(), operator.get_constant(1)
    window = Window(operator, weight.shape[2:])
    if x.size == weight[0].size == x.shape[1] and x.shape[2:] == window.output_shape[2:]:
        matrix = weight.reshape(len(weight), -1).T  # a 1x1 convolution of one pixel
        result = multiply_by_matrix(x.reshape(1, -1), matrix, operator.get_initializer_name(1))
        result.layer.weights |= {
            key: bias for key, bias in _get_conv_weights(operator).items() if key == "bias"
        }
        return result.reshape(*window.output_shape)
    source = window.layout.make_layer(x)
    if source.type == "pad" and len(source.shape) == len(source.inputs[0].shape):
        window.pads = window.pads + np.reshape(source.options["padding"], (-1, 2))
        source = source.inputs[0]
        window.input_size = np.array(source.shape[:-1])
        x = window.layout.make_view(source, (1, source.shape[-1], *source.shape[:-1]))
    options = {}
    # The end padding may differ from the start's by less than a stride without changing the output.
    symmetric_size = (window.input_size + 2 * window.pads[:, 0] - window.span) // window.stride + 1
    if (symmetric_size == window.output_size).all():
        options = _format_options(padding=(window.pads[:, 0], 0))
    elif (window.pads == window.split_padding(window.get_same_padding())).all():
        options = {"padding": "same"}
    else:
        source = window.pad_input(x)
    layer = _make_conv_layer(operator, "conv", source, window.output_size, window, **options)
    return window.layout.make_view(layer, window.output_shape)


@register_rule("ConvTranspose")
def convert_conv_transpose(operator: Operator) -> View:
    window = Window(operator, operator.get_constant(1).shape[2:])
    output_padding = np.array(operator.get_option("output_padding", [0] * len(window.size)))
    full_size = (window.input_size - 1) * window.stride + window.span
    starts = window.pads[:, 0]
    if window.auto_pad.startswith("SAME") or "output_shape" in operator.attributes:
        total = (full_size + output_padding - window.output_size).clip(0)
        starts = window.split_padding(total, window.auto_pad == "SAME_UPPER")[:, 0]
    ends = full_size - starts - window.output_size  # negative where the output extends past the last window
    padding = np.minimum(starts, (ends + window.stride - 1).clip(0))
    output_padding = (padding - ends).clip(0)
    options = _format_options(padding=(padding, 0), output_padding=(output_padding, 0))
    source = window.layout.make_layer(operator.get_view())
    size = full_size - 2 * padding + output_padding
    return window.crop_output(
        _make_conv_layer(operator, "conv_transpose", source, size, window, **options), starts - padding
    )


def _count_windows(length: int, size: int, stride: int, padding: int, is_ceil: bool) -> int:
    """Return the output size of a `pool` layer along one axis, or 0 if no window fits."""
    try:
        return int(create_window((length, 1), (1, size), (1, stride), (0, padding), ceil=is_ceil).out_width)
    except ValueError:
        return 0


@register_rule("MaxPool", "AveragePool")
def convert_pool(operator: Operator) -> View:
    window = Window(operator, operator.get_option("kernel_shape"))
    if (window.dilation > 1).any():
        raise ValueError(f"dilations is {window.dilation.tolist()}, expected 1")
    options = {"pool_type": "max" if operator.type == "MaxPool" else "avg"}
    source = window.layout.make_layer(operator.get_view())
    if (window.size == window.input_size).all() and not window.pads.any():
        return window.layout.make_view(
            DraftLayer("global_pool", [source], source.shape[-1:], options), window.output_shape
        )
    if operator.get_option("count_include_pad"):
        source = window.pad_input(operator.get_view())
        window.pads = np.zeros_like(window.pads)
    # The layer pads both sides equally. Extra windows at either end are cropped.
    axes = list(zip(source.shape[:-1], window.size, window.stride, strict=True))
    for skipped_count, is_ceil in itertools.product(range(window.size.max()), (False, True)):
        starts = np.where(window.pads[:, 1] > window.pads[:, 0], skipped_count, 0)
        padding = window.pads[:, 0] + starts * window.stride
        counts = [_count_windows(*axis, pad, is_ceil) for axis, pad in zip(axes, padding, strict=True)]
        if (padding < window.size).all() and (starts + window.output_size <= counts).all():
            options |= _format_options(
                size=(window.size, None),
                stride=(window.stride, None),
                padding=(padding, 0),
                ceil_mode=(is_ceil, False),
            )
            return window.crop_output(
                DraftLayer("pool", [source], (*counts, source.shape[-1]), options), starts
            )
    raise ValueError(f"no pooling layer has the padding {window.pads.tolist()}")


@register_rule("Resize", "Upsample")
def convert_resize(operator: Operator) -> View:
    x = operator.get_view()
    if operator.state.batch_size > 1 and operator.get_constant(3) is not None:
        operator.inputs[3] = np.array([1, *operator.inputs[3][1:]])
    shape = operator.infer_output_shape()
    if operator.get_option("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise ValueError("tf_crop_and_resize is not supported")
    matrices = {
        axis: _compute_resize_matrix(operator, axis) for axis in range(x.ndim) if shape[axis] != x.shape[axis]
    }
    layout = Layout.from_view(x, shape)
    if x.ndim == 4 and shape[:2] == x.shape[:2]:
        layout = Layout.from_channels_first(shape)
    if options := _match_interpolation(layout, matrices):
        output_shape = layout.get_sample_shape(shape)
        options = _format_size(layout.get_sample_shape(x.shape), output_shape) | options
        return layout.make_view(
            DraftLayer("bilinear_interp", [layout.make_layer(x)], output_shape, options), shape
        )
    for axis, matrix in matrices.items():
        x = multiply_by_matrix(x.swapaxes(axis, -1), matrix, is_frozen=True).swapaxes(axis, -1)
    return x


def _compute_resize_matrix(operator: Operator, axis: int) -> np.ndarray:
    """Return the matrix (input size, output size) by which the operator resizes `axis`."""
    shape = operator.get_view().shape
    size = shape[axis]
    # The basis vectors are the channels of an image of width 1, since ONNX Runtime resizes only images well.
    inputs: list[np.ndarray | None] = [np.eye(size, dtype=np.float32)[None, :, :, None]]
    axes = [entry % len(shape) for entry in operator.get_option("axes", range(len(shape)))]
    for index in range(1, len(operator.inputs)):
        values = operator.get_constant(index)
        if values is not None and values.size == len(axes):  # the scales or the sizes
            channels = 1 if values.dtype.kind == "f" else size
            values = np.array([1, channels, values[axes.index(axis)], 1], values.dtype)
        inputs.append(values)
    node = type(operator.node)()
    node.CopyFrom(operator.node)
    del node.attribute[:]
    for attribute in operator.node.attribute:
        if attribute.name == "scales":
            node.attribute.add(name="scales", type=attribute.type, floats=[1, 1, attribute.floats[axis], 1])
        elif attribute.name != "axes":
            node.attribute.append(attribute)
    return operator.state.evaluator.run_node(node, inputs)[0][0, :, :, 0]


def _match_interpolation(layout: Layout, matrices: dict[int, np.ndarray]) -> dict[str, Any] | None:
    """Return the options of the `bilinear_interp` that applies `matrices`, if there is one."""
    if len(layout.kept_axes) != 3 or not matrices or layout.kept_axes[-1] in matrices:
        return None
    candidates: list[dict[str, Any]] = [
        {"align_corners": False},
        {"align_corners": True},
        {"mode": "nearest"},
    ]
    for options in candidates:
        if all(
            np.allclose(matrix, _make_interpolation_matrix(*matrix.shape, **options), atol=_MATRIX_TOLERANCE)
            for matrix in matrices.values()
        ):
            return options
    return None


def _make_interpolation_matrix(
    input_size: int, output_size: int, align_corners: bool = False, mode: str = "linear"
) -> np.ndarray:
    """Return the matrix (input_size, output_size) that `bilinear_interp` applies along one axis."""
    positions: np.ndarray = (np.arange(output_size) + 0.5) * input_size / output_size - 0.5
    if mode == "nearest":
        positions = np.arange(output_size) * input_size // output_size
    elif align_corners:
        positions = np.linspace(0, input_size - 1, output_size)
    return (1 - abs(positions.clip(0, input_size - 1) - np.arange(input_size)[:, None])).clip(0)


def _format_size(input_shape: Shape, output_shape: Shape) -> dict[str, Any]:
    """Prefer `scale`, which still holds after the input's size is edited."""
    factor = output_shape[0] // input_shape[0]
    if (factor * input_shape[0], factor * input_shape[1]) == output_shape[:2]:
        return {"scale": factor}
    return {"out_size": list(output_shape[:2])}
