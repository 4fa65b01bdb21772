"""Measure the wall time of whole commands, including interpreter start-up.

python benchmarks/commands.py              `minidl train digits`, to the end of its first step
python benchmarks/commands.py DIRECTORY    also a whole run on Fashion-MNIST's IDX files, against PyTorch
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import BENCHMARK_DIRECTORY, build_environment, read_processor_name

LAUNCH_COUNT = 9
# The command-line program, patched to exit after its first weight update.
FIRST_STEP_SCRIPT = """
import os
from minidl.cli import main
from minidl.training.model import Model

original_update = Model.update_weights

def update_and_exit(*arguments):
    original_update(*arguments)
    os._exit(0)

Model.update_weights = update_and_exit
main()
raise SystemExit("the command ended without a training step")
"""


def time_python(engine_name: str, *arguments: str | Path, show_output: bool = False) -> float:
    """Return the seconds that Python takes with `arguments`, followed by a temporary output path."""
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, *arguments, Path(directory, "out")]
        stdout = None if show_output else subprocess.DEVNULL
        start_time = time.perf_counter()
        subprocess.run(command, check=True, env=build_environment(engine_name), stdout=stdout)
        return time.perf_counter() - start_time


def compare_fashion_mnist(data_directory: Path, epoch_count: int, compiled: bool) -> None:
    """Train with minidl and with the PyTorch script, and print both times."""
    overrides = [f"data.path={data_directory}", f"train.epochs={epoch_count}"]
    minidl_arguments = ["-m", "minidl", "train", "fashion_mnist", *overrides, "--out"]
    minidl_seconds = time_python("minidl", *minidl_arguments, show_output=True)
    pytorch_arguments = [BENCHMARK_DIRECTORY / "pytorch_fashion_mnist.py", "--epochs", str(epoch_count)]
    if compiled:
        pytorch_arguments.append("--compile")
    pytorch_seconds = time_python("pytorch", *pytorch_arguments, data_directory, show_output=True)
    print(
        f"Fashion-MNIST: minidl {minidl_seconds:.1f} s, PyTorch {pytorch_seconds:.1f} s, "
        f"speedup {pytorch_seconds / minidl_seconds:.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", nargs="?", type=Path, help="the directory of Fashion-MNIST's IDX files")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--compile", action="store_true", help="use torch.compile in the PyTorch script")
    options = parser.parse_args()

    arguments = ["-c", FIRST_STEP_SCRIPT, "train", "digits", "--out"]
    durations = [time_python("minidl", *arguments) for _ in range(LAUNCH_COUNT)]
    print(read_processor_name())
    print(f"launch to the end of the first step: {statistics.median(durations):.2f} s", flush=True)
    if options.directory:
        compare_fashion_mnist(options.directory, options.epochs, options.compile)


if __name__ == "__main__":
    main()
