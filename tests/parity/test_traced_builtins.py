"""The built-in layers and losses that are traced, against PyTorch and ONNX Runtime."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from support.layer_checks import assert_close_in_norm
from support.onnx_layers import run_onnx_layers
from support.traced_networks import build_network, list_parameters, run_inference, run_training_passes

from minidl.training.losses import LOSSES

IMAGE = (5, 7, 12)


def use_channels_first(function):
    return lambda x, *weights: function(x.movedim(-1, 1), *weights).movedim(1, -1)


LAYER_CASES = [
    ({"type": "hard_swish"}, IMAGE, F.hardswish),
    ({"type": "hard_sigmoid"}, IMAGE, F.hardsigmoid),
    ({"type": "elu"}, IMAGE, F.elu),
    ({"type": "elu", "alpha": 0.3}, (9,), lambda x: F.elu(x, 0.3)),
    ({"type": "softplus"}, IMAGE, lambda x: F.softplus(x, threshold=100)),
    ({"type": "softplus", "beta": 2}, (9,), lambda x: F.softplus(x, 2, threshold=100)),
    ({"type": "mish"}, IMAGE, F.mish),
    ({"type": "rms_norm", "eps": 1e-3}, (6, 40), lambda x, weight: F.rms_norm(x, (40,), weight, 1e-3)),
    ({"type": "l2_normalize"}, (6, 40), lambda x: F.normalize(x, dim=-1)),
    ({"type": "transpose", "axes": [-1, 0, 1]}, IMAGE, lambda x: x.permute(0, 3, 1, 2)),
    ({"type": "transpose", "axes": [1, 0]}, (50, 70), lambda x: x.mT),
    ({"type": "pixel_shuffle", "factor": 2}, IMAGE, use_channels_first(lambda x: F.pixel_shuffle(x, 2))),
    ({"type": "pixel_shuffle", "factor": 3}, (4, 5, 9), use_channels_first(lambda x: F.pixel_shuffle(x, 3))),
]
for shape, groups in [(IMAGE, 1), (IMAGE, 3), (IMAGE, 12), ((9, 64), 8), ((12,), 2)]:
    group_norm = use_channels_first(lambda x, *weights, groups=groups: F.group_norm(x, groups, *weights))
    LAYER_CASES.append(({"type": "group_norm", "groups": groups}, shape, group_norm))


def create_case(options, shape, dtype):
    """Return a network with random parameters, and a batch that includes exact zeros."""
    rng = np.random.default_rng(0)
    network = build_network([options], shape, dtype=dtype)
    for parameter in list_parameters(network):
        parameter.value[...] = rng.standard_normal(parameter.shape)
    x = 4 * rng.standard_normal((6, *shape)) * (rng.random((6, *shape)) < 0.9)
    return network, x.astype(dtype)


@pytest.mark.parametrize(("options", "shape", "reference"), LAYER_CASES)
def test_layer_matches_pytorch(options, shape, reference, variant):
    network, x = create_case(options, shape, variant)
    result = run_training_passes(network, x)
    values = [x, *(parameter.value for parameter in list_parameters(network))]
    tensors = [torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in values]
    y = reference(*tensors)
    expected_grads = torch.autograd.grad(y, tensors, torch.tensor(result.dy, dtype=torch.float64))
    tolerance = (
        1e-7 if options["type"] == "hard_sigmoid" and variant == np.float64 else None
    )  # its 1/6 is float32
    assert_close_in_norm(result.y, y.detach().numpy())
    for actual, expected in zip(result.input_grads + result.parameter_grads, expected_grads, strict=True):
        assert_close_in_norm(actual, expected.numpy(), tolerance)


@pytest.mark.parametrize(
    ("options", "shape"), [case[:2] for case in LAYER_CASES] + [({"type": "drop_path"}, IMAGE)]
)
def test_layer_matches_onnx_runtime(options, shape):
    network, x = create_case(options, shape, np.float32)
    assert_close_in_norm(run_onnx_layers(network.graph, x), run_inference(network, x))


def test_l2_normalize_matches_pytorch_at_zero():
    result = run_training_passes(build_network([{"type": "l2_normalize"}], (3,)), np.zeros((2, 3)))
    x = torch.zeros((2, 3), dtype=torch.float64, requires_grad=True)
    F.normalize(x).backward(torch.tensor(result.dy))
    assert_close_in_norm(result.input_grads[0], x.grad.numpy())


def compute_softmax_focal_loss(logits, labels):
    entropies = F.cross_entropy(logits.flatten(0, -2), labels.flatten(), ignore_index=-1, reduction="none")
    return ((1 - torch.exp(-entropies)) ** 1.5 * entropies)[labels.flatten() >= 0].mean()


def compute_sigmoid_focal_loss(logits, targets):
    probabilities = logits.sigmoid() * targets + (1 - logits.sigmoid()) * (1 - targets)
    entropies = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return ((0.25 * targets + 0.75 * (1 - targets)) * (1 - probabilities) ** 2 * entropies).mean()


def compute_all_triplets_loss(embeddings, labels):
    is_same = labels[:, None] == labels
    is_triplet = (is_same & ~torch.eye(len(labels), dtype=bool))[:, :, None] & ~is_same[:, None]
    return F.triplet_margin_loss(*(embeddings[indices] for indices in is_triplet.nonzero().T), eps=0)


def compute_hard_triplets_loss(embeddings, labels):
    is_same = labels[:, None] == labels
    distances = torch.cdist(embeddings, embeddings)
    positives = distances.masked_fill(~is_same, -1).argmax(1)
    negatives = distances.masked_fill(is_same, torch.inf).argmin(1)
    anchors = is_same.sum(1) > 1
    return F.triplet_margin_loss(
        embeddings[anchors], embeddings[positives[anchors]], embeddings[negatives[anchors]], 0.2, eps=0
    )


RNG = np.random.default_rng(0)
PROBABILITIES = RNG.dirichlet(np.ones(5), 12)
PROBABILITIES[0] = np.eye(5)[2]
IDENTITIES = np.array([0, 7, 7, 0, 900, 3, 3, 3, 7, 0, 0, 3])
LOSS_CASES = [
    ({"type": "focal", "gamma": 1.5}, (5,), RNG.integers(5, size=12), compute_softmax_focal_loss),
    ({"type": "focal", "gamma": 1.5}, (4, 3, 5), RNG.integers(-1, 5, (12, 4, 3)), compute_softmax_focal_loss),
    ({"type": "focal", "gamma": 0}, (5,), RNG.integers(5, size=12), F.cross_entropy),
    ({"type": "focal", "alpha": 0.25}, (1,), RNG.integers(2, size=(12, 1)) * 1.0, compute_sigmoid_focal_loss),
    ({"type": "focal", "alpha": 0.25, "multilabel": True}, (5,), PROBABILITIES, compute_sigmoid_focal_loss),
    (
        "kl_divergence",
        (5,),
        PROBABILITIES,
        lambda y, t: F.kl_div(y.log_softmax(-1), t, reduction="batchmean"),
    ),
    ("triplet", (5,), IDENTITIES, compute_all_triplets_loss),
    ({"type": "triplet", "mining": "hard", "margin": 0.2}, (5,), IDENTITIES, compute_hard_triplets_loss),
    ("mean", (5,), PROBABILITIES, lambda y, t: y.mean()),
    ({"type": "expression", "formula": "abs(output - targets)"}, (5,), PROBABILITIES, F.l1_loss),
]


@pytest.mark.parametrize(("options", "shape", "targets", "reference"), LOSS_CASES)
def test_loss_matches_pytorch(options, shape, targets, reference, variant):
    loss = LOSSES.create(options)
    loss.setup(shape, variant)
    output = (3 * np.random.default_rng(1).standard_normal((12, *shape))).astype(variant)
    gradient = np.full_like(output, np.nan)
    total, weight = loss.compute(output, loss.prepare_targets(targets, 12), gradient)

    tensor = torch.tensor(output, dtype=torch.float64, requires_grad=True)
    expected = reference(tensor, torch.tensor(targets))
    expected.backward()
    assert total / weight == pytest.approx(expected.item(), 1e-5 if variant == np.float32 else 1e-12)
    assert loss.compute(output, loss.prepare_targets(targets, 12), None) == pytest.approx((total, weight))
    assert_close_in_norm(gradient, tensor.grad.numpy())
