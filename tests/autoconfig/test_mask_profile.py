"""`init` measures the width of the structures in masks, and keeps thin ones resolvable."""

import math
from pathlib import Path

import numpy as np
import pytest
import yaml
from support.media_files import write_image

from minidl.autoconfig.masks import estimate_structure_width, measure_classes

ROWS, COLUMNS = np.indices((200, 200)) - 100


def estimate_width(mask, class_count=2):
    return estimate_structure_width(*measure_classes(mask.astype(np.int16), class_count))


@pytest.mark.parametrize("width", [2, 5, 20])
@pytest.mark.parametrize("is_inverted", [False, True])
def test_width_of_a_ring_is_its_thickness(width, is_inverted):
    ring = np.abs(np.hypot(ROWS, COLUMNS) - 70.3) < width / 2
    assert estimate_width(ring ^ is_inverted) == pytest.approx(width, rel=0.03)


def test_one_thin_class_among_wide_ones_does_not_set_the_width():
    mask = np.digitize(np.hypot(ROWS, COLUMNS), [30, 32, 62])
    assert estimate_width(mask, 4) == pytest.approx(30, rel=0.03)


def test_masks_without_a_foreground_have_no_finite_width():
    assert estimate_width(np.zeros((8, 8))) == math.inf
    assert estimate_width(np.where(ROWS > 0, -1, 0)) == math.inf


@pytest.mark.parametrize(("width", "expected_zoom"), [(3, 1), (10, 0.6), (60, 0.48)])
def test_large_images_are_scaled_down_only_while_structures_stay_resolvable(cli, width, expected_zoom):
    distances = np.hypot(*np.indices((800, 800)) - 400)
    for index in range(3):
        ring = np.uint8(np.abs(distances - 200 - 50 * index) < width / 2)
        write_image(f"set/images/{index}.png", ring * 99 + np.uint8(distances / 4))
        write_image(f"set/masks/{index}.png", ring * 255)
    cli.run("init", "set", "--pretrained", "none", "--out", "net.yaml")
    zoom = yaml.safe_load(Path("net.yaml").read_text())["data"].get("zoom", 1)
    assert zoom == pytest.approx(expected_zoom, abs=0.011)
