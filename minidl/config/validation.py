"""Validates a Section against option fields with Pydantic, and reports each error with its file and line."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple, NotRequired, TypedDict

from pydantic_core import ErrorDetails, SchemaValidator, ValidationError, core_schema

from minidl.config.annotations import (
    MAX_COUNT,
    UnsupportedAnnotationError,
    create_core_schema,
    describe_annotation,
)
from minidl.config.counterparts import find_counterpart
from minidl.config.messages import find_similar_name, format_value, suggest_keyword
from minidl.config.section import Section
from minidl.errors import ConfigError

_RULES: Any = {"allow_inf_nan": False, "coerce_numbers_to_str": True}
_SURROGATE_ESCAPE = re.compile("[\udc80-\udcff]")


class Field(NamedTuple):
    """The declaration of one option."""

    annotation: Any
    required: bool
    default: Any


class OptionValidator:
    """Validates mappings against `fields`. `title` names them in the JSON Schema."""

    def __init__(self, title: str, fields: dict[str, Field]) -> None:
        self.fields = fields
        self._title = title
        try:
            schema = self._translate_fields()
        except UnsupportedAnnotationError:  # a plugin's option may have any type that Pydantic knows
            schema = self.create_adapter().core_schema
        self._validator = SchemaValidator(_adjust_schema(schema))

    def create_adapter(self) -> Any:
        """Return Pydantic's `TypeAdapter` for the fields. Importing it takes longer than NumPy."""
        from pydantic import TypeAdapter, with_config

        annotations = {
            name: field.annotation if field.required else NotRequired[field.annotation]
            for name, field in self.fields.items()
        }
        mapping_type = TypedDict(self._title, annotations)  # type: ignore[misc]
        return TypeAdapter(with_config(**_RULES, extra="forbid", arbitrary_types_allowed=True)(mapping_type))

    def _translate_fields(self) -> Any:
        """Return the core schema that `create_adapter` would generate."""
        field_schemas = {
            name: core_schema.typed_dict_field(create_core_schema(field.annotation), required=field.required)
            for name, field in self.fields.items()
        }
        return core_schema.typed_dict_schema(field_schemas, extra_behavior="forbid", config=_RULES)

    def validate_section(self, section: Section, prefix: str) -> dict[str, Any]:
        """Return the converted values of `section`, or raise ConfigError with `prefix` in each message."""
        try:
            return self._validator.validate_python(section)
        except ValidationError as error:
            raise ConfigError(*self._format_errors(error, section, prefix)) from None

    def _format_errors(self, error: ValidationError, section: Section, prefix: str) -> list[str]:
        """Return messages for the invalid options in the order of `section`, then for the missing ones."""
        details_by_option: dict[Any, list[ErrorDetails]] = {name: [] for name in section}
        for detail in error.errors(include_url=False):  # a URL would import Pydantic for its version
            details_by_option.setdefault(detail["loc"][0], []).append(detail)
        messages = []
        suggested_names = set()  # a required option that is only misspelled needs no second message
        for name, details in details_by_option.items():
            if not details:
                continue
            if name not in self.fields:
                message = f"unknown option {format_value(name)}; {suggest_keyword(name, self.fields)}"
                messages.append(section.format_error(prefix + message, name))
                counterpart = find_counterpart(name, self.fields)
                suggested_names.add(
                    counterpart.name if counterpart else find_similar_name(name, [*self.fields])
                )
            elif name in section:
                messages += _format_value_errors(details, section, name, self.fields[name].annotation, prefix)
            elif name not in suggested_names:
                expected = describe_annotation(self.fields[name].annotation)
                messages.append(section.format_error(f"{prefix}{name} is required ({expected})"))
        return messages


def _adjust_schema(schema: Any) -> Any:
    """Return a copy of a Pydantic core schema with the rules that its config cannot express."""
    if type(schema) is list:
        return [_adjust_schema(item) for item in schema]
    if type(schema) is not dict:
        return schema
    if schema.get("type") == "str":
        return core_schema.no_info_wrap_validator_function(_validate_string, schema)
    adjusted = {key: _adjust_schema(value) for key, value in schema.items()}
    # Neither `true` nor "3" is a number. Strict mode everywhere would also reject a list for a tuple.
    if schema.get("type") in ("int", "float", "bool"):
        adjusted.setdefault("strict", True)
    return adjusted


def _validate_string(value: Any, default_validator: Callable[[Any], str]) -> str:
    """Accept a file name that is not UTF-8. Python gives it surrogate escapes, which Pydantic rejects."""
    if isinstance(value, str) and _SURROGATE_ESCAPE.search(value):
        return value
    return default_validator(value)


def _format_value_errors(
    details: list[ErrorDetails], section: Section, name: str, annotation: Any, prefix: str
) -> list[str]:
    """Return the messages for Pydantic's `details` about the value of the option `name`."""
    contexts = [detail.get("ctx", {}) for detail in details]
    for context in contexts:
        nested_error = context.get("error")
        if isinstance(nested_error, ConfigError):
            return [_add_parent_option(message, section, name, prefix) for message in nested_error.messages]
    message = f"{prefix}{name} must be {describe_annotation(annotation)}, not {format_value(section[name])}"
    if any(context.get("le") == MAX_COUNT for context in contexts):
        message += f"; the limit is {MAX_COUNT:,}"
    return [section.format_error(message, name)]


def _add_parent_option(message: str, section: Section, name: str, prefix: str) -> str:
    """Return a `message` about the nested mapping `section[name]`, with `name` after its location."""
    nested_section = section[name]
    if isinstance(nested_section, Section):
        for key in (*nested_section, None):
            location = nested_section.get_location(key)
            if location and message.startswith(f"{location}: "):
                return f"{location}: {prefix}{name}: {message.removeprefix(f'{location}: ')}"
    return section.format_error(f"{prefix}{name}: {message}", name)
