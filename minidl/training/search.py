"""Chooses a sweep's next trial, and prunes poor ones, with Optuna.

Each decision is a function of the seed and of the earlier trials, so a resumed sweep repeats it.
"""

import contextlib
import dataclasses
from collections.abc import Generator
from typing import Any

import numpy as np

from minidl.config.search_space import Range, SearchSpace
from minidl.utils.extras import import_extra

STAGE_COUNT = 10  # trials are compared at each tenth of their epochs, which may differ in number
FIRST_PRUNED_STAGE = 3  # earlier, a schedule's warm-up hides the better trials
MIN_COMPLETE_TRIALS = 4  # a median of fewer is mostly noise
MAX_DRAW_COUNT = 200  # after so many repeats, a discrete space counts as exhausted
SIGNIFICANT_DIGITS = 5  # of a drawn number, so that tables and configs stay legible

type Parameters = dict[str, float | str]
"""By config key, a number or the text of a choice."""


@dataclasses.dataclass
class Trial:
    """The field names are keys in sweep.json."""

    parameters: Parameters
    state: str = "running"
    """Then complete, pruned or failed."""
    value: float | None = None
    """The validation metric of a complete trial."""
    curve: list[tuple[int, float]] = dataclasses.field(default_factory=list)
    """The validation metric at each stage that the trial has reached, as (stage, value)."""
    error: str = ""


def format_overrides(parameters: Parameters) -> list[str]:
    """Return `parameters` as KEY=VALUE strings."""
    return [f"{key}={value}" for key, value in parameters.items()]


class Search:
    """TPE sampling and median pruning over `space`."""

    def __init__(self, space: SearchSpace, seed: int) -> None:
        self.optuna = import_extra("optuna", "sweep", "minidl sweep")
        self.space = space
        self.seed = seed
        self.trials: list[Trial] = []
        self.higher_is_better = False
        self._distributions = {key: self._create_distribution(values) for key, values in space.items()}

    def _create_distribution(self, values: Range | list[str]) -> Any:
        module = self.optuna.distributions
        if not isinstance(values, Range):
            return module.CategoricalDistribution(values)
        distribution_class = module.IntDistribution if values.is_integer else module.FloatDistribution
        return distribution_class(values.low, values.high, log=values.is_logarithmic)

    def iterate_proposals(self) -> Generator[Parameters]:
        """Yield untried parameters: the sampler's choice, and then random ones."""
        seed = int(np.random.default_rng([self.seed, len(self.trials)]).integers(2**32))
        study = self._create_study(self.optuna.samplers.TPESampler(seed=seed))
        used_parameters = [trial.parameters for trial in self.trials]
        for index in range(MAX_DRAW_COUNT):
            drawn = study.ask(self._distributions).params
            parameters = {key: self._round_value(key, drawn[key]) for key in self.space}
            if parameters not in used_parameters:
                used_parameters.append(parameters)
                yield parameters
            if not index:
                study.sampler = self.optuna.samplers.RandomSampler(seed=seed)

    def _round_value(self, key: str, value: float | str) -> float | str:
        values = self.space[key]
        if not isinstance(values, Range) or values.is_integer:
            return value
        return min(max(float(f"{value:.{SIGNIFICANT_DIGITS}g}"), values.low), values.high)

    def should_prune(self, curve: list[tuple[int, float]]) -> bool:
        """Return whether the best of `curve` is worse than the complete trials' median at its last stage."""
        trial = self._create_study(self.optuna.samplers.RandomSampler()).ask()
        for stage, value in curve:
            trial.report(value, stage)
        return trial.should_prune()

    def _create_study(self, sampler: Any) -> Any:
        """Return a study of the ended trials. A failed one counts as the worst, so its region is avoided."""
        optuna = self.optuna
        with self._silence_optuna():
            study = optuna.create_study(
                direction="maximize" if self.higher_is_better else "minimize",
                sampler=sampler,
                pruner=optuna.pruners.MedianPruner(
                    n_startup_trials=MIN_COMPLETE_TRIALS, n_warmup_steps=FIRST_PRUNED_STAGE
                ),
            )
        states = optuna.trial.TrialState
        study.add_trials(
            optuna.trial.create_trial(
                state=states.COMPLETE if trial.state == "complete" else states.PRUNED,
                value=trial.value,
                params=trial.parameters,
                distributions=self._distributions,
                intermediate_values={} if trial.state == "failed" else dict(trial.curve),
            )
            for trial in self.trials
            if trial.state != "running"
        )
        return study

    @contextlib.contextmanager
    def _silence_optuna(self) -> Generator[None]:
        logging = self.optuna.logging
        verbosity = logging.get_verbosity()
        logging.set_verbosity(logging.WARNING)
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)
