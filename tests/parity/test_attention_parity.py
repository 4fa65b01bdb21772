"""Cross-attention, grouped keys and rotary positions, with padding, against PyTorch and ONNX Runtime."""

import numpy as np
import pytest
import torch
from support.layer_checks import assert_close_in_norm
from support.onnx_layers import run_onnx_layers
from support.traced_networks import build_network, run_inference, run_training_passes
from torch import nn
from torch.nn import functional

from minidl.network import Graph, Network

VOCABULARY = 11


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("memory_channels", [12, 7])
def test_cross_attention_has_the_tensors_of_multihead_attention(memory_channels, bias):
    rng = np.random.default_rng(0)
    x, memory = rng.standard_normal((2, 5, 12)), rng.standard_normal((2, 9, memory_channels))
    network = build_network([{"type": "attention", "heads": 3, "bias": bias}], x.shape[1:], memory.shape[1:])
    network.expose_values()[:] = rng.standard_normal(network.grads.shape)
    module = nn.MultiheadAttention(
        12, 3, bias=bias, kdim=memory_channels, vdim=memory_channels, batch_first=True
    )
    parameters = network.graph["layer0"].parameters
    module.double().load_state_dict(
        {name: torch.tensor(p.to_stored_layout()) for name, p in parameters.items()}
    )
    result = run_training_passes(network, x, memory)
    tensors = [torch.tensor(array, requires_grad=True) for array in (x, memory)]
    y, _ = module(tensors[0], tensors[1], tensors[1])
    y.backward(torch.tensor(result.dy))
    assert_close_in_norm(result.y, y.detach().numpy())
    for gradient, tensor in zip(result.input_grads, tensors, strict=True):
        assert_close_in_norm(gradient, tensor.grad.numpy())
    for name, tensor in module.named_parameters():
        assert_close_in_norm(parameters[name].to_stored_layout(parameters[name].grad), tensor.grad.numpy())

    # Inference caches the regrouped weights, and must notice an update.
    assert_close_in_norm(run_inference(network, x, memory), result.y)
    network.expose_values()[:] *= 0.5
    assert_close_in_norm(run_inference(network, x, memory), run_training_passes(network, x, memory).y)


def rotate_as_complex_numbers(heads, base):
    """Apply rotary embeddings to `heads` (heads, length, size), whose halves are real and imaginary parts."""
    _, length, size = heads.shape
    angles = torch.arange(length)[:, None] / base ** (torch.arange(0, size, 2).double() / size)
    rotated = torch.complex(*heads.chunk(2, 2)) * torch.exp(1j * angles)
    return torch.cat([rotated.real, rotated.imag], 2)


def attend_one_sample(options, weights, x, memory):
    """Return the attention output for the unpadded `x` and `memory`, each (length, channels)."""
    head_size = x.shape[1] // options["heads"]
    sizes = [x.shape[1], *[options["kv_heads"] * head_size] * 2]
    if "a.in_proj_weight" in weights:
        matrices = weights["a.in_proj_weight"].split(sizes)
    else:
        matrices = [weights[f"a.{name}_proj_weight"] for name in "qkv"]
    q, k, v = (
        functional.linear(*arguments).unflatten(1, (-1, head_size)).transpose(0, 1)
        for arguments in zip(
            (x, memory, memory), matrices, weights["a.in_proj_bias"].split(sizes), strict=True
        )
    )
    if options["rotary"]:
        q, k = (rotate_as_complex_numbers(heads, options["rotary_base"]) for heads in (q, k))
    attended = functional.scaled_dot_product_attention(q, k, v, is_causal=options["causal"], enable_gqa=True)
    return functional.linear(
        attended.transpose(0, 1).flatten(1), weights["a.out_proj.weight"], weights["a.out_proj.bias"]
    )


@pytest.mark.parametrize("seed", range(32))
def test_random_attention_on_padded_tokens(seed):
    rng = np.random.default_rng(seed)
    dtype = np.float64 if seed % 4 < 2 else np.float32
    names = ["x", "memory"] if seed % 2 else ["x"]
    kv_heads, group_size = rng.integers(1, 4, 2).tolist()
    options = {
        "heads": kv_heads * group_size,
        "kv_heads": kv_heads,
        "rotary": bool(rng.integers(2)),
        "rotary_base": 50.0,
        "causal": len(names) == 1 and bool(rng.integers(2)),
    }
    channels = options["heads"] * int(rng.choice([2, 6, 16, 38]))
    layers = []
    tokens = {}
    for name, size in zip(names, (channels, int(rng.choice([channels, 5]))), strict=False):
        length = int(rng.choice([3, 20, 75]))
        layers += [
            {"name": name, "type": "data", "token_conf": {"vocabulary": VOCABULARY, "length": length}},
            {"name": f"{name}_vectors", "type": "embedding", "size": size},
        ]
        tokens[name] = rng.integers(VOCABULARY, size=(4, length), dtype=np.int32)
        lengths = rng.integers(1, length + 1, 4)
        lengths[names.index(name)] = 0
        tokens[name][np.arange(length) >= lengths[:, None]] = -1
    layers.append(
        {"name": "a", "type": "attention", "inputs": [f"{name}_vectors" for name in names], **options}
    )
    network = Network(Graph(layers, dtype))
    network.expose_values()[:] = rng.standard_normal(network.grads.shape) / channels**0.25
    parameters = network.graph.get_parameters()
    weights = {
        name: torch.tensor(p.to_stored_layout()).double().requires_grad_() for name, p in parameters.items()
    }

    expected = torch.zeros(4, tokens["x"].shape[1], channels).double()
    for sample in range(4):
        vectors = [
            weights[f"{name}_vectors.weight"][row[sample][row[sample] >= 0]] for name, row in tokens.items()
        ]
        expected[sample, : len(vectors[0])] = attend_one_sample(options, weights, vectors[0], vectors[-1])
    is_token = (tokens["x"] >= 0)[..., None]
    dy = rng.standard_normal(expected.shape) * is_token
    expected.backward(torch.tensor(dy))

    network.grads.fill(np.nan)
    plan = network.forward(tokens, training=True)
    length = plan.outputs["a"].shape[1]
    tolerance = 1e-4 if dtype == np.float32 else 1e-10
    assert_close_in_norm(
        plan.outputs["a"] * is_token[:, :length], expected.detach().numpy()[:, :length], tolerance
    )
    plan.output_gradients["a"][...] = dy[:, :length]
    plan.backward.replay()
    for name, parameter in parameters.items():
        assert_close_in_norm(
            parameter.to_stored_layout(parameter.grad), weights[name].grad.numpy(), tolerance
        )
    if dtype == np.float32:
        assert_close_in_norm(
            run_onnx_layers(network.graph, *tokens.values()), expected.detach().numpy(), tolerance
        )
