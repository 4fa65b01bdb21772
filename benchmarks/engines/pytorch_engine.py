"""The PyTorch engine: channels-last memory format, a fused optimizer and, optionally, torch.compile."""

import torch

from . import pytorch_losses, pytorch_network
from .description import Options, Step, Weights, generate_inputs, generate_targets, get_input_shape


def create_training_step(
    config: Options, weights: Weights, batch_size: int, thread_count: int, compiled: bool = False
) -> Step:
    torch.set_flush_denormal(True)  # overfitting one batch gives denormal gradients
    torch.set_num_threads(thread_count)
    memory_format = torch.channels_last_3d if len(get_input_shape(config)) == 4 else torch.channels_last
    network = pytorch_network.Network(config).load_weights(weights).to(memory_format=memory_format)
    optimizer = pytorch_network.build_optimizer(config, network, fused=True)
    criterion = pytorch_losses.get_loss_function(config)
    inputs = pytorch_network.to_torch(generate_inputs(config, batch_size))
    targets = pytorch_network.convert_targets(generate_targets(config, (batch_size, *network.output_shape)))

    def compute_loss(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        loss = criterion(network(inputs), targets)
        return loss if network.auxiliary_loss is None else loss + network.auxiliary_loss

    if compiled:
        torch.compiler.reset()  # past its recompilation limit, PyTorch silently runs in eager mode
        compute_loss = torch.compile(compute_loss, dynamic=False)

    def run_step() -> float:
        optimizer.zero_grad(set_to_none=True)
        loss = compute_loss(inputs, targets)
        loss.backward()
        optimizer.step()
        return loss.item()

    return run_step
