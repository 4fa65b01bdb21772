"""Packs weights into the GEMM microkernel's panels, and sums per-thread partial weight gradients."""

from typing import TYPE_CHECKING

import numpy as np

from minidl.kernels.dispatch import load_kernel_module
from minidl.kernels.memory import allocate_array
from minidl.kernels.recording import cache_for_inference

if TYPE_CHECKING:
    from minidl.kernels.compiled_modules import WeightGradientKernel


def reshape_for_packing(weights: np.ndarray, matrix_count: int, groups: int) -> np.ndarray:
    """Return a view of `weights` (..., groups * columns) as (matrix_count, rows, groups, columns)."""
    return weights.reshape(matrix_count, -1, groups, weights.shape[-1] // groups)


def allocate_packed(matrices: np.ndarray, transposed: bool, count: int) -> np.ndarray:
    """Return an uninitialized array (count, groups, packed size) for matrices from `reshape_for_packing`."""
    _, rows, groups, columns = matrices.shape
    module = load_kernel_module("operators", matrices.dtype)
    size = module.get_packed_size(columns, rows) if transposed else module.get_packed_size(rows, columns)
    return allocate_array((count, groups, size), matrices.dtype)


@cache_for_inference
def pack_weights(weights: np.ndarray, matrix_count: int, groups: int, transposed: bool) -> np.ndarray:
    """Return the matrices of `weights`, or their transposes, packed: (matrix_count, groups, packed size)."""
    matrices = reshape_for_packing(weights, matrix_count, groups)
    packed = allocate_packed(matrices, transposed, matrix_count)
    load_kernel_module("operators", weights.dtype).PackWeights(matrices, transposed, packed).launch()
    return packed


def reduce_weight_gradient(kernel: WeightGradientKernel, grad: np.ndarray | None) -> None:
    """Sum a launched kernel's `partials` into `grad`, unless it wrote there directly, and release them."""
    if grad is not None and kernel.partials is not None and kernel.partials is not grad:
        load_kernel_module("operators", grad.dtype).SumPartials(kernel.partials, grad).launch()
    kernel.partials = None
