import numpy as np
import pytest

from minidl.layers import LAYERS


def fit_layer(x, num_filters=64):
    layer = LAYERS["random_filters"](num_filters=num_filters)
    layer.dtype = x.dtype
    layer.setup(x.shape[1:])
    layer.fit(x)
    return layer


def compute_reference_features(signal, bank, weight, bias):
    """Return the five features of one filter (taps, channels) on one `signal` (length, channels)."""
    dilated_weight = np.zeros((8 * bank.dilation + 1, signal.shape[1]))
    dilated_weight[:: bank.dilation] = weight
    response = bias
    for channel, taps in zip(signal.T, dilated_weight.T, strict=True):
        kernel = np.convolve(taps, np.ones(bank.smoothing_width) / bank.smoothing_width)
        response = response + np.correlate(np.pad(channel, len(kernel) // 2, bank.padding_mode), kernel)
    indicator = response.clip(0, 1)
    radius = 4 * bank.dilation
    return [
        indicator.sum(),
        indicator[radius:-radius].sum(),
        indicator @ np.linspace(-1, 1, len(signal)),
        response.clip(0).sum() / (indicator.sum() + 1),
        response.max(),
    ]


@pytest.mark.parametrize(("length", "channels"), [(2, 1), (7, 12), (50, 2), (64, 1), (147, 3)])
def test_features_match_their_definitions(variant, length, channels):
    x = np.random.default_rng(0).standard_normal((41, length, channels)).astype(variant)
    layer = fit_layer(x, 96)
    features = layer._compute_features(x).reshape(41, 32, 5, 3)
    assert np.array_equal(features[3].ravel(), layer._compute_features(x[3:4])[0])
    for index, bank in enumerate(layer.banks):
        filter_index = index % 3
        weight = layer.weight.value[index, :, :, filter_index]
        expected = compute_reference_features(x[index], bank, weight, layer.bias.value[index, filter_index])
        assert np.allclose(features[index, index, :, filter_index], expected, atol=2e-3)


@pytest.mark.parametrize("length", [2, 9, 200])
def test_features_are_standardized_and_scale_invariant(length):
    x = np.random.default_rng(0).standard_normal((40, length, 3)).cumsum(1).astype(np.float32)
    features = fit_layer(x).forward(x)
    assert np.abs(features.mean(0)).max() < 0.01
    assert 0.3 < (features**2).sum(1).mean() < 1
    assert np.allclose(fit_layer(1024 * x).forward(1024 * x), features, atol=1e-3)


def test_constant_signals_have_zero_features():
    x = np.ones((6, 30, 1), np.float32)
    assert np.abs(fit_layer(x).forward(x)).max() < 1e-3
