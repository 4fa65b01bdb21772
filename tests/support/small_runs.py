"""A small training run that uses every source of state and randomness, and helpers to disturb one."""

import json
import signal
from pathlib import Path

import pytest

import minidl
from minidl.training.trainer import Trainer

DETERMINISTIC_FILES = [
    "last.safetensors",
    "best.safetensors",
    "metrics.jsonl",
    "losses.jsonl",
    "histograms.jsonl",
]


def create_small_config(**sections):
    """Return a config for the digits, with 16 steps in each of 3 epochs. `sections` replace its own."""
    return {
        "layers": [
            {"name": "image", "type": "data", "image_conf": {"channels": 1, "img_size": 8}},
            {"name": "conv", "type": "conv", "num_filters": 6, "filter_size": 3},
            {"name": "norm", "type": "batch_norm", "act": "relu"},
            {"name": "pool", "type": "pool", "pool_type": "max", "size": 2},
            {"name": "drop", "type": "dropout", "rate": 0.2},
            {"name": "scores", "type": "fc", "size": 10},
        ],
        "optimizer": {"type": "adam", "lr": 0.02},
        "train": {"batch_size": 100, "epochs": 3, "schedule": "one_cycle"},
        "data": {"type": "digits", "augment": {"shift": 1}},
        "monitor": {"layers": ["norm"], "every": 10},
    } | sections


def train_small_run(run_directory, *overrides, **sections):
    """Train the small config, with the given `sections` replaced, and return the best model."""
    return minidl.train(create_small_config(**sections), run_directory, overrides, quiet=True)


def resume_run(run_directory, *overrides):
    return minidl.train(resume=run_directory, overrides=overrides, quiet=True)


def read_run_files(run_directory, filenames=DETERMINISTIC_FILES):
    """Return the bytes of a run's files, by name."""
    return {filename: (Path(run_directory) / filename).read_bytes() for filename in filenames}


def read_log(run_directory, log_name="metrics.jsonl"):
    return [json.loads(line) for line in (Path(run_directory) / log_name).read_text().splitlines()]


def call_during_step(monkeypatch, step, action):
    """Call `action(trainer)` between the backward pass and the update of `step`, counted from 1."""
    compute_lr = Trainer.compute_lr

    def compute_lr_with_action(trainer, step_index):
        if trainer.progress.step == step_index == step - 1:
            action(trainer)
        return compute_lr(trainer, step_index)

    monkeypatch.setattr(Trainer, "compute_lr", compute_lr_with_action)


def run_until_interrupted(step, start_training, trainer_type=Trainer):
    """Call `start_training()`, and stop it with SIGINT during `step` of the trainer of that exact type."""

    def send_interrupt(trainer):
        if type(trainer) is trainer_type:
            signal.raise_signal(signal.SIGINT)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        call_during_step(patch, step, send_interrupt)
        start_training()
