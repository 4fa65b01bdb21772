import threading
from pathlib import Path

import numpy as np
import pytest

from minidl import kernels
from minidl.data import Manifest, Samples
from minidl.data.manifest import concatenate_manifests, zip_manifests
from minidl.data.workers import has_small_files, map_in_threads
from minidl.diagnostics import report_warning
from minidl.errors import UserError


def decode_count(count):
    """Return `count` rows that hold `count`."""
    if count < 1:
        raise UserError(f"entry {count} is invalid")
    return Samples(np.full((count, 1), count))


def create_manifest(counts):
    return Manifest.from_references("audio", list(map(str, counts)), counts, decode_count)


def test_the_rows_of_an_entry_stay_in_one_batch():
    manifest = concatenate_manifests([create_manifest([1, 3, 2]), create_manifest([1])])
    assert manifest.names == ["1", "3", "2", "1"]
    batches = list(manifest.decode_batches(3))
    assert [batch.count_rows_per_entry().tolist() for batch in batches] == [[1, 3], [2], [1]]
    assert batches[0].inputs["audio"].ravel().tolist() == [1, 3, 3, 3]


def test_one_error_names_every_entry_that_cannot_be_decoded():
    with pytest.raises(UserError, match=r"(?s)entry 0 .*entry -1 "):
        list(create_manifest([1, 0, 2, -1]).decode_batches(2))


def test_a_table_row_is_repeated_for_each_window_of_another_input():
    rows = Manifest.from_arrays("row", ["first", "second"], [np.array([[10], [20]])])
    (batch,) = zip_manifests({"audio": create_manifest([2, 1]), "row": rows}).decode_batches(8)
    assert batch.inputs["row"].ravel().tolist() == [10, 10, 20]
    assert batch.origins.tolist() == [0, 0, 1]
    with pytest.raises(UserError, match="'audio': 1, 'row': 2"):
        zip_manifests({"audio": create_manifest([2]), "row": rows})


def test_workers_keep_the_order_and_report_to_the_callers_handler(diagnostics):
    def square_number(number):
        if number % 500 == 0:
            report_warning("from-worker", str(number))
        return number**2

    with kernels.override_settings(None, 2):
        assert list(map_in_threads(square_number, range(1500), "squaring")) == [n**2 for n in range(1500)]
    assert sorted(diagnostic.message for diagnostic in diagnostics) == ["0", "1000", "500"]


@pytest.mark.parametrize(("byte_count", "is_small"), [(100, True), (2**17, False)])
def test_small_files_are_decoded_on_the_calling_thread(tmp_path, byte_count, is_small):
    paths = [str(tmp_path / f"{index}.wav") for index in range(3)]
    assert not has_small_files(paths)
    for path in paths:
        Path(path).write_bytes(bytes(byte_count))
    with kernels.override_settings(threads=2):
        threads = set(
            map_in_threads(lambda path: threading.get_ident(), paths, "", 0, has_small_files(paths))
        )
    assert (threads == {threading.get_ident()}) == is_small
