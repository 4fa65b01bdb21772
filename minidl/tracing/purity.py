"""Checks that a method is a pure function, since a trace would repeat the result of its first call."""

import copy
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.tracing.analysis import find_difference
from minidl.tracing.graph import Node, TraceError

_MUTABLE_TYPES = (list, dict, set, np.ndarray, np.random.Generator, np.random.RandomState)


def is_builtin_method(method: Callable[..., Any]) -> bool:
    """Return whether minidl itself defines `method`, which is then known to be pure and traceable."""
    return method.__module__.startswith("minidl.")


def copy_for_tracing[Owner](owner: Owner) -> Owner:
    """Return a copy of a layer or a loss, so that a method's side effects do not reach the original."""
    duplicate = copy.copy(owner)
    for name, value in vars(owner).items():
        if isinstance(value, _MUTABLE_TYPES):
            vars(duplicate)[name] = copy.copy(value)
    return duplicate


def _summarize_value(value: Any) -> Any:
    """Return something comparable that changes when `value` is modified or advanced, or None."""
    if isinstance(value, int | float | str | np.generic):
        return repr(value)
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return value.get_state()[2]
    if isinstance(value, dict):
        return _summarize_value(list(value.values()))
    if isinstance(value, list | set):
        return [repr(item) if isinstance(item, int | float) else None for item in value]
    return None


def _summarize_state(owner: object) -> dict[str, Any]:
    state = {f"self.{name}": _summarize_value(value) for name, value in vars(owner).items()}
    state["np.random"] = np.random.get_state()[2]  # the index into its buffer
    state["the random module"] = random.getstate()[1][-1]
    return state


def require_pure_function(owner: object, trace_output: Callable[[], Node]) -> None:
    """Raise TraceError if two calls of `trace_output` differ, or if each changes the state of `owner`."""
    first_output = trace_output()
    first_state = _summarize_state(owner)
    difference = find_difference(first_output, trace_output())
    if difference:
        raise TraceError(
            f"{difference.location}: a value changes from call to call; a layer's random numbers must come "
            "from self.rng"
        )
    for name, summary in _summarize_state(owner).items():
        if summary != first_state.get(name):
            raise TraceError(f"each call changes {name}, but a trace makes one call for many steps")
