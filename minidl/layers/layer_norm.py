"""Layer normalization (Ba et al., 2016)."""

import math

from minidl.config import Positive
from minidl.kernels.channels import compute_layer_norm, compute_layer_norm_backward
from minidl.kernels.fusion import Epilogue, Prologue
from minidl.layers import Exporter, Shape, register_layer
from minidl.layers.traits import Operator


@register_layer("layer_norm")
class LayerNorm(Operator):
    """Layer normalization: standardizes along the channel axis, then applies a trainable scale and bias."""

    eps: Positive = 1e-5
    """Added to the variance for numerical stability."""

    padded_places = "ignored"
    stream_limit = math.inf

    def setup(self, shape: Shape) -> Shape:
        if shape[-1] == 1:
            raise ValueError(
                f"the input of shape {shape} has one channel, which would normalize to a constant"
            )
        self.weight = self.param("weight", shape[-1], 1.0)
        self.bias = self.param("bias", shape[-1], 0.0)
        self.output_shape = shape
        return shape

    def forward_fused(self, x: Prologue, output: Epilogue) -> None:
        compute_layer_norm(x, self.weight.value, self.bias.value, self.eps, output)

    def backward_fused(self, x: Prologue, dy: Prologue, dx: Epilogue | None) -> None:
        grads = self.get_grad(self.weight), self.get_grad(self.bias)
        compute_layer_norm_backward(x, dy, self.weight.value, self.eps, grads, dx)

    def export_onnx(self, graph: Exporter, x: str) -> str:
        return graph.op("LayerNormalization", x, *self.get_stored_weights(), epsilon=self.eps)
