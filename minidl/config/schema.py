"""Generates JSON Schemas from the annotations that validate a config."""

import inspect
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from minidl.config.options import Options, to_plain_data
from minidl.config.registry import Registry

Schema = dict[str, Any]


class _SchemaGenerator(GenerateJsonSchema):
    """Pydantic's generator, extended to nested options and without field titles."""

    def function_plain_schema(self, schema: Any) -> Schema:
        """Return the schema of an option that `from_value` validates: an Options subclass or a Section."""
        cls: Any = getattr(schema["function"]["function"], "__self__", object)
        return create_options_schema(cls) if issubclass(cls, Options) else {}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def create_options_schema(cls: type[Options]) -> Schema:
    """Return the schema of the options of `cls`, with their docstrings and defaults."""
    schema = cls.get_option_validator().create_adapter().json_schema(schema_generator=_SchemaGenerator)
    docstrings = cls.get_field_descriptions()
    for name, field in cls.get_fields().items():
        if name in docstrings:
            schema["properties"][name]["description"] = docstrings[name]
        default = to_plain_data(field.default)
        if isinstance(default, bool | int | float | str | list):
            schema["properties"][name]["default"] = default
    return {"required": []} | schema


def create_registry_schema(registry: Registry[Any]) -> Schema:
    """Return the schema of a mapping whose `type` is in `registry`, or of a bare type name."""
    type_schemas = []
    conditional_schemas = []
    bare_type_names = []
    for name in registry.list_names():
        type_schemas.append({"const": name, "description": inspect.cleandoc(registry[name].__doc__ or "")})
        schema = create_options_schema(registry[name])
        schema["properties"]["type"] = {}
        condition = {"properties": {"type": {"const": name}}, "required": ["type"]}
        conditional_schemas.append({"if": condition, "then": schema})
        if not schema["required"]:
            bare_type_names.append(name)
    mapping_schema = {
        "type": "object",
        "properties": {"type": {"anyOf": type_schemas}},
        "required": ["type"],
        "allOf": conditional_schemas,
    }
    return {"if": {"type": "string"}, "then": {"enum": bare_type_names}, "else": mapping_schema}
