"""The recipes that start from DINOv2, which is downloaded from the Hugging Face hub."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from support.datasets import write_shape_images
from support.media_files import write_image


def test_few_gray_images_are_enough(cli):
    write_shape_images(Path("set"), 16, 32)
    write_shape_images(Path("new"), 40, 32, seed=1)
    for path in Path().rglob("*.png"):
        Image.open(path).convert("L").save(path)
    assert "pretrained-backbone" in cli.init_and_train("set").codes
    assert "facebook/dinov2-small" in Path("net.yaml").read_text()
    assert cli.evaluate("new")["accuracy"] >= 0.95


def test_few_masks_are_enough_for_classes_that_differ_only_in_overall_shape(cli):
    write_shape_images(Path("set"), 10, 210, masks=True)
    write_shape_images(Path("new"), 6, 210, masks=True, seed=1)
    assert "pretrained-backbone" in cli.init_and_train("set").codes
    assert "resize: stretch" in Path("net.yaml").read_text()
    assert cli.evaluate("new")["iou"] > 0.9


def test_lines_of_one_pixel_are_resolved_at_the_images_own_scale(cli):
    rng = np.random.default_rng(0)
    for directory, count, size in (("set", 6, (200, 210)), ("new", 1, (250, 230))):
        for index in range(count):
            mask = Image.new("L", size)
            ImageDraw.Draw(mask).line(rng.uniform(0, 200, 24).tolist(), fill=255)
            image = np.asarray(mask) // 3 + rng.integers(0, 80, size[::-1], np.uint8)
            write_image(f"{directory}/images/{index}.png", image)
            write_image(f"{directory}/masks/{index}.png", mask)
    result = cli.init_and_train("set", overrides=["train.epochs=25"])
    assert "thin-structures" in result.codes
    assert cli.evaluate("new")["dice"] > 0.95
