"""The `Task` base class, the registry of tasks, and the choice among them."""

from minidl.config import Registry
from minidl.errors import UserError
from minidl.tasks.core import Proposal
from minidl.tasks.predictions import OnnxHooks, PredictionHooks
from minidl.tasks.reporting import ReportHooks
from minidl.tasks.targets import TargetHooks, Targets
from minidl.utils.shapes import Shape


class Task(TargetHooks, PredictionHooks, OnnxHooks, ReportHooks):
    """What one output of a network means.

    A new task sets `loss` and `metrics`, defines `baseline`, and overrides the hooks of `TaskCore` whose
    defaults do not suit it. The other base classes have working defaults, each for one kind of caller.
    Callers never branch on a task: where tasks differ, they call one of these methods.
    """

    @classmethod
    def is_default_for(cls, link: str | None, shape: Shape, targets: Targets | None) -> bool:
        """Return whether a config that names no task means this one.

        `link` is the loss's, and `shape` the output's. `targets` is None until the data has been read.
        """
        return False


# In order of precedence: regression accepts any numbers.
_BUILTIN_TASKS = (
    "segmentation",
    "multilabel",
    "classification",
    "regression",
    "next_token",
    "embedding",
    "anomaly",
    "unsupervised",
    "detection",
    "transcription",
    "image_to_image",
    "forecast",
)
_REPLACEABLE_TASKS = _BUILTIN_TASKS[_BUILTIN_TASKS.index("embedding") :]
TASKS: Registry[Task] = Registry(
    "task", builtin={name: f"minidl.tasks.{name}" for name in _BUILTIN_TASKS}, replaceable=_REPLACEABLE_TASKS
)
register_task = TASKS.register


def select_task_type(link: str | None, shape: Shape, targets: Targets | None = None) -> str:
    """Return the type of the task for an output of `shape`, where the config names none."""
    return next(cls.type for cls in TASKS.iterate_classes() if cls.is_default_for(link, shape, targets))


def is_one_class_task(task_type: str | None) -> bool:
    """Return whether `task_type` names a task that learns from normal samples alone."""
    return task_type is not None and task_type in TASKS and TASKS[task_type].has_optional_labels()


def reselect_task(task: Task, targets: Targets) -> Task:
    """Return `task`, which was selected without the data, or the one that the training `targets` need."""
    task_type = select_task_type(task.link, task.shape, targets)
    if task_type == task.type:
        return task
    return TASKS[task_type](name=task.name, shape=task.shape, link=task.link, columns=task.columns)


def propose_task(
    splits: list[Targets], spatial_shape: Shape = (), requested_type: str | None = None
) -> Proposal:
    """Return the output that `init` writes for the targets of `splits`, the training split first.

    `spatial_shape` is the input's (height, width), (length,) or (). `requested_type` is `--task`.
    """
    for cls in [TASKS[requested_type]] if requested_type else TASKS.iterate_classes():
        if proposal := cls.propose(splits, spatial_shape, bool(requested_type)):
            return proposal
    targets = splits[0]
    if targets.labels:
        contents = f"{len(targets.labels):,} different values"
    else:
        contents = f"the shape {targets.values.shape}"
    raise UserError(f"{targets.title}, with {contents}, cannot be learned as {requested_type or 'any task'}")
