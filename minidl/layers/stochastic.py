"""Layers that are random in training and define only `forward`."""

from typing import Annotated, Any

import numpy as np

from minidl.config import Limits
from minidl.layers import Layer, Shape, register_layer


@register_layer("drop_path")
class DropPath(Layer):
    """Stochastic depth: in training, zeroes random samples and divides the rest by 1 - `rate`."""

    rate: Annotated[float, Limits(ge=0, lt=1)] = 0.1
    """The probability that a sample's residual branch is dropped."""

    def setup(self, shape: Shape) -> Shape:
        return shape

    def forward(self, x: Any) -> Any:
        if not self.training or self.rate == 0:
            return x
        is_kept = self.rng.random((len(x), *[1] * (x.ndim - 1))) >= self.rate
        return x * (is_kept / (1 - self.rate))


@register_layer("gaussian_sample")
class GaussianSample(Layer):
    """Samples from a normal distribution in training, as a VAE's encoder does. In inference, the mean.

    Its inputs are the mean and the logarithm of the variance.
    """

    def setup(self, mean_shape: Shape, log_variance_shape: Shape) -> Shape:
        if mean_shape != log_variance_shape:
            raise ValueError(
                f"the mean has the shape {mean_shape}, but the log variance {log_variance_shape}"
            )
        return mean_shape

    def forward(self, mean: Any, log_variance: Any) -> Any:
        if not self.training:
            return mean
        return mean + np.exp(0.5 * log_variance) * self.rng.standard_normal(mean.shape)
