"""95% confidence intervals for metrics."""

import math
from typing import NamedTuple

import numpy as np

type Interval = tuple[float, float]

NORMAL_QUANTILE = 1.959964
# Student's 97.5% quantile by degrees of freedom. Between entries it is nearly linear in their reciprocal.
_T_QUANTILES = {math.inf: NORMAL_QUANTILE, 30: 2.042, 10: 2.228, 7: 2.365, 5: 2.571}
_T_QUANTILES |= {4: 2.776, 3: 3.182, 2: 4.303, 1: 12.706}


class SamplingError(NamedTuple):
    """The uncertainty of a metric."""

    standard_error: float
    quantile: float
    """The half-width of the interval, in standard errors."""
    unit_count: int
    """The number of independent units: samples, groups or periods."""
    has_independent_rows: bool
    """Whether each row of the metric is such a unit."""


def compute_t_quantile(degrees_of_freedom: int) -> float:
    """Return the 97.5% quantile of Student's t distribution, to within 0.2%."""
    reciprocals = [1 / degrees for degrees in _T_QUANTILES]
    return float(np.interp(1 / degrees_of_freedom, reciprocals, list(_T_QUANTILES.values())))


def compute_jackknife_error(leave_one_out_estimates: list[float]) -> float:
    """Return the standard error of a statistic from its values with each block of samples left out."""
    return float(np.std(leave_one_out_estimates) * math.sqrt(len(leave_one_out_estimates) - 1))


def compute_wilson_interval(proportion: float, count: float, quantile: float = NORMAL_QUANTILE) -> Interval:
    """Return Wilson's score interval for a `proportion` of `count` independent trials."""
    weight = quantile**2 / count
    center = proportion + weight / 2
    radius = math.sqrt(weight * proportion * (1 - proportion) + weight**2 / 4)
    return max(0.0, (center - radius) / (1 + weight)), min(1.0, (center + radius) / (1 + weight))


def compute_proportion_interval(proportion: float, error: SamplingError) -> Interval:
    """Return Wilson's interval at the effective sample size that `error` implies (Korn and Graubard)."""
    variance = proportion * (1 - proportion)
    if variance > 0 and error.standard_error > 0:
        effective_count = max(variance / error.standard_error**2, 1)
    else:  # every block has the same value, so the blocks say nothing about their correlation
        effective_count = error.unit_count
    return compute_wilson_interval(proportion, effective_count, error.quantile)


def compute_log_interval(estimate: float, error: SamplingError) -> Interval:
    """Return the interval of a positive, right-skewed `estimate`: symmetric in its logarithm."""
    if estimate <= 0:
        return estimate, estimate
    factor = float(np.exp(error.quantile * error.standard_error / estimate))
    return estimate / factor, estimate * factor
