"""Local response normalization: each convention's window, and the cache blocking of the kernel."""

import functools
import math
from typing import Literal, NamedTuple

import numpy as np

from minidl.kernels.dispatch import load_kernel_module

Region = Literal["across", "within"]
Convention = Literal["paddle", "matconvnet", "onednn", "pytorch"]

ALIGNMENT = 16  # values; a multiple of every variant's vector width
L1_BLOCK_SIZE = 1024  # values in a block of several small items, which stays in the L1 cache
L2_BLOCK_SIZE = 32768  # a larger item is split into strips of this many values, which stay in the L2 cache


class LrnOptions(NamedTuple):
    """The options of `ops.lrn`."""

    size: int
    alpha: float
    beta: float
    k: float
    region: Region
    convention: Convention

    def get_window_extent(self) -> tuple[int, int]:
        """Return how many neighbors below and above a value are in its window."""
        shorter = (self.size - 1) // 2
        longer = self.size // 2
        if self.convention == "onednn":
            return shorter, shorter
        if self.convention == "pytorch":
            return longer, shorter
        return shorter, longer

    def get_sum_factor(self, window_axis_count: int) -> float:
        """Return the factor by which a window's sum of squares is multiplied."""
        return self.alpha if self.convention == "matconvnet" else self.alpha / self.size**window_axis_count


class BlockLayout(NamedTuple):
    """The blocking of an array viewed as (item_count, *window axes, inner_size).

    A block is `items_per_block` items by `block_width` of the inner axis. It consists of contiguous runs.
    """

    item_count: int
    item_size: int
    inner_size: int
    items_per_block: int
    block_width: int
    run_length: int
    array_offsets: np.ndarray  # of each run, in the array
    scratch_offsets: np.ndarray  # of each run, in the zero-padded scratch buffer
    axes: list[tuple[int, int, int]]  # for each window axis: scratch stride, neighbors below, neighbors above
    scratch_size: int  # of one block
    margin: int  # the number of zeros before and after a block in scratch


def _align_up(count: int) -> int:
    """Round `count` up to a multiple of ALIGNMENT."""
    return count + -count % ALIGNMENT


def _plan_blocks(
    item_count: int, lengths: tuple[int, ...], inner_size: int, below: int, above: int
) -> BlockLayout:
    """Return the blocking for window axes of `lengths`, and a window from -`below` to +`above`."""
    item_size = math.prod(lengths) * inner_size
    block_width = min(inner_size, _align_up(max(L2_BLOCK_SIZE // math.prod(lengths), 1)))
    is_full_width = block_width == inner_size
    items_per_block = min(item_count, max(L1_BLOCK_SIZE // item_size, 1)) if is_full_width else 1

    # From the last axis to the first. The zeros after one line also serve as those before the next.
    axes: list[tuple[int, int, int]] = []
    scratch_offsets = np.zeros(1, np.intp)
    stride = block_width
    margin = 0
    for length in reversed(lengths):
        if axes or not is_full_width:  # otherwise one run covers the whole last axis
            scratch_offsets = np.add.outer(np.arange(length) * stride, scratch_offsets).ravel()
        axes.insert(0, (stride, min(below, length - 1), min(above, length - 1)))
        padding = min(max(below, above), length - 1)
        margin = max(margin, stride * padding)
        stride = _align_up((length + padding) * stride)
    scratch_offsets = np.add.outer(np.arange(items_per_block) * stride, scratch_offsets).ravel()

    run_stride = lengths[-1] * inner_size if is_full_width else inner_size
    return BlockLayout(
        item_count=item_count,
        item_size=item_size,
        inner_size=inner_size,
        items_per_block=items_per_block,
        block_width=block_width,
        run_length=run_stride if is_full_width else block_width,
        array_offsets=np.arange(len(scratch_offsets)) * run_stride,
        scratch_offsets=scratch_offsets,
        axes=axes,
        scratch_size=items_per_block * stride,
        margin=_align_up(margin),
    )


@functools.lru_cache(maxsize=64)
def _build_kernel_arguments(
    shape: tuple[int, ...], settings: LrnOptions, channels_last: bool
) -> tuple[BlockLayout, float, float, float]:
    """Return the kernel's layout, factor, beta and k for an array of `shape`."""
    rank = len(shape)
    if settings.region == "across":
        begin, end = (rank - 1, rank) if channels_last else (1, 2)
    else:
        begin, end = (1, rank - 1) if channels_last else (2, rank)
    layout = _plan_blocks(
        math.prod(shape[:begin]), shape[begin:end], math.prod(shape[end:]), *settings.get_window_extent()
    )
    return layout, settings.get_sum_factor(end - begin), settings.beta, settings.k


def compute_lrn(
    x: np.ndarray, dy: np.ndarray | None, result: np.ndarray, settings: LrnOptions, channels_last: bool = True
) -> np.ndarray:
    """Fill and return `result`: the LRN of `x` or, given `dy`, the gradient of x. All have one shape."""
    arguments = _build_kernel_arguments(x.shape, settings, channels_last)
    load_kernel_module("lrn", x.dtype).LocalResponseNorm(x, dy, result, *arguments).launch()
    return result
