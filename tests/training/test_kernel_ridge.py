import pickle

import numpy as np
import pytest

import minidl
from minidl.inference.kernel_ridge import compute_similarities
from minidl.training import kernel_ridge
from minidl.training.evaluation import evaluate_split
from minidl.training.held_out import load_model_data


def compute_wave(points):
    return np.sin(3 * points[:, 0]) * np.cos(2 * points[:, 1])


def make_config(tmp_path, compute_target=compute_wave, output_count=1, **data_options):
    """Return a config whose network is too weak for its table."""
    points = np.random.default_rng(0).uniform(-1, 1, (400, 2))
    lines = [f"{a},{b},{target}" for (a, b), target in zip(points, compute_target(points), strict=True)]
    (tmp_path / "rows.csv").write_text("\n".join(["a,b,y", *lines]))
    return {
        "layers": [{"name": "row", "type": "data", "size": 1}, {"type": "fc", "size": output_count}],
        "loss": "mse" if output_count == 1 else "cross_entropy",
        "train": {"epochs": 2, "folds": 3, "kernel_ridge": 1000},
        "data": {"type": "table", "path": str(tmp_path / "rows.csv"), "target": "y", **data_options},
    }


def train_model(config, tmp_path, *overrides):
    return minidl.train(config, tmp_path / "run", overrides, overwrite=True, quiet=True)


NEW_POINTS = np.random.default_rng(1).uniform(-0.9, 0.9, (50, 2))


def test_solver_matches_a_direct_solution_for_each_member():
    rng = np.random.default_rng(0)
    points = rng.standard_normal((300, 5), np.float32) / 3
    kernel = compute_similarities(points, points.T)
    distances = np.sqrt(np.square(points[:, None] - points).sum(2) + 1e-3)
    np.testing.assert_allclose(kernel, np.exp(-distances), atol=1e-4)
    is_trained = (np.arange(300) % 3 != np.arange(3)[:, None])[..., None]
    targets = rng.standard_normal((3, 300, 2)) * is_trained
    solutions = kernel_ridge._solve_systems(kernel, targets, is_trained)
    for solution, target, mask in zip(solutions, targets, is_trained[..., 0], strict=True):
        matrix = kernel[np.ix_(mask, mask)] + kernel_ridge.RIDGE_PENALTY * np.eye(200)
        expected = np.linalg.solve(matrix, target[mask])
        assert np.linalg.norm(solution[mask] - expected) < 0.03 * np.linalg.norm(expected)
        assert not solution[~mask].any()


def test_blend_learns_what_the_network_cannot_and_is_stored(tmp_path):
    model = train_model(make_config(tmp_path), tmp_path)
    predictions = model.predict(NEW_POINTS).predictions
    assert np.std(predictions - compute_wave(NEW_POINTS)) < 0.05
    assert model.kernel_ridge.sample_count == 400
    for copy in (minidl.load(tmp_path / "run"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(copy.predict(NEW_POINTS).predictions, predictions)
    np.testing.assert_allclose(model.predict(NEW_POINTS[:1]).predictions, predictions[:1], atol=1e-6)


def test_classes_are_blended_and_exported(tmp_path):
    config = make_config(tmp_path, lambda points: np.where(points.prod(1) > 0, "even", "odd"), 2)
    model = train_model(config, tmp_path)
    expected = np.where(NEW_POINTS.prod(1) > 0, "even", "odd")
    assert np.mean(model.predict(NEW_POINTS).predictions == expected) > 0.9
    pytest.importorskip("onnxruntime")
    assert minidl.export_onnx(model, tmp_path / "model.onnx").difference < 1e-3


def test_noise_stores_no_samples_and_shows_no_gain_out_of_fold(tmp_path):
    config = make_config(tmp_path, lambda points: np.random.default_rng(2).standard_normal(len(points)))
    model = train_model(config, tmp_path)
    assert model.kernel_ridge.sample_count == 0
    loaded = minidl.load(tmp_path / "run")
    assert evaluate_split(loaded, load_model_data(loaded).val, 512).metrics["r2"] < 0.02


def test_out_of_fold_outputs_do_not_depend_on_the_batch_size(tmp_path):
    model = train_model(make_config(tmp_path), tmp_path)
    split = load_model_data(model).val
    assert evaluate_split(model, split, 512).loss == pytest.approx(
        evaluate_split(model, split, 50).loss, 1e-4
    )


def test_sample_count_is_bounded_and_reported(tmp_path, capsys):
    model = minidl.train(make_config(tmp_path), tmp_path / "run", ["train.kernel_ridge=150"])
    assert model.kernel_ridge.sample_count == 150
    assert "stores 150 vectors" in "".join(capsys.readouterr())


def test_resumed_run_equals_an_uninterrupted_one(tmp_path):
    config = make_config(tmp_path)
    expected = train_model(config, tmp_path, "train.epochs=3").predict(NEW_POINTS).predictions
    train_model(config, tmp_path)
    resumed = minidl.train(resume=tmp_path / "run", overrides=["train.epochs=3"], quiet=True)
    np.testing.assert_array_equal(resumed.predict(NEW_POINTS).predictions, expected)


def test_refitted_and_validated_models_keep_their_own_samples(tmp_path):
    train_model(make_config(tmp_path, split="time"), tmp_path)
    model = minidl.load(tmp_path / "run")
    assert model.kernel_ridge.sample_count == 400
    assert model.get_evaluation_model().kernel_ridge.sample_count == 340


def test_changing_the_weights_discards_the_blend(tmp_path):
    model = train_model(make_config(tmp_path), tmp_path)
    model.load_state_dict(model.state_dict())
    assert model.kernel_ridge is None


def test_a_single_fold_is_reported(tmp_path, capsys):
    model = minidl.train(make_config(tmp_path), tmp_path / "run", ["train.folds=1"])
    assert model.kernel_ridge is None
    assert "needs train.folds above 1" in "".join(capsys.readouterr())
