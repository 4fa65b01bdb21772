"""Every call that differs between Linux, macOS and Windows. No other module tests the platform.

psutil and filelock serve only Windows, because importing them would slow every command elsewhere.
"""

import ctypes
import mmap
import os
import shlex
import signal
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

if sys.platform == "win32":
    import shutil
    import subprocess

    import filelock
    import psutil

    OPTIONAL_STOP_SIGNALS = (signal.SIGBREAK,)  # Ctrl+Break
else:
    import fcntl
    import resource

    # SIGHUP is a closed terminal. SIGUSR1 is a job scheduler's warning, which Open MPI forwards without
    # killing the ranks.
    OPTIONAL_STOP_SIGNALS = (signal.SIGHUP, signal.SIGUSR1)

HAS_PREAD = sys.platform != "win32"
_REPLACE_RETRY_DELAYS = (0.01, 0.03, 0.1, 0.3, 1, 3)  # in seconds


def get_available_cores() -> set[int]:
    """Return the ids of the cores in the CPU affinity mask or, on a Mac, as many as it has fast cores."""
    if sys.platform == "linux":
        return os.sched_getaffinity(0)
    count = ctypes.c_int(os.cpu_count() or 1)
    if sys.platform == "darwin":  # kernels are split evenly, so an efficiency core would delay the others
        size = ctypes.c_size_t(ctypes.sizeof(count))
        read_sysctl = ctypes.CDLL(None).sysctlbyname
        read_sysctl(b"hw.perflevel0.logicalcpu", ctypes.byref(count), ctypes.byref(size), None, None)
    return set(range(count.value))


def list_memory_limits() -> list[int]:
    """Return the physical memory and any `ulimit -v`, in bytes. A negative value means no limit."""
    if sys.platform == "win32":
        return [psutil.virtual_memory().total]
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return [physical_bytes, resource.getrlimit(resource.RLIMIT_AS)[0]]


def register_fork_handlers(**handlers: Callable[[], None]) -> None:
    """Call `os.register_at_fork`, where processes can fork."""
    if sys.platform != "win32":
        os.register_at_fork(**handlers)


def lock_descriptor(descriptor: int, blocking: bool) -> None:
    """Lock an open file exclusively. Unless `blocking`, raise BlockingIOError if it is locked already."""
    if sys.platform != "win32":
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
    elif not filelock.lock_descriptor(descriptor, blocking=blocking):
        raise BlockingIOError


def unlock_descriptor(descriptor: int) -> None:
    if sys.platform == "win32":
        filelock.unlock_descriptor(descriptor)
    else:
        fcntl.flock(descriptor, fcntl.LOCK_UN)


def replace_file(source: Path, target: Path) -> None:
    """Rename `source` to `target`. On Windows, wait for a reader such as a virus scanner to close them."""
    for delay in _REPLACE_RETRY_DELAYS if sys.platform == "win32" else ():
        try:
            return os.replace(source, target)
        except PermissionError:
            time.sleep(delay)
    os.replace(source, target)


def link_file(path: str, link_path: str) -> None:
    """Make the file at `path` readable at `link_path`. On Windows, symbolic links need a privilege."""
    if sys.platform == "win32":
        shutil.copyfile(path, link_path)
    else:
        os.symlink(path, link_path)


def release_mapped_pages(file: mmap.mmap) -> None:
    """Remove the pages of `file` from the resident set. Windows trims it without being asked."""
    if sys.platform != "win32":
        file.madvise(mmap.MADV_DONTNEED)


def prefetch_file_range(descriptor: int, offset: int, byte_count: int) -> None:
    """Start reading part of an open file into the page cache, on Linux."""
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, offset, byte_count, os.POSIX_FADV_WILLNEED)


def encode_path(path: str) -> str | bytes:
    """Return `path` in the type that a C library opens without loss: text on Windows, and otherwise bytes."""
    return path if sys.platform == "win32" else os.fsencode(path)


def format_command(arguments: Sequence[str]) -> str:
    """Return `arguments` as one line, quoted for this system's shell."""
    if sys.platform == "win32":
        return subprocess.list2cmdline(arguments)
    return shlex.join(arguments)
