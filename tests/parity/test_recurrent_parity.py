"""Seeded random recurrent networks, with irregular sizes and padding, against PyTorch and ONNX Runtime."""

import numpy as np
import pytest
from support.beside_torch import TorchReference, flatten_update, relative_error
from support.onnx_layers import run_onnx_layers

import minidl
from minidl import kernels
from minidl.config import load_config

VOCABULARY = 7
CLASSES = 3


def make_random_case(seed):
    """Return a config, and a function that samples inputs and labels for it."""
    rng = np.random.default_rng(seed)

    def choose_value(*values):
        return values[rng.integers(len(values))]

    def make_recurrent_layer(output):
        sizes = {"size": choose_value(1, 5, 16, 21, 70), "bidirectional": choose_value(False, True)}
        return {"type": choose_value("lstm", "gru"), "output": output, **sizes}

    length = choose_value(1, 2, 6, 13)
    channels = choose_value(1, 3, 17)
    is_text = choose_value(False, True, True)
    layers = [{"name": "x", "type": "data", "signal_conf": {"channels": channels, "length": length}}]
    if is_text:
        layers = [{"name": "x", "type": "data", "token_conf": {"vocabulary": VOCABULARY, "length": length}}]
        layers += [{"type": "embedding", "size": channels, "deviation": 1.0}]
    layers += [make_recurrent_layer("all") for _ in range(choose_value(0, 1))]
    layers += choose_value(
        [make_recurrent_layer("last")], [make_recurrent_layer("all"), {"type": "global_pool"}]
    )
    layers += [{"name": "y", "type": "fc", "size": CLASSES}]

    def make_batch(size):
        x = rng.standard_normal((size, length, channels), np.float32)
        if is_text:
            x = rng.integers(VOCABULARY, size=(size, length), dtype=np.int32)
            x[np.arange(length) >= rng.integers(1, length + 1, (size, 1))] = -1
        return x, rng.integers(CLASSES, size=size)

    return {"layers": layers, "loss": "cross_entropy", "optimizer": {"type": "sgd", "lr": 0.5}}, make_batch


@pytest.mark.parametrize("seed", range(40))
def test_recurrent_network_trains_as_in_pytorch(seed):
    config, make_batch = make_random_case(seed)
    dtype, tolerance = (np.float32, 1e-4) if seed % 2 else (np.float64, 1e-9)
    with kernels.override_settings(threads=seed % 3 + 1):
        model = minidl.Model(load_config(config), seed, dtype)
        initial_state = model.state_dict()
        reference = TorchReference(config, initial_state)
        for size in 1, 6, 19:
            x, y = make_batch(size)
            assert model.train_batch(x, y) == pytest.approx(reference.train_batch(x, y), rel=tolerance), (
                config
            )
            assert relative_error(model.forward(x), reference.forward(x)) < tolerance, config
    assert (
        relative_error(
            flatten_update(model.state_dict(), initial_state),
            flatten_update(reference.state_dict(), initial_state),
        )
        < tolerance
    )


@pytest.mark.parametrize("seed", range(40))
def test_recurrent_network_matches_onnx_runtime(seed):
    config, make_batch = make_random_case(seed)
    model = minidl.build(config)
    x, _ = make_batch(5)
    if x.dtype == np.int32:
        x[2] = -1  # an empty sequence
    np.testing.assert_allclose(
        run_onnx_layers(model.graph, x), model.forward(x), atol=1e-5, err_msg=str(config)
    )
