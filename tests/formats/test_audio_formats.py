from pathlib import Path

import numpy as np
import pytest
import soundfile
from support.media_files import write_audio

from minidl.errors import UserError
from minidl.formats.audio import AudioInterval, read_audio

NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, 80_000)
SUFFIXES = ["wav", "flac", "ogg", "mp3", "aiff"]


def read_samples(source):
    """Return the first channel of all the streams of `source`."""
    blocks = [np.empty(0)]
    for stream in read_audio(source, "upload"):
        blocks += [block[:, 0] for block in stream.blocks]
    return np.concatenate(blocks)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_path_bytes_and_interval_match_soundfile(tmp_path, suffix):
    path = write_audio(tmp_path / f"a.{suffix}", NOISE, 16000)
    expected, _ = soundfile.read(path, dtype="float32")
    np.testing.assert_allclose(read_samples(path), expected, atol=1e-6)
    np.testing.assert_allclose(read_samples(Path(path).read_bytes()), expected, atol=1e-6)
    np.testing.assert_allclose(read_samples(AudioInterval(path, 1.5, 2.25)), expected[24000:36000], atol=1e-4)
    np.testing.assert_allclose(read_samples(AudioInterval(path, 4)), expected[64000:], atol=1e-4)


@pytest.mark.parametrize(("start", "end"), [(2, 1), (1, 1), (-1, 1), (5, 5.1), (4, 60), (np.nan, 1)])
def test_interval_outside_the_file_is_rejected(tmp_path, start, end):
    with pytest.raises(UserError, match=r"a\.wav\[.*interval"):
        read_samples(AudioInterval(write_audio(tmp_path / "a.wav", NOISE, 16000), start, end))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_truncated_file_is_rejected(tmp_path, suffix):
    path = Path(write_audio(tmp_path / f"a.{suffix}", NOISE, 16000))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(UserError, match=f"{path.name}.*truncated"):
        read_samples(str(path))


@pytest.mark.parametrize(("riff_size", "data_size"), [(2**32 - 1, 2**32 - 1), (0, 0), (36, 0), (160_036, 0)])
def test_wav_without_a_data_size_is_read_to_its_end(tmp_path, riff_size, data_size):
    path = Path(write_audio(tmp_path / "a.wav", NOISE))
    expected = read_samples(str(path))
    content = bytearray(path.read_bytes())
    content[4:8] = riff_size.to_bytes(4, "little")
    content[40:44] = data_size.to_bytes(4, "little")
    path.write_bytes(content)
    assert len(expected) == len(NOISE)
    assert np.array_equal(read_samples(str(path)), expected)


def test_every_link_of_a_chained_ogg_file_is_read(tmp_path):
    first = write_audio(tmp_path / "1.ogg", NOISE[:8000], 8000)
    second = write_audio(tmp_path / "2.ogg", NOISE[:64000].reshape(-1, 2), 16000)
    path = tmp_path / "chain.ogg"
    path.write_bytes(Path(first).read_bytes() + Path(second).read_bytes())
    first_samples, second_samples = read_samples(first), read_samples(second)
    assert np.array_equal(read_samples(str(path)), np.concatenate([first_samples, second_samples]))
    interval = read_samples(AudioInterval(str(path), 0.5, 1.5))
    np.testing.assert_allclose(
        interval, np.concatenate([first_samples[4000:], second_samples[:8000]]), atol=1e-5
    )


@pytest.mark.parametrize("order", [1, -1])
def test_mp3_without_a_length_is_read_to_its_end(tmp_path, order):
    path = Path(
        write_audio(tmp_path / "a.mp3", np.concatenate([np.zeros(32000), NOISE[:32000]])[::order], 32000)
    )
    content = path.read_bytes()
    frames = content[content.index(content[:2], 40) :]  # all but the first, which holds the length
    cover = b"ID3\3\0\0\0\4\0\0" + bytes(2**16)
    for variant in (frames, frames[:-50], cover + bytes(300) + frames, cover + frames + b"TAG" + bytes(125)):
        path.write_bytes(variant)
        assert len(read_samples(str(path))) == pytest.approx(64000, rel=0.05)


def test_flac_without_a_length_is_read_to_its_end(tmp_path):
    path = Path(write_audio(tmp_path / "a.flac", NOISE, 4000))
    expected = read_samples(str(path))
    content = bytearray(path.read_bytes())
    content[22:26] = bytes(4)  # the sample count in STREAMINFO
    assert np.array_equal(read_samples(bytes(content)), expected)


@pytest.mark.parametrize("suffix", ["wav", "mp3", "m4a"])
def test_m4a_is_rejected_by_its_actual_format(tmp_path, suffix):
    (tmp_path / f"a.{suffix}").write_bytes(b"\0\0\0\x18ftypM4A \0\0\0\0M4A isom" + bytes(2000))
    with pytest.raises(UserError, match=rf"a\.{suffix}.*AAC"):
        read_samples(str(tmp_path / f"a.{suffix}"))
