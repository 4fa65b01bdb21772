"""Small synthetic data sets, and shortcuts that load them."""

import gzip
import math
import struct

import numpy as np
from PIL import Image, ImageDraw

from minidl.config import load_config
from minidl.layers import TensorSpec
from minidl.layers.data import make_data_layer_options
from minidl.training.data_loading import load_config_data


def load_test_data(
    data_options, input_shape, output_shape, loss="cross_entropy", seed=0, pipeline=None, folds=1
):
    """Return the `Data` of a minimal network with the input "x" and the output "y" of these shapes."""
    data_options = {
        key: str(value) if key in ("path", "masks") else value for key, value in data_options.items()
    }
    layers = [
        {"name": "x", "type": "data", **make_data_layer_options(TensorSpec(input_shape))},
        {"type": "fc", "size": math.prod(output_shape)},
        {"name": "y", "type": "reshape", "shape": list(output_shape)},
    ]
    train_options = {"seed": seed, "folds": folds}
    config = load_config({"layers": layers, "loss": loss, "data": data_options, "train": train_options})
    return load_config_data(config, pipeline)


def save_arrays(directory, **arrays):
    """Write `arrays` to data.npz in `directory`, and return the `data` options that read it."""
    np.savez(directory / "data.npz", **arrays)
    return {"type": "arrays", "path": directory / "data.npz"}


def get_all_samples(split, epoch=None):
    """Return the inputs and the targets of a whole split from `load`."""
    inputs, targets = split.get_batch(np.arange(len(split)), epoch)
    return inputs["x"], targets["y"]


def count_classes(split):
    """Return the number of samples or pixels of each class in a split from `load`."""
    return list(split.pipeline.first_task.summarize_targets(split.iterate_targets("y"), "train").values())


def save_image(path, pixels, **options):
    """Save an array or a Pillow image, and create its directory."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(path, **options)
    return path


def write_class_directories(root, names, count=8, size=(12, 12), seed=0):
    """Write `count` noise images for each class in `names`. Each class has one brighter color channel."""
    rng = np.random.default_rng(seed)
    for label, name in enumerate(names):
        for number in range(count):
            pixels = rng.integers(0, 100, (*size, 3), np.uint8)
            pixels[..., label % 3] += 150
            save_image(root / name / f"{number}.png", pixels)
    return root


def generate_squares(rng, size):
    """Return a noisy gray image with bright squares, and the bool mask of the squares."""
    mask = np.zeros(size, bool)
    for _ in range(1 + size[0] * size[1] // 300):
        top = rng.integers(0, size[0])
        left = rng.integers(0, size[1])
        mask[top : top + 7, left : left + 7] = True
    return (rng.integers(0, 80, size) + 150 * mask).astype(np.uint8), mask


def write_images_with_masks(root, count=12, size=(16, 16), value=255, seed=0):
    """Write images of squares to images/, and masks with the foreground `value` to masks/."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        image, mask = generate_squares(rng, size)
        save_image(root / "images" / f"{number}.png", image)
        save_image(root / "masks" / f"{number}.png", (mask * value).astype(np.uint8))
    return root


def write_shape_images(root, count, side, masks=False, seed=0):
    """Write discs and triangles of random color, size and position: in class directories, or with masks."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        label = number % 2
        x, y = rng.uniform(0.35, 0.65, 2)
        radius = rng.uniform(0.2, 0.33)
        mask = Image.new("L", (side, side))
        circle = (x * side, y * side, radius * side)
        ImageDraw.Draw(mask).regular_polygon(circle, (40, 3)[label], rng.uniform(0, 120), fill=1 + label)
        background = rng.integers(0, 70, 3)
        foreground = rng.integers(120, 220, 3)
        colors = np.stack([background, foreground, foreground])
        image = (colors[np.asarray(mask)] + rng.integers(0, 30, (side, side, 3))).astype(np.uint8)
        save_image(root / ("images" if masks else ("disc", "triangle")[label]) / f"{number}.png", image)
        if masks:
            save_image(root / "masks" / f"{number}.png", mask)
    return root


def generate_scenes(count, side=96, seed=0):
    """Return Pillow images with smooth colors at two scales, as in a photo."""
    rng = np.random.default_rng(seed)
    scenes = []
    for _ in range(count):
        coarse, fine = (rng.integers(0, 256, (size, size, 3), np.uint8) for size in (4, 12))
        layers = [Image.fromarray(pixels).resize((side, side)) for pixels in (coarse, fine)]
        scenes.append(Image.blend(*layers, 0.4))
    return scenes


def encode_idx(array, type_code=0x08):
    return struct.pack(f">HBB{array.ndim}I", 0, type_code, array.ndim, *array.shape) + array.tobytes()


def generate_idx_files(count=30, seed=0):
    """Return the contents of MNIST's four files, by name."""
    rng = np.random.default_rng(seed)
    files = {}
    for prefix in ("train", "t10k"):
        images = rng.integers(0, 256, (count, 4, 5), np.uint8)
        labels = np.arange(count, dtype=np.uint8) % 3
        files[f"{prefix}-images-idx3-ubyte.gz"] = gzip.compress(encode_idx(images))
        files[f"{prefix}-labels-idx1-ubyte.gz"] = gzip.compress(encode_idx(labels))
    return files


def generate_cifar_files():
    """Return the contents of CIFAR-10's files by name, and the (4, 3, 32, 32) planes that each holds."""
    planes = np.random.default_rng(0).integers(0, 256, (4, 3, 32, 32), np.uint8)
    records = b"".join(bytes([number % 2]) + image.tobytes() for number, image in enumerate(planes))
    files = {f"data_batch_{number}.bin": records for number in range(1, 6)}
    return files | {"test_batch.bin": records, "batches.meta.txt": b"cat\ndog\n\n"}, planes


def write_files(directory, files):
    directory.mkdir(exist_ok=True)
    for name, content in files.items():
        (directory / name).write_bytes(content)
    return directory
