"""Diagnostics: what minidl decided, left out or distrusts, reported the same way in every interface.

Library code calls `report_info`, `report_warning` or `report_critical` where it learns the fact, and returns
nothing about it. The interface chooses the destination with `redirect_diagnostics`. Without a redirection,
warnings and critical diagnostics become Python warnings.

The handler is a context variable, so a worker thread must run in a copy of the caller's context.
"""

import contextlib
import contextvars
import enum
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass


class Severity(enum.StrEnum):
    INFO = "info"
    """A decision that loses nothing, such as an inferred encoding or task."""
    WARNING = "warning"
    """Part of the input was left out, imputed or altered."""
    CRITICAL = "critical"
    """The model or its metrics cannot be trusted, as with data leakage. The report lists these first."""


@dataclass(frozen=True)
class Diagnostic:
    code: str
    """A stable identifier in kebab case, such as "column-excluded". Tests assert on it."""
    severity: Severity
    location: str
    """The file, line, column, layer or sample concerned, or "" for the whole job."""
    message: str

    def __str__(self) -> str:
        return f"{self.location}: {self.message}" if self.location else self.message


class DiagnosticWarning(UserWarning):
    """The category of minidl's Python warnings. `diagnostic` holds the code and the location."""

    def __init__(self, diagnostic: Diagnostic) -> None:
        super().__init__(diagnostic)
        self.diagnostic = diagnostic


type DiagnosticHandler = Callable[[Diagnostic], None]


def emit_python_warning(diagnostic: Diagnostic) -> None:
    """The default handler: issue a `DiagnosticWarning` at the user's call, unless the severity is INFO."""
    if diagnostic.severity is not Severity.INFO:
        package_prefix = os.path.dirname(__file__) + os.sep
        warnings.warn(DiagnosticWarning(diagnostic), skip_file_prefixes=(package_prefix,), stacklevel=2)


_handler = contextvars.ContextVar[DiagnosticHandler]("diagnostic_handler", default=emit_python_warning)


def report_diagnostic(diagnostic: Diagnostic) -> None:
    """Pass `diagnostic` to the current handler."""
    _handler.get()(diagnostic)


def report_info(code: str, message: str, location: object = "") -> None:
    report_diagnostic(Diagnostic(code, Severity.INFO, str(location), message))


def report_warning(code: str, message: str, location: object = "") -> None:
    report_diagnostic(Diagnostic(code, Severity.WARNING, str(location), message))


def report_critical(code: str, message: str, location: object = "") -> None:
    report_diagnostic(Diagnostic(code, Severity.CRITICAL, str(location), message))


@contextlib.contextmanager
def redirect_diagnostics(handler: DiagnosticHandler, propagate: bool = False) -> Iterator[None]:
    """Pass each distinct diagnostic reported inside the block to `handler`, once.

    With `propagate`, the enclosing handler receives it too.
    """
    enclosing_handler = _handler.get()
    seen: set[Diagnostic] = set()

    def handle_once(diagnostic: Diagnostic) -> None:
        if diagnostic in seen:
            return
        seen.add(diagnostic)
        handler(diagnostic)
        if propagate:
            enclosing_handler(diagnostic)

    token = _handler.set(handle_once)
    try:
        yield
    finally:
        _handler.reset(token)


@contextlib.contextmanager
def collect_diagnostics(propagate: bool = False) -> Iterator[list[Diagnostic]]:
    """Yield a list that receives each distinct diagnostic reported inside the block.

    With `propagate`, the enclosing handler receives it too.
    """
    diagnostics: list[Diagnostic] = []
    with redirect_diagnostics(diagnostics.append, propagate):
        yield diagnostics
