"""Records a training run: its run directory, its terminal output, its diagnostics and its report."""

import contextlib
import contextvars
import time
from collections.abc import Callable, Generator

from minidl.config import dump_yaml
from minidl.diagnostics import Diagnostic, Severity, redirect_diagnostics, report_diagnostic
from minidl.report.console import Console
from minidl.report.monitor import Monitor
from minidl.report.notebook import Notebook, is_in_notebook
from minidl.report.summary import Summary
from minidl.serialization.model_file import write_model_file
from minidl.serialization.run_directory import RunDirectory
from minidl.training.checkpoints import RefitCheckpointer, RunCheckpointer
from minidl.training.divergence import DivergenceError
from minidl.training.model import Model
from minidl.training.resuming import SavedRun
from minidl.training.signals import TrainingInterrupt
from minidl.training.trainer import RefitTrainer, Trainer, TrainerCallback
from minidl.utils import terminal
from minidl.utils.csv_output import write_csv


@contextlib.contextmanager
def route_diagnostics(quiet: bool, is_root: bool) -> Generator[list[Diagnostic]]:
    """Show each diagnostic of a training session once, and yield the live list of them.

    They go to the caller's handler, which prints them on the command line and issues warnings in Python.
    That handler may drop notes, so those are printed here unless `quiet` is set. Only the root shows any.
    """
    diagnostics: list[Diagnostic] = []
    caller_context = contextvars.copy_context()

    def handle_diagnostic(diagnostic: Diagnostic) -> None:
        diagnostics.append(diagnostic)
        if not is_root:
            return
        if diagnostic.severity is Severity.INFO and not quiet:
            terminal.print_diagnostic(diagnostic)
        else:
            caller_context.copy().run(report_diagnostic, diagnostic)

    with redirect_diagnostics(handle_diagnostic):
        yield diagnostics


class Recorder(contextlib.ExitStack):
    """The recorder that writes nothing, for every rank but the root and for the estimators."""

    def open_run(self) -> SavedRun | None:
        """Lock the run directory until this recorder is closed. Return the run to resume, if any."""
        return None

    def print_message(self, text: str) -> None:
        """Show `text` with the run's other output."""

    @contextlib.contextmanager
    def record_training(self, trainer: Trainer, saved_run: SavedRun | None) -> Generator[None]:
        """Wrap `trainer.fit`."""
        yield

    def save_best_model(self, trainer: Trainer, is_postprocessed: bool) -> None:
        """Called once the trainer's model has its best weights, and any calibration or kernel ridge."""

    @contextlib.contextmanager
    def record_refit(self, trainer: Trainer, refit_trainer: RefitTrainer) -> Generator[None]:
        """Wrap `refit_trainer.fit`, which follows the finished `trainer`."""
        yield

    def save_refitted_model(self, model: Model) -> None:
        """Called with the finished model of a refit, which replaces the best model."""

    def finish_run(self, trainer: Trainer) -> None:
        """Evaluate the trainer's model on held-out data, and write the report."""


class DirectoryRecorder(Recorder):
    """Writes to the directory `run`, or to a new numbered one if `run` is None.

    `diagnostics` is the live list from `route_diagnostics`. The other parameters are those of `train`.
    """

    def __init__(
        self,
        run: RunDirectory | None,
        diagnostics: list[Diagnostic],
        *,
        resume: bool,
        overwrite: bool,
        quiet: bool,
    ) -> None:
        super().__init__()
        self._requested_run = run
        self._diagnostics = diagnostics
        self._resume = resume
        self._may_replace = resume or overwrite
        self._quiet = quiet
        self._start_time = time.perf_counter()  # reading the data and caching features count too
        self._console = Notebook(quiet) if is_in_notebook() else Console(quiet)

    def open_run(self) -> SavedRun | None:
        run = self._requested_run
        if run is None:
            return None
        if not self._may_replace:
            run.require_unused()  # before locking too, so that a rejected run leaves no lock file
        self.enter_context(run.acquire_lock())
        if not self._may_replace:
            run.require_unused()
        return SavedRun(run) if self._resume and run.last.exists() else None

    def print_message(self, text: str) -> None:
        self._console.print_line(text)

    @contextlib.contextmanager
    def record_training(self, trainer: Trainer, saved_run: SavedRun | None) -> Generator[None]:
        config = trainer.model.config
        monitor = Monitor(trainer.model)
        self._run = self._requested_run or RunDirectory.create_numbered(config.name)
        if self._requested_run is None:
            self.enter_context(self._run.acquire_lock())
        critical_diagnostics = [entry for entry in self._diagnostics if entry.severity is Severity.CRITICAL]
        self._summary = Summary(self._run, self._start_time, self._diagnostics)
        self._checkpointer = RunCheckpointer(self._run, critical_diagnostics, self._summary.write)
        trainer.callbacks += [self._summary, self._checkpointer, self._console, monitor]
        if config.train.tensorboard:
            from minidl.report.tensorboard import TensorBoard

            tensorboard = TensorBoard(self._run.tensorboard)
            trainer.callbacks.append(self.enter_context(contextlib.closing(tensorboard)))

        # This is the first change to the directory, so a run that was rejected earlier has damaged nothing.
        self._prepare_directory(trainer, saved_run)
        with self._report_early_end(trainer), self._console.show_progress(trainer, self._run):
            yield
        self._summary.check_layers(trainer)  # with the last weights, as the best may predate a dead layer

    def _prepare_directory(self, trainer: Trainer, saved_run: SavedRun | None) -> None:
        """Write the config, and start the logs or truncate them to the checkpoint of `saved_run`."""
        run = self._run
        if not self._resume:
            run.clear_run_files()
        run.write_file(run.config, dump_yaml(trainer.model.config.to_dict()))
        if saved_run is None:
            run.truncate_logs({})
            write_csv(run.splits, ["sample", "split"], trainer.data.list_assignments(), overwrite=True)
        else:
            run.truncate_logs(saved_run.checkpoint.description["logs"])

    @contextlib.contextmanager
    def _report_early_end(self, trainer: Trainer) -> Generator[None]:
        """Write the report of a run that a signal or a divergence ends inside the block."""
        try:
            yield
        except TrainingInterrupt:
            self._console.print_resume_command(trainer, self._run)
            self._publish_report("stopped")
            raise
        except DivergenceError as error:
            self._checkpointer.save_best_model(trainer)
            # The error itself is shown to the user, so this goes to the report alone.
            message = f"The run failed: {error}."
            self._diagnostics.append(Diagnostic("training-diverged", Severity.CRITICAL, "", message))
            self._summary.write(trainer)
            self._publish_report("failed")
            raise

    def save_best_model(self, trainer: Trainer, is_postprocessed: bool) -> None:
        self._checkpointer.save_best_model(trainer, force=is_postprocessed)

    @contextlib.contextmanager
    def record_refit(self, trainer: Trainer, refit_trainer: RefitTrainer) -> Generator[None]:
        sample_count = refit_trainer.data.train.entry_count
        epoch_count = refit_trainer.epoch_count
        self._summary.contents["refit"] = {"samples": sample_count, "epochs": epoch_count}
        self.print_message(
            f"refitting on all {sample_count:,} training and validation samples, up to epoch {epoch_count}; "
            "that model is saved, and the metrics are those of the validated one"
        )
        refit_trainer.callbacks.append(RefitCheckpointer(self._run.refit, refit_trainer.validated_step))
        with self._report_early_end(trainer), contextlib.ExitStack() as stack:
            if not self._quiet:
                update_progress = stack.enter_context(
                    terminal.show_progress("refitting", refit_trainer.step_count, "steps")
                )
                refit_trainer.callbacks.append(_ProgressReporter(update_progress))
            yield
        self._summary.write(trainer)  # updates the elapsed time

    def save_refitted_model(self, model: Model) -> None:
        write_model_file(self._run.best, model.to_model_file(model.state_dict()), overwrite=True)

    def finish_run(self, trainer: Trainer) -> None:
        self._summary.evaluate(trainer)
        self._run.remove_file(self._run.refit)
        self._publish_report("finished")
        self._console.print_result(trainer, self._run, self._summary.contents)

    def _publish_report(self, status: str) -> None:
        """Write the report, and then the summary with the final `status`."""
        from minidl.report.page import write_report

        self._summary.contents["status"] = status
        write_report(self._run, self._summary.contents)
        self._run.write_summary(self._summary.contents)


class _ProgressReporter(TrainerCallback):
    """Passes the number of completed steps to `update_progress`."""

    def __init__(self, update_progress: Callable[[int], None]) -> None:
        self._update_progress = update_progress

    def on_step_end(self, trainer: Trainer) -> None:
        self._update_progress(trainer.progress.step)
