"""Batch normalization (Ioffe and Szegedy, 2015)."""

import math

import numpy as np

from minidl.config import Fraction, Positive
from minidl.kernels import batch_norm
from minidl.kernels.fusion import Prologue
from minidl.layers import Exporter, Shape, register_layer
from minidl.layers.traits import ChannelAffine


@register_layer("batch_norm")
class BatchNorm(ChannelAffine):
    """Batch normalization: standardizes each channel over the batch, then applies a trainable scale and bias.

    It uses the running statistics in inference, when frozen, and if a batch has one value for each channel.
    """

    eps: Positive = 1e-5
    """Added to the variance for numerical stability."""
    momentum: Fraction = 0.1
    """The weight of each batch in the running statistics, as in PyTorch. Keras's is 1 minus this."""

    onnx_channels = "first"

    def setup(self, shape: Shape) -> Shape:
        self.pixel_count = math.prod(shape[:-1])
        self.channels = shape[-1]
        self.weight = self.param("weight", self.channels, 1.0)
        self.bias = self.param("bias", self.channels, 0.0)
        self.running_mean = self.state("running_mean", self.channels, 0.0)
        self.running_var = self.state("running_var", self.channels, 1.0)
        return shape

    def uses_batch_statistics(self, batch_size: int) -> bool:
        return self.training and not self.frozen and batch_size * self.pixel_count > 1

    def compute_coefficients(
        self, batch_size: int, sums: np.ndarray | None, input_bias: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        norm = batch_norm.BatchNormParameters(
            self.weight.value,
            self.bias.value,
            self.running_mean.value,
            self.running_var.value,
            self.eps,
            self.momentum,
        )
        value_count = 0 if sums is None else batch_size * self.pixel_count
        self.saved = batch_norm.compute_coefficients(norm, input_bias, sums, value_count)
        return self.saved[0], self.saved[1]

    def compute_gradients(
        self,
        dy: np.ndarray,
        x: np.ndarray,
        sums: np.ndarray | None,
        input_bias_grad: np.ndarray | None = None,
    ) -> Prologue:
        # dx = dy * scale, plus x * correction[0] + correction[1] if the statistics depend on x.
        scale = self.saved[0]
        correction = self.buffer((2, self.channels)) if self.uses_batch_statistics(len(x)) else None
        grads = self.get_grad(self.weight), self.get_grad(self.bias), input_bias_grad
        batch_norm.compute_gradients(self.saved, sums, len(x) * self.pixel_count, grads, correction)
        if correction is None:
            return Prologue(dy, scale)
        return Prologue(dy, scale, correction[1], addend=x, addend_scale=correction[0])

    def export_onnx(self, graph: Exporter, x: str) -> str:
        return graph.op("BatchNormalization", x, *self.get_stored_weights(), epsilon=self.eps)
