"""A PyTorch reference implementation of a config, for parity tests."""

import numpy as np
import torch

from benchmarks.engines import pytorch_losses, pytorch_network
from benchmarks.engines.description import generate_inputs, generate_targets
from benchmarks.engines.pytorch_network import to_numpy, to_torch


class TorchReference:
    def __init__(self, config, weights, dtype=torch.float64):
        self.dtype = dtype
        self.network = pytorch_network.Network(config).to(dtype).load_weights(weights)
        self.optimizer = pytorch_network.build_optimizer(config, self.network)
        self.criterion = pytorch_losses.get_loss_function(config)

    def to_tensor(self, x):
        return to_torch(x) if x.dtype.kind == "i" else to_torch(x).to(self.dtype).contiguous()

    def run_network(self, x):
        self.network.set_token_mask(
            torch.from_numpy(x >= 0) if x.dtype.kind == "i" and (x < 0).any() else None
        )
        return self.network(self.to_tensor(x))

    def train_batch(self, x, y):
        self.optimizer.zero_grad()
        self.network.train()
        loss = self.criterion(
            self.run_network(x), torch.from_numpy(y) if y.dtype.kind == "i" else self.to_tensor(y)
        )
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def forward(self, x):
        self.network.eval()
        return to_numpy(self.run_network(x))

    def state_dict(self):
        return {name: tensor.numpy().copy() for name, tensor in self.network.get_named_tensors().items()}


def make_batch(config, model, size, seed):
    output_shape = (size, *model.graph.live_nodes[-1].shape)
    return generate_inputs(config, size, seed), generate_targets(config, output_shape, seed + 100)


def relative_error(actual, expected, floor=1e-30):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), floor)


def flatten_update(state, initial_state):
    """Return the difference between two state dicts as one vector."""
    return np.concatenate(
        [(state[name].astype(np.float64) - initial_state[name]).ravel() for name in initial_state]
    )
