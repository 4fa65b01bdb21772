"""Groups near-duplicate images by their signatures, in about linear time.

The hashes find an image at another exposure, size or quality. The thumbnails find it flipped or rotated by
90 degrees, and find copies of images that have too few edges for a hash.
"""

from collections.abc import Iterator

import numpy as np

from minidl.data.image_signatures import THUMBNAIL_SIDE, get_hashes, get_thumbnails
from minidl.data.leakage.neighbors import find_neighbors, iterate_neighbors, select_evenly
from minidl.data.leakage.union_find import BoundedUnionFind
from minidl.utils.chunks import iterate_chunks

# A group that chains into much of a class or of the data set is what the data looks like, not duplicates.
_MAX_CLASS_FRACTION = 1 / 3
_MAX_DATASET_FRACTION = 1 / 30
_MAX_GROUP_SIZES = (25, 128)  # the bounds on the size that this fraction gives

_REFERENCE_COUNT = 64  # random images, by which the typical distance from each image is estimated
_MIN_REFERENCE_DISTANCE = 40  # bits; references that are closer to one another count once
# The limit on a duplicate's distance in bits, by the typical distance. Unrelated photos are 220 bits apart.
_TYPICAL_DISTANCES = (0, 145, 220)
_DISTANCE_LIMITS = (0, 18, 115)
_SORTED_NEIGHBOR_COUNT = 3

# The distance between thumbnails is 1 - correlation. They are duplicates below a limit, or if they are far
# closer than the typical distance to the other candidates.
_MAX_DISTANCE = 0.005
_MAX_DISTANCE_RATIO = 0.03
_CANDIDATE_COUNT = 16  # more than the 8 orientations of one image
_FREQUENCY_COUNT = 6  # along each axis, in the descriptor that finds candidates
_PROBE_COUNT = 256
# In a large set of simple images, some are within the limit by chance. So thumbnails are used only if enough
# probes have a duplicate that is nearly exact or clearly closer than the other candidates.
_MIN_PROBE_FRACTION = 0.015
_EXACT_DISTANCE = 0.0005
_CLEAR_DISTANCE_RATIO = 0.15


def group_similar_images(signatures: np.ndarray, classes: np.ndarray | None = None) -> np.ndarray:
    """Return (N,): the first image of each image's group. `classes` is (N,) class ids."""
    groups = np.arange(len(signatures))
    rows = np.flatnonzero(signatures.any(1))
    if len(rows) < 2:
        return groups
    classes = np.zeros_like(groups) if classes is None else classes
    max_sizes = (np.bincount(classes) * _MAX_CLASS_FRACTION + 1e-9).astype(int).clip(2)[classes[rows]]
    max_sizes = max_sizes.clip(
        max=np.clip(int(_MAX_DATASET_FRACTION * len(groups) + 1e-9), *_MAX_GROUP_SIZES)
    )
    hash_groups = group_by_hash(get_hashes(signatures)[rows], max_sizes)
    groups[rows] = rows[_group_by_thumbnail(get_thumbnails(signatures)[rows], hash_groups, max_sizes)]
    return groups


def group_by_hash(hashes: np.ndarray, max_sizes: np.ndarray) -> np.ndarray:
    """Return (N,) group ids for `hashes` (N, 8). No group exceeds the `max_sizes` (N,) of its first image."""
    limits = _compute_distance_limits(hashes)
    clusters = BoundedUnionFind(len(hashes))
    for left, right, distances in _iterate_close_pairs(hashes, limits):
        clusters.merge_pairs(left, right, distances, np.minimum(limits[left], limits[right]))
    return clusters.compute_roots(max_sizes)


def _compute_hamming_distances(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the distances between hashes (..., 8).

    The eight bit counts are summed as the bytes of one word.
    """
    counts = np.bitwise_count(np.ascontiguousarray(left ^ right)).view(np.uint64)[..., 0]
    even_bytes = np.uint64(0x00FF00FF00FF00FF)
    pair_sums = (counts & even_bytes) + (counts >> np.uint64(8) & even_bytes)
    return (pair_sums * np.uint64(0x0001000100010001) >> np.uint64(48)).astype(np.int16)


def _compute_distance_limits(hashes: np.ndarray) -> np.ndarray:
    """Return the bits by which each image's duplicates may differ: few, where other images resemble it."""
    candidates = hashes[np.random.PCG64(0).random_raw(4 * _REFERENCE_COUNT) % np.uint64(len(hashes))]
    is_close = _compute_hamming_distances(candidates[:, None], candidates) < _MIN_REFERENCE_DISTANCE
    references = candidates[~np.tril(is_close, -1).any(1)][:_REFERENCE_COUNT]
    # The nearest references may be the image's own duplicates, and the more so in a small set.
    rank = min(2 + 8 * _REFERENCE_COUNT // len(hashes), len(references) - 1)
    typical_distances = [
        np.sort(_compute_hamming_distances(chunk[:, None], references))[:, rank]
        for chunk in iterate_chunks(hashes, width=64 * _REFERENCE_COUNT)
    ]
    return np.interp(np.concatenate(typical_distances), _TYPICAL_DISTANCES, _DISTANCE_LIMITS).astype(np.int16)


def _iterate_close_pairs(hashes: np.ndarray, limits: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield the left rows, right rows and distances of pairs within `limits`.

    Sorted by eight of their bytes, similar hashes tend to be adjacent. Each round sorts by other bytes.
    """
    byte_columns = np.ascontiguousarray(hashes.view(np.uint8).T)
    keys = np.empty((len(hashes), 8), np.uint8)
    for first_byte in range(0, len(byte_columns), 2):
        keys.T[:] = byte_columns[(first_byte + 7 * np.arange(8)) % len(byte_columns)]
        order = np.argsort(keys.view(">u8")[:, 0].astype(np.uint64), kind="stable")
        sorted_hashes = hashes.take(order, 0)
        sorted_limits = limits[order]
        pairs = []
        for step in range(1, _SORTED_NEIGHBOR_COUNT + 1):
            distances = _compute_hamming_distances(sorted_hashes[:-step], sorted_hashes[step:])
            indices = np.flatnonzero(distances <= sorted_limits[step:])
            pairs.append((order[indices], order[indices + step], distances[indices]))
        yield tuple(map(np.concatenate, zip(*pairs, strict=True)))


def _group_by_thumbnail(
    thumbnails: np.ndarray, known_groups: np.ndarray, max_sizes: np.ndarray
) -> np.ndarray:
    """Return (N,) group ids for `thumbnails` (N, 16, 16), or `known_groups` if a probe finds no more."""
    descriptors = _compute_descriptors(thumbnails)
    candidate_count = min(_CANDIDATE_COUNT, len(thumbnails) - 1)
    probes = select_evenly(len(thumbnails), _PROBE_COUNT)
    candidates, _ = find_neighbors(descriptors, probes, candidate_count)
    distances, typical_distances = _compare_thumbnails(thumbnails, probes, candidates)
    clear_limits = np.maximum(_EXACT_DISTANCE, _CLEAR_DISTANCE_RATIO * typical_distances)
    is_duplicate = distances <= np.minimum(_get_limits(typical_distances), clear_limits)
    is_new = known_groups[candidates] != known_groups[probes, None]
    if (is_duplicate & is_new).any(1).mean() < _MIN_PROBE_FRACTION:
        return known_groups
    clusters = BoundedUnionFind(len(thumbnails))
    zeros = np.zeros(len(thumbnails))
    clusters.merge_pairs(np.arange(len(thumbnails)), known_groups, zeros, zeros)
    for rows, candidates, _ in iterate_neighbors(descriptors, candidate_count):
        distances, typical_distances = _compare_thumbnails(thumbnails, rows, candidates)
        limits = _get_limits(typical_distances).repeat(candidate_count)
        clusters.merge_pairs(rows.repeat(candidate_count), candidates.ravel(), distances.ravel(), limits)
    roots = clusters.compute_roots(max_sizes)
    return roots[known_groups]  # which stay whole even where no scale is within `max_sizes`


def normalize_thumbnails(thumbnails: np.ndarray) -> np.ndarray:
    """Return `thumbnails` (..., 16, 16) as (..., 256) float32 with zero mean and unit norm."""
    vectors = thumbnails.reshape(*thumbnails.shape[:-2], -1).astype(np.float32)
    vectors -= vectors.mean(-1, keepdims=True)
    vectors /= np.sqrt(np.einsum("...i,...i->...", vectors, vectors))[..., None].clip(1e-6)
    return vectors


def _compute_descriptors(thumbnails: np.ndarray) -> np.ndarray:
    """Return (N, features) that no flip or rotation changes: the lowest DCT magnitudes."""
    phases = np.outer(np.arange(_FREQUENCY_COUNT), np.arange(THUMBNAIL_SIDE) + 0.5) * np.pi / THUMBNAIL_SIDE
    basis = np.kron(np.cos(phases), np.cos(phases)).astype(np.float32).T
    chunks = [normalize_thumbnails(chunk) @ basis for chunk in iterate_chunks(thumbnails)]
    magnitudes = np.abs(np.concatenate(chunks)).reshape(-1, _FREQUENCY_COUNT, _FREQUENCY_COUNT)
    rows, columns = np.triu_indices(_FREQUENCY_COUNT)
    upper = magnitudes[:, rows, columns]
    lower = magnitudes[:, columns, rows]  # a transposition swaps the two
    return np.hstack([np.minimum(upper, lower), np.maximum(upper, lower)])


def _compare_thumbnails(
    thumbnails: np.ndarray, rows: np.ndarray, candidates: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n, k) distances of `rows` (n,) from `candidates` (n, k), and (n, 1) typical distances.

    Each distance is the least over the 8 flips and rotations.
    """
    images = thumbnails[rows]
    orientations = [np.rot90(image, turns, (1, 2)) for image in (images, images.mT) for turns in range(4)]
    correlations = (
        normalize_thumbnails(thumbnails[candidates]) @ normalize_thumbnails(np.stack(orientations, 1)).mT
    )
    distances = 1 - correlations.max(2)
    return distances, np.quantile(distances, 0.75, axis=1, keepdims=True)


def _get_limits(typical_distances: np.ndarray) -> np.ndarray:
    return np.maximum(_MAX_DISTANCE, _MAX_DISTANCE_RATIO * typical_distances)
