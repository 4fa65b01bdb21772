"""Layers on volumes, causal convolution and nearest interpolation, against PyTorch and ONNX Runtime."""

import numpy as np
import pytest
import torch
from support.layer_checks import assert_close_in_norm
from support.onnx_layers import run_onnx_layers
from support.traced_networks import build_network, run_inference, run_training_passes
from torch import nn
from torch.nn import functional


def assert_matches_module(layers, module, shape, dtype=np.float64):
    """Compare both passes and the ONNX graph of `layers` with `module`, whose weights they are given to."""
    x = np.random.default_rng(0).standard_normal((3, *shape)).astype(dtype)
    network = build_network(layers, shape, dtype=dtype)
    parameters = [parameter for parameter in network.graph.get_parameters().values() if parameter.learned]
    module = module.double()
    for parameter, tensor in zip(parameters, module.parameters(), strict=True):
        assert parameter.stored_shape == tensor.shape
        tensor.data = torch.from_numpy(parameter.to_stored_layout()).double()
    result = run_training_passes(network, x)
    tensor_x = torch.from_numpy(x).double().requires_grad_()
    y = module(tensor_x.movedim(-1, 1)).movedim(1, -1)
    y.backward(torch.from_numpy(result.dy).double())
    tolerance = 1e-4 if dtype == np.float32 else 1e-10
    assert_close_in_norm(result.y, y.detach().numpy(), tolerance)
    assert_close_in_norm(result.input_grads[0], tensor_x.grad.numpy(), tolerance)
    for parameter, tensor in zip(parameters, module.parameters(), strict=True):
        assert_close_in_norm(parameter.to_stored_layout(parameter.grad), tensor.grad.numpy(), tolerance)

    expected = module.eval()(tensor_x.movedim(-1, 1)).movedim(1, -1).detach().numpy()
    assert_close_in_norm(run_inference(network, x), expected, tolerance)
    if dtype == np.float32:
        assert_close_in_norm(run_onnx_layers(network.graph, x), expected, tolerance)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", range(24))
def test_random_volume_convolution(seed, dtype):
    rng = np.random.default_rng(seed)
    size, stride, dilation, padding = (
        rng.integers(low, high, 3).tolist() for low, high in ((1, 4), (1, 3), (1, 3), (0, 3))
    )
    groups = int(rng.choice([1, 1, 2, 5]))
    channels, filters = (groups * rng.choice([1, 1, 3, 16], 2)).tolist()
    options = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    layer_type, module_class = "conv", nn.Conv3d
    if seed % 3 == 0:
        layer_type, module_class = "conv_transpose", nn.ConvTranspose3d
        options["output_padding"] = rng.integers(stride).tolist()
    layer = {"type": layer_type, "num_filters": filters, "filter_size": size, **options}
    assert_matches_module(
        [layer], module_class(channels, filters, size, **options), (6, 9, 7, channels), dtype
    )


@pytest.mark.parametrize("pool_type", ["max", "avg"])
@pytest.mark.parametrize("seed", range(10))
def test_random_volume_pooling(seed, pool_type):
    rng = np.random.default_rng(seed)
    size = rng.integers(1, 4, 3)
    options = {
        "stride": rng.integers(1, 4, 3).tolist(),
        "padding": rng.integers(size // 2 + 1).tolist(),
        "ceil_mode": seed % 2 == 0,
    }
    module = nn.MaxPool3d(size.tolist(), **options)
    if pool_type == "avg":
        module = nn.AvgPool3d(size.tolist(), count_include_pad=False, **options)
    layer = {"type": "pool", "pool_type": pool_type, "size": size.tolist(), **options}
    assert_matches_module([layer], module, (6, 5, 8, int(rng.choice([1, 19]))), np.float32)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fused_volume_network(dtype):
    layers = [
        {"type": "conv", "num_filters": 16, "filter_size": 3, "padding": "same", "bias": False},
        {"type": "batch_norm", "act": "relu"},
        {"type": "conv", "num_filters": 16, "filter_size": [2, 3, 3], "padding": "same", "act": "relu"},
        {"type": "pool", "size": 2},
        {"type": "batch_norm", "act": "relu"},
        {"type": "pool", "size": [2, 1, 1], "pool_type": "avg"},
        {"type": "global_pool", "pool_type": "max"},
    ]
    module = nn.Sequential(
        *(nn.Conv3d(2, 16, 3, padding=1, bias=False), nn.BatchNorm3d(16), nn.ReLU()),
        nn.ZeroPad3d((1, 1, 1, 1, 0, 1)),
        *(nn.Conv3d(16, 16, (2, 3, 3)), nn.ReLU(), nn.MaxPool3d(2), nn.BatchNorm3d(16), nn.ReLU()),
        *(nn.AvgPool3d((2, 1, 1)), nn.AdaptiveMaxPool3d(1), nn.Flatten()),
    )
    assert_matches_module(layers, module, (8, 12, 10, 2), dtype)


def test_dense_layer_flattens_a_volume_as_pytorch_does():
    module = nn.Sequential(nn.Flatten(), nn.Linear(120, 4), nn.Linear(4, 48), nn.Unflatten(1, (2, 3, 2, 4)))
    image_conf = {"channels": 2, "img_size_z": 3, "img_size_y": 2}
    layers = [
        {"type": "fc", "size": 4},
        {"type": "fc", "size": 48},
        {"type": "frame", "image_conf": image_conf},
    ]
    assert_matches_module(layers, module, (2, 3, 4, 5), np.float32)


@pytest.mark.parametrize(
    ("size", "stride", "dilation", "groups"),
    [(1, 1, 1, 1), (3, 1, 1, 1), (2, 1, 8, 1), (4, 3, 2, 2), (5, 1, 1, 32)],
)
def test_causal_convolution(size, stride, dilation, groups):
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    layer = {"type": "conv", "num_filters": 32, "filter_size": size, "padding": "causal", **options}
    module = nn.Sequential(nn.ZeroPad1d(((size - 1) * dilation, 0)), nn.Conv1d(32, 32, size, **options))
    assert_matches_module([layer], module, (50, 32), np.float32)


@pytest.mark.parametrize("channels", [1, 19])
@pytest.mark.parametrize("out_size", [(12, 42), (6, 14), (9, 46), (2, 5), (74, 3)])
def test_nearest_interpolation(out_size, channels):
    layer = {"type": "bilinear_interp", "mode": "nearest", "out_size": list(out_size)}
    module = Function(lambda x: functional.interpolate(x.float().contiguous(), out_size).double())
    assert_matches_module([layer], module, (6, 14, channels), np.float32)
