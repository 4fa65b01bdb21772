"""Reads Pascal VOC files, and returns the bounding box of a region in any annotation format."""

import contextlib
import math
import os
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import numpy as np

from minidl.errors import UserError
from minidl.formats.annotations import Annotation, Region, decode_run_lengths
from minidl.utils.names import normalize_text

_VOC_CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
_CORNER_TOLERANCE = 1.0  # in pixels, for converters that count from 1
_LABELME_AREA_TYPES = ("polygon", "rectangle", "oriented_rectangle", "mask")


def read_voc_annotation(path: str) -> Annotation | None:
    """Return the annotation in a Pascal VOC file, or None if it is other XML."""
    root, line_numbers = _parse_xml(path)
    if root.tag != "annotation":
        return None
    regions = []
    for element in root.findall("object"):
        line = line_numbers.get(element.find("bndbox"), line_numbers[element])
        label = normalize_text(element.findtext("name", ""))
        corners = [element.findtext(f"bndbox/{tag}", "").strip() for tag in _VOC_CORNER_TAGS]
        if not label:
            raise UserError(f"{path}:{line_numbers[element]}: the object has no <name>")
        is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
        regions.append(Region(label, "box", None, corners, is_difficult, line))
    height, width = (root.findtext(f"size/{tag}", "").strip() for tag in ("height", "width"))
    image_size = (None, None) if {height, width} & {"", "0"} else (height, width)
    # <filename> is not used, since it goes stale when the files are renamed.
    return Annotation(path, "VOC", os.path.basename(path), image_size, regions)


def _parse_xml(path: str) -> tuple[Element, dict[Element | None, int]]:
    """Return the root of an XML file, and the line on which each element starts."""
    builder = TreeBuilder()
    parser = expat.ParserCreate()
    line_numbers: dict[Element | None, int] = {}

    def start_element(tag: str, attributes: dict[str, str]) -> None:
        line_numbers[builder.start(tag, attributes)] = parser.CurrentLineNumber

    parser.StartElementHandler = start_element
    parser.EndElementHandler = builder.end
    parser.CharacterDataHandler = builder.data
    try:
        with open(path, "rb") as file:
            parser.ParseFile(file)
    except (OSError, ValueError, LookupError, expat.ExpatError) as error:
        raise UserError(f"{path} cannot be read as Pascal VOC annotations: {error}") from None
    return builder.close(), line_numbers


def is_plain_box(annotation: Annotation, region: Region) -> bool:
    """Return whether `region` has no outline, or a COCO polygon that only repeats its box."""
    if region.shape_type != "polygons" or region.box is None:
        return region.shape_type == "box"
    with contextlib.suppress(TypeError, ValueError):  # reading the region reports the cause
        points = np.concatenate(region.geometry, dtype=float).reshape(-1, 2)
        corners = compute_box(annotation, region, (1, 1)).reshape(2, 1, 2)
        is_on_corners = (np.abs(points - corners).min(0) <= _CORNER_TOLERANCE).all()
        return len(points) >= 4 and bool(is_on_corners)
    return False


def compute_box(annotation: Annotation, region: Region, size: tuple[int, int]) -> np.ndarray:
    """Return xmin, ymin, xmax, ymax of `region`, from the top left corner of an image of (height, width).

    Raise ValueError if the region has no such box.
    """
    try:
        box = _convert_region(annotation.format, region, size)
    except TypeError, LookupError, ValueError, OverflowError:
        box = np.array([math.nan])
    if box.shape != (4,) or not np.isfinite(box).all():
        if region.shape_type in ("box", "polygons") and region.box is not None:
            raise ValueError(f"expected four numbers as its box, got {str(region.box)[:80]}")
        raise ValueError(f"its {region.shape_type} has no bounding box")
    return box


def _convert_region(file_format: str, region: Region, size: tuple[int, int]) -> np.ndarray:
    """Return the xmin, ymin, xmax and ymax of `region` in pixels, for an image of `size` (height, width)."""
    if file_format == "VOC":  # the first and the last pixel, counted from 1
        return np.array(region.box, float) - [1, 1, 0, 0]
    if region.box is not None:  # COCO's corner and size
        corner, box_size = np.array(region.box, float).reshape(2, 2)
        return np.append(corner, corner + box_size)
    if file_format == "YOLO":
        points = region.geometry[0] * size[::-1]
        if region.shape_type == "box":
            center, box_size = points
            return np.append(center - box_size / 2, center + box_size / 2)
    elif region.shape_type == "polygons":
        points = np.concatenate(region.geometry, dtype=float).reshape(-1, 2)
    elif region.shape_type == "run lengths":
        pixels = np.argwhere(decode_run_lengths(region.geometry["counts"], size).T)
        points = np.array([pixels.min(0), pixels.max(0) + 1], float)
    else:
        points = np.array(region.geometry[0], float).reshape(-1, 2)
        if region.shape_type == "circle":
            points = points[0] + math.dist(*points) * np.array([[-1], [1]])
        elif region.shape_type not in _LABELME_AREA_TYPES:
            raise ValueError
    return np.append(points.min(0), points.max(0))
