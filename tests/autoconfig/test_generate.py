import json
from pathlib import Path

import numpy as np
import pytest
from support.datasets import write_class_directories
from support.small_data import write_table
from support.texts import make_reviews

import minidl
from minidl.config import load_config


def test_repeated_target_is_one_output(cli):
    write_table("rows.csv", size=np.random.default_rng(0).random(40), grade=["a", "b"] * 20)
    result = cli.run("init", "rows.csv", "--target", "grade", "--target", "grade", "--out", "net.yaml")
    assert [diagnostic.code for diagnostic in result.diagnostics].count("task-selected") == 1
    assert not load_config("net.yaml").outputs
    assert "exists" in cli.run_failing("init", "rows.csv", "--out", "net.yaml")


def test_override_of_one_input_keeps_the_inferred_options_of_all(cli):
    texts, labels = make_reviews(40)
    write_table("rows.csv", review=texts, shop=["north", "south", "east", "west"] * 10, label=labels)
    override = "data.inputs.location={column: shop, type: sentences}"
    cli.init_and_train(
        "rows.csv", "--pretrained", "none", override, overrides=["train.epochs=1", "train.folds=1"]
    )
    inputs = minidl.load("run").config.data["inputs"]
    assert inputs["location"] | {"column": "review"} == inputs["reads_review"]


@pytest.mark.parametrize(
    ("input_shape", "targets", "expected"),
    [
        ((30, 5), np.linspace(0, 1, 60).reshape(30, 2), ("regression", 2)),
        ((30, 3, 9, 9), np.eye(3)[np.arange(30) % 3], ("classification", 3)),
        ((30, 9, 10), np.arange(2700).reshape(30, 9, 10) % 4, ("segmentation", 4)),
        ((30, 8, 8, 1), np.linspace(0, 1, 1920).reshape(30, 8, 8), ("regression", 1)),
    ],
)
def test_task_is_inferred_from_arrays(cli, input_shape, targets, expected):
    np.savez("set.npz", np.random.default_rng(0).normal(size=input_shape), targets)
    cli.init_and_train("set.npz", overrides=["train.epochs=1"])
    model = minidl.load("run")
    assert (model.pipeline.task, model.pipeline.output_shape[-1]) == expected
    assert cli.evaluate()["samples"] > 1 and len(model.predict("set.npz").predictions) == 30


def test_fine_tuning_uses_the_backbones_preprocessing(cli, tmp_path):
    preprocessing = {
        "input_size": [3, 32, 32],
        "mean": [0.5] * 3,
        "std": [0.2] * 3,
        "crop_pct": 0.9,
        "interpolation": "bicubic",
    }
    Path("hub").mkdir()
    Path("hub/config.json").write_text(
        json.dumps({"architecture": "resnet18", "pretrained_cfg": preprocessing})
    )
    cli.run(
        "init",
        write_class_directories(tmp_path / "photos", ["a", "b"]),
        "--pretrained",
        "hub",
        "--out",
        "net.yaml",
    )
    config = load_config("net.yaml")
    assert config.pretrained == {"source": str(tmp_path / "hub"), "new": ["output"]}
    assert (config.data["mean"], config.layers[-1]["size"]) == ([127.5] * 3, 2)
    assert config.data["resize"] == "stretch" and "crop_fraction" not in config.data  # nothing is cropped
    frozen = {layer["name"] for layer in config.layers if layer.get("frozen")}
    assert {"conv1", "layer2.1.bn2"} <= frozen and not {"layer4.0.conv1", "output"} & frozen
