"""The geometry of a sliding window over a signal, an image or a volume.

Their shapes are (length, channels), (height, width, channels) and (depth, height, width, channels). The
kernels treat a signal as an image of height 1, and a volume as a stack of images.
"""

import math
from typing import Any, Literal, NamedTuple

from minidl.config import Count, NonNegativeInt, Padding, Pair
from minidl.kernels.columns import Window
from minidl.utils.shapes import Shape

HeightWidth = tuple[int, int]
# An option with one value for all spatial axes, or one for each.
AxisCounts = Pair | tuple[Count, Count, Count]
AxisPadding = Padding | tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt]


def check_spatial_shape(shape: Shape) -> None:
    """Raise ValueError unless `shape` is an image's or a signal's."""
    if len(shape) not in (2, 3):
        advice = "; give it an image_conf" if len(shape) == 1 else ""
        raise ValueError(f"the input must be an image or a signal, not of shape {shape}{advice}")


def check_sequence_shape(shape: Shape) -> None:
    """Raise ValueError unless `shape` is a sequence's or a signal's."""
    if len(shape) != 2:
        raise ValueError(f"the input must be a sequence of shape (length, channels), not {shape}")


def to_image_shape(shape: Shape) -> tuple[int, int, int]:
    """Return the height, width and channels of an image's or a signal's `shape`."""
    check_spatial_shape(shape)
    height = shape[0] if len(shape) == 3 else 1
    return height, shape[-2], shape[-1]


def to_axis_values(option: str, value: Any, shape: Shape) -> Shape:
    """Return the `value` of `option`, one number or several, for each spatial axis of an input of `shape`."""
    if len(shape) != 4:
        check_spatial_shape(shape)
    axis_count = len(shape) - 1
    if isinstance(value, int):
        return (value,) * axis_count
    if len(value) != axis_count:
        expected = (
            "for a signal",
            "or [height, width] for an image",
            "or [depth, height, width] for a volume",
        )
        raise ValueError(f"{option} must be one number {expected[axis_count - 1]}, not {list(value)}")
    return tuple(value)


def create_window(
    shape: Shape,
    size: HeightWidth,
    stride: HeightWidth,
    padding: HeightWidth | None,
    dilation: HeightWidth = (1, 1),
    ceil: bool = False,
    vertical_name: str = "height",
) -> Window:
    """Return the geometry of a window of `size` over an input of `shape`, or raise ValueError.

    A `padding` of None is "same" padding: ceil(input / stride) outputs, with any extra pixel at the end.
    `ceil` rounds the output size up, as PyTorch's `ceil_mode` does. `vertical_name` is for errors.
    """
    height, width, channels = to_image_shape(shape)
    output_sizes = []
    paddings = []
    for axis, input_size in enumerate((height, width)):
        span = (size[axis] - 1) * dilation[axis] + 1
        if padding is None:
            output_size = math.ceil(input_size / stride[axis])
            axis_padding = max((output_size - 1) * stride[axis] + span - input_size, 0) // 2
        else:
            axis_padding = padding[axis]
            output_size = _count_windows(input_size, span, stride[axis], axis_padding, ceil)
        if output_size < 1:
            axis_name = (vertical_name, "width")[axis] if len(shape) == 3 else "length"
            raise ValueError(
                f"the window spans {span}, more than the input's {axis_name} of {input_size} with padding "
                f"{axis_padding}; use a smaller window, more padding or a larger input"
            )
        output_sizes.append(output_size)
        paddings.append(axis_padding)
    return Window._make((height, width, channels, *output_sizes, *size, *stride, *paddings, *dilation))


def _count_windows(input_size: int, span: int, stride: int, padding: int, ceil: bool) -> int:
    """Return the number of windows along one axis, each of which covers `span` inputs."""
    last_start = input_size + 2 * padding - span
    if not ceil:
        return last_start // stride + 1
    window_count = (last_start + stride - 1) // stride + 1
    if (window_count - 1) * stride >= input_size + padding:
        window_count -= 1  # the last window would contain only padding
    return window_count


class Geometry(NamedTuple):
    """A window's placement on one input. Each tuple has a value for each spatial axis."""

    input_shape: Shape
    size: Shape
    stride: Shape
    dilation: Shape
    start_padding: Shape
    output_size: Shape
    window: Window
    """For the kernels: along the height and the width."""
    depth: Window | None
    """For a volume: along the depth, as a window over an image (depth, 1, 1)."""

    def get_onnx_attributes(self) -> dict[str, list[int]]:
        """Return the `kernel_shape`, `strides` and `pads` of an ONNX convolution or pooling operator."""
        # The end padding is exactly what the last window needs, which also covers `same` and `ceil_mode`.
        end_padding = []
        for axis, size in enumerate(self.size):
            last_index = (self.output_size[axis] - 1) * self.stride[axis] + (size - 1) * self.dilation[axis]
            end_padding.append(max(last_index + 1 - self.input_shape[axis] - self.start_padding[axis], 0))
        return {
            "kernel_shape": list(self.size),
            "strides": list(self.stride),
            "pads": [*self.start_padding, *end_padding],
        }


def create_geometry(
    shape: Shape,
    size: Shape,
    stride: Shape,
    padding: Shape | Literal["same", "causal"],
    dilation: Shape = (),
    ceil: bool = False,
) -> Geometry:
    """Return the geometry for an input of `shape`, or raise ValueError. See `create_window`.

    "causal" padding is "same" padding with all the zeros that a window needs at the start of a signal.
    """
    axis_count = len(shape) - 1
    dilation = dilation or (1,) * axis_count

    def get_plane(values: Shape, missing: int = 1) -> HeightWidth:
        return (missing, *values)[-2], values[-1]

    plane_padding = None if isinstance(padding, str) else get_plane(padding, 0)
    window = create_window(
        shape[-3:], get_plane(size), get_plane(stride), plane_padding, get_plane(dilation), ceil
    )
    if padding == "causal":
        if axis_count != 1:
            raise ValueError(f"padding: causal needs a sequence of shape (length, channels), not {shape}")
        window = window._replace(pad_x=(size[0] - 1) * dilation[0])
    start_padding = (window.pad_y, window.pad_x)[-axis_count:]
    output_size = (window.out_height, window.out_width)[-axis_count:]
    depth = None
    if axis_count == 3:
        depth_padding = None if isinstance(padding, str) else (padding[0], 0)
        depth = create_window(
            (shape[0], 1, 1), (size[0], 1), (stride[0], 1), depth_padding, (dilation[0], 1), ceil, "depth"
        )
        start_padding = (depth.pad_y, *start_padding)
        output_size = (depth.out_height, *output_size)
    return Geometry(shape, size, stride, dilation, start_padding, output_size, window, depth)
