"""`export --int8`: the file's own accuracy is the one that is reported."""

import numpy as np
import onnxruntime
import pytest
from support.small_runs import train_small_run

import minidl
from minidl.data import Samples, Split
from minidl.errors import UserError
from minidl.onnx import quantization
from minidl.training.held_out import load_model_data


def test_file_has_the_reported_metric(cli, tmp_path):
    model = train_small_run("run")
    result = minidl.export_onnx(model, "small.onnx", int8=True)
    (change,) = result.quantization.changes
    assert change.before == pytest.approx(cli.evaluate()["accuracy"])
    assert change.after == pytest.approx(change.before, abs=0.02)

    split = load_model_data(model).val
    (raw,) = (inputs[split.rows].reshape(-1, 8, 8, 1) for inputs in split.samples.inputs.values())
    probabilities = onnxruntime.InferenceSession("small.onnx").run(None, {"input": raw.astype(np.float32)})[0]
    (targets,) = split.get_targets(np.arange(len(split))).values()
    assert np.mean(probabilities.argmax(1) == targets.ravel()) == pytest.approx(change.after, abs=0.003)
    assert 1e-4 < np.abs(probabilities - model.predict(raw).probabilities).max() < 0.2
    assert str(change) in cli.run("export", "run", "--int8", "--out", "small.onnx").stdout


def test_model_with_an_integer_precision_exports_in_float32(tmp_path, diagnostics):
    model = minidl.train("digits", tmp_path / "run", ["train.epochs=1", "precision=int8"])
    raw = np.random.default_rng(0).uniform(0, 16, (5, 8, 8, 1)).astype(np.float32)
    integer_probabilities = model.predict(raw).probabilities
    minidl.export_onnx(model, tmp_path / "net.onnx")
    assert "onnx-precision" in {diagnostic.code for diagnostic in diagnostics}
    probabilities = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"input": raw})[0]
    expected = minidl.load(tmp_path / "run", precision="float32").predict(raw).probabilities
    np.testing.assert_allclose(probabilities, expected, atol=1e-5)
    assert np.abs(integer_probabilities - expected).max() > 1e-5
    np.testing.assert_array_equal(model.predict(raw).probabilities, integer_probabilities)


def test_model_without_data_is_rejected(tmp_path):
    model = minidl.build("digits")
    with pytest.raises(UserError, match="training samples"):
        minidl.export_onnx(model, tmp_path / "small.onnx", int8=True)
    assert not list(tmp_path.iterdir())


def test_costly_split_is_sampled_by_whole_entries():
    samples = Samples({"x": np.zeros((60, 1))}, {}, origins=np.arange(20).repeat(3))
    split = Split(samples, np.arange(6, 60), pipeline=None)
    split.folds = split.rows % 5
    sample = quantization._sample_entries(split, 7)
    assert sample.entry_count == 7 and len(sample) == 21 and set(sample.rows) < set(split.rows)
    np.testing.assert_array_equal(sample.folds, sample.rows % 5)
