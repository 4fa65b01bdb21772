"""Normalizations of each sample that define only `forward`."""

from typing import Any

import numpy as np

from minidl.config import Count, Positive
from minidl.layers import Layer, Shape, register_layer


@register_layer("group_norm")
class GroupNorm(Layer):
    """Standardizes each group of adjacent channels over all positions, then applies a scale and a bias."""

    groups: Count
    """The number of groups. With one for each channel, this is instance normalization."""
    eps: Positive = 1e-5
    """Added to the variance for numerical stability."""

    def setup(self, shape: Shape) -> Shape:
        if shape[-1] % self.groups:
            raise ValueError(f"groups ({self.groups}) must divide the input's {shape[-1]} channels")
        if np.prod(shape) == self.groups:
            raise ValueError(f"each group of the input {shape} has one value, which would normalize to 0")
        self.weight = self.param("weight", shape[-1], 1.0)
        self.bias = self.param("bias", shape[-1], 0.0)
        return shape

    def forward(self, x: Any) -> Any:
        grouped = x.reshape(len(x), -1, self.groups, x.shape[-1] // self.groups)
        deviations = grouped - grouped.mean((1, 3), keepdims=True)
        normalized = deviations * (grouped.var((1, 3), keepdims=True) + self.eps) ** -0.5
        return normalized.reshape(x.shape) * self.weight.value + self.bias.value


@register_layer("rms_norm")
class RmsNorm(Layer):
    """Divides by the root mean square along the channel axis, then applies a trainable scale."""

    eps: Positive = float(np.finfo(np.float32).eps)
    """Added to the mean square for numerical stability."""

    def setup(self, shape: Shape) -> Shape:
        self.weight = self.param("weight", shape[-1], 1.0)
        return shape

    def forward(self, x: Any) -> Any:
        return x * ((x * x).mean(-1, keepdims=True) + self.eps) ** -0.5 * self.weight.value


@register_layer("l2_normalize")
class L2Normalize(Layer):
    """Divides by the Euclidean norm along the channel axis."""

    eps: Positive = 1e-12
    """The smallest divisor."""

    def setup(self, shape: Shape) -> Shape:
        return shape

    def forward(self, x: Any) -> Any:
        return x * (1 / np.linalg.norm(x, axis=-1, keepdims=True).clip(min=self.eps))
