"""Fits `train.kernel_ridge`: regressions on the input that are stacked on a trained ensemble.

Each member gets a generalized linear model and two kernel ridge regressions on its training samples: of its
output, and of its loss's gradient. The weights of these and of the network minimize the out-of-fold loss.
Under mse, the two span both a regression on the targets and a correction of the network's residuals.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from minidl.data import Data, Split
from minidl.diagnostics import report_info
from minidl.inference.kernel_ridge import KernelRidge, compute_similarities, multiply_matrices
from minidl.layers.neighbors import report_stored_samples
from minidl.training.evaluation import evaluate_split, select_evaluation_batch_size
from minidl.training.linear_model import INTERCEPT_SCALE, Features, LinearProblem
from minidl.training.model import Model

type LossFunction = Callable[[np.ndarray], tuple[float, np.ndarray]]
"""Returns the summed loss of the outputs (N, outputs) of all samples, and its gradient."""

MIN_KERNEL_GAIN = 0.003  # relative to the out-of-fold loss; less is not worth storing samples
CHANCE_GAIN = 6  # samples' losses: the 95% quantile of chi-squared, for the kernel's two weights
LINEAR_PENALTY = 0.3
RIDGE_PENALTY = 0.1
MAX_CORRELATED_SAMPLE_COUNT = 1024
MIN_VARIANCE = 1e-9
PRECONDITIONER_RANK = 128
PRECONDITIONER_JITTER = 1e-3  # duplicate samples make its kernel matrix singular
MAX_SOLVER_STEPS = 25
SOLVER_TOLERANCE = 0.01  # of the residual's norm, relative to the targets'
NEWTON_STEPS = 6
DIFFERENCE_STEP = 0.01  # in output units, for the Hessian
MAX_STEP_HALVINGS = 10


class _Samples(NamedTuple):
    inputs: np.ndarray
    """(N, features)."""
    targets: np.ndarray
    """(N, outputs), with classes one-hot."""
    link: str | None
    folds: np.ndarray
    """(N,)."""
    member_outputs: np.ndarray
    """(members, N, outputs)."""


def fit_kernel_ridge(model: Model, data: Data) -> KernelRidge | None:
    """Return the blend that `train.kernel_ridge` asks for, or None if the trained `model` gains nothing.

    Without a validation split, as in a refit, the gain is not checked.
    """
    if not model.config.train.kernel_ridge:
        return None
    if reason := _describe_unsupported_model(model, data.train):
        report_info("kernel-ridge-skipped", f"train.kernel_ridge is ignored, since it needs {reason}.")
        return None
    kernel_ridge = _fit_on_split(model, data.train)
    if data.val is None:
        return kernel_ridge
    batch_size = select_evaluation_batch_size(model)
    losses = []
    for candidate in (kernel_ridge, None):
        model.kernel_ridge = candidate
        losses.append(evaluate_split(model, data.val, batch_size).loss)
    blended_loss, network_loss = losses
    if not blended_loss < network_loss:
        return None
    method = "linear and kernel ridge regression" if kernel_ridge.sample_count else "a linear model"
    report_info(
        "kernel-ridge-blended",
        f"Blending in {method} lowers the held-out loss from {network_loss:.4g} to {blended_loss:.4g}; "
        "train.kernel_ridge=0 turns it off.",
    )
    if kernel_ridge.sample_count:
        report_stored_samples(kernel_ridge.sample_count)
    return kernel_ridge


def _describe_unsupported_model(model: Model, split: Split) -> str:
    """Return the requirement that `model` or its training `split` does not meet, or ""."""
    nodes = [*model.graph.inputs.values(), *model.graph.outputs.values()]
    if len(nodes) > 2 or any(len(node.shape) > 1 or node.tensor_spec.vocabulary for node in nodes):
        return "one input and one output, each a vector"
    (loss,) = (objective.loss for objective in model.objectives.values())
    if not loss.takes_targets or (loss.link != "softmax" and loss.target_shape != loss.output_shape):
        return "a loss for classification or regression"
    if split.cached_features:
        return "a network without frozen first layers"
    if split.folds is None:
        return "train.folds above 1"
    return ""


def _fit_on_split(model: Model, split: Split) -> KernelRidge:
    """Return the blend over a seeded random sample of `split`, drawn by the samples' weights."""
    assert split.folds is not None
    options = model.config.train
    indices = split.sample_epoch(np.random.default_rng(options.seed))[: options.kernel_ridge]
    inputs, targets = split.get_batch(indices)
    ((name, objective),) = model.objectives.items()
    prepared_targets = objective.prepare_targets(targets.get(name), inputs, len(indices))

    def compute_loss(outputs: np.ndarray) -> tuple[float, np.ndarray]:
        outputs = np.ascontiguousarray(outputs)
        gradient = np.empty_like(outputs)
        total, weight = objective.compute_loss(outputs, prepared_targets, gradient)
        return total, weight * gradient

    (features,) = inputs.values()
    member_outputs = np.stack(list(model.run_nodes(inputs, None).values()))
    values = prepared_targets.values
    if values.ndim == 1:  # class indices
        values = values[:, None] == np.arange(member_outputs.shape[2])
    samples = _Samples(features, values, objective.loss.link, split.folds[indices], member_outputs)
    with np.errstate(over="ignore", invalid="ignore"):  # in a rejected step of the line search
        return _solve_blend(samples, compute_loss)


def _solve_blend(samples: _Samples, compute_loss: LossFunction) -> KernelRidge:
    """Return the blend with the lowest out-of-fold loss. It stores `samples` only if they lower that loss."""
    member_count, sample_count, output_count = samples.member_outputs.shape
    is_trained = (samples.folds != np.arange(member_count)[:, None])[..., None]
    center = samples.inputs.mean(0)
    scale = _compute_feature_scale(samples.inputs - center)
    points = ((samples.inputs - center) * scale).astype(np.float32)

    features = Features([points])
    linear_weights = np.zeros((member_count, output_count, features.column_count), np.float32)
    linear_outputs = LinearProblem(features, samples.targets, samples.link).minimize_loss(
        linear_weights, is_trained[..., 0], LINEAR_PENALTY, MAX_SOLVER_STEPS
    )

    memory = np.ascontiguousarray(points.T)
    kernel = compute_similarities(points, memory)
    gradients = np.stack([compute_loss(outputs)[1] for outputs in samples.member_outputs])
    kernel_targets = np.concatenate([samples.member_outputs, gradients], axis=2)
    means = kernel_targets.mean(1, keepdims=True, where=is_trained)
    coefficients = _solve_systems(kernel, (kernel_targets - means) * is_trained, is_trained)
    kernel_outputs = np.split(_apply_kernel(kernel, coefficients) + means, 2, axis=2)

    terms = np.stack([samples.member_outputs, linear_outputs.mT, *kernel_outputs])
    terms = terms[:, samples.folds, np.arange(sample_count)]
    weights, loss = _fit_blend_weights(terms, compute_loss)
    weights_without_kernel, loss_without_kernel = _fit_blend_weights(terms[:2], compute_loss)
    if loss > loss_without_kernel - (MIN_KERNEL_GAIN + CHANCE_GAIN / sample_count) * abs(loss_without_kernel):
        weights = np.pad(weights_without_kernel, (0, 2))
        memory = memory[:, :0]
        coefficients = coefficients[:, :0]

    mixing = np.kron(weights[2:, None], np.eye(output_count, dtype=np.float32))
    linear_weights *= weights[1]
    return KernelRidge(
        center,
        scale,
        memory,
        coefficients=np.ascontiguousarray((coefficients @ mixing).transpose(1, 0, 2)),
        linear_weights=np.ascontiguousarray(linear_weights[..., 1:].transpose(2, 0, 1)),
        bias=means[:, 0] @ mixing + INTERCEPT_SCALE * linear_weights[..., 0],
        network_weight=weights[:1],
    )


def _compute_feature_scale(centered: np.ndarray) -> np.ndarray:
    """Return factors (features,) for `centered` (N, features) that make the mean squared distance 1.

    Correlated features, such as the bins of one column, share the weight of one independent feature.
    """
    sample = centered[:MAX_CORRELATED_SAMPLE_COUNT]
    standardized = sample / np.sqrt(np.square(sample).sum(0) + MIN_VARIANCE)
    redundancy = np.square(multiply_matrices(standardized.T, standardized)).sum(1).clip(1)
    squared_distance = 2 * np.sum(np.square(centered).mean(0) / redundancy)
    return 1 / np.sqrt(redundancy * max(squared_distance, MIN_VARIANCE))


def _apply_kernel(kernel: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Return `kernel @ vectors` for `vectors` (members, N, columns), in one pass over `kernel` (N, N)."""
    return multiply_matrices(kernel, vectors.swapaxes(0, 1)).swapaxes(0, 1)


def _solve_systems(kernel: np.ndarray, targets: np.ndarray, is_trained: np.ndarray) -> np.ndarray:
    """Solve (kernel + penalty) x = `targets` (members, N, columns) on each member's rows `is_trained`.

    It uses conjugate gradients. The preconditioner inverts the Nyström approximation from the first samples.
    """
    rank = min(PRECONDITIONER_RANK, len(kernel))
    identity = np.eye(rank)
    cholesky = np.linalg.cholesky(kernel[:rank, :rank] + PRECONDITIONER_JITTER * identity)
    factors = (kernel[:, :rank] @ np.linalg.inv(cholesky).T) * is_trained
    shift = RIDGE_PENALTY + (1 - np.square(factors).sum(2)).mean(where=is_trained[..., 0])
    inner_inverses = np.linalg.inv(factors.mT @ factors + shift * identity)

    def compute_dots(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return (left * right).sum(1, keepdims=True) + np.finfo(np.float32).tiny

    residuals = targets.astype(np.float64)
    tolerances = SOLVER_TOLERANCE**2 * compute_dots(residuals, residuals)
    solutions = np.zeros_like(residuals)
    directions = np.zeros_like(residuals)
    previous_dots = np.ones_like(tolerances)
    for _ in range(MAX_SOLVER_STEPS):
        preconditioned = residuals - factors @ (inner_inverses @ (factors.mT @ residuals))
        dots = compute_dots(residuals, preconditioned)
        directions = preconditioned + dots / previous_dots * directions
        previous_dots = dots
        products = _apply_kernel(kernel, directions) * is_trained + RIDGE_PENALTY * directions
        step_sizes = dots / compute_dots(directions, products)
        solutions += step_sizes * directions
        residuals -= step_sizes * products
        if (compute_dots(residuals, residuals) <= tolerances).all():
            break
    return solutions.astype(np.float32)


def _fit_blend_weights(terms: np.ndarray, compute_loss: LossFunction) -> tuple[np.ndarray, float]:
    """Return the weights (T,) of `terms` (T, N, outputs) with the lowest loss, and that loss.

    The loss includes an L2 penalty, worth one sample, that pulls toward the first term alone. It keeps
    similar terms from canceling with large weights. Newton's method takes its Hessian from differences.
    """
    flat_terms = terms.reshape(len(terms), -1).astype(np.float64)
    differences = DIFFERENCE_STEP / np.sqrt(np.square(flat_terms).mean(1) + MIN_VARIANCE)

    initial_weights = np.eye(len(terms))[0]
    penalty = abs(compute_loss(terms[0])[0]) / terms.shape[1]

    def evaluate_weights(weights: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = compute_loss((weights @ flat_terms).reshape(terms.shape[1:]).astype(terms.dtype))
        change = weights - initial_weights
        return loss + penalty * change @ change, flat_terms @ gradient.ravel() + 2 * penalty * change

    weights = initial_weights
    for _ in range(NEWTON_STEPS):
        loss, gradient = evaluate_weights(weights)
        shifted_gradients = [evaluate_weights(weights + shift)[1] for shift in np.diag(differences)]
        hessian = (np.array(shifted_gradients) - gradient) / differences[:, None]
        step = np.linalg.lstsq(hessian.T, gradient)[0]
        candidates = (weights - step / 2**count for count in range(MAX_STEP_HALVINGS))
        weights = next((entry for entry in candidates if evaluate_weights(entry)[0] < loss), weights)
    return weights.astype(np.float32), evaluate_weights(weights)[0]
