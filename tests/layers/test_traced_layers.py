"""Layers that define only `forward`: errors, derived properties, fusion and randomness."""

import inspect
import math
import random

import numpy as np
import pytest
from support.layer_checks import assert_close_in_norm
from support.traced_networks import build_network, list_parameters, run_inference, run_training_passes

import minidl
from minidl.errors import ConfigError
from minidl.network import Graph, Network

FC = {"type": "fc", "size": 4}


@minidl.register_layer("forward_only")
class ForwardOnly(minidl.Layer):
    """Calls `function(self, x)`, which the `define_layer` fixture sets."""

    function = None

    def setup(self, shape):
        self.call_count = 0
        self.generator = np.random.default_rng(0)
        self.total = self.state("total", 1)

    def forward(self, x):
        return type(self).function(self, x)


@pytest.fixture
def define_layer(monkeypatch):
    def set_function(function, **options):
        monkeypatch.setattr(ForwardOnly, "function", function)
        return {"type": "forward_only", "name": "custom", **options}

    return set_function


def add_in_place(layer, x):
    y = 2 * x
    y += 1
    return y


def assign_item(layer, x):
    x[:, 0] = 0


def update_state(layer, x):
    layer.total.value = x.sum(keepdims=True)[0]


def count_calls(layer, x):
    layer.call_count += 1
    return x if layer.call_count < 1000 else -x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda layer, x: x if x.sum() > 0 else -x, "np.where"),
        (lambda layer, x: max(x, 0), "np.where"),
        (lambda layer, x: np.sort(x), "np.sort is not supported"),
        (lambda layer, x: np.fft.fft(x), "np.fft.fft is not supported"),
        (lambda layer, x: np.spacing(x), "np.spacing is not supported"),
        (lambda layer, x: x.argmax(1), "'argmax' is not supported"),
        (lambda layer, x: np.asarray(x) * 2, "np.asarray"),
        (lambda layer, x: np.array([x, x]).sum(0), "np.stack"),
        (lambda layer, x: x * math.sqrt(x.var()), "np.sqrt"),
        (lambda layer, x: x[x > 0], "boolean mask"),
        (lambda layer, x: np.tanh(x, out=layer.buffer(x.shape)), "in place"),
        (lambda layer, x: np.sum(x, 1, where=x > 0), "where"),
        (lambda layer, x: x.reshape(32, -1), "cannot reshape"),
        (lambda layer, x: x.sum(0), r"expected \(11, ...\)"),
        (lambda layer, x: x @ x.T, "must not depend on the batch size"),
        (lambda layer, x: x + np.random.standard_normal(x.shape), "self.rng"),
        (lambda layer, x: x + layer.generator.random(), "self.rng"),
        (lambda layer, x: x * layer.rng.beta(1, 1), "self.rng.beta"),
        (add_in_place, "in place"),
        (assign_item, "in place"),
        (update_state, "in place"),
    ],
)
def test_untraceable_code_is_an_error_with_its_line(function, message, define_layer):
    with pytest.raises(ConfigError, match=message) as raised:
        build_network([FC, define_layer(function)], (4,))
    lines, first_line = inspect.getsourcelines(function)
    assert any(f"{__file__}:{first_line + offset}:" in str(raised.value) for offset in range(len(lines)))
    assert "'custom'" in str(raised.value)
    assert "backward" in str(raised.value)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (count_calls, "self.call_count"),
        (lambda layer, x: x if np.random.random() < 2 else -x, "np.random"),
        (lambda layer, x: x if random.random() < 2 else -x, "the random module"),
        (lambda layer, x: (x, x), "one array"),
    ],
)
def test_side_effects_and_several_outputs_are_errors(function, message, define_layer):
    with pytest.raises(ConfigError, match=message):
        build_network([FC, define_layer(function)], (4,))


def test_an_array_kept_from_setup_is_an_error():
    class KeepsArray(minidl.Layer):
        def setup(self, shape):
            self.gain = self.param("gain", shape, 1.0).value[None]

        def forward(self, x):
            return x * np.exp(self.gain)

    with pytest.raises(minidl.UserError, match="parameter 'gain'"):
        minidl.check_layer(KeepsArray, 3)


def test_a_declared_shape_must_match_the_trace():
    class WrongShape(minidl.Layer):
        def setup(self, shape):
            return shape

        def forward(self, x):
            return x[:, :2]

    with pytest.raises(ValueError, match=r"\(2,\), but setup returned \(3,\)"):
        minidl.check_layer(WrongShape, 3)


@minidl.register_layer("sorts_features")
class SortsFeatures(minidl.Layer):
    def forward(self, x):
        return np.sort(x)


def test_an_untraceable_layer_that_needs_no_gradient_runs_in_numpy():
    data = {"type": "data", "size": 4}
    model = minidl.build({"layers": [data, {"type": "sorts_features"}, FC], "loss": "mse"})
    x = np.random.default_rng(0).standard_normal((5, 4)).astype(np.float32)
    assert np.isfinite(model.train_batch(x, x))
    np.testing.assert_array_equal(model.forward(x), model.forward(x[:, ::-1]))

    model = minidl.build({"layers": [data, FC, {"type": "sorts_features", "frozen": True}], "loss": "mse"})
    assert (np.diff(model.forward(x)) >= 0).all()
    with pytest.raises(minidl.UserError, match=r"np\.sort"):
        model.train_batch(x, x)


def test_a_frozen_layer_that_needs_no_gradient_runs_at_every_step(define_layer):
    factors = [2]
    network = build_network([define_layer(lambda layer, x: x * factors[0], frozen=True)], (4,))
    assert (run_inference(network, np.ones((2, 4))) == 2).all()
    factors[0] = 3
    assert (run_inference(network, np.ones((2, 4))) == 3).all()


def test_state_and_parameters_are_read_at_every_step(define_layer):
    network = build_network([define_layer(lambda layer, x: x + layer.total.value)], (4,))
    for value in (1, 5):
        network.graph["custom"].layer.total.value[...] = value
        assert (run_inference(network, np.zeros((2, 4))) == value).all()


def test_a_product_of_two_activations_is_not_cached_as_weights(define_layer):
    network = build_network([define_layer(lambda layer, x: x @ x)], (4, 4))
    for x in np.random.default_rng(0).standard_normal((2, 1, 4, 4)):
        assert_close_in_norm(run_inference(network, x), x @ x)


@pytest.mark.parametrize(
    ("function", "is_independent"),
    [
        (lambda layer, x: x / x.sum(1, keepdims=True), True),
        (lambda layer, x: (x.T * 2).T.reshape(-1, 2).max(1).reshape(len(x), -1), True),
        (lambda layer, x: x - x.mean(), False),
        (lambda layer, x: x[::-1], False),
        (lambda layer, x: x / len(x), False),
        (lambda layer, x: x.T.reshape(x.shape), False),
        (lambda layer, x: x + np.arange(len(x))[:, None], False),
    ],
)
def test_dependence_on_the_batch_is_reported(function, is_independent, define_layer, diagnostics):
    network = build_network([define_layer(function)], (4,))
    assert network.graph["custom"].layer.is_steady() == is_independent
    assert [entry.code for entry in diagnostics] == ([] if is_independent else ["batch-dependent-layer"])
    for batch_size in (1, 6):
        x = np.random.default_rng(0).random((batch_size, 4))
        assert_close_in_norm(run_inference(network, x), function(None, x))


def build_sequence_network(layer):
    data = {"type": "data", "name": "tokens", "token_conf": {"vocabulary": 9, "length": 12}}
    projection = {"type": "fc", "size": 6, "flatten": False, "bias": False}
    embedding = {"type": "embedding", "name": "embedding", "size": 6}
    layers = [data, embedding, projection | {"name": "first"}, layer, projection | {"name": "last"}]
    return Network(Graph(layers, np.float64))


POSITIONWISE_FUNCTIONS = [
    lambda layer, x: x / np.linalg.norm(x, axis=-1, keepdims=True),
    lambda layer, x: np.log(x * x),
    lambda layer, x: x[..., :3] * np.tanh(x[..., 3:]) @ np.ones((3, 6)),
    lambda layer, x: np.einsum("bti,btj->btij", x, x).reshape(len(x), -1, 36),
]


@pytest.mark.parametrize("function", POSITIONWISE_FUNCTIONS)
def test_a_positionwise_layer_ignores_padding_and_streams(function, define_layer):
    network = build_sequence_network(define_layer(function))
    tokens = np.random.default_rng(0).integers(9, size=(3, 12)).astype(np.int32)
    expected = run_inference(network, tokens)
    stream = network.stream(3)
    for position in range(3):
        (output,) = stream({"tokens": tokens[:, position]}).values()
        assert_close_in_norm(output, expected[:, position])

    is_token = np.arange(12) < np.array([[7], [1], [3]])
    gradients = []
    for batch in (tokens, np.where(is_token, tokens, -1)):
        plan = network.forward({"tokens": batch}, training=True)
        (output,) = plan.outputs.values()
        assert np.isfinite(output).all()
        mask = is_token[:, : output.shape[1], None]
        assert_close_in_norm(output * mask, expected[:, : output.shape[1]] * mask)
        next(iter(plan.output_gradients.values()))[...] = mask
        plan.backward.replay()
        gradients.append(network.grads.copy())
    assert_close_in_norm(*gradients, 1e-9)


@pytest.mark.parametrize(
    "function",
    [
        lambda layer, x: x - x.mean(1, keepdims=True),
        lambda layer, x: x[:, ::-1],
        lambda layer, x: np.roll(x, 1, 1),
        lambda layer, x: x / x.shape[1],
        lambda layer, x: x / np.ones_like(x).sum(1, keepdims=True),
        lambda layer, x: x + np.linspace(0, 1, x.shape[1])[:, None],
        lambda layer, x: x if x.shape[1] > 5 else -x,
        lambda layer, x: x @ x.mT @ x,
        lambda layer, x: x.mT.reshape(x.shape),
        lambda layer, x: x - x.mean(1, keepdims=True) if layer.training else x,
    ],
)
def test_a_layer_that_depends_on_other_positions_rejects_padding(function, define_layer):
    network = build_sequence_network(define_layer(function))
    with pytest.raises(minidl.UserError, match="padding would change the output of layer 'custom'"):
        run_inference(network, np.array([[1] * 5 + [-1] * 7]))
    with pytest.raises(minidl.UserError, match="'custom'"):
        network.stream()


def test_a_layer_that_declares_padding_reads_the_lengths(define_layer, monkeypatch):
    def subtract_mean(layer, x):
        is_token = np.arange(x.shape[1])[:, None] < layer.lengths[:, None, None]
        return x - (x * is_token).sum(1, keepdims=True) / layer.lengths[:, None, None]

    monkeypatch.setattr(ForwardOnly, "padded_places", "ignored")
    network = build_sequence_network(define_layer(subtract_mean))
    for length in (7, 5):
        output = run_inference(network, np.array([[*range(length)] + [-1] * (12 - length)]))
        assert abs(output[0, :length].sum(0)).max() < 1e-12 < abs(output[0, : length - 1].sum(0)).max()


CONV = {"type": "conv", "num_filters": 6, "filter_size": 3, "padding": 1}
NORM = {"type": "batch_norm"}
RESIDUAL = {"type": "addto", "inputs": ["layer0", "layer1"]}


@pytest.mark.parametrize(
    "custom",
    [
        {"type": "mish"},
        {"type": "expression", "formula": "x * sigmoid(gain * x)", "params": {"gain": 1.5}},
        {"type": "group_norm", "groups": 2, "act": "relu"},
        {"type": "rms_norm", "act": "silu"},
    ],
)
@pytest.mark.parametrize(
    "prefix", [[CONV], [CONV, NORM], [CONV, NORM | {"act": "relu"}], [CONV, CONV, RESIDUAL]]
)
def test_fusion_does_not_change_the_results(prefix, custom):
    skip = {"type": "addto", "inputs": ["layer0", f"layer{len(prefix) + 1}"]}
    x = np.random.default_rng(0).standard_normal((5, 7, 4, 3))
    results = []
    for fuse in (True, False):
        network = build_network([*prefix, custom, CONV, skip], x.shape[1:], fuse=fuse)
        result = run_training_passes(network, x)
        gradients = [gradient.ravel() for gradient in result.input_grads + result.parameter_grads]
        results.append([result.y, np.concatenate(gradients), run_inference(network, x)])
    for fused, unfused in zip(*results, strict=True):
        assert_close_in_norm(fused, unfused, 1e-10)


def draw_samples(network, inputs, step, first_sample=0):
    network.graph.counters[1:] = step, first_sample
    return run_training_passes(network, *inputs)


def test_drop_path_drops_whole_samples():
    network = build_network([{"type": "drop_path", "rate": 0.25}], (3, 2))
    x = np.ones((4000, 3, 2))
    result = draw_samples(network, [x], step=1)
    assert (result.y == result.y[:, :1, :1]).all()
    assert set(np.unique(result.y)) == {0, 1 / 0.75}
    assert (result.y == 0).mean() == pytest.approx(0.25, abs=0.02)
    np.testing.assert_array_equal(result.input_grads[0], result.dy * result.y)
    np.testing.assert_array_equal(draw_samples(network, [x[:50]], 1, first_sample=100).y, result.y[100:150])
    assert (draw_samples(network, [x], step=2).y != result.y).any()
    np.testing.assert_array_equal(run_inference(network, x), x)
    assert not network.graph["layer0"].layer.is_steady()


def test_gaussian_sample_is_normal_and_reparameterized(variant):
    network = build_network([{"type": "gaussian_sample"}], (100,), (100,), dtype=variant)
    mean = np.full((500, 100), 3, variant)
    log_variance = np.full((500, 100), np.log(4), variant)
    result = draw_samples(network, [mean, log_variance], step=1)
    noise = (result.y - 3) / 2
    moments = [np.mean(noise**power) for power in (1, 2, 3, 4)]
    np.testing.assert_allclose(moments, [0, 1, 0, 3], atol=0.03, rtol=0.03)
    assert abs(np.corrcoef(noise[:, 1:].ravel(), noise[:, :-1].ravel())[0, 1]) < 0.02
    assert_close_in_norm(result.input_grads[0], result.dy)
    assert_close_in_norm(result.input_grads[1], result.dy * noise)
    np.testing.assert_array_equal(run_inference(network, mean, log_variance), mean)


def test_tied_parameters_sum_their_gradients():
    layer = {"type": "expression", "formula": "x * gain", "params": {"gain": 3.0}}
    network = build_network([layer, layer | {"weights_of": "layer0"}], (4,))
    x = np.random.default_rng(0).standard_normal((5, 4))
    result = run_training_passes(network, x)
    assert len(list_parameters(network)) == 1
    assert_close_in_norm(result.parameter_grads[0], (6 * x * result.dy).sum(0))
