"""Runs a graph's layers in ONNX Runtime, without a preprocessing pipeline or a task."""

import onnxruntime

from minidl.onnx.graph import OnnxGraph
from minidl.onnx.layers import add_layers


def run_onnx_layers(graph, *inputs):
    """Return the output of the last layer of `graph`, given a batch for each of its inputs."""
    output_node = graph.live_nodes[-1]
    onnx_graph = OnnxGraph()
    values = add_layers(onnx_graph, graph, {name: name for name in graph.inputs})
    outputs = {"y": (values[output_node.name], output_node.shape)}
    contents = onnx_graph.serialize(
        {name: node.tensor_spec for name, node in graph.inputs.items()}, outputs, {}
    )
    return onnxruntime.InferenceSession(contents).run(None, dict(zip(graph.inputs, inputs, strict=True)))[0]
