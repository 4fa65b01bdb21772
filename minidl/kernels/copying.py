"""Kernels that copy values without changing them: padding, cropping, slicing and transposition."""

import math

import numpy as np

from minidl.kernels.dispatch import load_kernel_module


def copy_region(source: np.ndarray, target: np.ndarray, axis: int, offsets: tuple[int, int]) -> np.ndarray:
    """Copy `source` into `target`, shifted by `offsets` along `axis - 1` and `axis`, and return `target`.

    Their shapes may differ only along those two axes. Offsets may be negative. Values outside `target` are
    dropped, and the rest of `target` is set to 0.
    """
    axis %= source.ndim
    inner_size = math.prod(source.shape[axis + 1 :])
    source_planes = source.reshape(-1, source.shape[axis - 1], source.shape[axis] * inner_size)
    target_planes = target.reshape(-1, target.shape[axis - 1], target.shape[axis] * inner_size)
    module = load_kernel_module("elementwise", source.dtype)
    module.CopyRegion(source_planes, target_planes, offsets[0], offsets[1] * inner_size).launch()
    return target


def copy_along_axis(source: np.ndarray, target: np.ndarray, axis: int, offset: int = 0) -> np.ndarray:
    """Copy `source` into `target`, shifted by `offset` along `axis`, zero the rest, and return `target`."""
    axis %= source.ndim
    source_rows = source.reshape(1, -1, *source.shape[axis:])
    target_rows = target.reshape(1, -1, *target.shape[axis:])
    copy_region(source_rows, target_rows, 2, (0, offset))
    return target


def transpose_matrices(matrices: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Write the transposes of `matrices` (N, rows, columns) to `out`, which may be flat; return it."""
    load_kernel_module("operators", out.dtype).Transpose(matrices, out).launch()
    return out
