"""Writes a model and its pipeline as one ONNX file, after checking it in ONNX Runtime."""

import json
from typing import Any, NamedTuple

import numpy as np

from minidl import __version__
from minidl.data.encoder import get_onnx_encoder
from minidl.diagnostics import collect_diagnostics, report_info
from minidl.errors import UserError
from minidl.inference.flip import export_batch_halves, export_doubled_batch
from minidl.inference.predictor import Predictor
from minidl.layers import TensorSpec
from minidl.onnx.graph import OnnxGraph
from minidl.onnx.layers import add_layers
from minidl.onnx.quantization import QuantizationReport, quantize_model
from minidl.onnx.verification import get_value_shape, require_runnable, verify_export
from minidl.training.model import Model
from minidl.utils.files import PathLike, require_replaceable, write_atomically
from minidl.utils.shapes import Shape

ONLY_INPUT_NAME = "input"


class ExportResult(NamedTuple):
    inputs: dict[str, Shape]
    """One sample's shape for each graph input, with -1 for any size."""
    outputs: dict[str, Shape]
    """Likewise for the probabilities or values. The graph also has each output's last layer."""
    difference: float
    """The largest difference between ONNX Runtime and minidl in those outputs, before any quantization."""
    notes: list[str]
    """The diagnostics of the export."""
    quantization: QuantizationReport | None = None
    """With `int8`, each output's primary metric before and after."""


def export_onnx(model: Model, path: PathLike, overwrite: bool = False, int8: bool = False) -> ExportResult:
    """Write `model` to `path`. The graph takes raw channels-last values, and returns what `predict` does.

    `int8` quantizes the layers. That reads the model's data again, to calibrate and to evaluate.
    """
    if not isinstance(model, Model):
        raise UserError(
            f"export_onnx takes a model, not {type(model).__name__}; "
            "give it a fitted estimator's `model_`, or minidl.load(RUN)"
        )
    require_replaceable(path, "export", overwrite)
    graph = OnnxGraph()
    with collect_diagnostics(propagate=True) as diagnostics:
        input_specs, encoded_inputs, context = _add_encoders(graph, model)
        node_values = add_layers(graph, model.graph, encoded_inputs)
        if any(node.layer.precision != "float32" for node in model.graph.live_nodes):
            report_info(
                "onnx-precision",
                "the graph does not reproduce the layers' integer precision, so its results differ slightly "
                "from those of predict; it was checked against the model in float32",
            )
        results, last_layers = _add_tasks(graph, model, encoded_inputs, node_values, context)
        metadata = _build_metadata(model)
        contents = graph.serialize(input_specs, results | last_layers, metadata)
    context_graph = None
    if context is not None:
        context_graph = graph.serialize(
            input_specs, {"/context": (context, TensorSpec((), np.dtype(np.float64)))}, {}
        )
    with model.network.use_float32():
        difference = verify_export(contents, context_graph, model, list(input_specs))
    report = None
    if int8:
        with collect_diagnostics(propagate=True) as quantization_diagnostics:
            quantized_model, report = quantize_model(model)
        diagnostics += quantization_diagnostics
        node_values = quantized_model.add_quantized_layers(graph, encoded_inputs)
        results, last_layers = _add_tasks(graph, model, encoded_inputs, node_values, context)
        contents = graph.serialize(input_specs, results | last_layers, metadata)
        require_runnable(contents, model, list(input_specs))
    with write_atomically(path, "export", overwrite) as file:
        file.write(contents)
    return ExportResult(
        {name: spec.shape for name, spec in input_specs.items()},
        {name: spec.shape for name, (_, spec) in results.items()},
        difference,
        list(map(str, diagnostics)),
        report,
    )


def _list_output_names(model: Predictor) -> dict[str, tuple[str, str]]:
    """Return, for each of the model's outputs, the graph's names for its result and for its last layer."""
    tasks = model.pipeline.tasks
    names = {}
    for name, task in tasks.items():
        prefix = f"{name}." if len(tasks) > 1 else ""
        result_name, _ = task.get_onnx_output()
        names[name] = (prefix + result_name, prefix + "last_layer")
    return names


def _add_encoders(
    graph: OnnxGraph, model: Predictor
) -> tuple[dict[str, TensorSpec], dict[str, str], str | None]:
    """Return the graph's inputs, the value of each network input, and that of the tasks' context, if any."""
    graph.scope = "encoding"
    used_names = {name for names in _list_output_names(model).values() for name in names}
    input_specs = {}
    encoded_inputs = {}
    context = None
    for name, stored_encoder in model.pipeline.encoders.items():
        encoder = get_onnx_encoder(stored_encoder)
        default_name = name if len(model.pipeline.encoders) > 1 else ONLY_INPUT_NAME
        input_names = []
        for input_name, spec in encoder.get_onnx_inputs(default_name).items():
            while input_name in used_names:
                input_name += "_input"
            used_names.add(input_name)
            input_names.append(input_name)
            input_specs[input_name] = spec
        encoded_inputs[name] = encoder.export_onnx(graph, *input_names)
        if model.config.train.mirrored:
            encoded_inputs[name] = export_doubled_batch(graph, encoded_inputs[name], encoder.shape)
        if context is None and hasattr(encoder, "export_context"):
            context = encoder.export_context(graph, input_names)
    return input_specs, encoded_inputs, context


def _add_tasks(
    graph: OnnxGraph,
    model: Predictor,
    encoded_inputs: dict[str, str],
    node_values: dict[str, str],
    context: str | None,
) -> tuple[dict[str, tuple[str, TensorSpec]], dict[str, tuple[str, TensorSpec]]]:
    """Return the tasks' results and the last layers, each as (value, spec) by the graph output's name."""
    graph.scope = "result"
    predictions = {}
    results = {}
    last_layers = {}
    first_encoder = next(iter(model.pipeline.encoders.values()))
    window = ""
    if hasattr(first_encoder, "export_window"):  # it is then the only encoder
        window = first_encoder.export_window(graph, ONLY_INPUT_NAME)
    for name, (result_name, last_layer_name) in _list_output_names(model).items():
        task = model.pipeline.tasks[name]
        node = model.graph.outputs[name]
        outputs = node_values[model.task_nodes[name].name]
        last_layer = node_values[node.name]
        if model.config.train.mirrored:
            outputs = graph.op(
                "Mean", *export_batch_halves(graph, outputs, node.shape, task.get_flip_signs())
            )
            last_layer, _ = export_batch_halves(graph, last_layer, node.shape)
        if model.kernel_ridge:
            (features,) = encoded_inputs.values()
            outputs = model.kernel_ridge.export_onnx(graph, features, outputs)
        result = task.export_onnx(graph, outputs)
        if context is not None:
            result = task.export_context(graph, result, context)
        _, dtype = task.get_onnx_output()
        value_shape = get_value_shape(task)
        if hasattr(first_encoder, "export_stitching"):
            result = first_encoder.export_stitching(graph, ONLY_INPUT_NAME, result, value_shape)
            value_shape = (-1, -1, value_shape[-1])
        results[result_name] = (result, TensorSpec(value_shape, dtype))
        last_layers[last_layer_name] = (last_layer, TensorSpec(node.shape))
        for prediction_name, (value, shape) in task.export_predictions(graph, result, window).items():
            predictions[prediction_name] = (value, TensorSpec(shape))
    return predictions | results, last_layers


def _build_metadata(model: Predictor) -> dict[str, str]:
    """Return the ONNX metadata: the tasks, classes, targets and the client's preprocessing steps."""
    pipeline = model.pipeline
    description = pipeline.to_dict()["outputs"]
    values = {
        "classes": _unwrap_single({output["name"]: output["classes"] for output in description}),
        "targets": _unwrap_single({output["name"]: output["columns"] for output in description}),
        "outside_steps": _unwrap_single(_collect_client_steps(model)),
    }
    # A class name that is not valid UTF-8 holds surrogates, which only JSON's escapes can represent.
    metadata = {
        key: json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
        for key, value in values.items()
    }
    return metadata | {
        "task": ",".join(output["type"] for output in description),
        "minidl_version": __version__,
    }


def _collect_client_steps(model: Predictor) -> dict[str, dict[str, Any]]:
    """Return, by input, what a client must do outside the graph. The tasks' steps join the first input's."""
    pipeline = model.pipeline
    steps = {
        name: get_onnx_encoder(encoder).get_client_steps() for name, encoder in pipeline.encoders.items()
    }
    task_steps: dict[str, dict[str, Any]] = {}
    for name, task in pipeline.tasks.items():
        for key, value in task.get_client_steps().items():
            task_steps.setdefault(key, {})[name] = value
    first_input = next(iter(steps))
    steps[first_input] = steps[first_input] | {
        key: _unwrap_single(value) for key, value in task_steps.items()
    }
    if step_names := dict.fromkeys(key for input_steps in steps.values() for key in input_steps):
        message = f"not in the graph: {', '.join(step_names)}; see outside_steps in its metadata"
        report_info("onnx-client-steps", message)
    return steps


def _unwrap_single(values_by_name: dict[str, Any]) -> Any:
    """Return the only value of `values_by_name`, or the whole dict if it has several."""
    return values_by_name if len(values_by_name) > 1 else next(iter(values_by_name.values()))
