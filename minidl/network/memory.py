"""Rejects a network that cannot fit in memory, before any of it is allocated."""

from minidl.errors import UserError
from minidl.kernels.machine import get_memory_limit
from minidl.network.graph import Graph
from minidl.utils.formatting import format_number

_LISTED_LAYER_COUNT = 3


def format_bytes(byte_count: float) -> str:
    """Return `byte_count` with three significant digits and a decimal unit, such as "1.25 MB"."""
    size = byte_count
    for unit in ("B", "kB", "MB", "GB"):
        if round(size) < 1000:
            return f"{format_number(size, 3)} {unit}"
        size /= 1000
    return f"{format_number(size, 3)} TB"


def require_memory(graph: Graph, batch_size: int) -> None:
    """Raise UserError, naming the largest layers, if training `graph` would exceed the memory limit."""
    byte_counts = graph.estimate_memory(batch_size)
    total = sum(byte_counts.values())
    limit = get_memory_limit()
    if total <= limit:
        return
    largest_names = sorted(byte_counts, key=byte_counts.__getitem__, reverse=True)[:_LISTED_LAYER_COUNT]
    largest_layers = ", ".join(f"{name!r} ({format_bytes(byte_counts[name])})" for name in largest_names)
    raise UserError(
        f"the network needs about {format_bytes(total)} at a batch size of {batch_size}, and there is "
        f"{format_bytes(limit)} of memory. The largest layers: {largest_layers}. "
        "Make them or train.batch_size smaller"
    )
