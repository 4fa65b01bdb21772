"""The distance from a memory bank of training vectors, as in PatchCore (Roth et al., 2022)."""

import math
from collections.abc import Iterator

import numpy as np

from minidl.config import Count
from minidl.diagnostics import report_info
from minidl.errors import UserError
from minidl.kernels.dense import compute_dense
from minidl.kernels.fusion import Epilogue, Prologue
from minidl.layers import Exporter, Layer, Shape, register_layer

_EXCLUDED_SIMILARITY = -1e35  # of an empty slot. It is finite, as every stored value must be
_MAX_SIMILARITY_COUNT = 2**20  # that are held at a time
_CANDIDATES_PER_SLOT = 4  # bounds the time and memory of fitting; further training samples are not read


@register_layer("nearest_neighbors")
class NearestNeighbors(Layer):
    """The mean Euclidean distance from each vector of channels to its nearest training vectors.

    The vectors are stored in the model before the first step, so the layers before it must be frozen. If they
    exceed `size`, a random subset is stored. The output has one channel.
    """

    size: Count = 16384
    """The largest number of stored vectors."""
    neighbors: Count = 1
    """The number of nearest vectors whose distances are averaged."""
    frozen: bool = True
    """It has no trainable parameters."""

    def setup(self, shape: Shape) -> Shape:
        if self.neighbors > self.size:
            raise ValueError(f"neighbors ({self.neighbors}) must not exceed size ({self.size})")
        self.memory = self.state("memory", (shape[-1], self.size))
        # Minus half of each squared norm, so that x @ memory + bias is largest for the nearest vector.
        self.bias = self.state("bias", self.size)
        return (*shape[:-1], 1)

    def fit_batches(self, batches: Iterator[np.ndarray]) -> None:
        candidates = []
        for batch in batches:
            candidates.append(batch.reshape(-1, batch.shape[-1]))
            if sum(map(len, candidates)) >= _CANDIDATES_PER_SLOT * self.size:
                break
        vectors = np.concatenate(candidates)
        vectors = vectors[np.random.default_rng(self.memory.seed).permutation(len(vectors))[: self.size]]
        count = len(vectors)
        if count < self.neighbors:
            raise UserError(
                f"layer {self.name!r}: neighbors is {self.neighbors}, but training has only {count} vectors"
            )
        self.memory.value[:, :count] = vectors.T
        self.memory.value[:, count:] = 0
        self.bias.value[:count] = np.square(vectors).sum(1) / -2
        self.bias.value[count:] = _EXCLUDED_SIMILARITY
        self._report_stored_samples()

    def _report_stored_samples(self) -> None:
        report_stored_samples(int(np.count_nonzero(self.bias.value > _EXCLUDED_SIMILARITY / 2)))

    def forward(self, x: np.ndarray) -> np.ndarray:
        # The product selects the neighbors. Its rounding error would swamp a small distance.
        vectors = x.reshape(-1, x.shape[-1])
        self.saved = _find_nearest(vectors, self.memory.value, self.bias.value, self.neighbors)
        distances = np.linalg.norm(vectors[:, None] - self.memory.value.T[self.saved], axis=-1)
        return distances.mean(1).reshape(*x.shape[:-1], 1)

    def backward(self, dy: np.ndarray, x: np.ndarray) -> np.ndarray:
        differences = x.reshape(-1, 1, x.shape[-1]) - self.memory.value.T[self.saved]
        distances = np.linalg.norm(differences, axis=-1, keepdims=True)
        return dy * (differences / np.where(distances > 0, distances, 1)).mean(1).reshape(x.shape)

    def export_onnx(self, graph: Exporter, x: str) -> str:
        self._report_stored_samples()
        memory = graph.op("Identity", self.memory.value.T)
        products = graph.op("MatMul", x, graph.op("Transpose", memory))
        similarities = graph.op("Add", products, self.bias.value)
        _, indices = graph.op_with_outputs(2, "TopK", similarities, [self.neighbors])
        differences = graph.op("Sub", graph.op("Unsqueeze", x, [-2]), graph.op("Gather", memory, indices))
        distances = graph.op("ReduceL2", differences, axes=[-1], keepdims=0)
        return graph.op("ReduceMean", distances, axes=[-1])


def report_stored_samples(count: int) -> None:
    """Tell the user that the model holds `count` vectors of training data."""
    report_info(
        "model-stores-samples",
        f"The model stores {count:,} vectors of its training samples, from which those can be recovered "
        "wholly or in part. Share it only as you would the data.",
    )


def _find_nearest(vectors: np.ndarray, memory: np.ndarray, bias: np.ndarray, count: int) -> np.ndarray:
    """Return the (N, count) indices of the columns of `memory` (channels, size) nearest to `vectors`."""
    indices = np.empty((len(vectors), count), np.intp)
    block_size = min(len(vectors), math.ceil(_MAX_SIMILARITY_COUNT / len(bias)))
    buffer = np.empty((block_size, len(bias)), memory.dtype)
    for start in range(0, len(vectors), block_size):
        block = np.ascontiguousarray(vectors[start : start + block_size])
        similarities = buffer[: len(block)]
        compute_dense(Prologue(block), memory, Epilogue(similarities, shift=bias))
        for nearest in indices[start : start + block_size].T:
            nearest[:] = similarities.argmax(1)
            similarities[np.arange(len(block)), nearest] = -np.inf
    return indices
