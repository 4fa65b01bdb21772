from pathlib import Path

import numpy as np
import pytest
import soundfile
from support.media_files import make_chirp, run_init, write_audio, write_chirps, write_columns

import minidl
from minidl.errors import UserError

# 60 steps for each fold, so that batch normalization's running statistics have converged.
SHORT_TRAINING = ["train.epochs=20", "train.batch_size=8", "train.folds=2"]


def test_unreadable_files_are_all_named_or_skipped(cli):
    write_chirps("set", 4)
    Path("set/up/empty.wav").touch()
    Path("set/up/text.mp3").write_text("not found\n")
    write_audio("set/up/none.wav", np.zeros(0))
    write_audio("set/up/nan.wav", np.full(900, np.nan), subtype="FLOAT")
    write_audio("set/up/long.wav", np.zeros(7 * 3600), 1)
    run_init(cli)
    error = cli.run_failing("train", "net.yaml", "--out", "run")
    for text in ("5 files", "empty.wav", "text.mp3", "none.wav", "nan.wav holds a NaN", "6 hours"):
        assert text in error
    result = cli.run("train", "net.yaml", "data.skip_unreadable=true", "train.epochs=1", "--out", "other")
    assert "files-unreadable" in result.codes
    assert "skipped 5" in result.output


def test_class_directories_through_every_command(cli, diagnostics):
    write_chirps("set/train", 24)
    test_paths = write_chirps("set/test", 10, seed=1)
    rng = np.random.default_rng(2)
    long_waveform = np.concatenate([make_chirp(rng, "down", duration=0.4) for _ in range(9)])
    write_audio("set/test/down/long.wav", long_waveform)
    assert "8,000 Hz" in cli.init_and_train("set", overrides=SHORT_TRAINING).output
    metrics = cli.evaluate()
    assert metrics["samples"] == 21
    assert metrics["accuracy"] > 0.9
    is_correct = [Path(row["input"]).parent.name == row["prediction"] for row in cli.predict("set/test")]
    assert len(is_correct) == 21
    assert np.mean(is_correct) == pytest.approx(metrics["accuracy"])

    model = minidl.load("run")
    waveforms = list(map(soundfile.read, test_paths))
    from_files = model.predict(test_paths)
    assert np.allclose(from_files.probabilities, model.predict(waveforms).probabilities, atol=0.02)
    assert list(model.predict((long_waveform, 8000)).predictions) == ["down"]
    model.predict((np.zeros(4000), 8000))
    assert "audio-silent" in [diagnostic.code for diagnostic in diagnostics]
    with pytest.raises(UserError, match=r"\(waveform, rate\)"):
        model.predict(long_waveform)

    directions = ["up", "down"] * 10
    padded_chirps = []
    for direction in directions:
        chirp = np.pad(make_chirp(rng, direction), 8000)
        padded_chirps.append((chirp + 0.01 * abs(chirp).max() * rng.standard_normal(len(chirp)), 8000))
    assert np.mean(model.predict(padded_chirps).predictions == np.array(directions)) > 0.9


def test_windows_and_copies_of_a_clip_stay_in_one_split(cli):
    rng = np.random.default_rng(0)
    for index in range(40):
        direction = ("up", "down")[index % 2]
        waveform = np.concatenate([make_chirp(rng, direction, 16000) for _ in range(3 if index % 4 else 12)])
        write_audio(f"set/{direction}/{index}.wav", waveform, 16000)
        write_audio(f"set/{direction}/{index}.{('flac', 'ogg', 'mp3')[index % 3]}", waveform / 3, 16000)
    cli.init_and_train("set", "data.validation=0.4", overrides=["train.epochs=1", "train.folds=1"])
    rows = [line.split(",") for line in Path("run/splits.csv").read_text().split()[1:]]
    assert len(rows) == 80
    assert len({(Path(name).stem, split) for name, split in rows}) == 40


def test_table_of_paths_trains_on_the_clips(cli):
    paths = write_chirps("clips", 20)
    directions = [Path(path).parent.name for path in paths]
    write_columns("labels.csv", {"clip": paths, "direction": directions})
    assert (
        "audio-format"
        in cli.init_and_train("labels.csv", "--target", "direction", overrides=SHORT_TRAINING).codes
    )
    new_paths = write_chirps("new", 5, seed=1)
    write_columns("new.csv", {"clip": new_paths})
    for arguments in (["new.csv"], new_paths):
        predictions = [row["prediction"] for row in cli.predict(*arguments)]
        assert np.mean(predictions == np.array(directions[:10])) > 0.8
