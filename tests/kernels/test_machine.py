"""CPU quotas and memory limits from cgroups."""

import numpy as np
import pytest

from minidl.kernels import machine


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    def write_files(membership, files):
        for name, text in {**files, "membership": membership}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    return write_files


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, 1.5),
        ("0::/outside", {"cpu.max": "400000 100000"}, 4),
        ("3:cpu:/a\n2:memory:/a", {"cpu/a/cpu.cfs_quota_us": "500", "cpu/a/cpu.cfs_period_us": "1000"}, 0.5),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, np.inf),
    ],
)
def test_container_quotas(write_cgroups, membership, files, quota):
    write_cgroups(membership, files)
    assert machine.get_cpu_quota() == quota


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": "5000", "job/step/memory.max": "max"}),
        ("3:cpu:/other\n2:memory:/job/step", {"memory/job/memory.limit_in_bytes": "5000"}),
    ],
)
def test_memory_limits_of_nested_cgroups(write_cgroups, membership, files):
    write_cgroups(membership, files)
    assert machine.get_memory_limit() == 5000
