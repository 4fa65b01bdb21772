"""Prologues and epilogues: per-channel operations that a kernel applies as it reads its input and writes its
output. Each saves a pass over memory.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from minidl.kernels.dispatch import load_kernel_module
from minidl.kernels.memory import allocate_array

RELU_UNBOUNDED = math.inf
"""The upper bound of the standard ReLU."""


def create_placeholder(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return a read-only placeholder array that has a shape and a dtype but takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


@dataclass(eq=False)
class Prologue:
    """A lazily evaluated input: `values * scale + shift`, then either a ReLU or a scaled addend.

    Arrays are channels-last, (..., C). The scales and the shift are (C,). None omits a step.
    """

    values: np.ndarray
    scale: np.ndarray | None = None
    shift: np.ndarray | None = None
    relu_max: float = 0
    """The ReLU's upper bound: infinity for the standard ReLU, 6 for ReLU6, and 0 for no ReLU."""
    addend: np.ndarray | None = None
    """An array of the shape of `values`, which is scaled by the next field and added."""
    addend_scale: np.ndarray | None = None
    segments: tuple[Prologue, ...] = ()
    """If not empty, this is their concatenation along the channels, and `values` gives only the shape."""
    _cached_array: np.ndarray | None = field(default=None, init=False)

    @classmethod
    def concatenate(cls, prologues: Sequence[Prologue]) -> Prologue:
        """Return the lazy concatenation of `prologues` along the channels."""
        segments = []
        for prologue in prologues:
            for segment in prologue.segments or [prologue]:
                segments.append(segment.copy_without_cache())
        first_values = segments[0].values
        channels = sum(segment.values.shape[-1] for segment in segments)
        return cls(
            create_placeholder((*first_values.shape[:-1], channels), first_values.dtype),
            segments=tuple(segments),
        )

    @property
    def is_identity(self) -> bool:
        """Whether there is nothing to compute, so that `values` can be read directly."""
        has_operands = self.scale is not None or self.shift is not None or self.addend is not None
        return not (has_operands or self.relu_max or self.segments)

    def materialize(self) -> np.ndarray:
        """Return the evaluated values, which are computed once and cached."""
        if self.is_identity:
            return self.values
        if self._cached_array is None:
            self._cached_array = allocate_array(self.values.shape, self.values.dtype)
            copy_fused(self, Epilogue(self._cached_array))
        return self._cached_array

    def copy_without_cache(self) -> Prologue:
        """Return a copy that does not keep the cached evaluated array alive."""
        return replace(self)


class ActivationSpec(NamedTuple):
    """An activation that an epilogue can apply, other than ReLU and ReLU6."""

    name: Literal["leaky_relu", "sigmoid", "tanh", "gelu", "silu"]
    negative_slope: float = 0.0


@dataclass(eq=False)
class Epilogue:
    """Post-ops on a kernel's raw output: scale, shift, addend, then one activation or activation gradient.

    Arrays are channels-last, (..., C), or per-channel, (C,). None omits a step. An epilogue never has both
    `shift` and `sums`.
    """

    values: np.ndarray | None
    """Receives the result. None if only `sums` is needed."""
    scale: np.ndarray | None = None
    shift: np.ndarray | None = None
    addend: np.ndarray | None = None
    """Of the output's shape: a residual, or another consumer's contribution to a gradient."""
    relu_max: float = 0
    """Forward: the ReLU's upper bound, as in Prologue."""
    activation: ActivationSpec | None = None
    """Forward: any other activation."""
    derivatives: np.ndarray | None = None
    """Forward: receives that activation's derivative at each value."""
    relu_input: Prologue | None = None
    """Backward: the result is zeroed wherever the ReLU of this prologue has derivative 0."""
    multiplier: np.ndarray | None = None
    """Backward: the result is multiplied by these stored derivatives."""
    sums: np.ndarray | None = None
    """float64 (2, C): receives the per-channel sum of the result, and its sum of squares."""
    norm_input: np.ndarray | None = None
    """A batch norm's input x. If given, the second row of `sums` is the sum of result * (x - mean)."""
    norm_mean: np.ndarray | None = None


def copy_fused(prologue: Prologue, epilogue: Epilogue) -> None:
    """Evaluate `prologue` and write it through `epilogue`, in one pass."""
    load_kernel_module("operators", prologue.values.dtype).FusedCopy(prologue, epilogue).launch()


def allocate_sums(channels: int) -> np.ndarray:
    """Return an uninitialized array for `Epilogue.sums`."""
    return allocate_array((2, channels), np.float64)


def store_bias_gradient(sums: np.ndarray, grad: np.ndarray) -> None:
    """Copy the first row of an epilogue's `sums` into `grad` (C,)."""
    load_kernel_module("operators", grad.dtype).BiasGradient(sums, grad).launch()


def sum_rows(values: np.ndarray, total: np.ndarray) -> None:
    """Fill `total` with the column sums of `values`, reshaped to (rows, total.size)."""
    sums = allocate_sums(total.size)
    copy_fused(Prologue(values.reshape(-1, total.size)), Epilogue(None, sums=sums))
    store_bias_gradient(sums, total)
