"""`minidl report`."""

from pathlib import Path

from minidl.report.page import write_report
from minidl.serialization.run_directory import RunDirectory
from minidl.utils.terminal import print_info


def run(run_path: Path) -> None:
    run_directory = RunDirectory(run_path.parent if run_path.is_file() else run_path)
    summary = run_directory.read_summary()
    write_report(run_directory, summary)
    for message in summary["findings"]:
        print_info(f"warning: {message}")
    print_info(f"wrote {run_directory.report}")
