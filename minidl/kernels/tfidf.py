"""TF-IDF of the n-grams of token sequences, as sparse vectors, and their product with a table.

An n-gram is known by its hash, which for one token is its id plus 1.
A vocabulary has buckets, each for the most frequent n-gram that hashes to it.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import DTypeLike

from minidl.kernels.dispatch import load_kernel_module
from minidl.kernels.memory import allocate_array

# The polynomial hash of pyx/elementwise/ngrams.pxi. Stored vocabularies depend on it.
HASH_MULTIPLIER = 1_000_003
HASH_MODULUS = 2**31 - 1
MIN_BUCKET_COUNT = 2**7  # so that a hash divided by it is exact in float32
_MAX_FITTED_NGRAM_COUNT = 2**25  # bounds the memory of fitting; further samples are not read


def count_ngrams(tokens: np.ndarray, max_order: int, dtype: DTypeLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the int32 hashes (N, K) of each sample's distinct n-grams, padded with -1, and their counts."""
    shape = (len(tokens), tokens.shape[1] * max_order)
    hashes = allocate_array(shape, np.int32)
    counts = allocate_array(shape, dtype)
    load_kernel_module("elementwise", counts.dtype).CountNgrams(tokens, max_order, hashes, counts).launch()
    return hashes, counts


def compute_idf(document_frequencies: np.ndarray, sample_count: int) -> np.ndarray:
    """Return the smoothed inverse document frequencies."""
    return 1 + np.log((1 + sample_count) / (1 + document_frequencies))


def fit_vocabulary(batches: Iterable[np.ndarray], max_order: int, bucket_count: int) -> np.ndarray:
    """Return the vocabulary (bucket_count + 1, 2) for `batches` of int32 tokens (N, length).

    A row has its n-gram's hash divided by `bucket_count`, or -1, and its idf. The last is for all others.
    """
    sample_count = ngram_count = 0
    chunks = []
    for tokens in batches:
        hashes, _ = count_ngrams(tokens, max_order, np.float32)
        chunks.append(hashes[hashes >= 0])
        sample_count += len(tokens)
        ngram_count += len(chunks[-1])
        if ngram_count > _MAX_FITTED_NGRAM_COUNT:
            break
    hashes, frequencies = np.unique(np.concatenate(chunks), return_counts=True)
    # With its frequency in the high bits, the largest entry of a bucket is its most frequent n-gram.
    entries = np.full(bucket_count + 1, -1, np.int64)
    np.maximum.at(entries, hashes % bucket_count, frequencies << 32 | hashes)
    keys = np.where(entries < 0, -1, (entries & 0xFFFFFFFF) // bucket_count)
    idf = compute_idf(np.maximum(entries >> 32, 1), sample_count)
    return np.stack([keys, idf], axis=1).astype(np.float32)


def compute_tfidf(
    tokens: np.ndarray, max_order: int, vocabulary: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the TF-IDF of int32 `tokens` (N, length): bucket indices (N, K), padded with -1, and weights."""
    indices, weights = count_ngrams(tokens, max_order, vocabulary.dtype)
    load_kernel_module("elementwise", vocabulary.dtype).WeighNgrams(indices, weights, vocabulary).launch()
    return indices, weights


def sum_weighted_rows(
    indices: np.ndarray, weights: np.ndarray, table: np.ndarray, out: np.ndarray
) -> np.ndarray:
    """Fill and return `out` (N, C): the product of `compute_tfidf`'s vectors with `table`."""
    load_kernel_module("elementwise", table.dtype).EmbeddingBag(indices, weights, table, False, out).launch()
    return out


def sum_weighted_rows_backward(
    indices: np.ndarray, weights: np.ndarray, dy: np.ndarray, grad: np.ndarray
) -> None:
    """Fill the table's gradient `grad` (rows, C) from `dy` (N, C)."""
    load_kernel_module("elementwise", grad.dtype).EmbeddingBag(indices, weights, dy, True, grad).launch()
