"""Post-training int8 quantization of a network, with ONNX Runtime's quantizer.

Only the layers are quantized, as a graph of their own. It reads the encoded batches that training read, so
calibration and evaluation are the same for every modality. Preprocessing and the tasks stay in floats.
"""

import tempfile
import types
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minidl.data import Split
from minidl.diagnostics import report_warning
from minidl.errors import UserError
from minidl.inference.predictor import to_named_arrays
from minidl.network import Node
from minidl.onnx.graph import OnnxGraph
from minidl.onnx.layers import add_layers
from minidl.onnx.verification import create_session
from minidl.tasks import METRICS
from minidl.training.evaluation import evaluate_split, get_metric_key, select_evaluation_batch_size
from minidl.training.frozen_prefix import count_multiplications
from minidl.training.held_out import load_model_data, select_held_out_split
from minidl.training.model import Model
from minidl.utils.extras import import_extra
from minidl.utils.formatting import format_metric_name, format_metric_value
from minidl.utils.shapes import Arrays

CALIBRATION_SAMPLE_COUNT = 256  # the ranges of activations hardly change with more
CALIBRATION_BATCH_SIZE = 8  # the calibrator holds every activation of a batch
EVALUATION_BUDGET = 2**39  # multiplications, about ten seconds; a costlier split is sampled
MIN_EVALUATED_SAMPLE_COUNT = 500  # both graphs see the same ones, so their difference has little noise
MAX_RELATIVE_METRIC_LOSS = 0.02  # twice what int8 usually costs
_MATRIX_OPERATORS = ["Gemm", "MatMul"]
_WEIGHTED_OPERATORS = ["Conv", "Gather", *_MATRIX_OPERATORS]
_PASS_THROUGH_OPERATORS = ["Relu", "MaxPool"]  # they run in int8 only after a convolution


class MetricChange(NamedTuple):
    key: str
    """The primary metric of one output, as the logs name it."""
    before: float
    after: float

    def __str__(self) -> str:
        before, after = (format_metric_value(self.key, value) for value in (self.before, self.after))
        return f"{format_metric_name(self.key)}: {before} in float32, {after} in int8"


class QuantizationReport(NamedTuple):
    split_description: str
    changes: list[MetricChange]


class QuantizedModel(Model):
    """A model whose layers run as an int8 graph in ONNX Runtime, once `quantize_layers` has been called."""

    network_proto: Any
    """The graph. Its inputs are the data layers, and `get_output_name` names its outputs."""

    def quantize_layers(self, training_split: Split) -> None:
        """Build the int8 graph and its session, calibrated on a sample of `training_split`."""
        self.network_proto = _quantize_graph(self._export_layers(), _draw_calibration_batches(training_split))
        self._session = create_session(self.network_proto.SerializeToString())

    def run_nodes(self, inputs: Any, nodes: dict[str, Node] | None) -> Arrays:
        """Return the int8 graph's outputs by key of `nodes`, by default the network's output nodes."""
        nodes = nodes or self.network.output_nodes
        feed = to_named_arrays(inputs, self.graph.inputs, "inputs", self.graph.inputs)
        outputs = self._session.run([get_output_name(node.name) for node in nodes.values()], dict(feed))
        return dict(zip(nodes, outputs, strict=True))

    def add_quantized_layers(self, graph: OnnxGraph, inputs: dict[str, str]) -> dict[str, str]:
        """Like `add_layers`, but for the output nodes alone."""
        outputs = graph.add_subgraph(self.network_proto, "int8/", inputs)
        return {node.name: outputs[get_output_name(node.name)] for node in self._list_output_nodes()}

    def _list_output_nodes(self) -> list[Node]:
        return [*self.graph.outputs.values(), *self.task_nodes.values(), *self.network.output_nodes.values()]

    def _export_layers(self) -> bytes:
        """Return an ONNX file of the layers alone, in float32."""
        graph = OnnxGraph()
        values = add_layers(graph, self.graph, {name: name for name in self.graph.inputs})
        input_specs = {name: node.tensor_spec for name, node in self.graph.inputs.items()}
        outputs = {
            get_output_name(node.name): (values[node.name], node.shape) for node in self._list_output_nodes()
        }
        return graph.serialize(input_specs, outputs, {})


def get_output_name(node_name: str) -> str:
    """Return the name of the int8 graph's output for the node `node_name`."""
    return f"{node_name}/output"


def quantize_model(model: Model) -> tuple[QuantizedModel, QuantizationReport]:
    """Return `model` with int8 layers, and its primary metrics before and after, on held-out data."""
    if not model.pipeline.is_fitted:
        raise UserError("int8 needs training samples to calibrate on, and this model has no data source")
    data = load_model_data(model)
    quantized_model = _create_quantized_copy(model, data.train)
    evaluated_models = [model.get_evaluation_model(), quantized_model]
    if evaluated_models[0] is not model:  # `model` was refitted on its validation rows
        data = load_model_data(evaluated_models[0])
        evaluated_models[1] = _create_quantized_copy(evaluated_models[0], data.train)
    description, split = "the training data, since the run held none out", data.train
    if data.val is not None or data.test is not None:
        description, split = select_held_out_split(data)
    row_cost = count_multiplications(model.graph, list(model.graph.outputs.values()))
    affordable_count = EVALUATION_BUDGET // max(1, row_cost)
    entry_count = max(MIN_EVALUATED_SAMPLE_COUNT, affordable_count * split.entry_count // len(split))
    if entry_count < split.entry_count:
        description = f"{entry_count:,} random samples of {description}"
        split = _sample_entries(split, entry_count)
    batch_size = select_evaluation_batch_size(model)
    before, after = (evaluate_split(candidate, split, batch_size).metrics for candidate in evaluated_models)
    changes = []
    for name, task in model.pipeline.tasks.items():
        key = get_metric_key(model.pipeline.tasks, name, task.primary_metric)
        changes.append(MetricChange(key, before[key], after[key]))
        loss = (before[key] - after[key]) * (1 if METRICS[task.primary_metric].higher_is_better else -1)
        if not loss <= MAX_RELATIVE_METRIC_LOSS * abs(before[key]):
            report_warning("int8-metric-worse", f"{changes[-1]}; consider exporting without int8")
    return quantized_model, QuantizationReport(description, changes)


def _sample_entries(split: Split, entry_count: int) -> Split:
    """Return a seeded random sample of the entries of `split`, each with all of its tiles or windows."""
    is_selected = np.random.default_rng(0).permutation(split.entry_count) < entry_count
    is_selected_row = is_selected.repeat(np.diff(split.first_indices, append=len(split)))
    sample = Split(split.samples, split.rows[is_selected_row], split.pipeline)
    sample.folds = None if split.folds is None else split.folds[is_selected_row]
    return sample


def _create_quantized_copy(model: Model, training_split: Split) -> QuantizedModel:
    quantized_model = QuantizedModel.from_model_file(model.to_model_file(model.state_dict()), "the model")
    assert isinstance(quantized_model, QuantizedModel)
    quantized_model.quantize_layers(training_split)
    return quantized_model


def _draw_calibration_batches(split: Split) -> list[Arrays]:
    """Return the encoded inputs of a seeded random sample of `split`."""
    indices = np.random.default_rng(0).permutation(len(split))[:CALIBRATION_SAMPLE_COUNT]
    starts = range(0, len(indices), CALIBRATION_BATCH_SIZE)
    return [split.get_inputs(np.sort(indices[start : start + CALIBRATION_BATCH_SIZE])) for start in starts]


def _quantize_graph(contents: bytes, batches: list[Arrays]) -> Any:
    """Return the ONNX file `contents` as a ModelProto in QDQ format, calibrated on `batches`."""
    onnx = import_extra("onnx", "onnx", "Quantizing")
    quantization = import_extra("onnxruntime.quantization", "onnx", "Quantizing")
    batch_iterator = iter(batches)
    with tempfile.TemporaryDirectory() as directory:
        names = ("exported.onnx", "float.onnx", "int8.onnx")
        exported_path, float_path, int8_path = (Path(directory, name) for name in names)
        exported_path.write_bytes(contents)
        # This folds batch norm into the convolutions.
        quantization.quant_pre_process(exported_path, float_path, skip_symbolic_shape=True)
        quantization.quantize_static(
            float_path,
            int8_path,
            types.SimpleNamespace(get_next=lambda: next(batch_iterator, None)),
            op_types_to_quantize=[*_WEIGHTED_OPERATORS, *_PASS_THROUGH_OPERATORS],
            nodes_to_exclude=_list_weightless_nodes(onnx.load(float_path).graph),
            per_channel=True,
            reduce_range=True,  # without VNNI, x86's products of full 8-bit weights saturate
            activation_type=quantization.QuantType.QUInt8,
            # 256 levels would be too few for logits and regression outputs.
            extra_options={"OpTypesToExcludeOutputQuantization": _MATRIX_OPERATORS},
        )
        return onnx.load(int8_path)


def _list_weightless_nodes(graph: Any) -> list[str]:
    """Return the nodes of a weighted type that have no weights, such as the products of attention."""
    weight_names = {tensor.name for tensor in graph.initializer if len(tensor.dims) > 1}
    return [
        node.name
        for node in graph.node
        if node.op_type in _WEIGHTED_OPERATORS and weight_names.isdisjoint(node.input)
    ]
