"""Dropout."""

from typing import Annotated

import numpy as np

from minidl.config import Limits
from minidl.kernels.pointwise import apply_dropout
from minidl.layers import Exporter, register_layer
from minidl.layers.traits import Elementwise


@register_layer("dropout")
class Dropout(Elementwise):
    """In training, zeroes random values and divides the rest by 1 - `rate`. In inference, the identity."""

    rate: Annotated[float, Limits(ge=0, lt=1)] = 0.5
    """The probability that a value is zeroed."""

    def is_steady(self) -> bool:
        return self.rate == 0

    def forward(self, x: np.ndarray) -> np.ndarray:
        if not self.training or self.rate == 0:
            return x
        return apply_dropout(x, self.buffer(x.shape), self.rate, self.counters, self.index)

    def backward(self, dy: np.ndarray, x: np.ndarray) -> np.ndarray:
        # The counter-based generator reproduces the mask, so it is never stored.
        return self.forward(dy)

    def export_onnx(self, graph: Exporter, x: str) -> str:
        return x
