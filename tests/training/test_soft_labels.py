import numpy as np
import pytest
from support.small_runs import read_log

import minidl
from minidl.errors import UserError
from minidl.training.losses import LOSSES

LAYERS = [{"type": "data", "size": 4}, {"type": "fc", "size": 3}]


@pytest.mark.parametrize("shape", [(3,), (4, 2, 3)])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.2, "class_weights": [1, 2, 0.5]}])
def test_loss_is_the_expectation_over_hard_labels(shape, options):
    rng = np.random.default_rng(0)
    loss = LOSSES.create({"type": "cross_entropy", **options})
    loss.setup(shape, np.float64)
    logits = rng.standard_normal((5, *shape)) * 30
    probabilities = rng.dirichlet(np.ones(3))
    gradient = np.empty_like(logits)
    expected_total, expected_gradient = 0, 0
    for label, probability in enumerate(probabilities):
        total, weight = loss.compute(logits, np.full(logits.shape[:-1], label), gradient)
        expected_total += probability * total
        expected_gradient += probability * weight * gradient
    targets = loss.prepare_targets(np.broadcast_to(probabilities, logits.shape), 5)
    total, weight = loss.compute(logits, targets, gradient)
    assert (total, weight) == (pytest.approx(expected_total), logits.size // 3)
    np.testing.assert_allclose(weight * gradient, expected_gradient, atol=1e-9)


@pytest.mark.parametrize("row", [[0.5, 0.6, 0], [1.5, -0.5, 0], [np.nan, 0, 1]])
def test_rows_that_are_not_probabilities_are_rejected(row):
    with pytest.raises(UserError, match=r"sample 1 .* sum to 1"):
        minidl.build({"layers": LAYERS}).train_batch(np.zeros((2, 4)), [[1, 0, 0], row])


def test_one_hot_rows_equal_labels_in_a_padded_sequence():
    layers = [
        {"type": "data", "token_conf": {"vocabulary": 5, "length": 4}},
        {"type": "embedding", "size": 3},
    ]
    tokens = np.array([[1, 2, -1], [3, 4, 0]])
    labels = np.array([[0, 2, -1], [1, 1, 0]])
    one_hot = labels[..., None] == np.arange(3)
    losses = [minidl.build({"layers": layers}).train_batch(tokens, y) for y in (labels, one_hot)]
    assert losses[0] == pytest.approx(losses[1])


@pytest.mark.parametrize("file_type", ["arrays", "table"])
def test_model_learns_the_probabilities_in_the_data(tmp_path, file_type):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((300, 4))
    y = np.exp(x[:, :3]) / np.exp(x[:, :3]).sum(1, keepdims=True)
    np.savez(tmp_path / "arrays.npz", x=x, y=y)
    np.savetxt(tmp_path / "table.csv", np.hstack([x, y]), "%.5f", ",", header="a,b,c,d,p,q,r", comments="")
    data = {"type": "arrays", "path": str(tmp_path / "arrays.npz")}
    inputs = x
    if file_type == "table":
        inputs = tmp_path / "table.csv"
        data = {"type": "table", "path": str(inputs), "target": ["p", "q", "r"]}
    config = {"layers": LAYERS, "data": data, "optimizer": {"type": "adam", "lr": 0.05}}
    model = minidl.train(config, tmp_path / "run", ["train.epochs=20", "train.schedule=cosine"], quiet=True)
    assert np.abs(model.predict(inputs).probabilities - y).mean() < 0.02
    assert read_log(tmp_path / "run")[-1]["val_accuracy"] > 0.85


@pytest.mark.parametrize("loss", ["cross_entropy", "kl_divergence"])
def test_held_out_split_may_have_hard_labels(tmp_path, loss):
    x = np.random.default_rng(0).standard_normal((300, 4))
    y = np.exp(x[:, :3]) / np.exp(x[:, :3]).sum(1, keepdims=True)
    np.savez(tmp_path / "data.npz", x_train=x[:200], y_train=y[:200], x_val=x[200:], y_val=y[200:].argmax(1))
    config = {"layers": LAYERS, "loss": loss, "optimizer": {"type": "adam", "lr": 0.05}}
    minidl.train(
        config | {"data": {"type": "arrays", "path": str(tmp_path / "data.npz")}},
        tmp_path / "run",
        quiet=True,
    )
    assert read_log(tmp_path / "run")[-1]["val_accuracy"] > 0.9


def test_data_error_names_the_sample(tmp_path):
    y = np.full((20, 3), 1 / 3)
    y[7, 0] = 0.9
    with pytest.raises(UserError, match=r"7.*sum to 1\.567"):
        minidl.train({"layers": LAYERS}, tmp_path / "run", data=(np.arange(80.0).reshape(20, 4), y))
