"""The search space of a sweep: overrides such as optimizer.lr=loguniform(1e-4,1e-2). No code is run."""

import json
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from minidl.config.messages import format_value, suggest_name
from minidl.config.overrides import Override, to_override_list
from minidl.errors import ConfigError

_RANGE_NAMES = ("uniform", "loguniform", "int", "logint")
_DISTRIBUTION_NAMES = (*_RANGE_NAMES, "choice")
_CALL = re.compile(r"\s*(\w+)\((.*)\)\s*", re.DOTALL)
# These define the split or the metric, which all trials share.
FIXED_KEYS = (
    *("data", "data.type", "data.path", "data.masks", "data.target", "data.task", "data.seed", "data.split"),
    *("data.validation", "data.test", "data.group", "data.time", "train", "train.folds", "train.best"),
)


class Range(NamedTuple):
    """The numbers from `low` to `high`, both included."""

    low: float
    high: float
    is_integer: bool
    is_logarithmic: bool


type SearchSpace = dict[str, Range | list[str]]
"""By config key, a range, or the text of each choice as an override takes it."""


def parse_search_space(arguments: Iterable[str]) -> tuple[SearchSpace, list[str]]:
    """Return the KEY=DISTRIBUTION(...) among `arguments`, and the others, which are plain overrides."""
    space: SearchSpace = {}
    overrides = []
    keys = set()
    for text in to_override_list(arguments):
        key = Override.parse(text).key
        if key in keys:
            raise ConfigError(f"setting {key}: it is given twice")
        keys.add(key)
        call = _CALL.fullmatch(text.partition("=")[2])
        if call is None:
            overrides.append(text)
        elif key in FIXED_KEYS:
            raise ConfigError(
                f"setting {key}: it cannot be searched, since trials share one split and metric"
            )
        else:
            space[key] = _parse_distribution(key, call[1], call[2])
    if not space:
        raise ConfigError(
            "there is nothing to search; add a setting like 'optimizer.lr=loguniform(1e-4,1e-2)'"
        )
    return space, overrides


def _parse_distribution(key: str, name: str, argument_text: str) -> Range | list[str]:
    """Return the range that `key`=`name`(`argument_text`) specifies, or its choices as JSON texts."""
    if name not in _DISTRIBUTION_NAMES:
        raise ConfigError(
            f"setting {key}: unknown distribution {format_value(name)} (a fixed formula needs quotes); "
            f"{suggest_name(name, _DISTRIBUTION_NAMES)}"
        )
    values = Override.parse(f"{key}.{name}=[{argument_text}]").value
    subject = f"setting {key}: {name}({argument_text})"
    if name == "choice":
        if not values:
            raise ConfigError(f"{subject} needs at least one value")
        texts = (json.dumps(value, ensure_ascii=False, separators=(", ", ": ")) for value in values)
        return list(dict.fromkeys(texts))
    is_integer = name.endswith("int")
    is_logarithmic = name.startswith("log")
    types = (int,) if is_integer else (int, float)
    floor = 0 if is_logarithmic else -math.inf
    is_pair = len(values) == 2 and all(type(value) in types for value in values)
    if not is_pair or not floor < values[0] < values[1] < math.inf:
        condition = "0 < low < high" if is_logarithmic else "low < high"
        raise ConfigError(f"{subject} needs two {'integers' if is_integer else 'numbers'} with {condition}")
    return Range(values[0], values[1], is_integer, is_logarithmic)
