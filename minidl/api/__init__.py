"""Build, train and load models from Python."""

from minidl.api.models import build, load, read_config
from minidl.api.session import train

__all__ = ["build", "load", "read_config", "train"]
