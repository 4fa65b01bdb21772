import numpy as np
import pytest
from support.media_files import make_chirp

from minidl.data.encoders.audio.encoder import AudioEncoder, cut_into_windows
from minidl.data.encoders.audio.spectrogram import compute_log_mel
from minidl.formats import audio
from minidl.formats.audio import wrap_waveform


def extract_windows(waveform, sample_rate=8000, noise_gate=True, **options):
    encoder = AudioEncoder(name="x", shape=(48, 32, 1), sample_rate=8000, noise_gate=noise_gate, **options)
    spectrogram = encoder.compute_spectrogram([wrap_waveform("x", waveform, sample_rate)], "x")
    return encoder.extract_windows(spectrogram).astype(int)


def make_chord(sample_rate):
    times = np.arange(int(0.4 * sample_rate)) / sample_rate
    return (
        np.hanning(len(times))
        * sum(np.sin(2 * np.pi * frequency * times) for frequency in (300, 1100, 2500))
        / 4
    )


def test_spectrogram_follows_its_definition_across_blocks(monkeypatch):
    waveform = np.random.default_rng(0).standard_normal(3000) * np.linspace(0.01, 0.3, 3000)
    monkeypatch.setattr(audio, "_MAX_BLOCK_VALUE_COUNT", 170)
    offsets = np.arange(200)
    frequencies = np.arange(129) * 8000 / 256
    frames = np.array([waveform[start : start + 200] for start in range(0, 2801, 80)])
    windowed = (frames - frames.mean(1, keepdims=True)) * np.sin(np.pi * offsets / 200) ** 2 / 50
    power = abs(windowed @ np.exp(-2j * np.pi * np.outer(offsets, frequencies) / 8000)) ** 2
    mels = np.linspace(*(2595 * np.log10(1 + np.array([20, 4000]) / 700)), 22)
    edges = 700 * (10 ** (mels[:, None] / 2595) - 1)
    rising = (frequencies - edges[:-2]) / np.diff(edges, axis=0)[:-1]
    falling = (edges[2:] - frequencies) / np.diff(edges, axis=0)[1:]
    expected = 10 * np.log10(power @ np.minimum(rising, falling).clip(0).T)
    assert np.allclose(
        compute_log_mel([wrap_waveform("x", waveform, 8000)], 8000, 20, "x"), expected, atol=1e-3
    )


def test_sample_rate_volume_offset_dtype_and_channels_have_no_effect():
    expected = extract_windows(make_chord(8000))
    chord = make_chord(44100)
    pcm = (chord * 2**15).astype(np.int16)
    for waveform in (
        chord,
        chord / 30,
        chord + 0.2,
        pcm,
        np.stack([chord, -chord]),
        np.stack([chord, 0 * chord], 1),
    ):
        assert np.abs(extract_windows(waveform, 44100) - expected).mean() < 1


def test_keep_volume_preserves_the_level():
    chord = make_chord(44100)
    waveforms = chord, (chord * 2**15).astype(np.int16), chord / 10
    float_peak, pcm_peak, quiet_peak = (
        extract_windows(waveform, 44100, keep_volume=True).max() for waveform in waveforms
    )
    assert float_peak == pcm_peak
    assert float_peak - quiet_peak == pytest.approx(20 * 255 / 70, abs=1)


@pytest.mark.parametrize("frame_count", [1, 9, 10, 11, 20, 21, 95])
def test_windows_cover_every_frame(frame_count):
    windows = cut_into_windows(np.arange(1, frame_count + 1)[:, None], 10)
    assert windows.shape == (-(-frame_count // 10), 10, 1)
    assert set(windows.flat) - {0} == set(range(1, frame_count + 1))


def test_silence_makes_no_windows():
    chirp = make_chirp(np.random.default_rng(0), "up", duration=0.3)
    silence = np.zeros(40_000)
    assert len(extract_windows(np.concatenate([silence, chirp, silence]))) == 1
    assert len(extract_windows(np.concatenate([chirp, silence, chirp]))) == 2
    assert not extract_windows(silence).any()
    assert len(extract_windows(chirp[:5])) == 1


@pytest.mark.parametrize("noise_level", [0.01, 0.03])
@pytest.mark.parametrize("noise_type", ["white", "rumble", "hum"])
def test_background_noise_makes_no_windows(noise_level, noise_type):
    rng = np.random.default_rng(0)
    chirp = make_chirp(rng, "up", duration=0.3)
    padded = np.pad(chirp, 8000)
    noise = rng.standard_normal(len(padded))
    if noise_type == "rumble":
        noise = np.convolve(noise, 0.9 ** np.arange(60), "same")
    elif noise_type == "hum":
        noise = 0.1 * noise + np.sin(np.arange(len(padded)) * 2 * np.pi * 100 / 8000)
    padded += noise_level * abs(chirp).max() * noise / noise.std()
    assert len(extract_windows(padded, noise_gate=False)) > 3
    (window,) = extract_windows(padded)
    assert 28 <= window.any((1, 2)).sum() <= 38


def test_noise_gate_leaves_steady_sound_and_loud_backgrounds_unchanged():
    rain = np.random.default_rng(0).normal(0, 0.1, 24000)
    rain_with_thunder = rain * np.where(np.arange(24000) // 2000 == 5, 3, 1)
    for waveform in (rain, rain_with_thunder, make_chord(8000)):
        assert np.array_equal(extract_windows(waveform), extract_windows(waveform, noise_gate=False))
