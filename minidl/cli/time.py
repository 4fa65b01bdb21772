"""`minidl time`."""

import statistics

from minidl import kernels
from minidl.api import read_config
from minidl.network import build_graph
from minidl.network.memory import require_memory
from minidl.report.console import print_timers
from minidl.training.benchmark import create_random_batch, time_steps
from minidl.training.model import Model
from minidl.training.parallel import limit_threads
from minidl.training.timers import summarize_timers
from minidl.utils.terminal import print_info


def run(config: str, overrides: list[str], unfused: bool, seconds: float) -> None:
    validated_config = read_config(config, overrides)
    batch_size = validated_config.train.batch_size
    require_memory(build_graph(validated_config), batch_size)
    model = Model(validated_config, validated_config.train.seed, fuse=not unfused)
    with limit_threads(validated_config.train.threads):
        durations = time_steps(model, create_random_batch(model, batch_size), seconds)
        settings = kernels.get_settings()

    rows = summarize_timers(model.get_timers(), model.graph.ensemble)
    step_seconds = statistics.median(durations)
    flops = sum(row["flops"] for row in rows)
    print_timers(rows, True)
    print_info(
        f"\na step of {batch_size} samples: {step_seconds * 1e3:.3f} ms (median of {len(durations):,}), "
        f"{batch_size / step_seconds:,.0f} samples/s, {flops / step_seconds / 1e9:.1f} GFLOP/s; "
        f"{settings.isa}, threads: {settings.threads}"
    )
