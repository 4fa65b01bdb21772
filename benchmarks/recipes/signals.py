"""Evaluate the unedited time series recipe, against aeon's MiniRocket if aeon is installed.

python benchmarks/recipes/signals.py DIRECTORY [NAME...]    for example aeon's datasets/data

Each dataset is NAME_TRAIN.ts and NAME_TEST.ts at any depth, in the format of the UCR and UEA archives.
"""

import argparse
import importlib.util
import tempfile
import time
from pathlib import Path

import numpy as np
from minidl_commands import evaluate_recipe

DEFAULT_DATASETS = [
    "GunPoint",
    "ArrowHead",
    "ItalyPowerDemand",
    "BasicMotions",
    "JapaneseVowels_eq",
    "PickupGestureWiimoteZ_eq",
]


def read_ts_file(path: Path) -> tuple[list[np.ndarray], np.ndarray]:
    """Return each sample's series (channels, length), and the labels."""
    series = []
    labels = []
    for line in path.read_text().lower().partition("@data")[2].split():
        *channels, label = line.split(":")
        series.append(np.array([channel.split(",") for channel in channels], np.float32))
        labels.append(label)
    return series, np.array(labels)


def stack_series(series: list[np.ndarray], length: int) -> np.ndarray:
    """Return (samples, channels, length), padded at the end with NaN."""
    stacked = np.full((len(series), len(series[0]), length), np.nan, np.float32)
    for index, values in enumerate(series):
        stacked[index, :, : values.shape[1]] = values
    return stacked


def read_dataset(directory: Path, name: str) -> dict[str, np.ndarray]:
    """Return x_train, y_train, x_test and y_test."""
    train_series, train_labels = read_ts_file(next(directory.rglob(f"{name}_TRAIN.ts")))
    test_series, test_labels = read_ts_file(next(directory.rglob(f"{name}_TEST.ts")))
    max_length = max(values.shape[1] for values in train_series + test_series)
    return {
        "x_train": stack_series(train_series, max_length),
        "y_train": train_labels,
        "x_test": stack_series(test_series, max_length),
        "y_test": test_labels,
    }


def evaluate_minidl(dataset: dict[str, np.ndarray]) -> tuple[float, float]:
    """Return the test accuracy, and the CPU seconds of `init` and `train`."""
    with tempfile.TemporaryDirectory() as directory:
        data_path = Path(directory, "dataset.npz")
        np.savez(data_path, **dataset)
        result = evaluate_recipe(data_path)
    return result.metrics["accuracy"], result.cpu_seconds


def evaluate_minirocket(dataset: dict[str, np.ndarray]) -> tuple[float, float]:
    """Return the test accuracy, and the CPU seconds of fitting and scoring. Padding becomes zeros."""
    from aeon.classification.convolution_based import MiniRocketClassifier

    train_inputs = np.nan_to_num(dataset["x_train"])
    test_inputs = np.nan_to_num(dataset["x_test"])
    for _ in range(2):  # Numba compiles during the first run
        start_seconds = time.process_time()
        classifier = MiniRocketClassifier(random_state=0).fit(train_inputs, dataset["y_train"])
        accuracy = classifier.score(test_inputs, dataset["y_test"])
    return accuracy, time.process_time() - start_seconds


def print_row(title: str, engine_names: list[str], results: np.ndarray) -> None:
    """Print `results`, which hold (accuracy, CPU seconds) for each engine."""
    cells = [
        f"{name} {accuracy:7.1%} {seconds:5.1f} CPU s  "
        for name, (accuracy, seconds) in zip(engine_names, results, strict=True)
    ]
    print(f"{title:26}", *cells, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*", default=DEFAULT_DATASETS)
    options = parser.parse_args()
    engines = {"minidl": evaluate_minidl}
    if importlib.util.find_spec("aeon"):
        engines["MiniRocket"] = evaluate_minirocket
    rows = []
    for name in options.names:
        dataset = read_dataset(options.directory, name)
        rows.append(np.array([evaluate_engine(dataset) for evaluate_engine in engines.values()]))
        print_row(name, list(engines), rows[-1])
    print_row("mean", list(engines), np.mean(rows, 0))


if __name__ == "__main__":
    main()
