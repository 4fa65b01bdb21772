"""The `idx` source: a directory of IDX files, named as MNIST's are."""

from collections.abc import Collection
from pathlib import Path

from minidl.config import FilePath
from minidl.data.samples import Samples
from minidl.data.source import InitOptions, register_data_source
from minidl.data.sources.array_source import ArraySource
from minidl.errors import UserError
from minidl.formats.directories import list_directory, parse_split_name
from minidl.formats.idx import IDX_NAME, read_idx


def _find_idx_files(directory: Path) -> dict[str, dict[str, Path]]:
    """Return the paths in `directory` by split, and then by "images" or "labels"."""
    files: dict[str, dict[str, Path]] = {}
    for path in list_directory(directory):
        match = IDX_NAME.search(path.name)
        if not match or not path.is_file():
            continue
        split_files = files.setdefault(parse_split_name(path.name) or "train", {})
        first_path = split_files.setdefault(match[1].lower(), path)
        if path.name not in (first_path.name, f"{first_path.name}.gz"):
            raise UserError(
                f"{directory} has both {first_path.name} and {path.name}; keep one data set in a directory"
            )
    return files


def read_idx_directory(directory: Path) -> dict[str, Samples]:
    """Return each pair of image and label files in `directory`, by the split that its name gives."""
    files = _find_idx_files(directory)
    if not files:
        raise UserError(f"{directory} has no IDX files, such as train-images-idx3-ubyte.gz")
    splits = {}
    for split_name, paths in files.items():
        for role, other_role in (("images", "labels"), ("labels", "images")):
            if role not in paths:
                raise UserError(f"{directory} has {paths[other_role].name}, but no {role} file to go with it")
        images = read_idx(paths["images"])
        labels = read_idx(paths["labels"])
        if len(images) != len(labels):
            raise UserError(
                f"{paths['images']} has {len(images):,} samples, but {paths['labels']} has {len(labels):,}"
            )
        splits[split_name] = Samples(images, labels, f"{split_name} image {{}}".format)
    return splits


@register_data_source("idx")
class IdxSource(ArraySource):
    """A directory of IDX files, gzipped or not, named as MNIST's are. The t10k files are the test split."""

    path: FilePath
    """The directory."""

    @classmethod
    def recognises(cls, init_options: InitOptions) -> int:
        paths = list_directory(init_options.path) if init_options.path.is_dir() else []
        return 3 if any(IDX_NAME.search(path.name) and path.is_file() for path in paths) else 0

    def read_ports(self, inputs: Collection[str], outputs: Collection[str]) -> dict[str, Samples]:
        return read_idx_directory(Path(self.path))
