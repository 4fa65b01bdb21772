"""Turns a network's encoded inputs into the features of a linear model, with rows of about unit length.

`extract` has no state, and reduces one batch. `fit` and `transform` take lists of its results.
"""

import math
from typing import NamedTuple

import numpy as np

from minidl.kernels.sparse_matrix import SparseMatrix
from minidl.kernels.tfidf import compute_idf, count_ngrams

MAX_POOLED_MEANS = 768  # 16 by 16 cells of a color image
CELLS_PER_DEVIATION = 4  # along each axis: a standard deviation needs a larger region than a mean does
TERM_COST = 4  # an entry of a sparse matrix takes the time and memory of this many dense values


class PooledValues:
    """A flat input as it is. Of an image or a signal, each channel's local means and standard deviations."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.description = "the encoded input" if len(shape) == 1 else "the pooled input"

    def extract(self, inputs: np.ndarray) -> np.ndarray:
        if inputs.ndim == 2:
            return inputs
        # The axes get about equally many cells; what a short one cannot use goes to the longer ones.
        cell_counts = list(inputs.shape[1:-1])
        remaining_count = MAX_POOLED_MEANS / inputs.shape[-1]
        for rank, axis in enumerate(np.argsort(cell_counts)):
            even_count = max(1, round(remaining_count ** (1 / (len(cell_counts) - rank))))
            cell_counts[axis] = min(cell_counts[axis], even_count)
            remaining_count /= cell_counts[axis]
        region_counts = [math.ceil(count / CELLS_PER_DEVIATION) for count in cell_counts]
        variances = _pool_means(inputs**2, region_counts) - _pool_means(inputs, region_counts) ** 2
        variances *= math.prod(cell_counts) / math.prod(region_counts)  # a region weighs as much as its cells
        return np.hstack([_pool_means(inputs, cell_counts), np.sqrt(variances.clip(0))])

    def fit(self, batches: list[np.ndarray], max_feature_count: int) -> None:
        row_count = sum(map(len, batches))
        self._mean = np.sum([batch.sum(0) for batch in batches], 0) / row_count
        squares = sum(float(np.square(batch - self._mean).sum()) for batch in batches)
        self._length = math.sqrt(squares / row_count) or 1.0

    def transform(self, batches: list[np.ndarray]) -> np.ndarray:
        features = np.concatenate(batches, dtype=np.float32)
        features -= self._mean
        features /= self._length
        return features


def _pool_means(inputs: np.ndarray, cell_counts: list[int]) -> np.ndarray:
    """Return the (N, cells * channels) means of `inputs` (N, ..., channels) over a grid of `cell_counts`."""
    for axis, cell_count in enumerate(cell_counts, start=1):
        length = inputs.shape[axis]
        if cell_count < length:
            starts = np.arange(cell_count) * length // cell_count
            sizes = np.diff(starts, append=length).astype(np.float32)
            inputs = np.add.reduceat(inputs, starts, axis)
            inputs /= sizes.reshape(-1, *[1] * (inputs.ndim - axis - 1))
    return inputs.reshape(len(inputs), -1)


class TermCounts(NamedTuple):
    """The distinct terms of each sample of a batch, one sample after another."""

    terms: np.ndarray
    counts: np.ndarray
    row_lengths: np.ndarray

    @property
    def size(self) -> int:
        return TERM_COST * len(self.terms)


class TermFrequencies:
    """The sublinear TF-IDF of tokens and of their bigrams. For a single id, that is its one-hot encoding."""

    def __init__(self, shape: tuple[int, ...], vocabulary: int) -> None:
        self.description = "one-hot ids" if shape == (1,) else "TF-IDF"
        self._vocabulary = vocabulary

    def extract(self, tokens: np.ndarray) -> TermCounts:
        hashes, counts = count_ngrams(np.ascontiguousarray(tokens, np.int32), 2, np.float32)
        is_term = hashes >= 0
        return TermCounts(hashes[is_term], counts[is_term], is_term.sum(1))

    def fit(self, batches: list[TermCounts], max_feature_count: int) -> None:
        """Keep the `max_feature_count` terms that occur in the most samples."""
        terms, _, row_lengths = map(np.concatenate, zip(*batches, strict=True))
        terms, frequencies = np.unique(terms, return_counts=True)
        is_useful = (terms <= self._vocabulary) | (frequencies > 1)  # most bigrams never recur
        terms, frequencies = terms[is_useful], frequencies[is_useful]
        kept = np.sort(np.argsort(-frequencies, kind="stable")[:max_feature_count])
        self._terms = terms[kept]
        self._idf = compute_idf(frequencies[kept], len(row_lengths))

    def transform(self, batches: list[TermCounts]) -> SparseMatrix:
        terms, counts, row_lengths = map(np.concatenate, zip(*batches, strict=True))
        columns = np.searchsorted(self._terms, terms).astype(np.int32)
        is_known = np.append(self._terms, np.int32(-1))[columns] == terms
        rows = np.arange(len(row_lengths), dtype=np.int32).repeat(row_lengths)[is_known]
        columns = columns[is_known]
        values = (1 + np.log(counts[is_known])) * self._idf[columns]
        values /= np.sqrt(np.bincount(rows, values**2))[rows]
        return SparseMatrix(rows, columns, values.astype(np.float32), (len(row_lengths), len(self._terms)))
