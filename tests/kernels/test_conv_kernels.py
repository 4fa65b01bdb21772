"""Every convolution algorithm against the NumPy reference, at random shapes. Outputs start as NaN."""

import numpy as np
import pytest
from support.operator_reference import compute_reference_convolution, compute_relative_error

import minidl
from minidl import kernels
from minidl.kernels.conv import Convolution
from minidl.kernels.fusion import Epilogue, Prologue
from minidl.layers.windows import create_window

CHANNEL_COUNTS = [1, 2, 3, 4, 5, 8, 12, 16, 17, 24, 33, 50, 64, 70]


class DirectConvolution(Convolution):
    def select_winograd_plan(self, candidates, batch_size, pass_count):
        return None


def draw_choice(rng, values):
    return values[rng.integers(len(values))]


def draw_window(rng, channels, sizes=(1, 1, 2, 3, 5), max_size=20):
    def draw_pair(values):
        return draw_choice(rng, values), draw_choice(rng, values)

    while True:
        shape = (*draw_pair([1, 2, 4, 7, 8, 13, max_size]), channels)
        try:
            padding = draw_choice(rng, [None, (0, 0), draw_pair([0, 1, 2, 4])])
            return create_window(
                shape,
                draw_pair(sizes),
                draw_choice(rng, [(1, 1), draw_pair([1, 2, 3])]),
                padding,
                draw_pair([1, 1, 1, 2, 3]),
            )
        except ValueError:
            continue


def assert_matches_reference(rng, conv, batch_size, tolerance, use_integers=False):
    """Check the output, and both gradients computed together and separately, on random data."""
    window, dtype = conv.window, conv.dtype

    def draw_values(*shape):
        return (rng.integers(-3, 4, shape) if use_integers else rng.standard_normal(shape)).astype(dtype)

    x = draw_values(batch_size, window.height, window.width, window.channels)
    dy = draw_values(batch_size, window.out_height, window.out_width, conv.filters)
    weights = draw_values(window.filter_y, window.filter_x, window.channels // conv.groups, conv.filters)
    y, dx, dx_alone, dw, dw_alone = (
        np.full_like(template, np.nan) for template in (dy, x, x, weights, weights)
    )
    conv.forward(Prologue(x), weights, Epilogue(y))
    conv.backward(Prologue(x), Prologue(dy), weights, dw, Epilogue(dx))
    conv.backward(Prologue(x), Prologue(dy), weights, dw_alone, None)
    conv.backward(None, Prologue(dy), weights, None, Epilogue(dx_alone))
    expected = compute_reference_convolution(window, conv.groups, x, weights, dy)
    for index, actual in ((0, y), (1, dx), (1, dx_alone), (2, dw), (2, dw_alone)):
        assert compute_relative_error(actual, expected[index]) <= tolerance, (conv, batch_size, index)


def test_direct_algorithm_is_exact_on_integers(variant):
    rng = np.random.default_rng(0)
    for _ in range(80):
        groups = draw_choice(rng, [1, 1, 1, 2, 3])
        window = draw_window(rng, groups * draw_choice(rng, CHANNEL_COUNTS), max_size=31)
        conv = DirectConvolution(window, groups * draw_choice(rng, CHANNEL_COUNTS), groups, variant)
        assert_matches_reference(rng, conv, draw_choice(rng, [1, 2, 5]), 0, use_integers=True)


def test_depthwise_is_exact_on_integers(variant):
    rng = np.random.default_rng(1)
    for _ in range(80):
        channels = draw_choice(rng, CHANNEL_COUNTS[1:])
        conv = DirectConvolution(
            draw_window(rng, channels, (1, 2, 3, 3, 5, 7), max_size=48), channels, channels, variant
        )
        assert_matches_reference(rng, conv, draw_choice(rng, [1, 2, 5]), 0, use_integers=True)


def create_random_winograd_class(rng):
    """Return a Convolution class that selects a random Winograd plan, and the set of its (tile_size, m)."""
    used_algorithms = set()

    class RandomWinograd(Convolution):
        def select_winograd_plan(self, candidates, batch_size, pass_count):
            choice = draw_choice(rng, candidates or [None])
            used_algorithms.update(axis[:2] for axis in ([choice.y, choice.x] if choice else []))
            return choice

        def is_polyphase_cheaper(self, plan, batch_size):
            return rng.random() < 0.7

    return RandomWinograd, used_algorithms


def test_winograd_with_every_tile_size(variant):
    rng = np.random.default_rng(4)
    convolution_class, used_algorithms = create_random_winograd_class(rng)
    for _ in range(120):
        groups = draw_choice(rng, [1, 1, 1, 2])
        window = draw_window(rng, groups * draw_choice(rng, CHANNEL_COUNTS), sizes=range(1, 8))
        conv = convolution_class(window, groups * draw_choice(rng, CHANNEL_COUNTS), groups, variant)
        assert_matches_reference(
            rng, conv, draw_choice(rng, [1, 2, 5]), 2e-5 if variant == np.float32 else 1e-12
        )
    assert used_algorithms == {(1, 1)} | {(size, m) for size in (4, 6, 8) for m in range(2, size)}


def test_winograd_splits_long_filters_into_segments(variant):
    rng = np.random.default_rng(5)
    convolution_class, used_algorithms = create_random_winograd_class(rng)
    for _ in range(40):
        window = draw_window(rng, draw_choice(rng, CHANNEL_COUNTS[:9]), sizes=(1, 3, 8, 9, 11, 14))
        conv = convolution_class(window, draw_choice(rng, CHANNEL_COUNTS[:9]), 1, variant)
        assert_matches_reference(
            rng, conv, draw_choice(rng, [1, 3]), 2e-5 if variant == np.float32 else 1e-12
        )
    assert used_algorithms >= {(8, m) for m in range(3, 7)}


@pytest.mark.parametrize(
    ("batch_size", "side", "channels", "filters", "size", "stride"),
    [
        (9, 48, 16, 16, 3, 1),
        (16, 16, 64, 64, 5, 1),
        (1, 7, 300, 256, 3, 1),
        (3, 40, 3, 40, 7, 2),
        (4, 21, 24, 40, 7, 2),
        (70, 3, 140, 80, 1, 1),
    ],
)
def test_cost_model_choice_on_larger_shapes(variant, batch_size, side, channels, filters, size, stride):
    window = create_window((side, side, channels), (size, size), (stride, stride), None)
    assert_matches_reference(
        np.random.default_rng(2), Convolution(window, filters, 1, variant), batch_size, 2e-5
    )


def test_polyphase_inference_follows_changed_weights():
    data = {"type": "data", "image_conf": {"channels": 32, "img_size": 16}}
    layer = {"type": "conv_transpose", "num_filters": 32, "filter_size": 6, "stride": 2, "bias": False}
    model = minidl.build({"layers": [data, layer]})
    x = np.random.default_rng(0).standard_normal((4, 16, 16, 32), np.float32)
    before = model.forward(x).copy()
    model.load_state_dict({name: 2 * value for name, value in model.state_dict().items()})
    np.testing.assert_array_equal(model.forward(x), 2 * before)


@pytest.mark.parametrize("threads", [3, 16])
def test_more_threads_than_cores(threads):
    rng = np.random.default_rng(threads)
    with kernels.override_settings(threads=threads):
        for groups, size, batch_size in [(1, 3, 1), (1, 3, 8), (1, 1, 1), (1, 1, 7), (1, 5, 2), (128, 3, 3)]:
            window = draw_window(rng, 128, [size], max_size=30)
            assert_matches_reference(
                rng, Convolution(window, 128, groups, np.dtype(np.float32)), batch_size, 2e-5
            )


@pytest.mark.parametrize("threads", [2, 4, 6])
def test_threads_partition_the_channels_of_wide_layers(variant, threads):
    rng = np.random.default_rng(threads)
    convolution_class, _ = create_random_winograd_class(rng)
    with kernels.override_settings(kernels.get_settings().isa, threads):
        for channels, filters in (128, 250), (190, 100), (70, 256):
            conv = convolution_class(draw_window(rng, channels, [2, 3], max_size=9), filters, 1, variant)
            assert_matches_reference(
                rng, conv, draw_choice(rng, [1, 3]), 2e-5 if variant == np.float32 else 1e-12
            )


@pytest.mark.parametrize("threads", [2, 5, 6, 16])
def test_threads_partition_the_direct_gradient_of_large_weights(variant, threads):
    rng = np.random.default_rng(threads)
    with kernels.override_settings(kernels.get_settings().isa, threads):
        for channels, filters, groups in (200, 128, 1), (67, 90, 1), (128, 256, 2), (3, 384, 1):
            conv = DirectConvolution(draw_window(rng, channels, [1, 3], max_size=9), filters, groups, variant)
            assert_matches_reference(rng, conv, draw_choice(rng, [1, 3, 7]), 0, use_integers=True)


def test_arrays_of_wrong_size_or_dtype_are_rejected():
    conv = Convolution(create_window((4, 4, 2), (3, 3), (1, 1), (0, 0)), 2, 1, np.dtype(np.float32))
    x, weights = np.zeros((1, 4, 4, 2), np.float32), np.zeros((3, 3, 2, 2), np.float32)
    with pytest.raises(ValueError, match="expected 8 values"):
        conv.forward(Prologue(x), weights, Epilogue(np.zeros(7, np.float32)))
    with pytest.raises(ValueError, match="float32"):
        conv.forward(Prologue(x.astype(float)), weights, Epilogue(np.zeros(8, np.float32)))


def test_depthwise_applies_a_prologue_through_its_ring_buffer(variant):
    rng = np.random.default_rng(6)
    for _ in range(40):
        channels = draw_choice(rng, [8, 20, 64, 150])
        window = draw_window(rng, channels, (3, 5, 7), max_size=37)
        conv, batch_size = DirectConvolution(window, channels, channels, variant), draw_choice(rng, [1, 3])
        x = rng.integers(-3, 4, (batch_size, window.height, window.width, channels)).astype(variant)
        dy = rng.integers(-3, 4, (batch_size, window.out_height, window.out_width, channels)).astype(variant)
        weights = rng.integers(-3, 4, (window.filter_y, window.filter_x, 1, channels)).astype(variant)
        scale, shift = rng.integers(-3, 4, (2, channels)).astype(variant)
        y, dx, dw = (np.full_like(template, np.nan) for template in (dy, x, weights))
        conv.forward(Prologue(x, scale, shift, 6), weights, Epilogue(y))
        conv.backward(Prologue(x, scale, shift, 6), Prologue(dy, scale), weights, dw, Epilogue(dx))
        expected = compute_reference_convolution(
            window, channels, (x * scale + shift).clip(0, 6), weights, dy * scale
        )
        for actual, reference in zip((y, dx, dw), expected, strict=True):
            np.testing.assert_array_equal(actual, reference)
