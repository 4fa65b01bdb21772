import numpy as np
import pytest
from scipy import stats
from support.assertions import assert_gradient

from minidl.errors import ConfigError, UserError
from minidl.training.losses import LOSSES


def create_loss(options, shape, dtype=np.float32):
    loss = LOSSES.create(options)
    loss.setup(shape, dtype)
    return loss


def compute_log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def compute_cross_entropy(x, labels, class_weights=None, label_smoothing=0.0, ignore_label=-1):
    class_count = x.shape[-1]
    weights = np.ones(class_count) if class_weights is None else np.array(class_weights)
    is_counted = labels != ignore_label
    smoothed_targets = (
        np.eye(class_count)[labels[is_counted]] * (1 - label_smoothing) + label_smoothing / class_count
    )
    return (
        -(smoothed_targets * weights * compute_log_softmax(x[is_counted])).sum()
        / weights[labels[is_counted]].sum()
    )


def compute_dice(x, labels, background=False, smooth=1.0):
    x = x if x.shape[-1] > 1 else np.concatenate([np.zeros_like(x), x], -1)
    predicted = np.exp(compute_log_softmax(x)) * (labels >= 0)[..., None]
    one_hot = labels[..., None] == np.arange(x.shape[-1])
    scores = (2 * (predicted * one_hot).sum((1, 2)) + smooth) / ((predicted + one_hot).sum((1, 2)) + smooth)
    return 1 - scores[:, 0 if background else 1 :].mean()


def compute_binary_cross_entropy(x, y, positive_weight=1.0):
    return (positive_weight * y * np.logaddexp(0, -x) + (1 - y) * np.logaddexp(0, x))[y >= 0].mean()


def compute_huber(x, y, delta):
    error = np.abs(x - y)
    return np.where(error < delta, error**2 / 2, delta * (error - delta / 2)).mean()


def assert_matches_reference(options, reference, x, y):
    loss = create_loss(options, x.shape[1:], x.dtype)
    gradient = np.full_like(x, np.nan)
    total, weight = loss.compute(x, loss.prepare_targets(y, len(x)), gradient)
    x_float64 = x.astype(np.float64)
    assert total / weight == pytest.approx(reference(x_float64), rel=1e-5 if x.dtype == np.float32 else 1e-12)
    assert_gradient(reference, x_float64, gradient)
    assert loss.compute(x, loss.prepare_targets(y, len(x)), None) == (total, weight)


@pytest.mark.parametrize(
    "shape", [(1, 2), (33, 7), (17, 16), (40, 1000), (1, 1, 1, 3), (3, 41, 37, 4), (2, 9, 21)]
)
def test_cross_entropy(variant, shape):
    rng = np.random.default_rng(0)
    x = 3 * rng.standard_normal(shape).astype(variant)
    labels = rng.integers(shape[-1], size=shape[:-1])
    assert_matches_reference("cross_entropy", lambda x: compute_cross_entropy(x, labels), x, labels)
    labels.flat[1::3] = 2000
    options = {
        "class_weights": rng.uniform(0.5, 2, shape[-1]).tolist(),
        "label_smoothing": 0.1,
        "ignore_label": 2000,
    }
    assert_matches_reference(
        {"type": "cross_entropy", **options}, lambda x: compute_cross_entropy(x, labels, **options), x, labels
    )


@pytest.mark.parametrize("shape", [(1, 1, 1, 2), (3, 31, 19, 1), (4, 30, 17, 4), (2, 3, 5, 16)])
@pytest.mark.parametrize("options", [{}, {"background": True, "smooth": 0.1}])
def test_dice(variant, shape, options):
    rng = np.random.default_rng(1)
    x = rng.standard_normal(shape).astype(variant)
    labels = rng.integers(max(shape[-1], 2), size=shape[:-1])
    labels.flat[1::7] = -1
    assert_matches_reference(
        {"type": "dice", **options}, lambda x: compute_dice(x, labels, **options), x, labels
    )


@pytest.mark.parametrize("max_residual", [None, 3.0])
def test_negative_binomial(max_residual):
    rng = np.random.default_rng(0)
    x = 2 * rng.standard_normal((40, 3))
    y = rng.geometric(0.1, x.shape) - 1.0

    def compute_deviances(log_means):
        saturated = stats.nbinom.logpmf(y, 1, 1 / (1 + y))
        return 2 * (saturated - stats.nbinom.logpmf(y, 1, 1 / (1 + np.exp(log_means))))

    def compute_reference(log_means):
        if max_residual is None:
            return compute_deviances(log_means).mean()
        knees = np.log(np.maximum(y - max_residual, 1e-30) / (1 + max_residual))
        slopes = 2 * max_residual * np.maximum(knees - log_means, 0)
        return (compute_deviances(np.maximum(log_means, knees)) + slopes).mean()

    assert_matches_reference(
        {"type": "negative_binomial", "max_residual": max_residual}, compute_reference, x, y
    )


@pytest.mark.parametrize("shape", [(1, 1), (37, 3), (5, 47, 31, 2)])
def test_elementwise_losses(variant, shape):
    rng = np.random.default_rng(2)
    x = 3 * rng.standard_normal(shape).astype(variant)
    y = rng.random(shape).astype(variant)
    assert_matches_reference("mse", lambda x: ((x - y) ** 2).mean(), x, y)
    assert_matches_reference({"type": "huber", "delta": 1.5}, lambda x: compute_huber(x, y, 1.5), x, y)
    assert_matches_reference("poisson", lambda x: 2 * (y * (np.log(y) - x) - y + np.exp(x)).mean(), x, y)
    y = y.astype(np.float64)
    if len(shape) > 2:
        y.flat[::5] = -1
    assert_matches_reference(
        {"type": "binary_cross_entropy", "positive_weight": 3},
        lambda x: compute_binary_cross_entropy(x, y, 3),
        x,
        y,
    )


def test_weighted_sum(variant):
    rng = np.random.default_rng(3)
    x = rng.standard_normal((3, 5, 4, 3)).astype(variant)
    labels = rng.integers(-1, 3, (3, 5, 4))
    options = {"type": "sum", "losses": ["cross_entropy", {"type": "dice", "smooth": 2}], "weights": [1, 0.5]}
    assert_matches_reference(
        options,
        lambda x: compute_cross_entropy(x, labels) + 0.5 * compute_dice(x, labels, smooth=2),
        x,
        labels,
    )
    x = x[..., :1].copy()
    mask = (labels > 0).astype(np.float32)[..., None]
    options = {"type": "sum", "losses": ["binary_cross_entropy", "dice"]}
    assert_matches_reference(
        options, lambda x: compute_binary_cross_entropy(x, mask) + compute_dice(x, mask[..., 0]), x, mask
    )


def test_huge_logits_stay_finite_and_nan_propagates(variant):
    x = np.array([[1e4, -1e4], [-1e4, 1e4]], variant)
    for name, y, expected in [
        ("cross_entropy", [1, 1], 1e4),
        ("binary_cross_entropy", [[0, 0], [0, 1]], 2500),
    ]:
        loss = create_loss(name, (2,), variant)
        gradient = np.empty_like(x)
        total, weight = loss.compute(x, loss.prepare_targets(y, 2), gradient)
        assert total / weight == pytest.approx(expected)
        assert np.isfinite(gradient).all()
    x[1, 0] = np.nan
    for name in ["cross_entropy", "binary_cross_entropy", "mse", "huber"]:
        loss = create_loss(name, (2,), variant)
        assert np.isnan(
            loss.compute(x, loss.prepare_targets([1, 1] if loss.takes_labels else np.eye(2), 2), None)[0]
        )


def test_fully_ignored_batch_has_no_weight_and_no_gradient():
    loss = create_loss("cross_entropy", (2, 2, 3))
    x = np.ones((1, 2, 2, 3), np.float32)
    gradient = np.ones_like(x)
    assert loss.compute(x, loss.prepare_targets(np.full((1, 2, 2), -1), 1), gradient) == (0, 0)
    assert not gradient.any()


def test_flat_targets_are_not_broadcast_against_a_column():
    loss = create_loss("mse", (1,))
    x = np.arange(4, dtype=np.float32)[:, None]
    assert loss.compute(x, loss.prepare_targets(np.arange(4), 4), None) == (0, 4)


@pytest.mark.parametrize(
    ("name", "y", "message"),
    [
        ("cross_entropy", [0, 3], "sample 1 .* 3, but labels must be integers from 0 to 2"),
        ("cross_entropy", [-1, 0], "sample 0 .* -1"),
        ("cross_entropy", [0, 1.5], "sample 1 .* 1.5"),
        ("cross_entropy", [0, np.nan], "sample 1 .* nan"),
        ("cross_entropy", np.eye(2), r"class indices of shape \(2,\), not \(2, 2\)"),
        ("cross_entropy", ["a", "b"], "needs numbers"),
        ("cross_entropy", [0], r"not \(1,\)"),
        ("mse", [0, 1], r"shape \(2, 3\), not \(2,\)"),
        ("mse", [[0, 0, 0], [0, np.inf, 0]], "sample 1 .* finite"),
        ("binary_cross_entropy", [[0, 0, -1], [0, 1, 0]], "sample 0 .* from 0 to 1"),
    ],
)
def test_invalid_targets_are_rejected(name, y, message):
    with pytest.raises(UserError, match=message):
        create_loss(name, (3,)).prepare_targets(y, 2)


@pytest.mark.parametrize(
    ("options", "shape", "message"),
    [
        ("cross_entropy", (1,), "binary_cross_entropy"),
        ({"type": "cross_entropy", "class_weights": [1, 2]}, (3,), "2 class_weights for 3 classes"),
        ("dice", (3,), "each pixel"),
        (
            {"type": "sum", "losses": ["mse", "cross_entropy"]},
            (3,),
            "mse with none, cross_entropy with softmax",
        ),
    ],
)
def test_incompatible_output_shapes_are_rejected(options, shape, message):
    with pytest.raises(ValueError, match=message):
        create_loss(options, shape)


def test_misspelled_term_of_a_sum_gets_a_suggestion():
    with pytest.raises(ConfigError, match="did you mean 'dice'"):
        LOSSES.create({"type": "sum", "losses": ["dise"]})
