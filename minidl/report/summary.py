"""Maintains summary.json: everything that the report shows and that is not in the logs."""

import math
import time
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from minidl import __version__, kernels
from minidl.data import Data, Split
from minidl.diagnostics import Diagnostic, Severity, report_critical
from minidl.network import Graph
from minidl.report.budget import compute_explanation_budget
from minidl.report.comparison import compute_split_fingerprints
from minidl.report.importance import compute_permutation_importance
from minidl.report.occlusion import compute_occlusion_maps
from minidl.report.previews import create_legend, create_sample_preview
from minidl.report.training_checks import check_layers
from minidl.serialization.run_directory import RunDirectory
from minidl.training.evaluation import OutputEvaluation, evaluate_split, select_evaluation_batch_size
from minidl.training.timers import summarize_timers
from minidl.training.trainer import Trainer, TrainerCallback
from minidl.utils.formatting import to_json_number

MAX_CLASS_COUNT = 30  # in the confusion matrix; beyond that, those with the most errors
# The batch that is checked for dead units has up to this many input values, within these numbers of samples.
MAX_CHECKED_VALUES = 2**19
MIN_CHECKED_SAMPLES, MAX_CHECKED_SAMPLES = 8, 64


class Summary(TrainerCallback):
    """Holds summary.json as `contents`.

    `start_time` is from `time.perf_counter`. `diagnostics` is the training session's live list.
    """

    def __init__(self, run: RunDirectory, start_time: float, diagnostics: Sequence[Diagnostic]) -> None:
        self.run = run
        self.start_time = start_time
        self.diagnostics = diagnostics
        self.contents: dict[str, Any] = {"status": "running", "findings": [], "evaluations": []}

    def on_train_begin(self, trainer: Trainer) -> None:
        """Record the network, the sizes of the splits and the hardware."""
        graph = trainer.model.graph
        self.contents["network"] = _describe_layers(graph)
        self.contents["members"] = graph.ensemble.member_count
        self.contents["parameters"] = sum(node.parameter_count for node in graph.nodes)
        self.contents["samples"] = {
            name: split.entry_count for name, split in trainer.data.get_splits().items()
        }
        isa, thread_count = kernels.get_settings()
        self.contents["machine"] = {
            "isa": isa,
            "threads": thread_count,
            "ranks": trainer.communicator.size,
            "minidl": __version__,
        }
        self.write(trainer)

    def on_interrupt(self, trainer: Trainer) -> None:
        """Set the status before the checkpoint is saved, after which a launcher may kill the run."""
        self.contents["status"] = "stopped"

    def write(self, trainer: Trainer) -> None:
        """Update the progress, timers and warnings, and write the file."""
        timers = [*trainer.model.get_timers(), *trainer.timers.values()]
        self.contents |= {
            "step": trainer.progress.step,
            "epochs": trainer.options.epochs,
            "steps_per_epoch": trainer.steps_per_epoch,
            "best_epoch": trainer.progress.best_epoch,
            "seconds": time.perf_counter() - self.start_time,
            "timers": summarize_timers(timers, trainer.model.graph.ensemble),
        }
        self._update_warnings()
        self.run.write_summary(self.contents)

    def _update_warnings(self) -> None:
        self.contents["findings"] = [
            str(diagnostic) for diagnostic in self.diagnostics if diagnostic.severity is Severity.CRITICAL
        ]

    def check_layers(self, trainer: Trainer) -> None:
        """Report dead units and vanishing gradients, on a batch of training samples."""
        split = trainer.data.train
        sample_size = sum(math.prod(node.shape) for node in trainer.model.graph.inputs.values())
        min_count = min(MIN_CHECKED_SAMPLES, trainer.options.batch_size)  # more might not fit in memory
        count = min(len(split), MAX_CHECKED_SAMPLES, max(min_count, MAX_CHECKED_VALUES // sample_size))
        indices = np.linspace(0, len(split) - 1, count).astype(int)
        _, targets = split.get_batch(indices)
        check_layers(trainer.model, split.get_inputs(indices), targets)

    def evaluate(self, trainer: Trainer) -> None:
        """Evaluate and explain each output of the trainer's model, on held-out data if there is any."""
        model = trainer.model
        split_name, split = _select_evaluation_split(trainer.data)
        batch_size = select_evaluation_batch_size(model, trainer.communicator.size)
        evaluation = evaluate_split(model, split, batch_size, details=True, training_split=trainer.data.train)
        budget = compute_explanation_budget(trainer)
        importance = {}
        if split is trainer.data.train:
            report_critical("no-held-out-data", "No data was held out, so the metrics are too optimistic.")
        else:
            importance = compute_permutation_importance(model, split, budget)
        for output_name, result in evaluation.outputs.items():
            indices = [example.index for example in result.worst_examples]
            maps = compute_occlusion_maps(
                model, split, output_name, indices, budget / len(evaluation.outputs)
            )
            previews = [
                create_sample_preview(example, occlusion_map, result.task)
                for example, occlusion_map in zip_longest(result.worst_examples, maps)
            ]
            entry = {
                "split": split_name,
                "samples": evaluation.sample_count,
                "output": result.task.title if len(evaluation.outputs) > 1 else "",
                "importance": importance.get(output_name),
                "worst": previews,
                "legend": create_legend(result.worst_examples, result.task),
            }
            self.contents["evaluations"].append(entry | _summarize_result(result, evaluation.loss))
        data_path = model.config.data.get("path") if model.config.data else None
        self.contents["scored_on"] = compute_split_fingerprints(split, data_path)
        self._update_warnings()


def _describe_layers(graph: Graph) -> list[dict[str, Any]]:
    """Return a row for each layer. Of an ensemble, only the first member is listed."""
    get_config_name = graph.ensemble.get_config_name
    rows: dict[str, dict[str, Any]] = {}
    for node in graph.nodes:
        name = get_config_name(node.name)
        if name not in rows:
            rows[name] = {
                "name": name,
                "type": node.layer.type,
                "inputs": [get_config_name(input_name) for input_name in node.inputs],
                "shape": list(node.shape),
                "parameters": node.parameter_count,
                "frozen": node.layer.frozen,
            }
    return list(rows.values())


def _select_evaluation_split(data: Data) -> tuple[str, Split]:
    """Return the test split, else the validation split, else the training split, with its name."""
    if data.test:
        return "test", data.test
    if data.val:
        return "out-of-fold" if data.is_cross_validated else "validation", data.val
    return "training", data.train


def _summarize_result(result: OutputEvaluation, total_loss: float) -> dict[str, Any]:
    """Return one output's `result` as JSON data, with at most MAX_CLASS_COUNT classes."""
    primary_metric = result.task.primary_metric
    metrics = dict(result.metrics)
    metrics.setdefault("loss", total_loss)
    summary: dict[str, Any] = result.details | {
        "headline": primary_metric,
        "scores": {name: to_json_number(value) for name, value in metrics.items()},
        "baseline": to_json_number(result.baseline[primary_metric]),
        "baseline_name": result.baseline_name,
        "folds": [to_json_number(value) for value in result.fold_metrics],
    }
    if result.linear_baseline:
        summary["linear_baseline"] = to_json_number(result.linear_baseline[primary_metric])
        summary["linear_baseline_name"] = result.linear_baseline_name
    classes = summary.get("classes")
    if classes:
        error_counts = [(1 - (row["f1"] or 0)) * row["count"] for row in classes]
        kept = np.sort(np.argsort(np.negative(error_counts), kind="stable")[:MAX_CLASS_COUNT])
        summary["classes"] = [classes[index] for index in kept]
        summary["class_count"] = len(classes)
        if "confusion" in summary:
            summary["confusion"] = [[summary["confusion"][row][column] for column in kept] for row in kept]
    return summary
