"""Chooses the scale, the tile size and the training length for images with target images."""

import collections
import math
from typing import Any

import numpy as np

from minidl.autoconfig.image_statistics import compute_image_statistics
from minidl.autoconfig.profile import BackboneSpec, DatasetProfile
from minidl.data.encoders.images.margins import TILE_ALIGNMENT
from minidl.data.encoders.images.resizing import ResizeOptions, resize_image
from minidl.data.source import InitOptions
from minidl.data.sources.image_pairs import INSPECTED_PAIR_COUNT, ImagePairSource
from minidl.data.sources.masks.layout import ImageMaskPair
from minidl.data.workers import inspect_sample
from minidl.diagnostics import report_info, report_warning
from minidl.errors import UserError
from minidl.formats.image import read_image_pages
from minidl.formats.raster import get_image_size
from minidl.layers import TensorSpec
from minidl.tasks import Proposal
from minidl.tasks.image_to_image import TASK_TYPE
from minidl.utils.formatting import format_count

_MAX_FEATURE_SIDE = 48  # of a tile's center, in the network's own resolution
_INNER_CONVOLUTION_COUNT = 7  # in the recipe, after the first. Each crops a feature on every side
_MAX_AUGMENTED_TILE_COUNT = 1000  # more tiles are seen too seldom to be memorized
# The test of symmetry fits blocks of 2x2 pixels, as in a sensor's mosaic, from windows of 6x6 around them.
_BLOCK_SIDE = 2
_WINDOW_SIDE = 6
_FITTED_SIDE = 128  # of each image, which gives enough windows
_MAX_FLIPPED_ERROR_RATIO = 1.1  # overfitting alone gives a few percent


def profile_dataset(source: ImagePairSource, init_options: InitOptions) -> DatasetProfile:
    listing = source.list_pairs()
    if listing.errors:
        count = format_count(len(listing.errors), "unpaired file")
        report_warning("files-unpaired", f"{count} will stop training: {listing.errors[0]}")
    pairs = listing.splits.get("train", listing.pairs)
    inputs = compute_image_statistics([pair.image_path for pair in pairs], "slices")
    targets = compute_image_statistics([pair.mask_paths[0] for pair in pairs], "slices")
    message = f"{len(listing.pairs):,} {inputs.describe()}, whose targets are {targets.describe()}."
    report_info("dataset-summary", message)
    scale = source.scale if source.scale > 1 else _infer_scale(pairs)

    stride = 2 if scale == 1 else 1  # the network runs at half the output's resolution, or less
    margin = 1 + stride * _INNER_CONVOLUTION_COUNT
    tile_size = []
    tile_count = len(pairs) * inputs.mean_slice_count
    for length in (inputs.height, inputs.width):
        center_length = min(stride * _MAX_FEATURE_SIDE, TILE_ALIGNMENT * math.ceil(length / TILE_ALIGNMENT))
        tile_size.append(center_length + 2 * margin)
        tile_count *= math.ceil(length / center_length)
    arguments: dict[str, Any] = {
        "stride": stride,
        "first_size": stride + 2,
        "factor": stride * scale,
        "subpixel_count": targets.channel_count * (stride * scale) ** 2,
        "channel_count": targets.channel_count,
        "keeps_channels": inputs.channel_count == targets.channel_count,
        "changes_channels": inputs.channel_count != targets.channel_count,
        "scale": scale,
        "is_upscaled": scale > 1,
    }
    spec = BackboneSpec(TensorSpec((*tile_size, inputs.channel_count)), "image_to_image", arguments)
    description = "Predictions have their input's size" + (f" times {scale}." if scale > 1 else ".")
    proposal = Proposal(TASK_TYPE, targets.channel_count, "mse", description, is_dense=True)
    options: dict[str, Any] = {
        "pairing": listing.pairing,
        "scale": scale,
        "pixel_type": source.infer_pixel_type(listing),
    }
    if tile_count <= _MAX_AUGMENTED_TILE_COUNT:
        options["augment"] = _choose_flips(pairs, scale, inputs.channel_count, targets.channel_count)
    return DatasetProfile(round(tile_count), {"image": spec}, {"output": proposal}, options)


def _infer_scale(pairs: list[ImageMaskPair]) -> int:
    """Return the most common integer factor from an input's size to its target's, in a sample of `pairs`."""

    def measure_scale(pair: ImageMaskPair) -> int:
        height, width = get_image_size(read_image_pages(pair.image_path)[0])
        target_height, target_width = get_image_size(read_image_pages(pair.mask_paths[0])[0])
        scale = target_height // height
        if (target_height, target_width) != (scale * height, scale * width):
            raise UserError(
                f"{pair.mask_paths[0]}: the target is {target_width}x{target_height}; expected its input's "
                f"size, {width}x{height}, or an integer multiple"
            )
        return scale

    scales = inspect_sample(measure_scale, pairs, INSPECTED_PAIR_COUNT)
    return collections.Counter(scales).most_common(1)[0][0]


def _choose_flips(
    pairs: list[ImageMaskPair], scale: int, input_channel_count: int, target_channel_count: int
) -> dict[str, bool]:
    """Return the flip options under which the best linear filter works as well, unlike for a motion blur."""

    def read_pixels(path: str, channel_count: int) -> np.ndarray:
        return resize_image(
            read_image_pages(path)[0], (1, 1, channel_count), ResizeOptions(resize="tile"), path
        )

    def cut_windows(pair: ImageMaskPair) -> list[np.ndarray]:
        """Return views of the input's windows and the target's: (rows, columns, channels, side, side)."""
        image = read_pixels(pair.image_path, input_channel_count)
        target = read_pixels(pair.mask_paths[0], target_channel_count)
        if min(image.shape[:2]) < _WINDOW_SIDE or target.shape[:2] != tuple(
            np.multiply(image.shape[:2], scale)
        ):
            return []
        all_windows = []
        for pixels, factor in ((image, 1), (target, scale)):
            corner = pixels[: _FITTED_SIDE * factor, : _FITTED_SIDE * factor]
            windows = np.lib.stride_tricks.sliding_window_view(corner, (_WINDOW_SIDE * factor,) * 2, (0, 1))
            all_windows.append(windows[:: _BLOCK_SIDE * factor, :: _BLOCK_SIDE * factor])
        return all_windows

    usable_results = list(filter(None, inspect_sample(cut_windows, pairs, INSPECTED_PAIR_COUNT)))
    if not usable_results:
        return {}
    border = (_WINDOW_SIDE - _BLOCK_SIDE) // 2 * scale
    windows = np.concatenate([np.concatenate(grid) for grid, _ in usable_results])
    blocks = np.concatenate(
        [np.concatenate(grid[..., border:-border, border:-border]) for _, grid in usable_results]
    )

    def flatten_pair(flipped_axes: tuple[int, ...]) -> list[np.ndarray]:
        matrices = [np.flip(array, flipped_axes).reshape(len(array), -1) for array in (windows, blocks)]
        return [matrix - matrix.mean(0, float) for matrix in matrices]

    features, outputs = flatten_pair(())
    weights = np.linalg.lstsq(features.T @ features, features.T @ outputs)[0]
    max_error = _MAX_FLIPPED_ERROR_RATIO * np.square(features @ weights - outputs).mean()
    flips = {}
    for option, axis in (("flip", -1), ("vertical_flip", -2)):
        features, outputs = flatten_pair((axis,))
        flips[option] = bool(np.square(features @ weights - outputs).mean() <= max_error)
    return flips
