"""The computation graph of a config: nodes in topological order with inferred shapes, and no arrays."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minidl.config import Config, Section, format_value, suggest_name
from minidl.errors import ConfigError, UserError
from minidl.layers import Parameter
from minidl.layers.traits import Rectifier
from minidl.network.builder import GraphBuilder
from minidl.network.ensemble import Ensemble
from minidl.network.node import Node

# A trainable value is stored with its gradient and up to two values of optimizer state.
_VALUES_PER_TRAINABLE_WEIGHT = 4


def build_graph(config: Config, dtype: DTypeLike = np.float32, seed: int = 0) -> Graph:
    """Return the graph of `config`. With `train.folds`, it contains one ensemble member for each fold."""
    graph = Graph(config.layers, dtype, seed, list(config.outputs), config.layer_groups)
    if config.train.folds > 1:
        ensemble = Ensemble(config.train.folds)
        graph = Graph(graph.replicate_layers(ensemble), dtype, seed, list(graph.outputs), config.layer_groups)
        graph.ensemble = ensemble
    return graph


class Graph:
    """The nodes of named `layers`. The constructor raises one ConfigError that lists every invalid layer.

    `outputs` names the output layers (default: the last layer). `layer_groups` is `Config.layer_groups`.
    """

    nodes: list[Node]
    """All nodes, in topological order. `graph[name]` looks one up."""
    nodes_by_layer: dict[str, Node]
    """The output node of each layer in the config, which is the node of its `act` if it has one."""
    inputs: dict[str, Node]
    """The data layers that the outputs depend on."""
    outputs: dict[str, Node]
    live_nodes: list[Node]
    """The nodes that the outputs depend on, in topological order."""
    counters: np.ndarray
    """The state of the counter-based random generators: the seed, the step and the first sample's index."""

    def __init__(
        self,
        layers: Iterable[Mapping[str, Any]],
        dtype: DTypeLike = np.float32,
        seed: int = 0,
        outputs: Sequence[str] = (),
        layer_groups: Mapping[str, list[str]] | None = None,
    ) -> None:
        self.dtype = np.dtype(dtype)
        self.counters = np.array([seed, 0, 0], np.int64)
        self.ensemble = Ensemble()
        builder = GraphBuilder(self.dtype, self.counters)
        builder.add_layers(map(Section.from_value, layers))
        self.nodes = list(builder.nodes.values())
        self.nodes_by_layer = builder.layer_outputs
        self._nodes_by_name = builder.nodes
        self._layer_names = builder.layer_names
        self._layer_inputs = builder.layer_inputs
        self._layer_groups = layer_groups or {}

        errors = builder.errors
        self._output_layers: dict[str, str] = {}
        for name in outputs or self._layer_names[-1:]:
            try:
                self._output_layers[name] = self.resolve_layer_names(name)[-1]
            except UserError as error:
                errors.append(f"outputs: {error}")
        if errors:
            raise ConfigError(*errors)
        if not self.nodes:
            raise ConfigError("the config has no layers")
        self.outputs = {
            name: self.nodes_by_layer[layer_name] for name, layer_name in self._output_layers.items()
        }
        self.live_nodes = self.find_ancestors(self.outputs.values())
        self.inputs = {node.name: node for node in self.live_nodes if not node.inputs}

    def __getitem__(self, name: str) -> Node:
        return self._nodes_by_name[name]

    def resolve_layer_names(self, name: str) -> list[str]:
        """Return the layers that a layer's or block's `name` refers to, or raise UserError.

        The last of them computes the block's output.
        """
        if name in self._layer_names:
            return [name]
        layer_names = self._layer_groups.get(name)
        if not layer_names:
            layer_names = [other for other in self._layer_names if other.startswith(f"{name}.")]
        if not layer_names:
            suggestion = suggest_name(name, [*self._layer_names, *self._layer_groups])
            raise UserError(f"there is no layer {format_value(name)}; {suggestion}")
        for layer_name in layer_names:
            if layer_name not in self._layer_names:
                raise UserError(f"layer_groups.{name} names the unknown layer {format_value(layer_name)}")
        return layer_names

    def get_parameters(self) -> dict[str, Parameter]:
        """Return every tensor of a model file, including running statistics, by LAYER.PARAMETER."""
        parameters = {}
        for node in self.nodes:
            for name, parameter in node.parameters.items():
                parameters[f"{node.name}.{name}"] = parameter
        return parameters

    def find_ancestors(self, nodes: Iterable[Node], cached_nodes: Collection[Node] = ()) -> list[Node]:
        """Return `nodes` and their ancestors in topological order. The search stops at `cached_nodes`."""
        required_names = {node.name for node in nodes}
        for node in reversed(self.nodes):
            if node.name in required_names and node not in cached_nodes:
                required_names.update(node.inputs)
        return [node for node in self.nodes if node.name in required_names]

    def find_constant_nodes(self, varying_inputs: Collection[str] = ()) -> set[str]:
        """Return the names of the frozen prefix: nodes whose output for a sample never changes in training.

        `varying_inputs` names the data layers whose samples differ between epochs, as under augmentation.
        """
        constant_names: set[str] = set()
        for node in self.nodes:
            has_fixed_weights = node.layer.frozen or not node.layer.parameters
            has_constant_inputs = node.name not in varying_inputs and constant_names.issuperset(node.inputs)
            if has_fixed_weights and has_constant_inputs and node.layer.is_steady():
                constant_names.add(node.name)
        return constant_names

    def describe_unused_layers(self) -> list[str]:
        """Return an error message for each layer that no output depends on, except `histogram` layers."""
        required_nodes = list(self.live_nodes)
        for node in self.live_nodes:
            required_nodes += [self.nodes_by_layer[name] for name in node.layer.get_shape_sources()]
        used_nodes = set(self.find_ancestors(required_nodes))
        messages = []
        for node in self.nodes:
            is_observer = node.layer.passthrough and node.inputs
            if node not in used_nodes and node.name in self.nodes_by_layer and not is_observer:
                message = (
                    f"layer {node.name!r} feeds no output; remove it, or name it in a later layer's `inputs` "
                    "or under `outputs`"
                )
                messages.append(node.section.format_error(message))
        return messages

    def get_logit_node(self, output_name: str, link: str | None) -> Node:
        """Return the node that an output's loss reads.

        If the loss includes the function `link` ("softmax" or "sigmoid") and the output ends in the same
        function, this is the node before it, which holds the logits.
        """
        node = self.outputs[output_name]
        while node.layer.passthrough and node.inputs:
            node = self[node.inputs[0]]
        if link and node.layer.link == link:
            return self[node.inputs[0]]
        return self.outputs[output_name]

    def get_member_nodes(self, output_name: str) -> dict[str, Node]:
        """Return each ensemble member's node for the output `output_name`, by member name, in fold order."""
        if self.ensemble.member_count == 1:
            return {output_name: self.outputs[output_name]}
        return {name: self.nodes_by_layer[name] for name in self.ensemble.get_member_names(output_name)}

    def replicate_layers(self, ensemble: Ensemble) -> list[Section]:
        """Return the layers of an `ensemble` of copies of this graph, which share its frozen prefix."""
        layers = []
        for name, node in self.nodes_by_layer.items():
            layer = Section(node.section)
            layer["name"] = name
            layer["inputs"] = self._layer_inputs[name]
            layers.append(layer)
        # An output belongs to a member even if it is constant, and so does every layer after it.
        output_nodes = [node.name for node in self.outputs.values()]
        constant_names = self.find_constant_nodes(varying_inputs=output_nodes)
        shared_names = {name for name, node in self.nodes_by_layer.items() if node.name in constant_names}
        return ensemble.replicate_layers(layers, self._output_layers, shared_names)

    def estimate_memory(self, batch_size: int) -> dict[str, int]:
        """Return an estimate of each node's peak bytes in training. Fusion and reuse often halve it."""
        byte_counts = {}
        for node in self.nodes:
            value_count = batch_size * node.layer.saved_size
            for parameter in node.parameters.values():
                value_count += parameter.size * (_VALUES_PER_TRAINABLE_WEIGHT if parameter.learned else 1)
            is_in_place = node.layer.passthrough or isinstance(node.layer, Rectifier)
            if not (is_in_place and node.inputs):
                value_count += batch_size * math.prod(node.shape)
            byte_counts[node.name] = value_count * self.dtype.itemsize
        return byte_counts
