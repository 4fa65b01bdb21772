import math

import numpy as np
import pytest
from support.layer_checks import (
    BATCH_SHAPES,
    assert_matches_reference,
    assert_nan_stays_in_its_sample,
    run_layer,
)


def list_adaptive_bins(size, bin_count):
    starts = [math.floor(index * size / bin_count) for index in range(bin_count)]
    stops = [math.ceil((index + 1) * size / bin_count) for index in range(bin_count)]
    return list(map(slice, starts, stops, strict=True))


def compute_pyramid(x, reduce):
    images = x.reshape(len(x), -1, *x.shape[-2:])
    levels = []
    for bin_count in (1, 2, 4):
        cells = []
        for rows in list_adaptive_bins(images.shape[1], bin_count if x.ndim == 4 else 1):
            for columns in list_adaptive_bins(images.shape[2], bin_count):
                cells.append(reduce(images[:, rows, columns], (1, 2)))
        levels.append(np.stack(cells, -1).reshape(len(x), -1))
    return np.concatenate(levels, 1)


@pytest.mark.parametrize("shape", [shape for shape in BATCH_SHAPES if len(shape) > 2])
@pytest.mark.parametrize(("pool_type", "reduce"), [("max", np.max), ("avg", np.mean)])
def test_spp_matches_reference(variant, shape, pool_type, reduce):
    options = {"type": "spp", "pool_type": pool_type}
    assert_matches_reference(options, lambda x: compute_pyramid(x, reduce), variant, shape)


def test_spp_propagates_nan(variant):
    assert_nan_stays_in_its_sample({"type": "spp"}, variant)


def test_first_of_tied_maxima_receives_the_gradient(variant):
    result = run_layer({"type": "spp", "pyramid_height": 1}, [np.array([[[0], [1], [1]]], variant)])
    assert result.input_grads[0].ravel().tolist() == [0, result.dy.item(), 0]
