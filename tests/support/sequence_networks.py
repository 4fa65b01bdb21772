"""Small networks over padded token sequences."""

import numpy as np

from minidl.config import load_config
from minidl.network import Network, build_graph

VOCABULARY_SIZE = 11
LENGTHS = [5, 1, 9, 3]
POSITIONWISE_FC = {"type": "fc", "size": 7, "flatten": False}
BODIES = {
    "dense": [{**POSITIONWISE_FC, "act": "gelu"}, {"type": "layer_norm"}, {"type": "prelu"}],
    "residual": [
        {"name": "branch", **POSITIONWISE_FC, "size": 6},
        {"type": "addto", "inputs": ["branch", "embedded"], "act": "relu"},
    ],
    "conv": [{"type": "conv", "num_filters": 5, "filter_size": 3, "padding": 1, "act": "relu"}] * 2,
    "depthwise": [{"type": "conv", "num_filters": 6, "groups": 6, "filter_size": 4, "padding": "same"}],
    "channels": [
        {"name": "branch", "type": "slice", "start": 1, "stop": 5},
        {"type": "concat", "inputs": ["branch", "embedded"]},
        {"type": "maxout", "groups": 2, "act": "softmax"},
    ],
    "gate": [{"name": "gate", "type": "global_pool"}, {"type": "multiply", "inputs": ["gate", "embedded"]}],
    "attention": [{"type": "attention", "heads": 2}, {"type": "scale", "init": 0.7}],
    "causal": [{"type": "attention", "heads": 3, "causal": True}],
    "recurrent": [{"type": layer_type, "size": 4, "bidirectional": True} for layer_type in ("lstm", "gru")],
    "lrn": [{"type": "lrn", "size": 3, "alpha": 1.0, "region": region} for region in ("across", "within")],
}
HEADS = {
    "mean": {"type": "global_pool"},
    "max": {"type": "global_pool", "pool_type": "max"},
    "first": {"type": "slice", "axis": 0, "stop": 1},
    "flat": {"type": "fc", "size": 2},
}


def make_sequence_config(layers, length=30, **sections):
    """Return a Config with `layers` after the token input `text` and its embedding `embedded`."""
    input_layers = [
        {"name": "text", "type": "data", "token_conf": {"vocabulary": VOCABULARY_SIZE, "length": length}},
        {"type": "embedding", "size": 6, "deviation": 1.0},
        {"name": "embedded", "type": "position", "deviation": 1.0},
    ]
    return load_config({"layers": input_layers + layers, **sections})


def build_sequence_network(layers, length=30, dtype=np.float64, fuse=True):
    return Network(build_graph(make_sequence_config(layers, length), dtype), fuse=fuse)


def make_padded_tokens(lengths, padded_length=30, vocabulary_size=VOCABULARY_SIZE):
    """Return random tokens (len(lengths), padded_length), padded with -1 after each of `lengths`."""
    tokens = np.random.default_rng(0).integers(vocabulary_size, size=(len(lengths), padded_length))
    return np.where(np.arange(padded_length) < np.array(lengths)[:, None], tokens, -1)


def run_training_pass(network, tokens, compute_output_gradient):
    """Run both passes of a network with one output, and return a copy of that output."""
    plan = network.forward({"text": tokens}, training=True)
    (output,) = plan.outputs.values()
    (output_gradient,) = plan.output_gradients.values()
    output = output.copy()
    output_gradient[...] = compute_output_gradient(output)
    plan.backward.replay()
    return output
