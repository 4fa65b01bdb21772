"""minidl.ops against PyTorch."""

import numpy as np
import pytest
import torch
from support.ops_cases import assert_close
from torch.nn import functional

from minidl import ops


def run_with_gradient(function, x):
    """Return `function(x)`, a random output gradient, and the input gradient, computed in float64."""
    tensor = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    y = function(tensor)
    dy = np.random.default_rng(1).standard_normal(y.shape).astype(x.dtype)
    y.backward(torch.tensor(dy, dtype=torch.float64))
    return y.detach().numpy(), dy, tensor.grad.numpy()


def draw_normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("shape", [(2, 12, 9), (2, 31, 5, 1), (1, 15, 3, 4, 5)])
@pytest.mark.parametrize(
    ("size", "beta", "k"), [(1, 0.75, 1.0), (4, 1.0, 14.2), (5, 0.75, 2.0), (7, 0.3, 1.0)]
)
def test_lrn(shape, size, beta, k):
    x, options = draw_normal(*shape), {"convention": "pytorch", "layout": "nchw"}
    y, dy, dx = run_with_gradient(lambda x: functional.local_response_norm(x, size, 3.0, beta, k), x)
    assert_close(ops.lrn(x, size, 3.0, beta, k, **options), y)
    assert_close(ops.lrn_backward(x, dy, size, 3.0, beta, k, **options), dx)


@pytest.mark.parametrize("size", [(1, 1), (8, 3), (5, 7), (41, 100)])
@pytest.mark.parametrize("align_corners", [True, False])
def test_bilinear(size, align_corners):
    x = draw_normal(2, 3, 5, 7)
    y, dy, dx = run_with_gradient(
        lambda x: functional.interpolate(x, size, mode="bilinear", align_corners=align_corners), x
    )
    assert_close(ops.bilinear(x, size, align_corners, layout="nchw"), y)
    assert_close(ops.bilinear_backward(dy, (5, 7), align_corners, layout="nchw"), dx)


@pytest.mark.parametrize(
    "window", [{}, {"padding": 1}, {"stride": (2, 3), "padding": (4, 0), "dilation": (1, 2)}]
)
def test_im2col(window):
    x = draw_normal(2, 3, 9, 20)
    columns, dy, dx = run_with_gradient(lambda x: functional.unfold(x, (3, 2), **window), x)
    np.testing.assert_array_equal(ops.im2col(x, (3, 2), layout="nchw", **window), columns)
    assert_close(ops.col2im(dy, x.shape, (3, 2), layout="nchw", **window), dx)


def test_histogram():
    x = draw_normal(100_000)
    expected = torch.histc(torch.tensor(x, dtype=torch.float64), 200, -2, 2)
    np.testing.assert_array_equal(ops.histogram(x, 200, (-2, 2)).counts[1:-2], expected)
