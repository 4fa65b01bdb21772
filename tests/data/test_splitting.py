"""Which rows a default split keeps together, and which it leaves independent."""

import numpy as np
import pytest
from support.datasets import generate_scenes, load_test_data, save_arrays, save_image

import minidl
from minidl.data import Pipeline, load_data
from minidl.layers import TensorSpec
from minidl.tasks import TASKS


def get_codes(diagnostics):
    return {diagnostic.code for diagnostic in diagnostics}


@pytest.mark.parametrize("seed", range(4))
def test_duplicates_and_declared_groups_stay_together(tmp_path, seed):
    x = np.random.default_rng(0).normal(size=(60, 2))
    x[40:] = x[:20]
    subjects = np.arange(60) // 2
    data = load_test_data(save_arrays(tmp_path, x=x, y=x[:, 0], groups=subjects), (2,), (1,), "mse", seed)
    assert not set(subjects[data.train.rows]) & set(subjects[data.val.rows])
    assert not set(x[data.train.rows, 0]) & set(x[data.val.rows, 0])


@pytest.mark.parametrize("patterns", [[[0, 0], [0, 1], [1, 0], [1, 1]], np.eye(10), np.arange(20)[:, None]])
def test_a_few_repeated_patterns_are_not_duplicates(tmp_path, patterns):
    x = np.tile(np.array(patterns, float), (25, 1))
    data = load_test_data(save_arrays(tmp_path, x=x, y=np.arange(len(x)) % 2), x.shape[1:], (2,))
    assert data.assignment.groups is None


@pytest.mark.parametrize("noise", [0, 0.2])
def test_rows_that_repeat_because_values_are_few_are_still_split(tmp_path, noise):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 3, (1500, 5)).astype(float)
    data = load_test_data(
        save_arrays(tmp_path, x=x, y=(x.sum(1) > 5) ^ (rng.random(1500) < noise)), (5,), (2,)
    )
    training_rows = set(map(tuple, x[data.train.rows]))
    assert np.mean([tuple(row) in training_rows for row in x[data.val.rows]]) > 0.9


INDEPENDENT_INPUTS = {
    "normal": lambda rng, labels: rng.normal(size=(len(labels), 12)),
    "a blob for each class": lambda rng, labels: rng.normal(size=(len(labels), 6)) + 6 * labels[:, None],
    "on a curve": lambda rng, labels: np.sin(
        rng.random((len(labels), 1)) * np.arange(1, 7) + labels[:, None]
    ),
    "heavy tails": lambda rng, labels: rng.lognormal(0, 2, (len(labels), 5)),
    "binary": lambda rng, labels: rng.integers(2, size=(len(labels), 40)).astype(float),
    "random walks": lambda rng, labels: rng.normal(size=(len(labels), 80)).cumsum(1),
}


@pytest.mark.parametrize("row_count", [60, 300])
@pytest.mark.parametrize("name", INDEPENDENT_INPUTS)
def test_independent_rows_get_no_subjects_and_no_overlap(tmp_path, diagnostics, name, row_count):
    labels = np.arange(row_count) % 3
    x = INDEPENDENT_INPUTS[name](np.random.default_rng(0), labels)
    data = load_test_data(save_arrays(tmp_path, x=x, y=labels), x.shape[1:], (3,))
    assert not get_codes(diagnostics)
    assert len(data.val) == pytest.approx(0.15 * row_count, abs=3)


def test_training_duplicates_of_a_given_test_split_are_excluded(tmp_path, diagnostics):
    x = np.random.default_rng(0).normal(size=(100, 3))
    y = np.arange(100) % 2
    data = load_test_data(
        save_arrays(tmp_path, x_test=x[70:], y_test=y[70:], x_train=x[:80], y_train=y[:80]), (3,), (2,)
    )
    assert sorted([*data.train.rows, *data.val.rows]) == list(range(70))
    assert len(data.test) == 30
    assert get_codes(diagnostics) == {"duplicates-excluded"}


def test_a_given_test_split_that_duplicates_most_of_training_is_reported(tmp_path, diagnostics):
    x = np.random.default_rng(0).normal(size=(100, 3))
    y = np.arange(100) % 2
    data = load_test_data(
        save_arrays(tmp_path, x_train=x, y_train=y, x_test=x[20:], y_test=y[20:]), (3,), (2,)
    )
    assert len(data.train) + len(data.val) == 100
    assert get_codes(diagnostics) == {"data-leakage"}


def test_windows_of_a_single_recording_are_split_into_blocks_that_share_no_step(tmp_path, diagnostics):
    rng = np.random.default_rng(0)
    steps = rng.permutation(np.arange(0, 3000, 4))[:, None] + np.arange(32)
    x = rng.normal(size=3100)[steps]
    data = load_test_data(save_arrays(tmp_path, x=x, y=x[:, -1]), (32, 1), (1,), "mse")
    assert not set(steps[data.train.rows].ravel()) & set(steps[data.val.rows].ravel())
    assert len(data.val) > 50
    assert len(data.train) + len(data.val) > 0.75 * len(x)
    assert {"overlapping-windows", "windows-excluded"} <= get_codes(diagnostics)


def test_few_inferred_groups_enlarge_the_default_validation_split_and_request_a_refit(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 16)).repeat(4, axis=0) + rng.normal(0, 0.15, (240, 16))
    options = save_arrays(tmp_path, x=x, y=np.arange(240) // 4 % 2)
    data = load_test_data(options, (16,), (2,))
    assert (len(data.val), data.needs_refit) == (80, True)
    data = load_test_data(options | {"validation": 0.1}, (16,), (2,))
    assert (len(data.val), data.needs_refit) == (24, False)


def write_speaker_images(directory, speakers, takes):
    """Write images of both classes on a background for each speaker, and return the `data` options."""
    rng = np.random.default_rng(list(takes))
    backgrounds = np.stack(generate_scenes(10, side=16)).astype(float)
    for speaker in speakers:
        for take in takes:
            for label in "ab":
                pixels = (backgrounds[speaker] + rng.normal(0, 50, (16, 16, 3))).clip(0, 255)
                save_image(directory / label / f"{label}_s{speaker}_{take}.png", pixels.astype(np.uint8))
    return {"type": "folders", "path": directory}


def get_speakers(split):
    return {name.rsplit("_", 2)[1] for name in split.iterate_names()}


def test_subject_ids_in_file_names_are_grouped_unless_the_split_is_random(tmp_path):
    options = write_speaker_images(tmp_path, range(8), range(8))
    data = load_test_data(options, (16, 16, 3), (2,))
    assert not get_speakers(data.train) & get_speakers(data.val)
    data = load_test_data(options | {"split": "random"}, (16, 16, 3), (2,))
    assert get_speakers(data.val) <= get_speakers(data.train)


def test_subjects_that_a_given_test_split_shares_are_not_grouped(tmp_path):
    write_speaker_images(tmp_path / "train", range(8), range(8))
    write_speaker_images(tmp_path / "test", range(8), range(8, 10))
    data = load_test_data({"type": "folders", "path": tmp_path}, (16, 16, 3), (2,))
    assert get_speakers(data.val) <= get_speakers(data.train)


class ShopSource(minidl.Source):
    noise: float = 1.0

    def read(self, pipeline):
        rng = np.random.default_rng(0)
        shops = np.arange(2000) % 80
        sales = rng.normal(size=80)[shops] + self.noise * rng.normal(size=2000)
        return minidl.Samples(rng.normal(size=(2000, 1)), sales, subjects={"shop": shops})


def load_shops(folds, **options):
    pipeline = Pipeline({"x": TensorSpec((1,))}, {"y": TASKS["regression"](name="y", shape=(1,))})
    return load_data(ShopSource(**options), pipeline, 0, folds=folds)


def test_an_id_that_is_an_input_gives_subsets_of_known_and_new_ids():
    data = load_shops(folds=5)
    shops = data.val.rows % 80
    is_new = np.array([len(set(data.val.folds[shops == shop])) == 1 for shop in shops])
    assert len(set(shops[is_new])) == 10
    np.testing.assert_equal(data.val.subsets, {"known 'shop'": ~is_new, "new 'shop'": is_new})

    data = load_shops(folds=1, validation=0.4)
    is_known = np.isin(data.val.rows % 80, data.train.rows % 80)
    np.testing.assert_equal(data.val.subsets, {"known 'shop'": is_known, "new 'shop'": ~is_known})


def test_an_id_that_fixes_the_target_is_grouped_even_as_an_input():
    data = load_shops(folds=1, noise=0.0)
    assert not set(data.train.rows % 80) & set(data.val.rows % 80)
