"""Random traced functions against PyTorch's autograd and against ONNX Runtime."""

import numpy as np
import pytest
import torch
from support.onnx_layers import run_onnx_layers
from support.random_functions import SAMPLE_SHAPES, apply_random_function, supply_weights
from support.traced_networks import build_network, list_parameters, run_inference, run_training_passes

import minidl
from minidl import kernels


class TorchAsNumpy:
    """PyTorch, with NumPy's meaning for the names whose meanings differ."""

    def __getattr__(self, name):
        return getattr(torch, name)

    def transpose(self, x, axes):
        return x.permute(axes)

    def var(self, x, axis, keepdims):
        return torch.var(x, axis, correction=0, keepdim=keepdims)


def create_case(seed, dtype, first_axis):
    rng = np.random.default_rng(seed)
    shape = SAMPLE_SHAPES[seed % len(SAMPLE_SHAPES)]
    layer = {"type": "random_function", "seed": seed, "first_axis": first_axis}
    x = rng.standard_normal((rng.choice([1, 2, 5, 16]), *shape)).astype(dtype)
    return build_network([layer], shape, dtype=dtype), x


@pytest.mark.parametrize("seed", range(200))
def test_random_function_matches_pytorch(seed):
    first_axis = 0 if seed % 7 == 0 else 1
    network, x = create_case(seed, np.float64, first_axis)
    with kernels.override_settings(threads=1 + seed % 3):
        result = run_training_passes(network, x)

    values = [x, *(parameter.value for parameter in list_parameters(network))]
    tensors = [torch.tensor(value, requires_grad=True) for value in values]
    y = apply_random_function(seed, TorchAsNumpy(), tensors[0], supply_weights(tensors[1:]), first_axis)
    expected_grads = torch.autograd.grad(y, tensors, torch.tensor(result.dy))
    np.testing.assert_allclose(result.y, y.detach(), rtol=1e-9, atol=1e-11)
    for actual, expected in zip(result.input_grads + result.parameter_grads, expected_grads, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("seed", range(1000, 1080))
def test_random_function_matches_onnx_runtime(seed):
    network, x = create_case(seed, np.float32, 0 if seed % 7 == 0 else 1)
    np.testing.assert_allclose(run_onnx_layers(network.graph, x), run_inference(network, x), 1e-3, 1e-4)


class MaskedMean(minidl.Layer):
    padded_places = "ignored"

    def forward(self, x):
        is_token = (
            np.arange(x.shape[1])[:, None] < self.lengths[:, None, None] if self.lengths is not None else 1
        )
        return x - (x * is_token).sum(1, keepdims=True) / np.sum(is_token * np.ones_like(x), 1, keepdims=True)


minidl.register_layer("masked_mean")(MaskedMean)


@pytest.mark.parametrize(
    "layer", [{"type": "masked_mean"}, {"type": "expression", "formula": "x / abs(x)"}, {"type": "rms_norm"}]
)
def test_padded_sequences_match_onnx_runtime(layer):
    layers = [
        {"type": "data", "token_conf": {"vocabulary": 9, "length": 8}},
        {"type": "embedding", "size": 6},
        {"type": "conv", "num_filters": 6, "filter_size": 3, "padding": 1, "bias": False},
        layer,
        {"type": "attention", "heads": 2},
        {"type": "global_pool"},
    ]
    model = minidl.build({"layers": layers})
    tokens = np.where(np.arange(8) < np.array([[8], [3], [1]]), np.arange(8), -1).astype(np.int32)
    expected = model.forward(tokens)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(run_onnx_layers(model.graph, tokens), expected, 1e-4, 1e-5)


@pytest.mark.parametrize("formula", ["x + flip(cumsum(x, 0), 0)", "x * x.shape[0] ** 2"])
def test_a_dependence_on_the_batch_size_is_not_exported(formula):
    network = build_network([{"type": "expression", "formula": formula}], (4,), dtype=np.float32)
    with pytest.raises(minidl.UserError, match=r"'layer0'.*batch size"):
        run_onnx_layers(network.graph, np.ones((2, 4), np.float32))
