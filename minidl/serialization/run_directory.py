"""`RunDirectory`: the files, the logs and the lock of one training run."""

import contextlib
import itertools
import json
import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from minidl.errors import UserError
from minidl.utils.files import (
    PathLike,
    lock_file,
    remove_partial_files,
    sync_descriptor,
    translate_write_errors,
    write_atomically,
)

METRICS_LOG = "metrics.jsonl"
LOSSES_LOG = "losses.jsonl"
HISTOGRAMS_LOG = "histograms.jsonl"
LOG_NAMES = (METRICS_LOG, LOSSES_LOG, HISTOGRAMS_LOG)
DEFAULT_PARENT_DIRECTORY = "runs"
MAX_LISTED_FILES = 4
_SUMMARY_KEYS = {"status", "network", "steps_per_epoch"}  # they distinguish minidl's summary.json from others


class RunDirectory:
    """The paths in a run directory, and the operations on them. docs/formats.md lists the files."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.best = self.path / "best.safetensors"
        self.last = self.path / "last.safetensors"
        self.refit = self.path / "refit.safetensors"
        self.splits = self.path / "splits.csv"
        self.summary = self.path / "summary.json"
        self.report = self.path / "report.html"
        self.tensorboard = self.path / "tensorboard"
        self.unsaved_marker = self.path / ".minidl-unsaved"
        """Exists from the start of a run until its first checkpoint."""

    @classmethod
    def create_numbered(cls, name: str) -> RunDirectory:
        """Create runs/NAME-1, or runs/NAME-2 if that exists, and so on."""
        with translate_write_errors(DEFAULT_PARENT_DIRECTORY):
            Path(DEFAULT_PARENT_DIRECTORY).mkdir(exist_ok=True)
            for number in itertools.count(1):
                path = Path(DEFAULT_PARENT_DIRECTORY, f"{name}-{number}")
                with contextlib.suppress(FileExistsError):
                    path.mkdir()
                    break
        return cls(path)

    def list_run_files(self) -> list[Path]:
        """Return the existing files that a new run would replace, in the order in which it deletes them."""
        paths = [self.last, self.best, self.refit, self.report, self.splits]
        paths += [self.path / log_name for log_name in LOG_NAMES]
        paths += self.tensorboard.glob("events.out.*")
        paths += [self.config, self.summary]
        return [path for path in paths if os.path.lexists(path)]

    def is_run(self) -> bool:
        """Return whether minidl made this a run directory: it has minidl's summary or the unsaved marker."""
        try:
            return os.path.exists(self.unsaved_marker) or bool(self.read_summary())
        except UserError:
            return False

    def require_unused(self) -> None:
        """Raise UserError if a new run would replace any file."""
        paths = self.list_run_files()
        if not paths:
            return
        if self.is_run():
            raise UserError(
                f"{self.path} already holds a run ({paths[0].name}). Resume it (--resume), "
                "replace it (--overwrite), or choose another --out"
            )
        names = ", ".join(str(path) for path in paths[:MAX_LISTED_FILES])
        raise UserError(f"a run in {self.path} would replace {names}; choose another --out")

    @contextlib.contextmanager
    def acquire_lock(self) -> Generator[None]:
        """Hold the directory exclusively inside the block. Raise UserError if another process holds it."""
        with lock_file(self.path / ".lock", f"{self.path} is in use by another run"):
            with translate_write_errors(self.path):
                remove_partial_files(self.path)
            yield

    def clear_run_files(self) -> None:
        """Delete any earlier run. The marker is written first, so a run killed midway can be restarted."""
        self.write_file(self.unsaved_marker, "")
        for path in self.list_run_files():
            self.remove_file(path)

    def mark_saved(self) -> None:
        """Record that the run has a checkpoint."""
        self.remove_file(self.unsaved_marker)

    def remove_file(self, path: Path) -> None:
        """Delete one of the run's files, if it exists."""
        with translate_write_errors(path):
            path.unlink(missing_ok=True)

    def write_file(self, path: Path, text: str) -> None:
        """Atomically replace one of the run's files with `text`."""
        with write_atomically(path, overwrite=True) as file:
            file.write(text.encode(errors="backslashreplace"))

    def append_records(self, log_name: str, records: list[dict[str, Any]]) -> None:
        """Append `records` to a log, as one JSON object on each line."""
        path = self.path / log_name
        text = "".join(json.dumps(record, allow_nan=False) + "\n" for record in records)
        with translate_write_errors(path), path.open("ab") as file:
            file.write(text.encode())

    def iterate_log_lines(self, log_name: str) -> Iterator[bytes]:
        """Yield a log's complete lines. A running process may be in the middle of writing the last one."""
        path = self.path / log_name
        if path.exists():
            with path.open("rb") as file:
                yield from (line for line in file if line.endswith(b"\n"))

    def sync_logs(self) -> dict[str, int]:
        """Flush the logs to disk, and return their sizes in bytes by name."""
        sizes = {}
        for log_name in LOG_NAMES:
            path = self.path / log_name
            if path.exists():
                with translate_write_errors(path), path.open("ab") as file:
                    sync_descriptor(file.fileno())
                    sizes[log_name] = file.tell()
        return sizes

    def truncate_logs(self, sizes: dict[str, int]) -> None:
        """Truncate the logs to a checkpoint's `sizes`, since the later steps will be repeated."""
        for log_name in LOG_NAMES:
            path = self.path / log_name
            if path.exists():
                with translate_write_errors(path):
                    os.truncate(path, min(sizes.get(log_name, 0), path.stat().st_size))

    def write_summary(self, summary: dict[str, Any]) -> None:
        self.write_file(self.summary, json.dumps(summary, allow_nan=False))

    def read_summary(self) -> dict[str, Any]:
        """Return the contents of summary.json, or raise UserError if it is missing or not minidl's."""
        try:
            summary = dict(json.loads(self.summary.read_bytes()))
        except OSError as error:
            raise UserError(f"{self.path} is not a run directory: {self.summary}: {error.strerror}") from None
        except ValueError, TypeError:
            summary = {}
        if not summary.keys() >= _SUMMARY_KEYS:
            raise UserError(f"{self.summary} is damaged, or is not minidl's")
        if "evaluations" not in summary:  # format 1 had one evaluation, or None
            summary["evaluations"] = [summary["evaluation"]] if summary.get("evaluation") else []
        return summary
