"""Box geometry: IoU, non-maximum suppression, and the mapping between an image and its tiles.

A box is a row that starts with xmin, ymin, xmax, ymax, as distances from the image's top left corner. An
object continues with its class index, whether it is a crowd, and its index in the image. A detection
continues with its class index and its probability.

A window locates a tile: its box in the image's pixels, and then the image's width and height. An image that
needs several tiles is also tiled at coarser scales, for the objects that no finer tile holds whole.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

CLASS_COLUMN = 4
PROBABILITY_COLUMN = CROWD_COLUMN = 5
INDEX_COLUMN = 6
OBJECT_COLUMN_COUNT = 7
WINDOW_COLUMN_COUNT = 6
PADDING_CLASS = -1

# Fractions of a tile's side. Tiles overlap by 0.25, so an object of up to 0.19 is clear of some tile's edges.
_EDGE_MARGIN = 0.03  # a detection this close to another tile's area may be a fragment
MIN_COARSE_DETECTION_SIDE = 0.15  # of the next finer tile; smaller objects are left to that scale
_MIN_COARSE_OBJECT_SIDE = 0.1  # lower, so that training covers the sizes around that limit
_SCALE_TOLERANCE = 1.001  # windows of one scale differ by rounding


class ImageObjects(NamedTuple):
    """The targets of one whole image."""

    objects: np.ndarray
    """(objects, 7)"""
    windows: np.ndarray
    """(tiles, 6)"""


def get_sizes(boxes: np.ndarray) -> np.ndarray:
    """Return the widths and heights (..., 2) of `boxes` (..., 4 or more)."""
    return boxes[..., 2:4] - boxes[..., :2]


def get_centers(boxes: np.ndarray) -> np.ndarray:
    """Return the x and y (..., 2) of the centers of `boxes` (..., 4 or more)."""
    return (boxes[..., :2] + boxes[..., 2:4]) / 2


def compute_ious(boxes: np.ndarray, others: np.ndarray, is_crowd: np.ndarray | bool = False) -> np.ndarray:
    """Return the (A, B) intersections over union of `boxes` (A, 4+) with `others` (B, 4+).

    Where `is_crowd` (B,), the intersection is divided by the first box's area, as COCO defines it.
    """
    sides = np.minimum(boxes[:, None, 2:4], others[:, 2:4]) - np.maximum(boxes[:, None, :2], others[:, :2])
    intersections = np.maximum(sides, 0).prod(-1)
    areas = get_sizes(boxes).prod(-1)[:, None]
    unions = np.where(is_crowd, areas, areas + get_sizes(others).prod(-1) - intersections)
    return intersections / np.maximum(unions, np.finfo(np.float32).tiny)


def suppress_non_maxima(detections: np.ndarray, max_iou: float) -> np.ndarray:
    """Return the `detections` (count, 6) that no better one of their class suppresses, best first."""
    kept = [detections[:0]]
    for class_index in np.unique(detections[:, CLASS_COLUMN]):
        is_in_class = detections[:, CLASS_COLUMN] == class_index
        kept.append(_suppress_within_class(detections[is_in_class], max_iou))
    detections = np.concatenate(kept)
    order = np.argsort(-detections[:, PROBABILITY_COLUMN], kind="stable")
    return detections[order]


def _suppress_within_class(detections: np.ndarray, max_iou: float) -> np.ndarray:
    """Each box is compared only with those whose center is near in x, so that a large image stays fast."""
    order = get_centers(detections)[:, 0].argsort(kind="stable")
    detections = detections[order]
    centers = get_centers(detections)[:, 0]
    radii = get_sizes(detections)[:, 0] * (1 + 1 / max_iou) / 2
    starts = np.searchsorted(centers, centers - radii)
    ends = np.searchsorted(centers, centers + radii, "right")
    minima, maxima = np.ascontiguousarray(detections[:, :4].T).reshape(2, 2, -1)
    areas = get_sizes(detections).prod(1)
    is_suppressed = np.zeros(len(detections), bool)
    kept_indices = []
    for index in np.argsort(-detections[:, PROBABILITY_COLUMN], kind="stable").tolist():
        if not is_suppressed[index]:
            kept_indices.append(index)
            near = slice(starts[index], ends[index])
            # `compute_ious` is slower for a single box.
            sides = np.minimum(maxima[:, near], maxima[:, index, None])
            sides -= np.maximum(minima[:, near], minima[:, index, None])
            intersections = np.maximum(sides[0], 0) * sides[1]
            is_suppressed[near] |= intersections * (1 + 1 / max_iou) > areas[near] + areas[index]
    return detections[kept_indices]


def convert_to_fractions(boxes: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """Return `boxes` (..., count, 4+), in the image's pixels, as (..., count, 4) fractions of `windows`."""
    return (boxes[..., :4] - np.tile(windows[..., None, :2], 2)) / np.tile(
        get_sizes(windows)[..., None, :], 2
    )


def _get_finer_sizes(windows: np.ndarray) -> np.ndarray:
    """Return (tiles, 2): the window size of the next finer scale than each of `windows`, or zeros."""
    sizes = get_sizes(windows)
    distinct_sizes = np.unique(np.vstack([[0, 0], sizes]), axis=0)
    finer_sides = sizes[:, 0] / _SCALE_TOLERANCE
    positions = np.searchsorted(distinct_sizes[:, 0], finer_sides) - 1
    return distinct_sizes[positions]


def merge_detections(
    tile_detections: Sequence[np.ndarray], windows: np.ndarray, max_iou: float, is_multiscale: bool
) -> np.ndarray:
    """Return one image's detections (count, 6) in its pixels, given each tile's in fractions of the tile.

    Unless `is_multiscale`, only the finest scale counts.
    """
    kept = []
    for detections, window, finer_size in zip(
        tile_detections, windows, _get_finer_sizes(windows), strict=True
    ):
        if finer_size.any() and not is_multiscale:
            continue
        image_size = window[4:6]
        touches_start = (detections[:, :2] < _EDGE_MARGIN) & (window[:2] > 0)
        touches_end = (detections[:, 2:4] > 1 - _EDGE_MARGIN) & (window[2:4].round() < image_size)
        boxes = detections[:, :4] * np.tile(get_sizes(window), 2) + np.tile(window[:2], 2)
        boxes = boxes.clip(0, np.tile(image_size, 2))
        sizes = get_sizes(boxes)
        is_in_scale = (sizes > MIN_COARSE_DETECTION_SIDE * finer_size).any(1) & sizes.all(1)
        kept.append(
            np.hstack([boxes, detections[:, 4:]])[is_in_scale & ~(touches_start | touches_end).any(1)]
        )
    return suppress_non_maxima(np.concatenate(kept), max_iou)


def pack_targets(images: Sequence[ImageObjects]) -> np.ndarray:
    """Return (tiles, 1 + objects, 7): each tile's window, then the objects that it shows, then padding."""
    tiles = []
    for objects, windows in images:
        sizes = get_sizes(objects)
        for window, finer_size in zip(windows, _get_finer_sizes(windows), strict=True):
            is_visible = ((objects[:, :2] <= window[2:4]) & (objects[:, 2:4] >= window[:2])).all(1)
            is_in_scale = (sizes >= _MIN_COARSE_OBJECT_SIDE * finer_size).any(1)
            tiles.append((window, objects[is_visible & is_in_scale]))
    targets = np.zeros((len(tiles), 1 + max(len(objects) for _, objects in tiles), OBJECT_COLUMN_COUNT))
    targets[:, 1:, CLASS_COLUMN] = PADDING_CLASS
    for target, (window, objects) in zip(targets, tiles, strict=True):
        target[0, :WINDOW_COLUMN_COUNT] = window
        target[1 : 1 + len(objects)] = objects
    return targets


def unpack_targets(targets: np.ndarray) -> ImageObjects:
    """Return one image's objects and windows, given the packed `targets` of all its tiles."""
    objects = targets[:, 1:].reshape(-1, OBJECT_COLUMN_COUNT)
    objects = objects[objects[:, CLASS_COLUMN] != PADDING_CLASS]
    _, first_rows = np.unique(objects[:, INDEX_COLUMN], return_index=True)
    return ImageObjects(objects[first_rows], targets[:, 0, :WINDOW_COLUMN_COUNT])
