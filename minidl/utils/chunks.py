"""Chunked access to arrays that may be larger than memory. The first axis indexes the samples."""

import math
import mmap
import os
import weakref
from collections.abc import Iterator

import numpy as np

from minidl.errors import UserError
from minidl.utils import system

CHUNK_ELEMENT_COUNT = 2**21
MAX_RESIDENT_BYTES = 2**27  # a file up to this size is read into memory


class MappedFile(mmap.mmap):
    """A read-only memory map that detects writes to its file by other programs."""

    path: str
    descriptor: int
    size_and_mtime: tuple[int, int]

    def require_unchanged(self) -> None:
        """Raise UserError if the file's size or modification time has changed since it was mapped."""
        status = os.fstat(self.descriptor)
        if (status.st_size, status.st_mtime_ns) != self.size_and_mtime:
            raise UserError(f"{self.path} was changed while it was in use")


def load_memmap(array: np.ndarray, descriptor: int | None = None) -> np.ndarray:
    """Return a copy of `array` or, for a np.memmap over MAX_RESIDENT_BYTES, a view of a `MappedFile`.

    A plain np.memmap kills the process with SIGBUS if another program truncates its file.
    `descriptor` is the open file, if it has no path.
    """
    if not isinstance(array, np.memmap) or array.nbytes <= MAX_RESIDENT_BYTES:
        return np.array(array)
    descriptor = os.open(str(array.filename), os.O_RDONLY) if descriptor is None else os.dup(descriptor)
    file = MappedFile(descriptor, 0, access=mmap.ACCESS_READ)
    weakref.finalize(file, os.close, descriptor)
    status = os.fstat(descriptor)
    file.path = str(array.filename)
    file.descriptor = descriptor
    file.size_and_mtime = (status.st_size, status.st_mtime_ns)
    return np.ndarray(array.shape, array.dtype, file, array.offset, array.strides)


def get_mapped_file(array: np.ndarray) -> MappedFile | None:
    """Return the `MappedFile` that backs `array`, or None if the array is in memory."""
    base: object = array
    while isinstance(base, np.ndarray):
        base = base.base
    return base if isinstance(base, MappedFile) else None


def release_pages(array: np.ndarray) -> None:
    """Return the pages of a mapped `array` to the page cache, so that the resident set stays small."""
    file = get_mapped_file(array)
    if file is not None:
        file.require_unchanged()
        system.release_mapped_pages(file)


class RowReader:
    """Gathers rows of an array. From a mapped file it uses pread, which is cheaper than page faults."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.file = get_mapped_file(array)
        self.row_bytes = array.itemsize * math.prod(array.shape[1:])
        self.file_offset: int | None = None  # of row 0, if each row is contiguous in a mapped file
        start, stop = np.lib.array_utils.byte_bounds(array[:1])
        is_contiguous = stop - start == self.row_bytes and start == array.ctypes.data
        if self.file is not None and is_contiguous and system.HAS_PREAD:
            self.file_offset = start - np.frombuffer(self.file, np.uint8).ctypes.data

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """Return a copy of `array[rows]`, where `rows` is a 1-D array of indices."""
        array = self.array
        if self.file is None:
            return array[rows]
        self.file.require_unchanged()
        if self.file_offset is None:
            gathered = array[rows]
            release_pages(array)
            return gathered
        buffer = np.empty((len(rows), self.row_bytes), np.uint8)
        for row, destination in zip(rows.tolist(), buffer, strict=True):
            os.preadv(self.file.descriptor, [destination.data], self.file_offset + row * array.strides[0])
        self.file.require_unchanged()
        shape = (len(rows), *array.shape[1:])
        return np.ndarray(shape, array.dtype, buffer, 0, (self.row_bytes, *array.strides[1:]))

    def prefetch_rows(self, rows: np.ndarray) -> None:
        """Ask the operating system to read `rows` ahead, so that the disk works while the network does."""
        if self.file is None or self.file_offset is None or self.row_bytes < mmap.PAGESIZE // 2:
            return
        for row in rows.tolist():
            offset = self.file_offset + row * self.array.strides[0]
            system.prefetch_file_range(self.file.descriptor, offset, self.row_bytes)


def iterate_chunks(array: np.ndarray, rows: np.ndarray | None = None, width: int = 1) -> Iterator[np.ndarray]:
    """Yield the samples of `array`, or only those in `rows`, about CHUNK_ELEMENT_COUNT elements at a time.

    `width` is the number of elements that the caller derives from one sample, where that exceeds its size.
    """
    chunk_size = max(1, CHUNK_ELEMENT_COUNT // max(width, math.prod(array.shape[1:])))
    if rows is None:
        for start in range(0, len(array), chunk_size):
            yield array[start : start + chunk_size]
            release_pages(array)
    else:
        read_rows = RowReader(array)
        for start in range(0, len(rows), chunk_size):
            yield read_rows(rows[start : start + chunk_size])


def hash_rows(array: np.ndarray) -> np.ndarray:
    """Return a uint64 hash (N,) of each sample: the dot product of its words with fixed random multipliers.

    A 1-D array of `bytes` objects is hashed as if they were zero-padded to one length.
    """
    dtype = array.dtype
    if dtype.hasobject:
        dtype = np.dtype(f"S{max(1, max(map(len, array), default=0))}")
    row_bytes = dtype.itemsize * math.prod(array.shape[1:])
    word_dtype = np.dtype(f"u{math.gcd(row_bytes, 4)}")
    word_count = row_bytes // word_dtype.itemsize
    multipliers = np.random.PCG64(0).random_raw(word_count) | np.uint64(1)
    hashes = []
    for chunk in iterate_chunks(array, width=word_count):
        words = np.ascontiguousarray(chunk, dtype).reshape(len(chunk), -1).view(word_dtype)
        hashes.append(words @ multipliers)
    return np.concatenate(hashes)


def compute_mean_and_std(
    batches: Iterator[np.ndarray], channel_count: int
) -> tuple[list[float], list[float]]:
    """Return each channel's mean and standard deviation over `batches` of shape (..., channel_count).

    A constant channel gets a standard deviation of 1.
    """
    count = 0
    origin = None
    sums = np.zeros(channel_count)
    square_sums = np.zeros(channel_count)
    for batch in batches:
        values = batch.reshape(-1, channel_count).T.astype(np.float64, order="C")
        if origin is None:
            origin = values[:, :1].copy()  # shifting by a data value avoids cancellation, as with timestamps
        values -= origin
        count += values.shape[1]
        sums += values.sum(1)
        square_sums += np.einsum("ij,ij->i", values, values)
    assert origin is not None
    std = np.sqrt(np.maximum(square_sums / count - (sums / count) ** 2, 0))
    return (origin[:, 0] + sums / count).tolist(), np.where(std > 0, std, 1).tolist()


def compute_inlier_range(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and maximum of `values` along the first axis, excluding outliers.

    Of 20 or more values, the extreme 0.1% (at least one) on each side are trimmed. An outlier lies more than
    three times the trimmed range outside that range.
    """
    trim_count = len(values) // 1000 + 1 if len(values) >= 20 else 0
    low, high = np.sort(values, axis=0)[[trim_count, -1 - trim_count]]
    margin = np.where(high > low, 3 * (high - low), np.inf)
    is_outlier = (values < low - margin) | (values > high + margin)
    inliers = np.where(is_outlier, low, values)
    return inliers.min(0), inliers.max(0)


def count_distinct(values: np.ndarray) -> int:
    """Return the number of distinct `values`."""
    # With counts, NumPy sorts. Without, it hashes integers, which takes 40 times as long if most differ.
    return len(np.unique_counts(values).values)
