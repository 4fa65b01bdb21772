"""Parts of error messages: a user's value, and a suggestion for an unknown name."""

import difflib
import reprlib
from collections.abc import Iterable
from typing import Any

from minidl.config.counterparts import find_counterpart

_MAX_COMPARED_LENGTH = 100  # difflib takes quadratic time
_MAX_LISTED_CHOICES = 60


def format_value(value: Any) -> str:
    """Return `value` as a config would spell it, abbreviated if it is long."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "true" if value else "false"
    return reprlib.repr(dict(value) if isinstance(value, dict) else value)


def find_similar_name(name: Any, choices: list[str]) -> str | None:
    """Return the one of `choices` that `name` most likely misspells, or None if none is similar."""
    matches = difflib.get_close_matches(str(name)[:_MAX_COMPARED_LENGTH].lower(), choices, n=1)
    return matches[0] if matches else None


def suggest_name(name: Any, choices: Iterable[str]) -> str:
    """Return the end of a message about the unknown `name`: the most similar of `choices`, or all of them."""
    choices = list(choices)
    similar_name = find_similar_name(name, choices)
    if similar_name is not None:
        return f"did you mean {similar_name!r}?"
    if not choices:
        return "there are none"
    ellipsis = ", ..." if len(choices) > _MAX_LISTED_CHOICES else ""
    return f"the choices are {', '.join(choices[:_MAX_LISTED_CHOICES])}{ellipsis}"


def suggest_keyword(name: Any, choices: Iterable[str]) -> str:
    """Return `suggest_name` for a type or an option, or its counterpart if another framework uses `name`."""
    choices = list(choices)
    counterpart = find_counterpart(name, choices)
    if counterpart is None:
        return suggest_name(name, choices)
    note = f" ({counterpart.note})" if counterpart.note else ""
    return f"did you mean {counterpart.name!r}{note}?"
