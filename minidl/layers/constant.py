"""A layer that outputs a stored array."""

from typing import Annotated, Any

import numpy as np

from minidl.config import Count, Limits
from minidl.layers import Layer, Shape, register_layer


@register_layer("constant")
class Constant(Layer):
    """Outputs the stored tensor `value` for each sample of its input, such as a mask for an `expression`.

    It is loaded from `pretrained`, and is not trained.
    """

    shape: Annotated[list[Count], Limits(min_length=1)]
    """The shape of one sample."""

    def setup(self, shape: Shape) -> Shape:
        self.value = self.state("value", tuple(self.shape))
        return tuple(self.shape)

    def forward(self, x: Any) -> Any:
        return np.broadcast_to(self.value.value, (len(x), *self.shape))
