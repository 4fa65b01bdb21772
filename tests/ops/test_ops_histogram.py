"""ops.histogram against the NumPy reference."""

import tracemalloc

import numpy as np
import pytest
from support import ops_reference as reference

from minidl import ops
from minidl.errors import UserError

SPECIAL_VALUES = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1e-40, -1e-40, 3e38, -3e38]


def list_boundary_values(edges, dtype):
    """Return each edge, its neighbors in `dtype`, and the special values."""
    edges = np.asarray(edges, dtype)
    return np.concatenate(
        [edges, np.nextafter(edges, -np.inf), np.nextafter(edges, np.inf), np.array(SPECIAL_VALUES, dtype)]
    )


@pytest.mark.parametrize(
    ("bins", "low", "high"),
    [(1, 0, 1), (10, 0, 1), (200, -3, 3), (7, -1e30, 1e30), (999, 1e6, 1e6 + 1), (5, 0, 1e-42)],
)
def test_uniform_bins_are_exact_at_their_edges(variant, bins, low, high):
    edges = np.linspace(low, high, bins + 1)
    x = np.concatenate(
        [
            list_boundary_values(edges, variant),
            np.random.default_rng(0).uniform(low, high, 3000).astype(variant),
        ]
    )
    result = ops.histogram(x, bins=bins, range=(low, high))
    assert result.counts.dtype == np.int64 and len(result.counts) == bins + 3
    np.testing.assert_array_equal(result.counts, reference.count_by_edges(x, edges))
    np.testing.assert_array_equal(result.edges, edges)


def test_explicit_edges_are_exact(variant):
    rng = np.random.default_rng(0)
    wide = rng.standard_normal(500) * 10 ** rng.uniform(-30, 30, 500)
    clustered = [*(1 + rng.uniform(0, 1e-6, 100)), -1e9, 1e9]
    for edges in (
        [0.0],
        [-0.0, 0.0],
        [1, 1, 1, 2],
        [-np.inf, 0, np.inf],
        rng.standard_normal(1548),
        wide,
        clustered,
    ):
        edges = np.sort(edges)
        x = np.concatenate([list_boundary_values(edges, variant), rng.standard_normal(777).astype(variant)])
        np.testing.assert_array_equal(
            ops.histogram(x, edges=edges).counts, reference.count_by_edges(x, edges)
        )


@pytest.mark.parametrize("log", [(1e-12, 1e20, 1.1), (0.5, 8, 2), (1e-3, 7, 1.001), (1, 125, 5)])
def test_logarithmic_bins_follow_the_formula(variant, log):
    rng = np.random.default_rng(0)
    wide_range = rng.standard_normal(3000) * 10 ** rng.uniform(-15, 23, 3000)
    limits = [log[0], -log[0], log[1], -log[1]]
    x = np.concatenate([wide_range, rng.standard_normal(3000), limits, SPECIAL_VALUES]).astype(variant)
    np.testing.assert_array_equal(ops.histogram(x, log=log).counts, reference.count_logarithmic(x, *log))


def test_the_default_is_logarithmic():
    counts = ops.histogram(np.array([1.0, -1.0, 0.0, np.nan], np.float32)).counts
    assert len(counts) == 1550
    assert np.flatnonzero(counts).tolist() == [484, 774, 1064, 1549]


@pytest.mark.parametrize("size", [1, 17, 300_001])
def test_statistics_ignore_nan_and_are_summed_in_float64(variant, size):
    clean = (np.random.default_rng(0).standard_normal(size) * 1e20 + 1e21).astype(variant)
    result = ops.histogram(np.insert(clean, [0, size], np.nan))
    assert (result.counts.sum(), result.counts[-1]) == (size + 2, 2)
    assert (result.min, result.max) == (clean.min(), clean.max())
    exact = clean.astype(np.float64)
    np.testing.assert_allclose([result.sum, result.sum_squares], [exact.sum(), (exact**2).sum()], rtol=1e-12)


def test_empty_and_all_nan_input():
    for x, count in ((np.empty((0, 3), np.float32), 0), (np.full(3, np.nan), 3)):
        result = ops.histogram(x)
        assert (result.counts.sum(), result.sum, result.sum_squares) == (count, 0, 0)
        assert (result.min, result.max) == (np.inf, -np.inf)


def test_any_strides_without_a_copy(variant):
    base = np.random.default_rng(0).standard_normal((30, 40, 50, 12)).astype(variant)
    views = [
        base.T,
        base[::-1, ::3, 1:, ::-2],
        base[:, :39],
        base[..., 3],
        base[0, 0, 0, 0, ...],
        np.broadcast_to(base[0, 0], (200, 50, 12)),
    ]
    for view in views:
        expected = reference.count_by_edges(view, np.linspace(-2, 2, 21))
        np.testing.assert_array_equal(ops.histogram(view, bins=20, range=(-2, 2)).counts, expected)
    tracemalloc.start()
    ops.histogram(views[2], bins=20, range=(-2, 2))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < base.nbytes / 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edges": [2, 1]}, "sorted"),
        ({"edges": [0, np.nan]}, "NaN"),
        ({"edges": []}, "edges"),
        ({"edges": [[1, 2]]}, "edges"),
        ({"edges": ["a"]}, "edges"),
        ({"log": (1e-3, 1, 1)}, "rate"),
        ({"log": (0, 1, 2)}, "min"),
        ({"log": (1, 2)}, "log"),
        ({"log": (1e-12, 1e20, 1 + 1e-12)}, "at most"),
        ({"bins": 10, "range": (1, 1)}, "range"),
        ({"bins": 10, "range": (0, np.inf)}, "range"),
        ({"bins": 10}, "range"),
        ({"bins": 0, "range": (0, 1)}, "bins"),
        ({"bins": 10**12, "range": (0, 1)}, "at most"),
        ({"range": (0, 1), "edges": [1]}, "one of"),
    ],
)
def test_invalid_bins_are_rejected(options, message):
    with pytest.raises(UserError, match=message):
        ops.histogram(np.ones(3), **options)
