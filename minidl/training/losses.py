"""The `Loss` base class and the built-in losses. Each is a mean over the batch and any spatial positions."""

from typing import Annotated, Any, ClassVar, Literal, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minidl.config import Fraction, Limits, NonNegative, Options, Positive, Registry, Section
from minidl.errors import UserError
from minidl.kernels import training as kernels
from minidl.kernels.training import BoundLoss, LossArrays
from minidl.tasks.targets import is_distribution
from minidl.utils.shapes import Shape

IGNORE_INDEX = -1  # the label of a pixel or token that contributes no loss
MAX_LOG_RATE = 30  # the Poisson loss clips its output here, so that exp() cannot overflow
LOG_EPSILON = 1e-30  # makes 0 * log(0) equal 0


class Loss(Options):
    """The base class of losses. A subclass implements `forward`, which is traced, or else `compute`."""

    type: ClassVar[str] = "loss"
    # The activation that prediction applies to the output: "softmax", "sigmoid", "exp" or None.
    link = cast("str | None", None)
    # True if targets are class indices, which lack the output's last axis. Otherwise they have its shape.
    takes_labels = False
    # False if the output alone determines the loss. It is then given zeros as targets.
    takes_targets = True
    # The type of the output's task where the config names none. By default, it follows from `link`.
    default_task = cast("str | None", None)
    _traced: Any = None

    def setup(self, output_shape: Shape, dtype: DTypeLike) -> None:
        """Receive the shape of one sample's output. Raise ValueError if the loss cannot apply to it."""
        self._traced = None
        self.output_shape = tuple(output_shape)
        self.dtype = np.dtype(dtype)
        self.target_shape = self.output_shape[:-1] if self.takes_labels else self.output_shape
        self.class_count = self.output_shape[-1]
        self.is_dense = len(self.output_shape) > 1  # there is a target for each pixel or token

    def set_class_counts(self, counts: list[int]) -> None:
        """Receive the number of training samples in each class. Called after `setup`, if classes exist."""

    def get_class_weights(self) -> list[float] | None:
        """Return the factor by which the loss multiplies each class's odds, or None if all are equal."""
        return None

    @property
    def distorts_probabilities(self) -> bool:
        """Whether the loss is minimized by something other than the true class probabilities."""
        return self.get_class_weights() is not None

    def prepare_targets(self, targets: ArrayLike, batch_size: int) -> np.ndarray:
        """Return validated, contiguous `targets` of shape (batch_size, *target_shape).

        A last axis of size 1 is added or removed as needed, but nothing is broadcast.
        """
        targets = np.asarray(targets)
        shape = (batch_size, *self.target_shape)
        if targets.shape != shape:
            if (*targets.shape, 1) != shape and targets.shape != (*shape, 1):
                noun = "class indices" if self.takes_labels else "targets"
                raise UserError(f"{self.type} needs {noun} of shape {shape}, not {targets.shape}")
            targets = targets.reshape(shape)
        if targets.dtype.kind not in "biuf":
            raise UserError(f"{self.type} needs numbers as targets, not {targets.dtype}")
        return self.validate_values(targets)

    def validate_values(self, targets: np.ndarray) -> np.ndarray:
        """Return `targets` (N, *target_shape) as `compute` takes them, or raise UserError for a bad value."""
        if self.takes_labels:
            return self.validate_labels(targets, self.class_count, None)
        values = np.ascontiguousarray(targets, self.dtype)
        is_finite = np.isfinite(values)
        if not is_finite.all():
            raise make_target_error(targets, ~is_finite, "targets must be finite")
        return values

    def validate_labels(self, labels: np.ndarray, class_count: int, ignore_label: int | None) -> np.ndarray:
        """Return integer `labels`, with IGNORE_INDEX for `ignore_label`. Dense labels may hold it already."""
        if ignore_label is None and labels.dtype.kind in "iu":
            # argmin and argmax cost a fifth of min and max, which is measurable in a small network's step.
            lowest = labels.item(labels.argmin())
            highest = labels.item(labels.argmax())
            if lowest >= 0 and highest < class_count:
                return np.ascontiguousarray(labels)
        is_ignored = (labels == ignore_label) | ((labels == IGNORE_INDEX) & self.is_dense)
        is_valid = is_ignored | ((labels >= 0) & (labels < class_count) & (labels == np.floor(labels)))
        if not is_valid.all():
            raise make_target_error(labels, ~is_valid, f"labels must be integers from 0 to {class_count - 1}")
        return np.ascontiguousarray(np.where(is_ignored, IGNORE_INDEX, labels.astype(np.int64)))

    def validate_probabilities(self, targets: np.ndarray) -> np.ndarray:
        """Return `targets` (N, ..., classes), or raise UserError unless each row is a distribution."""
        is_invalid = ~is_distribution(targets)
        if is_invalid.any():
            raise make_target_error(targets, is_invalid, "targets must be probabilities that sum to 1")
        return np.ascontiguousarray(targets, self.dtype)

    def generate_targets(self, rng: np.random.Generator, batch_size: int) -> np.ndarray:
        """Return random valid targets for a batch, for gradient checks and timing."""
        class_count = max(self.class_count, 2) if self.takes_labels else 2
        return rng.integers(class_count, size=(batch_size, *self.target_shape))

    def forward(self, output: Any, targets: Any) -> Any:
        """Return the loss of each element or each sample of `output` (N, *output_shape), in NumPy."""
        raise NotImplementedError(f"the loss {self.type!r} defines neither forward nor compute")

    def check_forward(self) -> None:
        """Raise ValueError if the set-up loss relies on a `forward` that cannot be traced."""
        if type(self).compute is Loss.compute and type(self).forward is not Loss.forward:
            _trace_loss(self)

    def compute(
        self, output: np.ndarray, targets: np.ndarray, gradient: np.ndarray | None
    ) -> tuple[float, float]:
        """Return (total, weight), whose ratio is the loss of `output` (N, *output_shape) given `targets`.

        Unless it is None, fill `gradient` (N, *output_shape) with the gradient of that ratio.
        """
        if self._traced is None:
            self._traced = _trace_loss(self)
        return self._traced.compute(output, targets, gradient)

    def compute_preserving_inputs(
        self, output: np.ndarray, targets: np.ndarray, gradient: np.ndarray | None
    ) -> tuple[float, float]:
        """Call `compute` on copies, since a plugin may modify arrays that the network and the metrics need.

        A loss that modifies neither sets this method to its `compute`.
        """
        if type(self).compute is Loss.compute:
            return self.compute(output, targets, gradient)
        return self.compute(output.copy(), targets.copy(), gradient)


def _trace_loss(loss: Loss) -> Any:
    from minidl.training.loss_tracing import TracedLoss

    return TracedLoss(loss)


def make_target_error(targets: np.ndarray, is_invalid: np.ndarray, requirement: str) -> UserError:
    """Return an error that names the first of `targets` where the mask `is_invalid` is true."""
    index = tuple(np.argwhere(is_invalid)[0])
    return UserError(f"sample {index[0]} of the batch has the target {targets[index]}, but {requirement}")


_TRACED_LOSS_TYPES = ("expression", "focal", "kl_divergence", "masked_mae", "mean", "triplet")
_LOSS_MODULES = dict.fromkeys(_TRACED_LOSS_TYPES, "minidl.training.traced_losses") | {
    "ctc": "minidl.training.ctc",
    "detection": "minidl.training.detection_loss",
}
LOSSES: Registry[Loss] = Registry("loss", _LOSS_MODULES, replaceable=_LOSS_MODULES)
register_loss = LOSSES.register


class SequenceLoss(Loss):
    """A loss on a whole output sequence, whose targets are not aligned with its positions."""

    def compute(
        self,
        output: np.ndarray,
        targets: np.ndarray,
        gradient: np.ndarray | None,
        lengths: np.ndarray | None = None,
    ) -> tuple[float, float]:
        """As `Loss.compute`. `lengths`, int32 (N,), has the valid positions of a padded `output`."""
        raise NotImplementedError


class KernelLoss(Loss):
    """A loss that is one native kernel, which stays bound for as long as the network's buffers do."""

    _output: np.ndarray | None = None
    _gradient: np.ndarray | None = None

    def bind_kernel(self, arrays: LossArrays) -> BoundLoss:
        """Return the kernel, bound to (output, targets, gradient)."""
        raise NotImplementedError

    def compute(
        self, output: np.ndarray, targets: np.ndarray, gradient: np.ndarray | None
    ) -> tuple[float, float]:
        if output is not self._output or gradient is not self._gradient:
            self._output = None  # so that a failed binding is not reused
            self._targets = np.empty(targets.shape, self.dtype)
            self._kernel = self.bind_kernel((output, self._targets, gradient))
            self._output = output
            self._gradient = gradient
        self._targets[...] = targets
        return self._kernel()

    compute_preserving_inputs = compute


@register_loss("cross_entropy")
class CrossEntropy(KernelLoss):
    """Softmax cross-entropy of logits, against a class index or probabilities for each sample or pixel."""

    link = "softmax"
    takes_labels = True

    class_weights: list[NonNegative] | Literal["balanced"] | None = None
    """A weight for each class, or `balanced` for its inverse frequency. The mean is weighted too."""
    balance: Fraction = 1.0
    """The exponent of balanced weights; below 1, rare classes are favored less."""
    label_smoothing: Fraction = 0.0
    """The fraction of each label's probability that is spread uniformly over all classes."""
    ignore_label: int | None = None
    """A label that contributes no loss. In masks, -1 is always ignored."""

    def validate(self) -> None:
        if self.class_weights is not None and not any(self.class_weights):
            raise ValueError("class_weights needs a weight above 0")

    def setup(self, output_shape: Shape, dtype: DTypeLike) -> None:
        super().setup(output_shape, dtype)
        if self.class_count < 2:
            raise ValueError(
                "cross_entropy needs a logit for each of two or more classes, but the last layer has size 1; "
                "for a single output, use binary_cross_entropy or mse"
            )
        self._weights = self.class_weights if isinstance(self.class_weights, list) else None
        if self._weights is not None and len(self._weights) != self.class_count:
            raise ValueError(f"there are {len(self._weights)} class_weights for {self.class_count} classes")

    def set_class_counts(self, counts: list[int]) -> None:
        if self.class_weights == "balanced":
            self._weights = ((np.mean(counts) / np.maximum(counts, 1)) ** self.balance).tolist()

    def get_class_weights(self) -> list[float] | None:
        return self._weights

    @property
    def distorts_probabilities(self) -> bool:
        return bool(self._weights or self.label_smoothing)

    def prepare_targets(self, targets: ArrayLike, batch_size: int) -> np.ndarray:
        targets = np.asarray(targets)
        if (
            targets.shape[1:] == self.output_shape
            and len(targets) == batch_size
            and targets.dtype.kind in "biuf"
        ):
            return self.validate_probabilities(targets)
        return super().prepare_targets(targets, batch_size)

    def validate_values(self, targets: np.ndarray) -> np.ndarray:
        return self.validate_labels(targets, self.class_count, self.ignore_label)

    def compute(
        self, output: np.ndarray, targets: np.ndarray, gradient: np.ndarray | None
    ) -> tuple[float, float]:
        if targets.ndim < output.ndim:
            return super().compute(output, targets, gradient)
        # Soft labels. As in PyTorch, the mean is over the rows, whatever the class weights.
        targets = targets * (1 - self.label_smoothing) + self.label_smoothing / self.class_count
        if self._weights is not None:
            targets *= np.array(self._weights, self.dtype)
        shifted = output - output.max(-1, keepdims=True)
        exponentials = np.exp(shifted)
        normalizers = exponentials.sum(-1, keepdims=True)
        if gradient is not None:
            differences = exponentials * (targets.sum(-1, keepdims=True) / normalizers) - targets
            np.divide(differences, normalizers.size, out=gradient)
        return float(np.sum(targets * (np.log(normalizers) - shifted), dtype=np.float64)), normalizers.size

    compute_preserving_inputs = compute

    def bind_kernel(self, arrays: LossArrays) -> BoundLoss:
        weights = None if self._weights is None else np.array(self._weights, self.dtype)
        return kernels.bind_cross_entropy(arrays, weights, self.label_smoothing)


@register_loss("dice")
class Dice(KernelLoss):
    """One minus the soft Dice coefficient of each mask, averaged over classes. It takes logits."""

    takes_labels = True

    background: bool = False
    """Include class 0 in the average."""
    smooth: Positive = 1.0
    """Added to the numerator and the denominator, so that a correctly absent class scores 1."""
    ignore_label: int | None = None
    """A label that contributes no loss. -1 is always ignored."""

    def setup(self, output_shape: Shape, dtype: DTypeLike) -> None:
        super().setup(output_shape, dtype)
        if not self.is_dense:
            raise ValueError(
                f"dice needs logits for each pixel, but the last layer outputs a vector of {self.class_count}"
            )
        self.link = "softmax" if self.class_count > 1 else "sigmoid"

    def validate_values(self, targets: np.ndarray) -> np.ndarray:
        return self.validate_labels(targets, max(self.class_count, 2), self.ignore_label)

    def bind_kernel(self, arrays: LossArrays) -> BoundLoss:
        return kernels.bind_dice_loss(arrays, self.background, self.smooth)


@register_loss("binary_cross_entropy")
class BinaryCrossEntropy(KernelLoss):
    """Sigmoid cross-entropy of each logit, against a target from 0 to 1. In masks, -1 is ignored."""

    link = "sigmoid"

    positive_weight: Positive = 1.0
    """The weight of a positive target relative to a negative one."""

    def get_class_weights(self) -> list[float] | None:
        return None if self.positive_weight == 1 else [1, self.positive_weight]

    def validate_values(self, targets: np.ndarray) -> np.ndarray:
        is_valid = ((targets >= 0) & (targets <= 1)) | ((targets == IGNORE_INDEX) & self.is_dense)
        if not is_valid.all():
            raise make_target_error(targets, ~is_valid, "targets must be from 0 to 1")
        return np.ascontiguousarray(targets, self.dtype)

    def bind_kernel(self, arrays: LossArrays) -> BoundLoss:
        return kernels.bind_pointwise_loss(arrays, "binary", self.positive_weight)


@register_loss("mse")
class MeanSquaredError(KernelLoss):
    """The mean squared error."""

    def bind_kernel(self, arrays: LossArrays) -> BoundLoss:
        return kernels.bind_pointwise_loss(arrays, "mse")


@register_loss("poisson")
class Poisson(Loss):
    """The Poisson deviance, for non-negative targets. The output is the logarithm of their mean."""

    link = "exp"

    def validate_values(self, targets: np.ndarray) -> np.ndarray:
        if (targets < 0).any():
            raise make_target_error(targets, targets < 0, "the poisson loss needs non-negative targets")
        return super().validate_values(targets)

    def forward(self, output: Any, targets: Any) -> Any:
        log_rates = output.clip(max=MAX_LOG_RATE)
        rates = np.exp(log_rates) * (1 + (output - log_rates))  # above the limit, the tangent line
        return 2 * (targets * (np.log(targets + LOG_EPSILON) - output) + rates - targets)


@register_loss("negative_binomial")
class NegativeBinomial(Poisson):
    """The negative binomial deviance with dispersion 1: like Poisson's for small means, else relative."""

    max_residual: Positive | None = None
    """Bounds (target - mean) / (1 + mean) in the gradient. It stabilizes training, but lowers the mean."""

    def compute(
        self, output: np.ndarray, targets: np.ndarray, gradient: np.ndarray | None
    ) -> tuple[float, float]:
        log_means = output.clip(max=MAX_LOG_RATE)
        linear_total = 0.0
        if self.max_residual is not None:  # below `min_means`, the loss continues as a straight line
            min_means = np.maximum((targets - self.max_residual) / (1 + self.max_residual), LOG_EPSILON)
            shortfalls = np.where(targets > self.max_residual, np.log(min_means) - log_means, 0).clip(min=0)
            log_means = log_means + shortfalls
            linear_total = self.max_residual * float(shortfalls.sum())
        means = np.exp(log_means)
        if gradient is not None:
            np.multiply((means - targets) / (1 + means), 2 / output.size, out=gradient)
        half_deviances = targets * (np.log(targets + LOG_EPSILON) - log_means)
        half_deviances -= (1 + targets) * (np.log1p(targets) - np.log1p(means))
        return 2 * (float(half_deviances.sum()) + linear_total), output.size

    compute_preserving_inputs = compute


@register_loss("huber")
class Huber(KernelLoss):
    """Half the squared error up to `delta`, and linear beyond it, which limits the influence of outliers."""

    delta: Positive = 1.0
    """The error at which the loss changes from quadratic to linear."""

    def bind_kernel(self, arrays: LossArrays) -> BoundLoss:
        return kernels.bind_pointwise_loss(arrays, "huber", self.delta)


@register_loss("quantile")
class Quantile(KernelLoss):
    """The pinball loss, which is minimized by the `level` quantile of the targets."""

    level: Annotated[float, Limits(gt=0, lt=1)] = 0.5
    """The quantile to learn; 0.9 is a value that nine targets in ten fall below."""

    def bind_kernel(self, arrays: LossArrays) -> BoundLoss:
        return kernels.bind_pointwise_loss(arrays, "quantile", self.level)


@register_loss("mae")
class MeanAbsoluteError(KernelLoss):
    """The mean absolute error, which is minimized by the median."""

    def bind_kernel(self, arrays: LossArrays) -> BoundLoss:
        return kernels.bind_pointwise_loss(arrays, "mae")


@register_loss("sum")
class WeightedSum(Loss):
    """A weighted sum of several losses on the same output and targets."""

    losses: Annotated[list[Section], Limits(min_length=1)]
    """Each is a type, or a mapping with `type` and options."""
    weights: list[Positive] | None = None
    """A coefficient for each loss (default: 1)."""

    def validate(self) -> None:
        self.terms = [LOSSES.create(section) for section in self.losses]
        if self.weights is not None and len(self.weights) != len(self.terms):
            raise ValueError(f"there are {len(self.weights)} weights for {len(self.terms)} losses")

    def setup(self, output_shape: Shape, dtype: DTypeLike) -> None:
        for term in self.terms:
            term.setup(output_shape, dtype)
        if len({term.link for term in self.terms}) > 1:
            links = ", ".join(f"{term.type} with {term.link or 'none'}" for term in self.terms)
            raise ValueError(f"the losses of a sum must apply the same output activation, not {links}")
        self.link = self.terms[0].link
        self.takes_labels = all(term.takes_labels for term in self.terms)
        self.takes_targets = any(term.takes_targets for term in self.terms)
        super().setup(output_shape, dtype)
        self._term_gradient = np.empty(0)

    def check_forward(self) -> None:
        for term in self.terms:
            term.check_forward()

    def set_class_counts(self, counts: list[int]) -> None:
        for term in self.terms:
            term.set_class_counts(counts)

    def validate_values(self, targets: np.ndarray) -> np.ndarray:
        for term in self.terms:
            Loss.prepare_targets(term, targets, len(targets))  # a sum takes no soft labels
        return np.ascontiguousarray(targets)

    def compute(
        self, output: np.ndarray, targets: np.ndarray, gradient: np.ndarray | None
    ) -> tuple[float, float]:
        term_gradient = None
        if gradient is not None:
            gradient.fill(0)
            if self._term_gradient.shape != gradient.shape:
                self._term_gradient = np.empty_like(gradient)
            term_gradient = self._term_gradient
        mean = 0.0
        for term, coefficient in zip(self.terms, self.weights or [1.0] * len(self.terms), strict=True):
            target_shape = output.shape[:-1] if term.takes_labels else output.shape
            term_targets = term.validate_values(targets.reshape(target_shape))
            total, weight = term.compute_preserving_inputs(output, term_targets, term_gradient)
            mean += coefficient * total / (weight or 1)
            if gradient is not None:
                gradient += np.multiply(self._term_gradient, coefficient, out=term_gradient)
        return mean * len(output), len(output)

    compute_preserving_inputs = compute
