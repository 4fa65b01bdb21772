"""Turns evaluated samples into JSON data, with images as data URLs so that the report is one file."""

import base64
import io
from typing import Any

import numpy as np

from minidl.tasks import Example, Task
from minidl.utils.formatting import to_json_number

MAX_IMAGE_SIDE = 240
_MAX_PNG_PIXEL_COUNT = 128**2  # a larger image is stored as a JPEG
_COLOR_MAP = np.array([[16, 16, 64], [200, 30, 90], [255, 150, 0], [255, 255, 120]])  # from 0 to the maximum
_IMAGE_OPACITY = 0.45  # under an occlusion map
_BACKGROUND_GRAY = 200  # under the mask of a sample that has no image


def create_sample_preview(example: Example, occlusion_map: np.ndarray | None, task: Task) -> dict[str, Any]:
    """Return what the report shows of `example`. `occlusion_map` is uint8, shaped like its image."""
    images = {}
    if example.image is not None:
        images["image"] = example.image
        if occlusion_map is not None:
            images["occlusion map"] = _blend_occlusion_map(example.image, occlusion_map)
    images |= example.images
    for caption, mask in example.masks.items():
        image = example.image
        if image is None:
            image = np.full((*mask.shape, 1), _BACKGROUND_GRAY, np.uint8)
        images[caption] = task.draw_overlay(image, _resize_nearest(mask, *image.shape[:2]))
    for caption, boxes in example.boxes.items():
        assert example.image is not None
        height, width = example.image.shape[:2]
        images[caption] = task.draw_boxes(example.image, boxes * [width, height, width, height, 1])
    return {
        "name": example.name,
        "text": example.text,
        "truth": example.target,
        "prediction": example.prediction,
        "confidence": example.confidence and to_json_number(example.confidence),
        "pictures": {caption: encode_image_url(pixels) for caption, pixels in images.items()},
    }


def _blend_occlusion_map(image: np.ndarray, occlusion_map: np.ndarray) -> np.ndarray:
    """Return `image` in gray under the color-mapped `occlusion_map`, as uint8 (height, width, 3)."""
    levels = occlusion_map[..., 0] / 255 * (len(_COLOR_MAP) - 1)
    colors = np.stack([np.interp(levels, range(len(_COLOR_MAP)), channel) for channel in _COLOR_MAP.T], -1)
    gray = image.mean(-1, keepdims=True)
    return (_IMAGE_OPACITY * gray + (1 - _IMAGE_OPACITY) * colors).astype(np.uint8)


def _resize_nearest(mask: np.ndarray, height: int, width: int) -> np.ndarray:
    rows = np.arange(height) * mask.shape[0] // height
    columns = np.arange(width) * mask.shape[1] // width
    return mask[rows][:, columns]


def create_legend(examples: list[Example], task: Task) -> list[tuple[str, str | None]]:
    """Return the name and color of each class that `examples` show, with ignored pixels last."""
    class_indices: set[int] = set()
    for example in examples:
        for mask in example.masks.values():
            class_indices.update(np.unique(mask).tolist())
        for boxes in example.boxes.values():
            class_indices.update(boxes[:, -1].astype(int).tolist())
    if not class_indices:
        return []
    entries = task.get_overlay_legend()
    return [entries[index] for index in sorted(class_indices, key=lambda index: (index < 0, index))]


def encode_image_url(pixels: np.ndarray) -> str:
    """Return a data URL of uint8 `pixels` (height, width, 1 or 3). A single row is stretched to a strip."""
    from PIL import Image

    if len(pixels) == 1:
        pixels = pixels.repeat(pixels.shape[1] // 8 + 1, 0)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    image.thumbnail((MAX_IMAGE_SIDE, MAX_IMAGE_SIDE))
    image_format = "png" if image.width * image.height <= _MAX_PNG_PIXEL_COUNT else "jpeg"
    buffer = io.BytesIO()
    image.save(buffer, image_format, quality=88, subsampling=0)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
