"""ops.lrn and ops.lrn_backward against the NumPy reference."""

import numpy as np
import pytest
from support import ops_reference as reference
from support.ops_cases import LAYOUTS, assert_close, to_layout

from minidl import ops
from minidl.errors import UserError

CONVENTIONS = ["paddle", "matconvnet", "onednn", "pytorch"]


def assert_matches_reference(rng, shape, dtype, layout, **options):
    x, dy = rng.standard_normal((2, *shape)).astype(dtype)
    layout_x, layout_dy = to_layout(x, layout), to_layout(dy, layout)
    y = ops.lrn(layout_x, layout=layout, out=np.full_like(layout_x, np.nan), **options)
    dx = ops.lrn_backward(layout_x, layout_dy, layout=layout, out=np.full_like(layout_x, np.nan), **options)
    assert_close(y, to_layout(reference.lrn(x, **options), layout))
    assert_close(dx, to_layout(reference.lrn_backward(x, dy, **options), layout))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("region", ["across", "within"])
def test_random_shapes_and_options(variant, layout, region):
    rng = np.random.default_rng(0)
    for _ in range(40):
        spatial_shape = rng.choice([1, 2, 5, 9], rng.integers(region == "within", 4))
        shape = (rng.choice([1, 3]), *spatial_shape, rng.choice([1, 3, 12, 16, 31, 63]))
        options = {
            "size": int(rng.integers(1, 9)),
            "alpha": 2.0,
            "beta": float(rng.choice([0.75, 0.75, 0.0, 0.5, 1.0, 1.3])),
            "k": float(rng.choice([1.0, 14.2])),
            "convention": str(rng.choice(CONVENTIONS)),
        }
        assert_matches_reference(rng, shape, variant, layout, region=region, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("region", ["across", "within"])
def test_arrays_of_many_blocks(variant, layout, region):
    assert_matches_reference(
        np.random.default_rng(1), (3, 37, 29, 70), variant, layout, size=4, alpha=1.0, region=region
    )


@pytest.mark.parametrize(
    ("convention", "factor", "affected"),
    [
        ("paddle", 1, [2, 3, 4, 5]),
        ("matconvnet", 4, [2, 3, 4, 5]),
        ("onednn", 1, [3, 4, 5]),
        ("pytorch", 1, [3, 4, 5, 6]),
    ],
)
def test_even_window_of_each_convention(convention, factor, affected):
    x = np.full((1, 9), 1e-9)
    x[0, 4] = 3
    expected = np.ones(9)
    expected[affected] += factor * 9
    np.testing.assert_allclose(x[0] / ops.lrn(x, size=4, alpha=4, beta=1, convention=convention)[0], expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("beta", [0.75, 0.6])
@pytest.mark.parametrize("outlier", [1e4, 1e30, np.inf, np.nan])
def test_an_outlier_stays_in_its_window(variant, layout, beta, outlier):
    clean = np.ones((2, 3, 12), variant)
    x = clean.copy()
    x[0, 1, 0] = outlier
    options = {"alpha": 1.0, "beta": beta, "layout": layout}
    clean, x = to_layout(clean, layout), to_layout(x, layout)
    forward = ops.lrn(x, **options) != ops.lrn(clean, **options)
    backward = ops.lrn_backward(x, clean, **options) != ops.lrn_backward(clean, clean, **options)
    for changed, affected_count in ((forward, 3), (backward, 5)):
        window = np.zeros((2, 3, 12), bool)
        window[0, 1, :affected_count] = True
        np.testing.assert_array_equal(changed, to_layout(window, layout))


def test_a_window_far_longer_than_the_axis():
    assert_matches_reference(
        np.random.default_rng(2), (2, 7), np.float32, "nhwc", size=10**9, alpha=1.0, convention="matconvnet"
    )


@pytest.mark.parametrize(
    "options",
    [
        {"size": 0},
        {"size": 2.5},
        {"size": [5]},
        {"k": 0},
        {"alpha": -1},
        {"beta": np.nan},
        {"region": "inside"},
        {"convention": "caffe2"},
        {"layout": "chw"},
    ],
)
def test_invalid_options_are_rejected(options):
    with pytest.raises(UserError, match=next(iter(options))):
        ops.lrn(np.ones((2, 3, 4), np.float32), **options)


def test_invalid_arrays_are_rejected():
    x = np.ones((2, 4), np.float32)
    with pytest.raises(UserError, match="spatial"):
        ops.lrn(x, region="within")
    with pytest.raises(UserError, match="axes"):
        ops.lrn(x[0])
    with pytest.raises(UserError, match="dy"):
        ops.lrn_backward(x, x[:1])
    with pytest.raises(UserError, match="dy"):
        ops.lrn_backward(x, x.astype(np.float64))
