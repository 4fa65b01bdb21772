"""The linear baseline: a linear model of the network's own inputs, which shows what the network has gained.

It is fitted on training rows only, once for each fold if the evaluation is out of fold. Its cost is bounded
by counts, not by a clock, so `train` and `eval` fit the same model.
"""

import math
from typing import Any

import numpy as np

from minidl.data import Split
from minidl.inference.prediction import get_input_context
from minidl.tasks import Task
from minidl.tasks.reporting import Baseline
from minidl.training.evaluation_batches import get_sample_starts
from minidl.training.linear_features import PooledValues, TermFrequencies
from minidl.training.linear_model import Features, LinearProblem
from minidl.utils.chunks import CHUNK_ELEMENT_COUNT

# Beyond these limits, the model is fitted on a random subset of the training rows, or on fewer terms.
MAX_FEATURE_VALUES = 2**23
MAX_MULTIPLICATIONS = 2**28  # in one pass over the features, for all folds and outputs
LOGIT_COST = 128  # the elementwise work on a logit takes as long as this many multiplications
MAX_WEIGHT_COUNT = 2**19
MAX_BATCH_SIZE = 256
MIN_ROWS_PER_OUTPUT = 20  # a smaller subset would give a weak baseline, and so overstate the network's gain

# The penalty is selected on one fifth of the training rows, or on more fifths if one has too few rows.
INNER_FOLD_COUNT = 5
MIN_VALIDATION_ROWS = 200

MODEL_NAMES = {None: "ridge", "exp": "Poisson", "sigmoid": "logistic", "softmax": "logistic"}


def fit_linear_baseline(training_split: Split, split: Split, output_name: str) -> Baseline | None:
    """Return a linear model that predicts the held-out `split`, or None if the output cannot have one."""
    task = split.pipeline.tasks[output_name].create_linear_task()
    samples = training_split.samples
    is_reconstruction = any(samples.targets[output_name] is raw for raw in samples.inputs.values())
    if task is None or is_reconstruction or split is training_split:
        return None
    fold_count = 1 if split.folds is None else int(split.folds.max()) + 1
    inner_count = min(
        INNER_FOLD_COUNT, math.ceil(MIN_VALIDATION_ROWS * INNER_FOLD_COUNT / len(training_split))
    )
    if training_split.is_time_split:
        inner_count = 1
    (output_count,) = task.shape
    logit_count = fold_count * inner_count * output_count

    extractors = _create_extractors(split)
    indices, batches = _sample_features(training_split, extractors, logit_count)
    if len(indices) < min(len(training_split), MIN_ROWS_PER_OUTPUT * output_count):
        return None
    for name, extractor in extractors.items():
        extractor.fit(batches[name], MAX_WEIGHT_COUNT // (logit_count * len(extractors)))
    features = Features([extractor.transform(batches.pop(name)) for name, extractor in extractors.items()])
    if features.column_count * logit_count > 4 * MAX_WEIGHT_COUNT:  # dense columns cannot be left out
        return None

    row_weights = np.ones((fold_count, len(indices)))
    if samples.weights is not None:
        row_weights *= samples.weights.take(training_split.rows.take(indices)) / samples.weights.mean()
    if split.folds is not None and training_split.folds is not None:
        row_weights *= training_split.folds[indices] != np.arange(fold_count)[:, None]
    targets = task.for_loss(training_split.get_targets(indices)[output_name])
    if targets.ndim == 1:
        targets = targets[:, None] == np.arange(output_count)
    validation_masks = _assign_inner_folds(training_split, indices) == np.arange(inner_count)[:, None]
    weights = LinearProblem(features, targets, task.link).fit_weights(row_weights, validation_masks)

    inputs = " and ".join(dict.fromkeys(extractor.description for extractor in extractors.values()))
    name = f"{MODEL_NAMES[task.link]} regression on {inputs}"
    if len(indices) < len(training_split):
        name += f", fitted on {len(indices) / len(training_split):.1%} of the training samples"
    return Baseline(name, _LinearPredictor(split, task, extractors, weights).predict_values)


def _create_extractors(split: Split) -> dict[str, Any]:
    extractors: dict[str, Any] = {}
    for name, encoder in split.pipeline.encoders.items():
        vocabulary = encoder.tensor_spec.vocabulary
        extractors[name] = (
            TermFrequencies(encoder.shape, vocabulary) if vocabulary else PooledValues(encoder.shape)
        )
    return extractors


def _sample_features(
    split: Split, extractors: dict[str, Any], logit_count: int
) -> tuple[np.ndarray, dict[str, list[Any]]]:
    """Return random indices of `split`, as many as the limits allow, and each input's extracted batches."""
    sample_size = sum(math.prod(encoder.shape) for encoder in split.pipeline.encoders.values())
    batch_size = min(MAX_BATCH_SIZE, math.ceil(CHUNK_ELEMENT_COUNT / sample_size))
    order = np.random.default_rng(0).permutation(len(split))
    batches: dict[str, list[Any]] = {name: [] for name in extractors}
    value_count = 0
    for end in range(batch_size, len(split) + batch_size, batch_size):
        indices = order[end - batch_size : end]
        indices.sort()  # a file is read faster in order
        for name, inputs in split.get_inputs(indices).items():
            batches[name].append(extractors[name].extract(inputs))
            value_count += batches[name][-1].size
        multiplication_count = (value_count + LOGIT_COST * end) * logit_count
        if value_count > MAX_FEATURE_VALUES or multiplication_count > MAX_MULTIPLICATIONS:
            break
    return order[:end], batches


def _assign_inner_folds(split: Split, indices: np.ndarray) -> np.ndarray:
    """Return a fold for each of `indices`. Groups stay together, and by time the first fold is the latest."""
    if split.is_time_split and split.samples.times is not None:
        times = split.samples.times.take(split.rows.take(indices))
        ranks = np.nan_to_num(-times, nan=np.inf).argsort().argsort()
        return ranks * INNER_FOLD_COUNT // len(indices)
    _, group_ids = np.unique(indices if split.groups is None else split.groups[indices], return_inverse=True)
    return np.random.default_rng(0).permutation(group_ids.max() + 1)[group_ids] % INNER_FOLD_COUNT


class _LinearPredictor:
    """Predicts the samples of `split` with `weights` (folds, outputs, features), as the network does."""

    def __init__(self, split: Split, task: Task, extractors: dict[str, Any], weights: np.ndarray) -> None:
        self.split = split
        self.task = task
        self.extractors = extractors
        self.weights = weights
        self.boundaries = np.append(get_sample_starts(split, task), len(split))

    def predict_values(self, starts: np.ndarray) -> np.ndarray:
        """Return the values of consecutive samples, given the index of each one's first tile."""
        split = self.split
        next_sample = np.searchsorted(self.boundaries, starts[-1], "right")
        indices = np.arange(starts[0], self.boundaries[next_sample])
        inputs = split.get_inputs(indices)
        blocks = [
            extractor.transform([extractor.extract(inputs[name])])
            for name, extractor in self.extractors.items()
        ]
        logits = Features(blocks).compute_logits(self.weights)
        folds = 0 if split.folds is None else split.folds[indices]
        values = self.task.interpret(logits[folds, :, np.arange(len(indices))])
        context = get_input_context(split.pipeline, split.samples.inputs, split.rows[indices])
        values = self.task.apply_context(values, context)
        return self.task.merge_tiles(values, indices, starts - starts[0])[0]
