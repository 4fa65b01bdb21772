import shutil
from pathlib import Path

import numpy as np
import pytest
from support.reports import read_summary
from support.small_data import make_dense_config, write_table
from support.small_runs import call_during_step, read_log

import minidl


def train_run(name, *overrides, config=None):
    minidl.train(config or make_dense_config(3, 2, epochs=3), name, overrides, quiet=True)


def get_first_words(text):
    return [line.split()[0] for line in text.splitlines() if line[:1].isalpha()]


@pytest.fixture
def x(cli):
    """The inputs of set.npz, which has classes, and of numbers.npz."""
    x = np.random.default_rng(0).normal(size=(300, 3))
    np.savez("set.npz", x=x, y=1 * (x[:, 0] > 0))
    np.savez("numbers.npz", x=x, y=x[:, 0])
    return x


@pytest.mark.parametrize(
    "config", [make_dense_config(3, 2, epochs=3), make_dense_config(3, 1, "mse", 3, path="numbers.npz")]
)
def test_best_run_comes_first_with_the_settings_that_differ(cli, x, config):
    train_run("slow", "optimizer.lr=1e-6", config=config)
    train_run("fast", "layers.last.lr_scale=2", config=config)
    output = cli.run("compare", "slow", "fast").stdout
    assert get_first_words(output) == ["Evaluated", "run", "fast", "slow"]
    fast_line, slow_line = output.splitlines()[-2:]
    assert fast_line.endswith("  optimizer.lr=0.01 layers.last.lr_scale=2")
    assert slow_line.endswith("optimizer.lr=1e-06")


def test_other_data_splits_and_metrics_get_separate_tables(cli, x):
    np.savez("other.npz", x=x[::-1], y=1 * (x[:, 0] > 0))
    train_run("base")
    train_run(
        "linear",
        config=make_dense_config(3, 2, epochs=3) | {"layers": make_dense_config(3, 2)["layers"][::2]},
    )
    train_run("seed", "train.seed=1")
    train_run("other", "data.path=other.npz")
    train_run("test", "data.test=0.2")
    train_run("numbers", config=make_dense_config(3, 1, "mse", 1, path="numbers.npz"))
    output = cli.run("compare", "seed", "base", "other", "test", "numbers", "linear").stdout
    first_table, *other_tables = output.split("\n\n")
    assert set(get_first_words(first_table)[2:]) == {"base", "linear"} and "layers=2" in first_table
    reasons = {get_first_words(table)[-1]: table.splitlines()[0].partition(": ")[2] for table in other_tables}
    assert reasons == {
        "seed": "other data, or another split of it.",
        "other": "other data, or another split of it.",
        "test": "test samples, not validation ones.",
        "numbers": "another metric.",
    }


def test_same_rows_with_other_preprocessing_are_comparable(cli, x):
    write_table("set.csv", a=x[:, 0], b=x[:, 1], c=x[:, 2], trend=np.where(x[:, 0] > 0, "up", "down"))
    cli.init_and_train("set.csv", "--target", "trend", overrides=["train.epochs=2"])
    cli.run("train", "net.yaml", "train.epochs=2", "data.exclude=[a]", "--out", "ablated")
    output = cli.run("compare", "ablated", "run").stdout
    assert get_first_words(output) == ["Evaluated", "run", "run", "ablated"]
    assert output.endswith('  data.exclude=["a"]\n') and "size" not in output


def test_dice_over_other_classes_is_another_metric(cli):
    x = np.random.default_rng(0).normal(size=(40, 4, 4, 1))
    np.savez("set.npz", x=x, y=np.digitize(x[..., 0], [-0.5, 0.5]))
    image = {"type": "data", "image_conf": {"channels": 1, "img_size": 4}}
    config = make_dense_config(0, 0, epochs=1) | {
        "layers": [image, {"type": "conv", "num_filters": 3, "filter_size": 1}]
    }
    train_run("all", config=config)
    train_run("foreground", "data.task={type: segmentation, background: '0'}", config=config)
    assert "Not comparable with all: another metric" in cli.run("compare", "all", "foreground").stdout


def test_unfinished_and_format_1_runs(cli, x, monkeypatch):
    def copy_run(trainer):
        shutil.copytree("finished", f"at{trainer.progress.step}")

    call_during_step(monkeypatch, 1, copy_run)
    call_during_step(monkeypatch, 10, copy_run)
    train_run("finished", "train.batch_size=32")
    digits_run, table_run = (
        Path(__file__).parents[1] / "compat/format1" / name / "run" for name in ("digits", "table")
    )
    output = cli.run("compare", "finished", "at0", "at9", digits_run, table_run).stdout
    line = next(line for line in output.split("\n\n")[0].splitlines() if line.startswith("at9"))
    assert f"{read_log('at9')[0]['val_accuracy']:.2%}" in line and "1 of 3 (unfinished)" in line
    assert "at0 (unfinished) has no held-out metric" in output
    assert f"{read_log(table_run)[read_summary(table_run)['best_epoch'] - 1]['val_rmse']:.4g}" in output
    assert output.count("Not comparable") == 2


def test_directory_that_is_no_run_is_named(cli):
    assert "nothing is not a run directory" in cli.run_failing("compare", "nothing")
