"""Evaluates a model on one split, and calibrates it on held-out data."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidl.data import Split
from minidl.errors import UserError
from minidl.tasks import METRICS, Metric, Task
from minidl.tasks.accumulator import MetricAccumulator
from minidl.training.evaluation_batches import iterate_output_batches, partition_into_batches
from minidl.training.evaluation_details import DetailsCollector, OutputEvaluation
from minidl.training.model import Model

# Small samples are evaluated in batches of up to this many samples and values, whatever the training batch.
MAX_BATCH_SIZE = 512
MAX_BATCH_VALUES = 2**18
MAX_CALIBRATION_VALUES = 2**20  # two coefficients, or a few hundred quantiles, need no more


@dataclass
class Evaluation:
    sample_count: int
    """The number of samples. A file counts once, however many tiles it has."""
    loss: float
    """The weighted sum of the outputs' losses."""
    outputs: dict[str, OutputEvaluation]
    auxiliary_losses: dict[str, float]
    """The loss of each output that has no task, such as a VAE's KL term."""

    @property
    def metrics(self) -> dict[str, float]:
        """The loss and every metric, by its key in the logs."""
        metrics = {"loss": self.loss}
        for output_name, result in self.outputs.items():
            for metric_name, value in result.metrics.items():
                metrics[get_metric_key(self.outputs, output_name, metric_name)] = value
        return metrics | {f"{name}.loss": value for name, value in self.auxiliary_losses.items()}


def select_evaluation_batch_size(model: Model, rank_count: int = 1) -> int:
    """Return the batch size for evaluation: at least a rank's training batch, which is known to fit."""
    nodes = [*model.network.output_nodes.values(), *model.graph.inputs.values()]
    sample_size = max(math.prod(node.shape) for node in nodes)
    training_batch_size = math.ceil(model.config.train.batch_size / rank_count)
    return max(training_batch_size, min(MAX_BATCH_SIZE, MAX_BATCH_VALUES // sample_size))


def get_metric_key(outputs: Mapping[str, Any], output_name: str, metric_name: str) -> str:
    """Return a metric's key in the logs, which has its output's name if there are several `outputs`."""
    return f"{output_name}.{metric_name}" if len(outputs) > 1 else metric_name


def create_metrics(model: Model, is_final: bool = False) -> dict[str, dict[str, Metric]]:
    """Return each output's metrics by name: its task's, then those in `train.metrics` that apply to it.

    `is_final` includes those that are skipped after each epoch.
    """
    tasks = model.pipeline.tasks
    options = model.config.train
    for name in options.metrics:
        if not any(map(METRICS[name].applies_to, tasks.values())):
            task_types = " and ".join(task.type for task in tasks.values())
            supported_types = " and ".join(METRICS[name].tasks)
            raise UserError(f"the metric {name!r} is for {supported_types}, but this task is {task_types}")
    best_metric = options.best.rpartition(".")[2]
    metrics = {}
    for output_name, task in tasks.items():
        names = [name for name in task.get_metric_names() if is_final or not METRICS[name].is_final_only]
        names += [name for name in options.metrics if METRICS[name].applies_to(task)]
        if task.offers_metric(best_metric):
            names.append(best_metric)
        metrics[output_name] = {name: _create_metric(name, task) for name in [task.primary_metric, *names]}
    return metrics


def _create_metric(name: str, task: Task) -> Metric:
    metric = METRICS.create(name)
    metric.setup(task)
    return metric


def evaluate_split(
    model: Model,
    split: Split,
    batch_size: int,
    details: bool = False,
    shard: tuple[int, int] = (0, 1),
    gather: Callable[[Any], list[Any]] = lambda value: [value],
    training_split: Split | None = None,
) -> Evaluation:
    """Return the loss and the metrics of `model` on `split`.

    `details` adds the baseline, the confidence interval and the report's data, and reports diagnostics.
    With `training_split`, it also adds a linear baseline that is fitted on that split.
    With `shard=(rank, rank_count)`, each process evaluates some batches, and `gather` lists all their values.
    """
    tasks = model.pipeline.tasks
    metrics = create_metrics(model, details)
    accumulators = {name: MetricAccumulator(metrics[name]) for name in tasks}
    collectors = {
        name: DetailsCollector(model, split, name, metrics[name], training_split) for name in tasks if details
    }
    loss_sums = np.zeros((len(model.objectives), 2))  # each output's total and weight
    rank, rank_count = shard
    index_batches = partition_into_batches(split, batch_size)[rank::rank_count]
    for batches in iterate_output_batches(model, split, index_batches):
        loss_sums += [batch.loss_sums for batch in batches.values()]
        for name in tasks:
            accumulators[name].add_batch(*batches[name].remove_padding())
            if details:
                collectors[name].add_batch(batches[name])

    shards = gather((loss_sums, {name: accumulator.totals for name, accumulator in accumulators.items()}))
    loss_sums = np.sum([sums for sums, _ in shards], 0)
    losses = {
        name: float(total / (weight or 1))
        for name, (total, weight) in zip(model.objectives, loss_sums, strict=True)
    }
    outputs = {}
    for name, task in tasks.items():
        values = _merge_shards(metrics[name], [totals[name] for _, totals in shards])
        outputs[name] = collectors[name].build_result(values) if details else OutputEvaluation(task, values)
        if len(tasks) > 1:
            outputs[name].metrics["loss"] = losses[name]
    loss = sum(model.objectives[name].weight * value for name, value in losses.items())
    auxiliary_losses = {name: value for name, value in losses.items() if name not in tasks}
    return Evaluation(split.entry_count, loss, outputs, auxiliary_losses)


def _merge_shards(metrics: dict[str, Metric], shard_totals: list[dict[str, Any]]) -> dict[str, float]:
    accumulator = MetricAccumulator(metrics)
    for totals in shard_totals:
        accumulator.add_totals(totals)
    return accumulator.compute_metrics()


def calibrate_outputs(model: Model, split: Split) -> bool:
    """Fit prediction intervals and temperature scaling on the held-out `split`. Return whether any were fit.

    Unless `train.calibrate` decides, probabilities are calibrated if the output's loss biases them.
    """
    option = model.config.train.calibrate
    calibrators = {}
    for name, task in model.pipeline.tasks.items():
        is_required = model.objectives[name].loss.distorts_probabilities if option is None else option
        calibrator = task.get_interval_calibrator() or (task.get_calibrator() if is_required else None)
        if calibrator:
            calibrators[name] = calibrator
    if not calibrators:
        return False
    output_size = max(math.prod(model.graph.outputs[name].shape) for name in calibrators)
    stride = len(split) * output_size // MAX_CALIBRATION_VALUES + 1
    index_batches = partition_into_batches(split, select_evaluation_batch_size(model))[::stride]
    all_batches = list(iterate_output_batches(model, split, index_batches))
    for name, fit_calibration in calibrators.items():
        values = np.concatenate([batches[name].values for batches in all_batches])
        targets = np.concatenate([batches[name].targets for batches in all_batches])
        fit_calibration(values, targets, model.objectives[name].loss.get_class_weights())
    return True
