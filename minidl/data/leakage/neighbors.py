"""Euclidean nearest neighbors: exact for a few queries, and approximate in linear time for all points."""

from collections.abc import Iterator

import numpy as np

from minidl.utils.chunks import iterate_chunks

_MAX_LEAF_SIZE = 2048  # points that are compared by brute force
_TREE_COUNT = 3


def find_neighbors(points: np.ndarray, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and distances of the `count` other points nearest to each of `points[queries]`.

    `points` is (N, features) with N > `count`. Both results are (len(queries), count), nearest first.
    """
    points = points - points.mean(0)
    squared_norms = np.einsum("ij,ij->i", points, points)
    neighbors = []
    for chunk in iterate_chunks(queries, width=len(points)):
        scores = (-2 * points[chunk]) @ points.T
        scores += squared_norms
        scores[np.arange(len(chunk)), chunk] = np.inf
        neighbors.append(np.argpartition(scores, count - 1)[:, :count].copy())
    indices = np.concatenate(neighbors)
    distances = np.stack(
        [np.linalg.norm(points[column] - points[queries], axis=1) for column in indices.T], 1
    )
    order = np.argsort(distances, kind="stable")
    return np.take_along_axis(indices, order, 1), np.take_along_axis(distances, order, 1)


def iterate_neighbors(points: np.ndarray, count: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield rows of `points`, and their neighbors and distances as `find_neighbors` returns them.

    Many points are searched within the leaves of several random projection trees, so each row comes once for
    each tree.
    """
    rng = np.random.default_rng(0)
    pending = [np.arange(len(points))] * (1 if len(points) <= _MAX_LEAF_SIZE else _TREE_COUNT)
    while pending:
        rows = pending.pop()
        if len(rows) > _MAX_LEAF_SIZE:
            projections = points[rows] @ rng.standard_normal(int(points.shape[1]))
            pending += np.array_split(rows[np.argsort(projections, kind="stable")], 2)
            continue
        indices, distances = find_neighbors(points[rows], np.arange(len(rows)), count)
        yield rows, rows[indices], distances


def select_evenly(count: int, max_count: int) -> np.ndarray:
    """Return up to `max_count` evenly spaced indices below `count`."""
    return np.linspace(0, count - 1, min(count, max_count)).astype(np.intp)
