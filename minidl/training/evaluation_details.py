"""What a final evaluation adds to the metrics: a baseline, a confidence interval and the worst samples."""

import dataclasses
import math
from typing import Any

import numpy as np

from minidl.data import Split
from minidl.diagnostics import collect_diagnostics, report_critical, report_diagnostic
from minidl.tasks import Details, Example, Metric, Task
from minidl.tasks.accumulator import MetricAccumulator
from minidl.tasks.intervals import Interval, SamplingError, compute_jackknife_error, compute_t_quantile
from minidl.tasks.reporting import TimeSeries
from minidl.training.evaluation_batches import (
    OutputBatch,
    concatenate_batches,
    get_sample_starts,
    iterate_output_batches,
)
from minidl.training.linear_baseline import fit_linear_baseline
from minidl.training.model import Model
from minidl.utils.chunks import count_distinct
from minidl.utils.formatting import format_metric_value, to_json_number

WORST_SAMPLE_COUNT = 12

# A model clearly beats its baseline if it reduces the error by both of these.
MIN_RELATIVE_IMPROVEMENT = 0.05
MIN_STANDARD_ERRORS = 2

# The jackknife leaves out one block of samples at a time.
GROUP_BLOCK_COUNT = 30  # more would narrow the interval by under 5%
TIME_BLOCK_COUNT = 5  # few, so that a block outlasts the errors' autocorrelation
MIN_INDEPENDENT_FRACTION = 0.95  # with this many groups for each row, a few duplicates do not matter
MAX_BUFFERED_VALUES = 2**20  # batches are joined up to this size, since each is divided among many blocks


@dataclasses.dataclass
class OutputEvaluation:
    """One output's evaluation. Only `task` and `metrics` are set without `details=True`."""

    task: Task
    metrics: dict[str, float]
    """The metrics, by name."""
    baseline: dict[str, float] = dataclasses.field(default_factory=dict)
    """The same metrics of the best baseline."""
    baseline_name: str = ""
    linear_baseline: dict[str, float] = dataclasses.field(default_factory=dict)
    """The same metrics of a linear model, if one was fitted."""
    linear_baseline_name: str = ""
    details: Details = dataclasses.field(default_factory=dict)
    """The task's details, with `metric_labels`, and where they exist `interval` and `subsets`."""
    worst_examples: list[Example] = dataclasses.field(default_factory=list)
    """The samples with the largest errors."""
    fold_metrics: list[float] = dataclasses.field(default_factory=list)
    """The primary metric of each fold, if the predictions are out of fold."""
    warnings: list[str] = dataclasses.field(default_factory=list)
    """The messages of the diagnostics about this output."""

    @property
    def primary_metric(self) -> str:
        """The name of the primary metric."""
        return self.task.primary_metric


class PartitionedMetric:
    """Accumulates a task's primary metric separately over each block of several partitions of a split."""

    def __init__(self, metric: Metric, partitions: dict[str, np.ndarray]) -> None:
        """Each of `partitions` has the block id of every index of the split."""
        self.metric = metric
        self.partitions = partitions
        self._accumulators: dict[str, dict[int, MetricAccumulator]] = {name: {} for name in partitions}
        self._buffer: list[OutputBatch] = []
        self._buffered_values = 0

    def add_batch(self, batch: OutputBatch) -> None:
        self._buffer.append(batch)
        self._buffered_values += batch.values.size
        if self._buffered_values >= MAX_BUFFERED_VALUES:
            self._flush_buffer()

    def _flush_buffer(self) -> None:
        """Add the buffered batches to the accumulators of their samples' blocks."""
        if not self._buffer:
            return
        batch = concatenate_batches(self._buffer)
        self._buffer = []
        self._buffered_values = 0
        for name, accumulators in self._accumulators.items():
            block_ids = self.partitions[name][batch.indices]
            for block_id in np.unique(block_ids).tolist():
                accumulator = accumulators.setdefault(block_id, MetricAccumulator({"": self.metric}))
                accumulator.add_batch(*batch.select_samples(block_ids == block_id).remove_padding())

    def get_blocks(self, partition_name: str) -> dict[int, MetricAccumulator]:
        """Return the accumulator of each block that has rows, in the order of the ids."""
        self._flush_buffer()
        accumulators = self._accumulators[partition_name]
        return {key: accumulators[key] for key in sorted(accumulators) if accumulators[key].row_count}

    def compute_metric(self, blocks: list[MetricAccumulator]) -> float:
        """Return the metric over the union of `blocks`."""
        union = MetricAccumulator({"": self.metric})
        for block in blocks:
            union.add_totals(block.totals)
        return union.compute_metrics()[""]

    def compute_interval(self, partition_name: str, estimate: float, unit_count: int) -> Interval | None:
        """Return the 95% interval from a jackknife over a partition of `unit_count` independent units."""
        blocks = list(self.get_blocks(partition_name).values())
        if len(blocks) < 2:
            return None
        estimates = [
            self.compute_metric(blocks[:index] + blocks[index + 1 :]) for index in range(len(blocks))
        ]
        row_count = sum(block.row_count for block in blocks)
        error = SamplingError(
            compute_jackknife_error(estimates),
            compute_t_quantile(len(blocks) - 1),
            unit_count,
            has_independent_rows=MIN_INDEPENDENT_FRACTION * row_count <= unit_count,
        )
        interval = self.metric.compute_interval(estimate, error)
        return interval if np.isfinite(interval).all() else None


class DetailsCollector:
    """Collects the details of one output's evaluation, batch by batch."""

    def __init__(
        self,
        model: Model,
        split: Split,
        output_name: str,
        metrics: dict[str, Metric],
        training_split: Split | None,
    ) -> None:
        self.model = model
        self.split = split
        self.output_name = output_name
        self.metrics = metrics
        self.task = model.pipeline.tasks[output_name]
        self.baselines = self.task.list_baselines(_get_time_series(split, output_name))
        self.naive_baseline_count = len(self.baselines)
        if training_split and (linear_baseline := fit_linear_baseline(training_split, split, output_name)):
            self.baselines = [*self.baselines, linear_baseline]
        self.baseline_accumulators = [MetricAccumulator(metrics) for _ in self.baselines]
        self.group_ids = _get_group_ids(split)
        partitions = _build_partitions(split, self.group_ids)
        self.partitioned_metric = PartitionedMetric(metrics[self.task.primary_metric], partitions)
        self.batch_statistics: list[Any] = []
        self.index_batches: list[np.ndarray] = []
        self.error_batches: list[np.ndarray] = []  # a column for the model, then one for each baseline

    def add_batch(self, batch: OutputBatch) -> None:
        self.partitioned_metric.add_batch(batch)
        rows = self.task.flatten_rows(*batch.remove_padding())
        self.batch_statistics.append(self.task.collect_statistics(*rows))
        errors = [batch.compute_errors(self.task)]
        for baseline, accumulator in zip(self.baselines, self.baseline_accumulators, strict=True):
            samples = batch.indices
            if baseline.takes_inputs:
                samples = next(iter(self.split.samples.inputs.values()))[self.split.rows[samples]]
            values = np.broadcast_to(baseline.predict(samples), batch.values.shape)
            baseline_batch = batch._replace(values=values)
            accumulator.add_batch(*baseline_batch.remove_padding())
            errors.append(baseline_batch.compute_errors(self.task))
        has_targets = slice(None) if batch.is_token is None else batch.is_token.any(1)
        self.index_batches.append(batch.indices[has_targets])
        self.error_batches.append(np.column_stack(errors)[has_targets])

    def build_result(self, metric_values: dict[str, float]) -> OutputEvaluation:
        """Return the evaluation with the model's `metric_values`, and report its diagnostics."""
        task = self.task
        metric_values = {
            name: value
            for name, value in metric_values.items()
            if not (math.isnan(value) and self.metrics[name].is_final_only) or name == task.primary_metric
        }
        indices = np.concatenate(self.index_batches)
        errors = np.concatenate(self.error_batches)
        candidates = [accumulator.compute_metrics() for accumulator in self.baseline_accumulators]
        candidates = [{name: values[name] for name in metric_values} for values in candidates]
        best = max(range(self.naive_baseline_count), key=lambda index: self._get_utility(candidates[index]))
        result = OutputEvaluation(task, metric_values, candidates[best], self.baselines[best].name)
        result.worst_examples = self._build_worst_examples(indices[np.argsort(-errors[:, 0], kind="stable")])
        with collect_diagnostics() as diagnostics:
            self._compare_with_baseline(result, self.group_ids[indices], errors[:, 0], errors[:, 1 + best])
            if len(self.baselines) > self.naive_baseline_count:
                result.linear_baseline, result.linear_baseline_name = candidates[-1], self.baselines[-1].name
                self._compare_with_linear_model(result, self.group_ids[indices], errors[:, 0], errors[:, -1])
            result.details = task.build_details(self.batch_statistics, metric_values)
        location = task.title if len(self.model.pipeline.tasks) > 1 else ""
        for diagnostic in diagnostics:
            result.warnings.append(diagnostic.message)
            report_diagnostic(dataclasses.replace(diagnostic, location=location))
        result.details["metric_labels"] = {name: task.get_metric_label(name) for name in metric_values}
        self._add_partition_results(result)
        return result

    def _get_utility(self, metric_values: dict[str, float]) -> float:
        """Return the primary metric, negated if lower is better."""
        name = self.task.primary_metric
        return metric_values[name] if self.metrics[name].higher_is_better else -metric_values[name]

    def _compare_with_baseline(
        self, result: OutputEvaluation, group_ids: np.ndarray, errors: np.ndarray, baseline_errors: np.ndarray
    ) -> None:
        """Report a model whose improvement is too small to matter, or within the sampling error."""
        if not result.baseline_name:  # the task has none
            return
        is_better = self._get_utility(result.metrics) > self._get_utility(result.baseline)
        if is_better and _is_clear_improvement(group_ids, errors, baseline_errors):
            return
        comparison = self._format_comparison(result, f"predicting {result.baseline_name}", result.baseline)
        report_critical(
            "baseline-not-clearly-beaten" if is_better else "baseline-not-beaten",
            f"The model does not {'clearly beat' if is_better else 'beat'} the baseline: {comparison}.",
        )

    def _compare_with_linear_model(
        self, result: OutputEvaluation, group_ids: np.ndarray, errors: np.ndarray, linear_errors: np.ndarray
    ) -> None:
        """Report a model that the linear baseline clearly beats. A tie is no defect: much data is linear."""
        is_worse = self._get_utility(result.metrics) < self._get_utility(result.linear_baseline)
        if is_worse and _is_clear_improvement(group_ids, linear_errors, errors):
            comparison = self._format_comparison(result, result.linear_baseline_name, result.linear_baseline)
            report_critical(
                "linear-model-better", f"The model is clearly worse than a linear one: {comparison}."
            )

    def _format_comparison(
        self, result: OutputEvaluation, rival: str, rival_metrics: dict[str, float]
    ) -> str:
        name = self.task.primary_metric
        value = format_metric_value(name, result.metrics[name])
        rival_value = format_metric_value(name, rival_metrics[name])
        return f"its {self.task.get_metric_label(name)} is {value}, and {rival} gives {rival_value}"

    def _add_partition_results(self, result: OutputEvaluation) -> None:
        """Add the confidence interval, and the primary metric of each fold and subset, to `result`."""
        metric = self.partitioned_metric
        estimate = result.metrics[self.task.primary_metric]
        intervals = [metric.compute_interval("groups", estimate, int(self.group_ids.max()) + 1)]
        if "periods" in metric.partitions:
            intervals.append(metric.compute_interval("periods", estimate, TIME_BLOCK_COUNT))
        if defined := [interval for interval in intervals if interval]:
            result.details["interval"] = (min(low for low, _ in defined), max(high for _, high in defined))
        if "folds" in metric.partitions:
            result.fold_metrics = [
                metric.compute_metric([block]) for block in metric.get_blocks("folds").values()
            ]
        for name, is_member in (self.split.subsets or {}).items():
            if block := metric.get_blocks(f"subset {name}").get(True):
                sample_count = int(is_member[self.split.first_indices].sum())
                value = to_json_number(metric.compute_metric([block]))
                subset = {"name": name, "samples": sample_count, self.task.primary_metric: value}
                result.details.setdefault("subsets", []).append(subset)

    def _build_worst_examples(self, ranked_indices: np.ndarray) -> list[Example]:
        """Return the first samples of `ranked_indices`, with at most one from each file."""
        entries = np.searchsorted(self.split.first_indices, ranked_indices, "right")
        _, first_ranks = np.unique(entries, return_index=True)
        indices = ranked_indices[np.sort(first_ranks)[:WORST_SAMPLE_COUNT]]
        boundaries = np.append(get_sample_starts(self.split, self.task), len(self.split))
        ends = boundaries[np.searchsorted(boundaries, indices, "right")]
        return list(map(self._build_example, indices.tolist(), ends.tolist(), strict=True))

    def _build_example(self, start: int, end: int) -> Example:
        """Return the sample whose tiles are the indices from `start` to `end` of the split."""
        (batches,) = iterate_output_batches(self.model, self.split, [np.arange(start, end)])
        batch = batches[self.output_name]
        selection = 0 if batch.is_token is None else (0, batch.is_token[0])
        example = self.task.build_example(batch.values[selection], batch.targets[selection])
        example.index += start
        example.name = self.split.get_name(start)
        example.image = self.split.get_image(example.index)
        example.text = example.text or self.split.get_text(start)
        return example


def _is_clear_improvement(group_ids: np.ndarray, errors: np.ndarray, reference_errors: np.ndarray) -> bool:
    """Return whether `errors` (N,) are below `reference_errors` by enough to matter, and beyond chance."""
    if count_distinct(group_ids) < 2:
        return False
    improvements = reference_errors - errors
    group_deviations = np.bincount(group_ids, improvements - improvements.mean())
    standard_error = np.linalg.norm(group_deviations) / len(improvements)  # cluster-robust
    threshold = max(MIN_RELATIVE_IMPROVEMENT * reference_errors.mean(), MIN_STANDARD_ERRORS * standard_error)
    return bool(improvements.mean() > threshold)


def _get_time_series(split: Split, output_name: str) -> TimeSeries | None:
    """Return the data for naive forecasts, if the split is by time. Times default to row order."""
    if not split.is_time_split:
        return None
    samples = split.samples
    times = np.arange(len(samples), dtype=float) if samples.times is None else samples.times
    return TimeSeries(times, samples.series, samples.targets[output_name], split.rows)


def _get_group_ids(split: Split) -> np.ndarray:
    """Return consecutive ids, one for each index of `split`, that dependent samples share."""
    keys = split.groups
    if keys is None:
        keys = split.rows if split.samples.origins is None else split.samples.origins[split.rows]
    return np.unique(keys, return_inverse=True)[1]


def _build_partitions(split: Split, group_ids: np.ndarray) -> dict[str, np.ndarray]:
    """Return the block id of each index of `split`, for each way in which the metric is broken down."""
    group_blocks = np.random.default_rng(0).permutation(group_ids.max() + 1) % GROUP_BLOCK_COUNT
    partitions = {"groups": group_blocks[group_ids]}
    if split.is_time_split:
        times = split.rows if split.samples.times is None else split.samples.times[split.rows]
        distinct_times, time_ranks = np.unique(times, return_inverse=True)
        partitions["periods"] = time_ranks * TIME_BLOCK_COUNT // len(distinct_times)
    if split.folds is not None:
        partitions["folds"] = split.folds
    for name, is_member in (split.subsets or {}).items():
        partitions[f"subset {name}"] = is_member
    return partitions
