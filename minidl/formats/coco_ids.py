"""Finds the ids that a COCO file near some images gives them, so that results can be scored against it."""

import contextlib
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from minidl.errors import UserError
from minidl.formats.annotations import Annotation, read_json_annotations
from minidl.formats.directories import parse_split_name

_SEARCHED_ANCESTOR_COUNT = 3  # from images/val/a.jpg to the directory that holds annotations/


class CocoIndex:
    """Reads each directory's COCO files once, when an image near it is first looked up."""

    def __init__(self) -> None:
        self._annotations: dict[Path, dict[str, list[Annotation]]] = {}

    def find_ids(self, image_name: str) -> tuple[Any, dict[str, Any]]:
        """Return the id of the image file `image_name`, and the category ids by name.

        If no COCO file lists it, its id is its stem, as a number if it is one, and there are no categories.
        """
        path = Path(os.path.abspath(image_name))
        ancestors = path.parents[:_SEARCHED_ANCESTOR_COUNT] if path.is_file() else ()
        candidates = []
        for ancestor in ancestors:
            for directory in (ancestor, ancestor / "annotations"):
                candidates += self._index_directory(directory).get(path.name, [])
        if not candidates:
            return int(path.stem) if path.stem.isdecimal() else path.stem, {}
        splits = {parse_split_name(ancestor.name) for ancestor in ancestors} - {None}

        def rank_annotation(annotation: Annotation) -> tuple[bool, bool]:
            """Several files may list one name. That of the image's own directory and split comes first."""
            file_split = parse_split_name(Path(annotation.path).stem)
            is_other_split = bool(splits and file_split) and file_split not in splits
            return not path.as_posix().endswith(annotation.image_name), is_other_split

        annotation = min(candidates, key=rank_annotation)
        return annotation.image_id, annotation.category_ids

    def _index_directory(self, directory: Path) -> dict[str, list[Annotation]]:
        """Return the entries of the COCO files in `directory`, by their image's base name."""
        if directory not in self._annotations:
            index = self._annotations[directory] = defaultdict(list)
            for path in sorted(directory.glob("*.json")):
                with contextlib.suppress(UserError):  # it may be any other JSON file
                    for annotation in read_json_annotations(str(path)):
                        if annotation.image_id is not None:
                            index[os.path.basename(annotation.image_name)].append(annotation)
        return self._annotations[directory]
