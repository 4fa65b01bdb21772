"""Lays out a network's graph for the report: a row for each depth, and lanes for the skip connections."""

import dataclasses
from collections import defaultdict
from typing import Any, NamedTuple

# In pixels.
BOX_HEIGHT = 36
ROW_GAP = 24
COLUMN_GAP = 14
LANE_WIDTH = 12
CHARACTER_WIDTH = 6.8  # a generous mean at the font size of report.css
MAX_LABEL_LENGTH = 32  # characters; the tooltip has the whole name


@dataclasses.dataclass
class Box:
    """A layer with its `act`. (`x`, `y`) is the middle of its top side."""

    name: str
    inputs: list[Box]
    types: list[str]
    shape: list[int]
    is_trained: bool
    depth: int
    x: float = 0
    height: int = BOX_HEIGHT

    @property
    def label(self) -> str:
        return self.name if len(self.name) <= MAX_LABEL_LENGTH else "…" + self.name[1 - MAX_LABEL_LENGTH :]

    @property
    def caption(self) -> str:
        return f"{' + '.join(self.types)}, {'\N{MULTIPLICATION SIGN}'.join(map(str, self.shape))}"

    @property
    def width(self) -> int:
        return round(CHARACTER_WIDTH * max(len(self.label), len(self.caption))) + COLUMN_GAP

    @property
    def y(self) -> int:
        return 1 + self.depth * (BOX_HEIGHT + ROW_GAP)


class Drawing(NamedTuple):
    boxes: list[Box]
    edges: list[str]
    """SVG path data."""
    width: float
    height: float


def lay_out_graph(layers: list[dict[str, Any]]) -> Drawing:
    """Return the drawing of `layers`, the rows of `network` in summary.json, in topological order."""
    boxes = _create_boxes(layers)
    rows: dict[int, list[Box]] = defaultdict(list)
    for box in boxes:
        rows[box.depth].append(box)
    row_widths = {depth: sum(box.width + COLUMN_GAP for box in row) for depth, row in rows.items()}
    width = max(row_widths.values())
    for depth, row in sorted(rows.items()):
        row.sort(key=lambda box: sum(source.x for source in box.inputs) / (len(box.inputs) or 1))
        left = (width - row_widths[depth]) / 2
        for box in row:
            box.x = left + (box.width + COLUMN_GAP) / 2
            left += box.width + COLUMN_GAP

    lanes = _assign_lanes(boxes)
    edges = [
        _draw_edge(source, box, width + LANE_WIDTH * lanes.get(source.name, 0))
        for box in boxes
        for source in box.inputs
    ]
    lane_count = max(lanes.values(), default=-1) + 1
    return Drawing(
        boxes, edges, width + LANE_WIDTH * lane_count, max(box.y for box in boxes) + BOX_HEIGHT + 1
    )


def _create_boxes(layers: list[dict[str, Any]]) -> list[Box]:
    """Return a box for each layer, one row below its deepest input. An `act` joins its layer's box."""
    boxes = []
    boxes_by_name: dict[str, Box] = {}
    for layer in layers:
        inputs = [boxes_by_name[name] for name in layer["inputs"] if name in boxes_by_name]
        if len(inputs) == 1 and layer["name"] == f"{inputs[0].name}.{layer['type']}":
            box = inputs[0]
            box.types.append(layer["type"])
            box.shape = layer["shape"]
        else:
            is_trained = bool(layer["parameters"]) and not layer.get("frozen")
            depth = max((source.depth + 1 for source in inputs), default=0)
            box = Box(layer["name"], inputs, [layer["type"]], layer["shape"], is_trained, depth)
            boxes.append(box)
        boxes_by_name[layer["name"]] = box
    return boxes


def _assign_lanes(boxes: list[Box]) -> dict[str, int]:
    """Return a lane for each box with an edge that skips a row, by name. Shorter edges get inner lanes."""
    skipped_depths: dict[str, range] = {}
    for box in sorted(boxes, key=lambda box: box.depth):
        for source in box.inputs:
            if box.depth > source.depth + 1:
                skipped_depths[source.name] = range(source.depth + 1, box.depth)
    occupied_depths: dict[int, set[int]] = defaultdict(set)  # by lane
    lanes = {}
    for name, depths in sorted(skipped_depths.items(), key=lambda item: len(item[1])):
        lane = 0
        while not occupied_depths[lane].isdisjoint(depths):
            lane += 1
        occupied_depths[lane].update(depths)
        lanes[name] = lane
    return lanes


def _draw_edge(source: Box, target: Box, lane_x: float) -> str:
    """Return the path from `source` to `target`, which follows the lane at `lane_x` past any rows between."""
    top = source.y + BOX_HEIGHT
    if target.depth == source.depth + 1:
        middle = top + ROW_GAP / 2
        return f"M{source.x} {top}C{source.x} {middle} {target.x} {middle} {target.x} {target.y}"
    # It leaves and enters off center, so that it stays apart from the direct edges.
    start_x = source.x + source.width / 4
    end_x = target.x + target.width / 4
    upper, lower = top + ROW_GAP / 3, target.y - ROW_GAP / 2
    return f"M{start_x} {top}V{upper}H{lane_x}V{lower}H{end_x}V{target.y}"
