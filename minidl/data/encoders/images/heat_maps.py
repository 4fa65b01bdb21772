"""Projects a map over the network's input back onto the image that was resized to it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from PIL import Image

from minidl.data.encoders.images.resizing import ResizeOptions
from minidl.utils.shapes import Shape


@dataclass
class ResizedCanvas:
    """One image or stack, for inference. It implements the `HeatMapCanvas` protocol."""

    input_shape: Shape
    options: ResizeOptions
    read_previews: Callable[[], list[np.ndarray]]
    """Returns each page as gray or RGB bytes, at its original size."""
    suffix: str = ".png"
    page_index: int = 0

    @functools.cached_property
    def _previews(self) -> list[np.ndarray]:
        return self.read_previews()

    def get_image(self) -> np.ndarray:
        return self._previews[self.page_index]

    def project_map(self, values: np.ndarray, page_index: int) -> np.ndarray:
        """Return `values` (rows, columns) interpolated at a page's pixels, and 0 where it was cropped."""
        self.page_index = page_index
        height, width = self.get_image().shape[:2]
        extent = np.divide((height, width), self.input_shape[:2])  # the image's size over the input's
        if self.options.resize == "pad":
            extent /= extent.max()
        elif self.options.resize == "crop":
            extent /= extent.min() * self.options.crop_fraction
        else:
            extent[:] = 1
        (top, left), (bottom, right) = (1 + np.array([-extent, extent])) * values.shape / 2
        image = Image.fromarray(values.astype(np.float32)).transform(
            (width, height), Image.Transform.EXTENT, (left, top, right, bottom), Image.Resampling.BILINEAR
        )
        return np.asarray(image)

    def save(self, file: BinaryIO, pixels: np.ndarray) -> None:
        Image.fromarray(pixels).save(file, "PNG")
