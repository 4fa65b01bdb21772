"""`minidl sweep`."""

from pathlib import Path

from minidl.api.sweeps import sweep
from minidl.cli.arguments import SIGNAL_EXIT_CODE_BASE
from minidl.training.signals import TrainingInterrupt


def run(config: str, settings: list[str], trials: int, out: Path | None) -> None:
    try:
        sweep(config, settings, trials, out)
    except TrainingInterrupt as interrupt:
        raise SystemExit(SIGNAL_EXIT_CODE_BASE + interrupt.signal_number) from None
