"""A strided convolution as one with stride 1, whose pixel holds a (stride_y, stride_x) block of pixels.

The pixels of a block are its phases. Winograd's algorithm needs this form for the input gradient.
"""

from math import ceil

import numpy as np

from minidl.kernels.columns import Window, col2im
from minidl.kernels.dispatch import load_kernel_module
from minidl.kernels.fusion import Epilogue, Prologue, copy_fused
from minidl.kernels.memory import allocate_array
from minidl.kernels.recording import cache_for_inference


def get_block_window(window: Window) -> Window:
    """Return the window whose im2col matrix holds the blocks of the input of `window`."""
    pad_y = window.pad_y % window.stride_y
    pad_x = window.pad_x % window.stride_x
    return window._replace(
        out_height=ceil((window.height + pad_y) / window.stride_y),
        out_width=ceil((window.width + pad_x) / window.stride_x),
        filter_y=window.stride_y,
        filter_x=window.stride_x,
        pad_y=pad_y,
        pad_x=pad_x,
    )


def get_polyphase_window(window: Window) -> Window:
    """Return the window with stride 1 over those blocks that is equivalent to the undilated `window`."""
    block_window = get_block_window(window)
    return window._replace(
        height=block_window.out_height,
        width=block_window.out_width,
        channels=window.stride_y * window.stride_x * window.channels,
        filter_y=ceil(window.filter_y / window.stride_y),
        filter_x=ceil(window.filter_x / window.stride_x),
        stride_y=1,
        stride_x=1,
        pad_y=window.pad_y // window.stride_y,
        pad_x=window.pad_x // window.stride_x,
    )


@cache_for_inference
def to_polyphase_weights(weights: np.ndarray, window: Window) -> np.ndarray:
    """Return the weights of `window` as those of its polyphase window, padded with zero taps."""
    polyphase = get_polyphase_window(window)
    padded_shape = (polyphase.filter_y * window.stride_y, polyphase.filter_x * window.stride_x)
    row_indices = np.full((*padded_shape, window.channels), -1, np.intp)
    unpadded = row_indices[: window.filter_y, : window.filter_x]
    unpadded[...] = np.arange(unpadded.size).reshape(unpadded.shape)
    by_phase = row_indices.reshape(polyphase.filter_y, window.stride_y, polyphase.filter_x, -1)
    reordered = allocate_array((row_indices.size, weights.shape[-1]), weights.dtype)
    module = load_kernel_module("operators", weights.dtype)
    module.GatherRows(weights, by_phase.swapaxes(1, 2).ravel(), reordered).launch()
    return reordered


def merge_phases(blocks: np.ndarray, window: Window, epilogue: Epilogue) -> None:
    """Write `blocks` (N, block count, phases * C) as images (N, H, W, C) through `epilogue`."""
    assert epilogue.values is not None
    images = epilogue.values.reshape(len(blocks), window.height, window.width, window.channels)
    col2im(blocks, images, get_block_window(window), channels_last=True)
    copy_fused(Prologue(images), epilogue)
