"""Finds isolated clusters of rows, as repeated measurements of subjects form them.

A row is in an isolated cluster if the distances to its nearest neighbors have a gap: the next distance is
larger than the last by a ratio.
"""

import numpy as np

from minidl.data.leakage.neighbors import find_neighbors, iterate_neighbors, select_evenly
from minidl.data.leakage.rows import estimate_column_scales
from minidl.data.leakage.union_find import UnionFind

# The gap ratios that are tried in turn. With fewer columns, independent rows have such gaps by chance.
_MIN_COLUMNS_BY_GAP_RATIO = {1.7: 4, 1.25: 8}
_MAX_CLUSTER_SIZE = 256
_MIN_CLUSTER_COUNT = 20
_MIN_DISTINCT_VALUES = 20  # in a continuous column
_MAX_SAMPLE_SIZE = 2000  # of the rows from which the columns' scales are estimated
_MAX_STANDARD_SCORE = 30  # so that an outlier does not cost the other distances their precision
_PROBE_COUNT = 64
_MAX_PROBED_ROWS = 20_000
_MIN_CLUSTERED_FRACTION = 0.75  # ordinary tables reach 0.6 at the wider ratio
# Data on a curve or a surface has gaps at every scale, and so has them between the clusters too.
_MAX_RECLUSTERED_FRACTION = 0.35


def find_clusters(rows: np.ndarray, groups: np.ndarray) -> np.ndarray | None:
    """Return (N,) cluster ids if most of `rows` (N, columns) are in isolated clusters, and otherwise None.

    Only continuous columns count, and each of `groups` (N,) counts as one row.
    """
    _, representatives, group_numbers = np.unique(groups, return_index=True, return_inverse=True)
    if len(representatives) < 2 * _MIN_CLUSTER_COUNT:
        return None
    sampled_rows = representatives[select_evenly(len(representatives), _MAX_SAMPLE_SIZE)]
    sample = np.nan_to_num(rows[sampled_rows].astype(float))
    distinct_counts = np.count_nonzero(np.diff(np.sort(sample, axis=0), axis=0), axis=0)
    columns = np.flatnonzero(distinct_counts >= _MIN_DISTINCT_VALUES)
    gap_ratios = [ratio for ratio, count in _MIN_COLUMNS_BY_GAP_RATIO.items() if len(columns) >= count]
    if not gap_ratios:
        return None
    centers = np.median(sample[:, columns], axis=0)
    scales = estimate_column_scales(sample[:, columns])

    def standardize_rows(indices: np.ndarray) -> np.ndarray:
        scores = np.nan_to_num((rows[np.ix_(indices, columns)] - centers) / scales)
        return scores.clip(-_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE).astype(np.float32)

    probe_distances = _probe_distances(standardize_rows(representatives[:_MAX_PROBED_ROWS]))
    for gap_ratio in gap_ratios:
        member_counts = _count_members(probe_distances, gap_ratio)
        if np.mean(member_counts > 0) < _MIN_CLUSTERED_FRACTION:
            continue
        points = standardize_rows(representatives)
        neighbor_count = min(probe_distances.shape[1], 2 * int(member_counts.max()) + 2)
        clusters = _link_clusters(points, neighbor_count, gap_ratio)
        cluster_points = points[clusters.get_representatives()[:_MAX_PROBED_ROWS]]
        if len(cluster_points) < _MIN_CLUSTER_COUNT:
            continue
        if (
            np.mean(_count_members(_probe_distances(cluster_points), gap_ratio) > 0)
            <= _MAX_RECLUSTERED_FRACTION
        ):
            return clusters.roots[group_numbers]
    return None


def _probe_distances(points: np.ndarray) -> np.ndarray:
    """Return (probes, k) ascending distances from some of `points` (N, features) to their neighbors."""
    neighbor_count = min(_MAX_CLUSTER_SIZE, 2 * len(points) // _MIN_CLUSTER_COUNT)
    return find_neighbors(points, select_evenly(len(points), _PROBE_COUNT), neighbor_count)[1]


def _count_members(distances: np.ndarray, gap_ratio: float) -> np.ndarray:
    """Return how many of each row's ascending `distances` (N, k) precede its widest gap, or 0."""
    is_gap = distances[:, 1:] > gap_ratio * distances[:, :-1]
    gap_widths = np.diff(distances, axis=1) * is_gap
    return np.where(is_gap.any(1), gap_widths.argmax(1) + 1, 0)


def _link_clusters(points: np.ndarray, neighbor_count: int, gap_ratio: float) -> UnionFind:
    """Link each of `points` (N, features) to the neighbors that precede its widest gap."""
    clusters = UnionFind(len(points))
    for rows, neighbors, distances in iterate_neighbors(points, neighbor_count):
        is_member = np.arange(neighbor_count) < _count_members(distances, gap_ratio)[:, None]
        clusters.merge_pairs(rows[is_member.nonzero()[0]], neighbors[is_member])
    return clusters
