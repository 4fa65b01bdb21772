"""ROC curves and calibration curves, in the chart format of `Details`."""

from typing import Any

import numpy as np

type Chart = dict[str, Any]

MAX_RANKED_CLASSES = 100  # ranking keeps every sample's probability of every class in memory
CALIBRATION_BIN_COUNT = 10
MAX_CURVES = 6  # the number of colors in a chart
CURVE_POINT_COUNT = 100  # enough for a smooth line at the report's size


def count_by_threshold(probabilities: np.ndarray, is_positive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers of positives and of negatives at each distinct probability, the highest first."""
    ranks = np.unique(-probabilities, return_inverse=True)[1]
    return np.bincount(ranks, is_positive), np.bincount(ranks, ~is_positive)


def compute_roc_auc(positives: np.ndarray, negatives: np.ndarray) -> float:
    """Return the area under the ROC curve, from the result of `count_by_threshold`."""
    return float(negatives @ (np.cumsum(positives) - positives / 2) / (positives.sum() * negatives.sum()))


def build_roc_charts(names: list[str], probabilities: np.ndarray, is_positive: np.ndarray) -> list[Chart]:
    """Return a chart of the one-vs-rest curves with the lowest AUC, or no chart if no curve is defined.

    `probabilities` and `is_positive` are (N, classes), with a column for each of `names`.
    """
    curves = []
    for name, column, indicators in zip(names, probabilities.T, is_positive.T, strict=True):
        if 0 < indicators.sum() < len(indicators):
            positives, negatives = count_by_threshold(column, indicators)
            curves.append((compute_roc_auc(positives, negatives), name, _trace_roc(positives, negatives)))
    if not curves:
        return []
    shown = sorted(curves)[:MAX_CURVES]
    note = "the dashed line is chance"
    if len(shown) < len(curves):
        note = f"the {len(shown)} lowest of {len(curves)}; {note}"
    chart = {
        "title": "ROC curve",
        "note": note,
        "x": "false positive rate",
        "y": "true positive rate",
        "series": {f"{name}, AUC {area:.3f}": points for area, name, points in shown},
    }
    return [chart]


def _trace_roc(positives: np.ndarray, negatives: np.ndarray) -> list[list[float]]:
    """Return evenly spaced (false positive rate, true positive rate) points of the curve."""
    rates = [np.append(0, counts.cumsum() / counts.sum()) for counts in (negatives, positives)]
    points = np.column_stack(rates)
    indices = np.searchsorted(points.sum(1), np.linspace(0, 2, CURVE_POINT_COUNT + 1))
    return points[np.unique(indices)].tolist()


def sum_calibration_bins(probabilities: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """Return (3, bins): the sum of the probabilities, the positives and the samples in each equal bin."""
    probabilities = probabilities.ravel()
    bins = np.ceil(probabilities * CALIBRATION_BIN_COUNT).astype(np.intp) - 1
    bins = bins.clip(0, CALIBRATION_BIN_COUNT - 1)
    summands = (probabilities, is_positive.ravel(), None)
    return np.array([np.bincount(bins, weights, CALIBRATION_BIN_COUNT) for weights in summands])


def build_calibration_chart(bin_sums: np.ndarray, event_name: str) -> Chart:
    """Return the reliability diagram for the total of `sum_calibration_bins`."""
    probability_sums, positive_counts, counts = bin_sums[:, bin_sums[2] > 0]
    return {
        "title": "calibration",
        "note": "the dashed line is perfect calibration; larger dots have more samples",
        "x": f"predicted probability of {event_name}",
        "y": "observed frequency",
        "series": {"": np.column_stack([probability_sums / counts, positive_counts / counts]).tolist()},
        "counts": counts.tolist(),
    }
