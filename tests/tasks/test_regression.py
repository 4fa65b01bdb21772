from pathlib import Path

import numpy as np
import pytest
from support.small_data import make_dense_config, write_table

import minidl

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_a_negative_r2_is_reported_even_if_the_baseline_is_worse(cli, diagnostics):
    x = np.random.default_rng(0).normal(size=(400, 1))
    x[300:] += 2
    y = np.where(np.arange(400) < 300, x[:, 0], 2.5 + 0.1 * x[:, 0])
    np.savez("set.npz", x_train=x[:300], y_train=y[:300], x_val=x[300:], y_val=y[300:])
    minidl.train(make_dense_config(1, 1, "mse", epochs=3), "run", quiet=True)
    assert "no-variance-explained" in {diagnostic.code for diagnostic in diagnostics}
    assert 'class="finding fine"' not in Path("run/report.html").read_text()


def test_targets_far_from_zero_keep_their_r2_and_their_digits(cli):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 1))
    y = 1.7e9 + 3 * x[:, 0] + 3 * rng.normal(size=400)
    np.savez("set.npz", x=x, y=y)
    predictions = (
        minidl.train(make_dense_config(1, 1, "mse", epochs=5), "run", quiet=True).predict(x).predictions
    )
    expected_r2 = 1 - np.mean((predictions - y) ** 2) / y.var()
    assert cli.evaluate("set.npz")["r2"] == pytest.approx(expected_r2, abs=1e-4)
    written = [float(row["prediction"]) for row in cli.predict("set.npz")]
    np.testing.assert_allclose(written, predictions, rtol=0, atol=1e-4)


def test_rare_large_targets_that_a_column_explains_are_learned(cli):
    size = np.random.default_rng(0).normal(size=3000).round(3)
    is_fire = np.isin(np.arange(3000), [5, 1500, 2700])
    claims = np.where(is_fire, 500_000, 1000 + 100 * size).round()
    write_table("t.csv", size=size, fire=is_fire.astype(int), claim=claims)
    assert "targets-clipped" not in cli.init_and_train("t.csv", "--target", "claim").codes
    predictions = minidl.load("run").predict("t.csv").predictions
    np.testing.assert_allclose(predictions[is_fire], 500_000, rtol=0.2)
    assert np.abs(predictions - claims)[~is_fire].mean() < 40


def test_a_custom_task(cli):
    rng = np.random.default_rng(0)
    x = rng.normal(size=600)
    write_table("t.csv", x=x, price=10 * x + rng.normal(0, 3, 600))
    plugin = ["--plugin", EXAMPLES / "quantiles.py"]
    cli.init_and_train("t.csv", "--target", "price", "--task", "quantiles", *plugin, overrides=plugin)
    assert 0.65 < cli.evaluate(*plugin)["coverage"] < 0.95
    _, *cells = cli.predict("t.csv", *plugin)[0].values()
    low, median, high = map(float, cells)
    assert low < median < high and median == pytest.approx(10 * x[0], abs=2)
    assert "coverage" in Path("run/report.html").read_text()
