"""Maxout (Goodfellow et al., 2013)."""

import math

import numpy as np

from minidl.config import Count
from minidl.kernels.channels import compute_maxout
from minidl.layers import Exporter, Layer, Shape, register_layer


@register_layer("maxout")
class Maxout(Layer):
    """The maximum of each group of adjacent channels."""

    groups: Count
    """The number of channels in each group, as in Paddle. The output has channels / groups channels."""

    recorded = True
    padded_places = "ignored"
    stream_limit = math.inf
    onnx_channels = "first"

    def setup(self, shape: Shape) -> Shape:
        if shape[-1] % self.groups:
            raise ValueError(f"groups ({self.groups}) must divide the input's {shape[-1]} channels")
        return (*shape[:-1], shape[-1] // self.groups)

    def forward(self, x: np.ndarray) -> np.ndarray:
        return compute_maxout(x, None, self.buffer((*x.shape[:-1], x.shape[-1] // self.groups)))

    def backward(self, dy: np.ndarray, x: np.ndarray) -> np.ndarray:
        return compute_maxout(x, dy, self.buffer(x.shape))

    def export_onnx(self, graph: Exporter, x: str) -> str:
        *spatial_shape, channels = graph.output_shape
        grouped = graph.op("Reshape", x, [0, channels, self.groups, *spatial_shape])
        return graph.op("ReduceMax", grouped, axes=[2], keepdims=0)
