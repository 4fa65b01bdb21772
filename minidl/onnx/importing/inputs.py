"""Decides what each input of a graph is: an image, a signal, a vector, tokens, or a companion of tokens."""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
import onnx

from minidl.diagnostics import report_info
from minidl.errors import UserError
from minidl.layers import TensorSpec
from minidl.layers.data import make_data_layer_options
from minidl.onnx.importing.draft import DraftLayer, Value, make_indices
from minidl.onnx.importing.layout import Layout
from minidl.utils.names import format_names
from minidl.utils.shapes import Shape

DEFAULT_IMAGE_SIDE = 224  # ImageNet's
DEFAULT_TOKEN_COUNT = 128
# Tokenizers give the first few ids special meanings, such as padding, which a graph may test for.
FIRST_ORDINARY_TOKEN = 4
_MAX_IMAGE_CHANNELS = 4
_CHANNELS_FIRST_OPERATORS = ("Conv", "ConvTranspose", "BatchNormalization", "MaxPool", "AveragePool")
_LAYOUT_CHANGING_OPERATORS = ("Transpose", "Reshape", "Flatten", "MatMul", "Gemm", "Squeeze", "Unsqueeze")
_COMPANION_PATTERNS: dict[Role, str] = {
    "mask": "mask",
    "segments": "token_?type|segment",
    "positions": "position",
}

type Role = Literal["values", "tokens", "mask", "segments", "positions"]


class GraphInput(NamedTuple):
    name: str
    role: Role
    shape: Shape
    """In the graph's layout, with a batch of one sample."""
    dtype: np.dtype
    batch_size: int | None
    """The size of the first axis, if the graph fixes it."""
    value: Value
    """What the conversion starts from. Only "values" are a View."""
    layer: DraftLayer | None
    """The data layer. A companion of tokens has none."""
    is_channels_first: bool


def read_inputs(model: onnx.ModelProto, shapes: Mapping[str, Shape]) -> list[GraphInput]:
    """Return the inputs of `model`. `shapes` has one sample's shape by input name, or by "" for all."""
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    infos = [info for info in model.graph.input if info.name not in initializer_names]
    names = [info.name for info in infos]
    for name in shapes.keys() - {"", *names}:
        raise UserError(f"--shape names {name!r}, but the graph's inputs are {format_names(names)}")
    return [_read_input(model, info, shapes.get(info.name, shapes.get(""))) for info in infos]


def _read_input(model: onnx.ModelProto, info: onnx.ValueInfoProto, given_shape: Shape | None) -> GraphInput:
    """Return the input `info`, whose samples have `given_shape`, or else its declared or default shape."""
    tensor_type = info.type.tensor_type
    subject = f"the input {info.name!r:.80}"
    if tensor_type.elem_type in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING):
        raise UserError(f"{subject} is not a tensor of numbers")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
    batch_size, *sizes = [max(dimension.dim_value, 0) for dimension in tensor_type.shape.dim] or [0]
    role = _get_role(info.name, dtype, len(sizes))
    is_channels_first = len(sizes) > 1 and role == "values" and _is_channels_first(model, info.name, sizes)
    if given_shape is None:
        given_shape = _choose_shape(subject, sizes, role, is_channels_first)
    if len(given_shape) != len(sizes) or any(
        a not in (0, b) for a, b in zip(sizes, given_shape, strict=False)
    ):
        raise UserError(f"--shape is {given_shape}, but one sample of {subject} is {_format_sizes(sizes)}")
    shape = (1, *given_shape)
    try:
        indices = make_indices(shape)
        make_indices((batch_size or 1, *given_shape))
    except ValueError as error:
        raise UserError(f"{subject}: {error}") from None

    layer = None
    placeholder = {"mask": 1, "tokens": FIRST_ORDINARY_TOKEN, "positions": indices}.get(role, 0)
    value: Value = np.broadcast_to(np.asarray(placeholder, dtype), (batch_size or 1, *given_shape))
    if role == "tokens":
        layer = DraftLayer("data", [], (indices.size,), {"token_conf": {"length": indices.size}})
    elif role == "values":
        layout = Layout(list(range(len(shape))), list(range(1, len(shape))))
        layout = Layout.from_channels_first(shape) if is_channels_first else layout
        sample_shape = layout.get_sample_shape(shape)
        layer = DraftLayer("data", [], sample_shape, make_data_layer_options(TensorSpec(sample_shape)))
        value = layout.make_view(layer, shape)
    if layer:
        layer.name = info.name
    return GraphInput(info.name, role, shape, dtype, batch_size or None, value, layer, is_channels_first)


def _get_role(name: str, dtype: np.dtype, sample_rank: int) -> Role:
    """Tell the inputs of a text model apart by the names that tokenizers give them."""
    if sample_rank == 1 and (dtype.kind in "biu" or "attention_mask" in name):
        for role, pattern in _COMPANION_PATTERNS.items():
            if re.search(pattern, name, re.IGNORECASE):
                return role
    return "tokens" if dtype.kind == "i" and sample_rank <= 1 else "values"


def _is_channels_first(model: onnx.ModelProto, name: str, sizes: list[int]) -> bool:
    """Judge by the first operator that has a layout, or else by which axis is small enough for channels."""
    if model.producer_name == "minidl":
        return False
    names = {name}
    for node in model.graph.node:
        if names.intersection(node.input) and node.op_type != "Shape":
            if node.op_type in _CHANNELS_FIRST_OPERATORS:
                return True
            if node.op_type in _LAYOUT_CHANGING_OPERATORS:
                break
            names.update(node.output)
    return len(sizes) > 2 and not 0 < sizes[-1] <= _MAX_IMAGE_CHANNELS


def _choose_shape(subject: str, sizes: list[int], role: Role, is_channels_first: bool) -> Shape:
    """Return `sizes` with a default for each 0, which is an axis of any size."""
    if all(sizes):
        return tuple(sizes)
    defaults = [DEFAULT_TOKEN_COUNT]
    if role == "values":
        if len(sizes) != 3:
            raise UserError(f"one sample of {subject} is {_format_sizes(sizes)}; give its sizes with --shape")
        sides = [DEFAULT_IMAGE_SIDE] * 2
        defaults = [3, *sides] if is_channels_first else [*sides, 3]
    shape = tuple(size or default for size, default in zip(sizes, defaults, strict=True))
    if role in ("values", "tokens"):
        report_info(
            "import-default-shape",
            f"One sample of {subject} is {_format_sizes(sizes)}, so it is imported as "
            f"{_format_sizes(shape)}; --shape chooses another size.",
        )
    return shape


def _format_sizes(sizes: list[int] | Shape) -> str:
    return ",".join(str(size or "any") for size in sizes) or "a scalar"
