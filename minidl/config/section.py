"""A mapping from a config that records the file and line of each key."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic_core import core_schema


class Origin(NamedTuple):
    """Where a value was written."""

    location: str = ""
    """Its location, such as "net.yaml:12"."""
    directory: str = ""
    """The directory that relative paths written there start from."""


class FromValue:
    """A base for classes that can be an option's type. Pydantic validates the option with `from_value`."""

    @classmethod
    def from_value(cls, value: Any) -> Any:
        """Return an instance for a config's `value`, or raise ValueError."""
        raise NotImplementedError

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        return core_schema.no_info_plain_validator_function(cls.from_value)


class Section(dict[str, Any], FromValue):
    """One mapping of a config, such as a layer, the optimizer or the whole file.

    `origin` is the origin of the mapping, and `origins` that of each key. A copy keeps both.
    """

    def __init__(self, values: Mapping[str, Any] | None = None, origin: Origin | None = None) -> None:
        super().__init__(values or {})
        self.origin: Origin = origin or getattr(values, "origin", Origin())
        self.origins: dict[str, Origin] = dict(getattr(values, "origins", {}))

    @classmethod
    def from_value(cls, value: Any) -> Section:
        """Return a Section for a mapping, or for a bare type name, which is short for {type: NAME}."""
        if isinstance(value, cls):
            return value
        if isinstance(value, str):
            return cls({"type": value})
        if isinstance(value, dict):
            return cls(value)
        raise ValueError("not a mapping")

    def set_value(self, key: str, value: Any, origin: Origin) -> None:
        """Set `key` to `value`, and record its `origin`."""
        self[key] = value
        self.origins[key] = origin

    def get_origin(self, key: str | None) -> Origin:
        """Return the origin of `key`, or that of the mapping if `key` is None or has none."""
        return self.origin if key is None else self.origins.get(key, self.origin)

    def get_location(self, key: str | None = None) -> str:
        """Return the file and line of `key`, or of the mapping itself."""
        return self.get_origin(key).location

    def format_error(self, message: str, key: str | None = None) -> str:
        """Return the error `message` prefixed with the location of `key`, if that is known."""
        location = self.get_location(key)
        return f"{location}: {message}" if location else message

    def resolve_path(self, path: str, key: str) -> str:
        """Return the absolute form of a `path` that was written at `key`."""
        return os.path.abspath(os.path.join(self.get_origin(key).directory, os.path.expanduser(path)))

    def copy_without(self, *keys: str) -> Section:
        """Return a shallow copy without `keys`."""
        remainder = Section(self)
        for key in keys:
            remainder.pop(key, None)
        return remainder
