"""Allocation of the kernels' arrays: from NumPy, or from the arena of the plan that is being recorded."""

import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Hashable
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

ALIGNMENT = 64  # bytes in a cache line
CHUNK_BYTES = 64 << 20  # the minimum that an arena requests from NumPy at a time
SCRATCH_BYTES = 4 << 20  # for each thread
MAX_CACHED_BYTES = 16 << 20  # a larger array is assumed not to stay in the CPU's caches
BLOCK_PADDING = 5 * ALIGNMENT  # keeps adjacent blocks of equal size from mapping to the same cache sets
HEAP_ARRAY_BYTES = 4 << 20

# glibc returns freed blocks to the system until it has seen a larger one freed, which raises its mmap and
# trim thresholds. Without this, NumPy's temporaries fault in their pages again for every decoded file.
np.empty(HEAP_ARRAY_BYTES, np.uint8)


class _ArenaUser(Protocol):
    """What allocation reads of the active recorder."""

    arena: Arena
    is_caching_weights: bool


class _ThreadState(threading.local):
    recorder: _ArenaUser | None = None


thread_state = _ThreadState()
"""Holds the recorder that is active on the current thread, if any."""


def _get_address(array: np.ndarray) -> int:
    """Return the address of the first value of `array`."""
    return array.__array_interface__["data"][0]


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return an uninitialized array that starts on a cache line and does not belong to an arena."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(byte_count + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, buffer, -_get_address(buffer) % ALIGNMENT)


def allocate_array(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return an uninitialized aligned array.

    While a plan is being recorded it comes from the arena, which reuses it once no reference to it remains.
    """
    recorder = thread_state.recorder
    if recorder is None or recorder.is_caching_weights:
        return allocate_aligned(shape, dtype)
    return recorder.arena.allocate(shape, dtype)


def build_offset_table(*axes: tuple[int, int]) -> np.ndarray:
    """Return the flat np.intp offsets of a loop nest, given each loop's (count, stride), outermost first."""
    offsets = np.zeros(1, np.intp)
    for count, stride in axes:
        offsets = (offsets[:, None] + np.arange(count) * stride).ravel()
    return offsets


class _Lease:
    """The base object of an arena array and all its views. It frees the block when they are all deleted."""

    def __init__(self, block: np.ndarray, free_list: list[np.ndarray]) -> None:
        self.block = block
        self.free_list = free_list
        self.__array_interface__ = block.__array_interface__

    def __del__(self) -> None:
        self.free_list.append(self.block)


class Arena:
    """The working memory that a network's plans share. Pages that no plan touches are never committed.

    A write to memory that another core used last must wait for that core's cache. So each thread has its own
    scratch, and a block is reused only for arrays of the same size, which threads partition in the same way.
    """

    def __init__(self) -> None:
        self.chunks: list[np.ndarray] = []
        self.scratch = np.empty((0, SCRATCH_BYTES), np.uint8)
        # What inference has derived from the weights, for as long as some plan uses it.
        self.weight_caches: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        self.reset()

    def reset(self) -> None:
        """Make all memory available again, for the next plan that is recorded."""
        self.chunk_remainders = list(self.chunks)
        self.free_lists: defaultdict[int, list[np.ndarray]] = defaultdict(list)  # by block size

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Return an uninitialized array whose block is freed when the array and its views are deleted."""
        byte_count = math.prod(shape) * np.dtype(dtype).itemsize
        block_size = byte_count + -byte_count % ALIGNMENT + BLOCK_PADDING
        if block_size > MAX_CACHED_BYTES:  # no core has it cached, so any large enough block will do
            free_sizes = [size for size, blocks in self.free_lists.items() if blocks and size >= block_size]
            block_size = min(free_sizes, default=block_size)
        free_list = self.free_lists[block_size]
        block = free_list.pop() if free_list else self._allocate_block(block_size)
        return np.asarray(_Lease(block, free_list))[:byte_count].view(dtype).reshape(shape)

    def _allocate_block(self, block_size: int) -> np.ndarray:
        """Return a new block of `block_size` bytes from the first chunk with room, adding one if needed."""
        for index, remainder in enumerate(self.chunk_remainders):
            if remainder.size >= block_size:
                self.chunk_remainders[index] = remainder[block_size:]
                return remainder[:block_size]
        chunk = allocate_aligned((max(CHUNK_BYTES, 2 * block_size),), np.uint8)
        self.chunks.append(chunk)
        self.chunk_remainders.append(chunk[block_size:])
        return chunk[:block_size]


def allocate_scratch_rows(thread_count: int, offset: int, byte_count: int) -> np.ndarray:
    """Return uint8 scratch (thread_count, byte_count) after each thread's first `offset` bytes."""
    recorder = thread_state.recorder
    if recorder is None or offset + byte_count > SCRATCH_BYTES:
        return allocate_array((thread_count, byte_count), np.uint8)
    arena = recorder.arena
    if len(arena.scratch) < thread_count:
        arena.scratch = allocate_aligned((thread_count, SCRATCH_BYTES), np.uint8)
    return arena.scratch[:thread_count, offset : offset + byte_count]


def detach_from_arena(array: np.ndarray) -> np.ndarray:
    """Return a view of `array` that keeps the memory mapped but does not stop the arena from reusing it."""
    lease = getattr(array.base, "base", None)
    if not isinstance(lease, _Lease):
        return array
    offset = _get_address(array) - _get_address(lease.block)
    return np.ndarray(array.shape, array.dtype, lease.block, offset, array.strides)
