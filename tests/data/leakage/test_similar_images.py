import io

import numpy as np
import pytest
from PIL import Image, ImageEnhance
from support.datasets import generate_scenes

from minidl.data.image_signatures import compute_signatures
from minidl.data.leakage.images import group_by_hash, group_similar_images


def compress_image(image):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=20)
    return Image.open(file)


TRANSFORMS = {
    "darker": lambda image: ImageEnhance.Brightness(image).enhance(0.4),
    "clipped": lambda image: ImageEnhance.Brightness(image).enhance(1.5),
    "contrast": lambda image: ImageEnhance.Contrast(image).enhance(1.6),
    "compressed": compress_image,
    "smaller": lambda image: image.resize((40, 40)),
    "shifted": lambda image: image.crop((1, 1, 96, 96)),
    "noisy": lambda image: np.asarray(image) + np.random.default_rng(0).normal(0, 8, (96, 96, 3)),
    "flipped and darker": lambda image: np.asarray(compress_image(image))[:, ::-1] // 2,
    **{method.name: lambda image, method=method: image.transpose(method) for method in Image.Transpose},
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_each_image_is_grouped_with_its_duplicate_and_no_other(transform):
    originals = generate_scenes(100)
    images = [*originals, *map(TRANSFORMS[transform], originals)]
    signatures = np.concatenate([compute_signatures(np.asarray(image)[None]) for image in images])
    assert group_similar_images(signatures).tolist() == 2 * list(range(100))


def test_flipped_duplicates_are_found_among_thousands():
    images = np.random.default_rng(0).integers(0, 256, (3000, 12, 12), np.uint8)
    groups = group_similar_images(compute_signatures(np.concatenate([images, images[:300, ::-1]])))
    assert groups.tolist() == [*range(3000), *range(300)]


def test_nearly_featureless_surfaces_are_grouped_across_exposures():
    """The lighting dominates each image, and sensor noise dominates its edges."""
    rng = np.random.default_rng(0)
    coarse = rng.normal(0, 20, (150, 3, 3)).astype(np.float32)
    surfaces = np.stack(
        [Image.fromarray(pixels).resize((32, 32), Image.Resampling.BICUBIC) for pixels in coarse]
    )
    surfaces += np.linspace(80, 140, 32, dtype=np.float32)
    images = np.concatenate([surfaces * gain for gain in (0.6, 1.0)]) + rng.normal(0, 0.8, (300, 32, 32))
    groups = group_similar_images(compute_signatures(images.round()))
    is_duplicate = np.corrcoef(images.reshape(300, -1)) > 0.995
    assert is_duplicate.sum() > 500
    assert (groups[:, None] == groups)[is_duplicate].all()
    assert len(set(groups)) > 120


def test_blank_images_and_a_fixed_camera_form_no_large_group():
    blank_images = np.arange(50, dtype=np.uint8)[:, None, None, None] * np.ones((24, 24, 3), np.uint8)
    assert group_similar_images(compute_signatures(blank_images)).tolist() == list(range(50))
    images = np.asarray(generate_scenes(1)[0]) + np.random.default_rng(0).normal(0, 3, (200, 96, 96, 3))
    assert np.bincount(group_similar_images(compute_signatures(images))).max() <= 25


def test_a_shape_that_slides_over_a_plain_background_does_not_chain():
    images = np.zeros((900, 48, 48, 1), np.uint8)
    for image, (top, left) in zip(images, np.ndindex(30, 30), strict=True):
        image[top : top + 18, left : left + 18] = 200
    assert np.bincount(group_similar_images(compute_signatures(images))).max() <= 30


def test_a_class_whose_images_are_all_similar_can_still_be_split():
    classes = np.arange(10).repeat(12)
    noise = np.random.default_rng(0).normal(0, 20, (120, 96, 96, 3))
    signatures = compute_signatures(np.stack(generate_scenes(10))[classes] + noise)
    assert np.bincount(group_similar_images(signatures, classes)).max() <= 4


def test_similar_hashes_are_found_among_many():
    rng = np.random.default_rng(0)
    hashes = rng.integers(0, 2**64, (10_000, 8), np.uint64)
    flipped_bits = np.packbits(rng.random((10_000, 512)) < 0.06, axis=1).view(np.uint64)
    groups = group_by_hash(np.concatenate([hashes, hashes ^ flipped_bits]), np.full(20_000, 128))
    assert np.array_equal(groups, np.tile(np.arange(10_000), 2))
