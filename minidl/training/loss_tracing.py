"""Computes a loss that defines only `forward`, and its gradient, from a trace of that method."""

import functools
from typing import Any, NamedTuple

import numpy as np

from minidl import kernels
from minidl.errors import UserError
from minidl.kernels.memory import Arena, detach_from_arena
from minidl.kernels.recording import CommandList, Recorder
from minidl.layers.trace_properties import PROBE_BATCH_SIZES
from minidl.tracing import Trace, TraceError, Tracer, call_traced
from minidl.tracing.execution import Executor
from minidl.tracing.gradients import differentiate_output
from minidl.tracing.purity import copy_for_tracing, is_builtin_method, require_pure_function
from minidl.utils.shapes import Shape

MAX_CACHED_PROGRAMS = 64  # one for each batch shape


class LossTrace(NamedTuple):
    """The tracers of one batch shape. The loss is `total` / `weight`."""

    output: Tracer
    targets: Tracer
    total: Tracer
    weight: Tracer
    skips_ignored_labels: bool


class LossProgram(NamedTuple):
    """The recorded kernels of one batch shape, and their arrays."""

    commands: CommandList
    inputs: list[np.ndarray]
    """The output and the targets."""
    results: list[np.ndarray]
    """The total, the weight and the gradient."""
    skips_ignored_labels: bool


def _trace_loss(loss: Any, output_shape: Shape, target_shape: Shape) -> LossTrace:
    """Trace `loss.forward` for one batch shape, and reduce it to a total and a weight."""
    trace = Trace(loss.dtype)
    output = Tracer(trace, trace.add_input("output", output_shape))
    targets: Any = Tracer(trace, trace.add_input("targets", target_shape))
    can_ignore_labels = loss.takes_labels and loss.is_dense
    values = call_traced(loss.forward, output, targets.clip(min=0) if can_ignore_labels else targets)
    if values.shape[:1] != output_shape[:1]:  # it is already reduced, so it counts once for each sample
        values = values.wrap_node(trace.broadcast(values.mean().node, output_shape[:1]))
    if not can_ignore_labels or values.shape[: targets.ndim] != target_shape:
        weight = Tracer(trace, trace.add_constant(values.size))
        return LossTrace(output, targets, values.sum(), weight, not can_ignore_labels)
    is_valid = targets.reshape(*target_shape, 1) >= 0
    values = values.reshape(*target_shape, -1)
    total: Any = np.where(is_valid, values, 0).sum()
    return LossTrace(output, targets, total, is_valid.sum() * values.shape[-1], True)


class TracedLoss:
    """Implements `compute` for a set-up `loss`. The constructor raises TraceError if it cannot be traced."""

    def __init__(self, loss: Any) -> None:
        self._loss = copy_for_tracing(loss)
        self._arena = Arena()
        self._get_program = functools.lru_cache(MAX_CACHED_PROGRAMS)(self._record_program)
        shapes = [(PROBE_BATCH_SIZES[0], *shape) for shape in (loss.output_shape, loss.target_shape)]
        try:
            require_pure_function(self._loss, lambda: _trace_loss(self._loss, *shapes).total.node)
        except TraceError as error:
            if is_builtin_method(loss.forward):
                raise
            raise TraceError(
                f"the forward method of {loss.type!r} cannot be traced: {error}. Otherwise define compute"
            ) from error

    def _record_program(self, output_shape: Shape, target_shape: Shape, settings: object) -> LossProgram:
        """Record the kernels for one batch shape. `settings` only makes the cache key."""
        output, targets, total, weight, skips_ignored_labels = _trace_loss(
            self._loss, output_shape, target_shape
        )
        # Evaluation computes the gradient too, so that its sum has the same order as in training.
        scale = 1 / (weight if weight.node.scalar else weight.clip(min=1))
        nodes = [
            total.node,
            weight.node,
            *differentiate_output(total.trace, total.node, scale.node, [output.node]),
        ]
        recorder = Recorder(self._arena, training=True)
        with recorder.record_launches():
            arrays = {x.node: kernels.allocate_array(x.shape, self._loss.dtype) for x in (output, targets)}
            inputs = list(map(detach_from_arena, arrays.values()))
            executor = Executor(self._loss.dtype, arrays)
            results = executor.compute_nodes(nodes)
        return LossProgram(
            recorder.forward, inputs, list(map(detach_from_arena, results)), skips_ignored_labels
        )

    def compute(
        self, output: np.ndarray, targets: np.ndarray, gradient: np.ndarray | None
    ) -> tuple[float, float]:
        """See `Loss.compute`."""
        program = self._get_program(output.shape, targets.shape, kernels.get_settings())
        if not program.skips_ignored_labels and targets.min() < 0:
            raise UserError(
                f"some labels are -1 (padding or ignored), so the forward method of {self._loss.type!r} must "
                f"return a loss for each label, of shape {targets.shape}"
            )
        program.inputs[0][...] = output
        program.inputs[1][...] = targets
        program.commands.replay()
        if gradient is not None:
            gradient[...] = program.results[2]
        return float(program.results[0]), float(program.results[1])
