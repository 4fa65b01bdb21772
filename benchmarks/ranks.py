"""Time `minidl train` on one and on two single-threaded MPI ranks, and estimate the scaling to many nodes.

python benchmarks/ranks.py [CONFIG]

The data is random. Step times are derived from the intervals between epochs, so they exclude start-up.
"""

import argparse
import itertools
import math
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import minidl
from minidl.config import dump_yaml

EPOCH_COUNT = 6
# The interconnect that the estimate assumes: seconds per message, and bytes per second.
LATENCY_SECONDS = 25e-6
BANDWIDTHS = {"10 Gbit/s": 1.25e9, "100 Gbit/s": 12.5e9}
NODE_COUNTS = (4, 16, 64)
# The speeds of a node that the estimate assumes, relative to one core of this machine.
NODE_SPEEDUPS = (1, 16)


def write_training_files(directory: Path, model: minidl.Model, steps_per_epoch: int) -> None:
    """Write random data.npz, and a net.yaml that trains `model`'s network on it with one thread."""
    rng = np.random.default_rng(0)
    sample_count = steps_per_epoch * model.config.train.batch_size
    *spatial_shape, class_count = model.graph.live_nodes[-1].shape
    inputs = rng.integers(256, size=(sample_count, *model.graph.live_nodes[0].shape), dtype=np.uint8)
    labels = rng.integers(class_count, size=(sample_count, *spatial_shape))
    np.savez(directory / "data.npz", x=inputs, y=labels)
    config = model.config.to_dict() | {"data": {"type": "arrays", "path": "data.npz", "validation": 0}}
    config["train"] |= {"threads": 1, "epochs": EPOCH_COUNT}
    (directory / "net.yaml").write_text(dump_yaml(config))


def time_epoch(directory: Path, rank_count: int) -> float:
    """Train `directory`'s net.yaml on `rank_count` ranks, and return the median seconds per epoch."""
    command = ["mpiexec", "-n", str(rank_count), sys.executable, "-m", "minidl", "train", "net.yaml"]
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        end_times = [time.perf_counter() for line in process.stdout if line.startswith("epoch")]
    if process.returncode:
        sys.exit(process.returncode)
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(end_times))


def estimate_all_reduce_seconds(byte_count: int, node_count: int, bandwidth: float) -> float:
    """Model a reduce-scatter by recursive halving, followed by an all-gather by recursive doubling."""
    latency_seconds = math.log2(node_count) * LATENCY_SECONDS
    transfer_seconds = byte_count * (node_count - 1) / node_count / bandwidth
    return 2 * (latency_seconds + transfer_seconds)


def print_efficiency_estimates(step_seconds: float, gradient_bytes: int) -> None:
    """Print the weak-scaling efficiency, given the time of a step on one core."""
    for (link_name, bandwidth), node_speedup in itertools.product(BANDWIDTHS.items(), NODE_SPEEDUPS):
        compute_seconds = step_seconds / node_speedup
        estimates = []
        for node_count in NODE_COUNTS:
            all_reduce_seconds = estimate_all_reduce_seconds(gradient_bytes, node_count, bandwidth)
            efficiency = compute_seconds / (compute_seconds + all_reduce_seconds)
            estimates.append(f"{node_count} nodes {efficiency:.0%}")
        print(f"  {link_name}, nodes {node_speedup}x as fast as one core here: {', '.join(estimates)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config", nargs="?", default=Path(__file__).parent / "workloads/resnet20.yaml")
    parser.add_argument("--steps", type=int, default=6, help="the number of steps per epoch")
    parser.add_argument("--rounds", type=int, default=3, help="the number of runs for each rank count")
    options = parser.parse_args()

    model = minidl.build(options.config)
    step_times: dict[int, list[float]] = {1: [], 2: []}  # by rank count
    with tempfile.TemporaryDirectory() as directory:
        write_training_files(Path(directory), model, options.steps)
        for _ in range(options.rounds):
            for rank_count, times in step_times.items():
                times.append(time_epoch(Path(directory), rank_count) / options.steps)
    one_rank_seconds = statistics.median(step_times[1])
    two_rank_seconds = statistics.median(step_times[2])
    batch_size = model.config.train.batch_size
    print(
        f"a step at batch size {batch_size}: {one_rank_seconds * 1e3:.1f} ms on one rank, "
        f"{two_rank_seconds * 1e3:.1f} ms on two, speedup {one_rank_seconds / two_rank_seconds:.2f}"
    )
    gradient_bytes = model.grads.nbytes
    print(f"estimated efficiency ({gradient_bytes / 1e6:.2f} MB gradient, {batch_size} samples per rank):")
    print_efficiency_estimates(one_rank_seconds, gradient_bytes)


if __name__ == "__main__":
    main()
