"""The training run of configs/fashion_mnist.yaml as an optimized PyTorch script.

It keeps the data in one tensor without a DataLoader, and uses the channels-last format and a fused
optimizer. Like minidl, it validates after each epoch and saves the best model.

python benchmarks/pytorch_fashion_mnist.py DIRECTORY OUTPUT_PATH [--epochs N] [--compile]
"""

import argparse
import gzip
import math
from pathlib import Path

import numpy as np
import torch
from torch import nn

BATCH_SIZE = 128
EPOCH_COUNT = 5
LEARNING_RATE = 3e-3
VALIDATION_FRACTION = 0.05
LABEL_SMOOTHING = 0.1


def read_idx_values(path: Path, axis_count: int) -> np.ndarray:
    """Return the flat uint8 values of a gzipped IDX file, whose header has 4 bytes plus 4 per axis."""
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=4 + 4 * axis_count)


def read_training_set(directory: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the images (samples, 1, 28, 28) in the channels-last format, and the labels."""
    pixels = read_idx_values(directory / "train-images-idx3-ubyte.gz", 3)
    labels = read_idx_values(directory / "train-labels-idx1-ubyte.gz", 1)
    images = torch.from_numpy(pixels.astype(np.float32)).view(-1, 28, 28, 1).permute(0, 3, 1, 2)
    return images, torch.from_numpy(labels.astype(np.int64))


def build_block(in_channels: int, out_channels: int) -> list[nn.Module]:
    convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
    return [convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True), nn.MaxPool2d(2)]


def build_network() -> nn.Module:
    head = [nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(inplace=True), nn.Linear(128, 10)]
    network = nn.Sequential(*build_block(1, 32), *build_block(32, 64), *head)
    return network.to(memory_format=torch.channels_last)


@torch.inference_mode()
def compute_accuracy(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> float:
    model.eval()
    predictions = torch.cat([model(batch).argmax(1) for batch in images.split(BATCH_SIZE)])
    return (predictions == labels).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path, help="the directory of Fashion-MNIST's IDX files")
    parser.add_argument("output_path", type=Path, help="the file for the best model's weights")
    parser.add_argument("--epochs", type=int, default=EPOCH_COUNT)
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    options = parser.parse_args()

    torch.manual_seed(0)
    images, labels = read_training_set(options.directory)
    validation_count = round(VALIDATION_FRACTION * len(images))
    validation_indices, training_indices = torch.randperm(len(images)).tensor_split([validation_count])
    standard_deviation, mean = torch.std_mean(images)
    images.sub_(mean).div_(standard_deviation)

    model = build_network()
    full_batch_model = torch.compile(model, dynamic=False) if options.compile else model
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    step_count = options.epochs * math.ceil(len(training_indices) / BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, step_count, cycle_momentum=False)
    best_accuracy = 0.0
    for epoch in range(1, options.epochs + 1):
        model.train()
        for indices in training_indices[torch.randperm(len(training_indices))].split(BATCH_SIZE):
            # The shorter last batch runs eagerly, which avoids a second compilation.
            batch_model = full_batch_model if len(indices) == BATCH_SIZE else model
            logits = batch_model(images[indices])
            loss = nn.functional.cross_entropy(logits, labels[indices], label_smoothing=LABEL_SMOOTHING)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        accuracy = compute_accuracy(model, images[validation_indices], labels[validation_indices])
        print(f"epoch {epoch}: validation accuracy {accuracy:.4f}")
        if accuracy > best_accuracy:
            best_accuracy = accuracy
            torch.save(model.state_dict(), options.output_path)


if __name__ == "__main__":
    main()
