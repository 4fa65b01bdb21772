"""The types that options are declared with, their validation schemas, and their descriptions."""

import types
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic_core import core_schema

from minidl.config.messages import format_value
from minidl.config.section import FromValue


class Limits:
    """Bounds for `Annotated`: ge, gt, le and lt on numbers; min_length and max_length on sequences."""

    def __init__(self, **bounds: float) -> None:
        self.bounds = bounds

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        return {**handler(source), **self.bounds}


MAX_COUNT = 2**31 - 1  # kernels index with C ints
_MAX_PATH_LENGTH = 4096  # PATH_MAX on Linux

Count = Annotated[int, Limits(ge=1, le=MAX_COUNT)]
NonNegativeInt = Annotated[int, Limits(ge=0, le=MAX_COUNT)]
Positive = Annotated[float, Limits(gt=0)]
NonNegative = Annotated[float, Limits(ge=0)]
Fraction = Annotated[float, Limits(ge=0, le=1)]
Pair = Count | tuple[Count, Count]
Padding = NonNegativeInt | tuple[NonNegativeInt, NonNegativeInt]
Precision = Literal["float32", "int16", "int8"]
FilePath = Annotated[str, Limits(min_length=1, max_length=_MAX_PATH_LENGTH)]
"""A file or directory. Validation makes it absolute, starting from the directory of its config."""

_TYPE_DESCRIPTIONS = {
    int: "an integer",
    float: "a number",
    bool: "true or false",
    str: "a string",
    type(None): "null",
}
_BOUND_SYMBOLS = {"ge": ">=", "gt": ">", "le": "<=", "lt": "<", "min_length": "of length >="}
_SCALAR_SCHEMA_TYPES = {int: "int", float: "float", bool: "bool", str: "str", Any: "any"}


class UnsupportedAnnotationError(TypeError):
    """`create_core_schema` has no rule for an annotation."""


def to_pair(value: int | tuple[int, ...] | list[int]) -> tuple[int, int]:
    """Return (height, width) for one number or two."""
    if isinstance(value, tuple | list):
        return value[0], value[1]
    return value, value


def create_core_schema(annotation: Any) -> Any:
    """Return Pydantic's core schema for an annotation that built-in options use, without its slow import."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated and isinstance(arguments[-1], Limits):
        base_annotation = Annotated[arguments[:-1]] if len(arguments) > 2 else arguments[0]
        return create_core_schema(base_annotation) | arguments[-1].bounds
    if origin is Literal:
        return core_schema.literal_schema(list(arguments))
    if origin is Union:
        choices = [create_core_schema(member) for member in arguments if member is not types.NoneType]
        schema = choices[0] if len(choices) == 1 else core_schema.union_schema(choices)
        return core_schema.nullable_schema(schema) if types.NoneType in arguments else schema
    if origin is list and arguments:
        return core_schema.list_schema(create_core_schema(arguments[0]))
    if origin is dict and arguments:
        return core_schema.dict_schema(*map(create_core_schema, arguments))
    if origin is tuple and arguments:
        item_schemas = [create_core_schema(item) for item in arguments if item is not ...]
        return core_schema.tuple_schema(item_schemas, variadic_item_index=0 if ... in arguments else None)
    if origin is None and annotation in _SCALAR_SCHEMA_TYPES:
        return {"type": _SCALAR_SCHEMA_TYPES[annotation]}
    if isinstance(annotation, type) and issubclass(annotation, FromValue):
        return annotation.__get_pydantic_core_schema__(annotation, None)
    raise UnsupportedAnnotationError(annotation)


def describe_annotation(annotation: Any) -> str:
    """Return a description of an option's type, such as "an integer >= 1"."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if annotation == FilePath:
        return "a path"
    if origin is Annotated:
        return f"{describe_annotation(arguments[0])} {_describe_limits(arguments[1:])}".strip()
    if origin is Literal:
        return " or ".join(map(format_value, arguments))
    if origin in (Union, types.UnionType):
        pair = types.GenericAlias(tuple, (arguments[0], arguments[0]))
        return " or ".join(
            "a pair of them" if member == pair else describe_annotation(member) for member in arguments
        )
    if origin is list or (origin is tuple and ... in arguments):
        return f"a list (each {describe_annotation(arguments[0])})"
    if origin is tuple:
        item_descriptions = dict.fromkeys(map(describe_annotation, arguments))
        return f"a list of {len(arguments)} (each {', '.join(item_descriptions)})"
    is_nested_options = origin is None and isinstance(annotation, type) and issubclass(annotation, FromValue)
    if origin is dict or is_nested_options:
        return "a mapping"
    return _TYPE_DESCRIPTIONS.get(annotation) or getattr(annotation, "__name__", str(annotation))


def _describe_limits(metadata: tuple[Any, ...]) -> str:
    """Return the bounds in the `metadata` of an Annotated type, such as ">= 0 and < 1"."""
    conditions = []
    for item in metadata:
        for name, bound in getattr(item, "bounds", {}).items():
            if name in _BOUND_SYMBOLS and bound != MAX_COUNT:
                conditions.append(f"{_BOUND_SYMBOLS[name]} {bound}")
    return " and ".join(conditions)
