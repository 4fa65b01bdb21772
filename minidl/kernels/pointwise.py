"""The dropout kernel."""

import numpy as np

from minidl.kernels.dispatch import load_kernel_module


def apply_dropout(
    x: np.ndarray, out: np.ndarray, rate: float, counters: np.ndarray, layer_index: int
) -> np.ndarray:
    """Write the inverted dropout of `x` (N, ...) to `out`, and return it.

    The mask depends only on `layer_index` and the int64 `counters` (seed, step, index of the first sample),
    so the same call on dy gives the gradient.
    """
    load_kernel_module("elementwise", x.dtype).Dropout(x, out, rate, counters, layer_index).launch()
    return out
