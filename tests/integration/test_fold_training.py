"""Training with cross-validation folds, weight averaging, calibration and quantile losses."""

import csv

import numpy as np
import pytest
from support.small_runs import read_run_files, run_until_interrupted

import minidl


def create_config(input_size, output_size, loss="cross_entropy", epochs=10, **data_options):
    return {
        "layers": [
            {"name": "input", "type": "data", "size": input_size},
            {"name": "hidden", "type": "fc", "size": 64, "act": "relu"},
            {"name": "output", "type": "fc", "size": output_size},
        ],
        "loss": loss,
        "optimizer": {"type": "adam", "lr": 0.01},
        "train": {"epochs": epochs},
        "data": {"type": "arrays", "path": "data.npz", **data_options},
    }


def read_folds(sample_count):
    with open("run/splits.csv") as file:
        splits = dict(csv.reader(file))
    return np.array([int(splits[f"x[{index}]"].removeprefix("fold ")) - 1 for index in range(sample_count)])


def compute_member_logits(model, inputs):
    """Return the logits (members, N, classes) of an ensemble of four."""
    encoded = model.pipeline.encoders["input"].encode(inputs)
    return np.array([model.forward(encoded, layer=f"fold{number}.output") for number in range(1, 5)])


def test_each_sample_is_evaluated_out_of_fold(cli):
    rng = np.random.default_rng(0)
    inputs = np.tile(rng.normal(size=(100, 20)), (2, 1))
    labels = np.tile(rng.integers(2, size=100), 2)
    np.savez("data.npz", x=inputs, y=labels)
    minidl.train(create_config(20, 2, epochs=15), "run", ["train.folds=4"], quiet=True)
    folds = read_folds(200)
    assert (folds[:100] == folds[100:]).all()
    assert np.ptp(np.bincount(folds)) <= 2

    # The labels are noise, so a member is right only on the samples that it memorized.
    is_held_out = folds == np.arange(4)[:, None]
    is_correct = compute_member_logits(minidl.load("run/last.safetensors"), inputs).argmax(-1) == labels
    assert is_correct[~is_held_out].mean() > 0.99
    assert is_correct[is_held_out].mean() < 0.65

    model = minidl.load("run")
    metrics = cli.evaluate()
    logits = compute_member_logits(model, inputs)
    is_correct = logits.argmax(-1) == labels
    assert metrics["samples"] == 200
    assert metrics["accuracy"] == is_correct[is_held_out].mean()
    assert metrics["folds"] == pytest.approx([is_correct[fold, folds == fold].mean() for fold in range(4)])
    odds = np.exp(logits.mean(0))
    expected = odds / odds.sum(1, keepdims=True)
    np.testing.assert_allclose(model.predict(inputs).probabilities, expected, atol=1e-5)


def test_members_share_the_frozen_prefix_and_start_from_the_pretrained_weights(cli):
    np.savez("data.npz", x=np.random.default_rng(0).normal(size=(60, 3)), y=np.arange(60) % 2)
    pretrained = minidl.train(create_config(3, 2, epochs=1), "first", quiet=True).state_dict()
    overrides = ["train.folds=3", "pretrained=first/best.safetensors", "layers.hidden.frozen=true"]
    weights = minidl.build(create_config(3, 2), overrides=overrides).state_dict()
    member_names = [f"fold{number}.output.weight" for number in (1, 2, 3)]
    assert [name for name in weights if "weight" in name] == ["hidden.weight", *member_names]
    for name in member_names:
        np.testing.assert_array_equal(weights[name], pretrained["output.weight"])


def test_run_with_folds_averaging_and_calibration_resumes_exactly(cli):
    inputs = np.random.default_rng(0).normal(size=(150, 3))
    np.savez("data.npz", x=inputs, y=inputs[:, 0] > 0)
    config = create_config(3, 2, epochs=8)
    overrides = ["train.folds=3", "optimizer.average=0.5", "train.calibrate=true", "data.test=0.2"]
    minidl.train(config, "uninterrupted", overrides, quiet=True)
    run_until_interrupted(21, lambda: minidl.train(config, "run", overrides, quiet=True))
    minidl.train(resume="run", quiet=True)
    filenames = ["best.safetensors", "last.safetensors", "metrics.jsonl"]
    assert read_run_files("run", filenames) == read_run_files("uninterrupted", filenames)
    assert cli.evaluate()["samples"] == 30


@pytest.mark.parametrize(
    ("loss", "output_size", "favors_minority"),
    [
        ({"type": "cross_entropy", "class_weights": "balanced"}, 2, True),
        ({"type": "cross_entropy", "label_smoothing": 0.1}, 2, False),
        ({"type": "binary_cross_entropy", "positive_weight": 8}, 1, True),
    ],
)
def test_calibration_undoes_class_weights_and_smoothing(cli, loss, output_size, favors_minority):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(6000, 1))
    true_probabilities = 1 / (1 + np.exp(2.5 - 1.5 * inputs[:, 0]))
    labels = rng.random(6000) < true_probabilities
    np.savez("data.npz", x=inputs, y=labels)
    config = create_config(1, output_size, loss, epochs=5, validation=0.4)
    minidl.train(config, "run", ["train.batch_size=200", "train.schedule=cosine"], quiet=True)
    result = minidl.load("run").predict(inputs)
    assert np.abs(result.probabilities[:, 1] - true_probabilities).mean() < 0.025
    minority_recall = result.predictions[labels].mean()
    assert (minority_recall > 0.6) == favors_minority


@pytest.mark.parametrize(("loss", "level"), [("mae", 0.5), ({"type": "quantile", "level": 0.9}, 0.9)])
def test_quantile_is_learned(cli, loss, level):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(2000, 1))
    targets = rng.exponential(size=2000)
    np.savez("data.npz", x=inputs, y=targets)
    model = minidl.train(create_config(1, 1, loss, epochs=4), "run", ["train.schedule=cosine"], quiet=True)
    assert np.mean(targets < model.predict(inputs).predictions) == pytest.approx(level, abs=0.04)


def test_averaged_weights_are_saved_and_beat_the_last_ones(cli):
    inputs = np.random.default_rng(0).normal(size=(320, 3))
    np.savez("data.npz", x=inputs, y=inputs[:, 0] + np.random.default_rng(1).normal(size=320))
    overrides = ["optimizer.average=0.5", "optimizer.lr=0.05", "layers.hidden.act=none"]
    minidl.train(create_config(3, 1, "mse", epochs=30, validation=0), "run", overrides, quiet=True)
    errors = {}
    for name in ("best", "last"):
        predictions = minidl.load(f"run/{name}.safetensors").predict(inputs).predictions
        errors[name] = np.mean((predictions - inputs[:, 0]) ** 2)
    assert errors["best"] < errors["last"]
