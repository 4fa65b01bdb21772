"""The loss of an anchor-free detector. tasks/box_coding.py defines its outputs and its targets."""

import numpy as np
from numpy.typing import DTypeLike

from minidl.config import NonNegative
from minidl.tasks import box_coding
from minidl.tasks.box_coding import BOX_CHANNEL_COUNT
from minidl.training.losses import Loss, register_loss
from minidl.utils.shapes import Shape

_MAX_OFFSET_WEIGHT = 2.0  # that of a box half a cell wide; below it, the labels' own error dominates


@register_loss("detection")
class DetectionLoss(Loss):
    """Quality focal loss (Li et al., 2020) of each cell's classes, plus the relative L1 error of boxes."""

    link = "boxes"
    default_task = "detection"

    box_weight: NonNegative = 1.0
    """The weight of the boxes' error."""

    def setup(self, output_shape: Shape, dtype: DTypeLike) -> None:
        super().setup(output_shape, dtype)
        if len(output_shape) != 3 or output_shape[-1] <= BOX_CHANNEL_COUNT:
            raise ValueError(
                f"detection needs an output of (rows, columns, {BOX_CHANNEL_COUNT} + classes), "
                f"but the last layer gives {output_shape}"
            )
        self.target_shape = (*output_shape[:2], box_coding.TARGET_CHANNEL_COUNT)

    @property
    def distorts_probabilities(self) -> bool:
        return True

    def compute(
        self, output: np.ndarray, targets: np.ndarray, gradient: np.ndarray | None
    ) -> tuple[float, float]:
        box_total, box_gradient = self._compute_box_loss(output[..., :BOX_CHANNEL_COUNT], targets)
        class_total, class_gradient = self._compute_class_loss(output[..., BOX_CHANNEL_COUNT:], targets)
        if gradient is not None:
            gradient[...] = np.concatenate([box_gradient, class_gradient], -1) / len(output)
        return box_total + class_total, len(output)

    compute_preserving_inputs = compute

    def _compute_box_loss(self, boxes: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the summed loss and its gradient. Offsets count relative to the box's sides, as in IoU."""
        inverse_sides = np.minimum(np.exp(-targets[..., 2:4]) / box_coding.PRIOR_SIDE, _MAX_OFFSET_WEIGHT)
        weights = np.concatenate([2 * inverse_sides, np.ones_like(inverse_sides)], -1)
        weights *= self.box_weight * targets[..., [box_coding.BOX_WEIGHT_CHANNEL]]
        errors = boxes - targets[..., :BOX_CHANNEL_COUNT]
        return float((weights * np.abs(errors)).sum()), weights * np.sign(errors)

    def _compute_class_loss(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the sum of (probability - target)² times the binary cross-entropy, and its gradient."""
        classes = targets[..., [box_coding.CLASS_CHANNEL]]
        scores = (classes == np.arange(outputs.shape[-1])) * targets[..., [box_coding.SCORE_CHANNEL]]
        logits = outputs + box_coding.PRIOR_LOGIT
        softplus = np.logaddexp(0, logits)
        probabilities = np.exp(logits - softplus)
        cross_entropies = softplus - scores * logits
        errors = (probabilities - scores) * (classes != box_coding.IGNORED_CLASS)
        gradient = errors * (errors * errors + 2 * probabilities * (1 - probabilities) * cross_entropies)
        return float((errors * errors * cross_entropies).sum()), gradient
