"""On random networks, every kernel variant with fusion matches unfused float64."""

import numpy as np
import pytest
from support.random_networks import make_random_config

import minidl
from minidl.config import load_config


@pytest.mark.parametrize("seed", range(1000, 1040))
def test_fused_steps_match_unfused_float64(variant, seed):
    config = load_config(make_random_config(seed))
    rng = np.random.default_rng(seed)
    fused = minidl.Model(config, dtype=variant)
    unfused = minidl.Model(config, dtype=np.float64, fuse=False)
    unfused.load_state_dict(fused.state_dict())
    tolerance = 1e-3 if variant == np.float32 else 1e-8
    for size in (7, 1, 7):
        x = rng.standard_normal((size, *fused.graph.live_nodes[0].shape), np.float32)
        y = rng.standard_normal((size, *fused.graph.live_nodes[-1].shape), np.float32)
        assert fused.compute_gradients(x, y) == pytest.approx(unfused.compute_gradients(x, y), rel=tolerance)
        for actual, expected in [(fused.grads, unfused.grads), (fused.forward(x), unfused.forward(x))]:
            assert np.linalg.norm(actual - expected) <= tolerance * max(np.linalg.norm(expected), 1e-3)
