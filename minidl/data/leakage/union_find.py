"""A disjoint-set forest over row indices, with vectorized merges."""

import numpy as np

# A set that is too large is formed again from the pairs within these fractions of the distance limit.
_DISTANCE_SCALES = (1.0, 0.5, 0.25)


class UnionFind:
    """Partitions `count` rows into sets. `roots` (count,) holds the lowest row of each row's set."""

    def __init__(self, count: int) -> None:
        self.roots = np.arange(count)

    def merge_pairs(self, left: np.ndarray, right: np.ndarray) -> None:
        """Merge the set of each row in `left` with that of the corresponding row in `right`."""
        roots = self.roots
        while True:
            is_separate = roots[left] != roots[right]
            if not is_separate.any():
                return
            left = roots[left[is_separate]]
            right = roots[right[is_separate]]
            np.minimum.at(roots, np.maximum(left, right), np.minimum(left, right))
            parents = roots[roots]
            while not np.array_equal(parents, roots):  # path compression by pointer jumping
                roots[:] = parents
                parents = roots[roots]

    def merge_equal(self, keys: np.ndarray, rows: np.ndarray | None = None) -> None:
        """Merge the rows that have equal `keys`, which has one key for each of `rows`, or for every row."""
        _, first_indices, key_numbers = np.unique(keys, return_index=True, return_inverse=True)
        if len(first_indices) < len(keys):
            rows = np.arange(len(keys)) if rows is None else rows
            self.merge_pairs(rows, rows[first_indices[key_numbers]])

    def get_set_sizes(self) -> np.ndarray:
        """Return the size of each row's set."""
        return np.bincount(self.roots)[self.roots]

    def get_representatives(self) -> np.ndarray:
        """Return the lowest row of each set, in ascending order."""
        return np.flatnonzero(self.roots == np.arange(len(self.roots)))


class BoundedUnionFind:
    """Single-linkage clustering of `count` rows that does not chain into sets above a size limit."""

    def __init__(self, count: int) -> None:
        self._levels = {scale: UnionFind(count) for scale in _DISTANCE_SCALES}
        self._count = count

    def merge_pairs(
        self, left: np.ndarray, right: np.ndarray, distances: np.ndarray, limits: np.ndarray
    ) -> None:
        """Link each pair of rows whose distance is within its limit. All four arrays have one length."""
        for scale, level in self._levels.items():
            is_close = distances <= scale * limits
            level.merge_pairs(left[is_close], right[is_close])

    def compute_roots(self, max_sizes: np.ndarray) -> np.ndarray:
        """Return the lowest row of each row's set, at the widest scale within `max_sizes` (count,)."""
        roots = np.arange(self._count)
        for level in reversed(self._levels.values()):
            is_small = level.get_set_sizes() <= max_sizes[level.roots]
            roots[is_small] = level.roots[is_small]
        return roots
