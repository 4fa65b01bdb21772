"""Every annotation format gives the boxes that were drawn, and a bad box is named with its file and line."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.box_datasets import draw_scenes, make_detector_config, write_box_dataset

from minidl.config import load_config
from minidl.data.source import InitOptions, detect_source_type
from minidl.diagnostics import collect_diagnostics
from minidl.errors import UserError
from minidl.tasks.boxes import unpack_targets
from minidl.training.data_loading import load_config_data

FORMATS = ["voc", "coco", "yolo", "yolo_polygons", "labelme"]


def load_boxes(root, **options):
    return load_config_data(load_config(make_detector_config(root, **options)))


def read_objects(split):
    """Return each image's (class, xmin, ymin, xmax, ymax) rows, by its stem."""
    targets = np.split(split.get_targets(np.arange(len(split)))["output"], split.first_indices[1:])
    return {
        Path(name).stem: unpack_targets(tiles).objects[:, [4, 0, 1, 2, 3]]
        for name, tiles in zip(split.iterate_names(), targets, strict=True)
    }


def write_with_object(root, file_format, box):
    """Write a data set in which the second object of the image s0_0, of 64x48 pixels, has `box`."""
    scenes = draw_scenes(4)
    pixels, objects = scenes["s0_0"]
    scenes["s0_0"] = pixels, [objects[0], (0, *box)]
    write_box_dataset(root, file_format, train=scenes, val=draw_scenes(2, seed=1))
    if file_format == "coco":
        lines = (root / "annotations/instances_train.json").read_text().splitlines()
        box_lines = [number for number, line in enumerate(lines, start=1) if '"bbox"' in line]
        return f"instances_train.json:{box_lines[1]}"
    return {"voc": "s0_0.xml:4", "yolo": "s0_0.txt:2"}[file_format]


@pytest.mark.parametrize("file_format", FORMATS)
@pytest.mark.parametrize("options", [{}, {"resize": "tile", "zoom": 3}])
def test_each_format_gives_the_drawn_boxes(tmp_path, file_format, options):
    splits = {"train": draw_scenes(6, size=(50, 70)), "val": draw_scenes(5, seed=1)}
    data = load_boxes(write_box_dataset(tmp_path, file_format, **splits), **options)
    assert data.pipeline.classes == ["blue", "red"]
    for name, scenes in splits.items():
        objects = read_objects(data.get_splits()[name])
        assert objects.keys() == scenes.keys()
        for stem, (_, expected) in scenes.items():
            np.testing.assert_allclose(objects[stem], np.reshape(expected, (-1, 5)), atol=1e-9)


@pytest.mark.parametrize(
    ("file_format", "task", "expected"),
    [
        *((name, None, "boxes") for name in ("voc", "coco", "yolo")),
        ("yolo_polygons", None, "masks"),
        ("yolo_polygons", "detection", "boxes"),
        ("labelme", "detection", "boxes"),
        ("yolo_polygons", "segmentation", "masks"),
    ],
)
def test_boxes_mean_detection_and_the_task_decides(tmp_path, file_format, task, expected):
    write_box_dataset(tmp_path, file_format, train=draw_scenes(3))
    assert detect_source_type(InitOptions(tmp_path, task=task)).type == expected


def test_coco_polygons_that_only_repeat_the_boxes_mean_detection(tmp_path):
    path = write_box_dataset(tmp_path, "coco", train=draw_scenes(3)) / "annotations/instances_train.json"
    content = json.loads(path.read_text())
    for expected, cut in (("boxes", 0), ("masks", 3)):
        for instance in content["annotations"]:
            x, y, width, height = instance["bbox"]
            instance["segmentation"] = [[x + cut, y, x + width, y, x + width, y + height, x, y + height]]
        path.write_text(json.dumps(content))
        assert detect_source_type(InitOptions(tmp_path)).type == expected


def test_mask_files_beside_voc_boxes_mean_segmentation(tmp_path):
    scenes = draw_scenes(6)
    write_box_dataset(tmp_path, "voc", train=scenes)
    (tmp_path / "SegmentationClass").mkdir()
    for stem in scenes:
        Image.fromarray(np.eye(48, 64, dtype=np.uint8)).save(tmp_path / f"SegmentationClass/{stem}.png")
    assert detect_source_type(InitOptions(tmp_path)).type == "masks"
    assert read_objects(load_boxes(tmp_path, validation=0).train).keys() == scenes.keys()


@pytest.mark.parametrize("file_format", ["voc", "coco", "yolo"])
@pytest.mark.parametrize(("box", "cause"), [((70, 5, 80, 15), "outside"), ((30, 5, 20, 15), "negative size")])
def test_an_invalid_box_is_named_with_its_line(tmp_path, diagnostics, file_format, box, cause):
    location = write_with_object(tmp_path, file_format, box)
    with pytest.raises(UserError, match=f"{location}\\b.*{cause}"):
        load_boxes(tmp_path)
    assert list(read_objects(load_boxes(tmp_path, skip_unreadable=True).train)) == ["s0_1", "s0_2", "s0_3"]
    assert "files-unreadable" in {diagnostic.code for diagnostic in diagnostics}


@pytest.mark.parametrize("file_format", ["voc", "coco", "yolo"])
def test_a_box_that_is_partly_outside_is_clipped_and_named_at_every_read(tmp_path, file_format):
    location = write_with_object(tmp_path, file_format, (50, 5, 80, 15))
    for _ in range(2):
        with collect_diagnostics() as diagnostics:
            objects = read_objects(load_boxes(tmp_path).train)
        np.testing.assert_allclose(objects["s0_0"][1], [0, 50, 5, 64, 15])
        assert [location in entry.message for entry in diagnostics if entry.code == "boxes-clipped"] == [True]


def test_a_box_without_an_area_is_skipped(tmp_path, diagnostics):
    write_with_object(tmp_path, "coco", (20, 5, 20, 15))
    assert len(read_objects(load_boxes(tmp_path).train)["s0_0"]) == 1
    assert "boxes-empty" in {diagnostic.code for diagnostic in diagnostics}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<width>64", "<width>640", "annotated at 640x48"),
        ("<xmin>", "<xmin>x", "s0_0.xml:3.*four numbers"),
        ("</annotation>", "", "s0_0.xml cannot be read"),
        ("<name>", "<name>light ", "s0_0.xml:3: unknown class"),
    ],
)
def test_a_damaged_voc_file_is_named(tmp_path, old, new, message):
    path = write_box_dataset(tmp_path, "voc", train=draw_scenes(4)) / "Annotations/s0_0.xml"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        load_boxes(tmp_path, classes=["blue", "red"])


def test_yolo_boxes_in_pixels_are_rejected_by_line(tmp_path):
    write_box_dataset(tmp_path, "yolo", train=draw_scenes(2))
    for path in tmp_path.glob("labels/train/*"):
        path.write_text("0 20 20 10 10")
    with pytest.raises(UserError, match=r"s0_0.txt:1: expected .* from 0 to 1"):
        detect_source_type(InitOptions(tmp_path))


@pytest.mark.parametrize("file_format", ["voc", "yolo"])
def test_an_image_without_a_label_file_has_no_objects(tmp_path, diagnostics, file_format):
    write_box_dataset(tmp_path, file_format, train=draw_scenes(6))
    next(tmp_path.glob("**/s0_4.[tx]*")).unlink()
    assert len(read_objects(load_boxes(tmp_path, validation=0).train)["s0_4"]) == 0
    assert "images-unlabeled" in {diagnostic.code for diagnostic in diagnostics}


def test_voc_trainval_is_the_training_split_unless_it_is_divided(tmp_path):
    write_box_dataset(tmp_path, "voc", trainval=draw_scenes(6), test=draw_scenes(2, seed=1))
    data = load_boxes(tmp_path, validation=0)
    assert (len(data.train), len(data.test)) == (6, 2)
    (tmp_path / "ImageSets/Main/val.txt").write_text("s0_1\r\ns0_2\r\n")
    assert list(read_objects(load_boxes(tmp_path).val)) == ["s0_1", "s0_2"]


@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((48, 64), {"augment": {"flip": True, "vertical_flip": True, "shift": 3}}),
        ((64, 64), {"augment": {"turns": True, "flip": True, "crop": 0.7}}),
        ((40, 80), {"augment": {"rotate": 180, "flip": True}}),
        ((64, 64), {"augment": {"rotate": 40, "turns": True, "crop": 0.8}}),
        ((40, 80), {"augment": {"flip": True}, "resize": "stretch"}),
        ((48, 64), {"augment": {"flip": True}, "resize": "tile", "zoom": 0.8}),
    ],
)
def test_the_loss_targets_follow_the_augmented_pixels(tmp_path, size, options):
    """An ellipse's bounding box is measured in the network's input, whatever has been done to the image."""
    y, x = np.mgrid[:60, :70] + 0.5
    pixels = np.zeros((60, 70, 3), np.uint8)
    pixels[((x - 38) / 14) ** 2 + ((y - 27) / 8) ** 2 <= 1] = 255
    scenes = {"a": (pixels, [(0, 24, 19, 52, 35)]), "b": (255 - pixels, [(1, 0, 0, 9, 9)])}
    write_box_dataset(tmp_path, "voc", train=scenes)
    data = load_boxes(tmp_path, size=size, validation=0, mean=[0], std=[255], **options)
    for epoch in range(12):
        inputs, targets = data.train.get_batch(np.array([0]), epoch)
        rows, columns = np.nonzero(inputs["image"][0, ..., 0] > 0.5)
        expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        outputs = np.zeros((1, *data.pipeline.output_shape))
        outputs[..., :4] = targets["output"][..., :4]
        box = data.pipeline.first_task.interpret(outputs)[0, targets["output"][..., 5].argmax(), :4]
        np.testing.assert_allclose(box * np.tile(size[::-1], 2), expected, atol=1.2)
