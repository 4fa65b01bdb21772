"""Compare the default recipe with `--pretrained none` on masks of thin lines, derived from public data.

python benchmarks/recipes/thin_masks.py outlines NUCLEI    images/ and masks/, with nuclei as 128 and above
python benchmarks/recipes/thin_masks.py poles CAMVID       train/ and test/, each with images/ and masks/
"""

import argparse
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from minidl_commands import evaluate_recipe
from PIL import Image, ImageFilter

MOSAIC_COUNTS = {"train": 9, "test": 16}
SCENE_COUNTS = {"train": 6, "test": 10}
MOSAIC_CELL_SIZE = (192, 192)  # an image is a mosaic of 2x2 cells
CAMVID_POLE_ID = 2

type Pairs = Iterator[tuple[np.ndarray, np.ndarray]]
"""Images with their boolean masks."""


def list_pairs(directory: Path) -> list[tuple[Path, Path]]:
    """Return the images of `directory` with their masks, from a fixed shuffle."""
    pairs = list(zip(sorted(directory.glob("images/*")), sorted(directory.glob("masks/*")), strict=True))
    return random.Random(0).sample(pairs, len(pairs))


def read_mosaic(paths: tuple[Path, ...]) -> np.ndarray:
    """Return the four images `paths` as one gray mosaic."""
    cells = [np.asarray(Image.open(path).convert("L").resize(MOSAIC_CELL_SIZE)) for path in paths]
    return np.block([cells[:2], cells[2:]])


def generate_outlines(directory: Path, split_name: str) -> Pairs:
    """Yield mosaics of nuclei, with the pixels on both sides of each nucleus's boundary as the mask."""
    pairs = list_pairs(directory)[split_name == "test" :: 2]
    for start in range(0, 4 * MOSAIC_COUNTS[split_name], 4):
        image, soft_mask = map(read_mosaic, zip(*pairs[start : start + 4], strict=True))
        mask = Image.fromarray(np.uint8(soft_mask >= 128))
        yield image, np.not_equal(mask.filter(ImageFilter.MaxFilter()), mask.filter(ImageFilter.MinFilter()))


def generate_poles(directory: Path, split_name: str) -> Pairs:
    """Yield CamVid's street scenes, with their poles as the mask."""
    for image_path, mask_path in list_pairs(directory / split_name)[: SCENE_COUNTS[split_name]]:
        yield np.asarray(Image.open(image_path)), np.asarray(Image.open(mask_path)) == CAMVID_POLE_ID


def write_pairs(pairs: Pairs, directory: Path) -> None:
    for index, (image, mask) in enumerate(pairs):
        for role, pixels in (("images", image), ("masks", np.uint8(mask) * 255)):
            (directory / role).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(directory / role / f"{index}.png")


def main() -> None:
    generators = {"outlines": generate_outlines, "poles": generate_poles}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("structure", choices=generators)
    parser.add_argument("directory", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        paths = {"train": Path(directory, "fit"), "test": Path(directory, "held_out")}
        for split_name, path in paths.items():
            write_pairs(generators[options.structure](options.directory, split_name), path)
        for init_arguments in ([], ["--pretrained", "none"]):
            result = evaluate_recipe(paths["train"], paths["test"], init_arguments)
            label = " ".join(init_arguments) or "default"
            print(f"{label}: Dice {result.metrics['dice']:.4f}, {result.cpu_seconds:.0f} CPU s", flush=True)


if __name__ == "__main__":
    main()
