"""ops.im2col and ops.col2im against the NumPy reference."""

import numpy as np
import pytest
from support import ops_reference as reference
from support.ops_cases import LAYOUTS, to_layout

from minidl import ops
from minidl.errors import UserError


def to_matrix(columns, layout):
    """Convert `columns` (N, positions, taps, C) to the documented matrix of `layout`."""
    batch_size, positions = columns.shape[:2]
    if layout == "nhwc":
        return columns.reshape(batch_size, positions, -1)
    return columns.transpose(0, 3, 2, 1).reshape(batch_size, -1, positions)


def assert_matches_reference(rng, shape, dtype, layout, *window):
    # Small integers, so that sums are exact in any order.
    x = rng.integers(-9, 10, shape).astype(dtype)
    expected = reference.im2col(x, *window)
    layout_x, matrix = to_layout(x, layout), to_matrix(expected, layout)
    columns = ops.im2col(layout_x, *window, layout=layout, out=np.full(matrix.shape, np.nan, dtype))
    np.testing.assert_array_equal(columns, matrix)

    gradient = rng.integers(-9, 10, expected.shape).astype(dtype)
    image = ops.col2im(
        to_matrix(gradient, layout),
        layout_x.shape,
        *window,
        layout=layout,
        out=np.full_like(layout_x, np.nan),
    )
    np.testing.assert_array_equal(image, to_layout(reference.col2im(gradient, shape, *window), layout))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_random_windows(variant, layout):
    rng = np.random.default_rng(0)
    for _ in range(120):
        size, padding = rng.integers(1, 6, 2), rng.integers(0, 5, 2)
        stride, dilation = rng.choice([1, 1, 2, 3], (2, 2))
        image_size = np.maximum(rng.choice([1, 4, 9, 35], 2), (size - 1) * dilation + 1 - 2 * padding)
        shape = (rng.choice([1, 3]), *image_size, rng.choice([1, 3, 16, 19]))
        assert_matches_reference(rng, shape, variant, layout, size, stride, padding, dilation)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("stride", [(1, 1), (3, 2)])
@pytest.mark.parametrize("size", [1, 3, 5])
def test_one_large_image_is_shared_between_threads(variant, layout, stride, size):
    window = (size, size), stride, (size // 2, size // 2), (1, 1)
    assert_matches_reference(np.random.default_rng(1), (1, 131, 67, 10), variant, layout, *window)


def test_element_order():
    x = np.arange(8.0).reshape(1, 2, 2, 2)
    assert ops.im2col(x, (1, 2)).tolist() == [[[0, 1, 2, 3], [4, 5, 6, 7]]]
    assert ops.im2col(x, (1, 2), layout="nchw").tolist() == [[[0, 2], [1, 3], [4, 6], [5, 7]]]


@pytest.mark.parametrize(
    "options", [{"stride": 0}, {"padding": -1}, {"dilation": (1, 0)}, {"filter_size": 5}]
)
def test_invalid_window_options_are_rejected(options):
    with pytest.raises(UserError, match=next(iter(options))):
        ops.im2col(np.ones((1, 4, 4, 2)), **{"filter_size": 3, **options})


def test_columns_must_fit_the_image():
    with pytest.raises(UserError, match=r"\(1, 4, 18\)"):
        ops.col2im(np.ones((1, 18, 4)), (1, 4, 4, 2), 3)
    with pytest.raises(UserError, match="image_shape"):
        ops.col2im(np.ones((1, 4, 18)), (4, 4, 2), 3)
