"""Images with masks or annotations, for segmentation."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from minidl.config import Count, FilePath, NonNegativeInt, Positive
from minidl.data.cache import decode_cached
from minidl.data.encoder import Encoder
from minidl.data.encoders.images.encoder import ImageEncoder
from minidl.data.encoders.images.resizing import ResizeOptions, resize_image
from minidl.data.encoders.images.tiling import iterate_training_tiles
from minidl.data.file_source import FileSource
from minidl.data.image_signatures import compute_signatures
from minidl.data.listing import describe_other_formats
from minidl.data.pipeline import Pipeline
from minidl.data.samples import Samples
from minidl.data.source import InitOptions, register_data_source
from minidl.data.sources.masks.label_map import BINARY_LABELS, LabelMap, collect_labels, find_palette
from minidl.data.sources.masks.layout import ImageMaskPair, MaskLayout, MaskListing, list_masks
from minidl.data.sources.masks.pairing import PairingScope
from minidl.data.sources.masks.values import encode_mask_value, read_masks
from minidl.errors import UserError
from minidl.formats.annotations import list_annotated_classes, rasterize_annotation
from minidl.formats.directories import describe_directory, list_files
from minidl.formats.image import IMAGE_FILES
from minidl.formats.raster import DecodedImage, get_image_size
from minidl.layers import TensorSpec
from minidl.tasks.segmentation import is_mask_task, require_mask_task

_MAX_ZOOM = 16
_MAX_PLAUSIBLE_LABEL_COUNT = 16  # more values than this, and than outputs, are soft edges or objects
# Distinct colors for the class ids of annotations, so that predicted masks are visible.
_ANNOTATION_PALETTE = [step * class_id % 256 for class_id in range(256) for step in (223, 97, 59)]


@register_data_source("masks")
class MaskSource(FileSource):
    """Images with masks, or with LabelMe, COCO or YOLO polygons. Large images are cut into tiles."""

    file_specific_options = ("group", "masks", "layout", "pairing")

    masks: FilePath | None = None
    """The directory of masks or annotations, or a COCO file. By default, they are in or beside `path`."""
    layout: MaskLayout | None = None
    """What marks a file as a mask. By default it is inferred; `init` writes it."""
    pairing: PairingScope | None = None
    """What an image and its mask share: subdirectories, split or only name. By default it is inferred."""
    labels: list[NonNegativeInt | str] | None = None
    """Each class's value: a number, or a color as '#rrggbb'. By default, every value in the masks."""
    background: NonNegativeInt | str | None = None
    """The class or value that mean Dice and IoU exclude. By default, the commoner of two; of more, none."""
    ignore: NonNegativeInt | str | None = None
    """Pixels of this value count in neither the loss nor the metrics."""
    threshold: Count | None = None
    """For binary masks with soft edges: this gray level and above becomes 255, and the rest 0."""
    nearest: bool = False
    """For other soft edges, and JPEG noise: each pixel takes the nearest of `labels`."""
    objects: bool | None = None
    """Whether the masks are instance masks, with a value for each object. All but 0 then become 255."""
    resize: Literal["tile", "pad", "stretch"] = "tile"
    """Keep each image's scale and cut it into tiles, letterbox it to the input size, or stretch it."""
    zoom: Positive = 1.0
    """The factor by which images are scaled before they are tiled."""
    pages: Literal["slices", "channels"] = "slices"
    """What the pages of a TIFF file are, where the file does not say."""

    @property
    def is_binary(self) -> bool:
        """Whether the options reduce every mask to background and foreground."""
        return self.threshold is not None or bool(self.objects)

    def validate(self) -> None:
        super().validate()
        values = [value for value in [*(self.labels or []), self.ignore] if value is not None]
        if len(set(map(encode_mask_value, values))) < len(values) and not self.objects:
            raise ValueError(f"labels and ignore must be distinct values, got {values}")
        if self.is_binary and self.labels and set(self.labels) != set(BINARY_LABELS):
            raise ValueError(f"threshold and objects require the labels 0 and 255, got {self.labels}")
        if self.threshold is not None and self.ignore is not None:
            raise ValueError("threshold cannot be combined with ignore")
        if self.nearest and len(self.labels or []) < 2:
            raise ValueError("nearest requires at least two `labels`")
        if self.zoom > _MAX_ZOOM or (self.resize != "tile" and self.zoom != 1):
            raise ValueError(f"zoom must be at most {_MAX_ZOOM}, and requires resize: tile; got {self.zoom}")

    @classmethod
    def recognises(cls, init_options: InitOptions) -> int:
        if not init_options.path.is_dir() or (init_options.task and not is_mask_task(init_options.task)):
            return 0
        if init_options.masks:
            return 3
        if init_options.task:
            return 3 if any(map(IMAGE_FILES.matches, list_files(init_options.path))) else 0
        return 3 if list_masks(init_options.path) else 0

    @classmethod
    def get_location_options(cls, init_options: InitOptions) -> dict[str, Any]:
        options = super().get_location_options(dataclasses.replace(init_options, masks=None))
        if init_options.masks:
            options["masks"] = str(init_options.masks)
        return options

    def list_pairs(self) -> MaskListing:
        """Return the images with their masks, and report the files that are skipped."""
        root = Path(self.path)
        listing = list_masks(root, Path(self.masks) if self.masks else None, self.layout, self.pairing)
        if listing:
            listing.report_diagnostics()
            return listing
        contents = describe_directory(root) + describe_other_formats(list_files(root), IMAGE_FILES)
        if self.layout or self.pairing:
            raise UserError(
                f"no image has a mask with data.layout={self.layout} and data.pairing={self.pairing}: "
                f"{contents}. Set both to null to infer them"
            )
        if self.masks:
            raise UserError(f"no image has a mask of its name in {self.masks}: {contents}")
        raise UserError(
            f"found no masks: {contents}. Expected images/a.jpg with masks/a.png, or LabelMe, COCO or YOLO "
            "polygons; pass their directory with --masks (in a config, data.masks)"
        )

    def infer_label_map(self, pairs: list[ImageMaskPair], class_names: list[str] | None) -> LabelMap:
        """Return the label map that the options give, completed from the files of `pairs`."""
        annotations = [pair.annotation for pair in pairs if pair.annotation]
        if annotations:
            class_names = list_annotated_classes(annotations, class_names)
            return LabelMap(list(range(len(class_names))), _ANNOTATION_PALETTE, class_names=class_names)
        if self.is_binary:
            return self._create_label_map(self.labels or list(BINARY_LABELS), [])
        mask_paths = [path for pair in pairs for path in pair.mask_paths]
        labels = self.labels or collect_labels(mask_paths, self.ignore)
        return self._create_label_map(labels, find_palette(mask_paths, labels))

    def _create_label_map(
        self, labels: list[Any], palette: list[int], class_names: list[str] | None = None
    ) -> LabelMap:
        return LabelMap(
            labels, palette, self.ignore, self.threshold, bool(self.objects), self.nearest, class_names
        )

    def create_encoders(self, ports: Mapping[str, TensorSpec]) -> dict[str, Encoder]:
        name, tensor_spec = next(iter(ports.items()))
        return {name: ImageEncoder(name=name, shape=tensor_spec.shape)}

    def read(self, pipeline: Pipeline) -> dict[str, Samples]:
        encoder = next(iter(pipeline.encoders.values()))
        if len(pipeline.ports) > 1 or not isinstance(encoder, ImageEncoder):
            raise UserError("masks require a network whose only input is images")
        resize_options = encoder.prepare_for_files(
            ResizeOptions(resize=self.resize, zoom=self.zoom, pages=self.pages)
        )
        listing = self.list_pairs()
        label_map = self._resolve_label_map(listing.pairs, pipeline, encoder)
        settings = [encoder.shape, resize_options.get_option_values(), encoder.decoder_version, label_map]
        splits: dict[str, Samples] = {}
        for split_name, pairs in listing.splits.items():
            pairs_by_image = {pair.image_path: pair for pair in pairs}
            references = [(pair.image_path, *pair.mask_paths) for pair in pairs]
            decoder = functools.partial(_decode_tiles, pairs_by_image, encoder, label_map)
            samples = decode_cached(references, decoder, Path(self.path, split_name), settings)
            if not splits:
                samples.errors = [*listing.errors, *samples.errors]
            self.check_errors(samples)
            samples.labels = list(label_map.labels)
            samples.groups = self.match_groups(list(pairs_by_image), samples)
            samples.inferred_options = {"layout": listing.layout, "pairing": listing.pairing}
            splits[split_name] = samples
        return splits

    def _resolve_label_map(
        self, pairs: list[ImageMaskPair], pipeline: Pipeline, encoder: ImageEncoder
    ) -> LabelMap:
        """Return the label map of a fitted `pipeline`; or infer one and record it in the pipeline."""
        task = require_mask_task(pipeline.first_task, encoder.shape)
        if self.background is not None:  # it affects only the metrics, so a trained model may take another
            task.background = str(self.background)
        labels, class_names = task.get_mask_labels()
        if pipeline.is_fitted:
            return self._create_label_map(
                labels, encoder.palette, class_names if pairs[0].annotation else None
            )
        label_map = self.infer_label_map(pairs, class_names)
        encoder.palette = label_map.palette
        task.set_mask_labels(list(label_map.labels), label_map.class_names)
        output_count = pipeline.output_shape[-1]
        are_labels_inferred = not self.labels and not label_map.class_names
        if are_labels_inferred and len(label_map.labels) > max(_MAX_PLAUSIBLE_LABEL_COUNT, output_count):
            raise UserError(
                f"the masks have {len(label_map.labels)} values for {output_count} outputs; "
                "set data.threshold=128 if they have soft edges, or data.objects=true if they number objects"
            )
        return label_map


def read_class_ids(
    pair: ImageMaskPair, pages: list[DecodedImage], label_map: LabelMap, keep_file_order: bool = False
) -> list[np.ndarray]:
    """Return the (height, width) class ids for each of `pages`, the slices of the image of `pair`.

    `rasterize_annotation` describes `keep_file_order`.
    """
    if pair.annotation:
        if len(pages) > 1:
            raise UserError(f"{pair.annotation.path} annotates one page, but its image has {len(pages)}")
        size = get_image_size(pages[0])
        return [rasterize_annotation(pair.annotation, size, label_map.class_names or [], keep_file_order)]
    masks_by_page: list[list[np.ndarray]] = [[] for _ in pages]
    for path in pair.mask_paths:
        masks = read_masks(path)
        if len(masks) != len(pages):
            raise UserError(f"{path}: the mask has {len(masks)} pages, but its image has {len(pages)}")
        for mask, page, page_masks in zip(masks, pages, masks_by_page, strict=True):
            mask_height, mask_width = mask.code_indices.shape
            height, width = get_image_size(page)
            if (mask_height, mask_width) != (height, width):
                raise UserError(
                    f"{path}: the mask is {mask_width}x{mask_height}, but its image is {width}x{height}"
                )
            page_masks.append(label_map.convert_mask(mask, path))
    return list(map(label_map.merge_masks, masks_by_page))


def _decode_tiles(
    pairs_by_image: dict[str, ImageMaskPair],
    encoder: ImageEncoder,
    label_map: LabelMap,
    reference: tuple[str, ...],
) -> Samples:
    """Return the tiles of one image with their masks, each with the signature of its whole slice."""
    assert encoder.framing is not None
    image_path = reference[0]
    pages = encoder.read_pages(image_path, image_path)
    masks = read_class_ids(pairs_by_image[image_path], pages, label_map, encoder.decoder_version == 1)
    image_tiles, mask_tiles, signatures = [], [], []
    for page, mask in zip(pages, masks, strict=True):
        image = resize_image(page, encoder.shape, encoder.framing, image_path)
        signature = compute_signatures(image[None])[0]
        for image_tile, mask_tile in iterate_training_tiles(image, mask, encoder.shape):
            image_tiles.append(image_tile)
            mask_tiles.append(mask_tile)
            signatures.append(signature)
    return Samples(np.stack(image_tiles), np.stack(mask_tiles), signatures=np.stack(signatures))
