"""`minidl compare`."""

from pathlib import Path

from minidl.report.comparison import print_comparison, read_run_result
from minidl.serialization.run_directory import RunDirectory


def run(runs: list[Path]) -> None:
    directories = dict.fromkeys(path.parent if path.is_file() else path for path in runs)
    print_comparison([read_run_result(RunDirectory(directory)) for directory in directories])
