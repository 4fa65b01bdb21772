"""The fully connected layer."""

import math

import numpy as np

from minidl.config import Count, NonNegative
from minidl.kernels.copying import copy_along_axis
from minidl.kernels.dense import compute_dense, compute_dense_backward
from minidl.kernels.fusion import Epilogue, Prologue
from minidl.layers import Exporter, Shape, register_layer
from minidl.layers.initializers import WeightedLayer
from minidl.layers.traits import Operator


@register_layer("fc")
class FullyConnected(Operator, WeightedLayer):
    """A fully connected (linear, dense) layer: x @ weight + bias."""

    size: Count
    """The number of output features."""
    bias: bool = True
    """Whether to add a trainable bias."""
    flatten: bool = True
    """Whether to flatten each sample first. If false, it applies to each position or pixel."""
    sparsity: NonNegative = 0.0
    """An L1 penalty: each step shrinks the weights toward 0 by this times the learning rate."""

    def setup(self, shape: Shape) -> Shape:
        spatial_shape = () if self.flatten else shape[:-1]
        feature_shape = shape[len(spatial_shape) :]
        if spatial_shape:
            self.padded_places = "ignored"
            self.stream_limit = math.inf
        else:
            self.padded_places = "zeroed"
            self.onnx_channels = "first"

        # In memory, the weight's rows follow the input's channels-last order. It is stored as PyTorch's:
        # (size, features), with the features in channel, row, column order.
        feature_count = math.prod(feature_shape)
        weight_init, bias_init = self.select_initializers(feature_count, self.size)
        rank = len(feature_shape)
        self.weight = self.param(
            "weight",
            (*feature_shape, self.size),
            weight_init,
            stored_axes=(rank, rank - 1, *range(rank - 1)),
            stored_reshape=(self.size, feature_count),
            sparsity=self.sparsity,
        )
        if self.bias:
            self.output_bias = self.param("bias", self.size, bias_init)
        self.output_shape = (*spatial_shape, self.size)
        return self.output_shape

    def _get_matrix(self, x: Prologue) -> np.ndarray:
        """Return the weight as (features, size). Flattened, truncated sequences use only its first rows."""
        matrix = self.weight.value.reshape(-1, self.size)
        return matrix[: x.values[0].size] if self.flatten else matrix

    def forward_fused(self, x: Prologue, output: Epilogue) -> None:
        if self.flatten and self.lengths is not None:
            # Integer weights would be quantized differently for each length that a batch is truncated to.
            compute_dense(x, self._get_matrix(x), output)
        else:
            compute_dense(x, self._get_matrix(x), output, self.lengths, self.get_integer_bits())

    def backward_fused(self, x: Prologue, dy: Prologue, dx: Epilogue | None) -> None:
        matrix = self._get_matrix(x)
        weight_grad = self.get_grad(self.weight)
        if weight_grad is None or weight_grad.size == matrix.size:
            compute_dense_backward(x, dy, matrix, weight_grad, dx, None if self.flatten else self.lengths)
        else:
            first_rows_grad = self.buffer(matrix.shape)
            compute_dense_backward(x, dy, matrix, first_rows_grad, dx)
            copy_along_axis(first_rows_grad, weight_grad.reshape(-1, self.size), axis=0)

    def export_onnx(self, graph: Exporter, x: str) -> str:
        weight, *optional_bias = self.get_stored_weights()
        if len(graph.output_shape) == 1:
            return graph.op("Gemm", graph.op("Flatten", x), weight, *optional_bias, transB=1)
        product = graph.op("MatMul", x, weight.T)
        return graph.op("Add", product, *optional_bias) if optional_bias else product
