"""Adds the layers of a network to an ONNX graph, each through its own `export_onnx`."""

from typing import Any

from minidl.errors import UserError
from minidl.network import Graph, Node
from minidl.onnx.graph import OnnxGraph

MAX_WEIGHT_BYTES = 2_000_000_000  # a protobuf message is limited to 2 GiB
FLOAT32_BYTES = 4


def add_layers(onnx_graph: OnnxGraph, graph: Graph, inputs: dict[str, str]) -> dict[str, str]:
    """Add the live nodes of `graph`, given each input's ONNX value. Return each node's, channels-last.

    ONNX's image operators are channels-first. So every value exists in both layouts, each layer reads the
    one that it declares, and serialization drops the transposes that nothing reads.
    """
    _require_exportable(graph)
    values: dict[str, dict[str, str]] = {"first": {}, "last": {}}  # by layout, then by node
    native_layouts: dict[str, str] = {}  # by node: the layout that needs no transpose
    sequence_lengths: dict[str, str] = {}  # by token input
    outputs = {}
    for node in graph.live_nodes:
        onnx_graph.scope = node.name
        onnx_graph.input_shapes = [graph[name].shape for name in node.inputs]
        onnx_graph.output_shape = node.shape
        onnx_graph.lengths = sequence_lengths.get(node.padded_by)
        onnx_graph.memory_lengths = sequence_lengths.get(node.memory_padded_by)
        if node.inputs:
            layout: str = node.layer.onnx_channels
            if layout == "either":
                layout = native_layouts[node.inputs[0]]
            value = _export_layer(onnx_graph, node, [values[layout][name] for name in node.inputs])
        else:
            layout = "last"
            value = inputs[node.name]
        native_layouts[node.name] = layout
        if layout == "first":
            values["first"][node.name] = value
            value = onnx_graph.to_channels_last(value, node.shape)
        else:
            values["first"][node.name] = onnx_graph.to_channels_first(value, node.shape)
        values["last"][node.name] = value
        if node.tensor_spec.vocabulary:
            sequence_lengths[node.name] = _export_lengths(onnx_graph, value)
        outputs[node.name] = onnx_graph.fill_padding(value) if node.inputs and node.token_input else value
    return outputs


def _export_layer(onnx_graph: OnnxGraph, node: Node, inputs: list[str]) -> str:
    """Add the layer of `node`, given the ONNX values `inputs`, and return its output's name."""
    layer: Any = node.layer
    if layer.passthrough:
        return inputs[0]
    if not hasattr(layer, "export_onnx"):
        try:
            return layer.traced.export_onnx(onnx_graph, *inputs)
        except UserError as error:
            raise UserError(f"layer {node.name!r} ({layer.type}) cannot be exported: {error}") from error
    output = layer.export_onnx(onnx_graph, *inputs)
    if not isinstance(output, str):
        raise TypeError(f"export_onnx must return what graph.op returned, not {type(output).__name__}")
    return output


def _export_lengths(onnx_graph: OnnxGraph, tokens: str) -> str:
    """Return the int64 (N,) count of `tokens` (N, length) that are not the padding -1."""
    is_token = onnx_graph.op("Greater", onnx_graph.op("CastLike", tokens, 0), -1)
    return onnx_graph.op("ReduceSum", onnx_graph.op("CastLike", is_token, 0), [1], keepdims=0)


def _require_exportable(graph: Graph) -> None:
    """Raise UserError if a layer has no ONNX rule, or if the weights exceed a file's size limit."""
    unsupported_layers = [
        f"{node.name!r} ({node.layer.type})"
        for node in graph.live_nodes
        if not (node.layer.passthrough or node.layer.traced or hasattr(node.layer, "export_onnx"))
    ]
    if unsupported_layers:
        raise UserError(
            f"there is no ONNX rule for the layer {', '.join(unsupported_layers)}; "
            "give its class a method export_onnx(self, graph, x) that returns, say, graph.op('Relu', x)"
        )
    weight_count = sum(
        parameter.size for node in graph.live_nodes for parameter in node.layer.parameters.values()
    )
    byte_count = FLOAT32_BYTES * weight_count
    if byte_count > MAX_WEIGHT_BYTES:
        raise UserError(
            f"the weights take {byte_count:,} bytes, and one ONNX file holds at most {MAX_WEIGHT_BYTES:,}"
        )
