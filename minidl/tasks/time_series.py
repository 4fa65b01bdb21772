"""For regression on a split by time: the linear trend that predictions continue, and naive forecasts."""

import numpy as np

from minidl.tasks.reporting import Baseline, TimeSeries

MIN_DISTINCT_TIMES = 6  # a backtest needs a few on each side
BACKTEST_FRACTION = 1 / 3  # of the distinct times: the latest, on which a trend must prove itself
MIN_ERROR_REDUCTION = 0.05  # in the backtest's squared error; a smaller gain is not worth extrapolating
# A column as correlated with time as this, such as the year, carries the trend. The network cannot
# extrapolate it, so it must not be credited with the trend.
MAX_TIME_CORRELATION = 0.8
MAX_ONE_HOT_SIZE = 50  # a column with more distinct values is a quantity
MAX_TREND_ROWS = 20_000  # these two bound the cost of the least-squares fits
MAX_TREND_COVARIATES = 200
MIN_ROWS_PER_COVARIATE = 10
RIDGE_PENALTY = 1e-3  # only resolves collinear covariates

# Periods in time steps: quarters, days and months, then hours, half and quarter hours, weeks, and days again.
SEASON_LENGTHS = (4, 7, 12, 24, 48, 52, 96, 168, 364, 365)
MAX_SEASON_FRACTION = 0.8  # of the history; the rest must suffice to measure the error
# A multiple of the period may fit better by chance, so the shortest one within this factor of the best wins.
SEASON_ERROR_TOLERANCE = 1.25


def fit_linear_trend(
    times: np.ndarray, targets: np.ndarray, covariates: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each target's slope per unit of time, and its mean level at the last time.

    `times` and each of `covariates` are (N,), and `targets` is (N, size). The slope is that of a
    least-squares fit with the covariates. It is 0 unless continuing it beats a constant level in a backtest.
    """
    rows = np.flatnonzero(np.isfinite(times))
    if len(rows) > MAX_TREND_ROWS:
        rows = np.random.default_rng(0).choice(rows, MAX_TREND_ROWS, replace=False)
    distinct_times = np.unique(times[rows])
    if len(distinct_times) < MIN_DISTINCT_TIMES:
        return np.zeros(targets.shape[1]), targets.mean(0)
    time_scale = times[rows].std()
    elapsed = (times[rows] - np.nanmax(times)) / time_scale
    mean = targets[rows].mean(0)
    deviations = targets[rows] - mean
    features = _build_design_matrix(elapsed, [column[rows] for column in covariates])

    is_earlier = times[rows] < distinct_times[round(len(distinct_times) * (1 - BACKTEST_FRACTION))]
    coefficients = _fit_ridge(features[is_earlier], deviations[is_earlier])
    trend_residuals = features[~is_earlier] @ coefficients - deviations[~is_earlier]
    horizons = elapsed[~is_earlier] - elapsed[is_earlier].max()
    flat_residuals = trend_residuals - horizons[:, None] * coefficients[0]
    continues = np.square(trend_residuals).sum(0) < (1 - MIN_ERROR_REDUCTION) * np.square(flat_residuals).sum(
        0
    )

    slopes = np.where(continues, _fit_ridge(features, deviations)[0], 0)
    return slopes / time_scale, mean - slopes * elapsed.mean()


def _build_design_matrix(times: np.ndarray, covariates: list[np.ndarray]) -> np.ndarray:
    """Return (N, features): `times`, a constant, and each covariate, standardized or one-hot."""
    blocks = [times[:, None], np.ones((len(times), 1))]
    remaining_count = min(MAX_TREND_COVARIATES, len(times) // MIN_ROWS_PER_COVARIATE)
    for column in covariates:
        is_known = np.isfinite(column)
        if not is_known.any() or not np.ptp(column[is_known]):
            continue
        column = np.where(is_known, column, column[is_known].mean())
        if abs(np.corrcoef(column, times)[0, 1]) > MAX_TIME_CORRELATION:
            continue
        levels = np.unique(column)
        if len(levels) <= min(MAX_ONE_HOT_SIZE, remaining_count):
            block = column[:, None] == levels
        else:
            block = ((column - column.mean()) / column.std())[:, None]
        if block.shape[1] <= remaining_count:
            blocks.append(block)
            remaining_count -= block.shape[1]
    return np.hstack(blocks, dtype=np.float64)


def _fit_ridge(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the (features, size) coefficients. Those of the time and the constant are not penalized."""
    penalties = np.full(features.shape[1], RIDGE_PENALTY)
    penalties[:2] = 0
    return np.linalg.solve(features.T @ features + np.diag(penalties), features.T @ targets)


class History:
    """The mean target of each series at each time step before `origin`, the first step to forecast."""

    def __init__(self, series: np.ndarray, steps: np.ndarray, targets: np.ndarray, origin: int) -> None:
        self.origin = origin
        self.keys, cell_indices, counts = np.unique(
            series * origin + steps, return_inverse=True, return_counts=True
        )
        self.series, self.steps = np.divmod(self.keys, origin)
        sums = [np.bincount(cell_indices, column) for column in targets.T]
        self.means = np.column_stack(sums) / counts[:, None]

    def get_latest(self, series: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each of `series`' latest (N, size) value up to its step, and whether it has one."""
        indices = np.searchsorted(self.keys, series * self.origin + steps, "right") - 1
        exists = (indices >= 0) & (self.series[indices] == series)
        return self.means[indices], exists

    def compute_lag_error(self, lag: int) -> float:
        """Return the mean absolute change within a series over `lag` steps."""
        earlier_values, exists = self.get_latest(self.series, self.steps - lag)
        if lag > MAX_SEASON_FRACTION * self.origin or not exists.any():
            return np.inf
        return float(np.abs(self.means - earlier_values)[exists].mean())


def build_naive_forecasts(data: TimeSeries) -> list[Baseline]:
    """Return the last-value and seasonal naive forecasts of the evaluated rows. `data.targets` is (N, size).

    Like the model, they know only the targets from before the evaluated period.
    """
    is_dated = np.isfinite(data.times)
    dated_rows = data.evaluated_rows[is_dated[data.evaluated_rows]]
    if not len(dated_rows) or not (data.times < data.times[dated_rows].min()).any():
        return []
    steps = np.zeros(len(is_dated), np.int64)
    steps[is_dated] = _convert_to_steps(data.times[is_dated])
    origin = int(steps[dated_rows].min())
    series = np.zeros_like(steps)
    if data.series_ids is not None:
        series = np.unique(data.series_ids, return_inverse=True)[1]
    is_history = is_dated & (steps < origin)
    history = History(series[is_history], steps[is_history], data.targets[is_history], origin)

    series = series[data.evaluated_rows]
    last_values, exists = history.get_latest(series, np.full_like(series, origin - 1))
    last_values = np.where(exists[:, None], last_values, history.means.mean(0))
    baselines = [Baseline("the last value", last_values.__getitem__)]

    lag_errors = np.array(list(map(history.compute_lag_error, SEASON_LENGTHS)))
    period = SEASON_LENGTHS[np.argmax(lag_errors <= SEASON_ERROR_TOLERANCE * lag_errors.min())]
    if np.isfinite(lag_errors.min()):
        same_phase_steps = origin - period + (steps[data.evaluated_rows] - origin) % period
        seasonal_values, exists = history.get_latest(series, same_phase_steps)
        seasonal_values = np.where(exists[:, None], seasonal_values, last_values)
        baselines.append(Baseline(f"seasonal naive (period {period})", seasonal_values.__getitem__))
    return baselines


def _convert_to_steps(times: np.ndarray) -> np.ndarray:
    """Return `times` (N,) as integer steps of the median interval, so that months of any length are one."""
    distinct_times, indices = np.unique(times, return_inverse=True)
    intervals = np.diff(distinct_times)
    step_counts = np.rint(intervals / np.median(intervals)).clip(1, len(times)).astype(np.int64)
    return np.append(0, np.cumsum(step_counts))[indices]
