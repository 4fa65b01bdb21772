"""Trainable embeddings: of tokens, of positions, and a vision transformer's class token."""

import math

import numpy as np

from minidl.config import Count, NonNegative
from minidl.kernels.copying import copy_along_axis
from minidl.kernels.fusion import Prologue, sum_rows
from minidl.kernels.tokens import look_up_embeddings, look_up_embeddings_backward
from minidl.layers import Exporter, Layer, Shape, register_layer
from minidl.layers.initializers import WeightedLayer, make_normal_initializer
from minidl.layers.parameter import Initializer
from minidl.layers.traits import TableLookup
from minidl.layers.windows import check_sequence_shape


class EmbeddingBase(Layer):
    """A layer whose only parameter is a table with one vector in each row."""

    deviation: NonNegative = 0.02
    """The standard deviation of the normally distributed initial weights."""

    recorded = True

    def declare_table(self, row_count: int, channels: int, initializer: Initializer | None = None) -> None:
        """Declare `weight` (row_count, channels)."""
        if initializer is None:
            initializer = make_normal_initializer(self.deviation)
        self.weight = self.param("weight", (row_count, channels), initializer)

    def count_multiplications(self, output_shape: Shape) -> int:
        return 0


def _add_to_each_sample(x: np.ndarray, addend: np.ndarray) -> np.ndarray:
    """Return `x` (N, length, channels) plus `addend` (length, channels), as a bias on flattened samples."""
    return Prologue(x.reshape(len(x), -1), shift=addend).materialize().reshape(x.shape)


@register_layer("embedding")
class Embedding(EmbeddingBase, TableLookup, WeightedLayer):
    """Replaces each token with a trainable vector."""

    size: Count
    """The embedding dimension."""

    takes_tokens = True
    padded_places = "ignored"
    stream_limit = math.inf

    def validate(self) -> None:
        if self.init and self.deviation != EmbeddingBase.deviation:
            raise ValueError("give either init or deviation")

    def setup(self, shape: Shape) -> Shape:
        initializer, _ = self.select_initializers(fan_in=self.size, fan_out=self.vocabulary)
        self.declare_table(self.vocabulary, self.size, initializer if self.init else None)
        return (*shape, self.size)

    def forward(self, tokens: np.ndarray) -> np.ndarray:
        return look_up_embeddings(tokens, self.weight.value, self.buffer((*tokens.shape, self.size)))

    def backward(self, dy: np.ndarray, tokens: np.ndarray) -> None:
        if not self.frozen:
            look_up_embeddings_backward(tokens, dy, self.weight.grad)

    def export_onnx(self, graph: Exporter, tokens: str) -> str:
        # The padding token -1 reads the last row, which later layers ignore.
        return graph.op("Gather", self.weight.to_stored_layout(), tokens)


@register_layer("position")
class Position(EmbeddingBase):
    """Adds a trainable positional embedding to a sequence."""

    keeps_inputs = False
    padded_places = "ignored"

    def setup(self, shape: Shape) -> Shape:
        check_sequence_shape(shape)
        length, channels = shape
        self.declare_table(length, channels)
        self.stream_limit = length
        return shape

    def forward(self, x: np.ndarray) -> np.ndarray:
        vectors = self.weight.value[: x.shape[1]]
        if self.carry:
            vectors = look_up_embeddings(self.carry.position, self.weight.value, self.buffer(vectors.shape))
        return _add_to_each_sample(x, vectors)

    def backward(self, dy: np.ndarray, x: np.ndarray) -> np.ndarray:
        if not self.frozen:
            # A truncated batch covers only the first rows of the table. The other rows get zeros.
            first_rows_grad = self.buffer(dy.shape[1:])
            sum_rows(dy, first_rows_grad)
            copy_along_axis(first_rows_grad, self.weight.grad, axis=0)
        return dy

    def export_onnx(self, graph: Exporter, x: str) -> str:
        return graph.op("Add", x, self.weight.to_stored_layout())


@register_layer("class_token")
class ClassToken(EmbeddingBase):
    """Prepends a trainable class token to a sequence, or to an image's pixels in row-major order."""

    keeps_inputs = False

    def setup(self, shape: Shape) -> Shape:
        self.declare_table(1, shape[-1])
        self.output_shape = (1 + math.prod(shape[:-1]), shape[-1])
        return self.output_shape

    def forward(self, x: np.ndarray) -> np.ndarray:
        sequence = x.reshape(len(x), -1, x.shape[-1])
        shifted = copy_along_axis(sequence, self.buffer((len(x), *self.output_shape)), 1, 1)
        token_then_zeros = copy_along_axis(self.weight.value, self.buffer(self.output_shape), 0)
        return _add_to_each_sample(shifted, token_then_zeros)

    def backward(self, dy: np.ndarray, x: np.ndarray) -> np.ndarray:
        if not self.frozen:
            sum_rows(copy_along_axis(dy, self.buffer(dy[:, :1].shape), 1), self.weight.grad)
        return copy_along_axis(dy, self.buffer(dy[:, 1:].shape), 1, -1).reshape(x.shape)

    def export_onnx(self, graph: Exporter, x: str) -> str:
        length, channels = self.output_shape
        shifted = graph.op("Pad", graph.op("Reshape", x, [0, -1, channels]), [0, 1, 0, 0, 0, 0])
        return graph.op("Add", shifted, graph.op("Pad", self.weight.value, [0, 0, length - 1, 0]))
