"""Runs minidl's commands in subprocesses, as a user would, and measures their CPU time."""

import json
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple


class CommandResult(NamedTuple):
    stdout: str
    cpu_seconds: float


class RecipeResult(NamedTuple):
    metrics: dict[str, Any]  # the output of `minidl eval --json`
    cpu_seconds: float  # of `init` and `train`
    training_output: str


def get_child_cpu_seconds() -> float:
    """Return the user plus system time of this process's finished children."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_minidl(*arguments: object, cache_directory: str | None = None) -> CommandResult:
    """Run `minidl` with `arguments`. Without `cache_directory`, it uses the user's cache."""
    environment = dict(os.environ)
    if cache_directory:
        environment["MINIDL_CACHE"] = cache_directory
    command = [sys.executable, "-m", "minidl", *map(str, arguments)]
    start_seconds = get_child_cpu_seconds()
    stdout = subprocess.check_output(command, text=True, env=environment)
    return CommandResult(stdout, get_child_cpu_seconds() - start_seconds)


def evaluate_recipe(
    data_path: Path, test_path: Path | None = None, init_arguments: Sequence[str] = ()
) -> RecipeResult:
    """Run `init` and `train` with an empty cache, and evaluate on `test_path` or the data's test split."""
    with tempfile.TemporaryDirectory() as directory:
        config_path = Path(directory, "net.yaml")
        run_directory = Path(directory, "run")
        init = run_minidl("init", data_path, *init_arguments, "--out", config_path, cache_directory=directory)
        training = run_minidl("train", config_path, "--out", run_directory, cache_directory=directory)
        eval_arguments = [run_directory, test_path] if test_path else [run_directory]
        evaluation = run_minidl("eval", *eval_arguments, "--json", cache_directory=directory)
    return RecipeResult(
        json.loads(evaluation.stdout), init.cpu_seconds + training.cpu_seconds, training.stdout
    )
