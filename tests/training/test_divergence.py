import signal

import numpy as np
import pytest
import safetensors.numpy
from support.small_runs import call_during_step, create_small_config, read_log, train_small_run

import minidl
from minidl.errors import UserError
from minidl.layers import LAYERS


class NanLayer(minidl.Layer):
    """The identity, until it outputs NaN in the given `phase` from the given `step` on."""

    type = "nan"

    phase: str
    step: int = 40

    def inject_nan(self, phase, array):
        return array * np.nan if phase == self.phase and self.counters[1] >= self.step - 1 else array

    def forward(self, x):
        return self.inject_nan("forward" if self.training else "validation", x)

    def backward(self, dy, x):
        return self.inject_nan("backward", dy)


@pytest.mark.parametrize(
    ("phase", "message"),
    [
        ("forward", "at step 40, first in the output of layer 'bad'"),
        ("backward", "at step 40, first in the backward pass of layer 'bad'"),
        ("validation", "in the validation after step 48"),
    ],
)
def test_nan_is_located_and_reaches_no_file(tmp_path, monkeypatch, phase, message):
    monkeypatch.setitem(LAYERS._classes, "nan", NanLayer)
    layers = create_small_config()["layers"]
    layers.insert(3, {"name": "bad", "type": "nan", "phase": phase})
    with pytest.raises(UserError, match=message):
        train_small_run(tmp_path, layers=layers)
    for name in ("best", "last"):
        arrays = safetensors.numpy.load_file(tmp_path / f"{name}.safetensors")
        assert all(np.isfinite(array).all() for array in arrays.values())
    assert "The run failed" in (tmp_path / "report.html").read_text()

    # The second epoch was the best, and ended after the only checkpoint.
    train_small_run(tmp_path / "finite", "layers.bad.step=999", layers=layers)
    assert read_log(tmp_path) == read_log(tmp_path / "finite")[:2]
    assert not np.array_equal(arrays["conv.weight"], minidl.load(tmp_path).state_dict()["conv.weight"])


def test_weights_that_overflow_in_the_last_update_are_not_saved(tmp_path, monkeypatch):
    def overflow_and_interrupt(trainer):
        trainer.model.grads[:] = np.inf
        signal.raise_signal(signal.SIGINT)

    call_during_step(monkeypatch, 3, overflow_and_interrupt)
    with pytest.raises(UserError, match=r"by step 3, first in the tensor 'conv\.weight'"):
        train_small_run(tmp_path)
    assert not any(tmp_path.glob("*.safetensors"))


def test_excessive_learning_rate_names_a_layer(tmp_path):
    layers = [layer for layer in create_small_config()["layers"] if layer["name"] != "norm"]
    with pytest.raises(UserError, match=r"at step \d+, first in .*layer '(conv|scores)'"):
        train_small_run(tmp_path, layers=layers, monitor={"every": 1}, optimizer={"type": "sgd", "lr": 1e12})
