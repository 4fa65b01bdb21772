"""`minidl check`."""

from pathlib import Path

import numpy as np

from minidl.api import read_config
from minidl.config import Config, Section
from minidl.config.loading import list_shipped_configs
from minidl.data import SOURCES, Data
from minidl.data.workers import UnreadableFilesError
from minidl.network import Graph, build_graph
from minidl.network.memory import format_bytes, require_memory
from minidl.report.audit import print_audit
from minidl.training.benchmark import estimate_duration
from minidl.training.data_loading import load_config_data
from minidl.training.model import Model
from minidl.utils.terminal import print_info, print_table


def run(config: str, overrides: list[str]) -> None:
    loaded_config = read_config(config, overrides)
    graph = build_graph(loaded_config)
    _print_layers(graph, loaded_config.train.batch_size)
    require_memory(graph, loaded_config.train.batch_size)
    if loaded_config.data is None:
        return
    skip_reason = _get_skip_reason(loaded_config.data)
    if skip_reason:
        print_info(f"The data is not audited: {skip_reason}.")
        return
    try:
        data = load_config_data(loaded_config)
    except UnreadableFilesError:  # audit the other files before naming these
        loaded_config.data["skip_unreadable"] = True
        print_audit(load_config_data(loaded_config))
        raise
    print_audit(data)
    _print_estimate(loaded_config, data)


def _get_skip_reason(data_section: Section) -> str | None:
    """Return why the data cannot be read now, or None if it can."""
    if SOURCES.create(data_section).requires_download():
        return f"{data_section['type']} will be downloaded when it is first trained on"
    path = Path(data_section.get("path") or ".")
    shipped_directories = {config_path.parent for config_path in list_shipped_configs().values()}
    if not path.exists() and path.parent in shipped_directories:
        return "this config comes without any; name yours with data.path=DIRECTORY"
    return None


def _print_layers(graph: Graph, batch_size: int) -> None:
    """Print each layer's shape, parameters, FLOPs and memory at `batch_size`, and the totals."""
    byte_counts = graph.estimate_memory(batch_size)
    rows = []
    flop_count = 0
    for node in graph.nodes:
        shape = "x".join(map(str, node.shape))
        node_flops = 0 if node.layer.takes_tokens else 2 * node.layer.count_multiplications(node.shape)
        flop_count += node_flops
        rows.append(
            (
                node.name,
                node.layer.type,
                ", ".join(node.inputs),
                shape,
                f"{node.parameter_count:,}",
                f"{node_flops:,}",
                format_bytes(byte_counts[node.name]),
            )
        )
    print_table(["layer", "type", "inputs", "output", "parameters", "FLOPs", "memory"], rows, text_columns=4)
    parameter_count = sum(node.parameter_count for node in graph.nodes)
    total_memory = format_bytes(sum(byte_counts.values()))
    print_info(f"\n{parameter_count:,} parameters; about {total_memory} at a batch size of {batch_size}")
    print_info(f"{flop_count:,} FLOPs in the forward pass of one sample")


def _print_estimate(config: Config, data: Data) -> None:
    """Time training steps on a batch of `data`, and print the estimated duration of the run."""
    model = Model(config, config.train.seed, pipeline=data.pipeline)
    train = data.train
    indices = np.linspace(0, len(train) - 1, min(config.train.batch_size, len(train))).astype(int)
    validation_count = 0 if data.val is None else len(data.val)
    duration = estimate_duration(
        model, len(train), validation_count, train.varying_inputs, train.get_inputs(indices)
    )
    print_info(f"\n{duration}")
