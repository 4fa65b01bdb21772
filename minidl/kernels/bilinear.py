"""Bilinear and nearest interpolation: builds the tables of source indices and weights for the kernel."""

import functools
import math
from typing import Literal, NamedTuple

import numpy as np

from minidl.kernels.dispatch import load_kernel_module

Sampling = Literal["align_corners", "half_pixel", "nearest"]
"""Bilinear interpolation under either convention for the pixels' positions, or the nearest neighbor."""


class _SparseMatrix(NamedTuple):
    """The interpolation along one axis, in coordinate format, sorted by output index."""

    outputs: np.ndarray
    sources: np.ndarray
    weights: np.ndarray


class Taps(NamedTuple):
    """The same matrix in CSR format: output i sums the taps from starts[i] to starts[i + 1]."""

    starts: np.ndarray
    sources: np.ndarray
    weights: np.ndarray
    source_lanes: np.ndarray | None = None
    """Set if pixels are narrower than a vector: (taps, lanes) indices that permute each loaded vector."""


class ResamplingPlan(NamedTuple):
    """The arguments of the Resample kernel for one pair of shapes."""

    sizes: tuple[int, ...]  # planes, height, width, output height, output width, channels
    vertical: Taps
    horizontal: Taps


def compute_nearest_indices(size: int, out_size: int) -> np.ndarray:
    """Return the source index of each output, (out_size,). The product is in float32, as in PyTorch."""
    positions = np.arange(out_size, dtype=np.float32) * (np.float32(size) / np.float32(out_size))
    return np.minimum(positions.astype(np.intp), size - 1)


def _build_matrix(size: int, out_size: int, sampling: Sampling, backward: bool) -> _SparseMatrix:
    """Return the interpolation from `size` to `out_size` or, if `backward`, the transpose of the reverse."""
    forward_size, forward_out_size = (out_size, size) if backward else (size, out_size)
    indices = np.arange(forward_out_size)
    if sampling == "nearest":
        positions = compute_nearest_indices(forward_size, forward_out_size).astype(float)
    elif sampling == "align_corners":
        positions = indices * (forward_size - 1) / max(forward_out_size - 1, 1)
    else:
        positions = np.clip((indices + 0.5) * forward_size / forward_out_size - 0.5, 0, forward_size - 1)
    lower = positions.astype(np.intp)
    outputs = indices.repeat(2)
    sources = np.column_stack([lower, lower + 1]).ravel()
    weights = 1 - abs(positions.repeat(2) - sources)
    if backward:
        outputs, sources = sources, outputs
    order = np.argsort(outputs, kind="stable")
    order = order[weights[order] > 0]  # this also drops the neighbor beyond the last pixel
    return _SparseMatrix(outputs[order], sources[order], weights[order])


def _build_taps(matrix: _SparseMatrix, out_size: int, dtype: np.dtype) -> Taps:
    """Convert `matrix`, which has `out_size` rows, to CSR format."""
    starts = np.searchsorted(matrix.outputs, np.arange(out_size + 1))
    return Taps(starts, matrix.sources, matrix.weights.astype(dtype))


def _build_permuted_taps(
    matrix: _SparseMatrix, out_size: int, channels: int, lane_count: int, dtype: np.dtype
) -> Taps:
    """Return taps whose outputs are whole vectors of a row, for pixels narrower than a vector.

    Each tap loads one source vector, and takes at most one term per output lane from it.
    """
    # For each matrix entry and channel: its rank among its output's terms, and its flat indices in the rows.
    term = (np.arange(len(matrix.outputs)) - np.searchsorted(matrix.outputs, matrix.outputs)).repeat(channels)
    outputs = np.add.outer(matrix.outputs * channels, np.arange(channels)).ravel()
    sources = np.add.outer(matrix.sources * channels, np.arange(channels)).ravel()
    vector, lane = np.divmod(outputs, lane_count)

    # The loads of one (vector, term) start at its lowest source, and follow each other without overlap.
    vector_count = math.ceil(out_size * channels / lane_count)
    min_source = np.full((vector_count, term.max() + 1), sources.max())
    np.minimum.at(min_source, (vector, term), sources)
    source_lane = (sources - min_source[vector, term]) % lane_count
    loads, tap = np.unique([vector, term, sources - source_lane], axis=1, return_inverse=True)

    tap_weights = np.zeros((loads.shape[1], lane_count), dtype)
    tap_weights[tap, lane] = matrix.weights.repeat(channels)
    tap_lanes = np.zeros(tap_weights.shape, f"i{dtype.itemsize}")
    tap_lanes[tap, lane] = source_lane
    starts = np.searchsorted(loads[0], np.arange(vector_count + 1))
    return Taps(starts, loads[2].copy(), tap_weights, tap_lanes)


@functools.lru_cache(maxsize=64)
def _build_plan(
    sizes: tuple[int, ...], sampling: Sampling, backward: bool, lane_count: int, dtype: np.dtype
) -> ResamplingPlan:
    """Return the taps of both axes. `sizes` is as in ResamplingPlan."""
    _, height, width, out_height, out_width, channels = sizes
    vertical = _build_taps(_build_matrix(height, out_height, sampling, backward), out_height, dtype)
    horizontal_matrix = _build_matrix(width, out_width, sampling, backward)
    if channels < lane_count:
        horizontal = _build_permuted_taps(horizontal_matrix, out_width, channels, lane_count, dtype)
    else:
        horizontal = _build_taps(horizontal_matrix, out_width, dtype)
    return ResamplingPlan(sizes, vertical, horizontal)


def resample_images(
    source: np.ndarray,
    target: np.ndarray,
    align_corners: bool,
    backward: bool = False,
    channels_last: bool = True,
    nearest: bool = False,
) -> np.ndarray:
    """Resize `source` to the spatial shape of `target`, and return `target`.

    Both are (N, H, W, C) if `channels_last`, else (N, C, H, W). If `backward`, `source` is the output
    gradient and `target` receives the input gradient. `nearest` overrides `align_corners`.
    """
    if channels_last:
        planes, height, width, channels = source.shape
        out_height, out_width = target.shape[1:3]
    else:
        planes = source.shape[0] * source.shape[1]
        channels = 1
        height, width = source.shape[2:]
        out_height, out_width = target.shape[2:]
    module = load_kernel_module("bilinear", source.dtype)
    sizes = (planes, height, width, out_height, out_width, channels)
    alignment: Sampling = "align_corners" if align_corners else "half_pixel"
    plan = _build_plan(sizes, "nearest" if nearest else alignment, backward, module.lane_count, source.dtype)
    module.Resample(source, target, plan).launch()
    return target
