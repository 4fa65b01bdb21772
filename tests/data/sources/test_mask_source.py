import shutil

import numpy as np
import pytest
from PIL import Image
from support.datasets import (
    count_classes,
    generate_squares,
    get_all_samples,
    load_test_data,
    write_images_with_masks,
)
from support.media_files import write_image

from minidl.errors import UserError


def load_masks(path, class_count=2, **options):
    options = {"type": "masks", "path": path, "mean": [0], "std": [1], "validation": 0, **options}
    return load_test_data(options, (16, 16, 1), (16, 16, class_count))


def load_class_ids(path, class_count=2, **options):
    return get_all_samples(load_masks(path, class_count, **options).train)[1]


def test_palette_gray_and_color_masks_give_the_same_class_ids(tmp_path):
    class_ids = np.random.default_rng(0).integers(0, 3, (16, 16), np.uint8)
    colors = np.array([[0, 0, 0], [0, 200, 0], [200, 0, 0]], np.uint8)
    palette_mask = Image.fromarray(class_ids)
    palette_mask.putpalette(colors.tobytes())
    masks = {
        "palette": palette_mask,
        "gray": class_ids * 100,
        "deep": class_ids * np.uint16(1000),
        "color": colors[class_ids],
    }
    for name, mask in masks.items():
        write_image(tmp_path / name / "images/a.jpg", class_ids)
        write_image(tmp_path / name / "masks/A_mask.png", mask)
        assert np.array_equal(load_class_ids(tmp_path / name, 3)[0], class_ids), name
    labels, _ = load_masks(tmp_path / "color", 3).pipeline.first_task.get_mask_labels()
    assert labels == [0, "#00c800", "#c80000"]


def test_255_is_a_class_unless_it_is_ignored(tmp_path):
    write_images_with_masks(tmp_path, 3)
    class_ids = load_class_ids(tmp_path)
    assert np.array_equal(class_ids[0] * 255, Image.open(tmp_path / "masks/0.png"))
    assert np.array_equal(load_class_ids(tmp_path, labels=[0, 1], ignore=255), -class_ids)
    with pytest.raises(UserError, match=r"0\.png: the mask holds 255"):
        load_masks(tmp_path, labels=[0, 1])


def test_soft_edges_require_a_threshold(tmp_path):
    ramp = np.arange(256, dtype=np.uint8).reshape(16, 16)
    write_image(tmp_path / "images/a.png", ramp)
    write_image(tmp_path / "masks/a.png", ramp)
    with pytest.raises(UserError, match=r"data\.threshold"):
        load_masks(tmp_path)
    assert np.array_equal(load_class_ids(tmp_path, threshold=128)[0], ramp >= 128)


def test_several_masks_of_one_image_are_merged(tmp_path, diagnostics):
    small, large, separate = np.zeros((3, 16, 16), np.uint8)
    small[2:4, 2:4] = 2
    large[:8, :8] = 1
    separate[12:, 12:] = 1
    write_image(tmp_path / "a.png", np.random.default_rng(0).integers(0, 256, (16, 16), np.uint8))
    for name, mask in {"a_mask": small, "a_mask_1": large, "a_mask_2": separate}.items():
        write_image(tmp_path / f"{name}.png", mask)
    assert np.array_equal(load_class_ids(tmp_path, 3)[0], np.maximum(small, large) + separate)
    assert "masks-merged" in [diagnostic.code for diagnostic in diagnostics]


def test_inferred_layout_is_returned_and_a_wrong_one_is_named(tmp_path):
    write_images_with_masks(tmp_path, 2)
    assert load_masks(tmp_path).inferred_options == {"layout": "directories", "pairing": "path"}
    with pytest.raises(UserError, match=r"data\.layout=annotations"):
        load_masks(tmp_path, layout="annotations")


@pytest.mark.parametrize("options", [{"resize": "stretch"}, {"zoom": 0.7}])
def test_resized_mask_gains_no_label_and_stays_aligned(tmp_path, options):
    _, is_inside = generate_squares(np.random.default_rng(0), (37, 29))
    write_image(tmp_path / "images/a.png", is_inside * np.uint8(200))
    write_image(tmp_path / "masks/a.png", is_inside * np.uint8(2))
    inputs, class_ids = get_all_samples(load_masks(tmp_path, 3, labels=[0, 1, 2], **options).train)
    assert set(class_ids[class_ids >= 0]) == {0, 2}
    assert ((inputs[..., 0] > 100) == (class_ids == 2))[class_ids >= 0].mean() > 0.95


def test_tiles_count_each_pixel_once_and_stay_with_their_image(tmp_path):
    write_images_with_masks(tmp_path, 6, size=(40, 11))
    data = load_masks(tmp_path, validation=0.3)
    assert (data.train.entry_count, data.val.entry_count, len(data.val)) == (4, 2, 6)
    assert sum(count_classes(data.val)) == 2 * 40 * 11


def test_unpaired_and_mismatched_files_are_all_named(tmp_path):
    write_images_with_masks(tmp_path, 5)
    (tmp_path / "masks/1.png").unlink()
    (tmp_path / "images/2.png").unlink()
    write_image(tmp_path / "masks/3.png", np.zeros((16, 15), np.uint8))
    with pytest.raises(UserError, match=r"(?s)2\.png: no image.*1\.png: no mask.*3\.png: the mask is 15x16"):
        load_masks(tmp_path)
    assert len(load_masks(tmp_path, skip_unreadable=True).train) == 2


@pytest.mark.parametrize("layout", ["{split}/{role}", "{role}/{split}"])
def test_splits_may_be_above_or_below_the_images_and_masks(tmp_path, layout):
    for count, split in enumerate(("val", "train"), start=1):
        directory = write_images_with_masks(tmp_path / "generated", count, seed=count)
        for role in ("images", "masks"):
            shutil.copytree(directory / role, tmp_path / "set" / layout.format(split=split, role=role))
    data = load_masks(tmp_path / "set")
    assert (len(data.train), len(data.val)) == (2, 1)
