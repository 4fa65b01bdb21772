"""Tables whose cells name images or audio files."""

import csv
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

import minidl
from minidl.data.sources.table.file_references import FileResolver
from minidl.errors import UserError
from minidl.formats.file_types import FileType

PNG_FILES = FileType((".png",), "images", "PNG")


def write_images(directory, count=40):
    """Write 0.png, 1.png and so on. Those with odd numbers are light."""
    rng = np.random.default_rng(0)
    Path(directory).mkdir(parents=True, exist_ok=True)
    for index in range(count):
        pixels = rng.integers(0, 60, (8, 8, 3), np.uint8) + np.uint8(index % 2 * 150)
        Image.fromarray(pixels).save(Path(directory, f"{index}.png"))


def train_on_lines(cli, lines, *overrides, init_arguments=()):
    Path("labels.csv").write_text("\n".join(lines) + "\n")
    return cli.init_and_train("labels.csv", *init_arguments, "--pretrained", "none", overrides=overrides)


@pytest.mark.parametrize(
    ("directory", "cell"),
    [
        ("set/images", "images/7.png"),
        ("set/images", "images\\7.png"),
        ("set/images", "7.PNG"),
        ("set/images", "/data/upload/3/7.png"),
        ("set/images", "https://example.org/media/7.png"),
        ("set/train/cats", "7"),
        ("set/all/cats", "/home/someone/cats/7.png"),
        ("set", "7.png"),
        ("images", "7"),
    ],
)
def test_files_are_found_however_they_are_named(tmp_path, directory, cell):
    (tmp_path / "set").mkdir()
    write_images(tmp_path / directory, 8)
    resolver = FileResolver(PNG_FILES, str(tmp_path / "set/labels.csv"), None)
    assert resolver.is_file_column([cell])
    assert resolver.resolve_paths([cell]) == [str(tmp_path / directory / "7.png")]
    assert not resolver.is_file_column(["cat", "dog", "7"])


def test_base_name_never_matches_a_file_in_another_known_directory(tmp_path):
    write_images(tmp_path / "all/cats", 1)
    write_images(tmp_path / "all/dogs", 2)
    cells = ["/server/cats/0.png", "/server/dogs/0.png", "/server/cats/1.png"]
    expected = [str(tmp_path / "all/cats/0.png"), str(tmp_path / "all/dogs/0.png"), ""]
    assert FileResolver(PNG_FILES, str(tmp_path / "labels.csv"), None).resolve_paths(cells) == expected


def test_directories_with_the_same_file_names_are_distinguished_or_rejected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images("train", 2)
    write_images("test", 2)
    for table, directory, expected in (
        ("train.csv", None, "train"),
        ("test.csv", None, "test"),
        ("a.csv", "test", "test"),
    ):
        assert FileResolver(PNG_FILES, table, directory).resolve_paths(["1"]) == [
            str(tmp_path / expected / "1.png")
        ]
    with pytest.raises(UserError, match=r"data\.folder"):
        FileResolver(PNG_FILES, "a.csv", None).resolve_paths(["1"])


def test_images_alone_are_predicted_with_or_without_the_table(cli):
    write_images("images")
    labels = ["dark", "light"] * 20
    train_on_lines(
        cli, ["id,label", *(f"{index},{label}" for index, label in enumerate(labels))], "train.epochs=20"
    )
    for path in ("labels.csv", "images"):
        assert [row["prediction"] for row in cli.predict(path)] == labels
    assert cli.evaluate("labels.csv")["accuracy"] == 1


def test_images_and_other_columns_feed_one_network(cli):
    write_images("images", 80)
    files = [f"{index}.png" for index in range(80)]
    is_old = [index // 2 % 2 for index in range(80)]
    labels = [index % 4 for index in range(80)]
    lines = [",".join(map(str, row)) for row in zip(files, is_old, labels, strict=True)]
    train_on_lines(cli, ["file,old,label", *lines], "train.epochs=40")
    assert minidl.load("run").predict({"file": files, "old": is_old}).predictions.tolist() == labels
    assert "takes a table" in cli.run_failing("predict", "run", "images")


def test_training_directory_is_the_last_resort_and_is_not_stored_in_the_encoder(cli, tmp_path):
    write_images("far/away")
    lines = ["file,label", *(f"{index}.png,{'ab'[index % 2]}" for index in range(40))]
    train_on_lines(cli, lines, "train.epochs=20", init_arguments=["data.folder=far/away"])
    assert str(tmp_path) not in str(minidl.load("run").pipeline.to_dict())
    Path("new").mkdir()
    Path("new/new.csv").write_text("file\n0.png\n")
    assert cli.predict("new/new.csv")[0]["prediction"] == "a"
    Path("new/0.png").write_bytes(Path("far/away/1.png").read_bytes())
    assert cli.predict("new/new.csv")[0]["prediction"] == "b"


def test_missing_and_unreadable_files_are_named_or_skipped(cli):
    write_images("images")
    train_on_lines(
        cli, ["file,label", *(f"images/{index}.png,{index % 2}" for index in range(40))], "train.epochs=1"
    )
    Path("images/3.png").unlink()
    Path("images/5.png").write_text("not an image")
    for arguments in (
        ("init", "labels.csv", "--out", "no.yaml"),
        ("train", "net.yaml"),
        ("predict", "run", "labels.csv"),
    ):
        assert "labels.csv:5: cannot find 'images/3.png'" in cli.run_failing(*arguments)
    result = cli.run("train", "net.yaml", "--out", "less", "train.epochs=1", "data.skip_unreadable=true")
    assert "files-skipped" in result.codes
    with open("less/splits.csv") as file:
        line_numbers = {int(row["sample"].rpartition(":")[2]) for row in csv.DictReader(file)}
    assert line_numbers == set(range(2, 42)) - {5, 7}


def test_names_of_absent_files_are_never_an_input(cli):
    values = np.random.default_rng(0).random((60, 5)).round(4).tolist()
    Path("t.csv").write_text(
        "file,a,y\n" + "".join(f"{index}.jpg,{row[0]},{row[1]}\n" for index, row in enumerate(values))
    )
    assert "t.csv:2: cannot find '0.jpg'" in cli.run_failing("init", "t.csv", "--out", "net.yaml")
    lines = [",".join(map(str, [f"{index}.jpg", *row])) for index, row in enumerate(values)]
    Path("t.csv").write_text("\n".join(["file,a,b,c,d,y", *lines]))
    assert {"files-not-found", "column-excluded"} <= cli.run("init", "t.csv", "--out", "net.yaml").codes


def test_each_row_reads_its_own_audio_interval(cli):
    rng = np.random.default_rng(0)
    lines = ["file,start_time,end_time,label"]
    labels = []
    for file_index in range(8):
        frequencies = rng.permutation([300, 2000] * 3)
        waveform = 0.3 * np.sin(2 * np.pi * np.outer(frequencies, np.arange(4000)) / 8000).ravel()
        soundfile.write(f"site{file_index}.wav", waveform + rng.normal(0, 0.02, len(waveform)), 8000)
        for index, frequency in enumerate(frequencies):
            labels.append("hum" if frequency == 300 else "whistle")
            lines.append(f"site{file_index}.wav,{index / 2},{index / 2 + 0.5},{labels[-1]}")
    assert "audio-intervals" in train_on_lines(cli, lines, "train.epochs=15").codes
    assert len(minidl.load("run").pipeline.encoders) == 1
    assert [row["prediction"] for row in cli.predict("labels.csv")] == labels
