"""Multi-head attention (Vaswani et al., 2017), with grouped keys and rotary positions.

A `Prologue` is an input array, and an `Epilogue` an output array, each with its fused per-channel operations.
`self.carry` is the decode state, with the KV cache, while a sequence is generated one position at a time.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.config import Count, Fraction, Positive
from minidl.kernels import attention as kernels
from minidl.kernels.attention import AttentionOptions, Projection
from minidl.kernels.copying import copy_along_axis
from minidl.kernels.dense import compute_dense, compute_dense_backward
from minidl.kernels.fusion import Epilogue, Prologue, copy_fused, sum_rows
from minidl.kernels.memory import allocate_array
from minidl.kernels.recording import cache_for_inference
from minidl.layers import Exporter, Parameter, Shape, register_layer
from minidl.layers.parameter import make_uniform_initializer
from minidl.layers.traits import MemoryReader, Operator
from minidl.layers.windows import check_sequence_shape

_MASKED_LOGIT = -1e30  # -inf would turn the softmax of an empty sequence into NaN


@register_layer("attention")
class Attention(Operator, MemoryReader):
    """Multi-head attention with input and output projections, as PyTorch's MultiheadAttention.

    With two inputs it is cross-attention: the first gives the queries, and the second the keys and values.
    """

    heads: Count
    """The number of heads. It must divide the number of channels."""
    causal: bool = False
    """Whether each position attends only to itself and to earlier positions."""
    dropout: Fraction = 0.0
    """The dropout rate of the attention weights in training."""
    kv_heads: Count | None = None
    """The number of key and value heads, for grouped-query attention. It must divide `heads`, its default."""
    rotary: bool = False
    """Whether to apply rotary position embeddings, which pair the two halves of each head's channels."""
    rotary_base: Positive = 10_000.0
    """The base of their wavelengths, which Hugging Face's configs call `rope_theta`."""
    bias: bool = True
    """Whether the projections have biases."""

    padded_places = "ignored"

    def validate(self) -> None:
        if self.dropout == 1:
            raise ValueError("dropout must be less than 1")
        self.key_head_count = self.kv_heads or self.heads
        if self.heads % self.key_head_count:
            raise ValueError(f"kv_heads ({self.kv_heads}) must divide heads ({self.heads})")

    def setup(self, shape: Shape, memory_shape: Shape | None = None) -> Shape:
        check_sequence_shape(shape)
        check_sequence_shape(memory_shape or shape)
        length, channels = shape
        self.key_length, memory_channels = memory_shape or shape
        if channels % self.heads:
            raise ValueError(f"heads ({self.heads}) must divide the input's {channels} channels")
        self.head_size = channels // self.heads
        if self.rotary and self.head_size % 2:
            raise ValueError(f"rotary needs an even number of channels in each head, not {self.head_size}")
        if self.causal and memory_shape:
            raise ValueError("causal needs one input; cross-attention reads all of its second input")
        self.key_channels = self.key_head_count * self.head_size
        projected_channels = channels + 2 * self.key_channels

        if memory_channels == channels:
            self.in_weights = [self._declare_projection("in_proj_weight", channels, projected_channels)]
        else:
            self.in_weights = [
                self._declare_projection("q_proj_weight", channels, channels),
                self._declare_projection("k_proj_weight", memory_channels, self.key_channels),
                self._declare_projection("v_proj_weight", memory_channels, self.key_channels),
            ]
        self.in_bias = self.param("in_proj_bias", projected_channels) if self.bias else None
        self.out_weight = self.param(
            "out_proj.weight", (channels, channels), make_uniform_initializer(channels), stored_axes=(1, 0)
        )
        self.output_bias = self.param("out_proj.bias", channels) if self.bias else None
        self.output_shape = shape
        self.stream_limit = length if self.causal else 0
        return shape

    def _declare_projection(self, name: str, fan_in: int, fan_out: int) -> Parameter:
        """Return a new (fan_in, fan_out) weight, with Xavier initialization."""
        xavier = make_uniform_initializer((fan_in + fan_out) / 6)
        return self.param(name, (fan_in, fan_out), xavier, stored_axes=(1, 0))

    def is_steady(self) -> bool:
        return self.dropout == 0

    def count_multiplications(self, output_shape: Shape) -> int:
        length, channels = output_shape
        key_projections = 2 * self.in_weights[-1].shape[0] * self.key_channels * self.key_length
        products = (1 if self.causal else 2) * length * self.key_length * channels
        return 2 * length * channels**2 + key_projections + products

    # Self-attention, in which one product gives the queries, the keys and the values.

    def forward_fused(self, x: Prologue, output: Epilogue) -> None:
        bias = self.in_bias.value if self.in_bias else None
        qkv = self._project_input(x, self.in_weights[0].value, bias, self.lengths)
        self._compute_attention(qkv, qkv, output)

    def backward_fused(self, x: Prologue, dy: Prologue, dx: Epilogue | None) -> None:
        qkv_grad, _ = self._compute_attention_backward(dy)
        if self.in_bias and not self.frozen:
            sum_rows(qkv_grad, self.in_bias.grad)
        weight = self.in_weights[0]
        compute_dense_backward(x, Prologue(qkv_grad), weight.value, self.get_grad(weight), dx, self.lengths)

    # Cross-attention, which is not fused.

    def forward(self, x: np.ndarray, memory: np.ndarray | None = None) -> np.ndarray:
        if memory is None:
            return super().forward(x)
        channels = x.shape[-1]
        query_weight, memory_weight = _regroup_weights(self._get_in_weights(), channels)
        biases = np.split(self.in_bias.value, [channels]) if self.in_bias else [None, None]
        queries = self._project_input(Prologue(x), query_weight, biases[0], self.lengths)
        keys = self._project_input(Prologue(memory), memory_weight, biases[1], self.memory_lengths)
        y = self.buffer(x.shape)
        self._compute_attention(
            queries, keys, Epilogue(y, shift=self.output_bias.value if self.output_bias else None)
        )
        return y

    def backward(self, dy: np.ndarray, x: np.ndarray, memory: np.ndarray | None = None) -> Any:
        if memory is None:
            return super().backward(dy, x)
        channels = x.shape[-1]
        projection_grads = self._compute_attention_backward(Prologue(dy))
        weights = _regroup_weights(self._get_in_weights(), channels)
        weight_grads = [self.buffer(weight.shape) for weight in weights]
        input_grads = []
        for index, (array, lengths) in enumerate([(x, self.lengths), (memory, self.memory_lengths)]):
            dx = self.buffer(array.shape) if self.needs_grad[index] else None
            compute_dense_backward(
                Prologue(array),
                Prologue(projection_grads[index]),
                weights[index],
                None if self.frozen else weight_grads[index],
                None if dx is None else Epilogue(dx),
                lengths,
            )
            input_grads.append(dx)
        if self.frozen:
            return input_grads
        _copy_columns(weight_grads, [weight.grad for weight in self.in_weights])
        if self.in_bias and self.output_bias:
            sum_rows(projection_grads[0], self.in_bias.grad[:channels])
            sum_rows(projection_grads[1], self.in_bias.grad[channels:])
            sum_rows(dy, self.output_bias.grad)
        return input_grads

    def _get_in_weights(self) -> tuple[np.ndarray, ...]:
        return tuple(weight.value for weight in self.in_weights)

    # The steps that both share.

    def _project_input(
        self, x: Prologue, weight: np.ndarray, bias: np.ndarray | None, lengths: np.ndarray | None
    ) -> Projection:
        """Return `x` (N, length, C) @ `weight` + `bias`, with the unpadded `lengths` (N,)."""
        projected = self.buffer((*x.values.shape[:2], weight.shape[1]))
        compute_dense(x, weight, Epilogue(projected, shift=bias), lengths, self.get_integer_bits())
        return Projection(projected, lengths)

    def _compute_attention(self, queries: Projection, keys: Projection, output: Epilogue) -> None:
        """Write the projected attention output, without its bias, through `output`."""
        self._rotate_heads(queries.values, keys.values, inverse=False)
        options = self._get_kernel_options()
        if self.carry:
            cache_shape = (len(queries.values), self.key_length, 2 * self.key_channels)
            kv_cache = self.carry.allocate_zeros(cache_shape, self.dtype)
            attended = kernels.compute_attention_step(queries, kv_cache, self.carry.position, options)
        else:
            attended = kernels.compute_attention(queries, keys, options, self.get_integer_bits())
        compute_dense(
            Prologue(attended), self.out_weight.value, output, self.lengths, self.get_integer_bits()
        )
        self.saved = queries, keys, attended

    def _compute_attention_backward(self, dy: Prologue) -> tuple[np.ndarray, np.ndarray]:
        """Fill the gradient of `out_weight`, and return those of the two projections."""
        queries, keys, attended = self.saved
        attended_grad = self.buffer(attended.shape)
        weight = self.out_weight
        compute_dense_backward(
            Prologue(attended), dy, weight.value, self.get_grad(weight), Epilogue(attended_grad), self.lengths
        )
        grads = kernels.compute_attention_backward(queries, keys, self._get_kernel_options(), attended_grad)
        self._rotate_heads(*grads, inverse=True)
        return grads

    def _rotate_heads(self, queries: np.ndarray, keys: np.ndarray, inverse: bool) -> None:
        """Apply any rotary embedding in place to two projections, which are one array in self-attention."""
        if not self.rotary:
            return
        table = self._rotary_table
        position = self.carry.position if self.carry else None
        if keys is queries:
            kernels.rotate_heads(queries, table, self.heads + self.key_head_count, position, inverse)
        else:
            kernels.rotate_heads(queries, table, self.heads, position, inverse)
            kernels.rotate_heads(keys, table, self.key_head_count, position, inverse)

    @functools.cached_property
    def _rotary_table(self) -> np.ndarray:
        length = max(self.output_shape[0], self.key_length)
        return kernels.build_rotary_table(length, self.head_size, self.rotary_base, self.dtype)

    def _get_kernel_options(self) -> AttentionOptions:
        dropout_rate = self.dropout if self.training else 0.0
        heads = (self.heads, self.key_head_count, self.head_size)
        return AttentionOptions(*heads, self.causal, dropout_rate, self.counters, self.index)

    # ONNX export.

    def export_onnx(self, graph: Exporter, x: str, memory: str | None = None) -> str:
        length, channels = self.output_shape
        queries = self._export_heads(graph, x, 0, [0, 2, 1, 3])
        logits = graph.op("MatMul", queries, self._export_heads(graph, memory or x, 1, [0, 2, 3, 1]))
        logits = graph.op("Mul", logits, math.sqrt(self.heads / channels))
        key_positions = np.arange(self.key_length)
        key_lengths = graph.memory_lengths if memory else graph.lengths
        mask = None
        if self.causal:  # the causal mask also hides the padding, which comes last
            mask = graph.op("LessOrEqual", key_positions, np.arange(length)[:, None])
        elif key_lengths:
            mask = graph.op("Less", key_positions, graph.op("Reshape", key_lengths, [-1, 1, 1, 1]))
        if mask:
            logits = graph.op("Where", mask, logits, _MASKED_LOGIT)
        weights = graph.op("Softmax", logits, axis=-1)
        if mask and memory:  # an empty memory contributes nothing
            weights = graph.op("Where", mask, weights, 0.0)
        attended = graph.op("MatMul", weights, self._export_heads(graph, memory or x, 2, [0, 2, 1, 3]))
        attended = graph.op("Reshape", graph.op("Transpose", attended, perm=[0, 2, 1, 3]), [0, 0, -1])
        y = graph.op("MatMul", attended, self.out_weight.value)
        return graph.op("Add", y, self.output_bias.value) if self.output_bias else y

    def _export_heads(self, graph: Exporter, x: str, index: int, axes: list[int]) -> str:
        """Return the queries (0), keys (1) or values (2): (N, length, heads, size) permuted by `axes`."""
        channels = self.output_shape[1]
        boundaries = [channels, channels + self.key_channels]
        weights = self._get_in_weights()
        weight = weights[index] if len(weights) > 1 else np.split(weights[0], boundaries, 1)[index]
        heads = graph.op("MatMul", x, weight)
        if self.in_bias:
            heads = graph.op("Add", heads, np.split(self.in_bias.value, boundaries)[index])
        heads = graph.op("Reshape", heads, [0, 0, weight.shape[1] // self.head_size, -1])
        if self.rotary and index < 2:
            table = self._rotary_table[: self.key_length if index else self.output_shape[0]]
            cosines, sines = table[:, :1], table[:, 1:]
            swapped_halves = np.roll(np.arange(self.head_size), self.head_size // 2)
            partners = graph.op("Gather", heads, swapped_halves, axis=3)
            heads = graph.op(
                "Add",
                graph.op("Mul", heads, np.tile(cosines, 2)),
                graph.op("Mul", partners, np.concatenate([-sines, sines], 2)),
            )
        if index and self.key_head_count < self.heads:
            key_head_indices = np.arange(self.key_head_count).repeat(self.heads // self.key_head_count)
            heads = graph.op("Gather", heads, key_head_indices, axis=2)
        return graph.op("Transpose", heads, perm=axes)


@cache_for_inference
def _regroup_weights(weights: tuple[np.ndarray, ...], channels: int) -> list[np.ndarray]:
    """Return the input projections `weights` as one matrix for the queries, and one for keys and values."""
    column_count = sum(weight.shape[1] for weight in weights)
    shapes = [(channels, channels), (len(weights[-1]), column_count - channels)]
    regrouped = [allocate_array(shape, weights[0].dtype) for shape in shapes]
    _copy_columns(weights, regrouped)
    return regrouped


def _copy_columns(sources: Sequence[np.ndarray], targets: Sequence[np.ndarray]) -> None:
    """Copy the columns of the matrices `sources` to `targets`, which divide the same columns differently."""
    source_starts = np.cumsum([0, *(source.shape[1] for source in sources)]).tolist()
    start = 0
    for target in targets:
        stop = start + target.shape[1]
        overlapping = [
            index
            for index in range(len(sources))
            if source_starts[index] < stop and start < source_starts[index + 1]
        ]
        if len(overlapping) == 1:
            copy_along_axis(sources[overlapping[0]], target, 1, source_starts[overlapping[0]] - start)
        else:
            copy_fused(
                Prologue.concatenate([Prologue(sources[index]) for index in overlapping]), Epilogue(target)
            )
        start = stop
