"""A network with its pipeline, for inference. It has no loss and no optimizer."""

import copy
import dataclasses
import functools
import html
import math
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minidl import kernels
from minidl.config import Config
from minidl.data import SOURCES, Pipeline, Source
from minidl.diagnostics import Severity, collect_diagnostics
from minidl.errors import UserError
from minidl.inference.flip import average_over_flip
from minidl.inference.kernel_ridge import KernelRidge
from minidl.inference.prediction import LayerOutputTask, PredictionStream, configure_tasks
from minidl.layers import Parameter
from minidl.network import Graph, Network, Node
from minidl.network.tokens import PADDING
from minidl.utils import system
from minidl.utils.files import PathLike
from minidl.utils.names import format_names
from minidl.utils.shapes import Arrays

CACHED_VALUE_COUNT = 2**18  # a layer's output of this size stays in a core's L2 cache
# A batch is worth growing until its activations are this multiple of the weights, which each batch reloads.
ACTIVATIONS_PER_WEIGHT = 32
MAX_AMORTIZING_BATCH_SIZE = 64
# Inputs of up to this many values are predicted in large batches, which amortizes Python's overhead.
MAX_SMALL_INPUT_SIZE = 256
SMALL_INPUT_BATCH_SIZE = 512
MIN_PARTITIONED_BATCH_SIZE = 256  # from which each ensemble member is run on its own fold only


def compute_thread_batch_size(graph: Graph) -> int:
    """Return the samples that a thread runs at a time: few enough for its cache, given the weights' cost."""
    output_sizes = [math.prod(node.shape) for node in graph.live_nodes]
    weight_count = sum(parameter.size for parameter in graph.get_parameters().values())
    cached_size = CACHED_VALUE_COUNT // max(output_sizes)
    amortizing_size = min(
        MAX_AMORTIZING_BATCH_SIZE, ACTIVATIONS_PER_WEIGHT * weight_count // sum(output_sizes)
    )
    # A power of two divides the usual batch sizes, so that they need only one plan.
    return 2 ** round(math.log2(max(cached_size, amortizing_size, 1)))


class Predictor:
    """Arrays are channels-last. Several inputs or outputs are a dict by layer name; one is a bare array.

    Calls from several threads are serialized.
    """

    def __init__(self, config: Config, graph: Graph, pipeline: Pipeline, fuse: bool = True) -> None:
        self.config = config
        self.graph = graph
        self.pipeline = pipeline
        # By output, the node that its task reads: the one before a final softmax or sigmoid, if any.
        self.task_nodes = {
            name: graph.get_logit_node(name, task.link) for name, task in pipeline.tasks.items()
        }
        # Likewise for each loss. An auxiliary loss, which takes no targets, has no task.
        self.loss_nodes = graph.outputs | self.task_nodes
        trained_nodes = self.loss_nodes
        if graph.ensemble.member_count > 1:  # each member has its own loss
            trained_nodes = {}
            for name in graph.outputs:
                trained_nodes |= graph.get_member_nodes(name)
        self.network = Network(graph, trained_nodes, fuse)
        self.kernel_ridge: KernelRidge | None = None
        """What `train.kernel_ridge` blends into the tasks' outputs. Changing the weights discards it."""
        self._thread_batch_size = compute_thread_batch_size(graph)
        self._input_nodes_by_outputs: dict[tuple[Node, ...], dict[str, Node]] = {}
        self._source_with_options: tuple[Source, Any] = (Source(), None)
        self._lock = threading.RLock()
        _predictors.add(self)

    def forward(self, x: Any, layer: str | None = None) -> Any:
        """Return the outputs, or that of `layer`, for the encoded batch `x` in inference mode.

        A dict `x` may also give the outputs of inner layers, such as a VAE's code. The pass then starts
        there, and returns the outputs that depend on them.
        """
        nodes = self.graph.outputs if layer is None else self._resolve_layer(layer)
        if isinstance(x, dict) and not x.keys() <= self.graph.inputs.keys():
            x, nodes = self._resolve_inner_inputs(x, nodes)
        outputs = self.run_nodes(x, nodes)
        return outputs if len(outputs) > 1 else outputs.popitem()[1]

    def _resolve_inner_inputs(
        self, batches: Mapping[str, Any], outputs: dict[str, Node]
    ) -> tuple[Arrays, dict[str, Node]]:
        """Return the validated `batches` by node name, and those of `outputs` that are computed from them."""
        graph = self.graph
        given_nodes = {name: self._resolve_layer(name)[name] for name in batches}
        inner_nodes = [node for node in given_nodes.values() if node.inputs]
        downstream = {
            name: node
            for name, node in outputs.items()
            if not set(inner_nodes).isdisjoint(graph.find_ancestors([node], inner_nodes))
        }
        used_nodes = graph.find_ancestors(downstream.values(), inner_nodes)
        unused = [
            name for name, node in given_nodes.items() if name not in graph.inputs and node not in used_nodes
        ]
        if unused:
            raise UserError(f"{format_names(list(outputs))} would not use the given {format_names(unused)}")
        required = self.network.get_subgraph(downstream, inner_nodes).inputs
        given_names = {node.name: name for name, node in given_nodes.items()}
        if missing := [name for name in required if name not in given_names]:
            raise UserError(
                f"to compute {format_names(list(downstream))} from {format_names(list(batches))}, "
                f"give {format_names(missing)} too, or select one output with `layer`"
            )
        nodes = {given_names[name]: graph[name] for name in required}
        arrays = _validate_batches(batches, nodes)
        return {node.name: arrays[name] for name, node in nodes.items()}, downstream

    def compute_task_outputs(
        self, inputs: Any, sample_folds: np.ndarray | None = None, nodes: dict[str, Node] | None = None
    ) -> Arrays:
        """Return the outputs (N, ...) that the tasks interpret, such as logits, for encoded `inputs`.

        With `sample_folds` (N,), each comes from the ensemble member that was not trained on its sample.
        `nodes` is `task_nodes` or `loss_nodes`.
        """
        nodes = nodes or self.task_nodes
        if self.config.train.mirrored:
            compute_outputs = functools.partial(
                self._compute_ensemble_outputs, sample_folds=sample_folds, nodes=nodes
            )
            return average_over_flip(compute_outputs, self._validate_inputs(inputs), self.pipeline.tasks)
        outputs = self._compute_ensemble_outputs(inputs, sample_folds, nodes)
        if self.kernel_ridge:
            (features,) = self._validate_inputs(inputs, may_be_empty=True).values()
            (name,) = outputs
            outputs[name] = self.kernel_ridge.blend_outputs(features, outputs[name], sample_folds)
        return outputs

    def _compute_ensemble_outputs(
        self, inputs: Any, sample_folds: np.ndarray | None, nodes: dict[str, Node]
    ) -> Arrays:
        """Return the outputs of `nodes`: out of fold if `sample_folds` (N,) is given, and else averaged."""
        if sample_folds is None:
            return self.run_nodes(inputs, nodes)
        if len(sample_folds) >= MIN_PARTITIONED_BATCH_SIZE and not self._has_shared_layers:
            return self._run_members_on_folds(self._validate_inputs(inputs), sample_folds, nodes)
        member_outputs = self.run_nodes(inputs, self.network.output_nodes)
        return {
            name: self.graph.ensemble.select_out_of_fold(member_outputs, name, sample_folds) for name in nodes
        }

    def _run_members_on_folds(
        self, inputs: Arrays, sample_folds: np.ndarray, nodes: dict[str, Node]
    ) -> Arrays:
        """Return the out-of-fold outputs of `nodes`, running each member on the samples of its fold alone."""
        outputs = {
            name: np.empty((len(sample_folds), *node.shape), self.graph.dtype) for name, node in nodes.items()
        }
        for fold in np.unique(sample_folds).tolist():
            indices = np.flatnonzero(sample_folds == fold)
            padded_indices = np.resize(indices, 2 ** (len(indices) - 1).bit_length())  # so that plans are few
            members = {name: list(self.graph.get_member_nodes(name).values())[fold] for name in nodes}
            batch = {name: array[padded_indices] for name, array in inputs.items()}
            for name, output in self.run_nodes(batch, members).items():
                outputs[name][indices] = output[: len(indices)]
        return outputs

    @functools.cached_property
    def _has_shared_layers(self) -> bool:
        """Whether ensemble members share a frozen prefix, which is cheapest in one pass over a batch."""
        return not self.graph.find_constant_nodes() <= self.graph.inputs.keys()

    def run_nodes(self, inputs: Any, nodes: dict[str, Node] | None) -> Arrays:
        """Return the outputs (N, ...) of `nodes` (by default, the trained ones). Padded positions are 0."""
        requested_nodes = None if nodes == self.network.output_nodes else nodes
        nodes = requested_nodes or self.network.output_nodes
        inputs = self._validate_inputs(inputs, requested_nodes, may_be_empty=True)
        sample_count = len(next(iter(inputs.values())))
        batch_size = self._thread_batch_size * kernels.get_settings().threads
        outputs = {
            name: np.empty((sample_count, *node.shape), node.tensor_spec.dtype)
            for name, node in nodes.items()
        }
        with self._lock:
            for start in range(0, sample_count, batch_size):
                rows = slice(start, start + batch_size)
                batch = inputs
                if sample_count > batch_size:
                    batch = {name: array[rows] for name, array in inputs.items()}
                plan = self.network.forward(batch, False, requested_nodes, start)
                for name, output in plan.outputs.items():
                    node = nodes[name]
                    destination = outputs[name][rows]
                    if node.token_input:
                        destination[...] = PADDING if node.tensor_spec.vocabulary else 0
                        np.copyto(
                            destination[:, : output.shape[1]], output, where=plan.get_padding_mask(node)
                        )
                    else:
                        destination[...] = output
        return outputs

    def predict(
        self,
        inputs: Any,
        layer: str | None = None,
        force: bool = False,
        *,
        keep: str | Sequence[str] = (),
        threshold: float | None = None,
        interval: float | None = None,
    ) -> Any:
        """Return a `Prediction` for raw arrays, rows or paths; for several outputs, a dict of them.

        With `layer`, the predictions are that layer's output. Inputs that mostly lie far outside the
        training data are rejected, unless `force` is true. `keep` names columns of a table to copy.
        `threshold` is the probability from which the second of two classes, or a label, is predicted.
        `interval` is the coverage of a regression's conformal intervals, such as 0.9.
        """
        with collect_diagnostics(propagate=True) as diagnostics:
            stream = self.stream_predictions(inputs, layer, force, keep, threshold, interval)
            results = stream.gather_predictions()
        for result in results.values():
            result.notes = [str(entry) for entry in diagnostics if entry.severity is not Severity.INFO]
        return results if len(results) > 1 else results.popitem()[1]

    def write_predictions(self, inputs: Any, out: PathLike, overwrite: bool = False, **options: Any) -> None:
        """Write what `minidl predict --out` does, such as a CSV or .xlsx file. `options` are `predict`'s."""
        from minidl.inference.writing import write_predictions

        items = inputs if isinstance(inputs, list | tuple) else [inputs]
        input_paths = [os.fspath(item) for item in items if isinstance(item, str | os.PathLike)]
        write_predictions(self.stream_predictions(inputs, **options), input_paths, Path(out), overwrite)

    def stream_predictions(
        self,
        inputs: Any,
        layer: str | None = None,
        force: bool = False,
        keep: str | Sequence[str] = (),
        threshold: float | None = None,
        interval: float | None = None,
    ) -> PredictionStream:
        """Return the stream of what `predict` returns at once."""
        pipeline = self.pipeline
        compute_outputs: Any = self.compute_task_outputs
        if layer is not None:
            compute_outputs = functools.partial(self.run_nodes, nodes=self._resolve_layer(layer))
            pipeline = dataclasses.replace(pipeline, tasks={layer: LayerOutputTask(name=layer)})
        pipeline = configure_tasks(pipeline, threshold, interval)
        batch_size = self.config.train.batch_size
        if self._has_small_inputs:
            batch_size = max(batch_size, SMALL_INPUT_BATCH_SIZE)
        keep = [keep] if isinstance(keep, str) else list(keep)
        manifest = self.get_source().read_new(inputs, pipeline)
        return PredictionStream(manifest, pipeline, compute_outputs, batch_size, force, keep)

    def get_source(self) -> Source:
        """Return the source that reads new inputs. It is validated again only when `config.data` changes."""
        source, cached_options = self._source_with_options
        options = self.config.data
        if options != cached_options:
            # The encoders can read new inputs by themselves, so a plugin's source need not be loaded.
            source = SOURCES.create(options) if options and options["type"] in SOURCES else Source()
            self._source_with_options = source, copy.deepcopy(options)
        return source

    @functools.cached_property
    def _has_small_inputs(self) -> bool:
        return all(math.prod(node.shape) <= MAX_SMALL_INPUT_SIZE for node in self.graph.inputs.values())

    def _resolve_layer(self, layer: str) -> dict[str, Node]:
        """Return `{layer: node}`. The name of a block stands for its last layer."""
        return {layer: self.graph.nodes_by_layer[self.graph.resolve_layer_names(layer)[-1]]}

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name} {node.shape}" for name, node in self.graph.inputs.items())
        outputs = ", ".join(f"{name} ({task.type})" for name, task in self.pipeline.tasks.items())
        parameter_count = sum(node.parameter_count for node in self.graph.nodes)
        return f"<minidl model: {inputs} -> {outputs}; {parameter_count:,} parameters>"

    def _repr_html_(self) -> str:
        """Return a table of the layers for Jupyter. Of an ensemble, it shows the first member."""
        ensemble = self.graph.ensemble
        rows = {"": "<th>layer</th><th>type</th><th>output</th><th>parameters</th>"}
        for node in self.graph.nodes:
            name = ensemble.get_config_name(node.name)
            cells = (name, node.layer.type, "x".join(map(str, node.shape)), f"{node.parameter_count:,}")
            rows.setdefault(name, "".join(f"<td>{html.escape(cell)}</td>" for cell in cells))
        table = "".join(f"<tr>{row}</tr>" for row in rows.values())
        if ensemble.member_count > 1:
            table = f"<caption>one of {ensemble.member_count} models in an ensemble</caption>{table}"
        return f"<details><summary>{html.escape(repr(self)[1:-1])}</summary><table>{table}</table></details>"

    def state_dict(self) -> Arrays:
        """Return copies of the parameters and running statistics, with PyTorch's names and layouts."""
        with self._lock:
            return {
                name: parameter.to_stored_layout() for name, parameter in self.graph.get_parameters().items()
            }

    def load_state_dict(self, arrays: Mapping[str, ArrayLike]) -> None:
        """Load all `arrays`, or raise a UserError that lists each mismatch and change nothing."""
        arrays = {name: array for name, array in arrays.items() if not name.endswith(".num_batches_tracked")}
        parameters = self.graph.get_parameters()
        self._load_tensors(
            arrays, {name: (parameter, parameter.value) for name, parameter in parameters.items()}
        )
        self.kernel_ridge = None

    def _load_tensors(
        self, tensors: Mapping[str, ArrayLike], destinations: dict[str, tuple[Parameter, np.ndarray]]
    ) -> None:
        """Copy each of `tensors` into its destination array, converting it to that parameter's layout."""
        arrays = {name: np.asarray(tensor) for name, tensor in tensors.items()}
        errors = [f"missing: {name}" for name in destinations if name not in arrays]
        for name, array in arrays.items():
            if name not in destinations:
                errors.append(f"unused: {name}")
                continue
            shape = destinations[name][0].stored_shape
            if array.shape != shape or array.dtype.kind not in "fiu":
                errors.append(f"{name} must be numbers of shape {shape}, not {array.dtype} of {array.shape}")
        if errors:
            raise UserError("the weights do not fit this network:\n  " + "\n  ".join(errors))
        with self._lock:
            for name, (parameter, destination) in destinations.items():
                parameter.load_stored_array(arrays[name], destination)
            self.network.invalidate_packed_weights()

    def _validate_inputs(
        self, inputs: Any, nodes: dict[str, Node] | None = None, may_be_empty: bool = False
    ) -> Arrays:
        """Return the `inputs` that `nodes` (by default, all) need, by name, with their shapes checked."""
        if self._has_cached_features(inputs):
            return inputs
        input_nodes = self._find_input_nodes(tuple(nodes.values())) if nodes else self.graph.inputs
        named_inputs = to_named_arrays(inputs, input_nodes, "inputs", self.graph.inputs)
        arrays = _validate_batches(named_inputs, input_nodes)
        if not may_be_empty and not len(next(iter(arrays.values()))):
            raise UserError("the batch has no samples")
        return arrays

    def _find_input_nodes(self, nodes: tuple[Node, ...]) -> dict[str, Node]:
        """Return the inputs that `nodes` depend on, by name."""
        if nodes not in self._input_nodes_by_outputs:
            ancestors = self.graph.find_ancestors(nodes)
            self._input_nodes_by_outputs[nodes] = {node.name: node for node in ancestors if not node.inputs}
        return self._input_nodes_by_outputs[nodes]

    def _has_cached_features(self, inputs: Any) -> bool:
        """Return whether `inputs` has hidden nodes' outputs, as training caches them for a frozen prefix."""
        if not isinstance(inputs, dict) or inputs.keys() <= self.graph.inputs.keys():
            return False
        return inputs.keys() <= self._node_names

    @functools.cached_property
    def _node_names(self) -> set[str]:
        return {node.name for node in self.graph.nodes}


def _validate_batches(batches: Mapping[str, Any], nodes: dict[str, Node]) -> Arrays:
    """Return the batch of each of `nodes`, by name. They must have equally many samples."""
    arrays = {}
    sample_count = None
    for name, node in nodes.items():
        array = arrays[name] = _validate_batch(np.asarray(batches[name]), name, node)
        if sample_count not in (None, len(array)):
            raise UserError(f"the input {name!r} has {len(array)} samples, not {sample_count} as before it")
        sample_count = len(array)
    return arrays


def _validate_batch(batch: np.ndarray, input_name: str, node: Node) -> np.ndarray:
    """Return `batch`, or raise a UserError if it is not (N, *node.shape) numbers. Tokens may be fewer."""
    shape = node.shape
    is_short_sequence = node.tensor_spec.vocabulary and batch.ndim == 2 and 0 < batch.shape[1] < shape[0]
    if batch.shape[1:] != shape and not is_short_sequence:
        expected = ", ".join(map(str, ("N", *shape)))
        hint = "; channels come last" if batch.shape[1:] == (shape[-1], *shape[:-1]) else ""
        raise UserError(f"layer {input_name!r} takes a batch of shape ({expected}), not {batch.shape}{hint}")
    if batch.dtype.kind not in "fiub":
        raise UserError(f"the inputs must be real numbers, not {batch.dtype}")
    return batch


def to_named_arrays(
    arrays: Any, required: Mapping[str, Any], subject: str, allowed: Mapping[str, Any]
) -> Mapping[str, Any]:
    """Return `arrays` as a mapping with every `required` name, and beyond those only `allowed` ones.

    A bare array is accepted where one name is required. `subject` is "inputs" or "outputs", for errors.
    """
    if isinstance(arrays, np.ndarray) or not isinstance(arrays, Mapping):
        if len(required) == 1:
            (name,) = required
            return {name: arrays}
        raise UserError(
            f"the network has several {subject}, so give a dict with {format_names(list(required))}"
        )
    if not required.keys() <= arrays.keys() <= allowed.keys() | required.keys():
        raise UserError(
            f"the network's {subject} are {format_names(list(required))}, not {format_names(list(arrays))}"
        )
    return arrays


# A fork waits for the calls in other threads. Otherwise its child would inherit a lock that nobody releases.
_predictors: weakref.WeakSet[Predictor] = weakref.WeakSet()
_acquired_locks: list[Any] = []


def _acquire_locks() -> None:
    for predictor in sorted(_predictors, key=id):
        predictor._lock.acquire()
        _acquired_locks.append(predictor._lock)


def _release_locks() -> None:
    while _acquired_locks:
        _acquired_locks.pop().release()


system.register_fork_handlers(
    before=_acquire_locks, after_in_parent=_release_locks, after_in_child=_release_locks
)
