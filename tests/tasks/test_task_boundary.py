"""No module outside minidl/tasks branches on a task: it calls a method of `Task` instead."""

import ast
import re
from pathlib import Path

import pytest

import minidl
from minidl.tasks import TASKS

PACKAGE = Path(minidl.__file__).parent
TASK_EXPRESSION = re.compile(r"(?i)(task|tasks\[.*\]|TASKS\.create\(.*\))$")
# The fields and constants from which a caller could tell one task from another.
DISCRIMINATING_ATTRIBUTES = {"type", "shape", "link", "classes", "counts", "values", "metrics", "loss"}


def iterate_conditions(tree):
    """Yield each expression that decides a branch, and each comparison."""
    for node in ast.walk(tree):
        if isinstance(node, ast.If | ast.IfExp | ast.While):
            yield node.test
        elif isinstance(node, ast.comprehension):
            yield from node.ifs
        elif isinstance(node, ast.Match):
            yield node.subject
        elif isinstance(node, ast.Compare | ast.BoolOp):
            yield node


def is_task_inspection(node):
    if isinstance(node, ast.Attribute):
        return node.attr in DISCRIMINATING_ATTRIBUTES and TASK_EXPRESSION.search(ast.unparse(node.value))
    if isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass", "hasattr"):
        return TASK_EXPRESSION.search(ast.unparse(node.args[0]))
    if isinstance(node, ast.Compare):
        operands = [node.left, *node.comparators]
        names_a_task = any(
            isinstance(child, ast.Constant) and child.value in TASKS
            for operand in operands
            for child in ast.walk(operand)
        )
        return names_a_task and "task" in ast.unparse(node).lower()
    return False


def find_task_branches(source):
    """Return the numbers of the lines in `source` whose condition inspects a task."""
    conditions = iterate_conditions(ast.parse(source))
    return sorted(
        {node.lineno for condition in conditions for node in ast.walk(condition) if is_task_inspection(node)}
    )


@pytest.mark.parametrize(
    "source",
    [
        "x = 1 if task.type == other else 2",
        "if len(pipeline.tasks[name].shape) > 1: pass",
        "x = [task for task in tasks if task.classes]",
        "x = scored.task.link and y",
        "if isinstance(task, RegressionTask): pass",
        "x = pipeline.task in ('regression', 'multilabel')",
    ],
)
def test_a_branch_on_a_task_is_detected(source):
    assert find_task_branches(source) == [1]


def test_no_module_outside_tasks_branches_on_a_task():
    paths = [path for path in PACKAGE.rglob("*.py") if not path.is_relative_to(PACKAGE / "tasks")]
    branches = [f"{path}:{line}" for path in paths for line in find_task_branches(path.read_text())]
    assert paths and not branches


@pytest.mark.parametrize(
    "task_type", ["classification", "multilabel", "regression", "segmentation", "next_token"]
)
def test_tasks_have_no_capability_flags(task_type):
    cls = TASKS[task_type]
    flags = {name for name in dir(cls) if isinstance(getattr(cls, name), bool)}
    assert not flags - cls.get_fields().keys()
