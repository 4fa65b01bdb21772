"""Volumes, causal padding, attention's variants and `init`: gradients, padding and invalid options."""

import numpy as np
import pytest
from support.traced_networks import build_network, list_parameters, run_inference

import minidl
from minidl.config import load_config
from minidl.errors import ConfigError
from minidl.network import Graph, Network
from minidl.training.gradcheck import check_network

VOLUME = (4, 5, 6, 4)
CONV = {"type": "conv", "num_filters": 6, "filter_size": 3}
ATTENTION = {"type": "attention", "heads": 4}


@pytest.mark.parametrize(
    ("layer", "shapes"),
    [
        (CONV | {"padding": "same", "stride": [2, 1, 2], "groups": 2}, [VOLUME]),
        (CONV | {"type": "conv_transpose", "stride": 2, "padding": 1, "output_padding": [1, 0, 1]}, [VOLUME]),
        ({"type": "pool", "size": [3, 2, 2], "stride": 2, "padding": 1}, [VOLUME]),
        ({"type": "pool", "size": 2, "pool_type": "avg", "ceil_mode": True}, [VOLUME]),
        ({"type": "global_pool"}, [VOLUME]),
        ({"type": "batch_norm"}, [VOLUME]),
        (CONV | {"padding": "causal", "dilation": 2}, [(9, 4)]),
        ({"type": "bilinear_interp", "mode": "nearest", "out_size": [7, 3]}, [(3, 5, 2)]),
        (ATTENTION | {"kv_heads": 2, "rotary": True, "causal": True, "dropout": 0.3}, [(6, 16)]),
        (ATTENTION | {"kv_heads": 1, "rotary": True, "dropout": 0.3}, [(6, 16), (9, 16)]),
        (ATTENTION | {"bias": False}, [(6, 16), (3, 5)]),
        (ATTENTION | {"frozen": True}, [(6, 16), (3, 5)]),
    ],
)
def test_gradients_match_finite_differences(layer, shapes):
    assert max(minidl.check_layer(layer, *shapes).values()) < 1e-5


def make_token_layers(name, length):
    return [
        {"name": name, "type": "data", "token_conf": {"vocabulary": 5, "length": length}},
        {"name": f"{name}_vectors", "type": "embedding", "size": 8, "deviation": 1.0},
    ]


def make_two_sequence_layers(query_length, memory_length):
    return [
        *make_token_layers("memory", memory_length),
        CONV | {"name": "encoded", "padding": "causal"},
        *make_token_layers("x", query_length),
        ATTENTION | {"name": "attended", "inputs": ["x_vectors", "encoded"], "rotary": True},
        {"type": "addto", "inputs": ["attended", "x_vectors"], "act": "relu"},
        {"name": "y", "type": "global_pool"},
    ]


def test_padding_of_either_sequence_does_not_change_the_output(variant):
    padded = Network(Graph(load_config({"layers": make_two_sequence_layers(9, 12)}).layers, variant))
    exact = Network(Graph(load_config({"layers": make_two_sequence_layers(2, 3)}).layers, variant))
    expected = run_inference(exact, np.array([[1, 4, 2]]), np.array([[3, 0]]))
    memory = np.array([[1, 4, 2] + [-1] * 9, [2] * 7 + [-1] * 5])
    x = np.array([[3, 0] + [-1] * 7, [1] * 9])
    np.testing.assert_allclose(run_inference(padded, memory, x)[:1], expected, atol=1e-5)


def test_gradient_check_of_a_network_with_two_padded_inputs():
    results = list(check_network(load_config({"layers": make_two_sequence_layers(5, 8)})))
    assert "input 'encoded'" in [result.tensor for result in results]
    assert not [result for result in results if result.failure]


@pytest.mark.parametrize(
    ("layer", "shapes", "message"),
    [
        (CONV | {"filter_size": [3, 3]}, [VOLUME], r"\[depth, height, width\] for a volume, not \[3, 3\]"),
        (CONV | {"stride": [1, 1, 1]}, [(5, 5, 2)], r"\[height, width\] for an image"),
        (CONV | {"filter_size": 5}, [VOLUME], "the input's depth of 4"),
        (CONV | {"padding": "causal"}, [(5, 5, 2)], "causal needs a sequence"),
        ({"type": "pad", "padding": 1}, [VOLUME], "must be an image or a signal"),
        ({"type": "lrn", "region": "within"}, [VOLUME], "needs an image or a signal"),
        ({"type": "spp"}, [VOLUME], "must be an image or a signal"),
        (ATTENTION | {"kv_heads": 3}, [(5, 8)], r"kv_heads \(3\) must divide heads \(4\)"),
        (ATTENTION | {"rotary": True}, [(5, 12)], "even number of channels in each head, not 3"),
        (ATTENTION | {"causal": True}, [(5, 8), (5, 8)], "causal needs one input"),
        (ATTENTION, [(5, 8), (8,)], "must be a sequence"),
        (CONV | {"init": "he"}, [VOLUME], "init must be 'kaiming' or 'xavier'"),
        (CONV | {"init": {"type": "normal"}}, [VOLUME], "normal requires std"),
    ],
)
def test_invalid_options_are_rejected(layer, shapes, message):
    with pytest.raises(ConfigError, match=message):
        build_network([layer], *shapes)


def sample_weights(init, layer, shape):
    """Return the stored weight as (outputs, inputs), after asserting that the bias is 0."""
    weight, bias = list_parameters(build_network([layer | {"init": init}], shape))
    assert not bias.value.any()
    return weight.to_stored_layout().reshape(weight.stored_shape[0], -1)


@pytest.mark.parametrize(
    ("layer", "shape", "fan_in", "fan_out"),
    [
        ({"type": "fc", "size": 200}, (50,), 50, 200),
        (CONV | {"num_filters": 64, "groups": 2}, (5, 5, 40), 180, 576),
        (CONV | {"num_filters": 20}, (3, 3, 3, 30), 810, 540),
    ],
)
def test_initial_weights_have_pytorchs_distributions(layer, shape, fan_in, fan_out):
    assert sample_weights("kaiming", layer, shape).std() == pytest.approx((2 / fan_in) ** 0.5, rel=0.03)
    bound = np.abs(sample_weights("xavier", layer, shape)).max()
    assert bound == pytest.approx((6 / (fan_in + fan_out)) ** 0.5, rel=0.01)
    assert sample_weights({"type": "normal", "std": 0.02}, layer, shape).std() == pytest.approx(
        0.02, rel=0.03
    )
    assert not sample_weights("zeros", layer, shape).any()
    singular_values = np.linalg.svd(sample_weights("orthogonal", layer, shape), compute_uv=False)
    np.testing.assert_allclose(singular_values, 1)


def test_embedding_init_survives_saving(tmp_path):
    layers = make_token_layers("x", 4)
    layers[1] = {"name": "e", "type": "embedding", "size": 900, "init": {"type": "normal", "std": 3}}
    minidl.build({"layers": layers}).save(tmp_path / "model.safetensors")
    assert minidl.load(tmp_path / "model.safetensors").state_dict()["e.weight"].std() == pytest.approx(
        3, rel=0.05
    )
    layers[1]["deviation"] = 1.0
    with pytest.raises(ConfigError, match="either init or deviation"):
        minidl.build({"layers": layers})
