"""Learning-rate schedules. Each is a multiplier for the optimizer's `lr`."""

import math
from typing import Annotated, ClassVar

from minidl.config import Count, Fraction, Limits, NonNegative, Options, Positive, Registry


class Schedule(Options):
    """The base class of schedules. A subclass defines `compute_decay`, a pure function of the step."""

    needs_validation: ClassVar[bool] = False

    warmup: NonNegative = 0
    """The number of epochs, possibly fractional, over which the learning rate rises linearly from zero."""

    def compute_multiplier(self, step: int, steps_per_epoch: int, step_count: int) -> float:
        """Return the learning-rate multiplier for update `step` of `step_count`, counted from 0."""
        warmup_multiplier = 1.0
        if self.warmup:
            warmup_multiplier = min(1.0, (step + 1) / (self.warmup * steps_per_epoch))
        return warmup_multiplier * self.compute_decay(step, steps_per_epoch, step_count)

    def compute_decay(self, step: int, steps_per_epoch: int, step_count: int) -> float:
        """Return the multiplier before warmup, for update `step` of `step_count`."""
        raise NotImplementedError

    def adjust_lr(self, lr: float, stale_epoch_count: int) -> float:
        """Return the optimizer's `lr` for the next epochs.

        `stale_epoch_count` counts the epochs since both the best one and the last change of `lr`.
        """
        return lr


SCHEDULES: Registry[Schedule] = Registry("schedule")


def _interpolate_cosine(start: float, end: float, fraction: float) -> float:
    """Return the value at `fraction` (0 to 1) of a half cosine from `start` to `end`."""
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2


@SCHEDULES.register("constant")
class Constant(Schedule):
    """A constant learning rate."""

    def compute_decay(self, step: int, steps_per_epoch: int, step_count: int) -> float:
        return 1.0


@SCHEDULES.register("plateau")
class Plateau(Constant):
    """Multiplies the learning rate by `gamma` whenever the validation metric `train.best` stops improving."""

    needs_validation = True

    wait_epochs: Count = 3
    """The number of epochs without an improvement, which starts again after each reduction."""
    gamma: Annotated[Positive, Limits(le=1)] = 0.1
    """The decay factor."""

    def adjust_lr(self, lr: float, stale_epoch_count: int) -> float:
        return lr * self.gamma if stale_epoch_count >= self.wait_epochs else lr


@SCHEDULES.register("step")
class Step(Schedule):
    """Step decay: multiplies the learning rate by `gamma` at a fixed interval."""

    every: Count
    """The interval, in epochs."""
    gamma: Annotated[Positive, Limits(le=1)] = 0.1
    """The decay factor."""

    def compute_decay(self, step: int, steps_per_epoch: int, step_count: int) -> float:
        return self.gamma ** (step // steps_per_epoch // self.every)


@SCHEDULES.register("cosine")
class Cosine(Schedule):
    """Cosine annealing over the whole run."""

    final: Fraction = 0
    """The final learning rate, as a fraction of `lr`."""

    def compute_decay(self, step: int, steps_per_epoch: int, step_count: int) -> float:
        return _interpolate_cosine(1, self.final, step / step_count)


@SCHEDULES.register("one_cycle")
class OneCycle(Schedule):
    """The one-cycle policy: a cosine rise to `lr`, then cosine annealing. Momentum is not cycled."""

    peak: Annotated[float, Limits(gt=0, lt=1)] = 0.3
    """The fraction of the run at which the learning rate peaks."""
    start: Fraction = 0.04
    """The first step's learning rate, as a fraction of `lr`."""
    final: Fraction = 4e-6
    """The last step's learning rate, as a fraction of `lr`."""

    def compute_decay(self, step: int, steps_per_epoch: int, step_count: int) -> float:
        peak_step = max(0, self.peak * step_count - 1)
        if step < peak_step:
            return _interpolate_cosine(self.start, 1, step / peak_step)
        return _interpolate_cosine(1, self.final, (step - peak_step) / max(1, step_count - 1 - peak_step))
