"""Feature encoding of table rows, and resampling of variable-length signals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from minidl.kernels.dispatch import load_kernel_module


class ColumnEncoding(NamedTuple):
    """How one column is encoded. It mirrors the struct ColumnEncoding in pyx/features/encoding.pyx.

    A category becomes `size` one-hot features. A number becomes its scaled value, a piecewise-linear encoding
    over `size` bins, and a sine and a cosine for each cycle. A missing-value indicator may follow either.
    """

    is_category: bool
    size: int
    cycle_count: int
    has_missing_indicator: bool
    fill_value: float
    """Replaces a missing value."""
    center: float = 0
    scale: float = 1
    """The value is centered, then divided by this."""
    soft_clip: float = 0
    """The scaled value's feature is softly clipped to this magnitude; 0 disables that."""
    hard_clip: float = 0
    """The scaled value is first clipped to this magnitude."""


class TableEncoding(NamedTuple):
    """The encoding of a whole table."""

    columns: np.ndarray
    """float64 (columns, 9): the fields of each column's encoding."""
    bins: np.ndarray
    """float32 (3, features): the lower edge, the width and the offset of each bin's feature."""
    codes: np.ndarray
    """float64 (features,): each column's category codes in ascending order, at its features."""
    code_features: np.ndarray
    """intp (features,): the index of the one-hot feature of each of those codes."""
    periods: np.ndarray
    """float64 (cycles,): the period of each cycle."""


def encode_table(raw: np.ndarray, layout: TableEncoding) -> np.ndarray:
    """Return the float32 features (rows, features) of `raw` (rows, columns), in which NaN is missing."""
    out = np.empty((len(raw), len(layout.codes)), np.float32)
    raw = np.ascontiguousarray(raw, np.float64)
    load_kernel_module("encoding", np.float32).EncodeTable(raw, *layout, out).launch()
    return out


def resize_signals(
    values: np.ndarray, length: int, stretches: Sequence[bool], padding: ArrayLike = np.nan
) -> np.ndarray:
    """Resample signals `values` (N, steps, C) linearly to (N, length, C * len(stretches)).

    NaN at either end of a channel is trimmed first. Longer signals are downsampled. There is one copy of the
    channels for each entry of `stretches`: where it is true shorter signals are upsampled, and otherwise they
    are followed by `padding`, a scalar or one value per output channel.
    """
    dtype = np.float32 if np.can_cast(values.dtype, np.float32) else np.float64
    values = np.ascontiguousarray(values, dtype)
    signal_count, _, channels = values.shape
    out = np.empty((signal_count, length, channels * len(stretches)), values.dtype)
    channel_padding = np.full(out.shape[2], padding, np.float64)
    module = load_kernel_module("encoding", np.float32)
    for index, stretch in enumerate(stretches):
        module.ResizeSignals(values, stretch, channel_padding, out, index * channels).launch()
    return out
