"""Bayesian model averaging over structural time series models, the family behind exponential smoothing.

Each model is a sum of noise, a random-walk level, a damped slope, a drift and a slowly changing season, with
fixed variances. It is a Gaussian process, so its forecast and its innovations are linear in the history, and
nothing is fitted: the models are weighted by their likelihoods on each window.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

# The whitening matrices of all models together hold about this many values.
_MATRIX_VALUE_BUDGET = 2**21
_MIN_MODEL_COUNT = 16
_MAX_MODEL_COUNT = 96
_LIKELIHOOD_EXPONENT = 0.4  # no model is exactly right, so the full likelihood would be overconfident
_MIN_VARIANCE = 1e-12  # of a constant history's innovations
_MAX_LOG_CHANGE = 20.0  # keeps exp() finite
DAYS_PER_WEEK = 7

# The log-uniform priors. Standard deviations are relative to the noise's.
_PRIOR_RANGES = {
    "level_std": (0.02, 5),
    "slope_std": (0.001, 0.3),
    "slope_decay": (0.01, 0.2),
    "drift_std": (0.001, 2),
    "season_std": (1, 30),
    "season_change_std": (0.01, 1.5),
    "season_roughness": (0.03, 1),
    "white_noise_fraction": (0.1, 1),
    "noise_decay": (0.05, 0.8),
}
# A series changes less in one step of a longer season, by these powers of the step's relative length.
_PRIOR_SEASON = 12
_STEP_EXPONENTS = {
    "level_std": 0.5,
    "slope_std": 1.5,
    "drift_std": 1,
    "white_noise_fraction": 1,
    "noise_decay": 0.5,
}


class ModelBank(NamedTuple):
    """K models, for the L changes from a window's last value to each earlier one, the latest first."""

    whitening: np.ndarray
    """(L, K * L): maps the changes to each model's innovations. Those of the latest n need only those n."""
    forecasting: np.ndarray
    """(K * L, horizon): maps a model's innovations to the future changes."""
    log_deviations: np.ndarray
    """(L, K): the log standard deviation of each innovation."""


def count_models(change_count: int) -> int:
    return int(np.clip(_MATRIX_VALUE_BUDGET // change_count**2, _MIN_MODEL_COUNT, _MAX_MODEL_COUNT))


def _compute_variogram(lags: np.ndarray, season: int, prior: dict[str, float]) -> np.ndarray:
    """Return the variance of one model's change over each of `lags`, which are 0, 1, 2 and so on."""
    white_fraction = prior["white_noise_fraction"]
    noise_correlation = (
        white_fraction * (lags == 0) + (1 - white_fraction) * (1 - prior["noise_decay"]) ** lags
    )
    slope_correlation = (1 - prior["slope_decay"]) ** lags[:-1]
    summed_slope_variance = np.append(0, np.cumsum(2 * np.cumsum(slope_correlation) - 1))
    variances = 2 * (1 - noise_correlation) + prior["level_std"] ** 2 * lags
    variances += prior["slope_std"] ** 2 * summed_slope_variance + (prior["drift_std"] * lags) ** 2
    if season == 1:
        return variances

    angles = 2 * np.pi * lags / season
    pattern = prior["season_roughness"] * ((lags % season == 0) - 1 / season)
    pattern += 0.5 * np.cos(angles) + 0.15 * np.cos(2 * angles)
    if season > DAYS_PER_WEEK and season % DAYS_PER_WEEK == 0:  # a week of hours also repeats daily
        pattern += (lags % (season // DAYS_PER_WEEK) == 0) - DAYS_PER_WEEK / season
    season_variance = prior["season_std"] ** 2 + prior["season_change_std"] ** 2
    persistence = (prior["season_std"] ** 2 / season_variance) ** (lags / season / 2)
    return variances + 2 * season_variance * (pattern[0] - pattern * persistence)


@functools.lru_cache(maxsize=4)
def build_model_bank(change_count: int, horizon: int, season: int) -> ModelBank:
    """Return the models at the points of a fixed lattice in the priors' ranges."""
    model_count = count_models(change_count)
    offsets = np.append(-1 - np.arange(change_count), 1 + np.arange(horizon))
    lags = np.arange(change_count + horizon + 1)
    # Multiples of the square roots of primes, modulo 1, fill the unit cube evenly.
    generators = np.sqrt([2, 3, 5, 7, 11, 13, 17, 19, 23])
    relative_step = min(1, _PRIOR_SEASON / season)
    whitening = []
    forecasting = []
    log_deviations = []
    for quantiles in np.outer(1 + np.arange(model_count), generators) % 1:
        ranges = zip(_PRIOR_RANGES.items(), quantiles, strict=True)
        prior = {name: low * (high / low) ** quantile for (name, (low, high)), quantile in ranges}
        for name, exponent in _STEP_EXPONENTS.items():
            prior[name] *= relative_step**exponent
        variogram = _compute_variogram(lags, season, prior)
        variances = variogram[abs(offsets)]
        covariance = (variances[:, None] + variances - variogram[abs(offsets[:, None] - offsets)]) / 2
        factor = np.linalg.cholesky(covariance[:change_count, :change_count])
        inverse = np.linalg.inv(factor)
        whitening.append(inverse.T)
        forecasting.append(inverse @ covariance[:change_count, change_count:])
        log_deviations.append(np.log(np.diag(factor)))
    arrays = np.hstack(whitening), np.vstack(forecasting), np.column_stack(log_deviations)
    return ModelBank(*(array.astype(np.float32) for array in arrays))


def _run_models(bank: ModelBank, changes: Any, mask: Any) -> tuple[Any, Any]:
    """Return the log likelihoods (N, K) and future changes (N, K, horizon). `changes` is (N, L)."""
    change_count, model_count = bank.log_deviations.shape
    innovations = (changes.astype(np.float32) @ bank.whitening).reshape(-1, model_count, change_count)
    innovations = innovations * mask[:, None]
    squared_norms = np.maximum((innovations * innovations).sum(2), _MIN_VARIANCE)
    log_likelihoods = -0.5 * mask.sum(1, keepdims=True) * np.log(squared_norms) - mask @ bank.log_deviations
    forecasts = innovations.transpose(1, 0, 2) @ bank.forecasting.reshape(model_count, change_count, -1)
    return log_likelihoods, forecasts.transpose(1, 0, 2)


def forecast_changes(history: Any, last: Any, horizon: int, season: int) -> Any:
    """Return the (N, horizon) changes from `last` (N, 1), the final column of `history` (N, steps).

    A short history begins with NaN. A positive one is also modeled in logarithms, in which growth and seasons
    are multiplicative. The arrays may be tracers, from which the ONNX graph derives.
    """
    bank = build_model_bank(history.shape[1] - 1, horizon, season)
    earlier = history[:, -2::-1]
    mask = (~np.isnan(earlier)).astype(np.float32)
    earlier = np.where(mask, earlier, last)
    is_positive = np.minimum(earlier.min(1, keepdims=True), last) > 0
    # Both kinds of model then see changes of about 1, in one unit, so that their likelihoods compare.
    unit = np.maximum(abs(earlier - last).max(1, keepdims=True), _MIN_VARIANCE)
    additive_scores, additive_changes = _run_models(bank, (earlier - last) / unit, mask)

    level = np.where(is_positive, last, 1) / unit
    log_ratios = np.log(np.where(is_positive, earlier, 1) / np.where(is_positive, last, 1))
    log_scores, log_changes = _run_models(bank, log_ratios * level, mask)
    log_scores = np.where(is_positive, log_scores - log_ratios.sum(1, keepdims=True), -np.inf)
    level = level[:, None]
    multiplicative_changes = level * np.expm1(np.minimum(log_changes / level, _MAX_LOG_CHANGE))

    scores = _LIKELIHOOD_EXPONENT * np.concatenate([additive_scores, log_scores], 1)
    weights = np.exp(scores - scores.max(1, keepdims=True))
    changes = np.concatenate([additive_changes, multiplicative_changes], 1)
    return unit * (weights[:, :, None] * changes).sum(1) / weights.sum(1, keepdims=True)
