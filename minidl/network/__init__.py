"""From a config's layers to a running network: the graph, its fused stages and their recorded plans."""

from minidl.network.ensemble import Ensemble
from minidl.network.graph import Graph, build_graph
from minidl.network.network import Network
from minidl.network.node import Node
from minidl.network.subgraph import Subgraph

__all__ = ["Ensemble", "Graph", "Network", "Node", "Subgraph", "build_graph"]
