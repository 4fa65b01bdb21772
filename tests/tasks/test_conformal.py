"""Conformal intervals, against the coverage that exchangeability implies."""

import numpy as np
import pytest

from minidl.tasks.conformal import ResidualQuantiles


@pytest.mark.parametrize(("count", "level"), [(19, 0.9), (39, 0.8), (199, 0.99), (5000, 0.9)])
def test_mean_coverage_is_the_level(count, level):
    rng = np.random.default_rng(0)
    coverages = []
    for _ in range(300):
        residuals = ResidualQuantiles.from_held_out(np.zeros(count), rng.uniform(-1, 3, count))
        lower, upper = residuals.get_tail_quantiles(level)
        coverages.append((upper - lower) / 4)
    assert np.mean(coverages) == pytest.approx(level, abs=0.012)


@pytest.mark.parametrize("exponent", [0, 0.5, 1])
def test_the_scale_follows_the_spread(exponent):
    rng = np.random.default_rng(0)
    predictions = np.exp(rng.uniform(3, 8, 2000))
    targets = predictions + 0.1 * predictions**exponent * rng.normal(size=2000)
    assert ResidualQuantiles.from_held_out(predictions, targets).exponent == exponent
