"""Synthetic images, audio clips and time series."""

import json
from pathlib import Path

import numpy as np
import soundfile
import tifffile
import yaml
from PIL import Image

from minidl.data.encoders.images.encoder import ImageEncoder
from minidl.data.encoders.images.resizing import ResizeOptions


def make_parent(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(path)


def write_image(path, pixels, **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(make_parent(path), **options)
    return Path(path)


def write_tiff(path, values, **options):
    tifffile.imwrite(make_parent(path), values, **options)
    return Path(path)


def write_json(path, content):
    make_parent(path).write_text(json.dumps(content))
    return str(path)


def write_audio(path, waveform, sample_rate=8000, **options):
    soundfile.write(make_parent(path), waveform, sample_rate, **options)
    return str(path)


def decode_image(path, input_shape, decoder_version=2, **resize_options):
    """Return the raw samples of an image file, (slices, *input_shape). The default is to stretch it."""
    framing = ResizeOptions(**{"resize": "stretch", **resize_options})
    encoder = ImageEncoder(name="x", shape=input_shape, framing=framing, decoder_version=decoder_version)
    return encoder.decode_image(str(path), str(path))


def run_init(cli, *arguments):
    """Write net.yaml for the directory set/, and return its `data` section."""
    cli.run("init", "set", "--out", "net.yaml", "--overwrite", *arguments)
    return yaml.safe_load(Path("net.yaml").read_text())["data"]


def make_chirp(rng, direction, sample_rate=8000, duration=None):
    """Return a tone that goes "up" or "down", at a random pitch and volume, with noise."""
    times = np.arange(int(sample_rate * (duration or rng.uniform(0.25, 0.45)))) / sample_rate
    frequencies = rng.uniform(400, 900) * 3 ** (times if direction == "up" else times[::-1]) ** 0.8
    tone = np.sin(2 * np.pi * frequencies.cumsum() / sample_rate) * np.hanning(len(times)) ** 0.3
    return rng.uniform(0.1, 0.6) * (tone + 0.02 * rng.standard_normal(len(times)))


def write_chirps(directory, count, seed=0):
    """Write `count` clips to each of up/ and down/, in mixed formats, sample rates and channel counts."""
    rng = np.random.default_rng(seed)
    paths = []
    for index in range(count):
        for direction in ("up", "down"):
            sample_rate = (8000, 22050, 44100)[index % 3]
            suffix = ("wav", "FLAC", "ogg", "mp3")[index % 4]
            waveform = make_chirp(rng, direction, sample_rate)
            if index % 2:
                waveform = np.stack([waveform, -waveform], 1)
            paths.append(write_audio(f"{directory}/{direction}/{index}.{suffix}", waveform, sample_rate))
    return paths


def make_sines(count, length, channel_count=1, seed=0, noise=0.5):
    """Return (count, length, channels) sines of random phase, and their classes: 0 for slow, 1 for fast."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 2
    frequencies = (0.35 + 0.35 * labels + 0.1 * rng.random(count))[:, None, None]
    sines = np.sin(frequencies * np.arange(length)[:, None] + rng.uniform(0, 7, (count, 1, channel_count)))
    return sines + noise * rng.standard_normal(sines.shape), labels


def make_ragged_sines(count, channel_count, seed=0):
    """Like `make_sines`, but a list of series with 30 to 60 steps."""
    sines, labels = make_sines(count, 60, channel_count, seed, 0.2)
    return [series[: 30 + 7 * index % 31] for index, series in enumerate(sines)], labels


def write_columns(path, columns):
    """Write the dict `columns` as a CSV file with a header."""
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    make_parent(path).write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return str(path)
