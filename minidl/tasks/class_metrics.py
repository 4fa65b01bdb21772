"""Per-class precision, recall, F1 and IoU.

All are computed from `counts` (3, classes): the true positives, the support and the predicted positives.
"""

import numpy as np

from minidl.diagnostics import report_critical
from minidl.tasks.reporting import Details
from minidl.utils.formatting import to_json_number
from minidl.utils.names import format_names
from minidl.utils.shapes import Arrays

DECISION_THRESHOLD = 0.5  # a label of a multilabel output is predicted from this probability up
# A random classifier's F1 is the class's prevalence. Below 0.1 no F1 is useful; above 0.5 any may be.
CHANCE_F1_RANGE = (0.1, 0.5)


def count_outcomes(probabilities: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the counts for `probabilities` (N, classes). `targets` are class indices or indicators."""
    if targets.ndim == 2:
        is_predicted = probabilities >= DECISION_THRESHOLD
        is_true = targets > 0
        return np.array([is_predicted & is_true, is_true, is_predicted]).sum(1)
    predicted = probabilities.argmax(-1)
    actual = targets.astype(np.intp)
    groups = (actual[predicted == actual], actual, predicted)
    return np.array([np.bincount(indices, minlength=probabilities.shape[1]) for indices in groups])


def compute_class_metrics(counts: np.ndarray) -> Arrays:
    """Return each metric as a (classes,) array, with NaN where it is undefined. F1 equals Dice."""
    true_positives, support, predicted = counts
    with np.errstate(invalid="ignore"):
        return {
            "precision": true_positives / predicted,
            "recall": true_positives / support,
            "f1": 2 * true_positives / (support + predicted),
            "iou": true_positives / (support + predicted - true_positives),
        }


def build_class_table(class_names: list[str], counts: np.ndarray, unit: str, show_overlap: bool) -> Details:
    """Return the per-class table. With `show_overlap`, it shows Dice and IoU in place of F1."""
    metrics = {key: values.tolist() for key, values in compute_class_metrics(counts).items()}
    rows = []
    for index, name in enumerate(class_names):
        row = {key: to_json_number(values[index]) for key, values in metrics.items()}
        rows.append({"name": name, "count": int(counts[1, index]), **row})
    headings = {"precision": "precision", "recall": "recall"}
    headings |= {"f1": "Dice", "iou": "IoU"} if show_overlap else {"f1": "F1"}
    return {"classes": rows, "class_scores": headings, "unit": unit}


def report_unlearned_classes(
    class_names: list[str], counts: np.ndarray, training_counts: list[int], row_count: int
) -> None:
    """Report the classes that `row_count` evaluated rows do not show to be learned."""
    _, support, predicted = counts
    chance_f1 = np.clip(support / max(row_count, 1), *CHANCE_F1_RANGE)
    is_at_chance = compute_class_metrics(counts)["f1"] <= chance_f1
    checks = [
        ("class-never-predicted", (support > 0) & (predicted == 0), "The model never predicts {}."),
        (
            "class-not-learned",
            (support > 0) & (predicted > 0) & is_at_chance,
            "The model has not learned {}: its F1 there is near chance.",
        ),
        (
            "class-not-evaluated",
            (support == 0) & (np.array(training_counts) > 0),
            "The evaluated split has no target of {}, so the metrics say nothing about that.",
        ),
    ]
    for code, is_affected, template in checks:
        if is_affected.any():
            names = [class_names[index] for index in np.flatnonzero(is_affected)]
            report_critical(code, template.format(format_names(names)))


def compute_defined_mean(values: np.ndarray) -> float:
    """Return the mean over the classes that occur or are predicted. If none does, there was no error: 1."""
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else 1.0
