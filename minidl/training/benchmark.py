"""Times training steps on random input, and extrapolates to the duration of a run."""

import math
import statistics
import time
from collections.abc import Collection

import numpy as np

from minidl.data.encoder import get_onnx_encoder
from minidl.training.frozen_prefix import FrozenPrefix, find_frozen_prefix
from minidl.training.losses import SequenceLoss
from minidl.training.model import Model
from minidl.training.parallel import limit_threads
from minidl.utils.formatting import format_number
from minidl.utils.shapes import Arrays

MAX_WARMUP_STEPS = 2
LR_SCALE = 1e-3  # at the full learning rate, memorizing one batch would end in denormal gradients
ESTIMATE_SECONDS = 0.1
PREFIX_SAMPLE_COUNT = 2  # few, because a frozen prefix is expensive
PREFIX_TOKEN_SAMPLE_COUNT = 16  # texts are cheaper, and vary in length
FORWARD_FRACTION = 1 / 3  # of a training step's time


def create_random_batch(model: Model, batch_size: int) -> tuple[Arrays, Arrays]:
    """Return seeded random inputs and targets for `model`, by layer name."""
    rng = np.random.default_rng(0)
    inputs = {}
    for name, encoder in model.pipeline.encoders.items():
        _, inputs[name] = get_onnx_encoder(encoder).generate_onnx_samples(rng, batch_size)
    targets = {}
    for name, objective in model.objectives.items():
        objective.require_trainable()
        loss = objective.loss
        labels = loss.generate_targets(rng, batch_size)
        if objective.token_input and isinstance(loss, SequenceLoss):
            labels = labels[:, :0]  # callers may substitute real tokens, of any length
        targets[name] = loss.prepare_targets(labels, batch_size)
    return inputs, targets


def time_steps(
    model: Model, batch: tuple[Arrays, Arrays], seconds: float, min_step_count: int = 5
) -> list[float]:
    """Train on the (inputs, targets) `batch` for `seconds`, and return each step's duration in seconds.

    Afterward the model's timers hold these steps alone, without the warmup.
    """

    def time_step() -> float:
        start_time = time.perf_counter()
        model.compute_gradients(*batch)
        model.update_weights(model.optimizer.lr * LR_SCALE)
        return time.perf_counter() - start_time

    for _ in range(min(MAX_WARMUP_STEPS, min_step_count)):
        time_step()
    for timer in model.get_timers():
        timer.counters[:] = 0
    durations: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(durations) < min_step_count or time.perf_counter() < deadline:
        durations.append(time_step())
    return durations


def estimate_duration(
    model: Model,
    train_count: int,
    validation_count: int,
    varying_inputs: Collection[str],
    example_inputs: Arrays | None = None,
) -> str:
    """Return a sentence on how long training takes, given the numbers of training and validation samples.

    `varying_inputs` names the inputs that change between epochs. `example_inputs` replaces random inputs.
    """
    options = model.config.train
    batch_size = min(options.batch_size, train_count)
    inputs, targets = create_random_batch(model, batch_size)
    for name, examples in (example_inputs or {}).items():
        inputs[name] = np.resize(examples, (batch_size, *examples.shape[1:]))

    prefix_seconds = 0.0
    with limit_threads(options.threads):
        prefix = find_frozen_prefix(model, varying_inputs)
        if prefix is not None:
            prefix_seconds, inputs = _time_prefix(model, prefix, inputs, batch_size)
        step_seconds = statistics.median(time_steps(model, (inputs, targets), ESTIMATE_SECONDS, 1))

    steps_per_epoch = math.ceil(train_count / batch_size) + FORWARD_FRACTION * validation_count / batch_size
    distinct_count = train_count if options.folds > 1 else train_count + validation_count
    step_limit = (options.max_steps or math.inf) / math.ceil(train_count / batch_size / options.accumulate)
    seconds = step_seconds * steps_per_epoch * min(options.epochs, step_limit)
    seconds = min(seconds, options.max_seconds or math.inf) + prefix_seconds * distinct_count
    subject = "the run" if options.max_steps or options.max_seconds else f"{options.epochs} epochs"
    return (
        f"A step takes {format_number(step_seconds * options.accumulate * 1e3, 3)} ms here, "
        f"so {subject} will take {_format_rough_duration(seconds)}."
    )


def _time_prefix(model: Model, prefix: FrozenPrefix, inputs: Arrays, batch_size: int) -> tuple[float, Arrays]:
    """Return the prefix's seconds for one sample, and a batch of inputs for the rest of the network."""
    has_tokens = any(spec.vocabulary for spec in model.pipeline.ports.values())
    sample_count = min(batch_size, PREFIX_TOKEN_SAMPLE_COUNT if has_tokens else PREFIX_SAMPLE_COUNT)
    small_batch = {name: array[:sample_count] for name, array in inputs.items()}
    model.run_nodes(small_batch, prefix.outputs)  # warmup
    start_time = time.perf_counter()
    features = model.run_nodes(small_batch, prefix.outputs)
    seconds_per_sample = (time.perf_counter() - start_time) / sample_count

    suffix_inputs = {name: inputs[name] for name in prefix.remaining_inputs}
    for name, array in features.items():
        suffix_inputs[name] = np.resize(array, (batch_size, *array.shape[1:]))
    return seconds_per_sample, suffix_inputs


def _format_rough_duration(seconds: float) -> str:
    """Return `seconds` to two digits, in the largest unit of which it holds more than two."""
    for unit, unit_seconds in (("hours", 3600), ("minutes", 60), ("seconds", 1)):
        if seconds > 2 * unit_seconds:
            return f"about {format_number(seconds / unit_seconds, 2)} {unit}"
    return "a second or two"
