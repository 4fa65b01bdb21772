"""Measures named timers, and summarizes them as table rows."""

import contextlib
import time
from collections.abc import Generator, Iterable
from typing import Any

from minidl.kernels.recording import Timer
from minidl.network import Ensemble


@contextlib.contextmanager
def measure_time(timer: Timer) -> Generator[None]:
    """Add the duration of the block to `timer`."""
    start_time = time.perf_counter()
    yield
    timer.add_duration(time.perf_counter() - start_time)


def summarize_timers(timers: Iterable[Timer], ensemble: Ensemble | None = None) -> list[dict[str, Any]]:
    """Return a row for each timer that ran. The members of an `ensemble` share their rows.

    A row has the name and phase; the total, maximum and mean in seconds; the count of calls; the flops and
    bytes of one call; and `share`, its fraction of all rows' time.
    """
    ensemble = ensemble or Ensemble()
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for timer in timers:
        if not timer.count:
            continue
        name = "+".join(map(ensemble.get_config_name, timer.name.split("+")))  # a fused stage joins names
        key = (name, timer.phase)
        if key not in rows:
            rows[key] = {"name": name, "phase": timer.phase, "flops": timer.flops, "bytes": timer.bytes}
            rows[key] |= {"total": 0.0, "maximum": 0.0, "count": 0}
        row = rows[key]
        row["total"] += timer.total
        row["count"] += timer.count
        row["maximum"] = max(row["maximum"], timer.maximum)
    total_seconds = sum(row["total"] for row in rows.values()) or 1.0
    for row in rows.values():
        row["mean"] = row["total"] / row["count"]
        row["share"] = row["total"] / total_seconds
    return list(rows.values())
