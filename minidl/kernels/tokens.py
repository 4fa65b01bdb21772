"""Embedding lookup, and kernels for padded sequences (N, length, C) with int32 `lengths` (N,)."""

import numpy as np

from minidl.kernels.dispatch import load_kernel_module


def look_up_embeddings(tokens: np.ndarray, table: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Fill and return `out` (*tokens.shape, C): each int32 token's row of `table`, and zeros for padding."""
    load_kernel_module("elementwise", table.dtype).Embedding(tokens, table, out).launch()
    return out


def look_up_embeddings_backward(tokens: np.ndarray, dy: np.ndarray, grad: np.ndarray) -> None:
    """Fill the table's gradient `grad` (vocabulary, C) from `dy` (*tokens.shape, C)."""
    load_kernel_module("elementwise", grad.dtype).EmbeddingBackward(tokens, dy, grad).launch()


def zero_padding(x: np.ndarray, lengths: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Copy `x` to `out` with zeros from position `lengths[n]` on, and return `out`."""
    load_kernel_module("elementwise", x.dtype).ZeroPadding(x, lengths, out).launch()
    return out


def pool_sequences(
    x: np.ndarray, lengths: np.ndarray, is_max: bool, dy: np.ndarray | None, out: np.ndarray
) -> np.ndarray:
    """Fill and return `out` (N, C): the maximum or mean over the unpadded positions, or 0 if there are none.

    Given `dy`, `out` receives the gradient of `x`.
    """
    load_kernel_module("elementwise", x.dtype).SequencePool(x, lengths, is_max, dy, out).launch()
    return out
