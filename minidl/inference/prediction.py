"""Predicts for raw inputs, through the pipeline that the model was trained with."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from minidl.data import Pipeline
from minidl.data.manifest import Manifest
from minidl.data.protocols import ContextInput, OutlierDetector, has_capability
from minidl.data.samples import Samples
from minidl.diagnostics import report_warning
from minidl.errors import UserError
from minidl.tasks import Task
from minidl.tasks.predictions import PredictionChunk, average_tiles
from minidl.utils.shapes import Arrays

MAX_OUTLIER_WARNINGS = 5  # one for each column; more would bury other diagnostics


@dataclasses.dataclass
class Prediction:
    """One output's results, with exactly one entry for each input, in order."""

    predictions: Any
    """Labels, values in the target's units, or masks of label values (a list, if their sizes differ)."""
    probabilities: np.ndarray | None
    """Along the last axis, in the order of `classes`. For masks, only at the network's own size."""
    classes: list[Any]
    names: list[str]
    """Each input's file, line or index."""
    notes: list[str] = dataclasses.field(default_factory=list)
    """The warnings about the inputs, such as skipped files and unseen categories."""
    columns: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    """The text of a table's id columns, and of those that `keep` names."""
    lower: np.ndarray | None = None
    """With `interval`, the lower bound of each prediction."""
    upper: np.ndarray | None = None
    scores: np.ndarray | None = None
    """Each input's anomaly score."""


class LayerOutputTask(Task):
    """Passes a hidden layer's output on unchanged, for `predict --layer`."""

    def decode_predictions(self, values: np.ndarray) -> np.ndarray:
        return values

    def table(self, values: np.ndarray) -> Arrays:
        return {f"{self.name}_{index}": column for index, column in enumerate(values.T)}


def configure_tasks(pipeline: Pipeline, threshold: float | None, interval: float | None) -> Pipeline:
    """Return `pipeline`, or a copy in which the tasks that can do so apply `threshold` and `interval`."""
    if threshold is None and interval is None:
        return pipeline
    tasks = {name: copy.copy(task) for name, task in pipeline.tasks.items()}
    if threshold is not None:
        if not 0 <= threshold <= 1:
            raise UserError(f"threshold is {threshold}; expected a probability from 0 to 1")
        if not sum(task.set_threshold(threshold) for task in tasks.values()):
            raise UserError("threshold is for two classes or multilabel output, and this model has neither")
    if interval is not None:
        if not 0 < interval < 1:
            raise UserError(f"interval is {interval}; expected a coverage between 0 and 1, such as 0.9")
        if not sum(task.set_interval_level(interval) for task in tasks.values()):
            raise UserError(
                "interval is for the regression of a few numbers, and this model has no such output"
            )
    return dataclasses.replace(pipeline, tasks=tasks)


def get_input_context(
    pipeline: Pipeline, raw_inputs: Arrays, rows: np.ndarray | slice = slice(None)
) -> np.ndarray | None:
    """Return the context (N, ...) of the raw samples at `rows`, from the first encoder that has one."""
    for name, encoder in pipeline.encoders.items():
        context = (
            encoder.get_context(raw_inputs[name][rows]) if has_capability(encoder, ContextInput) else None
        )
        if context is not None:
            return context
    return None


class OutlierCounter:
    """Counts the inputs that lie far outside the training data, by the column or property concerned."""

    def __init__(self, pipeline: Pipeline, input_names: list[str]) -> None:
        self.pipeline = pipeline
        self.input_names = input_names
        self.counts: Counter[str] = Counter()
        self.first_inputs: dict[str, str] = {}

    def add_samples(self, samples: Samples, first_input: int) -> None:
        """Count among `samples`, which start at input `first_input`. Tiled inputs count by majority."""
        tile_counts = samples.count_rows_per_entry()
        for name, raw in samples.inputs.items():
            encoder = self.pipeline.encoders[name]
            if not has_capability(encoder, OutlierDetector):
                continue
            for subject, is_outlier_tile in encoder.detect_outliers(raw).items():
                if not np.count_nonzero(is_outlier_tile):
                    continue
                is_outlier = average_tiles(is_outlier_tile.astype(float), tile_counts) > 0.5
                if is_outlier.any():
                    self.counts[subject] += int(is_outlier.sum())
                    self.first_inputs.setdefault(subject, self.input_names[first_input + is_outlier.argmax()])

    def is_majority_of(self, input_count: int) -> bool:
        return 2 * max(self.counts.values(), default=0) > input_count

    def reject_majority(self) -> None:
        """Raise a UserError if most inputs are outliers in the same way, which suggests other units."""
        if self.is_majority_of(len(self.input_names)):
            subject, _ = self.counts.most_common(1)[0]
            raise UserError(
                f"most of the input is far outside the training data in {subject}, as is "
                f"{self.first_inputs[subject]}. Check its units or its bit depth; to predict anyway, "
                "pass --force (in Python, force=True)"
            )

    def report_outliers(self) -> None:
        """Warn of the features in which inputs were most often far outside the training data."""
        if not self.counts:
            return
        for subject, count in self.counts.most_common(MAX_OUTLIER_WARNINGS):
            others = f", as are {count - 1:,} more inputs" if count > 1 else ""
            message = (
                f"the prediction is unreliable: it is far outside the training data in {subject}{others}"
            )
            report_warning("input-out-of-range", message, self.first_inputs[subject])


@dataclasses.dataclass
class PredictionStream:
    """Predicts for the entries of `manifest` a few at a time, so that memory does not grow with them."""

    manifest: Manifest
    pipeline: Pipeline
    compute_outputs: Callable[[Arrays], Arrays]
    """Runs the network on a batch of encoded inputs."""
    batch_size: int
    force: bool
    """Whether to predict even if most inputs are far outside the training data."""
    keep: Sequence[str] = ()
    """The columns of a table to copy, besides its id columns."""

    def read_copied_columns(self) -> dict[str, list[str]]:
        """Return the text of the id columns and of those in `keep`, with one cell for each input."""
        if self.manifest.read_columns:
            return self.manifest.read_columns(self.keep)
        if self.keep:
            raise UserError(f"keep names the column {self.keep[0]!r}, but the input is not a table")
        return {}

    def iterate_chunks(self, extra_maps: Collection[str] = ()) -> Iterator[dict[str, PredictionChunk]]:
        """Yield, by output, the results for consecutive inputs. Together they cover each input once.

        `extra_maps` are the kinds of per-pixel map to compute beside the masks.
        """
        input_names = self.manifest.names
        outliers = OutlierCounter(self.pipeline, input_names)
        input_count = 0
        pending_chunks = []
        for samples in self.manifest.decode_batches(self.batch_size):
            tile_counts = samples.count_rows_per_entry()
            first_input = input_count
            input_count += len(samples) if tile_counts is None else int(np.count_nonzero(tile_counts))
            if input_count > len(input_names):
                break
            if not self.pipeline.first_task.accepts_outliers():
                outliers.add_samples(samples, first_input)
            if not self.force:
                outliers.reject_majority()
            with np.errstate(all="ignore"):
                pending_chunks.append(self._predict_chunks(samples, first_input, extra_maps))
            # Nothing is written while the rejection of all inputs looks likely.
            if self.force or not outliers.is_majority_of(input_count):
                yield from pending_chunks
                pending_chunks = []
        if input_count != len(input_names):
            raise UserError(
                f"read_new listed {len(input_names):,} inputs but decoded {input_count:,}, so the "
                "predictions cannot be matched to them"
            )
        outliers.report_outliers()

    def gather_predictions(self) -> dict[str, Prediction]:
        """Return each output's predictions for all inputs."""
        columns = self.read_copied_columns()
        all_chunks = list(self.iterate_chunks())
        results = {}
        for name, task in self.pipeline.tasks.items():
            decoded = task.gather_predictions([chunks[name] for chunks in all_chunks])
            results[name] = Prediction(**decoded._asdict(), names=self.manifest.names, columns=columns)
        return results

    def _predict_chunks(
        self, samples: Samples, first_input: int, extra_maps: Collection[str]
    ) -> dict[str, PredictionChunk]:
        """Return each output's chunk for `samples`, which start at entry `first_input` of the manifest."""
        tasks = self.pipeline.tasks
        tile_counts = samples.count_rows_per_entry()
        collectors = {name: task.create_collector(samples.canvas, extra_maps) for name, task in tasks.items()}
        for start in range(0, len(samples), self.batch_size):
            raw_inputs = {name: raw[start : start + self.batch_size] for name, raw in samples.inputs.items()}
            for name, values in self._compute_values(raw_inputs).items():
                is_finite = np.isfinite(values)
                if np.count_nonzero(is_finite) < is_finite.size:
                    index = start + int(np.argwhere(~is_finite)[0, 0])
                    if tile_counts is not None:
                        index = int(np.searchsorted(np.cumsum(tile_counts), index, "right"))
                    input_name = self.manifest.names[first_input + index]
                    raise UserError(f"{input_name}: its values are too large; the prediction is not finite")
                collectors[name].add_batch(values)
        return {name: collector.build_chunk(tile_counts) for name, collector in collectors.items()}

    def _compute_values(self, raw_inputs: Arrays) -> Arrays:
        """Return each output's interpreted values (N, ...), such as probabilities, for a raw batch."""
        encoders = self.pipeline.encoders
        outputs = self.compute_outputs({name: encoders[name].encode(raw) for name, raw in raw_inputs.items()})
        context = get_input_context(self.pipeline, raw_inputs)
        return {
            name: task.apply_context(task.interpret(outputs[name]), context)
            for name, task in self.pipeline.tasks.items()
        }
