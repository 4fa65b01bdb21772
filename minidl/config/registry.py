"""Registries, which map the `type` values of a config to classes."""

import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from minidl import plugins
from minidl.config.messages import format_value, suggest_keyword, suggest_name
from minidl.config.options import Options
from minidl.config.section import Section
from minidl.errors import ConfigError


class Registry[Entry: Options]:
    """The classes of one `category`, such as "layer" or "loss".

    `builtin` maps a type name to the module that registers it, which is imported on first use. A plugin
    may take a name in `replaceable`, so that a new built-in type does not break a plugin that had its name.
    """

    def __init__(
        self, category: str, builtin: Mapping[str, str] | None = None, replaceable: Iterable[str] = ()
    ) -> None:
        self._replaceable = set(replaceable)
        self.category = category
        self._builtin = dict(builtin or {})
        self._classes: dict[str, Any] = {}

    def register[Class: type](self, name: str) -> Callable[[Class], Class]:
        """Return a class decorator that registers the type `name`.

        Only the same module may register a name again, as it does when a notebook cell is rerun.
        """

        def register_class(cls: Class) -> Class:
            module = self._classes[name].__module__ if name in self._classes else self._builtin.get(name)
            builtin_module = self._builtin.get(name) if name in self._replaceable else None
            if builtin_module == cls.__module__ != module:  # a plugin has the name
                return cls
            if module not in (None, builtin_module, cls.__module__):
                raise ConfigError(f"the {self.category} type {name!r} is already registered, by {module}")
            cls.type = name  # type: ignore[attr-defined]
            self._classes[name] = cls
            plugins.record_plugin_source(name, cls)
            return cls

        return register_class

    def list_names(self) -> list[str]:
        """Return all type names in alphabetical order, including those of installed plugins."""
        plugins.load_entry_points()
        return sorted({*self._builtin, *self._classes})

    def iterate_classes(self) -> Iterator[type[Entry]]:
        """Yield the classes of loaded plugins, then the built-in classes in order, importing them lazily."""
        plugin_names = [name for name in self._classes if name not in self._builtin]
        return (self[name] for name in [*plugin_names, *self._builtin])

    def __contains__(self, name: object) -> bool:
        if not isinstance(name, str):
            return False
        # `list_names` searches the installed packages, which is slow, so it comes last.
        return name in self._classes or name in self._builtin or name in self.list_names()

    def __getitem__(self, name: str) -> type[Entry]:
        if name not in self:
            suggestion = suggest_keyword(name, self.list_names())
            raise ConfigError(f"unknown {self.category} type {format_value(name)}; {suggestion}")
        if name not in self._classes:
            importlib.import_module(self._builtin[name])
        return self._classes[name]

    def create(self, section: Mapping[str, Any] | str) -> Entry:
        """Return an instance for a mapping with `type` and options, or for a bare type name."""
        section = Section.from_value(section)
        subject = self.category
        if section.get("name"):
            subject += f" {format_value(section['name'])}"
        if "type" not in section:
            raise ConfigError(
                section.format_error(f"{subject} needs a type; {suggest_name('', self.list_names())}")
            )
        try:
            cls = self[section["type"]]
        except ConfigError as error:
            message = f"{subject}: {error}" if section.get("name") else str(error)
            raise ConfigError(section.format_error(message, "type")) from None
        options = section.copy_without("type")
        instance = cls.from_section(options, f"{subject} ({section['type']})")
        section.update(options)  # validation has made its paths absolute
        return instance
