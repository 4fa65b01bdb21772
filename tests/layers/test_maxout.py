import numpy as np
import pytest
from support.layer_checks import (
    BATCH_SHAPES,
    assert_matches_reference,
    assert_nan_stays_in_its_sample,
    run_layer,
)

from minidl.layers import LAYERS


def compute_maxout(x):
    return x.reshape(*x.shape[:-1], -1, 2).max(-1)


def test_maxout_matches_reference(variant):
    for shape in BATCH_SHAPES:
        assert_matches_reference({"type": "maxout", "groups": 2}, compute_maxout, variant, shape)
    assert_nan_stays_in_its_sample({"type": "maxout", "groups": 4}, variant)


def test_first_of_tied_maxima_receives_the_gradient(variant):
    result = run_layer({"type": "maxout", "groups": 3}, [np.array([[0, 1, 1]], variant)])
    assert result.input_grads[0].ravel().tolist() == [0, result.dy.item(), 0]


def test_groups_must_divide_channels():
    with pytest.raises(ValueError, match=r"groups \(4\) must divide .* 6 channels"):
        LAYERS.create({"type": "maxout", "groups": 4}).setup((6,))
