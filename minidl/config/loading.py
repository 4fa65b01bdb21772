"""Loads a validated Config from a file, the name of a shipped config, or a dict."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from minidl.config.blocks import BlockExpander
from minidl.config.messages import format_value, suggest_name
from minidl.config.overrides import Override
from minidl.config.section import Origin, Section
from minidl.config.settings import Config
from minidl.config.yaml_text import MAX_BYTES, BoundedCopier, parse_yaml
from minidl.errors import ConfigError

ConfigSource = str | os.PathLike[str] | dict[str, Any]
_MAX_ERROR_COUNT = 100  # validation stops here, so that a file of unknown keys is rejected quickly


def list_shipped_configs() -> dict[str, Path]:
    """Return the shipped configs by name. They are inside an installed package, or beside a checkout's."""
    package_directory = Path(__file__).parents[1]
    config_directory = package_directory / "configs"
    if not config_directory.is_dir():
        config_directory = package_directory.parent / "configs"
    return {path.stem: path for path in sorted(config_directory.glob("*.yaml"))}


def load_config(
    source: ConfigSource, overrides: Iterable[str] = (), check: Callable[[Config], list[str]] | None = None
) -> Config:
    """Read `source`, apply the KEY=VALUE `overrides` and expand its blocks.

    Raises one ConfigError with every error found, including the messages that `check(config)` returns.
    """
    config = Config()
    errors: list[str] = []
    if isinstance(source, dict):
        config.source = BoundedCopier().copy_value(source, Origin("config", os.getcwd()))
    else:
        config.source, errors = _read_config_file(os.fspath(source))
        config.name = Path(source).stem

    _expand_pretrained_shorthand(config.source)
    layer_overrides = []
    parsed_overrides = [Override.parse(text) for text in overrides]
    for override in parsed_overrides:
        if override.key.startswith("layers."):
            layer_overrides.append(override)
        else:
            override.apply(config.source)
            _expand_pretrained_shorthand(config.source)

    errors += _load_sections(config)
    replaces_precision = any(override.key == "precision" for override in parsed_overrides)
    layer_errors = _expand_layers(config, layer_overrides, replaces_precision)
    if layer_errors:
        config.layers = []  # an incomplete network would only add misleading errors
    errors += layer_errors
    if check:
        errors += check(config)
    if errors:
        raise ConfigError(*dict.fromkeys(errors))
    return config


def _read_config_file(name: str) -> tuple[Section, list[str]]:
    """Return the top-level mapping of the file or shipped config `name`, and its recoverable errors."""
    path = Path(name)
    if not os.path.exists(name) or path.is_dir():
        shipped_configs = list_shipped_configs()
        if name not in shipped_configs:
            cause = "is a directory, not a config file" if os.path.isdir(name) else "does not exist"
            suggestion = suggest_name(path.stem, shipped_configs)
            raise ConfigError(f"{name} {cause}. Of the shipped configs, {suggestion}")
        path = shipped_configs[name]
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {name}: {error.strerror}") from None
    document, errors = parse_yaml(text, Origin(name, str(path.absolute().parent)))
    if not isinstance(document, Section):
        actual = "it is empty" if document is None else f"it holds {format_value(document)}"
        raise ConfigError(f"{name}: a config is a mapping with `layers`, `loss` and so on, but {actual}")
    return document, errors


def _expand_pretrained_shorthand(document: Section) -> None:
    """Replace `pretrained: NAME` with `pretrained: {source: NAME}`."""
    if isinstance(document.get("pretrained"), str):
        document["pretrained"] = Section(
            {"source": document["pretrained"]}, document.get_origin("pretrained")
        )


def _load_sections(config: Config) -> list[str]:
    """Set the fields of `config` from `config.source`, and return the error messages.

    Each section is validated separately, so that an error in one does not hide those in the others.
    """
    document = config.source
    errors: list[str] = []
    for key, value in document.items():
        if value is None and key in Config.get_fields():
            continue
        try:
            partial_config = Config.from_section(document.copy_without(*document.keys() - {key}))
            setattr(config, key, getattr(partial_config, key))
        except ConfigError as error:
            errors += error.messages
        if len(errors) > _MAX_ERROR_COUNT:
            break
    if not document.get("layers"):
        errors.append(
            document.format_error("a config needs `layers`, a list with one mapping for each layer")
        )
    return errors


def _expand_layers(config: Config, overrides: list[Override], replaces_precision: bool) -> list[str]:
    """Expand the blocks in `config.layers`, apply the `layers.` overrides, and return the error messages.

    An override of a block instance applies before the expansion, and one of a layer applies after it.
    The config's `precision` is the default of each layer or, if `replaces_precision`, overrules its own.
    """
    block_uses = [entry for entry in config.layers if "block" in entry]
    layer_overrides = []
    for override in overrides:
        may_name_block = override.key.count(".") <= 2  # layers.NAME.ARGUMENT
        if not (may_name_block and override.apply_to_layer(block_uses)):
            layer_overrides.append(override)

    expander = BlockExpander()
    expander.expand_layers(config.layers, config.blocks)
    config.layers = expander.layers
    config.layer_groups |= expander.layer_groups
    if expander.errors or not config.layers:
        return expander.errors

    for layer in config.layers:
        if config.precision and (replaces_precision or "precision" not in layer):
            layer.set_value("precision", config.precision, config.source.get_origin("precision"))

    errors = []
    for override in layer_overrides:
        if not override.apply_to_layer(config.layers):
            errors.append(override.format_unknown_layer_error(config.layers))
    return errors
