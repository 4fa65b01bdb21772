"""KEY=VALUE overrides of a config, as given on the command line."""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from minidl.config.messages import format_value, suggest_name
from minidl.config.section import Origin, Section
from minidl.config.yaml_text import parse_scalar, parse_yaml
from minidl.errors import ConfigError


def to_override_list(overrides: Iterable[str]) -> list[str]:
    """Return `overrides` as a list. A single string, which would iterate as characters, is an error."""
    if isinstance(overrides, str):
        raise ConfigError(f"overrides must be a list of KEY=VALUE strings; write [{overrides!r}]")
    return list(overrides)


class Override(NamedTuple):
    """A new `value` for the dotted `key`, such as train.epochs."""

    key: str
    value: Any
    origin: Origin

    @classmethod
    def parse(cls, text: str) -> Override:
        """Parse KEY=VALUE. The value is YAML, except that the value of a path is always a string."""
        key, separator, value_text = text.partition("=")
        if not separator or not all(key.split(".")):
            raise ConfigError(f"{format_value(text)} is not a setting; write KEY=VALUE, as in train.epochs=3")
        origin = Origin(f"setting {key}", os.getcwd())
        if key.endswith("path") and value_text:  # a directory may be named 2024.10 or [old]
            return cls(key, value_text, origin)
        if not value_text.startswith(("[", "{", '"', "'")):
            return cls(key, parse_scalar(value_text), origin)
        value, errors = parse_yaml(os.fsencode(value_text), origin, has_line_numbers=False)
        if errors:
            raise ConfigError(*errors)
        return cls(key, value, origin)

    def apply(self, section: Section, key_prefix: str = "") -> None:
        """Set the value inside `section`, which is the mapping at `key_prefix`, such as "data."."""
        *parent_keys, last_key = self.key.removeprefix(key_prefix).split(".")
        for key in parent_keys:
            child = section.get(key)
            if not isinstance(child, dict | str | None):
                raise ConfigError(
                    f"{self.origin.location}: {key} is {format_value(child)}, which has no options"
                )
            if not isinstance(child, Section):  # it is absent, or a bare type name
                origin = section.origins.get(key, self.origin)
                section.set_value(key, Section({"type": child} if child else {}, origin), origin)
            section = section[key]
        section.set_value(last_key, self.value, self.origin)

    def apply_to_layer(self, layers: list[Section]) -> bool:
        """Apply layers.NAME.OPTION=VALUE to one of `layers`, and return whether one has that name."""
        layers_by_prefix = {f"layers.{layer.get('name')}.": layer for layer in layers}
        matching_prefixes = [prefix for prefix in layers_by_prefix if self.key.startswith(prefix)]
        if not matching_prefixes:
            return False
        prefix = max(matching_prefixes, key=len)  # a name may contain dots
        self.apply(layers_by_prefix[prefix], prefix)
        return True

    def format_unknown_layer_error(self, layers: list[Section]) -> str:
        """Return the message for an override that names none of `layers`."""
        name = self.key.removeprefix("layers.").rsplit(".", 1)[0]
        suggestion = suggest_name(name, [str(layer["name"]) for layer in layers])
        return f"{self.origin.location}: write layers.NAME.OPTION=VALUE with a layer's name; {suggestion}"
