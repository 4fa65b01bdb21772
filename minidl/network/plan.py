"""A plan: a subgraph's forward and backward passes, recorded once for one batch shape and replayed.

A stage runs one layer or several fused ones. A `Prologue` is an array with per-channel operations that its
reader has yet to apply.
"""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np

from minidl import kernels
from minidl.kernels.fusion import Epilogue, Prologue, copy_fused
from minidl.kernels.memory import Arena
from minidl.kernels.recording import Recorder, Timer, record_call
from minidl.layers import LayerContext, Shape
from minidl.network.gradients import GradientAccumulator
from minidl.network.node import Node
from minidl.network.stages import Stage, make_read_only
from minidl.network.subgraph import Phase, Subgraph
from minidl.network.tokens import PADDING
from minidl.network.weights import FlatWeights

# Called with a node, "activation" or "gradient", and that array.
Visitor = Callable[[Node, str, np.ndarray], object]
# From this many values, the thread pool copies an input faster than NumPy does.
MIN_PARALLEL_COPY_SIZE = 1 << 16


class Plan(Recorder):
    """The command lists of `subgraph` for one `batch_size`. `padded_lengths` has each token input's length.

    Call `set_inputs` and replay `forward` for `outputs`. Then fill `output_gradients` and replay `backward`.
    """

    def __init__(
        self,
        subgraph: Subgraph,
        weights: FlatWeights,
        arena: Arena,
        training: bool,
        batch_size: int,
        padded_lengths: dict[str, int],
    ) -> None:
        super().__init__(arena, training)
        self.subgraph = subgraph
        self.graph = subgraph.graph
        self.stages = subgraph.create_stages(training)
        self.weights = weights
        self.weights_version = -1  # of the weights that were last packed for this plan
        self.batch_size = batch_size
        self.padded_lengths = padded_lengths
        self.lengths = {name: np.zeros(batch_size, np.int32) for name in padded_lengths}
        self.visitor: Visitor | None = None
        self.inputs: dict[str, np.ndarray] = {}
        self.outputs: dict[str, np.ndarray] = {}
        self.output_gradients: dict[str, np.ndarray] = {}
        self.input_gradients: dict[str, np.ndarray] = {}

    def get_batch_shape(self, node: Node) -> Shape:
        """Return the shape of the output of `node` in this plan, including the batch axis."""
        if node.token_input:
            return (self.batch_size, self.padded_lengths[node.token_input], *node.shape[1:])
        return (self.batch_size, *node.shape)

    def get_padding_mask(self, node: Node) -> np.ndarray:
        """Return a mask that is False at the current batch's padding. It broadcasts to the node's output."""
        mask = np.arange(self.padded_lengths[node.token_input]) < self.lengths[node.token_input][:, None]
        return mask if node.tensor_spec.vocabulary else mask[..., None]

    def set_inputs(self, inputs: Mapping[str, np.ndarray], lengths: dict[str, np.ndarray]) -> None:
        """Copy a batch into the plan. `lengths` has the sequence lengths (N,) of each token input."""
        for name, sequence_lengths in lengths.items():
            self.lengths[name][:] = sequence_lengths
        for name, target in self.inputs.items():
            x = inputs[name]
            if name in lengths:
                target[:, : x.shape[1]] = x[:, : target.shape[1]]
                target[:, x.shape[1] :] = PADDING
            elif lengths and self.graph[name].token_input:
                target[...] = x[:, : target.shape[1]]
            elif x.size >= MIN_PARALLEL_COPY_SIZE and x.dtype == target.dtype and x.flags.c_contiguous:
                copy_fused(Prologue(x.reshape(-1, 1)), Epilogue(target))
            else:
                target[...] = x

    def create_context(self, node: Node, needs_grad: tuple[bool, ...]) -> LayerContext:
        """Return the state that the layer of `node` has in this plan."""
        lengths = self.lengths.get(node.padded_by)
        return LayerContext(self.training, needs_grad, lengths, self.lengths.get(node.memory_padded_by))

    def record_passes(self, input_gradient: bool) -> None:
        """Record the forward pass and, in training, the backward pass. See `Network` for the argument."""
        differentiable_inputs = []
        if input_gradient:
            differentiable_inputs = [
                name for name, node in self.subgraph.inputs.items() if not node.tensor_spec.vocabulary
            ]
        names_requiring_grad = self._propagate_needs_grad(differentiable_inputs)
        backward_stages = []
        if self.training:
            backward_stages = [stage for stage in self.stages if stage.output in names_requiring_grad]

        with self.record_launches(), contextlib.ExitStack() as stack:
            for stage in self.stages:
                stage.output_shape = self.get_batch_shape(stage.nodes[-1])
                for node in stage.nodes:
                    context = self.create_context(node, stage.needs_grad[: len(node.inputs)])
                    stack.enter_context(node.layer.bind_context(context))
                stack.callback(stage.release_arrays)
            for name, node in self.subgraph.inputs.items():
                self.inputs[name] = kernels.allocate_array(self.get_batch_shape(node), node.tensor_spec.dtype)
            self._record_forward(set(backward_stages))
            if self.training:
                self._record_backward(backward_stages, names_requiring_grad, differentiable_inputs)

    def _propagate_needs_grad(self, differentiable_inputs: list[str]) -> set[str]:
        """Set each stage's `needs_grad`. Return the values that depend on a trainable parameter or input."""
        names_requiring_grad = set(differentiable_inputs)
        for stage in self.stages:
            stage.needs_grad = tuple(name in names_requiring_grad for name in stage.inputs)
            if any(stage.needs_grad) or any(node.is_trainable for node in stage.nodes):
                names_requiring_grad.add(stage.output)
        return names_requiring_grad

    def _list_consumed_values(self, stages: list[Stage]) -> list[str]:
        """Return a value's name once for each use, as an output of the plan or as an input of `stages`."""
        names = list(self.subgraph.output_values.values())
        for stage in stages:
            names += stage.inputs
        return names

    def _record_forward(self, backward_stages: set[Stage]) -> None:
        """Record the forward pass, and set `outputs`. `backward_stages` keep their arrays for backward."""
        values = {name: Prologue(array) for name, array in self.inputs.items()}
        consumer_counts = Counter(self._list_consumed_values(self.stages))
        self.weights.record_value_copies()
        for name, array in self.inputs.items():
            self._record_visit(name, "activation", array)
        for stage in self.stages:
            self._start_stage(stage, "forward")
            has_backward = stage in backward_stages
            values[stage.output] = stage.forward([values[name] for name in stage.inputs], has_backward)
            if self.visitor:
                self._record_visit(stage.output, "activation", values[stage.output].materialize())
            if not has_backward:
                stage.release_arrays()
            # Dropping the last reference to a value returns its memory to the arena.
            consumer_counts.subtract(stage.inputs)
            for name in set(stage.inputs):
                if consumer_counts[name] == 0:
                    del values[name]
        self.outputs = {key: values[name].materialize() for key, name in self.subgraph.output_values.items()}

    def _record_backward(
        self, stages: list[Stage], names_requiring_grad: set[str], differentiable_inputs: list[str]
    ) -> None:
        """Record the backward pass of `stages`, and set `output_gradients` and `input_gradients`."""
        for key, output in self.outputs.items():
            self.output_gradients[key] = kernels.allocate_array(output.shape, self.graph.dtype)
        gradients = GradientAccumulator(self._list_consumed_values(stages))
        for stage in stages:
            stage.prepare_backward(gradients)

        self.begin_section(self.backward, Timer("", ""))
        self.weights.record_gradient_reset()
        for key, name in self.subgraph.output_values.items():
            if name in names_requiring_grad:
                gradients.add_gradient(name, Prologue(self.output_gradients[key]))
        for stage in reversed(stages):
            self._start_stage(stage, "backward")
            self._record_visit(stage.output, "gradient", gradients.partial_sums[stage.output])
            stage.backward(gradients)
            stage.release_arrays()

        self.begin_section(self.backward, Timer("", ""))
        self.weights.record_gradient_sums()
        for name in differentiable_inputs:
            self.input_gradients[name] = gradients.pop_gradient(name)
            self._record_visit(name, "gradient", self.input_gradients[name])

    def _start_stage(self, stage: Stage, phase: Phase) -> None:
        """Record the following kernels in the command list of `phase`, under the stage's timer."""
        commands = self.forward if phase == "forward" else self.backward
        timer = self.subgraph.timers[stage.output, phase] if self.training else Timer(stage.name, phase)
        self.begin_section(commands, timer)

    def _record_visit(self, name: str, tensor_kind: str, array: np.ndarray) -> None:
        """Record a call of the visitor, if there is one, with the "activation" or "gradient" of `name`."""
        if self.visitor:
            # A strong reference would form a cycle, and keep the plan's memory until a full collection.
            plan = weakref.proxy(self)
            record_call(
                Plan._call_visitor, plan, self.visitor, self.graph[name], tensor_kind, make_read_only(array)
            )

    def _call_visitor(self, visitor: Visitor, node: Node, tensor_kind: str, array: np.ndarray) -> None:
        """Pass `array` to `visitor` as floats. A padded batch becomes the rows of its valid positions."""
        array = array.astype(self.graph.dtype, copy=False)
        if node.token_input:
            mask = self.get_padding_mask(node)
            if not mask.all():
                array = array[mask.reshape(array.shape[:2])]
        visitor(node, tensor_kind, array)
