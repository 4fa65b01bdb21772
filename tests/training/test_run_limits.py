"""Gradient accumulation, the plateau schedule, and the limits on steps and time."""

import types

import numpy as np
import pytest
from support.small_runs import (
    create_small_config,
    read_log,
    read_run_files,
    resume_run,
    run_until_interrupted,
    train_small_run,
)

import minidl
from minidl.errors import ConfigError
from minidl.training import trainer
from minidl.training.model import Model

LR = 0.02


def read_last_weights(run_directory):
    return np.concatenate(
        [array.ravel() for array in minidl.load(run_directory / "last.safetensors").state_dict().values()]
    )


@pytest.fixture
def learning_rates(monkeypatch):
    """The learning rate of each update. The trainer's clock advances by one second in each."""
    rates = []
    update_weights = Model.update_weights

    def record_update(model, lr):
        rates.append(lr)
        update_weights(model, lr)

    monkeypatch.setattr(Model, "update_weights", record_update)
    monkeypatch.setattr(trainer, "time", types.SimpleNamespace(perf_counter=lambda: float(len(rates))))
    return rates


@pytest.mark.parametrize(
    "loss", ["cross_entropy", {"type": "cross_entropy", "class_weights": list(range(10))}]
)
def test_accumulated_batches_equal_one_large_batch(tmp_path, loss):
    layers = create_small_config()["layers"]
    layers[2] = {"name": "norm", "type": "tanh"}
    sections = {"layers": layers, "loss": loss, "optimizer": {"type": "sgd", "lr": 0.1, "clip_norm": 0.5}}
    train_small_run(tmp_path / "large", "train.batch_size=120", **sections)
    train_small_run(tmp_path / "small", "train.batch_size=40", "train.accumulate=3", **sections)
    np.testing.assert_allclose(
        read_last_weights(tmp_path / "small"), read_last_weights(tmp_path / "large"), atol=1e-5
    )
    assert read_log(tmp_path / "small") == [
        pytest.approx(line, rel=1e-4) for line in read_log(tmp_path / "large")
    ]


@pytest.mark.parametrize(
    ("overrides", "step"),
    [
        (["train.accumulate=3", "train.batch_size=40"], 20),
        (["train.max_steps=27"], 18),
        (["train.max_steps=27"], 27),
        (["train.schedule={type: plateau, wait_epochs: 1}", "train.epochs=8", "optimizer.lr=0.3"], 100),
    ],
)
def test_run_resumes_exactly(tmp_path, overrides, step):
    train_small_run(tmp_path / "uninterrupted", *overrides)
    run_until_interrupted(step, lambda: train_small_run(tmp_path / "resumed", *overrides))
    resume_run(tmp_path / "resumed")
    assert read_run_files(tmp_path / "resumed") == read_run_files(tmp_path / "uninterrupted")


@pytest.mark.parametrize("step_count", [5, 16, 21])
def test_schedule_ends_at_max_steps(tmp_path, learning_rates, step_count):
    train_small_run(tmp_path, f"train.max_steps={step_count}", "train.schedule=cosine")
    assert learning_rates == pytest.approx(LR * (1 + np.cos(np.pi * np.arange(step_count) / step_count)) / 2)
    assert read_log(tmp_path)[-1]["step"] == step_count
    resume_run(tmp_path)
    assert len(learning_rates) == step_count


def test_raising_max_steps_continues_within_the_epoch(tmp_path):
    train_small_run(tmp_path / "uninterrupted", "train.schedule=constant", "train.max_steps=40")
    train_small_run(tmp_path / "raised", "train.schedule=constant", "train.max_steps=21")
    resume_run(tmp_path / "raised", "train.max_steps=40")
    names = ["best.safetensors", "last.safetensors"]
    for name in names:
        np.testing.assert_array_equal(
            *(minidl.load(tmp_path / run / name).values for run in ("uninterrupted", "raised"))
        )


def test_schedule_ends_at_max_seconds_across_a_resume(tmp_path, learning_rates):
    overrides = ["train.max_seconds=40", "train.epochs=1000", "train.schedule=cosine"]
    run_until_interrupted(25, lambda: train_small_run(tmp_path, *overrides))
    resume_run(tmp_path)
    assert learning_rates == pytest.approx(LR * (1 + np.cos(np.pi * np.arange(40) / 40)) / 2, abs=0.04 * LR)
    assert read_log(tmp_path)[-1]["step"] == 40


def test_limits_that_are_not_reached_change_nothing(tmp_path):
    train_small_run(tmp_path / "free")
    train_small_run(tmp_path / "limited", "train.max_seconds=1e5", "train.max_steps=1000")
    np.testing.assert_array_equal(
        read_last_weights(tmp_path / "limited"), read_last_weights(tmp_path / "free")
    )


def test_refit_fits_within_max_seconds(tmp_path, learning_rates):
    x = np.random.default_rng(0).standard_normal(200)
    rows = "".join(f"{day},{value:.3f},{2 * value:.3f}\n" for day, value in enumerate(x))
    (tmp_path / "days.csv").write_text("day,x,y\n" + rows)
    config = {
        "layers": [{"type": "data", "size": 1}, {"type": "fc", "size": 1}],
        "loss": "mse",
        "optimizer": {"type": "sgd", "lr": LR},
        "train": {"epochs": 1000, "batch_size": 10, "max_seconds": 100, "schedule": "cosine"},
        "data": {"type": "table", "path": str(tmp_path / "days.csv"), "target": "y", "split": "time"},
    }
    model = minidl.train(config, tmp_path / "run", quiet=True)
    assert model.validated_file is not None
    assert 80 <= len(learning_rates) <= 105


def test_plateau_lowers_the_rate_after_each_wait(tmp_path, monkeypatch):
    losses = iter([5, 4, 4, 4, 4, 4, 3, 9, 9, 9])
    monkeypatch.setattr(trainer.Trainer, "_run_validation", lambda _: {"loss": next(losses)})
    train_small_run(tmp_path, "train.schedule={type: plateau, wait_epochs: 2, gamma: 0.5}", "train.epochs=10")
    assert [LR / record["lr"] for record in read_log(tmp_path)] == [1, 1, 1, 1, 2, 2, 4, 4, 4, 8]


def test_plateau_needs_validation_data(tmp_path):
    with pytest.raises(ConfigError, match="needs validation data"):
        train_small_run(tmp_path, "train.schedule=plateau", "data.validation=0")
