"""Runs one engine in its own process: `python -m engines.worker MODULE`.

Each line of standard input is a JSON request, whose `method` names a method of `EngineServer` and whose
other keys are its arguments. Each gets one line of JSON on standard output.
"""

import importlib
import json
import math
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from .description import Step

WARM_UP_SECONDS = 0.2


def time_steps(step: Step, seconds: float, clock_name: str = "perf_counter") -> list[float]:
    """Repeat `step` for `seconds`, at least once, and return each duration in milliseconds.

    `clock_name` is a function of the `time` module.
    """
    read_clock = getattr(time, clock_name)
    durations: list[float] = []
    start_time = read_clock()
    step_start_time = start_time
    while not durations or step_start_time - start_time < seconds:
        result = step()
        step_end_time = read_clock()
        durations.append((step_end_time - step_start_time) * 1e3)
        step_start_time = step_end_time
    if not math.isfinite(result):
        raise FloatingPointError(f"the step returned {result}; expected a finite value")
    return durations


class EngineServer:
    """The requests that a worker process serves, for the engine in `engines/<module_name>.py`."""

    def __init__(self, module_name: str) -> None:
        self.engine = importlib.import_module(f"{__package__}.{module_name}")

    def load_step(self, step_name: str, **arguments: Any) -> list[float]:
        """Call the engine's `create_<step_name>_step`, warm it up, and return its first two results.

        A `weights_path` argument names a .npz file, whose arrays the engine receives as `weights`.
        """
        if "weights_path" in arguments:
            with np.load(arguments.pop("weights_path")) as weights_file:
                arguments["weights"] = dict(weights_file)
        self.step = getattr(self.engine, f"create_{step_name}_step")(**arguments)
        results = [self.step(), self.step()]
        time_steps(self.step, WARM_UP_SECONDS)
        return results

    def time_steps(self, seconds: float, clock_name: str) -> list[float]:
        """Return the milliseconds of each repetition of the loaded step."""
        return time_steps(self.step, seconds, clock_name)

    def estimate_gemm_milliseconds(self, **arguments: object) -> float:
        """Return the time of a step's matrix multiplications at peak throughput (minidl only)."""
        return self.engine.estimate_gemm_seconds(**arguments) * 1e3

    def read_peak_memory(self) -> float:
        """Return the peak resident memory of this process in MiB."""
        # ru_maxrss would start from the parent process's peak.
        status = Path("/proc/self/status").read_text()
        return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


def main() -> None:
    # Frameworks print to standard output, so redirect it and keep the original for the responses.
    response_file = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    server = EngineServer(sys.argv[1])
    for line in sys.stdin:
        arguments = json.loads(line)
        method = getattr(server, arguments.pop("method"))
        print(json.dumps(method(**arguments)), file=response_file, flush=True)


if __name__ == "__main__":
    main()
