import math

import numpy as np
import pytest
from support.layer_checks import (
    BATCH_SHAPES,
    assert_matches_reference,
    assert_nan_stays_in_its_sample,
    run_layer,
)


def compute_sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


REFERENCES = {
    "leaky_relu": lambda x: np.where(x > 0, x, 0.2 * x),
    "relu6": lambda x: np.clip(x, 0, 6),
    "sigmoid": compute_sigmoid,
    "tanh": np.tanh,
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "silu": lambda x: x * compute_sigmoid(x),
    "softmax": lambda x: np.exp(x - np.logaddexp.reduce(x, -1, keepdims=True)),
    "prelu": lambda x, weight: np.where(x > 0, x, weight * x),
}


def make_options(layer_type):
    return {"type": layer_type, "slope": 0.2} if layer_type == "leaky_relu" else {"type": layer_type}


@pytest.mark.parametrize("layer_type", REFERENCES)
def test_activation_matches_reference(variant, layer_type):
    for shape in BATCH_SHAPES:
        assert_matches_reference(make_options(layer_type), REFERENCES[layer_type], variant, shape)


@pytest.mark.parametrize("layer_type", [name for name in REFERENCES if name != "prelu"])
def test_activation_is_accurate_at_all_magnitudes(variant, layer_type):
    magnitudes = np.concatenate([np.logspace(-12, 12, 200), np.linspace(0, 100, 400)])
    x = np.stack([magnitudes, -magnitudes], -1).astype(variant)
    result = run_layer(make_options(layer_type), [x])
    np.testing.assert_allclose(result.y, REFERENCES[layer_type](x.astype(np.float64)), rtol=2e-6, atol=5e-7)
    assert np.isfinite(result.input_grads[0]).all()


def test_tanh_keeps_relative_precision_near_zero(variant):
    x = np.logspace(-20, 0, 300).astype(variant)[None]
    np.testing.assert_allclose(run_layer({"type": "tanh"}, [x]).y, np.tanh(x), rtol=1e-6)


@pytest.mark.parametrize("layer_type", REFERENCES)
def test_activation_propagates_nan(variant, layer_type):
    assert_nan_stays_in_its_sample({"type": layer_type}, variant)
