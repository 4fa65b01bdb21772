"""Targets at padded positions are ignored by `check`, the metrics, the baseline and the report."""

import re
from pathlib import Path

import numpy as np
import pytest
import yaml

import minidl
from minidl.training.data_loading import load_config_data
from minidl.training.evaluation import evaluate_split

LENGTH = 200

pytestmark = pytest.mark.usefixtures("cli", "diagnostics")


def make_tokens(count, seed):
    """Return sequences that are mostly padding. One is empty, and one has none."""
    rng = np.random.default_rng(seed)
    lengths = np.append(rng.integers(6, 20, count - 2), [0, LENGTH])
    return np.where(np.arange(LENGTH) < lengths[:, None], rng.integers(9, size=(count, LENGTH)), -1)


TRAIN_TOKENS = make_tokens(60, 0)
VAL_TOKENS = make_tokens(40, 1)


def create_tagger_config(compute_targets, padding_target, size, loss, lr=1e-9):
    """Write set.npz with a target for each token, and return a config that learns them."""
    arrays = {}
    for split_name, tokens in (("train", TRAIN_TOKENS), ("val", VAL_TOKENS)):
        arrays[f"x_{split_name}"] = tokens
        arrays[f"y_{split_name}"] = np.where(tokens < 0, padding_target, compute_targets(tokens))
    np.savez("set.npz", **arrays)
    return {
        "layers": [
            {"type": "data", "token_conf": {"vocabulary": 9, "length": LENGTH}},
            {"type": "embedding", "size": 8, "deviation": 1.0},
            {"type": "fc", "size": size, "flatten": False},
        ],
        "loss": loss,
        "data": {"type": "arrays", "path": "set.npz"},
        "optimizer": {"type": "adam", "lr": lr},
        "train": {"epochs": 4, "batch_size": 8},
    }


def train_and_evaluate(config):
    model = minidl.train(config, out="run", quiet=True)
    split = load_config_data(model.config, model.pipeline).val
    (result,) = evaluate_split(model, split, 16, details=True).outputs.values()
    return model, result


def compute_tags(tokens):
    return np.minimum(tokens // 2, 2)


@pytest.mark.parametrize("padding_target", [0, -1, -100])
def test_check_counts_tokens(cli, padding_target):
    config = create_tagger_config(compute_tags, padding_target, 3, "cross_entropy")
    Path("net.yaml").write_text(yaml.safe_dump(config))
    output = cli.run("check", "net.yaml").stdout
    for tag in range(3):
        counts = re.search(rf"tokens of '{tag}'(.*)", output)[1].replace(",", "").split()
        expected = [np.sum(compute_tags(tokens[tokens >= 0]) == tag) for tokens in (TRAIN_TOKENS, VAL_TOKENS)]
        assert list(map(int, counts)) == expected
    assert "pixels" not in output


def test_the_worst_samples_have_the_highest_token_error_rate(diagnostics):
    model, result = train_and_evaluate(create_tagger_config(compute_tags, 0, 3, "cross_entropy"))
    is_token = VAL_TOKENS >= 0
    tags = compute_tags(VAL_TOKENS)
    is_wrong = (model.forward(VAL_TOKENS).argmax(-1) != tags) & is_token
    error_rates = is_wrong.sum(1) / is_token.sum(1).clip(1)
    assert [error_rates[example.index] for example in result.worst_examples] == sorted(
        error_rates, reverse=True
    )[:12]
    for example in result.worst_examples:
        assert example.masks["target"].tolist() == [tags[example.index][is_token[example.index]].tolist()]
    assert result.metrics["accuracy"] == pytest.approx(1 - is_wrong.sum() / is_token.sum())
    assert result.baseline_name == "always '2'"
    assert result.baseline["accuracy"] == pytest.approx(np.mean(tags[is_token] == 2))
    assert any(diagnostic.code.startswith("baseline-not") for diagnostic in diagnostics)


def test_a_label_for_each_token_is_evaluated_by_token_accuracy(cli):
    config = create_tagger_config(lambda tokens: 1 + (tokens > 2), 1, 2, "cross_entropy", lr=0.1)
    _, result = train_and_evaluate(config)
    assert (
        result.task.primary_metric == "accuracy" and result.metrics["accuracy"] == 1 and not result.warnings
    )
    output = cli.run("eval", "run").stdout
    assert "token accuracy" in output and not re.search("(?i)dice|mask", output)


def test_regression_scaling_and_baseline_ignore_padding():
    config = create_tagger_config(lambda tokens: tokens.astype(float), np.nan, 1, "mse", lr=0.1)
    _, result = train_and_evaluate(config)
    residuals = VAL_TOKENS[VAL_TOKENS >= 0] - TRAIN_TOKENS[TRAIN_TOKENS >= 0].mean()
    assert result.baseline["rmse"] == pytest.approx(np.sqrt(np.mean(residuals**2))) and not result.warnings
