"""Reads .npy and .npz files, and finds their arrays by name."""

import functools
import io
import math
import os
import re
from pathlib import Path

import numpy as np

from minidl.errors import UserError
from minidl.formats.directories import list_directory, parse_split_name
from minidl.kernels.machine import get_memory_limit
from minidl.utils import chunks
from minidl.utils.names import format_names
from minidl.utils.sandbox import check_decoded_size

SUFFIXES = (".npy", ".npz")
_ZIP_SIGNATURE = b"PK"
_VERSION_1_SIGNATURE = np.lib.format.magic(1, 0)
_MAX_SMALL_BYTES = 2**16  # up to this size, parsing a header takes several times as long as reading the file
_CONVENTIONAL_NAMES = {
    "inputs": ("x", "inputs", "input", "images", "features", "signals", "data", "arr 0"),
    "target": ("y", "targets", "target", "labels", "label", "masks", "arr 1"),
    "group": (
        "groups",
        "group",
        "subjects",
        "subject",
        "subject id",
        "subject ids",
        "patient id",
        "patient ids",
    ),
}


def open_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays of an .npz file, or that of an .npy file under its stem.

    A large .npy file stays on disk.
    """
    try:
        with open(path, "rb") as file:
            signature = file.peek(len(np.lib.format.MAGIC_PREFIX))
            if signature.startswith(np.lib.format.MAGIC_PREFIX):
                is_small = os.fstat(file.fileno()).st_size <= min(_MAX_SMALL_BYTES, chunks.MAX_RESIDENT_BYTES)
                if is_small and signature.startswith(_VERSION_1_SIGNATURE):
                    return {path.stem: _parse_small_array(file.read())}
                return {path.stem: chunks.load_memmap(np.load(path, mmap_mode="r"))}
            if not signature.startswith(_ZIP_SIGNATURE):
                raise ValueError("it is not in NumPy's format; write it with numpy.save or numpy.savez")
            with np.load(file) as archive:
                byte_count = sum(member.file_size for member in archive.zip.infolist())
                check_decoded_size(str(path), byte_count, "bytes")
                if byte_count > get_memory_limit():
                    raise MemoryError  # before any of it is decompressed
                return {name: np.asarray(archive[name]) for name in archive}
    except MemoryError:
        raise UserError(
            f"{path} does not fit in memory; save its arrays as .npy files, which stay on disk"
        ) from None
    except Exception as error:  # NumPy's header parser, zipfile and zlib each have their own exceptions
        cause = "it holds Python objects, which are never loaded" if "object" in str(error).lower() else error
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', None) or cause}") from None


def _parse_small_array(content: bytes) -> np.ndarray:
    """Return the array in the `content` of an .npy file of version 1.0."""
    header_start = len(_VERSION_1_SIGNATURE)
    data_start = header_start + 2 + int.from_bytes(content[header_start : header_start + 2], "little")
    shape, is_fortran_order, dtype = _parse_header(content[header_start:data_start])
    if min(shape, default=0) < 0:
        raise ValueError(f"its header has the shape {shape}")
    values = np.frombuffer(content, dtype, math.prod(shape), data_start)
    return values.reshape(shape, order="F" if is_fortran_order else "C").copy("K")


@functools.lru_cache(4096)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return the shape, the Fortran order and the dtype. Thousands of series files share a few headers."""
    return np.lib.format.read_array_header_1_0(io.BytesIO(header))


def list_arrays(path: Path) -> dict[str, np.ndarray | Path]:
    """Return the arrays of an .npz file, or the .npy paths in a directory or beside a file."""
    if not path.exists():
        raise UserError(f"{path} does not exist")
    if not path.is_dir() and path.suffix.lower() != ".npy":
        return dict(open_arrays(path))
    paths = list_directory(path if path.is_dir() else path.parent)
    return {file.stem: file for file in paths if file.suffix.lower() == ".npy"}


def load_array(array: np.ndarray | Path) -> np.ndarray:
    """Return a value of `list_arrays` as an array."""
    return next(iter(open_arrays(array).values())) if isinstance(array, Path) else array


def find_array(names: list[str], role: str, requested_name: str | None) -> str | None:
    """Return `requested_name` as `names` spell it, or without one the conventional name for `role`; or None.

    `role` is "inputs", "target" or "group". Case and the word for a split are ignored, so X_train matches x.
    """
    names_by_stem = {_remove_split_name(name): name for name in names}
    stems = [_remove_split_name(requested_name)] if requested_name else _CONVENTIONAL_NAMES[role]
    return next((names_by_stem[stem] for stem in stems if stem in names_by_stem), None)


def _remove_split_name(name: str) -> str:
    return " ".join(word for word in re.split(r"[\W_]+", name.lower()) if not parse_split_name(word))


def read_input_array(path: Path, requested_name: str | None) -> np.ndarray:
    """Return the only array at `path`, or else its inputs: those of its test split, if it has one."""
    arrays = list_arrays(path) if path.is_dir() else open_arrays(path)
    name = next(iter(arrays)) if len(arrays) == 1 else requested_name
    if name not in arrays:
        test_names = [array_name for array_name in arrays if parse_split_name(array_name) == "test"]
        name = find_array(test_names or list(arrays), "inputs", requested_name)
    if name is None:
        raise UserError(
            f"{path} has the arrays {format_names(list(arrays))}; name the inputs with data.inputs"
        )
    return load_array(arrays[name])
