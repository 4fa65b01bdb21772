"""Runs a graph symbolically on one sample, which yields the draft layers of its outputs."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from minidl.diagnostics import report_info
from minidl.errors import UserError
from minidl.onnx.importing import attention, elementwise, recurrent, rotary, shaping, spatial  # noqa: F401 (rules)
from minidl.onnx.importing.draft import DraftLayer, Value, View
from minidl.onnx.importing.evaluation import NodeEvaluator, normalize_array
from minidl.onnx.importing.inputs import GraphInput
from minidl.onnx.importing.layout import Layout, get_memory_order
from minidl.onnx.importing.operator import RULES, GraphState, Operator
from minidl.onnx.importing.reading import DEFAULT_DOMAINS, format_cause, get_opset_version, list_input_names

# Their first output holds the values of their first input.
_COPYING_OPERATORS = (
    "Identity",
    "Cast",
    "CastLike",
    "Reshape",
    "Transpose",
    "Squeeze",
    "Unsqueeze",
    "Flatten",
)
# They have constant inputs, but no constant output that can be computed in bounded time.
_UNFOLDABLE_OPERATORS = re.compile("Loop|Scan|SequenceMap|Random.*|Bernoulli|Multinomial")
_FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT16)
_PARAMETER_SUFFIX = re.compile(
    r"[._/](weights?|bias|kernel|gamma|beta|scale|[wbs](_0)?)(/.*|:0|_[hi]h_l\d)?$"
)


class GraphOutput(NamedTuple):
    name: str
    """Of the ONNX tensor."""
    view: View
    """The tensor, as a permutation of the output layer's values."""


def select_output_names(model: onnx.ModelProto, requested_names: Sequence[str]) -> list[str]:
    """Return `requested_names`, or by default the graph's floating-point outputs."""
    graph = model.graph
    tensor_names = {name for node in graph.node for name in node.output}
    for name in set(requested_names) - tensor_names:
        raise UserError(f"--output is {name!r}, but no node of the graph has an output of that name")
    if requested_names:
        return list(dict.fromkeys(requested_names))
    names = [info.name for info in graph.output if info.type.tensor_type.elem_type in _FLOAT_TYPES]
    if model.producer_name == "minidl":  # its other outputs are decoded from these
        return [name for name in names if name.endswith("last_layer")] or names
    producers = {node.output[0]: node for node in graph.node if node.output}
    for info in graph.output:
        if (
            info.name in producers and producers[info.name].op_type == "ZipMap"
        ):  # scikit-learn's probabilities
            names.append(producers[info.name].input[0])
        elif info.name not in names:
            report_info(
                "import-output-skipped", f"The output {info.name!r:.80} is not floating-point; skipped."
            )
    if not names:
        raise UserError("the graph has no floating-point output; choose a tensor with --output")
    return names


def convert_graph(
    model: onnx.ModelProto, inputs: list[GraphInput], output_names: list[str]
) -> list[GraphOutput]:
    """Return the tensors `output_names` as views of draft layers. Raise UserError for an unsupported node."""
    batch_size = max((entry.batch_size or 1 for entry in inputs), default=1)
    state = GraphState(NodeEvaluator(get_opset_version(model)), batch_size)
    for entry in inputs:
        state.values[entry.name] = entry.value
        if entry.role == "tokens" and entry.layer:
            state.token_layers[entry.name] = entry.layer
    _convert_nodes(state, model.graph, output_names)
    is_channels_first = any(entry.is_channels_first for entry in inputs)
    outputs = []
    for name in output_names:
        value = state.values[name]
        if not isinstance(value, View):
            raise UserError(f"the output {name!r:.80} is a constant; choose another with --output")
        outputs.append(GraphOutput(name, _arrange_output(value, is_channels_first)))
    return outputs


def _arrange_output(view: View, has_channels_first_input: bool) -> View:
    """Return `view` with a layer of its own: channels-last if it is a map, and else in ONNX's order."""
    order = list(range(view.ndim))
    is_map = view.ndim > 2 and view.shape[0] == 1 and np.prod(view.shape[2:]) > 1
    is_image = view.ndim > 3 and (has_channels_first_input or view.shape[1] == view.layer.shape[-1] == 1)
    if is_map and (is_image or get_memory_order(view)[-1] == 1):
        layout = Layout.from_channels_first(view.shape)
    elif is_map:
        layout = Layout(order, order[1:])
    else:
        layout = Layout(order, [axis for axis in order if view.shape[axis] > 1])
    return layout.make_view(layout.make_layer(view), view.shape)


def _list_required_nodes(graph: onnx.GraphProto, output_names: Iterable[str]) -> list[onnx.NodeProto]:
    """Return the nodes of `graph` that `output_names` depend on, in order."""
    required_names = set(output_names)
    nodes = []
    for node in reversed(graph.node):
        if required_names.intersection(node.output):
            nodes.append(node)
            required_names.update(list_input_names(node))
    return nodes[::-1]


def _convert_nodes(state: GraphState, graph: onnx.GraphProto, output_names: list[str]) -> None:
    """Add to `state` the value of each tensor of `graph` that `output_names` depend on."""
    nodes = _list_required_nodes(graph, output_names)
    used_names = {*output_names, *(name for node in nodes for name in list_input_names(node))}
    for tensor in graph.initializer:
        if tensor.name in used_names:
            try:
                state.values[tensor.name] = normalize_array(numpy_helper.to_array(tensor))
            except (ValueError, TypeError, LookupError) as error:
                raise UserError(f"the tensor {tensor.name!r:.80} is damaged: {format_cause(error)}") from None
            state.initializer_names[tensor.name] = tensor.name
    for node in nodes:
        try:
            operator = Operator(node, state)
            results = _convert_operator(operator)
            for index, name in enumerate(node.output):
                if index >= len(results) and name in used_names:
                    raise ValueError(f"its output {index}, {name!r:.80}, is not supported")
        except UserError:
            raise
        except Exception as error:  # ONNX Runtime's errors have no common base class
            label = node.name or next(iter(node.output))
            raise UserError(
                f"cannot import the node {label!r:.120} ({node.op_type!s:.60}): {format_cause(error)}. "
                "--output TENSOR imports the graph only up to an earlier tensor"
            ) from None
        _record_results(operator, results)


def _convert_operator(operator: Operator) -> Sequence[Value]:
    """Return the values of the operator's first outputs."""
    node, state = operator.node, operator.state
    if node.domain not in DEFAULT_DOMAINS:
        raise ValueError(f"minidl has no rule for the operators of the domain {node.domain!r:.60}")
    if operator.type in ("Shape", "Size"):
        shape = np.array(operator.inputs[0].shape, np.int64)
        bounds = slice(operator.get_option("start"), operator.get_option("end"))
        return [shape[bounds] if operator.type == "Shape" else np.array(shape.prod())]
    if operator.type == "If":
        branch = operator.attributes["then_branch" if operator.get_constant(0).item() else "else_branch"]
        _convert_nodes(state, branch, [info.name for info in branch.output])
        return [state.values[info.name] for info in branch.output]
    if operator.type == "Constant" and "value" in operator.attributes:
        return [normalize_array(numpy_helper.to_array(operator.attributes["value"]))]
    is_embedding = operator.type == "Gather" and node.input[1] in state.token_layers
    is_constant = not is_embedding and not any(isinstance(value, View) for value in operator.inputs)
    if is_constant and operator.type != "Identity" and not _UNFOLDABLE_OPERATORS.fullmatch(operator.type):
        return state.evaluator.run_node(node, operator.inputs)
    if operator.type not in RULES:
        raise ValueError("minidl has no layer for this operator")
    result = RULES[operator.type](operator)
    return result if isinstance(result, list) else [result]


def _record_results(operator: Operator, results: Sequence[Value]) -> None:
    """Store the operator's outputs, name its new layers, and track copies of tokens and initializers."""
    node, state = operator.node, operator.state
    for name, value in zip(node.output, results, strict=False):
        state.values[name] = value
        state.producers[name] = operator
        if isinstance(value, View):
            _name_new_layers(value.layer, _suggest_name(operator))
    if operator.type in _COPYING_OPERATORS:
        if node.input[0] in state.token_layers:
            state.token_layers[node.output[0]] = state.token_layers[node.input[0]]
        if node.input[0] in state.initializer_names:
            state.initializer_names[node.output[0]] = state.initializer_names[node.input[0]]
    elif operator.type in ("Constant", "ConstantOfShape") and results[0].ndim > 1:  # some tools' weights
        state.initializer_names[node.output[0]] = node.output[0]


def _suggest_name(operator: Operator) -> str:
    """Return the module's path, from the names of the operator's weights or of its PyTorch scope."""
    for index in range(len(operator.inputs)):
        name = operator.node.input[index]
        if operator.get_initializer_name(index) and (match := _PARAMETER_SUFFIX.search(name)):
            return name[: match.start()]
    scopes = operator.node.name.split("/")[1:-1] if operator.node.name.startswith("/") else []
    # The scope of a container's child repeats the container's name: /blocks/blocks.0/mlp.
    return ".".join(
        scope
        for scope, child in zip(scopes, [*scopes[1:], ""], strict=False)
        if not child.startswith(f"{scope}.")
    )


def _name_new_layers(layer: DraftLayer, name: str) -> None:
    """Give `name` to the layers with weights that the last operator has added."""
    stack = [layer]
    while stack:
        layer = stack.pop()
        if layer.name is None:
            layer.name = name if layer.weights else ""
            stack += layer.inputs
