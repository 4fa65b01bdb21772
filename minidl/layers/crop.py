"""Layers that pad, crop or slice their input."""

import math

import numpy as np

from minidl.config import NonNegativeInt, Padding, Pair
from minidl.kernels.copying import copy_along_axis, copy_region
from minidl.layers import Exporter, Layer, Shape, register_layer
from minidl.layers.windows import check_spatial_shape, to_axis_values


class RegionCopy(Layer):
    """Copies a rectangular region of an image or a signal. Where it extends past the input, it is zero."""

    recorded = True
    keeps_inputs = False
    onnx_channels = "first"

    def set_region(self, start: Shape, spatial_shape: Shape, channels: int) -> None:
        """Set the region's first index, which may be negative, and its size along each spatial axis."""
        self.start = start
        self.top = start[0] if len(start) == 2 else 0
        self.left = start[-1]
        self.output_shape = (*spatial_shape, channels)

    def forward(self, x: np.ndarray) -> np.ndarray:
        return copy_region(x, self.buffer((len(x), *self.output_shape)), -2, (-self.top, -self.left))

    def backward(self, dy: np.ndarray, x: np.ndarray) -> np.ndarray:
        return copy_region(dy, self.buffer(x.shape), -2, (self.top, self.left))


@register_layer("pad")
class Pad(RegionCopy):
    """Pads an image or a signal with zeros."""

    padding: Padding | tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt, NonNegativeInt]
    """One number, [height, width] or [top, bottom, left, right]; for a signal, one or [before, after]."""

    def setup(self, shape: Shape) -> Shape:
        check_spatial_shape(shape)
        spatial_shape = shape[:-1]
        if isinstance(self.padding, tuple) and len(self.padding) == 2 * len(spatial_shape):
            self.before: Shape = self.padding[::2]
            self.after: Shape = self.padding[1::2]
        else:
            self.before = self.after = to_axis_values("padding", self.padding, shape)
        padded_shape = tuple(map(sum, zip(self.before, spatial_shape, self.after, strict=True)))
        self.set_region(tuple(-amount for amount in self.before), padded_shape, shape[-1])
        return self.output_shape

    def export_onnx(self, graph: Exporter, x: str) -> str:
        # Many releases of ONNX Runtime wrongly fuse a padding value of +0 into a following pooling operator.
        return graph.op("Pad", x, [0, 0, *self.before, 0, 0, *self.after], -0.0)


@register_layer("crop")
class Crop(RegionCopy):
    """Crops an image or a signal."""

    size: Pair | None = None
    """The output size: one number, or [height, width]."""
    size_of: str | None = None
    """An earlier layer whose spatial shape the output takes, instead of `size`."""
    offset: Padding | None = None
    """The first row and column to keep (default: a center crop, rounded toward the start)."""

    def validate(self) -> None:
        if (self.size is None) == (self.size_of is None):
            raise ValueError("give either size or size_of")

    def get_shape_sources(self) -> list[str]:
        return [] if self.size_of is None else [self.size_of]

    def setup(self, shape: Shape) -> Shape:
        check_spatial_shape(shape)
        input_size = shape[:-1]
        if self.size_of is None:
            crop_size = to_axis_values("size", self.size, shape)
        else:
            crop_size = self.source_shapes[self.size_of][:-1]
        if len(crop_size) != len(input_size):
            raise ValueError(
                f"size_of: {self.size_of!r} has the spatial shape {crop_size}, and the input {input_size}"
            )
        margins = [full - cropped for full, cropped in zip(input_size, crop_size, strict=True)]
        if self.offset is None:
            start = tuple(max(margin, 0) // 2 for margin in margins)
        else:
            start = to_axis_values("offset", self.offset, shape)
        if any(offset > margin for offset, margin in zip(start, margins, strict=True)):
            raise ValueError(f"a crop of {crop_size} at {start} does not fit in the input's {input_size}")
        self.set_region(start, crop_size, shape[-1])
        return self.output_shape

    def export_onnx(self, graph: Exporter, x: str) -> str:
        stop = np.add(self.start, self.output_shape[:-1])
        return graph.op("Slice", x, self.start, stop, range(2, 2 + len(stop)))


@register_layer("slice")
class Slice(Layer):
    """Selects start:stop along one axis, as in Python. A padded sequence allows only position 0."""

    axis: int = -1
    """The axis of one sample, counted from 0. The default, -1, is the channel axis."""
    start: int = 0
    """The first index to keep. A negative index counts from the end."""
    stop: int | None = None
    """The index after the last one to keep (default: the end)."""

    recorded = True
    keeps_inputs = False

    def setup(self, shape: Shape) -> Shape:
        if not -len(shape) <= self.axis < len(shape):
            raise ValueError(
                f"axis must be from {-len(shape)} to {len(shape) - 1} for the shape {shape}, not {self.axis}"
            )
        axis = self.axis % len(shape)
        self.batched_axis = axis + 1
        self.indices = range(shape[axis])[self.start : self.stop]
        if not self.indices or max(abs(self.start), abs(self.stop or 0)) > shape[axis]:
            stop = "" if self.stop is None else self.stop
            raise ValueError(
                f"the slice {self.start}:{stop} is empty or out of range for axis {self.axis} of {shape}"
            )
        if axis > 0:
            self.stream_limit = math.inf
            self.padded_places = "ignored"
        elif self.indices == range(1):
            self.padded_places = "zeroed"
        return (*shape[:axis], len(self.indices), *shape[axis + 1 :])

    def forward(self, x: np.ndarray) -> np.ndarray:
        output_shape = list(x.shape)
        output_shape[self.batched_axis] = len(self.indices)
        return copy_along_axis(x, self.buffer(tuple(output_shape)), self.batched_axis, -self.indices.start)

    def backward(self, dy: np.ndarray, x: np.ndarray) -> np.ndarray:
        return copy_along_axis(dy, self.buffer(x.shape), self.batched_axis, self.indices.start)

    def export_onnx(self, graph: Exporter, x: str) -> str:
        return graph.op("Slice", x, [self.indices.start], [self.indices.stop], [self.batched_axis])
