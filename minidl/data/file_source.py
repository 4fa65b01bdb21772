"""Base classes of the sources whose samples are files in a directory."""

import itertools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from minidl.config import FilePath, Section
from minidl.data.encoder import Encoder
from minidl.data.listing import DOCUMENTATION_SUFFIXES, ClassListing, list_classes, list_optional_classes
from minidl.data.pipeline import Pipeline
from minidl.data.samples import Samples
from minidl.data.source import InitOptions, Source
from minidl.data.workers import UnreadableFilesError
from minidl.diagnostics import report_warning
from minidl.errors import UserError
from minidl.formats.directories import walk_directory
from minidl.formats.file_types import FileType
from minidl.layers import TensorSpec
from minidl.utils.formatting import format_count
from minidl.utils.names import format_names

# `recognises` judges a directory from this many files in each of this many subdirectories.
_SAMPLED_FILE_COUNT = 200
_SAMPLED_DIRECTORY_COUNT = 60
_MAX_LISTED_ERROR_COUNT = 3


class FileSource(Source):
    """Adds grouping by path and the handling of unreadable files."""

    file_specific_options: ClassVar[tuple[str, ...]] = ("group",)

    path: FilePath
    """The directory. It may have train, val and test subdirectories."""
    group: str | None = None
    """A regular expression. Files in whose paths it matches the same text (a patient) stay in one split."""
    skip_unreadable: bool = False
    """Skip files that cannot be read, with a warning, instead of stopping."""

    def validate(self) -> None:
        super().validate()
        try:
            re.compile(self.group or "")
        except re.error as error:
            raise ValueError(f"group {self.group!r} is not a valid regular expression: {error}") from None

    def check_errors(self, samples: Samples) -> None:
        """Raise the decoding errors of `samples`, or report them if unreadable files may be skipped."""
        errors = list(samples.errors)
        if not errors:
            return
        if not len(samples):
            raise UnreadableFilesError(errors, "No readable file is left")
        if not self.skip_unreadable:
            raise UnreadableFilesError(
                errors, "Fix or remove them, or skip them with data.skip_unreadable=true"
            )
        report_warning(
            "files-unreadable",
            f"skipped {format_count(len(errors), 'unreadable file')}: "
            f"{format_names(errors, _MAX_LISTED_ERROR_COUNT)}",
            self.path,
        )

    def match_groups(self, paths: list[str], samples: Samples) -> np.ndarray | None:
        """Return the text that `group` matches in the path of each of `samples`, which came from `paths`."""
        if not self.group:
            return None
        groups = []
        for path in paths:
            match = re.search(self.group, os.path.relpath(path, self.path).replace(os.sep, "/"))
            if not match:
                raise UserError(f"data.group {self.group!r} matches nothing in {path}")
            groups.append(match[match.lastindex or 0])
        return _repeat_for_rows(groups, samples)


class ClassDirectorySource(FileSource):
    """One subdirectory of files for each class. A subclass names the file type and its encoder."""

    file_type: ClassVar[FileType]
    encoder_class: ClassVar[type[Encoder]]
    min_file_ratio: ClassVar[int] = 1  # of its files to other files, above which it recognizes a directory

    @classmethod
    def recognises(cls, init_options: InitOptions) -> int:
        """Return 2 if most of the files, documentation aside, are of `file_type`."""
        if not init_options.path.is_dir():
            return 0
        matching_count = 0
        other_count = 0
        for paths in itertools.islice(walk_directory(init_options.path), _SAMPLED_DIRECTORY_COUNT):
            for path in paths[:_SAMPLED_FILE_COUNT]:
                if cls.file_type.matches(path):
                    matching_count += 1
                elif not path.lower().endswith(DOCUMENTATION_SUFFIXES):
                    other_count += 1
        return 2 if matching_count > cls.min_file_ratio * other_count else 0

    @classmethod
    def reject_single_file(cls, path: Path) -> None:
        """Raise UserError if `path` is a single file of `file_type`."""
        if cls.file_type.matches(path.name) and path.is_file():
            raise UserError(
                f"{path} is one file; pass the directory that holds a subdirectory for each class"
            )

    def list_splits(self) -> dict[str, ClassListing]:
        """Return the files of each split."""
        list_directories = list_optional_classes if self.is_one_class else list_classes
        return list_directories(Path(self.path), self.file_type)

    def get_encoder_options(self) -> dict[str, Any]:
        """Return the encoder's options, other than its name and shape."""
        return {}

    def decode_files(self, encoder: Any, listing: ClassListing) -> Samples:
        """Return the raw inputs of `listing.paths`, with `origins` that index those paths."""
        return encoder.decode_cells(listing.paths, listing.directory)

    def create_encoders(self, ports: Mapping[str, TensorSpec]) -> dict[str, Encoder]:
        name, tensor_spec = next(iter(ports.items()))
        section = Section({"name": name, "shape": tensor_spec.shape, **self.get_encoder_options()})
        return {name: self.encoder_class.from_section(section, "data")}

    def read(self, pipeline: Pipeline) -> dict[str, Samples]:
        plural = self.file_type.plural
        if len(pipeline.ports) > 1:
            raise UserError(
                f"class directories of {plural} feed one input; for several, list them in a table"
            )
        (encoder,) = pipeline.encoders.values()
        if not isinstance(encoder, self.encoder_class):
            raise UserError(f"{self.path} holds {plural}, but the model was not trained on {plural}")
        splits = {}
        for split_name, listing in self.list_splits().items():
            samples = self.decode_files(encoder, listing)
            self.check_errors(samples)
            samples.targets = _repeat_for_rows(listing.class_ids, samples)
            samples.labels = list(listing.paths_by_class)
            samples.groups = self.match_groups(listing.paths, samples)
            splits[split_name] = samples
        return splits


def _repeat_for_rows(file_values: list[Any], samples: Samples) -> np.ndarray:
    """Return, for each row of `samples`, the entry of `file_values` for the file that it came from."""
    return np.array(file_values) if samples.origins is None else np.array(file_values)[samples.origins]
