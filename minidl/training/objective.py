"""Pairs each output of a network with its loss (an `Objective`) and its task (in the `Pipeline`)."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from minidl.config import Config, OutputOptions, Section
from minidl.data import SOURCES, Pipeline
from minidl.data.mixing import MixedTargets
from minidl.errors import ConfigError, UserError
from minidl.network import Graph
from minidl.tasks import TASKS, select_task_type
from minidl.tasks.base import is_one_class_task
from minidl.training.losses import IGNORE_INDEX, LOSSES, Loss, SequenceLoss


class LossTargets(NamedTuple):
    """One output's validated targets for a batch."""

    values: np.ndarray
    """(N, *loss.target_shape)."""
    token_mask: np.ndarray | None = None
    """(N, length), False at padding. None if the output is not a padded sequence."""
    partner_values: np.ndarray | None = None
    """Under mixup or CutMix, the targets of the samples that were mixed in."""
    partner_fraction: float = 0.0

    def select_samples(self, indices: np.ndarray) -> LossTargets:
        token_mask = None if self.token_mask is None else self.token_mask[indices]
        partner_values = None if self.partner_values is None else self.partner_values[indices]
        return LossTargets(self.values[indices], token_mask, partner_values, self.partner_fraction)


@dataclasses.dataclass
class Objective:
    """One output's loss, and its weight in the total loss."""

    loss: Loss
    weight: float
    token_input: str
    """The name of the token input whose positions the output has, or ""."""
    config_error: str | None
    """Why the loss cannot apply to the output. It is raised only in training, as inference needs no loss."""

    def require_trainable(self) -> None:
        if self.config_error:
            raise ConfigError(self.config_error)

    def prepare_targets(self, targets: Any, inputs: Mapping[str, np.ndarray], batch_size: int) -> LossTargets:
        """Validate a batch's `targets`, given its `inputs` by name.

        Targets at padded positions may be anything, and may be truncated to the width of the token batch.
        """
        self.require_trainable()
        if not self.loss.takes_targets:
            targets = np.zeros((batch_size, *self.loss.target_shape), self.loss.dtype)
        if isinstance(targets, MixedTargets):
            values, partner_values = (self.loss.prepare_targets(array, batch_size) for array in targets[:2])
            return LossTargets(values, None, partner_values, targets.partner_fraction)
        if not self.token_input:
            return LossTargets(self.loss.prepare_targets(targets, batch_size))
        tokens = inputs[self.token_input]
        token_mask = np.zeros((batch_size, self.loss.output_shape[0]), bool)
        token_mask[:, : tokens.shape[1]] = tokens >= 0
        if isinstance(self.loss, SequenceLoss):
            return LossTargets(self.loss.prepare_targets(targets, batch_size), token_mask)
        targets = np.asarray(targets)
        has_sequence_shape = targets.shape[:2] in (token_mask.shape, tokens.shape)
        if token_mask.all() or not has_sequence_shape:  # the loss reports a wrong shape
            return LossTargets(self.loss.prepare_targets(targets, batch_size))
        padded_targets = np.zeros(token_mask.shape + targets.shape[2:], targets.dtype)
        if self.loss.link == "softmax" and targets.shape[2:] == (self.loss.class_count,):
            padded_targets[..., 0] = 1  # probabilities must sum to 1
        padded_targets[token_mask] = targets[token_mask[:, : targets.shape[1]]]
        return LossTargets(self.loss.prepare_targets(padded_targets, batch_size), token_mask)

    def compute_loss(
        self, output: np.ndarray, targets: LossTargets, gradient: np.ndarray | None
    ) -> tuple[float, float]:
        """Return the loss of `output` (N, ...) as (total, weight), and fill `gradient` unless it is None.

        Padded positions are excluded. A sequence `output` may have fewer positions than its targets.
        """
        values, token_mask, partner_values, _ = targets
        compute_loss = self.loss.compute_preserving_inputs
        if partner_values is not None:
            return self._compute_mixed_loss(output, targets, gradient)
        if token_mask is None:
            return compute_loss(output, values, gradient)
        if isinstance(self.loss, SequenceLoss):
            return self.loss.compute(output, values, gradient, token_mask.sum(1, dtype=np.int32))
        values = values[:, : output.shape[1]]
        token_mask = token_mask[:, : output.shape[1]]
        if self.loss.takes_labels and values.ndim < output.ndim:
            return compute_loss(output, np.where(token_mask, values.astype(np.int64), IGNORE_INDEX), gradient)

        # Continuous targets have no ignore index, so the unpadded positions are packed into one sample.
        packed_output = output[token_mask][None]
        packed_gradient = None if gradient is None else np.zeros_like(packed_output)
        loss = (0.0, 0.0)
        if packed_output.size:
            loss = compute_loss(packed_output, values[token_mask][None], packed_gradient)
        if gradient is not None and packed_gradient is not None:
            gradient[~token_mask] = 0
            gradient[token_mask] = packed_gradient[0]
        return loss

    def _compute_mixed_loss(
        self, output: np.ndarray, targets: LossTargets, gradient: np.ndarray | None
    ) -> tuple[float, float]:
        """Return the weighted mean of the losses against the samples' targets and against their partners'."""
        terms = [
            (targets.values, 1 - targets.partner_fraction),
            (targets.partner_values, targets.partner_fraction),
        ]
        mixed_total = mixed_weight = 0.0
        mixed_gradient = np.zeros_like(output)
        for values, fraction in terms:
            assert values is not None
            total, weight = self.loss.compute_preserving_inputs(output, values, gradient)
            mixed_total += fraction * total
            mixed_weight += fraction * weight
            if gradient is not None:
                mixed_gradient += fraction * weight * gradient
        if gradient is not None:
            np.divide(mixed_gradient, mixed_weight or 1, out=gradient)
        return mixed_total, mixed_weight

    def compute_subset_loss(
        self, output: np.ndarray, targets: LossTargets, gradient: np.ndarray, sample_indices: np.ndarray
    ) -> tuple[float, float]:
        """Return the loss over `sample_indices` alone, as (total, weight). The others get no gradient."""
        gradient.fill(0)
        if len(sample_indices) == 0:
            return 0.0, 0.0
        subset_targets = targets.select_samples(sample_indices)
        subset_gradient = gradient[sample_indices]
        loss = self.compute_loss(output[sample_indices], subset_targets, subset_gradient)
        gradient[sample_indices] = subset_gradient
        return loss


def create_objectives(config: Config, graph: Graph) -> dict[str, Objective]:
    """Return an objective for each output of `graph`, by name."""
    objectives = {}
    for name, node in graph.outputs.items():
        options = config.outputs.get(name) or OutputOptions()
        loss_section = options.loss or config.loss
        if not options.loss and options.task and "type" in options.task:
            loss_section = TASKS[options.task["type"]].loss
        loss = LOSSES.create(loss_section)
        config_error = _set_up_loss(loss, name, config, graph)
        objectives[name] = Objective(loss, options.weight, node.token_input, config_error)
    return objectives


def _set_up_loss(loss: Loss, output_name: str, config: Config, graph: Graph) -> str | None:
    """Set `loss` up for an output. Return an error message if it cannot train that output."""
    node = graph.outputs[output_name]
    try:
        loss.setup(node.shape, graph.dtype)
        loss.check_forward()
    except ValueError as error:
        if config.outputs:
            return config.source.format_error(f"outputs: {output_name}: loss: {error}", "outputs")
        return config.source.format_error(f"loss: {error}", "loss")
    is_ensemble = graph.ensemble.member_count > 1
    if is_ensemble and loss.link and graph[node.inputs[0]].layer.link == loss.link:
        message = (
            f"folds are averaged before the {loss.link}, which the loss includes; "
            f"remove it from {output_name!r}"
        )
        return config.source.format_error(message, "train")
    return None


def create_pipeline(config: Config, graph: Graph, objectives: Mapping[str, Objective]) -> Pipeline:
    """Return an unfitted pipeline with the outputs' tasks. An unnamed task follows from the loss."""
    output_names = _list_task_outputs(objectives)
    data_options = _get_task_data_options(config, output_names)
    tasks = {}
    for name in output_names:
        node = graph.outputs[name]
        link = objectives[name].loss.link
        section = _get_task_section(config, name, data_options, objectives[name].loss)
        if section is None:
            section = Section()
            section["type"] = select_task_type(None if data_options.get("reconstruct") else link, node.shape)
        section |= {"name": name, "shape": node.shape, "link": link}
        if data_options.get("classes"):
            section["classes"] = data_options["classes"]
        tasks[name] = TASKS.create(section)
    return Pipeline({name: node.tensor_spec for name, node in graph.inputs.items()}, tasks)


def _list_task_outputs(objectives: Mapping[str, Objective]) -> list[str]:
    """Return the outputs that are predicted and evaluated: those with targets, or else the first.

    The others are auxiliary losses, such as a VAE's KL term. They have no task, so the data ignores them.
    """
    names = [name for name, objective in objectives.items() if objective.loss.takes_targets]
    return names or list(objectives)[:1]


def list_inferred_outputs(config: Config, objectives: Mapping[str, Objective]) -> tuple[str, ...]:
    """Return the outputs whose task the config does not name, so that their targets may still change it."""
    output_names = _list_task_outputs(objectives)
    data_options = _get_task_data_options(config, output_names)
    if data_options.get("reconstruct"):
        return ()
    return tuple(
        name
        for name in output_names
        if _get_task_section(config, name, data_options, objectives[name].loss) is None
    )


def _get_task_data_options(config: Config, output_names: list[str]) -> Section:
    """Return the `data` options that describe the task. They apply only to a network with one output."""
    if not config.data or len(output_names) > 1:
        return Section()
    source_type = config.data.get("type", "")
    if source_type in SOURCES and SOURCES[source_type].task:
        return Section({"task": SOURCES[source_type].task, **config.data})
    return config.data


def _get_task_section(config: Config, output_name: str, data_options: Section, loss: Loss) -> Section | None:
    """Return a copy of the `task` section that the config or the `loss` gives an output, or None."""
    options = config.outputs.get(output_name) or OutputOptions()
    task = options.task or data_options.get("task") or loss.default_task
    section = Section(Section.from_value(task)) if task else None
    if loss.takes_targets or is_one_class_task((section or Section()).get("type")):
        return section
    return Section({"type": "unsupervised"})


def bind_pipeline(pipeline: Pipeline, graph: Graph, objectives: Mapping[str, Objective] | None) -> None:
    """Give `pipeline` the graph's input specs, and each task its token input and any loss in `objectives`."""
    pipeline.ports = {name: node.tensor_spec for name, node in graph.inputs.items()}
    pipeline.padded_by = {}
    for name, task in pipeline.tasks.items():
        padding_input = task.bind_token_input(graph.outputs[name].token_input)
        if padding_input:
            pipeline.padded_by[name] = padding_input
        if objectives is not None:
            task.bind_loss(objectives[name].loss)


def require_matching_pipeline(pipeline: Pipeline, graph: Graph) -> None:
    """Raise UserError unless the fitted `pipeline` has the names and shapes of the inputs and outputs."""
    outputs = {name: node for name, node in graph.outputs.items() if name in pipeline.tasks} or graph.outputs
    graph_shapes = [(name, node.shape) for name, node in (*graph.inputs.items(), *outputs.items())]
    pipeline_shapes = [(name, encoder.shape) for name, encoder in pipeline.encoders.items()]
    pipeline_shapes += [(name, task.shape) for name, task in pipeline.tasks.items()]
    if graph_shapes != pipeline_shapes:
        raise UserError(f"the pipeline is for {pipeline_shapes}, but the network has {graph_shapes}")
