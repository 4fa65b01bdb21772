"""Reads and writes YAML 1.2 with PyYAML: `1e-3` is a number, `no` is a string, and each key keeps its line.

Values are built from the parser's events, so no tag can run code, and the limits apply while they grow.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any

import yaml

from minidl.config.messages import format_value
from minidl.config.options import to_plain_data
from minidl.config.section import Origin, Section
from minidl.errors import ConfigError

# These limits bound the time and memory that a config can take, as in a "billion laughs" file.
MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000  # after aliases and blocks are expanded
_CHARACTERS_PER_VALUE = 100  # a long string counts as several values
_MAX_QUOTED_LENGTH = 60  # of a line in an error message


def _parse_integer(text: str) -> int:
    return int(text, 0 if text.startswith(("0o", "0x")) else 10)


def _parse_float(text: str) -> float:
    is_inf_or_nan = text[-1].isalpha()
    return float(text.replace(".", "") if is_inf_or_nan else text)


# The core schema of YAML 1.2. PyYAML implements 1.1.
_SCALAR_PATTERNS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]{1,100}|0o[0-7]{1,100}|0x[0-9a-fA-F]{1,100}",
    "float": r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
}
_SCALAR_PARSERS: dict[str, Callable[[str], Any]] = {
    "null": lambda text: None,
    "bool": lambda text: text.lower() == "true",
    "int": _parse_integer,
    "float": _parse_float,
}
_SCALAR_PATTERN = re.compile("|".join(f"(?P<{tag}>{pattern})" for tag, pattern in _SCALAR_PATTERNS.items()))

# Non-ASCII spaces, as in text pasted from a web page. YAML does not treat them as whitespace.
_UNICODE_SPACE = "[\u00a0\u2000-\u200b\u202f\u205f\u3000]"
_UNICODE_SPACE_AS_SEPARATOR = re.compile(f"(?:^|^-|:)({_UNICODE_SPACE})|({_UNICODE_SPACE})(?:$|#)")
_COMMENT_OR_QUOTED_STRING = r"(^| )#.*|\".*?\"|'.*?'"


def parse_scalar(text: str) -> Any:
    """Return the value of an unquoted scalar: None, a bool, a number, or `text` itself."""
    match = _SCALAR_PATTERN.fullmatch(text)
    return _SCALAR_PARSERS[str(match.lastgroup)](text) if match else text


class BoundedCopier:
    """Deep-copies plain data into Sections. It raises ConfigError once all its copies exceed the limits."""

    def __init__(self) -> None:
        self.value_count = 0

    def count_value(self, origin: Origin, depth: int) -> None:
        """Count one value at nesting `depth`, and check the limits."""
        self.value_count += 1
        if depth > MAX_DEPTH:
            raise ConfigError(f"{origin.location}: nested more than {MAX_DEPTH} deep, which is the limit")
        if self.value_count > MAX_VALUES:
            raise ConfigError(
                f"{origin.location}: more than {MAX_VALUES:,} values once aliases and blocks are expanded, "
                "which is the limit"
            )

    def copy_value(self, value: Any, origin: Origin, depth: int = 0) -> Any:
        """Return a deep copy of `value`. Mappings without an origin of their own get `origin`."""
        if isinstance(value, str):
            self.value_count += len(value) // _CHARACTERS_PER_VALUE
        self.count_value(origin, depth)
        if isinstance(value, dict):
            section = Section(origin=getattr(value, "origin", origin))
            for key, item in value.items():
                key_origin = getattr(value, "origins", {}).get(key, section.origin)
                section.set_value(str(key), self.copy_value(item, key_origin, depth + 1), key_origin)
            return section
        if hasattr(value, "tolist"):  # a NumPy scalar or array, in a config built in Python
            value = value.tolist()
        if isinstance(value, list | tuple):
            return [self.copy_value(item, origin, depth + 1) for item in value]
        return value.__fspath__() if hasattr(value, "__fspath__") else value


class _DocumentReader:
    """Builds the value of the YAML document `text`. `errors` receives the recoverable errors."""

    def __init__(self, text: bytes, origin: Origin, has_line_numbers: bool) -> None:
        self.text = text
        self.origin = origin
        self.has_line_numbers = has_line_numbers
        self.errors: list[str] = []
        self._events: Iterator[Any] = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        self._anchors: dict[str, Any] = {}
        self._copier = BoundedCopier()

    def get_origin(self, line_index: int) -> Origin:
        """Return the origin of a line, given its index from 0."""
        if not self.has_line_numbers:
            return self.origin
        return Origin(f"{self.origin.location}:{line_index + 1}", self.origin.directory)

    def make_error(self, line_index: int, message: str) -> ConfigError:
        return ConfigError(f"{self.get_origin(line_index).location}: {message}")

    def read_document(self) -> Any:
        """Return the value of the only non-empty document, or None if there is none."""
        document = None
        for event in self._events:
            if not isinstance(event, yaml.DocumentStartEvent):
                continue
            first_event = next(self._events)
            value = self._read_value(first_event, 0)
            if value is None:
                continue
            if document is not None:
                raise self.make_error(first_event.start_mark.line, "a second document starts here")
            document = value
        return document

    def _read_value(self, event: Any, depth: int) -> Any:
        """Return the value that starts with `event`, consuming the rest of its events."""
        line_index = event.start_mark.line
        origin = self.get_origin(line_index)
        self._copier.count_value(origin, depth)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self.make_error(line_index, f"no complete anchor &{event.anchor} precedes this alias")
            return self._copier.copy_value(self._anchors[str(event.anchor)], origin, depth)
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise self.make_error(line_index, f"tags such as {format_value(event.tag)} are not supported")
        if isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style or event.tag else parse_scalar(self._get_scalar_text(event))
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._read_value(item, depth + 1) for item in self._iterate_until(yaml.SequenceEndEvent)]
        else:
            value = self._read_mapping(origin, depth)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _read_mapping(self, origin: Origin, depth: int) -> Section:
        """Return the mapping whose start event has just been consumed."""
        section = Section(origin=origin)
        for event in self._iterate_until(yaml.MappingEndEvent):
            line = event.start_mark.line
            if not isinstance(event, yaml.ScalarEvent):
                raise self.make_error(line, "a key must be a scalar")
            key = self._get_scalar_text(event)
            key_origin = self.get_origin(line)
            if key in section:
                message = f"{format_value(key)} is given twice; it is also at {section.get_location(key)}"
                self.errors.append(f"{key_origin.location}: {message}")
            section.set_value(key, self._read_value(next(self._events), depth + 1), key_origin)
        _apply_merge_key(section)
        return section

    def _get_scalar_text(self, event: Any) -> str:
        """Return a scalar's text. Unless it is quoted, a Unicode space used as a separator is an error."""
        match = None if event.style else _UNICODE_SPACE_AS_SEPARATOR.search(event.value)
        if match:
            raise self.make_error(event.start_mark.line, _format_space_error(match[1] or match[2]))
        return event.value

    def _iterate_until(self, end_event_type: type) -> Iterator[Any]:
        """Yield the following events up to the next one of `end_event_type`, which is consumed."""
        for event in self._events:
            if isinstance(event, end_event_type):
                return
            yield event

    def convert_syntax_error(self, error: yaml.MarkedYAMLError) -> ConfigError:
        """Return PyYAML's `error` as one that quotes the line, or that names a Unicode space near it."""
        error_line = error.problem_mark.line if error.problem_mark else 0
        start_line = error_line
        if error.context_mark and self.has_line_numbers:
            start_line = error.context_mark.line
        lines = self.text.decode(errors="replace").split("\n")
        for index in range(max(0, min(start_line, error_line - 1)), min(error_line + 1, len(lines))):
            match = re.search(_UNICODE_SPACE, re.sub(_COMMENT_OR_QUOTED_STRING, "", lines[index]))
            if match:
                return self.make_error(index, _format_space_error(match[0]))

        message = f"not valid YAML: {error.problem}"
        if start_line != error_line:
            message += f" ({error.context} that starts on line {start_line + 1})"
        line = lines[start_line].strip(" \r") if start_line < len(lines) else ""
        message += f", at {line[:_MAX_QUOTED_LENGTH]!r}"
        if "\t" in line:
            message += "; YAML takes spaces, not tabs"
        return self.make_error(error_line, message)


def _apply_merge_key(section: Section) -> None:
    """Replace the merge key `<<` with the entries of its mappings that `section` does not already have."""
    merged = section.pop("<<", [])
    for source in merged if isinstance(merged, list) else [merged]:
        if not isinstance(source, Section):
            raise ConfigError(section.format_error("<< takes a mapping or a list of mappings", "<<"))
        for key, value in source.items():
            if key not in section:
                section.set_value(key, value, source.get_origin(key))


def _format_space_error(character: str) -> str:
    name = f"{unicodedata.name(character).lower()} (U+{ord(character):04X})"
    return f"this line has a {name}; type a plain space instead, or put the text in quotes"


def parse_yaml(text: bytes, origin: Origin, has_line_numbers: bool = True) -> tuple[Any, list[str]]:
    """Return the value of a YAML document and its recoverable errors. Any other error raises ConfigError."""
    if len(text) > MAX_BYTES:
        raise ConfigError(f"{origin.location}: a config may have at most {MAX_BYTES:,} bytes")
    reader = _DocumentReader(text, origin, has_line_numbers)
    try:
        return reader.read_document(), reader.errors
    except yaml.MarkedYAMLError as error:
        raise reader.convert_syntax_error(error) from None
    except yaml.reader.ReaderError as error:
        line_index = text[: error.position].count(b"\n")
        message = f"this is not UTF-8 text ({error.reason}); save the file as UTF-8"
        raise reader.make_error(line_index, message) from None


class _Dumper(yaml.SafeDumper):
    """Quotes any string that YAML 1.1 or 1.2 would read as another type, or that has a Unicode space."""


for _tag, _pattern in _SCALAR_PATTERNS.items():
    _Dumper.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)
_Dumper.add_implicit_resolver("!unicode-space", re.compile(f"(?s).*{_UNICODE_SPACE}"), None)


def _dump_inline(value: Any) -> str:
    """Return `value` as one line of flow-style YAML."""
    # Inside a list, a scalar gets no document end marker.
    text = yaml.dump(
        [to_plain_data(value)],
        Dumper=_Dumper,
        default_flow_style=True,
        sort_keys=False,
        allow_unicode=True,
        width=10**9,
    )
    return text.strip()[1:-1]


def dump_yaml(config: dict[str, Any]) -> str:
    """Return `config` as YAML, with one line for each layer and for each other section."""
    lines = []
    for key, value in config.items():
        if key == "layers":
            lines.append("layers:\n")
            lines += [f"  - {_dump_inline(layer)}\n" for layer in value]
        else:
            lines.append(f"{key}: {_dump_inline(value)}\n")
    return "".join(lines)
