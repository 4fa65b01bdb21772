"""Data augmentation of images and signals.

Its parameters depend only on the seed, the epoch and the sample.
"""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from minidl.config import Fraction, Limits, NonNegative, NonNegativeInt, Options
from minidl.errors import UserError
from minidl.kernels.warp import IDENTITY_AUGMENTATION, PHOTOMETRIC_PARAMETERS, warp_images

_UNIFORM_DRAW_COUNT = 13  # for each sample, whichever options are on


class Augmentation(Options):
    """Masks and boxes are transformed with their images. Masks are never interpolated."""

    flip: bool = False
    """Flip horizontally."""
    vertical_flip: bool = False
    """Flip vertically."""
    turns: bool = False
    """Rotate by multiples of 90 degrees; the image must be square."""
    rotate: Annotated[float, Limits(ge=0, le=180)] = 0.0
    """Rotate by up to this many degrees each way; the edge is repeated."""
    shift: NonNegativeInt = 0
    """Translate by up to this many pixels each way; the edge is repeated."""
    crop: Annotated[float, Limits(gt=0, le=1)] = 1.0
    """Random resized crop: enlarge a window whose sides are between this fraction and the whole."""
    cutout: Fraction = 0.0
    """Fill a window, whose sides are this fraction of the image's, with the data's mean."""
    brightness: Fraction = 0.0
    """Multiply by a factor up to this far from 1."""
    contrast: Fraction = 0.0
    """Scale about the data's mean by a factor up to this far from 1."""
    mixup: NonNegative = 0.0
    """Mixup: interpolate pairs of samples, by a fraction drawn from Beta(mixup, mixup), such as 0.2."""
    cutmix: NonNegative = 0.0
    """CutMix: paste a box from another sample, whose area is drawn from Beta(cutmix, cutmix), such as 1."""
    features: bool = False
    """Transform the frozen layers' cached feature maps with the images, instead of recomputing them."""

    @property
    def mixes_samples(self) -> bool:
        return bool(self.mixup or self.cutmix)

    @property
    def transforms_samples(self) -> bool:
        """Whether any option but `mixup` and `cutmix` is set."""
        return (
            self.get_option_values() != Augmentation(mixup=self.mixup, cutmix=self.cutmix).get_option_values()
        )

    def validate_shape(self, shape: tuple[int, ...]) -> None:
        """Raise UserError if a sample of `shape`, (*spatial shape, channels), cannot be augmented."""
        if self.turns and (len(shape) < 3 or shape[-3] != shape[-2]):
            raise UserError(f"data: augment.turns needs square images, but the network has the shape {shape}")

    def sample_parameters(
        self, count: int, spatial_shape: tuple[int, ...], seed: int, epoch: int
    ) -> np.ndarray:
        """Return (count, 11) parameters for `kernels.warp`. A signal's `spatial_shape` is (1, length)."""
        height, width = spatial_shape
        draws = iter(np.random.default_rng([seed, 2, epoch]).random((_UNIFORM_DRAW_COUNT, count)))
        quarter_turns = (next(draws) * 4).astype(int) * self.turns
        extent = 1 - (1 - self.crop) * next(draws)
        # A quarter turn is a transposition and a flip of one axis; a half turn flips both axes.
        axes = (
            (height, self.vertical_flip, np.isin(quarter_turns, (2, 3))),
            (width, self.flip, np.isin(quarter_turns, (1, 2))),
        )
        window = []
        for size, may_flip, is_flipped_by_turn in axes:
            shift = np.floor(next(draws) * (2 * self.shift + 1)) - self.shift
            start = (1 - extent) * next(draws) + shift / size
            is_flipped = ((next(draws) < 0.5) & may_flip) ^ is_flipped_by_turn
            window += [start + extent * is_flipped, np.where(is_flipped, -extent, extent)]
        brightness = 1 + self.brightness * (2 * next(draws) - 1)
        contrast = 1 + self.contrast * (2 * next(draws) - 1)
        angle = np.radians(self.rotate) * (2 * next(draws) - 1)
        cutout_top = next(draws) - self.cutout / 2
        cutout_left = next(draws) - self.cutout / 2
        if height == 1:  # a signal is not rotated, and the cutout always covers its only row
            angle = np.zeros(count)
            cutout_top = np.full(count, 0.5 - self.cutout / 2)
        cutout = [cutout_top, cutout_left, np.full(count, self.cutout)]
        gain = brightness * contrast
        mean_coefficient = brightness * (1 - contrast) - 1
        return np.stack([*window, quarter_turns % 2, angle, *cutout, gain, mean_coefficient], axis=1)


@dataclass
class GeometricTransform:
    """The augmentation of one batch, as a task applies it to its targets."""

    augmentation: Augmentation
    parameters: np.ndarray
    """(N, 11), from `Augmentation.sample_parameters`."""

    def warp_maps(self, maps: np.ndarray, nearest: bool) -> np.ndarray:
        """Return `maps` (N, *spatial shape, channels) moved as the inputs were, intensities unchanged."""
        self.augmentation.validate_shape(maps.shape[1:])
        parameters = self.parameters.copy()
        parameters[:, PHOTOMETRIC_PARAMETERS] = IDENTITY_AUGMENTATION[PHOTOMETRIC_PARAMETERS]
        return warp_images(maps, parameters, nearest=nearest)

    def warp_boxes(self, boxes: np.ndarray, spatial_shape: tuple[int, ...]) -> np.ndarray:
        """Return `boxes` (N, count, 4), as fractions xmin, ymin, xmax, ymax, moved as the inputs were.

        A rotated box bounds its inscribed ellipse, which fits most objects better than its corners do.
        """
        top, height, left, width, is_transposed, angle = self.parameters[:, :6].T[..., None]
        xmin, ymin, xmax, ymax = np.where(is_transposed, boxes.T[[1, 0, 3, 2]].mT, boxes.T.mT)
        aspect_ratio = spatial_shape[1] / spatial_shape[0]
        x = (((xmin + xmax) / 2 - left) / width - 0.5) * aspect_ratio
        y = ((ymin + ymax) / 2 - top) / height - 0.5
        x_radius = (xmax - xmin) / 2 / width * aspect_ratio
        y_radius = (ymax - ymin) / 2 / height
        cosine, sine = np.cos(angle), np.sin(angle)
        centers = np.stack([(cosine * x + sine * y) / aspect_ratio, cosine * y - sine * x], -1) + 0.5
        x_extent = np.hypot(cosine * x_radius, sine * y_radius) / aspect_ratio
        radii = np.stack([x_extent, np.hypot(sine * x_radius, cosine * y_radius)], -1)
        return np.concatenate([centers - radii, centers + radii], -1)
