"""What `Model` creates when it is built, loaded and copied."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from support.cli_runner import run_subprocess
from support.small_runs import create_small_config

import minidl
from minidl.config import dump_yaml
from minidl.training.optimizers import Optimizer

PLUGIN = """
import numpy as np
import minidl

@minidl.register_loss("brier")
class Brier(minidl.Loss):
    link = "sigmoid"

    def compute(self, output, targets, gradient):
        probabilities = 1 / (1 + np.exp(-output))
        if gradient is not None:
            gradient[...] = 2 * (probabilities - targets) * probabilities * (1 - probabilities) / output.size
        return float(np.square(probabilities - targets).sum()), output.size

@minidl.register_optimizer("sign_descent")
class SignDescent(minidl.Optimizer):
    def apply(self, values, grads, state, lr, step):
        values -= lr * np.sign(grads)
"""


def test_build_follows_its_seed():
    first, same_seed, other_seed = (
        minidl.build(create_small_config(), seed).state_dict() for seed in (1, 1, 2)
    )
    assert np.array_equal(first["conv.weight"], same_seed["conv.weight"])
    assert not np.array_equal(first["conv.weight"], other_seed["conv.weight"])


def test_loading_copying_and_predicting_create_no_optimizer(tmp_path, monkeypatch):
    minidl.build(create_small_config()).save(tmp_path / "model.safetensors")
    inputs = np.ones((2, 8, 8, 1))
    with monkeypatch.context() as patch:
        patch.delattr(Optimizer, "setup")
        model = pickle.loads(pickle.dumps(minidl.load(tmp_path / "model.safetensors")))
        outputs = model.forward(inputs)
    model.train_batch(inputs, [0, 1])
    assert not np.array_equal(model.forward(inputs), outputs)


def test_inference_needs_no_loss_or_optimizer_plugin(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inputs = np.random.default_rng(0).normal(size=(60, 3))
    np.savez("data.npz", x=inputs, y=inputs[:, 0] > 0)
    np.save("new.npy", inputs)
    Path("plugin.py").write_text(PLUGIN)
    config = {
        "layers": [{"type": "data", "size": 3}, {"type": "fc", "size": 1}],
        "loss": "brier",
        "optimizer": {"type": "sign_descent", "lr": 0.05},
        "data": {"type": "arrays", "path": "data.npz"},
    }
    Path("net.yaml").write_text(dump_yaml(config))
    assert run_subprocess("train", "net.yaml", "--out=run", "--plugin=plugin.py").returncode == 0
    expected = run_subprocess("predict", "run", "new.npy", "--plugin=plugin.py").stdout
    assert len(expected.splitlines()) == 61
    assert run_subprocess("predict", "run", "new.npy").stdout == expected

    minidl.load("run").save("copy.safetensors")
    model = minidl.load("copy.safetensors")
    with pytest.raises(minidl.UserError, match=r"plugin for 'brier' \(from plugin.py\)"):
        model.train_batch(inputs, inputs[:, 0] > 0)
    with pytest.raises(minidl.UserError, match="plugin for 'sign_descent'"):
        model.get_optimizer_state()
