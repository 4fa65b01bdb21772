"""Draws masks and boxes as colors over their images, for the report and for `predict --overlays`."""

import itertools

import numpy as np

COLORS = {
    "orange": "f58220",
    "blue": "2f6bff",
    "red": "e81e3c",
    "green": "22b14c",
    "yellow": "ffe51f",
    "purple": "8e2fd0",
    "cyan": "2ee0f0",
    "pink": "ff9ccb",
    "brown": "8a5320",
    "lime": "b4f03c",
    "navy": "14207d",
    "magenta": "f02fd8",
    "teal": "12847f",
    "maroon": "7d0f1e",
    "lavender": "c6b4ff",
    "olive": "7f7f0a",
    "mint": "a5ffcd",
    "peach": "ffcfa0",
    "gray": "8c8c8c",
    "white": "ffffff",
}
IGNORED_COLOR = "000000"
_PIXELS_PER_LINE_WIDTH = 160  # of the image's shorter side
_MAX_LINE_WIDTH = 3


def assign_colors(class_count: int, background_index: int | None) -> list[str | None]:
    """Return each class's key in COLORS, or None for the background. Colors repeat after the last."""
    names = itertools.cycle(COLORS)
    return [None if index == background_index else next(names) for index in range(class_count)]


def draw_overlay(image: np.ndarray, class_indices: np.ndarray, colors: list[str | None]) -> np.ndarray:
    """Return `image` (..., channels) in gray, blended with each pixel's color, as (..., 3) bytes.

    `class_indices` (...) index `colors`. A pixel of index -1 is ignored, and is darkened.
    """
    codes = [COLORS[name] if name else IGNORED_COLOR for name in colors] + [IGNORED_COLOR]
    palette = np.array([list(bytes.fromhex(code)) for code in codes], np.uint8)
    is_colored = np.array([name is not None for name in colors] + [True])[class_indices]
    # The image's own colors would be confused with the legend's.
    gray = image.mean(-1, np.float32, keepdims=True).astype(np.uint8)
    return np.where(is_colored[..., None], gray // 2 + palette[class_indices] // 2, gray)


def draw_boxes(image: np.ndarray, boxes: np.ndarray, colors: list[str | None]) -> np.ndarray:
    """Return `image` (height, width, 1 or 3) as RGB bytes, with the outline of each box in its color.

    A row of `boxes` starts with xmin, ymin, xmax and ymax in pixels, and an index into `colors`.
    """
    pixels = np.broadcast_to(image, (*image.shape[:2], 3)).copy()
    width = min(_MAX_LINE_WIDTH, 1 + min(image.shape[:2]) // _PIXELS_PER_LINE_WIDTH)
    for *corners, class_index in boxes[::-1, :5].round().clip(0).astype(int).tolist():
        left, top, right, bottom = corners
        interior = pixels[top:bottom, left:right]
        color = list(bytes.fromhex(COLORS[colors[class_index] or "white"]))
        for edge in (interior[:width], interior[-width:], interior[:, :width], interior[:, -width:]):
            edge[...] = color
    return pixels
