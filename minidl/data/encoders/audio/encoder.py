"""The encoder of audio clips: fixed-length windows of their log-mel spectrograms, quantized to bytes."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np

from minidl.config import Limits
from minidl.data.cache import decode_cached
from minidl.data.encoder import register_encoder
from minidl.data.encoders.audio.noise_gate import apply_noise_gate
from minidl.data.encoders.audio.spectrogram import MIN_FREQUENCY, compute_log_mel
from minidl.data.encoders.scaling import ScaledEncoder
from minidl.data.image_signatures import compute_signatures
from minidl.data.listing import list_input_files
from minidl.data.manifest import Manifest, get_paths
from minidl.data.samples import Samples
from minidl.data.workers import has_small_files
from minidl.diagnostics import report_warning
from minidl.errors import UserError
from minidl.formats.audio import (
    AUDIO_FILES,
    AudioInterval,
    AudioSource,
    AudioStream,
    read_audio,
    wrap_waveform,
)
from minidl.formats.file_types import FileType
from minidl.utils.chunks import compute_mean_and_std, iterate_chunks

SampleRate = Annotated[int, Limits(ge=4000, le=384_000)]

# In decibels.
_DYNAMIC_RANGE = 70  # from the byte 0 to the byte 255
_MIN_NORMALIZED_PEAK = -70  # a fainter clip is quantization noise, and is not amplified further
_SILENCE_DEPTH = 45  # a frame this far below the clip's peak is silence
_SIGNATURE_DEPTH = 40  # down to this far below the peak, lossy copies of a clip agree

_MAX_SIGNATURE_FRAME_COUNT = 4096
_MAX_FITTED_WINDOW_COUNT = 2000


class _Clip(NamedTuple):
    name: str
    source: AudioSource | AudioStream


@register_encoder("sound")
class AudioEncoder(ScaledEncoder):
    """Its data layer is a signal of (frames, bands), or an image of (frames, bands, 1)."""

    file_type: ClassVar[FileType] = AUDIO_FILES

    sample_rate: SampleRate = 16_000
    keep_volume: bool = False
    noise_gate: bool | None = None
    """None becomes True when training starts. In a model of format 2, it stays None, which is off."""

    def validate(self) -> None:
        if len(self.shape) < 2 or self.shape[2:] not in ((), (1,)):
            raise ValueError(
                f"audio requires an input of (frames, bands) or (frames, bands, 1), got {self.shape}"
            )
        super().validate()

    def reshape_samples(self, raw: np.ndarray) -> np.ndarray:
        return raw.reshape(len(raw), *self.shape)

    def fit(self, raw: np.ndarray, rows: np.ndarray, options: Mapping[str, Any]) -> None:
        sampled_rows = rows[:: len(rows) // _MAX_FITTED_WINDOW_COUNT + 1]
        self.mean, self.std = compute_mean_and_std(iterate_chunks(raw, sampled_rows), 1)

    def compute_spectrogram(self, streams: Iterable[AudioStream], name: str) -> np.ndarray:
        """Return the (frames, bands) decibels of one clip."""
        return compute_log_mel(streams, self.sample_rate, self.shape[1], name)

    def extract_windows(self, spectrogram: np.ndarray) -> np.ndarray:
        """Return the raw samples of one clip, (windows, *shape) bytes. `spectrogram` may be overwritten.

        Silence is dropped at both ends, and wherever it fills a whole window.
        """
        if self.noise_gate:
            spectrogram = apply_noise_gate(spectrogram)
        peak = spectrogram.max()
        is_audible = spectrogram.max(1) >= peak - _SILENCE_DEPTH
        reference_level = 0 if self.keep_volume else max(peak, _MIN_NORMALIZED_PEAK)
        spectrogram -= reference_level - _DYNAMIC_RANGE
        spectrogram *= 255 / _DYNAMIC_RANGE
        quantized = np.rint(spectrogram.clip(0, 255, spectrogram), spectrogram).astype(np.uint8)
        trimmed = slice(is_audible.argmax(), len(is_audible) - is_audible[::-1].argmax())
        is_window_audible = cut_into_windows(is_audible[trimmed, None], self.shape[0]).any((1, 2))
        return self.reshape_samples(cut_into_windows(quantized[trimmed], self.shape[0])[is_window_audible])

    def decode_cells(self, cells: Sequence[str | AudioInterval], origin: Path) -> Samples:
        """Decode the clips `cells` for training or evaluation. `origin` is part of the cache's key."""
        is_fitted = (self.mean, self.std) != ([0.0], [1.0])
        if self.noise_gate is None and not is_fitted:
            self.noise_gate = True
        settings = [self.type, self.shape, self.sample_rate, self.keep_volume, self.noise_gate]
        return decode_cached(cells, self._decode_with_signature, origin, settings, has_small_files(cells))

    def _decode_with_signature(self, source: str | AudioInterval) -> Samples:
        """Return the windows of `source`, each with the whole clip's near-duplicate signature."""
        spectrogram = self.compute_spectrogram(read_audio(source), str(source))
        thumbnail = spectrogram[:: len(spectrogram) // _MAX_SIGNATURE_FRAME_COUNT + 1]
        signature = compute_signatures(thumbnail[None, :, :, None].clip(spectrogram.max() - _SIGNATURE_DEPTH))
        windows = self.extract_windows(spectrogram)
        return Samples(windows, signatures=signature.repeat(len(windows), 0))

    def read_new(self, given: Any, options: Mapping[str, Any]) -> Manifest:
        """List one prediction for each clip in `given`: paths, bytes, or (waveform, sample rate) pairs."""
        is_list = isinstance(given, list | tuple) and not isinstance(given, AudioInterval)
        clips: list[_Clip] = []
        for source in given if is_list and not _is_waveform(given) else [given]:
            clips += _list_clips(source, f"input[{len(clips)}]")
        if not clips:
            raise UserError("there is nothing to predict")
        names = [clip.name for clip in clips]
        is_serial = has_small_files([clip.source for clip in clips])
        return Manifest.from_references(self.name, names, clips, self._decode_new_clip, is_serial=is_serial)

    def read_new_cells(self, cells: Sequence[str | AudioInterval], options: Mapping[str, Any]) -> Manifest:
        return self.read_new(list(cells), options)

    def _decode_new_clip(self, clip: _Clip) -> Samples:
        name, source = clip
        streams = [source] if isinstance(source, AudioStream) else read_audio(source, name)
        windows = self.extract_windows(self.compute_spectrogram(streams, name))
        if not windows.any():
            report_warning("audio-silent", "the clip holds only silence", clip.name)
        return Samples(windows)

    def picture(self, raw: np.ndarray) -> np.ndarray:
        """Return the first window as a gray image, with time to the right and frequency upward."""
        return raw[0].reshape(self.shape[:2]).T[::-1, :, None]

    def get_client_steps(self) -> dict[str, Any]:
        reference = (
            "full scale" if self.keep_volume else f"the clip's peak, or {_MIN_NORMALIZED_PEAK} dB if higher"
        )
        steps = {
            "sample_rate": self.sample_rate,
            "spectrogram": "log-mel: a Hann window of 25 ms every 10 ms, and triangular filters on HTK's mel "
            f"scale from {MIN_FREQUENCY} Hz",
            "levels": f"decibels, as 0 to 255 for the {_DYNAMIC_RANGE} dB below {reference}",
            "windows": f"trim silence ({_SILENCE_DEPTH} dB below the peak) at the ends; pad with 0, or cut "
            "into windows and average the predictions",
        }
        if self.noise_gate:
            steps["noise_gate"] = (
                "before the levels, silence the frames that hold only steady background noise"
            )
        return steps


def cut_into_windows(frames: np.ndarray, window_length: int) -> np.ndarray:
    """Return the fewest evenly spaced windows that cover `frames` (frames, bands), zero-padded if short."""
    if len(frames) <= window_length:
        window = np.zeros((1, window_length, frames.shape[1]), frames.dtype)  # np.pad is ten times slower
        window[0, : len(frames)] = frames
        return window
    window_count = math.ceil(len(frames) / window_length)
    starts = np.linspace(0, len(frames) - window_length, window_count).round().astype(int)
    return np.stack([frames[start : start + window_length] for start in starts])


def _is_waveform(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and isinstance(value[1], numbers.Real)


def _list_clips(source: Any, default_name: str) -> list[_Clip]:
    """Return the clips that one item given to `predict` stands for."""
    if isinstance(source, AudioInterval):
        return [_Clip(str(source), source)]
    if isinstance(source, bytes):
        return [_Clip(default_name, source)]
    if _is_waveform(source):
        return [_Clip(default_name, wrap_waveform(default_name, *source))]
    paths = list_input_files(get_paths([source]), AUDIO_FILES)
    if not paths:
        raise UserError(
            "this model takes audio: a file, a directory, bytes, (waveform, rate), or a list of those; "
            f"got {type(source).__name__}"
        )
    return [_Clip(path, path) for path in paths]
