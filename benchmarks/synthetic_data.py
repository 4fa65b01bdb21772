"""Synthetic datasets of each modality.

Each `write_` function writes `sample_count` samples into `directory`, and returns the data arguments of
`minidl init`, with paths relative to `directory`.
"""

import wave
from pathlib import Path

import numpy as np
from numpy.random import Generator
from PIL import Image

CLASS_COUNT = 10
# Samples generated at a time. Child processes inherit this one's peak memory, so it must stay below theirs.
CHUNK_SIZE = 100
SAMPLE_RATE = 16_000


def create_sample_path(directory: Path, sample_index: int, suffix: str) -> Path:
    """Return the path of a sample inside its class directory, which is created if needed."""
    class_directory = directory / f"class{sample_index % CLASS_COUNT}"
    class_directory.mkdir(parents=True, exist_ok=True)
    return class_directory / f"{sample_index}{suffix}"


def generate_smooth_image(size: int, rng: Generator) -> Image.Image:
    """Return 8x8 random RGB pixels, upscaled to `size` x `size`."""
    return Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).resize((size, size))


def write_table(directory: Path, sample_count: int, rng: Generator) -> list[str]:
    """A CSV file with ten numeric columns, a categorical column, a date and a regression target."""
    with open(directory / "table.csv", "w") as file:
        print(*(f"x{index}" for index in range(10)), "town", "day", "y", sep=",", file=file)
        for _ in range(sample_count // CHUNK_SIZE):
            rows = rng.standard_normal((CHUNK_SIZE, 10)).round(4).tolist()
            towns = rng.integers(0, 30, CHUNK_SIZE).tolist()
            dates = (np.datetime64("2020-01-01") + rng.integers(0, 999, CHUNK_SIZE)).astype(str)
            for row, town, date in zip(rows, towns, dates, strict=True):
                file.write(f"{','.join(map(str, row))},town {town},{date},{sum(row):.3f}\n")
    return ["table.csv", "--target", "y"]


def write_arrays(directory: Path, sample_count: int, rng: Generator) -> list[str]:
    """One .npy file of 32x32x3 float32 images, and one of labels."""
    with open(directory / "x.npy", "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (sample_count, 32, 32, 3)}
        np.lib.format.write_array_header_1_0(file, header)
        for _ in range(sample_count // CHUNK_SIZE):
            rng.random((CHUNK_SIZE, 32, 32, 3), np.float32).tofile(file)
    np.save(directory / "y.npy", np.arange(sample_count) % CLASS_COUNT)
    return ["x.npy", "--target", "y.npy"]


def write_images(directory: Path, sample_count: int, rng: Generator) -> list[str]:
    """64x64 JPEG files."""
    for index in range(sample_count):
        generate_smooth_image(64, rng).save(create_sample_path(directory / "images", index, ".jpg"))
    return ["images"]


def write_masks(directory: Path, sample_count: int, rng: Generator) -> list[str]:
    """96x96 PNG files with binary segmentation masks."""
    for name in ("images", "masks"):
        (directory / "segmentation" / name).mkdir(parents=True)
    for index in range(sample_count):
        image = generate_smooth_image(96, rng)
        image.save(directory / f"segmentation/images/{index}.png")
        is_foreground = np.asarray(image)[..., 0] > 150
        Image.fromarray(np.uint8(255) * is_foreground).save(directory / f"segmentation/masks/{index}.png")
    return ["segmentation"]


def write_audio(directory: Path, sample_count: int, rng: Generator) -> list[str]:
    """16-bit mono WAV files of about one second: a sine wave plus noise."""
    for index in range(sample_count):
        frame_count = rng.integers(SAMPLE_RATE * 3 // 4, SAMPLE_RATE)
        waveform = np.sin(np.arange(frame_count) * rng.uniform(0.05, 2)) + rng.random(frame_count)
        with wave.open(str(create_sample_path(directory / "audio", index, ".wav")), "wb") as file:
            file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
            file.writeframes((9000 * waveform).astype("<i2").tobytes())
    return ["audio"]


def write_text(directory: Path, sample_count: int, rng: Generator) -> list[str]:
    """A CSV file of texts with 5 to 20 words, whose frequencies follow Zipf's law."""
    letters = np.array(list("etaoinshrdlucmfw"))
    vocabulary = np.array(["".join(rng.choice(letters, rng.integers(2, 9))) for _ in range(5000)])
    with open(directory / "texts.csv", "w") as file:
        file.write("text,topic\n")
        for index in range(sample_count):
            word_count = rng.integers(5, 21)
            word_indices = (len(vocabulary) ** rng.random(word_count)).astype(int)
            file.write(f"{' '.join(vocabulary[word_indices]).capitalize()}?,topic {index % CLASS_COUNT}\n")
    return ["texts.csv", "--target", "topic"]


def write_series(directory: Path, sample_count: int, rng: Generator) -> list[str]:
    """.npy files of random walks with 100 to 200 time steps and three channels."""
    for index in range(sample_count):
        series = rng.standard_normal((rng.integers(100, 201), 3), np.float32).cumsum(0)
        np.save(create_sample_path(directory / "series", index, ".npy"), series)
    return ["series"]


def write_csv_series(directory: Path, sample_count: int, rng: Generator) -> list[str]:
    """CSV files of random walks with 100 to 200 time steps and three channels."""
    for index in range(sample_count):
        series = rng.standard_normal((rng.integers(100, 201), 3)).cumsum(0).round(4)
        lines = [",".join(map(str, row)) for row in series.tolist()]
        create_sample_path(directory / "series", index, ".csv").write_text("\n".join(["x,y,z", *lines, ""]))
    return ["series"]


def write_boxes(directory: Path, sample_count: int, rng: Generator) -> list[str]:
    """128x128 JPEG files with three squares of two classes, and YOLO labels beside them."""
    image_size = 128
    (directory / "boxes").mkdir()
    (directory / "boxes/classes.txt").write_text("black\nwhite\n")
    for index in range(sample_count):
        image = generate_smooth_image(image_size, rng)
        lines = []
        for class_id, radius, x, y in rng.integers((0, 8, 20, 20), (2, 20, 108, 108), (3, 4)).tolist():
            image.paste((255 * class_id,) * 3, (x - radius, y - radius, x + radius, y + radius))
            fractions = [value / image_size for value in (x, y, 2 * radius, 2 * radius)]
            lines.append(" ".join(map(str, [class_id, *fractions])))
        image.save(directory / f"boxes/{index}.jpg")
        (directory / f"boxes/{index}.txt").write_text("\n".join(lines))
    return ["boxes"]


def write_image_pairs(directory: Path, sample_count: int, rng: Generator) -> list[str]:
    """96x96 PNG files, with and without noise."""
    for name in ("noisy", "clean"):
        (directory / name).mkdir()
    for index in range(sample_count):
        image = generate_smooth_image(96, rng)
        image.save(directory / f"clean/{index}.png")
        noisy_pixels = rng.normal(np.asarray(image), 25).clip(0, 255).astype(np.uint8)
        Image.fromarray(noisy_pixels).save(directory / f"noisy/{index}.png")
    return ["noisy", "--target", "clean"]


def write_forecast(directory: Path, sample_count: int, rng: Generator) -> list[str]:
    """A CSV file of seasonal monthly series with 100 rows each."""
    steps = np.arange(CHUNK_SIZE)
    dates = (np.datetime64("2010-01") + steps).astype("datetime64[D]")
    with open(directory / "sales.csv", "w") as file:
        file.write("shop,month,units\n")
        for index in range(sample_count // CHUNK_SIZE):
            values = 100 + 9 * np.sin(steps * np.pi / 6 + index) + rng.standard_normal(CHUNK_SIZE).cumsum()
            file.writelines(
                f"shop {index},{date},{value:.2f}\n" for date, value in zip(dates, values, strict=True)
            )
    return ["sales.csv", "--target", "units", "--horizon", "12"]


def write_anomaly_table(directory: Path, sample_count: int, rng: Generator) -> list[str]:
    """The table of `write_table`, as normal samples."""
    return [write_table(directory, sample_count, rng)[0], "--task", "anomaly"]
