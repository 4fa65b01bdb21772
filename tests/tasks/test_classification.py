import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from support.small_data import make_dense_config

import minidl
from minidl.tasks import TASKS


def test_a_class_that_is_never_predicted_is_reported(cli, diagnostics):
    rng = np.random.default_rng(0)
    y = np.repeat(["big", "large", "rare"], [300, 300, 20])
    np.savez("set.npz", x=rng.normal(size=(620, 2)) + 6 * (y == "big")[:, None], y=y)
    minidl.train(make_dense_config(2, 3, epochs=5), "run", quiet=True)
    for reported in (diagnostics, cli.run("eval", "run").diagnostics):
        assert any(entry.code == "class-never-predicted" and "'rare'" in entry.message for entry in reported)
    assert 'class="finding fine"' not in Path("run/report.html").read_text()


@pytest.mark.parametrize(
    ("activation", "loss", "output_count"),
    [("softmax", "cross_entropy", 2), ("sigmoid", "binary_cross_entropy", 1)],
)
def test_a_final_activation_is_not_applied_twice(cli, activation, loss, output_count):
    x = np.random.default_rng(0).normal(size=(200, 2))
    np.savez("set.npz", x=x, y=x[:, 0] > 0)
    config = make_dense_config(2, output_count, loss, epochs=5)
    logit_model = minidl.train(config, "logits", quiet=True)
    probability_model = minidl.train(config, "run", [f"layers.last.act={activation}"], quiet=True)
    probabilities = probability_model.predict(x).probabilities
    np.testing.assert_allclose(probabilities, logit_model.predict(x).probabilities, atol=1e-5)
    assert probabilities.max() > 0.95
    assert probability_model.forward(x).min() >= 0 > logit_model.forward(x).min()


@pytest.mark.parametrize("labels", [[10, 2, -7], [True, False], [3.0, 1.0], ["1", "b"]])
def test_labels_keep_their_type(cli, labels):
    y = np.array(labels * 30)
    x = np.eye(3)[np.arange(len(y)) % len(labels)] + np.random.default_rng(0).normal(0, 0.05, (len(y), 3))
    np.savez("set.npz", x=x, y=y)
    minidl.train(make_dense_config(3, len(labels)), "run", quiet=True)
    result = minidl.load("run").predict(x)
    assert (result.predictions == y).all() and set(result.classes) == set(labels)


def test_memory_is_linear_in_the_number_of_classes(cli, diagnostics):
    np.savez("set.npz", x=np.random.default_rng(0).normal(size=(4000, 2)), y=np.arange(4000) % 2000)
    tracemalloc.start()
    minidl.train(make_dense_config(2, 2000, epochs=1, validation=0.5), "run", quiet=True)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 110e6  # the network reserves 67 MB of address space; a confusion matrix takes 32 MB


@pytest.mark.parametrize("task_type", ["classification", "segmentation"])
def test_ties_go_to_the_first_class(task_type):
    task = TASKS[task_type](shape=(3,), classes=["a", "b", "c"], values=[7, 8, 9])
    probabilities = np.array([[0.2, 0.4, 0.4], [0.4, 0.2, 0.4], [0.3, 0.3, 0.4], [0.4, 0.4, 0.2]])
    assert task.decode_predictions(probabilities).tolist() == [8, 7, 9, 7]


def test_class_weights_change_the_decision_but_not_the_probabilities():
    task = TASKS["classification"](shape=(2,), classes=["common", "rare"], weights=[1.0, 4.0])
    table = task.table(np.array([[0.75, 0.25], [0.85, 0.15]]))
    assert table["prediction"].tolist() == ["rare", "common"]
    assert table["probability_rare"].tolist() == [0.25, 0.15]
