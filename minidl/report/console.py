"""Training progress in the terminal: a progress bar, or plain lines if the output is a file or a pipe."""

import contextlib
import math
import sys
import time
from collections.abc import Iterator
from typing import Any

from minidl import kernels, plugins
from minidl.report.evaluation_output import format_result_lines
from minidl.report.histograms import LogRecord, format_sparkline
from minidl.serialization.run_directory import HISTOGRAMS_LOG, METRICS_LOG, RunDirectory
from minidl.training.evaluation import get_metric_key
from minidl.training.trainer import Trainer, TrainerCallback
from minidl.utils.formatting import (
    format_count,
    format_duration,
    format_metric_name,
    format_metric_value,
    format_number,
)
from minidl.utils.shapes import Arrays
from minidl.utils.system import format_command
from minidl.utils.terminal import escape_text, is_terminal, print_info, print_table

REDRAW_INTERVAL_SECONDS = 0.25
PLAIN_LINE_INTERVAL_SECONDS = 30
MAX_HISTOGRAM_ROWS = 24  # the report has them all
MAX_TIMER_ROWS = 8
# A run of many epochs that each take under FAST_EPOCH_SECONDS prints about EPOCH_LINE_COUNT of them.
EPOCH_LINE_COUNT = 20
FAST_EPOCH_SECONDS = 2


def print_timers(timer_rows: list[dict[str, Any]], show_rates: bool = False) -> None:
    """Print a table of timers. With `show_rates`, add each one's GFLOP/s and GB/s."""
    headers = ["timer", "pass", "total ms", "mean ms", "max ms", "count", "fraction"]
    if show_rates:
        headers += ["GFLOP/s", "GB/s"]
    rows = []
    for timer in timer_rows:
        cells = [
            timer["name"],
            timer["phase"],
            f"{timer['total'] * 1e3:,.1f}",
            f"{timer['mean'] * 1e3:,.3f}",
            f"{timer['maximum'] * 1e3:,.3f}",
            f"{timer['count']:,}",
            f"{timer['share']:.1%}",
        ]
        if show_rates:
            cells += [
                f"{timer[key] / timer['mean'] / 1e9:.1f}" if timer[key] else "" for key in ("flops", "bytes")
            ]
        rows.append(cells)
    print_table(headers, rows, text_columns=2)


class Console(TrainerCallback):
    """Prints a training's progress and result, unless it is `quiet`."""

    def __init__(self, quiet: bool) -> None:
        self.quiet = quiet
        self.progress_bar: Any = None
        self.next_redraw_time = math.inf
        self.first_step = 0  # of this process, where a run is resumed
        self.last_line_time = time.perf_counter()
        self.latest_histograms: list[LogRecord] = []

    def print_line(self, text: str = "") -> None:
        """Print `text`, above the progress bar if there is one."""
        with contextlib.suppress(OSError):  # a closed terminal or a full disk must not end the run
            if self.progress_bar:
                self.progress_bar.console.out(escape_text(text), highlight=False)
            elif not self.quiet:
                print_info(text)

    @contextlib.contextmanager
    def show_progress(self, trainer: Trainer, run: RunDirectory) -> Iterator[None]:
        """Print the run's header line, and show progress for the duration of the block."""
        self._print_header(trainer, run)
        self.first_step = trainer.progress.step
        if not self.quiet:
            if is_terminal(sys.stdout):
                self.progress_bar = _create_progress_bar(trainer.estimate_step_count())
            self._schedule_redraw()
        try:
            if self.progress_bar:
                self.progress_bar.start()
            yield
        finally:
            if self.progress_bar:
                with contextlib.suppress(OSError):
                    self.progress_bar.stop()
            self.progress_bar = None

    def _print_header(self, trainer: Trainer, run: RunDirectory) -> None:
        """Print the numbers of parameters and samples, and the hardware."""
        isa, thread_count = kernels.get_settings()
        parameter_count = sum(node.parameter_count for node in trainer.model.graph.nodes)
        counts = [
            f"{split.entry_count:,} {name}" for name, split in trainer.data.get_distinct_splits().items()
        ]
        if trainer.options.folds > 1:
            counts[0] += f" in {trainer.options.folds} folds"
        workers = format_count(thread_count, "thread")
        if trainer.communicator.size > 1:
            workers = f"{trainer.communicator.size} ranks of {workers}"
        self.print_line(
            f"{run.path}: {parameter_count:,} parameters; samples: {', '.join(counts)}; {isa}, {workers}"
        )
        if trainer.progress.step:
            self.print_line(f"resuming after step {trainer.progress.step:,}")

    def _schedule_redraw(self) -> None:
        interval = REDRAW_INTERVAL_SECONDS if self.progress_bar else PLAIN_LINE_INTERVAL_SECONDS
        self.next_redraw_time = time.perf_counter() + interval

    def _format_throughput(self, trainer: Trainer) -> str:
        """Return the samples per second and the estimated remaining time."""
        step = trainer.progress.step
        seconds_per_step = (time.perf_counter() - trainer.start_time) / max(1, step - self.first_step)
        samples_per_second = trainer.data.train.entry_count / trainer.steps_per_epoch / seconds_per_step
        text = f"{samples_per_second:,.0f} samples/s"
        remaining_steps = trainer.estimate_step_count() - step
        if remaining_steps > 0:
            text += f"  {format_duration(remaining_steps * seconds_per_step)} left"
        return text

    def on_backward_end(self, trainer: Trainer, inputs: Arrays, targets: Arrays) -> None:
        """Redraw the progress, if that is due."""
        loss_sum, loss_weight = trainer.progress.epoch_loss
        if time.perf_counter() < self.next_redraw_time or not loss_weight:
            return
        label = f"epoch {trainer.progress.epoch + 1}/{trainer.options.epochs}"
        loss = format_metric_value("loss", loss_sum / loss_weight)
        self._draw_progress(trainer, label, f"loss {loss}  {self._format_throughput(trainer)}")
        self._schedule_redraw()

    def _draw_progress(self, trainer: Trainer, label: str, status: str) -> None:
        """Show `label` to the left of the progress bar, and `status` to its right."""
        if self.progress_bar:
            with contextlib.suppress(OSError):
                step = trainer.progress.step
                step_count = trainer.estimate_step_count()
                self.progress_bar.update(
                    0, completed=step, total=step_count, label=label, status=status, refresh=True
                )
        else:
            self.print_line(f"{label}  step {trainer.progress.batch}/{trainer.steps_per_epoch}  {status}")

    def on_log(self, trainer: Trainer, log_name: str, records: list[LogRecord]) -> None:
        """Show an epoch's metrics, and keep the latest histograms for the end."""
        if self.quiet:
            return
        if log_name == HISTOGRAMS_LOG:
            self.latest_histograms = records
        elif log_name == METRICS_LOG:
            self._show_epoch(trainer, records[0])

    def _show_epoch(self, trainer: Trainer, record: LogRecord) -> None:
        """Print a line for `record` of metrics.jsonl, unless the epochs are many and fast."""
        epoch_count = math.ceil(trainer.estimate_step_count() / trainer.steps_per_epoch)
        period = math.ceil(epoch_count / EPOCH_LINE_COUNT) if epoch_count > 2 * EPOCH_LINE_COUNT else 1
        is_due = record["epoch"] % period == 0 or record["epoch"] >= epoch_count
        if not is_due and time.perf_counter() - self.last_line_time < FAST_EPOCH_SECONDS:
            return
        self.last_line_time = time.perf_counter()
        line = self._format_epoch(trainer, record)
        if not self.progress_bar:
            line += f"  {self._format_throughput(trainer)}"
            self._schedule_redraw()
        self.print_line(line.rstrip())

    def _format_epoch(self, trainer: Trainer, record: LogRecord) -> str:
        """Return the losses and primary metrics in `record`, with a star if it is the best epoch so far."""
        tasks = trainer.data.pipeline.tasks
        epoch_count = trainer.options.epochs
        primary_keys = [get_metric_key(tasks, name, task.primary_metric) for name, task in tasks.items()]
        keys = [
            key
            for key in dict.fromkeys(["loss", *primary_keys, trainer.options.best])
            if f"val_{key}" in record
        ]
        fields = [
            f"epoch {record['epoch']:>{len(str(epoch_count))}}/{epoch_count}",
            f"loss {format_metric_value('loss', record['train_loss']):<9}",
        ]
        for key in keys:
            fields.append(
                f"val {format_metric_name(key)} {format_metric_value(key, record[f'val_{key}']):<8}"
            )
        fields.append("*" if keys and trainer.progress.best_epoch == record["epoch"] else " ")
        return "  ".join(fields)

    def print_resume_command(self, trainer: Trainer, run: RunDirectory) -> None:
        """Print the command that resumes an interrupted run."""
        command = ["minidl", "train", "--resume", str(run.path)]
        if trainer.communicator.size > 1:
            command = ["mpiexec", "-n", str(trainer.communicator.size), *command]
        for file in plugins.loaded_files:
            command += ["--plugin", file]
        self.print_line(f"Stopped and saved after step {trainer.progress.step:,}. To resume:")
        self.print_line(f"  {format_command(command)}")

    def print_result(self, trainer: Trainer, run: RunDirectory, summary: dict[str, Any], *_: object) -> None:
        """Print the histograms, timers and final metrics. `summary` is the contents of summary.json."""
        if self.quiet:
            return
        options = trainer.options
        if trainer.is_at_limit():
            limit = "max_steps" if trainer.progress.step == options.max_steps else "max_seconds"
            print_info(f"reached train.{limit} after step {trainer.progress.step:,}")
        elif trainer.progress.epoch < options.epochs and options.patience:
            print_info(f"stopped early: no better {options.best} for {options.patience} epochs")
        self._print_details(summary["timers"])
        for line in format_result_lines(summary):
            print_info(line)
        print_info(f"trained in {format_duration(summary['seconds'])}; see {run.report}")

    def _print_details(self, timer_rows: list[dict[str, Any]]) -> None:
        """Print the latest histograms, and the longest of `timer_rows` in execution order."""
        self._print_histograms()
        if timer_rows:
            min_total = sorted(row["total"] for row in timer_rows)[-MAX_TIMER_ROWS:][0]
            print_info()
            print_timers([row for row in timer_rows if row["total"] >= min_total])
            if len(timer_rows) > MAX_TIMER_ROWS:
                print_info(f"and {len(timer_rows) - MAX_TIMER_ROWS} shorter, in the report")
        print_info()

    def _print_histograms(self) -> None:
        """Print a row with a sparkline for each of the latest histograms."""
        records = self.latest_histograms
        if not records:
            return
        ascii_only = escape_text("\u2588") != "\u2588"
        rows = []
        for record in records[:MAX_HISTOGRAM_ROWS]:
            bounds = ["-" if record[key] is None else format_number(record[key], 3) for key in ("min", "max")]
            sparkline = format_sparkline(record, ascii_only)
            rows.append([record["layer"], record["tensor"], sparkline, *bounds, f"{record['zeros']:.0%}"])
        print_info()
        headers = ["layer", "tensor", f"at step {records[0]['step']:,}", "min", "max", "zeros"]
        print_table(headers, rows, text_columns=3)
        if len(records) > MAX_HISTOGRAM_ROWS:
            print_info(f"and {len(records) - MAX_HISTOGRAM_ROWS} more, in the report")


def _create_progress_bar(step_count: int) -> Any:
    """Return a `rich` progress display with one task, whose id is 0 and whose fields are label and status."""
    from rich.progress import BarColumn, Progress, TextColumn

    label = TextColumn("{task.fields[label]}", markup=False)
    status = TextColumn("{task.fields[status]}", markup=False)
    progress_bar = Progress(label, BarColumn(None), status, auto_refresh=False, transient=True, expand=True)
    progress_bar.add_task("", total=step_count, label="", status="")
    return progress_bar
