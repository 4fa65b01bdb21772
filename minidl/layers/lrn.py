"""Local response normalization (Krizhevsky et al., 2012)."""

import numpy as np

from minidl.config import Count, NonNegative, Positive
from minidl.kernels.lrn import Convention, LrnOptions, Region, compute_lrn
from minidl.layers import Exporter, Layer, Shape, register_layer


@register_layer("lrn")
class LocalResponseNorm(Layer):
    """Local response normalization: x / (k + a * the sum of squares in a window around x) ** beta."""

    size: Count = 5
    """The window size."""
    alpha: NonNegative = 1e-4
    """Determines a: alpha divided by the number of values in the window, or alpha itself for matconvnet."""
    beta: NonNegative = 0.75
    """The exponent."""
    k: Positive = 1.0
    """The additive constant."""
    region: Region = "across"
    """Whether the window extends across channels, or within one channel along each spatial axis."""
    convention: Convention = "paddle"
    """The framework whose scaling of alpha and alignment of even windows to follow. ONNX's equal Paddle's."""

    recorded = True
    onnx_channels = "first"

    def setup(self, shape: Shape) -> Shape:
        if self.region == "within" and len(shape) not in (2, 3):
            advice = "; give it an image_conf" if len(shape) == 1 else ""
            raise ValueError(f"region within needs an image or a signal, not the shape {shape}{advice}")
        self.settings = LrnOptions(self.size, self.alpha, self.beta, self.k, self.region, self.convention)
        self.padded_places = "ignored" if self.region == "across" else "zeroed"
        return shape

    def forward(self, x: np.ndarray) -> np.ndarray:
        return compute_lrn(x, None, self.buffer(x.shape), self.settings)

    def backward(self, dy: np.ndarray, x: np.ndarray) -> np.ndarray:
        return compute_lrn(x, dy, self.buffer(x.shape), self.settings)

    def export_onnx(self, graph: Exporter, x: str) -> str:
        # A convolution sums the windows. ONNX Runtime's LRN supports only odd sizes across the channels of an
        # image, and its running sum loses the small values that follow a large one.
        *spatial_shape, channels = graph.output_shape
        squares = graph.op("Mul", x, x)
        if self.region == "across":
            squares = graph.op("Reshape", squares, [0, 1, channels, -1])
            axis_sizes = [channels, 1]
            groups = 1
            scale = self.settings.get_sum_factor(1)
        else:
            axis_sizes = spatial_shape
            groups = channels
            scale = self.settings.get_sum_factor(len(spatial_shape))
        extent_before, extent_after = self.settings.get_window_extent()
        padding_before = [min(extent_before, size - 1) for size in axis_sizes]
        padding_after = [min(extent_after, size - 1) for size in axis_sizes]
        kernel_shape = np.add(padding_before, padding_after) + 1
        weight = np.full((groups, 1, *kernel_shape), scale)
        bias = np.full(groups, self.k)
        base = graph.op("Conv", squares, weight, bias, pads=padding_before + padding_after, group=groups)
        base = graph.op("Reshape", base, [0, channels, *spatial_shape])
        return graph.op("Mul", x, graph.op("Pow", base, -self.beta))
