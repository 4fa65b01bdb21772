import numpy as np
import pytest
from support.small_data import make_dense_config, write_table

import minidl
from minidl.tasks import Targets, propose_task


def test_indicator_columns_are_multilabel(cli, diagnostics):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 3))
    np.savez("set.npz", x=x, y=(x > 0.5).astype(int))
    cli.init_and_train("set.npz")
    model = minidl.load("run")
    metrics = cli.evaluate()
    assert model.pipeline.task == "multilabel"
    assert metrics["f1"] > 0.9 > 0.6 > metrics["baseline"]["f1"]
    assert np.mean(model.predict(x).predictions == (x > 0.5)) > 0.95

    np.savez("set.npz", x=x, y=rng.random((400, 3)) < 0.2)
    minidl.train(make_dense_config(3, 3, "binary_cross_entropy"), "run", overwrite=True, quiet=True)
    assert "baseline-not-beaten" in cli.run("eval", "run").codes


@pytest.mark.parametrize("separator", [";", " ", ", ", "|", "#"])
def test_a_column_of_label_lists(cli, separator):
    x = np.random.default_rng(0).normal(size=(400, 3))
    cells = [separator.join(np.array(["sun", "rain", "wind"])[row > 0]) for row in x]
    write_table("t.csv", a=x[:, 0], b=x[:, 1], c=x[:, 2], tags=cells)
    cli.init_and_train("t.csv", "--target", "tags", overrides=["train.folds=1", "train.epochs=30"])
    is_predicted = [float(row["probability_rain"]) > 0.5 for row in cli.predict("t.csv")]
    assert np.mean(is_predicted == (x[:, 1] > 0)) > 0.9


@pytest.mark.parametrize(
    ("cells", "label_count"),
    [
        (["food#sport", "food", "money#travel", "sport#travel", "money"], 4),
        (["C++ python", "C# java", "C", "C java", "python java"], 5),
        (["sci-fi/crime", "crime", "black comedy/crime", "black comedy/sci-fi"], 3),
        (["['a b', 'c']", "['c']", "['a b', 'd']", "['c', 'd']", "[]"], 3),
        (["A+", "A", "B"], 3),
    ],
)
def test_a_requested_task_finds_the_separator(cells, label_count):
    targets = Targets(np.arange(50) % len(cells), cells)
    assert propose_task([targets], requested_type="multilabel").size == label_count


def test_fractions_under_binary_cross_entropy_are_regression_targets(cli):
    x = np.random.default_rng(0).random((200, 2))
    np.savez("set.npz", x=x, y=x)
    minidl.train(make_dense_config(2, 2, "binary_cross_entropy"), "run", quiet=True)
    assert cli.evaluate()["baseline"]["rmse"] == pytest.approx(12**-0.5, abs=0.05)
