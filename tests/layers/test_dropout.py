import numpy as np
import pytest
from support.layer_checks import assert_close_in_norm, assert_nan_stays_in_its_sample, run_layer

from minidl.layers import LAYERS

OPTIONS = {"type": "dropout", "rate": 0.25}


def sample_mask(shape, seed=0, step=0, first_sample=0, layer_index=0, dtype=np.float32):
    layer = LAYERS.create(OPTIONS)
    layer.dtype = np.dtype(dtype)
    layer.index = layer_index
    layer.counters[:] = seed, step, first_sample
    layer.start_step(training=True)
    return layer.forward(np.ones(shape, dtype)) != 0


def test_dropout_rescales_in_training_and_is_identity_in_inference(variant):
    x = np.random.default_rng(0).uniform(1, 2, (5, 9001)).astype(variant)
    result = run_layer(OPTIONS, [x])
    mask = result.y != 0
    assert_close_in_norm(result.y, mask * x / 0.75)
    assert_close_in_norm(result.input_grads[0], mask * result.dy / 0.75)
    assert mask.mean() == pytest.approx(0.75, abs=0.01)
    assert np.array_equal(mask, sample_mask(x.shape, dtype=np.float64))
    result.layer.start_step(training=False)
    assert np.array_equal(result.layer.forward(x), x)


def test_dropout_propagates_nan(variant):
    assert_nan_stays_in_its_sample({"type": "dropout"}, variant)


def test_mask_depends_on_the_sample_index_and_not_on_the_rank():
    full_batch = sample_mask((8, 50), seed=3, step=7)
    assert np.array_equal(full_batch[5:], sample_mask((3, 50), seed=3, step=7, first_sample=5))


def test_masks_are_uncorrelated():
    shape = (4, 20_000)
    mask = sample_mask(shape)
    others = [sample_mask(shape, **{key: 1}) for key in ("seed", "step", "first_sample", "layer_index")]
    others += [np.roll(mask, shift, 1) for shift in (1, 2, 16, 4096)]
    for other in others:
        assert abs(np.corrcoef(mask.ravel(), other.ravel())[0, 1]) < 0.015


def test_rate_must_be_below_one():
    with pytest.raises(ValueError, match=r"rate .* < 1"):
        LAYERS.create({"type": "dropout", "rate": 1})
