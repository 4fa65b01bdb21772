"""`minidl sweep`, against the files of its trials."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import yaml

import minidl
from minidl.training.trainer import Trainer

LEARNING_RATES = "optimizer.lr=loguniform(1e-4,1)"


@pytest.fixture(autouse=True)
def config(cli):
    write_data()
    layers = [
        {"type": "data", "size": 4},
        {"type": "fc", "name": "hidden", "size": 8},
        {"type": "fc", "size": 1},
    ]
    sections = {"layers": layers, "loss": "mse", "optimizer": {"type": "adam"}, "train": {"epochs": 5}}
    Path("net.yaml").write_text(
        yaml.safe_dump(sections | {"data": {"type": "arrays", "path": "set.npz", "test": 0.2}})
    )


def write_data(seed=0):
    x = np.random.default_rng(seed).normal(size=(200, 4))
    np.savez("set.npz", x=x, y=x @ [1, 2, 3, 4] + np.sin(9 * x[:, 0]))


def read_trials(directory="out"):
    return json.loads(Path(directory, "sweep.json").read_text())["trials"]


def test_trials_share_a_split_and_are_ranked_on_validation_data(cli):
    arguments = ["net.yaml", LEARNING_RATES, "train.seed=int(0,99)", "layers.hidden.size=choice(4,16)"]
    result = cli.run("sweep", *arguments, "--trials", 10, "--out", "out")
    trials = read_trials()
    assert {trial["state"] for trial in trials} == {"complete", "pruned"}
    assert len({path.read_text() for path in Path("out").glob("*/splits.csv")}) == 1
    values = {}
    for number, trial in enumerate(trials, 1):
        run = Path(f"out/trial-{number}")
        assert (
            yaml.safe_load((run / "config.yaml").read_text())["optimizer"]["lr"]
            == trial["parameters"]["optimizer.lr"]
        )
        summary = json.loads((run / "summary.json").read_text())
        epoch_count = len((run / "metrics.jsonl").read_text().splitlines())
        assert (epoch_count < 5) == (trial["state"] == "pruned") == (summary["status"] == "pruned")
        for evaluation in summary["evaluations"]:
            assert evaluation["split"] == "validation"
            values[str(run)] = evaluation["scores"]["rmse"]
    best_run = min(values, key=values.get)
    assert f"The best is {best_run}," in result.stdout
    assert "selection-bias" in result.codes
    assert cli.run("compare", *(f"out/trial-{number}" for number in range(1, 11))).stdout in result.stdout
    assert json.loads(cli.run("eval", best_run, "--json").stdout)["samples"] == 40


def test_invalid_and_diverging_trials_do_not_end_the_sweep(cli):
    settings = ["optimizer.type=sgd", "optimizer.lr=choice(1e9,0.01)", "layers.hidden.size=choice(0,4)"]
    result = cli.run("sweep", "net.yaml", *settings, "--out", "out")
    assert sorted(trial["state"] for trial in read_trials()) == ["complete", "failed", "failed", "failed"]
    assert "trial-failed" in result.codes
    assert "all 1 trials failed" in cli.run_failing(
        "sweep", "net.yaml", settings[0], "optimizer.lr=choice(1e9)"
    )


def test_train_best_selects_the_metric(cli, diagnostics):
    best_run = minidl.sweep("net.yaml", [LEARNING_RATES, "train.best=r2"], 3, "out", quiet=True)
    values = [trial["value"] for trial in read_trials()]
    assert best_run == Path(f"out/trial-{np.argmax(values) + 1}")
    assert 0.9 < max(values) <= 1
    output = cli.run(
        "sweep", "net.yaml", LEARNING_RATES, "train.best=r2", "--trials", 3, "--out", "out"
    ).stdout
    assert output.split("out/trial-")[1].startswith(best_run.name[-1])


def test_a_stopped_or_killed_sweep_resumes_with_the_same_result(cli, monkeypatch):
    arguments = ["sweep", "net.yaml", LEARNING_RATES, "--trials", 3, "--out"]
    cli.run(*arguments, "expected")
    end_epoch = Trainer._end_epoch

    def interrupt_second_trial(trainer):
        if len(read_trials()) == 2 and trainer.progress.epoch == 3:
            shutil.copytree("out", "killed")  # the files as a kill would leave them
            signal.raise_signal(signal.SIGTERM)
        return end_epoch(trainer)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_end_epoch", interrupt_second_trial)
        assert cli.invoke(*arguments, "out").exit_code == 128 + signal.SIGTERM
    for directory in ("out", "killed"):
        cli.run(*arguments, directory)
        assert read_trials(directory) == read_trials("expected")
    assert "different search space" in cli.run_failing(
        "sweep", "net.yaml", "optimizer.lr=choice(1)", "--out", "out"
    )
    write_data(seed=1)
    assert "different data" in cli.run_failing(*arguments, "out")


def test_mistakes_are_rejected_before_anything_is_written(cli):
    assert "hidden" in cli.run_failing("sweep", "net.yaml", "layers.hiden.size=choice(4,8)", "--out", "out")
    assert "validation" in cli.run_failing(
        "sweep", "net.yaml", LEARNING_RATES, "data.validation=0", "--out", "out"
    )
    assert not Path("out").exists()
    Path("out").mkdir()
    Path("out/sweep.json").write_text("[]")
    assert "not minidl's" in cli.run_failing("sweep", "net.yaml", LEARNING_RATES, "--out", "out")
