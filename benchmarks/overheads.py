"""Measure the fractions of a run spent on data loading, monitoring and saving, and any drift in epoch time.

python benchmarks/overheads.py CONFIG [KEY=VALUE ...]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import minidl

OVERHEAD_TIMER_NAMES = ("data", "monitor", "saving")
# The number of epochs averaged at each end of the run.
EPOCH_WINDOW = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()
    epoch_end_times: list[float] = []

    def record_epoch_end(model: minidl.Model, metrics: dict[str, float]) -> None:
        epoch_end_times.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as run_directory:
        overrides = ["monitor={}", *options.overrides]
        minidl.train(options.config, run_directory, overrides, callbacks=[record_epoch_end], quiet=True)
        finalization_seconds = time.perf_counter() - epoch_end_times[-1]
        summary = json.loads(Path(run_directory, "summary.json").read_text())
    print(f"{summary['step']:,} steps in {summary['seconds']:.1f} s")
    for timer in summary["timers"]:
        if timer["name"] in OVERHEAD_TIMER_NAMES:
            print(f"{timer['name']}: {timer['total'] / summary['seconds']:.1%} of the run")
    print(f"after the last epoch (final evaluation and report): {finalization_seconds:.2f} s")
    if len(epoch_end_times) > 2 * EPOCH_WINDOW:
        early_seconds = (epoch_end_times[EPOCH_WINDOW] - epoch_end_times[0]) / EPOCH_WINDOW
        late_seconds = (epoch_end_times[-1] - epoch_end_times[-1 - EPOCH_WINDOW]) / EPOCH_WINDOW
        print(
            f"epoch time: {early_seconds * 1e3:.1f} ms at the start, {late_seconds * 1e3:.1f} ms at the end"
        )


if __name__ == "__main__":
    main()
