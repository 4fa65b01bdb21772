import os
import shutil

import numpy as np
import pytest
from PIL import Image
from support.datasets import count_classes, get_all_samples, load_test_data, write_class_directories
from support.media_files import write_image

from minidl.data.encoders.images import encoder
from minidl.data.loading import load_evaluation_split
from minidl.errors import UserError


def load_images(path, class_count=2, **options):
    return load_test_data({"type": "folders", "path": path, **options}, (12, 12, 3), (class_count,))


def test_classes_match_by_name_and_hidden_files_are_skipped(tmp_path, diagnostics):
    write_class_directories(tmp_path / "all", ["1", "2", "10", ".ipynb_checkpoints"])
    (tmp_path / "all/1/._0.png").write_bytes(b"resource fork")
    pipeline = load_images(tmp_path / "all", 3).pipeline
    assert pipeline.classes == ["1", "2", "10"]
    assert not diagnostics
    split = load_evaluation_split(
        write_class_directories(tmp_path / "some", ["2", "10"], 2), None, None, pipeline
    )
    assert get_all_samples(split)[1].tolist() == [1, 1, 2, 2]
    with pytest.raises(UserError, match=r"0\.png.*'3'"):
        load_evaluation_split(write_class_directories(tmp_path / "some", ["3"]), None, None, pipeline)


def test_split_directories_are_kept(tmp_path):
    for count, name in enumerate(("test", "Valid", "train"), start=1):
        write_class_directories(tmp_path / name, ["a", "b"], count, seed=count)
    data = load_images(tmp_path)
    assert (len(data.train), len(data.val), len(data.test)) == (6, 4, 2)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_16_bit_image_keeps_its_precision_beside_8_bit_ones(tmp_path, suffix):
    ramp = np.linspace(300, 4095, 144).astype(np.uint16).reshape(12, 12)
    write_image(write_class_directories(tmp_path, ["a"], 1) / "b" / f"ramp.{suffix}", ramp)
    inputs, _ = get_all_samples(load_images(tmp_path, mean=[0], std=[1], validation=0).train)
    np.testing.assert_allclose(inputs[1, ..., 0] * 257, ramp, rtol=1e-6)
    assert np.array_equal(inputs[0], Image.open(tmp_path / "a/0.png"))


def test_unreadable_files_are_all_named_and_skipped_only_on_request(tmp_path, diagnostics):
    write_class_directories(tmp_path, ["a", "b"])
    noise = np.random.default_rng(0).integers(0, 256, (54, 81, 3), np.uint8)
    content = write_image(tmp_path / "a/cut.jpg", noise).read_bytes()
    (tmp_path / "a/cut.jpg").write_bytes(content[: len(content) // 2])
    (tmp_path / "b/page.png").write_text("<html>")
    (tmp_path / "b/photo.heic").write_text("")
    with pytest.raises(UserError, match=r"(?s)2 files.*cut\.jpg.*truncated.*page\.png.*skip_unreadable"):
        load_images(tmp_path)
    assert count_classes(load_images(tmp_path, skip_unreadable=True, validation=0).train) == [8, 8]
    messages = {diagnostic.code: diagnostic.message for diagnostic in diagnostics}
    assert "cut.jpg" in messages["files-unreadable"]
    assert "page.png" in messages["files-unreadable"]
    assert "photo.heic" in messages["files-unsupported"]


@pytest.mark.posix
def test_files_are_decoded_once_and_again_after_any_change(tmp_path, monkeypatch):
    decoded_paths = []
    read_image_pages = encoder.read_image_pages

    def record_path(path, *arguments, **options):
        decoded_paths.append(path)
        return read_image_pages(path, *arguments, **options)

    monkeypatch.setattr(encoder, "read_image_pages", record_path)
    path = write_image(
        write_class_directories(tmp_path, ["a", "b"]) / "a/0.bmp", np.zeros((12, 12, 3), np.uint8)
    )
    fingerprint = load_images(tmp_path).fingerprint
    assert load_images(tmp_path).fingerprint == fingerprint
    assert len(decoded_paths) == 17
    status = path.stat()
    write_image(path, np.ones((12, 12, 3), np.uint8))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))  # the same size and modification time
    assert load_images(tmp_path).fingerprint != fingerprint


@pytest.mark.parametrize("seed", range(3))
def test_duplicates_and_groups_stay_in_one_split(tmp_path, seed):
    def collect_ids(split, get_id):
        return {get_id(os.path.relpath(name, tmp_path)) for name in split.iterate_names()}

    write_class_directories(tmp_path, ["a", "b"], 10)
    for number in range(10):
        shutil.copy(tmp_path / f"a/{number}.png", tmp_path / f"a/{number} copy.png")
    for group, get_id in ((None, lambda name: name[:3]), (r"/(\d)", lambda name: name[2])):
        data = load_images(tmp_path, seed=seed, validation=0.3, group=group)
        assert collect_ids(data.val, get_id)
        assert not collect_ids(data.train, get_id) & collect_ids(data.val, get_id)
