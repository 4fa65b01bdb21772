"""The config that `init` writes for a table learns well, and does not learn from leaks."""

import numpy as np
import pandas as pd
import pytest

import minidl


def generate_amounts(row_count, seed):
    """Return features, and a skewed amount that depends on a step, a product and a category."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.random((row_count, 6)).round(4), columns=list("abcdef"))
    frame["a"] = frame.a.round(1)
    frame["town"] = rng.choice(["Bonn", "Lyon", "Oslo"], row_count)
    return frame, np.exp(1.5 * (frame.a > 0.7) + 2 * frame.b * frame.c + 0.5 * (frame.town == "Oslo"))


@pytest.mark.parametrize("has_outliers", [False, True])
def test_skewed_amount_is_learned_without_bias_despite_outliers(cli, has_outliers):
    frame, amounts = generate_amounts(1500, 0)
    frame["y"] = amounts * np.random.default_rng(1).gamma(25, 1 / 25, 1500)
    if has_outliers:
        frame.loc[0, "b"] = 1e12
        frame.loc[1, "y"] = 1e9
    frame.to_csv("t.csv", index=False)
    cli.init_and_train("t.csv")
    model = minidl.load("run")
    assert model.config.loss["type"] == "poisson"
    new_frame, new_amounts = generate_amounts(1000, 2)
    assert np.mean((model.predict(new_frame).predictions - new_amounts) ** 2) < 0.05 * new_amounts.var()
    assert model.predict(frame[2:]).predictions.mean() == pytest.approx(frame.y[2:].mean(), rel=0.03)


def test_two_informative_columns_are_found_among_more_columns_than_rows(cli):
    values = np.random.default_rng(0).standard_normal((500, 300)).round(3)
    frame = pd.DataFrame(values).add_prefix("gene ").assign(y=1 * (values[:, 7] + values[:, 90] > 0))
    frame[:250].to_csv("t.csv", index=False)
    cli.init_and_train("t.csv")
    assert np.mean(minidl.load("run").predict(frame[250:]).predictions == frame.y[250:]) > 0.85


@pytest.mark.parametrize("name", ["user_id", "code"])
def test_integer_ids_and_categoricals_are_learned_as_categories(diagnostics, name):
    rng = np.random.default_rng(0)
    ids = rng.integers(150, size=1500)
    targets = rng.normal(size=150)[ids] + rng.normal(0, 0.2, 1500)
    frame = pd.DataFrame({name: ids if name == "user_id" else pd.Categorical(ids), "noise": rng.random(1500)})
    regressor = minidl.Regressor(overrides=["train.folds=2"]).fit(frame[:1200], targets[:1200])
    assert regressor.score(frame[1200:], targets[1200:]) > 0.7


def test_stored_pandas_index_does_not_leak_sorted_labels(cli):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"a": rng.normal(size=300), "b": rng.normal(size=300), "label": np.repeat(list("xyz"), 100)}
    )
    frame[frame.a > -1.5].to_parquet("t.parquet")
    frame[frame.a > -1.5].sample(frac=1, random_state=0).to_csv("t.csv")
    for path in ("t.parquet", "t.csv"):
        cli.init_and_train(path, overrides=["train.epochs=10", "train.folds=2"])
        assert cli.evaluate()["accuracy"] < 0.5


def test_datetime_index_is_the_time_and_a_trend_continues(diagnostics):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"noise": rng.random(500)}, pd.date_range("2020-01-01", periods=500))
    targets = np.arange(500) + rng.normal(0, 3, 500)
    regressor = minidl.Regressor(overrides=["train.folds=2"]).fit(frame[:400], targets[:400])
    assert regressor.model_.config.data["split"] == "time"
    assert np.abs(regressor.predict(frame[400:]) - targets[400:]).mean() < 15  # a constant is off by 50


def test_datetime_index_of_independent_rows_is_not_an_input(diagnostics):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.random(60)}, pd.date_range("2020-01-01", periods=60))
    regressor = minidl.Regressor(overrides=["train.epochs=1"]).fit(frame, frame.a)
    np.testing.assert_array_equal(regressor.predict(frame), regressor.predict(frame.reset_index(drop=True)))
