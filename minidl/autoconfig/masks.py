"""Chooses the reading options, the tile size and the recipe for images with masks."""

import math
from typing import Any

import numpy as np

from minidl import hub
from minidl.autoconfig import arrays
from minidl.autoconfig.backbones import make_pretrained_prefix
from minidl.autoconfig.image_statistics import ImageStatistics, compute_image_statistics, read_slices
from minidl.autoconfig.images import (
    DEFAULT_BACKBONE,
    MAX_TOTAL_PATCH_COUNT,
    compute_input_size,
    get_normalization_options,
    select_image_backbone,
)
from minidl.autoconfig.mask_values import infer_mask_options
from minidl.autoconfig.profile import BackboneSpec, DatasetProfile
from minidl.data.encoders.images.tiling import resize_mask
from minidl.data.source import InitOptions
from minidl.data.sources.masks.label_map import LabelMap
from minidl.data.sources.masks.layout import ImageMaskPair
from minidl.data.sources.masks.source import MaskSource, read_class_ids
from minidl.data.sources.masks.values import read_masks
from minidl.data.workers import UnreadableFilesError, map_in_threads
from minidl.diagnostics import report_info, report_warning
from minidl.errors import UserError
from minidl.layers import TensorSpec
from minidl.tasks import Targets, propose_task
from minidl.tasks.segmentation import IGNORED_INDEX
from minidl.utils.formatting import format_count
from minidl.utils.names import format_names
from minidl.utils.shapes import Shape

_THUMBNAIL_COUNT = 16
_THUMBNAIL_SIZE = (32, 32)
_ZOOMED_SIDE = 384  # large images are scaled toward this, so that a tile has enough context
_MAX_UNZOOMED_SIDE = 1.5 * _ZOOMED_SIDE
_MIN_ZOOM = 0.25
_MIN_PRETRAINED_SIDE = 200  # a smaller image is unlike the scenes that the backbone was trained on
_MAX_DENSE_PATCH_COUNT = 2 * MAX_TOTAL_PATCH_COUNT
_PATCHES_PER_SIDE_RANGE = 16, 32
_MAX_SCRATCH_TILE_SIDE = 128
_SCRATCH_SIDE_MULTIPLE = 4  # the U-Net downsamples twice
_SCRATCH_AUGMENTATION = {"flip": True, "shift": 4, "brightness": 0.1}
_MAX_THIN_WIDTH = 12  # in input pixels; a decoder of patch features cannot resolve narrower structures
_MIN_ZOOMED_WIDTH = 6  # in pixels; an image is not scaled down so far that its structures are narrower
_MAX_THIN_TILE_SIDE = 126
_THIN_AUGMENTATION = {"flip": True, "vertical_flip": True, "shift": 4, "brightness": 0.1}


def profile_dataset(source: MaskSource, init_options: InitOptions) -> DatasetProfile:
    listing = source.list_pairs()
    pairs = listing.pairs
    if listing.errors:
        message = (
            f"{format_count(len(listing.errors), 'unpaired file')} will stop training: {listing.errors[0]}"
        )
        report_warning("files-unpaired", message)
    options: dict[str, Any] = {"layout": listing.layout, "pairing": listing.pairing}
    statistics = _inspect_images(source, pairs, options)
    is_annotated = pairs[0].annotation is not None
    report_info(
        "dataset-summary",
        f"{len(pairs):,} {statistics.describe()}, with {'annotations' if is_annotated else 'masks'}.",
    )
    if not (is_annotated or source.labels or source.is_binary):
        mask_paths = [path for pair in pairs for path in pair.mask_paths]
        options |= infer_mask_options(mask_paths, source.ignore, may_be_instances=source.objects is None)
    source = MaskSource(**source.get_option_values() | options)
    label_map = source.infer_label_map(pairs, source.classes)
    if len(label_map.labels) < 2:
        raise UserError(
            f"the masks hold only {format_names(label_map.labels)}; at least two labels are required"
        )
    if label_map.class_names:
        options |= {"classes": label_map.class_names, "background": label_map.class_names[0]}
    thumbnails, structure_width = _inspect_masks(pairs, label_map, source.pages)
    targets = Targets(thumbnails, label_map.class_names or list(label_map.labels), title="the masks")
    proposal = propose_task([targets], _THUMBNAIL_SIZE, init_options.task or "segmentation")
    slice_count = len(listing.splits.get("train", pairs)) * statistics.mean_slice_count
    spec, sample_count = _specify_network(
        source, statistics, structure_width, slice_count, init_options, options
    )
    return DatasetProfile(
        sample_count=sample_count, inputs={"image": spec}, outputs={"output": proposal}, data=options
    )


def _inspect_images(
    source: MaskSource, pairs: list[ImageMaskPair], options: dict[str, Any]
) -> ImageStatistics:
    """Return the images' statistics, and set `options["pages"]` if their pages turn out to be channels."""
    image_paths = [pair.image_path for pair in pairs]
    statistics = compute_image_statistics(image_paths, source.pages)
    if statistics.mean_slice_count == 1 or pairs[0].annotation or len(read_masks(pairs[0].mask_paths[0])) > 1:
        return statistics
    options["pages"] = "channels"
    report_info("pages-as-channels", "An image has several pages and one mask, so its pages are channels.")
    return compute_image_statistics(image_paths, "channels")


def _inspect_masks(
    pairs: list[ImageMaskPair], label_map: LabelMap, page_role: str
) -> tuple[np.ndarray, float]:
    """Return the class ids of a sample of `pairs`, as (count, *_THUMBNAIL_SIZE), and its structure width."""

    def inspect_mask(pair: ImageMaskPair) -> tuple[np.ndarray, np.ndarray]:
        mask = read_class_ids(pair, read_slices(pair.image_path, page_role), label_map)[0]
        return resize_mask(mask, _THUMBNAIL_SIZE), measure_classes(mask, len(label_map.labels))

    results = list(map_in_threads(inspect_mask, pairs[:: len(pairs) // _THUMBNAIL_COUNT + 1], "inspecting"))
    inspected = [result for result in results if not isinstance(result, UserError)]
    if not inspected:
        raise UnreadableFilesError(list(map(str, results)), "No readable file is left")
    thumbnails, measurements = zip(*inspected, strict=True)
    return np.stack(thumbnails), estimate_structure_width(*np.sum(measurements, 0))


def measure_classes(mask: np.ndarray, class_count: int) -> np.ndarray:
    """Return (2, class_count): each class's area and perimeter, in pixels, in the class ids `mask`."""
    edge_ids = []
    for rows in (mask, mask.T):
        is_edge = rows[1:] != rows[:-1]
        edge_ids += [rows[1:][is_edge], rows[:-1][is_edge]]
    areas, edge_counts = (
        np.bincount(ids[ids != IGNORED_INDEX], minlength=class_count) for ids in (mask, np.concat(edge_ids))
    )
    # Averaged over its directions, a boundary crosses 4 / pi pixel edges for each unit of length.
    return np.stack([areas, edge_counts * math.pi / 4])


def estimate_structure_width(areas: np.ndarray, perimeters: np.ndarray) -> float:
    """Return the lower median of the classes' widths, without the largest class, which is the background.

    A width is twice the area over the perimeter: the thickness of a line, or the radius of a disk.
    """
    is_measured = perimeters > 0
    is_measured[areas.argmax()] = False
    if not is_measured.any():
        return math.inf
    return float(np.quantile(2 * areas[is_measured] / perimeters[is_measured], 0.5, method="lower"))


def _specify_network(
    source: MaskSource,
    statistics: ImageStatistics,
    structure_width: float,
    slice_count: float,
    init_options: InitOptions,
    options: dict[str, Any],
) -> tuple[BackboneSpec, int]:
    """Return the network and its number of training samples, and add what it requires to `options`."""
    resize, zoom = source.resize, source.zoom
    has_default_resizing = resize == "tile" and zoom == 1
    if has_default_resizing and statistics.side > _MAX_UNZOOMED_SIDE:
        zoom = max(_MIN_ZOOM, _ZOOMED_SIDE / statistics.side, _MIN_ZOOMED_WIDTH / structure_width)
        zoom = float(f"{min(zoom, 1):.2g}")
    is_thin = structure_width * zoom <= _MAX_THIN_WIDTH
    zoomed_side = statistics.side * zoom
    backbone = _select_dense_backbone(statistics, zoomed_side, slice_count, init_options.pretrained)
    if has_default_resizing and backbone and not is_thin and zoomed_side <= _MAX_UNZOOMED_SIDE:
        resize = "stretch" if statistics.has_similar_aspect_ratios else "pad"
        options["resize"] = resize
    elif has_default_resizing and zoom != 1:
        options["zoom"] = zoom
        report_info(
            "image-zoom",
            f"Images are scaled by {zoom}; raise `zoom` if some objects are only a few pixels wide.",
        )
    patch_size = backbone.patch_size if backbone else None
    size, tile_count = _choose_input_size(statistics, zoom, resize == "tile", patch_size, is_thin)
    extent = "at a time; larger images are tiled" if resize == "tile" else "of the whole image"
    report_info("input-shape", f"The input is {size[1]}x{size[0]} pixels {extent}.")
    sample_count = round(slice_count * tile_count)
    if backbone:
        options |= get_normalization_options(backbone, statistics)
        layers = backbone.get_layers(backbone.feature_levels[-1].layer)
        # With thin structures, the U-Net takes most of the time, so int8 would save little.
        prefix = make_pretrained_prefix(backbone, layers, int8=not is_thin)
        if is_thin:
            options["augment"] = _choose_thin_augmentation(size, structure_width)
        recipe = "thin_masks" if is_thin else "scene"
        return BackboneSpec(TensorSpec((*size, 3)), recipe, prefix_network=prefix), sample_count
    options["augment"] = dict(_SCRATCH_AUGMENTATION)
    spec = arrays.select_backbone((*size, statistics.channel_count), True, sample_count)
    spec.arguments["mirrored"] = True
    return spec, sample_count


def _choose_thin_augmentation(size: Shape, structure_width: float) -> dict[str, Any]:
    """Return `data.augment` for thin structures in inputs of `size`, and report the choice."""
    report_info(
        "thin-structures",
        f"The structures are about {structure_width:.1f} pixels wide, so a U-Net supplies the detail. "
        "Images are flipped and turned at random; edit `augment` if their orientation matters.",
    )
    return _THIN_AUGMENTATION | {"turns": size[0] == size[1], "features": True}


def _select_dense_backbone(
    statistics: ImageStatistics, side: float, slice_count: float, requested_source: str | None
) -> hub.Backbone | None:
    """Return a vision transformer for `slice_count` images of about `side` pixels, or None."""
    patch_count = slice_count * (side / (hub.get_patch_size(DEFAULT_BACKBONE) or 1)) ** 2
    is_default_suitable = side >= _MIN_PRETRAINED_SIDE and patch_count <= _MAX_DENSE_PATCH_COUNT
    backbone = select_image_backbone(statistics, requested_source, is_default_suitable)
    if backbone and not backbone.patch_size:
        raise UserError(
            f"masks require patch features, as {DEFAULT_BACKBONE} has; {requested_source} has none"
        )
    return backbone


def _choose_input_size(
    statistics: ImageStatistics, zoom: float, is_tiled: bool, patch_size: int | None, is_thin: bool
) -> tuple[Shape, int]:
    """Return the network's input height and width, and the number of tiles in a typical image."""
    min_patches, max_patches = _PATCHES_PER_SIDE_RANGE
    if patch_size and not is_tiled:
        patches_per_side = min(max(statistics.side / patch_size, min_patches), max_patches)
        return compute_input_size(statistics, patches_per_side, patch_size), 1
    max_tile_side = max_patches * patch_size if patch_size else _MAX_SCRATCH_TILE_SIDE
    if patch_size and is_thin:
        max_tile_side = _MAX_THIN_TILE_SIDE
    unit = patch_size or _SCRATCH_SIDE_MULTIPLE
    size = []
    tile_count = 1
    for side in (statistics.height, statistics.width):
        zoomed_side = max(1, round(side * zoom))
        tiles_per_side = math.ceil(zoomed_side / max_tile_side)
        size.append(unit * max(2, math.ceil(zoomed_side / tiles_per_side / unit)))
        tile_count *= tiles_per_side
    return tuple(size), tile_count if is_tiled else 1
