"""Log-mel spectrograms of audio streams."""

import functools
import itertools
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from minidl.errors import UserError
from minidl.formats.audio import AudioStream

FRAMES_PER_SECOND = 100
WINDOW_SECONDS = 0.025
MIN_FREQUENCY = 20  # Hz
MIN_POWER = 1e-20  # keeps the logarithm of digital silence finite
_MEL_CORNER_FREQUENCY = 700  # HTK's mel scale is proportional to log(1 + frequency / 700)
_FILTER_GROUP_COUNT = 5
_SIMD_BLOCK_LENGTH = 16  # values that einsum sums in one iteration


def compute_log_mel(
    streams: Iterable[AudioStream], sample_rate: int, band_count: int, name: str
) -> np.ndarray:
    """Return the (frames, bands) spectrogram of consecutive `streams`, resampled to `sample_rate`.

    Values are decibels, about 0 for a full-scale sine. The channels' powers are averaged, since their
    waveforms could cancel. `name` identifies the clip in errors.
    """
    chunks: list[np.ndarray] = []
    for stream in streams:
        chunks += _iterate_log_mel_chunks(stream, sample_rate, band_count)
    if not chunks:
        raise UserError(f"{name} holds no audio: its length is 0")
    spectrogram = np.concatenate(chunks)
    if not np.isfinite(spectrogram).all():
        raise UserError(f"{name} holds a NaN or an infinity")
    return spectrogram


def _iterate_log_mel_chunks(stream: AudioStream, sample_rate: int, band_count: int) -> Iterator[np.ndarray]:
    """Yield the spectrogram of `stream` block by block. A stream shorter than one frame is zero-padded."""
    hop_length = round(sample_rate / FRAMES_PER_SECOND)
    frame_length = round(sample_rate * WINDOW_SECONDS)
    pending = np.empty((0, stream.channel_count), np.float32)
    has_frames = False
    for block in _resample_blocks(stream, sample_rate):
        pending = np.concatenate([pending, block])
        if len(pending) >= frame_length:
            frames = sliding_window_view(pending, frame_length, 0)[::hop_length]
            yield _transform_frames(frames, sample_rate, band_count)
            pending = pending[hop_length * len(frames) :]
            has_frames = True
    if len(pending) and not has_frames:
        frame = np.pad(pending.T, ((0, 0), (0, frame_length - len(pending))))
        yield _transform_frames(frame[None], sample_rate, band_count)


def _resample_blocks(stream: AudioStream, sample_rate: int) -> Iterable[np.ndarray]:
    """Return the blocks (samples, channels) of `stream` at `sample_rate`, lazily."""
    if stream.sample_rate == sample_rate:
        return stream.blocks
    import soxr

    resampler = soxr.ResampleStream(stream.sample_rate, sample_rate, stream.channel_count)
    final_block = np.empty((0, stream.channel_count), np.float32)
    blocks = itertools.chain(stream.blocks, [final_block])
    return (resampler.resample_chunk(block, last=block is final_block) for block in blocks)


def _transform_frames(frames: np.ndarray, sample_rate: int, band_count: int) -> np.ndarray:
    """Return the (frames, bands) decibels of `frames` (frames, channels, samples), less their DC offset."""
    frame_count, channel_count, frame_length = frames.shape
    fft_length = 2 ** (frame_length - 1).bit_length()
    padded = np.zeros((frame_count, channel_count, fft_length), np.float32)  # rfft's own padding has no SIMD
    with np.errstate(all="ignore"):
        centered = frames - frames.mean(2, keepdims=True)
        np.multiply(centered, _make_hann_window(frame_length), padded[..., :frame_length])
        squares = np.square(np.fft.rfft(padded).view(np.float32))
        power = squares[..., ::2] + squares[..., 1::2]
        power = power.mean(1) if channel_count > 1 else power[:, 0]
        band_powers = [
            np.einsum("fp,bp->fb", power[:, bins], filters)
            for bins, filters in _make_filter_groups(sample_rate, fft_length, band_count)
        ]
        return 10 * np.log10(np.concatenate(band_powers, 1) + MIN_POWER)


@functools.lru_cache(4)
def _make_hann_window(length: int) -> np.ndarray:
    """Return a periodic Hann window, scaled so that a full-scale sine has a magnitude of 1."""
    return np.hanning(length + 1)[:-1].astype(np.float32) * (4 / length)


@functools.lru_cache(4)
def _make_filter_groups(sample_rate: int, fft_length: int, band_count: int) -> list[tuple[slice, np.ndarray]]:
    """Return groups of mel filters, each with the slice of FFT bins outside which it is zero.

    The slices are aligned to whole SIMD blocks, so that the sums round as those over all bins would.
    """
    filterbank = _make_mel_filterbank(sample_rate, fft_length, band_count)
    groups = []
    for filters in np.array_split(filterbank, min(band_count, _FILTER_GROUP_COUNT)):
        is_covered = filters.any(0)
        start = is_covered.argmax()
        end = len(is_covered) - is_covered[::-1].argmax()
        bins = slice(start - start % _SIMD_BLOCK_LENGTH, end + -end % _SIMD_BLOCK_LENGTH)
        groups.append((bins, filters[:, bins].copy()))
    return groups


def _make_mel_filterbank(sample_rate: int, fft_length: int, band_count: int) -> np.ndarray:
    """Return (bands, FFT bins) triangular filters, evenly spaced on HTK's mel scale."""
    corner = _MEL_CORNER_FREQUENCY
    edges = np.geomspace(corner + MIN_FREQUENCY, corner + sample_rate / 2, band_count + 2) - corner
    frequencies = np.fft.rfftfreq(fft_length, 1 / sample_rate)
    filters = [np.interp(frequencies, edges[band : band + 3], (0, 1, 0)) for band in range(band_count)]
    return np.array(filters, np.float32)
