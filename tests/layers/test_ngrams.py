import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

import minidl
from minidl.kernels import tfidf

VOCABULARY = 9


def make_tokens(count, length, seed=0):
    rng = np.random.default_rng(seed)
    tokens = rng.integers(VOCABULARY, size=(count, length), dtype=np.int32)
    tokens[np.arange(length) >= rng.integers(length + 1, size=(count, 1))] = -1
    return tokens


def to_dense(indices, weights, bucket_count):
    dense = np.zeros((len(indices), bucket_count))
    rows, positions = np.nonzero(indices >= 0)
    dense[rows, indices[rows, positions]] = weights[rows, positions]
    return dense


def make_config(*layers, length=40):
    data = {"name": "text", "type": "data", "token_conf": {"vocabulary": VOCABULARY, "length": length}}
    return {"layers": [data, *layers], "loss": "mse"}


@pytest.mark.parametrize("max_order", [1, 2, 3])
def test_tfidf_matches_scikit_learn(max_order):
    tokens = make_tokens(30, 40)
    texts = [" ".join(f"t{token}" for token in row if token >= 0) for row in tokens]
    expected = TfidfVectorizer(ngram_range=(1, max_order), sublinear_tf=True).fit_transform(texts).toarray()
    bucket_count = 300_007  # no two of these n-grams collide
    vocabulary = tfidf.fit_vocabulary(np.split(tokens, 3), max_order, bucket_count)
    actual = to_dense(*tfidf.compute_tfidf(tokens, max_order, vocabulary), bucket_count)
    actual = actual[:, actual.any(0)]
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual @ actual.T, expected @ expected.T, atol=1e-5)  # in any column order


def test_a_bucket_keeps_its_most_frequent_ngram_and_others_only_add_to_the_norm():
    frequent, rare, unseen = 5, 5 + 128, 5 + 256
    vocabulary = tfidf.fit_vocabulary([np.array([[rare], [frequent], [frequent]], np.int32)], 1, 128)
    tokens = np.array([[frequent, -1], [rare, unseen], [unseen, frequent]], np.int32)
    actual = to_dense(*tfidf.compute_tfidf(tokens, 1, vocabulary), 128)
    known_idf, unknown_idf = 1 + np.log(4 / 3), 1 + np.log(4 / 2)
    np.testing.assert_allclose(actual.sum(1), [1, 0, known_idf / np.hypot(known_idf, unknown_idf)], rtol=1e-6)


def test_products_match_dense_ones():
    rng = np.random.default_rng(0)
    tokens = make_tokens(7, 40)
    indices, weights = tfidf.compute_tfidf(tokens, 3, tfidf.fit_vocabulary([tokens], 3, 128))
    dense = to_dense(indices, weights, 128)
    table, dy = rng.standard_normal((128, 5), np.float32), rng.standard_normal((7, 5), np.float32)
    output = tfidf.sum_weighted_rows(indices, weights, table, np.full_like(dy, np.nan))
    grad = np.full_like(table, np.nan)
    tfidf.sum_weighted_rows_backward(indices, weights, dy, grad)
    np.testing.assert_allclose(output, dense @ table, atol=1e-5)
    np.testing.assert_allclose(grad, dense.T @ dy, atol=1e-5)


@pytest.mark.parametrize("width", [3, 11, 40])
def test_truncate_equals_a_shorter_input(width):
    layers = [
        {"name": "embedding", "type": "embedding", "size": 4, "deviation": 1},
        {"name": "attention", "type": "attention", "heads": 2},
        {"type": "global_pool", "pool_type": "avg"},
    ]
    model = minidl.build(make_config({"type": "truncate", "length": 10}, *layers))
    reference = minidl.build(make_config(*layers, length=10))
    reference.load_state_dict(model.state_dict())
    tokens = make_tokens(6, width)
    np.testing.assert_allclose(model.forward(tokens), reference.forward(tokens[:, :10]), atol=1e-6)
    model.compute_gradients(tokens, np.ones((6, 4)))
    reference.compute_gradients(tokens[:, :10], np.ones((6, 4)))
    np.testing.assert_allclose(model.grads, reference.grads, atol=1e-6)
