"""A layer's trainable weights or stored state."""

import math
import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidl.errors import UserError
from minidl.utils.shapes import Shape

Initializer = float | np.ndarray | Callable[[np.random.Generator, Shape], np.ndarray]


def make_uniform_initializer(fan_in: float) -> Initializer:
    """Return U(-b, b) with b = 1 / sqrt(fan_in), PyTorch's default for convolutions and linear layers."""
    bound = 1 / math.sqrt(fan_in)
    return lambda rng, shape: (rng.random(shape, np.float32) * 2 - 1) * bound


@dataclass(eq=False, repr=False)
class Parameter:
    """An array `value` and its gradient `grad`, in the kernels' layout. Model files use PyTorch's layout.

    Both are allocated on first use, so a network's size is known before it takes any memory. The network then
    moves them into its flat arrays, so assigning to either one copies in place.
    """

    name: str
    shape: Shape
    init: Initializer
    dtype: np.dtype
    seed: tuple[int, ...]
    learned: bool = True
    """False for state that the optimizer does not update, such as running statistics."""
    stored_axes: Shape | None = None
    """The permutation of its axes that gives the stored layout."""
    stored_reshape: Shape | None = None
    """The shape that the stored layout has after that permutation, if it merges axes."""
    sparsity: float = 0.0
    """The L1 penalty: each step shrinks every value toward 0 by this times the learning rate."""
    owner: Parameter | None = None
    """The parameter of an earlier layer that this one is tied to."""
    tracer: Any = None
    """What `value` returns while the layer's `forward` is being traced."""
    _value: np.ndarray | None = None
    _grad: np.ndarray | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def stored_shape(self) -> Shape:
        """The shape in a model file."""
        if self.stored_reshape:
            return self.stored_reshape
        if self.stored_axes:
            return tuple(self.shape[axis] for axis in self.stored_axes)
        return self.shape

    @property
    def value(self) -> np.ndarray:
        if self.tracer is not None:
            return self.tracer
        if self._value is None:
            initial_value = self.init
            if callable(initial_value):
                rng = np.random.default_rng([*self.seed, zlib.crc32(self.name.encode())])
                initial_value = initial_value(rng, self.shape)
            self._value = np.full(self.shape, initial_value, self.dtype)
        return self._value

    @value.setter
    def value(self, new_value: np.ndarray) -> None:
        self._copy_into(self.value, new_value, "value")

    @property
    def grad(self) -> np.ndarray:
        if self._grad is None:
            self._grad = np.zeros(self.shape, self.dtype)
        return self._grad

    @grad.setter
    def grad(self, new_grad: np.ndarray) -> None:
        self._copy_into(self.grad, new_grad, "gradient")

    def _copy_into(self, target: np.ndarray, source: np.ndarray, description: str) -> None:
        """Copy `source` into `target` without broadcasting. `description` names the target in the error."""
        if np.shape(source) != self.shape:
            raise UserError(
                f"the {description} of {self.name} must be an array of shape {self.shape}, "
                f"not {np.shape(source)}"
            )
        if source is not target:
            target[...] = source

    def replace_value(self, storage: np.ndarray) -> np.ndarray | None:
        """Make `value` a view of `storage`. Return the old array if something else still references it."""
        old_reference = None if self._value is None else weakref.ref(self._value)
        self._value = storage.reshape(self.shape)
        return old_reference() if old_reference else None

    def is_value_referenced(self) -> bool:
        """Return whether something else references the array `value`, or a view of it."""
        if self._value is None:
            return False
        old_value = self.replace_value(self._value.copy())
        if old_value is not None:
            self._value = old_value
        return old_value is not None

    def replace_grad(self, storage: np.ndarray) -> np.ndarray | None:
        """Make `grad` a view of `storage`. Return the old array if something else still references it."""
        old_reference = None if self._grad is None else weakref.ref(self._grad)
        self._grad = storage.reshape(self.shape)
        return old_reference() if old_reference else None

    def tie_to(self, owner: Parameter) -> None:
        """Share the weights of `owner`, or raise ValueError. A matrix may be the transpose of its owner."""
        if self.stored_shape != owner.stored_shape or self.learned != owner.learned:
            raise ValueError(
                f"{self.name} has the shape {self.stored_shape} here and {owner.stored_shape} there"
            )
        has_same_layout = self.shape == owner.shape and self.stored_axes == owner.stored_axes
        if not (has_same_layout or len(self.shape) == len(owner.shape) == 2):
            raise ValueError(
                f"{self.name} is for an input of another shape: {self.shape} here and {owner.shape} there"
            )
        self.owner = owner

    def to_stored_layout(self, array: np.ndarray | None = None) -> np.ndarray:
        """Return a copy of `value`, or of an `array` with the same layout, in the stored layout."""
        if array is None:
            if self.owner:
                return self.owner.to_stored_layout()
            array = self.value
        return self._view_in_stored_order(array).copy().reshape(self.stored_shape)

    def load_stored_array(self, stored: np.ndarray, target: np.ndarray) -> None:
        """Copy `stored`, in the stored layout, into `target`: `value` or an array with the same layout."""
        view = self._view_in_stored_order(target)
        view[...] = stored.reshape(view.shape)

    def _view_in_stored_order(self, array: np.ndarray) -> np.ndarray:
        """Return a view of `array`, which has this parameter's size, with its axes in the stored order."""
        array = array.reshape(self.shape)
        return array.transpose(self.stored_axes) if self.stored_axes else array
