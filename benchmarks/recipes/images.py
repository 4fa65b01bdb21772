"""Evaluate the unedited recipes for image classification and segmentation.

python benchmarks/recipes/images.py DIRECTORY [--pytorch] [ARGUMENTS OF init]

A directory with a test/ split is evaluated on that split. Any other is cross-validated as by folds.py.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from folds import FOLD_COUNT, evaluate_fold, print_results, split_directory
from minidl_commands import evaluate_recipe
from PIL import Image

from minidl.autoconfig.images import DEFAULT_BACKBONE

PYTORCH_IMAGE_SIZE = (224, 224)
PYTORCH_BATCH_SIZE = 8


def print_pytorch_time(training_directory: Path) -> None:
    """Print the CPU seconds of feature extraction in PyTorch, excluding model loading and image decoding."""
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained(DEFAULT_BACKBONE).eval()
    paths = training_directory.glob("*/*")
    images = np.stack([Image.open(path).convert("RGB").resize(PYTORCH_IMAGE_SIZE) for path in paths])
    start_seconds = time.process_time()
    with torch.inference_mode():
        for batch in torch.from_numpy(images).permute(0, 3, 1, 2).split(PYTORCH_BATCH_SIZE):
            model(batch / 64 - 2)  # approximately standardized
    print(f"PyTorch's features of {len(images):,} images: {time.process_time() - start_seconds:.1f} CPU s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--pytorch", action="store_true", help="also time the backbone in PyTorch")
    parser.add_argument("--folds", type=int, default=FOLD_COUNT, help="how many of the four folds to run")
    options, init_arguments = parser.parse_known_args()
    directory = options.directory.resolve()
    has_test_split = (directory / "test").is_dir()
    if has_test_split:
        results = [evaluate_recipe(directory, init_arguments=init_arguments)]
    else:
        results = [
            evaluate_fold(directory, fold_index, init_arguments) for fold_index in range(options.folds)
        ]
    for result in results:
        for line in result.training_output.splitlines():
            if "best model" in line:
                print(line)
    print_results(results)
    if "dice" in results[0].metrics:
        print("IoU by class:", {row["name"]: round(row["iou"], 3) for row in results[0].metrics["classes"]})
    if options.pytorch and has_test_split:
        print_pytorch_time(directory / "train")
    elif options.pytorch:
        with tempfile.TemporaryDirectory() as fold_directory:
            split_directory(directory, 0, Path(fold_directory, "train"), Path(fold_directory, "test"))
            print_pytorch_time(Path(fold_directory, "train"))


if __name__ == "__main__":
    main()
