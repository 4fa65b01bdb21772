"""Terminal output: lines, progress bars and tables. Users' text is never treated as markup."""

import contextlib
import errno
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TextIO

from minidl.diagnostics import Diagnostic, Severity

MAX_ERROR_LINES = 30
PROGRESS_BAR_DELAY_SECONDS = 0.5
PROGRESS_LINE_INTERVAL_SECONDS = 10
_UNLIMITED_WIDTH = 10_000
_CONTROL_CHARACTER = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_text(text: object, stream: TextIO | None = None) -> str:
    """Return `text` with backslash escapes for control characters and those that `stream` cannot encode."""
    escaped = _CONTROL_CHARACTER.sub(lambda match: ascii(match.group())[1:-1], str(text))
    encoding = getattr(stream or sys.stdout, "encoding", None) or "utf-8"
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def is_terminal(stream: TextIO | None) -> bool:
    """Return whether `stream` is interactive. Open MPI gives ranks a pseudo-terminal even when redirected."""
    return stream is not None and stream.isatty() and "OMPI_COMM_WORLD_SIZE" not in os.environ


def print_info(text: object = "") -> None:
    """Print `text` to standard output."""
    _print_line(text, sys.stdout)


def print_note(text: object) -> None:
    """Print `text`, which is not part of the command's result, to standard error."""
    _print_line(f"note: {text}", sys.stderr)


def format_diagnostic(diagnostic: Diagnostic) -> str:
    """Return `diagnostic` as a terminal line, prefixed with "note" or "warning"."""
    prefix = "note" if diagnostic.severity is Severity.INFO else "warning"
    return f"{prefix}: {diagnostic}"


def print_diagnostic(diagnostic: Diagnostic) -> None:
    """Print `diagnostic` to standard error."""
    _print_line(format_diagnostic(diagnostic), sys.stderr)


def print_error(error: object) -> None:
    """Print `error` to standard error, with a line for each message of a ConfigError."""
    messages = getattr(error, "messages", [error])
    for message in messages[:MAX_ERROR_LINES]:
        _print_line(f"error: {message}", sys.stderr)
    if len(messages) > MAX_ERROR_LINES:
        _print_line(f"and {len(messages) - MAX_ERROR_LINES} more", sys.stderr)


def _print_line(text: object, stream: TextIO | None) -> None:
    """Print escaped `text`. A closed stream, as after `| head` or a hangup, does not stop the command."""
    if stream is None:
        return
    try:
        print(escape_text(text, stream), file=stream, flush=True)
    except OSError as error:
        with open(os.devnull, "wb") as null_device:  # otherwise the flush at exit would fail again
            os.dup2(null_device.fileno(), stream.fileno())
        if error.errno not in (
            errno.EPIPE,
            errno.EIO,
            errno.EBADF,
            errno.EINVAL,
        ):  # the last is Windows' EPIPE
            raise


@contextlib.contextmanager
def show_progress(title: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the number of `unit`s completed. `total` is 0 if it is unknown.

    Standard error gets a progress bar if it is a terminal, and otherwise a periodic line.
    """
    is_interactive = is_terminal(sys.stderr)
    delay = PROGRESS_BAR_DELAY_SECONDS if is_interactive else PROGRESS_LINE_INTERVAL_SECONDS
    next_update_time = time.monotonic() + delay
    total_text = f" of {total:,}" if total else ""
    bar = None

    def update_progress(completed: int) -> None:
        nonlocal bar, next_update_time
        if time.monotonic() < next_update_time:
            return
        text = f"{title}: {completed:,}{total_text} {unit}"
        if is_interactive:
            if bar is None:
                bar = stack.enter_context(_create_progress_bar(total))
            bar.update(0, completed=completed, description=escape_text(text, sys.stderr))
        else:
            _print_line(text, sys.stderr)
            next_update_time = time.monotonic() + PROGRESS_LINE_INTERVAL_SECONDS

    with contextlib.ExitStack() as stack:
        yield update_progress


def _create_progress_bar(total: int) -> Any:
    """Return a `rich` progress display with one task, whose id is 0."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    bar.add_task("", total=total or None)
    return bar


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]], text_columns: int = 1) -> None:
    """Print a table whose first `text_columns` columns are left-aligned, and the others right-aligned."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        is_text = index < text_columns
        table.add_column(
            Text(escape_text(header)),
            justify="left" if is_text else "right",
            overflow="fold",
            no_wrap=not is_text,
        )
    for row in rows:
        table.add_row(*(Text(escape_text(cell)) for cell in row))
    # In a file or a pipe, a row stays on one line.
    console = Console(width=None if is_terminal(sys.stdout) else _UNLIMITED_WIDTH, color_system=None)
    with console.capture() as captured:
        console.print(table)
    print_info("\n".join(line.rstrip() for line in captured.get().splitlines()))
