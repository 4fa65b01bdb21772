"""Muon (Jordan et al., 2024): each hidden weight matrix steps along its orthogonalized momentum."""

import math

import numpy as np

from minidl.config import Count
from minidl.kernels.training import bind_optimizer_step
from minidl.training.optimizers import AdamW, DecayRate, UpdateFunction, register_optimizer
from minidl.utils.shapes import Arrays

# The quintic that moves singular values close to 1 in few iterations, without converging exactly.
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
ADAMW_UPDATE_RMS = 0.2  # Muon's update is scaled to AdamW's typical size, so that they share a learning rate
NORM_EPSILON = 1e-15  # avoids dividing an all-zero matrix by 0


def orthogonalize_matrix(matrix: np.ndarray, iteration_count: int, scale: float, out: np.ndarray) -> None:
    """Write `scale` times an approximation of the orthogonal polar factor of the 2-D `matrix` to `out`.

    The Newton-Schulz iteration runs on the smaller Gram matrix, so only two products involve the long axis.
    """
    if matrix.shape[0] < matrix.shape[1]:
        matrix, out = matrix.T, out.T
    gram = matrix.T @ matrix
    norm = math.sqrt(gram.trace()) + NORM_EPSILON
    gram /= norm**2
    constant, linear, quadratic = NEWTON_SCHULZ_COEFFICIENTS
    identity = np.eye(len(gram), dtype=gram.dtype)
    transform = identity
    for iteration in range(iteration_count):
        # `gram` is symmetric, and BLAS computes only half of a product with its own transpose.
        polynomial = constant * identity + linear * gram + quadratic * (gram @ gram.T)
        transform = polynomial if iteration == 0 else transform @ polynomial
        if iteration + 1 < iteration_count:
            gram = polynomial @ gram @ polynomial
    np.matmul(matrix, transform * (scale / norm), out=out)


@register_optimizer("muon")
class Muon(AdamW):
    """Orthogonalized updates for hidden layers' matrices, and AdamW for the rest (Jordan et al., 2024)."""

    updates_matrices = True

    momentum: DecayRate = 0.95
    """The Nesterov momentum factor for matrices."""
    rounds: Count = 5
    """The number of Newton-Schulz iterations."""

    def bind_update(self, values: np.ndarray, grads: np.ndarray, state: Arrays) -> UpdateFunction:
        """Return a function of (lr, step) that updates `values` in place. A 1-D array gets AdamW."""
        if values.ndim == 1:
            return super().bind_update(values, grads, state)
        scale = ADAMW_UPDATE_RMS * math.sqrt(max(values.shape))
        nesterov_step = np.zeros_like(values)
        direction = np.zeros_like(values)
        # With a weight decay of 0 and a learning rate of -1, SGD adds its step to `nesterov_step`.
        add_nesterov_step = bind_optimizer_step(
            "nesterov", nesterov_step, grads, state["momentum"], None, 0, (self.momentum, 0), 0
        )
        apply_direction = bind_optimizer_step(
            "sgd", values, direction, None, None, self.weight_decay, (0, 0), 0
        )

        def update_matrix(lr: float, step: int) -> None:
            nesterov_step.fill(0)
            add_nesterov_step(-1, step)
            orthogonalize_matrix(nesterov_step, self.rounds, scale, direction)
            apply_direction(lr, step)

        return update_matrix
