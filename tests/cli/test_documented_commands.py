"""Every `minidl` command in the docs' code blocks has valid arguments."""

import re
import shlex
from pathlib import Path

import pytest

from minidl.api import read_config
from minidl.cli.parsers import COMMANDS, create_command_parser
from minidl.config.loading import list_shipped_configs

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMAND_LINE = re.compile(rf"^(?: {{4}}|mpiexec -n \d+ )?minidl ((?:{'|'.join(COMMANDS)}) .*)", re.MULTILINE)
LINES = sorted({line for page in PAGES for line in COMMAND_LINE.findall(page.read_text(encoding="utf-8"))})


def test_commands_are_found():
    assert len(LINES) > 50


@pytest.mark.parametrize("line", LINES)
def test_command_parses_and_its_overrides_suit_a_shipped_config(line):
    name, *arguments = shlex.split(line, comments=True)
    options = vars(create_command_parser(name).parse_intermixed_args(arguments))
    if options.get("config") in list_shipped_configs():
        assert read_config(options["config"], options.get("overrides", [])).layers
