"""Keeps absolute paths, which reveal user and project names, out of model files.

A model file holds only the base name of each path. The run's config.yaml holds the paths themselves.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from minidl.config import FilePath, load_config
from minidl.data import SOURCES
from minidl.errors import ConfigError

# The option of a text column that may name a local pretrained model. Its tokenizer is stored in the pipeline.
_TOKENIZER_OPTION = "tokens_of"


def list_path_options(data_section: Mapping[str, Any]) -> list[str]:
    """Return the names of the options of a `data` section's source that are file system paths."""
    source_type = data_section.get("type", "")
    if source_type not in SOURCES:  # a plugin that is not loaded
        return ["path"]
    fields = SOURCES[source_type].get_fields()
    return [
        name for name, field in fields.items() if FilePath in (field.annotation, *get_args(field.annotation))
    ]


def strip_directories(config: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the plain `config` in which each absolute path is reduced to its base name."""
    config = dict(config)
    if config.get("data"):
        config["data"] = strip_options(
            config["data"], [*list_path_options(config["data"]), _TOKENIZER_OPTION]
        )
    if config.get("pretrained"):
        config["pretrained"] = strip_options(config["pretrained"], ["source"])
    return config


def strip_pipeline_directories(pipeline: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the plain `pipeline` in which each absolute path is reduced to its base name."""
    return pipeline | {
        "inputs": [strip_options(encoder, [_TOKENIZER_OPTION]) for encoder in pipeline["inputs"]]
    }


def strip_options(options: Mapping[str, Any], path_options: list[str]) -> dict[str, Any]:
    """Return a copy of the nested `options` with base names for the absolute paths under `path_options`."""
    stripped = {}
    for key, value in options.items():
        if isinstance(value, Mapping):
            value = strip_options(value, path_options)
        elif key in path_options and isinstance(value, str) and os.path.isabs(value):
            value = Path(value).name or os.curdir
        stripped[key] = value
    return stripped


def restore_directories(config: dict[str, Any], run_config_path: Path) -> None:
    """Replace the base names in the plain `config`'s data section with the paths in a run's config.yaml.

    Nothing changes if that file is missing or invalid, since only `eval` needs the training data.
    """
    data_section = config.get("data")
    if not isinstance(data_section, dict) or not run_config_path.is_file():
        return
    base_names = {key: data_section[key] for key in list_path_options(data_section) if data_section.get(key)}
    if not base_names:
        return
    try:
        run_data_section: dict[str, Any] = load_config(run_config_path).data or {}
    except ConfigError:
        return
    for key, base_name in base_names.items():
        path = run_data_section.get(key)
        if isinstance(path, str) and Path(path).name == base_name:
            data_section[key] = path
