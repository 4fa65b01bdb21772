"""A node of the graph with the values of its inputs, and the table of rules that convert nodes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from minidl.onnx.importing.draft import DraftLayer, Value, View
from minidl.onnx.importing.evaluation import NodeEvaluator
from minidl.utils.shapes import Shape

type Rule = Callable[[Operator], Value | list[View]]

RULES: dict[str, Rule] = {}
"""By operator type. A rule returns the node's first outputs, or raises ValueError with the reason."""


def register_rule[R: Rule](*operator_types: str) -> Callable[[R], R]:
    """Return a decorator that makes a function the rule for `operator_types`."""

    def register(rule: R) -> R:
        RULES.update(dict.fromkeys(operator_types, rule))
        return rule

    return register


@dataclass
class GraphState:
    """What is known of the tensors so far, each by its name in the graph."""

    evaluator: NodeEvaluator
    batch_size: int = 1
    """The batch size that the graph's constants assume. Views hold one sample regardless."""
    values: dict[str, Value] = field(default_factory=dict)
    producers: dict[str, Operator] = field(default_factory=dict)
    initializer_names: dict[str, str] = field(default_factory=dict)
    """The initializer that a constant is a copy of, perhaps reshaped."""
    token_layers: dict[str, DraftLayer] = field(default_factory=dict)
    """The data layer of a tensor of token ids. Its value is a placeholder, so that masks are constants."""


class Operator:
    """A `node`, whose `inputs` are constants, views, or None where they are omitted."""

    def __init__(self, node: onnx.NodeProto, state: GraphState) -> None:
        self.node = node
        self.type = node.op_type
        self.state = state
        self.inputs: list[Any] = [state.values[name] if name else None for name in node.input]
        self.attributes = {entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute}

    def get_view(self, index: int = 0) -> View:
        """Return the input `index`, which must depend on the graph's inputs."""
        if not isinstance(self.inputs[index], View):
            raise ValueError(f"its input {index} must not be a constant")
        return self.inputs[index]

    def get_constant(self, index: int, default: Any = None) -> Any:
        """Return the input `index`, which must be a constant, or `default` if it is omitted."""
        value = self.inputs[index] if index < len(self.inputs) else None
        if isinstance(value, View):
            raise ValueError(f"its input {index} must be a constant, but depends on the graph's inputs")
        return default if value is None else value

    def get_option(self, name: str, default: Any = None, input_index: int | None = None) -> Any:
        """Return the attribute `name` as plain data. Later opsets pass some as the input `input_index`."""
        value = self.attributes.get(name, default)
        if input_index is not None:
            value = self.get_constant(input_index, value)
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        return value.tolist() if isinstance(value, np.ndarray) else value

    def require_option(self, name: str, *supported: Any, default: Any = None) -> Any:
        """Return the attribute `name`, which must be one of `supported`. The first is the default."""
        value = self.get_option(name, supported[0] if default is None else default)
        if value not in supported:
            raise ValueError(f"{name} is {value!r:.60}, expected {' or '.join(map(repr, supported))}")
        return value

    def get_producer(self, index: int) -> Operator | None:
        """Return the operator that computes the input `index`."""
        return self.state.producers.get(self.node.input[index])

    def get_initializer_name(self, index: int) -> str:
        """Return the initializer that the input `index` is a copy of, or ""."""
        return self.state.initializer_names.get(self.node.input[index], "")

    def infer_output_shape(self) -> Shape:
        """Return the shape of the first output, by ONNX's own rules."""
        inputs = [
            np.broadcast_to(np.float32(0), value.shape) if isinstance(value, View) else value
            for value in self.inputs
        ]
        return self.state.evaluator.infer_shapes(self.node, inputs)[0]
