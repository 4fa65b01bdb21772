"""Losses that define only `forward`."""

import numpy as np
import pytest
from support.layer_checks import assert_close_in_norm

import minidl
from minidl.config import Registry
from minidl.errors import ConfigError
from minidl.training.losses import LOSSES


class TracedCrossEntropy(minidl.Loss):
    takes_labels = True
    link = "softmax"

    def forward(self, output, targets):
        return np.log(np.exp(output).sum(-1)) - np.take_along_axis(output, targets[..., None], -1)[..., 0]


@minidl.register_loss("sorted_error")
class SortedError(minidl.Loss):
    def forward(self, output, targets):
        return np.sort(output) - targets


def compute_loss(loss, output, targets):
    loss.setup(output.shape[1:], output.dtype)
    gradient = np.full_like(output, np.nan)
    total, weight = loss.compute(output, loss.prepare_targets(targets, len(output)), gradient)
    return total, weight, gradient


@pytest.mark.parametrize(("shape", "lowest_label"), [((9, 4), 0), ((9, 6, 4), -1), ((2, 3, 5, 4), -1)])
def test_traced_cross_entropy_matches_the_kernel(shape, lowest_label, variant):
    rng = np.random.default_rng(0)
    output = rng.standard_normal(shape).astype(variant)
    labels = rng.integers(lowest_label, 4, shape[:-1])
    *actual, gradient = compute_loss(TracedCrossEntropy(), output, labels)
    *expected, expected_gradient = compute_loss(LOSSES.create("cross_entropy"), output, labels)
    assert actual == pytest.approx(expected, 1e-5)
    assert_close_in_norm(gradient, expected_gradient)


def test_a_batch_of_only_ignored_labels_has_no_gradient():
    total, weight, gradient = compute_loss(TracedCrossEntropy(), np.ones((2, 3, 4)), np.full((2, 3), -1))
    assert (total, weight) == (0, 0)
    assert not gradient.any()


def test_ignored_labels_need_a_loss_for_each_label():
    class SummedCrossEntropy(TracedCrossEntropy):
        def forward(self, output, targets):
            return super().forward(output, targets).sum(1)

    with pytest.raises(minidl.UserError, match="a loss for each label"):
        compute_loss(SummedCrossEntropy(), np.ones((1, 2, 4)), np.array([[1, -1]]))


@pytest.mark.parametrize("axis", ["()", "1", "0", "(0, 1)"])
def test_any_reduction_gives_the_same_mean(axis):
    loss = LOSSES.create({"type": "expression", "formula": f"mean((output - targets) ** 2, {axis})"})
    for batch_size in (5, 1, 5):
        output, targets = np.random.default_rng(batch_size).standard_normal((2, batch_size, 3))
        total, weight, gradient = compute_loss(loss, output, targets)
        assert total / weight == pytest.approx(np.mean((output - targets) ** 2))
        assert_close_in_norm(gradient, 2 * (output - targets) / output.size)


def test_an_untraceable_loss_is_an_error_with_its_line():
    model = minidl.build(
        {"layers": [{"type": "data", "size": 2}, {"type": "fc", "size": 2}], "loss": "sorted_error"}
    )
    with pytest.raises(ConfigError, match=r"'sorted_error'.*test_loss_tracing.py:\d+.*np.sort.*compute"):
        model.train_batch(np.ones((3, 2)), np.ones((3, 2)))


@pytest.mark.parametrize(
    ("options", "targets", "message"),
    [
        ("kl_divergence", [[0.5, 0.2]], "sum to 1"),
        ("kl_divergence", [[1.5, -0.5]], "sum to 1"),
        ({"type": "focal", "multilabel": True}, [[0, 2]], "from 0 to 1"),
        ({"type": "focal", "alpha": 0.25}, [1], "alpha needs"),
        ("focal", [2], "from 0 to 1"),
        ("triplet", [0.5], "integers"),
        ({"type": "expression", "formula": "targets"}, [[0, 0]], "must use output"),
        ({"type": "expression", "formula": "output - y"}, [[0, 0]], "unknown variable 'y'"),
    ],
)
def test_invalid_targets_and_options_are_errors(options, targets, message):
    with pytest.raises(ValueError, match=message):
        compute_loss(LOSSES.create(options), np.ones((1, 2)), np.array(targets))


@pytest.mark.parametrize("mining", ["all", "hard"])
def test_a_batch_without_triplets_has_no_loss(mining):
    loss = LOSSES.create({"type": "triplet", "mining": mining})
    for labels in ([0, 0, 0], [0, 1, 2]):
        total, _, gradient = compute_loss(loss, np.ones((3, 2)), np.array(labels))
        assert total == 0
        assert not gradient.any()


@pytest.mark.parametrize("is_builtin_first", [True, False])
def test_a_plugin_replaces_a_replaceable_builtin_type(is_builtin_first):
    registry = Registry("loss", {"focal": "builtin"}, replaceable=["focal"])
    builtin, plugin = (type("Focal", (), {"__module__": name}) for name in ("builtin", "minidl.stand_in"))
    for cls in (builtin, plugin) if is_builtin_first else (plugin, builtin):
        registry.register("focal")(cls)
    assert registry["focal"] is plugin
    with pytest.raises(ConfigError, match="already registered"):
        registry.register("focal")(type("Focal", (), {"__module__": "minidl.other"}))


def test_poisson_gradient_is_finite_and_positive_for_a_huge_output(variant):
    output = np.array([[1000], [0]], variant)
    total, _, gradient = compute_loss(LOSSES.create("poisson"), output, np.array([[3.0], [0.0]]))
    assert np.isfinite(total)
    np.testing.assert_allclose(gradient, [[np.exp(30)], [1]], 1e-5)
