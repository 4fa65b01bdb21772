"""Accumulates metrics over batches, processes or blocks of samples."""

import copy
import math
from typing import Any

import numpy as np

from minidl.tasks.metrics import Metric


class MetricAccumulator:
    """The running totals of some metrics, by name. Metrics with the same statistics share their totals."""

    def __init__(self, metrics: dict[str, Metric]) -> None:
        self.metrics = metrics
        self.totals: dict[str, Any] = {}
        self.row_count = 0  # summed over the distinct totals
        self._total_names: dict[str, str] = {}
        first_names: dict[object, str] = {}
        for name, metric in metrics.items():
            key = type(metric).flatten_rows, type(metric).statistics, str(metric.get_option_values())
            self._total_names[name] = first_names.setdefault(key, name)

    def add_batch(self, values: np.ndarray, targets: np.ndarray) -> None:
        """Add one batch of a task's values and targets."""
        for name in dict.fromkeys(self._total_names.values()):
            rows = self.metrics[name].flatten_rows(values, targets)
            if len(rows[1]):
                self.row_count += len(rows[1])
                # These views are read-only, so that a plugin's metric cannot change what the others see.
                views = [np.broadcast_to(array, array.shape) for array in rows]
                self.add_totals({name: self.metrics[name].statistics(*views)})

    def add_totals(self, totals: dict[str, Any]) -> None:
        """Add the `totals` of another accumulator of the same metrics, which stay unchanged."""
        for name, statistics in totals.items():
            if name in self.totals:
                self.totals[name] = self.metrics[name].add(self.totals[name], statistics)
            else:
                self.totals[name] = copy.copy(statistics)

    def compute_metrics(self) -> dict[str, float]:
        """Return each metric's value, or NaN if there were no rows."""
        return {
            name: float(self.metrics[name].score(self.totals[key])) if key in self.totals else math.nan
            for name, key in self._total_names.items()
        }
