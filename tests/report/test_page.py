import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.cli_runner import run_subprocess
from support.reports import ReportPage, decode_image_url, read_summary
from support.small_data import make_dense_config, write_table
from support.small_runs import call_during_step, create_small_config, train_small_run

import minidl
from minidl.errors import UserError
from minidl.report.page import write_report
from minidl.serialization.run_directory import RunDirectory
from minidl.utils.terminal import print_table

FORMAT_1 = Path(__file__).parents[1] / "compat/format1"


def train_on_arrays(directory, x, y, layers, **sections):
    np.savez(directory / "data.npz", x=x, y=y)
    config = create_small_config(
        layers=layers, data={"type": "arrays", "path": directory / "data.npz"}, monitor={}
    )
    minidl.train(config | sections, directory)
    return ReportPage(directory)


def test_report_of_a_successful_run(tmp_path):
    train_small_run(tmp_path, "train.epochs=20")  # enough to keep up with the linear baseline
    page = ReportPage(tmp_path)
    for expected in (
        "confusion matrix",
        "largest errors",
        "digit ",
        "6 \u00d7 6 \u00d7 6",
        "timers",
        "no dead units",
    ):
        assert expected in page.text
    assert {"polyline", "polygon", "img"} <= set(page.tags) and not {"script", "link"} & set(page.tags)
    assert all(url.startswith("data:image/png") for url in page.urls)
    (evaluation,) = read_summary(tmp_path)["evaluations"]
    accuracy = np.trace(evaluation["confusion"]) / evaluation["samples"]
    assert accuracy == pytest.approx(evaluation["scores"]["accuracy"])


def test_report_is_regenerated_during_a_run(tmp_path, monkeypatch):
    pages = []

    def regenerate_report(trainer):
        assert run_subprocess("report", tmp_path).returncode == 0
        pages.append(ReportPage(tmp_path))

    call_during_step(monkeypatch, 35, regenerate_report)
    train_small_run(tmp_path)
    assert "unfinished" in pages[0].text and "2 of 3" in pages[0].text


def test_truncated_last_line_is_skipped_and_a_damaged_log_is_named(tmp_path):
    train_small_run(tmp_path)
    run = RunDirectory(tmp_path)
    log_text = (tmp_path / "metrics.jsonl").read_text()
    (tmp_path / "metrics.jsonl").write_text(log_text + '{"epo')
    write_report(run, run.read_summary())
    assert "3 of 3" in ReportPage(tmp_path).text
    (tmp_path / "metrics.jsonl").write_text('{"epo\n' + log_text)
    with pytest.raises(UserError, match=f"{tmp_path} is damaged"):
        write_report(run, run.read_summary())


def test_class_and_layer_names_are_escaped(tmp_path, capsys):
    names = ["<script>alert(1)</script>", "[red]", "{{ 7 * 7 }}"]
    layers = [{"type": "data", "size": 2}, {"name": "[red]<b>\x1b[2J", "type": "fc", "size": 3}]
    page = train_on_arrays(
        tmp_path, np.random.default_rng(0).normal(size=(90, 2)), np.array(names * 30), layers
    )
    assert all(name in page.text for name in names) and "script" not in page.tags
    print_table(names, [names])
    output = "".join(capsys.readouterr())
    assert "[red]<b>\\x1b[2J" in output and "\x1b" not in output and output.count(names[0]) >= 2


def test_report_has_no_absolute_path(cli, tmp_path):
    x = np.random.default_rng(0).normal(size=60)
    write_table("set.csv", x=x, leak=x > 0, label=np.where(x > 0, "up", "down"))
    cli.init_and_train("set.csv", overrides=["train.epochs=1"])
    text = ReportPage("run").text
    assert "set.csv" in text and str(tmp_path) not in text


def test_regression_shows_predicted_against_actual(tmp_path):
    x = np.random.default_rng(0).random((200, 1))
    layers = [{"type": "data", "size": 1}, {"type": "fc", "size": 1}]
    page = train_on_arrays(tmp_path, x, 3 * x + 1, layers, loss="mse")
    assert "predicted against actual" in page.text and "RMSE" in page.text and page.tags.count("circle") >= 30


def test_each_regression_target_has_a_chart(tmp_path):
    x = np.random.default_rng(0).normal(size=(100, 2))
    layers = [{"type": "data", "size": 2}, {"type": "fc", "size": 2}]
    page = train_on_arrays(tmp_path, x, x * [1, 100] + [0, 5000], layers, loss="mse")
    assert " 1: predicted against actual" in page.text and " 2: predicted against actual" in page.text
    means = np.mean(read_summary(tmp_path)["evaluations"][0]["points"], 0)
    assert means == pytest.approx([0, 5000, 0, 5000], abs=2, rel=0.05)


def test_masks_are_overlaid_on_their_images(tmp_path):
    x = np.random.default_rng(0).normal(size=(100, 6, 9, 1))
    data_layer = {"type": "data", "image_conf": {"channels": 1, "img_size": 9, "img_size_y": 6}}
    layers = [data_layer, {"type": "conv", "num_filters": 2, "filter_size": 1}]
    page = train_on_arrays(tmp_path, x, (x[..., 0] > 0).astype(int), layers)
    assert "Dice" in page.text and len(page.urls) == 3 * 12 and "(not colored)" in page.text
    (evaluation,) = read_summary(tmp_path)["evaluations"]
    ((foreground, color),) = ((int(name), color) for name, color in evaluation["legend"] if color)
    assert len({sample["name"] for sample in evaluation["worst"]}) == 12
    for sample in evaluation["worst"]:
        image, target_overlay, _ = map(decode_image_url, sample["pictures"].values())
        is_foreground = (x[int(sample["name"][2:-1]), ..., 0] > 0) == foreground
        tinted = (image + np.frombuffer(bytes.fromhex(color), np.uint8)) / 2
        np.testing.assert_allclose(target_overlay, np.where(is_foreground[..., None], tinted, image), atol=1)


@pytest.mark.parametrize("name", ["arrays", "digits", "folders", "masks", "table"])
def test_format_1_run_is_rendered(cli, name):
    shutil.copytree(FORMAT_1 / name / "run", "run")
    cli.run("report", "run")
    assert "Learning curves" in ReportPage("run").text


def test_finished_format_1_run_keeps_its_results(cli):
    shutil.copytree(FORMAT_1 / "table/run", "run")
    sample = {"name": "set.csv:46", "truth": "3", "prediction": "5.1", "confidence": None, "pictures": {}}
    evaluation = {"split": "validation", "samples": 19, "headline": "rmse", "scores": {"rmse": 0.6165}}
    evaluation |= {"baseline": 0.77, "baseline_name": "the mean", "worst": [sample], "points": [[5.0, 5.2]]}
    summary = read_summary("run") | {"status": "finished", "evaluation": evaluation}
    Path("run/summary.json").write_text(json.dumps(summary))
    cli.run("report", "run")
    text = ReportPage("run").text
    assert all(expected in text for expected in ("0.6165", "set.csv:46", "predicted against actual"))
    assert "clearly beats" not in text and "0.6165" in cli.run("compare", "run").stdout


def test_ensemble_shows_each_folds_metric_and_one_member(cli):
    Path("net.yaml").write_text(json.dumps(create_small_config(monitor={})))
    output = cli.run("train", "net.yaml", "train.folds=3", "data.test=0", "--out", "run").stdout
    summary = read_summary("run")
    text = ReportPage("run").text
    fold_accuracies = [f"{accuracy:.2%}" for accuracy in cli.evaluate()["folds"]]
    assert len(fold_accuracies) == 3 and all(value in text and value in output for value in fold_accuracies)
    assert "fold2" not in text + output
    assert [layer["name"] for layer in summary["network"]].count("conv") == 1
    assert summary["parameters"] == 3 * sum(layer["parameters"] for layer in summary["network"])
    assert sum(timer["share"] for timer in summary["timers"]) == pytest.approx(1)


def test_long_run_prints_few_epochs_and_ends_with_its_result(cli, monkeypatch):
    monkeypatch.setattr("minidl.report.console.FAST_EPOCH_SECONDS", 1e9)
    x = np.random.default_rng(0).normal(size=(100, 2))
    np.savez("set.npz", x=x, y=1 * (x[:, 1] > 0))
    Path("net.yaml").write_text(json.dumps(make_dense_config(2, 2, epochs=61)))
    lines = cli.run("train", "net.yaml", "--out", "run").stdout.splitlines()
    epoch_lines = [line for line in lines if line.startswith("epoch") and "val" in line]
    assert len(epoch_lines) == 16 and epoch_lines[-1].startswith("epoch 61/61")
    assert lines[-1].startswith("trained in") and any(line.startswith("best model") for line in lines[-6:])


def test_texts_and_column_names_are_escaped(cli):
    rng = np.random.default_rng(0)
    words = rng.choice(["<i>good</i>", "bad", "the", "a", "film", "was", "long", "very"], (120, 7))
    columns = {"<script>": rng.normal(size=120), "review": list(map(" ".join, words))}
    write_table("set.csv", **columns, liked=np.where((words == "bad").any(1), "<b>no", "yes"))
    cli.init_and_train("set.csv", "--target", "liked", "--pretrained", "none", overrides=["train.epochs=2"])
    page = ReportPage("run")
    (evaluation,) = read_summary("run")["evaluations"]
    assert {column["name"] for column in evaluation["importance"]["columns"]} == set(columns)
    assert all(sample["text"] in columns["review"] for sample in evaluation["worst"])
    assert (
        all(text in page.text for text in ("<script>", "<i>good</i>", "<b>no")) and "script" not in page.tags
    )
