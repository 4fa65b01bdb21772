"""Fixed random convolutional features of a signal, after ROCKET (Dempster et al., 2020).

The filters are divided into banks, each with one dilation. A filter's response y is scaled so that its
threshold is at 0, and clip(y, 0, 1) is a soft indicator of exceeding the threshold.
"""

import functools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from minidl.config import Count
from minidl.kernels.random_filters import STATISTIC_COUNT, TAPS, pool_filter_responses
from minidl.layers import Exporter, Layer, Shape, register_layer

_BANK_COUNT = 32  # their dilations are spaced geometrically, up to the signal's length
_MAX_CHANNELS_PER_FILTER = 9  # as in MiniRocket
_UNCENTERED_FRACTION = (
    0.125  # of the smoothing filters keep their mean, so they respond to the signal's level
)
# The indicator rises from 0 to 1 over the median response divided by this. With a step function, rounding
# errors would change the features.
_INDICATOR_STEEPNESS = 50
_CANDIDATES_PER_FILTER = 8  # the windows sampled for each filter, to estimate its median response
_MIN_FEATURE_STD = 1e-3  # a feature that varies less is constant, and is set to 0
_MAX_Z_SCORE = 5  # standardized features are clipped here, so that an outlier cannot dominate
_POSITION_FEATURE_WEIGHT = 0.6  # relative to the other features, since position is often uninformative
_MULTIPLICATIONS_PER_FEATURE = 64  # the cost of pooling, for each position


class FilterBank(NamedTuple):
    """Filters with one dilation, applied to the signal's first differences or to its moving average."""

    dilation: int
    uses_differences: bool

    @property
    def radius(self) -> int:
        """The distance from a filter's center to its last tap."""
        return self.dilation * (TAPS // 2)

    @property
    def smoothing_width(self) -> int:
        """The odd width of the moving average, which covers the interval between two taps."""
        return 1 if self.uses_differences else (self.dilation - 1) | 1

    @property
    def padding(self) -> int:
        """The padding on each side that preserves the signal's length."""
        return self.radius + self.smoothing_width // 2

    @property
    def padding_mode(self) -> Literal["edge", "constant"]:
        return "edge" if self.uses_differences else "constant"


@register_layer("random_filters")
class RandomFilters(Layer):
    """ROCKET-style features of a signal: five for each of many fixed random filters, at all time scales.

    They are the count of positions above the filter's threshold, that count without the borders, that count
    weighted by position, the mean excess over the threshold, and the maximum. The thresholds and the
    standardization are fitted to the training data before the first step. The output's norm is about 1.
    """

    num_filters: Count = 2048
    """The number of filters, rounded up to a multiple of 32."""
    frozen: bool = True
    """It has no trainable parameters."""

    onnx_channels = "first"

    def setup(self, shape: Shape) -> Shape:
        if len(shape) != 2:
            raise ValueError(f"the input must be a signal of shape (length, channels), not {shape}")
        self.length, channels = shape
        max_dilation = max(1, (self.length - 1) / (TAPS - 1))
        dilations = np.geomspace(1, max_dilation, _BANK_COUNT).astype(int).tolist()
        self.banks = [FilterBank(dilation, index % 2 == 0) for index, dilation in enumerate(dilations)]
        bank_size = math.ceil(self.num_filters / _BANK_COUNT)
        feature_count = _BANK_COUNT * STATISTIC_COUNT * bank_size
        self.weight = self.state("weight", (_BANK_COUNT, TAPS, channels, bank_size), self._sample_filters)
        self.bias = self.state(
            "bias", (_BANK_COUNT, bank_size), lambda rng, shape: rng.standard_normal(shape)
        )
        self.mean = self.state("mean", feature_count)
        self.scale = self.state("scale", feature_count, 1 / self.length**0.5)
        weights = np.array([1, 1, _POSITION_FEATURE_WEIGHT, 1, 1], self.dtype) / math.sqrt(feature_count)
        self.feature_weights = np.tile(weights.repeat(bank_size), _BANK_COUNT)
        return (feature_count,)

    def _sample_filters(self, rng: np.random.Generator, shape: Shape) -> np.ndarray:
        """Return random filters of `shape` (banks, taps, channels, filters), each on a few channels."""
        bank_count, _, channels, bank_size = shape
        per_filter_shape = (bank_count, 1, 1, bank_size)
        taps = rng.standard_normal(shape)
        difference_filters = np.diff(taps[:, 1:], axis=1, prepend=0, append=0)
        is_centered = rng.random(per_filter_shape) > _UNCENTERED_FRACTION
        smoothing_filters = taps - taps.mean(1, keepdims=True) * is_centered
        channel_counts = (min(channels, _MAX_CHANNELS_PER_FILTER) + 1) ** rng.random(per_filter_shape)
        channel_mask = rng.random((bank_count, 1, channels, bank_size)).argsort(2) + 1 <= channel_counts
        uses_differences = np.reshape([bank.uses_differences for bank in self.banks], (-1, 1, 1, 1))
        return np.where(uses_differences, difference_filters, smoothing_filters) * channel_mask

    def count_multiplications(self, output_shape: Shape) -> int:
        return self.length * (self.weight.size + _MULTIPLICATIONS_PER_FEATURE * output_shape[0])

    def fit(self, x: np.ndarray) -> None:
        """Set each threshold to the filter's response to a random window of `x`, then fit the scaling."""
        if self.mean.value.any():
            return  # already fitted, as in pretrained weights
        rng = np.random.default_rng(self.bias.seed)
        for bank, weight, bias, _ in self._iterate_banks():
            bank_size = len(bias)
            samples = x[rng.permutation(len(x))[:bank_size]]
            windows = _extract_windows(samples, bank).reshape(-1, weight[..., 0].size)
            windows = windows[rng.integers(len(windows), size=_CANDIDATES_PER_FILTER * bank_size)]
            responses = windows @ weight.reshape(-1, bank_size)
            # This bound on the float32 rounding error keeps it from being amplified into a feature.
            noise_floor = 1e-4 * responses.std(0) + 1e-5 * np.abs(samples).mean() + 1e-12
            gain = _INDICATOR_STEEPNESS / (np.median(np.abs(responses), 0) + noise_floor)
            weight *= gain
            bias[:] = -gain * responses.diagonal()
        features = self._compute_features(x).astype(float)
        std = features.std(0)
        self.mean.value = features.mean(0)
        self.scale.value = (std > _MIN_FEATURE_STD) / (std + _MIN_FEATURE_STD)

    def forward(self, x: np.ndarray) -> np.ndarray:
        z_scores = self._compute_features(x)
        z_scores -= self.mean.value
        z_scores *= self.scale.value
        self.saved = z_scores
        y = z_scores.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)
        y *= self.feature_weights
        return y

    def backward(self, dy: np.ndarray, x: np.ndarray) -> np.ndarray:
        features_grad = dy * self.feature_weights * self.scale.value * (np.abs(self.saved) < _MAX_Z_SCORE)
        bank_grads = features_grad.reshape(len(x), _BANK_COUNT, STATISTIC_COUNT, -1).swapaxes(0, 1)
        dx = np.zeros_like(x)
        for grad, (bank, weight, bias, position_weights) in zip(
            bank_grads, self._iterate_banks(), strict=True
        ):
            matrix = weight.reshape(-1, len(bias))
            responses = _extract_windows(x, bank) @ matrix + bias  # (N, length, filters)
            # The mean excess is sum(relu(responses)) / count.
            count = responses.clip(0, 1).sum(1, keepdims=True) + 1
            excess_grad = grad[:, 3:4] / count
            count_grad = excess_grad * responses.clip(0).sum(1, keepdims=True) / count
            indicator_grad = position_weights.T @ grad[:, :3] - count_grad
            responses_grad = (responses > 0) * (excess_grad + (responses < 1) * indicator_grad)
            is_maximum = np.arange(self.length)[:, None] == responses.argmax(1, keepdims=True)
            responses_grad += is_maximum * grad[:, 4:]
            dx += _extract_windows_backward(responses_grad @ matrix.T, bank)
        return dx

    def _compute_features(self, x: np.ndarray) -> np.ndarray:
        """Return the unscaled features (N, features) of the signals `x` (N, length, channels)."""
        banks = np.array([(*bank, bank.smoothing_width) for bank in self.banks], np.intp)
        return pool_filter_responses(x, banks, self.weight.value, self.bias.value, self._position_weights)

    @functools.cached_property
    def _position_weights(self) -> np.ndarray:
        """The weight of each position in the three counts: (banks, 3, length)."""
        positions = np.arange(self.length)
        border_distances = np.minimum(positions, positions[::-1])
        ones = np.ones(self.length)
        ramp = np.linspace(-1, 1, self.length)
        return np.array([(ones, border_distances >= bank.radius, ramp) for bank in self.banks], self.dtype)

    def _iterate_banks(self) -> Iterator[tuple[FilterBank, np.ndarray, np.ndarray, np.ndarray]]:
        """Yield each bank with its weight (taps, channels, filters), its bias and its position weights."""
        return zip(self.banks, self.weight.value, self.bias.value, self._position_weights, strict=True)

    def export_onnx(self, graph: Exporter, x: str) -> str:
        bank_features = []
        for bank, weight, bias, position_weights in self._iterate_banks():
            signal = graph.op("Pad", x, [0, 0, bank.padding] * 2, mode=bank.padding_mode)
            if bank.smoothing_width > 1:
                signal = graph.op("AveragePool", signal, kernel_shape=[bank.smoothing_width])
            responses = graph.op("Conv", signal, weight.T, bias, dilations=[bank.dilation])
            responses = graph.op("Transpose", responses, perm=[0, 2, 1])
            counts = graph.op("MatMul", position_weights, graph.op("Clip", responses, 0.0, 1.0))
            count = graph.op("Add", graph.op("Slice", counts, [0], [1], [1]), 1.0)
            total_excess = graph.op("MatMul", position_weights[:1], graph.op("Relu", responses))
            mean_excess = graph.op("Div", total_excess, count)
            bank_features += [counts, mean_excess, graph.op("ReduceMax", responses, axes=[1])]
        features = graph.op("Flatten", graph.op("Concat", *bank_features, axis=1))
        z_scores = graph.op("Mul", graph.op("Sub", features, self.mean.value), self.scale.value)
        clipped = graph.op("Clip", z_scores, float(-_MAX_Z_SCORE), float(_MAX_Z_SCORE))
        return graph.op("Mul", clipped, self.feature_weights)


def _extract_windows(x: np.ndarray, bank: FilterBank) -> np.ndarray:
    """Return what the bank's filters read at each position of `x`: (N, length, taps * channels)."""
    padded = np.pad(x, ((0, 0), (bank.padding, bank.padding), (0, 0)), bank.padding_mode)
    indices = np.arange(x.shape[1])[:, None] + bank.dilation * np.arange(TAPS)
    smoothed = _compute_moving_average(padded, bank.smoothing_width)
    return smoothed.take(indices, 1).reshape(*x.shape[:2], -1)


def _extract_windows_backward(windows_grad: np.ndarray, bank: FilterBank) -> np.ndarray:
    """Return the gradient (N, length, channels) of the input of `_extract_windows`."""
    batch_size, length, window_size = windows_grad.shape
    padding = bank.padding
    overlap = bank.smoothing_width - 1
    shape = (batch_size, length + 2 * padding + overlap, window_size // TAPS)
    smoothed_grad = np.zeros(shape, windows_grad.dtype)
    for tap, tap_grad in enumerate(np.split(windows_grad, TAPS, 2)):
        start = overlap + tap * bank.dilation
        smoothed_grad[:, start : start + length] += tap_grad
    padded_grad = _compute_moving_average(smoothed_grad, bank.smoothing_width)
    if bank.padding_mode == "edge":
        padded_grad[:, padding] += padded_grad[:, :padding].sum(1)
        padded_grad[:, -padding - 1] += padded_grad[:, -padding:].sum(1)
    return padded_grad[:, padding:-padding]


def _compute_moving_average(x: np.ndarray, width: int) -> np.ndarray:
    """Return the mean of every `width` consecutive positions of `x`: (N, length - width + 1, channels)."""
    if width == 1:
        return x
    sums = x.cumsum(1, np.float64)
    window_sums = sums[:, width - 1 :] - (sums - x)[:, : 1 - width]
    return (window_sums / width).astype(x.dtype)
