"""Tied weights, and replicas of parameters."""

import numpy as np
import pytest

import minidl
from minidl.kernels import recording

TOWER = {
    "layers": [
        {"type": "conv", "num_filters": 3, "filter_size": 3, "padding": 1},
        {"type": "batch_norm", "act": "relu"},
        {"name": "top", "type": "fc", "size": 3, "flatten": False},
    ]
}
SIGNAL = {"name": "x", "type": "data", "signal_conf": {"channels": 3, "length": 5}}
ROW = {"name": "x", "type": "data", "size": 3}
DENSE = {"name": "a", "type": "fc", "size": 3}


def build_model(layers, **options):
    config = {"blocks": {"tower": TOWER}, "layers": layers, "loss": "mse"}
    return minidl.build(config | {"optimizer": {"type": "sgd", "lr": 0.1}}, **options)


def remove_weight_tying(layers):
    return [{key: value for key, value in layer.items() if key != "weights_of"} for layer in layers]


@pytest.mark.parametrize(
    ("layers", "owners"),
    [
        (
            [
                ROW,
                DENSE,
                {**DENSE, "name": "b", "weights_of": "a", "act": "tanh"},
                {**DENSE, "name": "c", "weights_of": "b"},
            ],
            {"b": "a", "c": "a"},
        ),
        (
            [SIGNAL, {"name": "a", "block": "tower"}, {"name": "b", "block": "tower", "weights_of": "a"}],
            {"conv_2": "conv_1", "batch_norm_2": "batch_norm_1", "b.top": "a.top"},
        ),
        (
            [
                {"name": "x", "type": "data", "token_conf": {"vocabulary": 7, "length": 5}},
                {"name": "a", "type": "embedding", "size": 4, "deviation": 1.0},
                {"name": "b", "type": "fc", "size": 7, "flatten": False, "weights_of": "a"},
            ],
            {"b": "a"},
        ),
    ],
)
def test_tied_weight_is_stored_once_and_updated_by_the_sum_of_its_gradients(layers, owners):
    tied = build_model(layers)
    untied = build_model(remove_weight_tying(layers))
    rng = np.random.default_rng(0)
    stored_names = {}
    for name in untied.state_dict():
        layer, tensor = name.rsplit(".", 1)
        stored_names[name] = name if name in tied.state_dict() else f"{owners[layer]}.{tensor}"

    for _ in range(3):
        before = tied.state_dict()
        untied.load_state_dict({name: before[stored_name] for name, stored_name in stored_names.items()})
        x = rng.integers(7, size=(4, *tied.graph["x"].shape))
        y = tied.forward(x)
        np.testing.assert_allclose(y, untied.forward(x), rtol=1e-5, atol=1e-6)
        tied.train_batch(x, np.cos(y))
        untied.train_batch(x, np.cos(y))
        expected = {name: value.copy() for name, value in before.items()}
        for name, value in untied.state_dict().items():
            expected[stored_names[name]] += value - before[stored_names[name]]
        for name, value in tied.state_dict().items():
            if "running" not in name:
                np.testing.assert_allclose(value, expected[name], rtol=1e-4, atol=1e-5)
    for layer in owners:
        assert f"{layer}.weight" not in before


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"type": "fc", "size": 4, "weights_of": "a"}, r"shape \(4,\) here and \(3,\) there"),
        ({"type": "relu", "weights_of": "a"}, "no parameter in common"),
        ({"type": "fc", "size": 3, "weights_of": "aa"}, "did you mean 'a'"),
        ({"type": "fc", "size": 3, "weights_of": "a", "frozen": True}, "frozen must be false, as in 'a'"),
        ({"block": "tower", "weights_of": "a"}, "an earlier use of this block"),
    ],
)
def test_invalid_weight_tying_is_reported(last, message):
    with pytest.raises(minidl.ConfigError, match=message):
        build_model([ROW, DENSE, last])


@minidl.register_layer("keeps_its_arrays")
class KeepsItsArrays(minidl.Layer):
    def setup(self, shape):
        weight = self.param("weight", (1, shape[0]), 0.5)
        self.column = weight.value.T
        self.grad = weight.grad
        return (1,)

    def forward(self, x):
        return x @ self.column

    def backward(self, dy, x):
        self.grad += dy.T @ x
        return dy @ self.column.T


def test_layer_may_keep_arrays_from_setup():
    model = build_model([ROW, {"name": "k", "type": "keeps_its_arrays"}])
    x = np.random.default_rng(0).normal(size=(32, 3))
    for _ in range(100):
        model.train_batch(x, x @ [1, 2, -3])
    np.testing.assert_allclose(model.forward(np.eye(3)).ravel(), [1, 2, -3], atol=1e-3)
    model.load_state_dict({"k.weight": np.array([[4, 5, 6]])})
    assert model.forward(np.eye(3)).ravel().tolist() == [4, 5, 6]


def test_inference_sees_edits_to_the_flat_values():
    model = build_model([SIGNAL, {"block": "tower"}])
    x = np.ones((1, 5, 3))
    values = model.values[:27]  # the convolution's, which inference packs
    before = model.forward(x)
    values *= -3
    reloaded = build_model([SIGNAL, {"block": "tower"}])
    reloaded.load_state_dict(model.state_dict())
    assert model.forward(x).tolist() == reloaded.forward(x).tolist() != before.tolist()


def test_plans_share_packed_weights(monkeypatch):
    replayed = []
    monkeypatch.setattr(recording.WeightCache, "replay", lambda work: replayed.append(work))
    model = build_model(
        [SIGNAL, {"type": "conv", "num_filters": 8, "filter_size": 1}, {"type": "batch_norm"}]
    )
    for batch in range(1, 10):
        model.forward(np.ones((batch, 5, 3)))
    assert len(replayed) == 2
