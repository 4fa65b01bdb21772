import json
import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support.small_runs import resume_run, train_small_run

import minidl
from minidl.errors import UserError
from minidl.serialization.migration import FORMAT_VERSION
from minidl.serialization.model_file import ModelFile, read_model_file, write_model_file


@pytest.fixture(scope="module")
def original_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("original")
    train_small_run(run_directory)
    return run_directory


@pytest.fixture
def run(original_run, tmp_path):
    return Path(shutil.copytree(original_run, tmp_path / "run"))


def test_corrupted_files_raise_only_errors_that_name_them(run):
    path = run / "last.safetensors"
    rng = random.Random(0)
    original = path.read_bytes()
    header_size = int.from_bytes(original[:8], "little")
    for trial in range(1500):
        offset = rng.randrange(header_size if trial % 4 else len(original))
        byte = rng.choice([byte for byte in b'09a"{[,-\0\xff' if byte != original[offset]])
        corrupted = original[:offset]
        if trial % 10:
            corrupted += bytes([byte]) + original[offset + 1 :]
        path.write_bytes(corrupted)
        with pytest.raises(UserError, match=str(path)):
            minidl.load(path)
    with pytest.raises(UserError, match=str(path)):
        resume_run(run)


def replace_description(path, **changes):
    """Rewrite keys of a model file's description, with a valid checksum and no other processing."""
    contents = read_model_file(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("minidl.serialization.model_file._strip_paths", dict)
        write_model_file(
            path, ModelFile(contents.description | changes, contents.weights, {}), overwrite=True
        )


@pytest.mark.parametrize("key", ["config", "pipeline", "split", "validated"])
@pytest.mark.parametrize("value", [7, "digits", [1], {"a": 1}])
def test_valid_file_with_an_invalid_description_is_named(run, key, value):
    replace_description(run / "best.safetensors", **{key: value})
    with pytest.raises(UserError, match=r"best\.safetensors"):
        minidl.load(run)


def test_newer_foreign_and_missing_files(run):
    safetensors.numpy.save_file({"weight": np.ones(2)}, run / "bare.safetensors")
    with pytest.raises(UserError, match="not a minidl model"):
        minidl.load(run / "bare.safetensors")
    with pytest.raises(UserError, match="does not exist"):
        minidl.load(run / "none")
    replace_description(run / "best.safetensors", format=FORMAT_VERSION + 1)
    with pytest.raises(UserError, match=rf"best\.safetensors has format {FORMAT_VERSION + 1}, newer"):
        minidl.load(run)


@pytest.mark.parametrize(
    ("filename", "data"), [("model.onnx", b"\x08\x0a\x12\x07pytorch"), ("model", b"\x08\x08\x12\x06minidl")]
)
def test_onnx_file_is_named_as_such(tmp_path, filename, data):
    (tmp_path / filename).write_bytes(data)
    with pytest.raises(UserError, match="is an ONNX file"):
        minidl.load(tmp_path / filename)


def test_strided_arrays_are_saved_by_value(tmp_path):
    weights = {"a": np.arange(6.0).reshape(2, 3).T, "empty": np.zeros((0, 2))}
    write_model_file(tmp_path / "file", ModelFile({}, weights, {}))
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "file"), weights)


def test_tensors_of_the_best_model_are_a_plain_state_dict(run):
    tensors = safetensors.numpy.load_file(run / "best.safetensors")
    np.testing.assert_equal(tensors, minidl.load(run).state_dict())


@pytest.fixture
def private_run(cli, tmp_path):
    """A run whose data and pretrained weights are in a directory with a revealing name."""
    private_directory = tmp_path / "private-project"
    private_directory.mkdir()
    inputs = np.random.default_rng(0).normal(size=(60, 3))
    np.savez(private_directory / "data.npz", x=inputs, y=inputs[:, 0] > 0)
    config = {"layers": [{"type": "data", "size": 3}, {"name": "fc", "type": "fc", "size": 2}]}
    minidl.build(config).save(private_directory / "weights.safetensors")
    config["pretrained"] = str(private_directory / "weights.safetensors")
    config["data"] = {"type": "arrays", "path": str(private_directory / "data.npz")}
    return minidl.train(config, "run", ["train.epochs=2"], quiet=True)


def test_model_files_hold_no_absolute_paths(private_run, cli, tmp_path):
    private_run.save("trained.safetensors")
    minidl.load("run").save("loaded.safetensors")
    for path in ("run/best.safetensors", "run/last.safetensors", "trained.safetensors", "loaded.safetensors"):
        assert b"private-project" not in Path(path).read_bytes()
        assert bytes(tmp_path) not in Path(path).read_bytes()
    assert cli.evaluate()["samples"] > 0
    cli.run("train", "--resume", "run", "train.epochs=3")


def test_lone_model_files_keep_the_split(private_run, cli):
    expected = cli.evaluate()
    shutil.copy("run/best.safetensors", "copied.safetensors")
    pickle.loads(pickle.dumps(private_run)).save("saved.safetensors")
    shutil.rmtree("run")
    for path in ("copied.safetensors", "saved.safetensors"):
        assert "data.npz" in cli.run_failing("eval", path)
        result = cli.run("eval", path, "data.path=private-project/data.npz", "data.seed=5", "--json")
        assert json.loads(result.stdout) == expected


def test_model_loads_beside_an_unrelated_config(private_run):
    Path("run/config.yaml").write_text("another: [program")
    np.testing.assert_equal(minidl.load("run").state_dict(), private_run.state_dict())


@pytest.mark.parametrize("name", ["images", "masks", "pretrained_prefix", "sentences", "table_images"])
def test_saving_a_format_2_model_removes_its_absolute_paths(name, tmp_path):
    original_path = Path(__file__).parents[1] / "compat/format2" / name / "run/best.safetensors"
    minidl.load(original_path).save(tmp_path / "saved.safetensors")
    assert b'"/data/' in original_path.read_bytes()
    assert b'"/data/' not in (tmp_path / "saved.safetensors").read_bytes()
