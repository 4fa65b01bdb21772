"""Train shipped configs on one thread, and then time their steps against PyTorch with steps.py (Linux).

python benchmarks/architectures.py convnext mobilenet_v3 mlp_mixer vae triplet --set data.path=DIRECTORY
python benchmarks/architectures.py unet_group_norm --set data.type=masks data.path=IMAGES data.masks=MASKS

Any other option, such as --engines, is passed to steps.py.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import BENCHMARK_DIRECTORY, print_table_header, print_table_row
from recipes.minidl_commands import run_minidl

from minidl.config.loading import list_shipped_configs
from minidl.utils.formatting import format_metric_value


def train_config(name: str, overrides: list[str]) -> None:
    """Train the shipped config `name`, and print its row: the primary metric on held-out data."""
    with tempfile.TemporaryDirectory() as directory:
        result = run_minidl("train", name, "train.threads=1", *overrides, "--out", directory)
        summary = json.loads(Path(directory, "summary.json").read_text())
    (evaluation,) = summary["evaluations"]
    metric = evaluation["headline"]
    print_table_row(
        name,
        f"{summary['parameters']:,}",
        f"{result.cpu_seconds:.0f}",
        f"{evaluation['split']} {metric}",
        format_metric_value(metric, evaluation["scores"][metric]),
        format_metric_value(metric, evaluation["baseline"]),
    )


def main() -> None:
    shipped_configs = list_shipped_configs()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+", choices=shipped_configs, metavar="CONFIG")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for training")
    options, step_arguments = parser.parse_known_args()
    print_table_header("config", "parameters", "CPU s", "metric", "model", "baseline")
    for name in options.names:
        train_config(name, options.set)
    print(flush=True)
    paths = [shipped_configs[name] for name in options.names]
    defaults = ["--engines", "minidl", "pytorch", "--threads", "1", "--cpu-time"]
    sys.exit(
        subprocess.call(
            [sys.executable, BENCHMARK_DIRECTORY / "steps.py", *paths, *defaults, *step_arguments]
        )
    )


if __name__ == "__main__":
    main()
