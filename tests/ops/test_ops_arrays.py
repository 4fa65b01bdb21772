"""The arrays that every function of minidl.ops accepts as input and as `out`."""

import numpy as np
import pytest

from minidl import ops
from minidl.errors import UserError

SHAPE_PRESERVING = {
    "lrn": lambda x, **options: ops.lrn(x, alpha=1.0, **options),
    "lrn_backward": lambda x, **options: ops.lrn_backward(x, x, alpha=1.0, **options),
    "bilinear": lambda x, **options: ops.bilinear(x, x.shape[1:3], **options),
    "bilinear_backward": lambda x, **options: ops.bilinear_backward(x, x.shape[1:3], **options),
}
FUNCTIONS = {
    **SHAPE_PRESERVING,
    "im2col": lambda x, **options: ops.im2col(x, 2, **options),
    "col2im": lambda x, **options: ops.col2im(x[:, 0], (len(x), 1, x.shape[2], x.shape[3]), 1, **options),
}


@pytest.fixture(params=FUNCTIONS)
def function(request):
    return FUNCTIONS[request.param]


@pytest.fixture
def x():
    return np.random.default_rng(0).standard_normal((2, 5, 6, 7)).astype(np.float32)


def test_strided_read_only_and_unaligned_input(function, x):
    strided = np.asfortranarray(x[::-1])[::-1]
    read_only = np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)
    unaligned = np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape)
    for array in (strided, read_only, unaligned):
        np.testing.assert_array_equal(function(array), function(x))


def test_a_strided_out_is_filled_and_returned(function, x):
    expected = function(x)
    wide = np.zeros((*expected.shape, 2), x.dtype)
    out = wide[..., 0]
    assert function(x, out=out) is out
    np.testing.assert_array_equal(out, expected)
    assert not wide[..., 1].any()


@pytest.mark.parametrize("name", SHAPE_PRESERVING)
def test_out_may_overlap_the_input(name, x):
    memory = np.concatenate([x.ravel(), np.zeros(9, x.dtype)])
    array, out = memory[:-9].reshape(x.shape), memory[9:].reshape(x.shape)
    np.testing.assert_array_equal(SHAPE_PRESERVING[name](array, out=out), SHAPE_PRESERVING[name](x))


def test_invalid_out_is_rejected(function, x):
    expected = function(x)
    for out in (
        expected[:1],
        expected.astype(np.float64),
        np.broadcast_to(expected, expected.shape),
        expected.tolist(),
    ):
        with pytest.raises(UserError, match="out"):
            function(x, out=out)


@pytest.mark.parametrize("dtype", ["int32", "float16", "complex64", ">f4"])
def test_other_dtypes_are_rejected(function, x, dtype):
    with pytest.raises(UserError, match="float32 or float64"):
        function(x.astype(dtype))


def test_an_empty_batch_gives_an_empty_result(function, x):
    assert function(x[:0]).shape == (0, *function(x).shape[1:])
