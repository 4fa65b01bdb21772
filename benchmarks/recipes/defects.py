"""Synthetic defects for the anomaly benchmark: scratches, stains and pasted patches."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

DEFECTS = ("scratch", "stain", "patch")


def plant_defect(image: Image.Image, defect: str, rng: np.random.Generator) -> Image.Image:
    """Return an RGB copy of `image` with one `defect`, which covers about 1% of it."""
    image = image.convert("RGB")
    side = min(image.size)
    center = rng.uniform(0.2, 0.8, 2) * image.size
    mask = Image.new("L", image.size)
    draw = ImageDraw.Draw(mask)
    overlay = Image.new("RGB", image.size, tuple(rng.integers(256, size=3).tolist()))
    if defect == "scratch":
        angle = rng.uniform(0, np.pi)
        offset = rng.uniform(0.1, 0.2) * side * np.array([np.cos(angle), np.sin(angle)])
        draw.line([*(center - offset), *(center + offset)], 255, max(1, side // 80))
        overlay = Image.new("RGB", image.size, "black" if np.mean(image) > 127 else "white")
    else:
        radii = rng.uniform(0.04, 0.08, 2) * side
        box = [*(center - radii), *(center + radii)]
        if defect == "stain":
            draw.ellipse(box, 200)
            mask = mask.filter(ImageFilter.GaussianBlur(side / 200))
        else:  # the image's own content, from elsewhere and with its colors inverted
            draw.rectangle(box, 255)
            overlay = Image.fromarray(255 - np.asarray(image)[::-1, ::-1])
    return Image.composite(overlay, image, mask)


def draw_fabric(rng: np.random.Generator, side: int = 256) -> Image.Image:
    """Return a woven texture with a random phase, slant, brightness and noise."""
    rows, columns = np.mgrid[:side, :side] + rng.uniform(0, 100, (2, 1, 1))
    slant = rng.normal(0, 0.05)
    weave = np.sin((rows + slant * columns) / 2) * np.sin((columns - slant * rows) / 2)
    gray = rng.normal(140, 8) + 40 * weave + rng.normal(0, 10, weave.shape)
    return Image.fromarray((gray[..., None] * [1.0, 0.9, 0.7]).clip(0, 255).astype(np.uint8))
