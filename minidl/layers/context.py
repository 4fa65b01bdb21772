"""The state of a layer that belongs to one plan.

A network's plans (training, inference, each batch size, a stream) share its layers. Each plan has its own
`LayerContext` for every layer, and binds it while it calls that layer.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minidl import kernels
from minidl.utils.shapes import Shape


class DecodeState:
    """What layers keep between the positions of a stream, such as a KV cache or a recurrent state."""

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []
        # The index of the current position. It is an array so that recorded kernels read it at each replay.
        self.position = self.allocate_zeros((1,), np.int32)

    def allocate_zeros(self, shape: Shape, dtype: DTypeLike) -> np.ndarray:
        """Return an array that persists between positions and is zero at the start of each sequence."""
        array = kernels.allocate_aligned(shape, dtype)
        array.fill(0)
        self._arrays.append(array)
        return array

    def reset(self) -> None:
        """Start a new sequence."""
        for array in self._arrays:
            array.fill(0)


@dataclass
class LayerContext:
    """One layer's state in one plan. `Layer` documents the fields, and exposes them as attributes."""

    training: bool = False
    needs_grad: tuple[bool, ...] = ()
    lengths: np.ndarray | None = None
    memory_lengths: np.ndarray | None = None
    carry: DecodeState | None = None
    saved: Any = None
    rng: np.random.Generator | None = None
    used_buffer_count: int = 0


class ContextAttribute[Value]:
    """An attribute of `Layer` that reads and writes the field of the same name in its `plan_context`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, layer: Any, owner: type | None = None) -> Value:
        return getattr(layer.plan_context, self.name)

    def __set__(self, layer: Any, value: Value) -> None:
        setattr(layer.plan_context, self.name, value)
