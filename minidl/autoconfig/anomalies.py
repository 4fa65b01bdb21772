"""Chooses the recipe for a one-class task: fixed features, and their distance from the training samples'."""

import dataclasses
import math

from minidl import hub
from minidl.autoconfig.backbones import make_pretrained_prefix
from minidl.autoconfig.profile import BackboneSpec, DatasetProfile
from minidl.data.source import Source
from minidl.errors import UserError
from minidl.layers import TensorSpec
from minidl.utils.names import format_names

# The held-out samples only set the threshold. With this many, the false alarm rate is within about 2%.
_PREFERRED_VALIDATION_COUNT = 120
_MAX_VALIDATION_COUNT = 5000
_VALIDATION_FRACTION_RANGE = 0.15, 0.3
_MAX_MEMORY_SIZE = 16_384  # vectors; the time of a prediction is proportional to it
_MAX_FEATURE_REDUCTION = 16  # pixels for each position of a feature map; a coarser one misses small defects
_MIN_PATCHED_SIDE = 32  # a smaller image is compared whole
_PATCHES_PER_SIDE = 16
_MAX_NEIGHBOR_COUNT = 10  # on tables, 5 to 20 are equally good, and 1 or 100 worse
_SAMPLES_PER_NEIGHBOR = 25


def adapt_profile(profile: DatasetProfile, source: Source) -> DatasetProfile:
    """Return `profile`, which has the network of a classifier, with that of a one-class model."""
    if len(profile.inputs) > 1 or len(profile.outputs) > 1:
        raise UserError(
            f"anomalies take one input and at most one label, but the data has "
            f"{format_names([*profile.inputs, *profile.outputs])}; remove columns with data.exclude"
        )
    ((input_name, spec),) = profile.inputs.items()
    spec, vectors_per_sample = _select_recipe(spec, profile.sample_count)
    spec.arguments["size"] = min(_MAX_MEMORY_SIZE, profile.sample_count * vectors_per_sample)
    low, high = _VALIDATION_FRACTION_RANGE
    validation_count = min(
        max(_PREFERRED_VALIDATION_COUNT, low * profile.sample_count), _MAX_VALIDATION_COUNT
    )
    data = {key: value for key, value in profile.data.items() if key != "augment"}
    data["validation"] = max(0.001, round(min(high, validation_count / profile.sample_count), 3))
    if source.type == "sounds":  # a machine's hum is steady noise, and its loudness may be the anomaly
        data |= {"noise_gate": False, "keep_volume": True}
    return dataclasses.replace(profile, inputs={input_name: spec}, data=data)


def _select_recipe(spec: BackboneSpec, sample_count: int) -> tuple[BackboneSpec, int]:
    """Return the network for the input of `spec`, and at most how many vectors it has for a sample."""
    shape = spec.tensor_spec.shape
    if spec.recipe == "audio":
        return BackboneSpec(TensorSpec(shape[:2]), "anomaly_audio"), _MAX_MEMORY_SIZE
    if "pretrained" in spec.prefix_network and len(shape) == 3:
        backbone = hub.load_backbone(spec.prefix_network["pretrained"]["source"])
        level = [level for level in backbone.feature_levels if level.reduction <= _MAX_FEATURE_REDUCTION][-1]
        prefix = make_pretrained_prefix(backbone, backbone.get_layers(level.layer))
        arguments: dict[str, int] = {"has_tokens": bool(level.block)}
        return BackboneSpec(spec.tensor_spec, "anomaly_features", arguments, prefix), _MAX_MEMORY_SIZE
    if spec.tensor_spec.vocabulary and not spec.prefix_network:
        raise UserError(
            "anomalies in text need a pretrained model, and none suits this data; see --pretrained"
        )
    if len(shape) == 3 and min(shape[:2]) >= _MIN_PATCHED_SIDE:
        stride = math.ceil(min(shape[:2]) / _PATCHES_PER_SIDE)
        arguments = {"stride": stride, "side": 2 * stride}
        return BackboneSpec(spec.tensor_spec, "anomaly_patches", arguments), shape[0] * shape[1] // stride**2
    arguments = {"is_signal": len(shape) == 2, "is_image": len(shape) > 2, "width": math.prod(shape)}
    arguments["neighbors"] = min(_MAX_NEIGHBOR_COUNT, math.ceil(sample_count / _SAMPLES_PER_NEIGHBOR))
    return dataclasses.replace(spec, recipe="anomaly_vectors", arguments=arguments), 1
