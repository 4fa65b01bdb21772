"""Turns annotations into validated objects: boxes in their image's pixels, with class indices."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minidl.diagnostics import report_warning
from minidl.errors import UserError
from minidl.formats.annotations import Annotation, Region, check_image_size
from minidl.formats.boxes import compute_box
from minidl.tasks.boxes import OBJECT_COLUMN_COUNT, get_sizes
from minidl.utils.names import format_names, make_natural_sort_key, match_names

_ROUNDING_PIXELS = 1.01  # tools count pixels from 0 or from 1, so a box may be this far outside its image
_MAX_LISTED_LOCATIONS = 5


def collect_class_ids(annotations: Sequence[Annotation]) -> dict[str, Any]:
    """Return the number that the files give each class, or None, by name in natural order."""
    class_ids = {region.label: region.class_id for annotation in annotations for region in annotation.regions}
    return {name: class_ids[name] for name in sorted(class_ids, key=make_natural_sort_key)}


@dataclass
class ObjectReader:
    """Converts annotations, and records the boxes that it repairs."""

    class_names: list[str]
    class_ids: list[Any]
    """Each class's number in the training files. It identifies a class in YOLO files that have no names."""
    clipped_locations: list[str] = field(default_factory=list)
    empty_locations: list[str] = field(default_factory=list)

    def read_objects(self, annotation: Annotation, size: tuple[int, int]) -> np.ndarray:
        """Return the (count, 7) objects in an image of (height, width), as tasks/boxes.py defines them."""
        check_image_size(annotation, size)
        class_indices = match_names([region.label for region in annotation.regions], self.class_names)
        rows: list[list[float]] = []
        for region, class_index in zip(annotation.regions, class_indices, strict=True):
            location = f"{annotation.path}:{region.line}" if region.line else annotation.path
            if annotation.format.startswith("COCO"):
                location += f" ({annotation.image_name})"
            try:
                box = self._validate_box(compute_box(annotation, region, size), size, location)
            except ValueError as error:
                raise UserError(f"{location}: cannot use this {region.label!r}: {error}") from None
            if class_index < 0:
                class_index = self._find_unnamed_class(region, location)
            if box is not None:
                rows.append([*box, class_index, region.is_crowd, len(rows)])
        return np.array(rows).reshape(-1, OBJECT_COLUMN_COUNT)

    def _find_unnamed_class(self, region: Region, location: str) -> int:
        if region.label != str(region.class_id) or region.class_id not in self.class_ids:
            raise UserError(
                f"{location}: unknown class {region.label!r}; expected {format_names(self.class_names)}"
            )
        return self.class_ids.index(region.class_id)

    def _validate_box(self, box: np.ndarray, size: tuple[int, int], location: str) -> np.ndarray | None:
        """Return `box` clipped to its image, or None if it has no area. Raise ValueError if it is invalid."""
        clipped_box = box.clip(0, np.tile(size[::-1], 2))
        has_area = get_sizes(clipped_box).all()
        is_outside = np.abs(clipped_box - box).max() > _ROUNDING_PIXELS
        if (get_sizes(box) < 0).any() or (is_outside and not has_area):
            cause = "has a negative size" if (get_sizes(box) < 0).any() else "is outside its image"
            raise ValueError(
                f"the box from ({box[0]:g}, {box[1]:g}) to ({box[2]:g}, {box[3]:g}) {cause}; "
                f"the image is {size[1]}x{size[0]}"
            )
        if not has_area:
            self.empty_locations.append(location)
            return None
        if is_outside:
            self.clipped_locations.append(location)
        return clipped_box

    def report_repairs(self) -> None:
        """Warn of the boxes that were clipped or skipped so far."""
        repairs = [
            ("boxes-clipped", self.clipped_locations, "boxes that reach outside their image are clipped"),
            ("boxes-empty", self.empty_locations, "boxes without an area are skipped"),
        ]
        for code, locations, message in repairs:
            if locations:
                report_warning(code, f"{message}: {format_names(locations, _MAX_LISTED_LOCATIONS)}")
