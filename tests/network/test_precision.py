"""The `precision` option, through configs and models."""

import numpy as np
import pytest

import minidl
from minidl.config import load_config
from minidl.errors import ConfigError

BLOCKS = {
    "transformer": {
        "layers": [
            {"name": "attention", "type": "attention", "heads": 2},
            {"name": "mixed", "type": "addto", "inputs": ["input", "attention"]},
            {"name": "norm", "type": "layer_norm"},
            {"name": "fc", "type": "fc", "size": 24, "flatten": False, "act": "gelu"},
        ]
    }
}
TEXT_LAYERS = [
    {"type": "data", "token_conf": {"vocabulary": 30, "length": 40}},
    {"name": "embedding", "type": "embedding", "size": 24},
    {"name": "blocks", "block": "transformer", "repeat": 2},
    {"name": "mixing", "type": "conv", "num_filters": 700, "filter_size": 1},
    {"name": "head", "type": "fc", "size": 3},
]


def make_config(**changes):
    layers = [layer | changes.get(layer.get("name"), {}) for layer in TEXT_LAYERS]
    return {"blocks": BLOCKS, "layers": layers, "optimizer": {"type": "sgd", "lr": 0.1}}


def make_batch():
    rng = np.random.default_rng(0)
    is_valid = np.arange(40) < np.array([40, 3, 17, 9])[:, None]
    return np.where(is_valid, rng.integers(30, size=(4, 40)), -1), np.array([0, 1, 2, 1])


def get_precisions(config, *overrides):
    layers = load_config(config, overrides).layers
    return [layer.get("precision") for layer in layers if layer["name"] in ("blocks.1.fc", "head")]


def test_layers_inherit_the_precision_and_an_override_replaces_it():
    config = make_config(blocks={"precision": "int8"})
    assert get_precisions(config) == ["int8", None]
    assert get_precisions(config | {"precision": "int16"}) == ["int8", "int16"]
    assert get_precisions(config, "precision=float32") == ["float32", "float32"]
    assert get_precisions(config, "layers.head.precision=int8", "precision=int16") == ["int16", "int8"]


def test_an_unknown_precision_is_one_error():
    with pytest.raises(ConfigError, match="int8") as raised:
        minidl.build(make_config(), overrides=["precision=int4"])
    assert len(raised.value.messages) == 1


@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0.05), ("int16", 3e-4)])
@pytest.mark.parametrize("layer", ["blocks", "blocks.0.attention", "blocks.1.fc", "mixing"])
def test_inference_is_close_to_float32_and_independent_of_the_batch(layer, precision, tolerance):
    x, _ = make_batch()
    expected = minidl.build(make_config()).forward(x)
    model = minidl.build(make_config(), overrides=[f"layers.{layer}.precision={precision}"])
    actual = model.forward(x)
    assert tolerance / 1000 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < tolerance
    np.testing.assert_allclose(np.concatenate([model.forward(row[None]) for row in x]), actual, atol=1e-6)
    with model.network.use_float32():
        np.testing.assert_array_equal(model.forward(x), expected)
    np.testing.assert_array_equal(model.forward(x), actual)


def test_trainable_layers_train_in_float32_and_are_quantized_again_for_inference(tmp_path):
    x, targets = make_batch()
    reference = minidl.build(make_config())
    model = minidl.build(make_config(), overrides=["precision=int8"])
    initial_output = model.forward(x)
    assert model.train_batch(x, targets) == reference.train_batch(x, targets)
    np.testing.assert_array_equal(model.network.values, reference.network.values)
    model.save(tmp_path / "model.safetensors")
    assert not np.allclose(model.forward(x), initial_output, atol=0.01)
    np.testing.assert_array_equal(minidl.load(tmp_path / "model.safetensors").forward(x), model.forward(x))


def test_frozen_layers_use_the_same_integers_in_training():
    x, _ = make_batch()
    frozen = {"frozen": True, "precision": "int8"}
    model = minidl.build(make_config(blocks=frozen, mixing=frozen))
    expected = model.forward(x)
    (actual,) = model.network.forward({"data_1": x.astype(np.int32)}, training=True).outputs.values()
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "channels", "uses_integers"),
    [
        ({"filter_size": 3, "stride": 2}, 64, True),
        ({"filter_size": 3}, 256, True),
        ({"filter_size": 3}, 64, False),
        ({"filter_size": 1}, 64, False),
        ({"filter_size": 1, "groups": 2}, 256, False),
    ],
)
def test_a_convolution_stays_in_floats_where_they_are_faster(options, channels, uses_integers):
    data_layer = {"type": "data", "image_conf": {"channels": channels, "img_size": 5}}
    config = {"layers": [data_layer, {"type": "conv", "num_filters": channels, **options}], "loss": "mse"}
    x = np.random.default_rng(0).standard_normal((2, 5, 5, channels), np.float32)
    expected = minidl.build(config).forward(x)
    error = (minidl.build(config | {"precision": "int8"}).forward(x) - expected).std() / expected.std()
    assert error < 0.02
    assert (error > 0) == uses_integers


def test_a_stored_model_runs_in_another_precision(cli, tmp_path):
    minidl.train("digits", tmp_path / "run", ["train.epochs=1"])
    metrics = {}
    for precision in ("float32", "int8"):
        metrics[precision] = cli.evaluate(f"precision={precision}")
    assert 0 < abs(metrics["int8"]["loss"] / metrics["float32"]["loss"] - 1) < 0.02
    with pytest.raises(ConfigError, match="int16"):
        minidl.load(tmp_path / "run", precision="int4")


def test_gradient_checks_ignore_the_precision():
    errors = minidl.check_layer({"type": "fc", "size": 3, "precision": "int8", "frozen": True}, 5)
    assert max(errors.values()) < 1e-6
