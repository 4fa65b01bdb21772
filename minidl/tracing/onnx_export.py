"""Translates a trace into ONNX operators, with a dynamic batch size.

A trace has concrete shapes. So the function is traced for two batch sizes, and a size or a constant that
differs between them must be proportional to the batch size.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from minidl.tracing.graph import ELEMENTWISE_OPERATIONS, Node, TraceError, list_ancestors

AddOperator = Callable[..., str]
"""`Exporter.op`: takes an operator's type, inputs and attributes, and returns its output's name."""

_BEFORE_FIRST_INDEX = -(2**62)  # the end of a reversed slice that includes index 0; -1 would be the last
_OPERATOR_TYPES = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "maximum": "Max",
    "minimum": "Min",
    "absolute": "Abs",
    "sign": "Sign",
    "rint": "Round",
    "sqrt": "Sqrt",
    "exp": "Exp",
    "log": "Log",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
    "softplus": "Softplus",
    "erf": "Erf",
    "sin": "Sin",
    "cos": "Cos",
    "arctan": "Atan",
}
_COMPOSITE_RULES: dict[str, Callable[..., str]] = {
    "less": lambda op, a, b: op("CastLike", op("Less", a, b), 0.0),
    "less_equal": lambda op, a, b: op("CastLike", op("LessOrEqual", a, b), 0.0),
    "equal": lambda op, a, b: op("CastLike", op("Equal", a, b), 0.0),
    "where": lambda op, condition, a, b: op("Where", op("Equal", condition, 0.0), b, a),
    "clip": lambda op, x, lower, upper: op("Min", op("Max", x, lower), upper),
    "log1p": lambda op, x: op("Log", op("Add", x, 1.0)),
    "expm1": lambda op, x: op("Mul", op("Tanh", op("Mul", x, 0.5)), op("Add", op("Exp", x), 1.0)),
}


class OnnxTranslator:
    """Adds operators through `op`. `inputs` has the name or the array of each input node's key.

    `batched_input` names an input whose first axis is the batch, and `batch_sizes` are the two traces'.
    """

    def __init__(
        self, op: AddOperator, inputs: Mapping[Any, Any], batched_input: str, batch_sizes: tuple[int, int]
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.batched_input = batched_input
        self.batch_sizes = batch_sizes
        self.values: dict[Node, Any] = {}

    def translate_output(self, output: Node, other_output: Node) -> str:
        """Add the operators that compute `output`, which is `other_output` in the second trace."""
        for node, other in itertools.zip_longest(list_ancestors([output]), list_ancestors([other_output])):
            if node is None or other is None or node.operation != other.operation:
                raise _make_batch_error(node or other)
            self.values[node] = self._translate_node(node, other)
        value = self.values[output]
        return value if isinstance(value, str) else self.op("Identity", value)

    def _translate_node(self, node: Node, other: Node) -> Any:
        """Return the ONNX value of `node`. `other` is the same node, traced at another batch size."""
        operation = node.operation
        if operation in ELEMENTWISE_OPERATIONS:
            operands = [self.values[source.unbroadcast] for source in node.inputs]  # ONNX broadcasts them
            if operation in _OPERATOR_TYPES:
                return self.op(_OPERATOR_TYPES[operation], *operands)
            return _COMPOSITE_RULES[operation](self.op, *operands)
        if operation == "input":
            return self.inputs[node.argument]
        if operation == "constant":
            return self._translate_constant(node, other)
        if operation == "uniform":
            raise TraceError(f"{node.location}: it draws random numbers in inference")
        return self._translate_structure(node, other, [self.values[source] for source in node.inputs])

    def _translate_structure(self, node: Node, other: Node, operands: list[Any]) -> Any:
        """Translate a view, a reduction, a concatenation or a matrix product."""
        match node.operation:
            case "reshape" | "broadcast":
                operator_type = "Reshape" if node.operation == "reshape" else "Expand"
                return self.op(operator_type, *operands, self._translate_shape(node, other))
            case "transpose":
                return self.op("Transpose", *operands, perm=node.argument)
            case "slice":
                return self._translate_slice(node, other, operands[0])
            case "sum":
                return self.op("ReduceSum", *operands, node.argument)
            case "max":
                return self.op("ReduceMax", *operands, axes=node.argument)
            case "assemble":
                axis = np.flatnonzero(np.not_equal(node.shape, node.inputs[0].shape)).item()
                return self.op("Concat", *operands, axis=axis)
            case "matmul":
                return self.op("MatMul", *operands)
        return operands[0]  # stop_gradient

    def _get_batch_size(self) -> str:
        return self.op("Shape", self.batched_input, end=1)

    def _get_slopes(self, node: Node, values: np.ndarray, other_values: np.ndarray) -> np.ndarray:
        """Return each of `values` divided by the batch size if it differs between the traces, or else 0."""
        size, other_size = self.batch_sizes
        is_varying = values != other_values
        if not np.allclose(values[is_varying] / size, other_values[is_varying] / other_size, 1e-12, 0):
            raise _make_batch_error(node)
        return np.where(is_varying, values / size, 0)

    def _translate_constant(self, node: Node, other: Node) -> Any:
        if np.array_equal(node.argument, other.argument, equal_nan=True):
            return node.argument
        if node.size > 1 or node.shape != other.shape:
            raise _make_batch_error(node)
        batch_size = self.op("Squeeze", self.op("CastLike", self._get_batch_size(), 0.0))
        return self.op("Mul", batch_size, self._get_slopes(node, node.argument, other.argument))

    def _translate_shape(self, node: Node, other: Node) -> Any:
        """Return the shape of `node` as sizes or an ONNX value, with a dynamic batch size."""
        sizes = np.array(node.shape, np.int64)
        slopes = self._get_slopes(node, sizes, np.array(other.shape)).astype(np.int64)
        if not slopes.any():
            return sizes
        if node.operation == "reshape" and np.count_nonzero(slopes) == 1:
            return np.where(slopes, -1, sizes)
        return self.op("Add", self.op("Mul", self._get_batch_size(), slopes), np.where(slopes, 0, sizes))

    def _translate_slice(self, node: Node, other: Node, source: Any) -> str:
        """Return the Slice of the ONNX value `source`. Its indices must not depend on the batch size."""
        axes = [axis for axis, size in enumerate(node.inputs[0].shape) if node.argument[axis] != range(size)]
        ranges = [node.argument[axis] for axis in axes]
        if ranges != [other.argument[axis] for axis in axes]:
            raise _make_batch_error(node)
        starts = [indices.start for indices in ranges]
        stops = [indices.stop if indices.stop >= 0 else _BEFORE_FIRST_INDEX for indices in ranges]
        return self.op("Slice", source, starts, stops, axes, [indices.step for indices in ranges])


def _make_batch_error(node: Node) -> TraceError:
    return TraceError(f"{node.location}: it depends on the batch size, which an ONNX model leaves open")
