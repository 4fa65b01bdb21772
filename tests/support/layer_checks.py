"""Runs one layer outside a network, and compares it with a NumPy reference."""

from typing import NamedTuple

import numpy as np

from minidl.layers import LAYERS, Layer
from minidl.layers.shape_inference import infer_output_shape

# Batch shapes of every rank, with sizes below, at and above the SIMD width.
BATCH_SHAPES = [(1, 6), (1, 1, 1, 2), (37, 50), (2, 5, 18), (3, 7, 5, 32), (4, 23, 19, 22)]


class LayerResult(NamedTuple):
    layer: Layer
    y: np.ndarray
    dy: np.ndarray
    input_grads: tuple


def run_layer(options, inputs, seed=0):
    """Run both passes with random parameters and a random dy. Buffers and gradients start as NaN."""
    rng = np.random.default_rng(seed)
    layer = LAYERS.create(options)
    layer.dtype = inputs[0].dtype
    layer.needs_grad = (True,) * len(inputs)
    layer.buffer = lambda shape: np.full(shape, np.nan, layer.dtype)
    output_shape = infer_output_shape(layer, [x.shape[1:] for x in inputs], input_needs_grad=True)
    passes = layer.traced or layer
    for parameter in layer.parameters.values():
        parameter.value[...] = rng.standard_normal(parameter.shape)
        parameter.grad[...] = np.nan
    layer.start_step(training=True)
    y = passes.forward(*inputs)
    assert y.shape == (len(inputs[0]), *output_shape)
    dy = rng.standard_normal(y.shape).astype(y.dtype)
    input_grads = passes.backward(dy, *inputs)
    return LayerResult(
        layer, y, dy, tuple(input_grads) if isinstance(input_grads, tuple | list) else (input_grads,)
    )


def assert_close_in_norm(actual, expected, tolerance=None):
    """Assert a small relative error. The default `tolerance` follows the precision of `actual`."""
    assert actual.shape == expected.shape
    tolerance = tolerance or (1e-5 if actual.dtype == np.float32 else 1e-12)
    assert np.linalg.norm(actual - expected) <= tolerance * max(np.linalg.norm(expected), 1e-30)


def assert_matches_reference(options, reference, dtype, *shapes):
    """Compare a layer with the float64 `reference(*inputs, *parameters)` and its numerical gradients."""
    rng = np.random.default_rng(0)
    inputs = [(3 * rng.standard_normal(shape)).astype(dtype) for shape in shapes]
    result = run_layer(options, inputs, seed=1)
    parameters = result.layer.parameters.values()
    arguments = [array.astype(np.float64) for array in inputs + [parameter.value for parameter in parameters]]
    assert_close_in_norm(result.y, reference(*arguments))

    def evaluate_reference(index, offset):
        shifted = list(arguments)
        shifted[index] = arguments[index] + offset
        return reference(*shifted)

    for index, gradient in enumerate([*result.input_grads, *(parameter.grad for parameter in parameters)]):
        assert gradient.shape == arguments[index].shape
        rng = np.random.default_rng(2)
        for _ in range(3):
            direction = rng.standard_normal(gradient.shape)
            above = evaluate_reference(index, 1e-7 * direction)
            below = evaluate_reference(index, -1e-7 * direction)
            numerical = np.sum(result.dy * (above - below)) / 2e-7
            assert abs(np.sum(gradient * direction) - numerical) <= 1e-4 * np.linalg.norm(gradient) + 1e-7


def assert_nan_stays_in_its_sample(options, dtype):
    """Assert that a NaN in any channel reaches the output of its own sample, and of no other."""
    for channel in range(4):
        x = np.ones((3, 2, 4), dtype)
        x[1, 0, channel] = np.nan
        y = run_layer(options, [x]).y
        assert np.isnan(y).reshape(3, -1).any(1).tolist() == [False, True, False]
