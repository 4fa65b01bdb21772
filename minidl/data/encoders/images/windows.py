"""The encoder of images for detection. It records the window of the image that each input shows."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from minidl.data.encoder import register_encoder
from minidl.data.encoders.images.encoder import ImageEncoder, ImageSource, InputItem
from minidl.data.encoders.images.onnx_export import export_letterbox
from minidl.data.encoders.images.resizing import ResizeOptions, pad_image, resize_image
from minidl.data.encoders.images.tiling import list_overlapping_starts
from minidl.data.manifest import Decoder
from minidl.data.samples import Samples
from minidl.errors import UserError
from minidl.formats.coco_ids import CocoIndex
from minidl.formats.raster import DecodedImage, get_image_size

_SCALE_STEP = 4  # between scales: an object that is too large for the tiles' overlap is still 10 pixels wide


@dataclass
class WindowCanvas:
    """The windows of one image, for inference. It implements the `BoxCanvas` protocol."""

    name: str
    windows: np.ndarray
    coco_index: CocoIndex
    read_previews: Callable[[], list[np.ndarray]]
    suffix: str = ".png"

    def get_image(self) -> np.ndarray:
        """Return the input as gray or RGB bytes, at its original size."""
        return self.read_previews()[0]

    def find_coco_ids(self) -> tuple[Any, dict[str, Any]]:
        return self.coco_index.find_ids(self.name)

    def save(self, file: BinaryIO, pixels: np.ndarray) -> None:
        Image.fromarray(pixels).save(file, "PNG")


@register_encoder("image_windows")
class WindowEncoder(ImageEncoder):
    """Images that are letterboxed, stretched, or cut into overlapping tiles at several scales."""

    def read_page(self, source: ImageSource, name: str) -> DecodedImage:
        """Return the only page of `source`, at its own size."""
        pages = self.read_pages(source, name)
        if len(pages) > 1:
            raise UserError(f"{name} has {len(pages)} pages, but boxes need one; save each as its own file")
        return pages[0]

    def cut_tiles(self, page: DecodedImage, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the raw samples (tiles, *shape) of `page`, and their windows (tiles, 6)."""
        image_size = get_image_size(page)
        tile_height, tile_width = self.shape[:2]
        tiles, windows = [], []
        for options in self._iterate_scales(image_size):
            resized = resize_image(page, self.shape, options, name)
            padded = pad_image(resized, self.shape)
            padding = np.subtract(padded.shape[:2], resized.shape[:2]) // 2
            scale = np.divide(image_size, resized.shape[:2])
            starts = map(list_overlapping_starts, padded.shape[:2], self.shape[:2], strict=True)
            for top, left in itertools.product(*starts):
                tiles.append(padded[top : top + tile_height, left : left + tile_width])
                corners = ([[top, left], [top + tile_height, left + tile_width]] - padding) * scale
                windows.append([*corners[:, ::-1].ravel(), *image_size[::-1]])
        return np.stack(tiles), np.array(windows)

    def _iterate_scales(self, image_size: tuple[int, int]) -> Iterator[ResizeOptions]:
        """Yield the resizing of each scale, from the finest to one that shows the whole image."""
        assert self.framing is not None
        yield self.framing
        if np.less_equal(self.framing.compute_resized_size(image_size, self.shape), self.shape[:2]).all():
            return
        options = self.framing.get_option_values()
        fitting_zoom = np.divide(self.shape[:2], image_size).min()
        while options["zoom"] / _SCALE_STEP > fitting_zoom:
            options["zoom"] /= _SCALE_STEP
            yield ResizeOptions(**options)
        yield ResizeOptions(**options | {"resize": "pad"})

    def _create_tile_decoder(self) -> Decoder[InputItem]:
        return functools.partial(self._decode_windows, CocoIndex())

    def _decode_windows(self, coco_index: CocoIndex, item: InputItem) -> Samples:
        (name,), source, _ = item
        tiles, windows = self.cut_tiles(self.read_page(self._validate_source(source, name), name), name)
        read_previews = functools.partial(self._read_previews, item)
        return Samples(tiles, canvas=WindowCanvas(name, windows, coco_index, read_previews))

    def export_window(self, graph: Any, images: str) -> str:
        """Return the (6,) window that the network sees of the graph's input `images`."""
        op = graph.op
        input_size = np.array(self.shape[:2], float)
        options = self._get_exported_resize_options() or ResizeOptions(resize="stretch")
        image_size, resized_size, padding = export_letterbox(graph, images, self.shape, options)
        scale = op("Div", image_size, resized_size)
        corners = [op("Mul", op("Sub", corner, padding), scale) for corner in (0 * input_size, input_size)]
        return op("Gather", op("Concat", *corners, image_size, axis=0), [1, 0, 3, 2, 5, 4])
