"""Convolution and pooling of volumes (N, D, H, W, C), on the kernels for images.

A `depth` window slides along the rows of a view (N, D, H * W, C), and its width is 1.
"""

from dataclasses import dataclass, replace

import numpy as np

from minidl.kernels.columns import Window, col2im, im2col
from minidl.kernels.conv import Convolution
from minidl.kernels.fusion import Epilogue, Prologue, copy_fused
from minidl.kernels.memory import allocate_array


def view_as_slices(volumes: Prologue) -> Prologue:
    """Return `volumes` as a batch of images (N * D, H, W, C). Kernels check only the other arrays' sizes."""
    return replace(volumes, values=volumes.values.reshape(-1, *volumes.values.shape[2:]))


@dataclass(frozen=True)
class VolumeConvolution:
    """A 3-D convolution, with the interface of `Convolution`.

    It stacks the input slices of each output slice along the channels, and convolves them in 2-D. So the
    weights are (filter_y, filter_x, filter depth, C / groups, filters), and Winograd's algorithm applies.
    """

    depth: Window
    slices: Convolution

    @classmethod
    def from_slices(cls, depth: Window, convolution: Convolution) -> VolumeConvolution:
        """Extend the `convolution` of one slice by the window `depth`."""
        window = convolution.window
        # With each group as a pixel of its own, a group's stacked channels are adjacent.
        width = window.height * window.width * convolution.groups
        return cls(
            depth._replace(width=width, out_width=width, channels=window.channels // convolution.groups),
            replace(convolution, window=window._replace(channels=depth.filter_y * window.channels)),
        )

    def forward(self, x: Prologue, weights: np.ndarray, epilogue: Epilogue) -> None:
        """Write the output, (N, output D, output H, output W, filters), through `epilogue`."""
        self.slices.forward(self._stack_slices(x), self._merge_depth(weights), epilogue)

    def backward(
        self,
        x: Prologue | None,
        dy: Prologue,
        weights: np.ndarray,
        grad: np.ndarray | None,
        epilogue: Epilogue | None,
    ) -> None:
        """Fill the weight gradient `grad`, and write the input gradient through `epilogue`, if given."""
        batch_size = len(dy.values)
        stacked_grad = self._allocate_stacked(batch_size) if epilogue else None
        self.slices.backward(
            self._stack_slices(x) if x and grad is not None else None,
            view_as_slices(dy),
            self._merge_depth(weights),
            None if grad is None else self._merge_depth(grad),
            None if stacked_grad is None else Epilogue(stacked_grad),
        )
        if epilogue and stacked_grad is not None:
            window = self.slices.window
            channels = window.channels // self.depth.filter_y
            shape = (batch_size, self.depth.height, window.height, window.width, channels)
            dx = allocate_array(shape, weights.dtype)
            col2im(stacked_grad, dx, self.depth, channels_last=True)
            copy_fused(Prologue(dx), epilogue)

    def _allocate_stacked(self, batch_size: int) -> np.ndarray:
        window = self.slices.window
        shape = (batch_size * self.depth.out_height, window.height, window.width, window.channels)
        return allocate_array(shape, self.slices.dtype)

    def _stack_slices(self, x: Prologue) -> Prologue:
        """Return (N * output D, H, W, filter depth * C): the input slices of each output slice."""
        stacked = self._allocate_stacked(len(x.values))
        im2col(x.materialize(), stacked, self.depth, channels_last=True)
        return Prologue(stacked)

    @staticmethod
    def _merge_depth(weights: np.ndarray) -> np.ndarray:
        return weights.reshape(*weights.shape[:2], -1, weights.shape[-1])
