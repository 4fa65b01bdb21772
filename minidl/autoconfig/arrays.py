"""Profiles an `ArraySource` for `init`, and selects a backbone for rows, signals, images or volumes."""

import math
from typing import Any

import numpy as np

from minidl.autoconfig.profile import BackboneSpec, DatasetProfile
from minidl.data.dependence import report_leaky_columns
from minidl.data.reading import get_targets_by_output
from minidl.data.source import InitOptions, Source
from minidl.data.sources.array_axes import Form, Layout, infer_layout
from minidl.data.sources.array_source import ArraySource
from minidl.data.sources.arrays import NumpySource
from minidl.diagnostics import report_info
from minidl.errors import UserError
from minidl.layers import TensorSpec
from minidl.tasks import Targets, propose_task
from minidl.utils.shapes import Shape

# By the rank of one sample.
_DESCRIPTIONS = {
    1: "rows",
    2: "signals (length, channels)",
    3: "images (height, width, channels)",
    4: "volumes (depth, height, width, channels)",
}
_INPUT_NAMES = {1: "row", 2: "signal", 3: "image", 4: "volume"}

_MASKED_FORMS: dict[int, Form] = {3: "pictures", 4: "volumes"}  # by the rank of the inputs
_MIN_MASK_SIDE = 8
_MAX_TESTED_COLUMNS = 1000  # for target leakage
_MAX_RANDOM_FILTER_SAMPLES = 5000  # from more signals, a network learns better filters than random ones
_LARGE_SAMPLE_COUNT = 20_000  # above it, batches are four times as large
_MAX_STAGE_COUNT = 4
_UNET3D_DIVISOR = 4
_MAX_FLATTENED_SIDE = 32  # in a larger input, position matters less, so features are averaged


def profile_dataset(source: Source, init_options: InitOptions) -> DatasetProfile:
    """Read the arrays of `source`, and return the inputs, outputs and `data` options for its config."""
    if not isinstance(source, ArraySource):
        raise UserError(
            f"init needs an ArraySource, and the {source.type} source is none; write its config by hand"
        )
    input_names, output_names = source.get_layer_names()
    output_names = output_names or ["output"]
    splits_by_name = source.read_ports(input_names or ["input"], output_names)
    splits = [splits_by_name[name] for name in sorted(splits_by_name, key=lambda name: name != "train")]
    sample_count = len(splits[0])
    report_info("sample-count", f"{sample_count:,} samples to train on.")

    only_input_name = input_names[0] if input_names else ""
    inputs = [
        split.inputs if isinstance(split.inputs, dict) else {only_input_name: split.inputs}
        for split in splits
    ]
    targets = [get_targets_by_output(split, output_names) for split in splits]
    layouts = {
        name: _infer_input_layout(source, [arrays[name] for arrays in inputs], targets[0])
        for name in inputs[0]
    }
    spatial_shape = next(iter(layouts.values())).shape[:-1]
    proposals = {
        name: propose_task(
            [split_targets[name] for split_targets in targets], spatial_shape, init_options.task
        )
        for name in output_names
    }
    is_dense = any(proposal.is_dense for proposal in proposals.values())
    for input_name, raw in inputs[0].items():
        if raw.ndim == 2 and len(layouts[input_name].shape) == 1 and raw.shape[1] <= _MAX_TESTED_COLUMNS:
            outputs = {name: output for name, output in targets[0].items() if not proposals[name].is_dense}
            _report_target_leakage(
                raw, input_name if len(layouts) > 1 else "", outputs, len(output_names) > 1
            )

    options = (
        _select_options(source, list(layouts.values()), is_dense) if isinstance(source, NumpySource) else {}
    )
    backbones = {}
    for name, layout in layouts.items():
        shape = layout.shape
        if len(shape) == 2 and options.get("lengths") == "both":
            shape = (shape[0], 2 * shape[1])
        backbones[name or _INPUT_NAMES[len(shape)]] = select_backbone(shape, is_dense, sample_count)
    return DatasetProfile(sample_count, backbones, proposals, options)


def _infer_input_layout(source: Source, splits: list[np.ndarray], targets: dict[str, Targets]) -> Layout:
    """Infer and report the layout of one input, given its array in each split and the training targets."""
    raw = splits[0]
    # An integer target for each value of a sample with two or three long axes is a mask.
    has_mask = any(
        output.values.shape == raw.shape and output.values.dtype.kind != "f" for output in targets.values()
    )
    form: Form | None = None
    if has_mask and min(raw.shape[1:], default=0) >= _MIN_MASK_SIDE:
        form = _MASKED_FORMS.get(raw.ndim)
    channels = None
    advice = ""
    if isinstance(source, NumpySource):
        form = source.form or ("signals" if source.lengths else form)
        channels = source.channels
        advice = (
            ""
            if source.form
            else " If they are something else, give init data.form=rows, signals, pictures or volumes."
        )
    layout = infer_layout(splits, form, channels)
    report_info(
        "array-layout", f"Taken as {_DESCRIPTIONS[len(layout.shape)]} of the shape {layout.shape}.{advice}"
    )
    return layout


def _report_target_leakage(
    raw: np.ndarray, input_name: str, outputs: dict[str, Targets], name_outputs: bool
) -> None:
    """Report the columns of `raw` (N, features) that predict one of `outputs` alone."""
    columns = [(str(index), column) for index, column in enumerate(raw.T)]
    for output_name, targets in outputs.items():
        title = f"the output {output_name!r}" if name_outputs else "the target"
        report_leaky_columns(columns, targets.values, targets.values.dtype.kind != "f", title, input_name)


def _select_options(source: NumpySource, layouts: list[Layout], is_dense: bool) -> dict[str, Any]:
    """Return the `data` options with which inputs of `layouts` are read."""
    options = {}
    if any(layout.channels_first for layout in layouts):
        options["channels"] = "first"
    if source.lengths or any(layout.has_varying_lengths for layout in layouts):
        options["lengths"] = source.lengths or ("pad" if is_dense else "both")
        if options["lengths"] == "both":
            report_varying_lengths()
    return options


def report_varying_lengths() -> None:
    report_info(
        "varying-lengths",
        "Their lengths differ, so the network sees each twice: padded, and stretched to the maximum length.",
    )


def select_backbone(shape: Shape, is_dense: bool, sample_count: int) -> BackboneSpec:
    """Return a network to train from scratch on samples of `shape`.

    `is_dense` asks for an output at each position.
    """
    spec = TensorSpec(shape, np.dtype(np.float32))
    batch_scale = 4 if sample_count > _LARGE_SAMPLE_COUNT else 1
    if is_dense and len(shape) == 4:
        # Each level of the U-Net halves every side, and its transposed convolution doubles it.
        if any(side % _UNET3D_DIVISOR for side in shape[:-1]):
            raise UserError(
                f"a 3-D U-Net needs sides that are multiples of {_UNET3D_DIVISOR}, not {shape[:-1]}; crop or "
                "pad the volumes"
            )
        return BackboneSpec(spec, "unet3d")
    if is_dense:
        return BackboneSpec(spec, "steps" if len(shape) == 2 else "unet", {"batch_size": 8 * batch_scale})
    if len(shape) == 2 and sample_count <= _MAX_RANDOM_FILTER_SAMPLES:
        arguments = {"batch_size": 16 * (1 + sample_count // 500), "folds": _select_fold_count(sample_count)}
        return BackboneSpec(spec, "signals", arguments)
    spatial_shape = shape[:-1]
    stage_count = min(
        _MAX_STAGE_COUNT, min(spatial_shape, default=0).bit_length() - 2
    )  # each halves the size
    if stage_count < 1:
        return BackboneSpec(spec, "dense", {"batch_size": 32 * batch_scale})
    is_large = math.prod(spatial_shape) > _MAX_FLATTENED_SIDE ** len(spatial_shape)
    arguments = {"kernel_size": 3 if len(shape) >= 3 else 5, "average": is_large, "flatten": not is_large}
    for stage in range(2, _MAX_STAGE_COUNT + 1):
        arguments[f"stage{stage}"] = stage_count >= stage
    return BackboneSpec(spec, "convolutional", arguments | {"batch_size": 32 * batch_scale})


def _select_fold_count(sample_count: int) -> int:
    """Return more folds for fewer signals, of which each model must see nearly all."""
    if sample_count < 200:
        return 10
    return 5 if sample_count < 1000 else 1
