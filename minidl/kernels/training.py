"""Loss, optimizer and gradient clipping kernels. Each is bound to its arrays once, then called per step."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

import numpy as np

from minidl.kernels.dispatch import load_kernel_module

if TYPE_CHECKING:
    from minidl.kernels.compiled_modules import LossKernel

BoundLoss = Callable[[], tuple[float, float]]
"""Returns a total and a weight, whose ratio is the mean loss, and fills that ratio's gradient, if bound."""
LossArrays = tuple[np.ndarray, np.ndarray, np.ndarray | None]
"""The network's output, the targets (as floats, even if they are labels), and the gradient or None."""
PointwiseLossName = Literal["mse", "huber", "binary", "mae", "quantile"]
UpdateRule = Literal["sgd", "nesterov", "adam", "adamw", "rmsprop"]

CLIP_NORM_EPS = 1e-6  # as in torch.nn.utils.clip_grad_norm_


def _wrap_loss_kernel(kernel: LossKernel) -> BoundLoss:
    """Return a function that launches `kernel`, after the kernel that sums its label weights."""

    def compute_loss() -> tuple[float, float]:
        if kernel.weight_kernel:
            kernel.weight_kernel.launch()
        kernel.launch()
        return kernel.total, kernel.get_weight()

    return compute_loss


def bind_cross_entropy(arrays: LossArrays, class_weights: np.ndarray | None, smoothing: float) -> BoundLoss:
    """Bind the softmax cross-entropy of logits (..., classes), with label `smoothing`."""
    logits = arrays[0]
    module = load_kernel_module("training", logits.dtype)
    return _wrap_loss_kernel(module.CrossEntropy(*arrays, logits.shape[-1], class_weights, smoothing))


def bind_dice_loss(arrays: LossArrays, include_background: bool, smooth: float) -> BoundLoss:
    """Bind the soft Dice loss of logits (N, ..., classes). `smooth` is added to both sides of the ratio."""
    logits = arrays[0]
    module = load_kernel_module("training", logits.dtype)
    return _wrap_loss_kernel(module.Dice(*arrays, logits.shape[-1], include_background, smooth))


def bind_pointwise_loss(arrays: LossArrays, name: PointwiseLossName, parameter: float = 0) -> BoundLoss:
    """Bind an elementwise loss. `parameter` is Huber's delta, the weight of positives, or the quantile."""
    module = load_kernel_module("training", arrays[0].dtype)
    return _wrap_loss_kernel(module.PointwiseLoss(*arrays, name, parameter))


def compute_ctc_loss(
    logits: np.ndarray,
    labels: np.ndarray,
    lengths: np.ndarray | None,
    gradient: np.ndarray | None,
    blank: int,
) -> float:
    """Return the sum over the samples of -log p(labels) / their count, and fill the gradient of the mean.

    `logits` is (N, length, classes), with `lengths` (N,) valid positions. `labels` (N, width) is padded
    with -1. Both are int32.
    """
    kernel = load_kernel_module("training", logits.dtype).Ctc(logits, labels, lengths, gradient, blank)
    kernel.launch()
    return kernel.total


def bind_optimizer_step(
    rule: UpdateRule,
    values: np.ndarray,
    grads: np.ndarray,
    first_moments: np.ndarray | None,
    second_moments: np.ndarray | None,
    weight_decay: float,
    betas: tuple[float, float],
    eps: float,
) -> Callable[[float, int], None]:
    """Return a function of the learning rate and the step count that updates the flat `values` in place.

    `betas` are the decay rates of the two moments. A moment that `rule` does not use is None.
    """
    module = load_kernel_module("training", values.dtype)
    return module.OptimizerStep(rule, values, grads, first_moments, second_moments, weight_decay, *betas, eps)


def bind_gradient_clipping(grads: np.ndarray, max_value: float, max_norm: float) -> Callable[[], None]:
    """Return a function that clamps `grads` to +-`max_value`, then limits their L2 norm to `max_norm`."""
    clamp_and_scale = load_kernel_module("training", grads.dtype).GradientClamp(grads, max_value)

    def clip_gradients() -> None:
        norm = clamp_and_scale(1).total ** 0.5
        if norm > max_norm:
            clamp_and_scale(max_norm / (norm + CLIP_NORM_EPS))

    return clip_gradients
