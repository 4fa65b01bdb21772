"""Tiles with a margin of context, for a network that outputs only the center of its input.

If the margin covers the receptive field, no output pixel depends on where the tiles were cut.
"""

from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from minidl.config import Count, NonNegativeInt
from minidl.data.encoder import register_encoder
from minidl.data.encoders.images.encoder import ImageEncoder, InputItem
from minidl.data.samples import Samples
from minidl.formats.image_writing import select_image_suffix, write_image
from minidl.layers import TensorSpec
from minidl.utils.shapes import Shape

TILE_ALIGNMENT = 8  # tiles start at multiples of this, so that all have one phase under strides up to it


class TileAxis(NamedTuple):
    """The tiles along one axis of an image. The last one moves back, so that it is not mostly padding."""

    length: int
    step: int
    """The length of a tile without its margins."""
    starts: np.ndarray

    @classmethod
    def create(cls, length: int, step: int, scale: int = 1) -> TileAxis:
        """Return the axis of an input of `length`, or that of its output, which is `scale` times as long."""
        last_start = max(length + -length % TILE_ALIGNMENT - step, 0)
        return cls(length * scale, step * scale, np.arange(0, length, step).clip(max=last_start) * scale)

    def get_tile_indices(self, margin: int) -> np.ndarray:
        """Return (tiles, step + 2 * margin) indices into the image, which is mirrored at its borders."""
        indices = (self.starts[:, None] + np.arange(-margin, self.step + margin)) % (2 * self.length)
        return np.minimum(indices, 2 * self.length - 1 - indices)

    def get_stitching_indices(self) -> np.ndarray:
        """Return (length,) indices into the tiles, laid end to end without margins."""
        shifts = np.arange(len(self.starts)) * self.step - self.starts
        return np.arange(self.length) + shifts.repeat(self.step)[: self.length]

    def get_stitching_mask(self) -> np.ndarray:
        """Return (tiles, step), true at the positions that go into the stitched image."""
        return np.isin(np.arange(len(self.starts) * self.step), self.get_stitching_indices()).reshape(
            -1, self.step
        )


def cut_tiles(image: np.ndarray, axes: list[TileAxis], margin: int = 0) -> np.ndarray:
    """Return the (tiles, height, width, channels) of `image`, row by row."""
    rows, columns = (axis.get_tile_indices(margin) for axis in axes)
    tiles = image.take(rows, 0).take(columns, 2).swapaxes(1, 2)
    return tiles.reshape(-1, *tiles.shape[2:])


class MarginCanvas:
    """Stitches and saves the output tiles of one image or stack. It implements `MaskCanvas`."""

    is_single_tile = False

    def __init__(self, output_axes: list[TileAxis], page_count: int) -> None:
        self.output_axes = output_axes
        self.page_count = page_count
        self.suffix = ""  # it depends on the output, so `stitch` sets it

    def stitch(self, tiles: Iterator[np.ndarray]) -> np.ndarray:
        """Return the image that has the output `tiles`. A stack has a leading page axis."""
        rows, columns = self.output_axes
        grid = np.stack(list(tiles))
        channel_shape = grid.shape[3:]
        grid = grid.reshape(self.page_count, len(rows.starts), -1, *grid.shape[1:]).swapaxes(2, 3)
        pages = grid.reshape(self.page_count, len(rows.starts) * rows.step, -1, *channel_shape)
        pages = pages.take(rows.get_stitching_indices(), 1).take(columns.get_stitching_indices(), 2)
        self.suffix = select_image_suffix(pages)
        return pages[0] if self.page_count == 1 else pages

    def get_image(self) -> np.ndarray:
        raise NotImplementedError("an output image has no overlay")

    def save(self, file: BinaryIO, pixels: np.ndarray) -> None:
        write_image(file, pixels[None] if self.page_count == 1 else pixels)


@register_encoder("margin_tiles")
class MarginEncoder(ImageEncoder):
    """Images of any size, in tiles whose centers cover them."""

    margin: NonNegativeInt = 0
    """The pixels on each side of a tile that have no output."""
    scale: Count = 1
    """The output pixels for each input pixel, along each axis."""

    @property
    def center_size(self) -> Shape:
        """The height and width of a tile without its margins."""
        return tuple(side - 2 * self.margin for side in self.shape[:2])

    def list_axes(self, input_size: Shape, scale: int = 1) -> list[TileAxis]:
        """Return the rows and the columns of tiles for an image of `input_size`, enlarged by `scale`."""
        lengths = zip(input_size[:2], self.center_size, strict=True)
        return [TileAxis.create(length, step, scale) for length, step in lengths]

    def cut_input_tiles(self, pages: list[np.ndarray]) -> np.ndarray:
        """Return the raw samples (tiles, *shape) of `pages`, each (height, width, channels)."""
        return np.concatenate([cut_tiles(page, self.list_axes(page.shape), self.margin) for page in pages])

    def _decode_tiles(self, item: InputItem) -> Samples:
        pages, size = self._read_full_pages(item, keep_size=False)
        canvas = MarginCanvas(self.list_axes(size, self.scale), len(pages))
        return Samples(self.cut_input_tiles(pages), canvas=canvas)

    def picture(self, raw: np.ndarray) -> np.ndarray:
        height, width = self.center_size
        center = raw[0, self.margin :, self.margin :][:height, :width]
        return self._render_preview(center.repeat(self.scale, 0).repeat(self.scale, 1))

    # ONNX export. The graph cuts and stitches the tiles as `TileAxis` does, so it takes any size.

    def get_onnx_inputs(self, name: str) -> dict[str, TensorSpec]:
        return {name: TensorSpec((-1, -1, self.shape[-1]))}

    def get_client_steps(self) -> dict[str, Any]:
        return {"decode": "upright, alpha over white, gray or RGB from 0 to 255 (16-bit values / 257)"}

    def _export_axis(self, graph: Any, images: str, axis: int) -> tuple[str, str]:
        """Return the scalar length of the spatial `axis` of `images`, and its tiles' (tiles,) starts."""
        op = graph.op
        step = self.center_size[axis]
        length = op("Gather", op("Shape", images), axis + 1)
        aligned_length = op("Add", length, op("Mod", op("Neg", length), TILE_ALIGNMENT))
        last_start = op("Max", op("Sub", aligned_length, step), 0)
        return length, op("Min", op("Range", 0, length, step), last_start)

    def export_onnx(self, graph: Any, *inputs: str) -> str:
        op = graph.op
        (images,) = inputs
        tiles = images
        for axis in (1, 0):
            length, starts = self._export_axis(graph, images, axis)
            offsets = np.arange(self.shape[axis]) - self.margin
            period = op("Mul", length, 2)
            indices = op("Mod", op("Add", op("Unsqueeze", starts, [1]), offsets), period)
            indices = op("Min", indices, op("Sub", op("Sub", period, 1), indices))
            tiles = op("Gather", tiles, indices, axis=axis + 1)
        tiles = op("Reshape", op("Transpose", tiles, perm=[0, 1, 3, 2, 4, 5]), [-1, *self.shape])
        return super().export_onnx(graph, tiles)

    def export_stitching(self, graph: Any, images: str, tiles: str, tile_shape: Shape) -> str:
        """Return (N, height, width, channels) for the graph's input `images`, from their output `tiles`."""
        op = graph.op
        axes = [self._export_axis(graph, images, axis) for axis in (0, 1)]
        tile_counts = [op("Shape", starts) for _, starts in axes]
        grid = op("Reshape", tiles, op("Concat", [-1], *tile_counts, tile_shape, axis=0))
        grid = op("Transpose", grid, perm=[0, 1, 3, 2, 4, 5])
        grid_height = op("Mul", tile_counts[0], tile_shape[0])
        stitched = op("Reshape", grid, op("Concat", [0], grid_height, [-1, tile_shape[-1]], axis=0))
        for axis, (length, starts) in enumerate(axes):
            shifts = op("Mul", op("Sub", op("Range", 0, length, self.center_size[axis]), starts), self.scale)
            positions = op("Range", 0, op("Mul", length, self.scale), 1)
            indices = op("Add", positions, op("Gather", shifts, op("Div", positions, tile_shape[axis])))
            stitched = op("Gather", stitched, indices, axis=axis + 1)
        return stitched

    def generate_onnx_samples(
        self, rng: np.random.Generator, count: int
    ) -> tuple[list[np.ndarray], np.ndarray]:
        height, width = self.center_size  # an image of one tile, whose output needs no stitching in NumPy
        images = self.generate_inputs(rng, count)[:, :height, :width]
        return [images], self.standardize(self.cut_input_tiles(list(images)))
