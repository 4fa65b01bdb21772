"""The connectionist temporal classification loss (Graves et al., 2006)."""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minidl.config import NonNegativeInt
from minidl.errors import UserError
from minidl.kernels.training import compute_ctc_loss
from minidl.tasks.transcription import count_required_positions
from minidl.training.losses import IGNORE_INDEX, SequenceLoss, make_target_error, register_loss
from minidl.utils.shapes import Shape


@register_loss("ctc")
class Ctc(SequenceLoss):
    """Connectionist temporal classification of logits (length, classes), against a shorter label sequence.

    Targets are class indices, padded at the end with -1. As in PyTorch, each sample's loss is divided by its
    number of labels.
    """

    link = "softmax"
    takes_labels = True
    default_task = "transcription"

    blank: NonNegativeInt = 0
    """The class that means no label."""

    def setup(self, output_shape: Shape, dtype: DTypeLike) -> None:
        super().setup(output_shape, dtype)
        if len(output_shape) != 2 or self.class_count < 2:
            raise ValueError(
                f"ctc needs logits of shape (length, classes), but the last layer outputs {output_shape}; "
                "end with {type: fc, size: CLASSES, flatten: false} on a sequence"
            )
        if self.blank >= self.class_count:
            raise ValueError(f"blank ({self.blank}) must be less than the {self.class_count} classes")

    def prepare_targets(self, targets: ArrayLike, batch_size: int) -> np.ndarray:
        """Return `targets` (batch_size, any width) as int32. A list of unpadded sequences is accepted too."""
        if isinstance(targets, list) and all(np.ndim(labels) == 1 for labels in targets):
            width = max(map(len, targets), default=0)
            targets = [[*labels, *[IGNORE_INDEX] * (width - len(labels))] for labels in targets]
        targets = np.asarray(targets)
        if targets.ndim != 2 or len(targets) != batch_size or targets.dtype.kind not in "iuf":
            raise UserError(
                f"ctc needs class indices of shape ({batch_size}, labels), padded with -1, "
                f"not {targets.dtype} of shape {targets.shape}"
            )
        return self.validate_values(targets)

    def validate_values(self, targets: np.ndarray) -> np.ndarray:
        labels = self.validate_labels(targets, self.class_count, IGNORE_INDEX).astype(np.int32)
        if (labels == self.blank).any():
            raise make_target_error(labels, labels == self.blank, "that is the blank; pad targets with -1")
        follows_padding = (labels[:, 1:] >= 0) & (labels[:, :-1] < 0)
        if follows_padding.any():
            raise make_target_error(labels, follows_padding, "padding belongs at the end")
        return labels

    def generate_targets(self, rng: np.random.Generator, batch_size: int) -> np.ndarray:
        labels = rng.integers(self.class_count - 1, size=(batch_size, (self.output_shape[0] + 1) // 2))
        return labels + (labels >= self.blank)

    def compute(
        self,
        output: np.ndarray,
        targets: np.ndarray,
        gradient: np.ndarray | None,
        lengths: np.ndarray | None = None,
    ) -> tuple[float, float]:
        required_counts = count_required_positions(targets)
        available_counts = np.full(len(output), output.shape[1]) if lengths is None else lengths
        if (required_counts > available_counts).any():
            sample = int(np.argmax(required_counts > available_counts))
            raise UserError(
                f"sample {sample} of the batch needs {required_counts[sample]} positions, one for each label "
                f"and a blank between equal labels, but the output has {available_counts[sample]}"
            )
        labels = np.ascontiguousarray(targets[:, : max(required_counts.max(), 1)])
        return compute_ctc_loss(np.ascontiguousarray(output), labels, lengths, gradient, self.blank), len(
            output
        )

    compute_preserving_inputs = compute
