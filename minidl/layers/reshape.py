"""Layers that change the shape of a sample, but not its values."""

import math
from typing import Annotated

import numpy as np

from minidl.config import Count, Limits
from minidl.kernels.copying import transpose_matrices
from minidl.layers import Exporter, Layer, Shape, register_layer


@register_layer("reshape")
class Reshape(Layer):
    """Reshapes each sample. The values keep their channels-last order, unlike with `image_conf`."""

    shape: Annotated[list[Count], Limits(min_length=1, max_length=4)] | None = None
    """The new shape: [features], [length, channels], [height, width, channels] or a volume's four axes."""
    size_of: str | None = None
    """An earlier layer whose spatial shape the output takes, keeping the input's channels."""

    recorded = True
    keeps_inputs = False

    def validate(self) -> None:
        if (self.shape is None) == (self.size_of is None):
            raise ValueError("give either shape or size_of")

    def get_shape_sources(self) -> list[str]:
        return [] if self.size_of is None else [self.size_of]

    def setup(self, shape: Shape) -> Shape:
        new_shape = self.shape or [*self.source_shapes[str(self.size_of)][:-1], shape[-1]]
        if math.prod(shape) != math.prod(new_shape):
            raise ValueError(f"cannot reshape the input's {math.prod(shape)} values, {shape}, to {new_shape}")
        self.output_shape = tuple(new_shape)
        return self.output_shape

    def forward(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(len(x), *self.output_shape)

    def backward(self, dy: np.ndarray, x: np.ndarray) -> np.ndarray:
        return dy.reshape(x.shape)

    def export_onnx(self, graph: Exporter, x: str) -> str:
        return graph.op("Reshape", x, [0, *graph.output_shape])


@register_layer("frame")
class Unflatten(Layer):
    """Reshapes a vector in channel, row, column order to the image that `image_conf` describes.

    The graph inserts it before any layer that has an `image_conf` and a flat input.
    """

    recorded = True
    keeps_inputs = False
    onnx_channels = "first"

    def setup(self, shape: Shape) -> Shape:
        if self.image_conf is None:
            raise ValueError("image_conf is required")
        if len(shape) > 1:
            return shape
        channels = self.image_conf.channels
        height = self.image_conf.img_size_y
        width = self.image_conf.img_size
        depth = self.image_conf.img_size_z
        if width is None:
            pixel_count = shape[0] // (channels * (depth or 1))
            width = pixel_count // height if height else math.isqrt(pixel_count)
        self.image_shape: Shape = (height or width, width, channels)
        if depth:
            self.image_shape = (depth, *self.image_shape)
        if math.prod(self.image_shape) != shape[0]:
            dimensions = " x ".join(map(str, self.image_shape))
            raise ValueError(
                f"image_conf describes {dimensions} = {math.prod(self.image_shape)} values, "
                f"but the input has {shape[0]}"
            )
        return self.image_shape

    def forward(self, x: np.ndarray) -> np.ndarray:
        if x.ndim > 2:
            return x
        channels_first = x.reshape(len(x), self.image_shape[-1], -1)
        return transpose_matrices(channels_first, self.buffer((len(x), *self.image_shape)))

    def backward(self, dy: np.ndarray, x: np.ndarray) -> np.ndarray:
        if x.ndim > 2:
            return dy
        channels_last = dy.reshape(len(x), -1, self.image_shape[-1])
        return transpose_matrices(channels_last, self.buffer(x.shape))

    def export_onnx(self, graph: Exporter, x: str) -> str:
        *spatial_shape, channels = graph.output_shape
        return graph.op("Reshape", x, [0, channels, *spatial_shape])
