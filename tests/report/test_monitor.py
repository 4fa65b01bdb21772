import numpy as np
import pytest
from support.small_runs import create_small_config, read_log, train_small_run

import minidl
from minidl.report.histograms import (
    LOGARITHMIC_BINNING,
    compute_bin_heights,
    create_histogram_record,
    format_sparkline,
)
from minidl.report.monitor import Monitor


def test_monitoring_does_not_change_the_weights(tmp_path):
    train_small_run(tmp_path / "monitored", monitor={"every": 3})
    train_small_run(tmp_path / "unmonitored", monitor=None)
    monitored, unmonitored = (
        minidl.load(tmp_path / name / "last.safetensors") for name in ("monitored", "unmonitored")
    )
    np.testing.assert_equal(monitored.state_dict(), unmonitored.state_dict())
    assert read_log(tmp_path / "monitored") == read_log(tmp_path / "unmonitored")
    assert not (tmp_path / "unmonitored/histograms.jsonl").exists()


def test_records_match_numpy_for_fused_layers(tmp_path, monkeypatch):
    batches, on_backward_end = {}, Monitor.on_backward_end

    def record_batch(monitor, trainer, x, y):
        batches[trainer.progress.step] = (
            x["image"].astype(float),
            y["scores"].copy(),
            trainer.model.state_dict(),
        )
        on_backward_end(monitor, trainer, x, y)

    monkeypatch.setattr(Monitor, "on_backward_end", record_batch)
    image, *_, output_layer = create_small_config()["layers"]
    hidden = {"name": "hidden", "type": "fc", "size": 12, "act": "relu"}
    marker = {"name": "marker", "type": "histogram", "bins": 4, "range": [0, 2]}
    train_small_run(
        tmp_path, layers=[image, hidden, marker, output_layer], monitor={"layers": ["hidden"], "every": 20}
    )
    records = {
        (line["step"], line["layer"], line["tensor"]): line for line in read_log(tmp_path, "histograms.jsonl")
    }
    assert {step for step, _, _ in records} == {0, 20, 40} and len(records) == 3 * 8

    x, y, weights = batches[20]
    x = x.reshape(len(x), -1)
    activation = np.maximum(x @ weights["hidden.weight"].T + weights["hidden.bias"], 0)
    exponentials = np.exp(activation @ weights["scores.weight"].T + weights["scores.bias"])
    gradient = (
        (exponentials / exponentials.sum(1, keepdims=True) - np.eye(10)[y])
        / len(x)
        @ weights["scores.weight"]
    )
    expected = {
        "activation": activation,
        "gradient": gradient,
        "weight": weights["hidden.weight"],
        "weight.gradient": (gradient * (activation > 0)).T @ x,
    }
    for tensor, array in expected.items():
        record = records[20, "hidden", tensor]
        assert sum(record["counts"]) == record["count"] == array.size
        statistics = [record[key] for key in ("min", "max", "std", "zeros")]
        assert statistics == pytest.approx(
            [array.min(), array.max(), array.std(), (array == 0).mean()], rel=1e-3
        )
    slots, counts = np.unique(np.digitize(activation, [0, 0.5, 1, 1.5, 2]), return_counts=True)
    record = records[20, "marker", "activation"]
    assert (record["slots"], record["counts"]) == (slots.tolist(), counts.tolist())


def test_non_finite_values_are_counted():
    record = create_histogram_record(np.array([0, 1, np.nan, np.inf], np.float32), LOGARITHMIC_BINNING)
    assert (record["zeros"], record["non_finite"], record["min"], record["max"]) == (0.25, 0.5, 0, None)
    assert (
        format_sparkline(record)
        == format_sparkline(create_histogram_record(np.full(3, np.nan), LOGARITHMIC_BINNING))
        == "not finite"
    )


def test_bin_heights_follow_the_distribution():
    values = np.random.default_rng(0).normal(0.5, 1, 200_000)
    roots = np.sqrt(np.histogram(values, 16, (values.min(), values.max()))[0])
    bin_heights = compute_bin_heights(
        create_histogram_record(values, LOGARITHMIC_BINNING), values.min(), values.max(), 16
    )
    np.testing.assert_allclose(bin_heights, roots / roots.max(), atol=0.02)
    assert (
        format_sparkline(create_histogram_record(np.zeros(5), LOGARITHMIC_BINNING), ascii_only=True, width=5)
        == "  @  "
    )
