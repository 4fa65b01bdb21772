"""Imports optional dependencies."""

import importlib
import os
import sys
from typing import Any

from minidl.errors import UserError


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Import and return `module`, or raise a UserError that says `purpose` needs the extra `extra`."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reads it at import
    try:
        return importlib.import_module(module)
    except ImportError as error:
        advice = f'in a clone of minidl, run: pip install ".[{extra}]"'
        if extra == "onnx" and sys.version_info >= (3, 15):
            advice = (
                "ONNX Runtime 1.32 has no build for this Python, but Python 3.14 opens the same runs. "
                f"With that, {advice}"
            )
        raise UserError(f"{purpose} needs {module} ({error}); {advice}") from None
