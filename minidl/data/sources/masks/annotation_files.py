"""Finds the LabelMe, COCO, Pascal VOC and YOLO annotations among the files of a data set."""

import os
from collections.abc import Iterable

from minidl.data.sources.masks.pairing import NamedFile, has_mask_word, parse_directory
from minidl.errors import UserError
from minidl.formats.annotations import (
    Annotation,
    read_json_annotations,
    read_yolo_annotation,
    read_yolo_class_names,
)
from minidl.formats.boxes import read_voc_annotation
from minidl.formats.directories import parse_split_name, split_words

_YOLO_CLASS_LIST_NAMES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")


def find_annotations(files: list[NamedFile], images: list[NamedFile], with_boxes: bool) -> list[NamedFile]:
    """Return an entry for each annotated image in `files`, with the stem and directory of that image.

    Files that have only bounding boxes count if `with_boxes`.
    """
    entries = _find_json_annotations(files, with_boxes)
    if with_boxes and not entries:
        entries = _find_voc_annotations(files, images)
    return entries or _find_yolo_annotations(files, images, with_boxes)


def _has_regions(annotations: Iterable[Annotation], with_boxes: bool) -> bool:
    regions = (region for annotation in annotations for region in annotation.regions)
    return any(with_boxes or region.shape_type != "box" for region in regions)


def _select_label_files(files: list[NamedFile], images: list[NamedFile], suffix: str) -> list[NamedFile]:
    """Return the files with `suffix` that are named like an image or are in a directory of labels."""
    image_stems = {image.stem for image in images}
    files = [file for file in files if file.path.lower().endswith(suffix)]
    return [file for file in files if file.directory.role == "mask" or file.stem in image_stems]


def _find_voc_annotations(files: list[NamedFile], images: list[NamedFile]) -> list[NamedFile]:
    label_files = _select_label_files(files, images, ".xml")
    entries = [file._replace(annotation=read_voc_annotation(file.path)) for file in label_files]
    return [entry for entry in entries if entry.annotation]


def _find_json_annotations(files: list[NamedFile], with_boxes: bool) -> list[NamedFile]:
    """A damaged JSON file is an error, unless nothing suggests that it holds annotations."""
    entries = []
    errors = []
    for file in files:
        if not file.path.lower().endswith(".json"):
            continue
        try:
            annotations = read_json_annotations(file.path)
        except UserError as error:
            errors.append((file, error))
            continue
        if (
            with_boxes
            or _has_regions(annotations, with_boxes)
            or (annotations and annotations[0].format == "LabelMe")
        ):
            entries += [_make_entry(file, annotation) for annotation in annotations]
    for file, read_error in errors:
        is_named_as_annotations = has_mask_word(file.stem) or {"coco", "instances"} & set(
            split_words(file.stem)
        )
        if entries or len(files) == 1 or is_named_as_annotations:
            raise read_error
    return _select_instance_files(entries)


def _make_entry(file: NamedFile, annotation: Annotation) -> NamedFile:
    """Return `annotation` from `file` as an entry named after its image, so that the two can be paired."""
    image_directory, image_name = os.path.split(annotation.image_name)
    split = file.directory.split
    if not split and annotation.format != "LabelMe":
        split = parse_split_name(file.stem)
    other_names = file.directory.other_names + parse_directory(image_directory).other_names
    directory = file.directory._replace(split=split, other_names=other_names)
    return NamedFile(file.path, directory, os.path.splitext(image_name)[0], annotation)


def _select_instance_files(entries: list[NamedFile]) -> list[NamedFile]:
    """Where several COCO files describe one image, keep instances_* before stuff_* and person_keypoints_*."""
    ranks = {}
    for entry in entries:
        if entry.path not in ranks and entry.annotation:
            is_instances_file = "instances" in split_words(os.path.basename(entry.path))
            ranks[entry.path] = entry.annotation.format == "COCO keypoints", not is_instances_file
    best_ranks: dict[object, tuple[bool, bool]] = {}
    for entry in entries:
        key = entry.directory, entry.stem
        best_ranks[key] = min(ranks[entry.path], best_ranks.get(key, ranks[entry.path]))
    return [entry for entry in entries if ranks[entry.path] == best_ranks[entry.directory, entry.stem]]


def _find_yolo_annotations(
    files: list[NamedFile], images: list[NamedFile], with_boxes: bool
) -> list[NamedFile]:
    """Text files count as YOLO labels only if at least one of them holds a region, or if they are labels/."""
    image_stems = {image.stem for image in images}
    annotations = []
    errors = []
    for file in _select_label_files(files, images, ".txt"):
        if _is_class_list(file):
            continue
        try:
            annotations.append((file, read_yolo_annotation(file.path)))
        except UserError as error:
            errors.append((file, error))
    has_regions = _has_regions((annotation for _, annotation in annotations), with_boxes)
    for file, read_error in errors:
        if file.stem in image_stems and (has_regions or (with_boxes and file.directory.role == "mask")):
            raise read_error
    if not has_regions:
        return []
    names_path, class_names = _find_yolo_class_names(files)
    entries = []
    for file, annotation in annotations:
        regions = [
            region._replace(label=class_names.get(region.label, region.label))
            for region in annotation.regions
        ]
        entries.append(file._replace(annotation=annotation._replace(regions=regions, names_path=names_path)))
    return entries


def _is_class_list(file: NamedFile) -> bool:
    return os.path.basename(file.path).lower() in _YOLO_CLASS_LIST_NAMES


def _find_yolo_class_names(files: list[NamedFile]) -> tuple[str, dict[str, str]]:
    """Return the path of the first file that names YOLO's classes, and the names by index; or nothing."""
    for file in files:
        is_candidate = file.path.lower().endswith((".yaml", ".yml")) or _is_class_list(file)
        if is_candidate and (class_names := read_yolo_class_names(file.path)):
            return file.path, class_names
    return "", {}
