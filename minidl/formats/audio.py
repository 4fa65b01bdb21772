"""Reads audio in blocks with libsndfile, so that a long clip is never held in memory."""

import contextlib
import io
import math
import os
import struct
from collections.abc import Generator, Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from minidl.errors import UserError
from minidl.formats.audio_containers import split_audio_streams
from minidl.formats.file_types import SIGNATURE_BYTE_COUNT, FileType, identify_signature
from minidl.utils import system
from minidl.utils.sandbox import check_decoded_size

AUDIO_FILES = FileType(
    (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff"),
    "audio clips",
    "WAV, FLAC, OGG, MP3 or AIFF",
    supports_intervals=True,
)
MAX_HOURS = 6
MAX_CHANNEL_COUNT = 256
_MAX_BLOCK_VALUE_COUNT = 2**20
_MAX_BLOCK_SECONDS = 10
_UNKNOWN_LENGTH = 2**62  # libsndfile reports more samples than this if a header gives no length
_MIN_DECODED_FRACTION = 0.99  # of the length in the header; codec padding accounts for the rest
_UNRECOGNIZED_FORMAT_CODE = 1  # libsndfile's SF_ERR_UNRECOGNISED_FORMAT
_INTERVAL_TOLERANCE_SECONDS = 0.5  # annotators round the end of the last interval up


class AudioInterval(NamedTuple):
    """The part of an audio file from `start` to `end`, in seconds. An `end` of None is the file's end."""

    path: str
    start: float = 0.0
    end: float | None = None

    def __str__(self) -> str:
        end = "its end" if self.end is None else f"{self.end:g} s"
        return f"{self.path}[{self.start:g} s to {end}]"


class AudioStream(NamedTuple):
    """Audio with one sample rate and channel count, which can be iterated once."""

    name: str
    sample_rate: float
    channel_count: int
    duration: float
    """In seconds, or 0 if the header gives none."""
    blocks: Iterable[np.ndarray]
    """float32 arrays of (samples, channels), with full scale at 1."""


type AudioSource = str | bytes | AudioInterval


def read_audio(source: AudioSource, name: str = "") -> Iterator[AudioStream]:
    """Yield the streams of a path, of a file's content, or of an interval. Only chained Ogg has several.

    `name` identifies content in errors. A stream's blocks must be read before the next stream is taken.
    """
    name = name if isinstance(source, bytes) else str(source)
    interval = source if isinstance(source, AudioInterval) else AudioInterval("")
    start, end = interval.start, math.inf if interval.end is None else interval.end
    if not 0 <= start < end:
        raise UserError(f"{name}: an interval requires 0 <= start < end")
    elapsed = 0.0
    content = source.path if isinstance(source, AudioInterval) else source
    for sound_file in _open_streams(content, name):
        duration = sound_file.frames / sound_file.samplerate
        has_length = sound_file.frames < _UNKNOWN_LENGTH
        _check_limits(name, elapsed + duration if has_length else 0, sound_file.channels)
        first_time, last_time = max(start - elapsed, 0), min(end - elapsed, duration)
        elapsed += duration
        if first_time < last_time:
            blocks = _read_blocks(sound_file, first_time, last_time, name)
            known_duration = last_time - first_time if has_length else 0
            yield AudioStream(name, sound_file.samplerate, sound_file.channels, known_duration, blocks)
    if isinstance(source, AudioInterval) and (
        start >= elapsed or elapsed + _INTERVAL_TOLERANCE_SECONDS < (source.end or 0)
    ):
        raise UserError(f"{name}: the interval ends after the file, which lasts {elapsed:g} s")


def _open_streams(content: str | bytes, name: str) -> Iterator[Any]:
    """Yield an open `soundfile.SoundFile` for each stream of the path or the bytes `content`."""
    import soundfile

    with contextlib.ExitStack() as stack, _translate_errors(name):
        if isinstance(content, str):
            file: BinaryIO = stack.enter_context(open(content, "rb"))
        else:
            file = io.BytesIO(content)
        header = file.read(SIGNATURE_BYTE_COUNT)
        for stream_file in split_audio_streams(file):
            # By path, libsndfile reads without calling back into Python.
            target: Any = stream_file
            if stream_file is file and isinstance(content, str):
                target = system.encode_path(os.path.abspath(content))
            stream_file.seek(0)
            try:
                sound_file = soundfile.SoundFile(target)
            except soundfile.LibsndfileError as error:
                if error.code == _UNRECOGNIZED_FORMAT_CODE or identify_signature(header):
                    raise UserError(f"{name}: {AUDIO_FILES.describe_mismatch(header)}") from None
                raise
            with sound_file:
                yield sound_file


@contextlib.contextmanager
def _translate_errors(name: str) -> Generator[None]:
    """Convert the block's I/O and decoding errors to a UserError that names the file `name`."""
    import soundfile

    try:
        yield
    except OSError as error:
        raise UserError(f"cannot read {name}: {error.strerror}") from None
    except soundfile.LibsndfileError, EOFError, struct.error:
        raise UserError(f"{name}: the file is truncated or damaged") from None


def _read_blocks(sound_file: Any, start: float, end: float, name: str) -> Iterator[np.ndarray]:
    """Yield the samples of `sound_file` from `start` to `end`, in seconds, as (samples, channels) blocks."""
    position = round(start * sound_file.samplerate)
    end_position = min(round(end * sound_file.samplerate), sound_file.frames)
    block_length = _choose_block_length(sound_file.samplerate, sound_file.channels)
    with _translate_errors(name):
        if position:
            sound_file.seek(position)
        # Otherwise soundfile seeks after every block, which fails in a FLAC file of unknown length.
        sound_file.seekable = lambda: False
        while position < end_position:
            block = sound_file.read(min(block_length, end_position - position), "float32", always_2d=True)
            if not len(block):
                break
            position += len(block)
            _check_limits(name, position / sound_file.samplerate, sound_file.channels)
            check_decoded_size(name, position * sound_file.channels, "samples")
            yield block
    if sound_file.frames < _UNKNOWN_LENGTH and position < _MIN_DECODED_FRACTION * end_position:
        raise UserError(f"{name}: the file is truncated")


def wrap_waveform(name: str, waveform: Any, sample_rate: float) -> AudioStream:
    """Return a stream of an array whose longer axis is time.

    Floats have full scale at 1, and integers of up to 32 bits at their dtype's limit, as SciPy reads them.
    """
    values = np.asarray(waveform)
    is_waveform = values.dtype.kind in "fiu" and values.ndim in (1, 2) and values.size > 0
    if not is_waveform or not 1 <= sample_rate < math.inf:
        raise UserError(
            f"{name}: expected a numeric waveform with one or two axes and a sample rate of at least 1, "
            f"got {values.dtype} of shape {values.shape} at {sample_rate}"
        )
    values = values.reshape(len(values), -1)
    if len(values) < values.shape[1]:
        values = values.T
    sample_count, channel_count = values.shape
    _check_limits(name, sample_count / sample_rate, channel_count)
    is_pcm = values.dtype.kind != "f" and values.itemsize < 8
    scale = 2.0 ** (1 - 8 * values.itemsize) if is_pcm else 1
    offset = 1 if is_pcm and values.dtype.kind == "u" else 0
    block_length = _choose_block_length(sample_rate, channel_count)
    blocks = (
        np.ascontiguousarray(values[start : start + block_length] * scale - offset, np.float32)
        for start in range(0, sample_count, block_length)
    )
    return AudioStream(name, sample_rate, channel_count, sample_count / sample_rate, blocks)


def _choose_block_length(sample_rate: float, channel_count: int) -> int:
    return max(1, int(min(_MAX_BLOCK_VALUE_COUNT, _MAX_BLOCK_SECONDS * sample_rate)) // channel_count)


def _check_limits(name: str, duration: float, channel_count: int) -> None:
    if duration > MAX_HOURS * 3600:
        raise UserError(f"{name} is longer than the limit of {MAX_HOURS} hours; split it into several files")
    if channel_count > MAX_CHANNEL_COUNT:
        raise UserError(f"{name} has {channel_count:,} channels, and the limit is {MAX_CHANNEL_COUNT}")
