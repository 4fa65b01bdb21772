"""With labels drawn at random for each subject, object or recording, a default split scores at chance."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.datasets import generate_scenes, load_test_data, save_arrays, save_image

import minidl

SUBJECT_COUNT = 120


def generate_subjects(rng):
    """Repeated measurements, with no id."""
    subjects = np.arange(SUBJECT_COUNT).repeat(rng.integers(2, 7, SUBJECT_COUNT))
    centers = rng.normal(size=(SUBJECT_COUNT, rng.integers(8, 20)))
    return centers[subjects] + rng.normal(0, rng.uniform(0.05, 0.2), centers[subjects].shape), subjects


def generate_duplicates(rng):
    """A few rows oversampled many times, with continuous, rounded or integer values."""
    subjects = np.append(np.arange(SUBJECT_COUNT), rng.integers(rng.integers(6, 16), size=300))
    return (30 * rng.normal(size=(SUBJECT_COUNT, 8))).round(rng.integers(4))[subjects], subjects


def generate_noisy_duplicates(rng):
    subjects = np.append(np.arange(SUBJECT_COUNT), np.arange(40).repeat(2))
    x = rng.normal(size=(SUBJECT_COUNT, 8))[subjects]
    return x + rng.normal(0, 10 ** rng.uniform(-4, -2), x.shape), subjects


def generate_windows(rng):
    """Overlapping windows of random stride, each perhaps centered or standardized."""
    length = rng.integers(24, 100)
    stride = rng.integers(1, length // 2)
    recordings = rng.normal(size=(SUBJECT_COUNT, length + 3 * stride, rng.integers(1, 4))).cumsum(1)
    x = np.concatenate([recordings[:, start * stride :][:, :length] for start in range(4)])
    normalization = rng.integers(3)
    if normalization > 0:
        x -= x.mean(1, keepdims=True)
    if normalization > 1:
        x /= x.std(1, keepdims=True)
    return x.astype(np.float32), np.tile(np.arange(SUBJECT_COUNT), 4)


def generate_images(rng):
    """Images in random orientations and exposures."""
    scenes = np.stack(generate_scenes(SUBJECT_COUNT, side=20, seed=rng.integers(1000)))
    subjects = np.arange(SUBJECT_COUNT).repeat(3)
    images = [
        np.rot90(scenes[subject][:: rng.choice([-1, 1])], rng.integers(4)) * rng.uniform(0.6, 1)
        for subject in subjects
    ]
    return np.array(images, np.uint8), subjects


RELATIONS = [
    generate_subjects,
    generate_duplicates,
    generate_noisy_duplicates,
    generate_windows,
    generate_images,
]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("generate_samples", RELATIONS)
def test_no_subject_lies_in_two_splits_or_folds(tmp_path, generate_samples, seed):
    rng = np.random.default_rng(seed)
    x, subjects = generate_samples(rng)
    order = rng.permutation(len(x))
    x, subjects = x[order], subjects[order]
    options = save_arrays(tmp_path, x=x, y=rng.integers(2, size=SUBJECT_COUNT)[subjects]) | {"test": 0.2}
    data = load_test_data(options, x.shape[1:], (2,), seed=seed, folds=1 + 4 * (seed % 2))
    assignments = dict(data.list_assignments())
    labels = np.array([assignments[f"x[{row}]"] for row in range(len(x))])
    leaked_count = sum(len(set(labels[subjects == subject])) > 1 for subject in range(SUBJECT_COUNT))
    assert leaked_count <= 1
    assert len(set(data.assignment.groups)) > 0.9 * SUBJECT_COUNT


@pytest.mark.parametrize("generate_samples", [generate_subjects, generate_duplicates])
def test_a_trained_table_model_scores_noise_at_chance(cli, generate_samples):
    rng = np.random.default_rng(0)
    x, subjects = generate_samples(rng)
    data_frame = pd.DataFrame(x).add_prefix("x")
    data_frame["label"] = rng.choice(["heads", "tails"], SUBJECT_COUNT)[subjects]
    data_frame.to_csv("data.csv", index=False)
    cli.init_and_train("data.csv", "--target", "label", overrides=["train.epochs=20"])
    assert cli.evaluate()["accuracy"] < 0.7


def test_labels_drawn_for_each_subject_in_the_file_names_stay_on_one_side(tmp_path):
    rng = np.random.default_rng(0)
    for subject in range(40):
        for view in range(3):
            pixels = rng.integers(0, 256, (12, 12, 3), np.uint8)
            save_image(tmp_path / "ab"[subject % 2] / f"patient{subject:02}view{view}.png", pixels)
    data = load_test_data({"type": "folders", "path": tmp_path}, (12, 12, 3), (2,))
    train, val = ({Path(name).name[:9] for name in split.iterate_names()} for split in (data.train, data.val))
    assert not train & val


def read_splits_by_line():
    """Return the split of each row of the table that the directory run was trained on."""
    with open("run/splits.csv") as file:
        rows = list(csv.reader(file))[1:]
    rows.sort(key=lambda row: int(row[0].split(":")[-1]))
    return np.array([split_name for _, split_name in rows])


def write_hourly_table(is_autocorrelated, order):
    rng = np.random.default_rng(0)
    wind = rng.normal(size=800)
    noise = rng.normal(size=800)
    level = wind + (noise.cumsum() if is_autocorrelated else noise)
    times = pd.date_range("2020-01-01", periods=800, freq="h")
    pd.DataFrame({"when": times, "wind": wind, "level": level}).iloc[order].to_csv("data.csv", index=False)


@pytest.mark.parametrize("order", [np.arange(800), np.arange(800)[::-1], np.arange(800) * 37 % 800])
def test_autocorrelated_targets_are_split_by_time(cli, order):
    write_hourly_table(True, order)
    cli.init_and_train("data.csv", "--target", "level", overrides=["train.epochs=1"])
    assert sorted(order[read_splits_by_line() == "val"]) == list(range(680, 800))

    config_text = Path("net.yaml").read_text()
    assert "split: time" in config_text
    Path("net.yaml").write_text(config_text.replace("split: time", "seed: 1"))
    assert (
        "split-by-time" in cli.run("train", "net.yaml", "train.epochs=1", "--out", "run", "--overwrite").codes
    )
    assert sorted(order[read_splits_by_line() == "val"]) == list(range(680, 800))


def test_several_series_in_one_table_are_split_by_time(cli):
    rng = np.random.default_rng(0)
    days = pd.date_range("2020-01-01", periods=300).repeat(5)
    sales = rng.normal(size=(300, 5)).cumsum(0) + 100 * np.arange(5)
    data_frame = pd.DataFrame({"day": days, "shop": np.tile(list("abcde"), 300), "sales": sales.ravel()})
    data_frame.to_csv("data.csv", index=False)
    cli.init_and_train("data.csv", "--target", "sales", overrides=["train.epochs=1"])
    assert np.flatnonzero(read_splits_by_line() == "val").min() == 1275


def test_dates_without_autocorrelation_leave_the_split_random(cli):
    write_hourly_table(False, np.arange(800))
    cli.init_and_train("data.csv", "--target", "level", "data.test=0.2", overrides=["train.epochs=1"])
    assert "test" in read_splits_by_line()[:100]


@pytest.mark.parametrize("seed", range(2))
def test_the_delivered_model_has_learned_from_the_latest_rows(cli, seed):
    """A product appears only in the latest rows, which validate."""
    rng = np.random.default_rng(seed)
    products = np.where((np.arange(600) >= 520) & (rng.random(600) < 0.5), "new", "old")
    level = 3 * np.sin(np.arange(600) / 30) + 20 * (products == "new")
    data_frame = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=600), "product": products})
    data_frame.assign(level=level).to_csv("data.csv", index=False)
    cli.init_and_train("data.csv", "--target", "level")
    predictions = minidl.load("run").predict(data_frame).predictions
    assert predictions[products == "new"].mean() == pytest.approx(level[products == "new"].mean(), abs=5)


@pytest.mark.parametrize("row_count", [100, 3000])
@pytest.mark.parametrize("is_discrete", [False, True])
def test_eval_recognizes_training_data_by_content(cli, row_count, is_discrete):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(2 * row_count, 3)).round(0 if is_discrete else 4)
    data_frame = pd.DataFrame(values, columns=list("abc")).assign(y=np.where(values[:, 0] > 0, "p", "q"))
    train, new = data_frame[:row_count], data_frame[row_count:]
    train.to_csv("train.csv", index=False)
    cli.init_and_train("train.csv", "--target", "y", overrides=["train.epochs=1", "train.folds=1"])
    shutil.copy("run/best.safetensors", "model.safetensors")

    def is_reported(rows):
        rows.to_csv("other.csv", index=False)
        return "evaluated-on-training-data" in cli.run("eval", "model.safetensors", "other.csv").codes

    assert is_reported(train.sample(frac=1, random_state=0))
    assert not is_reported(new)
    if not is_discrete:
        assert is_reported(pd.concat([new, train[: row_count // 5]]))
