"""The per-channel arithmetic of batch normalization. Prologues and epilogues do the per-value work."""

from typing import NamedTuple

import numpy as np

from minidl.kernels.dispatch import load_kernel_module
from minidl.kernels.memory import allocate_array
from minidl.kernels.recording import cache_for_inference


class BatchNormParameters(NamedTuple):
    """The parameters and running statistics of a batch norm layer, each (C,), and its options."""

    weight: np.ndarray
    bias: np.ndarray
    running_mean: np.ndarray
    running_var: np.ndarray
    eps: float
    momentum: float


@cache_for_inference
def compute_coefficients(
    parameters: BatchNormParameters, input_bias: np.ndarray | None, sums: np.ndarray | None, count: int
) -> np.ndarray:
    """Return the coefficients (4, C): scale, shift, mean and inverse standard deviation.

    `sums` (2, C) holds the sum and the sum of squares of `count` values per channel, and updates the running
    statistics. If it is None, the running statistics are used. `input_bias` (C,) is the previous layer's
    bias, if that has not been added to the input.
    """
    coefficients = allocate_array((4, parameters.weight.size), parameters.weight.dtype)
    load_kernel_module("operators", coefficients.dtype).BatchNormCoefficients(
        sums,
        count,
        parameters.weight,
        parameters.bias,
        input_bias,
        parameters.running_mean,
        parameters.running_var,
        parameters.eps,
        parameters.momentum,
        coefficients,
    ).launch()
    return coefficients


def compute_gradients(
    coefficients: np.ndarray,
    sums: np.ndarray | None,
    count: int,
    grads: tuple[np.ndarray | None, np.ndarray | None, np.ndarray | None],
    dx_coefficients: np.ndarray | None,
) -> None:
    """Fill `grads`: the gradients (C,) of the weight, the bias and the previous layer's bias.

    `sums` (2, C) holds the sums of dy and of dy * (x - mean) over `count` values. `dx_coefficients` (2, C)
    receives b and c of dx = scale * dy + b * x + c; it is None if the running statistics were used.
    """
    module = load_kernel_module("operators", coefficients.dtype)
    module.BatchNormBackward(sums, count, coefficients, *grads, dx_coefficients).launch()
