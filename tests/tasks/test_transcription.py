"""The CTC loss and the transcription task, from the targets to the command line."""

import csv
import functools
import itertools
import json

import numpy as np
import pytest
from PIL import Image

import minidl
from minidl.config import load_config
from minidl.errors import UserError
from minidl.tasks import TASKS, Targets
from minidl.tasks.transcription import compute_edit_distances
from minidl.training.gradcheck import check_network
from minidl.training.losses import LOSSES


def create_loss(shape, dtype=np.float64, **options):
    loss = LOSSES.create({"type": "ctc", **options})
    loss.setup(shape, dtype)
    return loss


def collapse_path(path, blank):
    return [label for label, _ in itertools.groupby(path) if label != blank]


@pytest.mark.parametrize(
    ("labels", "blank"), [([], 0), ([1], 0), ([2, 2], 0), ([1, 2, 2, 1], 0), ([0, 1], 2)]
)
def test_loss_is_the_sum_over_all_paths(variant, labels, blank):
    logits = np.random.default_rng(0).standard_normal((1, 5, 3)).astype(variant)
    probabilities = np.exp(logits[0]) / np.exp(logits[0]).sum(1, keepdims=True)
    paths = [path for path in itertools.product(range(3), repeat=5) if collapse_path(path, blank) == labels]
    likelihood = sum(probabilities[range(5), path].prod() for path in paths)
    loss = create_loss((5, 3), variant, blank=blank)
    total, _ = loss.compute(logits, loss.prepare_targets([labels], 1), None)
    assert total == pytest.approx(-np.log(likelihood) / max(len(labels), 1), rel=1e-5)


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ([[1, 0]], "that is the blank"),
        ([[1, 3]], "from 0 to 2"),
        ([[-1, 1]], "padding belongs at the end"),
        ([[1, 1, 2]], "needs 4 positions"),
        ([1], r"shape \(1, labels\)"),
    ],
)
def test_invalid_targets_are_rejected(targets, message):
    loss = create_loss((3, 3))
    with pytest.raises(UserError, match=message):
        loss.compute(np.zeros((1, 3, 3)), loss.prepare_targets(targets, 1), None)


def make_token_config(length):
    layers = [
        {"name": "x", "type": "data", "token_conf": {"vocabulary": 4, "length": length}},
        {"type": "embedding", "size": 6, "deviation": 1.0},
        {"type": "gru", "size": 8, "bidirectional": True},
        {"name": "y", "type": "fc", "size": 4, "flatten": False},
    ]
    return {"layers": layers, "loss": {"type": "ctc", "blank": 3}}


def test_gradients_match_finite_differences():
    results = list(check_network(load_config(make_token_config(7))))
    assert "ctc" in results[-1].layer
    assert not [result for result in results if result.failure]


def test_padded_positions_change_no_loss_gradient_or_prediction():
    exact, padded = minidl.build(make_token_config(3)), minidl.build(make_token_config(9))
    x = np.array([[2, 0, 1]])
    padded_x = np.pad(x, ((0, 0), (0, 6)), constant_values=-1)
    assert padded.compute_gradients(padded_x, [[0, 2]]) == pytest.approx(exact.compute_gradients(x, [[0, 2]]))
    np.testing.assert_allclose(padded.network.grads, exact.network.grads, atol=1e-6)
    expected, actual = (
        model.pipeline.tasks["y"].table(model.pipeline.tasks["y"].interpret(model.forward(tokens)))
        for model, tokens in ((exact, x), (padded, padded_x))
    )
    assert actual["prediction"] == expected["prediction"]
    assert actual["probability"] == pytest.approx(expected["probability"])
    with pytest.raises(UserError, match=r"needs 4 positions.*has 3"):
        padded.compute_gradients(padded_x, [[0, 1, 2, 0]])


def test_check_times_a_network_on_short_token_sequences(cli, tmp_path):
    tokens = np.random.default_rng(0).integers(3, size=(30, 9))
    tokens[:, 3:] = -1
    np.savez(tmp_path / "data.npz", x=tokens, y=tokens[:, :2])
    config = make_token_config(9) | {"data": {"type": "arrays", "path": "data.npz"}}
    (tmp_path / "net.yaml").write_text(json.dumps(config))
    assert "A step takes" in cli.run("check", "net.yaml").stdout


def test_edit_distances_match_the_recursive_definition():
    @functools.cache
    def compute_distance(a, b):
        if not a or not b:
            return len(a) + len(b)
        substitution = compute_distance(a[1:], b[1:]) + (a[0] != b[0])
        return min(substitution, compute_distance(a[1:], b) + 1, compute_distance(a, b[1:]) + 1)

    rng = np.random.default_rng(0)
    arrays = [
        np.where(
            np.arange(width) < rng.integers(width + 1, size=(200, 1)), rng.integers(3, size=(200, width)), -1
        )
        for width in (9, 6)
    ]
    expected = [compute_distance(tuple(a[a >= 0]), tuple(b[b >= 0])) for a, b in zip(*arrays, strict=True)]
    assert compute_edit_distances(*arrays).tolist() == expected


@pytest.mark.parametrize(
    ("targets", "options", "classes", "expected"),
    [
        (["b a", "", "AA"], {}, ["", " ", "A", "a", "b"], ["b a", "", "AA"]),
        (["ab"], {"classes": ["b", "c", "a"], "blank": 3}, ["b", "c", "a", ""], ["ab"]),
        ([[0, 7, 7], [7, -1, -1]], {}, ["", "0", "7"], [[0, 7, 7], [7]]),
        ([[1, 3, 0], [3, 0, 0]], {}, ["", "1", "2", "3"], [[1, 3], [3]]),  # indices, padded with the blank
        ([[0, 1], [1, 0]], {}, ["", "0", "1"], [[0, 1], [1, 0]]),
    ],
)
def test_targets_are_decoded_as_they_were_given(targets, options, classes, expected):
    task = TASKS["transcription"](shape=(6, 4), **options)
    (labels,) = task.validate_targets([Targets(np.array(targets))])
    assert task.classes == classes
    paths = np.full((len(labels), 6), task.blank)
    paths[:, : 2 * labels.shape[1] : 2] = np.where(labels < 0, task.blank, labels)
    predictions = task.decode_predictions(np.eye(len(classes))[paths]).tolist()
    assert [row if isinstance(row, str) else [x for x in row if x >= 0] for row in predictions] == expected


def test_a_target_that_cannot_be_aligned_is_named():
    with pytest.raises(UserError, match="sample 1: the target needs 5 positions"):
        TASKS["transcription"](shape=(4, 3)).validate_targets([Targets(np.array(["abab", "aaa"]))])


def test_command_line_learns_a_table_of_images_and_texts(cli, tmp_path):
    """Each symbol is a bar in its own row. The texts include leading zeros and both cases."""
    rng = np.random.default_rng(0)
    alphabet = "07Aa"
    texts = ["007", *("".join(rng.choice(list(alphabet), rng.integers(1, 5))) for _ in range(150))]
    for row, text in enumerate(texts):
        pixels = rng.integers(60, size=(4, 12), dtype=np.uint8)
        pixels[list(map(alphabet.index, text)), range(0, 3 * len(text), 3)] = 255
        Image.fromarray(pixels).save(tmp_path / f"{row}.png")
    (tmp_path / "labels.csv").write_text(
        "file,text\n" + "".join(f"{i}.png,{t}\n" for i, t in enumerate(texts))
    )
    config = {
        "layers": [
            {"name": "file", "type": "data", "image_conf": {"channels": 1, "img_size": 12, "img_size_y": 4}},
            {"type": "conv", "num_filters": 16, "filter_size": [4, 1], "act": "relu"},
            {"type": "reshape", "shape": [12, 16]},
            {"type": "fc", "size": 2, "flatten": False},
        ],
        "loss": "ctc",
        "optimizer": {"type": "adam", "lr": 0.03},
        "train": {"batch_size": 16, "epochs": 15},
        "data": {
            "type": "table",
            "path": "labels.csv",
            "target": "text",
            "inputs": {"file": {"column": "file", "type": "pictures"}},
        },
    }
    (tmp_path / "net.yaml").write_text(json.dumps(config))
    run = tmp_path / "run"
    cli.run("train", tmp_path / "net.yaml", "--out", run)
    cli.run("predict", run, tmp_path / "labels.csv", "--out", tmp_path / "predictions.csv")
    with open(tmp_path / "predictions.csv", encoding="utf-8-sig") as file:
        assert [row["prediction"] for row in csv.DictReader(file)] == texts
    assert cli.evaluate()["cer"] == 0
