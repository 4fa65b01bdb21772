"""`Model`: a predictor with its losses and its optimizer. `minidl.build`, `train` and `load` return one."""

import contextlib
import functools
import math
from collections.abc import Callable, Generator, Mapping
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minidl import plugins
from minidl.config import Config, load_config
from minidl.data import Pipeline
from minidl.errors import UserError
from minidl.inference import sampling
from minidl.inference.kernel_ridge import KernelRidge
from minidl.inference.predictor import Predictor, to_named_arrays
from minidl.kernels.recording import Timer
from minidl.layers import Parameter
from minidl.network import build_graph
from minidl.network.memory import require_memory
from minidl.network.plan import Plan, Visitor
from minidl.serialization.migration import FORMAT_VERSION, migrate_description
from minidl.serialization.model_file import ModelFile, StoredSplit, write_model_file
from minidl.training.objective import (
    LossTargets,
    Objective,
    bind_pipeline,
    create_objectives,
    create_pipeline,
    require_matching_pipeline,
)
from minidl.training.optimizers import OPTIMIZERS, Optimizer
from minidl.utils.files import PathLike
from minidl.utils.shapes import Arrays

type AllReduce = Callable[[np.ndarray], np.ndarray]
"""Returns the sum of an array over all ranks."""


class Model(Predictor):
    """A trainable network.

    `pipeline` is the fitted preprocessing; without one, inputs are used as they are. `stored_plugins` maps
    the plugin types that a model file recorded to their sources. Inference works without the plugins of the
    loss and the optimizer, which are required only when they are used.
    """

    def __init__(
        self,
        config: Config,
        seed: int = 0,
        dtype: DTypeLike = np.float32,
        fuse: bool = True,
        pipeline: Pipeline | None = None,
        stored_plugins: Mapping[str, str] | None = None,
    ) -> None:
        graph = build_graph(config, dtype, seed)
        self._stored_plugins = dict(stored_plugins or {})
        self._objectives: dict[str, Objective] | None = None
        if pipeline is None:
            self._objectives = create_objectives(config, graph)
            pipeline = create_pipeline(config, graph, self._objectives)
        else:
            require_matching_pipeline(pipeline, graph)
            if _are_plugins_loaded(self._stored_plugins, _get_loss_sections(config)):
                self._objectives = create_objectives(config, graph)
        bind_pipeline(pipeline, graph, self._objectives)
        super().__init__(config, graph, pipeline.add_default_encoders(), fuse)

        self.grads = self.network.grads
        self.step = 0
        """The number of updates so far."""
        self.stored_split = StoredSplit()
        """The split of the data that the model was trained on."""
        self.validated_file: ModelFile | None = None
        """If this model was refitted on its validation rows, the earlier model that held them out."""
        self._is_fused = fuse
        self._loss_timer = Timer("loss", "forward")
        self._update_timer = Timer("update", "")

    @property
    def objectives(self) -> dict[str, Objective]:
        """Each output's loss, by the output's name."""
        if self._objectives is None:
            _require_plugins(self._stored_plugins, _get_loss_sections(self.config), "this model's loss")
            self._objectives = create_objectives(self.config, self.graph)
            bind_pipeline(self.pipeline, self.graph, self._objectives)
        return self._objectives

    @functools.cached_property
    def optimizer(self) -> Optimizer:
        """The optimizer. It is created on first use, so inference does not allocate its state."""
        _require_plugins(self._stored_plugins, self.config.optimizer, "this model's optimizer")
        network = self.network
        matrix_shapes = {}
        l1_penalties = []
        for node in self.graph.live_nodes:
            is_hidden = node not in network.output_nodes.values() and not node.layer.takes_tokens
            for name, parameter in node.parameters.items():
                indices = network.slices.get(f"{node.name}.{name}")
                if indices is None:
                    continue
                if is_hidden and parameter.stored_axes:
                    column_count = parameter.shape[-1]
                    matrix_shapes[indices.start] = (parameter.size // column_count, column_count)
                if parameter.sparsity:
                    l1_penalties.append((indices, parameter.sparsity))
        optimizer = OPTIMIZERS.create(self.config.optimizer)
        optimizer.setup(network.values, self.grads, network.segments, matrix_shapes, l1_penalties)
        return optimizer

    @property
    def values(self) -> np.ndarray:
        """All trainable parameters, as one flat array. Writing to it changes the model."""
        return self.network.expose_values()

    def train_batch(self, x: Any, y: Any = None) -> float:
        """Run one training step on the inputs `x` (N, ...) and the targets `y`, and return the mean loss.

        Several inputs or outputs are dicts by layer name, without the outputs whose loss takes no targets.
        If the loss is not finite, nothing is updated.
        """
        with self._lock:
            total, weight = self.compute_gradients(x, y)
            if math.isfinite(total):
                self.update_weights(self.optimizer.lr)
        return total / (weight or 1)

    def compute_gradients(
        self,
        x: Any,
        y: Any,
        first_sample: int = 0,
        all_reduce: AllReduce | None = None,
        sample_folds: np.ndarray | None = None,
    ) -> tuple[float, float]:
        """Fill `grads` with the gradient of the loss, and return the loss as the ratio (total, weight).

        If the batch is one rank's partition, `first_sample` is its offset in the whole batch, and
        `all_reduce` sums over the ranks. Given `sample_folds` (N,), each ensemble member ignores its fold.
        """
        inputs = self._validate_inputs(x)
        targets = self._prepare_targets(y, inputs)
        with self._lock:
            self._set_random_counters(first_sample)
            plan = self.network.forward(inputs, True)
            start_time = perf_counter()
            loss = self._compute_loss(plan, targets, all_reduce, sample_folds)
            self._loss_timer.add_duration(perf_counter() - start_time)
            plan.backward.replay()
        return loss

    def join_empty_step(self, all_reduce: AllReduce) -> None:
        """Take part in the collective call of `compute_gradients`, on a rank whose partition is empty."""
        if len(self.network.output_nodes) > 1:
            all_reduce(np.zeros(len(self.network.output_nodes) + 1))

    def update_weights(self, lr: float) -> None:
        """Apply one optimizer step to `grads`, with the learning rate `lr`."""
        with self._lock:
            start_time = perf_counter()
            self.optimizer.update_weights(self.step + 1, lr)
            self.step += 1
            self.kernel_ridge = None
            self.network.invalidate_packed_weights()
            self._update_timer.add_duration(perf_counter() - start_time)

    def _set_random_counters(self, first_sample: int) -> None:
        """Key the counter-based random numbers, such as dropout's, to this step and this sample offset."""
        counters = self.graph.counters
        counters[1] = self.step
        counters[2] = first_sample

    @functools.cached_property
    def _targeted_objectives(self) -> dict[str, Objective]:
        return {
            name: objective for name, objective in self.objectives.items() if objective.loss.takes_targets
        }

    def _prepare_targets(self, y: Any, inputs: Arrays) -> dict[str, LossTargets]:
        """Return each output's targets as its loss takes them, from `y`: an array, or arrays by output."""
        objectives = self.objectives
        required = self._targeted_objectives
        targets = to_named_arrays(y, required, "outputs", objectives) if required else {}
        batch_size = len(next(iter(inputs.values())))
        return {
            name: objective.prepare_targets(targets.get(name), inputs, batch_size)
            for name, objective in objectives.items()
        }

    def _compute_loss(
        self,
        plan: Plan,
        targets: dict[str, LossTargets],
        all_reduce: AllReduce | None = None,
        sample_folds: np.ndarray | None = None,
    ) -> tuple[float, float]:
        """Return the loss of the plan's outputs as (total, weight), and fill its output gradients."""
        if len(plan.outputs) > 1:
            return self._compute_summed_loss(plan, targets, all_reduce, sample_folds)
        ((name, objective),) = self.objectives.items()
        gradient = plan.output_gradients[name]
        total, weight = objective.compute_loss(plan.outputs[name], targets[name], gradient)
        if objective.weight != 1:
            gradient *= objective.weight
        return objective.weight * total, weight

    def _compute_summed_loss(
        self,
        plan: Plan,
        targets: dict[str, LossTargets],
        all_reduce: AllReduce | None,
        sample_folds: np.ndarray | None,
    ) -> tuple[float, float]:
        """`_compute_loss` for several outputs or ensemble members. The weight is the sample count."""
        terms = []
        weights = []
        for name, objective in self.objectives.items():
            for fold, member_name in enumerate(self.graph.ensemble.get_member_names(name)):
                output = plan.outputs[member_name]
                gradient = plan.output_gradients[member_name]
                if sample_folds is None:
                    total, weight = objective.compute_loss(output, targets[name], gradient)
                else:
                    indices = np.flatnonzero(sample_folds != fold)
                    total, weight = objective.compute_subset_loss(output, targets[name], gradient, indices)
                terms.append((gradient, objective.weight, total))
                weights.append(weight)

        # Each term is a mean over its own weight in the whole batch, whereas the ranks' results are averaged
        # by their sample counts. The scale converts one normalization to the other.
        sample_count = float(len(output))
        sums = np.array([*weights, sample_count])
        if all_reduce is not None:
            sums = all_reduce(sums)
        *global_weights, global_sample_count = sums.tolist()
        loss = 0.0
        for term, weight, global_weight in zip(terms, weights, global_weights, strict=True):
            gradient, coefficient, total = term
            scale = coefficient * (global_sample_count / (global_weight or 1))
            gradient *= scale * weight / sample_count
            loss += scale * total
        return loss / self.graph.ensemble.member_count, sample_count

    @contextlib.contextmanager
    def use_averaged_weights(self) -> Generator[None]:
        """Inside the block, the weights are their moving average, if the optimizer keeps one."""
        if not self.optimizer.average:
            yield
            return
        with self._lock:
            try:
                with self.optimizer.use_averaged_weights():
                    self.network.invalidate_packed_weights()
                    yield
            finally:
                self.network.invalidate_packed_weights()

    def inspect_batch(
        self, x: Any, y: Any, visit: Visitor, first_sample: int = 0, input_gradient: bool = True
    ) -> None:
        """Repeat a training pass without fusion, calling `visit(node, "activation" or "gradient", array)`.

        `x` must be the network's inputs, not cached features. Weights, running statistics and `grads` are
        left unchanged. Without `input_gradient`, a frozen prefix has no backward pass.
        """
        inputs = self._validate_inputs(x)
        targets = self._prepare_targets(y, inputs)
        with self._lock:
            self._set_random_counters(first_sample)
            parameters = self.graph.get_parameters().values()
            arrays = [self.grads, *(parameter.value for parameter in parameters if not parameter.learned)]
            backups = [array.copy() for array in arrays]
            try:
                plan = self.network.create_inspection_plan(inputs, visit, input_gradient)
                plan.forward.replay()
                self._compute_loss(plan, targets)
                plan.backward.replay()
            finally:
                for array, backup in zip(arrays, backups, strict=True):
                    array[...] = backup

    def get_timers(self) -> list[Timer]:
        """Return the timers of a training step, in execution order."""
        timers = [timer for timer in self.network.timers.values() if timer.count]
        forward_count = sum(timer.phase == "forward" for timer in timers)
        return [*timers[:forward_count], self._loss_timer, *timers[forward_count:], self._update_timer]

    def get_optimizer_state(self) -> Arrays:
        """Return copies of the optimizer's arrays by SLOT.PARAMETER, in the layouts of `state_dict`."""
        with self._lock:
            slots = self._get_optimizer_slots()
            return {name: parameter.to_stored_layout(array) for name, (parameter, array) in slots.items()}

    def load_optimizer_state(self, arrays: Mapping[str, ArrayLike]) -> None:
        """Load the result of `get_optimizer_state`."""
        self._load_tensors(arrays, self._get_optimizer_slots())

    def _get_optimizer_slots(self) -> dict[str, tuple[Parameter, np.ndarray]]:
        """Return each parameter with a flat view of its optimizer state, by SLOT.PARAMETER."""
        parameters = self.graph.get_parameters()
        slots = {}
        for slot_name, state in self.optimizer.state.items():
            for name, indices in self.network.slices.items():
                slots[f"{slot_name}.{name}"] = (parameters[name], state[indices])
        return slots

    def sample(
        self, prompt: str = "", length: int = 500, temperature: float = 0.8, seed: int | None = None
    ) -> str:
        """Return `prompt` followed by `length` characters sampled from a character-level language model."""
        with self._lock:
            return prompt + "".join(sampling.generate_text(self, prompt, length, temperature, seed))

    def get_evaluation_model(self) -> Model:
        """Return the model that has not been trained on the held-out rows of `stored_split`.

        That is this model, unless it was refitted on its validation rows.
        """
        if self.validated_file is None:
            return self
        return Model.from_model_file(self.validated_file, "the validated model")

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        """Write a model file, which `minidl.load` and every command accept."""
        write_model_file(Path(path), self.to_model_file(self.state_dict()), "save", overwrite)

    def to_model_file(self, weights: Arrays) -> ModelFile:
        """Return the contents of a model file for this model with the given `weights`."""
        description = {"config": self.config.to_dict(), "pipeline": self.pipeline.to_dict()}
        description["plugins"] = self._stored_plugins | plugins.find_required_plugins(description)
        kernel_ridge = self.kernel_ridge._asdict() if self.kernel_ridge else {}
        return ModelFile(description, weights, {}, self.stored_split, self.validated_file, kernel_ridge)

    @classmethod
    def from_model_file(cls, contents: ModelFile, path: PathLike) -> Model:
        """Build the model that `contents` describes. `path` names the file in errors."""
        description = contents.description
        stored_plugins = description.get("plugins")
        if not isinstance(stored_plugins, dict):
            stored_plugins = {}
        with _translate_description_errors(path):
            inference_sections = [description["pipeline"], description["config"]["layers"]]
        _require_plugins(stored_plugins, inference_sections, path)
        with _translate_description_errors(path):
            config = load_config(dict(description["config"]))
            require_memory(build_graph(config), 1)
            pipeline = Pipeline.from_dict(description["pipeline"]) if description["pipeline"] else None
            model = cls(config, config.train.seed, pipeline=pipeline, stored_plugins=stored_plugins)
            model.load_state_dict(contents.weights)
            if contents.kernel_ridge:
                model.kernel_ridge = KernelRidge(**contents.kernel_ridge)
        model.stored_split = contents.split
        model.validated_file = contents.validated
        return model

    def __getstate__(self) -> dict[str, Any]:
        """Return the state for pickle and deepcopy. Plans point into this model's memory, so are omitted."""
        with self._lock:
            has_optimizer = "optimizer" in vars(self)
            validated = self.validated_file
            return {
                "format": FORMAT_VERSION,
                **self.to_model_file({}).description,
                "options": (int(self.graph.counters[0]), self.graph.dtype, self._is_fused),
                "arrays": (self.state_dict(), self.get_optimizer_state() if has_optimizer else {}),
                "progress": (self.step, self.optimizer.lr if has_optimizer else None),
                "split": tuple(self.stored_split),
                "validated": validated and (validated.description, validated.weights),
                "kernel_ridge": (self.kernel_ridge, validated.kernel_ridge if validated else {}),
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = migrate_description({"format": 2} | state)  # pickles had no format key before format 3
        seed, dtype, fuse = state["options"]
        pipeline = Pipeline.from_dict(state["pipeline"])
        Model.__init__(self, load_config(state["config"]), seed, dtype, fuse, pipeline, state.get("plugins"))
        weights, optimizer_state = state["arrays"]
        self.load_state_dict(weights)
        self.step, lr = state["progress"]
        if lr is not None:
            self.load_optimizer_state(optimizer_state)
            self.optimizer.lr = lr
        self.stored_split = StoredSplit(*state.get("split", ()))
        self.kernel_ridge, validated_kernel_ridge = state.get("kernel_ridge", (None, {}))
        if state.get("validated"):
            description, validated_weights = state["validated"]
            description = migrate_description({"format": state["format"]} | description)
            self.validated_file = ModelFile(
                description, validated_weights, {}, self.stored_split, None, validated_kernel_ridge
            )


def _get_loss_sections(config: Config) -> list[Any]:
    return [config.loss, *(options.loss for options in config.outputs.values())]


def _require_plugins(stored_plugins: Mapping[str, str], sections: Any, subject: PathLike) -> None:
    """Raise UserError, naming `subject`, if a type in `sections` is a stored plugin that is not loaded."""
    type_names = plugins.iterate_type_names(sections)
    required = {name: stored_plugins[name] for name in type_names if name in stored_plugins}
    plugins.require_plugins(required, subject)


def _are_plugins_loaded(stored_plugins: Mapping[str, str], sections: Any) -> bool:
    try:
        _require_plugins(stored_plugins, sections, "")
    except UserError:
        return False
    return True


@contextlib.contextmanager
def _translate_description_errors(path: PathLike) -> Generator[None]:
    """Turn the errors of a well-formed model file with invalid contents into one that names `path`."""
    try:
        yield
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} does not describe a model that can be built: {error}") from None
