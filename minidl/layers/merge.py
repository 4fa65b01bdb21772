"""Layers that combine several inputs: sum, mean, concatenation and product."""

import math

import numpy as np

from minidl.kernels.copying import copy_along_axis
from minidl.kernels.fusion import Epilogue, Prologue, copy_fused
from minidl.layers import Exporter, Layer, Shape, register_layer
from minidl.layers.traits import Addition, ChannelConcat


def _format_shapes(shapes: tuple[Shape, ...]) -> str:
    return " and ".join(map(str, shapes))


def _get_common_shape(shapes: tuple[Shape, ...]) -> Shape:
    """Return the shape that all of `shapes` equal, or raise ValueError."""
    if len(set(shapes)) > 1:
        raise ValueError(f"the inputs must have the same shape, not {_format_shapes(shapes)}")
    return shapes[0]


@register_layer("addto")
class AddTo(Addition):
    """The elementwise sum of inputs of the same shape, as in a residual connection."""

    recorded = True
    keeps_inputs = False
    padded_places = "ignored"
    stream_limit = math.inf
    onnx_channels = "either"

    def setup(self, *shapes: Shape) -> Shape:
        return _get_common_shape(shapes)

    def forward(self, *inputs: np.ndarray) -> np.ndarray:
        total = inputs[0]
        for x in inputs[1:]:
            y = self.buffer(total.shape)
            copy_fused(Prologue(total), Epilogue(y, addend=x))
            total = y
        return total

    def backward(self, dy: np.ndarray, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        return (dy,) * len(inputs)

    def export_onnx(self, graph: Exporter, *inputs: str) -> str:
        total = inputs[0]
        for x in inputs[1:]:
            total = graph.op("Add", total, x)
        return total


@register_layer("average")
class Average(Layer):
    """The elementwise mean of inputs of the same shape."""

    recorded = True
    keeps_inputs = False
    padded_places = "ignored"
    stream_limit = math.inf
    onnx_channels = "either"

    def setup(self, *shapes: Shape) -> Shape:
        self.channel_scale = np.full(shapes[0][-1], 1 / len(shapes), self.dtype)
        return _get_common_shape(shapes)

    def forward(self, *inputs: np.ndarray) -> np.ndarray:
        total = None
        for x in inputs:
            y = self.buffer(x.shape)
            copy_fused(Prologue(x, self.channel_scale), Epilogue(y, addend=total))
            total = y
        return y

    def backward(self, dy: np.ndarray, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        dx = Prologue(dy, self.channel_scale).materialize()
        return (dx,) * len(inputs)

    def export_onnx(self, graph: Exporter, *inputs: str) -> str:
        return graph.op("Mean", *inputs)


@register_layer("concat")
class Concat(ChannelConcat):
    """Concatenates its inputs along the channel axis. Their other dimensions must be equal."""

    recorded = True
    keeps_inputs = False
    padded_places = "ignored"
    stream_limit = math.inf
    onnx_channels = "first"

    def setup(self, *shapes: Shape) -> Shape:
        if len({shape[:-1] for shape in shapes}) > 1:
            raise ValueError(f"the inputs may differ only in channels, but are {_format_shapes(shapes)}")
        return (*shapes[0][:-1], sum(shape[-1] for shape in shapes))

    def forward(self, *inputs: np.ndarray) -> np.ndarray:
        return Prologue.concatenate([Prologue(x) for x in inputs]).materialize()

    def backward(self, dy: np.ndarray, *inputs: np.ndarray) -> tuple[np.ndarray | None, ...]:
        gradients = []
        first_channel = 0
        for x, needs_grad in zip(inputs, self.needs_grad, strict=True):
            dx = copy_along_axis(dy, self.buffer(x.shape), -1, -first_channel) if needs_grad else None
            gradients.append(dx)
            first_channel += x.shape[-1]
        return tuple(gradients)

    def export_onnx(self, graph: Exporter, *inputs: str) -> str:
        return graph.op("Concat", *inputs, axis=1)


@register_layer("multiply")
class Multiply(Layer):
    """The elementwise product of two inputs.

    One of them may have a single value for each channel, which is broadcast, as in squeeze-and-excitation.
    """

    onnx_channels = "first"

    def setup(self, first: Shape, second: Shape) -> Shape:
        smaller, larger = sorted((first, second), key=lambda shape: (math.prod(shape), len(shape)))
        is_per_channel = math.prod(smaller) == smaller[-1] == larger[-1]
        if smaller != larger and not is_per_channel:
            raise ValueError(
                "the inputs must have the same shape, or one must have a value for each channel of the "
                f"other, not {first} and {second}"
            )
        return larger

    def forward(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        smaller, larger = sorted((a, b), key=lambda x: (x.size, x.ndim))
        if smaller.shape != larger.shape:
            smaller = smaller.reshape(len(smaller), *[1] * (larger.ndim - 2), -1)
        return larger * smaller

    def export_onnx(self, graph: Exporter, *inputs: str) -> str:
        per_channel_shape = [0, -1] + [1] * (len(graph.output_shape) - 1)
        factors = []
        for x, shape in zip(inputs, graph.input_shapes, strict=True):
            factors.append(x if shape == graph.output_shape else graph.op("Reshape", x, per_channel_shape))
        return graph.op("Mul", *factors)
