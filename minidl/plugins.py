"""Loads users' plugins, and tracks which plugin registered each type.

A plugin runs only when its user imports it, installs it or names its file, never from a config or a model.
"""

import functools
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from minidl.errors import UserError
from minidl.utils.files import PathLike

ENTRY_POINT_GROUP = "minidl.plugins"
_MODULE_PREFIX = "minidl_plugin_"

_source_by_type: dict[str, str] = {}  # the file or module that defines each plugin type
loaded_files: list[str] = []  # for the command that resumes a run


def load_plugins(files: Iterable[PathLike]) -> None:
    """Load each of `files`, and add it to `loaded_files`."""
    for file in files:
        load_plugin(file)
        loaded_files.append(os.path.abspath(file))


def load_plugin(file: PathLike) -> None:
    """Execute the Python `file` once, so that it registers its classes. It may import modules beside it."""
    path = Path(file).resolve()
    imported_files = (getattr(module, "__file__", None) for module in list(sys.modules.values()))
    if str(path) in imported_files:
        return
    if not path.exists():
        raise UserError(f"the plugin {file} does not exist")
    module_name = _MODULE_PREFIX + path.stem.replace(".", "_")
    while module_name in sys.modules:  # a file of the same name in another directory
        module_name += "_"
    spec = importlib.util.spec_from_file_location(module_name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"the plugin {file} is not a Python file")
    sys.path.append(str(path.parent))
    module = importlib.util.module_from_spec(spec)
    sys.modules[module_name] = module
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[module_name]
        stack = traceback.extract_tb(error.__traceback__)
        line_numbers = [entry.lineno for entry in stack if entry.filename == str(path)]
        location = f"{file}:{line_numbers[-1]}" if line_numbers else file
        raise UserError(f"{location}: the plugin failed: {type(error).__name__}: {error}") from error


@functools.cache
def load_entry_points() -> None:
    """Import the plugins of installed packages. The search is slow, so it waits for an unknown type."""
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry.load()
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise UserError(f"the installed plugin {entry.name!r} ({entry.value}) failed: {cause}") from error


def record_plugin_source(type_name: str, cls: type) -> None:
    """Record the file or module that defines `cls`, registered as `type_name`, unless it is built in."""
    module_name = cls.__module__
    if module_name.partition(".")[0] == "minidl":
        return
    file = getattr(sys.modules.get(module_name), "__file__", None)
    is_script = module_name == "__main__" or module_name.startswith(_MODULE_PREFIX)
    _source_by_type[type_name] = Path(file).name if file and is_script else module_name


def find_required_plugins(description: Mapping[str, Any]) -> dict[str, str]:
    """Return the source of each plugin type in a model's `description`, which has `config` and `pipeline`."""
    config = description["config"]
    sections = [description["pipeline"]]
    sections += [config.get(key) for key in ("layers", "loss", "outputs", "optimizer")]
    return {name: _source_by_type[name] for name in iterate_type_names(sections) if name in _source_by_type}


def require_plugins(required: Mapping[str, str], model_path: PathLike) -> None:
    """Raise a UserError unless every type in `required`, which maps it to its source, is registered."""
    if required.keys() - _source_by_type.keys():
        load_entry_points()
    missing = [
        f"{name!r} (from {source})" for name, source in required.items() if name not in _source_by_type
    ]
    if missing:
        advice = "pass its file with --plugin, install its package, or in Python import it first"
        raise UserError(f"{model_path} needs a plugin for {', '.join(missing)}: {advice}")


def iterate_type_names(value: Any) -> Iterator[str]:
    """Yield the value of every `type` and `act` key in nested mappings and lists."""
    if isinstance(value, Mapping):
        for key in ("type", "act"):
            if isinstance(value.get(key), str):
                yield value[key]
        yield from iterate_type_names(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from iterate_type_names(item)
