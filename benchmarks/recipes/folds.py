"""Cross-validate the unedited config of `minidl init` on four folds that are made without minidl.

python benchmarks/recipes/folds.py penguins.csv --target species
python benchmarks/recipes/folds.py DIRECTORY [ARGUMENTS OF init]    class directories, or images/ and masks/
"""

import argparse
import random
import statistics
import tempfile
from pathlib import Path

from minidl_commands import RecipeResult, evaluate_recipe

FOLD_COUNT = 4
METRIC_NAMES = ("accuracy", "rmse", "dice", "iou")


def select_test_keys[Key](keys: list[Key], fold_index: int) -> set[Key]:
    """Return the `keys` that the fold holds out, from a fixed shuffle."""
    shuffled_keys = random.Random(0).sample(keys, len(keys))
    return set(shuffled_keys[fold_index::FOLD_COUNT])


def split_table(table_path: Path, fold_index: int, train_path: Path, test_path: Path) -> None:
    """Write the fold's two splits of a CSV file that has a header and one row per line."""
    header, *rows = table_path.read_text(encoding="utf-8").splitlines()
    test_indices = select_test_keys(list(range(len(rows))), fold_index)
    train_rows = [row for index, row in enumerate(rows) if index not in test_indices]
    test_rows = [row for index, row in enumerate(rows) if index in test_indices]
    train_path.write_text("\n".join([header, *train_rows, ""]), encoding="utf-8")
    test_path.write_text("\n".join([header, *test_rows, ""]), encoding="utf-8")


def split_directory(directory: Path, fold_index: int, train_directory: Path, test_directory: Path) -> None:
    """Create the fold's two splits as symbolic links, by file stem, so that a mask stays with its image."""
    paths = sorted(directory.glob("*/*"))
    test_stems = select_test_keys(sorted({path.stem for path in paths}), fold_index)
    for path in paths:
        destination = test_directory if path.stem in test_stems else train_directory
        link = destination / path.relative_to(directory)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)


def evaluate_fold(data_path: Path, fold_index: int, init_arguments: list[str]) -> RecipeResult:
    """Train on the other folds of the absolute `data_path`, and evaluate on this one."""
    split_data = split_directory if data_path.is_dir() else split_table
    with tempfile.TemporaryDirectory() as directory:
        train_path = Path(directory, f"fit{data_path.suffix}")
        test_path = Path(directory, f"held_out{data_path.suffix}")
        split_data(data_path, fold_index, train_path, test_path)
        return evaluate_recipe(train_path, test_path, init_arguments)


def print_results(results: list[RecipeResult]) -> None:
    """Print each metric and the CPU seconds for every result, with their mean."""
    values_by_name = {}
    for name in METRIC_NAMES:
        if name in results[0].metrics:
            values_by_name[name] = [result.metrics[name] for result in results]
    values_by_name["CPU s"] = [result.cpu_seconds for result in results]
    for name, values in values_by_name.items():
        print(name, *(f"{value:.4f}" for value in values), f"mean {statistics.mean(values):.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_path", type=Path)
    options, init_arguments = parser.parse_known_args()
    data_path = options.data_path.resolve()
    print_results([evaluate_fold(data_path, fold_index, init_arguments) for fold_index in range(FOLD_COUNT)])


if __name__ == "__main__":
    main()
