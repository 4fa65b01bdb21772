"""Plugins and the examples. Each runs in a child process, since a registration cannot be undone."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.cli_runner import run_subprocess

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
SOFT_GATE = EXAMPLES / "soft_gate.py"
COMPONENTS_CONFIG = EXAMPLES / "custom_components.yaml"
COMPONENTS_PLUGIN = EXAMPLES / "custom_components.py"


def run_python(*arguments, **options):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "CFLAGS": "-O0"}  # halves a kernel's build time
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=True, env=environment, **options)
    return result.stdout


def train_with_plugin(config, plugin, run_directory, *overrides):
    arguments = [config, *overrides, "train.threads=1", "--plugin", plugin, "--out", run_directory]
    result = run_subprocess("train", *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def evaluate_run(run_directory, *arguments, **environment):
    result = run_subprocess("eval", run_directory, "--json", *arguments, **environment)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def install_plugin_package(directory, source):
    """Write a package as pip would, and return the environment in which it is installed."""
    (directory / "gates-1.0.dist-info").mkdir()
    (directory / "gates-1.0.dist-info/METADATA").write_text("Name: gates\nVersion: 1.0\n")
    (directory / "gates-1.0.dist-info/entry_points.txt").write_text("[minidl.plugins]\ngates = gates\n")
    (directory / "gates.py").write_text(source)
    return {"PYTHONPATH": f"{ROOT}{os.pathsep}{directory}"}


@pytest.fixture(scope="module")
def soft_gate_run(tmp_path_factory):
    """The run directory of the soft_gate example, and what `train` printed."""
    run_directory = tmp_path_factory.mktemp("gate") / "run"
    return run_directory, train_with_plugin(EXAMPLES / "soft_gate.yaml", SOFT_GATE, run_directory)


def test_plugin_layer_is_trained_timed_saved_and_monitored(soft_gate_run):
    run_directory, output = soft_gate_run
    assert evaluate_run(run_directory, "--plugin", SOFT_GATE)["accuracy"] > 0.93
    assert re.search(r"gate +backward", output)
    assert b"gate.sharpness" in (run_directory / "best.safetensors").read_bytes()
    histogram_lines = (run_directory / "histograms.jsonl").read_text().splitlines()
    assert {json.loads(line)["layer"] for line in histogram_lines} == {"gate"}


def test_plugin_layer_is_listed_and_its_options_are_validated():
    listing = run_subprocess("layers", "soft_gate", "--plugin", SOFT_GATE).stdout
    assert re.search(r"^start +1\.0 +a number +\w+", listing, re.MULTILINE)
    assert "soft_gate" in run_subprocess("schema", "--plugin", SOFT_GATE, "--plugin", SOFT_GATE).stdout
    result = run_subprocess(
        "check", EXAMPLES / "soft_gate.yaml", "layers.gate.strat=1", "--plugin", SOFT_GATE
    )
    assert result.returncode == 2
    assert "did you mean 'start'" in result.stderr


def test_model_names_its_missing_plugin(soft_gate_run):
    result = run_subprocess("eval", soft_gate_run[0])
    assert result.returncode == 2
    assert "needs a plugin for 'soft_gate' (from soft_gate.py)" in result.stderr


def test_installed_plugin_needs_no_option(soft_gate_run, tmp_path):
    environment = install_plugin_package(tmp_path, SOFT_GATE.read_text())
    assert evaluate_run(soft_gate_run[0], **environment)["accuracy"] > 0.93


def test_broken_installed_plugin_is_named(tmp_path):
    result = run_subprocess("layers", **install_plugin_package(tmp_path, "import not_installed_anywhere"))
    assert result.returncode == 2
    assert "the installed plugin 'gates'" in result.stderr


@pytest.mark.parametrize(
    ("name", "source", "expected"),
    [
        ("absent.py", None, "absent.py does not exist"),
        ("net.yaml", "layers: []", "net.yaml is not a Python file"),
        ("syntax.py", "\ndef f(:\n", "line 2"),
        ("fails.py", "\n\n1 / 0\n", "fails.py:3: the plugin failed: ZeroDivisionError"),
        ("taken.py", "import minidl\n@minidl.register_layer('conv')\nclass A: ...", "already registered"),
    ],
)
def test_invalid_plugin_file_is_rejected(tmp_path, name, source, expected):
    if source:
        (tmp_path / name).write_text(source)
    result = run_subprocess("layers", "--plugin", tmp_path / name)
    assert result.returncode == 2
    assert expected in result.stderr
    assert "Traceback" not in result.stderr


def test_custom_loss_optimizer_metric_and_source(tmp_path):
    train_with_plugin(COMPONENTS_CONFIG, COMPONENTS_PLUGIN, tmp_path / "run")
    assert evaluate_run(tmp_path / "run", "--plugin", COMPONENTS_PLUGIN)["close"] > 0.95


def test_custom_optimizer_resumes_exactly(tmp_path):
    for name, epochs in (("uninterrupted", 2), ("resumed", 1)):
        overrides = [f"train.epochs={epochs}", "train.schedule=constant"]
        train_with_plugin(COMPONENTS_CONFIG, COMPONENTS_PLUGIN, tmp_path / name, *overrides)
    arguments = ["--resume", tmp_path / "resumed", "train.epochs=2", "--plugin", COMPONENTS_PLUGIN]
    assert run_subprocess("train", *arguments).returncode == 0
    expected = (tmp_path / "uninterrupted/last.safetensors").read_bytes()
    assert (tmp_path / "resumed/last.safetensors").read_bytes() == expected


def test_layer_with_a_cython_kernel(tmp_path):
    directory = shutil.copytree(EXAMPLES / "cython_layer", tmp_path / "layer")
    run_python("-m", "Cython.Build.Cythonize", "-i", directory / "softsign_kernel.pyx", cwd=tmp_path)
    config = directory / "softsign.yaml"
    plugin = directory / "softsign.py"
    assert run_subprocess("gradcheck", config, "--plugin", plugin).returncode == 0
    train_with_plugin(config, plugin, tmp_path / "run")
    assert evaluate_run(tmp_path / "run", "--plugin", plugin)["accuracy"] > 0.93


def test_training_loop_example():
    assert float(run_python(EXAMPLES / "training_loop.py").split()[-1]) > 0.98


def test_layer_and_loss_in_the_manual_are_short_and_train():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    assert len(blocks[0].splitlines()) < 10
    usage = """
print(minidl.check_layer("soft_gate", (5, 5, 3)))
model = minidl.build({"layers": [{"type": "data", "size": 2}, {"type": "soft_gate"}], "loss": "log_cosh"})
print(f"{model.train_batch(np.zeros((4, 2)), np.ones((4, 2))):.4f}")
"""
    output = run_python("-c", "\n".join(["import minidl, numpy as np", *blocks, usage]))
    assert "parameter 'gain'" in output
    assert "0.4338" in output  # log(cosh(1))
