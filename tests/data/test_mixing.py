import numpy as np
import pytest
from support.small_runs import read_run_files, resume_run, run_until_interrupted, train_small_run

import minidl
from minidl.api import read_config
from minidl.data.mixing import MixedTargets, select_partners
from minidl.errors import UserError
from minidl.training.data_loading import load_config_data

IMAGE = {"name": "x", "type": "data", "image_conf": {"channels": 1, "img_size": 8}}
SCORES = {"name": "y", "type": "fc", "size": 3}


def load_training_split(tmp_path, layers, x, y, **augment):
    np.savez(tmp_path / "data.npz", x=x, y=y)
    data = {"type": "arrays", "path": str(tmp_path / "data.npz"), "augment": augment, "validation": 0}
    return load_config_data(read_config({"layers": layers, "data": data})).train


@pytest.mark.parametrize("augment", [{"mixup": 1}, {"cutmix": 1}, {"mixup": 0.4, "cutmix": 1, "flip": True}])
def test_inputs_have_the_fraction_of_the_targets_on_any_number_of_ranks(tmp_path, augment):
    labels = np.arange(30) % 3
    x = np.ones((30, 8, 8, 1)) * (labels + np.arange(30) * 1e-6)[:, None, None, None]
    split = load_training_split(tmp_path, [IMAGE, SCORES], x, labels, **augment)
    levels = split.get_inputs(np.arange(3))["x"].mean((1, 2, 3))
    fractions = []
    for epoch in range(20):
        indices = np.random.default_rng(epoch).permutation(30)[:7]
        inputs, targets = split.get_training_batch(indices, slice(0, 7), epoch)
        original, partner, fraction = targets["y"]
        np.testing.assert_array_equal(original, labels[indices])
        expected = (1 - fraction) * levels[original] + fraction * levels[partner]
        np.testing.assert_allclose(inputs["x"].mean((1, 2, 3)), expected, atol=1e-3)
        np.testing.assert_array_equal(
            split.get_training_batch(indices, slice(4, 7), epoch)[0]["x"], inputs["x"][4:]
        )
        fractions.append(fraction)
    assert np.std(fractions) > 0.1


def test_cutmix_pastes_the_mask_with_the_image(tmp_path):
    masks = np.random.default_rng(0).integers(2, size=(20, 8, 8))
    layers = [IMAGE, {"name": "y", "type": "conv", "num_filters": 2, "filter_size": 1}]
    split = load_training_split(tmp_path, layers, masks[..., None] * 1.0, masks, cutmix=5)
    inputs, targets = split.get_training_batch(np.arange(8), slice(0, 8), 0)
    np.testing.assert_array_equal(targets["y"], inputs["x"][..., 0] > 0)
    assert (targets["y"] != masks[:8]).any()


def test_mixed_targets_train_like_soft_labels():
    x = np.random.default_rng(0).standard_normal((4, 8, 8, 1))
    original, partner = np.array([0, 1, 2, 0]), np.array([1, 1, 0, 2])
    models = [minidl.build({"layers": [IMAGE, SCORES]}) for _ in range(2)]
    mixed_loss = models[0].compute_gradients(x, {"y": MixedTargets(original, partner, 0.3)})
    assert mixed_loss == pytest.approx(
        models[1].compute_gradients(x, 0.7 * np.eye(3)[original] + 0.3 * np.eye(3)[partner])
    )
    np.testing.assert_allclose(models[0].grads, models[1].grads, atol=1e-6)


def test_partners_come_from_the_same_fold():
    folds = np.arange(50) % 3
    indices = np.random.default_rng(0).permutation(50)[:20]
    partners = select_partners(indices, folds)
    assert (folds[partners] == folds[indices]).all() and (partners != indices).all()


def test_flat_rows_take_mixup_but_not_cutmix(tmp_path):
    layers = [{"name": "x", "type": "data", "size": 2}, SCORES]
    arrays = np.arange(24.0).reshape(12, 2), np.arange(12) % 3
    assert load_training_split(tmp_path, layers, *arrays, mixup=1).varying_inputs == ["x"]
    with pytest.raises(UserError, match="needs images or signals"):
        load_training_split(tmp_path, layers, *arrays, cutmix=1)


def test_mixed_run_resumes_exactly(tmp_path):
    overrides = ["data.augment.mixup=0.2", "data.augment.cutmix=1", "train.folds=2", "train.epochs=2"]
    train_small_run(tmp_path / "uninterrupted", *overrides)
    run_until_interrupted(20, lambda: train_small_run(tmp_path / "resumed", *overrides))
    resume_run(tmp_path / "resumed")
    assert read_run_files(tmp_path / "resumed") == read_run_files(tmp_path / "uninterrupted")
