"""Run directories and pickles written by the release with format 2, and what that release computed from them.

Each run was stopped after two of its four epochs. `expected.npz` holds the stopped run's predictions and
evaluation loss, and the validation losses of the same run without the interruption. The data is synthetic.
"""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import minidl
from minidl import cli
from minidl.plugins import load_plugin

FIXTURES = Path(__file__).with_name("format2")
RUN_NAMES = sorted(path.parent.name for path in FIXTURES.glob("*/run"))


@pytest.fixture(autouse=True)
def load_quantiles_plugin():
    load_plugin(Path(__file__).parents[2] / "examples/quantiles.py")


def get_data_path(name):
    (path,) = (FIXTURES / name).glob("data*")
    return path


def load_expected(name):
    return np.load(FIXTURES / name / "expected.npz")


def run_command(capsys, *arguments):
    """Run the command line in this process, and return its standard output."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit_info:
        cli.main([str(argument) for argument in arguments])
    captured = capsys.readouterr()
    assert exit_info.value.code == 0, captured.err
    return captured.out


def assert_same_values(actual, expected):
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
    else:
        np.testing.assert_array_equal(np.asarray(actual).astype(str), expected.astype(str))


def test_every_fixture_is_found():
    assert len(RUN_NAMES) == 16


@pytest.mark.parametrize("name", [name for name in RUN_NAMES if name != "characters"])
def test_predictions_are_unchanged(name):
    expected = load_expected(name)
    inputs = get_data_path(name) / "images" if name == "masks" else get_data_path(name)
    results = minidl.load(FIXTURES / name / "run").predict(inputs)
    if not isinstance(results, dict):
        results = {"output": results}
    for output_name, result in results.items():
        assert_same_values(result.predictions, expected[f"{output_name}.predictions"])
        if f"{output_name}.probabilities" in expected:
            assert_same_values(result.probabilities, expected[f"{output_name}.probabilities"])


def test_sampled_text_is_unchanged():
    model = minidl.load(FIXTURES / "characters/run")
    assert model.sample("the ", 40, seed=0) == load_expected("characters")["sample"]


@pytest.mark.parametrize("model_path", ["run", "run/best.safetensors"])
@pytest.mark.parametrize("name", RUN_NAMES)
def test_evaluation_uses_the_original_split(name, model_path, capsys):
    data_setting = f"data.path={get_data_path(name)}"
    output = run_command(capsys, "eval", FIXTURES / name / model_path, data_setting, "--json")
    assert json.loads(output)["loss"] == pytest.approx(float(load_expected(name)["eval_loss"]), rel=1e-3)


@pytest.mark.parametrize("name", RUN_NAMES)
def test_resumed_run_matches_the_uninterrupted_run(name, tmp_path, capsys):
    run_directory = shutil.copytree(FIXTURES / name / "run", tmp_path / "run")
    run_command(capsys, "report", run_directory)
    minidl.train(resume=run_directory, overrides=[f"data.path={get_data_path(name)}"], quiet=True)
    lines = (run_directory / "metrics.jsonl").read_text().splitlines()
    losses = [json.loads(line)["val_loss"] for line in lines]
    np.testing.assert_allclose(losses, load_expected(name)["val_losses"], rtol=2e-3)
    assert (run_directory / "splits.csv").read_bytes() == (FIXTURES / name / "run/splits.csv").read_bytes()
    run_command(capsys, "eval", run_directory)
    run_command(capsys, "compare", run_directory, FIXTURES / name / "run")


def load_pickle(name):
    return pickle.loads((FIXTURES / "pickles" / f"{name}.pickle").read_bytes())


def test_pickled_estimators_predict_the_same():
    expected = load_expected("pickles")
    data_frame = pd.read_csv(get_data_path("pickles"))
    classifier = load_pickle("classifier")
    assert_same_values(classifier.predict(data_frame), expected["classes"])
    assert_same_values(classifier.predict_proba(data_frame), expected["probabilities"])
    regressor = load_pickle("regressor")
    assert_same_values(regressor.predict(data_frame[["x", "weight"]].to_numpy()), expected["values"])


def test_saved_estimator_predicts_the_same():
    result = minidl.load(FIXTURES / "pickles/classifier.safetensors").predict(get_data_path("pickles"))
    assert_same_values(result.probabilities, load_expected("pickles")["probabilities"])


def test_pickled_model_predicts_the_same():
    result = load_pickle("model").predict(get_data_path("table_time"))
    assert_same_values(result.predictions, load_expected("table_time")["output.predictions"])
