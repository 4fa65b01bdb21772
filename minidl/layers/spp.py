"""Spatial pyramid pooling (He et al., 2014)."""

import itertools
import math
from typing import Annotated, Literal

import numpy as np

from minidl.config import Limits
from minidl.kernels.pool import pool_regions
from minidl.layers import Exporter, Layer, Shape, register_layer
from minidl.layers.windows import to_image_shape


def _split_axis(size: int, bin_count: int) -> list[tuple[int, int]]:
    """Return the (start, stop) of `bin_count` bins that cover an axis, as in PyTorch's adaptive pooling."""
    return [
        (index * size // bin_count, math.ceil((index + 1) * size / bin_count)) for index in range(bin_count)
    ]


@register_layer("spp")
class SpatialPyramidPool(Layer):
    """Spatial pyramid pooling over grids of 1x1, 2x2, 4x4... cells, whatever the input's height and width.

    The output is a vector that holds one grid after another, each in channel, row, column order.
    """

    pyramid_height: Annotated[int, Limits(ge=1, le=8)] = 3
    """The number of pyramid levels."""
    pool_type: Literal["max", "avg"] = "max"
    """Max pooling or average pooling in each cell."""

    recorded = True
    onnx_channels = "first"

    def setup(self, shape: Shape) -> Shape:
        self.image_shape = to_image_shape(shape)
        height, width, channels = self.image_shape
        # A cell is its row range, its column range, its first output index and the stride between channels.
        cells: list[tuple[int, ...]] = []
        for level in range(self.pyramid_height):
            row_ranges = _split_axis(height, 2**level if len(shape) == 3 else 1)
            grid = list(itertools.product(row_ranges, _split_axis(width, 2**level)))
            level_start = len(cells) * channels
            for index, (row_range, column_range) in enumerate(grid):
                cells.append((*row_range, *column_range, level_start + index, len(grid)))
        self.cells = np.array(cells, np.intp)
        return (len(cells) * channels,)

    def forward(self, x: np.ndarray) -> np.ndarray:
        y = self.buffer((len(x), len(self.cells) * x.shape[-1]))
        return pool_regions(
            self.cells, self.pool_type == "max", x.reshape(len(x), *self.image_shape), None, y
        )

    def backward(self, dy: np.ndarray, x: np.ndarray) -> np.ndarray:
        dx = self.buffer(x.shape)
        return pool_regions(self.cells, self.pool_type == "max", x.reshape(len(x), *self.image_shape), dy, dx)

    def export_onnx(self, graph: Exporter, x: str) -> str:
        reduction = "ReduceMax" if self.pool_type == "max" else "ReduceMean"
        levels = []
        for level in range(self.pyramid_height):
            grid = x
            for axis, size in enumerate(graph.input_shapes[0][:-1], 2):
                bins = []
                for start, stop in _split_axis(size, 2**level):
                    values = graph.op("Slice", grid, [start], [stop], [axis])
                    bins.append(graph.op(reduction, values, axes=[axis]))
                grid = graph.op("Concat", *bins, axis=axis)
            levels.append(graph.op("Flatten", grid))
        return graph.op("Concat", *levels, axis=1)
