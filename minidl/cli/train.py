"""`minidl train`."""

import os
from pathlib import Path

from minidl.api import train
from minidl.cli.arguments import SIGNAL_EXIT_CODE_BASE
from minidl.training.signals import TrainingInterrupt


def run(
    config: str | None, overrides: list[str], out: Path | None, resume: Path | None, overwrite: bool
) -> None:
    # With --resume there may be no CONFIG, so the first positional argument may be an override.
    if config is not None and "=" in config and not os.path.exists(config):
        overrides.insert(0, config)
        config = None
    try:
        train(config, out, overrides, resume=resume, overwrite=overwrite)
    except TrainingInterrupt as interrupt:
        raise SystemExit(SIGNAL_EXIT_CODE_BASE + interrupt.signal_number) from None
