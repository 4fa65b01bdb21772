"""Reads a safetensors file, and converts a publisher's tensor names and layouts to a network's."""

import contextlib
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, deserialize

from minidl.errors import UserError
from minidl.utils.shapes import Arrays, Shape

# Integers are never weights, but checkpoints hold counters and indices beside them.
_NUMPY_DTYPES = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "BF16": "<u2",
    "BOOL": "?",
    "I8": "<i1",
    "I16": "<i2",
    "I32": "<i4",
    "I64": "<i8",
    "U8": "<u1",
    "U16": "<u2",
    "U32": "<u4",
    "U64": "<u8",
}
MAX_PREFIX_DEPTH = 2  # name components; "module.bert." is a task model inside a DataParallel wrapper


class ConversionRule(NamedTuple):
    """How to compute one tensor. Each * in a name stands for what the same * matched in the rule's key."""

    concatenate: str | list[str]
    """The published tensors, concatenated along their first axis."""
    truncate_rows: bool = False
    """Keep only as many rows as the network has, since a position embedding may be longer."""
    add_first_row_of: str | None = None
    """A published tensor whose first row is added to every row."""
    resize_grid_to: str | None = None
    """The rows are a class token's and a square grid's. Resize the grid to this layer's height and width."""


def read_tensors(path: Path) -> Arrays:
    """Return the tensors of a safetensors file by name, with bfloat16 widened to float32."""
    try:
        return {name: _decode_tensor(**view) for name, view in sorted(deserialize(path.read_bytes()))}
    except (SafetensorError, OSError, KeyError) as error:
        raise UserError(
            f"cannot read {path} as safetensors of bfloat16, float16, float32 or float64 ({error}). "
            "PyTorch's own files can run code, so convert them first, with safetensors.torch.save_file"
        ) from None


def _decode_tensor(dtype: str, shape: list[int], data: bytes) -> np.ndarray:
    array = np.frombuffer(data, _NUMPY_DTYPES[dtype])
    if dtype == "BF16":  # the upper half of a float32
        array = (array.astype(np.uint32) << 16).view(np.float32)
    return array.reshape(shape)


def convert_tensors(
    tensors: Arrays, rules: dict[str, Any], required_shapes: dict[str, Shape], layer_shapes: dict[str, Shape]
) -> Arrays:
    """Return `tensors`, with those that `rules` consume replaced by the required tensors that they produce.

    `required_shapes` has the shape of each tensor that the network needs, and `layer_shapes` each layer's
    output shape. A checkpoint of a wrapper, such as BertForSequenceClassification or DataParallel, prefixes
    the names. If exactly one prefix yields every required tensor, it is removed.
    """
    converted = _apply_rules(tensors, rules, required_shapes, layer_shapes)
    if required_shapes.keys() <= converted.keys():
        return converted
    complete_conversions = []
    for prefix in _list_prefixes(tensors):
        unprefixed = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
        candidate = _apply_rules(unprefixed, rules, required_shapes, layer_shapes)
        if required_shapes.keys() <= candidate.keys():
            complete_conversions.append(candidate)
    return complete_conversions[0] if len(complete_conversions) == 1 else converted


def _list_prefixes(tensors: Arrays) -> set[str]:
    """Return the prefixes of the tensors' names, such as "bert.", up to MAX_PREFIX_DEPTH components."""
    prefixes = set()
    for name in tensors:
        module_names = name.split(".")[:-1]
        for depth in range(1, min(len(module_names), MAX_PREFIX_DEPTH) + 1):
            prefixes.add(".".join(module_names[:depth]) + ".")
    return prefixes


def _apply_rules(
    tensors: Arrays, rules: dict[str, Any], required_shapes: dict[str, Shape], layer_shapes: dict[str, Shape]
) -> Arrays:
    """Like `convert_tensors`, without removing a prefix. `rules` maps name patterns to ConversionRules."""
    produced: Arrays = {}
    consumed_names: set[str | None] = set()
    for pattern, fields in rules.items():
        rule = ConversionRule(**fields) if isinstance(fields, dict) else ConversionRule(fields)
        templates = [rule.concatenate] if isinstance(rule.concatenate, str) else rule.concatenate
        name_pattern = re.compile(re.escape(pattern).replace(r"\*", "(.+?)"))
        for name in required_shapes.keys() - tensors.keys():
            match = name_pattern.fullmatch(name)
            if match is None:
                continue
            source_names = [template.replace("*", "{}").format(*match.groups()) for template in templates]
            with contextlib.suppress(LookupError, ValueError):  # the caller reports the tensor as missing
                tensor = np.concatenate([tensors[source_name] for source_name in source_names])
                produced[name] = _transform_tensor(tensor, rule, tensors, required_shapes[name], layer_shapes)
                consumed_names.update(source_names, [rule.add_first_row_of])
    return {name: tensor for name, tensor in tensors.items() if name not in consumed_names} | produced


def _transform_tensor(
    tensor: np.ndarray, rule: ConversionRule, tensors: Arrays, shape: Shape, layer_shapes: dict[str, Shape]
) -> np.ndarray:
    """Apply the optional steps of `rule` to `tensor`, which should end with the given `shape`."""
    tensor = tensor.reshape(tensor.shape[-len(shape) :])  # drops leading axes of size 1
    if rule.truncate_rows:
        tensor = tensor[: shape[0]]
    if rule.add_first_row_of:
        tensor = tensor.astype(np.float64) + tensors[rule.add_first_row_of][0]
    if rule.resize_grid_to:
        side = math.isqrt(len(tensor) - 1)
        height, width, _ = layer_shapes[rule.resize_grid_to]
        grid = _make_bicubic_matrix(side, height) @ tensor[1:].reshape(side, -1)
        grid = _make_bicubic_matrix(side, width) @ grid.reshape(height, side, -1)
        tensor = np.concatenate([tensor[:1], grid.reshape(height * width, -1)])
    return tensor


def _make_bicubic_matrix(input_size: int, output_size: int) -> np.ndarray:
    """Return the (output_size, input_size) matrix that resizes one axis as PyTorch does.

    That is Keys's cubic kernel with a = -0.75, and replicated edges.
    """
    centers = (np.arange(output_size)[:, None] + 0.5) * input_size / output_size - 0.5
    taps = np.floor(centers).astype(int) + np.arange(-1, 3)
    distances = abs(taps - centers)
    near_weights = (1.25 * distances - 2.25) * distances**2 + 1
    far_weights = -0.75 * (distances - 1) * (distances - 2) ** 2
    weights = np.where(distances <= 1, near_weights, far_weights)
    return np.einsum("ot,oti->oi", weights, np.eye(input_size)[taps.clip(0, input_size - 1)])
