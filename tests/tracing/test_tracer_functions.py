"""Each traced NumPy function, against NumPy's values and numerical gradients."""

import numpy as np
import pytest
from scipy import special
from support.layer_checks import assert_close_in_norm
from support.random_functions import SAMPLE_SHAPES, apply_random_function, supply_weights
from support.traced_networks import build_network, list_parameters, run_inference, run_training_passes

import minidl
from minidl.tracing import Trace, Tracer, call_traced
from minidl.tracing.execution import Executor
from minidl.tracing.tracer import UFUNCS

MATRIX = np.arange(18.0).reshape(6, 3) / 9 - 1
# Each takes x (N, 4, 6).
ARRAY_FUNCTIONS = [
    lambda x: x.sum(-1) + np.mean(x, axis=2) + x.std(2, ddof=1) + np.var(x, 2),
    lambda x: x.max(axis=(1, 2), keepdims=True) - x.min(1, keepdims=True) + np.ptp(x, -1, keepdims=True),
    lambda x: np.add.reduce(x, axis=1) + np.maximum.reduce(x, 1),
    lambda x: x[..., :5].prod(-1) + np.prod(x, axis=(1, 2))[:, None],
    lambda x: x.cumsum(-1) + np.cumsum(x, 1),
    lambda x: sum(np.linalg.norm(x, order, axis=-1) for order in (None, 1, 3, np.inf, -np.inf)),
    lambda x: np.linalg.norm(x, axis=(1, 2), keepdims=True) * x,
    lambda x: x * (x > 0).any(-1, keepdims=True) + x * np.all(x < 1, axis=1, keepdims=True),
    lambda x: x * ((x > 0) + (x > 1)) + x * (~(x < -1) & (x != 2) | (x >= 3) ^ (x <= 0)),
    lambda x: x * (x > 0).astype(x.dtype) + (3 * x).astype(int) + x.round(1) + x.copy(),
    lambda x: np.clip(x, None, 0.5) + x.clip(min=-0.2) + np.clip(x[:, :1], x - 0.3, 2 * x + 1),
    lambda x: x**-2 + x**5 + abs(x) ** 0.5 + abs(x) ** -0.5 + x**0 + x ** np.arange(6),
    lambda x: x @ MATRIX + np.dot(x, MATRIX) + np.tensordot(x, MATRIX, 1),
    lambda x: x @ MATRIX[:, 0] + MATRIX[:, 1] @ x.mT + np.vecdot(x, x),
    lambda x: MATRIX.T[:, :4] @ x + np.matmul(x[:, :3], x.transpose(0, 2, 1)) @ x,
    lambda x: np.einsum("bij,bkj,bkl->bli", x, x, x) + np.einsum("bij->bj", x)[..., None],
    lambda x: np.einsum("...i,...j", x, x[..., :2]) + np.einsum("bij,bij->bi", x, x)[..., None, None],
    lambda x: x.reshape(-1, 2, 2, 6) @ x[:, None, :3].swapaxes(-1, -2),
    lambda x: np.moveaxis(x, 1, -1) + x.T.T.mT + np.squeeze(np.expand_dims(x, 1), 1).reshape((-1, 6, 4)),
    lambda x: x[:, ::-1, 5:0:-2] + x[:, -1, None, ::2] + x[..., 1, :3][:, None],
    lambda x: x[..., [0, 1, 5, 5, -2]] + np.take(x, [3, 1, 2, 0], axis=1)[..., 1:],
    lambda x: np.take_along_axis(x, np.floor(x[..., :2]).clip(-3, 3).astype(int), -1),
    lambda x: x[:, 0][np.arange(len(x)), (x[:, 0, 0] > 0).astype(int)][:, None],
    lambda x: np.concatenate([x, np.ones((len(x), 4, 1)), -x[..., 2:]], -1),
    lambda x: np.stack(np.split(x, 2, axis=-1)[::-1], 1) * np.array_split(x, [3], 2)[0][:, None],
    lambda x: np.roll(x, (1, -2), (1, 2)) + np.flip(x, 1) + np.hstack([x[:, 2:], x[:, :2]]),
    lambda x: np.diff(x, 2) + np.tril(x)[..., 2:] + np.triu(x, 1)[..., :4],
    lambda x: np.repeat(x, 2, axis=-1) * np.tile(x, 2),
    lambda x: (
        np.pad(x, ((0, 0), (1, 2), (3, 0)), constant_values=2)
        * np.pad(x, ((0, 0), (3, 0), (1, 2)), "reflect")
    ),
    lambda x: np.broadcast_to(x[:, :1], x.shape) + np.zeros_like(x) + np.ones_like(x) * np.full_like(x, 3),
    lambda x: np.column_stack(
        [np.average(x, (1, 2)), np.average(x, 1, MATRIX[:4, 0]), np.inner(x[:, 0], MATRIX.T)]
    ),
    lambda x: (
        special.erf(x) + special.erfc(2 * x) * special.ndtr(x) + special.expit(x) * special.log_expit(x)
    ),
    lambda x: special.xlogy(x, np.exp(x, dtype=x.dtype)),
    lambda x: np.ones_like(x),
    lambda x: x,
]
DOMAINS = {"arccosh": (1.1, 30)} | dict.fromkeys(["arcsin", "arccos", "arctanh"], (-0.95, 0.95))
DOMAINS |= dict.fromkeys(["log", "log2", "log10", "log1p", "sqrt", "power", "float_power"], (0.01, 9))
NUMPY_UFUNCS = sorted(
    name
    for name in UFUNCS
    if hasattr(np, name) and not name.startswith(("bitwise", "invert", "matmul", "vecdot"))
)


def wrap_function(function):
    class Function(minidl.Layer):
        def forward(self, *inputs):
            return function(*inputs)

    return Function


def run_traced(function, *arrays):
    trace = Trace(arrays[0].dtype)
    inputs = {trace.add_input(index, array.shape): array for index, array in enumerate(arrays)}
    output = call_traced(function, *(Tracer(trace, node) for node in inputs))
    return Executor(trace.dtype, inputs).compute_nodes([output.node])[0]


@pytest.mark.parametrize("index", range(len(ARRAY_FUNCTIONS)))
def test_array_function_matches_numpy(index):
    function = ARRAY_FUNCTIONS[index]
    x = np.random.default_rng(index).standard_normal((3, 4, 6))
    assert_close_in_norm(run_traced(function, x), function(x))
    assert minidl.check_layer(wrap_function(function), x)["input"] < 1e-5


def test_ufuncs_match_numpy(variant):
    rng = np.random.default_rng(0)
    for name in NUMPY_UFUNCS:
        ufunc = getattr(np, name)
        scales = rng.choice([1, 1e-3], (ufunc.nin, 500)) if name not in DOMAINS else 1
        arguments = (rng.uniform(*DOMAINS.get(name, (-20, 20)), (ufunc.nin, 500)) * scales).astype(variant)
        tolerance = 1e-5 if variant == np.float32 else 1e-12
        absolute_tolerance = 20 * tolerance if name == "remainder" else 1e-3 * tolerance
        expected = ufunc(*arguments.astype(np.float64))
        np.testing.assert_allclose(
            run_traced(ufunc, *arguments), expected, tolerance, absolute_tolerance, err_msg=name
        )


@pytest.mark.parametrize("name", NUMPY_UFUNCS)
def test_ufunc_gradient_matches_finite_differences(name):
    ufunc = getattr(np, name)
    arguments = np.random.default_rng(0).uniform(*DOMAINS.get(name, (-1.4, 1.4)), (ufunc.nin, 3, 9))
    assert max(minidl.check_layer(wrap_function(ufunc), *arguments).values()) < 1e-4


def test_erf_matches_scipy(variant):
    x = np.linspace(-5, 5, 999, dtype=variant)
    np.testing.assert_allclose(run_traced(special.erf, x), special.erf(x), 3e-6, 1e-12)


def test_special_values_match_numpy(variant):
    x = np.array([np.nan, np.inf, -np.inf, 0, 1e5, -1e5, 2.5, -0.5, 1e30], variant)
    functions = [np.exp, np.expm1, np.log1p, np.tanh, np.sin, np.cos, np.arctan, np.rint, np.floor, np.sign]
    functions += [lambda x: np.maximum(x, 1), lambda x: np.minimum(1, x), lambda x: np.clip(x, 0, 1)]
    functions += [
        lambda x: np.logaddexp(0, x),
        lambda x: x[1:].max(keepdims=True),
        lambda x: x.max(keepdims=True),
    ]
    for function in functions:
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(run_traced(function, x), function(x), 1e-5)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("x / (1 + exp(-x))", [0, 0.5, 1]),
        ("where(x > 0, log(x), 0)", [0, 0, 1e-3]),
        ("where(x > 20, x, log1p(exp(x)))", [0, 0.5, 1]),
        ("sqrt(maximum(x, 1e-30) * (x > 0)) * (x > 0)", [0, 0, 0.5 / 1000**0.5]),
        ("norm(x[..., None], axis=-1)", [-1, 0, 1]),
    ],
)
def test_overflow_and_unselected_branches_give_finite_gradients(formula, expected):
    network = build_network([{"type": "expression", "formula": formula}], (3,), dtype=np.float32)
    result = run_training_passes(network, np.array([[-1000, 0, 1000]], np.float32))
    np.testing.assert_allclose(result.input_grads[0], result.dy * expected, 1e-5)


@pytest.mark.parametrize("seed", range(2000, 2010))
def test_random_function_matches_numpy_and_repeats_exactly(seed, variant):
    shape = SAMPLE_SHAPES[seed % len(SAMPLE_SHAPES)]
    layers = [{"type": "random_function", "seed": seed}]
    network = build_network(layers, shape, dtype=variant)
    x = np.random.default_rng(seed).standard_normal((37, *shape)).astype(variant)
    weights = [parameter.value.astype(np.float64) for parameter in list_parameters(network)]
    expected = apply_random_function(seed, np, x.astype(np.float64), supply_weights(weights))
    assert_close_in_norm(run_inference(network, x), expected)

    first, second = (run_training_passes(network, x) for _ in range(2))
    reference = run_training_passes(build_network(layers, shape), x.astype(np.float64))
    gradients = [result.input_grads + result.parameter_grads for result in (first, second, reference)]
    for actual, repeated, precise in zip(*gradients, strict=True):
        np.testing.assert_array_equal(actual, repeated)
        assert_close_in_norm(actual, precise, 1e-3)


@pytest.mark.parametrize("shape", [(2, 20_000), (3, 3000, 2), (700, 3), (2, 40, 1500)])
def test_long_and_narrow_axes(shape, variant):
    x = np.random.default_rng(0).standard_normal(shape).astype(variant)
    for function in (
        lambda x: x - x.max(-1, keepdims=True) * x.var(1, keepdims=True),
        lambda x: np.tanh(x.mT) * abs(x).mean() + x.max(0, keepdims=True).mT,
    ):
        assert_close_in_norm(run_traced(function, x), function(x.astype(np.float64)))


def test_operands_with_incompatible_strides(variant):
    def function(x):
        rows = x.reshape(-1, 3, 2)
        centered = (rows - rows.mean(-1, keepdims=True)).reshape(-1, 2, 3)
        sums = (centered * x.reshape(-1, 2, 3)).sum(1, keepdims=True)
        return rows.mT.reshape(x.shape) * x.reshape(-1, 2, 3).mT.reshape(x.shape) + (sums + centered).reshape(
            x.shape
        )

    x = np.random.default_rng(0).standard_normal((50, 6)).astype(variant)
    assert_close_in_norm(run_traced(function, x), function(x.astype(np.float64)))
    assert minidl.check_layer(wrap_function(function), 6)["input"] < 1e-6
