"""Lists directories in a reproducible order, and parses the words in file and directory names."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from minidl.errors import UserError
from minidl.utils.names import format_names, make_natural_sort_key

# Written by operating systems and archivers. They are skipped like hidden files.
_SYSTEM_FILE_NAMES = ("__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir")
_SPLIT_BY_WORD = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
    "t10k": "test",
}
_WORD = re.compile(r"t10k|[A-Z]{2,}(?![a-z])|[A-Z]?[^\W\d_A-Z]+|[A-Z]|\d+")
_COMPOUND_WORD = re.compile(rf"\b({'|'.join(_SPLIT_BY_WORD)})(sets?|data|annot|images|imgs|masks?|labels?)\b")


def _scan_directory(directory: Path | str) -> list[os.DirEntry[str]]:
    """Return the entries of `directory` in natural order, without hidden and system files."""
    try:
        with os.scandir(directory) as entries:
            visible_entries = [
                entry
                for entry in entries
                if not entry.name.startswith(".") and entry.name.lower() not in _SYSTEM_FILE_NAMES
            ]
    except OSError as error:
        raise UserError(f"cannot open the directory {directory}: {error.strerror}") from None
    return sorted(visible_entries, key=lambda entry: make_natural_sort_key(entry.name))


def list_directory(directory: Path) -> list[Path]:
    """Return the visible files and subdirectories of `directory`, in natural order."""
    return [Path(entry) for entry in _scan_directory(directory)]


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the visible subdirectories of `directory`, in natural order."""
    return [Path(entry) for entry in _scan_directory(directory) if entry.is_dir()]


def walk_directory(directory: Path | str, ancestors: tuple[str, ...] = ()) -> Iterator[list[str]]:
    """Yield the visible files under `directory`, depth first in natural order, in runs of one directory.

    Symbolic links are followed, except those to `ancestors`, the real paths of the enclosing directories.
    """
    real_path = os.path.realpath(directory)
    if real_path in ancestors:
        return
    paths: list[str] = []
    for entry in _scan_directory(directory):
        if not entry.is_dir():
            paths.append(entry.path)
            continue
        if paths:
            yield paths
            paths = []
        yield from walk_directory(entry.path, (*ancestors, real_path))
    if paths:
        yield paths


def list_files(directory: Path | str) -> list[str]:
    """Return every visible file under `directory`, at any depth, in natural order."""
    return [path for paths in walk_directory(directory) for path in paths]


def describe_directory(directory: Path) -> str:
    """Return a sentence that lists the first entries of `directory`, for an error message."""
    entries = _scan_directory(directory)
    names = [f"{entry.name}/" for entry in entries if entry.is_dir()]
    names += [entry.name for entry in entries if not entry.is_dir()]
    return f"{directory} holds {format_names(names) or 'nothing'}"


def split_words(name: str) -> list[str]:
    """Return the lower-case words of a name such as seg_train, TrainingSet, train2017 or trainannot."""
    spaced_name = " ".join(_WORD.findall(name)).lower()
    return _COMPOUND_WORD.sub(r"\1 \2", spaced_name).split()


def parse_split_name(name: str) -> str | None:
    """Return "train", "val" or "test" if a word of `name` names that split, and otherwise None."""
    return next((_SPLIT_BY_WORD[word] for word in split_words(name) if word in _SPLIT_BY_WORD), None)
