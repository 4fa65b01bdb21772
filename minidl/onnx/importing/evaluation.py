"""Computes single ONNX nodes in ONNX Runtime, so that the importer needs no second implementation of them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from minidl.onnx.graph import IR_VERSION
from minidl.onnx.verification import create_session
from minidl.utils.shapes import Arrays, Shape

MAX_TENSOR_SIZE = 2**28  # a gigabyte of float32, 2.6 times VGG's largest matrix
MAX_TOTAL_SIZE = 2**31  # values computed in one import, which bounds its time and memory
_MAX_SHAPE_ARGUMENT_SIZE = 64  # only inputs this small can determine an output's shape

type Inputs = Sequence[np.ndarray | None]


def normalize_array(array: np.ndarray) -> np.ndarray:
    """Return `array` as float32 if it has another floating-point type."""
    if array.dtype.kind != "f" and array.dtype.name != "bfloat16":
        return array
    with np.errstate(over="ignore"):
        return array.astype(np.float32, copy=False)


class NodeEvaluator:
    """Runs nodes of one opset. None in `inputs` is an omitted input."""

    def __init__(self, opset_version: int) -> None:
        self.opset_version = opset_version
        self._sessions: dict[bytes, Any] = {}
        self._total_size = 0

    def infer_shapes(self, node: onnx.NodeProto, inputs: Inputs) -> list[Shape]:
        """Return the shapes of the outputs. Raise ValueError if one exceeds MAX_TENSOR_SIZE."""
        node, arrays = _rename_values(node, inputs)
        types = {
            name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        }
        small_arrays = {
            name: numpy_helper.from_array(array)
            for name, array in arrays.items()
            if array.size <= _MAX_SHAPE_ARGUMENT_SIZE
        }
        schema = onnx.defs.get_schema(node.op_type, self.opset_version)
        opsets = [helper.make_opsetid("", self.opset_version)]
        output_types = onnx.shape_inference.infer_node_outputs(
            schema, node, types, small_arrays, opset_imports=opsets
        )
        shapes = []
        for name in node.output:
            dimensions = output_types.get(name, onnx.TypeProto()).tensor_type.shape.dim
            shapes.append(tuple(dimension.dim_value for dimension in dimensions))
            if math.prod(shapes[-1]) > MAX_TENSOR_SIZE:
                raise ValueError(f"its output {shapes[-1]} exceeds the limit of {MAX_TENSOR_SIZE:,} values")
        return shapes

    def run_node(self, node: onnx.NodeProto, inputs: Inputs) -> list[np.ndarray]:
        """Return the outputs of `node` for `inputs`."""
        self._total_size += sum(map(math.prod, self.infer_shapes(node, inputs)))
        if self._total_size > MAX_TOTAL_SIZE:
            raise ValueError(f"the graph's constants exceed the limit of {MAX_TOTAL_SIZE:,} values")
        node, arrays = _rename_values(node, inputs)
        input_infos = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
            for name, array in arrays.items()
        ]
        output_infos = list(map(helper.make_empty_tensor_value_info, node.output))
        contents = helper.make_model(
            helper.make_graph([node], "node", input_infos, output_infos),
            ir_version=IR_VERSION,
            opset_imports=[helper.make_opsetid("", self.opset_version)],
        ).SerializeToString()
        if contents not in self._sessions:
            self._sessions[contents] = create_session(contents, is_optimized=False)
        return list(map(normalize_array, self._sessions[contents].run(None, arrays)))


def _rename_values(node: onnx.NodeProto, inputs: Inputs) -> tuple[onnx.NodeProto, Arrays]:
    """Return a copy of `node` with fixed names, so that equal operators share a session, and its inputs."""
    renamed = helper.make_node(
        node.op_type,
        ["" if array is None else f"input{index}" for index, array in enumerate(inputs)],
        [f"output{index}" for index in range(len(node.output))],
    )
    renamed.attribute.extend(node.attribute)
    return renamed, {
        name: array for name, array in zip(renamed.input, inputs, strict=True) if array is not None
    }
