"""The typical size, channels and depth of a set of images."""

import math
from typing import NamedTuple

import numpy as np

from minidl.data.encoders.images.channels import stack_pages_as_channels
from minidl.data.workers import UnreadableFilesError, map_in_threads
from minidl.errors import UserError
from minidl.formats.image import read_image_pages
from minidl.formats.raster import DecodedImage, Raster, count_channels, get_image_size

_MAX_INSPECTED_FILE_COUNT = 64
# Aspect ratios are similar if this fraction of them is within this factor of the median one.
_ASPECT_RATIO_QUANTILE = 0.9
_MAX_ASPECT_RATIO_FACTOR = 2.1


class ImageStatistics(NamedTuple):
    height: int
    width: int
    channel_count: int
    mean_slice_count: float
    """For each file."""
    has_similar_aspect_ratios: bool
    """If so, stretching distorts all the images alike."""
    has_high_bit_depth: bool
    """Whether any image has more than 8 bits, and so an unknown range."""

    @property
    def side(self) -> float:
        """The side of a square with the typical area."""
        return math.sqrt(self.height * self.width)

    def describe(self) -> str:
        """Return a phrase such as "color images, typically 640x480"."""
        color_mode = {1: "gray", 3: "color"}.get(self.channel_count, f"{self.channel_count}-channel")
        noun = (
            "images" if self.mean_slice_count == 1 else f"stacks of about {self.mean_slice_count:,.0f} slices"
        )
        return f"{color_mode} {noun}, typically {self.width}x{self.height}"


def read_slices(path: str, page_role: str) -> list[DecodedImage]:
    """Return the slices of the file `path`. `page_role` is the source's `pages` option."""
    pages = read_image_pages(path)
    return [stack_pages_as_channels(pages, path)] if page_role == "channels" else pages


def compute_image_statistics(paths: list[str], page_role: str) -> ImageStatistics:
    """Decode an evenly spaced sample of `paths`. `page_role` is the source's `pages` option."""

    def measure_file(path: str) -> tuple[int, ...]:
        slices = read_slices(path, page_role)
        image = slices[0]
        has_high_bit_depth = isinstance(image, Raster) and image.values.dtype != np.uint8
        return *get_image_size(image), count_channels(image), len(slices), has_high_bit_depth

    sampled_paths = paths[:: math.ceil(len(paths) / _MAX_INSPECTED_FILE_COUNT)]
    results = list(map_in_threads(measure_file, sampled_paths, "inspecting"))
    measurements = [result for result in results if not isinstance(result, UserError)]
    if not measurements:
        raise UnreadableFilesError(list(map(str, results)), "No readable file is left")
    heights, widths, channel_counts, slice_counts, high_bit_depths = np.array(measurements).T
    height = int(np.median(heights))
    width = int(np.median(widths))
    log_distortions = np.abs(np.log(heights * width / (widths * height)))
    typical_distortion = np.quantile(log_distortions, _ASPECT_RATIO_QUANTILE)
    return ImageStatistics(
        height,
        width,
        _choose_channel_count(channel_counts),
        float(slice_counts.mean()),
        has_similar_aspect_ratios=bool(typical_distortion < math.log(_MAX_ASPECT_RATIO_FACTOR)),
        has_high_bit_depth=bool(high_bit_depths.any()),
    )


def _choose_channel_count(channel_counts: np.ndarray) -> int:
    """Return 3 for a mixture of gray and color. Other counts cannot be mixed, so the most common wins."""
    convertible_counts = channel_counts[np.isin(channel_counts, (1, 3))]
    if 2 * len(convertible_counts) > len(channel_counts):
        return int(convertible_counts.max())
    return int(np.bincount(channel_counts).argmax())
