"""Every file is used or reported, and a file's prediction does not depend on how it is passed."""

import io
import re
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image
from support.media_files import make_chirp, make_parent, write_audio, write_columns, write_image

import minidl

SKIP_CODES = ("files-unused", "files-unsupported", "files-not-data", "files-unreadable")
FOREIGN_NAMES = ["LICENSE", "notes.txt", "scan.dcm", "memo.m4a", "photo.heic", "archive.zip"]


def write_sample(rng, modality, path):
    """Write a readable file, whose suffix is appended to `path`."""
    if modality == "audio":
        write_audio(f"{path}.{rng.choice(['wav', 'flac', 'ogg'])}", make_chirp(rng, "up"))
    elif modality == "series":
        write_columns(f"{path}.csv", {"x": rng.random(20), "y": rng.random(20)})
    else:
        write_image(
            f"{path}.{rng.choice(['png', 'JPG', 'tif', 'avif'])}", rng.integers(0, 256, (16, 16), np.uint8)
        )


def count_skipped_files(result):
    messages = {diagnostic.message for diagnostic in result.diagnostics if diagnostic.code in SKIP_CODES}
    return sum(int(re.match(r"skipped (\d+)", message)[1]) for message in messages)


def count_files(directory):
    return sum(path.is_file() for path in Path(directory).rglob("*"))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("modality", ["images", "masks", "audio", "series"])
def test_every_file_is_used_or_reported(cli, modality, seed):
    rng = np.random.default_rng(seed)
    directories = ["set/images", "set/masks"] if modality == "masks" else ["set/a", "set/b/nested"]
    for index in range(rng.integers(24, 30)):
        if modality == "masks":
            write_sample(rng, modality, f"set/images/{index}")
            write_image(f"set/masks/{index}.png", rng.random((16, 16)) > 0.5)
        else:
            write_sample(rng, modality, f"{directories[index % 2]}/{index}")
    for name in rng.choice(FOREIGN_NAMES, 4, replace=False):
        make_parent(Path(rng.choice(["set", "set/extra", *directories]), name)).write_text("text")
    for index in range(rng.integers(1, 3)):
        write_sample(rng, modality, f"set/misplaced{index}")
    cli.run("init", "set", "--out", "net.yaml")
    damaged_path = Path(directories[0], "damaged").with_suffix(
        {"audio": ".wav", "series": ".npy"}.get(modality, ".png")
    )
    damaged_path.write_text("text")
    result = cli.run(
        "train", "net.yaml", "data.skip_unreadable=true", "train.epochs=1", "train.folds=1", "--out", "run"
    )
    sample_count = len(Path("run/splits.csv").read_text().splitlines()) - 1
    files_per_sample = 2 if modality == "masks" else 1
    assert sample_count >= 24
    assert files_per_sample * sample_count + count_skipped_files(result) == count_files("set")

    assert damaged_path.name in cli.run_failing("predict", "run", "set", "--out", "rejected")
    damaged_path.unlink()
    if modality != "masks":
        result = cli.run("predict", "run", "set")
        assert len(result.stdout.splitlines()) - 1 + count_skipped_files(result) == count_files("set")


@pytest.mark.parametrize(
    ("name", "content", "format_name"),
    [
        ("{}.m4a", b"\0\0\0\x18ftypM4A ", ".m4a"),
        ("{}.dcm", bytes(128) + b"DICM", "DICOM"),
        ("1.2.840.{}", bytes(128) + b"DICM", "DICOM"),
        ("{}.nii.gz", b"\x1f\x8b", "NIfTI"),
        ("{}.xyz", b"?", ".xyz"),
        ("{}.jpg", b"\0\0\0\x18ftypheic", "HEIC"),
        ("{}.mp3", b"\x1aE\xdf\xa3", "WebM"),
    ],
)
def test_unsupported_format_is_rejected_by_name(cli, name, content, format_name):
    for index in range(6):
        make_parent(f"set/{'ab'[index % 2]}/{name.format(index)}").write_bytes(content + bytes(100))
    assert format_name in cli.run_failing("init", "set", "--out", "net.yaml")


@pytest.mark.parametrize("path", ["set", "set/a/0.m4a"])
def test_unsupported_audio_is_not_mistaken_for_images_or_text(cli, path):
    for name in ("set/a/0.m4a", "set/b/1.m4a"):
        make_parent(name).write_bytes(b"\0\0\0\x18ftypM4A " + np.random.default_rng(0).bytes(2000))
    message = cli.run_failing("init", path, "--out", "net.yaml")
    assert "AAC audio" in message and "image" not in message


def assert_same_probabilities(model, paths, inputs_by_path):
    """Check each file alone, in its directory, and in each of its other forms, alone and in a list."""
    expected = np.concatenate([model.predict(path).probabilities for path in paths])
    assert np.ptp(expected, axis=0).max() > 1e-2
    np.testing.assert_allclose(model.predict(Path(paths[0]).parent).probabilities, expected, atol=1e-4)
    for inputs in zip(*inputs_by_path, strict=True):
        np.testing.assert_allclose(model.predict(list(inputs)).probabilities, expected, atol=1e-4)
        alone = np.concatenate([model.predict(item).probabilities for item in inputs])
        np.testing.assert_allclose(alone, expected, atol=1e-4)


@pytest.mark.parametrize("resizing", ["data.resize=pad", "data.resize=stretch", "data.crop_fraction=0.8"])
@pytest.mark.parametrize("training_shape", [(16, 16), (16, 16, 3)])
def test_image_predicts_the_same_in_any_form(cli, training_shape, resizing):
    rng = np.random.default_rng(0)
    for index in range(12):
        write_image(f"set/{'ab'[index % 2]}/{index}.png", rng.integers(0, 256, training_shape, np.uint8))
    cli.init_and_train("set", resizing, overrides=["train.epochs=2", "train.folds=1"])
    paths, inputs_by_path = [], []
    formats = [
        ("L", "png"),
        ("LA", "png"),
        ("RGBA", "png"),
        ("RGB", "jpg"),
        ("RGB", "avif"),
        ("P", "png"),
        ("I;16", "tif"),
    ]
    for index, (mode, suffix) in enumerate(formats * 2):
        size = (16, 16) if index < len(formats) else rng.integers(9, 40, 2)
        pixels = rng.integers(0, 256, (*size, 4), np.uint8)
        image = (
            Image.fromarray(pixels[..., 0] * np.uint16(257))
            if mode == "I;16"
            else Image.fromarray(pixels).convert(mode)
        )
        paths.append(write_image(f"new/{index}.{suffix}", image))
        content = paths[-1].read_bytes()
        opened = Image.open(io.BytesIO(content))
        inputs_by_path.append(
            [content, opened, np.asarray(opened.convert("RGBA") if mode == "P" else opened)]
        )
    assert_same_probabilities(minidl.load("run"), paths, inputs_by_path)


def test_audio_predicts_the_same_in_any_form(cli):
    rng = np.random.default_rng(0)
    for index in range(12):
        write_audio(f"set/{index % 2}/{index}.wav", make_chirp(rng, ("up", "down")[index % 2]))
    cli.init_and_train("set", overrides=["train.epochs=2", "train.folds=1"])
    paths, inputs_by_path = [], []
    for index, suffix in enumerate(["wav", "flac", "ogg", "mp3", "aiff"] * 2):
        sample_rate = int(rng.choice([8000, 22050, 44100]))
        chirp = make_chirp(rng, ("up", "down")[index % 2], sample_rate, rng.uniform(0.1, 1.2))
        paths.append(
            write_audio(f"new/{index}.{suffix}", np.column_stack([chirp] * rng.integers(1, 3)), sample_rate)
        )
        inputs_by_path.append([Path(paths[-1]).read_bytes(), soundfile.read(paths[-1], dtype="float32")])
    assert_same_probabilities(minidl.load("run"), paths, inputs_by_path)


def test_series_predicts_the_same_in_any_form(cli):
    rng = np.random.default_rng(0)
    for index in range(12):
        write_columns(
            f"set/{index % 2}/{index}.csv", dict(zip("xy", rng.random((2, 20 + index)), strict=True))
        )
    cli.init_and_train("set", overrides=["train.epochs=2", "train.folds=1"])
    paths, inputs_by_path = [], []
    for index in range(8):
        series = rng.random((rng.integers(10, 60), 2))
        paths.append(write_columns(f"new/{index}.csv", {"y": series[:, 1], "x": series[:, 0]}))
        np.save(f"{index}.npy", series)
        inputs_by_path.append([series, series.T, f"{index}.npy"])
    assert_same_probabilities(minidl.load("run"), paths, inputs_by_path)
