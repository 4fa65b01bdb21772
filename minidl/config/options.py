"""Options are annotated class fields, from which both validation and documentation derive."""

import ast
import copy
import functools
import inspect
import itertools
import textwrap
from typing import Any, ClassVar, Self, get_args, get_origin, get_type_hints

from minidl.config.annotations import FilePath
from minidl.config.section import FromValue, Section
from minidl.config.validation import Field, OptionValidator
from minidl.errors import ConfigError


class Options(FromValue):
    """A class whose annotated fields are its options. A string on the line after a field documents it.

    `ClassVar` and `_private` fields are not options. Unlike a Pydantic `BaseModel`, an instance accepts other
    attributes, and a subclass can change a default without repeating the annotation.
    """

    def __init__(self, /, **options: Any) -> None:
        values = self._validate_section(Section(options), "")
        for name, field in self.get_fields().items():
            setattr(self, name, values[name] if name in values else copy.deepcopy(field.default))
        self.validate()

    def validate(self) -> None:
        """Raise ValueError if options that are individually valid conflict with each other."""

    def get_option_values(self) -> dict[str, Any]:
        """Return the value of every option, as plain data."""
        return {name: to_plain_data(getattr(self, name)) for name in self.get_fields()}

    @classmethod
    def from_section(cls, section: Section, subject: str = "") -> Self:
        """Return an instance for a config's mapping. Errors give the line, then `subject` ("layer 'a'")."""
        prefix = f"{subject}: " if subject else ""
        values = cls._validate_section(section, prefix)
        try:
            return cls(**values)
        except ValueError as error:
            raise ConfigError(section.format_error(f"{prefix}{error}")) from None

    @classmethod
    def from_value(cls, value: Any) -> Self:
        """Return an instance for the value of another class's option. Override it to accept a shorthand."""
        if isinstance(value, cls):
            return value
        if not isinstance(value, dict):
            raise ValueError("not a mapping")
        return cls.from_section(Section.from_value(value))

    @classmethod
    @functools.cache
    def get_fields(cls) -> dict[str, Field]:
        """Return the declaration of each option, with the base classes' first."""
        fields = {}
        for name, annotation in get_type_hints(cls, include_extras=True).items():
            if not name.startswith("_") and ClassVar not in (annotation, get_origin(annotation)):
                fields[name] = Field(annotation, not hasattr(cls, name), getattr(cls, name, None))
        return fields

    @classmethod
    def get_field_descriptions(cls) -> dict[str, str]:
        """Return the docstring of each field that has one."""
        docstrings: dict[str, str] = {}
        for base in reversed(cls.__mro__):
            docstrings |= _parse_field_docstrings(base)
        return docstrings

    @classmethod
    @functools.cache
    def get_option_validator(cls) -> OptionValidator:
        return OptionValidator(cls.__name__, cls.get_fields())

    @classmethod
    def _validate_section(cls, section: Section, prefix: str) -> dict[str, Any]:
        """Return the validated values of `section`, with absolute paths. Error messages include `prefix`."""
        values = cls.get_option_validator().validate_section(section, prefix)
        for name, value in values.items():
            for item in value if isinstance(value, list) else [value]:
                if (
                    isinstance(item, Section) and not item.get_location()
                ):  # it was written as a bare type name
                    item.origin = section.get_origin(name)
            annotation = cls.get_fields()[name].annotation
            if FilePath in (annotation, *get_args(annotation)) and isinstance(value, str):
                values[name] = section.resolve_path(value, name)
                section[name] = values[name]  # so that a run's copy of the config works from any directory
        return values


@functools.cache
def _parse_field_docstrings(cls: type) -> dict[str, str]:
    """Return the docstrings of the fields in the source of `cls` itself."""
    try:
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0]
    except OSError, TypeError:  # a built-in class, or one defined interactively
        return {}
    docstrings = {}
    for statements in itertools.pairwise(definition.body):
        match statements:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(docstring))):
                docstrings[name] = " ".join(docstring.split())
    return docstrings


def to_plain_data(value: Any) -> Any:
    """Return `value` as the dicts, lists and scalars of JSON and YAML."""
    if isinstance(value, Options):
        return value.get_option_values()
    if isinstance(value, dict):
        return {key: to_plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain_data(item) for item in value]
    return value
