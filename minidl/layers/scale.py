"""A trainable scale for each channel."""

import numpy as np

from minidl.kernels import batch_norm
from minidl.kernels.fusion import Prologue
from minidl.layers import Exporter, Shape, register_layer
from minidl.layers.traits import ChannelAffine


@register_layer("scale")
class Scale(ChannelAffine):
    """Multiplies each channel by a trainable factor, as LayerScale does in vision transformers."""

    init: float = 1.0
    """The initial factor."""

    padded_places = "ignored"

    def setup(self, shape: Shape) -> Shape:
        self.weight = self.param("weight", shape[-1], self.init)
        self.zeros = np.zeros(shape[-1], self.dtype)
        self.ones = np.ones(shape[-1], self.dtype)
        return shape

    def uses_batch_statistics(self, batch_size: int) -> bool:
        return False

    def compute_coefficients(
        self, batch_size: int, sums: np.ndarray | None, input_bias: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        # This is batch normalization with a bias of 0, a mean of 0 and a variance of 1.
        norm = batch_norm.BatchNormParameters(
            self.weight.value, self.zeros, self.zeros, self.ones, eps=0, momentum=0
        )
        self.saved = batch_norm.compute_coefficients(norm, input_bias, None, 0)
        return self.saved[0], self.saved[1]

    def compute_gradients(
        self,
        dy: np.ndarray,
        x: np.ndarray,
        sums: np.ndarray | None,
        input_bias_grad: np.ndarray | None = None,
    ) -> Prologue:
        unused_bias_grad = self.buffer(self.weight.shape)
        grads = self.get_grad(self.weight), unused_bias_grad, input_bias_grad
        batch_norm.compute_gradients(self.saved, sums, 0, grads, None)
        return Prologue(dy, self.saved[0])

    def export_onnx(self, graph: Exporter, x: str) -> str:
        return graph.op("Mul", x, self.weight.value)
