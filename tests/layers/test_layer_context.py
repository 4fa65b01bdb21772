"""Plans share their layers, and each plan has its own context for them."""

import numpy as np

import minidl
from minidl.config import load_config
from minidl.network import Network, build_graph


@minidl.register_layer("context_probe")
class ContextProbe(minidl.Layer):
    padded_places = "ignored"

    def setup(self, shape):
        self.gain = self.param("gain", 1, init=1.0)
        self.context = "a plugin's own attribute"
        self.calls = []
        return shape

    def forward(self, x):
        lengths = None if self.lengths is None else self.lengths.tolist()
        self.calls.append((self.training, self.needs_grad, lengths))
        self.saved = len(x)
        return x

    def backward(self, dy, x):
        self.calls.append((self.training, self.needs_grad, self.saved))
        return dy


def build_network():
    layers = [
        {"name": "text", "type": "data", "token_conf": {"vocabulary": 3, "length": 4}},
        {"name": "vectors", "type": "embedding", "size": 2},
        {"name": "probe", "type": "context_probe"},
    ]
    return Network(build_graph(load_config({"layers": layers})))


def test_interleaved_plans_keep_their_own_state():
    network = build_network()
    tokens = np.array([[1, 2, -1, -1], [1, -1, -1, -1]])
    training_plan = network.forward({"text": tokens}, training=True)
    network.forward({"text": tokens[1:], "vectors": np.zeros((1, 4, 2))}, training=False)
    training_plan.backward.replay()
    network.forward({"text": tokens}, training=True)
    assert network.graph["probe"].layer.calls == [
        (True, (True,), [2, 1]),
        (False, (False,), [1]),
        (True, (True,), 2),
        (True, (True,), [2, 1]),
    ]


def test_a_pass_leaves_no_state_on_the_layers():
    network = build_network()
    network.forward({"text": np.array([[1, 2, -1, -1]])}, training=True)
    for node in network.graph.nodes:
        layer = node.layer
        assert (layer.training, layer.needs_grad, layer.lengths, layer.saved) == (False, (), None, None)
    assert network.graph["probe"].layer.context == "a plugin's own attribute"
