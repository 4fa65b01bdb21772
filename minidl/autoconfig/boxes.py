"""Chooses the scale, the tiling, the flips and the recipe for images with bounding boxes."""

import math
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from minidl.autoconfig.backbones import make_pretrained_prefix
from minidl.autoconfig.image_statistics import ImageStatistics, compute_image_statistics
from minidl.autoconfig.images import compute_input_size, get_normalization_options, select_image_backbone
from minidl.autoconfig.profile import BackboneSpec, DatasetProfile
from minidl.data.encoders.images.channels import split_into_planes
from minidl.data.encoders.images.tiling import list_overlapping_starts
from minidl.data.source import InitOptions
from minidl.data.sources.boxes.objects import ObjectReader, collect_class_ids
from minidl.data.sources.boxes.source import BoxSource, get_annotations
from minidl.data.workers import UnreadableFilesError, inspect_sample
from minidl.diagnostics import report_info
from minidl.errors import UserError
from minidl.formats.annotations import Annotation
from minidl.formats.image import read_image_pages
from minidl.formats.raster import count_channels, get_image_size
from minidl.hub import Backbone
from minidl.layers import TensorSpec
from minidl.tasks import Proposal
from minidl.tasks.box_coding import BOX_CHANNEL_COUNT
from minidl.tasks.boxes import CLASS_COLUMN, get_centers, get_sizes
from minidl.utils.formatting import format_count
from minidl.utils.names import format_names
from minidl.utils.shapes import Shape

DEFAULT_BACKBONE = "timm/resnet18.a1_in1k"
_INSPECTED_IMAGE_COUNT = 64
# Images are scaled until the objects at this quantile of size span two cells of the output grid.
_SMALL_OBJECT_QUANTILE = 0.05
_SMALL_OBJECT_SIDE = 16
_MAX_ZOOM = 2.0  # more upsampling costs time, and adds no detail
_MIN_INPUT_SIDE = 224  # the backbone's own size; a smaller input makes boxes less exact
_MAX_INPUT_SIDE = 448  # beyond it, images are tiled
_TILE_SIDE = 256
_FINE_REDUCTION, _COARSE_REDUCTION = 8, 16  # of the two feature maps that the recipe joins
# The input pixels of all training steps together. Either takes about three CPU minutes.
_SCRATCH_PIXEL_BUDGET = 500e6
_PRETRAINED_PIXEL_BUDGET = 250e6
_BATCH_SIZE = 4
# An object's orientation is judged from a crop of this many pixels a side, which is this much larger than it.
_CROP_SIDE = 8
_CROP_CONTEXT = 1.5
_MAX_SYSTEMATIC_FRACTION = 0.1  # of the difference between a class's crops and their flips
_MAX_CHANCE_MULTIPLE = 4


class ObjectSample(NamedTuple):
    classes: np.ndarray
    """(count,) indices."""
    relative_sides: np.ndarray
    """(count,) the square root of each object's fraction of its image."""
    crops: np.ndarray
    """(count, side, side) gray levels."""


def profile_dataset(source: BoxSource, init_options: InitOptions) -> DatasetProfile:
    listing = source.list_images()
    annotations = get_annotations(listing)
    class_names = source.classes or list(collect_class_ids(list(annotations.values())))
    paths = [pair.image_path for pair in listing.splits.get("train", listing.pairs)]
    statistics = compute_image_statistics(paths, "slices")
    box_count = sum(len(annotation.regions) for annotation in annotations.values())
    report_info("dataset-summary", f"{len(annotations):,} {statistics.describe()}, with {box_count:,} boxes.")
    sample = _inspect_objects({path: annotations[path] for path in paths}, class_names)
    small_object_side = np.quantile(sample.relative_sides, _SMALL_OBJECT_QUANTILE) * statistics.side
    zoom = min(_MAX_ZOOM, max(_SMALL_OBJECT_SIDE / small_object_side, _MIN_INPUT_SIDE / statistics.side))

    flips = _choose_flips(sample)
    # ImageNet's features suit photos, which have an up direction. Microscopy and aerial images have none.
    are_upright = not flips["vertical_flip"]
    backbone = select_image_backbone(statistics, init_options.pretrained, are_upright, DEFAULT_BACKBONE)
    options: dict[str, Any] = {"pairing": listing.pairing, "classes": class_names}
    unit = (backbone and backbone.patch_size) or _COARSE_REDUCTION
    size, tile_count = _choose_input_size(source, statistics, zoom, unit, options)
    spec = _specify_network(backbone, (*size, 3 if backbone else statistics.channel_count))
    pixel_budget = _PRETRAINED_PIXEL_BUDGET if backbone else _SCRATCH_PIXEL_BUDGET
    spec.arguments |= {
        "steps": round(pixel_budget / math.prod(size) / _BATCH_SIZE),
        "batch_size": _BATCH_SIZE,
    }
    spec.arguments |= flips | {"mirrored": flips["flip"] and not backbone}
    if backbone:
        options |= get_normalization_options(backbone, statistics)
    if backbone and backbone.patch_size:
        options["augment"] = None  # so that the transformer's features are computed only once
    description = f"Each grid cell has a box, and a score for each of {format_names(class_names, 30)}."
    proposal = Proposal("detection", BOX_CHANNEL_COUNT + len(class_names), "detection", description, True)
    return DatasetProfile(len(paths) * tile_count, {"image": spec}, {"output": proposal}, options)


def _inspect_objects(annotations: dict[str, Annotation], classes: list[str]) -> ObjectSample:
    """Return the objects of some of the images in `annotations`, which is by path."""
    reader = ObjectReader(classes, [])

    def inspect_image(path: str) -> ObjectSample:
        page = read_image_pages(path)[0]
        size = get_image_size(page)
        objects = reader.read_objects(annotations[path], size)
        plane = next(iter(split_into_planes(page, count_channels(page), path))).convert("F")
        radii = _CROP_CONTEXT / 2 * get_sizes(objects)
        crop_boxes = np.hstack([get_centers(objects) - radii, get_centers(objects) + radii])
        crops = []
        for box in crop_boxes.clip(0, np.tile(size[::-1], 2)).tolist():
            crops.append(plane.resize((_CROP_SIDE, _CROP_SIDE), Image.Resampling.BILINEAR, tuple(box)))
        relative_sides = np.sqrt(get_sizes(objects).prod(1) / math.prod(size))
        return ObjectSample(
            objects[:, CLASS_COLUMN], relative_sides, np.array(crops).reshape((-1, _CROP_SIDE, _CROP_SIDE))
        )

    paths = [path for path, annotation in annotations.items() if annotation.regions]
    if not paths:
        raise UserError(f"none of the {format_count(len(annotations), 'training image')} has a box")
    samples = inspect_sample(inspect_image, paths, _INSPECTED_IMAGE_COUNT)
    if not any(len(sample.classes) for sample in samples):
        raise UnreadableFilesError(reader.empty_locations, "No usable box is left")
    return ObjectSample(*map(np.concatenate, zip(*samples, strict=True)))


def _choose_flips(sample: ObjectSample) -> dict[str, bool]:
    """Return the flip options under which every class looks the same on average, unlike arrows or digits."""
    crops = sample.crops - sample.crops.mean((1, 2), keepdims=True)
    crops /= crops.std((1, 2), keepdims=True) + np.finfo(np.float32).eps
    flips = {"flip": True, "vertical_flip": True}
    for option, axis in (("flip", 2), ("vertical_flip", 1)):
        for class_index in np.unique(sample.classes):
            differences = (crops - np.flip(crops, axis))[sample.classes == class_index]
            systematic_energy = np.square(differences.mean(0)).sum()
            mean_energy = np.square(differences).sum() / len(differences)
            # Chance alone makes 1 / count of the energy systematic.
            limit = max(_MAX_SYSTEMATIC_FRACTION, _MAX_CHANCE_MULTIPLE / len(differences))
            if systematic_energy > limit * mean_energy:
                flips[option] = False
    return flips


def _choose_input_size(
    source: BoxSource, statistics: ImageStatistics, zoom: float, unit: int, options: dict[str, Any]
) -> tuple[Shape, int]:
    """Return the input's height and width and a typical image's tile count; add any tiling to `options`."""
    side = statistics.side * zoom
    if source.resize != "tile" and side <= _MAX_INPUT_SIDE:
        size = compute_input_size(statistics, side / unit, unit)
        report_info("input-shape", f"The input is {size[1]}x{size[0]} pixels of the whole image.")
        return size, 1
    if source.zoom != 1:
        zoom = source.zoom
    elif side > _MAX_INPUT_SIDE:
        zoom = min(zoom, 1)  # upsampling a large image would multiply its tiles
    zoom = float(f"{zoom:.2g}")
    options |= {"resize": "tile", "zoom": zoom}
    tile_side = unit * round(_TILE_SIDE / unit)
    report_info(
        "input-shape",
        f"The objects are small, so images are scaled by {zoom} and cut into tiles of {tile_side} pixels.",
    )
    counts = [len(list_overlapping_starts(round(length * zoom), tile_side)) for length in statistics[:2]]
    return (tile_side, tile_side), math.prod(counts) + 1


def _specify_network(backbone: Backbone | None, input_shape: Shape) -> BackboneSpec:
    """Return the detection recipe for `input_shape`, on the feature maps of any pretrained `backbone`."""
    if backbone is None:
        return BackboneSpec(TensorSpec(input_shape), "boxes", {"has_stem": True, "has_stages": True})
    if not backbone.feature_levels:
        raise UserError(f"--pretrained {backbone.pretrained['source']} is not a model of images")
    if backbone.patch_size:  # a vision transformer stays frozen, and has no fine feature map
        prefix = make_pretrained_prefix(backbone, backbone.get_layers(backbone.feature_levels[-1].layer))
        arguments: dict[str, Any] = {"has_stem": True, "has_patches": True}
    else:
        layer_names = {level.reduction: level.layer for level in backbone.feature_levels}
        prefix = make_pretrained_prefix(backbone, backbone.get_layers(layer_names[_COARSE_REDUCTION]))
        arguments = {"fine": layer_names[_FINE_REDUCTION], "coarse": layer_names[_COARSE_REDUCTION]}
    return BackboneSpec(TensorSpec(input_shape), "boxes", arguments, prefix)
