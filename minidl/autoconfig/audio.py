"""Chooses the sample rate, the spectrogram window and the recipe for audio clips, from their headers."""

import math
from collections.abc import Sequence

import numpy as np

from minidl.autoconfig.class_directories import profile_class_directories
from minidl.autoconfig.profile import BackboneSpec, ColumnProfile, DatasetProfile
from minidl.data.encoders.audio.spectrogram import FRAMES_PER_SECOND
from minidl.data.source import InitOptions
from minidl.data.sources.audio import AudioDirectorySource
from minidl.data.workers import UnreadableFilesError
from minidl.diagnostics import report_info
from minidl.errors import UserError
from minidl.formats.audio import AudioInterval, read_audio
from minidl.layers import TensorSpec
from minidl.utils.formatting import format_number

_MAX_INSPECTED_CLIP_COUNT = 500
# Nearly the lowest rate is used, or the network could separate clips by which have high frequencies at all.
_SAMPLE_RATE_QUANTILE = 0.02
_SAMPLE_RATE_RANGE = 4000, 32_000  # MP3 keeps nothing above 16 kHz
_MIN_WIDEBAND_SAMPLE_RATE = 12_000
_NARROWBAND_BAND_COUNT = 32
_WIDEBAND_BAND_COUNT = 48
_BAND_REDUCTION = 8  # of the recipe's three pooling layers
_DURATION_QUANTILE = 0.95  # of the clips, this fraction fits in one window
_FRAME_COUNT_MULTIPLE = 16
_FRAME_COUNT_RANGE = 32, 256
_STEP_BUDGET = 1500
_MIN_HOLDOUT_CLIP_COUNT = 300  # the validation split of fewer clips is too small, so they are cross-validated
_FOLD_COUNT = 5


def profile_dataset(source: AudioDirectorySource, init_options: InitOptions) -> DatasetProfile:
    return profile_class_directories(
        source, init_options, "sound", lambda listing: profile_column(listing.paths, init_options)
    )


def profile_column(cells: Sequence[str | AudioInterval], init_options: InitOptions) -> ColumnProfile:
    """Return the input for the clips `cells`, which are paths or intervals."""
    sample_rates, durations = _read_headers(cells[:: math.ceil(len(cells) / _MAX_INSPECTED_CLIP_COUNT)])
    sample_rate = int(
        np.quantile(sample_rates, _SAMPLE_RATE_QUANTILE, method="lower").clip(*_SAMPLE_RATE_RANGE)
    )
    band_count = _NARROWBAND_BAND_COUNT if sample_rate < _MIN_WIDEBAND_SAMPLE_RATE else _WIDEBAND_BAND_COUNT
    typical_frame_count = np.quantile(durations, _DURATION_QUANTILE) * FRAMES_PER_SECOND
    frame_count = _FRAME_COUNT_MULTIPLE * math.ceil(typical_frame_count / _FRAME_COUNT_MULTIPLE)
    frame_count = int(np.clip(frame_count, *_FRAME_COUNT_RANGE))
    report_info(
        "audio-format",
        f"The clips last {format_number(durations.min(), 2)} to {format_number(durations.max(), 2)} s, and "
        f"become spectrograms of {band_count} mel bands at {sample_rate:,} Hz.",
    )
    report_info(
        "input-shape",
        f"The input is a window of {frame_count / FRAMES_PER_SECOND:g} s; the predictions for the windows "
        "of a longer clip are averaged.",
    )
    windows_per_clip = np.ceil(durations * FRAMES_PER_SECOND / frame_count).clip(1).mean()
    recipe_arguments = {
        "band_count": band_count // _BAND_REDUCTION,
        "steps": round(_STEP_BUDGET / windows_per_clip),  # the budget counts clips, not windows
        "folds": _FOLD_COUNT if len(cells) < _MIN_HOLDOUT_CLIP_COUNT else 1,
    }
    backbone = BackboneSpec(TensorSpec((frame_count, band_count, 1)), "audio", recipe_arguments)
    return ColumnProfile(backbone=backbone, options={"sample_rate": sample_rate})


def _read_headers(sources: Sequence[str | AudioInterval]) -> tuple[np.ndarray, np.ndarray]:
    """Return the sample rate and the duration in seconds of each readable clip."""
    sample_rates, durations, errors = [], [], []
    for source in sources:
        try:
            streams = list(read_audio(source))
        except UserError as error:
            errors.append(str(error))
            continue
        if not streams:
            errors.append(f"{source} holds no audio: its length is 0")
            continue
        sample_rates.append(min(stream.sample_rate for stream in streams))
        durations.append(sum(stream.duration for stream in streams))
    if not durations:
        raise UnreadableFilesError(errors, "No readable file is left")
    return np.array(sample_rates), np.array(durations)
