"""Training progress in Jupyter: one line that is updated in place, then a short result."""

import sys
import time
from typing import Any

from minidl.report.console import REDRAW_INTERVAL_SECONDS, Console
from minidl.report.histograms import LogRecord
from minidl.training.trainer import Trainer
from minidl.utils.terminal import escape_text


def is_in_notebook() -> bool:
    """Return whether standard output belongs to a Jupyter kernel."""
    return type(sys.stdout).__module__.startswith("ipykernel")


class Notebook(Console):
    """A console that prints no line for each epoch, and no tables at the end."""

    display_handle: Any = None
    epoch_line = ""  # the latest epoch's metrics

    def _schedule_redraw(self) -> None:
        self.next_redraw_time = time.perf_counter() + REDRAW_INTERVAL_SECONDS

    def _draw_progress(self, trainer: Trainer, label: str, status: str) -> None:
        if self.epoch_line:
            self._update_display(f"{self.epoch_line}  {self._format_throughput(trainer)}")
        else:
            self._update_display(f"{label}  {status}")

    def _show_epoch(self, trainer: Trainer, record: LogRecord) -> None:
        self.epoch_line = self._format_epoch(trainer, record)

    def _print_details(self, timer_rows: list[dict[str, Any]]) -> None:
        self._update_display(self.epoch_line.rstrip())

    def _update_display(self, text: str) -> None:
        """Replace the cell's progress line with `text`."""
        from IPython.display import display

        bundle = {"text/plain": escape_text(text)}
        if self.display_handle:
            self.display_handle.update(bundle, raw=True)
        else:
            self.display_handle = display(bundle, raw=True, display_id=True)
