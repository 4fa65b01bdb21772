"""The decode cache: each file is decoded once, into flat arrays on disk.

An entry is a directory with one .bin file for each array and a JSON index. The directory is named by a hash
of the release, the data's location and the decoder's settings; the index by a hash of the files' metadata.
"""

import contextlib
import hashlib
import json
import os
import re
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

import minidl
from minidl.data.manifest import Decoder
from minidl.data.samples import Samples
from minidl.data.workers import map_in_threads
from minidl.errors import UserError
from minidl.utils.chunks import iterate_chunks, load_memmap
from minidl.utils.files import (
    get_cache_directory,
    lock_file,
    remove_partial_files,
    translate_write_errors,
    write_atomically,
)

_CACHE_FORMAT = 2  # increment it when an entry's layout or any decoder's output changes
_MAX_UNUSED_SECONDS = 30 * 86400
_HASH_PATTERN = re.compile(r"[0-9a-f]{24}")
_INVALID_ENTRY_ERRORS = (OSError, ValueError, KeyError, TypeError)  # of an absent, stale or corrupt entry
_CACHED_FIELDS = ("inputs", "targets", "signatures")


class _NeedsFloat32Error(Exception):
    """A decoded input does not fit in uint8."""


def decode_cached[Reference](
    references: Sequence[Reference],
    decoder: Decoder[Reference],
    origin: Path,
    settings: Any,
    is_serial: bool = False,
) -> Samples:
    """Return the concatenated samples of `references`, from the cache if none of their files has changed.

    A reference is a path, or a tuple of the paths that `decoder` reads and of any other JSON values.
    `origin` is the location of the data, and `settings` is JSON data with all else that `decoder` depends on.
    `inputs` is uint8 if every file's is, and otherwise float32. `origins` indexes `references`, a row is
    named by its reference's first path, and `errors` has the message of each reference that could not be
    decoded. `is_serial` is that of `map_in_threads`.
    """
    root = get_cache_directory() / "pictures"
    entry = root / _hash_json([minidl.__version__, _CACHE_FORMAT, os.path.realpath(origin), settings])
    items = [reference if isinstance(reference, tuple) else (reference,) for reference in references]
    index_path = entry / f"{_hash_json([_describe_item(item) for item in items])}.json"
    with contextlib.suppress(*_INVALID_ENTRY_ERRORS):
        return _open_entry(index_path, items)
    try:
        with lock_file(entry.with_suffix(".lock")), translate_write_errors(entry):
            with contextlib.suppress(*_INVALID_ENTRY_ERRORS):  # another process may have just written it
                return _open_entry(index_path, items)
            _remove_unused_entries(root)
            entry.mkdir(exist_ok=True)
            _clear_entry(entry)
            try:
                _write_entry(index_path, references, decoder, np.uint8, is_serial)
            except _NeedsFloat32Error:
                _write_entry(index_path, references, decoder, np.float32, is_serial)
            return _open_entry(index_path, items)
    except UserError as error:
        raise UserError(f"{error}; set MINIDL_CACHE to a directory with free space") from None


def _hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def _describe_item(item: tuple[Any, ...]) -> list[Any]:
    """Return the values of `item`, each path followed by its file's size and times."""
    description = []
    for value in item:
        description.append(value)
        if isinstance(value, str):
            with contextlib.suppress(OSError):  # the decoder reports the cause
                status = os.stat(value)
                description += [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return description


def _open_entry(index_path: Path, items: Sequence[tuple[Any, ...]]) -> Samples:
    """Return an entry's samples, or raise one of `_INVALID_ENTRY_ERRORS`."""
    index = json.loads(index_path.read_text())
    row_counts = index["counts"]
    arrays = {"inputs": np.empty(0)}
    for number, (dtype, shape, field_name, expected_checksum) in enumerate(index["arrays"]):
        path = index_path.with_name(f"{number}.bin")
        arrays[field_name] = load_memmap(np.memmap(path, dtype, "r", shape=(sum(row_counts), *shape)))
        checksum = 0
        for chunk in iterate_chunks(arrays[field_name]):
            checksum = zlib.crc32(chunk.data, checksum)
        if checksum != expected_checksum:
            raise ValueError(f"{path} is corrupt")
    with contextlib.suppress(OSError):  # a read-only cache is usable too
        os.utime(index_path.parent)
    origins = np.arange(len(row_counts)).repeat(row_counts)
    return Samples(
        arrays["inputs"],
        arrays.get("targets"),
        lambda row: items[int(origins[row])][0],
        origins=origins,
        digests=np.array(index["digests"], np.uint64).repeat(row_counts),
        signatures=arrays.get("signatures"),
        errors=index["errors"],
    )


def _get_arrays(samples: Samples, input_dtype: type) -> dict[str, np.ndarray]:
    """Return the contiguous arrays to store for one reference, by field name."""
    if input_dtype is np.uint8 and not np.can_cast(samples.inputs.dtype, np.uint8):
        raise _NeedsFloat32Error
    arrays = {}
    for field_name in _CACHED_FIELDS:
        array = getattr(samples, field_name)
        if array is not None:
            arrays[field_name] = np.ascontiguousarray(array, input_dtype if field_name == "inputs" else None)
    return arrays


def _write_entry[Reference](
    index_path: Path,
    references: Sequence[Reference],
    decoder: Decoder[Reference],
    input_dtype: type,
    is_serial: bool,
) -> None:
    """Decode and store `references`. The index is written last, so an interrupted entry has none."""
    row_counts = [0] * len(references)
    digests = [0] * len(references)
    errors = []
    files: dict[str, BinaryIO] = {}
    layouts = {}
    checksums = dict.fromkeys(_CACHED_FIELDS, 0)
    with contextlib.ExitStack() as stack:
        for number, result in enumerate(map_in_threads(decoder, references, "decoding", is_serial=is_serial)):
            if isinstance(result, UserError):
                errors.append(str(result))
                continue
            arrays = _get_arrays(result, input_dtype)
            for field_name, array in arrays.items():
                if field_name not in files:
                    path = index_path.with_name(f"{len(files)}.bin")
                    files[field_name] = stack.enter_context(write_atomically(path, overwrite=True))
                    layouts[field_name] = (array.dtype.name, array.shape[1:])
                files[field_name].write(array.data)
                checksums[field_name] = zlib.crc32(array.data, checksums[field_name])
            row_counts[number] = len(result)
            digests[number] = int.from_bytes(hashlib.sha256(arrays["inputs"].data).digest()[:8])
    index = {
        "arrays": [(*layout, field_name, checksums[field_name]) for field_name, layout in layouts.items()],
        "counts": row_counts,
        "digests": digests,
        "errors": errors,
    }
    with write_atomically(index_path, overwrite=True) as file:
        file.write(json.dumps(index).encode())


def _clear_entry(entry: Path) -> bool:
    """Remove the files that an index proves to be minidl's, and return whether there were any."""
    remove_partial_files(entry)
    paths = []
    for index_path in entry.glob("*.json"):
        with contextlib.suppress(*_INVALID_ENTRY_ERRORS):
            index = json.loads(index_path.read_text()) if _HASH_PATTERN.fullmatch(index_path.stem) else {}
            if "digests" in index:
                paths += [entry / f"{number}.bin" for number in range(len(index["arrays"]))]
                paths.append(index_path)
    for path in paths:
        path.unlink(missing_ok=True)  # a process that has it open can still read it
    return bool(paths)


def _remove_unused_entries(root: Path) -> None:
    """Delete the cache entries under `root` that have not been used for _MAX_UNUSED_SECONDS."""
    for entry in root.iterdir():
        with contextlib.suppress(OSError):  # another process may be removing it too
            if not _HASH_PATTERN.fullmatch(entry.name):
                continue
            if time.time() - entry.stat().st_mtime > _MAX_UNUSED_SECONDS and _clear_entry(entry):
                entry.rmdir()  # fails if it holds anything else
                entry.with_suffix(".lock").unlink()
