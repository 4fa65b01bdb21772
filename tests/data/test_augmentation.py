import numpy as np
import pytest
from PIL import Image
from support.datasets import get_all_samples, load_test_data, save_arrays

from minidl.data.augmentation import Augmentation
from minidl.errors import UserError
from minidl.kernels.warp import warp_images

ALL_OPTIONS = {
    "flip": True,
    "vertical_flip": True,
    "turns": True,
    "shift": 2,
    "crop": 0.6,
    "brightness": 0.3,
    "contrast": 0.3,
}


def collect_results(options, image, count=200):
    parameters = Augmentation(**options).sample_parameters(count, image.shape[:2], seed=0, epoch=0)
    return {result.tobytes() for result in warp_images(np.stack([image] * count), parameters)}


def to_byte_set(images):
    return {image.astype(np.float32).tobytes() for image in images}


def test_flips_rotations_and_shifts_match_numpy_exactly(variant):
    image = np.random.default_rng(0).integers(0, 256, (5, 5, 3), np.uint8)
    wide = image[:3]
    assert collect_results({}, wide) == to_byte_set([wide])
    assert collect_results({"flip": True}, wide) == to_byte_set([wide, wide[:, ::-1]])
    assert collect_results({"vertical_flip": True}, wide) == to_byte_set([wide, wide[::-1]])
    assert collect_results({"turns": True}, image) == to_byte_set(
        np.rot90(image, turns) for turns in range(4)
    )
    padded = np.pad(wide, ((1, 1), (1, 1), (0, 0)), "edge")
    assert collect_results({"shift": 1}, wide) == to_byte_set(
        padded[y : y + 3, x : x + 5] for y in range(3) for x in range(3)
    )


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 7, 3), (19, 19, 2)])
def test_the_kernel_matches_interpolation_by_numpy(variant, shape, dtype):
    rng = np.random.default_rng(1)
    images = rng.integers(0, 256, (40, *shape)).astype(dtype)
    parameters = Augmentation(**ALL_OPTIONS).sample_parameters(40, shape[:2], 0, 0)
    mean, std = rng.uniform(50, 200, (2, shape[2]))
    grid = np.arange(shape[0])
    results = warp_images(images, parameters, tuple(mean), tuple(std))
    for image, row, result in zip(images, parameters, results, strict=True):
        image = image.swapaxes(0, 1) if row[4] else image
        for axis, (start, extent) in enumerate(row[:4].reshape(2, 2)):
            positions = start * len(grid) + extent * (grid + 0.5) - 0.5
            image = np.apply_along_axis(
                lambda line, points=positions: np.interp(points, grid, line), axis, image
            )
        np.testing.assert_allclose(result, (image * row[-2] + mean * row[-1]) / std, atol=1e-4)


def test_brightness_multiplies_and_contrast_keeps_the_mean():
    gray = np.full((50, 2, 2, 1), 100, np.uint8)
    brightened = (
        warp_images(gray, Augmentation(brightness=0.2).sample_parameters(50, (2, 2), 0, 0), (60.0,)) + 60
    )
    assert 80 <= brightened.min() < 85 and 115 < brightened.max() <= 120
    np.testing.assert_allclose(
        warp_images(gray, Augmentation(contrast=0.5).sample_parameters(50, (2, 2), 0, 0), (100.0,)),
        0,
        atol=1e-4,
    )


def load_mask_data(tmp_path, augment):
    masks = 2 * np.random.default_rng(0).integers(0, 2, (30, 4, 4)).repeat(3, 1).repeat(3, 2)
    np.savez(tmp_path / "data.npz", x=(masks * 100).astype(np.uint8), y=masks)
    data = {"type": "arrays", "path": tmp_path / "data.npz", "augment": augment, "mean": [0], "std": [1]}
    return load_test_data(data, (12, 12, 1), (12, 12, 3))


def test_masks_are_transformed_with_their_images_and_gain_no_label(tmp_path):
    train = load_mask_data(tmp_path, ALL_OPTIONS | {"brightness": 0, "contrast": 0}).train
    x, y = get_all_samples(train, epoch=3)
    assert set(np.unique(y)) == {0, 2}
    assert not np.array_equal(y, get_all_samples(train)[1])
    assert (x[y == 2] >= 50).all() and (
        x[y == 0] <= 150
    ).all()  # the nearest pixel has a weight of 1/4 or more


def test_augmentation_depends_on_the_epoch_but_not_on_the_batch(tmp_path):
    train, reloaded = load_mask_data(tmp_path, ALL_OPTIONS).train, load_mask_data(tmp_path, ALL_OPTIONS).train
    x, y = get_all_samples(train, epoch=1)
    assert not np.array_equal(get_all_samples(reloaded, epoch=0)[0], x)
    batch = reloaded.get_batch(np.array([7, 2]), epoch=1)
    assert np.array_equal(batch[0]["x"], x[[7, 2]]) and np.array_equal(batch[1]["y"], y[[7, 2]])


@pytest.mark.parametrize("nearest", [False, True])
def test_rotation_matches_pillow(variant, nearest):
    image = np.random.default_rng(0).integers(0, 256, (15, 21), np.uint8)
    parameters = Augmentation(rotate=40).sample_parameters(10, image.shape, 0, 0)
    angles = np.degrees(parameters[:, 5])
    assert 20 < abs(angles).max() <= 40 and angles.min() < 0 < angles.max()
    method = Image.Resampling.NEAREST if nearest else Image.Resampling.BILINEAR
    results = warp_images(np.stack([image[..., None]] * 10), parameters, nearest=nearest)
    for angle, result in zip(angles, results, strict=True):
        rotated = np.asarray(Image.fromarray(image.astype(np.float32)).rotate(angle, method))
        np.testing.assert_allclose(result[3:-3, 6:-6, 0], rotated[3:-3, 6:-6], atol=0.01)


def test_cutout_fills_one_window_with_the_mean_and_leaves_the_mask_unchanged(variant, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.full((30, 12, 12, 1), 9, np.uint8), y=np.ones((30, 12, 12), int))
    options = {"mean": [5], "std": [1], "classes": ["a", "b"], "augment": {"cutout": 0.5}}
    data = load_test_data({"type": "arrays", "path": tmp_path / "a.npz", **options}, (12, 12, 1), (12, 12, 2))
    x, y = get_all_samples(data.train, epoch=0)
    is_cut_out = x[..., 0] == 0
    assert (is_cut_out | (x[..., 0] == 4)).all() and (y == 1).all()
    assert np.array_equal(is_cut_out, is_cut_out.any(2)[:, :, None] & is_cut_out.any(1)[:, None])
    assert is_cut_out.sum((1, 2)).max() == 36 and is_cut_out.sum((1, 2)).min() >= 9


def test_quarter_turns_reject_an_image_that_is_not_square(tmp_path):
    options = save_arrays(tmp_path, x=np.arange(240.0).reshape(10, 4, 6, 1), y=np.arange(10) % 2)
    with pytest.raises(UserError, match=r"augment\.turns .* \(4, 6, 1\)"):
        load_test_data(options | {"augment": {"turns": True}}, (4, 6, 1), (2,))
