"""Formats numbers, metrics and durations for the terminal and the report."""

import math
from typing import Any

_METRIC_LABELS = {
    "map": "mAP",
    "map50": "mAP50",
    "auc": "AUC",
    "cer": "CER",
    "dice": "Dice",
    "f1": "F1",
    "iou": "IoU",
    "mae": "MAE",
    "psnr": "PSNR",
    "mase": "MASE",
    "r2": "R2",
    "rmse": "RMSE",
}


def format_number(value: float, digits: int = 4) -> str:
    """Return `value` with `digits` significant digits, as in 63,041, 12.35 and 0.0004217.

    No digit before the decimal point is rounded away. Only magnitudes outside 1e-6 to 1e15 get an exponent.
    """
    if not math.isfinite(value) or not 1e-6 <= abs(value) < 1e15:
        return f"{value:z.{digits}g}"
    exponent = int(f"{value:.{digits - 1}e}".partition("e")[2])
    text = f"{value:,.{max(0, digits - 1 - exponent)}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def format_count(count: int, noun: str, plural: str = "") -> str:
    """Return a phrase such as "1 file" or "2,000 files". `plural` defaults to `noun` with an s."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {plural or noun + 's'}"


def format_metric_name(key: str) -> str:
    """Return the label of `key`, which is METRIC or OUTPUT.METRIC: "price.rmse" is "price RMSE"."""
    output_name, _, metric = key.rpartition(".")
    label = " ".join(_METRIC_LABELS.get(word, word) for word in metric.split("_"))
    if metric == "f1":
        label = "macro F1"
    return f"{output_name} {label}" if output_name else label


def format_metric_value(key: str, value: Any) -> str:
    """Format `value` of the metric `key`: a percentage for an accuracy, else four digits; "-" for None."""
    if value is None:
        return "-"
    if key.endswith("accuracy"):
        return f"{value:.2%}"
    padded = f"{value:#.4g}"  # keeps trailing zeros, so that a column of metrics lines up
    if "e" in padded or padded.endswith("."):
        return format_number(value)
    return padded


def format_duration(seconds: float) -> str:
    """Return a duration such as "380 ms", "1.1 s", "2 min 5 s" or "1 h 30 min"."""
    if seconds < 0.9995:
        return f"{format_number(seconds * 1000, 3)} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, remaining_seconds = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {remaining_seconds} s"
    return f"{minutes // 60} h {minutes % 60} min"


def to_json_number(value: float) -> float | None:
    """Return `value`, or None if it is NaN or infinite, which JSON cannot represent."""
    return value if math.isfinite(value) else None
