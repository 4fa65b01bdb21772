"""Reads a source's samples and validates them against the network."""

import copy
import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np

from minidl.data.pipeline import Pipeline
from minidl.data.samples import SPLIT_NAMES, Samples
from minidl.data.source import Source
from minidl.errors import UserError
from minidl.tasks import Targets, reselect_task
from minidl.utils.names import format_names


def read_samples(
    source: Source, pipeline: Pipeline, inferred_outputs: Collection[str] = ()
) -> tuple[dict[str, Samples], Pipeline]:
    """Return the validated samples of each split that the data comes in, and the pipeline that suits them.

    That is `pipeline` if it is fitted, and otherwise a copy with an encoder for each input. The tasks of
    `inferred_outputs`, which the config does not name, are selected again from their targets.
    """
    if not pipeline.is_fitted:
        pipeline = copy.deepcopy(pipeline)
        pipeline.encoders = source.create_encoders(pipeline.ports) | pipeline.encoders
    result = source.read(pipeline)
    raw_splits = {"train": result} if isinstance(result, Samples) else result
    pipeline.add_default_encoders()

    splits = {}
    targets = {}
    for split_name, samples in raw_splits.items():
        if split_name not in SPLIT_NAMES:
            raise UserError(
                f"the {source.type} source returned a split named {split_name!r}; expected train, val or test"
            )
        if source.reconstruct:
            samples = dataclasses.replace(samples, targets=samples.inputs, labels=None)
        inputs = _name_arrays(samples.inputs, list(pipeline.ports), "inputs")
        targets[split_name] = get_targets_by_output(samples, list(pipeline.tasks))
        splits[split_name] = dataclasses.replace(samples, inputs=inputs, targets={})
        _validate_inputs(split_name, splits[split_name], targets[split_name], pipeline)
        for output_name, input_name in pipeline.padded_by.items():
            _fill_padded_targets(targets[split_name][output_name], inputs[input_name])

    split_names = sorted(splits, key=SPLIT_NAMES.index)  # tasks expect the training split first
    for output_name, task in pipeline.tasks.items():
        output_targets = [targets[name][output_name] for name in split_names]
        if output_name in inferred_outputs:
            task = pipeline.tasks[output_name] = reselect_task(task, output_targets[0])
        for name, values in zip(split_names, task.validate_targets(output_targets), strict=True):
            splits[name].targets[output_name] = values
    return splits, pipeline


def get_targets_by_output(samples: Samples, output_names: list[str]) -> dict[str, Targets]:
    """Return the targets of `samples`, as a source read them, for each of `output_names`."""
    labels = samples.labels if isinstance(samples.labels, dict) else {output_names[0]: samples.labels}
    return {
        name: Targets(values, labels.get(name), samples.name)
        for name, values in _name_arrays(samples.targets, output_names, "targets").items()
    }


def _name_arrays(arrays: Any, layer_names: list[str], role: str) -> dict[str, np.ndarray]:
    """Return one array or a dict of them as a dict in the order of `layer_names`. `role` is for errors."""
    if not isinstance(arrays, dict) and len(layer_names) == 1:
        return {layer_names[0]: np.asarray(arrays)}
    if not isinstance(arrays, dict) or arrays.keys() != set(layer_names):
        actual = format_names(list(arrays)) if isinstance(arrays, dict) else "one array"
        raise UserError(
            f"the network needs {role} for {format_names(layer_names)}, but the data gives {actual}"
        )
    return {name: np.asarray(arrays[name]) for name in layer_names}


def _validate_inputs(
    split_name: str, samples: Samples, targets: dict[str, Targets], pipeline: Pipeline
) -> None:
    """Raise UserError unless all arrays have one length and the encoders accept the inputs."""
    arrays = [*samples.inputs.values(), *(output.values for output in targets.values())]
    if not all(array.ndim and array.size and len(array) == len(arrays[0]) for array in arrays):
        shapes = " and ".join(str(array.shape) for array in arrays)
        raise UserError(
            f"the {split_name} data needs an input and a target for each sample, but has {shapes}"
        )
    for name, raw in samples.inputs.items():
        pipeline.encoders[name].validate_samples(raw if samples.digests is None else raw[:1], samples.name)


def _fill_padded_targets(targets: Targets, tokens: np.ndarray) -> None:
    """Replace the arbitrary targets at the padded positions of `tokens` (N, length) with a valid one."""
    if tokens.ndim != 2 or targets.values.shape[:2] != tokens.shape:
        return
    is_padding = tokens < 0
    if is_padding.any():
        first_valid_position = np.unravel_index(is_padding.argmin(), is_padding.shape)
        targets.values = np.array(targets.values)
        targets.values[is_padding] = targets.values[first_valid_position]
