"""Time training steps with a traced activation or norm, against a built-in kernel and PyTorch (Linux).

python benchmarks/traced_layers.py                        all ten functions
python benchmarks/traced_layers.py snake --no-compile     one of them, without torch.compile

The interpreter was tuned on hard_swish, mish, elu, SiLU, a gated SiLU, and RMS, layer and group norms,
and on none of the functions here.
"""

import argparse
import statistics
import tempfile
import time
from typing import NamedTuple

import numpy as np
from engines.description import Options
from harness import (
    BENCHMARK_DIRECTORY,
    COOLDOWN_SECONDS,
    Worker,
    add_timing_options,
    format_measurements,
    print_table_header,
    print_table_row,
    read_processor_name,
)
from steps import Workload, load_and_verify_workload, load_workload

import minidl
from minidl.config import load_config


class Case(NamedTuple):
    """A `formula` that replaces each `replaced_type` layer, which has a hand-written kernel, in a network."""

    network: str
    replaced_type: str
    formula: str
    params: dict[str, float] | None = None


AFFINE = {"weight": 1.0, "bias": 0.0}
CASES = {
    "squared_relu": Case("transformer", "gelu", "relu(x) ** 2"),
    "softsign": Case("mlp", "silu", "x / (1 + abs(x))"),
    "tanh_gelu": Case("transformer", "gelu", "0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))"),
    "selu": Case("mlp", "silu", "1.0507009874 * where(x > 0, x, 1.6732632424 * expm1(x))"),
    "snake": Case("cnn", "silu", "x + sin(alpha * x) ** 2 / alpha", {"alpha": 1.0}),
    "dynamic_tanh": Case(
        "transformer", "layer_norm", "tanh(alpha * x) * weight + bias", {"alpha": 0.5} | AFFINE
    ),
    "scale_norm": Case(
        "mlp", "layer_norm", "x / maximum(norm(x, -1, keepdims=True), 1e-5) * weight", {"weight": 8.0}
    ),
    "l1_layer_norm": Case(
        "transformer",
        "layer_norm",
        "(x - mean(x, -1, keepdims=True)) "
        "/ (mean(abs(x - mean(x, -1, keepdims=True)), -1, keepdims=True) + 1e-5) * weight + bias",
        AFFINE,
    ),
    "filter_response_norm": Case(
        "cnn",
        "batch_norm",
        "maximum(x / sqrt(mean(x ** 2, (1, 2), keepdims=True) + 1e-6) * weight + bias, tau)",
        AFFINE | {"tau": -1.0},
    ),
    "global_response_norm": Case(
        "cnn",
        "batch_norm",
        "weight * (x * (norm(x, (1, 2), keepdims=True) "
        "/ (mean(norm(x, (1, 2), keepdims=True), -1, keepdims=True) + 1e-6))) + bias + x",
        {"weight": 0.1, "bias": 0.0},
    ),
}
BATCH_SIZES = {"mlp": 128, "cnn": 32, "transformer": 12}


def list_layers(network: str) -> list[Options]:
    """Return the layers of a network with hand-written activations and norms."""
    layers: list[Options]
    if network == "mlp":
        layers = [{"type": "data", "size": 54}]
        for size in (256, 128):
            layers += [{"type": "fc", "size": size}, {"type": "layer_norm"}, {"type": "silu"}]
        return [*layers, {"type": "fc", "size": 7}]
    if network == "cnn":
        layers = [{"type": "data", "image_conf": {"channels": 3, "img_size": 32}}]
        for channels, stride in ((32, 1), (32, 1), (64, 2), (64, 1), (128, 2)):
            conv = {"type": "conv", "num_filters": channels, "filter_size": 3, "stride": stride, "padding": 1}
            layers += [conv | {"bias": False}, {"type": "batch_norm"}, {"type": "silu"}]
        return [*layers, {"type": "global_pool"}, {"type": "fc", "size": 10}]
    layers = []
    for layer in load_config(BENCHMARK_DIRECTORY / "sequences/char_gpt.yaml").to_dict()["layers"]:
        activation_type = layer.pop("act", None)
        layers += [layer, {"type": activation_type}] if activation_type else [layer]
    return layers


def replace_layers(layers: list[Options], name: str) -> list[Options]:
    """Return `layers` with the function `name` in place of the layers that it replaces."""
    case = CASES[name]
    expression = {"type": "expression", "formula": case.formula, "params": case.params or {}}
    return [
        layer | expression | {"name": f"{name}_{index}"} if layer["type"] == case.replaced_type else layer
        for index, layer in enumerate(layers)
    ]


def create_workload(name: str, layers: list[Options], directory: str) -> Workload:
    config = {"layers": layers, "loss": "cross_entropy", "optimizer": {"type": "adam", "lr": 1e-4}}
    weights_path = f"{directory}/weights.npz"
    np.savez(weights_path, allow_pickle=False, **minidl.build(config).state_dict())
    return Workload(name, config, weights_path, BATCH_SIZES[CASES[name].network])


def measure_case(name: str, workers: dict[str, Worker], round_count: int) -> dict[str, float]:
    """Return the median milliseconds of each worker's step. All but "built-in" must compute the same loss."""
    layers = list_layers(CASES[name].network)
    with tempfile.TemporaryDirectory() as directory:
        load_workload(workers["built-in"], create_workload(name, layers, directory))
        traced_workers = [worker for title, worker in workers.items() if title != "built-in"]
        load_and_verify_workload(
            traced_workers, create_workload(name, replace_layers(layers, name), directory)
        )
    durations: dict[str, list[float]] = {title: [] for title in workers}
    for _ in range(round_count):
        for title, worker in workers.items():
            time.sleep(COOLDOWN_SECONDS)
            durations[title] += worker.time_steps()
    return {title: statistics.median(values) for title, values in durations.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("functions", nargs="*", choices=CASES, help="default: all")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    add_timing_options(parser)
    parser.set_defaults(inference=False)
    options = parser.parse_args()

    references = ["pytorch"] if options.no_compile else ["pytorch", "torch.compile"]
    workers = {title: Worker("minidl", "minidl_engine", options) for title in ("traced", "built-in")}
    workers |= {name: Worker(name, "traced_pytorch_engine", options) for name in references}
    print(f"ms per step; {read_processor_name()}; threads: {options.threads}\n")
    print_table_header(
        "function", "network", "replaces", *workers, "traced / built-in", "best reference / traced"
    )
    for name in options.functions or CASES:
        times = measure_case(name, workers, options.rounds)
        ratios = (
            times["traced"] / times["built-in"],
            min(map(times.__getitem__, references)) / times["traced"],
        )
        print_table_row(
            name, *CASES[name][:2], *format_measurements(times), *(f"{ratio:.2f}" for ratio in ratios)
        )
    for worker in workers.values():
        worker.close()


if __name__ == "__main__":
    main()
