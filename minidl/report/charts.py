"""Lays out the report's charts in pixel coordinates. The templates turn the layouts into SVG."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from minidl.report.histograms import LogRecord, compute_bin_heights, has_finite_range

type Points = list[tuple[float, float]]
type Chart = dict[str, Any]

WIDTH, HEIGHT = 330, 230
LEFT, RIGHT, TOP, BOTTOM = 56, WIDTH - 12, 10, HEIGHT - 40
MAX_LINE_POINTS = 600
MAX_TICK_INTERVALS = 6
MIN_LOG_AXIS_RATIO = 20  # of the largest value to the smallest
RIDGE_WIDTH, RIDGE_HEIGHT, RIDGE_BIN_COUNT = 200, 90, 40


class Axis:
    """Maps the range of `values` to the pixels from `start` to `end`. `ticks` holds (pixel, label) pairs.

    With `allow_log`, a wide positive range gets a logarithmic scale.
    """

    def __init__(
        self,
        values: list[float],
        start: float,
        end: float,
        allow_log: bool = False,
        integer_ticks: bool = False,
    ) -> None:
        low, high = min(values), max(values)
        self.is_log = allow_log and low > 0 and high > MIN_LOG_AXIS_RATIO * low
        self.start = start
        self.end = end
        if self.is_log:
            low, high = math.log10(low), math.log10(high)
        margin = 0.03 * (high - low)
        if high - low <= 1e-9 * abs(high):  # constant values
            margin = 0.1 * abs(high) or 1
        self.low = low - margin
        self.high = high + margin
        tick_values = _choose_linear_ticks(self.low, self.high, integer_ticks or self.is_log)
        if self.is_log:
            tick_values = self._choose_log_ticks(tick_values, decade_count=high - low)
        largest = max(map(abs, tick_values), default=0)
        self.ticks = [(round(self.to_pixel(value), 1), _format_tick(value, largest)) for value in tick_values]

    def _choose_log_ticks(self, exponents: list[float], decade_count: float) -> list[float]:
        """Return the powers of ten for `exponents` and, on a short axis, ticks between them."""
        factors = (0.3, 1, 3) if decade_count < 3 else (1,)
        candidates = dict.fromkeys(factor * 10.0**exponent for exponent in exponents for factor in factors)
        return [value for value in candidates if self.low <= math.log10(value) <= self.high]

    def to_pixel(self, value: float) -> float:
        if self.is_log:
            value = math.log10(value)
        return self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start)


def _choose_linear_ticks(low: float, high: float, integer_ticks: bool) -> list[float]:
    """Return the multiples from `low` to `high` of a step that is 1, 2 or 5 times a power of ten."""
    min_step = (high - low) / MAX_TICK_INTERVALS
    power = 10 ** math.floor(math.log10(min_step))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= min_step)
    if integer_ticks:
        step = max(step, 1)
    return [step * index for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _format_tick(value: float, largest: float) -> str:
    """Return a short label such as 250k, in the unit that suits the axis's `largest` magnitude."""
    unit, suffix = 1.0, ""
    if 1e6 <= largest < 1e10:
        unit, suffix = 1e6, "M"
    elif 1e4 <= largest < 1e6:
        unit, suffix = 1e3, "k"
    if abs(value) < unit / 10:
        return f"{value:.6g}"
    return f"{value / unit:.6g}{suffix}"


def _format_points(points: Iterable[tuple[float, float]]) -> str:
    """Return the `points` attribute of an SVG polyline or polygon."""
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)


def _create_chart(title: str, x_label: str, x_axis: Axis, y_axis: Axis, series: dict[str, Points]) -> Chart:
    """Return what all charts have, with each of `series` mapped to pixels."""
    pixel_series = []
    for name, points in series.items():
        pixels = [(round(x_axis.to_pixel(x), 1), round(y_axis.to_pixel(y), 1)) for x, y in points]
        pixel_series.append({"name": name, "points": pixels, "path": _format_points(pixels)})
    return {
        "title": title,
        "x_label": x_label,
        "x": x_axis,
        "y": y_axis,
        "box": {"width": WIDTH, "height": HEIGHT, "left": LEFT, "right": RIGHT, "top": TOP, "bottom": BOTTOM},
        "series": pixel_series,
    }


def create_line_chart(title: str, series: dict[str, Points], allow_log: bool = False) -> Chart | None:
    """Return a chart of `series`, whose points are (epoch, value), or None if they are all empty."""
    subsampled = {
        name: points[:: math.ceil(len(points) / MAX_LINE_POINTS)] for name, points in series.items() if points
    }
    if not subsampled:
        return None
    epochs = [epoch for points in subsampled.values() for epoch, _ in points]
    values = [value for points in subsampled.values() for _, value in points]
    x_axis = Axis(epochs, LEFT, RIGHT, integer_ticks=max(epochs) >= 2)
    return _create_chart(title, "epoch", x_axis, Axis(values, BOTTOM, TOP, allow_log), subsampled)


def create_scatter_chart(points: Points, title_prefix: str) -> Chart:
    """Return a chart of `points`, which are (target, prediction), with the same range on both axes."""
    values = [value for point in points for value in point]
    title = f"{title_prefix}predicted against actual"
    chart = _create_chart(title, "actual", Axis(values, LEFT, RIGHT), Axis(values, BOTTOM, TOP), {"": points})
    return chart | {
        "note": "a perfect model lies on the dashed line",
        "y_label": "predicted",
        "is_scatter": True,
    }


def create_unit_chart(curve: dict[str, Any]) -> Chart:
    """Return a chart on the unit square of a task's `curve`, such as an ROC curve.

    `curve` has title, note, the axis labels x and y, series, and perhaps counts, which size its markers.
    """
    x_axis = Axis([0, 1], LEFT, RIGHT)
    y_axis = Axis([0, 1], BOTTOM, TOP)
    chart = _create_chart(curve["title"], curve["x"], x_axis, y_axis, curve["series"])
    counts = curve.get("counts", [])
    radii = [round(1.5 + 4.5 * math.sqrt(count / max(counts)), 1) for count in counts]
    has_diagonal = curve.get("has_diagonal", True)
    return chart | {
        "note": curve["note"],
        "y_label": curve["y"],
        "radii": radii,
        "has_diagonal": has_diagonal,
    }


def create_ridgeline_chart(records: list[LogRecord]) -> Chart:
    """Return one tensor's histogram `records` on a shared scale, with the earliest step at the back."""
    finite_records = [record for record in records if has_finite_range(record)]
    low = min((record["min"] for record in finite_records), default=0)
    high = max((record["max"] for record in finite_records), default=0)
    bin_centers = np.linspace(0, RIDGE_WIDTH, 2 * RIDGE_BIN_COUNT + 1)[1::2]
    ridges = []
    for index, record in enumerate(finite_records):
        recency = (index + 1) / len(finite_records)
        base_y = RIDGE_HEIGHT * (0.45 + 0.54 * recency)
        top_y = base_y - 0.45 * RIDGE_HEIGHT * compute_bin_heights(record, low, high, RIDGE_BIN_COUNT)
        polygon = [
            (0, base_y),
            *zip(bin_centers.tolist(), top_y.tolist(), strict=True),
            (RIDGE_WIDTH, base_y),
        ]
        ridges.append({"path": _format_points(polygon), "recency": recency, "step": record["step"]})
    view_box = f"0 0 {RIDGE_WIDTH} {RIDGE_HEIGHT}"
    return {"ridges": ridges, "low": low, "high": high, "latest": records[-1], "view_box": view_box}
