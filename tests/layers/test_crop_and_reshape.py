import numpy as np
import pytest
from support.layer_checks import assert_matches_reference

from minidl.layers import LAYERS


@pytest.mark.parametrize(
    ("padding", "widths", "shape"),
    [
        (2, [(2, 2), (2, 2)], (1, 1, 1, 1)),
        ([0, 3], [(0, 0), (3, 3)], (2, 3, 4, 5)),
        ([1, 2, 3, 0], [(1, 2), (3, 0)], (3, 30, 21, 17)),
        ([2, 1], [(2, 1)], (3, 7, 2)),
    ],
)
def test_pad_matches_numpy(variant, padding, widths, shape):
    options = {"type": "pad", "padding": padding}
    assert_matches_reference(options, lambda x: np.pad(x, [(0, 0), *widths, (0, 0)]), variant, shape)


@pytest.mark.parametrize(
    ("options", "reference", "shape"),
    [
        ({"type": "crop", "size": [27, 18]}, lambda x: x[:, 1:28, 1:19], (3, 30, 21, 17)),
        ({"type": "crop", "size": 1, "offset": [2, 0]}, lambda x: x[:, 2:, :1], (2, 3, 4, 5)),
        ({"type": "crop", "size": 4, "offset": 3}, lambda x: x[:, 3:], (3, 7, 2)),
        ({"type": "slice", "axis": 1, "start": -3, "stop": 3}, lambda x: x[:, :, 1:3], (2, 3, 4, 5)),
        ({"type": "reshape", "shape": [10, 6]}, lambda x: x.reshape(2, 10, 6), (2, 3, 4, 5)),
    ],
)
def test_layer_matches_numpy(variant, options, reference, shape):
    assert_matches_reference(options, reference, variant, shape)


@pytest.mark.parametrize(
    ("options", "shape", "message"),
    [
        ({"type": "pad", "padding": 1}, (6,), "image_conf"),
        ({"type": "pad", "padding": [1, 1, 1, 1]}, (6, 2), "padding .* signal"),
        ({"type": "crop"}, (4, 4, 2), "either size or size_of"),
        ({"type": "crop", "size": 5}, (4, 8, 2), r"\(5, 5\) .* does not fit"),
        ({"type": "crop", "size": 3, "offset": 2}, (4, 8, 2), r"at \(2, 2\) does not fit"),
        ({"type": "slice", "start": 7}, (6,), "7: is empty or out of range"),
        ({"type": "reshape", "shape": [5]}, (2, 3), r"\(2, 3\), to \[5\]"),
    ],
)
def test_invalid_options_are_rejected(options, shape, message):
    with pytest.raises(ValueError, match=message):
        LAYERS.create(options).setup(shape)
