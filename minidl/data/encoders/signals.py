"""The `signals` encoder: signals of different lengths, or with their channels first, as a network's input."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import numpy as np

from minidl.data.encoder import register_encoder
from minidl.data.encoders.values import ValuesEncoder, read_array_file
from minidl.data.manifest import Manifest, get_paths
from minidl.data.samples import Samples
from minidl.errors import UserError
from minidl.kernels.encoding import resize_signals
from minidl.utils.chunks import CHUNK_ELEMENT_COUNT, iterate_chunks
from minidl.utils.shapes import check_finite

Lengths = Literal["pad", "stretch", "both"]
_METHODS = {"pad": ["pad"], "stretch": ["stretch"], "both": ["pad", "stretch"]}
_PADDING_SAMPLE_COUNT = 256  # from which the padding value is estimated before the fit


def measure_lengths(signals: np.ndarray) -> np.ndarray:
    """Return (N, channels): the lengths without NaN padding of `signals` (N, length, channels)."""
    is_number = ~np.isnan(signals)
    return signals.shape[1] - is_number[:, ::-1].argmax(1) - is_number.argmax(1)


def has_missing_values(signals: np.ndarray) -> np.ndarray:
    """Return (N,) bool: whether each of `signals` has anything but finite numbers between its NaN padding."""
    return (np.isfinite(signals).sum(1) != measure_lengths(signals)).any(1)


@register_encoder("signals")
class SignalsEncoder(ValuesEncoder):
    """In a raw array, NaN before or after a signal's values is padding."""

    lengths: Lengths | None = None
    """A short signal is padded with the mean, stretched, or both. A long one is resampled."""
    channels_first: bool = False
    """Decides the axes of a signal that has as many steps as channels."""

    def validate(self) -> None:
        if len(self.shape) != 2:
            raise ValueError(f"signals need an input with `signal_conf`, not one of the shape {self.shape}")
        if self.lengths == "both" and self.shape[1] % 2:
            raise ValueError(
                f"`lengths: both` needs a `signal_conf` with twice the data's channels, not {self.shape[1]}"
            )
        super().validate()

    @property
    def channels(self) -> int:
        """The number of channels of the raw signals."""
        return self.shape[1] // 2 if self.lengths == "both" else self.shape[1]

    def to_channels_last(self, raw: np.ndarray, location: str = "the signals") -> np.ndarray:
        """Return `raw` as (N, length, channels), or raise a UserError that names `location`."""
        signals = raw[..., None] if raw.ndim == 2 else raw
        if signals.ndim == 3:
            may_be_transposed = self.channels_first or signals.shape[2] != self.channels
            if may_be_transposed and signals.shape[1] == self.channels:
                signals = signals.mT
            if signals.shape[2] == self.channels and (self.lengths or signals.shape[1] == self.shape[0]):
                return signals
        expected = f"({'any length' if self.lengths else self.shape[0]}, {self.channels})"
        raise UserError(f"{location}: the shape is {raw.shape[1:]}, but the network needs {expected}")

    def validate_samples(self, raw: np.ndarray, name: Callable[[int], str]) -> None:
        self.to_channels_last(raw[:1], name(0))
        if raw.dtype.kind != "f" or not self.lengths:
            check_finite(raw, name, "the inputs")
            return
        start = 0
        for chunk in map(self.to_channels_last, iterate_chunks(raw)):
            is_invalid = np.zeros(1, bool) if np.isfinite(chunk).all() else has_missing_values(chunk)
            if is_invalid.any():
                raise UserError(
                    f"{name(start + int(is_invalid.argmax()))} has no values, an infinity, or a missing "
                    "value between others; NaN may only pad a signal's ends"
                )
            start += len(chunk)

    def reshape_samples(self, raw: np.ndarray) -> np.ndarray:
        signals = self.to_channels_last(raw)
        if not self.lengths:
            return signals
        return resize_signals(
            signals, self.shape[0], [method == "stretch" for method in _METHODS[self.lengths]], self.mean
        )

    def fit(self, raw: np.ndarray, rows: np.ndarray, options: Mapping[str, Any]) -> None:
        sample = next(iterate_chunks(raw, rows[:: len(rows) // _PADDING_SAMPLE_COUNT + 1]))
        channel_means = np.nanmean(self.to_channels_last(sample), (0, 1), float)
        self.mean = np.resize(channel_means, self.shape[1]).tolist()  # pads the signals during the fit
        super().fit(raw, rows, options)

    def read_new(self, given: Any, options: Mapping[str, Any]) -> Manifest:
        paths = get_paths(given)
        if paths:
            return self.create_manifest([(path, read_array_file(path, self.name, options)) for path in paths])
        if isinstance(given, list | tuple) and len({np.shape(signal) for signal in given}) > 1:
            return self.create_manifest(
                [(f"input[{index}]", np.asarray(signal)) for index, signal in enumerate(given)]
            )
        return self.create_manifest([("input", np.asarray(given))])

    def create_manifest(self, named_arrays: list[tuple[str, np.ndarray]]) -> Manifest:
        """Return the manifest of (name, array) pairs. Each array is one signal or several."""
        names = []
        arrays = []
        for array_name, array in named_arrays:
            if not array.ndim or not array.size:
                raise UserError(f"there is nothing to predict: {array_name} has the shape {array.shape}")
            if array.ndim == 1 or (array.ndim == 2 and (self.channels > 1 or array.shape[1] == 1)):
                array = array[None]
                signal_names = [array_name]
            else:
                signal_names = [f"{array_name}[{row}]" for row in range(len(array))]
            self.validate_samples(array, signal_names.__getitem__)
            arrays.append(array)
            names += signal_names
        return Manifest(names, lambda batch_size: self._iterate_batches(arrays, batch_size))

    def _iterate_batches(self, arrays: list[np.ndarray], batch_size: int) -> Iterator[Samples]:
        """Yield the signals of `arrays` in batches of one dtype, and of bounded size once they are padded."""
        pending: list[np.ndarray] = []
        count = 0
        max_size = 0
        for array in arrays:
            for start in range(0, len(array), batch_size):
                chunk = array[start : start + batch_size]
                count += len(chunk)
                max_size = max(max_size, chunk[0].size)
                is_full = count > batch_size or count * max_size > CHUNK_ELEMENT_COUNT
                if pending and (is_full or chunk.dtype != pending[0].dtype):
                    yield Samples({self.name: self._concatenate_signals(pending)})
                    pending = []
                    count = len(chunk)
                    max_size = chunk[0].size
                pending.append(chunk)
        yield Samples({self.name: self._concatenate_signals(pending)})

    def _concatenate_signals(self, arrays: list[np.ndarray]) -> np.ndarray:
        """Return `arrays` as one raw array, padded with NaN if their lengths differ."""
        if len({array.shape[1:] for array in arrays}) == 1:
            return np.concatenate(arrays)
        signals = [signal for array in arrays for signal in self.to_channels_last(array)]
        if not self.lengths:  # they differ only in the order of their axes
            return np.stack(signals).mT if self.channels_first else np.stack(signals)
        length = max(map(len, signals))
        if length == self.channels:  # the axes would be ambiguous
            length += 1
        raw = np.full((len(signals), length, self.channels), np.nan, np.result_type(signals[0], np.float32))
        for row, signal in zip(raw, signals, strict=True):
            row[: len(signal)] = signal
        return raw

    def get_client_steps(self) -> dict[str, Any]:
        if not self.lengths:
            return {}
        steps = {
            "pad": f"pad the end with {self.mean}",
            "stretch": "interpolate linearly to the input's length",
        }
        return {"channels": [steps[method] for method in _METHODS[self.lengths]]}
