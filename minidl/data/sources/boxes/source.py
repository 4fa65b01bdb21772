"""Images with Pascal VOC, YOLO, COCO or LabelMe annotations, for detection."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from minidl.config import FilePath, Limits
from minidl.data.cache import decode_cached
from minidl.data.encoder import Encoder
from minidl.data.encoders.images.resizing import ResizeOptions
from minidl.data.encoders.images.windows import WindowEncoder
from minidl.data.file_source import FileSource
from minidl.data.image_signatures import compute_signatures
from minidl.data.pipeline import Pipeline
from minidl.data.samples import Samples
from minidl.data.source import InitOptions, register_data_source
from minidl.data.sources.boxes.objects import ObjectReader, collect_class_ids
from minidl.data.sources.masks.layout import MaskListing, list_annotations, list_masks
from minidl.data.sources.masks.pairing import PairingScope
from minidl.errors import UserError
from minidl.formats.annotations import Annotation
from minidl.formats.boxes import is_plain_box
from minidl.formats.directories import describe_directory
from minidl.layers import TensorSpec
from minidl.tasks.boxes import ImageObjects, pack_targets
from minidl.tasks.detection import is_box_task, require_box_task

_INSPECTED_IMAGE_COUNT = 200


@register_data_source("boxes")
class BoxSource(FileSource):
    """Images with Pascal VOC, YOLO, COCO or LabelMe boxes. A polygon stands for its bounding box."""

    file_specific_options = ("group", "annotations", "pairing")

    annotations: FilePath | None = None
    """The directory of annotations, or a COCO file. By default, they are in or beside `path`."""
    pairing: PairingScope | None = None
    """What an image and its annotation share: subdirectories, split or only name. By default, inferred."""
    resize: Literal["pad", "stretch", "tile"] = "pad"
    """Letterbox each image to the input size, stretch it, or keep its scale and cut it into tiles."""
    zoom: Annotated[float, Limits(gt=0, le=16)] = 1.0
    """The factor by which images are scaled before they are tiled."""

    def validate(self) -> None:
        super().validate()
        if self.resize != "tile" and self.zoom != 1:
            raise ValueError(f"zoom ({self.zoom}) requires resize: tile, got resize: {self.resize}")

    @classmethod
    def recognises(cls, init_options: InitOptions) -> int:
        """Without a task, mask files mean segmentation, and so do annotations that are mostly polygons."""
        root = init_options.path
        if not root.is_dir():
            return 0
        if init_options.task:
            return 3 if is_box_task(init_options.task) else 0
        try:
            listing = list_annotations(root, init_options.masks)
        except UserError:
            if list_masks(root, init_options.masks):
                return 0
            raise
        if listing is None:
            return 0
        annotations = [entry for entry in get_annotations(listing).values() if entry.regions]
        annotations = annotations[:: len(annotations) // _INSPECTED_IMAGE_COUNT + 1]
        are_boxes = [is_plain_box(entry, region) for entry in annotations for region in entry.regions]
        if 2 * sum(are_boxes) <= len(are_boxes):
            return 0
        masks = list_masks(root, init_options.masks)
        return 3 if masks is None or masks.layout == "annotations" else 0

    @classmethod
    def get_location_options(cls, init_options: InitOptions) -> dict[str, Any]:
        options = super().get_location_options(dataclasses.replace(init_options, masks=None))
        if init_options.masks:
            options["annotations"] = str(init_options.masks)
        return options

    def list_images(self) -> MaskListing:
        """Return the images with their annotations, and report the files that are skipped."""
        root = Path(self.path)
        listing = list_annotations(root, Path(self.annotations) if self.annotations else None, self.pairing)
        if listing is None:
            raise UserError(
                f"found no image with boxes: {describe_directory(root)}. Expected Pascal VOC or YOLO files "
                "named like the images, or a COCO file; if they are elsewhere, pass them with --masks "
                "(in a config, data.annotations)"
            )
        listing.report_diagnostics()
        return listing

    def create_encoders(self, ports: Mapping[str, TensorSpec]) -> dict[str, Encoder]:
        name, tensor_spec = next(iter(ports.items()))
        return {name: WindowEncoder(name=name, shape=tensor_spec.shape)}

    def read(self, pipeline: Pipeline) -> dict[str, Samples]:
        encoder = next(iter(pipeline.encoders.values()))
        task = require_box_task(pipeline.first_task)
        if len(pipeline.ports) > 1 or not isinstance(encoder, WindowEncoder):
            raise UserError("boxes require a network whose only input is images")
        encoder.prepare_for_files(ResizeOptions(resize=self.resize, zoom=self.zoom))
        listing = self.list_images()
        annotations = get_annotations(listing)
        if not pipeline.is_fitted:
            task.set_classes(collect_class_ids(list(annotations.values())))
        reader = ObjectReader(task.classes, task.values)
        splits: dict[str, Samples] = {}
        for split_name, pairs in listing.splits.items():
            split_annotations = {pair.image_path: annotations[pair.image_path] for pair in pairs}
            errors = [] if splits else listing.errors
            splits[split_name] = self._read_split(split_name, split_annotations, encoder, reader, errors)
            splits[split_name].inferred_options = {"pairing": listing.pairing}
        reader.report_repairs()
        return splits

    def _read_split(
        self,
        split_name: str,
        annotations: dict[str, Annotation],
        encoder: WindowEncoder,
        reader: ObjectReader,
        listing_errors: list[str],
    ) -> Samples:
        """Only the tiles are cached, so that each run validates the boxes, and editing them costs nothing."""
        assert encoder.framing is not None
        settings = [encoder.type, encoder.shape, encoder.framing.get_option_values()]
        decoder = functools.partial(_decode_tiles, encoder)
        origin = os.path.join(self.path, split_name)
        paths = list(annotations)
        samples = decode_cached(paths, decoder, Path(origin), settings)
        samples.errors = [*listing_errors, *samples.errors]
        images = {}
        first_rows = samples.find_first_indices(np.arange(len(samples)))
        for first_row, end_row in zip(first_rows, [*first_rows[1:], len(samples)], strict=False):
            path = samples.name(first_row)
            windows = np.array(samples.targets[first_row:end_row])
            width, height = windows[0, 4:].astype(int).tolist()
            try:
                images[path] = ImageObjects(reader.read_objects(annotations[path], (height, width)), windows)
            except UserError as error:
                samples.errors.append(str(error))
        self.check_errors(samples if images else dataclasses.replace(samples, inputs=[]))
        if len(images) < len(first_rows):
            paths = list(images)
            samples = decode_cached(paths, decoder, Path(origin, "valid"), settings)
        samples.targets = pack_targets(list(images.values()))
        samples.groups = self.match_groups(paths, samples)
        return samples


def get_annotations(listing: MaskListing) -> dict[str, Annotation]:
    """Return the annotation of each image of `listing`, by the image's path."""
    return {pair.image_path: pair.annotation for pair in listing.pairs if pair.annotation}


def _decode_tiles(encoder: WindowEncoder, path: str) -> Samples:
    """Return the tiles of one image, with their windows as targets. The last one shows the whole image."""
    tiles, windows = encoder.cut_tiles(encoder.read_page(path, path), path)
    return Samples(tiles, windows, signatures=compute_signatures(tiles[-1:]).repeat(len(tiles), 0))
