"""Formats a generated config as a commented YAML file."""

import os
import textwrap
from pathlib import Path
from typing import Any

from minidl.config import dump_yaml
from minidl.serialization.paths import list_path_options
from minidl.utils.terminal import escape_text

_SECTION_ORDER = ("layers", "loss", "outputs", "optimizer", "train", "pretrained")


def format_config_file(config: dict[str, Any], comments: list[str], directory: Path) -> str:
    """Return the text of `config` as a file in `directory`, with a header line for each of `comments`."""
    text = "".join(f"# {escape_text(' '.join(comment.split()))}\n" for comment in comments)
    if "blocks" in config:
        text += "blocks:\n"
        for name, block in config["blocks"].items():
            text += f"  {name}:\n" + textwrap.indent(dump_yaml(block), "    ")
    text += dump_yaml({key: config[key] for key in _SECTION_ORDER if key in config})
    text += "data:\n"
    path_options = list_path_options(config["data"])
    for key, value in config["data"].items():
        # Data under the config's directory gets a relative path, so that the two can be moved together.
        if key in path_options and value and Path(value).is_relative_to(os.path.abspath(directory)):
            value = Path(os.path.relpath(value, directory)).as_posix()
        text += textwrap.indent(dump_yaml({key: value}), "  ")
    if "validation" not in config["data"] and config["train"].get("folds", 1) == 1:
        text += "  validation: 0.15  # selects the best epoch; `test: 0.15` would add a test split\n"
    return text
