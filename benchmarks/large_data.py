"""Profile each command and estimator method on synthetic data: CPU seconds, overhead and peak memory.

python benchmarks/large_data.py [DATASET...] [--jobs JOB...] [--samples N...] [--keep DIRECTORY]

Linux's `perf` samples all threads of a job 500 times per CPU second. Overhead is the fraction of samples
outside the machine code of minidl's kernels and of the decoding libraries: start-up, Python, NumPy with its
BLAS, libc and the operating system. `train` runs one epoch of `init`'s config; the later jobs need its run,
and `import` needs the file of `export`.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import synthetic_data
from harness import print_table_header, print_table_row

SAMPLING_PERIOD_SECONDS = 0.002
# The shared objects whose samples are not overhead.
KERNEL_OR_DECODER = re.compile("minidl/kernels/|PIL/|pillow|duckdb|sndfile|soxr|tokenizers|imagecodecs")
DEFAULT_JOBS = ("init", "train", "eval", "predict", "estimator")
JOBS = (*DEFAULT_JOBS, "check", "report", "export", "int8", "import", "sweep")
# Takes the inputs' file and the target. Prints each method's start and end time on the clock that perf uses.
ESTIMATOR_SCRIPT = """
import sys, time, numpy, pandas, minidl

data_path, target = sys.argv[1:]
if data_path.endswith(".npy"):
    inputs = numpy.load(data_path)
    targets = numpy.load(target)
else:
    inputs = pandas.read_csv(data_path)
    targets = inputs.pop(target)
estimator_class = minidl.Regressor if targets.dtype.kind == "f" else minidl.Classifier
estimator = estimator_class(overrides=["train.epochs=1"], pretrained="none")
for method, arguments in ("fit", (inputs, targets)), ("predict", (inputs,)), ("predict_proba", (inputs,)):
    if hasattr(estimator, method):
        start_time = time.monotonic()
        getattr(estimator, method)(*arguments)
        print(method, start_time, time.monotonic())
"""


class Dataset(NamedTuple):
    write_files: Callable[[Path, int, np.random.Generator], list[str]]
    sample_count: int  # without --samples


DATASETS = {
    "table": Dataset(synthetic_data.write_table, 300_000),
    "arrays": Dataset(synthetic_data.write_arrays, 2000),
    "images": Dataset(synthetic_data.write_images, 2000),
    "masks": Dataset(synthetic_data.write_masks, 200),
    "audio": Dataset(synthetic_data.write_audio, 2000),
    "text": Dataset(synthetic_data.write_text, 10_000),
    # Above 5,000 series, `init` chooses another network, so these two cover both.
    "series": Dataset(synthetic_data.write_series, 2000),
    "csv_series": Dataset(synthetic_data.write_csv_series, 6000),
    "boxes": Dataset(synthetic_data.write_boxes, 200),
    "image_pairs": Dataset(synthetic_data.write_image_pairs, 200),
    "forecast": Dataset(synthetic_data.write_forecast, 10_000),
    "anomaly": Dataset(synthetic_data.write_anomaly_table, 20_000),
}


class PerfSample(NamedTuple):
    timestamp: float  # as time.monotonic
    is_overhead: bool


class Profile(NamedTuple):
    samples: list[PerfSample]
    stdout: str
    peak_mebibytes: float


def profile_python(directory: Path, *arguments: str) -> Profile:
    """Run Python with `arguments` in `directory`, under `perf record`."""
    period_nanoseconds = round(SAMPLING_PERIOD_SECONDS * 1e9)
    perf_command = (
        f"perf record -q -N -e cpu-clock -c {period_nanoseconds} -k CLOCK_MONOTONIC -o perf.data --"
    )
    command = [*perf_command.split(), sys.executable, *arguments]
    environment = os.environ | {"MINIDL_CACHE": str(directory / "cache"), "ORT_DISABLE_TELEMETRY": "1"}
    with subprocess.Popen(
        command, cwd=directory, env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout
        stdout = process.stdout.read()
        _, wait_status, usage = os.wait4(process.pid, 0)
    if wait_status:
        sys.exit(f"python failed with the arguments {arguments}")
    listing = subprocess.check_output(["perf", "script", "-F", "time,ip,dso"], cwd=directory, text=True)
    samples = []
    for line in listing.splitlines():
        timestamp = float(line.partition(":")[0])
        samples.append(PerfSample(timestamp, is_overhead=not KERNEL_OR_DECODER.search(line)))
    return Profile(samples, stdout, usage.ru_maxrss / 1024)


def summarize_samples(samples: list[PerfSample]) -> list[str]:
    """Return the table cells for the CPU seconds and the overhead."""
    overhead = sum(sample.is_overhead for sample in samples) / max(len(samples), 1)
    return [f"{len(samples) * SAMPLING_PERIOD_SECONDS:.1f}", f"{overhead:.0%}"]


def profile_estimator(directory: Path, data_arguments: list[str]) -> list[list[str]]:
    """Return a table row for each estimator method. Estimators take only tables and arrays."""
    if len(data_arguments) != 3 or "--target" not in data_arguments or not Path(data_arguments[0]).suffix:
        return []
    data_path, _, target = data_arguments
    profile = profile_python(directory, "-c", ESTIMATOR_SCRIPT, data_path, target)
    rows = []
    for line in profile.stdout.splitlines():
        method, start_time, end_time = line.split()
        samples = [
            sample for sample in profile.samples if float(start_time) <= sample.timestamp <= float(end_time)
        ]
        rows.append([f".{method}", *summarize_samples(samples), ""])
    return rows


def build_command(job: str, data_arguments: list[str]) -> list[str]:
    """Return the arguments of `minidl` for `job`, on the dataset that `data_arguments` names to `init`."""
    data_path = data_arguments[0]
    eval_arguments = {
        "x.npy": "x.npy data.target=y.npy",
        "noisy": "noisy --target clean",
        "sales.csv": "",  # the backtest, since the table has no steps after those of training
    }
    predict_arguments = {
        "segmentation": "segmentation/images --out predicted",
        "noisy": "noisy --out predicted",
    }
    commands = {
        "init": f"init {' '.join(data_arguments)} --pretrained none --out net.yaml --overwrite",
        "train": "train net.yaml train.epochs=1 --out run --overwrite",
        "eval": f"eval run {eval_arguments.get(data_path, data_path)}",
        "predict": f"predict run {predict_arguments.get(data_path, data_path + ' --out p.csv')} --overwrite",
        "check": "check net.yaml",
        "report": "report run",
        "export": "export run --out model.onnx --overwrite",
        "int8": "export run --int8 --out int8.onnx --overwrite",
        "import": "import model.onnx --out imported.yaml --overwrite",
        "sweep": "sweep net.yaml train.epochs=1 optimizer.lr=loguniform(1e-4,1e-2) --trials 3",
    }
    return commands[job].split()


def profile_job(directory: Path, data_arguments: list[str], job: str) -> list[list[str]]:
    """Return the job's table rows: name, CPU seconds, overhead and peak memory."""
    if job == "estimator":
        return profile_estimator(directory, data_arguments)
    if job == "train":  # an empty cache makes the job include decoding
        shutil.rmtree(directory / "cache", ignore_errors=True)
    profile = profile_python(directory, "-m", "minidl", *build_command(job, data_arguments))
    return [[job, *summarize_samples(profile.samples), f"{profile.peak_mebibytes:.0f}"]]


def prepare_dataset(directory: Path, dataset: Dataset, sample_count: int) -> list[str]:
    """Write `dataset` into `directory` unless an earlier run did, and return its arguments for `init`."""
    arguments_path = directory / "init_arguments.json"
    if not arguments_path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        data_arguments = dataset.write_files(directory, sample_count, np.random.default_rng(0))
        arguments_path.write_text(json.dumps(data_arguments))
    return json.loads(arguments_path.read_text())


def parse_arguments() -> argparse.Namespace:
    chunk_size = synthetic_data.CHUNK_SIZE
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("datasets", nargs="*", choices=DATASETS)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=DEFAULT_JOBS)
    parser.add_argument("--samples", nargs="+", type=int, help=f"sample counts, as multiples of {chunk_size}")
    parser.add_argument("--keep", type=Path, help="a directory that keeps the data and the runs for reuse")
    options = parser.parse_args()
    for sample_count in options.samples or ():
        if sample_count < 1 or sample_count % chunk_size:
            parser.error(f"--samples is {sample_count}; expected a positive multiple of {chunk_size}")
    return options


def main() -> None:
    options = parse_arguments()
    print_table_header("data", "samples", "job", "CPU s", "overhead", "peak MiB")
    for name in options.datasets or DATASETS:
        for sample_count in options.samples or [DATASETS[name].sample_count]:
            with tempfile.TemporaryDirectory() as temporary_directory:
                directory = Path(options.keep or temporary_directory, f"{name}-{sample_count}").absolute()
                data_arguments = prepare_dataset(directory, DATASETS[name], sample_count)
                for job in options.jobs:
                    for row in profile_job(directory, data_arguments, job):
                        print_table_row(name, f"{sample_count:,}", *row)


if __name__ == "__main__":
    main()
