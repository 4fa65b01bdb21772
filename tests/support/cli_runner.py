"""Runs the command line as a user does, in this process or in a child process."""

import csv
import io
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import minidl
from minidl import cli, diagnostics


@dataclass
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str
    diagnostics: list

    @property
    def output(self):
        return self.stdout + self.stderr

    @property
    def codes(self):
        """The codes of the diagnostics that the command reported."""
        return {diagnostic.code for diagnostic in self.diagnostics}

    def __add__(self, later):
        return CommandResult(
            later.exit_code,
            self.stdout + later.stdout,
            self.stderr + later.stderr,
            self.diagnostics + later.diagnostics,
        )


class CliRunner:
    """Runs commands in this process. The shortcuts use the config net.yaml and the run directory run."""

    def __init__(self, capsys):
        self.capsys = capsys

    def invoke(self, *arguments):
        """Run a command, whatever its exit code."""
        self.capsys.readouterr()
        exit_code = 0
        with mock.patch.object(diagnostics, "report_diagnostic", wraps=diagnostics.report_diagnostic) as spy:
            try:
                cli.main([str(argument) for argument in arguments])
            except SystemExit as system_exit:
                exit_code = system_exit.code
        stdout, stderr = self.capsys.readouterr()
        return CommandResult(exit_code, stdout, stderr, [call.args[0] for call in spy.call_args_list])

    def run(self, *arguments):
        """Run a command that must succeed."""
        result = self.invoke(*arguments)
        assert result.exit_code == 0, result.stderr
        return result

    def run_failing(self, *arguments):
        """Run a command that must be rejected as a user error, and return its standard error."""
        result = self.invoke(*arguments)
        assert result.exit_code == 2, result.output
        return result.stderr

    def init_and_train(self, *init_arguments, overrides=()):
        init_result = self.run("init", *init_arguments, "--out", "net.yaml", "--overwrite")
        return init_result + self.run("train", "net.yaml", *overrides, "--out", "run", "--overwrite")

    def evaluate(self, *arguments):
        """Return the object that `eval --json` prints."""
        return json.loads(self.run("eval", "run", *arguments, "--json").stdout)

    def predict(self, *arguments):
        """Return the rows that `predict` prints, as dicts."""
        return list(csv.DictReader(io.StringIO(self.run("predict", "run", *arguments).stdout)))


def run_subprocess(*arguments, launcher=(), cwd=None, **environment):
    """Run a command in a child process, for tests of signals, MPI and the environment."""
    environment = os.environ | {"PYTHONPATH": str(Path(minidl.__file__).parents[1])} | environment
    command = [*launcher, sys.executable, "-m", "minidl", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=environment, timeout=120)
