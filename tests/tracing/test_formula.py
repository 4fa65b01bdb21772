"""Formulas in configs: their values, and the whitelist that keeps them from running code."""

import numpy as np
import pytest
from support.layer_checks import assert_close_in_norm
from support.traced_networks import build_network, run_inference

import minidl
from minidl.errors import ConfigError


def build_expression(formula, *shapes, **options):
    return build_network([{"type": "expression", "formula": formula, **options}], *shapes)


@pytest.mark.parametrize(
    ("formula", "reference"),
    [
        ("x * sigmoid(2 * x) - 1e-1", lambda x: x / (1 + np.exp(-2 * x)) - 0.1),
        ("relu(x) ** 2 + softplus(-x)", lambda x: np.maximum(x, 0) ** 2 + np.log1p(np.exp(-x))),
        (
            "where((x > 0) & ~(x >= 1), x, sqrt(2) * pi)",
            lambda x: np.where((x > 0) & (x < 1), x, 2**0.5 * np.pi),
        ),
        ("x / norm(x, axis=-1, keepdims=True)", lambda x: x / np.sqrt((x * x).sum(-1, keepdims=True))),
        ("softmax(x, axis=1)", lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)),
        ("mean(x, axis=(1,)) + max(x, axis=1)", lambda x: x.mean(1) + x.max(1)),
        ("x[..., : x.shape[-1] // 2] *\n x[:, :, 3:]", lambda x: x[..., :3] * x[..., 3:]),
        ("concatenate([x, clip(x, 0, None)], axis=-1)", lambda x: np.concatenate([x, x.clip(0)], -1)),
        ("einsum('bti,bsi->bts', x, x) - 2 * x @ swapaxes(x, 1, 2)", lambda x: -x @ x.mT),
        ("reshape(transpose(x, (0, 2, 1)), (-1, 24))", lambda x: x.mT.reshape(-1, 24)),
    ],
)
def test_formula_matches_numpy(formula, reference):
    x = np.random.default_rng(0).standard_normal((3, 4, 6))
    assert_close_in_norm(run_inference(build_expression(formula, (4, 6)), x), reference(x))


def test_inputs_are_numbered_and_parameters_have_a_value_for_each_channel():
    network = build_expression("gain * abs(x1 - x2)", (2, 3), (1, 3), params={"gain": 2.0})
    assert network.graph.get_parameters()["layer0.gain"].shape == (3,)
    assert (run_inference(network, np.ones((5, 2, 3)), np.full((5, 1, 3), 4.0)) == 6).all()


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("__import__('os')", "unknown function '__import__'"),
        ("x.__class__", "cannot contain"),
        ("x.shape.count(1)", "cannot contain"),
        ("(lambda: x)()", "cannot contain"),
        ("[x for x in x]", "cannot contain"),
        ("f'{x}'", "cannot contain"),
        ("(y := x)", "cannot contain"),
        ("tanh(*x)", "cannot contain"),
        ("clip(x, **x)", "cannot contain"),
        ("np.tanh(x)", "names alone"),
        ("x if x > 0 else 0", "where"),
        ("x ^ 2", r"\*\*"),
        ("0 < x < 1", "cannot contain"),
        ("sigmod(x)", "sigmoid"),
        ("y + 1", "unknown variable 'y'"),
        ("x - mean(x)", "needs an axis"),
        ("min(x, 1)", r"minimum\(a, b\)"),
        ("maximum(x)", "2 positional arguments"),
        ("x +", "not an expression"),
        ("x\0", "not an expression"),
        ("", "not an expression"),
        ("x + 1j", "a number or an array"),
        ("x * 9 ** 9 ** 9", "OverflowError"),
        ("x + [1] * 999999999", "a number or an array"),
        ("'x'", "expected real numbers"),
        ("3", "returns the shape"),
        ("x[:, 9]", "IndexError"),
        ("x" + " + x" * 600, "limit is 2,000"),
        ("-" * 1000 + "x", "nested"),
        ("(" * 900 + "x" + ")" * 900, "not an expression"),
        (
            " * ".join(f"x[:, {'None, ' * count}:, {'None, ' * (20 - count)}]" for count in range(9)),
            "too large",
        ),
    ],
)
def test_invalid_formula_is_an_error_that_names_the_layer(formula, message):
    with pytest.raises(ConfigError, match=message) as raised:
        build_expression(formula, (4,))
    assert "'layer0'" in str(raised.value)


@pytest.mark.parametrize(("name", "message"), [("x", "already"), ("pi", "already"), ("gain", "does not use")])
def test_invalid_parameter_name_is_an_error(name, message):
    with pytest.raises(ConfigError, match=message):
        build_expression("x * pi", (4,), params={name: 1.0})


def test_a_model_with_formulas_trains_and_reloads(tmp_path):
    gate = {"type": "expression", "formula": "x * sigmoid(gain * x)", "params": {"gain": 1.0}}
    model = minidl.build(
        {
            "layers": [
                {"type": "data", "size": 3},
                {"type": "fc", "size": 16},
                gate,
                {"type": "fc", "size": 1},
            ],
            "loss": {"type": "expression", "formula": "log(cosh(output - targets))"},
            "optimizer": {"type": "adam", "lr": 0.02},
        }
    )
    x = np.random.default_rng(0).standard_normal((64, 3)).astype(np.float32)
    losses = [model.train_batch(x, x[:, :1] * x[:, 1:2]) for _ in range(200)]
    assert losses[-1] < 0.05 * losses[0]
    model.save(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(minidl.load(tmp_path / "model.safetensors").forward(x), model.forward(x))
