"""Prologues, epilogues, pooling, dense products and batch norm against NumPy in float64."""

import numpy as np
import pytest
from support.operator_reference import compute_reference_pooling, compute_relative_error

from minidl.kernels.dense import compute_dense, compute_dense_backward
from minidl.kernels.fusion import RELU_UNBOUNDED, Epilogue, Prologue, copy_fused
from minidl.kernels.memory import Arena
from minidl.kernels.pool import compute_pooling, compute_pooling_backward
from minidl.kernels.recording import Recorder
from minidl.layers import LAYERS
from minidl.layers.windows import create_window

CHANNEL_COUNTS = [1, 2, 3, 4, 8, 12, 16, 17, 40, 64, 130]


def draw_normal(rng, dtype, *shape):
    return rng.standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("pixels", [1, 7, 1203])
def test_prologues_and_epilogues(variant, pixels):
    rng = np.random.default_rng(pixels)
    for channels in CHANNEL_COUNTS:
        x, other, add, gate = draw_normal(rng, variant, 4, pixels, channels)
        a, b, c = draw_normal(rng, variant, 3, channels)
        assert (
            compute_relative_error(
                Prologue(x, a, b, relu_max=RELU_UNBOUNDED).materialize(), np.maximum(x * a + b, 0)
            )
            < 1e-6
        )
        assert (
            compute_relative_error(
                Prologue(x, a, b, addend=other, addend_scale=c).materialize(), x * a + b + other * c
            )
            < 1e-6
        )

        y, sums = np.full_like(x, np.nan), np.full((2, channels), np.nan)
        copy_fused(Prologue(x), Epilogue(y, a, b, add, relu_max=RELU_UNBOUNDED))
        assert compute_relative_error(y, np.maximum(x * a + b + add, 0)) < 1e-6
        copy_fused(
            Prologue(x),
            Epilogue(
                y, addend=add, relu_input=Prologue(gate, a, b), sums=sums, norm_input=other, norm_mean=c
            ),
        )
        expected = np.where(gate.astype(float) * a + b > 0, x.astype(float) + add, 0)
        assert compute_relative_error(y, expected) < 1e-6
        assert (
            compute_relative_error(sums, np.stack([expected.sum(0), (expected * (other - c)).sum(0)])) < 2e-5
        )
        copy_fused(Prologue(x), Epilogue(None, sums=sums))
        assert (
            compute_relative_error(sums, np.stack([x.sum(0, float), np.square(x, dtype=float).sum(0)])) < 1e-6
        )


@pytest.mark.parametrize("is_max", [True, False])
def test_pooling(variant, is_max):
    rng = np.random.default_rng(3)
    for _ in range(60):
        shape = (*map(int, rng.choice([1, 2, 5, 16, 37], 2)), int(rng.choice(CHANNEL_COUNTS)))
        size, stride = rng.integers(1, 5, (2, 2)).tolist()
        try:
            window = create_window(
                shape, size, stride, rng.integers(size).tolist(), ceil=bool(rng.integers(2))
            )
        except ValueError:
            continue
        batch_size = int(rng.choice([1, 3, 9]))
        x = rng.integers(-3, 4, (batch_size, *shape)).astype(variant)  # with many ties
        dy = draw_normal(rng, variant, batch_size, window.out_height, window.out_width, window.channels)
        y, argmax, dx = np.full_like(dy, np.nan), np.full_like(dy, np.nan), np.full_like(x, np.nan)
        compute_pooling(window, is_max, Prologue(x), Epilogue(y), argmax)
        compute_pooling_backward(window, is_max, Prologue(dy), Epilogue(dx), argmax)
        for actual, expected in zip((y, dx), compute_reference_pooling(window, is_max, x, dy), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5, err_msg=str(window))


@pytest.mark.parametrize("size", [2, 3])
def test_relu_and_max_pooling_propagate_nan(variant, size):
    for index in range(size * size):
        x, y = np.ones((1, size, size, 3), variant), np.zeros((1, 3), variant)
        x.reshape(-1, 3)[index, 1] = np.nan
        window = create_window(x.shape[1:], (size, size), (size, size), (0, 0))
        compute_pooling(
            window, True, Prologue(x, relu_max=RELU_UNBOUNDED), Epilogue(y, relu_max=RELU_UNBOUNDED), None
        )
        np.testing.assert_array_equal(y, [[1, np.nan, 1]])


def test_dense_is_exact_on_integers(variant):
    rng = np.random.default_rng(4)
    for _ in range(60):
        batch_size, inputs, outputs = rng.choice([1, 2, 5, 8, 16, 23, 64, 130, 401], 3)
        x, weights, dy, bias = (
            rng.integers(-3, 4, shape).astype(variant)
            for shape in ((batch_size, inputs), (inputs, outputs), (batch_size, outputs), outputs)
        )
        y, dx, grad = (np.full_like(template, np.nan) for template in (dy, x, weights))
        compute_dense(Prologue(x), weights, Epilogue(y, shift=bias, relu_max=RELU_UNBOUNDED))
        compute_dense_backward(Prologue(x), Prologue(dy), weights, grad, Epilogue(dx))
        np.testing.assert_array_equal(y, np.maximum(x @ weights + bias, 0))
        np.testing.assert_array_equal(dx, dy @ weights.T)
        np.testing.assert_array_equal(grad, x.T @ dy)


@pytest.mark.parametrize(
    ("samples", "length", "inputs", "outputs"),
    [(1, 1, 3, 2), (9, 13, 5, 70), (40, 31, 24, 17), (3, 70, 1100, 530), (2, 3, 600, 1300)],
)
def test_dense_skips_padding_with_plain_or_packed_weights(variant, samples, length, inputs, outputs):
    rng = np.random.default_rng(samples)
    lengths = rng.integers(length + 1, size=samples, dtype=np.int32)
    is_valid = np.arange(length) < lengths[:, None]
    x, dy = (rng.integers(-3, 4, (samples, length, size)).astype(variant) for size in (inputs, outputs))
    weights = rng.integers(-3, 4, (inputs, outputs)).astype(variant)
    dy[~is_valid] = 0
    for training in True, False:
        y, dx, grad = (np.full_like(template, np.nan) for template in (dy, x, weights))
        recorder = Recorder(Arena(), training)
        with recorder.record_launches():
            compute_dense(Prologue(x), weights, Epilogue(y, addend=dy), lengths)
            compute_dense_backward(Prologue(x), Prologue(dy), weights, grad, Epilogue(dx), lengths)
        recorder.update_weight_caches(0)
        recorder.forward.replay()
        assert np.isfinite(y).all()
        np.testing.assert_array_equal(y[is_valid], x[is_valid] @ weights + dy[is_valid])
        np.testing.assert_array_equal(dx, dy @ weights.T)
        np.testing.assert_array_equal(grad, x[is_valid].T @ dy[is_valid])


@pytest.mark.parametrize(
    ("shape", "offset"), [((2, 1), 0), ((33, 20), 0), ((4, 9, 31, 8), 0), ((500, 3), 2000)]
)
def test_batch_norm(variant, shape, offset):
    rng = np.random.default_rng(5)
    layer = LAYERS["batch_norm"]()
    layer.dtype, layer.training = variant, True
    layer.setup(shape[1:])
    weight, bias = layer.weight.value[:], layer.bias.value[:] = draw_normal(rng, variant, 2, shape[-1])
    x, dy = draw_normal(rng, variant, *shape) + offset, draw_normal(rng, variant, *shape)
    y, dx = layer.forward(x), layer.backward(dy, x)

    axes = tuple(range(x.ndim - 1))
    x64 = x.astype(float)
    std = np.sqrt(x64.var(axes) + 1e-5)
    normalized = (x64 - x64.mean(axes)) / std
    expected_dx = weight / std * (dy - dy.mean(axes, float) - normalized * (dy * normalized).mean(axes))
    tolerance = 1e-5 * (1 + offset / 50)  # float32 holds 2000 + x to about 1e-4
    np.testing.assert_allclose(y, normalized * weight + bias, atol=tolerance)
    np.testing.assert_allclose(dx, expected_dx, atol=tolerance)
    assert compute_relative_error(layer.weight.grad, (dy * normalized).sum(axes)) < tolerance
    assert compute_relative_error(layer.bias.grad, dy.sum(axes, float)) < 1e-5
    assert compute_relative_error(layer.running_mean.value, 0.1 * x64.mean(axes)) < 1e-5
    assert compute_relative_error(layer.running_var.value, 0.9 + 0.1 * x64.var(axes, ddof=1)) < 1e-6
