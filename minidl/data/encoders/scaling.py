"""What encoders of real numbers share: standardization, and clipping to a widened training range."""

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minidl.config import Positive
from minidl.data.encoder import OnnxEncoder
from minidl.diagnostics import report_warning
from minidl.kernels.warp import warp_images
from minidl.utils.formatting import format_number

Range = tuple[list[float], list[float]]  # the lowest and the highest value of each channel

_MAX_SHRINK_FACTOR = 10  # a value this much nearer to 0 than any in training suggests another unit
_MAX_MEAN_ROUNDING_ERROR = 1e-6  # in standard deviations, before the mean is subtracted in float64
_MAX_INPUT_ROUNDING_ERROR = 1e-3  # in standard deviations, before a float32 ONNX input gets a warning


def widen_range(low: Any, high: Any) -> tuple[Any, Any]:
    """Return the range from `low` to `high` (numbers or arrays), extended by its width on each side."""
    return low - (high - low), high + (high - low)


def is_far_outside(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Return which `values` lie beyond the widened range or, if the range excludes 0, far nearer to 0."""
    lower_bound, upper_bound = widen_range(low, high)
    is_too_small = (np.abs(values) < max(low, -high) / _MAX_SHRINK_FACTOR) & (values != 0)
    return ((values < lower_bound) | (values > upper_bound) | is_too_small) & (high > low)


def find_columns_outside(values: np.ndarray, low: ArrayLike, high: ArrayLike) -> list[int]:
    """Return the columns of `values` (N, columns) that leave their range. No other can have outliers."""
    is_outside = (values < low) | (values > high)
    return np.flatnonzero(is_outside.any(0)).tolist() if np.count_nonzero(is_outside) else []


@functools.lru_cache(64)
def format_range(low: float, high: float) -> str:
    return f"which ran from {format_number(low)} to {format_number(high)} in training"


class ScaledEncoder(OnnxEncoder):
    """Standardizes each channel, which is the last axis."""

    mean: list[float] = [0.0]
    std: list[Positive] = [1.0]
    bounds: Range | None = None
    """Values are clipped to these, so that one outlier cannot dominate a prediction."""

    def validate(self) -> None:
        for option_name in ("mean", "std"):
            count = len(getattr(self, option_name))
            if count not in (1, self.shape[-1]):
                raise ValueError(
                    f"{option_name} has {count} values; it needs one, or one for each of {self.shape[-1]} "
                    "channels"
                )

    def reshape_samples(self, raw: np.ndarray) -> np.ndarray:
        """Return `raw` as (N, *shape), not yet standardized."""
        raise NotImplementedError

    def encode(self, raw: np.ndarray, augmentation: np.ndarray | None = None) -> np.ndarray:
        values = self.reshape_samples(raw)
        if augmentation is None and (values.dtype != np.uint8 or self.bounds):
            return self.standardize(values)
        return warp_images(self._clip_values(values), augmentation, tuple(self.mean), tuple(self.std))

    def standardize(self, values: np.ndarray) -> np.ndarray:
        """Return `values` (N, *shape) clipped and standardized, as float32.

        A large mean, such as that of timestamps, is subtracted in float64.
        """
        dtype = np.result_type(values.dtype, np.float32 if self._get_mean_residual() is None else np.float64)
        row_shape = values.shape[1:][-2:]  # NumPy is slow to broadcast along a few channels
        standardized = self._clip_values(values) - np.full(row_shape, self.mean, dtype)
        standardized /= np.full(row_shape, self.std, dtype)
        return np.ascontiguousarray(standardized, np.float32)

    def _get_mean_residual(self) -> np.ndarray | None:
        """Return the part of the mean that float32 cannot hold, or None if it is negligible."""
        mean = np.array(self.mean)
        residual = mean - mean.astype(np.float32)
        return residual if (abs(residual) > _MAX_MEAN_ROUNDING_ERROR * np.array(self.std)).any() else None

    def _clip_values(self, values: np.ndarray) -> np.ndarray:
        if self.bounds is None:
            return values
        dtype = np.result_type(values.dtype, np.float32)
        lower_bound, upper_bound = (np.full(values.shape[1:][-2:], bound, dtype) for bound in self.bounds)
        return values.clip(lower_bound, upper_bound)

    def export_onnx(self, graph: Any, *inputs: str) -> str:
        mean = np.array(self.mean)
        std = np.array(self.std)
        is_coarse = np.spacing(abs(mean.astype(np.float32))) > _MAX_INPUT_ROUNDING_ERROR * std
        if is_coarse.any():
            report_warning(
                "onnx-input-precision",
                f"inputs {np.flatnonzero(is_coarse).tolist()} vary little for their size, so float32 loses "
                "digits that `predict` keeps and predictions may differ; subtract an offset before training",
            )
        x = graph.op("Sub", inputs[0], mean)
        residual = self._get_mean_residual()
        if residual is not None:  # separately, when the values are small
            x = graph.op("Sub", x, residual)
        if self.bounds:
            x = graph.op("Min", graph.op("Max", x, self.bounds[0] - mean), self.bounds[1] - mean)
        return graph.op("Div", x, std)

    def generate_inputs(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return random (count, *shape) float32 values with the training mean and standard deviation."""
        noise = rng.standard_normal((count, *self.shape), np.float32)
        return (noise * np.array(self.std) + self.mean).astype(np.float32)

    def generate_onnx_samples(
        self, rng: np.random.Generator, count: int
    ) -> tuple[list[np.ndarray], np.ndarray]:
        values = self.generate_inputs(rng, count)
        return [values], self.standardize(values)
