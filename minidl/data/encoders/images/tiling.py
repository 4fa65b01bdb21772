"""Cuts images into tiles for a segmentation network, and stitches the tiles' masks back together."""

import itertools
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from minidl.utils.shapes import Shape

_OVERLAP_DIVISOR = 4  # at inference, tiles overlap by a quarter, since their borders lack context


class _TileSpan(NamedTuple):
    """A tile's extent along one axis."""

    start: int
    kept: slice
    """The part of the tile that goes into the stitched mask."""


def resize_mask(mask: np.ndarray, size: Shape) -> np.ndarray:
    """Return `mask` (height, width, ...) at `size` by nearest-neighbor sampling, which creates no label."""
    if mask.shape[:2] == size:
        return mask
    rows = (2 * np.arange(size[0]) + 1) * mask.shape[0] // (2 * size[0])
    columns = (2 * np.arange(size[1]) + 1) * mask.shape[1] // (2 * size[1])
    return mask[rows][:, columns]


def _pad_to_tile(values: np.ndarray, tile_shape: Shape, fill_value: int | None = None) -> np.ndarray:
    """Pad the bottom and right of `values` to at least `tile_shape`, with `fill_value` or by reflection."""
    missing_rows = max(0, tile_shape[0] - values.shape[0])
    missing_columns = max(0, tile_shape[1] - values.shape[1])
    if not missing_rows and not missing_columns:
        return values
    pad_widths = [(0, missing_rows), (0, missing_columns), (0, 0)][: values.ndim]
    if fill_value is None:
        return np.pad(values, pad_widths, "symmetric")
    return np.pad(values, pad_widths, constant_values=fill_value)


def _list_tile_starts(length: int, tile_length: int, overlap: int = 0) -> list[int]:
    """Return where the tiles start along one axis. The last tile ends at `length`."""
    return [*range(0, length - tile_length, tile_length - overlap), length - tile_length]


def list_overlapping_starts(length: int, tile_length: int) -> list[int]:
    """Return where the tiles start along one axis, if they overlap as inference needs."""
    return _list_tile_starts(length, tile_length, tile_length // _OVERLAP_DIVISOR)


def _list_tile_spans(length: int, tile_length: int) -> list[_TileSpan]:
    """Return overlapping tiles along one axis, whose kept parts meet in the middle of each overlap."""
    starts = list_overlapping_starts(length, tile_length)
    seams = [(start + tile_length + next_start) // 2 for start, next_start in itertools.pairwise(starts)]
    spans = []
    for start, (low, high) in zip(starts, itertools.pairwise([0, *seams, length]), strict=True):
        spans.append(_TileSpan(start, slice(low - start, high - start)))
    return spans


def iterate_training_tiles(
    image: np.ndarray, mask: np.ndarray, tile_shape: Shape
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each tile of `image` (height, width, channels) with its part of `mask`, resized to match.

    Padding, and pixels that an earlier tile covers, have the class id -1, so that each pixel counts once.
    """
    mask = _pad_to_tile(resize_mask(mask, image.shape[:2]), tile_shape, fill_value=-1)
    image = _pad_to_tile(image, tile_shape)
    tile_height, tile_width = tile_shape[:2]
    for top in _list_tile_starts(mask.shape[0], tile_height):
        for left in _list_tile_starts(mask.shape[1], tile_width):
            window = np.s_[top : top + tile_height, left : left + tile_width]
            yield image[window], mask[window].copy()
            mask[window] = -1


class TileCanvas:
    """The overlapping tiles of one image or stack, for inference. It implements the `Canvas` protocol."""

    def __init__(
        self,
        pages: list[np.ndarray],
        original_size: Shape,
        tile_shape: Shape,
        palette: list[int],
        read_previews: Callable[[], list[np.ndarray]],
    ) -> None:
        """`pages` are (height, width, channels) of one size, at the network's scale.

        `read_previews` returns them as gray or RGB bytes at `original_size`. `palette` is for saved masks.
        """
        self.original_size = original_size
        self.palette = palette
        self.read_previews = read_previews
        self.page_count = len(pages)
        self.resized_size = pages[0].shape[:2]
        self.suffix = ".png" if self.page_count == 1 else ".tif"
        self.is_single_tile = self.page_count == 1 and original_size == self.resized_size == tile_shape[:2]
        tile_height, tile_width = tile_shape[:2]
        self.padded_size = max(self.resized_size[0], tile_height), max(self.resized_size[1], tile_width)
        row_spans = _list_tile_spans(self.padded_size[0], tile_height)
        column_spans = _list_tile_spans(self.padded_size[1], tile_width)
        self.spans = list(itertools.product(row_spans, column_spans))
        tiles = []
        for page in pages:
            padded_page = _pad_to_tile(page, tile_shape)
            for rows, columns in self.spans:
                tiles.append(padded_page[rows.start :, columns.start :][:tile_height, :tile_width])
        self.tiles = np.stack(tiles)

    def stitch(self, tiles: Iterator[np.ndarray]) -> np.ndarray:
        """Join one output for each of `self.tiles` at the original size. A stack has a leading page axis."""
        masks = [
            self._stitch_page(list(itertools.islice(tiles, len(self.spans)))) for _ in range(self.page_count)
        ]
        return masks[0] if self.page_count == 1 else np.stack(masks)

    def _stitch_page(self, tiles: list[np.ndarray]) -> np.ndarray:
        mask = np.empty((*self.padded_size, *tiles[0].shape[2:]), tiles[0].dtype)
        for (rows, columns), tile in zip(self.spans, tiles, strict=True):
            mask[rows.start :, columns.start :][rows.kept, columns.kept] = tile[rows.kept, columns.kept]
        height, width = self.resized_size
        return resize_mask(mask[:height, :width], self.original_size)

    def get_image(self) -> np.ndarray:
        """Return the input as gray or RGB bytes, with the axes of a stitched mask."""
        previews = self.read_previews()
        return previews[0] if self.page_count == 1 else np.stack(previews)

    def save(self, file: BinaryIO, mask: np.ndarray) -> None:
        """Write a stitched `mask` or overlay to `file`, in the format that `suffix` names."""
        if self.page_count > 1:
            from minidl.formats.tiff import write_tiff_stack  # tifffile is slow to import

            write_tiff_stack(file, mask, self.palette)
            return
        image = Image.fromarray(mask)
        if self.palette and image.mode == "L":
            image.putpalette(self.palette)
        image.save(file, "PNG")
