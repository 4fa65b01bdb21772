"""Resolves the files that a column names, by paths or base names, with or without their extension."""

import os
import unicodedata
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

from minidl.errors import UserError
from minidl.formats.directories import parse_split_name, split_words
from minidl.formats.file_types import FileType
from minidl.formats.tables.reading import TABLE_SUFFIXES
from minidl.utils.names import format_names

_SAMPLED_CELL_COUNT = 200  # the cells that choose the directory
_MIN_FOUND_FRACTION = 0.8
_MIN_DISTINCT_FRACTION = 1 / 3  # below it, cells without extensions are categories
_MAX_SEARCH_DEPTH = 5
_MAX_UNRELATED_ENTRY_COUNT = 20_000  # after which a search outside data.folder stops
_MEDIA_DIRECTORY_WORDS = {
    *("images", "image", "imgs", "img", "photos", "pictures"),
    *("audio", "sounds", "clips", "wav"),
}


class _DirectoryIndex(NamedTuple):
    paths_by_name: dict[str, list[str]]
    """By the normalized base name, with and without the extension."""
    directory_names: set[str]
    """The normalized names of the directories that hold those files."""


class FileResolver:
    """Searches `directory` if it is given; otherwise the table's directory, and then its siblings."""

    def __init__(self, file_type: FileType, table_path: str, directory: str | None) -> None:
        self.file_type = file_type
        self.table_path = table_path
        self.is_directory_given = directory is not None
        self.directory = os.path.realpath(directory or os.path.dirname(table_path))
        self._indices: dict[str, _DirectoryIndex] = {}

    def is_file_column(self, cells: list[str], allows_bare_names: bool = True) -> bool:
        """Return whether `cells` name files: by their extension, or with `allows_bare_names` by existing."""
        sample = _sample_cells(cells)
        names_tables = all(cell.lower().endswith(TABLE_SUFFIXES) for cell in sample)
        if names_tables and 2 * len(set(cells)) < len(cells):  # it says which table each row came from
            return False
        if 2 * sum(map(self.file_type.matches, sample)) > len(sample):
            return True
        if not allows_bare_names or len(sample) < _MIN_DISTINCT_FRACTION * min(
            len(cells), _SAMPLED_CELL_COUNT / 2
        ):
            return False
        paths = [os.path.relpath(path, self.directory) for path in self.resolve_paths(sample) if path]
        if all(map(str.isdecimal, sample)):  # any directory of numbered files would match, so it must be near
            paths = list(filter(_is_near, paths))
        return bool(paths) and len(paths) >= _MIN_FOUND_FRACTION * len(sample)

    def resolve_paths(self, cells: list[str]) -> list[str]:
        """Return the path of each cell's file, or "" if there is none or there are several."""
        sample = _sample_cells(cells)
        roots = [self.directory]
        base_directories = [self.directory]
        if not self.is_directory_given:
            roots.append(os.path.dirname(self.directory))
            base_directories = [*roots, os.getcwd()]
        for base in base_directories:
            if 2 * sum(bool(self._join_existing(base, cell)) for cell in sample) > len(sample):
                return [self._join_existing(base, cell) for cell in cells]
        for root in roots:
            prefix = self._select_directory(root, sample)
            if prefix:
                return [self._match_only_file(root, prefix, cell) for cell in cells]
        return [self._join_existing(self.directory, cell) for cell in cells]

    def _join_existing(self, base_directory: str, cell: str) -> str:
        """Return the path `cell` relative to `base_directory` if it is an existing file, and otherwise ""."""
        path = os.path.join(base_directory, cell.replace("\\", "/"))
        path = os.path.realpath(path) if ".." in cell else os.path.normpath(path)
        return path if self.file_type.matches(cell) and os.path.isfile(path) else ""

    def _match_only_file(self, root: str, prefix: str, cell: str) -> str:
        paths = [path for path in self._match_files(root, cell) if path.startswith(prefix)]
        return paths[0] if len(paths) == 1 else ""

    def _match_files(self, root: str, cell: str) -> list[str]:
        """Return the files under `root` whose path ends like `cell`.

        A path from another computer, whose directory does not exist here, matches by its base name.
        """
        if root not in self._indices:
            self._indices[root] = self._build_index(root)
        index = self._indices[root]
        components = [part for part in _normalize_path(cell).split("/") if part not in ("", ".", "..")]
        *directories, base_name = components or [""]
        paths = index.paths_by_name.get(base_name, [])
        if not directories or directories[-1] not in index.directory_names:
            return paths
        for start in range(len(directories)):
            suffix = "/" + "/".join(directories[start:])
            matches = [path for path in paths if _normalize_path(os.path.dirname(path)).endswith(suffix)]
            if matches:
                return matches
        return []

    def _build_index(self, root: str) -> _DirectoryIndex:
        """Return the files under `root` by name, with and without the suffix, and their directories."""
        index = _DirectoryIndex(defaultdict(list), set())
        for path in self._walk_files(root):
            directory, name = os.path.split(_normalize_path(path))
            index.directory_names.add(os.path.basename(directory))
            index.paths_by_name[name].append(path)
            index.paths_by_name[os.path.splitext(name)[0]].append(path)
        return index

    def _walk_files(self, root: str) -> Iterator[str]:
        """Yield files breadth first. Sibling directories are entered only if they are named for data."""
        queue = deque([(root, 0)])
        unrelated_count = 0
        while queue and (unrelated_count < _MAX_UNRELATED_ENTRY_COUNT or self.is_directory_given):
            directory, depth = queue.popleft()
            try:
                with os.scandir(directory) as scanned_entries:
                    entries = [entry for entry in scanned_entries if not entry.name.startswith(".")]
            except OSError:
                continue
            paths = [entry.path for entry in entries if self.file_type.matches(entry.name)]
            yield from paths
            if not paths:
                unrelated_count += len(entries)
            if depth == 0 and root != self.directory:
                entries = [entry for entry in entries if _is_data_directory(entry.name)]
            if depth < _MAX_SEARCH_DEPTH:
                other_entries = (entry for entry in entries if not self.file_type.matches(entry.name))
                queue.extend((entry.path, depth + 1) for entry in other_entries if entry.is_dir())

    def _select_directory(self, root: str, sample: list[str]) -> str:
        """Return the directory in which most cells name exactly one file, with a final separator, or ""."""
        candidates = self._find_candidate_directories(root, sample)
        split_name = parse_split_name(os.path.basename(self.table_path))
        relative_paths = {directory: os.path.relpath(path, root) for directory, path in candidates.items()}
        directories = list(candidates)
        if split_name:
            preferred = [name for name in directories if parse_split_name(relative_paths[name]) == split_name]
            directories = preferred or directories
        preferred = [name for name in directories if _is_media_directory(relative_paths[name])]
        directories = preferred or directories
        prefixes = tuple(os.path.join(directory, "") for directory in directories)
        outermost = sorted(directory for directory in directories if not directory.startswith(prefixes))
        if len(outermost) > 1:
            raise UserError(
                f"the {self.file_type.plural} that {self.table_path} names are in each of "
                f"{format_names(outermost, 4)}; choose one with data.folder, or exclude the column"
            )
        return os.path.join(outermost[0], "") if outermost else ""

    def _find_candidate_directories(self, root: str, sample: list[str]) -> dict[str, str]:
        """Return each directory that resolves nearly as many cells as the best one, and a file in it."""
        matches: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for cell in sample:
            for path in self._match_files(root, cell):
                directory = path
                while directory != root:
                    directory = os.path.dirname(directory)
                    matches[directory][cell].append(path)
        # Of directories with the same files the outermost is kept, since other rows' may lie further out.
        directory_by_files = {}
        for directory in sorted(matches, key=len, reverse=True):
            files = frozenset(paths[0] for paths in matches[directory].values() if len(paths) == 1)
            directory_by_files[files] = directory
        min_count = max(1, _MIN_FOUND_FRACTION * max(map(len, directory_by_files), default=0))
        return {
            directory: min(files)
            for files, directory in directory_by_files.items()
            if len(files) >= min_count
        }


def _normalize_path(path: str) -> str:
    return unicodedata.normalize("NFC", path.replace("\\", "/")).casefold()


def _sample_cells(cells: list[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, cells[:: len(cells) // _SAMPLED_CELL_COUNT + 1])))


def _is_media_directory(path: str) -> bool:
    return not _MEDIA_DIRECTORY_WORDS.isdisjoint(split_words(path))


def _is_data_directory(name: str) -> bool:
    return _is_media_directory(name) or parse_split_name(name) is not None


def _is_near(relative_path: str) -> bool:
    """Return whether a file is at most one directory below the table's, or in one that is named for data."""
    return relative_path.count(os.sep) < 2 or _is_data_directory(
        relative_path.lstrip("." + os.sep).split(os.sep)[0]
    )
