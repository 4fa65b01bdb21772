"""The `cifar` source: CIFAR-10 and CIFAR-100 in their binary format."""

import tarfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from minidl.config import FilePath
from minidl.data.samples import Samples
from minidl.data.source import InitOptions, register_data_source
from minidl.data.sources.array_source import ArraySource
from minidl.errors import UserError
from minidl.formats.directories import list_directory

_ARCHIVE_PATTERN = "cifar-10*-binary.tar*"
_PLANES_SHAPE = (3, 32, 32)


class _Variant(NamedTuple):
    patterns: dict[str, str]
    """The file names of each split."""
    label_byte_count: int
    """The bytes before a record's color planes. The last of them is the label."""
    class_count: int
    class_names_file: str


_VARIANTS = (
    _Variant({"train": "data_batch_*.bin", "test": "test_batch.bin"}, 1, 10, "batches.meta.txt"),
    _Variant({"train": "train.bin", "test": "test.bin"}, 2, 100, "fine_label_names.txt"),
)


def _is_record_file(path: Path) -> bool:
    return any(path.match(pattern) for variant in _VARIANTS for pattern in variant.patterns.values())


def _is_needed(path: Path) -> bool:
    """Return whether `path` holds records or class names."""
    return _is_record_file(path) or any(path.name == variant.class_names_file for variant in _VARIANTS)


def read_cifar(location: Path) -> dict[str, Samples]:
    """Return the splits at `location`: a directory with the files or with their archive, or that archive."""
    try:
        contents = dict(sorted(_iterate_files(location)))
        class_names = {
            path.name: text.decode().split() for path, text in contents.items() if path.suffix == ".txt"
        }
    except (OSError, UnicodeError, EOFError, tarfile.TarError, zlib.error) as error:
        raise UserError(f"cannot read CIFAR's files in {location}: {error}") from None
    splits = {}
    for variant in _VARIANTS:
        for split_name, pattern in variant.patterns.items():
            files = {path: content for path, content in contents.items() if path.match(pattern)}
            if files:
                splits[split_name] = _parse_records(
                    split_name, files, variant, class_names.get(variant.class_names_file)
                )
    if not splits:
        raise UserError(f"{location} has none of CIFAR's binary files, such as data_batch_1.bin")
    return splits


def _iterate_files(location: Path) -> Iterator[tuple[Path, bytes]]:
    """Yield the path and the content of each of CIFAR's files.

    Extracted files take precedence over an archive.
    """
    paths = [location] if location.is_file() else list_directory(location)
    archive_paths = [path for path in paths if path.match(_ARCHIVE_PATTERN) or path == location]
    if any(map(_is_record_file, paths)) or not archive_paths:
        for path in filter(_is_needed, paths):
            yield path, path.read_bytes()
        return
    with tarfile.open(archive_paths[0]) as archive:
        for member in archive:
            path = archive_paths[0] / Path(member.name).name
            file = archive.extractfile(member) if member.isfile() and _is_needed(path) else None
            if file:
                yield path, file.read()


def _parse_records(
    split_name: str, files: dict[Path, bytes], variant: _Variant, class_names: list[str] | None
) -> Samples:
    """Return the (N, 32, 32, 3) images and the labels in the contents of `files`."""
    record_size = variant.label_byte_count + int(np.prod(_PLANES_SHAPE))
    class_count = len(class_names) if class_names else variant.class_count
    images = []
    labels = []
    for path, content in files.items():
        if not content or len(content) % record_size:
            raise UserError(
                f"{path} is damaged: its {len(content):,} bytes are not whole records of {record_size:,}"
            )
        records = np.frombuffer(content, np.uint8).reshape(-1, record_size)
        file_labels = records[:, variant.label_byte_count - 1]
        if file_labels.max() >= class_count:
            raise UserError(
                f"{path}: record {file_labels.argmax()} has the label {file_labels.max()}, of {class_count}"
            )
        labels.append(file_labels)
        planes = records[:, variant.label_byte_count :].reshape(-1, *_PLANES_SHAPE)
        images.append(np.ascontiguousarray(planes.transpose(0, 2, 3, 1)))
    return Samples(
        np.concatenate(images), np.concatenate(labels), f"{split_name} image {{}}".format, class_names or None
    )


@register_data_source("cifar")
class CifarSource(ArraySource):
    """A directory with the binary version of CIFAR-10, or of CIFAR-100 with its fine labels."""

    path: FilePath
    """The directory, or the .tar.gz file."""

    @classmethod
    def recognises(cls, init_options: InitOptions) -> int:
        """Return the highest confidence, 3, if the path has CIFAR's files or archive, and otherwise 0."""
        paths = list_directory(init_options.path) if init_options.path.is_dir() else [init_options.path]
        return 3 if any(_is_record_file(path) or path.match(_ARCHIVE_PATTERN) for path in paths) else 0

    def read_ports(self, inputs: Collection[str], outputs: Collection[str]) -> dict[str, Samples]:
        """Return the samples by split name. The names of the `inputs` and `outputs` do not matter."""
        return read_cifar(Path(self.path))
