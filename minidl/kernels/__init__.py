"""The compiled kernels: which build runs, on how many threads, and a Python wrapper for each family."""

from minidl.kernels.dispatch import (
    get_settings,
    list_available_isas,
    load_kernel_module,
    override_settings,
    set_threads,
)
from minidl.kernels.machine import get_default_thread_count
from minidl.kernels.memory import allocate_aligned, allocate_array

__all__ = [
    "allocate_aligned",
    "allocate_array",
    "get_default_thread_count",
    "get_settings",
    "list_available_isas",
    "load_kernel_module",
    "override_settings",
    "set_threads",
]
