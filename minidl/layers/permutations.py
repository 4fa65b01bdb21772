"""Layers that reorder the values of a sample."""

from typing import Any

from minidl.config import Count
from minidl.layers import Layer, Shape, register_layer


@register_layer("transpose")
class Transpose(Layer):
    """Permutes the axes of each sample. The last axis becomes the channels."""

    axes: list[int]
    """The input axis of each output axis, without the batch: [1, 0] swaps positions and channels."""

    def setup(self, shape: Shape) -> None:
        rank = len(shape)
        self._order = [axis + rank if axis < 0 else axis for axis in self.axes]
        if sorted(self._order) != list(range(rank)):
            raise ValueError(
                f"axes must be a permutation of {list(range(rank))} for the input {shape}, not {self.axes}"
            )

    def forward(self, x: Any) -> Any:
        return x.transpose(0, *(axis + 1 for axis in self._order))


@register_layer("pixel_shuffle")
class PixelShuffle(Layer):
    """Upsamples an image by moving each run of `factor` ** 2 channels into a square of pixels."""

    factor: Count
    """The factor on the height and the width."""

    def setup(self, shape: Shape) -> None:
        if len(shape) != 3 or shape[-1] % self.factor**2:
            raise ValueError(f"expected an image with a multiple of {self.factor**2} channels, not {shape}")

    def forward(self, x: Any) -> Any:
        batch_size, height, width, _ = x.shape
        squares = x.reshape(batch_size, height, width, -1, self.factor, self.factor)
        return squares.transpose(0, 1, 4, 2, 5, 3).reshape(
            batch_size, height * self.factor, width * self.factor, -1
        )
