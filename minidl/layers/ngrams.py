"""Layers for long token sequences: a bag of n-grams reads them whole, and `truncate` shortens them."""

from collections.abc import Iterator
from typing import Annotated

import numpy as np

from minidl import kernels
from minidl.config import Count, Limits
from minidl.kernels import tfidf
from minidl.kernels.copying import copy_along_axis
from minidl.layers import Exporter, Layer, Shape, register_layer

_MIN_NORM = 1e-12  # of an empty sequence's TF-IDF vector, which stays zero


@register_layer("ngram_bag")
class NgramBag(Layer):
    """A sparse linear layer on the TF-IDF vector of a token sequence's n-grams. Its weights start at 0.

    An n-gram that occurs c times has the value (1 + ln c) * idf, divided by the vector's norm. The idf is
    1 + ln((1 + n) / (1 + d)), where d of the n training samples have the n-gram. The n-grams are hashed to
    buckets, and each bucket keeps its most frequent one. Any other n-gram only adds to the norm, with d = 1.
    """

    size: Count
    """The number of outputs."""
    ngrams: Count = 2
    """The number of tokens in the longest n-grams."""
    buckets: Annotated[int, Limits(ge=tfidf.MIN_BUCKET_COUNT, le=tfidf.HASH_MODULUS)] = 65536
    """The number of rows of weights, and so the largest number of n-grams that it knows."""

    recorded = True
    takes_tokens = True
    stores_samples = False
    padded_places = "ignored"

    def setup(self, shape: Shape) -> Shape:
        self.weight = self.param("weight", (self.buckets, self.size))
        # Until it is fitted, it knows the single tokens, each with an idf of 1.
        self.terms = self.state("terms", (self.buckets + 1, 2), lambda rng, shape: np.full(shape, (0.0, 1.0)))
        return (self.size,)

    def count_multiplications(self, output_shape: Shape) -> int:
        return 0

    def fit_batches(self, batches: Iterator[np.ndarray]) -> None:
        """Select the n-grams and compute their idf, unless pretrained weights have brought theirs."""
        if not self.weight.value.any():
            self.terms.value[...] = tfidf.fit_vocabulary(batches, self.ngrams, self.buckets)

    def forward(self, tokens: np.ndarray) -> np.ndarray:
        indices, weights = self.saved = tfidf.compute_tfidf(tokens, self.ngrams, self.terms.value)
        return tfidf.sum_weighted_rows(
            indices, weights, self.weight.value, self.buffer((len(tokens), self.size))
        )

    def backward(self, dy: np.ndarray, tokens: np.ndarray) -> None:
        if not self.frozen:
            indices, weights = self.saved
            tfidf.sum_weighted_rows_backward(indices, weights, dy, self.weight.grad)

    def export_onnx(self, graph: Exporter, tokens: str) -> str:
        keys, idf = self.terms.value.T
        hashes, is_ngram = self._export_hashes(graph, tokens)
        buckets = graph.op("Mod", hashes, self.buckets)
        expected_keys = graph.op("Gather", keys.astype(np.int64), buckets)
        is_known = graph.op("Equal", graph.op("Div", hashes, self.buckets), expected_keys)
        known_counts = graph.op("Where", is_known, is_ngram, 0.0)
        unknown_values = graph.op("Mul", graph.op("Sub", is_ngram, known_counts), idf[-1])

        shape = graph.op("Concat", graph.op("Shape", tokens, end=1), [self.buckets], axis=0)
        zeros = graph.op("ConstantOfShape", shape)
        counts = graph.op("ScatterElements", zeros, buckets, known_counts, axis=1, reduction="add")
        frequencies = graph.op(
            "Add", graph.op("Min", counts, 1.0), graph.op("Log", graph.op("Max", counts, 1.0))
        )
        values = graph.op("Mul", frequencies, idf[:-1])
        norms = graph.op("ReduceL2", graph.op("Concat", values, unknown_values, axis=1), axes=[1])
        values = graph.op("Div", values, graph.op("Max", norms, _MIN_NORM))
        return graph.op("MatMul", values, self.weight.to_stored_layout())

    def _export_hashes(self, graph: Exporter, tokens: str) -> tuple[str, str]:
        """Return the int64 hashes (N, K) of all n-grams, and floats that are 0 where they reach padding."""
        (length,) = graph.input_shapes[0]
        ids = graph.op("Add", graph.op("CastLike", tokens, 0), 1)  # padding becomes 0
        hashes = [ids]
        last_ids = [ids]
        for offset in range(1, min(self.ngrams, length)):
            last_ids.append(graph.op("Slice", ids, [offset], [length], [1]))
            prefixes = graph.op("Mul", graph.op("Slice", hashes[-1], [0], [-1], [1]), tfidf.HASH_MULTIPLIER)
            hashes.append(graph.op("Mod", graph.op("Add", prefixes, last_ids[-1]), tfidf.HASH_MODULUS))
        is_ngram = graph.op("Greater", graph.op("Concat", *last_ids, axis=1), 0)
        return graph.op("Concat", *hashes, axis=1), graph.op("CastLike", is_ngram, 0.0)


@register_layer("truncate")
class Truncate(Layer):
    """Keeps the first tokens of a sequence, for layers that cannot afford all of them."""

    length: Count
    """The maximum number of tokens to keep."""

    recorded = True
    takes_tokens = True
    outputs_tokens = True
    padded_places = "ignored"

    def setup(self, shape: Shape) -> Shape:
        return (min(self.length, shape[0]),)

    def forward(self, tokens: np.ndarray) -> np.ndarray:
        out = kernels.allocate_array((len(tokens), min(self.length, tokens.shape[1])), tokens.dtype)
        copy_along_axis(tokens.view(np.float32), out.view(np.float32), axis=1)  # it only moves bytes
        return out

    def export_onnx(self, graph: Exporter, tokens: str) -> str:
        return graph.op("Slice", tokens, [0], [self.length], [1])
