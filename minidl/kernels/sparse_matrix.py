"""A sparse matrix in coordinate format, and its product with a dense one."""

from typing import NamedTuple

import numpy as np

from minidl.kernels.dispatch import load_kernel_module


class SparseMatrix(NamedTuple):
    """Entry k is `values[k]` at (`rows[k]`, `columns[k]`). The indices are int32, in any order."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    shape: tuple[int, int]

    def transpose(self) -> SparseMatrix:
        return SparseMatrix(self.columns, self.rows, self.values, (self.shape[1], self.shape[0]))

    def __matmul__(self, dense: np.ndarray) -> np.ndarray:
        """Return the product with `dense` (columns, C), which has the dtype of `values`."""
        if len(dense) != self.shape[1]:
            raise ValueError(f"cannot multiply matrices of the shapes {self.shape} and {dense.shape}")
        out = np.empty((self.shape[0], dense.shape[1]), dense.dtype)
        module = load_kernel_module("elementwise", dense.dtype)
        module.SparseProduct(self.rows, self.columns, self.values, np.ascontiguousarray(dense), out).launch()
        return out
