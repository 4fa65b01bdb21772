"""`sweep`: a hyperparameter search whose trials are run directories, with its state in sweep.json."""

import dataclasses
import gc
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from minidl.api.models import read_config
from minidl.api.trials import Objective, compute_validation_fingerprints, read_trial_value, train_trial
from minidl.config import Config
from minidl.config.loading import ConfigSource
from minidl.config.search_space import parse_search_space
from minidl.diagnostics import report_critical, report_warning
from minidl.errors import ConfigError, UserError
from minidl.report.comparison import print_comparison, read_run_result
from minidl.serialization.run_directory import RunDirectory
from minidl.tasks import METRICS
from minidl.training.data_loading import load_config_data
from minidl.training.evaluation import get_metric_key
from minidl.training.search import Parameters, Search, Trial, format_overrides
from minidl.utils.files import PathLike, write_atomically
from minidl.utils.formatting import format_metric_name, format_metric_value
from minidl.utils.system import format_command
from minidl.utils.terminal import print_info


def sweep(
    config: ConfigSource,
    settings: Iterable[str],
    trials: int = 20,
    out: PathLike | None = None,
    *,
    quiet: bool = False,
) -> Path:
    """Search for the best `settings` of `config` in `trials` runs, and return the best run's directory.

    `settings` are as on the command line: ["optimizer.lr=loguniform(1e-4,1e-2)", "train.epochs=5"]. If the
    directory `out` holds the same sweep, it is resumed. `quiet` turns off printing.
    """
    if trials < 1:
        raise UserError(f"trials is {trials}; expected 1 or more")
    current_sweep = Sweep(config, settings)
    directory = (
        RunDirectory.create_numbered(f"{current_sweep.name}-sweep") if out is None else RunDirectory(out)
    )
    with directory.acquire_lock():
        current_sweep.open_directory(directory.path)
        current_sweep.run_trials(trials, (lambda text: None) if quiet else print_info)
        return current_sweep.report_result(quiet)


class Sweep:
    """Checks the config, the search space and the data when it is created, before anything is written."""

    def __init__(self, source: ConfigSource, settings: Iterable[str]) -> None:
        self.source = source
        space, self.overrides = parse_search_space(settings)
        config = read_config(source, self.overrides)
        if config.data is not None and config.data.get("seed") is None:  # so that train.seed can be searched
            self.overrides.append(f"data.seed={config.train.seed}")
        self.name = config.name
        self.search = Search(space, config.train.seed)
        self._require_valid_trial()

        data = load_config_data(config)
        self.has_test_split = data.test is not None
        metric_key = config.train.best
        if metric_key.rpartition(".")[2] == "loss":  # trials may differ in their loss
            task = data.pipeline.first_task
            metric_key = get_metric_key(data.pipeline.tasks, task.name, task.primary_metric)
        self.metric_name = metric_key.rpartition(".")[2]
        self.search.higher_is_better = METRICS[self.metric_name].higher_is_better
        self.objective = Objective(metric_key, compute_validation_fingerprints(config, data))
        definition = {"search space": space, "config": config.to_dict(), "data": data.fingerprint}
        self.definition: dict[str, Any] = json.loads(json.dumps(definition))

    def _read_trial_config(self, parameters: Parameters) -> Config:
        return read_config(self.source, [*self.overrides, *format_overrides(parameters)])

    def _require_valid_trial(self) -> None:
        """Raise the ConfigError of the first proposal if all are invalid, as with a misspelled key."""
        errors = []
        for parameters in self.search.iterate_proposals():
            try:
                self._read_trial_config(parameters)
            except ConfigError as error:
                errors.append(error)
            else:
                return
        raise errors[0]

    def open_directory(self, path: Path) -> None:
        """Use the locked directory `path`, and load the trials that it has."""
        self.directory = path
        self.state_path = path / "sweep.json"
        if not self.state_path.exists():
            return
        try:
            state = json.loads(self.state_path.read_bytes())
            self.search.trials = [Trial(**fields) for fields in state["trials"]]
            differences = [key for key, value in self.definition.items() if state[key] != value]
        except ValueError, LookupError, TypeError:
            raise UserError(
                f"{self.state_path} is damaged, or is not minidl's; choose another --out"
            ) from None
        if differences:
            raise UserError(f"{path} holds a sweep with a different {differences[0]}; choose another --out")

    def _save_state(self) -> None:
        state = self.definition | {"trials": list(map(dataclasses.asdict, self.search.trials))}
        with write_atomically(self.state_path, overwrite=True) as file:
            file.write(json.dumps(state, indent=1).encode())

    def _get_run(self, number: int) -> RunDirectory:
        return RunDirectory(self.directory / f"trial-{number}")

    def run_trials(self, trial_count: int, print_line: Callable[[str], None]) -> None:
        """Finish an interrupted trial, and then add trials until there are `trial_count`."""
        trials = self.search.trials
        print_line(f"Sweeping in {self.directory}. To resume, repeat the command with that as --out.")
        if trials and trials[-1].state == "running":
            print_line(self._run_last_trial())
        while len(trials) < trial_count:
            parameters = next(self.search.iterate_proposals(), None)
            if parameters is None:
                print_line("Every combination has been tried.")
                return
            self._get_run(len(trials) + 1).require_unused()
            trials.append(Trial(parameters))
            self._save_state()
            print_line(self._run_last_trial())

    def _run_last_trial(self) -> str:
        """Train the last trial, save its result, and return a line that describes it."""
        trial = self.search.trials[-1]
        run = self._get_run(len(self.search.trials))
        try:
            train_trial(self._read_trial_config(trial.parameters), run, self.search, self.objective)
        except (UserError, MemoryError) as error:
            trial.state = "failed"
            trial.error = str(error) or "out of memory"
            report_warning("trial-failed", trial.error, run.path.name)
        self._save_state()
        gc.collect()  # a model's plans are reference cycles, which hold its arrays
        outcome = self._format_value(trial.value) if trial.state == "complete" else trial.state
        return f"{run.path.name}: {outcome} with {format_command(format_overrides(trial.parameters))}"

    def _format_value(self, value: float | None) -> str:
        key = self.objective.metric_key
        return f"validation {format_metric_name(key)} {format_metric_value(key, value)}"

    def report_result(self, quiet: bool) -> Path:
        """Print the ranked trials, warn of the best one's selection bias, and return its directory."""
        trials = dict(enumerate(self.search.trials, 1))
        values = {number: trial.value for number, trial in trials.items() if trial.value is not None}
        if not values:
            raise UserError(f"all {len(trials)} trials failed; the first: {trials[1].error}")
        select_best = max if self.search.higher_is_better else min
        best_number = select_best(values, key=values.__getitem__)
        best_run = self._get_run(best_number)
        if not quiet:
            print_info("")
            self._print_table([number for number, trial in trials.items() if trial.state != "failed"])
            overrides = format_command(format_overrides(trials[best_number].parameters))
            print_info(f"\nThe best is {best_run.path}, with {overrides}")
        for message in best_run.read_summary()["findings"]:
            report_critical("trial-finding", message, best_run.path)
        command = format_command(["minidl", "eval", str(best_run.path)])
        advice = f"No trial was evaluated on the test split; do that once, with: {command}"
        if not self.has_test_split:
            advice = f"There is no test split, so evaluate on new data: {command} DATA"
        message = f"its {self._format_value(values[best_number])} is optimistic, since it selected this trial"
        report_warning("selection-bias", f"{message} among {len(trials)}. {advice}", best_run.path)
        return best_run.path

    def _print_table(self, numbers: list[int]) -> None:
        """Print `compare`'s table of those trials `numbers` that the user has not deleted."""
        key = self.objective.metric_key
        results = []
        for run in filter(RunDirectory.is_run, map(self._get_run, numbers)):
            result = read_run_result(run)
            if key not in result.metric_values:  # the first column ranks the runs
                result.metric_values = {key: read_trial_value(run, key), **result.metric_values}
                result.metric_definitions.insert(0, (self.metric_name, None))
            result.fingerprints |= {*self.objective.fingerprints}
            results.append(result)
        print_comparison(results)
