"""A noise gate: silences the frames of a clip that hold only its steady background noise.

Without it, windows of faint noise count as much as the window with the event in the clip's mean prediction.
The other frames are unchanged, since spectral subtraction lowers the accuracy on spoken digits.
"""

import numpy as np

from minidl.data.encoders.audio.spectrogram import FRAMES_PER_SECOND, MIN_POWER

_SMOOTHING_FRAME_COUNT = 5
_MIN_NOISE_FRAME_COUNT = FRAMES_PER_SECOND // 2  # a shorter quiet stretch may be a consonant or a decay
_NOISE_QUANTILE = 0.2  # of the frames' levels
# In decibels.
_MAX_NOISE_DEPTH = 55  # below the peak; quieter frames are silence, and say nothing about the noise
_MIN_SIGNAL_TO_NOISE = 15  # a louder background, such as rain, may be what the label names
_NOISE_SPREAD = 4  # the level of steady noise stays this close to its quantile
_ACTIVITY_MARGIN = 10  # smoothed noise does not exceed its mean by this much, in any band


def apply_noise_gate(spectrogram: np.ndarray) -> np.ndarray:
    """Return `spectrogram` (frames, bands), in decibels, with frames of background noise silenced."""
    if len(spectrogram) <= _MIN_NOISE_FRAME_COUNT:
        return spectrogram
    power = 10 ** (spectrogram / 10)
    smoothed_power = _smooth_frames(power)
    is_noise = _find_noise_frames(10 * np.log10(smoothed_power.sum(1)))
    if is_noise.sum() < _MIN_NOISE_FRAME_COUNT:
        return spectrogram
    noise_power = power.mean(0, where=is_noise[:, None])
    is_active = (smoothed_power > noise_power * 10 ** (_ACTIVITY_MARGIN / 10)).any(1)
    return np.where(is_active[:, None], spectrogram, np.float32(10 * np.log10(MIN_POWER)))


def _smooth_frames(power: np.ndarray) -> np.ndarray:
    """Return the centered moving average of `power` (frames, bands) over time."""
    margin = _SMOOTHING_FRAME_COUNT // 2
    reflected = np.concatenate([power[margin:0:-1], power, power[-2 : -2 - margin : -1]])
    total = np.zeros_like(power)
    for offset in range(_SMOOTHING_FRAME_COUNT):
        total += reflected[offset : offset + len(power)]
    return total / _SMOOTHING_FRAME_COUNT


def _find_noise_frames(levels: np.ndarray) -> np.ndarray:
    """Return which frames lie at a noise floor far below the peak. `levels` (frames,) is in decibels."""
    peak = levels.max()
    sorted_levels = np.sort(levels[levels > peak - _MAX_NOISE_DEPTH])
    ranks = np.arange(len(sorted_levels))  # np.quantile would take a tenth of a short clip's decoding
    noise_floor = np.interp(_NOISE_QUANTILE * ranks[-1], ranks, sorted_levels)
    if peak - noise_floor < _MIN_SIGNAL_TO_NOISE:
        return np.zeros(len(levels), bool)
    return np.abs(levels - noise_floor) < _NOISE_SPREAD
