"""Bilinear and nearest-neighbor interpolation."""

from typing import Literal

import numpy as np

from minidl.config import Count, Pair, Positive, to_pair
from minidl.config.annotations import MAX_COUNT
from minidl.kernels.bilinear import compute_nearest_indices, resample_images
from minidl.layers import Exporter, Layer, Shape, register_layer

_SIZE_DECIMALS = 6  # a scaled size is rounded first, because 100 * 0.29 is just under 29 in binary


@register_layer("bilinear_interp")
class BilinearInterp(Layer):
    """Resizes an image by bilinear or nearest-neighbor interpolation, without antialiasing.

    Give exactly one of `out_size`, `out_size_x` with `out_size_y`, `scale` and `size_of`.
    """

    out_size_x: Count | None = None
    """The output width, given with out_size_y."""
    out_size_y: Count | None = None
    """The output height."""
    out_size: Pair | None = None
    """The output size: one number for a square, or [height, width]."""
    scale: Positive | tuple[Positive, Positive] | None = None
    """The scale factor: one number, or [vertical, horizontal]. The output size is rounded down."""
    size_of: str | None = None
    """An earlier layer whose height and width the output takes."""
    align_corners: bool = True
    """Whether the centers of the corner pixels are aligned, as in Paddle. False is the half-pixel rule."""
    mode: Literal["bilinear", "nearest"] = "bilinear"
    """`nearest` copies the pixel at floor(index * input size / output size), and ignores `align_corners`."""

    recorded = True
    keeps_inputs = False
    onnx_channels = "first"

    def validate(self) -> None:
        if (self.out_size_x is None) != (self.out_size_y is None):
            raise ValueError("out_size_x and out_size_y go together; for a square, use out_size")
        size_options = (self.out_size_x, self.out_size, self.scale, self.size_of)
        if sum(option is not None for option in size_options) != 1:
            raise ValueError("give exactly one of: out_size_x with out_size_y, out_size, scale, size_of")

    def get_shape_sources(self) -> list[str]:
        return [] if self.size_of is None else [self.size_of]

    def setup(self, shape: Shape) -> Shape:
        if len(shape) != 3:
            advice = "; give it an image_conf" if len(shape) == 1 else ""
            raise ValueError(f"the input must be an image, not of shape {shape}{advice}")
        self.output_shape = (*self._compute_output_size(shape[0], shape[1]), shape[2])
        return self.output_shape

    def _compute_output_size(self, height: int, width: int) -> Shape:
        """Return the output's height and width for an input of `height` and `width`."""
        if self.size_of is not None:
            source_shape = self.source_shapes[self.size_of]
            if len(source_shape) != 3:
                raise ValueError(f"size_of must name an image, not a layer of shape {source_shape}")
            return source_shape[:2]
        if self.scale is not None:
            scale_y, scale_x = self.scale if isinstance(self.scale, tuple) else (self.scale, self.scale)
            new_height = round(height * scale_y, _SIZE_DECIMALS)
            new_width = round(width * scale_x, _SIZE_DECIMALS)
            if min(new_height, new_width) < 1 or max(new_height, new_width) > MAX_COUNT:
                raise ValueError(
                    f"scale {self.scale} turns {height}x{width} pixels into {new_height:g}x{new_width:g}"
                )
            return int(new_height), int(new_width)
        return to_pair(self.out_size or (self.out_size_y or 0, self.out_size_x or 0))

    def forward(self, x: np.ndarray) -> np.ndarray:
        y = self.buffer((len(x), *self.output_shape))
        return resample_images(x, y, self.align_corners, nearest=self.mode == "nearest")

    def backward(self, dy: np.ndarray, x: np.ndarray) -> np.ndarray:
        dx = self.buffer(x.shape)
        return resample_images(dy, dx, self.align_corners, backward=True, nearest=self.mode == "nearest")

    def export_onnx(self, graph: Exporter, x: str) -> str:
        alignment = "align_corners" if self.align_corners else "half_pixel"
        attributes = {"mode": "linear", "coordinate_transformation_mode": alignment}
        if self.mode == "nearest":
            height, width, _ = graph.input_shapes[0]
            rows = compute_nearest_indices(height, self.output_shape[0])
            columns = compute_nearest_indices(width, self.output_shape[1])
            if not (_is_uniform_repetition(rows, height) and _is_uniform_repetition(columns, width)):
                # At a fractional scale, runtimes round some positions differently.
                return graph.op("Gather", graph.op("Gather", x, rows, axis=2), columns, axis=3)
            attributes = {
                "mode": "nearest",
                "coordinate_transformation_mode": "asymmetric",
                "nearest_mode": "floor",
            }
        sizes = graph.op("Concat", graph.op("Shape", x, end=2), self.output_shape[:2], axis=0)
        return graph.op("Resize", x, "", "", sizes, **attributes)


def _is_uniform_repetition(indices: np.ndarray, size: int) -> bool:
    """Return whether `indices` repeats each of range(size) equally often."""
    return np.array_equal(indices, np.arange(size).repeat(len(indices) // size))
