"""The CPU cores and the memory that this process may use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from minidl.utils.system import get_available_cores, list_memory_limits

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")


def get_cpu_quota() -> float:
    """Return the CPU time that a container or batch job allows, in cores, or infinity."""
    limits = _read_cgroup_limits("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"])
    return min((quota / period for quota, period in limits), default=math.inf)


def get_requested_thread_count() -> int | None:
    """Return OMP_NUM_THREADS, with which users and schedulers limit every numerical library, if it is set."""
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(requested) if requested.isdecimal() else None


def get_default_thread_count() -> int:
    """Return the number of cores that affinity and quotas allow, limited by OMP_NUM_THREADS."""
    return max(
        1, int(min(len(get_available_cores()), get_cpu_quota(), get_requested_thread_count() or math.inf))
    )


def get_memory_limit() -> int:
    """Return the smallest of the physical memory, `ulimit -v` and the container's limit, in bytes."""
    limits = list_memory_limits()
    for (limit,) in _read_cgroup_limits("memory", ["memory.limit_in_bytes"], ["memory.max"]):
        limits.append(limit)
    return min(limit for limit in limits if limit > 0)


def _read_cgroup_limits(controller: str, v1_files: list[str], v2_files: list[str]) -> Iterator[list[int]]:
    """Yield the integers in the named files, for each enclosing cgroup that sets a limit."""
    if not CGROUP_MEMBERSHIP_FILE.exists():
        return
    for line in CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
        _, controllers, path = line.split(":", 2)  # cgroup v2 lists no controllers
        if controllers and controller not in controllers.split(","):
            continue
        file_names = v1_files if controllers else v2_files
        cgroup = Path(path.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            directory = CGROUP_ROOT / controllers / ancestor
            try:
                text = " ".join((directory / name).read_text() for name in file_names)
                numbers = [int(word) for word in text.split()]
            except OSError, ValueError:  # a missing file and "max" both mean no limit, as -1 does
                continue
            if numbers and numbers[0] > 0:
                yield numbers
