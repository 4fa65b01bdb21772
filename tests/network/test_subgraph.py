"""Networks with several inputs and outputs, and passes over a part of the graph."""

import numpy as np
import pytest

from minidl.config import load_config
from minidl.network import Graph, Network

LAYERS = [
    {"name": "image", "type": "data", "image_conf": {"channels": 2, "img_size": 4}},
    {"name": "conv", "type": "conv", "num_filters": 3, "filter_size": 1, "act": "relu"},
    {"name": "pooled", "type": "global_pool", "pool_type": "max"},
    {"name": "features", "type": "data", "size": 4},
    {"name": "merged", "type": "concat", "inputs": ["pooled", "features"]},
    {"name": "hidden", "type": "fc", "size": 5},
    {"name": "norm", "type": "batch_norm", "act": "relu"},
    {"name": "histogram", "type": "histogram"},
    {"name": "category", "type": "fc", "size": 3, "act": "softmax"},
    {"name": "price", "type": "fc", "size": 1, "inputs": ["merged"]},
]


def make_graph(outputs=("category", "price")):
    return Graph(load_config({"layers": LAYERS}).layers, np.float64, outputs=outputs)


def make_inputs(graph):
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal((4, *node.shape)) for name, node in graph.inputs.items()}


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize(
    "outputs",
    [("category", "price"), ("conv", "hidden", "price"), ("norm", "histogram", "category", "features")],
)
def test_gradient_includes_every_output(outputs, fuse):
    graph = make_graph(outputs)
    network = Network(graph, fuse=fuse)
    inputs = make_inputs(graph)
    rng = np.random.default_rng(1)
    plan = network.forward(inputs, training=True)
    output_gradients = {name: rng.standard_normal(output.shape) for name, output in plan.outputs.items()}
    for name in outputs:
        plan.output_gradients[name][...] = output_gradients[name]
    plan.backward.replay()
    direction = rng.standard_normal(network.values.shape)
    initial_values = network.values.copy()

    def compute_loss(step):
        network.values[:] = initial_values + step * direction
        values = network.forward(inputs, training=True).outputs
        return sum(np.vdot(values[name], output_gradients[name]) for name in outputs)

    numerical = (compute_loss(1e-6) - compute_loss(-1e-6)) / 2e-6
    assert np.vdot(network.grads, direction) == pytest.approx(numerical, rel=1e-5)


def test_hidden_layer_needs_only_its_own_inputs():
    graph = make_graph()
    images = make_inputs(graph)["image"]
    parameters = graph.get_parameters()
    expected = images @ parameters["conv.weight"].value[0, 0] + parameters["conv.bias"].value
    plan = Network(graph).forward(
        {"image": images}, False, {"a": graph["conv"], "b": graph.nodes_by_layer["pooled"]}
    )
    np.testing.assert_allclose(plan.outputs["a"], expected)
    np.testing.assert_allclose(plan.outputs["b"], expected.clip(0).max((1, 2)))


def test_cached_node_replaces_its_ancestors():
    graph = make_graph()
    network = Network(graph)
    inputs = make_inputs(graph)
    expected = network.forward(inputs, training=False).outputs["price"].copy()
    prefix = network.get_subgraph({"pooled": graph["pooled"]})
    remainder = network.get_subgraph(cached_nodes=[graph["pooled"]])
    assert list(prefix.inputs) == ["image"]
    assert list(remainder.inputs) == ["pooled", "features"]
    pooled = network.forward(inputs, False, subgraph=prefix).outputs["pooled"].copy()
    plan = network.forward({"pooled": pooled, "features": inputs["features"]}, False, subgraph=remainder)
    np.testing.assert_allclose(plan.outputs["price"], expected)


def test_loss_reads_the_logits_before_its_link_function():
    graph = make_graph()
    assert graph.get_logit_node("category", "softmax").name == "category"
    assert graph.get_logit_node("category", None).name == "category.softmax"


def test_layers_of_a_second_output_are_not_unused():
    assert not make_graph().describe_unused_layers()
    assert len(make_graph(outputs=()).describe_unused_layers()) == 3
