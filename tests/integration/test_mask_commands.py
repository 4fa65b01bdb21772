"""Masks and annotations as people save them, from `init` to `predict`."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageFilter
from support.datasets import generate_squares, get_all_samples, load_test_data, write_images_with_masks
from support.media_files import make_parent, run_init, write_image, write_json, write_tiff

import minidl

COLORS = np.array([[0, 0, 0], [0, 200, 0], [220, 0, 0]], np.uint8)


def train(cli, epoch_count):
    cli.run("train", "net.yaml", "--out", "run", f"train.epochs={epoch_count}")


def load_class_ids(data_options, class_count, size=(32, 32)):
    """Return the targets that training would see."""
    options = data_options | {"validation": 0, "augment": None}
    return get_all_samples(load_test_data(options, (*size, 1), (*size, class_count)).train)[1]


def write_block_images():
    """Write 12 images of two blocks to set/images, and return their class ids."""
    masks = np.zeros((12, 32, 32), np.uint8)
    for index, mask in enumerate(masks):
        mask[2:14, index : index + 14] = 1
        mask[18:30, 16 - index : 30 - index] = 2
        write_image(f"set/images/{index}.png", mask * 100)
    return masks


def test_default_recipe_learns_small_images_from_scratch(cli):
    write_images_with_masks(Path("set"), 16)
    write_images_with_masks(Path("new"), 16, seed=1)
    cli.init_and_train("set")
    assert cli.evaluate("new")["dice"] > 0.98


def test_stack_is_one_sample_and_is_predicted_as_a_stack(cli):
    rng = np.random.default_rng(0)
    for index in range(6):
        images, masks = map(np.stack, zip(*(generate_squares(rng, (24, 24)) for _ in range(10)), strict=True))
        write_tiff(f"set/images/{index}.tif", images * np.uint16(10))
        write_tiff(f"set/masks/{index}.tif", masks * np.uint8(255))
    assert len(load_class_ids(run_init(cli), 2, (24, 24))) == 60
    train(cli, 8)
    assert len(Path("run/splits.csv").read_text().splitlines()) == 1 + 6
    cli.run("predict", "run", "set/images/5.tif", "--out", "predicted")
    assert (tifffile.imread("predicted/5.tif") == masks * 255).mean() > 0.95


def test_pages_with_one_mask_are_channels(cli):
    for index in range(3):
        write_tiff(f"set/images/{index}.tif", np.full((5, 20, 20), index, np.uint8))
        write_image(f"set/masks/{index}.png", np.tri(20, dtype=bool))
    assert run_init(cli)["pages"] == "channels"
    assert "20x20x5" in cli.run("check", "net.yaml").stdout


def test_palettes_in_different_orders_are_matched_by_color(cli):
    masks = write_block_images()
    for index, mask in enumerate(masks):
        image = Image.fromarray((mask + index) % 3)
        image.putpalette(np.roll(COLORS, index, 0).tobytes())
        write_image(f"set/masks/{index}.png", image)
    options = run_init(cli)
    assert options["labels"] == [0, "#00c800", "#dc0000"]
    assert np.array_equal(load_class_ids(options, 3), masks)
    assert np.array_equal(load_class_ids(options | {"labels": [0, 1, 2]}, 3), masks)


@pytest.mark.parametrize("defect", ["jpeg", "blur", "gray jpeg"])
def test_noise_and_soft_edges_are_not_classes(cli, defect):
    masks = write_block_images()
    for index, mask in enumerate(masks):
        image = Image.fromarray(mask * 120 if "gray" in defect else COLORS[mask])
        if defect == "blur":
            write_image(f"set/masks/{index}.png", image.filter(ImageFilter.GaussianBlur(0.5 + index / 100)))
        else:
            write_image(f"set/masks/{index}.jpg", image, quality=90, subsampling=0)
    options = run_init(cli)
    assert len(options["labels"]) == 3
    class_ids = load_class_ids(options, 3)
    assert (class_ids == masks).mean() > 0.85
    assert (class_ids == masks)[class_ids >= 0].mean() > 0.99


def test_class_ids_blurred_by_jpeg_are_rejected(cli):
    for index, mask in enumerate(write_block_images()):
        write_image(f"set/masks/{index}.jpg", mask)
    assert "JPEG" in cli.run_failing("init", "set", "--out", "net.yaml")


@pytest.mark.parametrize("is_colored", [False, True])
def test_instance_masks_give_two_classes(cli, is_colored):
    rng = np.random.default_rng(0)
    masks = np.zeros((12, 32, 32), np.uint8)
    for index, mask in enumerate(masks):
        for instance_id, cell in enumerate(rng.permutation(16)[: 1 + index % 4], start=1):
            mask[cell // 4 * 8 :, cell % 4 * 8 :][:6, :6] = instance_id
        colors = rng.integers(1, 256, (5, 3), np.uint8)
        colors[0] = 0
        write_image(f"set/images/{index}.png", mask)
        write_image(f"set/masks/{index}.png", colors[mask] if is_colored else mask)
    assert np.array_equal(load_class_ids(run_init(cli), 2), masks > 0)


def test_255_among_small_ids_is_ignored_and_the_background_is_excluded_from_the_mean(cli):
    for index, mask in enumerate(write_block_images()):
        mask[0] = 255
        write_image(f"set/masks/{index}.png", mask)
    options = run_init(cli, "data.background=0")
    assert (options["labels"], options["ignore"]) == ([0, 1, 2], 255)
    train(cli, 1)
    assert minidl.load("run").pipeline.first_task.get_background_index() == 0


@pytest.mark.parametrize("annotation_format", ["labelme", "yolo"])
def test_annotations_are_learned_by_class_name(cli, annotation_format):
    masks = write_block_images()
    for index, mask in enumerate(masks):
        shapes, lines = [], []
        for class_index, name in enumerate(("bolt", "nut")):
            corners = np.argwhere(mask == class_index + 1)[[0, -1], ::-1]
            shapes.append({"label": name, "shape_type": "rectangle", "points": corners.tolist()})
            (left, top), (right, bottom) = (corners + np.array([[0], [1]])) / 32
            lines.append(f"{class_index} {left} {top} {right} {top} {right} {bottom} {left} {bottom}\n")
        if annotation_format == "labelme":
            write_json(f"set/images/{index}.json", {"shapes": shapes})
        else:
            make_parent(f"set/labels/{index}.txt").write_text("".join(lines))
            Path("set/data.yaml").write_text("names: [bolt, nut]\n")
    options = run_init(cli)
    assert (options["layout"], options["classes"]) == ("annotations", ["background", "bolt", "nut"])
    assert np.array_equal(load_class_ids(options, 3), masks)
    train(cli, 1)
    assert "bolt" in cli.run("eval", "run", "set", "--json").stdout


def test_masks_in_a_directory_of_any_name_never_become_a_class(cli):
    rng = np.random.default_rng(0)
    for index in range(6):
        image, mask = generate_squares(rng, (24, 24))
        write_image(f"set/x/{index}.png", image)
        write_image(f"set/y/{index}.png", mask)
    assert "--masks" in cli.run_failing("init", "set", "--out", "net.yaml")
    assert run_init(cli, "--masks", "set/y")["type"] == "masks"


def test_other_data_may_have_another_layout(cli):
    write_images_with_masks(Path("set"), 4)
    image, mask = generate_squares(np.random.default_rng(1), (16, 16))
    write_image("new/a.png", image)
    write_image("new/a_mask.png", mask)
    assert run_init(cli)["layout"] == "directories"
    train(cli, 1)
    assert cli.evaluate("new")["samples"] == 1
