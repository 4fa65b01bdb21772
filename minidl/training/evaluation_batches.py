"""Runs a model over a split, and pairs each output's values with its targets."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from minidl.data import Split
from minidl.inference.prediction import get_input_context
from minidl.tasks import Task
from minidl.training.model import Model


class OutputBatch(NamedTuple):
    """One output's values and targets for N samples."""

    indices: np.ndarray
    """(N,) each sample's index in the split; for a tiled file, that of its first tile."""
    values: np.ndarray
    targets: np.ndarray
    is_token: np.ndarray | None = None
    """(N, length), false at padded positions. None if there are none."""
    loss_sums: tuple[float, float] = (0.0, 0.0)
    """The total and the weight, whose ratio is the loss."""

    def select_samples(self, selection: np.ndarray) -> OutputBatch:
        is_token = None if self.is_token is None else self.is_token[selection]
        return OutputBatch(self.indices[selection], self.values[selection], self.targets[selection], is_token)

    def remove_padding(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the values and the targets; if there is padding, with a row for each other position."""
        if self.is_token is None:
            return self.values, self.targets
        values = self.values.reshape(*self.is_token.shape, -1)[self.is_token]
        return values, self.targets.reshape(*self.is_token.shape, -1)[self.is_token]

    def compute_errors(self, task: Task) -> np.ndarray:
        """Return each sample's error (N,), without padded positions."""
        if self.is_token is None:
            return task.errors(self.values, self.targets)
        # Each position is passed as a sample of length 1.
        values = self.values.reshape(-1, 1, *self.values.shape[2:])
        targets = self.targets.reshape(-1, 1, *self.targets.shape[2:])
        errors = task.errors(values, targets).reshape(self.is_token.shape)
        return errors.sum(1, where=self.is_token) / self.is_token.sum(1).clip(1)


def concatenate_batches(batches: list[OutputBatch]) -> OutputBatch:
    """Return the samples of `batches` as one batch, without a loss."""
    if len(batches) == 1:
        return batches[0]
    is_token = None
    if any(batch.is_token is not None for batch in batches):
        masks = [
            np.ones(batch.values.shape[:2], bool) if batch.is_token is None else batch.is_token
            for batch in batches
        ]
        is_token = np.concatenate(masks)
    return OutputBatch(
        np.concatenate([batch.indices for batch in batches]),
        np.concatenate([batch.values for batch in batches]),
        np.concatenate([batch.targets for batch in batches]),
        is_token,
    )


def get_sample_starts(split: Split, task: Task) -> np.ndarray:
    """Return the index in `split` at which each sample that `task` evaluates begins."""
    return task.select_evaluation_starts(split.first_indices, len(split))


def partition_into_batches(split: Split, batch_size: int) -> list[np.ndarray]:
    """Return the indices of `split` in batches. Tiles whose values are merged stay in one batch."""
    boundaries = np.arange(batch_size, len(split), batch_size)
    if split.entry_count < len(split):
        starts_by_task = [get_sample_starts(split, task) for task in split.pipeline.tasks.values()]
        starts = functools.reduce(np.intersect1d, starts_by_task)
        boundaries = np.unique(starts[np.searchsorted(starts, boundaries, "right") - 1])
    return np.split(np.arange(len(split)), boundaries[boundaries > 0])


def iterate_output_batches(
    model: Model, split: Split, index_batches: list[np.ndarray]
) -> Iterator[dict[str, OutputBatch]]:
    """Yield each output's batch for each range of indices. With folds, predictions are out of fold.

    An auxiliary loss's batch has only its indices and its loss.
    """
    tasks = model.pipeline.tasks
    starts = {name: get_sample_starts(split, task) for name, task in tasks.items()}
    for indices in index_batches:
        inputs, loss_targets = split.get_batch(indices)
        if model.config.train.mirrored and split.cached_features:  # features cannot be flipped
            inputs = split.get_inputs(indices)
        targets = split.get_targets(indices)
        context = get_input_context(model.pipeline, split.samples.inputs, split.rows[indices])
        sample_folds = None if split.folds is None else split.folds[indices]
        outputs = model.compute_task_outputs(inputs, sample_folds, model.loss_nodes)
        batches = {}
        for name, objective in model.objectives.items():
            task = tasks.get(name)
            if task is not None and context is not None:
                network_targets = task.remove_context(targets[name], context)
                if network_targets is not targets[name]:
                    loss_targets[name] = task.for_loss(network_targets)
            prepared_targets = objective.prepare_targets(loss_targets.get(name), inputs, len(indices))
            loss_sums = objective.compute_loss(outputs[name], prepared_targets, None)
            if task is None:
                batches[name] = OutputBatch(indices, np.empty(0), np.empty(0), None, loss_sums)
                continue
            is_token = prepared_targets[1] if name in model.pipeline.padded_by else None
            values = task.apply_context(task.interpret(outputs[name]), context)
            batch = OutputBatch(indices, values, targets[name], is_token, loss_sums)
            batches[name] = _merge_tiles(batch, task, starts[name])
        yield batches


def _merge_tiles(batch: OutputBatch, task: Task, sample_starts: np.ndarray) -> OutputBatch:
    """Return `batch`, which has consecutive tiles, with one entry for each sample."""
    first, end = np.searchsorted(sample_starts, [batch.indices[0] + 1, batch.indices[-1] + 1])
    offsets = np.append(0, sample_starts[first:end] - batch.indices[0])
    values, targets = task.merge_tiles(batch.values, batch.targets, offsets)
    is_token = batch.is_token if len(offsets) == len(batch.indices) else None
    return OutputBatch(batch.indices[offsets], values, targets, is_token, batch.loss_sums)
