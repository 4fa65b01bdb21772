import numpy as np
import pytest
import torch
from transformers.audio_utils import mel_filter_bank

from minidl.data.encoders.audio.spectrogram import compute_log_mel
from minidl.formats.audio import wrap_waveform


@pytest.mark.parametrize(("sample_rate", "frame_length", "fft_length"), [(8000, 200, 256), (16000, 400, 512)])
def test_log_mel_matches_torch_and_transformers(sample_rate, frame_length, fft_length):
    sample_count = 12 * sample_rate
    waveform = np.random.default_rng(0).standard_normal(sample_count) * np.linspace(0.01, 0.3, sample_count)
    frames = torch.from_numpy(waveform).unfold(0, frame_length, sample_rate // 100)
    window = torch.hann_window(frame_length, dtype=torch.float64)
    spectra = torch.stft(
        torch.nn.functional.pad(
            frames - frames.mean(1, keepdim=True), [(fft_length - frame_length) // 2] * 2
        ),
        fft_length,
        win_length=frame_length,
        window=window * 2 / window.sum(),
        center=False,
        return_complex=True,
    )
    filterbank = mel_filter_bank(fft_length // 2 + 1, 40, 20, sample_rate / 2, sample_rate, mel_scale="htk")
    expected = 10 * np.log10(spectra[..., 0].abs().numpy() ** 2 @ filterbank)
    actual = compute_log_mel([wrap_waveform("x", waveform, sample_rate)], sample_rate, 40, "x")
    assert np.allclose(actual, expected, atol=0.01)
