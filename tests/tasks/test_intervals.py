import numpy as np
import pytest
from scipy import stats

from minidl.tasks.intervals import compute_jackknife_error, compute_t_quantile, compute_wilson_interval


@pytest.mark.parametrize(("successes", "count"), [(45, 50), (0, 10), (7, 7)])
def test_wilson_interval_matches_scipy(successes, count):
    expected = stats.binomtest(successes, count).proportion_ci(method="wilson")
    np.testing.assert_allclose(compute_wilson_interval(successes / count, count), expected, atol=1e-6)


def test_t_quantiles_match_scipy():
    degrees = np.arange(1, 100)
    np.testing.assert_allclose(list(map(compute_t_quantile, degrees)), stats.t.ppf(0.975, degrees), rtol=2e-3)


def test_jackknife_of_a_mean_is_its_standard_error():
    values = np.random.default_rng(0).normal(size=12)
    means = [np.delete(values, index).mean() for index in range(12)]
    assert compute_jackknife_error(means) == pytest.approx(stats.sem(values))
