"""The feature extraction of the `random_filters` layer, a variant of ROCKET."""

import numpy as np

from minidl.kernels.dispatch import load_kernel_module

TAPS = 9  # the kernel size of every filter
STATISTIC_COUNT = 5  # the number of pooled statistics of each filter's response


def pool_filter_responses(
    x: np.ndarray, banks: np.ndarray, weights: np.ndarray, biases: np.ndarray, position_weights: np.ndarray
) -> np.ndarray:
    """Return the pooled filter responses (N, banks * 5 * filters) of the signals `x` (N, length, C).

    Each np.intp row of `banks` is a dilation, whether the filters are differencing ones, and the width of a
    moving average. `weights` is (banks, TAPS, C, filters), and `biases` is (banks, filters).

    The first three statistics are sums of the response clipped to [0, 1], weighted by `position_weights`
    (banks, 3, length), whose first row must be ones. The others are the mean positive value and the maximum.
    """
    out = np.empty((len(x), STATISTIC_COUNT * biases.size), weights.dtype)
    x = np.ascontiguousarray(x, weights.dtype)
    module = load_kernel_module("random_filters", x.dtype)
    module.RandomFilterFeatures(x, banks, weights, biases, position_weights, out).launch()
    return out
