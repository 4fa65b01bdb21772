"""Small directories of degraded images with their originals."""

from pathlib import Path

import numpy as np
from PIL import Image


def draw_image(rng, height, width):
    """Return smooth random colors, as (height, width, 3) bytes."""
    knots = rng.integers(30, 226, (height // 8 + 2, width // 8 + 2, 3), np.uint8)
    return np.asarray(Image.fromarray(knots).resize((width, height), Image.Resampling.BILINEAR))


def add_noise(rng, pixels):
    return rng.normal(pixels, 25).round().clip(0, 255).astype(np.uint8)


def halve_size(rng, pixels):
    return np.asarray(Image.fromarray(pixels).reduce(2))


def remove_color(rng, pixels):
    return np.asarray(Image.fromarray(pixels).convert("L"))


def write_image_pairs(directory, sizes, degrade=add_noise, seed=0):
    """Write input/N.png and target/N.png under `directory`, for each (height, width) in `sizes`."""
    rng = np.random.default_rng(seed)
    for index, size in enumerate(sizes):
        target = draw_image(rng, *size)
        for role, pixels in (("input", degrade(rng, target)), ("target", target)):
            Path(directory, role).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(Path(directory, role, f"{index}.png"))


def read_images(directory):
    return [np.asarray(Image.open(path)) for path in sorted(Path(directory).iterdir())]
