"""Restores a run from its checkpoint, after checking that the config and the data are unchanged."""

from collections.abc import Iterator
from typing import Any

from minidl.config import Config, format_value, load_config
from minidl.data import Pipeline
from minidl.diagnostics import Diagnostic, Severity, report_info
from minidl.errors import UserError
from minidl.serialization.migration import migrate_data_section
from minidl.serialization.model_file import ModelFile, read_model_file
from minidl.serialization.paths import list_path_options, strip_directories
from minidl.serialization.run_directory import RunDirectory
from minidl.training.checkpoints import describe_data
from minidl.training.optimizers import OPTIMIZERS
from minidl.training.progress import Progress
from minidl.training.trainer import RefitTrainer, Trainer

# The config keys that may differ when a run is resumed.
MUTABLE_KEYS = (
    "data.path",
    "data.masks",
    "data.target_path",
    "data.folder",
    "layer_groups",  # derived from the blocks, and absent before format 3
    "monitor",
    "optimizer.lr",
    "train.epochs",
    "train.max_seconds",
    "train.max_steps",
    "train.patience",
    "train.refit",
    "train.schedule",
    "train.tensorboard",
    "train.threads",
)
MAX_LISTED_DIFFERENCES = 30


def require_resumable(run: RunDirectory) -> None:
    """Raise UserError unless `run` has a checkpoint, or never had one and so has no model to lose."""
    if not run.config.is_file():
        raise UserError(f"there is no run to resume in {run.path}: it has no config.yaml")
    if run.last.exists() or run.unsaved_marker.exists():
        return
    if not run.is_run():
        raise UserError(f"there is no run to resume in {run.path}: it is not a minidl run directory")
    message = f"cannot resume {run.path}: {run.last.name} is missing. Train a new run"
    if run.best.exists():
        raise UserError(f"{message}; to start one from its best weights, add pretrained={run.best}")
    if run.read_summary().get("step"):
        raise UserError(message)


class SavedRun:
    """Everything in a run directory that resuming needs. The root reads it, and broadcasts it."""

    def __init__(self, run: RunDirectory) -> None:
        self.run = run
        self.checkpoint = read_model_file(run.last)
        description = self.checkpoint.description
        if "progress" not in description:
            raise UserError(f"{run.last} holds a model, but no checkpoint to resume from")
        self.progress = Progress(**description["progress"])
        self.best = read_model_file(run.best) if self.progress.best_epoch else self.checkpoint
        self.refit_checkpoint = read_model_file(run.refit) if run.refit.exists() else None
        self.diagnostics = [
            Diagnostic(**fields | {"severity": Severity(fields["severity"])})
            for fields in description.get("diagnostics", [])
        ]
        self._has_final_report = run.is_run() and run.read_summary()["status"] == "finished"

    def load_pipeline(self) -> Pipeline:
        return Pipeline.from_dict(self.checkpoint.description["pipeline"])

    def reconcile_config(self, config: Config) -> None:
        """Give `config` the run's data options that it omits, and raise UserError if it still differs."""
        # The stored config is loaded again, so that options newer than the file take their defaults.
        saved_config = load_config(self.checkpoint.description["config"])
        if config.data is not None and saved_config.data is not None:
            migrate_data_section(config.data)
            path_options = list_path_options(saved_config.data)
            for key, value in saved_config.data.items():
                if key not in config.data and key not in path_options:
                    config.data[key] = value
                    message = f"data.{key} is {format_value(value)}, as when the run started"
                    report_info("data-option-restored", message)
        self._require_unchanged(_index_layers(saved_config), _index_layers(config))

        current_epoch = self.progress.epoch + 1 if self.progress.batch else self.progress.epoch
        if current_epoch > config.train.epochs:
            raise UserError(
                f"{self.run.path} has reached epoch {current_epoch}, "
                f"so train.epochs cannot be {config.train.epochs}"
            )

    def is_complete(self, config: Config) -> bool:
        """Return whether nothing is left to do. A run killed after its last epoch still owes its report."""
        return self.progress.is_finished(config.train) and self._has_final_report

    def restore_trainer(self, trainer: Trainer) -> None:
        """Load the checkpoint into `trainer`, or raise UserError if its data is not the run's."""
        description = self.checkpoint.description
        self._require_unchanged({"data": description["data"]}, {"data": describe_data(trainer.data)})
        trainer.progress = self.progress
        if self.progress.best_epoch:
            trainer.best_weights = (self.best.validated or self.best).weights
            if description["format"] == 1:  # format 1 defined the Dice metric differently
                trainer.rescore_best_weights()
        _load_state(trainer, self.checkpoint)

        # A learning rate that the user changes on resuming overrides a callback's.
        lr = trainer.model.optimizer.lr
        if self.progress.lr_changes and lr != OPTIMIZERS.create(description["config"]["optimizer"]).lr:
            self.progress.lr_changes.append((self.progress.epoch, lr))

    def restore_refit(self, trainer: RefitTrainer) -> bool:
        """Load the checkpoint of the refit, unless it is absent or outdated. Return whether it was loaded."""
        checkpoint = self.refit_checkpoint
        if checkpoint is None or checkpoint.description.get("validated_step") != trainer.validated_step:
            return False
        trainer.progress = Progress(**checkpoint.description["progress"])
        _load_state(trainer, checkpoint)
        return True

    def _require_unchanged(self, saved: dict[str, Any], current: dict[str, Any]) -> None:
        differences = list(_iterate_differences(saved, current, ""))
        if differences:
            heading = f"cannot resume {self.run.path}, because it has changed:"
            raise UserError("\n  ".join([heading, *differences[:MAX_LISTED_DIFFERENCES]]))


def _load_state(trainer: Trainer, checkpoint: ModelFile) -> None:
    trainer.model.step = trainer.progress.step
    trainer.model.load_state_dict(checkpoint.weights)
    trainer.model.load_optimizer_state(checkpoint.optimizer)


def _index_layers(config: Config) -> dict[str, Any]:
    """Return `config` as a model file holds it, but with layers keyed by name, for readable differences."""
    values = strip_directories(config.to_dict())
    layers = {layer["name"]: layer | {"position": index} for index, layer in enumerate(values["layers"])}
    return values | {"layers": layers}


def _iterate_differences(saved: Any, current: Any, key: str) -> Iterator[str]:
    """Yield a sentence for each difference between two nested values under the dotted `key`."""
    if key in MUTABLE_KEYS or saved == current:
        return
    if isinstance(saved, dict) and isinstance(current, dict):
        for name in saved | current:
            child_key = f"{key}.{name}" if key else name
            yield from _iterate_differences(saved.get(name), current.get(name), child_key)
    else:
        yield f"{key} was {_format_option(saved)}, and is now {_format_option(current)}"


def _format_option(value: Any) -> str:
    return "not given" if value is None else format_value(value)
