"""Helpers for the tests of minidl.ops."""

import numpy as np

LAYOUTS = ["nhwc", "nchw"]


def to_layout(channels_last, layout):
    """Convert a channels-last array to `layout`."""
    return channels_last if layout == "nhwc" else np.ascontiguousarray(np.moveaxis(channels_last, -1, 1))


def assert_close(actual, expected):
    """Assert equal shapes, and a relative L2 error within the rounding of the dtype of `actual`."""
    assert actual.shape == expected.shape
    tolerance = 2e-6 if actual.dtype == np.float32 else 1e-12
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)
