"""The class directories that tools and sites export."""

import numpy as np
import pytest
from support.media_files import make_parent, write_image

from minidl.data.listing import list_classes
from minidl.data.sources.masks.layout import list_masks
from minidl.errors import UserError
from minidl.formats.image import IMAGE_FILES

NOISE = np.random.default_rng(0).integers(0, 256, (12, 12), np.uint8)


def write_files(root, patterns):
    """Write two images for each of the space-separated `patterns`."""
    for pattern in patterns.split():
        for number in (1, 2):
            write_image(root / pattern.format(number), NOISE)


@pytest.mark.parametrize(
    ("directories", "split_names", "unlabeled_directory"),
    [
        ("training_set/training_set test_set/test_set", {"train", "test"}, ""),
        ("seg_train/seg_train seg_test/seg_test", {"train", "test"}, "seg_pred/seg_pred"),
        ("archive/data/TrainSet archive/data/valid", {"train", "val"}, "archive/data/test"),
        ("train2017 val2017", {"train", "val"}, "test/unknown"),
        ("PetImages", {"train"}, ""),
        ("images", {"train"}, ""),
    ],
)
def test_splits_and_wrappers_are_not_classes(
    tmp_path, diagnostics, directories, split_names, unlabeled_directory
):
    for directory in directories.split():
        write_files(tmp_path / directory, "cats/{}.jpg dogs/{}.jpg")
    if unlabeled_directory:
        write_files(tmp_path / unlabeled_directory, "{}.jpg")
    listings = list_classes(tmp_path, IMAGE_FILES)
    assert listings.keys() == split_names
    assert [diagnostic.code for diagnostic in diagnostics] == (
        ["files-unused"] if unlabeled_directory else []
    )
    for listing in listings.values():
        assert {name: len(paths) for name, paths in listing.paths_by_class.items()} == {"cats": 2, "dogs": 2}


@pytest.mark.parametrize(
    "names", ["car train", "control test", "mask no_mask", "face mask", "fast_train old_train"]
)
def test_classes_may_be_named_like_splits_or_masks(tmp_path, names):
    for name in names.split():
        write_files(tmp_path / "images" / name, "{}.png")
    assert list_masks(tmp_path) is None
    assert list(list_classes(tmp_path, IMAGE_FILES)["train"].paths_by_class) == names.split()


def test_classes_in_file_names(tmp_path, diagnostics):
    write_files(tmp_path, "train/cat.{}.jpg train/dog.{}.jpg test1/{}.jpg")
    listings = list_classes(tmp_path, IMAGE_FILES)
    assert list(listings) == ["train"]
    assert list(listings["train"].paths_by_class) == ["cat", "dog"]
    assert "test1" in diagnostics[0].message


def test_class_of_unsupported_files_is_reported_with_their_format(tmp_path, diagnostics):
    write_files(tmp_path, "a/{}.jpg b/{}.jpg")
    make_parent(tmp_path / "c/1.heic").touch()
    assert list(list_classes(tmp_path, IMAGE_FILES)["train"].paths_by_class) == ["a", "b"]
    assert [diagnostic.code for diagnostic in diagnostics] == ["class-directory-empty", "files-unsupported"]
    assert "HEIC" in diagnostics[1].message


def test_link_to_an_enclosing_directory_is_not_followed(tmp_path):
    write_files(tmp_path, "a/{}.jpg b/{}.jpg")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert len(list_classes(tmp_path, IMAGE_FILES)["train"].paths) == 4


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ("train/{}.jpg test/{}.jpg", r"train holds '1.jpg', '2.jpg', but no class directories"),
        ("train/a/{}.jpg train/b/{}.jpg extra/a/{}.jpg extra/b/{}.jpg", "extra is not among them"),
        ("images/a{}.jpg masks/b{}.png", "'images' is not a class"),
        ("a/images/{}.png a/masks/x{}.png b/images/{}.png b/masks/y{}.png", "'masks' is not a class"),
        ("train/images/{}.jpg valid/images/{}.jpg", "'images' is not a class"),
    ],
)
def test_unknown_layout_is_rejected(tmp_path, patterns, message):
    write_files(tmp_path, patterns)
    assert list_masks(tmp_path) is None
    with pytest.raises(UserError, match=message):
        list_classes(tmp_path, IMAGE_FILES)
