import numpy as np
import pytest
from support.datasets import (
    encode_idx,
    generate_cifar_files,
    generate_idx_files,
    get_all_samples,
    load_test_data,
    save_arrays,
    write_files,
)

import minidl
from minidl.errors import UserError
from minidl.utils import chunks

UNSCALED = {"mean": [0], "std": [1], "validation": 0}


def test_an_idx_directory_keeps_its_test_split_out_of_training(tmp_path):
    data = load_test_data({"type": "idx", "path": write_files(tmp_path, generate_idx_files())}, (20,), (3,))
    assert (len(data.train) + len(data.val), len(data.test)) == (30, 30)
    assert data.test.get_name(4) == "test image 4" and len(data.pipeline.encoders["x"].mean) == 1
    (tmp_path / "t10k-labels-idx1-ubyte.gz").write_bytes(encode_idx(np.zeros(29, np.uint8)))
    with pytest.raises(UserError, match=r"has 30 samples, but .* has 29"):
        load_test_data({"type": "idx", "path": tmp_path}, (20,), (3,))
    (tmp_path / "t10k-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(UserError, match="no labels file"):
        load_test_data({"type": "idx", "path": tmp_path}, (20,), (3,))


def test_cifar_records_are_a_label_and_three_planes(tmp_path, diagnostics):
    files, planes = generate_cifar_files()
    options = {"type": "cifar", "path": write_files(tmp_path, files), **UNSCALED}
    data = load_test_data(options, (32, 32, 3), (2,))
    x, y = get_all_samples(data.test)
    assert np.array_equal(x, planes.transpose(0, 2, 3, 1)) and y.tolist() == [0, 1, 0, 1]
    assert data.pipeline.classes == ["cat", "dog"] and len(data.train) == 20
    (tmp_path / "test_batch.bin").write_bytes(files["test_batch.bin"][:-1])
    with pytest.raises(UserError, match=r"test_batch\.bin is damaged"):
        load_test_data(options, (32, 32, 3), (2,))


@pytest.mark.parametrize("order", "CF")
def test_npy_files_stay_on_disk_and_may_have_channels_first(tmp_path, monkeypatch, order):
    monkeypatch.setattr(chunks, "MAX_RESIDENT_BYTES", 0)
    monkeypatch.setattr(chunks, "CHUNK_ELEMENT_COUNT", 100)
    signals = np.random.default_rng(0).normal(size=(12, 2, 30)).astype(np.float32, order)
    for split_name in ("train", "test"):
        np.save(tmp_path / f"X_{split_name}.npy", signals)
        np.save(tmp_path / f"y_{split_name}.npy", np.array(["walk", "run"] * 6))
    data = load_test_data({"type": "arrays", "path": tmp_path, **UNSCALED}, (30, 2), (2,))
    assert chunks.get_mapped_file(data.train.samples.inputs["x"]) is not None
    x, y = get_all_samples(data.test)
    assert np.array_equal(x, signals.swapaxes(1, 2)) and y.tolist() == [1, 0] * 6
    assert load_test_data({"type": "arrays", "path": tmp_path / "X_test.npy"}, (30, 2), (2,)).test is None


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": [[1.0], [np.nan]], "y": [0, 1]}, r"x\[1\]: the inputs hold a NaN"),
        ({"x": [[1.0], [2.0]], "y": [0, 1, 1]}, "one entry for each sample"),
        ({"x": [[1.0], [2.0]], "y": [0, 0.5]}, r"x\[1\]: the label 0.5 "),
        ({"x": [["a"], ["b"]], "y": [0, 1]}, "must be numbers"),
        ({"x": np.array([{}, {}]), "y": [0, 1]}, "Python objects"),
        ({"first": [1], "second": [1]}, "name the inputs with data.inputs"),
        ({"x": [1], "second": [1]}, "name them with data.target"),
    ],
)
def test_invalid_arrays_are_rejected_by_name(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(UserError, match=message):
        load_test_data({"type": "arrays", "path": tmp_path / "data.npz"}, (1,), (2,))


def test_text_named_npy_gets_no_advice_to_unpickle(tmp_path):
    for name in ("x.npy", "y.npy"):
        (tmp_path / name).write_text("1,2,3\n")
    with pytest.raises(UserError, match=r"x\.npy: it is not in NumPy's format"):
        load_test_data({"type": "arrays", "path": tmp_path}, (1,), (2,))


def test_training_from_disk_gives_the_weights_of_training_from_memory(tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(30, 16, 16, 3)).astype(np.float32))
    np.save(tmp_path / "y.npy", np.arange(30) % 2)
    config = {
        "layers": [
            {"type": "data", "image_conf": {"channels": 3, "img_size": 16}},
            {"type": "fc", "size": 2},
        ],
        "train": {"batch_size": 7, "epochs": 2},
        "data": {"type": "arrays", "path": str(tmp_path)},
    }
    expected = minidl.train(config, tmp_path / "memory", quiet=True).state_dict()
    monkeypatch.setattr(chunks, "MAX_RESIDENT_BYTES", 0)
    np.testing.assert_equal(minidl.train(config, tmp_path / "disk", quiet=True).state_dict(), expected)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("is_large", [False, True])
def test_an_array_that_is_rewritten_while_in_use(tmp_path, monkeypatch, order, is_large):
    if is_large:
        monkeypatch.setattr(chunks, "MAX_RESIDENT_BYTES", 0)
    np.save(tmp_path / "x.npy", np.random.default_rng(0).integers(0, 256, (200, 9, 9), "u1").copy(order))
    np.save(tmp_path / "y.npy", np.arange(200) % 2)
    data = {"type": "arrays", "path": tmp_path, "augment": {"shift": 1}}  # so each batch is read anew
    split = load_test_data(data, (9, 9, 1), (2,)).train
    expected = get_all_samples(split)[0].copy()
    np.save(tmp_path / "x.npy", np.zeros(3))
    if is_large:
        with pytest.raises(UserError, match=r"x\.npy was changed while it was in use"):
            get_all_samples(split)
    else:  # it was read in, so the run goes on with the data that it began with
        np.testing.assert_array_equal(get_all_samples(split)[0], expected)


@pytest.mark.parametrize(
    "view", [np.s_[:], np.s_[3:], np.s_[::2], np.s_[::-1], np.s_[:, 1], np.s_[..., ::-1]]
)
@pytest.mark.parametrize("transpose", [False, True])
def test_rows_of_any_view_of_a_large_file(tmp_path, monkeypatch, view, transpose):
    monkeypatch.setattr(chunks, "MAX_RESIDENT_BYTES", 0)
    np.save(tmp_path / "x.npy", values := np.arange(10 * 3 * 4 * 5.0).reshape(10, 3, 4, 5))
    mapped = chunks.load_memmap(np.load(tmp_path / "x.npy", mmap_mode="r"))
    mapped, values = (array[view].swapaxes(1, 2 if transpose else 1) for array in (mapped, values))
    np.testing.assert_array_equal(chunks.RowReader(mapped)(rows := np.array([4, 0, 2, 2])), values[rows])


def test_named_splits_take_precedence_over_the_whole_array(tmp_path):
    x = np.random.default_rng(0).normal(size=(100, 3))
    y = np.arange(100) % 2
    options = save_arrays(tmp_path, x_train=x[:70], y_train=y[:70], x_test=x[70:], y_test=y[70:], x=x, y=y)
    names = [name for name, _ in load_test_data(options, (3,), (2,)).list_assignments()]
    assert len(names) == 100
    assert not any(name.startswith("x[") for name in names)


def test_the_named_file_of_targets_is_used(cli, tmp_path):
    x = np.random.default_rng(0).normal(size=(60, 3))
    for directory, labels in (("old", ["a", "b"]), ("fixed", ["yes", "no"])):
        (tmp_path / directory).mkdir()
        np.save(f"{directory}/y.npy", np.array(labels * 30))
    np.save("old/x.npy", x)
    cli.init_and_train("old/x.npy", "--target", "fixed/y.npy", overrides=["train.epochs=1"])
    assert minidl.load("run").predict(x).classes == ["no", "yes"]


def test_a_config_without_a_path_names_the_option():
    with pytest.raises(UserError, match=r"data\.path"):
        load_test_data({"type": "arrays"}, (1,), (2,))
