"""Kernel ridge regression over stored training samples, and a linear model, blended with a network's output.

minidl/training/kernel_ridge.py fits it.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from minidl.kernels.dense import compute_dense
from minidl.kernels.fusion import Epilogue, Prologue
from minidl.layers.neighbors import report_stored_samples

# Added to each squared distance. At 0 the square root's slope, and so its rounding error, would be unbounded.
_DISTANCE_OFFSET = 1e-3
_MAX_SIMILARITY_COUNT = 2**20  # that are held at a time


def multiply_matrices(left: np.ndarray, right: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
    """Return the float32 (N, ...) product of `left` (N, K) and `right` (K, ...), plus `bias`.

    Unlike in NumPy's, a row's rounding does not depend on N.
    """
    left = np.ascontiguousarray(left, np.float32)
    matrix = np.ascontiguousarray(right, np.float32).reshape(len(right), -1)
    product = np.empty((len(left), matrix.shape[1]), np.float32)
    compute_dense(Prologue(left), matrix, Epilogue(product, shift=None if bias is None else bias.ravel()))
    return product.reshape(len(left), *right.shape[1:])


def compute_similarities(points: np.ndarray, memory: np.ndarray) -> np.ndarray:
    """Return the Laplace kernel exp(-distance), (N, size), of `points` (N, F) and `memory` (F, size)."""
    distances = multiply_matrices(-2 * points, memory, _compute_memory_terms(memory))
    distances += np.square(points).sum(1, keepdims=True)
    np.sqrt(np.abs(distances, out=distances), out=distances)
    return np.exp(np.negative(distances, out=distances), out=distances)


def _compute_memory_terms(memory: np.ndarray) -> np.ndarray:
    """Return the part (size,) of each squared distance that depends only on `memory` (F, size)."""
    return np.einsum("fs,fs->s", memory, memory) + np.float32(_DISTANCE_OFFSET)


class KernelRidge(NamedTuple):
    """Turns a network's `outputs` for the centered and scaled inputs `points` into

        network_weight * outputs + points @ linear_weights + similarities @ coefficients + bias

    All fields are float32 arrays, which the model file stores under their names.
    """

    center: np.ndarray
    """(features,) subtracted from the input."""
    scale: np.ndarray
    """(features,) multiplies the centered input."""
    memory: np.ndarray
    """(features, size): the training samples, as points. `size` is 0 if they did not help."""
    coefficients: np.ndarray
    """(size, members, outputs). An ensemble member's are 0 for the samples of its own fold."""
    linear_weights: np.ndarray
    """(features, members, outputs)."""
    bias: np.ndarray
    """(members, outputs)."""
    network_weight: np.ndarray
    """(1,)."""

    @property
    def sample_count(self) -> int:
        return len(self.coefficients)

    def blend_outputs(
        self, inputs: np.ndarray, outputs: np.ndarray, sample_folds: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the blend for `inputs` (N, features) and the network's `outputs` (N, outputs).

        It is out of fold if `sample_folds` (N,) is given, and otherwise the mean over the members.
        """
        points = ((inputs - self.center) * self.scale).astype(np.float32, copy=False)
        terms = np.empty((len(points), *self.bias.shape), np.float32)
        block_size = math.ceil(_MAX_SIMILARITY_COUNT / max(1, self.sample_count))
        for start in range(0, len(points), block_size):
            block = slice(start, start + block_size)
            terms[block] = multiply_matrices(points[block], self.linear_weights, self.bias)
            if self.sample_count:
                terms[block] += multiply_matrices(
                    compute_similarities(points[block], self.memory), self.coefficients
                )
        if sample_folds is None:
            return self.network_weight * outputs + terms.mean(1)
        return self.network_weight * outputs + terms[np.arange(len(terms)), sample_folds]

    def export_onnx(self, graph: Any, inputs: str, outputs: str) -> str:
        """Add the operators of `blend_outputs` to an ONNX `graph`, and return the name of their result."""
        op = graph.op
        points = op("Mul", op("Sub", inputs, self.center), self.scale)
        terms = op("Gemm", points, self.linear_weights.mean(1), self.bias.mean(0))
        if self.sample_count:
            report_stored_samples(self.sample_count)
            distances = op("Gemm", points, self.memory, _compute_memory_terms(self.memory), alpha=-2.0)
            distances = op("Add", distances, op("ReduceSumSquare", points, axes=[1]))
            similarities = op("Exp", op("Neg", op("Sqrt", op("Abs", distances))))
            terms = op("Gemm", similarities, self.coefficients.mean(1), terms)
        return op("Add", op("Mul", outputs, self.network_weight), terms)
