"""Internal layers that the graph inserts. A config cannot name them."""

import math

import numpy as np

from minidl.kernels.tokens import zero_padding
from minidl.layers import Exporter, Layer


class Placeholder(Layer):
    """Replaces a layer whose output is passed to the network as an input."""

    passthrough = True


class ZeroPadding(Layer):
    """Sets the padded positions of sequences (N, length, channels) to zero."""

    type = "zero_padding"
    recorded = True
    keeps_inputs = False
    padded_places = "ignored"
    stream_limit = math.inf

    def forward(self, x: np.ndarray) -> np.ndarray:
        if self.lengths is None:
            return x
        return zero_padding(x, self.lengths, self.buffer(x.shape))

    def backward(self, dy: np.ndarray, x: np.ndarray) -> np.ndarray:
        return self.forward(dy)

    def export_onnx(self, graph: Exporter, x: str) -> str:
        return graph.fill_padding(x)
