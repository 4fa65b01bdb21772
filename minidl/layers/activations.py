"""Activation functions."""

import math

import numpy as np

from minidl.kernels.channels import compute_softmax
from minidl.kernels.fusion import RELU_UNBOUNDED, ActivationSpec, Epilogue, Prologue, copy_fused
from minidl.layers import Exporter, Layer, Shape, register_layer
from minidl.layers.traits import EpilogueActivation, Rectifier


@register_layer("relu")
class Relu(Rectifier):
    """The rectified linear unit, max(x, 0). It propagates NaN."""

    activation = True
    clamp_max = RELU_UNBOUNDED

    def forward(self, x: np.ndarray) -> np.ndarray:
        self.saved = Prologue(x, relu_max=self.clamp_max).materialize()
        return self.saved

    def backward(self, dy: np.ndarray, x: np.ndarray) -> np.ndarray:
        dx = self.buffer(dy.shape)
        copy_fused(Prologue(dy), Epilogue(dx, relu_input=Prologue(self.saved, relu_max=self.clamp_max)))
        return dx

    def export_onnx(self, graph: Exporter, x: str) -> str:
        return graph.op("Relu", x)


@register_layer("relu6")
class Relu6(Relu):
    """ReLU6, min(max(x, 0), 6)."""

    clamp_max = 6.0

    def export_onnx(self, graph: Exporter, x: str) -> str:
        return graph.op("Clip", x, 0.0, 6.0)


class Activation(EpilogueActivation):
    """An activation whose forward pass saves its derivative, so that the backward pass is one product."""

    activation = True

    def forward(self, x: np.ndarray) -> np.ndarray:
        y = self.buffer(x.shape)
        self.saved = self.buffer(x.shape) if self.training else None
        copy_fused(Prologue(x), Epilogue(y, activation=self.function, derivatives=self.saved))
        return y

    def backward(self, dy: np.ndarray, x: np.ndarray) -> np.ndarray:
        dx = self.buffer(dy.shape)
        copy_fused(Prologue(dy), Epilogue(dx, multiplier=self.saved))
        return dx


@register_layer("leaky_relu")
class LeakyRelu(Activation):
    """Leaky ReLU: x where x is positive, and `slope` * x elsewhere."""

    slope: float = 0.01
    """The slope for negative inputs."""

    def validate(self) -> None:
        self.function = ActivationSpec("leaky_relu", self.slope)

    def export_onnx(self, graph: Exporter, x: str) -> str:
        return graph.op("LeakyRelu", x, alpha=self.slope)


@register_layer("sigmoid")
class Sigmoid(Activation):
    """The logistic function, 1 / (1 + exp(-x))."""

    function = ActivationSpec("sigmoid")
    link = "sigmoid"

    def export_onnx(self, graph: Exporter, x: str) -> str:
        return graph.op("Sigmoid", x)


@register_layer("tanh")
class Tanh(Activation):
    """The hyperbolic tangent."""

    function = ActivationSpec("tanh")

    def export_onnx(self, graph: Exporter, x: str) -> str:
        return graph.op("Tanh", x)


@register_layer("gelu")
class Gelu(Activation):
    """The Gaussian error linear unit, x times the normal CDF of x, without the tanh approximation."""

    function = ActivationSpec("gelu")

    def export_onnx(self, graph: Exporter, x: str) -> str:
        twice_cdf = graph.op("Add", graph.op("Erf", graph.op("Div", x, math.sqrt(2))), 1.0)
        return graph.op("Mul", graph.op("Mul", x, twice_cdf), 0.5)


@register_layer("silu")
class Silu(Activation):
    """The sigmoid linear unit, or swish: x * sigmoid(x)."""

    function = ActivationSpec("silu")

    def export_onnx(self, graph: Exporter, x: str) -> str:
        return graph.op("Mul", x, graph.op("Sigmoid", x))


@register_layer("prelu")
class PRelu(Layer):
    """Parametric ReLU: a leaky ReLU with a trainable slope for each channel."""

    init: float = 0.25
    """The initial slope."""

    onnx_channels = "first"

    def setup(self, shape: Shape) -> Shape:
        self.weight = self.param("weight", shape[-1], self.init)
        return shape

    def forward(self, x: np.ndarray) -> np.ndarray:
        return np.where(x > 0, x, self.weight.value * x)

    def export_onnx(self, graph: Exporter, x: str) -> str:
        spatial_rank = len(graph.output_shape) - 1
        return graph.op("PRelu", x, self.weight.value.reshape(-1, *[1] * spatial_rank))


@register_layer("softmax")
class Softmax(Layer):
    """Converts logits to probabilities along the channel axis."""

    recorded = True
    activation = True
    link = "softmax"
    padded_places = "ignored"
    stream_limit = math.inf

    def setup(self, shape: Shape) -> Shape:
        return shape

    def forward(self, x: np.ndarray) -> np.ndarray:
        return compute_softmax(x, None, self.buffer(x.shape))

    def backward(self, dy: np.ndarray, x: np.ndarray) -> np.ndarray:
        return compute_softmax(x, dy, self.buffer(x.shape))

    def export_onnx(self, graph: Exporter, x: str) -> str:
        return graph.op("Softmax", x)
