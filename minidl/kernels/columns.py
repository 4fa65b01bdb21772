"""The geometry of a sliding window, and im2col and col2im."""

from typing import NamedTuple

import numpy as np

from minidl.kernels.dispatch import load_kernel_module


class Window(NamedTuple):
    """The geometry of a convolution or pooling. It mirrors the struct in pyx/conv/columns.pxd.

    `filter_y` and `filter_x` are the kernel size. `pad_y` and `pad_x` are the top and left padding.
    """

    height: int
    width: int
    channels: int
    out_height: int
    out_width: int
    filter_y: int
    filter_x: int
    stride_y: int
    stride_x: int
    pad_y: int
    pad_x: int
    dilation_y: int
    dilation_x: int

    def get_matrix_shape(self, channels_last: bool) -> tuple[int, int]:
        """Return the shape of one image's im2col matrix."""
        position_count = self.out_height * self.out_width
        patch_size = self.filter_y * self.filter_x * self.channels
        return (position_count, patch_size) if channels_last else (patch_size, position_count)


def im2col(images: np.ndarray, columns: np.ndarray, window: Window, channels_last: bool) -> None:
    """Fill `columns` (N, *matrix shape) with the patches of `images`, (N, H, W, C) or (N, C, H, W)."""
    module = load_kernel_module("im2col", images.dtype)
    module.Im2Col(images, columns, tuple(window), channels_last, False).launch()


def col2im(columns: np.ndarray, images: np.ndarray, window: Window, channels_last: bool) -> None:
    """Fill `images` with the adjoint of `im2col`: each pixel sums its entries of `columns`."""
    module = load_kernel_module("im2col", images.dtype)
    module.Im2Col(images, columns, tuple(window), channels_last, True).launch()
