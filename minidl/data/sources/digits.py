"""The bundled handwritten digits.

"Optical Recognition of Handwritten Digits", E. Alpaydin and C. Kaynak, 1998, UCI Machine Learning Repository,
doi:10.24432/C50P49, CC BY 4.0. digits.csv.gz is scikit-learn's copy, unchanged.
"""

import gzip
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from minidl.data.encoder import Encoder
from minidl.data.encoders.images.encoder import ImageEncoder
from minidl.data.encoders.images.resizing import ResizeOptions
from minidl.data.pipeline import Pipeline
from minidl.data.samples import Samples
from minidl.data.source import Source, register_data_source
from minidl.layers import TensorSpec

_IMAGE_SHAPE = (8, 8, 1)
_WHITE_LEVEL = 16
_DIGIT_COUNTS = {"train": 1257, "val": 180, "test": 360}  # 70%, 10% and 20%
_STRIP_LENGTH_RANGE = (3, 8)  # in digits; shorter strips would often be near-duplicates
_STRIPS_PER_DIGIT = 2  # so that each digit appears about ten times


@register_data_source("digits")
class DigitsSource(Source):
    """1,797 handwritten digits of 8x8 pixels, with values from 0 to 16. They come with minidl."""

    _image_shape = _IMAGE_SHAPE

    def create_encoders(self, ports: Mapping[str, TensorSpec]) -> dict[str, Encoder]:
        """Return encoders that scale the image files given to `predict` to the digits' range."""
        resize_options = ResizeOptions(resize="stretch", white=_WHITE_LEVEL)
        return {
            name: ImageEncoder(name=name, shape=self._image_shape, framing=resize_options)
            for name, tensor_spec in ports.items()
            if tensor_spec.shape == self._image_shape
        }

    def read(self, pipeline: Pipeline) -> Samples | dict[str, Samples]:
        return Samples(*_read_digits(), "digit {}".format)


@register_data_source("digit_strips")
class DigitStripsSource(DigitsSource):
    """Images of 8x64 pixels with three to seven of the bundled digits at random offsets, and their text.

    Each split is composed from its own digits.
    """

    _image_shape = (8, 64, 1)

    def read(self, pipeline: Pipeline) -> dict[str, Samples]:
        images, labels = _read_digits()
        rng = np.random.default_rng(0)
        pools = np.split(rng.permutation(len(images)), np.cumsum(list(_DIGIT_COUNTS.values()))[:-1])
        return {
            name: self._compose_strips(images[pool], labels[pool], rng)
            for name, pool in zip(_DIGIT_COUNTS, pools, strict=True)
        }

    def _compose_strips(self, images: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> Samples:
        """Return strips of random digit `images` from left to right, with their `labels` as texts."""
        strips = np.zeros((_STRIPS_PER_DIGIT * len(images), *self._image_shape), np.uint8)
        strip_width, digit_width = strips.shape[2], images.shape[2]
        texts = []
        for strip in strips:
            indices = rng.integers(len(images), size=rng.integers(*_STRIP_LENGTH_RANGE))
            margins = np.sort(rng.integers(strip_width - digit_width * len(indices) + 1, size=len(indices)))
            for left, index in zip(margins + digit_width * np.arange(len(indices)), indices, strict=True):
                strip[:, left : left + digit_width] = images[index]
            texts.append("".join(map(str, labels[indices])))
        return Samples(strips, np.array(texts), "strip {}".format)


def _read_digits() -> tuple[np.ndarray, np.ndarray]:
    """Return the images (N, 8, 8, 1) and their labels (N,), both uint8."""
    with gzip.open(Path(__file__).with_name("digits.csv.gz"), "rt") as file:
        rows = np.loadtxt(file, np.uint8, delimiter=",")
    return rows[:, :-1].reshape(-1, *_IMAGE_SHAPE).copy(), rows[:, -1]
