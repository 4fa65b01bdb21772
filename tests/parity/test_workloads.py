"""The benchmark networks against PyTorch: the same losses, updates and outputs."""

import random
from pathlib import Path

import numpy as np
import pytest
from support.beside_torch import TorchReference, flatten_update, make_batch, relative_error

import minidl
from benchmarks import random_networks
from minidl import kernels
from minidl.config import load_config

ROOT = Path(__file__).parents[2]
PATHS = [path for path in sorted(ROOT.glob("benchmarks/*/*.yaml")) if "dropout" not in path.read_text()]
PATHS += [ROOT / f"configs/{name}.yaml" for name in ("smallnet", "autoencoder", "resnet20")]
parametrize_paths = pytest.mark.parametrize("path", PATHS, ids=lambda path: f"{path.parent.name}/{path.stem}")
# Not Adam, whose first step is the gradient's sign: near 0, rounding decides that.
SGD_OVERRIDE = "optimizer={type: sgd, lr: 1}"


def build_models(source, dtype, *overrides):
    config = load_config(source, overrides)
    model = minidl.Model(config, dtype=dtype)
    return config.to_dict(), model, TorchReference(config.to_dict(), model.state_dict())


def pad_randomly(x, y, seed):
    """Truncate token sequences to random lengths, and remove the labels of the padded positions."""
    if x.dtype.kind != "i":
        return x, y
    is_padding = np.arange(x.shape[1]) > np.random.default_rng(seed).integers(x.shape[1], size=(len(x), 1))
    return np.where(is_padding, -1, x), np.where(is_padding, -1, y) if y.shape == x.shape else y


def assert_steps_match(config, model, reference, sizes):
    """Every other batch of tokens has padding."""
    start = model.state_dict()
    for step, size in enumerate(sizes):
        x, y = make_batch(config, model, size, step)
        if step % 2 == 0:
            x, y = pad_randomly(x, y, step)
        assert model.train_batch(x, y) == pytest.approx(reference.train_batch(x, y), rel=1e-7)
    actual = model.state_dict()
    expected = reference.state_dict()
    for name in start:
        assert relative_error(actual[name] - start[name], expected[name] - start[name], floor=1e-4) < 1e-5, (
            name
        )
    is_valid = y >= 0 if y.dtype.kind == "i" else ...
    assert relative_error(model.forward(x)[is_valid], reference.forward(x)[is_valid]) < 1e-6


@parametrize_paths
def test_three_steps_match_in_float64(path):
    assert_steps_match(*build_models(path, np.float64), (4, 1 if path.parent.name == "sequences" else 3, 4))


@pytest.mark.parametrize("seed", range(40))
def test_random_sequence_network_matches(seed):
    rng = random.Random(seed)
    layers = rng.choice([random_networks.generate_transformer, random_networks.generate_recurrent])(rng, 64)
    (conf,) = (layers[0][key] for key in ("token_conf", "signal_conf") if key in layers[0])
    conf["length"] = rng.choice([1, 2, 7, 33, 70])
    source = {"layers": [*layers, {"type": "fc", "size": 5, "flatten": False}], "loss": "cross_entropy"}
    with kernels.override_settings(threads=rng.randint(1, 3)):
        assert_steps_match(
            *build_models(source, np.float64, "optimizer={type: sgd, lr: 0.1}"), (3, 1, 1, 5, 3)
        )


def make_smooth(layer):
    smooth = {"relu": "silu", "relu6": "silu", "leaky_relu": "silu", "max": "avg"}
    changed = {key: smooth[layer[key]] for key in ("type", "act", "pool_type") if layer.get(key) in smooth}
    return layer | changed


@parametrize_paths
@pytest.mark.parametrize(("smooth", "limit"), [(False, 5e-2), (True, 2e-4)])
def test_one_step_matches_in_float32(path, smooth, limit):
    # In some batches, rounding moves a value across a ReLU's kink and batch norm amplifies that: on mobilenet
    # to 2%, in PyTorch's float32 too. With no kinks, only the rounding itself is left.
    source = load_config(path).to_dict()
    source["layers"] = [make_smooth(layer) if smooth else layer for layer in source["layers"]]
    config, model, reference = build_models(source, np.float32, SGD_OVERRIDE)
    start = model.state_dict()
    x, y = make_batch(config, model, 8, 0)
    assert relative_error(model.forward(x), reference.forward(x)) < 2e-5
    assert model.train_batch(x, y) == pytest.approx(reference.train_batch(x, y), rel=2e-5)
    assert (
        relative_error(
            flatten_update(model.state_dict(), start), flatten_update(reference.state_dict(), start)
        )
        < limit
    )
