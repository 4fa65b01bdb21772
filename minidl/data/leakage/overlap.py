"""Finds overlapping windows of one recording, even if they were normalized or shuffled.

A shingle is a short run of values, hashed so that offset and scale do not matter. A window's successor is the
window whose first shingle occurs earliest inside it, and whose whole overlap with it matches.
"""

import numpy as np

from minidl.data.leakage.neighbors import select_evenly
from minidl.data.leakage.union_find import UnionFind
from minidl.data.pipeline import Pipeline
from minidl.data.samples import Samples
from minidl.diagnostics import report_info, report_warning
from minidl.utils.chunks import iterate_chunks
from minidl.utils.formatting import format_count

_SHINGLE_LENGTH = 8  # and so the shortest overlap that is found
_MIN_DISTINCT_VALUES = 6  # in a shingle; with fewer, such as in binary or padded data, it recurs by chance
_QUANTIZATION_STEPS = 15.7  # of a shingle's range; not a round number, which would put integers on the edges
_MAX_DECORRELATION = 1e-5  # of two overlaps, which allows for rounding
_PROBE_COUNT = 32
_MAX_PROBED_VALUES = 2**22
_MIN_PROBE_FRACTION = 0.25
_MAX_ATTEMPTS = 4  # candidates that are verified for each window
# A recording with most of a class's windows is cut into about this many blocks, each of at least so many
# windows' length, so that the class can be split.
_BLOCK_COUNT = 20
_MIN_BLOCK_LENGTH = 4


def group_overlapping_windows(
    union_find: UnionFind, samples: Samples, pipeline: Pipeline, strata: np.ndarray
) -> np.ndarray:
    """Merge the windows of each recording, and return (N,) bool: the rows to keep.

    `strata` is (N,) class ids. A window is excluded if it straddles two blocks of a recording that had to be
    cut.
    """
    is_included = np.ones(len(samples), bool)
    for name, raw in samples.inputs.items():
        spec = pipeline.ports[name]
        if spec.vocabulary or len(spec.shape) > 2 or raw.ndim not in (2, 3) or raw.dtype.kind not in "fiu":
            continue
        windows = _select_channel(raw)
        if windows.shape[1] <= _SHINGLE_LENGTH or not _has_overlaps(
            windows[: _MAX_PROBED_VALUES // raw[0].size]
        ):
            continue
        rows = np.arange(len(windows))
        recordings, positions = _locate_windows(*_find_successors(windows, rows))
        blocks, is_whole = _cut_into_blocks(recordings, positions, windows.shape[1], strata)
        keys = recordings * len(rows) + blocks
        union_find.merge_equal(keys[is_whole], rows[is_whole])
        is_included &= is_whole
        group_count = format_count(len(np.unique(keys[is_whole])), "group")
        report_info(
            "overlapping-windows", f"the samples are overlapping windows, and are split as {group_count}"
        )
    if not is_included.all():
        report_warning(
            "windows-excluded",
            f"excluded {format_count(int((~is_included).sum()), 'window')} on the boundaries between those "
            "groups",
        )
    return is_included


def _select_channel(raw: np.ndarray) -> np.ndarray:
    """Return an (N, length) view of `raw`: its most varied channel, along the longer axis."""
    if raw.ndim == 2:
        return raw
    signals = raw if raw.shape[1] >= raw.shape[2] else raw.mT
    sample = np.sort(signals[select_evenly(len(raw), _PROBE_COUNT)], axis=1)
    distinct_counts = (np.diff(sample, axis=1) > 0).sum((0, 1))
    return signals[:, :, int(distinct_counts.argmax())]


def _hash_shingles(shingles: np.ndarray) -> np.ndarray:
    """Return a uint64 hash of each of `shingles` (..., 8), or 0 for one that could recur by chance."""
    values = np.where(np.isfinite(shingles), shingles, 0).astype(np.float64)
    ordered = np.sort(values)
    is_usable = np.count_nonzero(np.diff(ordered), axis=-1) >= _MIN_DISTINCT_VALUES - 1
    scales = _QUANTIZATION_STEPS / np.where(is_usable, ordered[..., -1] - ordered[..., 0], np.inf)
    levels = ((values - ordered[..., :1]) * scales[..., None]).astype(np.uint8, order="C")
    return levels.view(np.uint64)[..., 0]


def _has_overlaps(windows: np.ndarray) -> bool:
    if len(windows) < 2:
        return False
    probes = np.random.default_rng(0).choice(len(windows), min(len(windows), _PROBE_COUNT), replace=False)
    _, shifts = _find_successors(windows, np.sort(probes))
    return bool((shifts > 0).mean() >= _MIN_PROBE_FRACTION)


def _find_successors(windows: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the successor of each of `windows[rows]` and its offset; the row and 0 if there is none."""
    first_shingles = windows[:, :_SHINGLE_LENGTH]
    head_hashes, head_rows = np.unique(
        np.concatenate([_hash_shingles(chunk) for chunk in iterate_chunks(first_shingles)]), return_index=True
    )
    successors = rows.copy()
    shifts = np.zeros(len(rows), np.intp)
    for indices in iterate_chunks(np.arange(len(rows)), width=windows.shape[1] * _SHINGLE_LENGTH):
        chunk = windows[rows[indices]]
        hashes = _hash_shingles(np.lib.stride_tricks.sliding_window_view(chunk, _SHINGLE_LENGTH, axis=1))
        matches = np.searchsorted(head_hashes, hashes).clip(max=len(head_hashes) - 1)
        is_candidate = (head_hashes[matches] == hashes) & (hashes != 0)
        is_candidate &= head_rows[matches] != rows[indices, None]
        is_candidate[:, 0] = False
        for _ in range(_MAX_ATTEMPTS):
            pending = np.flatnonzero(is_candidate.any(1))
            candidate_shifts = is_candidate[pending].argmax(1)
            candidates = head_rows[matches[pending, candidate_shifts]]
            is_verified = _verify_overlaps(chunk[pending], windows[candidates], candidate_shifts)
            verified = indices.take(pending[is_verified])
            successors[verified] = candidates[is_verified]
            shifts[verified] = candidate_shifts[is_verified]
            is_candidate[pending, candidate_shifts] = False
            is_candidate[pending[is_verified]] = False
    return successors, shifts


def _verify_overlaps(windows: np.ndarray, successors: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """Return whether each of `windows` (n, length) from `shifts` on starts its successor, up to scale."""
    length = windows.shape[1]
    positions = shifts[:, None] + np.arange(length)
    tails = np.take_along_axis(windows, positions.clip(max=length - 1), 1)
    is_overlap = (positions < length) & np.isfinite(tails) & np.isfinite(successors)
    vectors = []
    for array in (tails, successors):
        values = np.where(is_overlap, array, 0).astype(np.float64)
        values = (
            values - values.sum(1, keepdims=True) / is_overlap.sum(1, keepdims=True).clip(1)
        ) * is_overlap
        vectors.append(values / np.linalg.norm(values, axis=1, keepdims=True).clip(1e-300))
    return (vectors[0] * vectors[1]).sum(1) >= 1 - _MAX_DECORRELATION


def _locate_windows(successors: np.ndarray, shifts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each window's recording, as its last window, and the steps before that window's start.

    Windows that lead into a cycle are periodic rather than overlapping, and stay alone.
    """
    last_windows = successors
    positions = shifts
    for _ in range(len(successors).bit_length()):  # pointer jumping
        positions = positions + positions[last_windows]
        last_windows = last_windows[last_windows]
    is_periodic = shifts[last_windows] > 0
    return np.where(is_periodic, np.arange(len(shifts)), last_windows), np.where(is_periodic, 0, positions)


def _cut_into_blocks(
    recordings: np.ndarray, positions: np.ndarray, window_length: int, strata: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each window's block within its recording, and whether it lies wholly in that block."""
    blocks = np.zeros_like(positions)
    is_whole = np.ones(len(positions), bool)
    pairs, pair_counts = np.unique(np.stack([recordings, strata]), axis=1, return_counts=True)
    is_dominant = (2 * pair_counts > np.bincount(strata)[pairs[1]]) & (pair_counts > _MIN_BLOCK_LENGTH)
    for recording in np.unique(pairs[0, is_dominant]):
        rows = np.flatnonzero(recordings == recording)
        span = positions[rows].max() + window_length
        block_count = np.clip(span // (_MIN_BLOCK_LENGTH * window_length), 1, _BLOCK_COUNT)
        blocks[rows] = positions[rows] * block_count // span
        is_whole[rows] = (positions[rows] + window_length - 1) * block_count // span == blocks[rows]
    return blocks, is_whole
