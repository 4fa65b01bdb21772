"""What the timing scripts share: engines in separate processes, timed in turn on the same cores (Linux)."""

import argparse
import json
import math
import os
import platform
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent


class Engine(NamedTuple):
    """A module of `engines/`, and the extra arguments of its step function."""

    module_name: str
    arguments: dict[str, Any]


ENGINES = {
    "minidl": Engine("minidl_engine", {}),
    "one-thread": Engine("minidl_engine", {"thread_count": 1}),
    "pytorch": Engine("pytorch_engine", {}),
    "torch.compile": Engine("pytorch_engine", {"compiled": True}),
    "tensorflow": Engine("tensorflow_engine", {}),
    "xla": Engine("tensorflow_engine", {"compiled": True}),
    "jax": Engine("jax_engine", {}),
    "onnxruntime": Engine("onnxruntime_engine", {}),
    "openvino": Engine("openvino_engine", {}),
}
FRAMEWORK_VARIABLES = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_ENABLE_ONEDNN_OPTS": "1",
    "JAX_PLATFORMS": "cpu",
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# Without these, glibc returns every large block to the system, and page faults can double a step's time.
KEEP_FREED_MEMORY_VARIABLES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}
AVX2_VARIABLES = {
    "MINIDL_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    # With its default cache, torch.compile would reuse code that it generated for AVX-512.
    "TORCHINDUCTOR_CACHE_DIR": str(BENCHMARK_DIRECTORY.parent / "build/inductor-avx2"),
}
# The pause before each engine's turn, in which the previous engine's threads stop spinning.
COOLDOWN_SECONDS = 0.15
# A reference implementation that is this many times slower than the fastest one skips the later rounds.
MAX_SLOWDOWN = 2.0


def build_environment(engine_name: str, avx2: bool = False, keep_freed_memory: bool = True) -> dict[str, str]:
    """Return the environment variables for a process that runs `engine_name`."""
    # Every engine runs with its BLAS defaults, whatever the calling shell has set.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    environment |= FRAMEWORK_VARIABLES
    if keep_freed_memory and ENGINES[engine_name].module_name != "minidl_engine":
        environment |= KEEP_FREED_MEMORY_VARIABLES
    if avx2:
        environment |= AVX2_VARIABLES
    return environment


class Worker:
    """A process of `engines/worker.py`, pinned to the first `options.threads` cores.

    `options` holds the arguments of `add_timing_options`, and `python` is the interpreter to run.
    """

    def __init__(
        self,
        engine_name: str,
        module_name: str,
        options: argparse.Namespace,
        python: str = sys.executable,
        keep_freed_memory: bool = True,
    ) -> None:
        self.engine_name = engine_name
        self.options = options
        cores = sorted(os.sched_getaffinity(0))[: options.threads]
        self.process = subprocess.Popen(
            [python, "-m", "engines.worker", module_name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=BENCHMARK_DIRECTORY,
            env=build_environment(engine_name, options.avx2, keep_freed_memory),
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )

    def call_method(self, method: str, **arguments: object) -> Any:
        """Call a method of the process's `EngineServer`, and return its result."""
        assert self.process.stdin and self.process.stdout
        print(json.dumps({"method": method, **arguments}), file=self.process.stdin, flush=True)
        response = self.process.stdout.readline()
        if not response:
            sys.exit(f"the process of the engine {self.engine_name!r} exited; check that it is installed")
        return json.loads(response)

    def time_steps(self) -> list[float]:
        """Return the milliseconds of each step of one turn."""
        clock_name = "process_time" if self.options.cpu_time else "perf_counter"
        return self.call_method("time_steps", seconds=self.options.seconds, clock_name=clock_name)

    def close(self) -> None:
        self.process.communicate()


def measure_step_times(workers: list[Worker], round_count: int) -> dict[str, float]:
    """Return the median milliseconds of each worker's loaded step, by engine name."""
    durations: dict[str, list[float]] = {worker.engine_name: [] for worker in workers}
    for _ in range(round_count):
        for worker in workers:
            time.sleep(COOLDOWN_SECONDS)
            durations[worker.engine_name] += worker.time_steps()
        medians = {name: statistics.median(values) for name, values in durations.items()}
        time_limit = MAX_SLOWDOWN * get_best_reference(medians)
        workers = [
            worker
            for worker in workers
            if worker.engine_name == "minidl" or medians[worker.engine_name] < time_limit
        ]
    return medians


def get_best_reference(measurements: dict[str, float]) -> float:
    """Return the lowest measurement of any engine but minidl, or NaN if there is none."""
    return min((value for name, value in measurements.items() if name != "minidl"), default=math.nan)


def compute_speedup(measurements: dict[str, float]) -> float:
    """Return the best reference measurement divided by minidl's, or NaN if either is missing."""
    return get_best_reference(measurements) / measurements.get("minidl", math.nan)


def format_measurements(measurements: dict[str, float]) -> list[str]:
    """Return each value with at least three significant digits."""
    return [f"{value:.0f}" if value >= 100 else f"{value:#.3g}" for value in measurements.values()]


def print_table_row(*cells: object) -> None:
    """Print one row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_table_header(*titles: str) -> None:
    """Print the header of a Markdown table whose columns after the first are right-aligned."""
    print_table_row(*titles)
    print("|---|" + "--:|" * (len(titles) - 1))


def read_processor_name() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def add_timing_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads", type=int, default=len(os.sched_getaffinity(0)), help="default: all cores"
    )
    parser.add_argument("--avx2", action="store_true", help="limit every engine but ONNX Runtime to AVX2")
    parser.add_argument("--rounds", type=int, default=4, help="the number of turns of each engine")
    parser.add_argument("--seconds", type=float, default=0.4, help="the duration of a turn")
    parser.add_argument(
        "--cpu-time", action="store_true", help="measure CPU time, for --threads 1 on a busy machine"
    )
