import numpy as np
import pytest
from support.assertions import assert_close

from minidl.errors import ConfigError
from minidl.training.optimizers import OPTIMIZERS

CASES = [
    {"type": "sgd"},
    {"type": "sgd", "momentum": 0.9, "weight_decay": 0.1},
    {"type": "sgd", "momentum": 0.8, "nesterov": True, "clip_norm": 2.0},
    {"type": "adam"},
    {"type": "adam", "betas": [0.5, 0.9], "eps": 0.01, "weight_decay": 0.1, "clip_value": 0.5},
    {"type": "adamw"},
    {"type": "rmsprop"},
    {
        "type": "rmsprop",
        "alpha": 0.9,
        "momentum": 0.5,
        "weight_decay": 0.1,
        "clip_value": 1.0,
        "clip_norm": 3.0,
    },
]


def apply_reference_update(options, values, grad, state, step, lr):
    grad = np.clip(grad, -options.get("clip_value", np.inf), options.get("clip_value", np.inf))
    grad = grad * min(1, options.get("clip_norm", np.inf) / (np.linalg.norm(grad) + 1e-6))
    momentum = options.get("momentum", 0)
    eps = options.get("eps", 1e-8)
    if options["type"] == "adamw":
        values *= 1 - lr * 0.01
    grad = grad + options.get("weight_decay", 0) * values
    if options["type"] == "sgd":
        state[0] = momentum * state[0] + grad
        values -= lr * (grad + momentum * state[0] if options.get("nesterov") else state[0])
    elif options["type"] == "rmsprop":
        state[1] += (1 - options.get("alpha", 0.99)) * (grad**2 - state[1])
        state[0] = momentum * state[0] + grad / (np.sqrt(state[1]) + eps)
        values -= lr * state[0]
    else:
        beta1, beta2 = options.get("betas", (0.9, 0.999))
        state[0] += (1 - beta1) * (grad - state[0])
        state[1] += (1 - beta2) * (grad**2 - state[1])
        values -= lr * state[0] / (1 - beta1**step) / (np.sqrt(state[1] / (1 - beta2**step)) + eps)


@pytest.mark.parametrize("options", CASES, ids=str)
@pytest.mark.parametrize("size", [3, 30_011])
def test_updates_follow_the_formulas(variant, options, size):
    rng = np.random.default_rng(0)
    values = rng.standard_normal(size).astype(variant)
    grads = np.zeros(size, variant)
    initial_values = values.copy()
    expected = values.astype(np.float64)
    state = np.zeros((2, size))
    optimizer = OPTIMIZERS.create(options)
    optimizer.setup(values, grads, [(0, 1, 1.0), (1, size - 1, 1.0), (size - 1, size, 0.25)])
    scales = np.append(np.ones(size - 1), 0.25)
    for step in range(1, 6):
        grads[:] = rng.standard_normal(size) * (100 if step == 3 else 0.3)
        apply_reference_update(options, expected, grads.astype(np.float64), state, step, scales / step)
        optimizer.update_weights(step, 1 / step)
    assert_close(values - initial_values, expected - initial_values, 1e-4 if variant == np.float32 else 1e-11)


@pytest.mark.parametrize("options", [CASES[1], CASES[4], CASES[5], CASES[7]], ids=str)
def test_dead_units_leave_no_denormals(options):
    values = np.linspace(-1, 1, 40, dtype=np.float32)
    grads = np.ones(40, np.float32)
    optimizer = OPTIMIZERS.create(options)
    optimizer.setup(values, grads, [(0, 40, 1.0)])
    for step in range(1, 20_001):
        optimizer.update_weights(step, 0.01)
        grads[:] = 0
        if step % 50 == 0:
            magnitudes = np.abs([values, *optimizer.state.values()])
            assert not ((magnitudes > 0) & (magnitudes < np.finfo(np.float32).tiny)).any()


@pytest.mark.parametrize("options", CASES, ids=str)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_clipping_and_flushing_preserve_a_non_finite_gradient(options, value):
    values = np.ones(2, np.float32)
    grads = np.array([1, value], np.float32)
    optimizer = OPTIMIZERS.create(options)
    optimizer.setup(values, grads, [(0, 2, 1.0)])
    optimizer.update_weights(1, 0.1)
    assert not np.isfinite(values).all()


def test_gradient_whose_squares_overflow_is_still_clipped(variant):
    values = np.zeros(4, variant)
    grads = np.full(4, 1e25, variant)
    optimizer = OPTIMIZERS.create({"type": "sgd", "clip_norm": 1})
    optimizer.setup(values, grads, [(0, 4, 1.0)])
    optimizer.update_weights(1, 1.0)
    assert values == pytest.approx(-0.5)


def test_ineffective_options_are_rejected():
    with pytest.raises(ConfigError, match="unknown option 'momentum'"):
        OPTIMIZERS.create({"type": "adam", "momentum": 0.9})
    with pytest.raises(ConfigError, match="nesterov needs a momentum"):
        OPTIMIZERS.create({"type": "sgd", "nesterov": True})


def test_l1_penalty_soft_thresholds_its_range_every_eighth_step():
    values = np.array([1.0, 0.05, -1.0, 0.05])
    optimizer = OPTIMIZERS.create("sgd")
    optimizer.setup(values, np.zeros(4), [(0, 4, 1.0)], l1_penalties=[(slice(0, 3), 0.25)])
    for step in range(1, 9):
        optimizer.update_weights(step, 0.1)
    assert values == pytest.approx([0.8, 0, -0.8, 0.05])


def test_averaged_weights_apply_only_inside_the_block():
    values = np.zeros(1)
    optimizer = OPTIMIZERS.create({"type": "sgd", "average": 1})
    optimizer.setup(values, -np.ones(1), [(0, 1, 1.0)])
    for step in range(1, 17):
        optimizer.update_weights(step, 1.0)
    with optimizer.use_averaged_weights():
        assert values[0] == (8 + 16) / 2
    assert values[0] == 16
