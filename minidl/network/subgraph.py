"""The part of a graph that computes some outputs from some inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

from minidl.kernels.recording import Timer
from minidl.layers.adapters import Placeholder
from minidl.network.fusion import create_fused_stages, create_unfused_stages
from minidl.network.graph import Graph
from minidl.network.node import Node
from minidl.network.pruning import prune_unread_positions
from minidl.network.stages import Stage
from minidl.network.tokens import TokenInput

Phase = Literal["forward", "backward"]


class Subgraph:
    """The nodes that `outputs` depend on, for any batch size. `Network.get_subgraph` creates it.

    The values of `cached_nodes` are inputs of the subgraph, so the nodes before them do not run.
    """

    inputs: dict[str, Node]
    """The nodes whose values the caller provides."""
    output_values: dict[str, str]
    """For each key of `outputs`, the name of the input or the stage output that holds its value."""
    timers: dict[tuple[str, Phase], Timer]
    """The training timers by stage output and phase, in execution order."""

    def __init__(
        self, graph: Graph, outputs: Mapping[str, Node], fuse: bool, cached_nodes: Sequence[Node] = ()
    ) -> None:
        self.graph = graph
        self.outputs = dict(outputs)
        self.fuse = fuse
        # The lengths of a cached sequence come from its tokens, so those remain an input.
        token_nodes = [graph[node.token_input] for node in cached_nodes if node.token_input]
        self.nodes = [
            replace(node, layer=Placeholder(), inputs=[]) if node in cached_nodes else node
            for node in graph.find_ancestors([*outputs.values(), *token_nodes], cached_nodes)
        ]
        self.inputs = {node.name: node for node in self.nodes if not node.inputs}
        self.token_inputs = [
            TokenInput(node, self.nodes) for node in self.nodes if node.tensor_spec.vocabulary
        ]

        stages = self.create_stages()
        value_names = {*self.inputs, *(stage.output for stage in stages)}
        self.output_values = {}
        for key, node in outputs.items():
            while node.name not in value_names:  # fusion removes identity layers
                node = graph[node.inputs[0]]
            self.output_values[key] = node.name

        self.timers = {}
        for stage in stages:
            self.timers[stage.output, "forward"] = Timer(stage.name, "forward")
        for stage in reversed(stages):
            self.timers[stage.output, "backward"] = Timer(stage.name, "backward")

    def create_stages(self, training: bool = True) -> list[Stage]:
        """Return new stages in execution order. Each plan has its own, since they hold its arrays."""
        if not self.fuse:
            return create_unfused_stages(self.nodes)
        outputs = self.outputs.values()
        nodes = self.nodes if training else prune_unread_positions(self.nodes, outputs)
        return create_fused_stages(nodes, outputs)
