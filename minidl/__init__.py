"""minidl: train neural networks from YAML, fast, on an ordinary CPU."""

import importlib
from typing import Any

__version__ = "0.3.0"

# The module that defines each public name. It is imported on first use, to keep start-up short.
_MODULE_BY_NAME = {
    "build": "minidl.api",
    "load": "minidl.api",
    "train": "minidl.api",
    "sweep": "minidl.api.sweeps",
    "Classifier": "minidl.api.estimators",
    "Regressor": "minidl.api.estimators",
    "export_onnx": "minidl.onnx.export",
    "Model": "minidl.training.model",
    "Layer": "minidl.layers",
    "register_layer": "minidl.layers",
    "check_layer": "minidl.training.gradcheck",
    "GradientError": "minidl.training.gradcheck",
    "Source": "minidl.data",
    "ArraySource": "minidl.data.sources.array_source",
    "Samples": "minidl.data",
    "register_data_source": "minidl.data",
    "Encoder": "minidl.data",
    "register_encoder": "minidl.data",
    "Task": "minidl.tasks",
    "Proposal": "minidl.tasks",
    "register_task": "minidl.tasks",
    "Metric": "minidl.tasks.metrics",
    "register_metric": "minidl.tasks.metrics",
    "Loss": "minidl.training.losses",
    "register_loss": "minidl.training.losses",
    "Optimizer": "minidl.training.optimizers",
    "register_optimizer": "minidl.training.optimizers",
    "ConfigError": "minidl.errors",
    "UserError": "minidl.errors",
}

# The estimators need scikit-learn, so `import *` leaves them out.
__all__ = ["ops"]
__all__ += [name for name, module in _MODULE_BY_NAME.items() if module != "minidl.api.estimators"]


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("minidl.ops")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'minidl' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
