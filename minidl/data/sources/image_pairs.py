"""Input images with target images of the same names."""

import collections
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from minidl.config import Count, FilePath, Section
from minidl.data.augmentation import Augmentation
from minidl.data.cache import decode_cached
from minidl.data.encoder import Encoder
from minidl.data.encoders.images.channels import SCALE_16_TO_8_BITS
from minidl.data.encoders.images.margins import MarginEncoder, cut_tiles
from minidl.data.encoders.images.resizing import ResizeOptions, resize_image
from minidl.data.file_source import FileSource
from minidl.data.image_signatures import compute_signatures
from minidl.data.listing import report_skipped_files
from minidl.data.pipeline import Pipeline
from minidl.data.samples import Samples
from minidl.data.source import InitOptions, register_data_source
from minidl.data.sources.images import ImageDirectorySource
from minidl.data.sources.masks.layout import MaskListing, list_masks
from minidl.data.sources.masks.pairing import PairingScope
from minidl.data.workers import inspect_sample
from minidl.diagnostics import report_warning
from minidl.errors import UserError
from minidl.formats.directories import describe_directory
from minidl.formats.image import IMAGE_FILES, read_image_pages
from minidl.formats.raster import DecodedImage, Raster, get_image_size
from minidl.layers import TensorSpec
from minidl.tasks.image_to_image import TASK_TYPE, ImageToImageTask, PixelType, require_image_task
from minidl.utils.shapes import Shape

INSPECTED_PAIR_COUNT = 16
_NO_RESIZING = ResizeOptions(resize="tile")
_EXACT_AUGMENTATIONS = ("flip", "vertical_flip", "turns")  # the others would not match input and target
_PIXEL_TYPES: dict[str, PixelType] = {"uint8": "uint8", "uint16": "uint16", "int16": "int16"}
_DEPTH_FACTORS = {("uint8", "uint16"): SCALE_16_TO_8_BITS, ("uint16", "uint8"): 1 / SCALE_16_TO_8_BITS}


@register_data_source("image_pairs")
class ImagePairSource(FileSource):
    """Images with target images of the same names, for denoising, upscaling or coloring, in tiles."""

    file_specific_options = ("group", "target_path", "pairing")

    task: Section | None = Section({"type": TASK_TYPE})
    """A type, or a mapping with `type` and options."""
    target_path: FilePath
    """The directory of the target images."""
    pairing: PairingScope | None = None
    """What an image and its target share: subdirectories, split or only name. By default it is inferred."""
    scale: Count = 1
    """The size of a target over that of its input."""
    pixel_type: PixelType | None = None
    """The dtype of predictions. By default, that of most targets."""

    def validate(self) -> None:
        super().validate()
        defaults = Augmentation().get_option_values()
        for name, value in (self.augment or Augmentation()).get_option_values().items():
            if name not in _EXACT_AUGMENTATIONS and value != defaults[name]:
                raise ValueError(f"augment takes only {', '.join(_EXACT_AUGMENTATIONS)} here, not {name}")

    @classmethod
    def recognises(cls, init_options: InitOptions) -> int:
        """Return 4 for images with a `--target`, which outranks any masks or annotations among them."""
        if init_options.task:
            return 4 if init_options.task == TASK_TYPE and init_options.path.is_dir() else 0
        return 4 if init_options.targets and ImageDirectorySource.recognises(init_options) else 0

    @classmethod
    def get_location_options(cls, init_options: InitOptions) -> dict[str, Any]:
        targets = [*init_options.targets, *filter(None, [init_options.masks])]
        if len(targets) != 1:
            raise UserError(f"{init_options.path} needs one directory of target images; pass it as --target")
        return {"path": str(init_options.path), "target_path": str(targets[0])}

    def list_pairs(self) -> MaskListing:
        """Return the images, each with its target as its only mask, and report the files that are skipped."""
        root, target_root = Path(self.path).absolute(), Path(self.target_path).absolute()
        if not target_root.is_dir() or root.resolve().is_relative_to(target_root.resolve()):
            raise UserError(
                f"the target {self.target_path} must be a directory that does not hold {self.path}"
            )
        listing = list_masks(root, target_root, "directories", self.pairing)
        if not listing:
            raise UserError(
                f"no image has a target of its name: {describe_directory(root)}; "
                f"{describe_directory(target_root)}"
            )
        unpaired_paths = listing.other_known_paths
        listing.errors = [
            f"{path}: no file of this name among the {'inputs' if is_target else 'targets'}, or several"
            for path, is_target in ((path, Path(path).is_relative_to(target_root)) for path in unpaired_paths)
        ]
        paired_paths = [path for pair in listing.pairs for path in (pair.image_path, *pair.mask_paths)]
        known_paths = unpaired_paths + paired_paths
        report_skipped_files(root, listing.all_paths, known_paths, IMAGE_FILES, "in no pair of images")
        return listing

    def infer_pixel_type(self, listing: MaskListing) -> PixelType:
        """Return `pixel_type`, or else the most common one in a sample of the targets."""
        if self.pixel_type:
            return self.pixel_type
        paths = [pair.mask_paths[0] for pair in listing.pairs]
        images = inspect_sample(read_image_pages, paths, INSPECTED_PAIR_COUNT)
        return collections.Counter(_get_pixel_type(pages[0]) for pages in images).most_common(1)[0][0]

    def create_encoders(self, ports: Mapping[str, TensorSpec]) -> dict[str, Encoder]:
        name, tensor_spec = next(iter(ports.items()))
        return {name: MarginEncoder(name=name, shape=tensor_spec.shape, scale=self.scale)}

    def read(self, pipeline: Pipeline) -> dict[str, Samples]:
        encoder = next(iter(pipeline.encoders.values()))
        if len(pipeline.ports) > 1 or not isinstance(encoder, MarginEncoder):
            raise UserError("image_pairs requires a network whose only input is images")
        encoder.prepare_for_files(_NO_RESIZING)
        task = require_image_task(pipeline.first_task)
        listing = self.list_pairs()
        if not pipeline.is_fitted:
            encoder.margin = _compute_margin(encoder.shape, task.shape, self.scale)
            task.scale = self.scale
            task.pixel_type = self.infer_pixel_type(listing)
        settings = [self.type, encoder.shape, encoder.margin, task.shape, task.pixel_type]
        splits: dict[str, Samples] = {}
        for split_name, pairs in listing.splits.items():
            references = [(pair.image_path, *pair.mask_paths) for pair in pairs]
            decoder = functools.partial(_decode_tiles, encoder, task)
            samples = decode_cached(references, decoder, Path(self.path, split_name), settings)
            if not splits:
                samples.errors = [*listing.errors, *samples.errors]
            self.check_errors(samples)
            samples.groups = self.match_groups([pair.image_path for pair in pairs], samples)
            samples.inferred_options = {"pairing": listing.pairing, "pixel_type": task.pixel_type}
            splits[split_name] = samples
        return splits


def _compute_margin(input_shape: Shape, output_shape: Shape, scale: int) -> int:
    """Return the input pixels on each side that the network crops."""
    margin = (input_shape[0] - output_shape[0] // scale) // 2
    if margin < 0 or output_shape[:2] != tuple((side - 2 * margin) * scale for side in input_shape[:2]):
        raise UserError(
            f"the network turns {input_shape} into {output_shape}; expected its input without an equal "
            f"margin on all sides, enlarged by data.scale ({scale})"
        )
    if not margin:
        message = "the output covers the whole tile, so large images may show seams; end with a `crop` layer"
        report_warning("tiles-without-margin", message)
    return margin


def _get_pixel_type(image: DecodedImage) -> PixelType:
    return _PIXEL_TYPES.get(image.values.dtype.name, "float32") if isinstance(image, Raster) else "uint8"


def _convert_target(image: DecodedImage, task: ImageToImageTask, path: str) -> np.ndarray:
    """Return `image` as (height, width, channels), with the channels and the pixel type of `task`."""
    file_type = _get_pixel_type(image)
    factor = 1 if file_type == task.pixel_type else _DEPTH_FACTORS.get((file_type, task.pixel_type))
    if factor is None:
        raise UserError(f"{path}: its pixels are {file_type}, but data.pixel_type is {task.pixel_type}")
    if isinstance(image, Raster) and image.values.dtype.kind in "iu" and image.values.itemsize > 1:
        factor *= SCALE_16_TO_8_BITS  # which `resize_image` divides by
    values = resize_image(image, task.shape, _NO_RESIZING, path)
    if factor != 1:
        values = values * np.float32(factor)
    is_rounded = values.dtype.kind == "f" and task.pixel_type != "float32"
    return (np.rint(values) if is_rounded else values).astype(task.pixel_type)


def _decode_tiles(encoder: MarginEncoder, task: ImageToImageTask, paths: tuple[str, ...]) -> Samples:
    """Return the tiles of the input `paths[0]` with those of its target, and the signature of each target."""
    input_path, target_path, *other_paths = paths
    if other_paths:
        raise UserError(f"{input_path}: it has several targets, such as {target_path} and {other_paths[0]}")
    pages, target_pages = read_image_pages(input_path), read_image_pages(target_path)
    if len(pages) != len(target_pages):
        raise UserError(
            f"{target_path}: the target has {len(target_pages)} pages, and its input {len(pages)}"
        )
    images, targets, signatures = [], [], []
    for page, target_page in zip(pages, target_pages, strict=True):
        height, width = get_image_size(page)
        target = _convert_target(target_page, task, target_path)
        if target.shape[:2] != (height * task.scale, width * task.scale):
            raise UserError(
                f"{target_path}: the target is {target.shape[1]}x{target.shape[0]}; expected "
                f"{width * task.scale}x{height * task.scale}, its input's size times {task.scale}"
            )
        images.append(resize_image(page, encoder.shape, _NO_RESIZING, input_path))
        axes = encoder.list_axes((height, width), task.scale)
        tiles = cut_tiles(target, axes)
        row_mask, column_mask = (axis.get_stitching_mask() for axis in axes)
        is_counted = row_mask[:, None, :, None] & column_mask[:, None]
        targets.append(np.concatenate([tiles, is_counted.reshape(*tiles.shape[:3], 1)], -1))
        signatures.append(compute_signatures(target[None]).repeat(len(tiles), 0))
    return Samples(
        encoder.cut_input_tiles(images), np.concatenate(targets), signatures=np.concatenate(signatures)
    )
