"""The calls that differ between operating systems."""

import ctypes
import os
import re
import sys
import threading
import types
from pathlib import Path

import pytest

import minidl
from minidl.utils import system


def test_no_other_module_depends_on_the_platform():
    platform_pattern = re.compile(
        r"\bsys\.platform\b|\bos\.(name|fork|register_at_fork|sched_\w+|sysconf|posix_\w+|symlink|geteuid)\b"
        r"|import (fcntl|pwd|resource|termios)\b|\bshlex\.(join|quote)|\.madvise\b|\.SIG(HUP|USR|KILL)"
    )
    package = Path(minidl.__file__).parent
    modules = [path for path in package.rglob("*.py") if platform_pattern.search(path.read_text("utf-8"))]
    assert modules == [package / "utils" / "system.py"]


def test_lock_excludes_another_descriptor_until_it_is_released(tmp_path):
    with open(tmp_path / "lock", "ab") as first, open(tmp_path / "lock", "ab") as second:
        system.lock_descriptor(first.fileno(), blocking=False)
        with pytest.raises(BlockingIOError):
            system.lock_descriptor(second.fileno(), blocking=False)
        system.unlock_descriptor(first.fileno())
        system.lock_descriptor(second.fileno(), blocking=False)


def test_file_is_replaced_while_a_reader_briefly_has_it_open(tmp_path):
    (tmp_path / "source").write_text("new")
    (tmp_path / "target").write_text("old")
    with open(tmp_path / "target") as reader:
        threading.Timer(0.05, reader.close).start()
        system.replace_file(tmp_path / "source", tmp_path / "target")
    assert (tmp_path / "target").read_text() == "new"


@pytest.mark.parametrize(("performance_core_count", "expected_count"), [(4, 4), (None, 10)])
def test_macos_uses_its_performance_cores(monkeypatch, performance_core_count, expected_count):
    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_int), *[ctypes.c_void_p] * 3)
    def read_sysctl(name, value, *other_arguments):
        if name != b"hw.perflevel0.logicalcpu" or performance_core_count is None:
            return -1
        value[0] = performance_core_count
        return 0

    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(os, "cpu_count", lambda: 10)
        patch.setattr(ctypes, "CDLL", lambda name: types.SimpleNamespace(sysctlbyname=read_sysctl))
        assert len(system.get_available_cores()) == expected_count
