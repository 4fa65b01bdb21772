"""lstm and gru in whole networks: padding, fusion with an embedding, freezing and invalid configs."""

import numpy as np
import pytest
from support.sequence_networks import make_padded_tokens, run_training_pass

import minidl
from minidl.config import load_config
from minidl.network import Graph, Network

TEXT = [
    {"name": "text", "type": "data", "token_conf": {"vocabulary": 5, "length": 9}},
    {"name": "vectors", "type": "embedding", "size": 6, "deviation": 1.0},
]
LAYER_VARIANTS = [
    pytest.param(
        {"type": layer_type, "size": 7, "bidirectional": bidirectional, "output": output},
        id=f"{layer_type}-{bidirectional}-{output}",
    )
    for layer_type in ("lstm", "gru")
    for bidirectional in (False, True)
    for output in ("all", "last")
]


def build_network(layers, dtype=np.float64, fuse=True):
    return Network(Graph(load_config({"layers": layers}).layers, dtype), fuse=fuse)


@pytest.mark.parametrize("layer", LAYER_VARIANTS)
@pytest.mark.parametrize("frozen_index", [None, 1, 2])
def test_fused_padded_batch_matches_single_samples(layer, frozen_index):
    layers = [options | {"frozen": index == frozen_index} for index, options in enumerate([*TEXT, layer])]
    fused = build_network(layers)
    unfused = build_network(layers, fuse=False)
    assert len(fused.get_subgraph().create_stages()) == (2 if frozen_index == 2 else 1)
    lengths = [4, 9, 1, 0, 6]
    tokens = make_padded_tokens(lengths, 9, vocabulary_size=5)
    outputs = run_training_pass(fused, tokens, np.sin)
    residual = fused.grads.copy()
    for row, output, length in zip(tokens, outputs, lengths, strict=True):
        for network in fused, unfused:  # one short sample has too few tokens to project the table
            (expected,) = run_training_pass(network, row[None], np.sin)
            np.testing.assert_allclose(output[: len(expected)], expected, atol=1e-12)
            residual -= network.grads / 2
        assert layer["output"] == "last" or not output[length:].any()
    assert abs(residual).max() < 1e-12


def test_inference_uses_updated_weights():
    layers = [*TEXT, {"type": "lstm", "size": 3}]
    tokens = {"text": make_padded_tokens([9, 9, 9], 9, vocabulary_size=5)}
    networks = build_network(layers), build_network(layers, fuse=False)
    for factor in 1, -2:
        for network in networks:
            network.values *= factor
            network.invalidate_packed_weights()
        fused, unfused = (next(iter(network.forward(tokens, False).outputs.values())) for network in networks)
        np.testing.assert_allclose(fused, unfused, atol=1e-12)


def test_tensors_have_pytorch_names_shapes_and_initialization():
    layer = {"name": "r", "type": "gru", "size": 25, "bidirectional": True}
    stored = {
        name: value.to_stored_layout()
        for name, value in build_network([*TEXT, layer]).graph.get_parameters().items()
    }
    shapes = {"weight_ih": (75, 6), "weight_hh": (75, 25), "bias_ih": (75,), "bias_hh": (75,)}
    del stored["vectors.weight"]
    assert {name: array.shape for name, array in stored.items()} == {
        f"r.{name}_l0{suffix}": shape for name, shape in shapes.items() for suffix in ("", "_reverse")
    }
    assert all(0.18 < abs(array).max() <= 0.2 for array in stored.values())


def test_memory_estimate_includes_all_positions_for_a_final_state():
    layer = {"name": "r", "type": "lstm", "size": 16, "output": "last"}
    graph = build_network([*TEXT, layer], np.float32).graph
    assert graph.estimate_memory(101)["r"] - graph.estimate_memory(1)["r"] == 100 * 4 * (16 + 9 * 6 * 16)


def test_flat_input_is_rejected():
    with pytest.raises(minidl.UserError, match=r"'r' \(lstm\): the input must be a sequence"):
        build_network([{"type": "data", "size": 4}, {"name": "r", "type": "lstm", "size": 2}])
