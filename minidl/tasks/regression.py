"""Regression: one or more numbers for each sample or pixel."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from minidl.config import Positive
from minidl.diagnostics import report_critical, report_info, report_warning
from minidl.errors import UserError
from minidl.tasks.base import Task, register_task
from minidl.tasks.conformal import ResidualQuantiles
from minidl.tasks.core import Proposal
from minidl.tasks.metrics import compute_pinball_losses
from minidl.tasks.outliers import compute_target_range, has_long_tail, has_rare_large_values
from minidl.tasks.predictions import (
    FLOAT32_DIGITS,
    DecodedPredictions,
    PredictionChunk,
    PredictionSink,
    concatenate_values,
)
from minidl.tasks.reporting import Baseline, Details, TimeSeries
from minidl.tasks.targets import Calibrator, Targets, TrainingSet
from minidl.tasks.time_series import build_naive_forecasts, fit_linear_trend
from minidl.utils.chunks import compute_mean_and_std
from minidl.utils.formatting import format_count, format_number
from minidl.utils.shapes import Arrays, Shape, reshape_samples

MAX_IN_MEMORY_TARGETS = 16  # of a sample; outliers, quantiles and trends need all targets at once
EXTRAPOLATION_MARGIN = 0.5  # of the training targets' range: how far outside it a prediction may lie
MAX_EXPONENT = 80  # exp(80) is finite in float32
# Beyond this ratio of mean to standard deviation, float32 rounds by over 1e-4 standard deviations.
MAX_FLOAT32_OFFSET = 1000
MAX_FLOAT64_DIGITS = 17
INSPECTED_TARGET_COUNT = 10_000  # `init` tests these for being integers
# Under mse or poisson, the gradients of a few huge targets swamp those of all other samples.
RARE_VALUES_LOSS = {"type": "negative_binomial", "max_residual": 3}


@register_task("regression")
class RegressionTask(Task):
    """Real numbers. The network learns them standardized, and predictions are in the original units."""

    mean: list[float] = [0.0]
    """Of each training target."""
    std: list[Positive] = [1.0]
    """The standard deviation of each training target."""
    limits: tuple[list[float], list[float]] | None = None
    """The lowest and the highest predictions, before the trend is added."""
    usual: tuple[list[float], list[float]] | None = None
    """The inlier range, to which training targets are clipped. Unset if there were no outliers."""
    quantile: float | None = None
    """The level of the `quantile` loss, if that is the loss."""
    target_quantiles: list[float] = []
    """That quantile of each training target, which is the baseline."""
    trend_start: float = 0.0
    """The last training time."""
    trend_slopes: list[float] = []
    """Each target's change per unit of time after `trend_start`; with the exp link, its relative change."""
    residuals: list[ResidualQuantiles] = []
    """Each target's held-out residuals, for prediction intervals. The end of training sets them."""

    _interval_level: float | None = None

    @classmethod
    def is_default_for(cls, link: str | None, shape: Shape, targets: Targets | None) -> bool:
        return True

    @classmethod
    def propose(cls, splits: list[Targets], spatial_shape: Shape, is_requested: bool) -> Proposal | None:
        values = splits[0].values
        if splits[0].labels is not None or values.dtype.kind not in "biuf":
            return None
        if len(spatial_shape) == 2 and values.shape[1:3] == spatial_shape:
            return Proposal(cls.type, math.prod(values.shape[3:]), cls.loss, is_dense=True)
        if values[0].size > 1:
            return Proposal(cls.type, values[0].size, cls.loss)
        sentences = []
        loss = cls.loss
        if not is_requested and not (values[:INSPECTED_TARGET_COUNT] % 1).any():
            sentences.append("If its numbers are classes, run init with --task classification.")
        if has_long_tail(values.ravel()):
            loss = "poisson"
            sentences.append("It has a long tail, so the loss is poisson: a log link with an unbiased mean.")
        elif has_rare_large_values(values.ravel()):
            loss = dict(RARE_VALUES_LOSS)
            sentences.append("A few targets are far larger than the rest, so the loss is of relative errors.")
        return Proposal(cls.type, 1, loss, " ".join(sentences))

    # Targets.

    def validate_targets(self, splits: list[Targets]) -> list[np.ndarray]:
        arrays = super().validate_targets(splits)
        for targets in arrays:
            self.reshape_targets(targets[:1])
        return arrays

    def reshape_targets(self, targets: np.ndarray) -> np.ndarray:
        return reshape_samples(targets, self.shape, "the targets").astype(np.float64)

    def bind_loss(self, loss: Any) -> None:
        super().bind_loss(loss)
        self.quantile = loss.level if loss.type == "quantile" else None

    def fit_training_set(self, training_set: TrainingSet) -> None:
        if math.prod(self.shape) > MAX_IN_MEMORY_TARGETS:
            self.fit(training_set.read_targets())
            return
        targets = np.concatenate([batch.reshape(-1, self.shape[-1]) for batch in training_set.read_targets()])
        has_row_per_sample = len(self.shape) == 1
        read_columns = training_set.read_columns if has_row_per_sample else lambda: iter(())
        targets = self._clip_outliers(targets, read_columns)
        self.fit(iter([targets]))
        if self.quantile is not None:
            self.target_quantiles = np.quantile(targets, self.quantile, axis=0).tolist()
        self.trend_slopes = []
        if has_row_per_sample and training_set.times is not None and self.link in (None, "exp"):
            self._fit_trend(training_set.times, targets, list(read_columns()))

    def _clip_outliers(
        self, targets: np.ndarray, read_columns: Callable[[], Iterator[np.ndarray]]
    ) -> np.ndarray:
        """Set `usual` from `targets` (N, size), and return them clipped to it."""
        low, high = compute_target_range(targets, read_columns)
        outliers = targets[(targets < low) | (targets > high)]
        self.usual = (low.tolist(), high.tolist()) if outliers.size else None
        if outliers.size:
            message = (
                f"{format_count(outliers.size, 'training target')}, such as {format_number(outliers[0])}, "
                "far from all others and explained by no input column, clipped to the others' range"
            )
            report_warning("targets-clipped", message, self.title)
        return targets.clip(low, high)

    def fit(self, target_batches: Iterator[np.ndarray]) -> None:
        extremes = []

        def record_extremes(batch: np.ndarray) -> np.ndarray:
            rows = batch.reshape(-1, self.shape[-1])
            extremes.extend([rows.min(0), rows.max(0)])
            return batch

        self.mean, self.std = compute_mean_and_std(map(record_extremes, target_batches), self.shape[-1])
        low = np.min(extremes, 0)
        high = np.max(extremes, 0)
        margin = EXTRAPOLATION_MARGIN * (high - low)
        self.limits = (low - margin).tolist(), (high + margin).tolist()

    def _fit_trend(self, times: np.ndarray, targets: np.ndarray, covariates: list[np.ndarray]) -> None:
        """Learn any linear trend of `targets` (N, size) over `times` (N,), adjusted for `covariates`."""
        slopes, final_levels = fit_linear_trend(times, targets, covariates)
        if self.link == "exp":  # amounts of different sizes grow in proportion
            slopes = np.divide(slopes, final_levels, out=np.zeros_like(slopes), where=final_levels > 0)
        if slopes.any():
            self.trend_start = float(np.nanmax(times))
            self.trend_slopes = slopes.tolist()
            message = "the target has a linear trend, which predictions continue after the last training time"
            report_info("trend-fitted", message, self.title)

    def for_loss(self, targets: np.ndarray) -> np.ndarray:
        if self.usual:
            targets = targets.clip(*self.usual)
        if self.link == "exp":
            targets = targets / self._get_exp_scale()
        elif self.link is None:
            targets = (targets - self.mean) / self.std
        return np.ascontiguousarray(targets, np.float32)

    def _get_exp_scale(self) -> np.ndarray:
        """Return the unit in which the exp link learns each target: its mean."""
        return np.where(np.array(self.mean) > 0, self.mean, 1.0)

    # Predictions.

    def interpret(self, outputs: np.ndarray) -> np.ndarray:
        if self.link == "exp":
            values = np.exp(outputs.clip(max=MAX_EXPONENT)) * self._get_exp_scale()
        elif self.link:  # fractions, which are never scaled
            return super().interpret(outputs)
        else:
            values = outputs * np.array(self.std) + self.mean
        return values.clip(*self.limits) if self.limits else values

    def _compute_trend(self, times: np.ndarray) -> np.ndarray:
        """Return the (N, size) change since `trend_start`. It is 0 at earlier or unknown `times` (N,)."""
        return np.fmax(times - self.trend_start, 0)[:, None] * self.trend_slopes

    def apply_context(self, values: np.ndarray, context: np.ndarray | None) -> np.ndarray:
        if context is None or not self.trend_slopes:
            return values
        if self.link == "exp":
            return values * np.maximum(1 + self._compute_trend(context), 0)
        return values + self._compute_trend(context)

    def remove_context(self, targets: np.ndarray, context: np.ndarray | None) -> np.ndarray:
        if context is None or not self.trend_slopes:
            return targets
        if self.link == "exp":
            factors = 1 + self._compute_trend(context)
            return targets / np.where(factors > 0, factors, 1)
        return targets - self._compute_trend(context)

    def get_interval_calibrator(self) -> Calibrator | None:
        is_small_row = len(self.shape) == 1 and self.shape[0] <= MAX_IN_MEMORY_TARGETS
        return self._fit_residuals if is_small_row else None

    def _fit_residuals(self, values: np.ndarray, targets: np.ndarray, class_weights: object) -> None:
        self.residuals = list(map(ResidualQuantiles.from_held_out, values.T, targets.T, strict=True))

    def set_interval_level(self, level: float) -> bool:
        if not self.get_interval_calibrator():
            return False
        if not self.residuals:
            raise UserError(
                f"interval needs held-out residuals, and the model has none for {self.title!r}. Train it "
                "again with this release, with validation data, and let the run finish"
            )
        self.residuals[0].get_tail_quantiles(level)  # rejects a level that is too high, before any work
        self._interval_level = level
        return True

    def _compute_bounds(self, values: np.ndarray, level: float) -> np.ndarray:
        """Return the (2, N, size) lower and upper bounds for `values` (N, size)."""
        pairs = zip(self.residuals, values.T, strict=True)
        return np.stack([residuals.compute_bounds(column, level) for residuals, column in pairs], -1)

    def gather_predictions(self, chunks: list[PredictionChunk]) -> DecodedPredictions:
        decoded = super().gather_predictions(chunks)
        if self._interval_level is None:
            return decoded
        values = concatenate_values(chunks)
        assert values is not None
        lower, upper = map(self.decode_predictions, self._compute_bounds(values, self._interval_level))
        return decoded._replace(lower=lower, upper=upper)

    def write_predictions(self, chunk: PredictionChunk, sink: PredictionSink) -> None:
        if self._interval_level is not None and not sink.accepts_rows:
            raise UserError("--interval adds columns, which an .npy file lacks; write a CSV or .xlsx file")
        super().write_predictions(chunk, sink)

    def table(self, values: np.ndarray) -> Arrays:
        columns = super().table(values)
        if self._interval_level is not None:
            all_bounds = self._compute_bounds(values, self._interval_level)
            for name, bounds in zip(("lower", "upper"), all_bounds, strict=True):
                for heading, column in super().table(bounds).items():
                    columns[heading.replace("prediction", name, 1)] = column
        return columns

    def _compute_offset_ratio(self) -> float:
        return float(np.max(np.abs(self.mean) / self.std))

    def count_significant_digits(self, dtype: np.dtype) -> int:
        offset_digits = math.ceil(math.log10(max(self._compute_offset_ratio(), 1)))
        required_digits = min(FLOAT32_DIGITS + offset_digits, MAX_FLOAT64_DIGITS)
        return max(super().count_significant_digits(dtype), required_digits)

    def get_onnx_output(self) -> tuple[str, np.dtype]:
        needs_float64 = self._compute_offset_ratio() > MAX_FLOAT32_OFFSET
        return "values", np.dtype(np.float64 if needs_float64 else np.float32)

    def export_onnx(self, graph: Any, outputs: str) -> str:
        _, dtype = self.get_onnx_output()
        values = graph.add_cast(super().export_onnx(graph, outputs), dtype)
        if self.link == "exp":
            values = graph.op("Mul", values, graph.add_constant(self._get_exp_scale(), dtype))
        elif self.link is None:
            values = graph.op("Mul", values, graph.add_constant(self.std, dtype))
            values = graph.op("Add", values, graph.add_constant(self.mean, dtype))
        if self.limits and self.link in (None, "exp"):
            values = graph.op("Max", values, graph.add_constant(self.limits[0], dtype))
            values = graph.op("Min", values, graph.add_constant(self.limits[1], dtype))
        return graph.op("Squeeze", values, [1]) if self.shape == (1,) else values

    def export_context(self, graph: Any, values: str, context: str) -> str:
        if not self.trend_slopes:
            return values
        _, dtype = self.get_onnx_output()
        elapsed = graph.op("Sub", context, graph.add_float64_constant(self.trend_start))
        elapsed = graph.op(
            "Where",
            graph.op("Greater", elapsed, graph.add_float64_constant(0)),
            elapsed,
            graph.add_float64_constant(0),
        )
        if self.shape != (1,):
            elapsed = graph.op("Unsqueeze", elapsed, [1])
        trend = graph.op("Mul", elapsed, graph.add_float64_constant(self.trend_slopes))
        if self.link == "exp":
            factors = graph.op(
                "Max", graph.op("Add", trend, graph.add_float64_constant(1)), graph.add_float64_constant(0)
            )
            return graph.op("Mul", values, graph.add_cast(factors, dtype))
        return graph.op("Add", values, graph.add_cast(trend, dtype))

    # Evaluation.

    def get_metric_names(self) -> tuple[str, ...]:
        if self.quantile is None:
            return self.metrics
        return ("pinball_loss", "quantile_coverage", *self.metrics)

    def get_metric_label(self, metric_name: str) -> str:
        if metric_name == "quantile_coverage" and self.quantile is not None:
            return f"coverage of the {self.quantile:g} quantile"
        return super().get_metric_label(metric_name)

    def baseline(self) -> tuple[np.ndarray, str]:
        if self.quantile is not None and self.target_quantiles:
            return np.array(self.target_quantiles), f"always the training targets' {self.quantile:g} quantile"
        return np.array(self.mean), "always the training mean"

    def list_baselines(self, time_series: TimeSeries | None) -> list[Baseline]:
        baselines = super().list_baselines(time_series)
        if time_series is None or len(self.shape) > 1:
            return baselines
        targets = self.reshape_targets(time_series.targets)
        return baselines + build_naive_forecasts(time_series._replace(targets=targets))

    def create_linear_task(self) -> Self | None:
        predicts_mean = self.quantile is None and self.link in (None, "exp", "sigmoid", "softmax")
        return self if len(self.shape) == 1 and predicts_mean else None

    def errors(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        if self.quantile is None:
            return super().errors(values, targets)
        return compute_pinball_losses(values, targets, self.quantile).reshape(len(targets), -1).mean(1)

    def build_details(self, batch_statistics: list[Any], metrics: dict[str, float]) -> Details:
        if self.quantile is None and metrics["r2"] <= 0:
            r2 = format_number(metrics["r2"])
            report_critical(
                "no-variance-explained", f"The model explains none of the variance: its R2 is {r2}."
            )
        return super().build_details(batch_statistics, metrics)
