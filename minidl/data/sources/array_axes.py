"""Infers whether arrays hold rows, signals, images or volumes.

Along time or space, adjacent values are correlated.
"""

import math
from typing import Literal, NamedTuple

import numpy as np

from minidl.data.encoders.signals import has_missing_values, measure_lengths
from minidl.errors import UserError
from minidl.utils.chunks import CHUNK_ELEMENT_COUNT, iterate_chunks
from minidl.utils.shapes import Shape

Form = Literal["rows", "signals", "pictures", "volumes"]
Channels = Literal["first", "last"]

_RANKS = {"signals": (1, 2), "pictures": (2, 3), "volumes": (3, 4), None: (1, 2, 3, 4)}  # of one sample
_MAX_SAMPLE_COUNT = 512
_MAX_IMAGE_CHANNELS = 4
_MIN_IMAGE_SIDE = 8
_MAX_IMAGE_ASPECT_RATIO = 3
_MIN_IMAGE_CORRELATION = 0.15  # along both axes
_MIN_SIGNAL_LENGTH = 16  # a shorter row is never taken for a signal
# One of two axes is time if its correlation exceeds this, and is so many times the other's.
_MIN_TIME_CORRELATION = 0.25
_MIN_TIME_CORRELATION_RATIO = 3
_LAGS = (1, 2, 3, 4)  # a fast wave is most like itself a period later
_MAX_LOG_SCALE_STEP = 0.4  # between a signal's adjacent steps; a table's columns differ more in scale
_MIN_SIGNAL_CORRELATION = 0.03
_MIN_SIGNAL_Z_SCORE = 8
_MAX_POSITION_PAIRS = 1024


class Layout(NamedTuple):
    shape: Shape
    """Of one sample, with the channels last. For signals of different lengths, that of the longest."""
    has_varying_lengths: bool = False
    channels_first: bool = False


def infer_layout(splits: list[np.ndarray], form: Form | None, channels: Channels | None) -> Layout:
    """Return the layout of each split's inputs, the training split first.

    `form` and `channels` override it.
    """
    raw = splits[0]
    shape = raw.shape[1:]
    if len(shape) > 4:
        raise UserError(
            f"samples of the shape {shape} have too many axes; rows, signals, images and volumes have 1 to 4"
        )
    if form == "rows" or (not shape and not form):
        return Layout((math.prod(shape),))
    if len(shape) not in _RANKS[form]:
        raise UserError(f"samples of the shape {shape} cannot be {form}")
    is_cube = len(set(shape)) == 1 and shape[0] >= _MIN_IMAGE_SIDE
    if len(shape) == 3 and (form == "volumes" or (is_cube and not form and not channels)):
        return Layout((*shape, 1))
    if len(shape) >= 3:
        channels_first = channels == "first" if channels else shape[0] <= _MAX_IMAGE_CHANNELS < shape[-1]
        return Layout((*shape[1:], shape[0]) if channels_first else shape)
    sample = _draw_sample(raw)
    if len(shape) == 1:
        return _measure_signals(splits, False) if form or _is_signal(sample) else Layout(shape)
    time_axis = _find_time_axis(sample, raw.dtype, may_be_image=not form and not channels)
    if form == "pictures" or time_axis is None:
        return Layout((*shape, 1))
    return _measure_signals(splits, channels == "first" if channels else time_axis == 1)


def _draw_sample(raw: np.ndarray) -> np.ndarray:
    """Return some evenly spaced samples of `raw` as (n, first axis, second axis or 1) float64."""
    count = np.clip(CHUNK_ELEMENT_COUNT // math.prod(raw.shape[1:]), 1, _MAX_SAMPLE_COUNT)
    sample = next(iterate_chunks(raw, np.linspace(0, len(raw) - 1, min(len(raw), count)).astype(int)))
    if sample.dtype.kind not in "biuf":  # training reports the wrong type
        sample = np.zeros(sample.shape)
    return sample.reshape(len(sample), raw.shape[1], -1).astype(float)


def _find_time_axis(sample: np.ndarray, dtype: np.dtype, may_be_image: bool) -> int | None:
    """Return which of a sample's two axes is time, or None if they are a gray image's."""
    shape = sample.shape[1:]
    longer_axis = int(shape[1] > shape[0])
    if np.isnan(sample).any():  # NaN pads the ends of the time axis
        return int(np.argmin([has_missing_values(signals).sum() for signals in (sample, sample.mT)]))
    correlations = [_compute_correlation(sample), _compute_correlation(sample.mT)]
    threshold = max(_MIN_TIME_CORRELATION, _MIN_TIME_CORRELATION_RATIO * min(correlations))
    if max(correlations) > threshold and dtype != np.uint8:
        axis = int(np.argmax(correlations))
        return axis if shape[axis] >= _MIN_SIGNAL_LENGTH else longer_axis
    if may_be_image and min(shape) >= _MIN_IMAGE_SIDE:
        is_smooth = (
            max(shape) < _MAX_IMAGE_ASPECT_RATIO * min(shape) and min(correlations) > _MIN_IMAGE_CORRELATION
        )
        if is_smooth or dtype == np.uint8 or shape[0] == shape[1]:
            return None
    return longer_axis


def _measure_signals(splits: list[np.ndarray], channels_first: bool) -> Layout:
    """Return the layout of the signals in `splits`: their maximum length, and whether lengths differ."""
    lengths = set()
    array_lengths = set()
    channel_count = 1
    for raw in splits:
        for chunk in iterate_chunks(raw):
            signals = np.atleast_3d(chunk.mT if channels_first and chunk.ndim == 3 else chunk)
            _, array_length, channel_count = signals.shape
            array_lengths.add(array_length)
            if signals.dtype.kind == "f":
                lengths.update(np.unique(measure_lengths(signals)).tolist())
            else:
                lengths.add(array_length)
    return Layout((max(lengths), channel_count), len(lengths | array_lengths) > 1, channels_first)


def _is_signal(sample: np.ndarray) -> bool:
    """Return whether `sample` (n, length, 1) holds signals, and not table rows or flattened images."""
    length = sample.shape[1]
    is_finite = np.isfinite(sample)
    missing_fraction = has_missing_values(sample).mean()
    if length < _MIN_SIGNAL_LENGTH or len(np.unique(sample[is_finite])) < 3 or missing_fraction > 0.5:
        return False
    padded_fraction = 1 - is_finite.all((1, 2)).mean()
    if missing_fraction < 0.1 < padded_fraction and len(np.unique(measure_lengths(sample))) > 3:
        return True  # NaN pads it to many lengths
    log_scales = np.log(np.where(is_finite, sample, 0).std(0)[:, 0] + 1e-30)
    if min(np.median(abs(log_scales[lag:] - log_scales[:-lag])) for lag in _LAGS) > _MAX_LOG_SCALE_STEP:
        return False
    if _is_flattened_image(sample):
        return False
    table_correlation = min(0.7, 400 / length**2)  # in a narrow table, related columns are adjacent too
    noise_correlation = _MIN_SIGNAL_Z_SCORE / math.sqrt(len(sample) * length)
    threshold = max(_MIN_SIGNAL_CORRELATION, noise_correlation, table_correlation)
    return max(abs(_compute_correlation(sample, lag)) for lag in _LAGS) > threshold


def _is_flattened_image(sample: np.ndarray) -> bool:
    """Return whether the correlation is far higher at a square image's row length than at half of it."""
    length = sample.shape[1]
    minimum = sample[np.isfinite(sample)].min()
    if minimum < 0 and np.mean(sample == minimum) <= 0.1:  # pixels are positive, or have a background value
        return False
    for channel_count in (1, 3):
        side = math.isqrt(length // channel_count)
        if side < _MIN_IMAGE_SIDE or length % side**2:
            continue
        # A wave whose period is one row would be anticorrelated at half a row.
        if -0.5 < _compute_correlation(sample, side // 2) < _compute_correlation(sample, side) - 0.25:
            return True
    return False


def _compute_correlation(sample: np.ndarray, lag: int = 1) -> float:
    """Return how much closer values `lag` apart along axis 1 are than any two: 0 for not, 1 for equal."""
    length = sample.shape[1]
    if length < lag + 2:
        return 0.0
    is_finite = np.isfinite(sample)
    values = np.where(is_finite, sample, 0)
    values = (values - values.sum(0) / is_finite.sum(0).clip(1)) * is_finite
    std = values.std(0)
    is_varying = std > 0
    values /= np.where(is_varying, std, 1)

    def compute_distance(left: np.ndarray, right: np.ndarray) -> float:
        distances = np.square(values[:, left] - values[:, right]).mean(0)[
            is_varying[left] & is_varying[right]
        ]
        return float(np.median(distances)) if distances.size else 0.0

    positions = np.arange(length)
    left, right = np.random.default_rng(0).integers(length, size=(2, min(4 * length, _MAX_POSITION_PAIRS)))
    random_distance = compute_distance(left[left != right], right[left != right])
    if random_distance <= 1e-12:
        return 0.0
    return 1 - compute_distance(positions[lag:], positions[:-lag]) / random_distance
