"""Assertions that compare arrays and gradients with NumPy reference implementations."""

import numpy as np

FINITE_DIFFERENCE_STEP = 1e-7


def assert_close(actual, expected, tolerance=None):
    """Assert a small relative error in the L2 norm. The default `tolerance` suits the dtype of `actual`."""
    actual = np.asarray(actual)
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    tolerance = tolerance or (1e-5 if actual.dtype == np.float32 else 1e-12)
    assert np.linalg.norm(actual - expected) <= tolerance * max(np.linalg.norm(expected), 1e-30)


def assert_gradient(function, x, gradient, seed=0):
    """Assert that `gradient` is that of the scalar float64 `function` at `x`, by central differences."""
    rng = np.random.default_rng(seed)
    assert gradient.shape == x.shape
    for _ in range(3):
        direction = rng.standard_normal(x.shape)
        step = FINITE_DIFFERENCE_STEP * direction
        numerical = (function(x + step) - function(x - step)) / (2 * FINITE_DIFFERENCE_STEP)
        assert abs(np.sum(gradient * direction) - numerical) <= 1e-4 * np.linalg.norm(gradient) + 1e-7
