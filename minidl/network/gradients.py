"""Accumulates the gradients of intermediate values while a backward pass is recorded."""

from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

from minidl import kernels
from minidl.kernels.fusion import Epilogue, Prologue, copy_fused


class GradientAccumulator:
    """The partial sum of each value's gradient, by the value's name. It never modifies an array passed in.

    `consumed_names` lists a value once for each consumer that will contribute to its gradient.
    """

    def __init__(self, consumed_names: Iterable[str]) -> None:
        self.partial_sums: dict[str, np.ndarray] = {}
        self._pending_counts = Counter(consumed_names)
        self._hooks: dict[str, Callable[[Epilogue], None]] = {}

    def register_hook(self, name: str, hook: Callable[[Epilogue], None]) -> None:
        """Call `hook` with the epilogue that completes the gradient of `name`, so that it can add work."""
        self._hooks[name] = hook

    def create_epilogue(self, name: str, value: np.ndarray) -> Epilogue:
        """Return an epilogue that adds a kernel's output to the gradient of `name`, shaped like `value`."""
        total = kernels.allocate_array(value.shape, value.dtype)
        epilogue = Epilogue(total, addend=self.partial_sums.get(name))
        self.partial_sums[name] = total
        self._pending_counts[name] -= 1
        if self._pending_counts[name] == 0 and name in self._hooks:
            self._hooks.pop(name)(epilogue)
        return epilogue

    def add_gradient(self, name: str, gradient: Prologue) -> None:
        """Add one consumer's `gradient` to that of `name`."""
        if name in self.partial_sums or not gradient.is_identity:
            copy_fused(gradient, self.create_epilogue(name, gradient.values))
        else:
            self.partial_sums[name] = gradient.values
            self._pending_counts[name] -= 1

    def pop_gradient(self, name: str) -> np.ndarray:
        """Remove and return the complete gradient of `name`. A hook that has not run gets a separate pass."""
        gradient = self.partial_sums.pop(name)
        if name not in self._hooks:
            return gradient
        epilogue = Epilogue(None)
        self._hooks.pop(name)(epilogue)
        if epilogue.relu_input or epilogue.multiplier is not None:
            epilogue.values = kernels.allocate_array(gradient.shape, gradient.dtype)
        copy_fused(Prologue(gradient), epilogue)
        return gradient if epilogue.values is None else epilogue.values
