"""The functions of a tracer that select, rearrange or join values. The parameters are NumPy's."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from minidl.tracing.graph import TraceError, make_full_region
from minidl.tracing.tracer import ARRAY_FUNCTIONS, Tracer, convert_operands, implement_function
from minidl.tracing.ufuncs import select_values


def _create_placeholder(shape: Sequence[int]) -> np.ndarray:
    """Return an array that takes no memory, on which NumPy itself validates arguments and computes shapes."""
    return np.broadcast_to(np.zeros((), bool), shape)


def _apply_reshaping(function: Callable[..., np.ndarray], x: Tracer, *args: Any, **kwargs: Any) -> Tracer:
    """Apply a NumPy `function` that changes only the shape."""
    if kwargs.get("order", "C") != "C" or any(isinstance(argument, str) for argument in args):
        raise TraceError("only order='C' is supported")
    shape = function(_create_placeholder(x.shape), *args, **kwargs).shape
    return x.wrap_node(x.trace.reshape(x.node, shape))


def _apply_transposition(function: Callable[..., np.ndarray], x: Tracer, *args: Any, **kwargs: Any) -> Tracer:
    """Apply a NumPy `function` that permutes the axes. The size of each placeholder axis is its index."""
    axes = function(_create_placeholder(range(x.ndim)), *args, **kwargs).shape
    return x.wrap_node(x.trace.transpose(x.node, axes))


_function: Callable[..., Any]
for _function in (np.reshape, np.squeeze, np.expand_dims):
    ARRAY_FUNCTIONS[_function] = functools.partial(_apply_reshaping, _function)
for _function in (np.transpose, np.swapaxes, np.moveaxis, np.matrix_transpose):
    ARRAY_FUNCTIONS[_function] = functools.partial(_apply_transposition, _function)
for _function in (np.shape, np.ndim):
    ARRAY_FUNCTIONS[_function] = operator.attrgetter(_function.__name__)
ARRAY_FUNCTIONS[np.size] = lambda x, axis=None: np.size(_create_placeholder(x.shape), axis)
ARRAY_FUNCTIONS[np.ravel] = lambda x: x.reshape(-1)
ARRAY_FUNCTIONS[np.copy] = lambda x: x


@implement_function(np.broadcast_to)
def broadcast_values(x: Tracer, shape: Any) -> Tracer:
    return x.wrap_node(x.trace.broadcast(x.node, _create_placeholder(shape).shape))


@implement_function(np.full_like)
def _fill_like(x: Tracer, fill_value: Any, dtype: Any = None) -> Tracer:
    return broadcast_values(convert_operands(x, fill_value)[1], x.shape).astype(dtype or x.dtype)


ARRAY_FUNCTIONS[np.zeros_like] = lambda x, dtype=None: _fill_like(x, 0, dtype)
ARRAY_FUNCTIONS[np.ones_like] = lambda x, dtype=None: _fill_like(x, 1, dtype)


@implement_function(operator.getitem)
def _index_values(x: Tracer, index: Any) -> Tracer:
    """Return `x[index]`, for basic indices and at most one index array, or one column for each row."""
    entries: tuple[Any, ...] = index if isinstance(index, tuple) else (index,)
    if all(_is_basic_index(entry) for entry in entries):
        return _apply_basic_index(x, entries)
    if any(_is_mask(entry) for entry in entries):
        raise TraceError("a boolean mask cannot be an index; use np.where(mask, x, 0)")
    if _is_selection_in_each_row(x, entries):
        return take_along_axis(x, np.reshape(entries[1], (-1, 1)), 1)[:, 0]
    array_positions = [position for position, entry in enumerate(entries) if not _is_basic_index(entry)]
    if len(array_positions) > 1 or any(isinstance(entry, int | np.integer) for entry in entries):
        raise TraceError("an index array cannot be combined with other indices; use np.take_along_axis")
    position = array_positions[0]
    x = _apply_basic_index(x, (*entries[:position], slice(None), *entries[position + 1 :]))
    is_after_ellipsis = any(entry is Ellipsis for entry in entries[:position])
    return _take_values(x, entries[position], position - len(entries) if is_after_ellipsis else position)


def _is_selection_in_each_row(x: Tracer, entries: tuple[Any, ...]) -> bool:
    """Return whether the index is that of `x[np.arange(len(x)), labels]`."""
    if not (len(entries) == x.ndim == 2 and isinstance(entries[0], np.ndarray | range)):
        return False
    return np.shape(entries[1]) == x.shape[:1] and np.array_equal(entries[0], range(len(x)))


def _is_basic_index(entry: Any) -> bool:
    if isinstance(entry, bool):
        return False
    return entry is None or entry is Ellipsis or isinstance(entry, int | np.integer | slice)


def _is_mask(entry: Any) -> bool:
    return entry.is_boolean if isinstance(entry, Tracer) else np.asarray(entry).dtype == bool


def _apply_basic_index(x: Tracer, entries: tuple[Any, ...]) -> Tracer:
    """Return `x` indexed by integers, slices, None and an ellipsis."""
    shape = _create_placeholder(x.shape)[entries].shape
    selectors = [entry for entry in entries if entry is not None]
    position = selectors.index(...) if ... in selectors else len(selectors)
    leading = selectors[:position]
    trailing = selectors[position + 1 :]
    selectors = leading + [slice(None)] * (x.ndim - len(leading) - len(trailing)) + trailing
    region = []
    for selector, size in zip(selectors, x.shape, strict=True):
        if not isinstance(selector, slice):
            selector = slice(selector % size, selector % size + 1)
        region.append(range(size)[selector])
    return x.wrap_node(x.trace.take_region(x.node, tuple(region))).reshape(shape)


def _slice_axis(x: Tracer, axis: int, start: int | None, stop: int | None, step: int = 1) -> Tracer:
    return x[*[slice(None)] * normalize_axis_index(axis, x.ndim), start:stop:step]


@implement_function(np.take_along_axis)
def take_along_axis(x: Any, indices: Any, axis: int = -1) -> Tracer:
    """Select by comparison with every index. A negative one counts from the end; an invalid one gives 0."""
    x, indices = convert_operands(x, indices)
    axis = normalize_axis_index(axis, x.ndim)
    if indices.ndim != x.ndim:
        raise ValueError(f"indices of shape {indices.shape} must have as many axes as the array, {x.shape}")
    candidates = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - axis - 1))
    indices = select_values(indices < 0, indices + x.shape[axis], indices)
    is_selected = _apply_reshaping(np.expand_dims, indices, axis + 1) == candidates
    return select_values(is_selected, _apply_reshaping(np.expand_dims, x, axis), 0).sum(axis + 1)


@implement_function(np.take)
def _take_values(x: Any, indices: Any, axis: int | None = None) -> Tracer:
    if axis is None:
        return _take_values(np.ravel(x), indices, 0)
    axis = normalize_axis_index(axis, x.ndim)
    shape = (*x.shape[:axis], *np.shape(indices), *x.shape[axis + 1 :])
    if isinstance(indices, Tracer):
        flat_indices = indices.reshape([-1 if index == axis else 1 for index in range(x.ndim)])
        return take_along_axis(x, flat_indices, axis).reshape(shape)
    positions = np.arange(x.shape[axis])[np.ravel(indices)]
    runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
    return concatenate_values([_slice_axis(x, axis, run[0], run[-1] + 1) for run in runs], axis).reshape(
        shape
    )


@implement_function(np.concatenate)
def concatenate_values(arrays: Sequence[Any], axis: int = 0) -> Tracer:
    parts = convert_operands(*arrays)
    axis = normalize_axis_index(axis, parts[0].ndim)
    leading_shape = parts[0].shape[:axis]
    trailing_shape = parts[0].shape[axis + 1 :]
    regions = []
    stop = 0
    for part in parts:
        if part.ndim != parts[0].ndim or part.shape != (*leading_shape, part.shape[axis], *trailing_shape):
            raise ValueError(f"cannot concatenate {parts[0].shape} and {part.shape} along axis {axis}")
        indices = range(stop, stop + part.shape[axis])
        regions.append((*make_full_region(leading_shape), indices, *make_full_region(trailing_shape)))
        stop = indices.stop
    trace = parts[0].trace
    node = trace.assemble([part.node for part in parts], regions, (*leading_shape, stop, *trailing_shape))
    return Tracer(trace, node, all(part.is_boolean for part in parts))


@implement_function(np.stack)
def _stack_values(arrays: Sequence[Any], axis: int = 0) -> Tracer:
    return concatenate_values([np.expand_dims(array, axis) for array in arrays], axis)


@implement_function(np.hstack)
def _stack_columns(arrays: Sequence[Any]) -> Tracer:
    return concatenate_values(arrays, min(1, np.ndim(arrays[0]) - 1))


@implement_function(np.column_stack)
def _stack_vectors(arrays: Sequence[Any]) -> Tracer:
    return concatenate_values([array[:, None] if array.ndim == 1 else array for array in arrays], 1)


def _apply_split(
    function: Callable[..., Any], x: Tracer, indices_or_sections: Any, axis: int = 0
) -> list[Tracer]:
    """Apply NumPy's `split` or `array_split`, which is run on the indices."""
    parts = []
    for indices in function(np.arange(x.shape[axis]), indices_or_sections):
        start = indices[0] if len(indices) else 0
        parts.append(_slice_axis(x, axis, start, start + len(indices)))
    return parts


for _function in (np.split, np.array_split):
    ARRAY_FUNCTIONS[_function] = functools.partial(_apply_split, _function)


@implement_function(np.flip)
def _flip_values(x: Tracer, axis: Any = None) -> Tracer:
    for index in range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim):
        x = _slice_axis(x, index, None, None, -1)
    return x


@implement_function(np.roll)
def _roll_values(x: Tracer, shift: Any, axis: Any = None) -> Tracer:
    if axis is None:
        return _roll_values(x.reshape(-1), shift, 0).reshape(x.shape)
    for distance, index in np.broadcast(shift, axis):
        x = _take_values(x, np.roll(np.arange(x.shape[index]), distance), index)
    return x


@implement_function(np.diff)
def _compute_differences(x: Tracer, n: int = 1, axis: int = -1) -> Tracer:
    for _ in range(n):
        x = _slice_axis(x, axis, 1, None) - _slice_axis(x, axis, None, -1)
    return x


@implement_function(np.repeat)
def _repeat_values(x: Tracer, repeats: int, axis: int | None = None) -> Tracer:
    if axis is None:
        return _repeat_values(x.reshape(-1), repeats, 0)
    axis = normalize_axis_index(axis, x.ndim)
    expanded = _apply_reshaping(np.expand_dims, x, axis + 1)
    copies = broadcast_values(expanded, (*x.shape[: axis + 1], operator.index(repeats), *x.shape[axis + 1 :]))
    return copies.reshape(*x.shape[:axis], x.shape[axis] * repeats, *x.shape[axis + 1 :])


@implement_function(np.tile)
def _tile_values(x: Tracer, reps: Any) -> Tracer:
    counts = np.atleast_1d(reps).tolist()
    x = x.reshape((1,) * (len(counts) - x.ndim) + x.shape)
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        copies = _repeat_values(_apply_reshaping(np.expand_dims, x, axis), count, axis)
        x = copies.reshape(*x.shape[:axis], x.shape[axis] * count, *x.shape[axis + 1 :])
    return x


@implement_function(np.pad)
def _pad_values(x: Tracer, pad_width: Any, mode: str = "constant", constant_values: float = 0) -> Tracer:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise TraceError(f"np.pad with mode={mode!r} is not supported")
    for axis, widths in enumerate(np.broadcast_to(pad_width, (x.ndim, 2)).tolist()):
        if mode != "constant":
            x = _take_values(x, np.pad(np.arange(x.shape[axis]), widths, mode), axis)  # type: ignore[call-overload]
            continue
        before, after = (
            np.broadcast_to(float(constant_values), (*x.shape[:axis], width, *x.shape[axis + 1 :]))
            for width in widths
        )
        x = concatenate_values([part for part in (before, x, after) if part.size], axis)
    return x


ARRAY_FUNCTIONS[np.tril] = lambda x, k=0: select_values(np.tri(x.shape[-2], x.shape[-1], k, dtype=bool), x, 0)
ARRAY_FUNCTIONS[np.triu] = lambda x, k=0: select_values(
    np.tri(x.shape[-2], x.shape[-1], k - 1, dtype=bool), 0, x
)
