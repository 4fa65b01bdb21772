"""Finds the layers that select and reorder a layer's values as an array of indices says."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from minidl.onnx.importing.draft import DraftLayer, View, is_same_order
from minidl.utils.shapes import Shape

_MAX_NAMED_RANK = 3  # of the samples that `reshape` takes
_MAX_COPY_COUNT = 256  # terms of one `concatenate`, which a formula's length limits


class StridedAxis(NamedTuple):
    size: int
    stride: int


def reshape_layer(layer: DraftLayer, shape: Shape) -> DraftLayer:
    """Return a layer with the values of `layer`, in the same order, as samples of `shape`."""
    if layer.shape == shape:
        return layer
    if layer.type == "reshape":
        return reshape_layer(layer.inputs[0], shape)
    if len(shape) <= _MAX_NAMED_RANK:
        return layer.derive_layer("reshape", shape, shape=list(shape))
    return layer.derive_layer("expression", shape, formula=f"reshape({{0}}, {(-1, *shape)})")


def express_view(view: View) -> DraftLayer | None:
    """Return a layer whose samples are `view`, or None if its indices have no regular strides."""
    layer = view.layer if view.is_identity() else _find_named_layer(view) or _express_strides(view)
    return layer and reshape_layer(layer, view.shape or (1,))


def _find_named_layer(view: View) -> DraftLayer | None:
    """Return the `slice`, `transpose` or `pixel_shuffle` that has the values of `view`, if there is one."""
    layer = view.layer
    source = layer.get_indices()
    if view.size != layer.size:
        return _find_slices(view)
    if source.ndim > _MAX_NAMED_RANK:
        return None
    for order in itertools.permutations(range(source.ndim)):
        if is_same_order(source.transpose(order), view.indices):
            return layer.derive_layer("transpose", source.transpose(order).shape, axes=list(order))
    factor = view.shape[0] // layer.shape[0]
    if source.ndim == view.ndim == 3 and factor > 1 and layer.shape[2] % factor**2 == 0:
        squares = source.reshape(*layer.shape[:2], -1, factor, factor).transpose(0, 3, 1, 4, 2)
        if view.shape[2] == squares.shape[-1] and is_same_order(squares, view.indices):
            return layer.derive_layer("pixel_shuffle", view.shape, factor=factor)
    return None


def _find_slices(view: View) -> DraftLayer | None:
    """Return one `slice` for each axis that it narrows if `view` is a box of its layer, and else None."""
    layer = view.layer
    starts = np.unravel_index(view.indices.flat[0], layer.shape)
    ends = np.unravel_index(view.indices.flat[-1], layer.shape)
    box = tuple(slice(int(start), int(end) + 1) for start, end in zip(starts, ends, strict=True))
    if not is_same_order(layer.get_indices()[box], view.indices):
        return None
    for axis, bounds in enumerate(box):
        shape = (*layer.shape[:axis], bounds.stop - bounds.start, *layer.shape[axis + 1 :])
        if shape != layer.shape:
            layer = layer.derive_layer("slice", shape, axis=axis, start=bounds.start, stop=bounds.stop)
    return layer


def _factorize_indices(indices: np.ndarray) -> list[StridedAxis] | None:
    """Return the fewest axes, from the outermost, whose strides generate the flat `indices`."""
    axes = []
    while len(indices) > 1:
        steps = np.diff(indices)
        size = int(np.argmax(steps != steps[0])) + 1 if (steps != steps[0]).any() else len(indices)
        if len(indices) % size or (np.diff(indices.reshape(-1, size)) != steps[0]).any():
            return None
        axes.append(StridedAxis(size, int(steps[0])))
        indices = indices[::size]
    return axes[::-1]


def _express_strides(view: View) -> DraftLayer | None:
    """Return `expression` layers that reshape, slice, transpose and repeat the values of `view.layer`."""
    axes = _factorize_indices(view.indices.ravel())
    if axes is None or any(axis.stride == 0 and axis.size > _MAX_COPY_COUNT for axis in axes):
        return None
    formula = _format_selection(view, [axis for axis in axes if axis.stride])
    if formula is None:
        return None
    if all(axis.stride for axis in axes):
        shape = view.shape or (1,)
        return view.layer.derive_layer("expression", shape, formula=f"reshape({formula}, {(-1, *shape)})")
    sizes = [axis.size if axis.stride else 1 for axis in axes]
    layer = view.layer.derive_layer("expression", tuple(sizes), formula=f"reshape({formula}, {(-1, *sizes)})")
    for index, axis in enumerate(axes):
        if axis.stride == 0:
            sizes[index] = axis.size
            formula = f"concatenate([{', '.join(['{0}'] * axis.size)}], axis={index + 1})"
            layer = layer.derive_layer("expression", tuple(sizes), formula=formula)
    return layer


def _format_selection(view: View, axes: list[StridedAxis]) -> str | None:
    """Return a formula for the values that `axes` select, or None if no reshape has those strides."""
    source_axes = sorted(axes, key=lambda axis: -abs(axis.stride))
    if not source_axes or abs(source_axes[-1].stride) > 1:
        source_axes.append(StridedAxis(1, 1))
    strides = [view.layer.size, *(abs(axis.stride) for axis in source_axes)]
    if any(outer % inner for outer, inner in itertools.pairwise(strides)):
        return None
    sizes = tuple(outer // inner for outer, inner in itertools.pairwise(strides))
    starts = np.unravel_index(view.indices.min(), sizes)
    if any(start + axis.size > size for start, axis, size in zip(starts, source_axes, sizes, strict=True)):
        return None

    formula = "{0}" if sizes == view.layer.shape else f"reshape({{0}}, {(-1, *sizes)})"
    if math.prod(axis.size for axis in axes) < view.layer.size:
        bounds = [
            ":" if axis.size == size else f"{start}:{start + axis.size}"
            for start, axis, size in zip(starts, source_axes, sizes, strict=True)
        ]
        formula += f"[:, {', '.join(bounds)}]"
    for index, axis in enumerate(source_axes, 1):
        if axis.stride < 0:
            formula = f"flip({formula}, axis={index})"
    order = [source_axes.index(axis) + 1 for axis in axes] + [*range(len(axes) + 1, len(sizes) + 1)]
    return formula if order == sorted(order) else f"transpose({formula}, {(0, *order)})"


def express_gather(view: View) -> DraftLayer:
    """Return a layer for a `view` that picks indices along each axis of its layer, as reflection does."""
    layer = view.layer
    if view.ndim != len(layer.shape):
        raise ValueError("its indices have no regular pattern")
    coordinates = np.unravel_index(view.indices, layer.shape)
    for axis, coordinate in enumerate(coordinates):
        rows = np.moveaxis(coordinate, axis, -1).reshape(-1, view.shape[axis])
        runs = _split_into_ranges(rows[0].tolist())
        if (rows != rows[0]).any() or len(runs) > _MAX_COPY_COUNT:
            raise ValueError("its indices have no regular pattern")
        if runs != [range(layer.shape[axis])]:
            terms = [f"{{0}}[{':, ' * (axis + 1)}{run.start}:{run.stop}:{run.step}]" for run in runs]
            formula = terms[0] if len(terms) == 1 else f"concatenate([{', '.join(terms)}], axis={axis + 1})"
            shape = (*view.shape[: axis + 1], *layer.shape[axis + 1 :])
            layer = layer.derive_layer("expression", shape, formula=formula.replace(":1]", "]"))
    return layer


def _split_into_ranges(indices: list[int]) -> list[range]:
    """Return ascending ranges whose concatenation is `indices`."""
    runs: list[range] = []
    for index in indices:
        if runs and index > runs[-1][-1] and (len(runs[-1]) == 1 or index == runs[-1][-1] + runs[-1].step):
            runs[-1] = range(runs[-1].start, index + 1, index - runs[-1][-1])
        else:
            runs.append(range(index, index + 1))
    return runs
