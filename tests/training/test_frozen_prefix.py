"""The frozen prefix runs once for each sample, and the results do not change."""

from collections import Counter

import numpy as np
import pytest
from support.small_runs import read_log, read_run_files, resume_run, run_until_interrupted, train_small_run

from minidl.errors import UserError
from minidl.inference.predictor import Predictor
from minidl.training import frozen_prefix
from minidl.utils import chunks

IMAGE = {"name": "image", "type": "data", "image_conf": {"channels": 1, "img_size": 8}}
PREFIX = [
    {"name": "conv", "type": "conv", "num_filters": 16, "filter_size": 3, "frozen": True},
    {"name": "norm", "type": "batch_norm", "act": "relu", "frozen": True},
    {"name": "wide", "type": "fc", "size": 24, "frozen": True},
]
DROP = {"name": "drop", "type": "dropout", "rate": 0.2}
SCORES = {"name": "scores", "type": "fc", "size": 10}
FROZEN = {"layers": [IMAGE, *PREFIX, DROP, SCORES], "data": {"type": "digits"}}
SKIP_BRANCH = [
    {"name": "direct", "type": "fc", "size": 5, "inputs": ["image"]},
    {"name": "both", "type": "concat", "inputs": ["wide", "direct"]},
]
TEXT = [
    {"name": "text", "type": "data", "token_conf": {"vocabulary": 9, "length": 21}},
    {"name": "words", "type": "embedding", "size": 16, "frozen": True},
    {"name": "read", "type": "gru", "size": 16, "bidirectional": True, "frozen": True},
    {"name": "mixed", "type": "attention", "heads": 2},
    {"name": "mean", "type": "global_pool", "pool_type": "avg"},
    {"name": "scores", "type": "fc", "size": 2},
]


@pytest.fixture
def cached_counts(monkeypatch):
    """By layer name, the number of samples whose output has been cached."""
    counts = Counter()
    run = Predictor.run_nodes

    def run_and_count(model, inputs, nodes):
        outputs = run(model, inputs, nodes)
        if nodes != model.task_nodes:
            counts.update({name: len(array) for name, array in outputs.items()})
        return outputs

    monkeypatch.setattr(Predictor, "run_nodes", run_and_count)
    return counts


def assert_cache_has_no_effect(directory, monkeypatch, **sections):
    cached = train_small_run(directory / "cached", **sections).state_dict()
    monkeypatch.setattr(frozen_prefix, "MIN_MULTIPLIES_PER_VALUE", 10**9)
    plain = train_small_run(directory / "plain", **sections).state_dict()
    for name in plain:
        np.testing.assert_allclose(cached[name], plain[name], atol=2e-3, err_msg=name)
    expected_log = [pytest.approx(record, rel=1e-4) for record in read_log(directory / "plain")]
    assert read_log(directory / "cached") == expected_log


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        (FROZEN, {"wide": 1797}),
        (FROZEN | {"layers": [IMAGE, *PREFIX, *SKIP_BRANCH, SCORES]}, {"wide": 1797}),
        (FROZEN | {"layers": [IMAGE, DROP, *PREFIX, SCORES]}, {}),
        (FROZEN | {"layers": [IMAGE, PREFIX[0], PREFIX[1] | {"frozen": False}, PREFIX[2], SCORES]}, {}),
        (FROZEN | {"data": {"type": "digits", "augment": {"shift": 1}}}, {}),
    ],
)
def test_only_constant_outputs_are_cached(tmp_path, monkeypatch, cached_counts, sections, expected):
    assert_cache_has_no_effect(tmp_path, monkeypatch, **sections)
    assert cached_counts == expected


def test_cached_feature_maps_move_with_their_images(tmp_path, monkeypatch, cached_counts):
    """Pointwise layers commute with these transformations, so warped features equal recomputed ones."""
    pointwise = {"type": "conv", "filter_size": 1, "frozen": True}
    prefix = [pointwise | {"num_filters": 80, "act": "tanh"}, pointwise | {"name": "wide", "num_filters": 4}]
    augmentation = {"flip": True, "turns": True, "shift": 1, "features": True}
    direct = {"name": "direct", "type": "conv", "num_filters": 2, "filter_size": 1, "inputs": ["image"]}
    layers = [IMAGE, *prefix, direct, SKIP_BRANCH[1], SCORES]
    data = {"type": "digits", "augment": augmentation}
    assert_cache_has_no_effect(tmp_path, monkeypatch, layers=layers, data=data, monitor=None)
    assert cached_counts == {"wide": 1797}


def test_features_without_spatial_axes_cannot_be_augmented(tmp_path):
    data = {"type": "digits", "augment": {"flip": True, "features": True}}
    with pytest.raises(UserError, match=r"'wide' gives \(24,\)"):
        train_small_run(tmp_path / "run", **FROZEN | {"data": data})


def test_monitor_still_sees_the_frozen_layers(tmp_path, monkeypatch):
    assert_cache_has_no_effect(tmp_path, monkeypatch, **FROZEN)
    cached_log, uncached_log = (read_log(tmp_path / name, "histograms.jsonl") for name in ("cached", "plain"))
    assert [record["tensor"] for record in cached_log] == [record["tensor"] for record in uncached_log]
    assert cached_log[0]["tensor"] == "activation" and cached_log[0] == uncached_log[0]


def test_padded_sequences_are_cached(tmp_path, monkeypatch, cached_counts):
    rng = np.random.default_rng(0)
    tokens = rng.integers(0, 9, (300, 21))
    tokens[np.arange(21) >= rng.integers(1, 14, (300, 1))] = -1
    np.savez(tmp_path / "text.npz", x=tokens, y=tokens[:, 0] % 2)
    data = {"type": "arrays", "path": str(tmp_path / "text.npz")}
    optimizer = {"type": "sgd", "lr": 0.1}  # Adam would magnify the rounding in a gradient of zero
    assert_cache_has_no_effect(
        tmp_path, monkeypatch, layers=TEXT, data=data, monitor=None, optimizer=optimizer
    )
    assert cached_counts == {"read": 300}


def test_disk_cache_and_resuming_give_the_same_files(tmp_path, monkeypatch):
    train_small_run(tmp_path / "memory", **FROZEN)
    monkeypatch.setattr(frozen_prefix, "MAX_MEMORY_FRACTION", 0)
    monkeypatch.setattr(chunks, "MAX_RESIDENT_BYTES", 0)
    run_until_interrupted(20, lambda: train_small_run(tmp_path / "disk", **FROZEN))
    resume_run(tmp_path / "disk")
    assert read_run_files(tmp_path / "disk") == read_run_files(tmp_path / "memory")
