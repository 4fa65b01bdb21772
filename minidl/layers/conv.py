"""Convolution and transposed convolution, over signals (1-D), images (2-D) and volumes (3-D)."""

import math
from dataclasses import replace
from typing import Any, Literal

from minidl.config import Count
from minidl.kernels.conv import Convolution
from minidl.kernels.copying import copy_along_axis
from minidl.kernels.fusion import Epilogue, Prologue, copy_fused
from minidl.kernels.integer import compute_integer_product, is_integer_conv_faster
from minidl.kernels.volumes import VolumeConvolution
from minidl.layers import Exporter, Shape, register_layer
from minidl.layers.context import DecodeState
from minidl.layers.initializers import WeightedLayer
from minidl.layers.traits import Operator
from minidl.layers.windows import AxisCounts, AxisPadding, Geometry, create_geometry, to_axis_values


class ConvBase(Operator, WeightedLayer):
    """The options and parameters of both `conv` and `conv_transpose`."""

    num_filters: Count
    """The number of output channels."""
    filter_size: AxisCounts
    """The kernel size: one number, [height, width] or [depth, height, width]."""
    stride: AxisCounts = 1
    """The distance between adjacent windows."""
    dilation: AxisCounts = 1
    """The spacing between the kernel's elements."""
    groups: Count = 1
    """The number of independent groups of channels. One for each input channel is a depthwise convolution."""
    bias: bool = True
    """Whether to add a trainable bias to each output channel."""

    onnx_channels = "first"

    def resolve_window_options(self, shape: Shape) -> tuple[Shape, Shape, Shape]:
        """Validate the options for an input of `shape`, and return the kernel size, stride and dilation."""
        size = to_axis_values("filter_size", self.filter_size, shape)
        if shape[-1] % self.groups or self.num_filters % self.groups:
            raise ValueError(
                f"groups ({self.groups}) must divide both the input's {shape[-1]} channels "
                f"and num_filters ({self.num_filters})"
            )
        stride = to_axis_values("stride", self.stride, shape)
        return size, stride, to_axis_values("dilation", self.dilation, shape)

    def create_convolution(self, geometry: Geometry, filter_count: int) -> None:
        """Set `convolution`, and declare its weight (*kernel size, channels / groups, filter_count)."""
        self.geometry = geometry
        self.window = geometry.window
        self.slice_convolution = Convolution(self.window, filter_count, self.groups, self.dtype)
        self.convolution: Convolution | VolumeConvolution = self.slice_convolution
        kernel_size = geometry.size
        kernel_axes = tuple(range(len(kernel_size)))
        if geometry.depth:
            self.convolution = VolumeConvolution.from_slices(geometry.depth, self.slice_convolution)
            kernel_size = (*kernel_size[1:], kernel_size[0])  # in memory, the depth is next to the channels
            kernel_axes = (2, 0, 1)
        shape = (*kernel_size, self.window.channels // self.groups, filter_count)
        weight_init, bias_init = self.select_initializers(
            fan_in=math.prod(shape[:-1]), fan_out=math.prod(kernel_size) * filter_count
        )
        stored_axes = (len(shape) - 1, len(shape) - 2, *kernel_axes)  # (filters, channels, *kernel size)
        self.weight = self.param("weight", shape, weight_init, stored_axes=stored_axes)
        if self.bias:
            self.output_bias = self.param("bias", self.num_filters, bias_init)

    def get_onnx_attributes(self) -> dict[str, Any]:
        """Return the attributes that ONNX's Conv and ConvTranspose share."""
        dilations = list(self.geometry.dilation)
        return {**self.geometry.get_onnx_attributes(), "dilations": dilations, "group": self.groups}


@register_layer("conv")
class Conv(ConvBase):
    """A 1-D convolution of a signal or a sequence, a 2-D one of an image, or a 3-D one of a volume."""

    padding: AxisPadding | Literal["same", "causal"] = 0
    """The zero padding on each side. `same` gives ceil(input / stride) outputs, with any extra zero last.
    `causal` pads only the start of a sequence, so that no output depends on a later position."""

    def setup(self, shape: Shape) -> Shape:
        size, stride, dilation = self.resolve_window_options(shape)
        padding = self.padding
        geometry = create_geometry(
            shape,
            size,
            stride,
            padding if isinstance(padding, str) else to_axis_values("padding", padding, shape),
            dilation,
        )
        self.create_convolution(geometry, self.num_filters)
        self.output_shape = (*geometry.output_size, self.num_filters)
        if self.window.stride_x == 1 and self.window.out_width == self.window.width:
            self.padded_places = "zeroed"
            self.stream_limit = math.inf if padding == "causal" else 0
        return self.output_shape

    def _get_convolution(self, x: Prologue) -> Convolution | VolumeConvolution:
        """Return the convolution for `x`, which is shorter than declared if it is a padded batch."""
        if self.lengths is None:
            return self.convolution
        length = x.values.shape[1]
        return replace(self.slice_convolution, window=self.window._replace(width=length, out_width=length))

    def forward_fused(self, x: Prologue, output: Epilogue) -> None:
        if self.carry:
            self._convolve_position(x, self.carry, output)
        else:
            self._convolve(self._get_convolution(x), x, output)

    def _convolve(self, convolution: Convolution | VolumeConvolution, x: Prologue, output: Epilogue) -> None:
        """Run `convolution` in the layer's precision, unless floats are faster."""
        bits = self.get_integer_bits() if self.groups == 1 else None
        if (
            bits
            and isinstance(convolution, Convolution)
            and is_integer_conv_faster(self.window, self.num_filters, bits)
        ):
            matrix = self.weight.value.reshape(-1, self.num_filters)
            compute_integer_product(x, matrix, bits, output, window=convolution.window)
        else:
            convolution.forward(x, self.weight.value, output)

    def _convolve_position(self, x: Prologue, state: DecodeState, output: Epilogue) -> None:
        """Append `x` (N, 1, channels) to the inputs of the last window, and write that window's output."""
        span = self.window.pad_x + 1
        history = state.allocate_zeros((len(x.values), span, self.window.channels), self.dtype)
        appended = copy_along_axis(x.materialize(), self.buffer(history.shape), 1, span - 1)
        shifted = copy_along_axis(history, self.buffer(history.shape), 1, -1) if span > 1 else None
        copy_fused(Prologue(appended), Epilogue(history, addend=shifted))
        window = self.window._replace(width=span, out_width=1, pad_x=0)
        self._convolve(replace(self.slice_convolution, window=window), Prologue(history), output)

    def backward_fused(self, x: Prologue, dy: Prologue, dx: Epilogue | None) -> None:
        if dx or not self.frozen:
            self._get_convolution(x).backward(x, dy, self.weight.value, self.get_grad(self.weight), dx)

    def export_onnx(self, graph: Exporter, x: str) -> str:
        return graph.op("Conv", x, *self.get_stored_weights(), **self.get_onnx_attributes())


@register_layer("conv_transpose")
class ConvTranspose(ConvBase):
    """A transposed convolution, as in PyTorch: the adjoint of `conv` with the same options."""

    padding: AxisPadding = 0
    """The amount cropped from each side of the output."""
    output_padding: AxisPadding = 0
    """The amount added to the end of each axis of the output. It must be less than the stride."""

    def setup(self, shape: Shape) -> Shape:
        size, stride, dilation = self.resolve_window_options(shape)
        padding = to_axis_values("padding", self.padding, shape)
        self.end_padding = to_axis_values("output_padding", self.output_padding, shape)
        output_sizes = []
        for axis, input_size in enumerate(shape[:-1]):
            if self.end_padding[axis] >= stride[axis]:
                raise ValueError(
                    f"output_padding ({self.output_padding}) must be less than the stride ({self.stride})"
                )
            span = (size[axis] - 1) * dilation[axis] + 1
            output_sizes.append(
                (input_size - 1) * stride[axis] + span - 2 * padding[axis] + self.end_padding[axis]
            )
        if min(output_sizes) < 1:
            raise ValueError(f"padding {self.padding} leaves no output from an input of shape {shape}")
        self.output_shape = (*output_sizes, self.num_filters)
        # The underlying convolution maps this layer's output to its input, so the two passes are swapped.
        self.create_convolution(
            create_geometry(self.output_shape, size, stride, padding, dilation), shape[-1]
        )
        return self.output_shape

    def count_multiplications(self, output_shape: Shape) -> int:
        return super().count_multiplications((*self.geometry.output_size, self.num_filters))

    def forward_fused(self, x: Prologue, output: Epilogue) -> None:
        self.convolution.backward(None, x, self.weight.value, None, output)

    def backward_fused(self, x: Prologue, dy: Prologue, dx: Epilogue | None) -> None:
        if not self.frozen:
            self.convolution.backward(dy, x, self.weight.value, self.weight.grad, None)
        if dx:
            self.convolution.forward(dy, self.weight.value, dx)

    def export_onnx(self, graph: Exporter, x: str) -> str:
        attributes = self.get_onnx_attributes()
        attributes["pads"] = list(self.geometry.start_padding) * 2
        attributes["output_padding"] = list(self.end_padding)
        return graph.op("ConvTranspose", x, *self.get_stored_weights(), **attributes)
