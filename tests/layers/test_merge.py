import numpy as np
import pytest
from support.layer_checks import BATCH_SHAPES, assert_matches_reference

from minidl.layers import LAYERS


@pytest.mark.parametrize("shape", BATCH_SHAPES)
def test_concat_matches_reference(variant, shape):
    shapes = (*shape[:-1], 1), shape, (*shape[:-1], 17)
    assert_matches_reference({"type": "concat"}, lambda *inputs: np.concatenate(inputs, -1), variant, *shapes)


@pytest.mark.parametrize("shape", BATCH_SHAPES)
def test_multiply_broadcasts_per_channel_factors(variant, shape):
    options = {"type": "multiply"}
    gate_shape = (shape[0], *[1] * (len(shape) - 2), shape[-1])
    flat_shape = (shape[0], shape[-1])
    assert_matches_reference(options, np.multiply, variant, shape, shape)
    assert_matches_reference(options, np.multiply, variant, gate_shape, shape)
    assert_matches_reference(
        options, lambda x, gate: x * gate.reshape(gate_shape), variant, shape, flat_shape
    )


def test_addto_and_average_match_reference(variant):
    shapes = [(2, 5, 18)] * 3
    assert_matches_reference({"type": "addto"}, lambda a, b, c: a + b + c, variant, *shapes)
    assert_matches_reference({"type": "average"}, lambda a, b, c: (a + b + c) / 3, variant, *shapes)


@pytest.mark.parametrize(
    ("layer_type", "shapes", "message"),
    [
        ("concat", [(4, 4, 2), (4, 5, 2)], "only in channels"),
        ("concat", [(4, 4, 2), (2,)], "only in channels"),
        ("multiply", [(4, 4, 2), (4, 4, 1)], "a value for each channel"),
        ("multiply", [(4, 4, 2), (3,)], "a value for each channel"),
    ],
)
def test_incompatible_shapes_are_rejected(layer_type, shapes, message):
    with pytest.raises(ValueError, match=message):
        LAYERS.create(layer_type).setup(*shapes)
