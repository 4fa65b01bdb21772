"""Reads annotations from LabelMe, COCO and YOLO files, and rasterizes them."""

import base64
import io
import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml
from PIL import Image, ImageDraw

from minidl.errors import UserError
from minidl.utils.names import format_names, make_name_key, make_natural_sort_key, normalize_text

BACKGROUND_CLASS = "background"
_IGNORED_CLASS = "__ignore__"  # LabelMe's convention
_MAX_FILE_BYTES = 2**30
_MIN_POLYGON_COORDINATE_COUNT = 6
_YOLO_COORDINATE_RANGE = (-1.0, 2.0)  # fractions of the image; a polygon may reach beyond its edges


class Region(NamedTuple):
    """One annotated object."""

    label: str
    shape_type: str
    """One of "polygons", "relative polygons", "run lengths", "box", or a LabelMe `shape_type`."""
    geometry: Any
    """As the file stores it."""
    box: Any = None
    """The bounding box as a COCO or VOC file stores it."""
    is_crowd: bool = False
    """Whether detection ignores it: COCO's `iscrowd`, or VOC's `difficult`."""
    line: int = 0
    """In its file; 0 if unknown."""
    class_id: Any = None
    """The number of its class in a COCO or YOLO file."""


class Annotation(NamedTuple):
    """The regions of one image."""

    path: str
    """Of the annotation file."""
    format: str
    """One of "LabelMe", "COCO", "COCO keypoints", "VOC" or "YOLO"."""
    image_name: str
    """The image's path as a COCO file gives it; otherwise, the annotation file's own name."""
    image_size: tuple[Any, Any]
    """The height and width that the file states, or None for each."""
    regions: list[Region]
    names_path: str = ""
    """The file that names the classes, if that is another one."""
    image_id: Any = None
    """In a COCO file."""
    category_ids: dict[str, Any] = {}
    """Those of a COCO file, by name."""


def read_json_annotations(path: str) -> list[Annotation]:
    """Return the annotations in a LabelMe or COCO file, or none if it is neither."""
    try:
        if os.path.getsize(path) > _MAX_FILE_BYTES:
            raise ValueError(f"it is over the limit of {_MAX_FILE_BYTES >> 30} GiB")
        data = Path(path).read_bytes()
        content = json.loads(data)
        if isinstance(content, dict) and "shapes" in content:
            return [_parse_labelme(path, content, _iterate_key_lines(data, "points"))]
        if isinstance(content, dict) and {"images", "annotations", "categories"} <= content.keys():
            return _parse_coco(path, content, _iterate_key_lines(data, "bbox"))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{path} cannot be read as LabelMe or COCO annotations: {cause}") from None
    return []


def _iterate_key_lines(data: bytes, key: str) -> Iterator[int]:
    """Yield the line of each occurrence of `key` in the JSON `data`, since its parser keeps no positions."""
    line = 1
    position = 0
    for match in re.finditer(rf'"{key}"\s*:'.encode(), data):
        line += data.count(b"\n", position, match.start())
        position = match.start()
        yield line


def _parse_labelme(path: str, content: dict[str, Any], lines: Iterator[int]) -> Annotation:
    """Return the annotation in the JSON `content`. `lines` yields each shape's line number."""
    regions = []
    for shape in content["shapes"]:
        geometry = shape["points"], shape.get("mask")
        shape_type = shape.get("shape_type") or "polygon"
        regions.append(Region(normalize_text(shape["label"]), shape_type, geometry, line=next(lines, 0)))
    image_size = content.get("imageHeight"), content.get("imageWidth")
    # "imagePath" is not used, since it goes stale when the files are renamed.
    return Annotation(path, "LabelMe", os.path.basename(path), image_size, regions)


def _parse_coco(path: str, content: dict[str, Any], lines: Iterator[int]) -> list[Annotation]:
    """Return an annotation for each image in the JSON `content`. `lines` yields each box's line number."""
    categories = content["categories"]
    classes = {str(entry["id"]): (normalize_text(str(entry["name"])), entry["id"]) for entry in categories}
    file_format = "COCO keypoints" if any(category.get("keypoints") for category in categories) else "COCO"
    category_ids = dict(classes.values())
    annotations = {}
    for image in content["images"]:
        image_name = image["file_name"].replace("\\", "/")
        image_size = image.get("height"), image.get("width")
        annotations[str(image["id"])] = Annotation(
            path, file_format, image_name, image_size, [], "", image["id"], category_ids
        )
    for instance in content["annotations"]:
        label, class_id = classes[str(instance["category_id"])]
        segmentation = instance.get("segmentation")
        shape_type = "polygons" if segmentation else "box"
        if isinstance(segmentation, dict):
            shape_type = "run lengths"
        line = next(lines, 0) if "bbox" in instance else 0
        box = instance.get("bbox") or None
        region = Region(label, shape_type, segmentation, box, bool(instance.get("iscrowd")), line, class_id)
        annotations[str(instance["image_id"])].regions.append(region)
    return list(annotations.values())


def read_yolo_class_names(path: str) -> dict[str, str]:
    """Return the class names by index from a YOLO data.yaml, or from a text file with one a line."""
    try:
        text = Path(path).read_text("utf-8-sig")
        names: Any = text.splitlines()
        if path.lower().endswith((".yaml", ".yml")):
            # BaseLoader keeps names such as `no` as text.
            content = yaml.load(text, yaml.BaseLoader)
            settings = content if isinstance(content, dict) else {}
            if "kpt_shape" in settings:
                raise ValueError("it describes keypoints, and only boxes and polygons are supported")
            names = settings.get("names", [])
        items = names.items() if isinstance(names, dict) else enumerate(names)
        return {str(int(index)): normalize_text(name) for index, name in items if name}
    except (OSError, ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
        raise UserError(f"{path} cannot be read as YOLO class names: {error}") from None


def read_yolo_annotation(path: str) -> Annotation:
    """Read a YOLO label file, whose lines are a class index and then x and y as fractions of the image.

    Each region's label is its class index.
    """
    try:
        lines = Path(path).read_text("utf-8-sig", "replace").splitlines()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    regions = []
    for line_number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            regions.append(_parse_yolo_line(line, line_number))
        except ValueError:
            raise UserError(
                f"{path}:{line_number}: expected a YOLO class index and pairs of coordinates from 0 to 1, "
                f"got {line[:40]!r}"
            ) from None
    return Annotation(path, "YOLO", os.path.basename(path), (None, None), regions)


def _parse_yolo_line(line: str, line_number: int) -> Region:
    """Return the box or polygon on `line`, or raise ValueError."""
    class_index, *fields = line.split()
    label = str(int(class_index))
    points = np.array(fields, float).reshape(-1, 2)
    low, high = _YOLO_COORDINATE_RANGE
    if len(points) < 2 or not low <= points.min() <= points.max() <= high:
        raise ValueError
    is_polygon = points.size >= _MIN_POLYGON_COORDINATE_COUNT
    shape_type = "relative polygons" if is_polygon else "box"
    return Region(label, shape_type, [points], line=line_number, class_id=int(label))


def _normalize_label(label: str) -> str:
    """Return `label`, with one spelling for "_background_" and its variants."""
    return BACKGROUND_CLASS if make_name_key(label).strip("_") == BACKGROUND_CLASS else label


def list_annotated_classes(annotations: Sequence[Annotation], classes: list[str] | None = None) -> list[str]:
    """Return the background class and then `classes`, or by default every label in `annotations`."""
    labels: set[str] = set()
    for annotation in annotations:
        labels.update(_normalize_label(region.label) for region in annotation.regions)
    labels -= {BACKGROUND_CLASS, _IGNORED_CLASS}
    names = classes or sorted(labels, key=make_natural_sort_key)
    starts_with_background = bool(names) and names[0] not in labels
    return names if starts_with_background else [BACKGROUND_CLASS, *names]


def rasterize_annotation(
    annotation: Annotation, size: tuple[int, int], classes: Sequence[str], keep_file_order: bool = False
) -> np.ndarray:
    """Return each pixel's index in `classes`, as int16 of `size`: 0 outside every region, -1 if ignored.

    Where regions overlap, the smaller one wins, since COCO and YOLO define no drawing order. LabelMe draws in
    file order, which is followed unless it would hide a region entirely, or always with `keep_file_order`.
    """
    check_image_size(annotation, size)
    regions = annotation.regions
    if not keep_file_order and len(regions) > 1:
        regions = _sort_regions(annotation, size)
    class_ids = {BACKGROUND_CLASS: 0, _IGNORED_CLASS: -1}
    class_ids |= {name: index for index, name in enumerate(classes)}
    mask = np.zeros(size, np.int16)
    for region in regions:
        class_id = class_ids.get(region.label, class_ids.get(_normalize_label(region.label)))
        if class_id is None:
            raise UserError(
                f"{_format_location(annotation)} has the class {region.label!r}; "
                f"expected one of {format_names(classes)}"
            )
        mask[_rasterize_region(annotation, region, size)] = class_id
    return mask


def _format_location(annotation: Annotation) -> str:
    is_coco = annotation.format.startswith("COCO")
    return f"{annotation.path}: {annotation.image_name}" if is_coco else annotation.path


def check_image_size(annotation: Annotation, size: tuple[int, int]) -> None:
    """Raise UserError if `annotation` states another height and width than the image's `size`."""
    if None in annotation.image_size:
        return
    height, width = (str(side).removesuffix(".0") for side in annotation.image_size)
    if (height, width) != (str(size[0]), str(size[1])):
        raise UserError(
            f"{_format_location(annotation)} was annotated at {width}x{height}, "
            f"but the image is {size[1]}x{size[0]}"
        )


def _sort_regions(annotation: Annotation, size: tuple[int, int]) -> list[Region]:
    """Return the regions of `annotation` in drawing order."""
    areas = []
    top_indices = np.full(size, -1, np.int32)
    for index, region in enumerate(annotation.regions):
        is_inside = _rasterize_region(annotation, region, size)
        areas.append(np.count_nonzero(is_inside))
        top_indices[is_inside] = index
    fixed_indices = set(np.unique(top_indices).tolist()) - {-1} if annotation.format == "LabelMe" else set()
    other_indices = [index for index in range(len(areas)) if index not in fixed_indices]
    other_indices.sort(key=lambda index: -areas[index])
    return [annotation.regions[index] for index in [*sorted(fixed_indices), *other_indices]]


def _rasterize_region(annotation: Annotation, region: Region, size: tuple[int, int]) -> np.ndarray:
    """Return booleans of `size` that are true inside `region`."""
    try:
        if region.shape_type == "box":
            raise ValueError("it has no segmentation")
        if region.shape_type == "run lengths":
            return decode_run_lengths(region.geometry["counts"], size)
        if region.shape_type not in ("polygons", "relative polygons"):
            return _rasterize_labelme_shape(region, size)
        scale = size[::-1] if region.shape_type == "relative polygons" else (1, 1)
        polygons = [np.array(polygon, float).reshape(-1, 2) * scale for polygon in region.geometry]
        return np.logical_or.reduce([_fill_polygon(vertices, size) for vertices in polygons])
    except (ValueError, TypeError, LookupError, OSError, OverflowError) as error:
        location = _format_location(annotation)
        raise UserError(
            f"{location}: cannot fill the {region.shape_type} of {region.label!r}: {error}"
        ) from None


def _rasterize_labelme_shape(region: Region, size: tuple[int, int]) -> np.ndarray:
    """Draw with Pillow, as LabelMe's own export does."""
    point_list, encoded_mask = region.geometry
    points = np.array(point_list, float).reshape(-1, 2)
    canvas = Image.new("1", size[::-1])
    drawer = ImageDraw.Draw(canvas)
    if region.shape_type in ("polygon", "oriented_rectangle"):
        drawer.polygon(points.ravel().tolist(), 1, 1)
    elif region.shape_type == "rectangle":
        drawer.rectangle([*points.min(0), *points.max(0)], 1)
    elif region.shape_type == "circle":
        radius = math.dist(*points)
        drawer.ellipse([*(points[0] - radius), *(points[0] + radius)], 1)
    elif region.shape_type == "mask":
        patch = Image.open(io.BytesIO(base64.b64decode(encoded_mask)), formats=["PNG"])
        left, top = map(int, points.min(0))
        canvas.paste(patch.convert("L").point(lambda value: 255 if value else 0), (left, top))
    else:
        raise ValueError("it has no area")
    return np.asarray(canvas)


def _fill_polygon(vertices: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return the pixels whose centers are inside `vertices` (count, 2), by the even-odd rule.

    Pillow also fills the outline, which would enlarge every object by a pixel.
    """
    height, width = size
    x0, y0 = vertices.T
    x1, y1 = np.roll(vertices, -1, 0).T
    row_centers = np.arange(height)[:, None] + 0.5
    rows, edges = np.nonzero((y0 <= row_centers) != (y1 <= row_centers))
    crossing_x = x0[edges] + (rows + 0.5 - y0[edges]) * (x1 - x0)[edges] / (y1 - y0)[edges]
    columns = np.ceil(crossing_x - 0.5).clip(0, width).astype(int)
    crossings = np.zeros((height, width + 1), bool)
    np.logical_xor.at(crossings, (rows, columns), True)
    return np.logical_xor.accumulate(crossings, 1)[:, :-1]


def decode_run_lengths(counts: list[int] | str, size: tuple[int, int]) -> np.ndarray:
    """Decode COCO's run-length encoding: alternating runs outside and inside, in column-major order."""
    runs = np.array(_decompress_counts(counts) if isinstance(counts, str) else counts, np.int64)
    pixel_count = math.prod(size)
    if runs.sum() != pixel_count or not 0 <= runs.min() <= runs.max() <= pixel_count:
        raise ValueError(f"they do not add up to the image's {pixel_count:,} pixels")
    is_inside = np.arange(len(runs)) % 2 == 1
    return is_inside.repeat(runs).reshape(size[::-1]).T


def _decompress_counts(text: str) -> list[int]:
    """Decode COCO's compressed counts, a variant of signed LEB128.

    Each character, less 48, holds five bits of a number and a continuation bit. From the fourth on, a number
    is the difference from the run two before it.
    """
    runs: list[int] = []
    number = 0
    bit_count = 0
    for character in text:
        code = ord(character) - 48
        number |= (code & 0b11111) << bit_count
        bit_count += 5
        if bit_count > 60:
            raise ValueError("a run length exceeds 60 bits")
        if code & 0b100000:
            continue
        if code & 0b10000:  # the sign bit
            number -= 1 << bit_count
        runs.append(number + runs[-2] if len(runs) > 2 else number)
        number = 0
        bit_count = 0
    return runs
