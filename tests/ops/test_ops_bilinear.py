"""ops.bilinear and ops.bilinear_backward against the NumPy reference."""

import numpy as np
import pytest
from support import ops_reference as reference
from support.ops_cases import LAYOUTS, assert_close, to_layout

from minidl import ops
from minidl.errors import UserError


def assert_matches_reference(rng, shape, out_size, dtype, layout, align_corners):
    x = rng.standard_normal(shape).astype(dtype)
    dy = rng.standard_normal((shape[0], *out_size, shape[3])).astype(dtype)
    layout_x, layout_dy = to_layout(x, layout), to_layout(dy, layout)
    y = ops.bilinear(layout_x, out_size, align_corners, layout=layout, out=np.full_like(layout_dy, np.nan))
    dx = ops.bilinear_backward(
        layout_dy, shape[1:3], align_corners, layout=layout, out=np.full_like(layout_x, np.nan)
    )
    assert_close(y, to_layout(reference.bilinear(x, out_size, align_corners), layout))
    assert_close(dx, to_layout(reference.bilinear_backward(dy, shape[1:3], align_corners), layout))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("align_corners", [True, False])
def test_random_upsampling_and_downsampling(variant, layout, align_corners):
    rng = np.random.default_rng(0)
    for _ in range(50):
        height, width, *out_size = rng.choice([1, 2, 3, 7, 16, 37, 70], 4)
        shape = (rng.choice([1, 3]), height, width, rng.choice([1, 3, 16, 21, 70]))
        assert_matches_reference(rng, shape, out_size, variant, layout, align_corners)


def test_results_too_large_for_the_cache(variant):
    x = np.random.default_rng(0).standard_normal((36, 9, 11, 48)).astype(variant)
    for function in (ops.bilinear, ops.bilinear_backward):
        full_batch = function(x, 64)
        from_chunks = np.concatenate([function(chunk, 64) for chunk in np.split(x, 4)])
        unaligned = np.empty(full_batch.size + 1, variant)[1:].reshape(full_batch.shape)
        for other in from_chunks, function(x, 64, out=unaligned):
            # Clang fuses the other multiply on one path, which changes the last bit.
            assert abs(other - full_batch).max() <= 2 * np.spacing(abs(full_batch).max())


def test_single_output_pixel_is_the_first_or_the_center():
    x = np.arange(35.0).reshape(1, 5, 7, 1)
    assert ops.bilinear(x, 1).item() == 0
    assert ops.bilinear(x, 1, align_corners=False).item() == 17


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_same_size_is_an_exact_copy(variant, layout):
    x = np.random.default_rng(0).standard_normal((2, 20, 20, 20)).astype(variant)
    x[0, 3, 4, 5] = np.inf
    np.testing.assert_array_equal(ops.bilinear(x, 20, layout=layout), x)
    np.testing.assert_array_equal(ops.bilinear_backward(x, 20, layout=layout), x)


@pytest.mark.parametrize("size", [0, (4, -1), (2, 3, 4), 2.5, "4", None])
def test_invalid_out_size_is_rejected(size):
    with pytest.raises(UserError, match="out_size"):
        ops.bilinear(np.ones((1, 2, 2, 1)), size)


def test_empty_images_are_rejected():
    with pytest.raises(UserError, match="empty"):
        ops.bilinear(np.ones((1, 0, 2, 1)), 4)
