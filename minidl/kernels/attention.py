"""Multi-head scaled dot-product attention, with grouped keys and rotary positions."""

from typing import NamedTuple

import numpy as np

from minidl.kernels.dispatch import load_kernel_module
from minidl.kernels.memory import allocate_array


class Projection(NamedTuple):
    """Projected sequences. Each position starts with any queries, and ends with any keys and then values.

    Self-attention passes the same object as `queries` and `keys`.
    """

    values: np.ndarray
    """(N, length, channels)."""
    lengths: np.ndarray | None = None
    """int32 (N,). Positions from `lengths[n]` on are padding: masked as keys, and with an output of 0."""


class AttentionOptions(NamedTuple):
    """The options of an attention layer. `counters` and `layer_index` determine the dropout masks."""

    head_count: int
    key_head_count: int
    head_size: int
    causal: bool
    dropout: float
    counters: np.ndarray
    layer_index: int


def _allocate_output(queries: Projection, options: AttentionOptions) -> np.ndarray:
    shape = (*queries.values.shape[:2], options.head_count * options.head_size)
    return allocate_array(shape, queries.values.dtype)


def compute_attention(
    queries: Projection, keys: Projection, options: AttentionOptions, integer_bits: int | None = None
) -> np.ndarray:
    """Return the concatenated outputs of the heads, (N, query length, C). Without any key they are 0.

    If `integer_bits` is 8, the products are in int8 where that is faster. In int16 it never is.
    """
    out = _allocate_output(queries, options)
    module = load_kernel_module("attention", out.dtype)
    if integer_bits == 8 and not options.causal and options.head_size % module.integer_head_multiple == 0:
        module.IntegerAttentionForward(queries, keys, options, out).launch()
    else:
        module.AttentionForward(queries, keys, options, out).launch()
    return out


def compute_attention_backward(
    queries: Projection, keys: Projection, options: AttentionOptions, dy: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradients of `queries` and `keys`, one array in self-attention, given the output's `dy`."""
    query_grad = allocate_array(queries.values.shape, dy.dtype)
    key_grad = query_grad if keys is queries else allocate_array(keys.values.shape, dy.dtype)
    module = load_kernel_module("attention", dy.dtype)
    module.AttentionBackward(queries, keys, options, dy, query_grad, key_grad).launch()
    return query_grad, key_grad


def compute_attention_step(
    qkv: Projection, kv_cache: np.ndarray, position: np.ndarray, options: AttentionOptions
) -> np.ndarray:
    """Return the causal self-attention output (N, 1, C) of one decoding step.

    Its keys and values are first stored in `kv_cache` (N, max length, channels) at `position`, int32 (1,).
    """
    out = _allocate_output(qkv, options)
    options = options._replace(causal=False)  # the cache holds no later position
    module = load_kernel_module("attention", out.dtype)
    module.AttentionDecodeStep(qkv, Projection(kv_cache), position, options, out).launch()
    return out


def build_rotary_table(length: int, head_size: int, base: float, dtype: np.dtype) -> np.ndarray:
    """Return (length, 2, head_size / 2): the cosine and the sine of position * base ** (-2 i / head_size)."""
    angles = np.outer(np.arange(length), base ** -(np.arange(0, head_size, 2) / head_size))
    return np.stack([np.cos(angles), np.sin(angles)], 1).astype(dtype)


def rotate_heads(
    x: np.ndarray, table: np.ndarray, head_count: int, position: np.ndarray | None, inverse: bool
) -> None:
    """Rotate the first `head_count` heads of `x` (N, length, C) in place, by the angles of `table`.

    In a stream, `position`, int32 (1,), is that of `x`. The `inverse` rotation is the backward pass.
    """
    load_kernel_module("attention", x.dtype).RotateHeads(x, table, head_count, position, inverse).launch()
