"""Follows docs/tutorial.md: saves its files, and runs its commands and its Python code, in order."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from support.cli_runner import run_subprocess

import minidl
from minidl.config import load_config
from minidl.network import build_graph

TUTORIAL = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()
CODE_BLOCK = re.compile(r"(?:as `(?P<file>[\w.]+)`:\n\n)?```(?P<language>\w+)\n(?P<code>.*?)```", re.DOTALL)


def run_command(cli, line):
    program, *arguments = shlex.split(line)
    assert program == "minidl"
    if "--plugin" in arguments:  # a plugin would stay registered in this process
        result = run_subprocess(*arguments)
        assert result.returncode == 0, result.stderr
    else:
        cli.run(*arguments)


def test_tutorial_runs_as_written(cli, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(minidl.__file__).parents[1]))
    monkeypatch.delenv("PYTHONSAFEPATH", raising=False)  # the tutorial imports from the current directory
    blocks = list(CODE_BLOCK.finditer(TUTORIAL))
    assert len(blocks) == TUTORIAL.count("```") // 2
    for block in blocks:
        if block["file"]:
            Path(block["file"]).write_text(block["code"])
        elif block["language"] == "sh":
            for line in block["code"].splitlines():
                run_command(cli, line)
        else:
            assert block["language"] == "python"
            subprocess.run([sys.executable, "-c", block["code"]], check=True)

    graph = build_graph(load_config("net.yaml"))
    documented_shapes = dict(re.findall(r"^\| `(\w+)` \|.*\| ([\dx]+) \|$", TUTORIAL, re.MULTILINE))
    assert documented_shapes == {
        name: "x".join(map(str, node.shape)) for name, node in graph.nodes_by_layer.items()
    }
    Path("runs/tutorial").rename("run")
    assert cli.evaluate()["accuracy"] > 0.9

    plugin = Path("swish.py")
    plugin.write_text(plugin.read_text().replace("np.exp", "np.sort"))
    result = run_subprocess("gradcheck", "swish.yaml", "--plugin", "swish.py")
    assert result.returncode == 2
    assert re.search(r"'swish'.*swish\.py:\d+.*np\.sort is not supported", result.stderr, re.DOTALL)
