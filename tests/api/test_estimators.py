"""The scikit-learn estimators, and training on data in memory."""

import os

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from support.small_data import make_dense_config
from support.texts import make_reviews

import minidl
from minidl.diagnostics import DiagnosticWarning

FAST_TRAINING = ("train.epochs=8", "train.folds=1")
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": "repeating rows changes the batches, and so the weights",
}


@parametrize_with_checks(
    [minidl.Classifier(overrides=FAST_TRAINING), minidl.Regressor(overrides=FAST_TRAINING)],
    expected_failed_checks=lambda estimator: EXPECTED_FAILURES,
)
@pytest.mark.filterwarnings("ignore")
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


def make_sales(count=300):
    rng = np.random.default_rng(0)
    data_frame = pd.DataFrame({"town": rng.choice(["Oslo", "Lyon"], count), "size": rng.normal(size=count)})
    price = 100 + 10 * data_frame["size"] + 30 * (data_frame["town"] == "Oslo")
    data_frame.loc[::20, "size"] = np.nan
    return data_frame, price


def test_saved_estimator_predicts_the_same_from_the_command_line(cli):
    data_frame, price = make_sales()
    labels = np.where(price > 115, "NA", "na")  # a file's reader would take these for missing values
    model = minidl.Classifier().fit(data_frame, labels)
    assert model.score(data_frame[["size", "town"]], labels) > 0.95 and not os.listdir()
    model.save("run")
    data_frame.to_csv("new.csv", index=False)
    probabilities = [float(row["probability_na"]) for row in cli.predict("new.csv")]
    np.testing.assert_allclose(probabilities, model.predict_proba(data_frame)[:, 1], atol=1e-6)
    assert "<table>" in minidl.load("run")._repr_html_() and "parameters" in repr(model.model_)


def test_pipeline_and_parallel_grid_search():
    x = np.random.default_rng(0).normal(size=(120, 3))
    y = 50 * x[:, 0]
    assert (
        cross_val_score(
            make_pipeline(StandardScaler(), minidl.Regressor(overrides=FAST_TRAINING)), x, y, cv=2
        ).min()
        > 0.5
    )
    choices = [(*FAST_TRAINING, "optimizer.lr=0"), FAST_TRAINING]
    search = GridSearchCV(minidl.Regressor(), {"overrides": choices}, cv=2, n_jobs=2).fit(x, y)
    assert search.best_params_ == {"overrides": FAST_TRAINING}


def test_sample_weights_shift_the_probabilities():
    x, y = np.random.default_rng(0).normal(size=(600, 1)), np.arange(600) % 2
    probabilities = (
        minidl.Classifier(overrides=FAST_TRAINING).fit(x, y, sample_weight=1 + 3 * y).predict_proba(x)
    )
    assert probabilities[:, 1].mean() == pytest.approx(0.8, abs=0.05)


@pytest.mark.parametrize("shape", [(40, 2), (8, 8, 3)])
def test_signals_and_images(shape):
    y = np.arange(60) % 2
    x = np.random.default_rng(0).normal(size=(60, *shape)).cumsum(1) + 9 * y.reshape(-1, *[1] * len(shape))
    model = minidl.Classifier(pretrained="none", overrides=["train.epochs=12"]).fit(x, y)
    assert model.model_.pipeline.input_shape == shape and model.score(x, y) > 0.9


def test_custom_config():
    x = np.random.default_rng(0).normal(size=(200, 2))
    model = minidl.Classifier(make_dense_config(2, 2), ["layers.fc_1.size=5"]).fit(x, x[:, 0] > 0)
    assert model.model_.state_dict()["fc_1.weight"].shape == (5, 2) and model.score(x, x[:, 0] > 0) > 0.9


def test_train_takes_arrays_and_a_callback_can_stop_it(cli):
    x, accuracies = np.random.default_rng(0).normal(size=(200, 2)), []

    def stop_after_three_epochs(model, metrics):
        accuracies.append(metrics["val_accuracy"])
        return metrics["epoch"] == 3

    config = {key: value for key, value in make_dense_config(2, 2, epochs=5).items() if key != "data"}
    minidl.train(config, "run", data=(x, x[:, 0] > 0), callbacks=[stop_after_three_epochs], quiet=True)
    assert len(accuracies) == 3 and accuracies[-1] > 0.8
    minidl.train(resume="run", data=(x, x[:, 0] > 0), callbacks=[stop_after_three_epochs], quiet=True)
    assert len(accuracies) == 5


def test_train_takes_a_data_frame_with_its_target(cli):
    data_frame, price = make_sales()
    config = make_dense_config(1, 1, "mse") | {"data": {"type": "table", "target": "price"}}
    model = minidl.train(config, "run", data=data_frame.assign(price=price), quiet=True)
    assert np.median(abs(model.predict(data_frame).predictions - price)) < 2


def test_override_outside_a_list_is_rejected():
    x, override = np.eye(4), "train.epochs=3"
    for call in (
        lambda: minidl.build("digits", overrides=override),
        lambda: minidl.train("digits", overrides=override),
        lambda: minidl.Regressor(overrides=override).fit(x, x[0]),
    ):
        with pytest.raises(minidl.ConfigError, match=r"write \['train.epochs=3'\]"):
            call()


def test_export_of_an_estimator_names_its_model_attribute(tmp_path):
    with pytest.raises(minidl.UserError, match=r"not Classifier.*model_"):
        minidl.export_onnx(minidl.Classifier(), tmp_path / "model.onnx")


@pytest.mark.parametrize("to_container", [list, np.array, pd.Series])
def test_sequence_of_texts_is_one_text_column(to_container):
    texts, labels = make_reviews(260)
    model = minidl.Classifier(pretrained="none", overrides=FAST_TRAINING)
    model.fit(to_container(texts[:200]), labels[:200])
    assert model.score(to_container(texts[200:]), labels[200:]) > 0.9
    assert model.model_.predict(texts[200:]).predictions.tolist() == model.predict(texts[200:]).tolist()


def test_excluded_column_is_reported_once_as_a_warning():
    data_frame, price = make_sales()
    with pytest.warns(DiagnosticWarning) as caught:
        minidl.Regressor(overrides=FAST_TRAINING).fit(data_frame.assign(version=1), price)
    assert [warning.message.diagnostic.code for warning in caught] == ["column-excluded"]
    assert "version" in str(caught[0].message)


@pytest.mark.parametrize(("random_state", "expected"), [(None, 5), (0, 0), (np.int64(3), 3)])
def test_random_state_replaces_the_configs_seed(random_state, expected):
    x = np.random.default_rng(0).normal(size=(20, 2))
    config = make_dense_config(2, 2) | {"train": {"epochs": 1, "seed": 5}}
    model = minidl.Classifier(config, random_state=random_state).fit(x, x[:, 0] > 0)
    assert model.model_.config.train.seed == expected
