"""After validation on a split by time, the saved model is trained again, on the validation rows too."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.small_runs import call_during_step, read_log, read_run_files, resume_run, run_until_interrupted

import minidl
from minidl.training.trainer import RefitTrainer

ROW_COUNT = 400
NEW_SHOP_START = 360  # within the latest 15% of the rows
FILENAMES = ["best.safetensors", "last.safetensors", "metrics.jsonl", "splits.csv"]
CONFIG = {
    "layers": [
        {"type": "data", "size": 1},
        {"type": "fc", "size": 16, "act": "relu"},
        {"type": "fc", "size": 1},
    ],
    "loss": "mse",
    "optimizer": {"type": "adam", "lr": 0.03, "average": 0.2},
    "train": {"epochs": 12, "schedule": "cosine"},
    "data": {"type": "table", "path": "sales.csv", "target": "sales", "split": "time"},
}


@pytest.fixture
def table(cli):
    """Sales that depend on the price, and that are 10 higher in a shop that opens near the end."""
    rng = np.random.default_rng(0)
    is_new_shop = (np.arange(ROW_COUNT) >= NEW_SHOP_START) & (np.arange(ROW_COUNT) % 2 == 0)
    data_frame = pd.DataFrame({"price": rng.normal(size=ROW_COUNT)})
    data_frame["shop"] = np.where(is_new_shop, "new", rng.choice(["north", "south"], ROW_COUNT))
    data_frame["sales"] = 5 * data_frame["price"] + 10 * is_new_shop + rng.normal(0, 0.1, ROW_COUNT)
    data_frame.to_csv("sales.csv", index=False)
    return data_frame


def train(run_directory, *overrides, **keywords):
    return minidl.train(CONFIG, run_directory, overrides, quiet=True, **keywords)


def compute_new_shop_error(model, table):
    rows = table[table["shop"] == "new"]
    return np.abs(model.predict(rows).predictions - rows["sales"]).mean()


@pytest.mark.parametrize("fold_count", [1, 3])
def test_saved_model_learns_the_latest_rows_and_metrics_stay_held_out(cli, table, fold_count):
    validated_model = train("plain", "train.refit=false", f"train.folds={fold_count}")
    refitted_model = train("run", f"train.folds={fold_count}")
    assert compute_new_shop_error(validated_model, table) > 8
    assert compute_new_shop_error(refitted_model, table) < 2
    np.testing.assert_equal(minidl.load("run").state_dict(), refitted_model.state_dict())
    assert not Path("run/refit.safetensors").exists()

    assert read_log("run") == read_log("plain")
    summaries = [json.loads(Path(name, "summary.json").read_text()) for name in ("run", "plain")]
    assert summaries[0]["evaluations"] == summaries[1]["evaluations"]
    assert summaries[0]["refit"] == {"samples": ROW_COUNT, "epochs": 12}

    expected = cli.run("eval", "plain", "--json").stdout
    shutil.copy("run/best.safetensors", "copied.safetensors")
    pickle.loads(pickle.dumps(minidl.load("run"))).save("saved.safetensors")
    for path in ("run", "copied.safetensors", "saved.safetensors"):
        assert cli.run("eval", path, "--json").stdout == expected


def test_test_split_is_never_trained_on(table):
    model = train("run", "data.test=0.15")
    assert json.loads(Path("run/summary.json").read_text())["refit"]["samples"] == 340
    table.loc[340:, "sales"] += 100
    table.to_csv("sales.csv", index=False)
    np.testing.assert_equal(train("changed", "data.test=0.15").state_dict(), model.state_dict())


def test_refit_stops_at_the_best_epoch_if_later_ones_overfit(cli):
    noise = np.random.default_rng(0).normal(size=(ROW_COUNT, 11))
    pd.DataFrame(noise, columns=[*"abcdefghij", "sales"]).to_csv("sales.csv", index=False)
    train("run")
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["refit"]["epochs"] == summary["best_epoch"] < 12


def test_random_split_is_not_refitted(table):
    assert train("run", "data.split=random").validated_file is None


def halve_lr(model, metrics):
    model.optimizer.lr /= 2


def test_interrupted_refit_resumes_exactly(table):
    train("uninterrupted", callbacks=[halve_lr])
    run_until_interrupted(17, lambda: train("run", callbacks=[halve_lr]), RefitTrainer)
    assert Path("run/refit.safetensors").exists()
    resume_run("run")
    assert read_run_files("run", FILENAMES) == read_run_files("uninterrupted", FILENAMES)


def test_refit_repeats_the_learning_rates_of_callbacks(table, monkeypatch):
    rates = []
    call_during_step(monkeypatch, 15, lambda trainer: rates.append(trainer.model.optimizer.lr))
    train("run", callbacks=[halve_lr])
    assert rates == [0.015, 0.015]


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_adding_epochs_continues_validation_and_refits_again(table, is_interrupted):
    train("uninterrupted", "train.schedule=constant")
    overrides = ["train.schedule=constant", "train.epochs=3"]
    if is_interrupted:
        run_until_interrupted(5, lambda: train("run", *overrides), RefitTrainer)
    else:
        train("run", *overrides)
    resume_run("run", "train.epochs=12")
    assert read_run_files("run", FILENAMES) == read_run_files("uninterrupted", FILENAMES)


def test_refitted_classifier_keeps_the_calibration(table):
    table["sales"] = np.where(table["price"] > 1, "high", "low")
    table.to_csv("sales.csv", index=False)
    config = CONFIG | {"loss": {"type": "cross_entropy", "class_weights": "balanced"}}
    config["layers"] = [*CONFIG["layers"][:-1], {"type": "fc", "size": 2}]
    model = minidl.train(config, "run", quiet=True)
    assert model.pipeline.first_task.shifts
    assert model.pipeline.first_task.shifts == model.get_evaluation_model().pipeline.first_task.shifts
