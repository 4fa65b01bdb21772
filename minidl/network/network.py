"""An executable network: a graph, its parameters in flat arrays, and a cache of recorded plans."""

import contextlib
from collections.abc import Generator, Mapping, Sequence

import numpy as np

from minidl import kernels
from minidl.kernels.memory import Arena
from minidl.kernels.recording import Timer
from minidl.network.graph import Graph
from minidl.network.node import Node
from minidl.network.plan import Plan, Visitor
from minidl.network.streaming import Stream, StreamPlan
from minidl.network.subgraph import Subgraph
from minidl.network.tokens import measure_batch
from minidl.network.weights import FlatWeights

# Enough for every length bucket of a 512-token input. Beyond it, the least recently used plan is dropped.
MAX_CACHED_PLANS = 32


class Network:
    """Runs `graph`. It returns, and takes gradients at, the given output nodes (default: `graph.outputs`).

    `fuse` enables operator fusion. `input_gradient` makes the backward pass reach the inputs too.
    """

    values: np.ndarray
    """All trainable parameters as one flat array. `FlatWeights` describes `slices` and `segments`."""
    grads: np.ndarray
    """Their gradients, in the same layout."""
    timers: dict[tuple[Subgraph, str, str], Timer]
    """The timer of each stage and phase in training, in execution order."""

    def __init__(
        self,
        graph: Graph,
        ends: dict[str, Node] | None = None,
        fuse: bool = True,
        input_gradient: bool = False,
    ) -> None:
        self.graph = graph
        self.output_nodes = ends or graph.outputs
        self.timers = {}
        self._fuse = fuse
        self._input_gradient = input_gradient
        self._subgraphs: dict[tuple[object, ...], Subgraph] = {}
        self._default_subgraph = self.get_subgraph()
        self._plans: dict[tuple[object, ...], Plan] = {}
        self._arena = Arena()

        self._weights = FlatWeights(graph)
        self._weights_version = 0
        self._weights_exposed = False
        self.values = self._weights.values
        self.grads = self._weights.grads
        self.slices = self._weights.slices
        self.segments = self._weights.segments

    def expose_values(self) -> np.ndarray:
        """Return `values` for code that may modify it at any time. Inference then repacks for each batch."""
        self._weights_exposed = True
        return self.values

    def invalidate_packed_weights(self) -> None:
        """Invalidate the weights that inference has packed. Call it after modifying a parameter."""
        self._weights_version += 1

    @contextlib.contextmanager
    def use_float32(self) -> Generator[None]:
        """Run the layers that have an integer `precision` in float32 until the block ends."""
        layers = [node.layer for node in self.graph.nodes if node.layer.precision != "float32"]
        precisions = [layer.precision for layer in layers]
        plans = self._plans
        self._plans = {} if layers else plans
        for layer in layers:
            layer.precision = "float32"
        try:
            yield
        finally:
            self._plans = plans
            for layer, precision in zip(layers, precisions, strict=True):
                layer.precision = precision

    def get_subgraph(
        self, outputs: Mapping[str, Node] | None = None, cached_nodes: Sequence[Node] = ()
    ) -> Subgraph:
        """Return the subgraph that computes `outputs` (default: the network's) given `cached_nodes`."""
        outputs = outputs or self.output_nodes
        key = (*outputs.items(), *cached_nodes)
        if key not in self._subgraphs:
            subgraph = Subgraph(self.graph, outputs, self._fuse, cached_nodes)
            self._subgraphs[key] = subgraph
            for (name, phase), timer in subgraph.timers.items():
                self.timers[subgraph, name, phase] = timer
        return self._subgraphs[key]

    def forward(
        self,
        inputs: Mapping[str, np.ndarray],
        training: bool,
        ends: dict[str, Node] | None = None,
        first_sample: int = 0,
        subgraph: Subgraph | None = None,
    ) -> Plan:
        """Run the forward pass and return its plan, whose arrays are valid until the next pass.

        `inputs` maps node names to batches (N, ...). The pass runs `subgraph`, by default the nodes between
        `inputs`, which may include hidden nodes, and the output nodes. Errors count from `first_sample`.
        """
        if subgraph is None:
            subgraph = self._default_subgraph
            if ends or not inputs.keys() <= self.graph.inputs.keys():
                cached_nodes = [self.graph[name] for name in inputs if name not in self.graph.inputs]
                subgraph = self.get_subgraph(ends, cached_nodes)
        batch_size = len(inputs[next(iter(subgraph.inputs))])
        lengths, padded_lengths = measure_batch(subgraph.token_inputs, inputs, first_sample)

        key = (subgraph, batch_size, training, kernels.get_settings(), *padded_lengths.values())
        plan = self._plans.pop(key, None)
        if plan is None:
            plan = Plan(subgraph, self._weights, self._arena, training, batch_size, padded_lengths)
            plan.record_passes(self._input_gradient)
            if len(self._plans) == MAX_CACHED_PLANS:
                del self._plans[next(iter(self._plans))]
        self._plans[key] = plan  # reinserted as the most recently used
        plan.set_inputs(inputs, lengths)
        self._replay_forward(plan)
        return plan

    def stream(self, samples: int = 1) -> Stream:
        """Return a stream that runs inference on `samples` sequences, one position at a time."""
        plan = StreamPlan(self._default_subgraph, self._weights, self._arena, samples)
        return Stream(plan, self._replay_forward)

    def create_inspection_plan(
        self, inputs: Mapping[str, np.ndarray], visitor: Visitor, input_gradient: bool
    ) -> Plan:
        """Return an unfused training plan for `inputs`, which has not run yet.

        When it runs, it calls `visitor` with the output and the gradient of every node. Without
        `input_gradient`, the backward pass ends at the first trainable layers.
        """
        subgraph = Subgraph(self.graph, self.output_nodes, fuse=False)
        batch_size = len(inputs[next(iter(subgraph.inputs))])
        lengths, padded_lengths = measure_batch(subgraph.token_inputs, inputs, 0)
        plan = Plan(subgraph, self._weights, self._arena, True, batch_size, padded_lengths)
        plan.visitor = visitor
        plan.record_passes(input_gradient)
        plan.set_inputs(inputs, lengths)
        return plan

    def _replay_forward(self, plan: Plan) -> None:
        """Run the forward pass of `plan`, after repacking the weights for inference if they have changed."""
        if plan.training or self._weights_exposed:
            self._weights_version += 1  # a training pass updates the running statistics
        if not plan.training and plan.weights_version != self._weights_version:
            plan.update_weight_caches(self._weights_version)
            plan.weights_version = self._weights_version
        plan.forward.replay()
