"""Writes the per-pixel maps of images: a mask for each, and on request an overlay and probabilities."""

import os
from pathlib import Path

import numpy as np

from minidl.errors import UserError
from minidl.tasks.predictions import Canvas
from minidl.utils.files import require_replaceable, write_atomically
from minidl.utils.shapes import Arrays


class MapWriter:
    """Writes one output's maps, with a file of each type for each input, named after the input."""

    def __init__(self, input_names: list[str], directories: dict[str, Path], overwrite: bool) -> None:
        """`directories` has the directory of the "masks", and of any "overlays" and "probabilities"."""
        self.input_names = input_names
        self.directories = directories
        self.overwrite = overwrite
        self.written_count = 0
        self._paths: dict[str, list[Path]] = {}

    @property
    def has_masks(self) -> bool:
        """Whether the predictions themselves are maps, and do not merely come with overlays."""
        return "masks" in self._paths

    def write_maps(self, maps: Arrays, canvas: Canvas) -> None:
        """Write the next input's `maps`, by type. Probabilities are .npy files, and the others images."""
        if not self._paths:
            self.directories = {
                map_type: path for map_type, path in self.directories.items() if map_type in maps
            }
            self._paths = self._reserve_paths(canvas.suffix)
        for map_type, paths in self._paths.items():
            path = paths[self.written_count]
            if map_type == "probabilities":
                with write_atomically(path, "predict", self.overwrite) as file:
                    np.save(file, maps[map_type])
            else:
                with write_atomically(path.with_suffix(canvas.suffix), "predict", self.overwrite) as file:
                    canvas.save(file, maps[map_type])
        self.written_count += 1

    def _reserve_paths(self, image_suffix: str) -> dict[str, list[Path]]:
        """Return every file's path by type, or raise a UserError if any may not be written."""
        contents = dict.fromkeys(map(os.path.realpath, self.input_names), "the input")
        paths = {}
        for map_type, directory in self.directories.items():
            suffix = ".npy" if map_type == "probabilities" else image_suffix
            paths[map_type] = _build_paths(self.input_names, directory, suffix)
            subject, option = ("a mask", "out") if map_type == "masks" else (f"the {map_type}", map_type)
            for path in paths[map_type]:
                real_path = os.path.realpath(path)
                if real_path in contents:
                    raise UserError(
                        f"{subject} would overwrite {contents[real_path]} {path}; change --{option}"
                    )
                require_replaceable(path, "predict", self.overwrite)
                contents[real_path] = "the mask"
        return paths


def _build_paths(input_names: list[str], directory: Path, suffix: str) -> list[Path]:
    """Return a path under `directory` for each input, keeping the inputs' subdirectories.

    For a single input, `directory` may be the file's own path.
    """
    if len(input_names) == 1 and directory.suffix.lower() == suffix:
        return [directory]
    input_paths = [Path(os.path.abspath(name)) for name in input_names]
    common_parent = os.path.commonpath([path.parent for path in input_paths])
    inputs_by_path: dict[Path, Path] = {}
    for input_path in input_paths:
        path = directory / input_path.relative_to(common_parent)
        is_array_element = path.name.endswith("]")  # such as images.npy[3]
        path = path.with_name(path.name + suffix) if is_array_element else path.with_suffix(suffix)
        if path in inputs_by_path:
            raise UserError(
                f"the mask of {input_path} would overwrite that of {inputs_by_path[path]}, at {path}; "
                "rename one"
            )
        inputs_by_path[path] = input_path
    return list(inputs_by_path)
