"""Audio clips in one directory for each class."""

from typing import Any

from minidl.data.encoders.audio.encoder import AudioEncoder, SampleRate
from minidl.data.file_source import ClassDirectorySource
from minidl.data.source import InitOptions, register_data_source
from minidl.formats.audio import AUDIO_FILES


@register_data_source("sounds")
class AudioDirectorySource(ClassDirectorySource):
    """WAV, FLAC, OGG, MP3 and AIFF clips of any length, in one directory for each class."""

    file_type = AUDIO_FILES
    encoder_class = AudioEncoder

    sample_rate: SampleRate = 16_000
    """Clips are resampled to this rate, in Hz. The spectrogram reaches half of it."""
    keep_volume: bool = False
    """Keep each clip's absolute level. By default, clips are peak-normalized."""
    noise_gate: bool | None = None
    """Treat steady background noise, far below a clip's peak, as silence. On by default."""

    @classmethod
    def recognises(cls, init_options: InitOptions) -> int:
        cls.reject_single_file(init_options.path)
        return super().recognises(init_options)

    def get_encoder_options(self) -> dict[str, Any]:
        return {
            "sample_rate": self.sample_rate,
            "keep_volume": self.keep_volume,
            "noise_gate": self.noise_gate,
        }
