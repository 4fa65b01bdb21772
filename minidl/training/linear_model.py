"""L2-regularized generalized linear models: ridge, logistic and Poisson regression.

M models that differ in their training rows are fitted together, so that each pass over the features serves
all of them. For N rows, D features and C outputs, weights are (M, C, D) and logits (M, C, N): NumPy reduces
slowly along a short last axis.
"""

import numpy as np

from minidl.kernels.sparse_matrix import SparseMatrix

# The iteration count at each penalty, for rows of about unit length. Each fit starts from the one before.
REGULARIZATION_PATH = {16: 3, 4: 3, 1: 4, 1 / 4: 5, 1 / 16: 6, 1 / 64: 8, 1 / 256: 8}
REFIT_ITERATION_COUNT = 12
INTERCEPT_SCALE = 100.0  # the value of the intercept's feature: so large that its penalty is negligible
MAX_LOGIT_STEP = 4.0  # beyond it, the curvature from which a step is computed no longer holds
MAX_EXPONENT = 60.0  # exp(60) leaves room for sums in float32
TINY = 1e-30


class Features:
    """N rows of float32 `blocks`, each dense or sparse, side by side after the intercept's column."""

    def __init__(self, blocks: list[np.ndarray | SparseMatrix]) -> None:
        intercept_column = np.full((blocks[0].shape[0], 1), INTERCEPT_SCALE, np.float32)
        self.blocks: list[np.ndarray | SparseMatrix] = [intercept_column, *blocks]
        self._boundaries = np.cumsum([block.shape[1] for block in self.blocks])
        self.column_count = int(self._boundaries[-1])

    def compute_logits(self, weights: np.ndarray) -> np.ndarray:
        """Return the products (M, C, N) of the rows with `weights` (M, C, D)."""
        parts = np.split(weights.reshape(-1, weights.shape[2]).T, self._boundaries[:-1])
        logits = parts[0] * INTERCEPT_SCALE + self.blocks[1] @ parts[1]
        for block, part in zip(self.blocks[2:], parts[2:], strict=True):
            logits += block @ part
        return np.ascontiguousarray(logits.T).reshape(*weights.shape[:2], -1)

    def sum_rows(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the sums (M, C, D) of the rows, weighted by `coefficients` (M, C, N)."""
        columns = coefficients.reshape(-1, coefficients.shape[2]).T
        sums = np.concatenate([block.transpose() @ columns for block in self.blocks])
        return np.ascontiguousarray(sums.T).reshape(*coefficients.shape[:2], -1)

    def sum_squares(self) -> np.ndarray:
        """Return each column's sum of squares (D,)."""
        sums = [
            np.bincount(block.columns, block.values**2, block.shape[1])
            if isinstance(block, SparseMatrix)
            else np.einsum("nd,nd->d", block, block)
            for block in self.blocks
        ]
        return np.concatenate(sums, dtype=np.float32)


class LinearProblem:
    """The negative log-likelihood of `targets` (N, C) whose inverse link is None, sigmoid, softmax or exp."""

    def __init__(self, features: Features, targets: np.ndarray, link: str | None) -> None:
        self.features = features
        self.targets = np.ascontiguousarray(targets.T, np.float32)
        self.link = link
        self._column_squares = features.sum_squares()

    def fit_weights(self, row_weights: np.ndarray, validation_masks: np.ndarray) -> np.ndarray:
        """Return the weights of a model for each of `row_weights` (M, N), where 0 excludes a row.

        Each model selects its penalty among its own rows, by holding out each of `validation_masks` (K, N).
        """
        model_count, split_count = len(row_weights), len(validation_masks)
        training_weights = (row_weights[:, None] * ~validation_masks).reshape(model_count * split_count, -1)
        validation_weights = row_weights.repeat(split_count, 0) - training_weights
        shape = (len(self.targets), self.features.column_count)
        weights = np.zeros((model_count * split_count, *shape), np.float32)
        best_weights = np.zeros((model_count, *shape), np.float32)
        best_penalties = np.ones(model_count)
        best_errors = np.full(model_count, np.inf)
        is_improving = np.ones(model_count, bool)
        for penalty, iteration_count in REGULARIZATION_PATH.items():
            logits = self.minimize_loss(weights, training_weights, penalty, iteration_count)
            squared_errors = np.square(self._compute_moments(logits)[0] - self.targets).sum(1)
            errors = np.vecdot(squared_errors, validation_weights).reshape(model_count, -1).sum(1)
            is_improving &= errors < best_errors
            if not is_improving.any():
                break
            best_errors[is_improving] = errors[is_improving]
            best_penalties[is_improving] = penalty
            best_weights[is_improving] = weights.reshape(model_count, -1, *shape)[is_improving].mean(1)
        self.minimize_loss(best_weights, row_weights, best_penalties, REFIT_ITERATION_COUNT)
        return best_weights

    def minimize_loss(
        self, weights: np.ndarray, row_weights: np.ndarray, penalty: np.ndarray | float, iteration_count: int
    ) -> np.ndarray:
        """Lower the summed loss plus `penalty` / 2 * |weights|^2, in place. Return the final logits.

        The method is Polak-Ribiere conjugate gradients, with a Jacobi preconditioner and one Newton step
        along each direction.
        """
        row_weights = row_weights[:, None].astype(np.float32)
        penalty = np.asarray(penalty, np.float32).reshape(-1, 1, 1)
        logits = self.features.compute_logits(weights)
        means, variances = self._compute_moments(logits)
        diagonal = (row_weights * variances).mean(2, keepdims=True) * self._column_squares + penalty
        direction = np.zeros_like(weights)
        previous_gradient = np.zeros_like(weights)
        previous_norm = np.full((len(weights), 1, 1), np.inf, np.float32)
        for _ in range(iteration_count):
            gradient = self.features.sum_rows(row_weights * (means - self.targets))
            gradient += penalty * weights
            preconditioned = gradient / diagonal
            norm = _compute_dots(preconditioned, gradient)
            momentum = (norm - _compute_dots(preconditioned, previous_gradient)) / (previous_norm + TINY)
            previous_gradient, previous_norm = gradient, norm
            direction *= np.maximum(momentum, 0)
            direction -= preconditioned

            change = self.features.compute_logits(direction)
            centered_change = change
            if self.link == "softmax":
                centered_change = change - (means * change).sum(1, keepdims=True)
            curvature = _compute_dots(row_weights * variances * centered_change, centered_change)
            curvature += penalty * _compute_dots(direction, direction)
            step = -_compute_dots(gradient, direction) / (curvature + TINY)
            step /= np.maximum(np.abs(step) * np.abs(change).max((1, 2), keepdims=True) / MAX_LOGIT_STEP, 1)
            weights += step * direction
            logits += step * change
            means, variances = self._compute_moments(logits)
        return logits

    def _compute_moments(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        """Return the predicted means, and their derivatives; for softmax, without its rank-one term."""
        if self.link is None:
            return logits, 1.0
        if self.link == "sigmoid":
            means = 1 / (1 + np.exp(np.minimum(-logits, MAX_EXPONENT)))
            return means, means * (1 - means)
        if self.link == "softmax":
            means = np.exp(logits - logits.max(1, keepdims=True))
            means /= means.sum(1, keepdims=True)
        else:
            means = np.exp(np.minimum(logits, MAX_EXPONENT))
        return means, means


def _compute_dots(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return each model's dot product (M, 1, 1)."""
    return np.vecdot(left.reshape(len(left), -1), right.reshape(len(right), -1))[:, None, None]
