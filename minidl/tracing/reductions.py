"""The reductions of a tracer. The parameters are NumPy's, and `dtype` is always the network's."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from minidl.tracing.graph import TraceError
from minidl.tracing.shaping import concatenate_values
from minidl.tracing.tracer import Tracer, convert_operands, implement_function, stop_gradient
from minidl.tracing.ufuncs import compute_root


def _resolve_axes(x: Tracer, axis: Any) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def _count_values(x: Tracer, axis: Any) -> int:
    return math.prod(x.shape[index] for index in _resolve_axes(x, axis))


def _drop_axes(result: Tracer, axis: Any, keepdims: bool) -> Tracer:
    """Return `result` without its reduced axes of size 1, unless `keepdims`."""
    axes = () if keepdims else _resolve_axes(result, axis)
    return result.reshape([size for index, size in enumerate(result.shape) if index not in axes])


@implement_function(np.sum)
def compute_sum(x: Tracer, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tracer:
    total = Tracer(x.trace, x.trace.reduce("sum", x.node, _resolve_axes(x, axis)))
    return _drop_axes(total, axis, keepdims)


@implement_function(np.max, np.amax)
def compute_max(x: Tracer, axis: Any = None, *, keepdims: bool = False) -> Tracer:
    return _drop_axes(x.wrap_node(x.trace.reduce("max", x.node, _resolve_axes(x, axis))), axis, keepdims)


@implement_function(np.min, np.amin)
def compute_min(x: Tracer, axis: Any = None, *, keepdims: bool = False) -> Tracer:
    return x.wrap_node((-compute_max(-x, axis, keepdims=keepdims)).node)


@implement_function(np.ptp)
def _compute_range(x: Tracer, axis: Any = None, *, keepdims: bool = False) -> Tracer:
    return compute_max(x, axis, keepdims=keepdims) - compute_min(x, axis, keepdims=keepdims)


@implement_function(np.any)
def _compute_any(x: Tracer, axis: Any = None, *, keepdims: bool = False) -> Tracer:
    return compute_max(x.astype(bool), axis, keepdims=keepdims)


@implement_function(np.all)
def _compute_all(x: Tracer, axis: Any = None, *, keepdims: bool = False) -> Tracer:
    return compute_min(x.astype(bool), axis, keepdims=keepdims)


@implement_function(np.mean)
def compute_mean(x: Tracer, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tracer:
    return compute_sum(x, axis, keepdims=keepdims) / _count_values(x, axis)


@implement_function(np.average)
def _compute_average(x: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Tracer:
    x, weights = convert_operands(x, 1 if weights is None else weights)
    if weights.ndim == 1 and x.ndim > 1:
        weights = weights.reshape(-1, *[1] * (x.ndim - 1 - normalize_axis_index(axis, x.ndim)))
    weights = weights.wrap_node(x.trace.broadcast(weights.node, x.shape))
    return compute_sum(x * weights, axis, keepdims=keepdims) / compute_sum(weights, axis, keepdims=keepdims)


@implement_function(np.var)
def compute_variance(
    x: Tracer, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Tracer:
    # The deviations sum to 0, so the gradient through the mean is 0. Omitting it saves a pass.
    deviations = x - stop_gradient(compute_mean(x, axis, keepdims=True))
    return compute_sum(deviations * deviations, axis, keepdims=keepdims) / (_count_values(x, axis) - ddof)


@implement_function(np.std)
def _compute_deviation(x: Tracer, axis: Any = None, dtype: Any = None, **options: Any) -> Tracer:
    return compute_root(compute_variance(x, axis, **options))


@implement_function(np.prod)
def _compute_product(x: Tracer, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tracer:
    """Multiply the halves of each axis until one value remains, which needs no division in the gradient."""
    for index in _resolve_axes(x, axis):
        leading = (slice(None),) * index
        while x.shape[index] > 1:
            half = x.shape[index] // 2
            factors = [x[*leading, :half] * x[*leading, half : 2 * half]]
            if x.shape[index] % 2:
                factors.append(x[*leading, -1:])
            x = concatenate_values(factors, index)
    return _drop_axes(x, axis, keepdims)


@implement_function(np.cumsum)
def _compute_cumulative_sum(x: Tracer, axis: int | None = None) -> Any:
    """Add shifted copies at doubling distances (the Hillis-Steele scan)."""
    if axis is None:
        return _compute_cumulative_sum(x.reshape(-1), 0)
    leading = (slice(None),) * normalize_axis_index(axis, x.ndim)
    totals: Any = x.astype(float)
    distance = 1
    while distance < x.shape[axis]:
        later_totals = totals[*leading, distance:] + totals[*leading, :-distance]
        totals = np.concatenate([totals[*leading, :distance], later_totals], axis)
        distance *= 2
    return totals


@implement_function(np.linalg.norm)
def _compute_norm(x: Tracer, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tracer:
    if ord is None or ord == "fro":
        ord = 2
    elif len(_resolve_axes(x, axis)) > 1:
        raise TraceError(f"the matrix norm of order {ord!r} is not supported; use np.linalg.vector_norm")
    return compute_vector_norm(x, axis=axis, keepdims=keepdims, ord=ord)


@implement_function(np.linalg.vector_norm)
def compute_vector_norm(x: Tracer, *, axis: Any = None, keepdims: bool = False, ord: float = 2) -> Tracer:
    if ord == 2:
        return compute_root(compute_sum(x * x, axis, keepdims=keepdims))
    if abs(ord) == math.inf:
        return (compute_max if ord > 0 else compute_min)(abs(x), axis, keepdims=keepdims)
    if ord == 0:
        return compute_sum(x != 0, axis, keepdims=keepdims)
    return compute_sum(abs(x) ** ord, axis, keepdims=keepdims) ** (1 / ord)


def compute_log_softmax(x: Tracer, axis: Any = -1) -> Tracer:
    """Return x - log(sum(exp(x))), without overflow. The shift does not change it, so it has no gradient."""
    shifted = x - stop_gradient(compute_max(x, axis, keepdims=True))
    return shifted - np.log(compute_sum(np.exp(shifted), axis, keepdims=True))
