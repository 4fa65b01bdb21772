"""`TimeGrid`: the regular times of a series, such as every month or every 15 minutes."""

from typing import Literal, Self

import numpy as np

from minidl.config import Options, Positive

_DAYS_PER_MONTH = 365.2425 / 12
_MONTH_TOLERANCE = 0.1  # February is 0.92 of a mean month
_MIN_WEEKDAY_SPAN = 14  # days; without two absent weekends, they may be gaps
_INTERVAL_QUANTILE = 0.1  # of the times between rows: low, since gaps only lengthen them
_EPOCH = np.datetime64(0, "D")
# The cycles that may be seasons, in each unit, the most usual first. A number may count years.
_CYCLES = {"month": (12,), "weekday": (5,), "day": (1, 7, 365.2425, 1 / 24), "number": (1,)}


class TimeGrid(Options):
    """Times are numbers, or dates as days since 1970. A position is a time in `unit`."""

    unit: Literal["month", "weekday", "day", "number"] = "number"
    interval: Positive = 1.0
    """The length of one step, in `unit`."""

    @classmethod
    def from_times(cls, earlier: np.ndarray, later: np.ndarray, are_dates: bool) -> Self:
        """Return the grid of the (N,) pairs of distinct, consecutive times within a series."""
        intervals = later - earlier
        typical = float(np.quantile(intervals, _INTERVAL_QUANTILE, method="lower"))
        month_count = round(typical / _DAYS_PER_MONTH)
        is_whole_months = month_count and abs(typical / _DAYS_PER_MONTH - month_count) < _MONTH_TOLERANCE
        if are_dates and is_whole_months and (intervals % 7).any():
            return cls(unit="month", interval=month_count)
        is_long_daily = typical == 1 and later.max() - earlier.min() >= _MIN_WEEKDAY_SPAN
        if are_dates and is_long_daily and np.is_busday(_to_dates(np.append(earlier, later))).all():
            return cls(unit="weekday")
        # The mean undoes the rounding of times such as 2024.083.
        single_steps = intervals[np.rint(intervals / typical) == 1]
        return cls(unit="day" if are_dates else "number", interval=float(single_steps.mean()))

    def convert_to_steps(self, times: np.ndarray) -> np.ndarray:
        """Return `times` (N,) in steps since an arbitrary time, as floats."""
        positions = times
        if self.unit == "month":
            positions = _to_dates(times).astype("datetime64[M]").astype(float)
        elif self.unit == "weekday":
            positions = np.busday_count(_EPOCH, _to_dates(times))
        return positions / self.interval

    def list_future_times(self, last_times: np.ndarray, horizon: int) -> np.ndarray:
        """Return the (N, horizon) times that follow `last_times` (N,). The end of a month stays the end."""
        last_times = last_times[:, None]
        distances = self.interval * np.arange(1, horizon + 1)
        if self.unit in ("day", "number"):
            return last_times + distances
        dates = _to_dates(last_times)
        if self.unit == "weekday":
            future_dates = np.busday_offset(dates, distances.astype(int), "backward")
        else:
            months = dates.astype("datetime64[M]")
            future_months = months + distances.astype("timedelta64[M]")
            month_ends = _get_last_days(future_months)
            same_days = np.minimum(future_months + (dates - months), month_ends)
            future_dates = np.where(dates == _get_last_days(months), month_ends, same_days)
        return future_dates.astype(float) + last_times % 1

    def list_cycle_lengths(self) -> list[int]:
        """Return the number of steps in each calendar cycle that has at least two."""
        lengths = [round(cycle / self.interval) for cycle in _CYCLES[self.unit]]
        return [length for length in lengths if length > 1]

    def describe(self) -> str:
        """Return the length of a step in words, such as "3 months"."""
        if self.unit == "number":
            return f"{self.interval:.4g}"
        count, unit = self.interval, str(self.unit)
        for smaller_unit, factor in (("hour", 24), ("minute", 60), ("second", 60)):
            if round(count, 3) < 1:
                count, unit = count * factor, smaller_unit
        return f"{count:.4g} {unit}" + ("" if round(count, 3) == 1 else "s")


def _to_dates(days: np.ndarray) -> np.ndarray:
    return np.floor(days).astype("datetime64[D]")


def _get_last_days(months: np.ndarray) -> np.ndarray:
    return (months + np.timedelta64(1, "M")).astype("datetime64[D]") - np.timedelta64(1, "D")
