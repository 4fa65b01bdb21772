"""Helpers common to several commands."""

import os
from collections.abc import Callable
from pathlib import Path

from minidl.config import Config
from minidl.config.overrides import Override
from minidl.utils.files import is_stream
from minidl.utils.terminal import print_info, print_note

PRECISION_PREFIX = "precision="
SIGNAL_EXIT_CODE_BASE = 128  # the shell's convention for a process that a signal ended


class _PathArgument(str):
    """A path as it was typed. It is `os.PathLike`, so that a text model does not take it for a text."""

    def __fspath__(self) -> str:
        return str(self)


def _select_overrides(arguments: list[str], prefix: str) -> list[str]:
    return [
        text for text in arguments if text.startswith(prefix) and "=" in text and not os.path.exists(text)
    ]


def get_precision_override(arguments: list[str]) -> str | None:
    """Return the value of the last precision=VALUE in `arguments`, if there is one."""
    overrides = _select_overrides(arguments, PRECISION_PREFIX)
    return overrides[-1].removeprefix(PRECISION_PREFIX) if overrides else None


def apply_data_overrides(arguments: list[str], config: Config) -> list[str]:
    """Apply each data.KEY=VALUE in `arguments` to `config`, and return the paths among `arguments`."""
    overrides = _select_overrides(arguments, "data.")
    if config.data is not None:
        for text in overrides:
            Override.parse(text).apply(config.data, "data.")
    overrides += _select_overrides(arguments, PRECISION_PREFIX)
    return [_PathArgument(text) for text in arguments if text not in overrides]


def select_status_printer(out: Path | None) -> Callable[[str], None]:
    """Return the function that prints status lines: to standard error if the output `out` is a stream."""
    return print_note if out and is_stream(out) else print_info
