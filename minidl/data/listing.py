"""Finds the splits and classes that a directory tree stands for, and reports every file that is skipped."""

import collections
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from minidl.diagnostics import report_info, report_warning
from minidl.errors import UserError
from minidl.formats.directories import (
    describe_directory,
    list_files,
    list_subdirectories,
    parse_split_name,
    split_words,
)
from minidl.formats.file_types import UNSUPPORTED_AUDIO_SUFFIXES, FileType, describe_format
from minidl.tasks.targets import NO_LABEL
from minidl.utils.formatting import format_count
from minidl.utils.names import format_names, make_name_key, normalize_text

# Files that document or annotate data of any modality.
DOCUMENTATION_SUFFIXES = (".txt", ".md", ".json", ".xml", ".yaml", ".csv", ".tsv", ".pdf", ".db", ".ini")
_CLASS_IN_FILE_NAME = re.compile(r"([^\W\d]+)\.\d+\.\w+")  # cat.123.jpg
_IMAGE_DIRECTORY_NAMES = ("images", "imgs", "jpegimages")
_MASK_DIRECTORY_NAMES = ("masks", "labels", "annotations", "groundtruth")
_MAX_LISTED_COUNT = 4  # of file names or formats in one message
_MAX_IDENTIFIED_FILE_COUNT = 200  # a file without a suffix is opened to identify it


class ClassListing(NamedTuple):
    """The files of one split."""

    directory: Path
    paths_by_class: dict[str, list[str]]

    @property
    def paths(self) -> list[str]:
        """Every file, class by class."""
        return [path for paths in self.paths_by_class.values() for path in paths]

    @property
    def class_ids(self) -> list[int]:
        """For each of `paths`, the index of its class in `paths_by_class`."""
        return [index for index, paths in enumerate(self.paths_by_class.values()) for _ in paths]


@dataclass
class _DirectoryNode:
    """A directory, restricted to the files of one type and the subdirectories that hold any."""

    path: Path
    direct_paths: list[str] = field(default_factory=list)
    all_paths: list[str] = field(default_factory=list)
    """At any depth."""
    children: dict[str, _DirectoryNode] = field(default_factory=dict)


def list_input_files(paths: Iterable[str], file_type: FileType) -> list[str]:
    """Return `paths`, with each directory replaced by the files of `file_type` under it."""
    input_paths = []
    for path in paths:
        if not os.path.isdir(path):
            input_paths.append(path)
            continue
        all_paths = list_files(path)
        matching_paths = list(filter(file_type.matches, all_paths))
        if not matching_paths:
            raise UserError(f"{path} has no {file_type.plural}{describe_other_formats(all_paths, file_type)}")
        report_skipped_files(Path(path), all_paths, matching_paths, file_type)
        input_paths += matching_paths
    return input_paths


def report_skipped_files(
    root: Path, all_paths: Sequence[str], used_paths: Iterable[str], file_type: FileType, reason: str = ""
) -> None:
    """Report each of `all_paths`, the files under `root`, that is not among `used_paths`.

    `reason` says why files of `file_type` are skipped, as in "skipped 3 files that have no class".
    """
    used = set(used_paths)
    unused_paths, documentation_paths, unsupported_paths = [], [], []
    for path in all_paths:
        if path in used:
            continue
        if file_type.matches(path):
            unused_paths.append(path)
        elif Path(path).parent == root and _is_documentation(path):
            documentation_paths.append(path)
        else:
            unsupported_paths.append(path)

    def format_message(paths: list[str], description: str) -> str:
        names = format_names([os.path.relpath(path, root) for path in paths], _MAX_LISTED_COUNT)
        return f"skipped {format_count(len(paths), 'file')} {description}: {names}"

    if unused_paths:
        report_warning("files-unused", format_message(unused_paths, reason), root)
    if unsupported_paths:
        description = f"of {_format_formats(unsupported_paths)}, not {file_type.formats}"
        report_warning("files-unsupported", format_message(unsupported_paths, description), root)
    if documentation_paths:
        report_info("files-not-data", format_message(documentation_paths, "beside the data"), root)


def _is_documentation(path: str) -> bool:
    return path.lower().endswith(DOCUMENTATION_SUFFIXES) or "." not in os.path.basename(path)


def _format_formats(paths: Sequence[str]) -> str:
    """Return the most common formats among `paths`, such as ".dcm (DICOM), .txt"."""
    sampled_paths = paths[:: len(paths) // _MAX_IDENTIFIED_FILE_COUNT + 1]
    counts = collections.Counter(map(describe_format, sampled_paths))
    return ", ".join(name for name, _ in counts.most_common(_MAX_LISTED_COUNT))


def describe_other_formats(paths: Sequence[str], file_type: FileType) -> str:
    """Return a clause for an error that names the formats in `paths` other than `file_type`, or ""."""
    other_paths = [path for path in paths if not file_type.matches(path)]
    if not other_paths:
        return ""
    return (
        f"; it has {format_count(len(other_paths), 'file')} of {_format_formats(other_paths)}, "
        f"which cannot be read as {file_type.plural} ({file_type.formats})"
    )


def list_classes(root: Path, file_type: FileType) -> dict[str, ClassListing]:
    """Return the classes of each split under `root`, by "train", "val" and "test".

    A directory without splits is "train". Raises UserError for a layout that is not understood.
    """
    all_paths = list_files(root)
    split_nodes = _find_splits(_build_tree(root, list(filter(file_type.matches, all_paths))))
    first_node = split_nodes.get("train") or next(iter(split_nodes.values()))
    first_classes = _find_classes(first_node)
    if not first_classes:
        raise UserError(_describe_missing_classes(first_node.path, all_paths, file_type))
    _reject_segmentation_layout(first_node, all_paths, file_type)
    known_keys = set(map(make_name_key, first_classes))
    listings = {}
    for split_name, node in split_nodes.items():
        classes = first_classes if node is first_node else _find_classes(node)
        if len(classes) > 1 or known_keys.intersection(map(make_name_key, classes)):
            listings[split_name] = ClassListing(node.path, classes)
            _report_empty_classes(node, file_type)
    used_paths = [path for listing in listings.values() for path in listing.paths]
    report_skipped_files(root, all_paths, used_paths, file_type, "with no class")
    return listings


def list_optional_classes(root: Path, file_type: FileType) -> dict[str, ClassListing]:
    """Like `list_classes`, but files outside class directories have NO_LABEL, and masks are skipped."""
    all_paths = list_files(root)
    paths = list(filter(file_type.matches, all_paths))
    mask_paths = {
        path
        for path in paths
        if any(
            "".join(split_words(name)) in _MASK_DIRECTORY_NAMES for name in Path(path).relative_to(root).parts
        )
    }
    paths = [path for path in paths if path not in mask_paths]
    if not paths:
        raise UserError(f"{root} has no {file_type.plural}{describe_other_formats(all_paths, file_type)}")
    listings = {}
    for split_name, node in _find_splits(_build_tree(root, paths)).items():
        classes = _find_classes(node) if node.children else {}
        if node.direct_paths:
            classes[NO_LABEL] = node.direct_paths
        listings[split_name] = ClassListing(node.path, classes)
    used_paths = [path for listing in listings.values() for path in listing.paths]
    other_paths = [path for path in all_paths if path not in mask_paths]
    report_skipped_files(root, other_paths, used_paths, file_type, "in no split")
    if mask_paths:
        report_info("files-not-data", f"skipped {format_count(len(mask_paths), 'mask')}", root)
    return listings


def _build_tree(root: Path, paths: list[str]) -> _DirectoryNode:
    """Arrange `paths`, which are under `root`, by directory."""
    root_node = _DirectoryNode(root, all_paths=paths)
    prefix_length = len(os.path.join(root, ""))
    for path in paths:
        node = root_node
        for name in path[prefix_length:].split(os.sep)[:-1]:
            if name not in node.children:
                node.children[name] = _DirectoryNode(node.path / name)
            node = node.children[name]
            node.all_paths.append(path)
        node.direct_paths.append(path)
    return root_node


def _skip_wrappers(node: _DirectoryNode) -> _DirectoryNode:
    """Descend through directories that hold only one other, as extracting an archive often leaves."""
    while len(node.children) == 1 and not node.direct_paths:
        (child,) = node.children.values()
        holds_classes = len(child.children) > (1 if child.direct_paths else 0)
        if child.path.name != node.path.name and not holds_classes:
            break
        node = child
    return node


def _has_splits(node: _DirectoryNode) -> bool:
    """Return whether the subdirectories of `node` are splits. A class may be named "train" or "test tube"."""
    split_names = list(map(parse_split_name, node.children))
    if split_names and None not in split_names and len(set(split_names)) == len(split_names):
        return True
    if "train" not in split_names:
        return False
    train_node = list(node.children.values())[split_names.index("train")]
    return bool(_find_classes(train_node)) or len(set(split_names) - {None}) > 1


def _find_splits(root_node: _DirectoryNode) -> dict[str, _DirectoryNode]:
    """Return the directory of each split. One more directory without classes is skipped."""
    parent = _skip_wrappers(root_node)
    if not _has_splits(parent):
        return {"train": parent}
    split_nodes: dict[str, _DirectoryNode] = {}
    extra_nodes = []
    for name, child in parent.children.items():
        split_name = parse_split_name(name)
        if split_name and split_name not in split_nodes:
            split_nodes[split_name] = _skip_wrappers(child)
        else:
            extra_nodes.append(_skip_wrappers(child))
    for node in extra_nodes:
        if len(node.children) > 1 or not split_nodes["train"].children:
            raise UserError(
                f"{describe_directory(parent.path)}. Expected at most one train, one val and one test "
                f"directory, and {node.path} is not among them; move it elsewhere"
            )
    return split_nodes


def _find_classes(node: _DirectoryNode) -> dict[str, list[str]]:
    """Return the files of each class: by subdirectory, or else by file names such as cat.123.jpg."""
    classes: dict[str, list[str]] = {}
    names_by_key: dict[str, str] = {}
    for name, child in node.children.items():
        first_name = names_by_key.setdefault(make_name_key(name), name)
        if first_name != name:
            raise UserError(f"{node.path} has both {first_name!r} and {name!r}; merge them or rename one")
        classes[normalize_text(name)] = child.all_paths
    if classes:
        return classes
    for path in node.direct_paths:
        match = _CLASS_IN_FILE_NAME.fullmatch(os.path.basename(path))
        if not match:
            return {}
        classes.setdefault(match[1], []).append(path)
    return classes


def _describe_missing_classes(directory: Path, all_paths: list[str], file_type: FileType) -> str:
    """Return the error for a `directory` that holds `all_paths`, and no classes of `file_type`."""
    audio_paths = [path for path in all_paths if path.lower().endswith(UNSUPPORTED_AUDIO_SUFFIXES)]
    if audio_paths and not any(map(file_type.matches, all_paths)):
        return (
            f"{directory} has {format_count(len(audio_paths), 'file')} of {_format_formats(audio_paths)}, "
            "which minidl does not read; convert them, for example to FLAC"
        )
    example_path = directory / "cat" / f"1{file_type.suffixes[0]}"
    message = (
        f"{describe_directory(directory)}, but no class directories with {file_type.plural}, "
        f"such as {example_path}{describe_other_formats(all_paths, file_type)}"
    )
    table_path = next((path for path in all_paths if path.lower().endswith(".csv")), None)
    if table_path:
        message += f"; if {table_path} has the labels, pass that file with --target"
    elif all_paths and not any(map(file_type.matches, all_paths)):
        message += "; convert them, for example to PNG for images or to FLAC for audio"
    return message


def _reject_segmentation_layout(node: _DirectoryNode, all_paths: list[str], file_type: FileType) -> None:
    """Raise UserError if directories such as images/ and masks/ would become classes."""

    def join_words(name: str) -> str:
        return "".join(split_words(name))

    reserved_names = _IMAGE_DIRECTORY_NAMES + _MASK_DIRECTORY_NAMES
    names = [name for name in node.children if join_words(name) in reserved_names]
    for child in node.children.values():
        names += [name for name in child.children if join_words(name) in _MASK_DIRECTORY_NAMES]
    if names:
        raise UserError(
            f"{describe_directory(node.path)}{describe_other_formats(all_paths, file_type)}. Expected one "
            f"directory for each class, and {names[0]!r} is not a class name; rename it if it is a class, or "
            "pass the directory of masks or annotations with --masks"
        )


def _report_empty_classes(node: _DirectoryNode, file_type: FileType) -> None:
    for directory in list_subdirectories(node.path):
        if directory.name not in node.children:
            report_warning(
                "class-directory-empty", f"it has no {file_type.plural}, so it is no class", directory
            )
