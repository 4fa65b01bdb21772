"""Event files, read back by TensorBoard's own reader."""

import signal

import pytest
from support.small_runs import call_during_step, read_log, resume_run, train_small_run
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.util.tensor_util import make_ndarray


def test_scalars_and_histograms(tmp_path):
    train_small_run(tmp_path, "train.tensorboard=true")
    events = event_accumulator.EventAccumulator(str(tmp_path / "tensorboard"), {"histograms": 0}).Reload()
    expected = {line["step"]: line["val_accuracy"] for line in read_log(tmp_path)}
    assert {event.step: event.value for event in events.Scalars("val_accuracy")} == pytest.approx(expected)
    histograms = events.Histograms("norm/activation")
    assert [event.step for event in histograms] == [0, 10, 20, 30, 40]
    last = histograms[-1].histogram_value
    assert sum(last.bucket) == last.num == 100 * 6**3 and last.bucket_limit[-1] == last.max


def test_steps_repeated_after_a_resume_appear_once(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        call_during_step(patch, 35, lambda trainer: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
        train_small_run(tmp_path, "train.tensorboard=true")
    resume_run(tmp_path)
    events = plugin_event_accumulator.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    logged_losses = [
        (event.step, make_ndarray(event.tensor_proto).item()) for event in events.Tensors("val_loss")
    ]
    assert logged_losses == [(line["step"], pytest.approx(line["val_loss"])) for line in read_log(tmp_path)]
    assert [event.step for event in events.Tensors("norm/weight")] == [0, 10, 20, 30, 40]
