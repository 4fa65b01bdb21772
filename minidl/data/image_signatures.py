"""Signatures of images, from which near-duplicates are found without decoding the files again.

A signature has two parts. The hash is a SimHash (Charikar 2002) of the image's coarse gradients: the fraction
of bits in which two hashes differ estimates the angle between the gradients, which brightness and contrast do
not change. The thumbnail is 16x16 gray bytes, which can be compared flipped and rotated.
"""

import functools

import numpy as np

from minidl.utils.chunks import iterate_chunks

HASH_BIT_COUNT = 512
THUMBNAIL_SIDE = 16
_HASH_WORD_COUNT = HASH_BIT_COUNT // 64
_WORD_COUNT = _HASH_WORD_COUNT + THUMBNAIL_SIDE**2 // 8
_MIN_PIXEL_COUNT = 100  # with fewer, a duplicate cannot be told from a similar image
_BLANK_TOLERANCE = 1e-4  # relative variation that is only rounding error


def compute_signatures(images: np.ndarray) -> np.ndarray:
    """Return (N, 40) uint64 for `images` (N, H, W) or (N, H, W, C). A blank or tiny image gets zeros."""
    height, width = images.shape[1:3]
    if height * width < _MIN_PIXEL_COUNT:
        return np.zeros((len(images), _WORD_COUNT), np.uint64)
    channel_count = images.shape[3] if images.ndim == 4 else 1
    column_weights = _get_averaging_weights(width, min(width, THUMBNAIL_SIDE), channel_count)
    row_weights = _get_averaging_weights(height, min(height, THUMBNAIL_SIDE), 1)
    signatures = []
    for chunk in iterate_chunks(images, width=HASH_BIT_COUNT):
        rows = chunk.reshape(len(chunk), height, -1)
        rows = np.subtract(rows, rows[:, :1, :1], dtype=np.result_type(rows, np.float32))
        narrow_rows = rows.reshape(-1, rows.shape[-1]) @ column_weights.T
        cells = row_weights @ narrow_rows.reshape(len(chunk), height, -1)
        lowest = cells.min((1, 2), keepdims=True)
        highest = cells.max((1, 2), keepdims=True)
        is_blank = highest - lowest <= _BLANK_TOLERANCE * np.maximum(highest, -lowest)
        scale = 255 / np.where(is_blank, 1, highest - lowest)
        content = np.hstack([_hash_gradients(cells), _create_thumbnails((cells - lowest) * scale)])
        content[is_blank.ravel()] = 0
        signatures.append(content.view(np.uint64))
    return np.concatenate(signatures)


def get_hashes(signatures: np.ndarray) -> np.ndarray:
    """Return the (N, 8) uint64 hashes in `signatures`."""
    return np.ascontiguousarray(signatures[:, :_HASH_WORD_COUNT])


def get_thumbnails(signatures: np.ndarray) -> np.ndarray:
    """Return the (N, 16, 16) uint8 thumbnails in `signatures`."""
    words = np.ascontiguousarray(signatures[:, _HASH_WORD_COUNT:])
    return words.view(np.uint8).reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE)


def _hash_gradients(cells: np.ndarray) -> np.ndarray:
    """Return (N, 64) uint8 for `cells` (N, rows, columns)."""
    gradients = np.hstack([np.diff(cells, axis=axis).reshape(len(cells), -1) for axis in (1, 2)])
    # The square root keeps a few strong edges, such as a border that many images share, from deciding alone.
    gradients = np.copysign(np.sqrt(np.abs(gradients)), gradients).astype(np.float32)
    hyperplanes = _get_hyperplanes()[: gradients.shape[1]]
    return np.packbits(gradients @ hyperplanes > 0, axis=1)


def _create_thumbnails(cells: np.ndarray) -> np.ndarray:
    """Return (N, 256) uint8 for `cells` (N, rows, columns) from 0 to 255. A short axis is interpolated."""
    if cells.shape[1:] != (THUMBNAIL_SIDE, THUMBNAIL_SIDE):
        row_weights, column_weights = (
            _get_averaging_weights(THUMBNAIL_SIDE, size, 1) for size in cells.shape[1:]
        )
        cells = (row_weights / row_weights.sum(0)).T @ cells @ (column_weights / column_weights.sum(0))
    return (cells + 0.5).astype(np.uint8).reshape(len(cells), -1)


@functools.lru_cache(16)
def _get_averaging_weights(size: int, cell_count: int, channel_count: int) -> np.ndarray:
    """Return (cell_count, size * channel_count) triangular filters.

    They overlap, so a small shift changes little.
    """
    offsets = (np.arange(size) + 0.5) * cell_count / size - (np.arange(cell_count)[:, None] + 0.5)
    weights = np.maximum(1 - np.abs(offsets), 0).repeat(channel_count, 1)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


@functools.cache
def _get_hyperplanes() -> np.ndarray:
    """Return a fixed (512, 512) matrix of random signs."""
    bits = np.unpackbits(np.random.PCG64(0).random_raw(HASH_BIT_COUNT**2 // 64).view(np.uint8))
    return bits.reshape(HASH_BIT_COUNT, HASH_BIT_COUNT).astype(np.float32) - 0.5
