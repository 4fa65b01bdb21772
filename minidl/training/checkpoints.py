"""Trainer callbacks that decide when to write a checkpoint, and what goes into it."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from minidl.data import Data
from minidl.diagnostics import Diagnostic
from minidl.serialization.model_file import ModelFile, write_model_file
from minidl.serialization.run_directory import RunDirectory
from minidl.training.divergence import require_finite
from minidl.training.timers import measure_time
from minidl.training.trainer import Trainer, TrainerCallback

MIN_INTERVAL_SECONDS = 2.0  # between checkpoints at the ends of epochs
MAX_INTERVAL_SECONDS = 50.0  # leaves time for a slow step and the write within a minute
INTERVAL_PER_WRITE_TIME = 40  # a large model is saved less often, which keeps saving under 3% of the run


def describe_data(data: Data) -> dict[str, Any]:
    """Return what a checkpoint records of `data`, so that resuming can detect a change."""
    description: dict[str, Any] = {f"{name} samples": len(split) for name, split in data.get_splits().items()}
    description["fingerprint"] = data.fingerprint
    return description


def capture_checkpoint(trainer: Trainer) -> ModelFile:
    """Return the trainer's model, optimizer state and progress. Raise DivergenceError for non-finite ones."""
    weights = trainer.model.state_dict()
    optimizer_state = trainer.model.get_optimizer_state()
    require_finite(weights | optimizer_state, trainer.progress.step)
    checkpoint = trainer.model.to_model_file(weights)._replace(optimizer=optimizer_state)
    checkpoint.description["progress"] = dataclasses.asdict(trainer.progress)
    return checkpoint


class Checkpointer(TrainerCallback):
    """Calls `write_checkpoint` at intervals, after the first and the last epoch, and on an interrupt."""

    def __init__(self) -> None:
        self._last_save_time = time.monotonic()
        self._epoch_interval = MIN_INTERVAL_SECONDS

    def write_checkpoint(self, trainer: Trainer) -> None:
        """Write the best model, and then last.safetensors with everything that resuming needs."""
        raise NotImplementedError

    def on_step_end(self, trainer: Trainer) -> None:
        if time.monotonic() - self._last_save_time >= MAX_INTERVAL_SECONDS:
            self.save_checkpoint(trainer)

    def on_epoch_end(self, trainer: Trainer) -> None:
        is_due = time.monotonic() - self._last_save_time >= self._epoch_interval
        if is_due or trainer.progress.epoch == 1 or trainer.is_finished():
            self.save_checkpoint(trainer)

    def on_interrupt(self, trainer: Trainer) -> None:
        self.save_checkpoint(trainer)

    def save_checkpoint(self, trainer: Trainer) -> None:
        """Write a checkpoint now, and adapt the interval to the time that it took."""
        start_time = time.monotonic()
        with measure_time(trainer.timers["saving"]):
            self.write_checkpoint(trainer)
        self._last_save_time = time.monotonic()
        interval = INTERVAL_PER_WRITE_TIME * (self._last_save_time - start_time)
        self._epoch_interval = min(max(MIN_INTERVAL_SECONDS, interval), MAX_INTERVAL_SECONDS)


class RunCheckpointer(Checkpointer):
    """Writes a run's logs, last.safetensors and best.safetensors, and calls `on_save` after each checkpoint.

    `diagnostics` are stored for a resumed run, which does not repeat the checks that made the split.
    """

    def __init__(
        self, run: RunDirectory, diagnostics: Sequence[Diagnostic], on_save: Callable[[Trainer], None]
    ) -> None:
        super().__init__()
        self._run = run
        self._diagnostics = [dataclasses.asdict(diagnostic) for diagnostic in diagnostics]
        self._on_save = on_save
        self._saved_weights: object = None  # so a resumed run rewrites its best model, with its new config

    def on_log(self, trainer: Trainer, log_name: str, records: list[dict[str, Any]]) -> None:
        self._run.append_records(log_name, records)

    def save_best_model(self, trainer: Trainer, force: bool = False) -> None:
        """Write best.safetensors if the best weights are new since the last call, or if `force` is set."""
        if trainer.best_weights and (force or trainer.best_weights is not self._saved_weights):
            write_model_file(
                self._run.best, trainer.model.to_model_file(trainer.best_weights), overwrite=True
            )
            self._saved_weights = trainer.best_weights

    def write_checkpoint(self, trainer: Trainer) -> None:
        checkpoint = capture_checkpoint(trainer)
        # The checkpoint is written last, so the best model and the log lines that it refers to exist.
        self.save_best_model(trainer)
        checkpoint.description["logs"] = self._run.sync_logs()
        checkpoint.description["data"] = describe_data(trainer.data)
        checkpoint.description["diagnostics"] = self._diagnostics
        write_model_file(self._run.last, checkpoint, overwrite=True)
        self._run.mark_saved()
        self._on_save(trainer)


class RefitCheckpointer(Checkpointer):
    """Writes the checkpoint of a refit to `path`. `validated_step` identifies the run that it follows."""

    def __init__(self, path: Path, validated_step: int) -> None:
        super().__init__()
        self._path = path
        self._validated_step = validated_step

    def write_checkpoint(self, trainer: Trainer) -> None:
        checkpoint = capture_checkpoint(trainer)
        checkpoint.description["validated_step"] = self._validated_step
        write_model_file(self._path, checkpoint, overwrite=True)
