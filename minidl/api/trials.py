"""Trains one trial of a sweep: a run that may be pruned, and that is never evaluated on the test split."""

import contextlib
import dataclasses
import json
from collections.abc import Generator
from typing import NamedTuple

from minidl.api.recorder import DirectoryRecorder, route_diagnostics
from minidl.api.session import Session
from minidl.config import Config
from minidl.data import Data
from minidl.diagnostics import Diagnostic, collect_diagnostics
from minidl.errors import UserError
from minidl.report.comparison import compute_split_fingerprints, read_run_result
from minidl.serialization.run_directory import METRICS_LOG, RunDirectory
from minidl.training.parallel import Communicator
from minidl.training.resuming import SavedRun
from minidl.training.search import STAGE_COUNT, Search, Trial
from minidl.training.trainer import Trainer, TrainerCallback


class Objective(NamedTuple):
    """What all trials are ranked by."""

    metric_key: str
    """As in the logs, without `val_`."""
    fingerprints: list[str]
    """Of the validation split."""


def compute_validation_fingerprints(config: Config, data: Data) -> list[str]:
    """Return hashes that identify the validation samples, however they are preprocessed."""
    if data.val is None or config.data is None:
        raise UserError("a sweep ranks its trials on validation data, and there is none; set data.validation")
    return compute_split_fingerprints(data.val, config.data.get("path"))


class _TrialPrunedError(Exception):
    """Ends the training of a trial that is worse than most."""


class _TrialRecorder(DirectoryRecorder, TrainerCallback):
    def __init__(
        self, run: RunDirectory, diagnostics: list[Diagnostic], search: Search, objective: Objective
    ) -> None:
        super().__init__(run, diagnostics, resume=run.last.exists(), overwrite=True, quiet=True)
        self._search = search
        self._trial = search.trials[-1]
        self._objective = objective
        self._stage = 0

    @contextlib.contextmanager
    def record_training(self, trainer: Trainer, saved_run: SavedRun | None) -> Generator[None]:
        """Record the run, and check for pruning after each epoch. A pruned run is checkpointed."""
        fingerprints = compute_validation_fingerprints(trainer.model.config, trainer.data)
        if set(fingerprints).isdisjoint(self._objective.fingerprints):
            raise UserError("these settings change the validation samples, which all trials must share")
        try:
            with super().record_training(trainer, saved_run):
                trainer.callbacks.append(self)
                self._stage = _get_stage(trainer.progress.epoch, trainer)
                yield
        except _TrialPrunedError:
            self._summary.contents["status"] = "pruned"
            self._checkpointer.save_checkpoint(trainer)
            raise

    def on_epoch_end(self, trainer: Trainer) -> None:
        """At the end of a stage, update the trial's learning curve, and raise if it should be pruned."""
        stage = _get_stage(trainer.progress.epoch, trainer)
        if stage == self._stage and not trainer.is_finished():
            return
        self._stage = stage
        curve: dict[int, float] = {}  # from the log, which also has the epochs before an interruption
        for epoch, value in _read_metric_history(self._run, self._objective.metric_key).items():
            curve.setdefault(_get_stage(epoch, trainer), value)
        self._trial.curve = list(curve.items())
        if not trainer.is_finished() and self._search.should_prune(self._trial.curve):
            raise _TrialPrunedError

    def finish_run(self, trainer: Trainer) -> None:
        """Write the final evaluation, without the test split."""
        trainer.data = dataclasses.replace(trainer.data, test=None)
        super().finish_run(trainer)


def _get_stage(epoch: int, trainer: Trainer) -> int:
    """Return how many of the run's STAGE_COUNT equal periods are complete after `epoch` epochs."""
    return STAGE_COUNT * epoch // trainer.options.epochs


def _read_metric_history(run: RunDirectory, metric_key: str) -> dict[int, float]:
    """Return the validation metric by epoch, wherever it is defined."""
    records = map(json.loads, run.iterate_log_lines(METRICS_LOG))
    values = {record["epoch"]: record.get(f"val_{metric_key}") for record in records}
    return {epoch: value for epoch, value in values.items() if value is not None}


def read_trial_value(run: RunDirectory, metric_key: str) -> float | None:
    """Return the validation metric of the best epoch of `run`, as `compare` shows it if it does."""
    result = read_run_result(run)
    if metric_key in result.metric_values:
        return result.metric_values[metric_key]
    return _read_metric_history(run, metric_key).get(result.summary["best_epoch"])


def train_trial(config: Config, run: RunDirectory, search: Search, objective: Objective) -> None:
    """Train or resume the last trial of `search` in `run`, and set its state, value and curve."""
    trial: Trial = search.trials[-1]
    try:
        with (
            collect_diagnostics(),  # those of the data were shown once, and each run's report has its own
            route_diagnostics(quiet=True, is_root=True) as diagnostics,
            _TrialRecorder(run, diagnostics, search, objective) as recorder,
        ):
            Session(config, Communicator(), recorder).train_model()
    except _TrialPrunedError:
        trial.state = "pruned"
        return
    trial.value = read_trial_value(run, objective.metric_key)
    if trial.value is None:
        raise UserError(f"the validation {objective.metric_key} is undefined")
    trial.state = "complete"
