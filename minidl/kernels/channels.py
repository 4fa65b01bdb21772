"""Kernels that work along the last axis of an array (..., C)."""

import numpy as np

from minidl.kernels.dispatch import load_kernel_module
from minidl.kernels.fusion import Epilogue, Prologue


def compute_softmax(x: np.ndarray, dy: np.ndarray | None, out: np.ndarray) -> np.ndarray:
    """Fill and return `out`: the softmax of `x` or, given `dy`, the gradient of x."""
    load_kernel_module("elementwise", x.dtype).Softmax(x, dy, out).launch()
    return out


def compute_maxout(x: np.ndarray, dy: np.ndarray | None, out: np.ndarray) -> np.ndarray:
    """Fill and return `out`: the maximum of each group of channels or, given `dy`, the gradient of x.

    The number of groups is the last dimension of `out`, or of `dy`.
    """
    load_kernel_module("elementwise", x.dtype).Maxout(x, dy, out).launch()
    return out


def compute_layer_norm(
    x: Prologue, weight: np.ndarray, bias: np.ndarray, eps: float, epilogue: Epilogue
) -> None:
    """Write the layer normalization of `x` through `epilogue`. `weight` and `bias` are (C,)."""
    module = load_kernel_module("operators", weight.dtype)
    module.LayerNorm(x.materialize(), None, epilogue, weight, bias, eps).launch()


def compute_layer_norm_backward(
    x: Prologue,
    dy: Prologue,
    weight: np.ndarray,
    eps: float,
    grads: tuple[np.ndarray | None, np.ndarray | None],
    epilogue: Epilogue | None,
) -> None:
    """Write the gradient of `x` through `epilogue`, if given.

    `grads` receives the gradients of the weight and the bias, or is (None, None).
    """
    module = load_kernel_module("operators", weight.dtype)
    module.LayerNorm(x.materialize(), dy.materialize(), epilogue, weight, None, eps, *grads).launch()
