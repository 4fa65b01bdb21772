"""Temperature scaling with a class-prior correction, fitted by maximum likelihood on held-out data."""

import numpy as np

IDENTITY_COEFFICIENTS = np.array([1.0, 0.0])
L2_PENALTY = 1.0  # pulls toward the identity with the weight of about one sample
MAX_NEWTON_STEPS = 30  # the objective is convex, and converges in under ten
STEP_TOLERANCE = 1e-4
MIN_INVERSE_TEMPERATURE = 0.01  # a negative one would reverse the ranking of the classes


def fit_temperature_scaling(
    log_probabilities: np.ndarray, targets: np.ndarray, log_priors: np.ndarray
) -> tuple[float, float]:
    """Return the (a, b) that maximize the likelihood of softmax(a * log_probabilities + b * log_priors).

    `log_probabilities` is (N, classes), `targets` (N,) class indices, and `log_priors` (classes,).
    Labels are smoothed as in Platt scaling, so that a split without errors does not imply certainty.
    """
    sample_count, class_count = log_probabilities.shape
    features = np.stack(np.broadcast_arrays(log_probabilities, log_priors))  # (2, N, classes)
    smoothing = 1 / (sample_count + 2)
    target_sums = (1 - smoothing) * features[:, np.arange(sample_count), targets].sum(1)
    target_sums += smoothing * features.sum((1, 2)) / class_count

    def compute_objective(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the penalized negative log-likelihood, and the calibrated probabilities."""
        logits = np.tensordot(coefficients, features, 1)
        max_logits = logits.max(1, keepdims=True)
        exponentials = np.exp(logits - max_logits)
        totals = exponentials.sum(1, keepdims=True)
        penalty = L2_PENALTY / 2 * np.sum((coefficients - IDENTITY_COEFFICIENTS) ** 2)
        objective = (max_logits + np.log(totals)).sum() - coefficients @ target_sums + penalty
        return objective, exponentials / totals

    coefficients = IDENTITY_COEFFICIENTS.copy()
    for _ in range(MAX_NEWTON_STEPS):
        objective, probabilities = compute_objective(coefficients)
        means = (features * probabilities).sum(2)
        centered = (features - means[..., None]).reshape(2, -1)
        hessian = (centered * probabilities.ravel()) @ centered.T + L2_PENALTY * np.eye(2)
        gradient = means.sum(1) - target_sums + L2_PENALTY * (coefficients - IDENTITY_COEFFICIENTS)
        step = np.linalg.solve(hessian, gradient)
        while abs(step).max() > STEP_TOLERANCE and compute_objective(coefficients - step)[0] > objective:
            step /= 2
        if abs(step).max() <= STEP_TOLERANCE:
            break
        coefficients -= step
    return max(float(coefficients[0]), MIN_INVERSE_TEMPERATURE), float(coefficients[1])
