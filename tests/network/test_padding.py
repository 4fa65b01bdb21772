"""Padding changes no output and no gradient, whatever the layers and the other samples in the batch."""

import numpy as np
import pytest
from support.sequence_networks import (
    BODIES,
    HEADS,
    LENGTHS,
    POSITIONWISE_FC,
    build_sequence_network,
    make_padded_tokens,
    make_sequence_config,
    run_training_pass,
)

import minidl
from minidl.training.gradcheck import check_network


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("body", BODIES)
def test_padded_batch_matches_unpadded_samples(body, head, fuse):
    layers = [*BODIES[body], HEADS[head]]
    tokens = make_padded_tokens(LENGTHS)
    network = build_sequence_network(layers, fuse=fuse)
    run_training_pass(network, make_padded_tokens([30] * 4), np.cos)  # leaves stale values in the arena
    outputs = run_training_pass(network, tokens, np.cos)
    parameters = network.graph.get_parameters()
    residuals = {name: parameter.grad.copy() for name, parameter in parameters.items()}
    for row, output, length in zip(tokens, outputs, LENGTHS, strict=True):
        reference = build_sequence_network(layers, length, fuse=False)
        for name, parameter in reference.graph.get_parameters().items():
            parameter.value[...] = parameters[name].value[: len(parameter.value)]
        expected = run_training_pass(reference, row[None, :length], np.cos)
        np.testing.assert_allclose(output, expected[0], atol=1e-10)
        for name, parameter in reference.graph.get_parameters().items():
            residuals[name][: len(parameter.grad)] -= parameter.grad
    assert max(abs(residual).max() for residual in residuals.values()) < 1e-9


def test_batch_length_is_bucketed():
    network = build_sequence_network([], length=1000)
    bucket_lengths = set()
    for length in range(1001):
        plan = network.forward({"text": make_padded_tokens([length], 1000)}, training=False)
        bucket_length = plan.outputs["embedded"].shape[1]
        assert length <= bucket_length <= 1.25 * length + 4
        bucket_lengths.add(bucket_length)
    assert len(bucket_lengths) < 30


@pytest.mark.parametrize(
    "layer",
    [
        {"type": "batch_norm"},
        {"type": "conv", "num_filters": 2, "filter_size": 3},
        {"type": "pool", "size": 2},
        {"type": "slice", "axis": 0, "start": -1},
        {"type": "reshape", "shape": [180]},
    ],
)
def test_layer_without_padding_support_rejects_short_sequences(layer):
    network = build_sequence_network([{"name": "strict", **layer}])
    network.forward({"text": make_padded_tokens([30, 30])}, training=True)
    with pytest.raises(minidl.UserError, match=r"sample 1 has 29 of the 30 .* 'strict'"):
        network.forward({"text": make_padded_tokens([30, 29])}, training=True)


@pytest.mark.parametrize("row", [[0, 11, 1], [0, -2, -1], [0, 1.5, 1], [0, np.nan, 1], [0, -1, 1]])
def test_invalid_token_is_reported_with_its_sample_and_position(row):
    network = build_sequence_network([], length=3)
    with pytest.raises(minidl.UserError, match=r"'text': sample 1 has .* at position 1"):
        network.forward({"text": np.array([[10, -1, -1], row])}, training=False)


@pytest.mark.parametrize(
    ("loss", "invalid_target"),
    [
        ("cross_entropy", 99),
        ("mse", np.nan),
        ("binary_cross_entropy", -7),
        ({"type": "sum", "losses": ["mse", "huber"]}, np.inf),
    ],
)
def test_targets_at_padded_positions_are_ignored(loss, invalid_target):
    model = minidl.Model(make_sequence_config([POSITIONWISE_FC], loss=loss), dtype=np.float64)
    tokens = make_padded_tokens(LENGTHS)
    (objective,) = model.objectives.values()
    y = np.random.default_rng(1).integers(2, size=(4, *objective.loss.target_shape)).astype(float)
    y[tokens < 0] = invalid_target
    state = model.state_dict()
    losses = []
    grads = []
    for row, targets, length in zip(tokens, y, LENGTHS, strict=True):
        reference = minidl.Model(make_sequence_config([POSITIONWISE_FC], length, loss=loss), dtype=np.float64)
        reference.load_state_dict(state | {"embedded.weight": state["embedded.weight"][:length]})
        losses.append(np.divide(*reference.compute_gradients(row[None, :length], targets[None, :length])))
        grads.append(reference.graph.get_parameters()["embedding_1.weight"].grad)
    for width in (30, 9):
        mean_loss = np.divide(*model.compute_gradients(tokens[:, :width], y[:, :width]))
        assert mean_loss == pytest.approx(np.average(losses, weights=LENGTHS))
        grad = model.graph.get_parameters()["embedding_1.weight"].grad
        np.testing.assert_allclose(grad, np.average(grads, 0, LENGTHS), atol=1e-12)


def test_forward_zeroes_padded_positions_and_inspection_omits_them():
    model = minidl.Model(make_sequence_config([POSITIONWISE_FC]))
    tokens = make_padded_tokens(LENGTHS)
    output = model.forward(tokens)
    assert (output.all(-1) == (tokens >= 0)).all()
    assert not output[tokens < 0].any()
    np.testing.assert_allclose(model.forward(tokens[1:2, :2]), output[1:2], atol=1e-6)
    np.testing.assert_array_equal(model.forward(tokens, layer="text"), tokens)
    row_counts = set()
    model.inspect_batch(tokens, tokens % 7, lambda node, tensor_kind, array: row_counts.add(len(array)))
    assert row_counts == {sum(LENGTHS)}


@pytest.mark.parametrize("body", BODIES)
def test_gradient_check_supports_tokens_and_several_inputs_and_outputs(body):
    layers = [*BODIES[body], {"name": "body", "type": "softmax"}]
    layers += [{"name": name, "inputs": ["body"], **head} for name, head in HEADS.items()]
    layers += [
        {"name": "row", "type": "data", "size": 3},
        {"name": "all", "type": "concat", "inputs": ["row", "mean"]},
    ]
    outputs = {name: {"loss": "mse"} for name in ("max", "first", "flat")} | {"all": {}, "body": {}}
    results = list(check_network(make_sequence_config(layers, 7, outputs=outputs)))
    assert not [str(result) for result in results if result.failure]
    assert sum("the loss of" in result.layer for result in results) == 5


def test_run_monitors_tokens_and_evaluates_only_valid_positions(cli, tmp_path):
    tokens = make_padded_tokens(np.arange(200) % 9 + 1)
    tags = np.where(tokens < 0, 0, 1 + tokens % 2)
    np.savez("tags.npz", x=tokens, y=tags)
    config = make_sequence_config([{**POSITIONWISE_FC, "size": 3}]).to_dict() | {
        "data": {"type": "arrays", "path": "tags.npz"},
        "optimizer": {"type": "adam", "lr": 1e-9},
        "train": {"epochs": 1},
        "monitor": {"layers": "all", "every": 1},
    }
    model = minidl.train(config, out="run")
    assert '"layer": "text"' in (tmp_path / "run" / "histograms.jsonl").read_text()
    np.savez("new.npz", x=tokens[:50], y=tags[:50])
    is_correct = model.forward(tokens[:50]).argmax(-1) == tags[:50]
    assert cli.evaluate("new.npz")["accuracy"] == pytest.approx(is_correct[tokens[:50] >= 0].mean())
