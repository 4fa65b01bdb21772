"""The linear baseline's solver and features against scikit-learn's, and its use of the splits."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse
from scipy.special import softmax
from sklearn import linear_model
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from support.small_data import make_dense_config, write_table

import minidl
from minidl.kernels.sparse_matrix import SparseMatrix
from minidl.training import linear_baseline
from minidl.training.data_loading import load_config_data
from minidl.training.linear_features import PooledValues, TermFrequencies
from minidl.training.linear_model import Features, LinearProblem

pytestmark = pytest.mark.usefixtures("diagnostics")


@pytest.mark.parametrize("link", [None, "sigmoid", "softmax", "exp"])
def test_the_solver_converges_to_scikit_learns_solution(link):
    rng = np.random.default_rng(0)
    dense = rng.standard_normal((200, 5)).astype(np.float32)
    entries = sparse.random_array((200, 8), density=0.3, dtype=np.float32, rng=rng)
    x = np.hstack([dense, entries.toarray()]).astype(float)
    scores = x @ rng.standard_normal((13, 3)) / 3 + rng.standard_normal((200, 3)) / 2 + [1, 0, 0]
    row_weights = rng.integers(3, size=(2, 200)).astype(float)
    y = {None: scores[:, 0], "sigmoid": scores[:, 0] > 0, "exp": np.exp(scores[:, 0])}.get(link)
    targets = np.eye(3)[y := scores.argmax(1)] if y is None else y[:, None]
    features = Features([dense, SparseMatrix(entries.row, entries.col, entries.data, entries.shape)])
    weights = np.zeros((2, targets.shape[1], 14), np.float32)
    penalties = np.array([0.5, 4])
    logits = LinearProblem(features, targets, link).minimize_loss(weights, row_weights, penalties, 100)
    for index, penalty in enumerate(penalties):
        reference = {
            None: linear_model.Ridge(penalty),
            "exp": linear_model.PoissonRegressor(alpha=penalty / row_weights[index].sum(), tol=1e-8),
        }.get(link, linear_model.LogisticRegression(alpha=penalty, tol=1e-8))
        reference.fit(x, y, row_weights[index])
        np.testing.assert_allclose(weights[index, :, 1:], np.atleast_2d(reference.coef_), atol=2e-3)
        if link == "softmax":
            np.testing.assert_allclose(softmax(logits[index].T, 1), reference.predict_proba(x), atol=1e-3)
        else:
            np.testing.assert_allclose(
                logits[index, 0], x @ reference.coef_.ravel() + reference.intercept_, atol=5e-3
            )


def test_tf_idf_matches_scikit_learns():
    rng = np.random.default_rng(0)
    tokens = rng.integers(12, size=(60, 15), dtype=np.int32)
    tokens[np.arange(15) >= rng.integers(16, size=(60, 1))] = -1
    texts = [" ".join(f"t{token}" for token in row if token >= 0) for row in tokens]
    extractor = TermFrequencies((15,), 12)
    extractor.fit([extractor.extract(tokens[:25]), extractor.extract(tokens[25:40])], 1000)
    matrix = extractor.transform([extractor.extract(tokens)])
    actual = matrix @ np.eye(matrix.shape[1], dtype=np.float32)
    reference = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True).fit(texts[:40])
    expected = reference.transform(texts).toarray()
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual @ actual.T, expected @ expected.T, atol=1e-5)  # in any column order


def test_pooling_gives_means_and_deviations_of_cells():
    images = np.random.default_rng(0).standard_normal((2, 32, 64, 3)).astype(np.float32)
    means = images.reshape(2, 16, 2, 16, 4, 3).mean((2, 4)).reshape(2, -1)
    deviations = images.reshape(2, 4, 8, 4, 16, 3).std((2, 4)).reshape(2, -1)
    np.testing.assert_allclose(
        PooledValues((32, 64, 3)).extract(images), np.hstack([means, 4 * deviations]), atol=1e-5
    )


def load_arrays(tmp_path, x, y, folds=1):
    np.savez(tmp_path / "set.npz", x=x, y=y)
    config = make_dense_config(x.shape[1], 1, "mse", path=str(tmp_path / "set.npz"))
    config["train"]["folds"] = folds
    return load_config_data(minidl.build(config).config)


def predict_linear_baseline(data):
    baseline = linear_baseline.fit_linear_baseline(data.train, data.val, data.pipeline.first_task.name)
    return baseline.predict(np.arange(len(data.val)))[:, 0], baseline.name


def make_regression(row_count, column_count, noise):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((row_count, column_count))
    return x, 50 + x @ rng.standard_normal(column_count) + noise * rng.standard_normal(row_count)


@pytest.mark.parametrize("noise", [0.5, 10, 100])
def test_the_error_is_that_of_cross_validated_ridge(tmp_path, noise):
    x, y = make_regression(300, 60, noise)
    data = load_arrays(tmp_path, x, y, folds=5)
    predicted, _ = predict_linear_baseline(data)
    reference = linear_model.RidgeCV(np.logspace(-2, 5, 15))
    expected = cross_val_predict(reference, x, y, cv=PredefinedSplit(data.val.folds))
    assert np.std(predicted - y) == pytest.approx(np.std(expected - y), rel=0.03)


@pytest.mark.parametrize("folds", [1, 4])
def test_predictions_do_not_depend_on_the_evaluated_targets(tmp_path, folds):
    data = load_arrays(tmp_path, *make_regression(120, 40, 5), folds)
    is_evaluated = np.ones(len(data.val), bool) if folds == 1 else data.val.folds == 2
    before, _ = predict_linear_baseline(data)
    next(iter(data.val.samples.targets.values()))[data.val.rows[is_evaluated]] *= -1
    after, _ = predict_linear_baseline(data)
    np.testing.assert_array_equal(after[is_evaluated], before[is_evaluated])
    assert (after[~is_evaluated] != before[~is_evaluated]).all()


def test_large_data_is_subsampled_and_says_so(tmp_path, monkeypatch):
    x, y = make_regression(3000, 4, 0.1)
    data = load_arrays(tmp_path, x, y)
    monkeypatch.setattr(linear_baseline, "MAX_FEATURE_VALUES", 2000)
    predicted, name = predict_linear_baseline(data)
    assert name.endswith(f"fitted on {512 / len(data.train):.1%} of the training samples")
    assert np.std(predicted - y[data.val.rows]) < 0.12


def test_train_the_report_and_eval_show_the_same_baseline(cli):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, 400))
    write_table("t.csv", a=a, b=b, label=np.where(a + b > 0, "up", "down"))
    result = cli.init_and_train(
        "t.csv", "--target", "label", overrides=["train.epochs=1", "train.folds=1", "optimizer.lr=1e-6"]
    )
    (evaluation,) = json.loads(Path("run/summary.json").read_text())["evaluations"]
    accuracy, name = evaluation["linear_baseline"], evaluation["linear_baseline_name"]
    assert accuracy > 0.95 and "linear-model-better" in result.codes
    assert f"linear baseline: {accuracy:.2%}, by {name}" in result.stdout
    assert f"{accuracy:.2%}" in Path("run/report.html").read_text()
    assert cli.evaluate()["linear_baseline"].items() >= {"accuracy": accuracy, "name": name}.items()
    assert name in cli.run("eval", "run").stdout
    assert "linear_baseline" not in cli.evaluate("t.csv")


def test_a_network_that_learns_an_interaction_beats_the_baseline(cli):
    a, b = np.random.default_rng(0).standard_normal((2, 400))
    write_table("t.csv", a=a, b=b, y=a * b)
    result = cli.init_and_train("t.csv", "--target", "y", overrides=["train.folds=1"])
    metrics = cli.evaluate()
    assert metrics["r2"] > 0.5 > metrics["linear_baseline"]["r2"]
    assert "linear-model-better" not in result.codes


def test_a_reconstruction_has_none(tmp_path):
    np.savez(tmp_path / "set.npz", x=make_regression(100, 4, 1)[0])
    config = make_dense_config(4, 4, "mse", path=str(tmp_path / "set.npz"), reconstruct=True)
    data = load_config_data(minidl.build(config).config)
    assert linear_baseline.fit_linear_baseline(data.train, data.val, data.pipeline.first_task.name) is None


def test_ids_are_one_hot_and_unknown_ones_get_the_intercept():
    extractor = TermFrequencies((1,), 10)
    extractor.fit([extractor.extract(np.array([[3], [7], [3]]))], 100)
    weights = np.array([[[0.01, 2, 5]]], np.float32)
    for ids, expected in (([7, 3, 9], [6, 3, 1]), ([-1, 0], [1, 1])):
        features = Features([extractor.transform([extractor.extract(np.array(ids)[:, None])])])
        assert features.compute_logits(weights).ravel() == pytest.approx(expected)
