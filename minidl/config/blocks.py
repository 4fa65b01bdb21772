"""Expands reusable blocks into a flat list of layers, and gives every layer a name."""

import itertools
from collections import ChainMap, Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from minidl.config.annotations import Count, Precision
from minidl.config.arithmetic import ARGUMENT_PATTERN, evaluate_expression, is_expression, substitute_numbers
from minidl.config.messages import format_value, suggest_name
from minidl.config.options import Options
from minidl.config.section import Section
from minidl.config.yaml_text import BoundedCopier
from minidl.errors import ConfigError

# Both limits stop a small config from expanding without bound.
MAX_LAYERS = 2_000
MAX_BLOCK_DEPTH = 16
_FORMULA_OPTION = "formula"  # its arguments are replaced in the text, which the layer parses
_INHERITED_OPTIONS = ("frozen", "lr_scale", "precision")


class Block(Options):
    """A reusable list of layers. Inside it, `$NAME` is an argument and `input` is the block's input."""

    layers: list[Section]
    """The block's layers, which may include other blocks."""
    defaults: dict[str, Any] = {}
    """Default values of the arguments."""


class BlockUse(Options):
    """An instance of a block in a list of layers. Any other key is an argument of the block."""

    block: str
    """The name of the block under `blocks`."""
    name: str | None = None
    """The prefix of its layers' names. Elsewhere in the config, it refers to the block's output."""
    inputs: list[str] | None = None
    """The layers that it reads. Inside the block they are `input`, `input_2` and so on."""
    repeat: Count | None = None
    """The number of consecutive copies, named NAME.0, NAME.1 and so on."""
    first: dict[str, Any] = {}
    """Arguments that apply only to the first copy."""
    frozen: bool | None = None
    """The default `frozen` of its layers."""
    lr_scale: float | None = None
    """The default `lr_scale` of its layers."""
    precision: Precision | None = None
    """The default `precision` of its layers."""
    weights_of: str | None = None
    """An earlier instance of the block. Each layer shares the parameters of its counterpart there."""


@dataclass
class _Scope:
    """The position of a list of entries in the nesting of blocks."""

    names: ChainMap[str, str]  # from a name as written to the name of the layer that it refers to
    prefix: str = ""
    depth: int = 0


class BlockExpander:
    """Expands one config. `layers` receives the result, and `errors` the messages about invalid entries.

    `layer_groups` receives the layers of each name that is neither a layer's name nor the common prefix of
    its layers' names: a block with unnamed layers, or an entry disabled by `when`.
    """

    def __init__(self) -> None:
        self.layers: list[Section] = []
        self.layer_groups: dict[str, list[str]] = {}
        self.errors: list[str] = []
        self._blocks: dict[str, Block] = {}
        self._unnamed_counts: Counter[str] = Counter()
        self._output_names: dict[str, str] = {}  # from an entry's full name to its output layer
        self._instance_layers: dict[str, list[Section]] = {}  # from a block instance's full name
        self._copier = BoundedCopier()

    def expand_layers(self, entries: list[Section], blocks: dict[str, Section]) -> None:
        """Expand the config's `layers` with its `blocks`. Exceeding a limit raises ConfigError at once."""
        for name, section in blocks.items():
            try:
                self._blocks[name] = Block.from_section(section, f"block {format_value(name)}")
            except ConfigError as error:
                self.errors += error.messages
        if not self.errors:
            self._add_entries(entries, _Scope(ChainMap()), [])

    def _add_entries(self, entries: list[Section], scope: _Scope, inputs: list[str]) -> list[str]:
        """Add `entries`, the first of which reads `inputs`. Return the default inputs of the next entry."""
        for entry in entries:
            self._resolve_references(entry, scope)
            if isinstance(entry.get("inputs"), list):
                inputs = entry["inputs"]
            name = entry.get("name")
            if not self._pop_condition(entry, scope):
                inputs = inputs[:1]  # a disabled entry is the identity function of its first input
                if name is not None and inputs:
                    self.layer_groups[f"{scope.prefix}{name}"] = [str(inputs[0])]
            elif _is_block_use(entry):
                inputs = self._add_block(entry, scope, inputs)
            else:
                inputs = [self._add_layer(entry, scope, inputs)]
            if name is not None and inputs:
                scope.names[str(name)] = inputs[0]
                self._output_names[f"{scope.prefix}{name}"] = inputs[0]
        return inputs

    def _resolve_references(self, entry: Section, scope: _Scope) -> None:
        """Replace the names in `inputs`, and in options such as `size_of`, with full layer names."""

        def resolve_name(name: Any) -> Any:
            return scope.names.get(str(name)) or self._output_names.get(str(name), name)

        if isinstance(entry.get("inputs"), list):
            entry["inputs"] = [resolve_name(name) for name in entry["inputs"]]
        if not _is_block_use(entry):
            for option, value in entry.items():
                if str(option).endswith("_of") and isinstance(value, str):
                    entry[option] = resolve_name(value)

    def _pop_condition(self, entry: Section, scope: _Scope) -> bool:
        """Remove `when` from an entry inside a block, and return whether the entry is enabled."""
        if scope.depth == 0:
            return True
        condition = entry.pop("when", True)
        if not isinstance(condition, bool):
            message = f"when must be true or false, not {format_value(condition)}"
            self.errors.append(entry.format_error(message, "when"))
        return bool(condition)

    def _generate_name(self, type_name: Any) -> str:
        """Return the next default name, TYPE_n."""
        if not isinstance(type_name, str):
            type_name = "layer"
        self._unnamed_counts[type_name] += 1
        return f"{type_name}_{self._unnamed_counts[type_name]}"

    def _add_layer(self, entry: Section, scope: _Scope, inputs: list[str]) -> str:
        """Add one layer that reads `inputs`, and return its full name."""
        if len(self.layers) == MAX_LAYERS:
            raise ConfigError(entry.format_error(f"more than {MAX_LAYERS:,} layers, which is the limit"))
        name = entry.get("name")
        if name is None:
            name = self._generate_name(entry.get("type"))
        elif type(name) in (str, int, float):  # the layer's own validation rejects any other type
            name = f"{scope.prefix}{name}"
        layer = Section({"name": name, **entry.copy_without("name")}, entry.origin)
        layer.origins = entry.origins
        default_inputs = [previous["name"] for previous in self.layers[-1:]]
        if layer.get("inputs") is None and inputs and inputs != default_inputs:
            layer["inputs"] = inputs
        self.layers.append(layer)
        return str(name)

    def _add_block(self, entry: Section, scope: _Scope, inputs: list[str]) -> list[str]:
        """Add every copy of a block instance that reads `inputs`, and return its output's name in a list."""
        if scope.depth == MAX_BLOCK_DEPTH:
            message = f"blocks nest past the limit of {MAX_BLOCK_DEPTH}; does one use itself?"
            raise ConfigError(entry.format_error(message))
        arguments = entry.copy_without(*BlockUse.get_fields())
        try:
            use = BlockUse.from_section(
                entry.copy_without(*arguments), f"block {format_value(entry['block'])}"
            )
            block = self._find_block(use, entry)
            _check_arguments(block, use, entry, arguments)
        except ConfigError as error:
            self.errors += error.messages
            return inputs

        name = scope.prefix + use.name if use.name else self._generate_name(use.block)
        instance_start = len(self.layers)
        for index in range(use.repeat or 1):
            values = {**block.defaults, **arguments}
            if index == 0:
                values |= use.first
            copy_name = f"{name}.{index}" if use.repeat else name
            copy_scope = _Scope(scope.names.new_child(_name_inputs(inputs)), f"{copy_name}.", scope.depth + 1)
            copy_start = len(self.layers)
            inputs = self._add_entries(self._instantiate_block(block, entry, values), copy_scope, inputs)
            self._register_instance(copy_name, self.layers[copy_start:], inputs)
        if use.weights_of:
            self._share_weights(self.layers[instance_start:], scope, use.weights_of, entry)
        self._register_instance(name, self.layers[instance_start:], inputs)
        return inputs

    def _find_block(self, use: BlockUse, entry: Section) -> Block:
        """Return the block that `use` names, or raise ConfigError."""
        subject = f"block {format_value(use.block)}"
        if use.block not in self._blocks:
            suggestion = suggest_name(use.block, self._blocks)
            raise ConfigError(entry.format_error(f"unknown {subject}; {suggestion}", "block"))
        if (use.repeat or 1) > MAX_LAYERS:
            raise ConfigError(
                entry.format_error(f"{subject}: the limit of repeat is {MAX_LAYERS:,}", "repeat")
            )
        return self._blocks[use.block]

    def _instantiate_block(self, block: Block, entry: Section, values: dict[str, Any]) -> list[Section]:
        """Return a copy of the block's entries with `values` substituted for its arguments."""
        entries = self._copier.copy_value(block.layers, entry.origin)
        for container, key in list(_find_arguments(entries)):
            if not ARGUMENT_PATTERN.fullmatch(container[key]):
                container[key] = _compute_value(container, key, entry, values)
                continue
            argument = container[key].removeprefix("$")
            container[key] = self._copier.copy_value(values[argument], entry.origin)
            if isinstance(container, Section) and argument in entry:
                # An invalid value is reported where the argument is passed.
                container.origins[key] = entry.get_origin(argument)
        for inner_entry, option in itertools.product(entries, _INHERITED_OPTIONS):
            if option in entry and option not in inner_entry:
                inner_entry.set_value(option, entry[option], entry.get_origin(option))
        return entries

    def _register_instance(self, name: str, layers: list[Section], outputs: list[str]) -> None:
        """Record the `layers` and the output of the block instance `name`, for later references to it."""
        self._instance_layers[name] = layers
        if not outputs:
            return
        self._output_names[name] = outputs[0]
        layer_names = [str(layer["name"]) for layer in layers]
        group = [layer_name for layer_name in layer_names if layer_name != outputs[0]] + [str(outputs[0])]
        if group == [layer_name for layer_name in layer_names if layer_name.startswith(f"{name}.")]:
            self.layer_groups.pop(name, None)  # a disabled alternative may have had the same name
        else:
            self.layer_groups[name] = group

    def _share_weights(self, layers: list[Section], scope: _Scope, source_name: str, entry: Section) -> None:
        """Tie `layers` to those of the instance `source_name`. All copies may share one source."""
        sources = self._instance_layers.get(scope.prefix + source_name)
        sources = sources or self._instance_layers.get(source_name)
        if not sources or len(layers) % len(sources):
            hint = "their layers differ" if sources else suggest_name(source_name, self._instance_layers)
            message = f"weights_of must name an earlier use of this block, not {format_value(source_name)}"
            self.errors.append(entry.format_error(f"{message}; {hint}", "weights_of"))
            return
        for layer, source in zip(layers, itertools.cycle(sources)):
            layer.set_value("weights_of", source["name"], entry.get_origin("weights_of"))


def _is_block_use(entry: Section) -> bool:
    return "block" in entry and "type" not in entry


def _name_inputs(inputs: list[str]) -> dict[str, str]:
    """Return `inputs` by the names that they have inside a block: input, input_2 and so on."""
    return {f"input_{number}" if number > 1 else "input": name for number, name in enumerate(inputs, 1)}


def _find_arguments(container: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the dict or list, and the key, of every string nested in `container` that uses an `$argument`."""
    items = container.items() if isinstance(container, dict) else enumerate(container)
    for key, value in items:
        if isinstance(value, dict | list):
            yield from _find_arguments(value)
        elif isinstance(value, str) and (is_expression(value) or (key == _FORMULA_OPTION and "$" in value)):
            yield container, key


def _compute_value(container: Any, key: Any, entry: Section, values: dict[str, Any]) -> Any:
    """Return the result of the expression `container[key]`, given the `values` of the instance `entry`."""
    text = container[key]
    try:
        if key == _FORMULA_OPTION:
            return substitute_numbers(text, values)
        return evaluate_expression(text, values)
    except ValueError as error:
        message = f"block {format_value(entry['block'])}: cannot evaluate {format_value(text)}: {error}"
        raise ConfigError(entry.format_error(message)) from None


def _check_arguments(block: Block, use: BlockUse, entry: Section, arguments: Section) -> None:
    """Raise ConfigError for each argument that the block does not use, and each one without a value."""
    subject = f"block {format_value(use.block)}"
    texts = [container[key] for container, key in _find_arguments(block.layers)]
    expected = dict.fromkeys(ARGUMENT_PATTERN.findall(" ".join(texts)))
    errors = []
    for name in (*arguments, *use.first, *block.defaults):
        if name not in expected:
            message = f"{subject}: unknown argument {format_value(name)}; {suggest_name(name, expected)}"
            errors.append(entry.format_error(message, name))
    for name in expected:
        if name not in arguments and name not in block.defaults:
            errors.append(entry.format_error(f"{subject}: the argument {format_value(name)} needs a value"))
    if errors:
        raise ConfigError(*errors)
