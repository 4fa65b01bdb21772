"""Geometric and photometric augmentation and normalization of a batch of images, in one pass."""

import functools

import numpy as np

from minidl.kernels.dispatch import load_kernel_module

IDENTITY_AUGMENTATION = (0.0, 1.0, 0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0, -1.0)
"""The augmentation parameters that only normalize an image.

They are the crop's top, height, left and width as fractions of the image (a negative size flips); whether to
transpose; the rotation angle; the cutout's top, left and side; and the gain and the bias.
"""
PHOTOMETRIC_PARAMETERS = slice(-5, None)
"""The parameters that do not apply to a mask: the cutout, the gain and the bias."""


def warp_images(
    images: np.ndarray,
    augmentations: np.ndarray | None = None,
    mean: tuple[float, ...] = (0.0,),
    std: tuple[float, ...] = (1.0,),
    nearest: bool = False,
    indices: np.ndarray | None = None,
) -> np.ndarray:
    """Return float32 (warped image * gain + mean * bias) / std for each selected image.

    Images are (N, H, W, C), signals (N, length, C) or volumes (N, D, H, W, C). The augmentation parameters
    are float64, with 11 for each selected image; None only normalizes. `mean` and `std` have one value, or
    one per channel. `nearest` selects nearest-neighbor interpolation, as masks need. The np.intp indices
    select all images by default.
    """
    if indices is None:
        indices = np.arange(len(images))
    if images.ndim == 5 and augmentations is not None:  # all slices of a volume move together
        depth = images.shape[1]
        slices = images[indices].reshape(-1, *images.shape[2:])
        warped = warp_images(slices, augmentations.repeat(depth, 0), mean, std, nearest)
        return warped.reshape(len(indices), *images.shape[1:])
    channels = images.shape[-1]
    source = np.ascontiguousarray(images, np.uint8 if images.dtype == np.uint8 else np.float32)
    if (
        augmentations is None or source.ndim < 4
    ):  # a signal or an unwarped image is treated as one row of pixels
        source = source.reshape(len(source), 1, -1, channels)
    if augmentations is None:
        augmentations = _repeat_identity(len(indices))
    out = np.empty((len(indices), *images.shape[1:]), np.float32)
    scale, center = _build_row_normalization(mean, std, source.shape[2] * channels)
    load_kernel_module("warp", np.float32).Warp(
        source, indices, augmentations, scale, center, out, nearest
    ).launch()
    return out


@functools.lru_cache(8)
def _repeat_identity(count: int) -> np.ndarray:
    """Return `count` rows of the augmentation parameters that only normalize."""
    return np.tile(IDENTITY_AUGMENTATION, (count, 1))


@functools.lru_cache(8)
def _build_row_normalization(
    mean: tuple[float, ...], std: tuple[float, ...], row_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return 1 / std and mean / std, each repeated to the `row_size` values of one image row."""
    scale = np.divide(1, std)
    center = np.divide(mean, std)
    return (
        np.tile(scale, row_size // len(scale)).astype(np.float32),
        np.tile(center, row_size // len(center)).astype(np.float32),
    )
