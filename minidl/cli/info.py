"""`minidl info`."""

import platform

import numpy as np

from minidl import __version__, kernels
from minidl.config.loading import list_shipped_configs
from minidl.utils.terminal import print_info


def run() -> None:
    isa, threads = kernels.get_settings()
    print_info(f"minidl {__version__}, Python {platform.python_version()}, NumPy {np.__version__}")
    print_info(f"instruction set: {isa} (available: {', '.join(kernels.list_available_isas())})")
    print_info(f"threads: {threads}")
    print_info(f"shipped configs: {', '.join(list_shipped_configs())}")
