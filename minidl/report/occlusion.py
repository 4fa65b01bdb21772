"""Occlusion sensitivity maps (Zeiler and Fergus, 2014): the change in a prediction as each patch is hidden.

Each patch takes a forward pass. For an expensive network the patches are occluded in a hidden layer's output,
so that only the rest of the network runs again.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from minidl.data import Split
from minidl.data.protocols import ImagePreview
from minidl.inference.predictor import Predictor
from minidl.network import Node
from minidl.report.budget import estimate_forward_cost
from minidl.utils.shapes import Arrays, Shape

WINDOWS_PER_SIDE = 7  # they overlap by half
MIN_POSITION_COUNT = 16  # a layer with fewer spatial positions gives too coarse a map
MIN_MAP_COUNT = 3
TARGET_MAP_COUNT = 6  # beyond this, the budget goes to an earlier layer, whose map is more faithful

type Window = tuple[slice, ...]


class CutPoint(NamedTuple):
    """A node that every path from the image to the output passes through."""

    node: Node
    grid_shape: Shape
    """(rows, columns) of its last positions, in row-major order. A class token may precede them."""
    remaining_cost: int
    """The multiplications from this node to the output."""

    @property
    def map_cost(self) -> int:
        return self.remaining_cost * len(_list_windows(self.grid_shape))


def compute_occlusion_maps(
    model: Predictor, split: Split, output_name: str, indices: list[int], budget: float
) -> list[np.ndarray | None]:
    """Return a uint8 map, shaped like the sample's preview image, for the first `indices` of `split`.

    It explains as many samples as `budget` multiplications allow, and none if the output has no such map.
    """
    task = model.pipeline.tasks[output_name]
    score_change = task.get_occlusion_scorer()
    image_input = _find_image_input(model, split, output_name)
    if score_change is None or image_input is None:
        return []
    input_node, preview = image_input
    member_nodes = list(model.graph.get_member_nodes(output_name).values())
    cut_points: dict[Node, CutPoint] = {}
    maps: list[np.ndarray | None] = []
    for index in indices:
        inputs = split.get_inputs(np.array([index]))
        # An out-of-fold prediction is explained by the ensemble member that made it.
        output_node = (
            model.task_nodes[output_name] if split.folds is None else member_nodes[split.folds[index]]
        )
        if output_node not in cut_points:
            cut_points[output_node] = _choose_cut_point(
                model, inputs, input_node, output_node, budget / TARGET_MAP_COUNT
            )
        cut_point = cut_points[output_node]
        cost = estimate_forward_cost(model.graph.find_ancestors([output_node])) + cut_point.map_cost
        if len(maps) >= max(MIN_MAP_COUNT, budget // cost):
            break
        sensitivity = _compute_sensitivity(
            model, inputs, cut_point, output_node, task.interpret, score_change
        )
        maps.append(preview.picture(_resize_to_sample(sensitivity, input_node.shape)[None]))
    return maps


def _find_image_input(model: Predictor, split: Split, output_name: str) -> tuple[Node, ImagePreview] | None:
    """Return the node and encoder of the first input with an image preview, if it can be occluded."""
    for name, encoder in split.pipeline.encoders.items():
        raw = split.samples.inputs[name]
        if not isinstance(encoder, ImagePreview) or encoder.picture(raw[:1]) is None:
            continue
        node = model.graph.inputs[name]
        feeds_output = node in model.graph.find_ancestors([model.task_nodes[output_name]])
        if feeds_output and len(node.shape) > 1 and raw[0].size == math.prod(node.shape):
            return node, encoder
    return None


def _get_grid_shape(shape: Shape) -> Shape:
    """Return (rows, columns) of an image's shape, or (1, length) of a sequence's."""
    return (1, *shape)[-3:-1]


def _choose_cut_point(
    model: Predictor, inputs: Arrays, input_node: Node, output_node: Node, budget: float
) -> CutPoint:
    """Return the earliest cut point whose map fits `budget`, or else the latest that affects the output."""
    graph = model.graph
    cut_points = []
    grid_shape = _get_grid_shape(input_node.shape)
    for node in graph.find_ancestors([output_node]):
        remaining_nodes = graph.find_ancestors([output_node], [node])
        if node is not input_node and input_node in remaining_nodes:
            continue
        if len(node.shape) == 1:
            break
        if len(node.shape) == len(input_node.shape):
            grid_shape = _get_grid_shape(node.shape)
        extra_token_count = math.prod(node.shape[:-1]) - math.prod(grid_shape)
        if node is input_node or (
            math.prod(grid_shape) >= MIN_POSITION_COUNT and extra_token_count in (0, 1)
        ):
            cost = estimate_forward_cost(other for other in remaining_nodes if other is not node)
            cut_points.append(CutPoint(node, grid_shape, cost))
    last_node = cut_points[-1].node
    while len(cut_points) > 1 and _is_after_last_attention(model, inputs, cut_points[-1], last_node):
        cut_points.pop()
    return next((cut_point for cut_point in cut_points if cut_point.map_cost <= budget), cut_points[-1])


def _is_after_last_attention(model: Predictor, inputs: Arrays, cut_point: CutPoint, last_node: Node) -> bool:
    """Return whether the patches at `cut_point` no longer affect the class token at `last_node`."""
    node = cut_point.node
    if math.prod(node.shape[:-1]) == math.prod(cut_point.grid_shape):
        return False
    values = np.random.default_rng(0).standard_normal((1, *node.shape)).astype(np.float32).repeat(2, 0)
    _view_as_grid(values, cut_point)[1] *= -1
    if node is not last_node:
        values = _forward_from(model, inputs, node, values, last_node)
    return np.allclose(values[0, 0], values[1, 0], atol=1e-5)


def _view_as_grid(values: np.ndarray, cut_point: CutPoint) -> np.ndarray:
    """Return a view (N, rows, columns, channels) of `values`, a batch of the cut point's output."""
    tokens = values.reshape(len(values), -1, values.shape[-1])
    return tokens[:, -math.prod(cut_point.grid_shape) :].reshape(len(values), *cut_point.grid_shape, -1)


def _forward_from(
    model: Predictor, inputs: Arrays, node: Node, values: np.ndarray, output_node: Node
) -> np.ndarray:
    """Return the output of `output_node` for each of `values` at `node`. `inputs` holds one sample."""
    batch = {name: np.broadcast_to(array, (len(values), *array.shape[1:])) for name, array in inputs.items()}
    batch[node.name] = values
    return model.run_nodes(batch, {output_node.name: output_node})[output_node.name]


def _list_windows(grid_shape: Shape) -> list[Window]:
    """Return the overlapping windows that cover a grid."""
    return list(itertools.product(*map(_list_axis_slices, grid_shape)))


def _list_axis_slices(size: int) -> list[slice]:
    if size <= WINDOWS_PER_SIDE + 1:
        return [slice(index, index + 1) for index in range(size)]
    edges = np.linspace(0, size, WINDOWS_PER_SIDE + 2).round().astype(int).tolist()
    return list(map(slice, edges[:-2], edges[2:], strict=True))


def _compute_sensitivity(
    model: Predictor,
    inputs: Arrays,
    cut_point: CutPoint,
    output_node: Node,
    interpret: Callable[[np.ndarray], np.ndarray],
    score_change: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> np.ndarray:
    """Return one sample's sensitivity (rows, columns). An occluded window takes the mean of all positions.

    `interpret` turns outputs into predictions, and `score_change` compares them with the unoccluded one.
    """
    node = cut_point.node

    def predict_from_cut(values: np.ndarray) -> np.ndarray:
        return interpret(_forward_from(model, inputs, node, values, output_node).astype(float))

    original = (
        inputs[node.name] if node.name in inputs else model.run_nodes(inputs, {node.name: node})[node.name]
    )
    reference = predict_from_cut(original)[0]
    fill_value = _view_as_grid(original, cut_point).mean((0, 1, 2))
    change_sums = np.zeros(cut_point.grid_shape)
    window_counts = np.zeros(cut_point.grid_shape)
    for windows in itertools.batched(_list_windows(cut_point.grid_shape), WINDOWS_PER_SIDE, strict=False):
        occluded = original.repeat(len(windows), 0)
        for grid, window in zip(_view_as_grid(occluded, cut_point), windows, strict=True):
            grid[window] = fill_value
        for window, change in zip(windows, score_change(predict_from_cut(occluded), reference), strict=True):
            change_sums[window] += change
            window_counts[window] += 1
    # Fewer windows cover the borders. A sum would bias the map away from them, and a mean toward them.
    return np.nan_to_num(change_sums / np.sqrt(window_counts)).clip(0)


def _resize_to_sample(sensitivity: np.ndarray, shape: Shape) -> np.ndarray:
    """Return `sensitivity` as a raw uint8 sample of `shape`, which the encoder orients like the image."""
    from PIL import Image

    height, width = _get_grid_shape(shape)
    image = Image.fromarray(np.rint(sensitivity * (255 / (sensitivity.max() or 1))).astype(np.uint8))
    resized = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
    return resized.reshape(*shape[:-1], 1).repeat(shape[-1], -1)
