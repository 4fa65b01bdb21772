"""Seeded random graphs over padded tokens, with branches, shared weights and several outputs."""

import random

import numpy as np
import pytest

import minidl
from minidl import kernels
from minidl.config import load_config
from minidl.kernels import memory

ACTIVATIONS = [None, None, "relu", "gelu", "silu", "tanh"]


def make_random_config(rng):
    size = rng.choice([4, 6, 18, 32])
    length = rng.choice([1, 5, 13, 40])
    templates = [
        {"type": "fc", "size": size, "flatten": False},
        {"type": "fc", "size": size, "flatten": False, "bias": False},
        {"type": "conv", "num_filters": size, "filter_size": 3, "padding": 1},
        {"type": "attention", "heads": 2, "causal": rng.random() < 0.5},
        {"type": rng.choice(["lstm", "gru"]), "size": size // 2, "bidirectional": True},
        {"type": "layer_norm", "eps": 0.01},
        *(
            {"type": layer_type}
            for layer_type in ("position", "scale", "addto", "addto", "multiply", "histogram")
        ),
    ]
    layers = [
        {"name": "text", "type": "data", "token_conf": {"vocabulary": 9, "length": length}},
        {"name": "n1", "type": "embedding", "size": size, "deviation": 1.0},
    ]
    first_use_of_template = {}
    for number in range(2, rng.randint(3, 9)):
        index = rng.randrange(len(templates))
        name = f"n{number}"
        layer = {"name": name, **templates[index], "act": rng.choice(ACTIVATIONS)}
        if layer["type"] in ("addto", "multiply"):
            layer["inputs"] = [f"n{number - 1}", f"n{rng.randrange(1, number)}"]
        if first_use_of_template.setdefault(index, name) != name and rng.random() < 0.7:
            layer["weights_of"] = first_use_of_template[index]
        else:
            layer["frozen"] = rng.random() < 0.15
            first_use_of_template[index] = name
        layers.append(layer)
    middle = rng.choice(layers[1:])["name"]
    layers += [
        {"name": "next", "type": "fc", "size": 9, "flatten": False, "weights_of": rng.choice([None, "n1"])},
        {"name": "pooled", "type": "global_pool", "inputs": [middle], "act": rng.choice(ACTIVATIONS)},
    ]
    outputs = {"next": {}, "pooled": {"loss": "mse", "weight": 0.5}, middle: {"loss": "mse"}}
    return load_config({"layers": layers, "outputs": outputs})


@pytest.mark.parametrize("seed", range(60))
def test_gradient_matches_finite_differences_and_samples_are_independent(seed, monkeypatch):
    allocate_block = memory.Arena._allocate_block

    def allocate_nan_block(*arguments):
        """Make memory that a kernel wrongly leaves unwritten show as NaN."""
        block = allocate_block(*arguments)
        block.fill(255)
        return block

    monkeypatch.setattr(memory.Arena, "_allocate_block", allocate_nan_block)
    config = make_random_config(random.Random(seed))
    rng = np.random.default_rng(seed)
    with kernels.override_settings(threads=1 + seed % 3):
        model = minidl.Model(config, seed, np.float64)
        (length,) = model.graph["text"].shape
        batch = rng.choice([1, 2, 7])
        lengths = rng.integers(length + 1, size=(batch, 1))
        x = np.where(np.arange(length) < lengths, rng.integers(9, size=(batch, length)), -1)
        y = {
            name: rng.integers(2, size=(batch, *objective.loss.target_shape))
            for name, objective in model.objectives.items()
        }
        model.values[:] += 0.1 * rng.standard_normal(model.values.size)
        batch_outputs = model.forward(x)
        single_outputs = model.forward(x[-1:])
        for name in model.objectives:
            np.testing.assert_allclose(
                batch_outputs[name][-1:], single_outputs[name], atol=1e-10, equal_nan=False
            )
        initial_values = model.values.copy()
        direction = rng.standard_normal(model.values.size)

        def compute_loss(step):
            model.values[:] = initial_values + step * direction
            return np.divide(*model.compute_gradients(x, y))

        numerical = (compute_loss(1e-7) - compute_loss(-1e-7)) / 2e-7
        assert np.vdot(model.grads, direction) == pytest.approx(numerical, rel=1e-3, abs=1e-6)
