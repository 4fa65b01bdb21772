"""The built-in losses that define only `forward`."""

from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minidl.config import Fraction, NonNegative
from minidl.tracing.formula import Formula
from minidl.tracing.reductions import compute_log_softmax
from minidl.tracing.shaping import take_along_axis
from minidl.tracing.ufuncs import compute_root, compute_softplus
from minidl.training.losses import Loss, make_target_error, register_loss
from minidl.utils.shapes import Shape

MAX_EXACT_LABEL = 2**24  # labels are compared as float32


@register_loss("expression")
class ExpressionLoss(Loss):
    """The mean of a formula in NumPy's syntax, from which the gradient derives."""

    formula: str
    """A function of `output` and `targets`, which have one shape, such as `log(cosh(output - targets))`."""

    def validate(self) -> None:
        self._parsed_formula = Formula(self.formula)
        self._parsed_formula.check_variables(["output", "targets"])
        if "output" not in self._parsed_formula.variable_names:
            raise ValueError("formula must use output")
        self.takes_targets = "targets" in self._parsed_formula.variable_names

    def forward(self, output: Any, targets: Any) -> Any:
        return self._parsed_formula.evaluate({"output": output, "targets": targets})


@register_loss("mean")
class MeanOutput(Loss):
    """The mean of the output itself, such as a VAE's KL term. It takes no targets."""

    takes_targets = False

    def forward(self, output: Any, targets: Any) -> Any:
        return output


@register_loss("masked_mae")
class MaskedMeanAbsoluteError(Loss):
    """The mean absolute error, in which a target of NaN is missing and counts as no error."""

    def validate_values(self, targets: np.ndarray) -> np.ndarray:
        super().validate_values(np.where(np.isnan(targets), 0, targets))
        return np.ascontiguousarray(targets, self.dtype)

    def forward(self, output: Any, targets: Any) -> Any:
        return abs(np.where(np.isnan(targets), output, targets) - output)


@register_loss("focal")
class Focal(Loss):
    """Softmax cross-entropy times (1 - p) ** `gamma`, for the true class's probability p (Lin et al., 2017).

    For a single logit, or with `multilabel`, it is the sigmoid form of torchvision's `sigmoid_focal_loss`.
    """

    gamma: NonNegative = 2.0
    """How much well-classified samples are discounted. With 0, this is cross-entropy."""
    alpha: Fraction | None = None
    """In the sigmoid form, the weight of positive targets; negative ones get 1 - alpha (default: both 1)."""
    multilabel: bool = False
    """Whether each logit has its own target from 0 to 1."""

    def setup(self, output_shape: Shape, dtype: DTypeLike) -> None:
        self.takes_labels = output_shape[-1] > 1 and not self.multilabel
        self.link = "softmax" if self.takes_labels else "sigmoid"
        if self.takes_labels and self.alpha is not None:
            raise ValueError(
                f"alpha needs a single logit or multilabel: true, not {output_shape[-1]} classes"
            )
        super().setup(output_shape, dtype)

    @property
    def distorts_probabilities(self) -> bool:
        return self.gamma > 0 or self.alpha is not None

    def validate_values(self, targets: np.ndarray) -> np.ndarray:
        is_invalid = ~((targets >= 0) & (targets <= 1))
        if not self.takes_labels and is_invalid.any():
            raise make_target_error(targets, is_invalid, "targets must be from 0 to 1")
        return super().validate_values(targets)

    def forward(self, output: Any, targets: Any) -> Any:
        if self.takes_labels:
            entropy = -take_along_axis(compute_log_softmax(output), targets[..., None], -1)
            return (-np.expm1(-entropy)) ** self.gamma * entropy
        positive_entropy = compute_softplus(-output)
        negative_entropy = compute_softplus(output)
        error = targets * np.exp(-negative_entropy) + (1 - targets) * np.exp(-positive_entropy)
        weight = 1 if self.alpha is None else self.alpha * targets + (1 - self.alpha) * (1 - targets)
        return weight * error**self.gamma * (targets * positive_entropy + (1 - targets) * negative_entropy)


@register_loss("kl_divergence")
class KlDivergence(Loss):
    """The Kullback-Leibler divergence of the softmax of the logits from the target probabilities.

    It is summed over the classes and averaged over the rest, as with PyTorch's `reduction="batchmean"`.
    """

    link = "softmax"

    def prepare_targets(self, targets: ArrayLike, batch_size: int) -> np.ndarray:
        """Class indices become one-hot rows, as held-out data often has no soft labels."""
        targets = np.asarray(targets)
        if targets.dtype.kind in "iu" and targets.ndim == len(self.output_shape):
            targets = targets[..., None] == np.arange(self.class_count)
        return super().prepare_targets(targets, batch_size)

    def validate_values(self, targets: np.ndarray) -> np.ndarray:
        return self.validate_probabilities(targets)

    def forward(self, output: Any, targets: Any) -> Any:
        return np.where(targets > 0, targets * (np.log(targets) - compute_log_softmax(output)), 0).sum(-1)


@register_loss("triplet")
class Triplet(Loss):
    """The triplet margin loss of embeddings, with triplets mined within each batch by their class labels."""

    takes_labels = True
    default_task = "embedding"

    margin: NonNegative = 1.0
    """How much farther than a positive a negative must be from the anchor, in Euclidean distance."""
    mining: Literal["all", "hard"] = "all"
    """The mean over `all` triplets, or over each anchor's farthest positive and nearest negative."""

    def setup(self, output_shape: Shape, dtype: DTypeLike) -> None:
        if len(output_shape) > 1:
            raise ValueError(f"triplet needs an embedding vector, but the last layer outputs {output_shape}")
        super().setup(output_shape, dtype)

    def validate_values(self, targets: np.ndarray) -> np.ndarray:
        return self.validate_labels(targets, MAX_EXACT_LABEL, None)

    def forward(self, output: Any, targets: Any) -> Any:
        distances = compute_root(np.square(output[:, None] - output).sum(-1))
        is_negative = targets[:, None] != targets
        is_positive = ~is_negative & ~np.eye(len(output), dtype=bool)
        # Infinite distances give the pairs that are not positive, or not negative, a loss of 0.
        positive_distances = np.where(is_positive, distances, -np.inf)
        negative_distances = np.where(is_negative, distances, np.inf)
        if self.mining == "hard":
            violations = positive_distances.max(1) - negative_distances.min(1)
            triplet_count = (is_positive.any(1) & is_negative.any(1)).sum()
        else:
            violations = positive_distances[:, :, None] - negative_distances[:, None]
            triplet_count = (is_positive.sum(1) * is_negative.sum(1)).sum()
        return (violations + self.margin).clip(min=0).sum() / triplet_count.clip(min=1)
