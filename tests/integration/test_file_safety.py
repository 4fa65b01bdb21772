"""No command destroys a user's file."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.cli_runner import run_subprocess
from support.small_runs import read_log, train_small_run

import minidl


@pytest.fixture(scope="module")
def original_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("original")
    train_small_run(run_directory)
    return run_directory


@pytest.fixture
def run(original_run, cli):
    np.save("new.npy", np.random.default_rng(0).integers(17, size=(5, 8, 8)))
    return Path(shutil.copytree(original_run, "run"))


def read_all_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "output_path", ["user.csv", "user.npy", "run/best.safetensors", "run/splits.csv", "new.npy"]
)
def test_predict_replaces_no_file_that_it_did_not_write(cli, run, output_path):
    Path("user.csv").write_text("the user's")
    Path("user.npy").write_text("the user's")
    original_files = read_all_files(".")
    cli.run_failing("predict", run, "new.npy", "--out", output_path)
    assert read_all_files(".") == original_files


@pytest.mark.parametrize("output_path", [Path("out.csv"), Path("out.npy")])
def test_predict_replaces_its_own_output_until_that_is_edited(cli, run, output_path):
    arguments = ["predict", run, "new.npy", "--out", output_path]
    cli.run(*arguments)
    cli.run(*arguments)
    written_bytes = output_path.read_bytes()
    output_path.write_bytes(written_bytes + b"edited")
    assert "has changed" in cli.run_failing(*arguments)
    cli.run(*arguments, "--overwrite")
    assert output_path.read_bytes() == written_bytes


def test_ground_truth_masks_are_not_replaced(cli):
    rng = np.random.default_rng(0)
    Path("images").mkdir()
    Path("masks").mkdir()
    for index in range(8):
        image = rng.integers(256, size=(16, 16), dtype=np.uint8)
        Image.fromarray(image).save(f"images/{index}.png")
        Image.fromarray((image > 127).astype(np.uint8)).save(f"masks/{index}.png")
    layers = [
        {"type": "data", "image_conf": {"channels": 1, "img_size": 16}},
        {"type": "conv", "num_filters": 2, "filter_size": 1},
    ]
    train_small_run(
        "run", layers=layers, data={"type": "masks", "path": "images", "masks": "masks"}, monitor=None
    )
    Path("masks/0.png").unlink()  # so the command must be rejected before it writes the first mask
    original_files = read_all_files("masks")
    cli.run_failing("predict", "run", "images", "--out", "masks")
    assert read_all_files("masks") == original_files
    cli.run("predict", "run", "images")
    cli.run("predict", "run", "images")


@pytest.mark.posix
def test_predictions_go_to_a_pipe_with_no_other_output(run):
    result = run_subprocess("predict", run, "new.npy", "--out", "/dev/stdout")
    lines = result.stdout.splitlines()
    assert result.returncode == 0
    assert len(lines) == 6
    assert lines[0].startswith("input,")


@pytest.mark.parametrize("redirection", ["| head -1", ">&-", ">&- 2>&-", "> /dev/full"])
@pytest.mark.posix
def test_training_continues_when_its_output_cannot_be_written(tmp_path, redirection):
    script = f'"$0" -m minidl train digits train.epochs=3 --out run {redirection}'
    result = subprocess.run(
        ["sh", "-c", script, sys.executable], capture_output=True, text=True, cwd=tmp_path
    )
    assert not result.stderr
    assert len(read_log(tmp_path / "run")) == 3
    assert (tmp_path / "run/report.html").exists()


def test_only_listed_modules_write_rename_or_remove_files():
    """All other modules use `write_atomically`, which refuses to replace a user's file."""
    allowed_modules = {
        "utils/files.py",
        "utils/terminal.py",  # opens /dev/null
        "data/cache.py",  # removes the files that its index lists
        "formats/tables/delimited.py",  # writes in its own temporary directory
        "utils/system.py",  # renames for utils/files.py, and links in a temporary directory
        "onnx/quantization.py",  # writes in its own temporary directory
        "serving/inputs.py",  # writes uploads in its own temporary directory
        "serialization/run_directory.py",  # appends to and clears a directory that it has locked
    }
    write_pattern = re.compile(
        r"""\bopen\(.*["'](r\+|[wax]\+?)[bt]?["']|\.(write_text|write_bytes|touch|tofile|unlink|rmdir)\("""
        r"|\b(os\.(remove|rename|replace|truncate|link|symlink)|shutil\.(copy\w*|move|rmtree))\("
        r"|\b(open_memmap|save_file|extractall)\("
        r"|\b(np\.save\w*|image\.save|imwrite|TiffWriter|soundfile\.write)\((path|out|str\()"
    )
    package = Path(minidl.__file__).parent
    writing_modules = {
        str(path.relative_to(package))
        for path in package.rglob("*.py")
        if write_pattern.search(path.read_text())
    }
    assert "utils/files.py" in writing_modules
    assert writing_modules <= allowed_modules


def test_several_outputs_stay_inside_their_directory_and_are_rejected_together(cli):
    layers = [
        {"name": "signal", "type": "data", "signal_conf": {"channels": 1, "length": 4}},
        {"name": "../smooth", "type": "fc", "size": 2, "flatten": False},
        {"name": "level", "type": "fc", "size": 1},
    ]
    outputs = {"../smooth": {"loss": "mse"}, "level": {"loss": "mse"}}
    minidl.build({"layers": layers, "outputs": outputs}).save("model.safetensors")
    np.save("new.npy", np.zeros((3, 4, 1)))
    arguments = ["predict", "model.safetensors", "new.npy", "--out", "parent/out"]
    cli.run(*arguments)
    written_names = sorted(path.name for path in Path("parent").rglob("*"))
    assert written_names == ["_._smooth.npy", "out", "predictions.csv"]

    Path("parent/out/_._smooth.npy").unlink()
    Path("parent/out/predictions.csv").write_text("the user's")
    assert "has changed" in cli.run_failing(*arguments)
    assert [path.name for path in Path("parent/out").iterdir()] == ["predictions.csv"]
