"""Removes work on positions that nothing reads, such as all but the class token after the last attention."""

import math
from collections.abc import Collection
from dataclasses import replace

from minidl.layers.crop import Slice
from minidl.layers.traits import Addition, ChannelAffine, Elementwise, Operator
from minidl.network.node import Node


def prune_unread_positions(nodes: list[Node], outputs: Collection[Node]) -> list[Node]:
    """Return `nodes` for fused inference, where those of which only position 0 is read compute only that."""
    pruned_names = set()
    fully_read_names = {node.name for node in outputs}
    for node in reversed(nodes):
        if node.name not in fully_read_names and _is_positionwise(node):
            pruned_names.add(node.name)
        elif not _reads_only_first_position(node):
            fully_read_names.update(node.inputs)

    nodes_by_name = {node.name: node for node in nodes}
    result = []
    for node in nodes:
        if node.name not in pruned_names:
            result.append(node)
            continue
        input_names = []
        for name in node.inputs:
            if name not in pruned_names:
                result.append(_create_slice_node(nodes_by_name[name], nodes_by_name))
                name = result[-1].name
                nodes_by_name[name] = result[-1]
            input_names.append(name)
        result.append(replace(_shorten_output(node), inputs=input_names))
    return result


def _is_positionwise(node: Node) -> bool:
    """Return whether `node` treats each position of an unpadded sequence alone, at any length."""
    layer = node.layer
    is_fusable = isinstance(layer, Operator | ChannelAffine | Elementwise | Addition)
    takes_any_length = layer.padded_places == "ignored" and layer.stream_limit == math.inf
    return is_fusable and takes_any_length and len(node.shape) == 2 and not node.token_input


def _reads_only_first_position(node: Node) -> bool:
    return isinstance(node.layer, Slice) and node.layer.batched_axis == 1 and node.layer.indices == range(1)


def _shorten_output(node: Node) -> Node:
    return replace(node, tensor_spec=node.tensor_spec._replace(shape=(1, node.shape[1])))


def _create_slice_node(source: Node, used_names: Collection[str]) -> Node:
    """Return a node that selects position 0 of `source`, under a name that is not in `used_names`."""
    layer = Slice(axis=0, stop=1)
    layer.dtype = source.tensor_spec.dtype
    layer.setup(source.shape)
    name = f"{source.name}.first"
    while name in used_names:
        name += "_"
    return Node(name, layer, [source.name], _shorten_output(source).tensor_spec, source.section)
