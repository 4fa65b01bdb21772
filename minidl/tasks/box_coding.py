"""The anchor-free encoding of boxes on a grid, after CenterNet (Zhou et al., 2019) and TTFNet (Liu, 2020).

A network's output is (rows, columns, 4 + classes). Each cell predicts the x and y offset to its object's
center, the logarithms of that object's width and height, all in cells, and then a logit for each class.
"""

from typing import Any

import numpy as np

from minidl.tasks.boxes import CLASS_COLUMN, CROWD_COLUMN, PADDING_CLASS, get_centers, get_sizes
from minidl.utils.shapes import Shape

BOX_CHANNEL_COUNT = 4
# A cell's target has the four box channels, and then these.
CLASS_CHANNEL, SCORE_CHANNEL, BOX_WEIGHT_CHANNEL = 4, 5, 6
TARGET_CHANNEL_COUNT = 7
IGNORED_CLASS = -1

# An untrained network's outputs are near 0. These make it start from typical values.
PRIOR_LOGIT = -5.0
PRIOR_SIDE = 4.0  # in cells
_MAX_LOG_SIDE = 8.0  # keeps exp() finite

# A cell's target score is a Gaussian around the object's center, as in CenterNet's heatmap. The limits on its
# standard deviation, in cells, keep large objects from outweighing small ones.
_SIGMA_PER_SIDE = 1 / 6
_SIGMA_RANGE = (0.5, 1.25)
_MIN_SCORE = 0.02  # a cell with less is background
_MIN_VISIBLE_FRACTION = 0.6  # of an object's area; a smaller fragment is neither object nor background
_MIN_SIDE = 0.15  # in cells; a box of about one input pixel is an annotation error


def get_cell_centers(grid_shape: Shape) -> np.ndarray:
    """Return the x and y (cells, 2) of each cell's center, in cells, in row-major order."""
    return np.indices(grid_shape[:2], np.float32)[::-1].reshape(2, -1).T + 0.5


def encode_objects(objects: np.ndarray, grid_shape: Shape) -> np.ndarray:
    """Return the cells' targets (rows, columns, 7) for one tile's `objects` (count, 7), in its fractions."""
    objects = objects[objects[:, CLASS_COLUMN] != PADDING_CLASS]
    grid_size = np.tile(grid_shape[1::-1], 2)
    full_boxes = objects[:, :4] * grid_size
    boxes = full_boxes.clip(0, grid_size)
    sizes = get_sizes(boxes)
    is_learned = sizes.prod(1) >= _MIN_VISIBLE_FRACTION * get_sizes(full_boxes).prod(1)
    is_learned &= (sizes.max(1, initial=0) >= _MIN_SIDE) & sizes.all(1) & (objects[:, CROWD_COLUMN] == 0)

    cells = get_cell_centers(grid_shape)
    targets = np.zeros((len(cells), TARGET_CHANNEL_COUNT), np.float32)
    ignored_boxes = boxes[~is_learned, None]
    min_corners, max_corners = ignored_boxes[..., :2], ignored_boxes[..., 2:]
    is_ignored = ((cells >= min_corners) & (cells <= max_corners)).all(-1).any(0)
    targets[is_ignored, CLASS_CHANNEL] = IGNORED_CLASS
    if is_learned.any():
        _assign_cells(targets, boxes[is_learned], objects[is_learned, CLASS_COLUMN], grid_shape)
    return targets.reshape(*grid_shape[:2], -1)


def _assign_cells(targets: np.ndarray, boxes: np.ndarray, classes: np.ndarray, grid_shape: Shape) -> None:
    """Give each cell of `targets` (cells, 7) the one of `boxes` (count, 4) whose score is highest there."""
    centers = get_centers(boxes)
    sizes = get_sizes(boxes)
    sigmas = np.clip(_SIGMA_PER_SIDE * sizes, *_SIGMA_RANGE)
    profiles = []
    for axis, length in enumerate(grid_shape[1::-1]):
        distances = (np.arange(length) + 0.5 - centers[:, [axis]]) / sigmas[:, [axis]]
        profile = np.exp(-0.5 * distances**2, dtype=np.float32)
        profiles.append(profile / profile.max(1, keepdims=True))
    all_scores = (profiles[1][:, :, None] * profiles[0][:, None, :]).reshape(len(boxes), -1)
    cell_indices = np.flatnonzero(all_scores.max(0) >= _MIN_SCORE)
    owners = all_scores[:, cell_indices].argmax(0)
    scores = all_scores[owners, cell_indices]
    offsets = centers[owners] - get_cell_centers(grid_shape)[cell_indices]
    box_weights = scores / np.bincount(owners, scores)[owners]  # every object has a total of 1
    log_sides = np.log(np.maximum(sizes[owners], _MIN_SIDE) / PRIOR_SIDE)
    targets[cell_indices] = np.column_stack([offsets, log_sides, classes[owners], scores, box_weights])


def decode_outputs(outputs: np.ndarray) -> np.ndarray:
    """Return (N, cells, 4 + classes): each cell's box in fractions of the tile, and its probabilities."""
    grid_shape = outputs.shape[1:]
    cells = outputs.reshape(len(outputs), -1, grid_shape[-1])
    centers = cells[..., :2] + get_cell_centers(grid_shape)
    radii = PRIOR_SIDE / 2 * np.exp(np.minimum(cells[..., 2:4], _MAX_LOG_SIDE))
    boxes = np.concatenate([centers - radii, centers + radii], -1) / np.tile(grid_shape[1::-1], 2)
    probabilities = np.exp(-np.logaddexp(0, -(cells[..., BOX_CHANNEL_COUNT:] + PRIOR_LOGIT)))
    return np.concatenate([boxes.clip(0, 1), probabilities], -1, dtype=outputs.dtype)


def export_decoding(graph: Any, outputs: str, grid_shape: Shape) -> str:
    """Add the operators of `decode_outputs` to an ONNX `graph`, and return the name of their result."""
    op = graph.op
    cells = op("Reshape", outputs, [0, -1, grid_shape[-1]])
    channel_counts = [2, 2, grid_shape[-1] - BOX_CHANNEL_COUNT]
    offsets, log_sides, logits = graph.op_with_outputs(3, "Split", cells, channel_counts, axis=-1)
    centers = op("Add", offsets, get_cell_centers(grid_shape))
    radii = op("Mul", op("Exp", op("Min", log_sides, _MAX_LOG_SIDE)), PRIOR_SIDE / 2)
    boxes = op("Concat", op("Sub", centers, radii), op("Add", centers, radii), axis=-1)
    boxes = op("Clip", op("Div", boxes, np.tile(grid_shape[1::-1], 2).astype(float)), 0.0, 1.0)
    return op("Concat", boxes, op("Sigmoid", op("Add", logits, PRIOR_LOGIT)), axis=-1)
