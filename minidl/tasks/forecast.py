"""Forecasting: the next steps of a time series.

Each window has its own level and scale, which its encoder passes as the context. A target is (horizon, 5):
the true values, with NaN where missing, and beside them what the loss, the metrics and the baselines need.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from minidl.errors import UserError
from minidl.tasks.base import Task, register_task
from minidl.tasks.conformal import ResidualQuantiles
from minidl.tasks.metrics import MeanAbsoluteError, register_metric
from minidl.tasks.predictions import (
    FLOAT32_DIGITS,
    DecodedPredictions,
    PredictionChunk,
    PredictionSink,
    concatenate_values,
)
from minidl.tasks.reporting import Baseline, Example, TimeSeries
from minidl.tasks.targets import Calibrator, TargetColumn, Targets

TASK_TYPE = "forecast"
ACTUAL, NAIVE_ERROR, SEASONAL_NAIVE, LAST, SCALE = range(5)
SPREAD_CORRECTION = 2  # the variance of Student's t is about 1 + 2 / n


def stack_forecast_targets(
    future: np.ndarray, seasonal_naive: np.ndarray, context: np.ndarray, naive_errors: np.ndarray
) -> np.ndarray:
    """Return the targets (N, horizon, 5) of N windows.

    `future` and `seasonal_naive` are (N, horizon), and `context` is the encoder's (N, 2). `naive_errors` (N,)
    are seasonal naive's mean absolute errors one season ahead, over each window's whole past.
    """
    fields = future, naive_errors[:, None], seasonal_naive, context[:, :1], context[:, 1:]
    return np.stack(np.broadcast_arrays(*fields), -1)


@register_task(TASK_TYPE)
class ForecastTask(Task):
    """The next steps of a series. The network predicts their scaled changes from the last value."""

    loss = "masked_mae"
    metrics = ("mase", "mae")

    is_non_negative: bool = False
    """Whether no training target was negative. Then no forecast is."""
    residuals: ResidualQuantiles | None = None
    """The backtest's scaled errors, which grow with a power of the number of steps ahead."""

    _interval_level: float | None = None

    # Targets.

    def validate_targets(self, splits: list[Targets]) -> list[np.ndarray]:
        if splits[0].values.shape[1:] != (*self.shape, SCALE + 1):
            raise UserError("the task forecast needs the data source forecast; run init with --horizon")
        return [split.values for split in splits]

    def reshape_targets(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def get_target_columns(self, targets: np.ndarray) -> list[TargetColumn]:
        return []

    def fit(self, target_batches: Iterator[np.ndarray]) -> None:
        self.is_non_negative = not any((batch[..., [ACTUAL, LAST]] < 0).any() for batch in target_batches)

    def for_loss(self, targets: np.ndarray) -> np.ndarray:
        return ((targets[..., ACTUAL] - targets[..., LAST]) / targets[..., SCALE]).astype(np.float32)

    # Predictions.

    def apply_context(self, values: np.ndarray, context: np.ndarray | None) -> np.ndarray:
        """Return the (N, horizon) forecasts; with an interval, (N, horizon, 3), with its two bounds."""
        assert context is not None
        last, scale = context.T[:, :, None]
        forecasts = last + scale * values
        lowest = np.where((last >= 0) & self.is_non_negative, 0, -np.inf)
        if self._interval_level is None or self.residuals is None:
            return np.maximum(forecasts, lowest)
        steps = self._list_steps()
        offsets = self.residuals.compute_bounds(steps, self._interval_level) - steps
        columns: list[np.ndarray] = [forecasts + scale * offset for offset in (0, *offsets)]
        return np.stack(columns, -1).clip(lowest[..., None])

    def _list_steps(self) -> np.ndarray:
        return np.arange(1.0, self.shape[0] + 1)

    def get_interval_calibrator(self) -> Calibrator:
        return self._fit_residuals

    def _fit_residuals(self, values: np.ndarray, targets: np.ndarray, class_weights: object) -> None:
        """Fit the errors' spread to a power of the steps ahead, which take the place of the prediction."""
        errors = (targets[..., ACTUAL] - values) / targets[..., SCALE]
        is_present = ~np.isnan(errors)
        steps = np.broadcast_to(self._list_steps(), errors.shape)[is_present]
        # Overlapping windows share their errors. So a short backtest shows neither the sign of a bias nor,
        # without a correction for the few disjoint horizons that it has, the full spread.
        disjoint_count = 1 + (len(errors) - 1) / self.shape[0]
        errors = errors[is_present] * np.sqrt(1 + SPREAD_CORRECTION / disjoint_count)
        self.residuals = ResidualQuantiles.from_held_out(
            np.tile(steps, 2), np.append(steps - errors, steps + errors)
        )
        self.residuals.is_non_negative = False

    def set_interval_level(self, level: float) -> bool:
        if self.residuals is None:
            raise UserError("interval needs a backtest; train again with data.validation above 0")
        self.residuals.get_tail_quantiles(level)  # rejects a level that is too high, before any work
        self._interval_level = level
        return True

    def decode_predictions(self, values: np.ndarray) -> np.ndarray:
        return values

    def gather_predictions(self, chunks: list[PredictionChunk]) -> DecodedPredictions:
        values = concatenate_values(chunks)
        assert values is not None
        predictions, *bounds = np.moveaxis(np.atleast_3d(values), -1, 0)
        return DecodedPredictions(predictions, None, [], *bounds)

    def write_predictions(self, chunk: PredictionChunk, sink: PredictionSink) -> None:
        assert chunk.values is not None
        if not sink.accepts_rows:
            sink.add_array(chunk.values)
            return
        columns = chunk.values.reshape(len(chunk.values) * self.shape[0], -1).T
        table = dict(zip(("prediction", "lower", "upper"), columns, strict=False))
        sink.add_rows(table, self._count_digits(chunk.values), [self.shape[0]] * len(chunk.values))

    def _count_digits(self, values: np.ndarray) -> int:
        """Return enough significant digits for the forecasts' units, if they have more than usual."""
        return max(FLOAT32_DIGITS, len(f"{np.abs(values).max():.2f}") - 1)

    def get_onnx_output(self) -> tuple[str, np.dtype]:
        return "values", np.dtype(np.float64)

    def export_context(self, graph: Any, values: str, context: str) -> str:
        last, scale = graph.op_with_outputs(2, "Split", context, axis=1)
        forecasts = graph.op("Add", last, graph.op("Mul", scale, graph.add_cast(values, np.float64)))
        if self.is_non_negative:
            zero = graph.add_float64_constant(0)
            forecasts = graph.op(
                "Where", graph.op("Less", last, zero), forecasts, graph.op("Max", forecasts, zero)
            )
        return graph.op("Squeeze", forecasts, [1]) if self.shape == (1,) else forecasts

    # Evaluation.

    def flatten_rows(self, values: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a row for each step that has a target."""
        is_present = ~np.isnan(targets[..., ACTUAL])
        return values[is_present][:, None], targets[is_present][:, [ACTUAL]]

    def list_baselines(self, time_series: TimeSeries | None) -> list[Baseline]:
        assert time_series is not None
        targets, rows = time_series.targets, time_series.evaluated_rows
        return [
            Baseline("the last value", lambda indices: targets[rows[indices], :, LAST]),
            Baseline("seasonal naive", lambda indices: targets[rows[indices], :, SEASONAL_NAIVE]),
        ]

    def errors(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        scales = np.where(targets[..., NAIVE_ERROR] > 0, targets[..., NAIVE_ERROR], np.inf)
        scaled_errors = abs(values - targets[..., ACTUAL]) / scales
        return np.nanmean(scaled_errors, 1)

    def build_example(self, values: np.ndarray, target: np.ndarray) -> Example:
        return super().build_example(values, target[:, ACTUAL])

    def summarize_targets(self, target_batches: Iterator[np.ndarray], split_name: str) -> dict[str, float]:
        actual_batches = (batch[..., ACTUAL] for batch in target_batches)
        return super().summarize_targets((batch[~np.isnan(batch)] for batch in actual_batches), split_name)


@register_metric("mase")
class MeanAbsoluteScaledError(MeanAbsoluteError):
    """The mean absolute error over that of seasonal naive on the series' past, where that is not 0."""

    tasks = (TASK_TYPE,)

    def flatten_rows(self, values: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scales = np.where(targets[..., NAIVE_ERROR] > 0, targets[..., NAIVE_ERROR], np.nan)
        return super().flatten_rows(values / scales, targets / scales[..., None])
