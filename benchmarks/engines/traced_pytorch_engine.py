"""The PyTorch engine, with the functions of traced_layers.py, which names each layer after its function."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .description import Options
from .pytorch_engine import create_training_step
from .pytorch_network import OPERATION_BUILDERS

__all__ = ["create_training_step"]


def normalize_filter_responses(x: Tensor, weight: Tensor, bias: Tensor, tau: Tensor) -> Tensor:
    return torch.maximum(x * torch.rsqrt(x.square().mean((1, 2), keepdim=True) + 1e-6) * weight + bias, tau)


def normalize_global_responses(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    norms = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)
    return weight * (x * (norms / (norms.mean(-1, keepdim=True) + 1e-6))) + bias + x


def normalize_mean_deviation(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    deviations = x - x.mean(-1, keepdim=True)
    return deviations / (deviations.abs().mean(-1, keepdim=True) + 1e-5) * weight + bias


# They take channels-last tensors, and use PyTorch's own operator where it has one.
FUNCTIONS = {
    "squared_relu": lambda x: functional.relu(x).square(),
    "softsign": functional.softsign,
    "tanh_gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "selu": functional.selu,
    "snake": lambda x, alpha: x + torch.sin(alpha * x).square() / alpha,
    "dynamic_tanh": lambda x, alpha, weight, bias: torch.tanh(alpha * x) * weight + bias,
    "scale_norm": lambda x, weight: functional.normalize(x, dim=-1, eps=1e-5) * weight,
    "l1_layer_norm": normalize_mean_deviation,
    "filter_response_norm": normalize_filter_responses,
    "global_response_norm": normalize_global_responses,
}


class Function(nn.Module):
    """One of FUNCTIONS, with a parameter for each entry of the layer's `params`."""

    def __init__(self, layer: Options, x: Tensor) -> None:
        super().__init__()
        self.function = FUNCTIONS[layer["name"].rpartition("_")[0]]
        self.parameter_names = list(layer["params"])
        for name in self.parameter_names:
            self.register_parameter(name, nn.Parameter(torch.zeros(x.shape[1])))

    def forward(self, x: Tensor) -> Tensor:
        parameters = [getattr(self, name) for name in self.parameter_names]
        return self.function(x.movedim(1, -1), *parameters).movedim(-1, 1)


OPERATION_BUILDERS["expression"] = Function
