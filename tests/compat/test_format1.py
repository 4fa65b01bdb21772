"""Run directories of format 1 that were stopped halfway, and what that release computed from them."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors import safe_open
from support.small_runs import read_log, resume_run

import minidl
from minidl.serialization.model_file import read_model_file, write_model_file

FIXTURES = Path(__file__).with_name("format1")
DIGITS_RUN = FIXTURES / "digits/run"
DATA_PATHS = {"table": "data.csv", "folders": "data", "masks": "data", "arrays": "data.npz"}


def test_file_matches_the_documented_layout_and_its_tensors():
    with safe_open(DIGITS_RUN / "best.safetensors", "np") as file:
        description = json.loads(file.metadata()["minidl"])
        tensors = {name: file.get_tensor(name) for name in sorted(file.keys())}
    checksum = description.pop("checksum")
    digest = hashlib.sha256(json.dumps(description).encode())
    for name, tensor in tensors.items():
        digest.update(json.dumps([name, "float32", tensor.shape]).encode() + tensor.tobytes())
    assert description["format"] == 1
    assert digest.hexdigest() == checksum

    raw = np.random.default_rng(0).integers(17, size=(5, 8, 8, 1))
    pipeline = description["pipeline"]
    x = (raw[..., 0] - pipeline["mean"]) / pipeline["std"]
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))[:, ::2, ::2]
    x = np.einsum("nyxij,cij->nyxc", windows, tensors["conv.weight"][:, 0]) + tensors["conv.bias"]
    x = (x - tensors["norm.running_mean"]) / np.sqrt(tensors["norm.running_var"] + 1e-5)
    x = np.maximum(x * tensors["norm.weight"] + tensors["norm.bias"], 0).transpose(0, 3, 1, 2)
    odds = np.exp(x.reshape(5, -1) @ tensors["scores.weight"].T + tensors["scores.bias"])
    result = minidl.load(DIGITS_RUN).predict(raw)
    np.testing.assert_allclose(result.probabilities, odds / odds.sum(1, keepdims=True), atol=1e-5)


def test_run_can_be_reported_and_resumed(cli, tmp_path):
    run_directory = shutil.copytree(DIGITS_RUN, tmp_path / "run")
    cli.run("report", run_directory)
    resume_run(run_directory)
    log = read_log(run_directory)
    assert [record["epoch"] for record in log] == [1, 2, 3]
    assert log[0] == read_log(DIGITS_RUN)[0]
    assert log[-1]["val_accuracy"] > 0.85


@pytest.mark.parametrize("name", DATA_PATHS)
def test_predictions_are_unchanged(name):
    expected = np.load(FIXTURES / name / "expected.npz")
    inputs = FIXTURES / name / DATA_PATHS[name] / ("images" if name == "masks" else "")
    result = minidl.load(FIXTURES / name / "run").predict(inputs)
    if name == "table":
        np.testing.assert_allclose(result.predictions, expected["predictions"], rtol=1e-5)
    else:
        np.testing.assert_array_equal(
            np.asarray(result.predictions, str), expected["predictions"].astype(str)
        )
    if "probabilities" in expected:
        np.testing.assert_allclose(result.probabilities, expected["probabilities"], atol=1e-5)


@pytest.mark.parametrize("name", DATA_PATHS)
def test_evaluation_and_resuming_use_the_original_split(cli, name, tmp_path):
    run_directory = shutil.copytree(FIXTURES / name / "run", tmp_path / "run")
    path_override = f"data.path={FIXTURES / name / DATA_PATHS[name]}"
    cli.run("eval", run_directory, path_override)
    resume_run(run_directory, path_override)
    losses = [record["val_loss"] for record in read_log(run_directory)]
    np.testing.assert_allclose(losses, np.load(FIXTURES / name / "expected.npz")["val_losses"], rtol=2e-3)
    assert (run_directory / "splits.csv").read_bytes() == (FIXTURES / name / "run/splits.csv").read_bytes()
    cli.run("eval", run_directory)


def test_best_score_is_recomputed_on_resuming(tmp_path):
    run_directory = shutil.copytree(FIXTURES / "masks/run", tmp_path / "run")
    checkpoint = read_model_file(run_directory / "last.safetensors")
    with safe_open(run_directory / "last.safetensors", "np") as file:
        description = json.loads(file.metadata()["minidl"])
    description["progress"]["best_score"] = 0.0
    del description["checksum"]
    write_model_file(
        run_directory / "last.safetensors", checkpoint._replace(description=description), overwrite=True
    )
    resume_run(run_directory, f"data.path={FIXTURES / 'masks/data'}")
    losses = [record["val_loss"] for record in read_log(run_directory)]
    assert (
        json.loads((run_directory / "summary.json").read_text())["best_epoch"] == np.argmin(losses) + 1 == 5
    )


def test_dice_can_exclude_a_background_class_as_format_1_did(cli):
    fixture = FIXTURES / "masks"
    image_paths = sorted((fixture / "data/images").iterdir())
    targets = np.array([Image.open(path) for path in sorted((fixture / "data/masks").iterdir())])
    predictions = np.array(minidl.load(fixture / "run").predict(image_paths).predictions)
    for background in np.unique(targets):
        is_foreground = targets != background
        is_predicted = predictions != background
        expected = 2 * np.sum(is_foreground & is_predicted) / (is_foreground.sum() + is_predicted.sum())
        result = cli.run("eval", fixture / "run", fixture / "data", f"data.background={background}", "--json")
        assert json.loads(result.stdout)["dice"] == pytest.approx(expected)
