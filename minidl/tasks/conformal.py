"""Conformal prediction intervals, from the order statistics of held-out residuals."""

import math
from typing import Self

import numpy as np

from minidl.config import Options
from minidl.errors import UserError

MAX_QUANTILE_COUNT = 399  # resolves levels in steps of 0.005, in a few kilobytes
# From a constant spread, through that of counts (0.5), to a spread proportional to the prediction.
SCALE_EXPONENTS = [0.0, 0.25, 0.5, 0.75, 1.0]
SCALE_FLOOR_QUANTILE = 0.02  # of the predictions; a scale near 0 would make a residual huge
RANK_TOLERANCE = 1e-9  # 1 - 0.9 is below 0.1 in floating point


class ResidualQuantiles(Options):
    """The distribution of one target's residuals, each divided by a power of its prediction."""

    quantiles: list[float]
    """Ascending. A new scaled residual is about equally likely to lie in each gap, or beyond each end."""
    exponent: float = 0.0
    """The residuals' scale is `max(prediction, floor) ** exponent`."""
    floor: float = 1.0
    is_non_negative: bool = False
    """Whether no held-out target was negative."""

    @classmethod
    def from_held_out(cls, predictions: np.ndarray, targets: np.ndarray) -> Self:
        """Return the distribution for `predictions` (N,) of `targets` (N,) that were not trained on."""
        residuals = targets - predictions
        floor = float(np.quantile(predictions, SCALE_FLOOR_QUANTILE))
        if floor <= 0:
            floor, exponents = 1.0, SCALE_EXPONENTS[:1]
        else:
            exponents = SCALE_EXPONENTS
        bases = np.maximum(predictions, floor)

        def compute_laplace_loss(exponent: float) -> float:
            """Return a value that falls as the likelihood of Laplace residuals with this scale rises."""
            return np.mean(np.abs(residuals) / bases**exponent) * np.exp(exponent * np.log(bases).mean())

        exponent = min(exponents, key=compute_laplace_loss)
        scores = np.sort(residuals / bases**exponent)
        count = min(len(scores), MAX_QUANTILE_COUNT)
        ranks = np.arange(1, count + 1) * (len(scores) + 1) / (count + 1)
        return cls(
            quantiles=scores[np.rint(ranks).astype(int) - 1].tolist(),
            exponent=exponent,
            floor=floor,
            is_non_negative=bool(targets.min() >= 0),
        )

    def get_tail_quantiles(self, level: float) -> tuple[float, float]:
        """Return the scaled residuals that leave at most (1 - `level`) / 2 of new ones in each tail."""
        count = len(self.quantiles)
        rank = math.floor((count + 1) * (1 - level) / 2 + RANK_TOLERANCE)
        if not rank:
            max_level = math.floor(1000 * (count - 1) / (count + 1) + RANK_TOLERANCE) / 1000
            raise UserError(
                f"interval is {level}, but the model's {count} held-out residuals support at most {max_level}"
            )
        return self.quantiles[rank - 1], self.quantiles[-rank]

    def compute_bounds(self, predictions: np.ndarray, level: float) -> np.ndarray:
        """Return the (2, N) lower and upper bounds for `predictions` (N,). They include the prediction."""
        scales = np.maximum(predictions, self.floor) ** self.exponent
        lower, upper = predictions + np.outer(self.get_tail_quantiles(level), scales)
        if self.is_non_negative:
            lower = np.maximum(lower, 0)
        return np.stack([np.minimum(lower, predictions), np.maximum(upper, predictions)])
