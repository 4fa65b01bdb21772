import errno
import os
import time

import numpy as np
import pytest
from support.datasets import get_all_samples, load_test_data, write_class_directories

import minidl
from minidl.data import Samples
from minidl.data.cache import decode_cached
from minidl.errors import UserError
from minidl.utils import system


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIDL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/pictures"


def load_images(directory):
    if not directory.exists():
        write_class_directories(directory, ["a", "b"], 4)
    return get_all_samples(load_test_data({"type": "folders", "path": directory}, (12, 12, 3), (2,)).train)[0]


def test_only_unused_entries_that_minidl_wrote_are_removed(tmp_path, cache):
    load_images(tmp_path / "first")
    load_images(tmp_path / "second")
    entry, shared = (path for path in cache.iterdir() if path.is_dir())
    user_files = [cache / "holiday/0.bin", cache / ("a" * 24) / "0.bin", shared / "notes.json"]
    for path in user_files:
        path.parent.mkdir(exist_ok=True)
        path.write_text("user data")
    for directory in cache.iterdir():
        os.utime(directory, (time.time() - 40 * 86400,) * 2)
    load_images(tmp_path / "third")
    assert all(path.read_text() == "user data" for path in user_files)
    assert not entry.exists() and not (shared / "0.bin").exists()


@pytest.mark.parametrize("pattern", ["*/*.bin", "*/*.json"])
def test_a_zeroed_entry_is_rebuilt(tmp_path, cache, pattern):
    expected = load_images(tmp_path / "data").copy()
    (file,) = cache.glob(pattern)
    file.write_bytes(bytes(file.stat().st_size))
    np.testing.assert_array_equal(load_images(tmp_path / "data"), expected)


def test_a_cache_on_a_file_system_that_cannot_lock_or_sync(tmp_path, cache, monkeypatch):
    def make_failing_function(number):
        def fail(*arguments, **options):
            raise OSError(number, os.strerror(number))

        return fail

    monkeypatch.setattr(system, "lock_descriptor", make_failing_function(errno.ENOLCK))
    monkeypatch.setattr(os, "fsync", make_failing_function(errno.EINVAL))
    np.testing.assert_array_equal(load_images(tmp_path / "data"), load_images(tmp_path / "data"))
    assert any(cache.glob("*/0.bin"))


def test_files_are_decoded_again_only_if_they_or_the_settings_or_the_release_change(
    tmp_path, cache, monkeypatch
):
    path = tmp_path / "file"
    path.write_bytes(b"ab")
    calls = []

    def decode_file(reference):
        calls.append(reference)
        return Samples(np.frombuffer(path.read_bytes(), np.uint8)[None])

    def count_calls(settings):
        assert (
            decode_cached([str(path)], decode_file, tmp_path, settings).inputs.tobytes() == path.read_bytes()
        )
        return len(calls)

    assert [count_calls("first"), count_calls("first"), count_calls("second")] == [1, 1, 2]
    path.write_bytes(b"abc")
    assert count_calls("second") == 3
    monkeypatch.setattr(minidl, "__version__", "999.0")
    assert count_calls("second") == 4


def test_rows_keep_their_reference_and_one_float_file_makes_all_float(tmp_path, cache):
    def decode_reference(reference):
        if reference == "bad":
            raise UserError("bad: unreadable")
        inputs = np.full((2, 3), 7, np.uint8) if reference == "tiled" else np.full((1, 3), 0.5)
        return Samples(inputs, np.arange(len(inputs)))

    samples = decode_cached(["tiled", "bad", "float"], decode_reference, tmp_path, None)
    assert samples.inputs.dtype == np.float32
    assert samples.inputs[:, 0].tolist() == [7, 7, 0.5]
    assert samples.targets.tolist() == [0, 1, 0]
    assert samples.origins.tolist() == [0, 0, 2]
    assert samples.name(2) == "float"
    assert samples.errors == ["bad: unreadable"]
