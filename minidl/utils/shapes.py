"""Validates the shapes and values of users' arrays."""

import math
from collections.abc import Callable

import numpy as np

from minidl.errors import UserError
from minidl.utils.chunks import iterate_chunks

Shape = tuple[int, ...]
Arrays = dict[str, np.ndarray]  # by layer or tensor name


def reshape_samples(samples: np.ndarray, shape: Shape, subject: str = "the samples") -> np.ndarray:
    """Return `samples` (N, ...) with the shape (N, *shape), or raise a UserError that names `subject`.

    Axes of size 1 are added or removed, a channels-first layout is transposed, and a flat `shape` flattens.
    """
    sample_shape = samples.shape[1:]
    if sample_shape == shape or _squeeze_shape(sample_shape) == _squeeze_shape(shape):
        return samples.reshape(-1, *shape)
    if len(sample_shape) > 1 and (*sample_shape[1:], sample_shape[0]) == shape:
        return np.moveaxis(samples, 1, -1)
    if len(shape) == 1 and math.prod(sample_shape) == shape[0]:
        if len(sample_shape) >= 3:  # `fc` flattens an image or a volume with the channels first
            samples = np.moveaxis(samples, -1, 1)
        return samples.reshape(-1, *shape)
    raise UserError(f"{subject} have the shape {sample_shape}, but the network needs {shape}")


def _squeeze_shape(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def check_finite(array: np.ndarray, get_sample_name: Callable[[int], str], subject: str) -> None:
    """Raise a UserError that names `subject` and the first non-finite sample of `array`."""
    if array.dtype.kind not in "biuf":
        raise UserError(f"{subject} must be numbers, not {array.dtype.name} values such as {array.flat[0]}")
    if array.dtype.kind != "f":
        return
    start = 0
    for chunk in iterate_chunks(array):
        is_finite = np.isfinite(chunk).reshape(len(chunk), -1).all(1)
        if not is_finite.all():
            sample_name = get_sample_name(start + int(is_finite.argmin()))
            raise UserError(f"{sample_name}: {subject} hold a NaN or an infinity")
        start += len(chunk)
