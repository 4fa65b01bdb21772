"""Metrics and baselines against scikit-learn's, and confidence intervals against simulation."""

import numpy as np
import pytest
from scipy import stats
from scipy.signal import lfilter
from scipy.special import softmax
from sklearn import dummy, metrics
from support.small_data import make_dense_config

import minidl
from minidl.training.data_loading import load_config_data
from minidl.training.evaluation import evaluate_split

pytestmark = pytest.mark.usefixtures("diagnostics")


def load_identity_model(tmp_path, outputs, targets, loss="cross_entropy", data_options=(), **train_options):
    """Return a model that passes its input on, so that the test chooses its `outputs`, and their split."""
    np.savez(tmp_path / "set.npz", x=outputs, y=targets)
    data = {"type": "arrays", "path": tmp_path / "set.npz", "validation": 0, "mean": [0], "std": [1]}
    layer = {"name": "x", "type": "data", "size": outputs.shape[-1]}
    if outputs.ndim == 4:
        layer = {
            "name": "x",
            "type": "data",
            "image_conf": {"channels": outputs.shape[-1], "img_size": outputs.shape[1]},
        }
    options = {"layers": [layer], "loss": loss, "data": data | dict(data_options), "train": train_options}
    config = minidl.build(options).config
    loaded = load_config_data(config)
    return minidl.Model(config, pipeline=loaded.pipeline), loaded.train


def evaluate_outputs(tmp_path, outputs, targets, loss="cross_entropy", batch_size=7, **options):
    model, split = load_identity_model(tmp_path, outputs, targets, loss, **options)
    evaluation = evaluate_split(model, split, batch_size, details=True)
    evaluation.outputs["x"].metrics["loss"] = evaluation.loss
    return evaluation.outputs["x"]


def get_codes(diagnostics):
    return {diagnostic.code for diagnostic in diagnostics}


@pytest.mark.parametrize(("class_count", "batch_size"), [(2, 1), (2, 64), (5, 7), (5, 32)])
def test_classification(tmp_path, class_count, batch_size):
    rng = np.random.default_rng(class_count)
    y = rng.choice(class_count, 200, p=softmax(np.arange(class_count) / 2))
    logits = (
        rng.integers(-2, 3, (200, class_count)) + 2.0 * np.eye(class_count)[y] + 0.01 * np.arange(class_count)
    )
    probabilities = softmax(logits, axis=1)
    predicted = logits.argmax(1)
    result = evaluate_outputs(
        tmp_path, logits, y, batch_size=batch_size, metrics=["average_precision", "micro_f1"]
    )
    ranking = (y, probabilities[:, 1]) if class_count == 2 else (np.eye(class_count)[y], probabilities)
    expected = {
        "accuracy": metrics.accuracy_score(y, predicted),
        "f1": metrics.f1_score(y, predicted, average="macro"),
        "micro_f1": metrics.f1_score(y, predicted, average="micro"),
        "auc": metrics.roc_auc_score(*ranking),
        "average_precision": metrics.average_precision_score(*ranking),
        "loss": metrics.log_loss(y, probabilities),
    }
    # Probabilities that tie in float64 may differ in float32's last digit.
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected, rel=5e-3)
    assert result.details["confusion"] == metrics.confusion_matrix(y, predicted).tolist()
    per_class = [
        [row[key] for row in result.details["classes"]] for key in ("precision", "recall", "f1", "count")
    ]
    np.testing.assert_allclose(per_class, metrics.precision_recall_fscore_support(y, predicted, average=None))
    baseline = dummy.DummyClassifier().fit(logits, y).predict(logits)
    assert (
        result.baseline["accuracy"] == metrics.accuracy_score(y, baseline) and result.baseline["auc"] == 0.5
    )
    assert result.baseline["f1"] == pytest.approx(metrics.f1_score(y, baseline, average="macro"))


def test_the_worst_examples_are_the_most_confident_errors(tmp_path):
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=200)
    logits = rng.normal(size=(200, 3)) + np.eye(3)[y]
    result = evaluate_outputs(tmp_path, logits, y)
    wrong_rows = np.flatnonzero(logits.argmax(1) != y)
    expected_rows = wrong_rows[np.argsort(softmax(logits, axis=1)[wrong_rows, y[wrong_rows]])][:12]
    assert [example.name for example in result.worst_examples] == [f"x[{row}]" for row in expected_rows]
    assert [example.prediction for example in result.worst_examples] == logits.argmax(1)[
        expected_rows
    ].astype(str).tolist()
    expected = stats.binomtest(200 - len(wrong_rows), 200).proportion_ci(method="wilson")
    np.testing.assert_allclose(result.details["interval"], expected, atol=1e-6)


@pytest.mark.parametrize("rare_class", ["fraud", "spam"])
def test_a_rare_class_gets_its_precision_and_recall(tmp_path, rare_class):
    rng = np.random.default_rng(0)
    is_rare = rng.random(2000) < 0.02
    margins = rng.normal(size=2000) + 3 * is_rare - 2.8
    logits = np.column_stack([margins, -margins] if rare_class < "normal" else [-margins, margins])
    result = evaluate_outputs(tmp_path, logits, np.where(is_rare, rare_class, "normal"), batch_size=512)
    assert result.metrics["minority_precision"] == pytest.approx(
        metrics.precision_score(is_rare, margins > 0)
    )
    assert result.metrics["minority_recall"] == pytest.approx(metrics.recall_score(is_rare, margins > 0))
    labels = result.details["metric_labels"]
    assert (labels["minority_recall"], labels["f1"]) == (f"recall of {rare_class!r}", "macro F1")


@pytest.mark.parametrize("batch_size", [1, 32])
@pytest.mark.parametrize("mean", [500, 1.7e9])
def test_regression_metrics_are_in_the_targets_units(tmp_path, batch_size, mean):
    rng = np.random.default_rng(0)
    y = rng.normal(mean, 4, (90, 2))
    outputs = (y - y.mean(0)) / y.std(0) + rng.normal(0, 0.5, y.shape)
    result = evaluate_outputs(tmp_path, outputs, y, "mse", batch_size)
    baseline = dummy.DummyRegressor().fit(y, y).predict(y)
    for actual, predicted in ((result.metrics, outputs * y.std(0) + y.mean(0)), (result.baseline, baseline)):
        assert actual["rmse"] == pytest.approx(metrics.mean_squared_error(y, predicted) ** 0.5, rel=1e-5)
        assert actual["mae"] == pytest.approx(metrics.mean_absolute_error(y, predicted), rel=1e-5)
        assert actual["r2"] == pytest.approx(metrics.r2_score(y, predicted), abs=1e-5)
    assert not result.warnings


def test_the_quantile_loss_is_evaluated_by_pinball_loss_and_coverage(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=1000)
    y = x + rng.normal(size=1000)
    predicted = x + stats.norm.ppf(0.9)  # the true quantile, whose R2 is below 0
    outputs = (predicted[:, None] - y.mean()) / y.std()
    result = evaluate_outputs(tmp_path, outputs, y, {"type": "quantile", "level": 0.9}, 512)
    assert result.task.primary_metric == "pinball_loss" and result.metrics["r2"] < 0
    assert result.metrics["pinball_loss"] == pytest.approx(
        metrics.mean_pinball_loss(y, predicted, alpha=0.9), 1e-5
    )
    assert result.metrics["quantile_coverage"] == np.mean(y <= predicted)
    baseline = np.full(1000, np.quantile(y, 0.9))
    assert result.baseline["pinball_loss"] == pytest.approx(metrics.mean_pinball_loss(y, baseline, alpha=0.9))
    assert not result.warnings


@pytest.mark.parametrize(
    ("class_fractions", "options", "foreground"),
    [
        ([0.9, 0.1], {}, [1]),
        ([0.1, 0.9], {}, [0]),
        ([0.6, 0.3, 0.1], {}, [0, 1, 2]),
        ([0.6, 0.3, 0.1], {"background": 1}, [0, 2]),
    ],
)
def test_segmentation_pools_pixels_and_omits_only_the_background(
    tmp_path, class_fractions, options, foreground
):
    rng = np.random.default_rng(0)
    class_count = len(class_fractions)
    masks = rng.choice(class_count, (9, 5, 5), p=class_fractions)
    logits = rng.normal(size=(9, 5, 5, class_count)) + 2 * np.eye(class_count)[masks]
    masks[rng.random(masks.shape) < 0.1] = -1
    data_options = {"task": {"type": "segmentation", **options}}
    result = evaluate_outputs(tmp_path, logits, masks, batch_size=4, data_options=data_options)
    y = masks[masks >= 0]
    baseline = np.full_like(y, foreground[0])
    for actual, predicted in ((result.metrics, logits.argmax(-1)[masks >= 0]), (result.baseline, baseline)):
        assert actual["dice"] == pytest.approx(
            metrics.f1_score(y, predicted, labels=foreground, average="macro")
        )
        assert actual["iou"] == pytest.approx(
            metrics.jaccard_score(y, predicted, labels=foreground, average="macro")
        )
        assert actual["accuracy"] == pytest.approx(metrics.accuracy_score(y, predicted))
    assert result.worst_examples[0].masks["prediction"].shape == (5, 5)


def test_multilabel(tmp_path, diagnostics):
    rng = np.random.default_rng(0)
    y = (rng.random((300, 4)) < [0.1, 0.2, 0.5, 0.7]).astype(int)
    logits = rng.normal(size=y.shape) + 3 * y - 1.5
    result = evaluate_outputs(tmp_path, logits, y, "binary_cross_entropy")
    for actual, ranks in ((result.metrics, logits), (result.baseline, np.ones(y.shape))):
        assert actual["f1"] == pytest.approx(metrics.f1_score(y, ranks > 0, average="macro"))
        assert actual["micro_f1"] == pytest.approx(metrics.f1_score(y, ranks > 0, average="micro"))
        assert actual["accuracy"] == pytest.approx(metrics.accuracy_score(y, ranks > 0))
        assert actual["auc"] == pytest.approx(metrics.roc_auc_score(y, ranks))
    assert not result.warnings
    evaluate_outputs(tmp_path, rng.normal(size=y.shape), y, "binary_cross_entropy")
    assert "baseline-not-beaten" in get_codes(diagnostics)


def test_an_improvement_within_the_sampling_error_is_reported(tmp_path, diagnostics):
    y = np.arange(40) % 2
    logits = np.eye(2)[np.where(np.arange(40) < 23, y, 1 - y)] + np.random.default_rng(0).random((40, 1))
    evaluate_outputs(tmp_path, logits, y)
    assert "baseline-not-clearly-beaten" in get_codes(diagnostics)


def test_one_sigmoid_output_has_two_classes(tmp_path):
    logits = np.array([[-2.0], [1], [3], [-1]])
    y = np.array(["no", "yes", "yes", "yes"])
    assert evaluate_outputs(tmp_path, logits, y, "binary_cross_entropy").metrics["accuracy"] == 0.75


def test_a_custom_metric(tmp_path):
    @minidl.register_metric("true_probability")
    class TrueProbability(minidl.Metric):
        def statistics(self, predicted, targets):
            return np.array([predicted[np.arange(len(targets)), targets].sum(), len(targets)])

    logits = np.log([[0.9, 0.1], [0.6, 0.4], [0.8, 0.2]])
    result = evaluate_outputs(
        tmp_path, logits, np.array([0, 1, 1]), batch_size=2, metrics=["true_probability"]
    )
    assert result.metrics["true_probability"] == pytest.approx(0.5)


def test_a_loss_that_modifies_its_arguments_does_not_change_the_metrics(cli):
    @minidl.register_loss("in_place")
    class InPlaceLoss(minidl.Loss):
        def compute(self, output, targets, gradient):
            output -= targets
            if gradient is not None:
                gradient[...] = 2 * output / output.size
            return float(np.sum(output**2)), output.size

    x = np.random.default_rng(0).normal(size=(300, 2))
    np.savez("set.npz", x=x, y=x.sum(1))
    minidl.train(make_dense_config(2, 1, "in_place"), "run", quiet=True)
    assert cli.evaluate()["r2"] > 0.98


def test_subsets_get_the_primary_metric(tmp_path):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=300)
    is_known = rng.random(300) < 0.7
    logits = rng.normal(size=(300, 2)) + 3 * np.eye(2)[y] * is_known[:, None]
    model, split = load_identity_model(tmp_path, logits, y)
    split.subsets = {"known shop": is_known, "new shop": ~is_known}
    expected = [
        {
            "name": name,
            "samples": rows.sum(),
            "accuracy": metrics.accuracy_score(y[rows], logits[rows].argmax(1)),
        }
        for name, rows in split.subsets.items()
    ]
    assert evaluate_split(model, split, 64, details=True).outputs["x"].details["subsets"] == expected


@pytest.mark.parametrize("dependence", ["none", "groups", "time"])
@pytest.mark.parametrize("metric", ["accuracy", "rmse"])
def test_intervals_cover_the_true_metric(tmp_path, metric, dependence):
    """Errors have unit variance. Intervals over rows would cover under 60% of the dependent cases."""
    rng = np.random.default_rng(0)
    trial_count = 40
    covered_count = 0
    widths = []
    for _ in range(trial_count):
        groups = np.arange(600) // 15
        errors = rng.normal(size=600)
        if dependence == "groups":
            errors = 0.95 * rng.normal(size=40)[groups] + np.sqrt(1 - 0.95**2) * errors
        elif dependence == "time":
            errors = lfilter([np.sqrt(1 - 0.93**2)], [1, -0.93], rng.normal(size=800))[200:]
        if metric == "accuracy":
            y = rng.integers(2, size=600)
            model, split = load_identity_model(
                tmp_path, ((2 * y - 1) * (0.5 + errors))[:, None], y, "binary_cross_entropy"
            )
        else:
            y = rng.normal(0, 10, 600)
            model, split = load_identity_model(
                tmp_path, ((y + errors - y.mean()) / y.std())[:, None], y, "mse"
            )
        split.groups = groups if dependence == "groups" else None
        split.is_time_split = dependence == "time"
        low, high = evaluate_split(model, split, 600, details=True).outputs["x"].details["interval"]
        covered_count += low <= (stats.norm.cdf(0.5) if metric == "accuracy" else 1) <= high
        widths.append(high - low)
    assert covered_count >= 0.85 * trial_count
    assert np.median(widths) < (0.15 if dependence == "none" else 0.7)
