"""Turns a config's layers into nodes: resolves their inputs, infers shapes and ties shared weights."""

import inspect
from collections.abc import Iterable

import numpy as np

from minidl.config import Section, format_value, suggest_keyword, suggest_name
from minidl.errors import ConfigError
from minidl.layers import LAYERS, Layer, TensorSpec
from minidl.layers.adapters import ZeroPadding
from minidl.layers.base import ImageConf
from minidl.layers.shape_inference import infer_output_shape
from minidl.layers.traits import MemoryReader
from minidl.network.node import Node
from minidl.utils.formatting import format_count


class GraphBuilder:
    """Adds layers in config order and collects the errors of all of them in `errors`."""

    def __init__(self, dtype: np.dtype, rng_counters: np.ndarray) -> None:
        self.dtype = dtype
        self.rng_counters = rng_counters
        self.nodes: dict[str, Node] = {}
        self.layer_outputs: dict[str, Node] = {}  # each valid layer's last node, which includes its `act`
        self.layer_inputs: dict[str, list[str]] = {}  # the names of the layers that each valid layer reads
        self.layer_names: list[str] = []  # includes invalid layers
        self.errors: list[str] = []
        self._names_requiring_grad: set[str] = set()  # the nodes that depend on a trainable parameter

    def add_layers(self, sections: Iterable[Section]) -> None:
        """Add the nodes of each layer in `sections`. Every section must have a `name`."""
        for section in sections:
            name = str(section["name"])
            try:
                self._add_layer(name, section)
            except ConfigError as error:
                self.errors += error.messages
            self.layer_names.append(name)

    def _add_layer(self, name: str, section: Section) -> None:
        """Validate one layer and add its nodes, or raise ConfigError."""
        layer = LAYERS.create(section)
        layer.name = name
        if name in self.layer_names or name in self.nodes:
            raise _make_layer_error(section, "an earlier layer has this name", "name")
        if not self.layer_names and not layer.get_input_spec():
            raise _make_layer_error(section, "the first layer must be a data layer", "type")
        activation_type = _get_activation_type(layer, section)

        input_names = layer.inputs
        if input_names is None:
            input_names = [] if layer.get_input_spec() else self.layer_names[-1:]
        if not self._check_references(layer, input_names, section):
            return
        layer.source_shapes = {
            source: self.layer_outputs[source].shape for source in layer.get_shape_sources()
        }
        inputs = [self.layer_outputs[source] for source in input_names]
        try:
            if layer.image_conf:
                inputs = [self._apply_image_conf(node, layer.image_conf, name, section) for node in inputs]
            node = self._add_node(name, layer, inputs, section)
            if layer.weights_of:
                _tie_weights(layer, self.nodes[layer.weights_of].layer, section)
            if activation_type:
                activation = LAYERS[activation_type](frozen=layer.frozen)
                node = self._add_node(f"{name}.{activation_type}", activation, [node], section)
        except ValueError as error:
            raise _make_layer_error(section, str(error)) from None
        self.layer_outputs[name] = node
        self.layer_inputs[name] = input_names

    def _check_references(self, layer: Layer, input_names: list[str], section: Section) -> bool:
        """Raise ConfigError if `layer` names an unknown layer. Return False if it names an invalid one."""
        references = [*input_names, *layer.get_shape_sources()]
        if layer.weights_of:
            references.append(layer.weights_of)
        for name in references:
            if name not in self.layer_names:
                suggestion = suggest_name(name, self.layer_names)
                message = f"no earlier layer is named {format_value(name)}; {suggestion}"
                raise _make_layer_error(section, message, "inputs" if name in input_names else None)
        return all(name in self.layer_outputs for name in references)

    def _add_node(self, name: str, layer: Layer, inputs: list[Node], section: Section) -> Node:
        """Set up `layer` for `inputs` and add its node. Raise ValueError if the inputs are invalid."""
        if name in self.nodes:
            raise ValueError(f"an earlier layer is named {name!r}")
        layer.name = name
        layer.dtype = self.dtype
        layer.counters = self.rng_counters
        layer.index = len(self.nodes)
        input_needs_grad = not self._names_requiring_grad.isdisjoint(source.name for source in inputs)
        spec = _infer_output_spec(layer, inputs, input_needs_grad)

        has_memory = isinstance(layer, MemoryReader) and len(inputs) == 2
        aligned_inputs = inputs[:1] if has_memory else inputs
        input_padding_source = _find_padding_source(layer, aligned_inputs)
        output_padding_source = ""
        if spec.vocabulary:
            output_padding_source = name
        elif len(spec.shape) == 2 and all(
            node.shape[0] == spec.shape[0] for node in aligned_inputs if node.token_input
        ):
            output_padding_source = input_padding_source

        input_names = []
        for source in inputs:
            if input_padding_source and layer.padded_places == "zeroed" and source.token_input:
                source = self._add_adapter(f"{name}.zeroed", ZeroPadding(), source, section)
            input_names.append(source.name)
        node = Node(name, layer, input_names, spec, section, input_padding_source, output_padding_source)
        node.memory_padded_by = inputs[1].token_input if has_memory else ""
        self.nodes[name] = node
        if input_needs_grad or node.is_trainable:
            self._names_requiring_grad.add(name)
        return node

    def _apply_image_conf(self, node: Node, image_conf: ImageConf, name: str, section: Section) -> Node:
        """Return a node that reshapes a flat `node` to an image, or `node` if it has spatial axes."""
        if len(node.shape) == 1:
            adapter = LAYERS["frame"](image_conf=image_conf.get_option_values())
            return self._add_adapter(f"{name}.frame", adapter, node, section)
        if node.shape[-1] != image_conf.channels:
            raise ValueError(
                f"image_conf has {image_conf.channels} channels, but {node.name!r} has {node.shape[-1]}"
            )
        return node

    def _add_adapter(self, name: str, adapter: Layer, source: Node, section: Section) -> Node:
        """Add a node that applies `adapter` to `source`, under a unique name that starts with `name`."""
        while name in self.nodes:
            name += "_"
        return self._add_node(name, adapter, [source], section)


def _make_layer_error(section: Section, message: str, option: str | None = None) -> ConfigError:
    """Return an error that starts with the location of `option` and the layer's name and type."""
    subject = f"layer {format_value(str(section['name']))} ({section['type']})"
    return ConfigError(section.format_error(f"{subject}: {message}", option))


def _get_activation_type(layer: Layer, section: Section) -> str | None:
    """Return the layer type that `layer.act` names, or None for no activation."""
    if not layer.act or layer.act in ("none", "linear"):
        return None
    if layer.act in LAYERS and LAYERS[layer.act].activation:
        return layer.act
    activation_types = [name for name in LAYERS.list_names() if LAYERS[name].activation]
    message = f"unknown act {format_value(layer.act)}; {suggest_keyword(layer.act, activation_types)}"
    raise _make_layer_error(section, message, "act")


def _find_padding_source(layer: Layer, inputs: list[Node]) -> str:
    """Return the token input whose padding all of `inputs` have, if `layer` supports padding, or ""."""
    # A flat input has no positions, so it is compatible with any padding.
    sources = {node.token_input for node in inputs if node.token_input or len(node.shape) > 1}
    if len(sources) == 1 and layer.padded_places != "refused":
        return sources.pop()
    return ""


def _infer_output_spec(layer: Layer, inputs: list[Node], input_needs_grad: bool) -> TensorSpec:
    """Call `layer.setup` and return its output's spec. Raise ValueError if `inputs` are invalid."""
    _check_input_count(layer, len(inputs))
    for source in inputs:
        if layer.takes_tokens and not source.tensor_spec.vocabulary:
            raise ValueError(
                f"expected tokens, but {source.name!r} outputs real numbers; give the data layer a token_conf"
            )
        if source.tensor_spec.vocabulary and not layer.takes_tokens:
            raise ValueError(f"expected real numbers, but {source.name!r} outputs tokens; add an embedding")
        if layer.takes_tokens:
            layer.vocabulary = source.tensor_spec.vocabulary
    shape = infer_output_shape(layer, [node.shape for node in inputs], input_needs_grad)
    if layer.outputs_tokens:
        return inputs[0].tensor_spec._replace(shape=shape)
    return layer.get_input_spec() or TensorSpec(shape, layer.dtype)


def _check_input_count(layer: Layer, input_count: int) -> None:
    """Raise ValueError unless the signature of `layer.setup` accepts `input_count` shapes."""
    signature = inspect.signature(layer.setup)
    try:
        signature.bind(*range(input_count))
        is_valid = input_count > 0 or layer.get_input_spec() is not None
    except TypeError:
        is_valid = False
    if not is_valid:
        raise ValueError(f"takes {format_count(len(signature.parameters), 'input')}, not {input_count}")


def _tie_weights(layer: Layer, source: Layer, section: Section) -> None:
    """Tie each parameter of `layer` to the parameter of the same name in `source`, if it has one."""
    common_names = layer.parameters.keys() & source.parameters.keys()
    if not common_names and (layer.parameters or source.parameters):
        raise ValueError(f"weights_of: no parameter in common with {source.name!r} ({source.type})")
    for name in sorted(common_names):
        parameter = source.parameters[name]
        try:
            layer.parameters[name].tie_to(parameter.owner or parameter)
        except ValueError as error:
            raise ValueError(f"cannot share the weights of {source.name!r}: {error}") from None
    for option in ("frozen", "lr_scale"):
        expected = getattr(source, option)
        if option in section and getattr(layer, option) != expected:
            raise ValueError(
                f"{option} must be {format_value(expected)}, as in {source.name!r}, whose weights it shares"
            )
        setattr(layer, option, expected)
