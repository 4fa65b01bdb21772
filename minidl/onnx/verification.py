"""Checks an exported graph against minidl, by running it in ONNX Runtime on random samples."""

import math
from typing import Any

import numpy as np

from minidl.data.encoder import get_onnx_encoder
from minidl.errors import UserError
from minidl.inference.predictor import Predictor
from minidl.tasks import Task
from minidl.utils.extras import import_extra
from minidl.utils.shapes import Arrays, Shape

BATCH_SIZES = (1, 3)  # two, so that a graph that has its batch size built in fails
TOLERANCE = 1e-3  # relative to an output's scale; rounding alone gives about 1e-6
_LOG_FATAL_ONLY = 4  # ONNX Runtime's errors also arrive as exceptions


def get_value_shape(task: Task) -> Shape:
    """Return the shape of one sample's result in the graph, where a single value has no axis."""
    shape = task.interpret(np.zeros((1, *task.shape), np.float32)).shape[1:]
    return () if shape == (1,) else shape


def verify_export(
    contents: bytes, context_graph: bytes | None, model: Predictor, input_names: list[str]
) -> float:
    """Return the largest difference between the ONNX file `contents` and `model` in the tasks' results.

    Raise a UserError if that difference, or that in the last layers, exceeds the tolerance.
    `context_graph` computes the tasks' context from the same inputs, if the model has one.
    """
    rng = np.random.default_rng(0)
    batches = [_generate_batch(model, input_names, rng, batch_size) for batch_size in BATCH_SIZES]
    raw_batches = [raw_inputs for raw_inputs, _ in batches]
    differences = []
    for (raw_inputs, encoded_inputs), outputs in zip(batches, _run_graph(contents, raw_batches), strict=True):
        context = None if context_graph is None else _run_graph(context_graph, [raw_inputs])[0][0]
        differences.append(_compare_outputs(model, encoded_inputs, context, outputs))
    return max(differences)


def require_runnable(contents: bytes, model: Predictor, input_names: list[str]) -> None:
    """Raise a UserError unless ONNX Runtime runs the ONNX file `contents` on random samples."""
    rng = np.random.default_rng(0)
    _run_graph(contents, [_generate_batch(model, input_names, rng, size)[0] for size in BATCH_SIZES])


def create_session(contents: bytes, is_optimized: bool = True) -> Any:
    """Return an ONNX Runtime session on the CPU for the file `contents`. An unoptimized one starts faster."""
    runtime = import_extra("onnxruntime", "onnx", "Checking an export")
    options = runtime.SessionOptions()
    options.log_severity_level = _LOG_FATAL_ONLY
    if not is_optimized:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        options.enable_cpu_mem_arena = False
    return runtime.InferenceSession(contents, options, providers=["CPUExecutionProvider"])


def _run_graph(contents: bytes, batches: list[Arrays]) -> list[list[np.ndarray]]:
    """Return the outputs of the ONNX file `contents` for each of `batches`."""
    try:
        session = create_session(contents)
        return [session.run(None, inputs) for inputs in batches]
    except UserError:
        raise
    except Exception as error:  # its errors have no common base class
        raise UserError(f"ONNX Runtime cannot run the graph, so nothing was written: {error}") from None


def _generate_batch(
    model: Predictor, input_names: list[str], rng: np.random.Generator, batch_size: int
) -> tuple[Arrays, Arrays]:
    """Return random values for each graph input, and the network's inputs that they are encoded as."""
    raw_inputs = []
    encoded_inputs = {}
    for name, encoder in model.pipeline.encoders.items():
        raw, encoded_inputs[name] = get_onnx_encoder(encoder).generate_onnx_samples(rng, batch_size)
        raw_inputs += raw
    return dict(zip(input_names, raw_inputs, strict=True)), encoded_inputs


def _compare_outputs(
    model: Predictor, encoded_inputs: Arrays, context: np.ndarray | None, onnx_outputs: list[np.ndarray]
) -> float:
    """Return the largest difference of the tasks' results from `model`'s, or raise UserError if it is large.

    `onnx_outputs` ends with each task's result, followed by each last layer.
    """
    tasks = model.pipeline.tasks
    onnx_outputs = onnx_outputs[-2 * len(tasks) :]
    outputs = model.compute_task_outputs(encoded_inputs)
    last_layers = model.run_nodes(encoded_inputs, model.graph.outputs)
    max_difference = 0.0
    for index, (name, task) in enumerate(tasks.items()):
        if not np.isfinite(outputs[name]).all():
            raise UserError("the model's own output is not finite on random input, so nothing was written")
        _require_close(onnx_outputs[len(tasks) + index], last_layers[name], np.abs(last_layers[name]).max())
        values = task.apply_context(task.interpret(outputs[name]), context)
        # The scale is the values' variation. Their magnitude would hide rounding beside a large mean.
        center, shifted = (task.interpret(np.full_like(outputs[name], level)) for level in (0, 1))
        scale = max(np.abs(values - center).max(), np.abs(shifted - center).max())
        difference = _require_close(onnx_outputs[index], values.reshape(-1, *get_value_shape(task)), scale)
        max_difference = max(max_difference, difference)
    return max_difference


def _require_close(actual: np.ndarray, expected: np.ndarray, scale: float) -> float:
    """Return the largest difference between the arrays. The tolerance is absolute for a `scale` below 1."""
    difference = float(np.abs(actual - expected).max()) if actual.shape == expected.shape else math.inf
    if not difference <= TOLERANCE * max(1, scale):
        raise UserError(
            f"ONNX Runtime's output differs from minidl's by {difference:.3g}, so nothing was written; "
            "if the model has a custom layer or task, check its export_onnx"
        )
    return difference
