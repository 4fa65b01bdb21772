"""Activation functions that define only `forward`. The previous layer's stage applies them."""

from typing import Any

import numpy as np

from minidl.config import Positive
from minidl.layers import Layer, register_layer

MISH_SATURATION = 20  # from here on, tanh(softplus(x)) rounds to 1 even in float64


class TracedActivation(Layer):
    """An activation whose gradient and ONNX graph derive from a trace."""

    activation = True

    def setup(self, shape: Any) -> Any:
        return shape


@register_layer("hard_sigmoid")
class HardSigmoid(TracedActivation):
    """A piecewise-linear sigmoid, clip(x / 6 + 1 / 2, 0, 1), as in MobileNetV3."""

    def forward(self, x: Any) -> Any:
        return np.clip(x * (1 / 6) + 0.5, 0, 1)


@register_layer("hard_swish")
class HardSwish(HardSigmoid):
    """x * hard_sigmoid(x), as in MobileNetV3."""

    def forward(self, x: Any) -> Any:
        return x * super().forward(x)


@register_layer("elu")
class Elu(TracedActivation):
    """The exponential linear unit: x where x is positive, and `alpha` * (exp(x) - 1) elsewhere."""

    alpha: float = 1.0
    """The negative of its limit for large negative inputs."""

    def forward(self, x: Any) -> Any:
        return np.where(x > 0, x, self.alpha * np.expm1(x))


@register_layer("softplus")
class Softplus(TracedActivation):
    """A smooth ReLU, log(1 + exp(`beta` * x)) / `beta`."""

    beta: Positive = 1.0
    """The inverse temperature. The function approaches ReLU as it grows."""

    def forward(self, x: Any) -> Any:
        return np.logaddexp(self.beta * x, 0) / self.beta


@register_layer("mish")
class Mish(TracedActivation):
    """x * tanh(softplus(x)) (Misra, 2019)."""

    def forward(self, x: Any) -> Any:
        # With e = exp(x), tanh(log(1 + e)) = n / (n + 2) for n = e (e + 2), which needs one exponential.
        exponential = np.exp(np.clip(x, None, MISH_SATURATION))
        numerator = exponential * (exponential + 2)
        return x * (numerator / (numerator + 2))
