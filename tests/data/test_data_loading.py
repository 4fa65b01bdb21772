import csv

import numpy as np
import pytest
from support.datasets import count_classes, get_all_samples, load_test_data, save_arrays

import minidl
from minidl.data import SOURCES, Pipeline, SplitAssignment, load_data, loading
from minidl.errors import UserError
from minidl.layers import TensorSpec
from minidl.tasks import TASKS


def create_pipeline(input_size):
    return Pipeline({"x": TensorSpec((input_size,))}, {"y": TASKS["regression"](name="y", shape=(1,))})


def create_source(tmp_path, row_count=60, **options):
    x = np.random.default_rng(0).normal(size=(row_count, 2))
    save_arrays(tmp_path, x=x, y=x.sum(1), groups=np.arange(row_count) // 2)
    return SOURCES.create({"type": "arrays", "path": str(tmp_path / "data.npz"), **options})


def test_a_split_is_stratified_and_seeded(tmp_path):
    labels = np.repeat([0, 1, 2], [100, 50, 10])
    options = save_arrays(tmp_path, x=np.arange(160.0), y=labels) | {"validation": 0.2, "test": 0.1}
    data = load_test_data(options, (1,), (3,))
    assert list(map(count_classes, data.get_splits().values())) == [[70, 35, 7], [20, 10, 2], [10, 5, 1]]
    assert load_test_data(options, (1,), (3,)).fingerprint == data.fingerprint
    assert not np.array_equal(load_test_data(options, (1,), (3,), seed=1).val.rows, data.val.rows)
    assert np.array_equal(load_test_data(options | {"seed": 0}, (1,), (3,), seed=1).val.rows, data.val.rows)


def test_scaling_is_fitted_on_the_training_split_and_keeps_the_precision_of_timestamps(tmp_path):
    x = 1.7e9 + np.random.default_rng(0).normal(size=(50, 2))
    data = load_test_data(save_arrays(tmp_path, x=x, y=3 * x[:, 0]), (2,), (1,), "mse")
    train = x[data.train.rows]
    expected = (x[data.val.rows] - train.mean(0)) / train.std(0)
    inputs, targets = get_all_samples(data.val)
    np.testing.assert_allclose(inputs, expected, atol=1e-5)
    np.testing.assert_allclose(targets, expected[:, :1], atol=1e-5)
    assert Pipeline.from_dict(data.pipeline.to_dict()).to_dict() == data.pipeline.to_dict()


def test_splits_are_listed_by_name():
    data = load_test_data({"type": "digits", "test": 0.1}, (8, 8, 1), (10,))
    assignments = dict(data.list_assignments())
    assert len(assignments) == 1797
    assert {assignments[f"digit {row}"] for row in data.test.rows} == {"test"}


@pytest.mark.parametrize(
    ("options", "shapes", "message"),
    [
        ({}, ((8, 8, 1), (7,)), "10 classes .* size to 10"),
        ({}, ((8, 9, 1), (10,)), r"shape \(8, 8, 1\), but the network needs \(8, 9, 1\)"),
        ({"validation": 0.5, "test": 0.5}, ((8, 8, 1), (10,)), "nothing to train on"),
        ({"mean": [1, 2]}, ((8, 8, 1), (10,)), "mean has 2 values"),
        ({"augment": {"flip": True}}, ((64,), (10,)), "flat row"),
        ({"classes": ["0", "1"]}, ((8, 8, 1), (2,)), "digit 2: unknown class '2'"),
    ],
)
def test_data_that_does_not_match_the_network_is_rejected(options, shapes, message):
    with pytest.raises(UserError, match=message):
        load_test_data({"type": "digits", **options}, *shapes)


def test_loading_fits_a_copy_of_the_pipeline(tmp_path):
    pipeline = create_pipeline(2)
    description = pipeline.to_dict()
    assert load_data(create_source(tmp_path), pipeline, 0).pipeline.is_fitted
    assert pipeline.to_dict() == description
    assert not pipeline.is_fitted


@pytest.mark.parametrize("folds", [1, 3])
@pytest.mark.parametrize("split", ["random", "time"])
def test_a_stored_split_is_followed_and_not_computed_again(tmp_path, monkeypatch, folds, split):
    source = create_source(tmp_path, test=0.2, split=split)
    data = load_data(source, create_pipeline(2), 0, folds=folds)
    monkeypatch.delattr(loading, "assign_splits")
    assignment = SplitAssignment.from_arrays(data.assignment.to_arrays())
    restored = load_data(source, data.pipeline, 1, folds=folds, assignment=assignment)
    assert restored.fingerprint == data.fingerprint
    assert restored.needs_refit == (split == "time")
    assert list(restored.list_assignments()) == list(data.list_assignments())
    np.testing.assert_array_equal(restored.val.groups, data.val.rows // 2 * 2)


def test_data_of_another_length_gets_another_fingerprint(tmp_path):
    data = load_data(create_source(tmp_path), create_pipeline(2), 0)
    changed = load_data(create_source(tmp_path, 40), data.pipeline, 0, assignment=data.assignment)
    assert changed.fingerprint != data.fingerprint


@pytest.mark.parametrize("folds", [1, 3])
@pytest.mark.parametrize("split", ["random", "time"])
def test_an_old_run_gets_the_split_in_its_splits_csv(tmp_path, folds, split):
    source = create_source(tmp_path, test=0.2, split=split)
    data = load_data(source, create_pipeline(2), 0, folds=folds)
    with open(tmp_path / "splits.csv", "w", newline="") as file:
        csv.writer(file).writerows([("sample", "split"), *data.list_assignments()])
    # With another seed, no rule gives that split.
    recovered = load_data(source, data.pipeline, 1, folds=folds, splits_csv=tmp_path / "splits.csv")
    assert recovered.fingerprint == data.fingerprint
    assert not recovered.needs_refit


def test_the_refit_trains_on_the_validation_rows_but_not_on_the_test_rows(tmp_path):
    source = create_source(tmp_path, 100, test=0.2, validation=0.2, split="time")
    data = load_data(source, create_pipeline(2), 0, folds=2)
    merged = data.merge_validation()
    assert merged.val is None
    assert merged.train.rows.tolist() == list(range(80))
    assert merged.test.rows.tolist() == list(range(80, 100))
    assert np.bincount(merged.train.folds).tolist() == [40, 40]
    inputs = data.train.samples.inputs["x"]
    np.testing.assert_allclose(merged.pipeline.encoders["x"].mean, inputs[:80].mean(0))
    np.testing.assert_allclose(data.pipeline.encoders["x"].mean, inputs[:60].mean(0))


class DoublingEncoder(minidl.Encoder):
    def encode(self, raw):
        return np.float32(2 * raw)


class InferringSource(minidl.Source):
    def create_encoders(self, ports):
        return {name: DoublingEncoder(name=name, shape=spec.shape) for name, spec in ports.items()}

    def read(self, pipeline):
        return minidl.Samples(np.arange(20.0)[:, None], np.arange(20.0), inferred_options={"seed": 3})


def test_a_source_chooses_encoders_and_returns_inferred_options():
    data = load_data(InferringSource(), create_pipeline(1), 0)
    assert data.inferred_options == {"seed": 3}
    assert get_all_samples(data.train, epoch=1)[0][:, 0].tolist() == (2 * data.train.rows).tolist()
