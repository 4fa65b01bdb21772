"""The training loop. Its next action depends only on its `Progress`, so a resumed run is bit-identical."""

import math
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minidl.config import format_value, suggest_name
from minidl.data import Data, Split
from minidl.errors import ConfigError, UserError
from minidl.kernels.recording import Timer
from minidl.serialization.run_directory import LOSSES_LOG, METRICS_LOG
from minidl.tasks.metrics import METRICS
from minidl.training.divergence import DivergenceError, is_finite, locate_non_finite_value, require_finite
from minidl.training.evaluation import (
    create_metrics,
    evaluate_split,
    get_metric_key,
    select_evaluation_batch_size,
)
from minidl.training.model import Model
from minidl.training.parallel import Communicator
from minidl.training.progress import Progress
from minidl.training.schedules import SCHEDULES
from minidl.training.signals import SignalHandler, TrainingInterrupt
from minidl.training.timers import measure_time
from minidl.utils.formatting import to_json_number
from minidl.utils.shapes import Arrays

LOSS_RECORDS_PER_EPOCH = 20  # approximate upper bound for the loss log
MIN_LOSS_RECORD_INTERVAL = 25  # steps; the mean of fewer is mostly noise
# Validation loss over training loss, at the best epoch. Overfitting has barely begun there, so a larger
# ratio indicates a distribution shift in the validation rows.
MAX_STATIONARY_LOSS_RATIO = 2
# The schedule ignores this first fraction of train.max_seconds. The first steps are slow, and would otherwise
# change the learning rates of a run that ends well within its limit.
STARTUP_TIME_FRACTION = 0.02
TIMER_NAMES = ("data", "all-reduce", "validation", "monitor", "saving")

type EpochCallback = Callable[[Model, dict[str, Any]], bool | None]
"""A user's function of the model and the epoch's metrics. It stops the run by returning True."""


class TrainerCallback:
    """An observer of a `Trainer`, which must not change the training.

    In `on_step_end`, `on_epoch_end` and `on_interrupt` the trainer is between steps, and can be checkpointed.
    """

    def on_train_begin(self, trainer: Trainer) -> None:
        """Called before the first step, also of a resumed run."""

    def on_backward_end(self, trainer: Trainer, inputs: Arrays, targets: Arrays) -> None:
        """Called after a step's first batch. `inputs` may be cached features; see `get_batch_inputs`."""

    def on_log(self, trainer: Trainer, log_name: str, records: list[dict[str, Any]]) -> None:
        """Called with new `records` for the log file `log_name`."""

    def on_step_end(self, trainer: Trainer) -> None:
        """Called after each update."""

    def on_epoch_end(self, trainer: Trainer) -> None:
        """Called after each epoch's validation and the user's epoch callbacks."""

    def on_interrupt(self, trainer: Trainer) -> None:
        """Called when a signal or an epoch callback stops the run."""


class Trainer:
    """Trains `model` on `data.train`, and tracks the weights with the best metric on `data.val`."""

    def __init__(self, model: Model, data: Data, communicator: Communicator) -> None:
        self.model = model
        self.data = data
        data.train.cache_encoding()
        self.communicator = communicator
        self.options = model.config.train
        self.schedule = SCHEDULES.create(self.options.schedule or "constant")
        self.samples_per_step = self.options.batch_size * self.options.accumulate
        self.steps_per_epoch = math.ceil(len(data.train) / self.samples_per_step)
        if not model.grads.size:  # nothing is trainable, and one batch shows the training loss
            self.steps_per_epoch = 1
        self.progress = Progress()
        self.best_weights: Arrays = {}
        """The weights at the end of `progress.best_epoch`."""
        self.callbacks: list[TrainerCallback] = []
        self.timers = {name: Timer(name, "") for name in TIMER_NAMES}
        self.start_time = time.perf_counter()
        self._clock_time = self.start_time
        self._time_scale = 1.0  # of the limit on time, which must also cover a refit on more rows
        if self.options.refit and data.needs_refit and data.val is not None:
            self._time_scale = 2 + len(data.val) / len(data.train)
        self._batch = (np.arange(0), slice(0))  # the current batch's indices, and this rank's partition
        self._validate_options()

    def _validate_options(self) -> None:
        """Raise ConfigError if `train.best`, `patience` or `schedule` needs a metric that is not computed."""
        source = self.model.config.source
        section = source.get("train") or source
        metrics = create_metrics(self.model)
        metric_keys = ["loss"]
        for output_name, output_metrics in metrics.items():
            metric_keys += [get_metric_key(metrics, output_name, name) for name in (*output_metrics, "loss")]
        if self.options.best not in metric_keys:
            message = (
                f"train: best is {format_value(self.options.best)}, which this run does not compute; "
                f"{suggest_name(self.options.best, dict.fromkeys(metric_keys))}"
            )
            raise ConfigError(section.format_error(message, "best"))
        if self.data.val is None and (self.options.patience or self.options.best != "loss"):
            message = "train: patience and best need validation data, and there is none"
            raise ConfigError(section.format_error(message))
        if self.data.val is None and self.schedule.needs_validation:
            message = "train: this schedule needs validation data, and there is none"
            raise ConfigError(section.format_error(message, "schedule"))

    def is_finished(self) -> bool:
        return self.progress.is_finished(self.options)

    def is_at_limit(self) -> bool:
        return self.progress.is_at_limit(self.options)

    def estimate_step_count(self) -> int:
        """Return the length of the schedule. Under `max_seconds`, it is extrapolated from the time so far."""
        options = self.options
        step_count = self.steps_per_epoch * options.epochs
        if options.max_steps:
            step_count = min(step_count, options.max_steps)
        if options.max_seconds:
            used_fraction = self.progress.elapsed_seconds / options.max_seconds - STARTUP_TIME_FRACTION
            if used_fraction > 0:
                affordable_count = self.progress.step * (1 - STARTUP_TIME_FRACTION) / used_fraction
                step_count = min(step_count, max(self.progress.step, math.ceil(affordable_count)))
        return step_count

    def fit(self, epoch_callbacks: Sequence[EpochCallback] = ()) -> None:
        """Train until finished, or until one of `epoch_callbacks` returns True.

        A stop signal raises TrainingInterrupt once the current step is complete.
        """
        self._apply_lr_changes()
        for callback in self.callbacks:
            callback.on_train_begin(self)
        self.start_time = self._clock_time = time.perf_counter()
        # Non-finite values are detected and located below, so NumPy need not warn about them.
        with SignalHandler() as signals, np.errstate(all="ignore"):
            while not self.is_finished():
                self._train_epoch(signals)
                record = self._end_epoch()
                try:
                    should_stop = self._run_epoch_callbacks(epoch_callbacks, record)
                finally:  # afterward, so that the epoch's checkpoint includes what the callbacks changed
                    for callback in self.callbacks:
                        callback.on_epoch_end(self)
                self._stop_on_signal(self.communicator.broadcast(signals.signal_number))
                if should_stop:
                    self._notify_interrupt()
                    return

    def log_records(self, log_name: str, records: list[dict[str, Any]]) -> None:
        """Pass `records` for the log file `log_name` to every callback."""
        for callback in self.callbacks:
            callback.on_log(self, log_name, records)

    def compute_lr(self, step: int) -> float:
        """Return the scheduled learning rate of the update with the 0-based index `step`."""
        multiplier = self.schedule.compute_multiplier(
            step, self.steps_per_epoch, max(step + 1, self.estimate_step_count())
        )
        return self.model.optimizer.lr * multiplier

    def get_batch_inputs(self) -> Arrays:
        """Return the network inputs of this rank's current batch, bypassing any cached features."""
        split = self.data.train
        indices, partition = self._batch
        if split.mixing:  # which leaves no features to cache
            return split.get_training_batch(indices, partition, self.progress.epoch)[0]
        return split.get_inputs(indices[partition], None, self.progress.epoch)

    def rescore_best_weights(self) -> None:
        """Load `best_weights` into the model, and recompute `progress.best_score`."""
        self.model.load_state_dict(self.best_weights)
        self.progress.best_score = self._run_validation().get(self.options.best)

    def _train_epoch(self, signals: SignalHandler) -> None:
        """Run the remaining steps of the current epoch."""
        progress = self.progress
        order = self.data.train.sample_epoch(np.random.default_rng([self.options.seed, progress.epoch]))
        log_interval = max(MIN_LOSS_RECORD_INTERVAL, self.steps_per_epoch // LOSS_RECORDS_PER_EPOCH)
        while progress.batch < self.steps_per_epoch and not self.is_at_limit():
            signal_number = self._train_step(order[progress.batch * self.samples_per_step :], signals)
            self._update_clock()
            if progress.step % log_interval == 0:
                self.log_records(
                    LOSSES_LOG, [self._make_step_record() | {"loss": _get_mean(progress.recent_loss)}]
                )
                progress.recent_loss = (0.0, 0.0)
            self._stop_on_signal(signal_number)
            for callback in self.callbacks:
                callback.on_step_end(self)

    def _update_clock(self) -> None:
        """Count the time since the last call toward `max_seconds`. All ranks follow the root's clock."""
        if self.options.max_seconds:
            previous_time, self._clock_time = self._clock_time, time.perf_counter()
            seconds = self.communicator.broadcast(self._clock_time - previous_time)
            self.progress.elapsed_seconds += self._time_scale * seconds

    def _train_step(self, remaining_indices: np.ndarray, signals: SignalHandler) -> int:
        """Update the weights on the epoch's next samples. Return the signal that stops all ranks, or 0."""
        model = self.model
        if self.options.accumulate > 1:
            total, weight = self._accumulate_gradients(remaining_indices)
        else:
            total, weight = self._compute_gradients(remaining_indices, 0)
        is_distributed = self.communicator.size > 1
        signal_number = 0
        if is_distributed:
            with measure_time(self.timers["all-reduce"]):
                total, weight, signal_number = self.communicator.reduce_gradients(
                    model.grads, total, weight, signals.signal_number
                )
        model.update_weights(self.compute_lr(self.progress.step))
        self.progress.record_step(total, weight)
        return signal_number if is_distributed else signals.signal_number

    def _accumulate_gradients(self, remaining_indices: np.ndarray) -> tuple[float, float]:
        """`_compute_gradients` over all batches of a step, each weighted as in one large batch."""
        grads = self.model.grads
        gradient_sum = np.zeros_like(grads)
        total = weight = 0.0
        for offset in range(0, min(self.samples_per_step, len(remaining_indices)), self.options.batch_size):
            batch_total, batch_weight = self._compute_gradients(remaining_indices, offset)
            gradient_sum += np.multiply(grads, batch_weight, out=grads)
            total += batch_total
            weight += batch_weight
        np.divide(gradient_sum, weight or 1, out=grads)
        return total, weight

    def _compute_gradients(self, remaining_indices: np.ndarray, offset: int) -> tuple[float, float]:
        """Backpropagate this rank's partition of the batch at `offset`. Return the loss (total, weight)."""
        model = self.model
        split = self.data.train
        stop = offset + self.options.batch_size
        indices = remaining_indices[offset:stop]
        partition = self.communicator.get_partition(len(indices))
        if partition.start == partition.stop:
            model.join_empty_step(self.communicator.all_reduce)
            return 0.0, 0.0
        first_sample = offset + partition.start
        self._batch = (indices, partition)
        start_time = time.perf_counter()
        inputs, targets = split.get_training_batch(indices, partition, self.progress.epoch)
        split.prefetch(remaining_indices[stop + partition.start : stop + partition.stop])
        self.timers["data"].add_duration(time.perf_counter() - start_time)

        sample_folds = None if split.folds is None else split.folds[indices[partition]]
        total, weight = model.compute_gradients(
            inputs, targets, first_sample, self.communicator.all_reduce, sample_folds
        )
        if offset == 0:
            for callback in self.callbacks:
                callback.on_backward_end(self, inputs, targets)
        if not (math.isfinite(total) and is_finite(model.grads)):
            location = locate_non_finite_value(model, self.get_batch_inputs(), targets, first_sample)
            raise DivergenceError(f"at step {self.progress.step + 1}", location)
        return total, weight

    def _end_epoch(self) -> dict[str, Any]:
        """Validate, keep the weights if they are the best so far, and log and return the epoch's record.

        An epoch that a limit has cut short keeps its position, and continues if the limit is raised.
        """
        progress = self.progress
        epoch_number = progress.epoch + 1
        # Each rank has its own batch-norm statistics, and the root's are saved.
        if self.communicator.size > 1:
            self.model.load_state_dict(self.communicator.broadcast(self.model.state_dict()))
        train_loss = _get_mean(progress.epoch_loss)
        with self.model.use_averaged_weights():
            metrics = self._run_validation()
            score = metrics.get(self.options.best)
            if self._is_improvement(score):
                weights = self.model.state_dict()
                require_finite(weights, progress.step)
                self.best_weights = weights
                progress.best_score = score
                progress.best_epoch = epoch_number
                progress.best_epoch_losses = (train_loss or 0.0, metrics.get("loss", 0.0))

        record = {"epoch": epoch_number, **self._make_step_record(), "train_loss": train_loss}
        for name, value in metrics.items():
            record[f"val_{name}"] = to_json_number(value)
        self.log_records(METRICS_LOG, [record])
        if progress.batch < self.steps_per_epoch:
            progress.truncated_step = progress.step
            return record
        progress.epoch = epoch_number
        progress.batch = 0
        progress.epoch_loss = (0.0, 0.0)
        self._update_clock()
        if metrics:
            lr = self.schedule.adjust_lr(self.model.optimizer.lr, progress.count_stale_epochs())
            if lr != self.model.optimizer.lr:
                progress.lr_changes.append((progress.epoch, lr))
        self._apply_lr_changes()
        return record

    def _run_epoch_callbacks(self, epoch_callbacks: Sequence[EpochCallback], record: dict[str, Any]) -> bool:
        """Call the user's callbacks, recording a new learning rate. Return whether any rank asks to stop."""
        if not epoch_callbacks:
            return False
        optimizer = self.model.optimizer
        previous_lr = optimizer.lr
        try:
            stop_requests = [callback(self.model, dict(record)) for callback in epoch_callbacks]
        finally:
            if optimizer.lr != previous_lr:
                optimizer.lr = float(optimizer.lr)  # as a resumed run will read it from JSON
                self.progress.lr_changes.append((self.progress.epoch, optimizer.lr))
        return any(self.communicator.all_gather(any(stop_requests)))

    def _apply_lr_changes(self) -> None:
        """Set the learning rate that a callback or the schedule chose for this epoch."""
        lr = self.progress.get_changed_lr()
        if lr is not None:
            self.model.optimizer.lr = lr

    def _stop_on_signal(self, signal_number: int) -> None:
        if signal_number:
            self._notify_interrupt()
            raise TrainingInterrupt(signal_number)

    def _notify_interrupt(self) -> None:
        for callback in self.callbacks:
            callback.on_interrupt(self)

    def _make_step_record(self) -> dict[str, Any]:
        return {"step": self.progress.step, "lr": self.compute_lr(self.progress.step - 1)}

    def _run_validation(self) -> dict[str, float]:
        """Return the loss and the metrics on the validation split, or an empty dict if there is none."""
        split = self.data.val
        if split is None:
            return {}
        batch_size = select_evaluation_batch_size(self.model, self.communicator.size)
        shard = (self.communicator.rank, self.communicator.size)
        with measure_time(self.timers["validation"]):
            metrics = evaluate_split(
                self.model, split, batch_size, shard=shard, gather=self.communicator.all_gather
            ).metrics
        if not math.isfinite(metrics["loss"]):
            location = _locate_non_finite_output(self.model, split, batch_size)
            raise DivergenceError(f"in the validation after step {self.progress.step}", location)
        if not math.isfinite(metrics[self.options.best]):
            raise UserError(
                f"the validation {self.options.best} is undefined, so it cannot select the best model"
            )
        return metrics

    def _is_improvement(self, score: float | None) -> bool:
        """Return whether `score` is the best so far. Without validation data, the latest one is."""
        best_score = self.progress.best_score
        if score is None or best_score is None:
            return True
        if self.progress.step <= self.options.best_from * self.estimate_step_count():
            return True
        metric_name = self.options.best.rpartition(".")[2]
        if metric_name != "loss" and METRICS[metric_name].higher_is_better:
            return score > best_score
        return score < best_score


class RefitTrainer(Trainer):
    """Trains a new model on the training and validation rows together, which leaves no validation split.

    It repeats the schedule of the finished trainer `validated`, up to its best epoch. Under a distribution
    shift over time, the validation loss cannot select an epoch: the first is often the best, and the latest
    rows would hardly be learned. Then it repeats all epochs.
    """

    def __init__(self, model: Model, data: Data, validated: Trainer) -> None:
        super().__init__(model, data, validated.communicator)
        progress = validated.progress
        train_loss, validation_loss = progress.best_epoch_losses
        is_shifted = validation_loss > MAX_STATIONARY_LOSS_RATIO * train_loss > 0
        self.epoch_count = progress.best_epoch
        if is_shifted and validated.data.assignment.is_by_time:
            self.epoch_count = math.ceil(progress.step / validated.steps_per_epoch)
        # The schedule spans as many epochs as it did before, so the refit does not depend on the clock.
        schedule_length = validated.estimate_step_count() * self.steps_per_epoch / validated.steps_per_epoch
        self._schedule_length = min(math.ceil(schedule_length), self.options.max_steps or sys.maxsize)
        self.step_count = min(self._schedule_length, self.epoch_count * self.steps_per_epoch)
        self.validated_step = progress.step
        self.progress.lr_changes = list(progress.lr_changes)

    def _validate_options(self) -> None:
        """The validated run has checked the options, and has used `best` and `patience` already."""

    def is_finished(self) -> bool:
        return self.is_at_limit() and (self.progress.batch == 0 or self.progress.truncated_step > 0)

    def is_at_limit(self) -> bool:
        return self.progress.step >= self.step_count

    def estimate_step_count(self) -> int:
        return self._schedule_length

    def _update_clock(self) -> None:
        """The validated run has left enough of `max_seconds`."""


def _locate_non_finite_output(model: Model, split: Split, batch_size: int) -> str:
    """Describe where the first non-finite value arises when `model` is evaluated on `split`."""
    for indices in np.array_split(np.arange(len(split)), math.ceil(len(split) / batch_size)):
        inputs = split.get_inputs(indices)
        if not all(map(is_finite, model.compute_task_outputs(inputs).values())):
            _, targets = split.get_batch(indices)
            return locate_non_finite_value(model, inputs, targets)
    return "the loss"


def _get_mean(loss: Sequence[float]) -> float | None:
    """Return the ratio of a (total, weight) `loss` for a log, or None if it is undefined."""
    total, weight = loss
    return to_json_number(total / weight) if weight else None
