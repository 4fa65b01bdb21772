"""Winograd convolution: the cost model that selects tile sizes, and the launch of its kernels.

The model estimates cycles from shapes alone. Timing the candidates would make results vary between runs.
"""

import itertools
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np

from minidl.kernels.columns import Window
from minidl.kernels.dispatch import load_kernel_module
from minidl.kernels.fusion import Epilogue, Prologue
from minidl.kernels.memory import allocate_array
from minidl.kernels.packing import allocate_packed, reduce_weight_gradient, reshape_for_packing
from minidl.kernels.recording import cache_for_inference, is_recording_inference

# Cycles per vector, including cache traffic, from a least-squares fit over assorted shapes.
MULTIPLY_ADD_CYCLES = 0.55
INPUT_TRANSFORM_CYCLES = 5.5  # for one position of an input tile
OUTPUT_TRANSFORM_CYCLES = 3.0  # for one position of an output tile
OUTPUT_STORE_CYCLES = 9.0  # for one output, beyond what the direct algorithm spends on it
FILTER_TRANSFORM_CYCLES = 20.0  # for one position of the weights
FILTER_READ_CYCLES = 6.0  # the same, when inference has cached the transformed weights
COL2IM_CYCLES = 4.0  # for one tap of the direct algorithm's input gradient

TILE_SIZES = (4, 6, 8)
MAX_UNSPLIT_TAPS = 5  # a longer filter leaves few outputs per tile, so splitting it is also considered
SEGMENT_TAPS = (3, 4, 5, 6)  # the lengths into which it may be split
ROW_BLOCK_BYTES = 256 << 10  # of transformed tiles, which stay in the L2 cache
# A row block needs enough tiles to amortize reading the weights: a minimum, plus one for so many weights.
MIN_AMORTIZING_TILES = 16
MAX_AMORTIZING_TILES = 96
WEIGHTS_PER_AMORTIZING_TILE = 256


class WinogradAxis(NamedTuple):
    """The algorithm F(m, taps) along one axis: `m` outputs from `tile_size` = m + taps - 1 products.

    It mirrors the struct in pyx/conv/winograd_transforms.pxi.
    """

    tile_size: int
    m: int
    taps: int
    stride: int
    dilation: int
    phases: int  # a strided or long filter is split into this many subfilters, which act as extra channels
    phase_offset: int  # from the first tap of one phase to that of the next

    def get_tap_indices(self) -> np.ndarray:
        """Return the index in the whole filter of each subfilter's taps, (taps, phases)."""
        return np.add.outer(np.arange(self.taps) * self.stride, np.arange(self.phases) * self.phase_offset)

    def count_tiles(self, output_size: int) -> int:
        """Return the number of tiles that cover `output_size` outputs."""
        return ceil(output_size / (self.m * self.dilation)) * self.dilation


def list_axis_algorithms(filter_size: int, stride: int, dilation: int) -> list[WinogradAxis]:
    """Return every supported algorithm for one axis of a filter."""
    if stride > 1 and dilation > 1:
        return []
    taps = ceil(filter_size / stride)
    tile_sizes = [1] if taps == 1 else [size for size in TILE_SIZES if size > taps]
    algorithms = [
        WinogradAxis(size, size - taps + 1, taps, stride, dilation, stride, 1) for size in tile_sizes
    ]
    if taps <= MAX_UNSPLIT_TAPS or stride > 1 or dilation > 1:
        return algorithms
    size = TILE_SIZES[-1]
    for segment in SEGMENT_TAPS:
        if segment < taps:
            algorithms.append(
                WinogradAxis(size, size - segment + 1, segment, 1, 1, ceil(taps / segment), segment)
            )
    return algorithms


def list_plans(window: Window, output_channels: int, groups: int, flipped: bool) -> list[WinogradPlan]:
    """Return every supported pair of a vertical and a horizontal algorithm."""
    vertical = list_axis_algorithms(window.filter_y, window.stride_y, window.dilation_y)
    horizontal = list_axis_algorithms(window.filter_x, window.stride_x, window.dilation_x)
    plans = []
    for y, x in itertools.product(vertical, horizontal):
        if y.tile_size * x.tile_size > 1 and (groups == 1 or y.phases == x.phases == 1):
            plans.append(WinogradPlan(window, output_channels, groups, flipped, y, x))
    return plans


def estimate_gemm_cycles(channels: int, output_channels: int, groups: int, lane_count: int) -> float:
    """Return the cycles of the matrix product for one pixel and one tap."""
    return channels * ceil(output_channels / groups / lane_count) * MULTIPLY_ADD_CYCLES


def estimate_direct_cycles(
    window: Window,
    filters: int,
    groups: int,
    batch_size: int,
    lane_count: int,
    pass_count: int,
    backward: bool,
) -> float:
    """Return the direct algorithm's cycles for `pass_count` products, plus col2im if `backward`."""
    tap_cycles = pass_count * estimate_gemm_cycles(window.channels, filters, groups, lane_count)
    if backward:
        tap_cycles += COL2IM_CYCLES * ceil(window.channels / lane_count)
    return batch_size * window.out_height * window.out_width * window.filter_y * window.filter_x * tap_cycles


@dataclass(frozen=True)
class WinogradPlan:
    """A convolution and its tile sizes. If `flipped`, it convolves dy to give the input gradient."""

    window: Window
    output_channels: int
    groups: int
    flipped: bool
    y: WinogradAxis
    x: WinogradAxis

    @property
    def depth(self) -> int:
        """The channels of a transformed input tile, counting each phase."""
        return self.window.channels * self.y.phases * self.x.phases

    @property
    def position_count(self) -> int:
        """The positions in a tile. Each has its own matrix product."""
        return self.y.tile_size * self.x.tile_size

    @property
    def tiles_per_block(self) -> int:
        """The tiles in a row block: as many as fit the L2 cache, or more to amortize reading the weights."""
        tile_bytes = self.position_count * max(self.depth, self.output_channels, 16) * 4
        weight_count = self.depth * self.output_channels // self.groups
        amortizing_tiles = MIN_AMORTIZING_TILES + weight_count // WEIGHTS_PER_AMORTIZING_TILE
        return max(ROW_BLOCK_BYTES // tile_bytes, min(MAX_AMORTIZING_TILES, amortizing_tiles))

    def estimate_cycles(self, batch_size: int, lane_count: int, pass_count: int) -> float:
        """Return the cycles of a launch. `pass_count` is 2 if it gives an output and a weight gradient."""
        window, y, x = self.window, self.y, self.x
        tile_count = batch_size * y.count_tiles(window.out_height) * x.count_tiles(window.out_width)
        input_vectors = y.phases * x.phases // x.stride * ceil(x.stride * window.channels / lane_count)
        output_vectors = ceil(self.output_channels / lane_count)

        gemm_cycles = pass_count * estimate_gemm_cycles(
            self.depth, self.output_channels, self.groups, lane_count
        )
        input_cycles = INPUT_TRANSFORM_CYCLES * input_vectors
        output_cycles = OUTPUT_TRANSFORM_CYCLES * pass_count * output_vectors
        cycles_per_filter = FILTER_READ_CYCLES if is_recording_inference() else FILTER_TRANSFORM_CYCLES
        filter_cycles = cycles_per_filter * gemm_cycles / MULTIPLY_ADD_CYCLES
        position_cycles = tile_count * (gemm_cycles + input_cycles + output_cycles) + filter_cycles
        store_cycles = (
            OUTPUT_STORE_CYCLES * batch_size * window.out_height * window.out_width * output_vectors
        )
        return self.position_count * position_cycles + store_cycles

    def launch(
        self,
        source: Prologue,
        weights: np.ndarray,
        epilogue: Epilogue | None,
        grad_operand: Prologue | None,
        grad: np.ndarray | None,
    ) -> None:
        """Convolve `source` into `epilogue`, and correlate it with `grad_operand` into `grad`.

        Either half may be None. `source` is x and `grad_operand` is dy or, if `flipped`, the reverse.
        """
        module = load_kernel_module("operators", weights.dtype)
        packed = self._transform_filters(weights) if epilogue else None
        row_indices = self._order_rows_by_phase()
        kernel_grad = grad
        if grad is not None and row_indices is not None:
            kernel_grad = allocate_array((row_indices.size, grad.shape[-1]), grad.dtype)
        kernel = module.WinogradConv(
            self,
            source=source,
            packed=packed,
            epilogue=epilogue,
            grad_operand=grad_operand,
            weight_grad=kernel_grad,
        )
        reduce_weight_gradient(kernel.launch(), kernel_grad)
        if grad is not None and kernel_grad is not None and row_indices is not None:
            inverse_indices = np.argsort(row_indices)[np.count_nonzero(row_indices < 0) :]
            module.GatherRows(kernel_grad, inverse_indices, grad).launch()

    def _order_rows_by_phase(self) -> np.ndarray | None:
        """Return the indices of the weights' rows ordered by subfilter tap, then by phase and channel.

        Taps that only pad a subfilter have index -1. Returns None if the filter is not split into phases.
        """
        y, x = self.y, self.x
        if y.phases == x.phases == 1:
            return None
        channels = self.output_channels if self.flipped else self.window.channels
        step = -1 if self.flipped else 1
        indices = np.full((y.taps * y.phases, x.taps * x.phases, channels), -1, np.intp)
        unpadded = indices[: self.window.filter_y, : self.window.filter_x]
        unpadded[::step, ::step] = np.arange(unpadded.size).reshape(unpadded.shape)
        # WinogradFilterTransform itself flips the taps and transposes each tap's matrix.
        indices = indices[y.get_tap_indices()[::step]][:, :, x.get_tap_indices()[::step]]
        return indices.transpose((0, 2, 4, 1, 3) if self.flipped else (0, 2, 1, 3, 4)).ravel()

    @cache_for_inference
    def _transform_filters(self, weights: np.ndarray) -> np.ndarray:
        """Return the weights in the Winograd domain, packed: (positions, groups, packed size)."""
        module = load_kernel_module("operators", weights.dtype)
        row_indices = self._order_rows_by_phase()
        if row_indices is not None:
            reordered = allocate_array((row_indices.size, weights.shape[-1]), weights.dtype)
            module.GatherRows(weights, row_indices, reordered).launch()
            weights = reordered.reshape(-1, self.depth if self.flipped else self.output_channels)
        matrices = reshape_for_packing(weights, self.y.taps * self.x.taps, self.groups)
        packed = allocate_packed(matrices, self.flipped, self.position_count)
        module.WinogradFilterTransform(matrices, self.flipped, self.y, self.x, packed).launch()
        return packed
