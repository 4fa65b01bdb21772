"""Chooses the input size and the recipe for one prediction per image."""

import itertools
import math
import os
from pathlib import Path
from typing import Any

from minidl import hub
from minidl.autoconfig import arrays
from minidl.autoconfig.backbones import make_pretrained_prefix, select_backbone
from minidl.autoconfig.class_directories import profile_class_directories
from minidl.autoconfig.image_statistics import ImageStatistics, compute_image_statistics
from minidl.autoconfig.profile import BackboneSpec, ColumnProfile, DatasetProfile
from minidl.data.listing import ClassListing
from minidl.data.source import InitOptions
from minidl.data.sources.images import ImageDirectorySource
from minidl.data.sources.masks.pairing import has_mask_word
from minidl.data.sources.masks.values import is_plausible_mask
from minidl.diagnostics import report_info
from minidl.errors import UserError
from minidl.layers import TensorSpec
from minidl.tasks.base import is_one_class_task
from minidl.utils.shapes import Shape

DEFAULT_BACKBONE = "facebook/dinov2-small"
# Over all images. The features of more patches take too long, and there is enough data to train from scratch.
MAX_TOTAL_PATCH_COUNT = 1_500_000
_MIN_PATCHES_PER_SIDE = 8
_MAX_PATCHES_PER_SIDE = 16
_MIN_PIXELS_PER_PATCH = 4  # along one side of the original image; more upsampling adds nothing
_MIN_PHOTO_SIDE = 32  # a smaller image is unlike anything that the backbone was trained on
_MAX_SCRATCH_SIDE = 64  # from scratch, more pixels cost much time and gain little
_MIN_PHOTO_RECIPE_SIDE = 20  # the recipe's pooling leaves too little of a smaller input
_MIN_STRIDED_SIDE = 48
_MAX_SQUARE_ASPECT_RATIO = 2
_LARGE_DATASET_SIZE = 20_000
_LARGE_DATASET_VALIDATION_SIZE = 2000  # enough to select the best epoch
_STRONG_AUGMENTATION = {"flip": True, "crop": 0.7, "brightness": 0.2, "contrast": 0.2}
_MAX_MASK_CHECK_CLASS_COUNT = 3  # images, masks and one more rendering
_MASK_CHECK_PAIR_COUNT = 5


def profile_dataset(source: ImageDirectorySource, init_options: InitOptions) -> DatasetProfile:
    def profile_files(listing: ClassListing) -> ColumnProfile:
        if not init_options.task:
            _reject_masks_as_classes(listing.paths_by_class)
        profile = _profile_images(listing.paths, init_options, source.pages)
        if source.crop_fraction < 1:
            return profile._replace(options={**profile.options, "resize": "crop"})
        return profile

    return profile_class_directories(source, init_options, "image", profile_files)


def profile_column(cells: list[str], init_options: InitOptions) -> ColumnProfile:
    """Return the input for a table's column of paths to images."""
    profile = _profile_images(cells, init_options, "slices")
    return profile._replace(options={"framing": profile.options})


def _reject_masks_as_classes(paths_by_class: dict[str, list[str]]) -> None:
    """Raise UserError if one class looks like the masks of another, by both its names and its pixels."""
    if len(paths_by_class) > _MAX_MASK_CHECK_CLASS_COUNT:
        return
    for image_class, mask_class in itertools.permutations(paths_by_class, 2):
        mask_paths = paths_by_class[mask_class]
        pairs = list(zip(paths_by_class[image_class], mask_paths, strict=False))
        pairs = pairs[:: len(mask_paths) // _MASK_CHECK_PAIR_COUNT + 1]
        have_same_names = all(Path(image).stem == Path(mask).stem for image, mask in pairs)
        if not have_same_names and not has_mask_word(mask_class):
            continue
        if all(
            is_plausible_mask(mask, image) and not is_plausible_mask(image, mask) for image, mask in pairs
        ):
            image_directory, mask_directory = map(os.path.dirname, pairs[0])
            raise UserError(
                f"{mask_directory} seems to hold the masks of {image_directory}. If so, pass the images with "
                f"--masks {mask_directory}. If they are two classes, add --task classification"
            )


def select_image_backbone(
    statistics: ImageStatistics,
    requested_source: str | None,
    is_default_suitable: bool,
    default_source: str = DEFAULT_BACKBONE,
) -> hub.Backbone | None:
    """Return the pretrained backbone that the user requested, else the default if it suits, else None."""
    is_gray_or_color = statistics.channel_count in (1, 3)
    if requested_source not in (None, "", "none") and not is_gray_or_color:
        raise UserError(
            f"{requested_source} takes gray or color images, got {statistics.channel_count} channels"
        )
    return select_backbone(
        requested_source, default_source if is_default_suitable and is_gray_or_color else None
    )


def get_normalization_options(backbone: hub.Backbone, statistics: ImageStatistics) -> dict[str, Any]:
    """Return the backbone's mean and standard deviation, which apply only to 8-bit images."""
    if statistics.has_high_bit_depth:
        return {}
    return {"mean": backbone.data["mean"], "std": backbone.data["std"]}


def compute_input_size(
    statistics: ImageStatistics, side: float, unit: int = 1, is_square: bool = False
) -> Shape:
    """Return a height and width of about `side` units of `unit` pixels, in the images' aspect ratio."""
    ratio = 1 if is_square else math.sqrt(statistics.height / statistics.width)
    return unit * max(1, round(side * ratio)), unit * max(1, round(side / ratio))


def _is_nearly_square(statistics: ImageStatistics) -> bool:
    short_side, long_side = sorted((statistics.height, statistics.width))
    return long_side < _MAX_SQUARE_ASPECT_RATIO * short_side


def _are_photos(statistics: ImageStatistics) -> bool:
    return statistics.channel_count == 3 and min(statistics.height, statistics.width) >= _MIN_PHOTO_SIDE


def _profile_images(paths: list[str], init_options: InitOptions, page_role: str) -> ColumnProfile:
    """Return the input for `paths`. Its `options` are the resize options, and its `data` the source's."""
    statistics = compute_image_statistics(paths, page_role)
    sample_count = round(len(paths) * statistics.mean_slice_count)
    report_info("image-format", f"The inputs are {statistics.describe()}.")
    if statistics.mean_slice_count > 1:
        report_info(
            "pages-as-slices",
            "Each slice is a sample. If the pages are channels, run init with data.pages=channels.",
        )
    resize_options = {"resize": "stretch" if statistics.has_similar_aspect_ratios else "pad"}  # neither crops
    affordable_patches_per_side = math.isqrt(MAX_TOTAL_PATCH_COUNT // sample_count)
    is_default_suitable = (
        statistics.side >= _MIN_PHOTO_SIDE and affordable_patches_per_side >= _MIN_PATCHES_PER_SIDE
    )
    backbone = select_image_backbone(statistics, init_options.pretrained, is_default_suitable)
    if backbone is None:
        data_options: dict[str, Any] = {
            "augment": _choose_augmentation(statistics, sample_count, init_options)
        }
        spec = _specify_scratch_network(statistics, sample_count)
        if spec.recipe == "photos" and sample_count >= _LARGE_DATASET_SIZE:
            data_options["validation"] = max(0.01, round(_LARGE_DATASET_VALIDATION_SIZE / sample_count, 2))
        return ColumnProfile(backbone=spec, options=resize_options, data=data_options)
    if "interpolation" not in backbone.data:
        raise UserError(f"--pretrained {init_options.pretrained} is not a model of images")
    resize_options["interpolation"] = backbone.data["interpolation"]
    data_options = get_normalization_options(backbone, statistics)
    if backbone.fixed_shape:
        prefix = make_pretrained_prefix(backbone, backbone.layers[1:])
        spec = BackboneSpec(TensorSpec(backbone.fixed_shape), "imported_features", prefix_network=prefix)
        return ColumnProfile(backbone=spec, options=resize_options, data=data_options)
    is_square = _is_nearly_square(statistics)
    if backbone.patch_size:  # a vision transformer, which stays frozen
        useful_patches_per_side = round(statistics.side / _MIN_PIXELS_PER_PATCH)
        patches_per_side = min(_MAX_PATCHES_PER_SIDE, affordable_patches_per_side, useful_patches_per_side)
        size = compute_input_size(
            statistics, max(_MIN_PATCHES_PER_SIDE, patches_per_side), backbone.patch_size, is_square
        )
        recipe = "photo_features"
        prefix = make_pretrained_prefix(backbone, backbone.get_layers(), int8=True)
    else:
        data_options["augment"] = _choose_augmentation(statistics, sample_count, init_options)
        size = compute_input_size(statistics, backbone.input_size or _MAX_SCRATCH_SIDE, 1, is_square)
        recipe = "fine_tuning"
        prefix = make_pretrained_prefix(backbone, backbone.get_layers(), backbone.fine_tuned_layer_count)
    spec = BackboneSpec(TensorSpec((*size, 3)), recipe, prefix_network=prefix)
    return ColumnProfile(backbone=spec, options=resize_options, data=data_options)


def _choose_augmentation(
    statistics: ImageStatistics, sample_count: int, init_options: InitOptions
) -> dict[str, Any]:
    """Return `data.augment`: flips only for natural images, and stronger for a small data set."""
    if is_one_class_task(init_options.task):
        return {}
    if not _are_photos(statistics):
        return {"shift": 1}
    report_info(
        "augmentation-flip",
        "The images look like photos, so they are flipped at random; remove `flip` if left and right matter.",
    )
    return dict(_STRONG_AUGMENTATION) if sample_count < _LARGE_DATASET_SIZE else {"flip": True, "shift": 2}


def _specify_scratch_network(statistics: ImageStatistics, sample_count: int) -> BackboneSpec:
    """Return the recipe and the input shape for training on these images without pretraining."""
    are_photos = _are_photos(statistics)
    is_square = are_photos and _is_nearly_square(statistics)
    height, width = compute_input_size(statistics, min(statistics.side, _MAX_SCRATCH_SIDE), 1, is_square)
    input_shape = height, width, statistics.channel_count
    report_info("input-shape", f"The images are resized to {width}x{height}.")
    if not are_photos or min(height, width) < _MIN_PHOTO_RECIPE_SIDE:
        return arrays.select_backbone(input_shape, False, sample_count)
    recipe_arguments = {
        "stride": 2 if min(height, width) >= _MIN_STRIDED_SIDE else 1,
        "batch_size": 128 if sample_count >= _LARGE_DATASET_SIZE else 32,
    }
    return BackboneSpec(TensorSpec(input_shape), "photos", recipe_arguments)
