import importlib
import inspect
import re
from pathlib import Path

import pytest
from support.cli_runner import run_subprocess

from minidl import kernels
from minidl.cli.parsers import COMMANDS, create_command_parser

RUN_FILES = {
    "best.safetensors",
    "config.yaml",
    "histograms.jsonl",
    "last.safetensors",
    "metrics.jsonl",
    "report.html",
    "splits.csv",
}


def test_digits_demo(tmp_path):
    result = run_subprocess("train", "digits", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert float(re.search(r"best model .* accuracy ([\d.]+)%", result.stdout)[1]) >= 98
    assert "\x1b" not in result.stdout and "samples/s" in result.stdout and "mean ms" in result.stdout
    assert {path.name for path in (tmp_path / "runs/digits-1").iterdir()} >= RUN_FILES


def test_time_has_a_row_for_each_fused_stage_or_each_layer(cli):
    fused = cli.run("time", "digits", "--seconds=0").stdout
    unfused = cli.run("time", "digits", "--seconds=0", "--unfused").stdout
    assert "GFLOP/s" in fused and "GB/s" in fused
    assert re.search(r"^conv1\.relu +backward", unfused, re.MULTILINE)
    assert not re.search(r"^conv1\.relu ", fused, re.MULTILINE)


def test_layers_and_info(cli):
    assert "bilinear_interp" in cli.run("layers").stdout
    assert re.search(r"num_filters +required +an integer >= 1", cli.run("layers", "conv").stdout)
    assert "did you mean 'conv'?" in cli.run_failing("layers", "covn")
    assert f"instruction set: {kernels.get_settings().isa}" in cli.run("info").stdout


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("train", "a config"),
        ("train digit", "did you mean 'digits'?"),
        ("train digits epochs=3", "unknown option 'epochs'"),
        ("train --resume .", "no run to resume"),
        ("train digits --plugin none.py", "none.py does not exist"),
        ("report .", "is not a run directory"),
    ],
)
def test_user_error_exits_with_2_and_writes_nothing(cli, command, expected):
    assert expected in cli.run_failing(*command.split())
    assert not any(Path().iterdir())


@pytest.mark.parametrize("name", COMMANDS)
def test_command_has_help_and_takes_its_parsed_arguments(cli, name):
    assert COMMANDS[name].description in cli.run("--help").stdout
    assert f"usage: minidl {name}" in cli.run(name, "--help").stdout
    destinations = {action.dest for action in create_command_parser(name)._actions} - {"help", "plugin"}
    module = importlib.import_module(f"minidl.cli.{COMMANDS[name].module}")
    assert destinations == set(inspect.signature(module.run).parameters)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("", "commands:"),
        ("trian", "'train'"),
        ("train digits --over", "--over"),
        ("export run", "--out"),
        ("serve run --port 65536", "0 to 65535"),
        ("time digits --seconds nan", "at least 0"),
        ("time digits --seconds long", "invalid float"),
    ],
)
def test_invalid_arguments_exit_with_2(cli, command, expected):
    assert expected in cli.run_failing(*command.split())


@pytest.mark.parametrize(
    ("arguments", "slow_module"), [(["--help"], "numpy"), (["train", "digits", "train.epoch=1"], "pydantic")]
)
def test_help_and_config_error_skip_slow_imports(arguments, slow_module):
    stderr = run_subprocess(*arguments, PYTHONPROFILEIMPORTTIME="1").stderr
    modules = {line.rpartition("|")[2].strip() for line in stderr.splitlines()}
    assert "argparse" in modules and slow_module not in modules
