"""`resizing.resize_and_pad_image` as ONNX operators, for images of any size.

Opset 17's Resize has no antialiasing. So the graph computes Pillow's filter weights for its input's size,
as one matrix for each axis, and multiplies by them.
"""

from typing import Any

import numpy as np

from minidl.data.encoders.images.resizing import ResizeOptions
from minidl.utils.shapes import Shape

# Keys's cubic kernel with a = -1/2, as a sum of factor * max(0, radius - distance) ** power.
_BICUBIC_TERMS = ((2.0, 3.0, 0.5), (2.0, 2.0, -0.5), (1.0, 3.0, -2.0), (1.0, 2.0, 1.0))


def export_letterbox(graph: Any, x: str, input_shape: Shape, options: ResizeOptions) -> tuple[str, str, str]:
    """Return three (height, width) values: the size of `x`, its resized size, and the padding before it."""
    op = graph.op
    target_size = np.array(input_shape[:2], float)
    image_size = op("CastLike", op("Shape", x, start=1, end=3), 1.0)
    resized_size = op("Identity", target_size)
    if options.resize == "pad":
        scale = op("ReduceMin", op("Div", target_size, image_size))
        resized_size = op("Max", op("Round", op("Mul", image_size, scale)), 1.0)
    return image_size, resized_size, op("Floor", op("Div", op("Sub", target_size, resized_size), 2.0))


def export_resizing(graph: Any, x: str, input_shape: Shape, options: ResizeOptions) -> str:
    """Return the graph value that is `x` (N, height, width, channels) resized to (N, *input_shape)."""
    op = graph.op
    target_size = np.array(input_shape[:2], float)
    image_size, resized_size, padding = export_letterbox(graph, x, input_shape, options)
    crop_size = image_size
    if options.resize == "crop":
        inverse_scale = op("ReduceMin", op("Div", image_size, target_size))
        crop_size = op("Mul", inverse_scale, options.crop_fraction * target_size)

    def export_axis_weights(axis: int) -> str:
        lengths = [op("Gather", size, axis) for size in (image_size, crop_size, resized_size, padding)]
        return _export_filter_weights(graph, input_shape[axis], options.interpolation, *lengths)

    row_weights = export_axis_weights(0)
    column_weights = export_axis_weights(1)
    x = op("MatMul", row_weights, graph.to_channels_first(x, input_shape))
    x = op("MatMul", x, op("Transpose", column_weights))
    if options.resize == "pad":
        is_image_row = op("ReduceSum", row_weights, [1])
        is_image_column = op("ReduceSum", column_weights, [1])
        is_image = op("MatMul", is_image_row, op("Transpose", is_image_column))
        mean_color = op("Div", op("ReduceSum", x, [2, 3]), op("ReduceSum", is_image))
        x = op("Add", x, op("Mul", op("Sub", 1.0, is_image), mean_color))
    return graph.to_channels_last(x, input_shape)


def _export_filter_weights(
    graph: Any,
    target_length: int,
    interpolation: str,
    image_length: str,
    crop_length: str,
    resized_length: str,
    padding: str,
) -> str:
    """Return the (target_length, image_length) matrix that resamples one axis.

    It maps the central `crop_length` input pixels to `resized_length` outputs, after `padding` rows of zeros.
    """
    op = graph.op
    output_positions = op("Sub", np.arange(target_length)[:, None] + 0.5, padding)
    stride = op("Div", crop_length, resized_length)
    crop_start = op("Div", op("Sub", image_length, crop_length), 2.0)
    filter_centers = op("Add", crop_start, op("Mul", output_positions, stride))
    offsets = op("Sub", op("Range", 0.5, image_length, 1.0), filter_centers)
    distances = op("Abs", op("Div", offsets, op("Max", stride, 1.0)))

    def export_truncated_power(radius: float, power: float) -> str:
        return op("Pow", op("Relu", op("Sub", radius, distances)), power)

    if interpolation == "bicubic":
        terms = [
            op("Mul", export_truncated_power(radius, power), factor)
            for radius, power, factor in _BICUBIC_TERMS
        ]
        weights = op("Sum", *terms)
    else:
        weights = export_truncated_power(1.0, 1.0)
    is_inside = op("And", op("Greater", output_positions, 0.0), op("Less", output_positions, resized_length))
    return op("Where", is_inside, op("Div", weights, op("ReduceSum", weights, [1])), 0.0)
