"""Max and average pooling, over windows or over all spatial positions."""

import math
from typing import Literal

import numpy as np

from minidl.kernels.columns import Window
from minidl.kernels.fusion import Epilogue, Prologue, copy_fused
from minidl.kernels.pool import compute_pooling, compute_pooling_backward
from minidl.kernels.tokens import pool_sequences
from minidl.kernels.volumes import view_as_slices
from minidl.layers import Exporter, Shape, register_layer
from minidl.layers.traits import Operator
from minidl.layers.windows import (
    AxisCounts,
    AxisPadding,
    create_geometry,
    create_window,
    to_axis_values,
    to_image_shape,
)


class PoolBase(Operator):
    """Pools over `window`, which the subclass's `setup` sets along with `output_shape`."""

    pool_type: Literal["max", "avg"] = "max"
    """Max pooling, whose gradient goes to the first maximum, or average pooling, which excludes padding."""

    keeps_inputs = False
    onnx_channels = "first"

    def set_geometry(self, window: Window, output_shape: Shape) -> None:
        self.window = window
        self.output_shape = output_shape
        self.is_max_pooling = self.pool_type == "max"

    def forward_fused(self, x: Prologue, output: Epilogue) -> None:
        self.saved = self.pool_images(self.window, x, output)

    def pool_images(self, window: Window, x: Prologue, output: Epilogue) -> np.ndarray | None:
        """Pool `x` through `output`. Return the indices of the maxima, if the backward pass needs them."""
        argmax = None
        if self.is_max_pooling and self.training and all(self.needs_grad):
            argmax = self.buffer((len(x.values), window.out_height, window.out_width, window.channels))
        compute_pooling(window, self.is_max_pooling, x, output, argmax)
        return argmax

    def backward_fused(self, x: Prologue, dy: Prologue, dx: Epilogue | None) -> None:
        if dx:
            compute_pooling_backward(self.window, self.is_max_pooling, dy, dx, self.saved)


@register_layer("pool")
class Pool(PoolBase):
    """Max or average pooling of a signal, an image or a volume."""

    size: AxisCounts
    """The window size: one number, [height, width] or [depth, height, width]."""
    stride: AxisCounts | None = None
    """The distance between adjacent windows (default: the size)."""
    padding: AxisPadding = 0
    """The implicit padding on each side. It must be less than the size."""
    ceil_mode: bool = False
    """Whether to round the output size up, keeping a last window that extends past the input."""

    def setup(self, shape: Shape) -> Shape:
        size = to_axis_values("size", self.size, shape)
        padding = to_axis_values("padding", self.padding, shape)
        stride = to_axis_values("stride", self.stride or self.size, shape)
        if any(amount >= extent for amount, extent in zip(padding, size, strict=True)):
            raise ValueError(f"padding ({self.padding}) must be less than the size ({self.size})")
        self.geometry = create_geometry(shape, size, stride, padding, ceil=self.ceil_mode)
        self.set_geometry(self.geometry.window, (*self.geometry.output_size, shape[-1]))
        # Both kinds of pooling are separable, so a volume is pooled in each slice and then along its depth.
        self.depth = self.geometry.depth
        if self.depth:
            pixel_count = self.window.out_height * self.window.out_width
            self.depth = self.depth._replace(width=pixel_count, out_width=pixel_count, channels=shape[-1])
        return self.output_shape

    def _allocate_pooled_slices(self, batch_size: int) -> np.ndarray:
        return self.buffer((batch_size, self.geometry.input_shape[0], *self.output_shape[1:]))

    def forward_fused(self, x: Prologue, output: Epilogue) -> None:
        if not self.depth:
            super().forward_fused(x, output)
            return
        slices = self._allocate_pooled_slices(len(x.values))
        slice_argmax = self.pool_images(self.window, view_as_slices(x), Epilogue(slices))
        self.saved = slice_argmax, self.pool_images(self.depth, Prologue(slices), output)

    def backward_fused(self, x: Prologue, dy: Prologue, dx: Epilogue | None) -> None:
        if not self.depth or dx is None:
            super().backward_fused(x, dy, dx)
            return
        slice_argmax, depth_argmax = self.saved
        slices_grad = Prologue(self._allocate_pooled_slices(len(dy.values)))
        is_max = self.is_max_pooling
        compute_pooling_backward(self.depth, is_max, dy, Epilogue(slices_grad.values), depth_argmax)
        compute_pooling_backward(self.window, is_max, view_as_slices(slices_grad), dx, slice_argmax)

    def export_onnx(self, graph: Exporter, x: str) -> str:
        operator = "MaxPool" if self.is_max_pooling else "AveragePool"
        return graph.op(operator, x, **self.geometry.get_onnx_attributes())


@register_layer("global_pool")
class GlobalPool(PoolBase):
    """Global pooling: each channel's mean or maximum over all pixels, or a sequence's valid positions."""

    pool_type: Literal["max", "avg"] = "avg"
    """Average pooling or max pooling."""

    padded_places = "ignored"

    def setup(self, shape: Shape) -> Shape:
        if len(shape) == 4:  # a volume's slices, one below the other, are an image
            shape = (math.prod(shape[:2]), *shape[2:])
        height, width, channels = to_image_shape(shape)
        self.set_geometry(create_window(shape, (height, width), (height, width), (0, 0)), (channels,))
        return self.output_shape

    def forward_fused(self, x: Prologue, output: Epilogue) -> None:
        if self.lengths is None:
            super().forward_fused(x, output)
            return
        self.saved = x.materialize()
        y = pool_sequences(
            self.saved, self.lengths, self.is_max_pooling, None, self.allocate_output(x.values)
        )
        copy_fused(Prologue(y), output)

    def backward_fused(self, x: Prologue, dy: Prologue, dx: Epilogue | None) -> None:
        if self.lengths is None or dx is None:
            super().backward_fused(x, dy, dx)
            return
        inputs = self.saved
        gradient = pool_sequences(
            inputs, self.lengths, self.is_max_pooling, dy.materialize(), self.buffer(inputs.shape)
        )
        copy_fused(Prologue(gradient), dx)

    def export_onnx(self, graph: Exporter, x: str) -> str:
        if graph.lengths is None:
            operator = "GlobalMaxPool" if self.is_max_pooling else "GlobalAveragePool"
            return graph.op("Flatten", graph.op(operator, x))
        # An empty sequence pools to 0.
        x = graph.to_channels_last(x, graph.input_shapes[0])
        lengths = graph.op("Unsqueeze", graph.lengths, [1])
        if self.is_max_pooling:
            maximum = graph.op("ReduceMax", graph.fill_padding(x, -np.inf), axes=[1], keepdims=0)
            return graph.op("Where", graph.op("Greater", lengths, 0), maximum, 0.0)
        total = graph.op("ReduceSum", graph.fill_padding(x), [1], keepdims=0)
        return graph.op("Div", total, graph.op("CastLike", graph.op("Max", lengths, 1), total))
