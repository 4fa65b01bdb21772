"""Time minidl.ops, forward plus backward, against the fastest reference implementation and a memory copy.

Each engine runs in its own process, with the same thread count, in float32. A time is the median after one
warm-up call. The copy is NumPy's, on as many threads, and moves as many bytes as the case must.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from harness import FRAMEWORK_VARIABLES, KEEP_FREED_MEMORY_VARIABLES, print_table_header, print_table_row
from ops_engines import ENGINES, TimedCall

# By operation. An engine supports an operation if it has the method `bind_<operation>`.
TARGET_SPEEDUPS = {
    "lrn": 5,
    "im2col": 2,
    "bilinear": 1.2,
    "uniform_histogram": 3,
    "edge_histogram": 2,
    "log_histogram": 4,
}
LAYOUTS = ("nhwc", "nchw")
# (batch size, channels, image size). The large shapes are oneDNN's, from AlexNet, GoogLeNet and Fast R-CNN.
SMALL_LRN_SHAPES = [(2, 15, 8), (8, 31, 13), (128, 64, 16)]
LARGE_LRN_SHAPES = [(256, 96, 55), (256, 256, 27), (96, 64, 57), (96, 192, 57), (50, 96, 112)]
# (batch size, channels, image size, output size)
BILINEAR_SHAPES = [
    (32, 1, 8, 16),
    (8, 64, 24, 48),
    (8, 32, 48, 96),
    (16, 3, 256, 224),
    (8, 64, 128, 64),
    (8, 64, 64, 200),
]
# (batch size, channels, image size, kernel size, stride)
IM2COL_SHAPES = [(4, 16, 8, 3, 1), (32, 16, 32, 3, 1), (8, 64, 56, 3, 1), (8, 3, 224, 7, 2)]
HISTOGRAM_VALUE_COUNTS = [10_000, 10_000_000]
# A call is repeated for MIN_SECONDS and MIN_REPETITIONS, but no new repetition starts after MAX_SECONDS.
MIN_SECONDS = 0.2
MAX_SECONDS = 0.5
MIN_REPETITIONS = 5
FLOAT32_BYTES = 4


class Case(NamedTuple):
    """The engine's `bind_<operation>` receives a random array for each of `shapes`, and then `options`."""

    operation: str
    label: str
    shapes: list[tuple[int, ...]]
    options: tuple[Any, ...]

    def count_bytes_moved(self) -> int:
        """Return the minimum number of bytes that the forward and backward passes read and write."""
        array_bytes = [FLOAT32_BYTES * math.prod(shape) for shape in self.shapes]
        if self.operation == "lrn":  # reads x twice and dy, and writes y and dx
            return 5 * array_bytes[0]
        if self.operation in ("bilinear", "im2col"):
            return 2 * sum(array_bytes)
        return array_bytes[0]  # a histogram only reads


def build_image_shape(layout: str, batch_size: int, channels: int, size: int) -> tuple[int, ...]:
    if layout == "nhwc":
        return batch_size, size, size, channels
    return batch_size, channels, size, size


def format_shape(layout: str, shape: tuple[int, ...]) -> str:
    return f"{layout} {'x'.join(map(str, shape))}"


def generate_lrn_cases(full_batches: bool) -> Iterator[Case]:
    dimensions = list(SMALL_LRN_SHAPES)
    for batch_size, channels, size in LARGE_LRN_SHAPES:
        dimensions.append((batch_size if full_batches else batch_size // 8, channels, size))
    for batch_size, channels, size in dimensions:
        for layout in LAYOUTS:
            shape = build_image_shape(layout, batch_size, channels, size)
            yield Case("lrn", format_shape(layout, shape), [shape, shape], (layout,))


def generate_im2col_cases() -> Iterator[Case]:
    for batch_size, channels, size, kernel_size, stride in IM2COL_SHAPES:
        window_count = (size // stride) ** 2
        patch_size = kernel_size * kernel_size * channels
        column_shapes = {
            "nhwc": (batch_size, window_count, patch_size),
            "nchw": (batch_size, patch_size, window_count),
        }
        for layout in LAYOUTS:
            shape = build_image_shape(layout, batch_size, channels, size)
            label = f"{format_shape(layout, shape)}, {kernel_size}x{kernel_size}/{stride}"
            yield Case("im2col", label, [shape, column_shapes[layout]], (layout, kernel_size, stride))


def generate_bilinear_cases() -> Iterator[Case]:
    for batch_size, channels, size, output_size in BILINEAR_SHAPES:
        for layout in LAYOUTS:
            input_shape = build_image_shape(layout, batch_size, channels, size)
            output_shape = build_image_shape(layout, batch_size, channels, output_size)
            label = f"{format_shape(layout, input_shape)} to {output_size}"
            yield Case("bilinear", label, [input_shape, output_shape], (layout,))


def generate_histogram_cases() -> Iterator[Case]:
    positive_log_edges = 1e-12 * 1.1 ** np.arange(774)  # those of minidl's default bins
    edges_by_operation = {
        "uniform_histogram": np.linspace(-4, 4, 201),
        "edge_histogram": np.sort(np.random.default_rng(1).standard_normal(1548)),
        "log_histogram": np.concatenate([-positive_log_edges[::-1], positive_log_edges]),
    }
    for operation, edges in edges_by_operation.items():
        for value_count in HISTOGRAM_VALUE_COUNTS:
            yield Case(operation, f"{value_count:,} values", [(value_count,)], (edges,))


def select_cases(operations: list[str], full_batches: bool) -> list[Case]:
    all_cases = [
        *generate_lrn_cases(full_batches),
        *generate_im2col_cases(),
        *generate_bilinear_cases(),
        *generate_histogram_cases(),
    ]
    return [case for case in all_cases if case.operation in operations]


def time_call(call: TimedCall) -> float:
    """Return the median seconds of `call`, after one warm-up call."""
    call()
    durations: list[float] = []
    first_start_time = time.perf_counter()
    while True:
        start_time = time.perf_counter()
        time_limit = MAX_SECONDS if len(durations) < MIN_REPETITIONS else MIN_SECONDS
        if start_time - first_start_time >= time_limit:
            return statistics.median(durations)
        call()
        durations.append(time.perf_counter() - start_time)


def time_copy(case: Case, thread_count: int) -> float:
    """Return the seconds of a copy that moves the case's bytes: the faster of threaded and serial."""
    value_count = case.count_bytes_moved() // (2 * FLOAT32_BYTES)  # each is read and written
    source = np.ones((thread_count, value_count // thread_count), np.float32)
    destination = np.empty_like(source)
    with ThreadPoolExecutor(thread_count) as pool:
        threaded_seconds = time_call(lambda: list(pool.map(np.copyto, destination, source)))
    return min(threaded_seconds, time_call(lambda: np.copyto(destination, source)))


def time_cases(engine_name: str, cases: list[Case], thread_count: int) -> list[float | None]:
    """Return the seconds of each case in this process, or None where the engine lacks the operation."""
    engine = ENGINES[engine_name](thread_count)
    # A prime length, so that repeating the values never aligns with an array's axes.
    random_values = np.random.default_rng(0).standard_normal(1_000_003, np.float32)
    durations: list[float | None] = []
    for case in cases:
        bind_operation = getattr(engine, f"bind_{case.operation}", None)
        if bind_operation is None:
            durations.append(None)
        else:
            arrays = [np.resize(random_values, shape) for shape in case.shapes]
            durations.append(time_call(bind_operation(*arrays, *case.options)))
    return durations


def time_cases_in_subprocess(engine_name: str, python: str) -> list[float | None]:
    """Return `time_cases` from a new process of this script, run by the interpreter `python`."""
    print(f"timing {engine_name}", file=sys.stderr)
    command = [python, __file__, *sys.argv[1:], "--worker", engine_name]
    environment = os.environ | FRAMEWORK_VARIABLES | KEEP_FREED_MEMORY_VARIABLES
    return json.loads(subprocess.check_output(command, env=environment))


def print_case(case: Case, seconds_by_engine: dict[str, float | None], thread_count: int) -> None:
    """Print the case's table row, unless no reference implementation supports it."""
    reference_times = {name: seconds for name, seconds in seconds_by_engine.items() if seconds is not None}
    minidl_seconds = reference_times.pop("minidl")
    if not reference_times:
        return
    reference_name = min(reference_times, key=reference_times.__getitem__)
    reference_seconds = reference_times[reference_name]
    print_table_row(
        case.operation,
        case.label,
        f"{minidl_seconds * 1e3:.3g}",
        f"{reference_name} {reference_seconds * 1e3:.3g}",
        f"{reference_seconds / minidl_seconds:.1f}x",
        f"{TARGET_SPEEDUPS[case.operation]}x",
        f"{minidl_seconds / time_copy(case, thread_count):.1f}",
    )


def parse_arguments() -> argparse.Namespace:
    reference_names = [name for name in ENGINES if name != "minidl"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", nargs="+", choices=TARGET_SPEEDUPS, default=list(TARGET_SPEEDUPS))
    parser.add_argument("--references", nargs="+", choices=reference_names, default=reference_names)
    parser.add_argument("--tensorflow-python", default=sys.executable, help="an interpreter with TensorFlow")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--full", action="store_true", help="use oneDNN's LRN batch sizes, not an eighth")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    cases = select_cases(options.operations, options.full)
    if options.worker:
        print(json.dumps(time_cases(options.worker, cases, options.threads)))
        return

    durations = {}
    for engine_name in ["minidl", *options.references]:
        python = options.tensorflow_python if engine_name == "TensorFlow" else sys.executable
        durations[engine_name] = time_cases_in_subprocess(engine_name, python)
    print_table_header(
        "operation", "case", "minidl, ms", "fastest reference, ms", "speedup", "target", "time / copy time"
    )
    for case_index, case in enumerate(cases):
        seconds_by_engine = {name: seconds[case_index] for name, seconds in durations.items()}
        print_case(case, seconds_by_engine, options.threads)


if __name__ == "__main__":
    main()
