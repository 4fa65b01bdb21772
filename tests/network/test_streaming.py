"""A stream gives the same outputs as a forward pass over the whole sequence."""

import math

import numpy as np
import pytest

import minidl
from minidl.config import load_config
from minidl.network import Graph, Network

LENGTH = 7
TEXT = [
    {"name": "x", "type": "data", "token_conf": {"vocabulary": 4, "length": LENGTH}},
    {"name": "embedded", "type": "embedding", "size": 6, "deviation": 1.0},
]
SIGNAL = [
    {"name": "x", "type": "data", "signal_conf": {"channels": 3, "length": LENGTH}},
    {"name": "embedded", "type": "fc", "size": 6, "flatten": False},
]
BODIES = {
    "lstm": [{"type": "lstm", "size": 5}, {"type": "dropout"}, {"type": "lstm", "size": 19}],
    "transformer": [
        {"name": "positioned", "type": "position", "deviation": 1.0},
        {"name": "a", "type": "attention", "heads": 2, "causal": True, "dropout": 0.5},
        {"type": "addto", "inputs": ["a", "positioned"]},
        {"type": "scale", "init": 0.7},
        {"type": "attention", "heads": 3, "causal": True},
    ],
    "llama": [
        {"type": "fc", "size": 24, "flatten": False},
        {"type": "attention", "heads": 4, "kv_heads": 2, "rotary": True, "bias": False, "causal": True},
        {"type": "rms_norm"},
        {"type": "attention", "heads": 2, "kv_heads": 1, "rotary": True, "causal": True},
    ],
    "wavenet": [
        {"type": "conv", "num_filters": 4, "filter_size": 3, "padding": "causal", "act": "relu"},
        {"type": "conv", "num_filters": 4, "filter_size": 2, "padding": "causal", "dilation": 2, "groups": 4},
        {"type": "conv", "num_filters": 5, "filter_size": 1, "padding": "causal"},
    ],
    "residual": [
        {"name": "a", "type": "gru", "size": 6, "act": "gelu"},
        {"name": "b", "type": "addto", "inputs": ["a", "embedded"]},
        {"type": "concat", "inputs": ["b", "embedded"]},
        {"type": "layer_norm"},
        {"type": "slice", "start": 2},
    ],
}


def build_network(layers, dtype=np.float64):
    head = {"name": "y", "type": "fc", "size": 3, "flatten": False}
    return Network(Graph(load_config({"layers": [*layers, head]}).layers, dtype))


def make_inputs(input_layers, samples):
    rng = np.random.default_rng(samples)
    return (
        rng.integers(4, size=(samples, LENGTH))
        if input_layers is TEXT
        else rng.normal(size=(samples, LENGTH, 3))
    )


def forward_sequence(network, x):
    return network.forward({"x": x}, training=False).outputs["y"].copy()


@pytest.mark.parametrize("input_layers", [TEXT, SIGNAL], ids=["text", "signal"])
@pytest.mark.parametrize("body", BODIES)
def test_streamed_output_matches_the_full_sequence(variant, input_layers, body):
    network = build_network(input_layers + BODIES[body], variant)
    for samples in 1, 9:
        x = make_inputs(input_layers, samples)
        stream = network.stream(samples)
        for _ in range(2):
            for position in range(LENGTH):  # the passes in between must not affect its state
                actual = stream({"x": x[:, position]})["y"]
                np.testing.assert_allclose(actual, forward_sequence(network, x)[:, position], atol=1e-5)
            assert stream.position == LENGTH
            stream.restart()
            network.values *= 0.9
            network.invalidate_packed_weights()


def test_final_state_covers_the_positions_so_far_without_a_limit():
    network = build_network([*TEXT, {"type": "gru", "size": 4, "output": "last"}])
    x = make_inputs(TEXT, 2)
    stream = network.stream(2)
    for position in range(LENGTH):
        np.testing.assert_allclose(
            stream({"x": x[:, position]})["y"], forward_sequence(network, x[:, : position + 1])
        )
    assert stream.limit == math.inf
    assert np.isfinite(stream({"x": x[:, 0]})["y"]).all()


@pytest.mark.parametrize(
    "layer",
    [
        {"type": "lstm", "size": 2, "bidirectional": True},
        {"type": "conv", "num_filters": 2, "filter_size": 3, "padding": 1},
        {"type": "global_pool"},
        {"type": "attention", "heads": 1},
        {"type": "fc", "size": 2},
        {"type": "slice", "axis": 0, "stop": 1},
    ],
)
def test_layer_that_cannot_stream_is_named(layer):
    with pytest.raises(
        minidl.UserError, match=r"layer 'wide' .* cannot process a sequence one position at a time"
    ):
        build_network([*SIGNAL, {"name": "wide", **layer}]).stream()


@pytest.mark.parametrize(
    ("tokens", "message"),
    [([4], "from 0 to 3"), ([-1], "padding token -1"), ([[1]], r"shape \(1,\), not \(1, 1\)")],
)
def test_invalid_token_is_rejected_without_advancing(tokens, message):
    stream = build_network(TEXT + BODIES["lstm"]).stream()
    with pytest.raises(minidl.UserError, match=message):
        stream({"x": tokens})
    assert stream.position == 0


def test_transformer_stream_stops_at_its_maximum_length():
    stream = build_network(TEXT + BODIES["transformer"]).stream()
    for _ in range(LENGTH):
        stream({"x": [1]})
    with pytest.raises(minidl.UserError, match=f"maximum sequence length {LENGTH}"):
        stream({"x": [1]})
