"""Stages that run several layers in fewer passes over memory than the layers would take separately."""

from dataclasses import replace
from typing import Any

import numpy as np

from minidl import kernels
from minidl.kernels.fusion import (
    Epilogue,
    Prologue,
    allocate_sums,
    copy_fused,
    create_placeholder,
    store_bias_gradient,
)
from minidl.layers.traits import (
    Addition,
    ChannelAffine,
    EpilogueActivation,
    InputProjection,
    Operator,
    Rectifier,
    TableLookup,
)
from minidl.network.gradients import GradientAccumulator
from minidl.network.node import Node
from minidl.network.stages import LayerStage, Stage

# Projecting an embedding table is faster than projecting the batch from this many tokens for each table row.
MIN_TOKENS_PER_TABLE_ROW = 2


def is_residual_addition(node: Node) -> bool:
    return isinstance(node.layer, Addition) and len(node.inputs) == 2


def has_traced_kernels(node: Node) -> bool:
    return bool(node.layer.traced) and not node.layer.traced.runs_in_numpy


def _is_traced_activation(node: Node) -> bool:
    return has_traced_kernels(node) and node.layer.traced.properties.is_activation


class OperatorStage(Stage):
    """An operator, a normalization, a residual addition and an activation, in that order and each optional.

    `inputs` holds the main input, then the residual if there is one.

    In training, batch normalization needs statistics of the whole batch before it can produce any value. So
    the operator's epilogue accumulates them, and the stage returns a prologue that the next operator applies
    as it reads. The backward pass is symmetric: the epilogue of the next operator masks the gradient and
    accumulates its sums, and this operator reads its gradient through a prologue.
    """

    def __init__(self, node: Node, inputs: list[str]) -> None:
        super().__init__([node], inputs)
        layer = node.layer
        self.operator: Operator | None = layer if isinstance(layer, Operator) else None
        self.norm = layer if isinstance(layer, ChannelAffine) else None
        self.clamp_max = layer.clamp_max if isinstance(layer, Rectifier) else 0  # 0 means no ReLU
        self.function: Any = layer.function if isinstance(layer, EpilogueActivation) else None
        if _is_traced_activation(node):
            self.function = layer.traced
        elif has_traced_kernels(node):
            self.operator = layer.traced
        # The layer whose bias this stage adds. For max pooling, it can be the previous stage's operator.
        self.bias_owner = self.operator
        self._clear_arrays()

    def _clear_arrays(self) -> None:
        self._operator_input: Any = None
        self._norm_input: Any = None
        self._relu_output: Prologue | None = None
        self._derivatives: np.ndarray | None = None  # of `function`
        self._gradient_sums: np.ndarray | None = None  # (2, channels)

    def release_arrays(self) -> None:
        super().release_arrays()
        self._clear_arrays()

    @property
    def has_activation(self) -> bool:
        return bool(self.clamp_max or self.function)

    @property
    def has_residual(self) -> bool:
        return len(self.inputs) > 1

    def try_append_node(self, node: Node, input_names: list[str]) -> bool:
        """Fuse `node`, the only consumer of this stage, if the order allows. Return whether it did."""
        layer = node.layer
        if self.has_activation:
            return False
        if isinstance(layer, ChannelAffine) and not (self.norm or self.has_residual):
            self.norm = layer
        elif is_residual_addition(node) and not self.has_residual:
            residual_name = input_names[1] if input_names[0] == self.output else input_names[0]
            self.inputs = [*self.inputs, residual_name]
        elif isinstance(layer, Rectifier):
            self.clamp_max = layer.clamp_max
        elif isinstance(layer, EpilogueActivation):
            self.function = layer.function
        elif _is_traced_activation(node):
            self.function = layer.traced
        else:
            return False
        self.nodes.append(node)
        return True

    def forward(self, inputs: list[Prologue], has_backward: bool) -> Prologue:
        x = inputs[0]
        batch_size = len(x.values)
        dtype = x.values.dtype
        residual = inputs[1].materialize() if self.has_residual else None
        operator = self.operator
        if operator and operator.keeps_inputs:
            self._operator_input = x.copy_without_cache()
        else:
            self._operator_input = Prologue(create_placeholder(x.values.shape, dtype))

        scale = None
        shift = None
        if self.bias_owner and self.bias_owner.output_bias:
            shift = self.bias_owner.output_bias.value
        if self.norm and (has_backward or self.norm.uses_batch_statistics(batch_size)):
            sums = self._compute_norm_input(x, self.norm.uses_batch_statistics(batch_size))
            scale, shift = self.norm.compute_coefficients(batch_size, sums, shift)
            if residual is None and not self.function:
                return self._save_relu_output(Prologue(self._norm_input, scale, shift, self.clamp_max))
            x = Prologue(self._norm_input)
            operator = None  # it has already run
        elif self.norm:
            scale, shift = self.norm.compute_coefficients(batch_size, None, shift)

        if _is_traced_activation(self.nodes[-1]):
            return self._apply_traced_activation(
                operator, x, Epilogue(None, scale, shift, residual), has_backward
            )

        y = kernels.allocate_array(self.output_shape, dtype)
        if self.function and has_backward:
            self._derivatives = kernels.allocate_array(self.output_shape, dtype)
        epilogue = Epilogue(y, scale, shift, residual, self.clamp_max, self.function, self._derivatives)
        if operator:
            operator.forward_fused(x, epilogue)
        else:
            copy_fused(x, epilogue)
        return self._save_relu_output(Prologue(y))

    def _apply_traced_activation(
        self, operator: Operator | None, x: Prologue, epilogue: Epilogue, has_backward: bool
    ) -> Prologue:
        """Run `operator` if there is one, then `epilogue`, which has no array yet, and the activation."""
        if operator:
            epilogue.values = kernels.allocate_array(self.output_shape, x.values.dtype)
            operator.forward_fused(x, epilogue)
            x = Prologue(epilogue.values)
        elif self.norm or self.has_residual:
            x = Prologue(x.materialize(), epilogue.scale, epilogue.shift, addend=epilogue.addend)
        y, self._derivatives = self.function.launch_activation(x, has_backward)
        return Prologue(y)

    def _compute_norm_input(self, x: Prologue, needs_sums: bool) -> np.ndarray | None:
        """Store the normalization's input. If `needs_sums`, return its sum and sum of squares."""
        sums = allocate_sums(self.output_shape[-1]) if needs_sums else None
        if self.operator:
            self._norm_input = kernels.allocate_array(self.output_shape, x.values.dtype)
            self.operator.forward_fused(x, Epilogue(self._norm_input, sums=sums))
        else:
            self._norm_input = x.materialize()
            if needs_sums:
                copy_fused(Prologue(self._norm_input), Epilogue(None, sums=sums))
        return sums

    def _save_relu_output(self, output: Prologue) -> Prologue:
        """Keep `output` as the gradient's mask if the stage ends in a ReLU, and return it."""
        if self.clamp_max:
            self._relu_output = replace(output, relu_max=self.clamp_max)
        return output

    def _get_bias_grad(self) -> np.ndarray | None:
        if self.bias_owner is None:
            return None
        return self.bias_owner.get_grad(self.bias_owner.output_bias)

    def prepare_backward(self, gradients: GradientAccumulator) -> None:
        if self.has_activation or self.norm or self._get_bias_grad() is not None:
            gradients.register_hook(self.output, self._configure_gradient_epilogue)

    def _configure_gradient_epilogue(self, epilogue: Epilogue) -> None:
        """Make the `epilogue` that writes dy apply the activation's derivative and sum over each channel."""
        epilogue.relu_input = self._relu_output
        epilogue.multiplier = self._derivatives
        if self.norm:
            self.norm.request_gradient_sums(epilogue, self._norm_input)
        elif self._get_bias_grad() is not None:
            epilogue.sums = allocate_sums(self.output_shape[-1])
            # The bias needs only the plain sum. The second sum uses an array that is read anyway.
            epilogue.norm_input = self._relu_output.values if self._relu_output else self._derivatives
        self._gradient_sums = epilogue.sums

    def backward(self, gradients: GradientAccumulator) -> None:
        gradient = gradients.pop_gradient(self.output)  # with respect to the activation's input
        self._relu_output = None
        self._derivatives = None
        if self.has_residual and self.needs_grad[1]:
            gradients.add_gradient(self.inputs[1], Prologue(gradient))

        dy = Prologue(gradient)
        bias_grad = self._get_bias_grad()
        if self.norm:
            dy = self.norm.compute_gradients(gradient, self._norm_input, self._gradient_sums, bias_grad)
        elif self._gradient_sums is not None and bias_grad is not None:
            store_bias_gradient(self._gradient_sums, bias_grad)

        if self.operator:
            x = self._operator_input
            dx = gradients.create_epilogue(self.inputs[0], x.values) if self.needs_grad[0] else None
            self.operator.backward_fused(x, dy, dx)
        elif self.needs_grad[0]:
            gradients.add_gradient(self.inputs[0], dy)


class ConcatStage(LayerStage):
    """A concatenation without a copy: its consumers read each input through their prologues."""

    def forward(self, inputs: list[Prologue], has_backward: bool) -> Prologue:
        self.saved_inputs = [create_placeholder(x.values.shape, x.values.dtype) for x in inputs]
        return Prologue.concatenate(inputs)


class ProjectedEmbeddingStage(Stage):
    """An embedding and a layer that starts with a projection, which may be applied to the table instead."""

    def __init__(
        self, lookup_stage: Stage, node: Node, lookup: TableLookup, projection: InputProjection
    ) -> None:
        super().__init__([*lookup_stage.nodes, node], lookup_stage.inputs)
        self.lookup = lookup
        self.projection = projection

    def _should_project_table(self, tokens: np.ndarray) -> bool:
        return tokens.size >= MIN_TOKENS_PER_TABLE_ROW * self.lookup.weight.shape[0]

    def forward(self, inputs: list[Prologue], has_backward: bool) -> Prologue:
        tokens = inputs[0].values
        self.projection.needs_grad = (not self.lookup.frozen,)
        if self._should_project_table(tokens):
            self.saved_inputs = [tokens]
            return Prologue(self.projection.forward(tokens, table=self.lookup.weight.value))
        vectors = self.lookup.forward(tokens)
        self.saved_inputs = [tokens, vectors]
        return Prologue(self.projection.forward(vectors))

    def backward(self, gradients: GradientAccumulator) -> None:
        dy = gradients.pop_gradient(self.output)
        tokens = self.saved_inputs[0]
        table = self.lookup.weight
        if self._should_project_table(tokens):
            self.projection.backward(dy, tokens, table=table.value, table_grad=self.lookup.get_grad(table))
        else:
            vectors = self.saved_inputs[1]
            self.lookup.backward(self.projection.backward(dy, vectors), tokens)
