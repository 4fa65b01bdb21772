import numpy as np
import pytest
import torch
from support.beside_torch import flatten_update, relative_error

import minidl
from benchmarks.engines import pytorch_losses, pytorch_network
from benchmarks.engines.description import generate_inputs, generate_targets
from minidl.config import load_config
from minidl.training.losses import LOSSES
from minidl.training.model import Model


def test_soft_labels_match_with_weights_and_smoothing():
    rng = np.random.default_rng(0)
    logits = torch.tensor(rng.standard_normal((6, 3)), requires_grad=True)
    targets = rng.dirichlet(np.ones(3), 6)
    weights = [1, 2, 0.5]
    expected = torch.nn.functional.cross_entropy(
        logits, torch.tensor(targets), torch.tensor(weights, dtype=torch.float64), label_smoothing=0.1
    )
    expected.backward()
    loss = LOSSES.create({"type": "cross_entropy", "class_weights": weights, "label_smoothing": 0.1})
    loss.setup((3,), np.float64)
    gradient = np.empty((6, 3))
    total, weight = loss.compute(logits.detach().numpy(), loss.prepare_targets(targets, 6), gradient)
    assert total / weight == pytest.approx(expected.item())
    np.testing.assert_allclose(gradient, logits.grad.numpy())


@pytest.mark.parametrize(
    "name", ["convnext", "mobilenet_v3", "mlp_mixer", "unet_group_norm", "vae", "triplet"]
)
def test_shipped_architecture_takes_the_same_step(name):
    config = load_config(name, ["optimizer={type: sgd, lr: 0.1}"])
    for layer in config.layers:  # the two would draw different random numbers
        if "rate" in layer:
            layer["rate"] = 0
        if layer["type"] == "gaussian_sample":
            layer.update(type="expression", formula="x1 + exp(0.5 * x2)")
    model = Model(config, dtype=np.float64)
    (output_name,) = model.pipeline.tasks
    options = config.to_dict() | {"loss": config.outputs[output_name].loss if config.outputs else config.loss}
    x = generate_inputs(options, 4).astype(np.float64)
    y = generate_targets(options, (4, *model.graph.outputs[output_name].shape))
    y = y % 2 if y.dtype.kind == "i" else y.astype(np.float64)
    initial_weights = model.state_dict()
    network = pytorch_network.Network(options).double().load_weights(initial_weights)
    outputs = network(pytorch_network.to_torch(x))
    loss = pytorch_losses.get_loss_function(options)(outputs, pytorch_network.convert_targets(y))
    if network.auxiliary_loss is not None:
        loss = loss + network.auxiliary_loss
    loss.backward()
    pytorch_network.build_optimizer(options, network).step()
    assert model.train_batch(x, y) == pytest.approx(loss.item(), rel=1e-6)
    expected = {key: tensor.numpy() for key, tensor in network.get_named_tensors().items()}
    updates = [flatten_update(weights, initial_weights) for weights in (model.state_dict(), expected)]
    assert relative_error(*updates) < 1e-5


@pytest.mark.parametrize(
    "name", ["convnext", "mobilenet_v3", "mlp_mixer", "unet_group_norm", "vae", "triplet"]
)
def test_shipped_architecture_exports_its_task_output(name, tmp_path):
    result = minidl.export_onnx(minidl.build(name), tmp_path / "model.onnx")
    assert len(result.outputs) == 1
