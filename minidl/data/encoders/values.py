"""The `values` encoder: arrays of real numbers as a network's input."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from minidl.data.encoder import Encoder, register_encoder
from minidl.data.encoders.scaling import (
    Range,
    ScaledEncoder,
    find_columns_outside,
    format_range,
    is_far_outside,
    widen_range,
)
from minidl.data.manifest import Manifest, get_paths
from minidl.data.protocols import BatchReader
from minidl.errors import UserError
from minidl.formats.idx import IDX_NAME, read_idx
from minidl.formats.numpy_files import SUFFIXES, read_input_array
from minidl.kernels.warp import warp_images
from minidl.utils.chunks import compute_mean_and_std, get_mapped_file, iterate_chunks
from minidl.utils.shapes import check_finite, reshape_samples

# Enough of a large training set to determine its mean and standard deviation.
_MAX_FITTED_VALUES = 2**23
_MIN_FITTED_SAMPLES = 256
_MAX_MAGNITUDE_SAMPLES = 2000
_MAX_INSPECTED_POSITIONS = 1000  # of each sample, in the test for outliers
_MAX_NAMED_FEATURES = 64  # a wider row is tested as a whole
_MAX_OUTSIDE_FRACTION = 0.25  # of such a sample's values
_MAX_MAGNITUDE_FACTOR = 4  # beyond the magnitudes of nearly all training samples
_BLANK_MAGNITUDE = 1e-9  # a blank sample has no scale to be wrong


@register_encoder("values")
class ValuesEncoder(ScaledEncoder):
    """Rows and signals, standardized by channel."""

    range: Range | None = None
    """Of the training split."""
    magnitude: tuple[float, float] | None = None
    """The 1st and 99th percentile of the training samples' mean absolute value, in standard deviations."""

    def validate_samples(self, raw: np.ndarray, name: Callable[[int], str]) -> None:
        self.reshape_samples(raw[:1])
        check_finite(raw, name, "the inputs")

    def reshape_samples(self, raw: np.ndarray) -> np.ndarray:
        return reshape_samples(raw, self.shape)

    def fit(self, raw: np.ndarray, rows: np.ndarray, options: Mapping[str, Any]) -> None:
        max_sample_count = max(_MIN_FITTED_SAMPLES, _MAX_FITTED_VALUES // math.prod(self.shape))
        sampled_rows = rows[:: max(1, len(rows) // max_sample_count)]
        is_flattened = raw.ndim > 2 and len(self.shape) == 1
        channel_count = (
            1 if is_flattened else self.shape[-1]
        )  # the pixels of a flattened image share one scale
        mean, std = compute_mean_and_std(self._iterate_reshaped(raw, sampled_rows), channel_count)
        self.mean = options.get("mean") or mean
        self.std = options.get("std") or std
        try:
            self.validate()
        except ValueError as error:
            raise UserError(f"data: {error}") from None

        is_uint8 = raw.dtype == np.uint8  # which can have no outliers, and so needs no bounds
        low, high = _compute_range(
            self._iterate_reshaped(raw, sampled_rows if is_uint8 else rows), channel_count
        )
        self.range = low.tolist(), high.tolist()
        if not is_uint8:
            lower_bound, upper_bound = widen_range(low, high)
            self.bounds = lower_bound.tolist(), upper_bound.tolist()

        chunks = self._iterate_reshaped(raw, sampled_rows[:: len(sampled_rows) // _MAX_MAGNITUDE_SAMPLES + 1])
        magnitudes = np.concatenate([self._compute_magnitudes(chunk) for chunk in chunks])
        magnitudes = magnitudes[magnitudes > 0]
        if magnitudes.size:
            self.magnitude = float(np.quantile(magnitudes, 0.01)), float(np.quantile(magnitudes, 0.99))

    def _iterate_reshaped(self, raw: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
        return map(self.reshape_samples, iterate_chunks(raw, rows))

    def _compute_magnitudes(self, values: np.ndarray) -> np.ndarray:
        """Return (N,) mean absolute values of `values` (N, *shape), in standard deviations."""
        subsample = _subsample_positions(values)
        scaled = subsample / np.full(subsample.shape[1:], self.std)  # NumPy broadcasts few channels slowly
        return np.abs(scaled, scaled).sum((1, 2)) / scaled[0].size

    def detect_outliers(self, raw: np.ndarray) -> dict[str, np.ndarray]:
        """Return (N,) masks of the samples far outside the training data, by a description of why."""
        if self.range is None:
            return {}
        values = self.reshape_samples(raw)
        low, high = self.range
        if self.shape == (len(low),) and len(low) <= _MAX_NAMED_FEATURES:
            masks = {}
            for index in find_columns_outside(values, low, high):
                description = f"feature {index}, {format_range(low[index], high[index])}"
                masks[description] = is_far_outside(values[:, index], low[index], high[index])
            return masks
        lower_bound, upper_bound = zip(*map(widen_range, low, high, strict=True), strict=True)
        subsample = _subsample_positions(values)
        is_outside = np.zeros(len(values), bool)
        if not max(lower_bound) <= float(subsample.min()) <= float(subsample.max()) <= min(upper_bound):
            is_below = subsample < np.full(subsample.shape[1:], lower_bound)
            is_above = subsample > np.full(subsample.shape[1:], upper_bound)
            is_outside = (is_below | is_above).mean((1, 2)) > _MAX_OUTSIDE_FRACTION
        range_text = format_range(min(low), max(high))
        outliers = {f"its values, {range_text}": is_outside}
        if self.magnitude:
            magnitudes = self._compute_magnitudes(values)
            is_weak = (magnitudes > _BLANK_MAGNITUDE) & (
                magnitudes < self.magnitude[0] / _MAX_MAGNITUDE_FACTOR
            )
            is_strong = magnitudes > self.magnitude[1] * _MAX_MAGNITUDE_FACTOR
            outliers[f"its scale or depth, {range_text}"] = ~is_outside & (is_weak | is_strong)
        return outliers

    def create_reader(self, raw: np.ndarray) -> BatchReader | None:
        """Return a reader whose kernel gathers bytes in place, if `raw` is uint8 in the network's layout."""
        if raw.dtype != np.uint8 or not raw.flags.c_contiguous or get_mapped_file(raw) or self.bounds:
            return None
        first_sample = self.reshape_samples(raw[:1])
        if not (first_sample.flags.c_contiguous and np.may_share_memory(first_sample, raw)):
            return None
        values = self.reshape_samples(raw)
        mean = tuple(self.mean)
        std = tuple(self.std)
        return lambda rows, augmentation: warp_images(values, augmentation, mean, std, indices=rows)

    def columns(self, raw: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each feature of flat rows, named by its index."""
        if raw.shape[1:] == self.shape[-1:]:
            for index in range(raw.shape[1]):
                yield str(index), raw[:, index]

    def read_new(self, given: Any, options: Mapping[str, Any]) -> Manifest:
        return read_new_arrays(self, given, options)


def _subsample_positions(values: np.ndarray) -> np.ndarray:
    """Return `values` as (N, some positions, channels).

    The stride is odd, so it does not follow image columns.
    """
    positions = values.reshape(len(values), -1, values.shape[-1])
    return positions[:, :: positions.shape[1] // _MAX_INSPECTED_POSITIONS | 1]


def _compute_range(chunks: Iterator[np.ndarray], channel_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each channel's lowest and highest value in `chunks`, as float64."""
    minima = []
    maxima = []
    for chunk in chunks:  # over the samples first, since NumPy is slow to reduce to a few channels
        minima.append(chunk.min(0).reshape(-1, channel_count).min(0))
        maxima.append(chunk.max(0).reshape(-1, channel_count).max(0))
    return np.min(minima, 0).astype(float), np.max(maxima, 0).astype(float)


def is_array_file(path: str) -> bool:
    """Return whether `path` is named as a NumPy or an IDX file."""
    return path.lower().endswith(SUFFIXES) or bool(IDX_NAME.search(os.path.basename(path)))


def read_array_file(path: str, input_name: str, options: Mapping[str, Any]) -> np.ndarray:
    """Return the array for `input_name` in a NumPy file or directory, or an IDX file.

    `options` are the source's.
    """
    if not path.lower().endswith(SUFFIXES) and not os.path.isdir(path):
        return read_idx(Path(path))
    array_name = options.get("inputs")
    if isinstance(array_name, dict):
        array_name = array_name.get(input_name)
    return read_input_array(Path(path), array_name)


def name_samples(array: np.ndarray, array_name: str, first_index: int = 0) -> list[str]:
    """Return a name such as "input[0]" for each sample of `array`, which must hold finite numbers."""
    if not array.ndim or not array.size:
        raise UserError(f"there is nothing to predict: {array_name} has the shape {array.shape}")
    names = [f"{array_name}[{first_index + row}]" for row in range(len(array))]
    check_finite(array, names.__getitem__, "the inputs")
    return names


def read_new_arrays(encoder: Encoder, given: Any, options: Mapping[str, Any]) -> Manifest:
    """Return the manifest of one array, which may be a single sample, or of array files."""
    named_arrays = []
    for path in get_paths(given):
        if not is_array_file(path) and not os.path.isdir(path):
            raise UserError(f"{path}: this model takes arrays of the shape {encoder.shape}, as .npy or .npz")
        named_arrays.append((path, read_array_file(path, encoder.name, options)))
    if isinstance(given, list) and len({item.shape for item in given if isinstance(item, np.ndarray)}) > 1:
        raise UserError(f"the inputs differ in shape; the network needs {encoder.shape} for each")
    names = []
    arrays = []
    for array_name, array in named_arrays or [("input", np.asarray(given))]:
        arrays.append(array[None] if array.shape == encoder.shape else array)
        names += name_samples(arrays[-1], array_name)
    return Manifest.from_arrays(encoder.name, names, arrays)
