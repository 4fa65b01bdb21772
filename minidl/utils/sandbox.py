"""Confines the readers while they handle an untrusted request: to its own files, and to a decoded size.

Outside `Sandbox.activate` nothing here has any effect. The sandbox is a context variable, so a worker thread
must run in a copy of the caller's context.
"""

import contextlib
import contextvars
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Literal

from minidl.errors import UserError

type Unit = Literal["bytes", "pixels", "samples", "cells", "rows", "inputs", "result values"]

# How much of `max_bytes` each unit uses. A row costs a name and a record, and a cell a float64.
BYTES_PER_UNIT: dict[Unit, int] = {
    "bytes": 1,
    "pixels": 1,
    "samples": 1,
    "cells": 8,
    "rows": 64,
    "inputs": 64,
    "result values": 8,
}
_PER_FILE_UNITS = ("pixels", "samples")  # images and clips are decoded a few at a time


@dataclass
class Sandbox:
    max_bytes: int
    input_paths: list[str] = field(default_factory=list)
    """The only paths that may be given as inputs."""
    attachment_paths: dict[str, str] = field(default_factory=dict)
    """The only files that a table's cells may name, by name."""
    is_exceeded: bool = False
    """Whether a limit was exceeded. Readers wrap errors, so the type of an error cannot tell."""
    _counts: dict[Unit, dict[str, int]] = field(default_factory=dict)

    @contextlib.contextmanager
    def activate(self) -> Generator[None]:
        token = _active_sandbox.set(self)
        try:
            yield
        finally:
            _active_sandbox.reset(token)

    def check_size(self, name: str, count: int, unit: Unit) -> None:
        """Record that the input `name` has `count` units so far. Raise UserError over the limit."""
        if unit not in _PER_FILE_UNITS:
            counts = self._counts.setdefault(unit, {})
            counts[name] = max(count, counts.get(name, 0))
            count = sum(counts.values())
        max_count = self.max_bytes // BYTES_PER_UNIT[unit]
        if count > max_count:
            self.is_exceeded = True
            raise UserError(
                f"the decoded content has at least {count:,} {unit}, and the server's limit is {max_count:,}"
            )

    def contains_path(self, path: str) -> bool:
        return path in self.input_paths or path in self.attachment_paths.values()

    def resolve_attachment(self, cell: str) -> str:
        """Return the path of the attachment that a table's `cell` names, without consulting the disk."""
        if cell not in self.attachment_paths:
            raise UserError(
                f"a cell names the file {cell!r}, but the server opens no path from a request; "
                "upload it under that file name, in the form field `attachment`"
            )
        return self.attachment_paths[cell]


_active_sandbox = contextvars.ContextVar[Sandbox | None]("sandbox", default=None)


def get_sandbox() -> Sandbox | None:
    return _active_sandbox.get()


def check_decoded_size(name: str, count: int, unit: Unit) -> None:
    """Apply the active sandbox's limit, if there is one. A reader calls this before it allocates."""
    if sandbox := _active_sandbox.get():
        sandbox.check_size(name, count, unit)
