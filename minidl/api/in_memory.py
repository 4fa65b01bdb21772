"""Data that is passed from Python, in place of a file that the config names."""

from collections.abc import Mapping
from typing import Any

from minidl.data import SOURCES
from minidl.data.source import InMemoryData
from minidl.errors import UserError


def wrap_in_memory(
    data: Any, data_options: Mapping[str, Any] | None, weights: Any = None
) -> tuple[dict[str, Any], InMemoryData]:
    """Return the `data` section that reads `data`, and the value for its source's `in_memory`.

    `data` is (inputs, targets), or a table that includes its targets. `data_options` is the config's `data`
    section, if any. The source that it names reads the data if it can, and otherwise the first source that
    can.
    """
    inputs, targets = data if isinstance(data, tuple) and len(data) == 2 else (data, None)
    data_options = data_options or {}
    requested_type = data_options.get("type")
    source_classes = list(SOURCES.iterate_classes())[::-1]  # the most specific sources are registered last
    if requested_type and requested_type in SOURCES:
        source_classes.insert(0, SOURCES[requested_type])
    for source_class in source_classes:
        adapted = source_class.adapt_in_memory(inputs, targets, source_class.type == requested_type)
        if adapted is None:
            continue
        adapted_options, adapted_data = adapted
        options = {key: value for key, value in data_options.items() if key in source_class.get_fields()}
        options.pop("path", None)
        return options | {"type": source_class.type} | adapted_options, InMemoryData(adapted_data, weights)
    raise UserError(
        "data must be (inputs, targets) as arrays or data frames, or one data frame with data.target"
    )
