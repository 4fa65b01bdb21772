import numpy as np
import pytest
from support.layer_checks import (
    BATCH_SHAPES,
    assert_close_in_norm,
    assert_matches_reference,
    assert_nan_stays_in_its_sample,
    run_layer,
)

from minidl.layers import LAYERS

OPTIONS = {"type": "layer_norm", "eps": 0.01}


def compute_layer_norm(x, weight, bias):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 0.01) * weight + bias


def test_layer_norm_matches_reference(variant):
    for shape in BATCH_SHAPES:
        assert_matches_reference(OPTIONS, compute_layer_norm, variant, shape)
    assert_nan_stays_in_its_sample(OPTIONS, variant)


def test_layer_norm_is_accurate_with_a_large_mean(variant):
    x = (1e5 + np.random.default_rng(0).standard_normal((5, 300))).astype(variant)
    result = run_layer(OPTIONS, [x])
    expected = compute_layer_norm(x.astype(np.float64), result.layer.weight.value, result.layer.bias.value)
    assert_close_in_norm(result.y, expected, 1e-5)


def test_layer_norm_rejects_one_channel():
    with pytest.raises(ValueError, match="one channel"):
        LAYERS.create(OPTIONS).setup((4, 4, 1))
