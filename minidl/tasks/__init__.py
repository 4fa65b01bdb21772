"""Tasks define what a network's output means: its targets, loss, predictions and metrics."""

from minidl.tasks.base import TASKS, Task, propose_task, register_task, reselect_task, select_task_type
from minidl.tasks.core import Proposal
from minidl.tasks.metrics import METRICS, Metric, register_metric
from minidl.tasks.reporting import Details, Example
from minidl.tasks.targets import SpatialTransform, TargetColumn, TargetReader, Targets, TrainingSet

__all__ = [
    "METRICS",
    "TASKS",
    "Details",
    "Example",
    "Metric",
    "Proposal",
    "SpatialTransform",
    "TargetColumn",
    "TargetReader",
    "Targets",
    "Task",
    "TrainingSet",
    "propose_task",
    "register_metric",
    "register_task",
    "reselect_task",
    "select_task_type",
]
