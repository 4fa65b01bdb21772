"""Mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019): each sample of a batch is mixed with a partner.

The loss is the weighted mean of the losses against both samples' targets, so any loss can be used.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from minidl.data.augmentation import Augmentation
from minidl.errors import UserError
from minidl.tasks import Task
from minidl.utils.shapes import Shape


class MixedTargets(NamedTuple):
    """One output's targets for a batch of mixed samples."""

    targets: np.ndarray
    partner_targets: np.ndarray
    partner_fraction: float


def select_partners(indices: np.ndarray, folds: np.ndarray | None) -> np.ndarray:
    """Return a partner for each of a shuffled batch's `indices`: the previous sample of the same fold.

    A partner from another fold would be seen by the ensemble member that is validated on it.
    """
    if folds is None:
        return np.roll(indices, 1)
    partners = indices.copy()
    for fold in np.unique(folds[indices]):
        is_member = folds[indices] == fold
        partners[is_member] = np.roll(indices[is_member], 1)
    return partners


@dataclass
class BatchMix:
    """The mix of one batch. Its methods take (2N, ...) arrays: N samples, followed by their partners."""

    partner_fraction: float
    box: list[tuple[float, float]] | None = None
    """For CutMix, the start and the stop on each spatial axis, as fractions of its size."""

    def mix_inputs(self, pairs: np.ndarray) -> np.ndarray:
        """Return the (N, ...) mixed inputs. An input with no spatial axes is always interpolated."""
        if self.box is not None and pairs.ndim > 2:
            return self.warp_maps(pairs, nearest=False)[: len(pairs) // 2]
        samples, partners = np.split(pairs, 2)
        return samples + self.partner_fraction * (partners - samples)

    def mix_targets(self, pairs: np.ndarray, task: Task) -> np.ndarray | MixedTargets:
        """Return the targets of the mixed inputs. CutMix pastes its box into a target for each pixel."""
        if self.box is not None:
            pasted = task.augment_targets(pairs, self)
            if pasted is not pairs:
                return pasted[: len(pairs) // 2]
        targets, partner_targets = np.split(pairs, 2)
        return MixedTargets(targets, partner_targets, self.partner_fraction)

    def warp_maps(self, maps: np.ndarray, nearest: bool) -> np.ndarray:
        """Return a copy of `maps` (2N, *spatial shape, channels) with each partner's box in its sample."""
        maps = maps.copy()
        samples, partners = np.split(maps, 2)
        window = self.get_window(maps.shape[1:-1])
        samples[:, *window] = partners[:, *window]
        return maps

    def warp_boxes(self, boxes: np.ndarray, spatial_shape: Shape) -> np.ndarray:
        raise UserError("data: augment.cutmix cannot be applied to bounding boxes; remove it")

    def get_window(self, spatial_shape: Shape) -> list[slice]:
        """Return the box's range of pixels on each axis."""
        bounds = zip(self.box or (), spatial_shape, strict=False)
        return [slice(round(start * size), round(stop * size)) for (start, stop), size in bounds]


def sample_mix(augmentation: Augmentation, spatial_shape: Shape, rng: np.random.Generator) -> BatchMix:
    """Draw the mix of a batch whose samples have `spatial_shape`. With both methods, each takes half."""
    if not augmentation.cutmix or (augmentation.mixup and rng.random() < 0.5):
        return BatchMix(rng.beta(augmentation.mixup, augmentation.mixup))
    half_side = rng.beta(augmentation.cutmix, augmentation.cutmix) ** (1 / len(spatial_shape)) / 2
    centers = rng.random(len(spatial_shape)).tolist()
    mix = BatchMix(0, [(max(0, center - half_side), min(1, center + half_side)) for center in centers])
    # The box is clipped to the sample and rounded to pixels, so its area is measured again.
    box_size = math.prod(axis.stop - axis.start for axis in mix.get_window(spatial_shape))
    mix.partner_fraction = box_size / math.prod(spatial_shape)
    return mix
