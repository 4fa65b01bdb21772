"""Max and average pooling of images (N, H, W, C)."""

import numpy as np

from minidl.kernels.columns import Window
from minidl.kernels.dispatch import load_kernel_module
from minidl.kernels.fusion import Epilogue, Prologue


def compute_pooling(
    window: Window, is_max: bool, x: Prologue, epilogue: Epilogue, argmax: np.ndarray | None
) -> None:
    """Write the maximum or the mean of each window of `x` through `epilogue`.

    `argmax`, of the output's shape and dtype, receives the index of each maximum within its window.
    """
    module = load_kernel_module("operators", x.values.dtype)
    module.PoolForward(window, len(x.values), is_max, x, epilogue, argmax).launch()


def compute_pooling_backward(
    window: Window, is_max: bool, dy: Prologue, epilogue: Epilogue, argmax: np.ndarray | None
) -> None:
    """Write the input gradient through `epilogue`. Max pooling requires the forward pass's `argmax`."""
    module = load_kernel_module("operators", dy.values.dtype)
    module.PoolBackward(window, len(dy.values), is_max, dy, epilogue, argmax).launch()


def pool_regions(
    regions: np.ndarray, is_max: bool, images: np.ndarray, dy: np.ndarray | None, out: np.ndarray
) -> np.ndarray:
    """Fill and return `out`: the pooled rectangles (N, regions * C) or, given `dy`, the gradient of `images`.

    Each np.intp row of `regions` is (top, bottom, left, right, offset, stride). Channel c of that rectangle
    goes to index offset + c * stride of the sample's output.
    """
    load_kernel_module("elementwise", images.dtype).RegionPool(images, dy, out, regions, is_max).launch()
    return out
