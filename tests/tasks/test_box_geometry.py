"""Suppression, tiling and the loss of detection, against direct computations."""

import numpy as np
import pytest
from PIL import Image

from minidl.data.encoders.images.resizing import ResizeOptions
from minidl.data.encoders.images.windows import WindowEncoder
from minidl.tasks import boxes
from minidl.tasks.box_coding import encode_objects
from minidl.training.losses import LOSSES


def compute_iou(first, second):
    width = max(0, min(first[2], second[2]) - max(first[0], second[0]))
    height = max(0, min(first[3], second[3]) - max(first[1], second[1]))
    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (first, second)]
    return width * height / (sum(areas) - width * height)


@pytest.mark.parametrize("max_iou", [0.1, 0.5, 0.8])
def test_suppression_equals_the_quadratic_algorithm(max_iou):
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 60, (300, 2))
    sizes = np.exp(rng.uniform(1, 4, (300, 2)))
    detections = np.column_stack([corners, corners + sizes, rng.integers(2, size=300), rng.random(300)])
    expected = []
    for row in sorted(detections.tolist(), key=lambda row: -row[5]):
        if all(kept[4] != row[4] or compute_iou(kept, row) <= max_iou for kept in expected):
            expected.append(row)
    assert len(expected) < 300
    assert boxes.suppress_non_maxima(detections, max_iou).tolist() == expected


@pytest.mark.parametrize("seed", range(20))
def test_tiles_find_each_object_once_at_any_size(seed):
    """Each tile reports exactly what it shows of each object, as a perfect network would."""
    rng = np.random.default_rng(seed)
    image_size = rng.integers(30, 900, 2)
    framing = ResizeOptions(resize="tile", zoom=rng.uniform(0.3, 1.2))
    encoder = WindowEncoder(name="image", shape=(48, 64, 1), framing=framing)
    _, windows = encoder.cut_tiles(Image.new("L", tuple(image_size)), "image")
    sizes = np.exp(rng.uniform(np.log(2), np.log(image_size), (40, 2)))
    corners = rng.random((40, 2)) * (image_size - sizes)
    objects = np.column_stack([corners, corners + sizes, np.arange(40), np.zeros(40), np.arange(40)])
    targets = boxes.pack_targets([boxes.ImageObjects(objects, windows)])
    np.testing.assert_array_equal(boxes.unpack_targets(targets).objects, objects)

    tile_detections = []
    for target in targets:
        shown = target[1:][target[1:, 4] >= 0]
        fractions = boxes.convert_to_fractions(shown, target[0]).clip(0, 1)
        tile_detections.append(np.column_stack([fractions, shown[:, 4], rng.random(len(shown))]))
    detections = boxes.merge_detections(tile_detections, windows, 0.5, is_multiscale=True)
    np.testing.assert_allclose(detections[np.argsort(detections[:, 4]), :5], objects[:, :5], atol=1e-6)


def test_the_loss_gradient_is_its_derivative_and_crowds_have_none():
    objects = np.array([[0.05, 0.1, 0.3, 0.5, 1, 0, 0], [0.75, 0.5, 1, 1, 0, 1, 1]])
    targets = encode_objects(objects, (6, 8))[None].astype(float)
    loss = LOSSES.create("detection")
    loss.setup((6, 8, 6), np.float64)
    output, direction = np.random.default_rng(0).normal(2, 2, (2, 1, 6, 8, 6))
    gradient = np.empty_like(output)
    loss.compute(output, targets, gradient)
    higher, lower = (loss.compute(output + step * direction, targets, None)[0] for step in (1e-6, -1e-6))
    assert (gradient * direction).sum() == pytest.approx((higher - lower) / 2e-6, rel=1e-5)
    assert not gradient[0, 3:, 6:].any()
    assert gradient[0, :3, :, 4:].all()
