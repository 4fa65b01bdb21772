"""Chooses the channels-last layout in which a layer reads ONNX tensors, avoiding transposes."""

import math
from typing import Any, cast

import numpy as np

from minidl.onnx.importing.draft import DraftLayer, Value, View, make_indices
from minidl.onnx.importing.movement import express_view, reshape_layer
from minidl.utils.shapes import Arrays, Shape


def materialize_view(view: View, order: list[int], shape: Shape) -> DraftLayer:
    """Return a layer whose samples are `view`, transposed by `order` and reshaped to `shape`."""
    layer = express_view(view.transpose(*order).reshape(*shape))
    if layer is None:  # `view` and a transpose each have regular strides, but not their composition
        contiguous = express_view(view)
        assert contiguous is not None
        layer = materialize_view(View(contiguous, make_indices(view.shape)), order, shape)
    return layer


def get_memory_order(view: View) -> list[int]:
    """Return the axes of `view` from the largest stride in its layer to the smallest."""

    def get_stride(axis: int) -> float:
        line = np.moveaxis(view.indices, axis, -1)[(0,) * (view.ndim - 1)]
        return abs(int(line[1]) - int(line[0])) or math.inf if len(line) > 1 else math.inf

    return sorted(range(view.ndim), key=lambda axis: -get_stride(axis))


def expand_rank[T: Value](value: T, rank: int) -> T:
    """Return `value` with leading axes of size 1, as broadcasting adds them."""
    shape = (1,) * (rank - value.ndim) + value.shape
    return cast("T", value.reshape(*shape) if shape else value)


class Layout:
    """An `order` of ONNX axes, of which a layer's samples have `kept_axes`. The others have size 1."""

    def __init__(self, order: list[int], kept_axes: list[int]) -> None:
        self.order = order
        self.kept_axes = kept_axes

    @classmethod
    def from_view(cls, view: View, shape: Shape, channel_axis: int | None = None) -> Layout:
        """Return the layout of `view` in memory for a result of `shape`, with `channel_axis` moved last."""
        order = get_memory_order(expand_rank(view, len(shape)))
        if channel_axis is not None:
            channel_axis %= len(shape)
            order.append(order.pop(order.index(channel_axis)))
        return cls(order, [axis for axis in order if shape[axis] > 1 or axis == channel_axis])

    @classmethod
    def from_channels_first(cls, shape: Shape) -> Layout:
        """Return the layout for an ONNX operator on (1, channels, *spatial shape)."""
        if len(shape) < 3 or shape[0] != 1:
            raise ValueError(f"one sample of its input has the shape {shape}, expected (1, channels, ...)")
        kept_axes = [*range(2, len(shape)), 1]
        return cls([0, *kept_axes], kept_axes)

    def get_sample_shape(self, shape: Shape) -> Shape:
        """Return the shape of a layer's sample that holds an ONNX tensor of `shape`."""
        return tuple(shape[axis] for axis in self.kept_axes) or (1,)

    def get_formula_axis(self, axis: int) -> int:
        """Return the axis of a batch that corresponds to the ONNX `axis`."""
        return self.kept_axes.index(axis) + 1

    def make_layer(self, value: Value, anchor: DraftLayer | None = None) -> DraftLayer:
        """Return a layer that outputs `value` in this layout. A constant has `anchor`'s batch size."""
        value = expand_rank(value, len(self.order))
        shape = self.get_sample_shape(value.shape)
        if isinstance(value, View):
            return materialize_view(value, self.order, shape)
        assert anchor is not None
        # Weights must be finite. An infinite constant is a mask, for which a huge value works as well.
        array = np.nan_to_num(value.transpose(self.order).reshape(shape).astype(np.float32))
        return DraftLayer("constant", [anchor], shape, {"shape": list(shape)}, {"value": array})

    def make_layers(self, values: list[Value]) -> list[DraftLayer]:
        """Return a layer for each of `values`, at least one of which is a View."""
        anchor = next(self.make_layer(value) for value in values if isinstance(value, View))
        return [self.make_layer(value, anchor) for value in values]

    def make_view(self, layer: DraftLayer, shape: Shape) -> View:
        """Return the ONNX tensor of `shape` that `layer` holds in this layout."""
        indices = make_indices(tuple(shape[axis] for axis in self.order))
        return View(layer, indices.transpose(np.argsort(self.order).tolist()))


def arrange_rows(view: View, axis: int | None = None) -> tuple[Layout, DraftLayer]:
    """Return a layer with the values of `view` and its `axis` as the channels, in any shape that is free."""
    layout = Layout.from_view(view, view.shape, axis)
    has_channels = axis is None or view.shape[axis] == view.layer.shape[-1]
    if has_channels and view.transpose(*layout.order).is_identity():
        return layout, view.layer
    return layout, layout.make_layer(view)


def apply_layer(
    view: View, axis: int | None, layer_type: str, weights: Arrays | None = None, **options: Any
) -> View:
    """Return the result of a layer that keeps the shape, and acts along `axis`, or else on each value."""
    layout, source = arrange_rows(view, axis)
    return layout.make_view(
        DraftLayer(layer_type, [source], source.shape, options, weights or {}), view.shape
    )


def make_sequence(layer: DraftLayer) -> DraftLayer:
    """Return `layer` with samples of (length, channels)."""
    return reshape_layer(layer, (layer.size // layer.shape[-1], layer.shape[-1]))
