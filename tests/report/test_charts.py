import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_auc_score, roc_curve

from minidl.report.charts import Axis
from minidl.tasks import TASKS

CLASS_NAMES = "abcdefghi"


@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False, width=32), min_size=1, max_size=3),
    st.booleans(),
)
def test_axis_contains_its_values_and_has_ticks(values, allow_log):
    axis = Axis(values, 0, 100, allow_log)
    assert all(0 <= axis.to_pixel(value) <= 100 for value in values)
    assert 2 <= len(axis.ticks) <= 8 and all(-0.1 <= pixel <= 100.1 for pixel, _ in axis.ticks)


def compute_curves(task_type, probabilities, targets):
    """Return the task's ROC and calibration curves, accumulated over three batches."""
    class_count = probabilities.shape[1]
    task = TASKS[task_type](
        shape=(class_count,), classes=list(CLASS_NAMES[:class_count]), counts=[1] * class_count
    )
    batches = np.array_split(np.arange(len(targets)), 3)
    statistics = [task.collect_statistics(probabilities[rows], targets[rows]) for rows in batches]
    return json.loads(
        json.dumps(task.build_details(statistics, {"accuracy": 0.5})["charts"], allow_nan=False)
    )


@pytest.mark.parametrize(
    ("task_type", "class_count"), [("classification", 2), ("classification", 9), ("multilabel", 3)]
)
def test_curves_match_scikit_learn(task_type, class_count):
    rng = np.random.default_rng(class_count)
    # There are ties, but no value lies on a bin's edge.
    probabilities = rng.dirichlet(np.full(class_count, 0.5), 3000).round(2) + 0.003
    labels = (probabilities + 0.2 * rng.normal(size=probabilities.shape)).argmax(1)
    if task_type == "multilabel":
        is_positive = rng.random(probabilities.shape) < probabilities
        roc, calibration = compute_curves(task_type, probabilities, 1.0 * is_positive)
        calibrated = np.s_[:]
    else:
        is_positive = labels[:, None] == np.arange(class_count)
        roc, calibration = compute_curves(task_type, probabilities, labels)
        calibrated = np.s_[:, 1] if class_count == 2 else (np.arange(3000), probabilities.argmax(1))

    columns = [1] if class_count == 2 else range(class_count)
    aucs = {column: roc_auc_score(is_positive[:, column], probabilities[:, column]) for column in columns}
    weakest = sorted(aucs, key=aucs.get)[:6]
    assert list(roc["series"]) == [f"{CLASS_NAMES[column]}, AUC {aucs[column]:.3f}" for column in weakest]
    for column, points in zip(weakest, map(np.array, roc["series"].values()), strict=True):
        rates = roc_curve(is_positive[:, column], probabilities[:, column], drop_intermediate=False)[:2]
        assert np.abs(points[:, None] - np.column_stack(rates)).sum(2).min(1).max() < 1e-9
        assert np.trapezoid(points[:, 1], points[:, 0]) == pytest.approx(aucs[column], abs=1e-3)

    frequencies, means = calibration_curve(
        is_positive[calibrated].ravel(),
        probabilities[calibrated].ravel().clip(0, 1),
        n_bins=10,
        strategy="uniform",
    )
    np.testing.assert_allclose(calibration["series"][""], np.column_stack([means, frequencies]), atol=3e-3)
