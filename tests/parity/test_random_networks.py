"""Seeded random graphs of all layer types, fused and unfused, against PyTorch."""

import numpy as np
import pytest
from support.beside_torch import TorchReference, make_batch, relative_error
from support.random_networks import make_random_config

import minidl
from minidl import kernels
from minidl.config import load_config


@pytest.mark.parametrize("seed", range(200))
def test_random_network_trains_as_in_pytorch(seed):
    config = make_random_config(seed)
    rng = np.random.default_rng(seed)
    sizes = rng.choice([2, 3, 5, 18], 3).tolist()
    with kernels.override_settings(threads=int(rng.integers(1, 4))):
        for fuse in (True, False):
            model = minidl.Model(load_config(config), seed, np.float64, fuse)
            initial_state = {
                name: value * rng.uniform(0.5, 1.5, value.shape) + 0.01
                for name, value in model.state_dict().items()
            }
            model.load_state_dict(initial_state)
            reference = TorchReference(config, initial_state)
            for step, size in enumerate(sizes):
                x, y = make_batch(config, model, size, step)
                assert model.train_batch(x, y) == pytest.approx(reference.train_batch(x, y), rel=1e-7), config
                assert (
                    relative_error(model.forward(x[: step + 1]), reference.forward(x[: step + 1]), 1e-6)
                    < 1e-7
                ), config
            actual = model.state_dict()
            expected = reference.state_dict()
            # A bias before batch norm has no gradient.
            # PyTorch gives it a rounding error proportional to the rest.
            floor = 1e-4 * max(
                0.01, *(np.linalg.norm(expected[name] - initial_state[name]) for name in initial_state)
            )
            for name in initial_state:
                error = relative_error(
                    actual[name] - initial_state[name], expected[name] - initial_state[name], floor
                )
                assert error < 1e-6, (name, config, floor)
