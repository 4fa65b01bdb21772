"""Time training or inference steps in minidl and in the reference implementations (Linux).

python benchmarks/steps.py                                  the seven workloads
python benchmarks/steps.py benchmarks/varied                a directory of configs, or single configs
python benchmarks/steps.py benchmarks/sequences --peak      with minidl's fraction of peak GEMM throughput
python benchmarks/steps.py --avx2 --engines minidl pytorch
python benchmarks/steps.py --engines minidl one-thread      the speedup from multithreading
python benchmarks/steps.py --inference --batch 1
python benchmarks/steps.py --memory
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from engines.description import Options
from harness import (
    BENCHMARK_DIRECTORY,
    ENGINES,
    Worker,
    add_timing_options,
    compute_speedup,
    format_measurements,
    measure_step_times,
    print_table_header,
    print_table_row,
    read_processor_name,
)

import minidl
from minidl.config import load_config

# The relative difference that rounding may cause in the first loss.
LOSS_TOLERANCE = 2e-5
# The same for the loss's change in the first update. Deep batch norm stacks amplify rounding to 1% of it.
UPDATE_TOLERANCE = 0.05


class Workload(NamedTuple):
    name: str
    config: Options
    weights_path: str  # a .npz file of the initial weights
    batch_size: int


def list_config_paths(paths: list[Path]) -> list[Path]:
    """Return `paths` with each directory replaced by its YAML files."""
    config_paths = []
    for path in paths:
        if path.is_dir():
            config_paths += sorted(path.glob("*.yaml"))
        else:
            config_paths.append(path)
    return config_paths


def generate_workloads(options: argparse.Namespace) -> Iterator[Workload]:
    """Yield each config's workload. Its weights file exists until the next one is requested."""
    for path in list_config_paths(options.configs):
        full_config = load_config(path)
        config = {"layers": full_config.layers, "loss": full_config.loss, "optimizer": full_config.optimizer}
        if full_config.outputs:  # the last layer's has targets, and the others are auxiliary losses
            config["outputs"] = full_config.to_dict()["outputs"]
            config["loss"] = full_config.outputs[full_config.layers[-1]["name"]].loss
        with tempfile.NamedTemporaryFile(suffix=".npz") as weights_file:
            np.savez(weights_file.name, allow_pickle=False, **minidl.build(config).state_dict())
            batch_size = options.batch or full_config.train.batch_size
            yield Workload(path.stem, config, weights_file.name, batch_size)


def start_worker(engine_name: str, options: argparse.Namespace) -> Worker:
    module_name = ENGINES[engine_name].module_name
    interpreters = {"tensorflow_engine": options.tensorflow_python, "jax_engine": options.jax_python}
    python = interpreters.get(module_name, sys.executable)
    return Worker(engine_name, module_name, options, python, keep_freed_memory=not options.memory)


def load_workload(worker: Worker, workload: Workload) -> list[float]:
    """Load the workload's step into `worker`, and return the results of its first two runs."""
    arguments = {
        "step_name": "inference" if worker.options.inference else "training",
        "config": workload.config,
        "weights_path": workload.weights_path,
        "batch_size": workload.batch_size,
        "thread_count": worker.options.threads,
    }
    arguments |= ENGINES[worker.engine_name].arguments
    return worker.call_method("load_step", **arguments)


def disable_dropout(config: Options) -> Options:
    """Return a copy of `config` without dropout or noise, for which the engines draw different numbers."""
    layers = []
    for layer in config["layers"]:
        if layer["type"] in ("dropout", "drop_path"):
            layers.append(layer | {"rate": 0.0})
        elif layer["type"] == "gaussian_sample":
            layers.append(layer | {"type": "expression", "formula": "x1 + exp(0.5 * x2)"})
        else:
            layers.append({key: value for key, value in layer.items() if key != "dropout"})
    return config | {"layers": layers}


def load_and_verify_workload(workers: list[Worker], workload: Workload) -> None:
    """Load `workload` into every worker. Exit unless their first two results agree."""
    deterministic_workload = workload._replace(config=disable_dropout(workload.config))
    results = {worker.engine_name: load_workload(worker, deterministic_workload) for worker in workers}
    first_result, second_result = results[workers[0].engine_name]
    first_tolerance = LOSS_TOLERANCE * max(1, abs(first_result))
    second_tolerance = first_tolerance + UPDATE_TOLERANCE * abs(second_result - first_result)
    differences = np.abs(np.array(list(results.values())) - [first_result, second_result])
    if not (differences <= [first_tolerance, second_tolerance]).all():
        sys.exit(f"the engines disagree on {workload.name}; their first two results are {results}")
    if deterministic_workload != workload:
        for worker in workers:
            load_workload(worker, workload)


def measure_peak_memory(engine_name: str, workload: Workload, options: argparse.Namespace) -> float:
    """Return the peak resident MiB of a new process that runs a few steps."""
    worker = start_worker(engine_name, options)
    load_workload(worker, workload)
    worker.time_steps()
    peak_memory = worker.call_method("read_peak_memory")
    worker.close()
    return peak_memory


def run_benchmark(options: argparse.Namespace) -> dict[str, dict[str, float]]:
    """Print a table row for each workload, and return the measurements by workload and engine."""
    titles = ["network", "batch", *options.engines, "best reference / minidl"]
    if options.peak:
        titles.append("fraction of peak")
    print_table_header(*titles)
    workers = [] if options.memory else [start_worker(name, options) for name in options.engines]
    results = {}
    for workload in generate_workloads(options):
        if options.memory:
            measurements = {name: measure_peak_memory(name, workload, options) for name in options.engines}
        else:
            load_and_verify_workload(workers, workload)
            measurements = measure_step_times(workers, options.rounds)
        results[workload.name] = measurements
        cells = [*format_measurements(measurements), f"{compute_speedup(measurements):.2f}"]
        if options.peak:
            gemm_milliseconds = workers[0].call_method(
                "estimate_gemm_milliseconds",
                config=workload.config,
                batch_size=workload.batch_size,
                thread_count=options.threads,
            )
            cells.append(f"{gemm_milliseconds / measurements['minidl']:.0%}")
        print_table_row(workload.name, workload.batch_size, *cells)
    for worker in workers:
        worker.close()
    return results


def get_default_engines(options: argparse.Namespace) -> list[str]:
    if options.inference:
        return ["minidl", "onnxruntime"]
    if options.memory:
        return ["minidl", "pytorch"]
    return ["minidl", "pytorch", "torch.compile", "tensorflow", "xla", "jax"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("configs", nargs="*", type=Path, default=[BENCHMARK_DIRECTORY / "workloads"])
    parser.add_argument("--engines", nargs="+", choices=ENGINES, help="default: all that support the mode")
    parser.add_argument("--tensorflow-python", default=sys.executable, help="an interpreter with TensorFlow")
    parser.add_argument("--jax-python", default=sys.executable, help="an interpreter with JAX")
    add_timing_options(parser)
    parser.add_argument("--batch", type=int, help="the batch size; default: each config's train.batch_size")
    parser.add_argument("--inference", action="store_true", help="time the forward pass against ONNX Runtime")
    parser.add_argument("--memory", action="store_true", help="measure peak memory against PyTorch")
    parser.add_argument("--peak", action="store_true", help="add minidl's fraction of peak GEMM throughput")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args()
    if not options.engines:
        options.engines = get_default_engines(options)
    if options.peak and (options.memory or options.inference or options.engines[0] != "minidl"):
        parser.error("--peak excludes --memory and --inference, and needs minidl as the first of --engines")
    return options


def main() -> None:
    options = parse_arguments()
    unit = "peak MiB" if options.memory else "ms per step"
    processor_name = read_processor_name()
    print(f"{unit}; {processor_name}; threads: {options.threads}\n")
    results = run_benchmark(options)
    if "minidl" in options.engines and len(options.engines) > 1:
        speedups = [compute_speedup(measurements) for measurements in results.values()]
        print(f"\ngeometric mean {statistics.geometric_mean(speedups):.2f}, minimum {min(speedups):.2f}")
    if options.json:
        report = {"unit": unit, "processor": processor_name, "threads": options.threads, "networks": results}
        options.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
