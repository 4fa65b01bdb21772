from pathlib import Path

import numpy as np
import pytest
from support.cli_runner import run_subprocess

import minidl
from minidl.config import load_config
from minidl.layers import LAYERS
from minidl.training.gradcheck import check_network

ROOT = Path(__file__).parents[2]
IMAGE = (6, 5, 4)
SIGNAL = (9, 4)
ROW = (6,)
FILTERS = {"num_filters": 6, "filter_size": 3}
ANY_INPUT = [({}, [IMAGE]), ({}, [SIGNAL]), ({}, [ROW])]

# For each type: options, and the shapes of its inputs.
CASES = {
    "addto": [({}, [IMAGE, IMAGE, IMAGE])],
    "attention": [({"heads": 2}, [SIGNAL]), ({"heads": 1, "causal": True, "dropout": 0.3}, [SIGNAL])],
    "average": [({}, [IMAGE, IMAGE, IMAGE])],
    "class_token": [({}, [IMAGE]), ({}, [SIGNAL])],
    "bilinear_interp": [({"out_size": [9, 3]}, [IMAGE]), ({"scale": 2, "align_corners": False}, [IMAGE])],
    "concat": [({}, [IMAGE, (6, 5, 1)]), ({}, [ROW, ROW, (1,)])],
    "conv": [
        (FILTERS | {"padding": 1}, [(8, 8, 16)]),
        (FILTERS | {"stride": 2, "padding": "same", "groups": 2}, [IMAGE]),
        (FILTERS | {"num_filters": 4, "groups": 4, "padding": 1}, [IMAGE]),
        (FILTERS | {"dilation": 2}, [SIGNAL]),
    ],
    "conv_transpose": [(FILTERS | {"stride": 2, "padding": 1}, [IMAGE]), (FILTERS | {"groups": 2}, [SIGNAL])],
    "crop": [({"size": [3, 4]}, [IMAGE])],
    "ngram_bag": [({"size": 2, "buckets": 128}, [np.array([[3, 0, 3, 6], [1, 3, -1, -1]])])],
    "embedding": [({"size": 5}, [np.array([[3, 0, 3, 6], [1, 3, -1, -1]])])],
    "position": [({}, [SIGNAL])],
    "slice": [({"axis": axis, "start": 1, "stop": -1}, [IMAGE]) for axis in (0, 1, -1)],
    "fc": [
        ({"size": 5}, [IMAGE]),
        ({"size": 5, "flatten": False}, [IMAGE]),
        ({"size": 1, "bias": False}, [ROW]),
    ],
    "frame": [({"image_conf": {"channels": 2, "img_size": 3}}, [(18,)])],
    "global_pool": [({"pool_type": pool_type}, [IMAGE]) for pool_type in ("max", "avg")],
    "lrn": [({"size": 4, "alpha": 2}, [IMAGE]), ({"size": 3, "alpha": 2, "region": "within"}, [IMAGE])],
    "maxout": [({"groups": 2}, [IMAGE])],
    "multiply": [({}, [IMAGE, IMAGE]), ({}, [(4,), IMAGE])],
    "pad": [({"padding": [1, 0, 2, 3]}, [IMAGE])],
    "pool": [
        ({"pool_type": pool_type, "size": 3, "stride": 2, "padding": 1, "ceil_mode": True}, [shape])
        for pool_type in ("max", "avg")
        for shape in (IMAGE, SIGNAL)
    ],
    "random_filters": [({"num_filters": 32}, [(30, 2)])],
    "reshape": [({"shape": [2, 3]}, [ROW])],
    "spp": [({"pool_type": pool_type}, [IMAGE]) for pool_type in ("max", "avg")],
}
CASES |= dict.fromkeys(["batch_norm", "dropout", "histogram", "layer_norm", "prelu", "softmax"], ANY_INPUT)
CASES["lstm"] = CASES["gru"] = [({"size": 3, "bidirectional": True}, [SIGNAL])]
CASES |= dict.fromkeys(["gelu", "leaky_relu", "relu", "relu6", "scale", "sigmoid", "silu", "tanh"], ANY_INPUT)
CASES |= dict.fromkeys(["elu", "hard_sigmoid", "hard_swish", "mish", "softplus"], ANY_INPUT)
CASES |= dict.fromkeys(["drop_path", "l2_normalize", "rms_norm"], ANY_INPUT)
CASES["constant"] = [({"shape": [2, 3]}, [(4,)])]
CASES["expression"] = [({"formula": "x1 * tanh(gain * x2)", "params": {"gain": 1.0}}, [IMAGE, IMAGE])]
CASES["gaussian_sample"] = [({}, [ROW, ROW])]
CASES["group_norm"] = [({"groups": 2}, [IMAGE]), ({"groups": 4}, [IMAGE]), ({"groups": 2}, [ROW])]
CASES["nearest_neighbors"] = [({"size": 4, "neighbors": 2}, [ROW]), ({"size": 4}, [IMAGE])]
CASES["pixel_shuffle"] = [({"factor": 2}, [IMAGE])]
CASES["transpose"] = [({"axes": [2, 0, 1]}, [IMAGE]), ({"axes": [1, 0]}, [SIGNAL])]


def test_every_layer_with_an_input_has_a_case():
    built_in = {name for name in LAYERS.list_names() if LAYERS[name].__module__.startswith("minidl.")}
    assert set(CASES) == built_in - {"data", "truncate"}  # they have no gradient


@pytest.mark.parametrize("name", CASES)
def test_every_layer_passes(name):
    for options, shapes in CASES[name]:
        errors = minidl.check_layer({"type": name, **options}, *shapes)
        assert len(errors) >= len(shapes)
        assert max(errors.values()) < 1e-6


class Scale(minidl.Layer):
    """y = w * a * b, with a gradient that can be made wrong."""

    defect: str = ""
    error_factor: float = 1.1

    def setup(self, a, b):
        self.w = self.param("w", a[-1], init=1.0)
        return a

    def forward(self, a, b):
        return self.w.value * a * b

    def backward(self, dy, a, b):
        self.w.grad += (dy * a * b).reshape(-1, a.shape[-1]).sum(0) * (
            self.error_factor if self.defect == "w" else 1
        )
        da = dy * b * (1 if self.defect == "forgotten weight" else self.w.value)
        db = dy * a * self.w.value
        if self.defect == "one value":
            da.flat[-1] = 0
        returned = {"b": (da, db * self.error_factor), "count": da, "shape": (da[0], db), "none": (da, None)}
        return returned.get(self.defect, (da, db))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"defect": "w"}, "layer 'Scale', parameter 'w': analytic gradient"),
        ({"defect": "b", "error_factor": 2.0}, "layer 'Scale', input 2: analytic gradient"),
        ({"defect": "b", "error_factor": 0.99}, "input 2"),
        ({"defect": "b", "error_factor": 0.0}, "input 2"),
        ({"defect": "forgotten weight"}, "input 1"),
        ({"defect": "one value"}, "input 1"),
        ({"defect": "count"}, "must return 2 gradients"),
        ({"defect": "shape"}, r"input 1: its gradient must have the shape \(3, 6, 5, 4\)"),
        ({"defect": "none"}, "input 2: .* not None"),
    ],
)
def test_only_the_wrong_gradient_is_named(options, message):
    for seed in range(5):
        with pytest.raises(minidl.GradientError, match=message) as raised:
            minidl.check_layer(Scale(**options), IMAGE, IMAGE, seed=seed)
        assert "\n" not in str(raised.value)


def test_class_instance_and_arrays_are_accepted():
    layer = Scale()
    assert list(minidl.check_layer(layer, 4, 4)) == ["input 1", "input 2", "parameter 'w'"]
    assert not layer.parameters
    assert max(minidl.check_layer(Scale, np.ones((5, 2), np.float32), 2).values()) < 1e-6


def test_kinks_and_ties_pass():
    assert minidl.check_layer("relu", np.zeros((4, 100_000)))["input"] < 1e-4
    pool = {"type": "pool", "size": 3, "stride": 1}
    assert minidl.check_layer(pool, np.ones((2, 60, 60, 8)))["input"] < 1e-4


class Noise(minidl.Layer):
    repeatable: bool = True

    def setup(self, shape):
        self.calls = self.state("calls", 1)
        return shape

    def forward(self, x):
        self.calls.value += 1
        rng = self.rng if self.repeatable else np.random.default_rng()
        self.factor = rng.random(x.shape) + self.calls.value
        return x * self.factor

    def backward(self, dy, x):
        return dy * self.factor


def test_randomness_and_state_pass_if_the_layer_declares_them():
    assert minidl.check_layer(Noise, ROW)["input"] < 1e-6
    with pytest.raises(minidl.GradientError, match=r"self\.rng"):
        minidl.check_layer(Noise(repeatable=False), ROW)


@pytest.mark.parametrize("name", ["digits", "lenet", "autoencoder"])
def test_whole_networks_pass(name):
    config = load_config(name)
    results = list(check_network(config))
    assert not [result for result in results if result.failure]
    checked_names = set()
    for result in results:
        if result.tensor.startswith("parameter"):
            parameter_name = result.tensor.split("'")[1]
            checked_names.add(f"{result.layer}.{parameter_name}")
    assert checked_names == {name for name in minidl.build(name).state_dict() if ".running_" not in name}
    assert "the loss" in results[-1].layer


def test_command_names_a_wrong_layer_and_a_wrong_loss(tmp_path):
    for example, correct_code, wrong_code, message in [
        ("soft_gate_backward", "(logit_grad * x)", "(1.1 * logit_grad * x)", "'gate', parameter 'sharpness'"),
        ("custom_components", "/ error.size\n", "/ len(error) * 2\n", "log_cosh (the loss)"),
    ]:
        plugin = ROOT / f"examples/{example}.py"
        config = ROOT / f"examples/{example.removesuffix('_backward')}.yaml"
        assert run_subprocess("gradcheck", config, "--plugin", plugin).returncode == 0
        (tmp_path / "wrong.py").write_text(plugin.read_text().replace(correct_code, wrong_code))
        result = run_subprocess("gradcheck", config, "--plugin", tmp_path / "wrong.py")
        assert result.returncode == 1
        assert result.stdout.count("WRONG") == 1
        assert message in result.stderr
