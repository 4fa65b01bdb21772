"""The segmentation layouts that tools and sites export."""

from pathlib import Path

import numpy as np
import pytest
from support.media_files import make_parent, write_image, write_json

from minidl.data.sources.masks.layout import list_masks
from minidl.errors import UserError

NOISE = np.random.default_rng(0).integers(0, 256, (12, 12), np.uint8)
MASK = NOISE // 128


def write_files(root, patterns, pixels=NOISE):
    """Write two images for each of the space-separated `patterns`, and return their paths."""
    return [
        str(write_image(root / pattern.format(number), pixels))
        for pattern in patterns.split()
        for number in (1, 2)
    ]


def make_coco(category):
    return {
        "images": [{"id": number, "file_name": f"{number}.jpg"} for number in (1, 2)],
        "categories": [{"id": 7, **category}],
        "annotations": [{"image_id": 2, "category_id": 7, "segmentation": [[0, 0, 5, 0, 5, 5]]}],
    }


def list_labels(pairs):
    return [[region.label for region in pair.annotation.regions] for pair in pairs]


@pytest.mark.parametrize(
    ("image_pattern", "mask_pattern", "other_pattern"),
    [  # @ stands for a split
        ("{}.jpg", "{}.png", ""),
        ("@/{}.jpg", "@annot/{}.png", "test/{}.jpg"),
        ("@/{}.jpg", "@_masks/{}_mask.gif", ""),
        ("@/{}.jpg", "@/{}_mask.png", ""),
        ("@/{}_sat.jpg", "@/{}_mask.png", "test/{}_sat.jpg"),
        ("images/@/{}.jpg", "masks/@/{}.png", "images/test/{}.jpg"),
        ("set/@/images/{}.jpg", "set/@/labels/{}.png", "set/test/images/{}.jpg"),
        ("img_dir/@/{}.jpg", "ann_dir/@/{}.png", ""),
        ("@_images/image_{}.tif", "@_labels/label_{}.tif", ""),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png", "SegmentationObject/{}.png"),
        ("PNGImages/{}.png", "PedMasks/{}_mask.png", ""),
        ("Original/{}.png", "Ground_Truth/{}.png", ""),
        ("benign/benign({}).png", "benign/benign({})_mask.png", ""),
        ("images/case{}/slice.png", "masks/case{}/slice.png", ""),
        ("@/{}.png", "@_labels/{}_L.png", ""),
        ("case{}/image.png", "case{}/mask.png", ""),
    ],
)
def test_masks_are_paired_with_their_images(
    tmp_path, diagnostics, image_pattern, mask_pattern, other_pattern
):
    expected = {}
    for split in ("train", "val") if "@" in image_pattern else ["train"]:
        image_paths = write_files(tmp_path, image_pattern.replace("@", split))
        mask_paths = write_files(tmp_path, mask_pattern.replace("@", split), MASK)
        expected[split] = [
            (image, (mask,), None) for image, mask in zip(image_paths, mask_paths, strict=True)
        ]
    write_files(tmp_path, other_pattern)
    listing = list_masks(tmp_path)
    assert listing.splits == expected
    assert not listing.errors
    assert list_masks(tmp_path, None, listing.layout, listing.pairing) == listing
    listing.report_diagnostics()
    assert [diagnostic.code for diagnostic in diagnostics] == (["files-unused"] if other_pattern else [])


@pytest.mark.parametrize(
    ("image_pattern", "mask_patterns"),
    [
        ("a ({}).png", "a ({})_mask.png|a ({})_mask_1.png|a ({})_mask_2.png"),
        ("images/{}.png", "masks/{}_1.png|masks/{}_2.png"),
        ("case{}/image.png", "case{}/mask1.png|case{}/mask2.png"),
        ("case{0}/images/a{0}.png", "case{0}/masks/b{0}x.png|case{0}/masks/c{0}x.png"),
    ],
)
def test_image_may_have_several_masks(tmp_path, image_pattern, mask_patterns):
    expected = []
    for number in (1, 2):
        image_path = write_image(tmp_path / image_pattern.format(number), NOISE)
        mask_paths = [
            write_image(tmp_path / name, MASK) for name in mask_patterns.format(*[number] * 3).split("|")
        ]
        expected.append((str(image_path), tuple(map(str, mask_paths)), None))
    listing = list_masks(tmp_path)
    assert listing.pairs == expected
    assert not listing.errors


def test_mask_of_a_missing_image_is_not_merged(tmp_path):
    write_files(tmp_path, "images/{}.png")
    write_files(tmp_path, "masks/{}.png masks/{}_2.png", MASK)
    assert len(list_masks(tmp_path).errors) == 2


def test_one_mask_for_each_class_is_not_merged(tmp_path):
    write_files(tmp_path, "case{}/images/scan.png")
    write_files(tmp_path, "case{}/masks/liver.png case{}/masks/tumor.png", MASK)
    assert list_masks(tmp_path) is None


def test_given_layout_is_followed_without_inference(tmp_path):
    write_files(tmp_path, "{}.jpg {}_mask.png")  # no one would infer that noise is a mask
    assert list_masks(tmp_path) is None
    assert len(list_masks(tmp_path, None, "file_names", "path").pairs) == 2
    assert list_masks(tmp_path, None, "directories", "path") is None


def test_masks_beside_the_image_directory(tmp_path):
    write_files(tmp_path, "images/{}.jpg masks/{}.png")
    listing = list_masks(tmp_path / "images")
    assert (listing.layout, len(listing.pairs)) == ("sibling", 2)


def test_copy_in_another_format_is_not_a_mask(tmp_path):
    write_files(tmp_path, "a/{}.bmp a/{}.png b/{}.bmp b/{}.png", MASK * 255)
    assert list_masks(tmp_path) is None


def test_voc_lists_give_the_splits(tmp_path):
    write_files(tmp_path, "JPEGImages/a{}.jpg JPEGImages/b{}.jpg JPEGImages/c{}.jpg")
    write_files(tmp_path, "SegmentationClass/a{}.png SegmentationClass/b{}.png", MASK)
    for name, text in {"train": "a1\r\na2\r\nb1\r\n", "val": "b2\n", "trainval": "a1\na2\nb1\nb2\n"}.items():
        make_parent(tmp_path / f"ImageSets/Segmentation/{name}.txt").write_text(text)
    listing = list_masks(tmp_path)
    stems = {
        split: [Path(pair.mask_paths[0]).stem for pair in pairs] for split, pairs in listing.splits.items()
    }
    assert stems == {"train": ["a1", "a2", "b1"], "val": ["b2"]}
    assert not listing.errors


@pytest.mark.parametrize(
    ("image_directory", "coco_path"),
    [("@", "@/_annotations.coco.json"), ("@2017", "annotations/instances_@2017.json")],
)
def test_coco_files_are_paired_with_their_images(tmp_path, image_directory, coco_path):
    for split in ("train", "val"):
        write_files(tmp_path / image_directory.replace("@", split), "{}.jpg")
        write_json(tmp_path / coco_path.replace("@", split), make_coco({"name": split}))
    labels = {split: list_labels(pairs) for split, pairs in list_masks(tmp_path).splits.items()}
    assert labels == {"train": [[], ["train"]], "val": [[], ["val"]]}


def test_official_coco_uses_the_instances(tmp_path, diagnostics):
    write_files(tmp_path, "train2017/{}.jpg")
    write_json(tmp_path / "annotations/captions_train2017.json", {"images": [], "annotations": []})
    write_json(tmp_path / "annotations/instances_train2017.json", make_coco({"name": "cup"}))
    write_json(tmp_path / "annotations/stuff_train2017.json", make_coco({"name": "sky"}))
    write_json(
        tmp_path / "annotations/person_keypoints_train2017.json",
        make_coco({"name": "person", "keypoints": ["nose"]}),
    )
    listing = list_masks(tmp_path)
    assert list_labels(listing.pairs) == [[], ["cup"]]
    assert not listing.errors
    listing.report_diagnostics()
    assert "person_keypoints" in diagnostics[0].message


@pytest.mark.parametrize("directory", ["{role}/{split}", "{split}/{role}"])
def test_yolo_polygons_are_paired_and_named(tmp_path, diagnostics, directory):
    for split in ("train", "val"):
        write_files(tmp_path / directory.format(role="images", split=split), "{}.jpg")
        make_parent(tmp_path / directory.format(role="labels", split=split) / "2.txt").write_text(
            "1 0 0 .5 0 .5 .5\n"
        )
    (tmp_path / "data.yaml").write_text("names: [bolt, nut]\n")
    listing = list_masks(tmp_path)
    assert [list_labels(pairs) for pairs in listing.splits.values()] == [[[], ["nut"]]] * 2
    listing.report_diagnostics()
    assert [diagnostic.code for diagnostic in diagnostics] == ["images-unlabeled"]
    (tmp_path / "data.yaml").write_text("names: [person]\nkpt_shape: [1, 2]\n")
    with pytest.raises(UserError, match=r"data\.yaml.*keypoints"):
        list_masks(tmp_path)


def test_yolo_boxes_are_not_masks(tmp_path):
    write_files(tmp_path, "images/{}.jpg")
    make_parent(tmp_path / "labels/1.txt").write_text("0 .5 .5 .2 .2\n")
    assert list_masks(tmp_path) is None
