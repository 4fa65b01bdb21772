"""Evaluate the unedited image-to-image recipe on degraded copies of some photos, beside classical filters.

python benchmarks/recipes/restoration.py DIRECTORY {noise,upscaling,color}

Every fifth image is a test image, at its own size. The others are reduced to three quarters of theirs, and
are the training data. PSNR is computed here, from the PNG files that `predict` writes.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from minidl_commands import run_minidl
from PIL import Image, ImageFilter

NOISE_STD = 25
SCALE = 2
TEST_INTERVAL = 5
TRAINING_ZOOM = 0.75
MIN_ERROR = 1 / 12  # that of rounding to bytes; an exact image would make the mean PSNR infinite

type Filter = Callable[[Image.Image], Image.Image]


def make_upscaler(resampling: Image.Resampling) -> Filter:
    return lambda image: image.resize((SCALE * image.width, SCALE * image.height), resampling)


def make_blur(radius: float) -> Filter:
    return lambda image: image.filter(ImageFilter.GaussianBlur(radius))


BASELINES: dict[str, dict[str, Filter]] = {
    "noise": {
        "unchanged input": lambda image: image,
        "3x3 median": lambda image: image.filter(ImageFilter.MedianFilter(3)),
        **{f"Gaussian blur {radius}": make_blur(radius) for radius in (0.75, 1, 2, 3, 4)},
    },
    "upscaling": {name: make_upscaler(Image.Resampling[name.upper()]) for name in ("bicubic", "Lanczos")},
    "color": {"unchanged input": lambda image: image.convert("RGB")},
}


def degrade_image(image: Image.Image, problem: str, rng: np.random.Generator) -> Image.Image:
    if problem == "upscaling":
        return image.resize((image.width // SCALE, image.height // SCALE), Image.Resampling.BICUBIC)
    if problem == "color":
        return image.convert("L")
    pixels = np.asarray(image)
    return Image.fromarray(rng.normal(pixels, NOISE_STD).round().clip(0, 255).astype(np.uint8))


def write_pairs(source_directory: Path, problem: str, directory: Path) -> None:
    """Write the directories train/input, train/target, test/input and test/target under `directory`."""
    rng = np.random.default_rng(0)
    paths = sorted(path for path in source_directory.rglob("*") if path.suffix.lower() in (".jpg", ".png"))
    for index, path in enumerate(paths):
        target = Image.open(path).convert("RGB")
        split_name = "train" if index % TEST_INTERVAL else "test"
        if split_name == "train":
            target = target.resize([round(side * TRAINING_ZOOM) for side in target.size])
        target = target.crop((0, 0, target.width // SCALE * SCALE, target.height // SCALE * SCALE))
        for role, image in (("input", degrade_image(target, problem, rng)), ("target", target)):
            (directory / split_name / role).mkdir(parents=True, exist_ok=True)
            image.save(directory / split_name / role / f"{index:05}.png", compress_level=1)


def read_images(directory: Path) -> list[Image.Image]:
    return [Image.open(path).copy() for path in sorted(directory.glob("*.png"))]


def print_row(name: str, images: list[Image.Image], targets: list[Image.Image], cpu_seconds: float) -> None:
    """Print the PSNR over all pixels, and the mean of the images' PSNRs."""
    pairs = zip(images, targets, strict=True)
    errors = [np.square(np.asarray(image, float) - np.asarray(target)).mean() for image, target in pairs]
    pooled_error = np.average(errors, weights=[target.width * target.height for target in targets])
    pooled_psnr, *image_psnrs = 10 * np.log10(255**2 / np.maximum([pooled_error, *errors], MIN_ERROR))
    print(f"| {name} | {pooled_psnr:.2f} | {np.mean(image_psnrs):.2f} | {cpu_seconds:.1f} |", flush=True)


def evaluate_problem(directory: Path, problem: str) -> None:
    """Print a row for each baseline and for minidl, on the pairs that `write_pairs` put in `directory`."""
    train, test = directory / "train", directory / "test"
    inputs, targets = read_images(test / "input"), read_images(test / "target")
    print("| method | PSNR | mean PSNR of an image | CPU s to predict |\n|---|---|---|---|")
    for name, apply_filter in BASELINES[problem].items():
        start_seconds = time.process_time()
        images = list(map(apply_filter, inputs))
        print_row(name, images, targets, time.process_time() - start_seconds)
    config, run, output = directory / "net.yaml", directory / "run", directory / "predictions"
    commands = [
        ("init", train / "input", "--target", train / "target", "--out", config),
        ("train", config, "--out", run),
        ("predict", run, test / "input", "--out", output),
        ("eval", run, test / "input", "--target", test / "target", "--json"),
    ]
    init, training, prediction, evaluation = (
        run_minidl(*command, cache_directory=str(directory / "cache")) for command in commands
    )
    print_row("minidl", read_images(output), targets, prediction.cpu_seconds)
    print(f"init and train: {init.cpu_seconds + training.cpu_seconds:.0f} CPU s")
    print(f"minidl eval: PSNR {json.loads(evaluation.stdout)['psnr']:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("problem", choices=BASELINES)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        write_pairs(options.directory, options.problem, Path(directory))
        evaluate_problem(Path(directory), options.problem)


if __name__ == "__main__":
    main()
