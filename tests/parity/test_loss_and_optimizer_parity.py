import numpy as np
import pytest
import torch
from support.assertions import assert_close
from torch.nn import functional

from minidl.training.losses import LOSSES
from minidl.training.optimizers import OPTIMIZERS

WEIGHTS = [0.2, 1.0, 3.0, 0.0, 1.5]


@pytest.mark.parametrize("shape", [(19, 5), (3, 7, 6, 5)])
@pytest.mark.parametrize(
    ("options", "oracle"),
    [
        (
            {"type": "cross_entropy", "class_weights": WEIGHTS, "label_smoothing": 0.2, "ignore_label": 1},
            lambda x, y: functional.cross_entropy(
                x.movedim(-1, 1), y, x.new_tensor(WEIGHTS), ignore_index=1, label_smoothing=0.2
            ),
        ),
        (
            {"type": "binary_cross_entropy", "positive_weight": 2.5},
            lambda x, y: functional.binary_cross_entropy_with_logits(x, y, pos_weight=x.new_tensor(2.5)),
        ),
        ({"type": "huber", "delta": 0.7}, lambda x, y: functional.huber_loss(x, y, delta=0.7)),
        ({"type": "mse"}, functional.mse_loss),
    ],
)
def test_losses_match_pytorch(variant, shape, options, oracle):
    rng = np.random.default_rng(0)
    loss = LOSSES.create(options)
    loss.setup(shape[1:], variant)
    x = 2 * rng.standard_normal(shape).astype(variant)
    gradient = np.empty(shape, variant)
    y = rng.integers(5, size=shape[:-1]) if loss.takes_labels else rng.random(shape)
    total, weight = loss.compute(x, loss.prepare_targets(y, len(x)), gradient)
    logits = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    expected = oracle(logits, torch.from_numpy(y))
    expected.backward()
    assert total / weight == pytest.approx(expected.item(), rel=1e-5)
    assert_close(gradient, logits.grad.numpy())


@pytest.mark.parametrize("clip", [{}, {"clip_norm": 2.0}, {"clip_value": 0.5}])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.01}),
        ("Adam", {}),
        ("Adam", {"betas": (0.8, 0.9), "eps": 0.1, "weight_decay": 0.1}),
        ("AdamW", {}),
        ("RMSprop", {}),
        ("RMSprop", {"alpha": 0.9, "momentum": 0.7, "weight_decay": 0.1}),
    ],
)
def test_optimizers_and_their_defaults_match_pytorch(name, options, clip):
    rng = np.random.default_rng(0)
    values = rng.standard_normal(37)
    grads = np.zeros(37)
    weights = torch.tensor(values, requires_grad=True)
    optimizer = OPTIMIZERS.create({"type": name.lower(), **options, **clip})
    optimizer.setup(values, grads, [(0, 37, 1.0)])
    reference = getattr(torch.optim, name)([weights], **options)
    for step in range(1, 30):
        grads[:] = rng.standard_normal(37) * rng.choice([0.1, 1])
        weights.grad = torch.tensor(grads)
        if "clip_norm" in clip:
            torch.nn.utils.clip_grad_norm_(weights, clip["clip_norm"])
        if "clip_value" in clip:
            torch.nn.utils.clip_grad_value_(weights, clip["clip_value"])
        optimizer.update_weights(step, optimizer.lr)
        reference.step()
    assert_close(values, weights.detach().numpy())
