import numpy as np
from sklearn.linear_model import LogisticRegression

from minidl.tasks.calibration import fit_temperature_scaling


def test_two_classes_match_logistic_regression_on_the_log_odds():
    rng = np.random.default_rng(0)
    log_odds = rng.normal(size=5000)
    targets = (rng.random(5000) < 1 / (1 + np.exp(1 - 3 * log_odds))).astype(int)
    reference = LogisticRegression(alpha=0).fit(log_odds[:, None], targets)
    logits = np.column_stack([np.zeros(5000), log_odds])
    coefficients = fit_temperature_scaling(logits, targets, np.array([0.0, 1.0]))
    np.testing.assert_allclose(coefficients, [reference.coef_.item(), reference.intercept_.item()], rtol=0.02)


def test_a_split_without_errors_does_not_imply_certainty():
    targets = np.arange(30) % 3
    inverse_temperature, _ = fit_temperature_scaling(2.0 * np.eye(3)[targets], targets, np.zeros(3))
    assert 0.9 < 1 / (1 + 2 * np.exp(-2 * inverse_temperature)) < 0.99
