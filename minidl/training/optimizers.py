"""The `Optimizer` base class and the built-in optimizers. Formulas and defaults are PyTorch's."""

import contextlib
import functools
import math
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Annotated, ClassVar, NamedTuple, cast

import numpy as np

from minidl import kernels
from minidl.config import Fraction, Limits, NonNegative, Options, Positive, Registry
from minidl.kernels import training as training_kernels
from minidl.kernels.training import UpdateRule
from minidl.utils.shapes import Arrays

DecayRate = Annotated[float, Limits(ge=0, lt=1)]
type Segment = tuple[int, int, float]
"""A range of the flat parameter array: start, stop, and a multiplier for the learning rate."""
type UpdateFunction = Callable[[float, int], None]
"""Updates one segment, given the learning rate and the step number."""

AVERAGE_SLOT = "average"
AVERAGING_INTERVAL = 8  # steps; consecutive weights differ too little to be worth a pass each
MIN_UNMERGED_SIZE = 1 << 14  # values in a parameter that is updated by a kernel call of its own
L1_INTERVAL = 8  # steps; applying the penalty at every step would cost as much as the update

OPTIMIZERS: Registry[Optimizer] = Registry("optimizer", builtin={"muon": "minidl.training.muon"})
register_optimizer = OPTIMIZERS.register


class Optimizer(Options):
    """The base class of optimizers. A subclass names its `slots` and defines `apply`.

    The base class provides gradient clipping, per-layer learning rates, L1 penalties and weight averaging.
    """

    type: ClassVar[str] = "optimizer"
    # The names of the state arrays, each shaped like the weights. They start at 0, and checkpoints hold them.
    slots = cast("tuple[str, ...]", ())
    # Whether `bind_update` receives each hidden layer's weights separately, as an (inputs, outputs) matrix.
    updates_matrices: ClassVar[bool] = False

    lr: NonNegative = 1e-3
    """The learning rate; with a schedule, its peak."""
    clip_norm: Positive | None = None
    """Rescale the gradient whenever its global L2 norm exceeds this."""
    clip_value: Positive | None = None
    """Clamp each element of the gradient to this magnitude, before any `clip_norm`."""
    average: Fraction = 0.0
    """Validate and save the weights' exponential moving average (EMA), over this fraction of the steps."""

    def setup(
        self,
        values: np.ndarray,
        grads: np.ndarray,
        segments: Sequence[Segment],
        matrix_shapes: Mapping[int, tuple[int, int]] | None = None,
        l1_penalties: Sequence[tuple[slice, float]] = (),
    ) -> None:
        """Bind the optimizer to the flat arrays `values` and `grads` of all trainable parameters.

        `segments` has one range for each parameter. `matrix_shapes` maps the start of each hidden layer's
        weight matrix to its shape. `l1_penalties` has ranges of `values` with their L1 coefficients.
        """
        slot_names = (*self.slots, AVERAGE_SLOT) if self.average else self.slots
        self.state = {name: kernels.allocate_aligned(values.shape, values.dtype) for name in slot_names}
        for array in self.state.values():
            array.fill(0)
        self._values = values
        self._l1_penalties = [(values[indices], coefficient) for indices, coefficient in l1_penalties]

        if matrix_shapes is None or not self.updates_matrices:
            matrix_shapes = {}
        matrix_segments = [segment for segment in segments if segment[0] in matrix_shapes]
        flat_segments = _merge_segments(segment for segment in segments if segment[0] not in matrix_shapes)
        self._updates = []
        for start, stop, lr_scale in matrix_segments + flat_segments:
            shape = matrix_shapes.get(start, (stop - start,))
            indices = slice(start, start + math.prod(shape))
            state = {name: self.state[name][indices].reshape(shape) for name in self.slots}
            update = self.bind_update(values[indices].reshape(shape), grads[indices].reshape(shape), state)
            self._updates.append((update, lr_scale))

        self._clip_gradients = None
        if grads.size and (self.clip_value or self.clip_norm):
            self._clip_gradients = training_kernels.bind_gradient_clipping(
                grads, self.clip_value or math.inf, self.clip_norm or math.inf
            )

    def update_weights(self, step: int, lr: float) -> None:
        """Perform update number `step`, counted from 1, with the learning rate `lr`."""
        if step % L1_INTERVAL == 0:
            for values, coefficient in self._l1_penalties:
                threshold = L1_INTERVAL * coefficient * lr
                values -= values.clip(-threshold, threshold)  # soft thresholding, the proximal step of L1
        if self._clip_gradients is not None:
            self._clip_gradients()
        for update, lr_scale in self._updates:
            update(lr * lr_scale, step)
        if self.average:
            self._update_average(step)

    def _update_average(self, step: int) -> None:
        window = self.average * step
        if step % AVERAGING_INTERVAL == 0 or window < AVERAGING_INTERVAL:
            average = self.state[AVERAGE_SLOT]
            average += min(1, AVERAGING_INTERVAL / window) * (self._values - average)

    @contextlib.contextmanager
    def use_averaged_weights(self) -> Generator[None]:
        """Inside the block, the weights hold their moving average, if `average` is set."""
        if not self.average:
            yield
            return
        latest_values = self._values.copy()
        self._values[:] = self.state[AVERAGE_SLOT]
        try:
            yield
        finally:
            self._values[:] = latest_values

    def bind_update(self, values: np.ndarray, grads: np.ndarray, state: Arrays) -> UpdateFunction:
        """Return the function that updates one segment, given views of its arrays."""
        return functools.partial(self.apply, values, grads, state)

    def apply(self, values: np.ndarray, grads: np.ndarray, state: Arrays, lr: float, step: int) -> None:
        """Update `values` and the arrays of `state` in place. All arrays are flat and equally long."""
        raise NotImplementedError(f"the optimizer {self.type!r} defines no apply()")


def _merge_segments(segments: Iterable[Segment]) -> list[Segment]:
    """Merge each small segment into the previous one if their learning rates are equal, to save calls.

    A large one starts a new call, so that each thread updates the range whose gradient it has computed.
    """
    merged: list[Segment] = []
    for start, stop, lr_scale in segments:
        if merged and merged[-1][1:] == (start, lr_scale) and stop - start < MIN_UNMERGED_SIZE:
            start = merged.pop()[0]
        merged.append((start, stop, lr_scale))
    return merged


class KernelSettings(NamedTuple):
    """The arguments that select and configure the native update kernel."""

    rule: UpdateRule
    momentum_decay: float
    squares_decay: float = 0
    eps: float = 0


class KernelOptimizer(Optimizer):
    """An optimizer whose update is the native kernel, with the slots "momentum" and "squares"."""

    weight_decay: NonNegative = 0.0
    """The L2 penalty: this multiple of each weight is added to its gradient."""

    def get_kernel_settings(self) -> KernelSettings:
        raise NotImplementedError

    def bind_update(self, values: np.ndarray, grads: np.ndarray, state: Arrays) -> UpdateFunction:
        settings = self.get_kernel_settings()
        return training_kernels.bind_optimizer_step(
            settings.rule,
            values,
            grads,
            state.get("momentum"),
            state.get("squares"),
            self.weight_decay,
            (settings.momentum_decay, settings.squares_decay),
            settings.eps,
        )


@register_optimizer("sgd")
class SGD(KernelOptimizer):
    """Stochastic gradient descent."""

    momentum: DecayRate = 0.0
    """The momentum factor."""
    nesterov: bool = False
    """Use Nesterov momentum."""

    def validate(self) -> None:
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs a momentum above 0")
        self.slots = ("momentum",) if self.momentum else ()

    def get_kernel_settings(self) -> KernelSettings:
        return KernelSettings("nesterov" if self.nesterov else "sgd", self.momentum)


@register_optimizer("adam")
class Adam(KernelOptimizer):
    """Adam (Kingma and Ba, 2015)."""

    slots = ("momentum", "squares")

    betas: tuple[DecayRate, DecayRate] = (0.9, 0.999)
    """The decay rates of the moving averages of the gradient and of its square."""
    eps: Positive = 1e-8
    """Added to the denominator for numerical stability."""

    def get_kernel_settings(self) -> KernelSettings:
        return KernelSettings("adam", *self.betas, self.eps)


@register_optimizer("adamw")
class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019)."""

    weight_decay: NonNegative = 0.01
    """Each step multiplies the weights by 1 - lr * weight_decay."""

    def get_kernel_settings(self) -> KernelSettings:
        return KernelSettings("adamw", *self.betas, self.eps)


@register_optimizer("rmsprop")
class RMSprop(KernelOptimizer):
    """RMSprop: divides each gradient by the root of a moving average of its square."""

    lr: NonNegative = 1e-2
    alpha: DecayRate = 0.99
    """The decay rate of that moving average."""
    eps: Positive = 1e-8
    """Added to the denominator for numerical stability."""
    momentum: DecayRate = 0.0
    """The momentum factor."""

    def validate(self) -> None:
        self.slots = ("momentum", "squares") if self.momentum else ("squares",)

    def get_kernel_settings(self) -> KernelSettings:
        return KernelSettings("rmsprop", self.momentum, self.alpha, self.eps)
