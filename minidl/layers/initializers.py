"""The `init` option of layers with a weight matrix, which follows `torch.nn.init`."""

import math
from typing import Literal

import numpy as np

from minidl.config import NonNegative, Options
from minidl.layers.base import Layer
from minidl.layers.parameter import Initializer, make_uniform_initializer
from minidl.utils.shapes import Shape

InitName = Literal["kaiming", "xavier", "orthogonal", "zeros"]


class WeightInit(Options):
    """The distribution of a layer's initial weights."""

    type: Literal[InitName, "normal"]
    """`kaiming` is normal, with the gain for ReLU, and `xavier` is uniform."""
    std: NonNegative | None = None
    """The standard deviation of `normal`, which requires it."""

    def validate(self) -> None:
        if (self.type == "normal") != (self.std is not None):
            raise ValueError("type: normal requires std, and no other type takes it")


class WeightedLayer(Layer):
    """A layer whose weight is a matrix, once its leading axes are merged."""

    init: InitName | WeightInit | None = None
    """The initial weights: a name, or {type: normal, std: 0.02}. A bias then starts at 0."""

    def select_initializers(self, fan_in: int, fan_out: int) -> tuple[Initializer, Initializer]:
        """Return the initializers of the weight and the bias. Without `init`, they are PyTorch's defaults."""
        if self.init is None:
            return make_uniform_initializer(fan_in), make_uniform_initializer(fan_in)
        options = WeightInit(type=self.init) if isinstance(self.init, str) else self.init
        initializers: dict[str, Initializer] = {
            "kaiming": make_normal_initializer(math.sqrt(2 / fan_in)),
            "xavier": make_uniform_initializer((fan_in + fan_out) / 6),
            "orthogonal": _sample_orthogonal,
            "zeros": 0.0,
            "normal": make_normal_initializer(options.std or 0.0),
        }
        return initializers[options.type], 0.0


def make_normal_initializer(std: float) -> Initializer:
    """Return N(0, `std` ** 2)."""
    return lambda rng, shape: rng.standard_normal(shape, np.float32) * std


def _sample_orthogonal(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """Return a uniformly random matrix (prod(shape[:-1]), shape[-1]) with orthonormal rows or columns."""
    row_count, column_count = math.prod(shape[:-1]), shape[-1]
    q, r = np.linalg.qr(rng.standard_normal((max(row_count, column_count), min(row_count, column_count))))
    q *= np.sign(np.diag(r))  # without it, the signs follow the QR algorithm's convention
    return (q if row_count >= column_count else q.T).reshape(shape)
