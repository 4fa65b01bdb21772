"""Random array functions, written against a NumPy-like module `xp`, and a layer that applies one."""

import math

import numpy as np

import minidl
from minidl.layers import LAYERS

# Each is defined, smooth almost everywhere and of moderate size for any real argument.
UNARY_FUNCTIONS = [
    lambda xp, x: xp.tanh(x),
    lambda xp, x: xp.exp(-(x**2)),
    lambda xp, x: xp.log(1.5 + xp.sin(x)),
    lambda xp, x: xp.log1p(abs(x)),
    lambda xp, x: xp.expm1(xp.cos(x)),
    lambda xp, x: xp.sqrt(1 + x * x),
    lambda xp, x: x / (1 + xp.exp(-x)),
    lambda xp, x: (1 + xp.square(x)) ** -0.3,
    lambda xp, x: xp.arctan(x) ** 3,
    lambda xp, x: xp.clip(x, -0.7, 0.9),
    lambda xp, x: xp.where(x > 0.1, x, 0.3 * x),
    lambda xp, x: xp.arcsinh(x),
    lambda xp, x: xp.arcsin(0.9 * xp.tanh(x)) + xp.arccos(0.9 * xp.cos(x)),
    lambda xp, x: xp.sinh(xp.tanh(x)) * xp.cosh(xp.sin(x)),
    lambda xp, x: xp.arctanh(0.9 * xp.sin(x)) + xp.tan(xp.cos(x)),
    lambda xp, x: 2 ** xp.tanh(x) - xp.log2(2 + x**2),
]
BINARY_FUNCTIONS = [
    lambda xp, a, b: a + b,
    lambda xp, a, b: a - b,
    lambda xp, a, b: a * xp.tanh(b),
    lambda xp, a, b: a / (1 + b * b),
    lambda xp, a, b: xp.maximum(a, b + 0.123),
    lambda xp, a, b: xp.minimum(a, b - 0.123),
    lambda xp, a, b: xp.logaddexp(a, b),
    lambda xp, a, b: xp.arctan2(a, 0.1 + b * b) + xp.hypot(a, 1 + b * b),
    lambda xp, a, b: (1.5 + xp.sin(a)) ** xp.cos(b),
]
REDUCTIONS = [
    lambda xp, x, axis: x.mean(axis=axis, keepdims=True),
    lambda xp, x, axis: xp.tanh(xp.sum(x, axis=axis, keepdims=True) / 9),
    lambda xp, x, axis: xp.amax(x, axis=axis, keepdims=True),
    lambda xp, x, axis: xp.amin(x, axis=axis, keepdims=True),
    lambda xp, x, axis: xp.var(x, axis=axis, keepdims=True),
    lambda xp, x, axis: xp.log1p(xp.linalg.vector_norm(x, axis=axis, keepdims=True)),
]
SAMPLE_SHAPES = [
    (7,),
    (64,),
    (1100,),
    (5, 6),
    (33, 16),
    (3, 70),
    (2, 3, 4),
    (6, 5, 12),
    (9, 8, 32),
    (4, 4, 3),
]
MAX_SAMPLE_SIZE = 6000


def choose(rng, choices):
    return choices[rng.integers(len(choices))]


def choose_axes(rng, x, first_axis):
    axes = range(first_axis, x.ndim)
    return tuple(sorted(rng.choice(axes, rng.integers(1, len(axes) + 1), replace=False).tolist()))


def apply_reduction(rng, xp, x, first_axis):
    axes = choose_axes(rng, x, first_axis)
    reduced = choose(rng, REDUCTIONS)(xp, x, axes)
    if 0 not in axes and rng.random() < 0.15:
        return reduced
    return choose(rng, BINARY_FUNCTIONS)(xp, x, reduced)


def apply_reshape(rng, xp, x):
    size = math.prod(x.shape[1:])
    shape = []
    for _ in range(rng.integers(3)):
        shape.append(choose(rng, [divisor for divisor in range(1, size + 1) if size % divisor == 0]))
        size //= shape[-1]
    return x.reshape(-1, *shape, size)


def apply_slice(rng, xp, x):
    axis = int(rng.integers(1, x.ndim))
    start = int(rng.integers(x.shape[axis] // 2 + 1))
    part = x[*[slice(None)] * axis, start :: int(rng.integers(1, 3))]
    if rng.random() < 0.3:
        part = xp.flip(part, (axis,))
    if rng.random() < 0.6 and math.prod(x.shape[1:]) < MAX_SAMPLE_SIZE:
        return xp.concatenate([xp.tanh(part), x], axis=axis)
    return part


def apply_product(rng, xp, x, get_weight):
    depth = x.shape[-1]
    if x.ndim > 2 and x.shape[-2] < 40 and rng.random() < 0.5:
        scores = xp.tanh(x @ xp.swapaxes(x, -1, -2) / depth)
        return xp.einsum("...ij,...jk->...ik", scores, x) / x.shape[-2]
    columns = choose(rng, [1, 5, 24, 37]) if math.prod(x.shape[1:-1]) < 200 else 2
    if rng.random() < 0.5:
        return x @ get_weight((depth, columns)) / math.sqrt(depth)
    return xp.einsum("b...k,jk->b...j", x, get_weight((columns, depth))) / math.sqrt(depth)


def apply_random_function(seed, xp, x, get_weight, first_axis=1):
    """Apply function number `seed` to `x` (N, ...). Reductions use the axes from `first_axis` on."""
    rng = np.random.default_rng(seed)
    earlier_values = []
    for _ in range(rng.integers(2, 9)):
        earlier_values.append(x)
        match rng.integers(9):
            case 0:
                x = choose(rng, UNARY_FUNCTIONS)(xp, x)
            case 1:
                shape = tuple(
                    size if rng.random() < 0.6 else 1 for size in x.shape[rng.integers(1, x.ndim) :]
                )
                x = choose(rng, BINARY_FUNCTIONS)(xp, x, get_weight(shape))
            case 2 | 3:
                x = apply_reduction(rng, xp, x, first_axis)
            case 4:
                x = apply_reshape(rng, xp, x)
            case 5:
                x = xp.transpose(x, (0, *(rng.permutation(x.ndim - 1) + 1).tolist()))
            case 6:
                x = apply_slice(rng, xp, x)
            case 7:
                x = apply_product(rng, xp, x, get_weight)
        other = choose(rng, earlier_values)
        if math.prod(other.shape) == math.prod(x.shape) and rng.random() < 0.5:
            x = choose(rng, BINARY_FUNCTIONS)(xp, x, other.reshape(x.shape))
    return x


def supply_weights(weights):
    """Return a `get_weight` that hands out `weights` in order."""
    remaining = iter(weights)
    return lambda shape: next(remaining)


class RandomFunction(minidl.Layer):
    seed: int
    first_axis: int = 1

    def setup(self, shape):
        def declare_weight(weight_shape):
            name = f"weight{len(self.parameters)}"
            self.param(name, weight_shape, lambda rng, size: rng.standard_normal(size))
            return np.zeros(weight_shape)

        apply_random_function(self.seed, np, np.zeros((2, *shape)), declare_weight, self.first_axis)

    def forward(self, x):
        weights = supply_weights([parameter.value for parameter in self.parameters.values()])
        return apply_random_function(self.seed, np, x, weights, self.first_axis)


if "random_function" not in LAYERS:
    minidl.register_layer("random_function")(RandomFunction)
