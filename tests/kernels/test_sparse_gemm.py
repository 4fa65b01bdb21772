"""The sparse GEMM, which skips the zeros of its left operand."""

import numpy as np
import pytest
from support.operator_reference import compute_reference_convolution

from minidl import kernels
from minidl.kernels.conv import Convolution
from minidl.kernels.dense import compute_dense, compute_dense_backward
from minidl.kernels.fusion import RELU_UNBOUNDED, Epilogue, Prologue
from minidl.kernels.memory import Arena
from minidl.kernels.recording import Recorder
from minidl.layers.windows import create_window


class DirectConvolution(Convolution):
    def select_winograd_plan(self, candidates, batch_size, pass_count):
        return None


def draw_integers(rng, dtype, shape, density=1.0):
    return (rng.integers(-3, 4, shape) * (rng.random(shape) < density)).astype(dtype)


def record_and_replay(launch_kernels, training):
    recorder = Recorder(Arena(), training)
    with recorder.record_launches():
        launch_kernels()
    recorder.update_weight_caches(0)
    recorder.forward.replay()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("density", [0, 0.05, 0.4])
@pytest.mark.parametrize(
    "shape", [(1, 70, 130), (3, 600, 256), (50, 64, 128), (205, 131, 300), (17, 1100, 140)]
)
def test_dense_is_exact_at_each_density(variant, shape, density, training):
    rng = np.random.default_rng(0)
    batch_size, inputs, outputs = shape
    x, dy = (draw_integers(rng, variant, (batch_size, size), density) for size in (inputs, outputs))
    weights = draw_integers(rng, variant, (inputs, outputs))
    y, dx, grad = (np.full_like(template, np.nan) for template in (dy, x, weights))
    record_and_replay(lambda: compute_dense(Prologue(x), weights, Epilogue(y)), training)
    compute_dense_backward(Prologue(x), Prologue(dy), weights, grad, Epilogue(dx))
    np.testing.assert_array_equal(y, x @ weights)
    np.testing.assert_array_equal(dx, dy @ weights.T)
    np.testing.assert_array_equal(grad, x.T @ dy)


@pytest.mark.parametrize(
    ("side", "channels", "filters", "groups", "size", "stride", "padding"),
    [
        (15, 300, 140, 1, 1, 1, 0),
        (13, 70, 128, 1, 1, 2, 0),
        (9, 40, 128, 1, 1, 2, 1),
        (12, 21, 150, 1, 3, 2, 1),
        (11, 3, 130, 1, 5, 1, 0),
        (7, 80, 260, 2, 3, 1, 1),
    ],
)
def test_convolution_with_an_epilogue(variant, side, channels, filters, groups, size, stride, padding):
    rng = np.random.default_rng(1)
    window = create_window((side, side, channels), (size, size), (stride, stride), (padding, padding))
    conv = DirectConvolution(window, filters, groups, variant)
    x = draw_integers(rng, variant, (3, side, side, channels), 0.3)
    dy = draw_integers(rng, variant, (3, window.out_height, window.out_width, filters), 0.3)
    weights = draw_integers(rng, variant, (size, size, channels // groups, filters))
    scale, shift = draw_integers(rng, variant, (2, filters))
    y, dx, grad = (np.full_like(template, np.nan) for template in (dy, x, weights))
    conv.forward(Prologue(x), weights, Epilogue(y, scale, shift, dy, RELU_UNBOUNDED))
    conv.backward(Prologue(x), Prologue(dy), weights, grad, Epilogue(dx))
    raw, *gradients = compute_reference_convolution(window, groups, x, weights, dy)
    np.testing.assert_array_equal(y, np.maximum(raw * scale + shift + dy, 0))
    np.testing.assert_array_equal(dx, gradients[0])
    np.testing.assert_array_equal(grad, gradients[1])


@pytest.mark.parametrize("use_convolution", [True, False])
def test_sparse_and_dense_gemm_are_bitwise_equal(variant, use_convolution):
    rng = np.random.default_rng(2)
    dense_rows, weights = (rng.standard_normal(shape).astype(variant) for shape in ((40, 700), (700, 256)))
    sparse_rows = dense_rows * (rng.random(dense_rows.shape) < 0.2)
    sparse_rows[5, 77] = np.nan
    dense_rows[4:6] = sparse_rows[4:6]
    results = np.empty((2, 40, 256), variant)
    for x, y in zip((dense_rows, sparse_rows), results, strict=True):
        if use_convolution:
            conv = DirectConvolution(create_window((1, 1, 700), (1, 1), (1, 1), None), 256, 1, variant)
            conv.forward(Prologue(x), weights, Epilogue(y))
        else:
            compute_dense(Prologue(x), weights, Epilogue(y))
    np.testing.assert_array_equal(results[0, 4], results[1, 4])
    assert np.isnan(results[:, 5]).all()


@pytest.mark.parametrize("threads", [2, 3, 16])
@pytest.mark.parametrize("shape", [(1, 130, 127), (5, 700, 33), (9, 1100, 140), (16, 128, 300)])
def test_weight_stationary_products_are_exact(variant, shape, threads):
    rng = np.random.default_rng(threads)
    batch_size, inputs, outputs = shape
    x, dy = (draw_integers(rng, variant, (batch_size, size), 0.5) for size in (inputs, outputs))
    weights = draw_integers(rng, variant, (inputs, outputs))
    bias = draw_integers(rng, variant, outputs)
    y, dx, grad = (np.full_like(template, np.nan) for template in (dy, x, weights))

    def launch_kernels():
        compute_dense(Prologue(x), weights, Epilogue(y, shift=bias, addend=dy, relu_max=RELU_UNBOUNDED))
        compute_dense_backward(Prologue(x), Prologue(dy), weights, grad, Epilogue(dx))

    with kernels.override_settings(kernels.get_settings().isa, threads):
        record_and_replay(launch_kernels, training=True)
    np.testing.assert_array_equal(y, np.maximum(x @ weights + bias + dy, 0))
    np.testing.assert_array_equal(dx, dy @ weights.T)
    np.testing.assert_array_equal(grad, x.T @ dy)


def test_row_of_an_unrecorded_product_does_not_depend_on_its_batch(variant):
    rng = np.random.default_rng(0)
    x, weights = (rng.standard_normal(shape).astype(variant) for shape in ((200, 300), (300, 100)))
    batch, row = np.empty((200, 100), variant), np.empty((1, 100), variant)
    with kernels.override_settings(kernels.get_settings().isa, 2):
        compute_dense(Prologue(x), weights, Epilogue(batch))
        compute_dense(Prologue(x[:1]), weights, Epilogue(row))
    np.testing.assert_array_equal(row, batch[:1])
