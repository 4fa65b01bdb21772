"""Volumes in arrays, from `init` to `predict`."""

import numpy as np
import pytest

from minidl.data.sources.array_axes import infer_layout
from minidl.kernels.warp import IDENTITY_AUGMENTATION, warp_images


@pytest.mark.parametrize(
    ("shape", "form", "expected"),
    [
        ((8, 8, 8), None, (8, 8, 8, 1)),
        ((8, 8, 8), "pictures", (8, 8, 8)),
        ((6, 9, 9), None, (6, 9, 9)),
        ((6, 9, 9), "volumes", (6, 9, 9, 1)),
        ((6, 9, 9, 2), None, (6, 9, 9, 2)),
        ((2, 6, 9, 9), None, (6, 9, 9, 2)),
    ],
)
def test_layout_is_inferred_from_the_shape(shape, form, expected):
    assert infer_layout([np.zeros((3, *shape))], form, None).shape == expected


def test_augmentation_moves_all_slices_of_a_volume_together():
    volumes = np.random.default_rng(0).random((3, 4, 5, 6, 2), np.float32)
    parameters = np.tile(IDENTITY_AUGMENTATION, (2, 1))
    parameters[0, 2:4] = 1, -1  # a horizontal flip
    warped = warp_images(volumes, parameters, indices=np.array([2, 0]))
    np.testing.assert_allclose(warped, [volumes[2, :, :, ::-1], volumes[0]], atol=1e-6)


@pytest.mark.parametrize("task", ["classification", "segmentation"])
def test_command_line_learns_bright_slices(cli, tmp_path, task):
    rng = np.random.default_rng(0)
    labels = np.arange(40) % 2
    masks = np.zeros((40, 8, 8, 8), np.uint8)
    masks[range(40), 1 + 5 * labels] = 1
    targets = labels if task == "classification" else masks
    np.savez(tmp_path / "data.npz", x=rng.standard_normal(masks.shape, np.float32) + 8 * masks, y=targets)
    cli.run("init", tmp_path / "data.npz", "--out", tmp_path / "net.yaml")
    overrides = ["train.epochs=3", "train.batch_size=4", "data.augment.flip=true"]
    cli.run("train", tmp_path / "net.yaml", *overrides, "--out", tmp_path / "run")
    cli.run("predict", tmp_path / "run", tmp_path / "data.npz", "--out", tmp_path / "predictions.npy")
    assert np.mean(np.load(tmp_path / "predictions.npy") == targets) > 0.97
