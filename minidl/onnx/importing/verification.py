"""Checks an imported network against ONNX Runtime's results for the original graph, on random samples."""

from typing import Any

import numpy as np
import onnx

from minidl.diagnostics import report_warning
from minidl.errors import UserError
from minidl.inference.predictor import Predictor
from minidl.network.tokens import PADDING
from minidl.onnx.importing.conversion import GraphOutput
from minidl.onnx.importing.draft import View
from minidl.onnx.importing.inputs import FIRST_ORDINARY_TOKEN, GraphInput
from minidl.onnx.importing.reading import format_cause
from minidl.onnx.verification import TOLERANCE, create_session
from minidl.utils.shapes import Arrays

SAMPLE_COUNT = 3  # more than one, so that a graph that mixes its samples fails
WARNING_TOLERANCE = 1e-4
FLOAT16_TOLERANCE = 3e-2  # the graph rounds each tensor to 11 bits, and minidl does not
_MAX_BYTE = 255


def generate_samples(
    inputs: list[GraphInput],
    sample_count: int,
    padding_token: int | None = None,
    has_special_tokens: bool = False,
) -> tuple[Arrays, Arrays]:
    """Return the same random samples for the graph's inputs and for the network's data layers.

    With `padding_token`, the sequences after the first are shorter, and the graph's are padded with it.
    """
    rng = np.random.default_rng(0)
    graph_inputs: dict[str, np.ndarray] = {}
    network_inputs: dict[str, np.ndarray] = {}
    for entry in inputs:
        shape = (sample_count, *entry.shape[1:])
        if isinstance(entry.value, View):
            is_float = entry.dtype.kind == "f"
            samples = rng.standard_normal(shape) if is_float else rng.integers(_MAX_BYTE + 1, size=shape)
            graph_inputs[entry.name] = samples = samples.astype(entry.dtype)
            flat_samples = samples.reshape(sample_count, -1)[:, np.argsort(entry.value.indices.ravel())]
            network_inputs[str(entry.value.layer.name)] = flat_samples.reshape(-1, *entry.value.layer.shape)
            continue
        samples = np.broadcast_to(entry.value[0], shape).reshape(sample_count, -1).copy()
        padded = np.s_[1:, samples.shape[1] // 2 + 1 :] if padding_token is not None else np.s_[:0]
        if entry.layer:
            vocabulary = entry.layer.options["token_conf"].get("vocabulary", 1)
            samples = rng.integers(min(FIRST_ORDINARY_TOKEN, vocabulary // 2), vocabulary, samples.shape)
            if has_special_tokens:
                special_count = min(FIRST_ORDINARY_TOKEN, vocabulary, samples.shape[1])
                samples[:, -special_count:] = np.arange(special_count)
            network_inputs[str(entry.layer.name)] = tokens = samples.astype(np.int32)
            tokens[padded] = PADDING
        if entry.role != "positions":
            samples[padded] = padding_token or 0
        graph_inputs[entry.name] = samples.reshape(shape).astype(entry.dtype)
    return graph_inputs, network_inputs


def verify_import(
    onnx_model: onnx.ModelProto, inputs: list[GraphInput], outputs: list[GraphOutput], model: Predictor
) -> float:
    """Return the largest difference from ONNX Runtime, relative to the largest value of its output.

    Raise UserError if it exceeds the tolerance. This adds outputs to `onnx_model`.
    """
    graph = onnx_model.graph
    outputs = [*outputs, *_list_logits(graph, outputs)]
    for name in {output.name for output in outputs} - {info.name for info in graph.output}:
        graph.output.append(onnx.helper.make_empty_tensor_value_info(name))
    comparison = _Comparison(onnx_model.SerializeToString(), inputs, outputs, model)
    difference = comparison.measure_difference()
    has_float16 = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in graph.initializer)
    tolerance = FLOAT16_TOLERANCE if has_float16 else TOLERANCE
    if not difference <= tolerance:
        raise UserError(
            f"the imported network differs from ONNX Runtime by {difference:.2g} of its largest output, so "
            "nothing was written. The graph may mix the samples of a batch, or be numerically unstable"
        )
    if difference > WARNING_TOLERANCE:
        report_warning(
            "import-rounding", f"Rounding changes the outputs by {difference:.2g} of their largest."
        )

    if any(entry.role == "tokens" for entry in inputs):
        _verify_tokens(comparison, onnx_model.producer_name == "minidl", tolerance)
    return difference


def _verify_tokens(comparison: _Comparison, is_own_export: bool, tolerance: float) -> None:
    """Report where the graph treats padding or special tokens differently from the network."""
    if not comparison.measure_difference(has_special_tokens=True) <= tolerance:
        report_warning(
            "import-special-tokens",
            f"The graph treats a token below {FIRST_ORDINARY_TOKEN} as padding. The network does not: "
            "pad with -1 instead.",
        )
    if not is_own_export and not any(entry.role == "mask" for entry in comparison.inputs):
        return
    try:
        difference = comparison.measure_difference(PADDING if is_own_export else 0)
    except _PaddingError as error:
        report_warning("import-no-padding", f"The network takes only unpadded sequences: {error}")
        return
    if not difference <= tolerance:
        report_warning(
            "import-padding-differs",
            f"For padded sequences, the outputs differ from the graph's by {difference:.2g} of their "
            "largest, since minidl's layers ignore the padding.",
        )


def _list_logits(graph: onnx.GraphProto, outputs: list[GraphOutput]) -> list[GraphOutput]:
    """Return the input of each final softmax, whose errors a saturated output would hide."""
    logit_names = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Softmax"}
    return [
        GraphOutput(logit_names[name], View(view.layer.inputs[0], view.indices))
        for name, view in outputs
        if name in logit_names and view.layer.type == "softmax"
    ]


class _PaddingError(ValueError):
    """The network rejects padded sequences."""


class _Comparison:
    """Runs the graph `contents` and `model` on the same samples."""

    def __init__(
        self, contents: bytes, inputs: list[GraphInput], outputs: list[GraphOutput], model: Predictor
    ) -> None:
        self.contents = contents
        self.inputs = inputs
        self.outputs = outputs
        self.model = model
        self.session: Any = None

    def run_graph(self, graph_inputs: Arrays, sample_count: int, batch_size: int) -> list[np.ndarray]:
        """Return each output as (sample_count, *one sample's tensor)."""
        self.session = self.session or create_session(self.contents, is_optimized=False)
        names = [output.name for output in self.outputs]
        results: list[list[np.ndarray]] = [[] for _ in names]
        for start in range(0, sample_count, batch_size):
            batch = {name: array[start : start + batch_size] for name, array in graph_inputs.items()}
            for samples, output, array in zip(
                results, self.outputs, self.session.run(names, batch), strict=True
            ):
                batch_axis = np.argmax(np.not_equal(array.shape, output.view.shape)) if array.ndim else 0
                samples += np.split(np.atleast_1d(array), batch_size, batch_axis)
        return list(map(np.array, results))

    def measure_difference(self, padding_token: int | None = None, has_special_tokens: bool = False) -> float:
        fixed_size = max(entry.batch_size or 0 for entry in self.inputs)
        sample_count = fixed_size if fixed_size > 1 else SAMPLE_COUNT
        graph_inputs, network_inputs = generate_samples(
            self.inputs, sample_count, padding_token, has_special_tokens
        )
        try:
            expected_outputs = self.run_graph(graph_inputs, sample_count, fixed_size or sample_count)
        except Exception as error:  # its errors have no common base class
            raise UserError(
                f"ONNX Runtime cannot run the graph on {sample_count} samples, so nothing was written: "
                f"{format_cause(error)}"
            ) from None
        graph = self.model.graph
        layer_names = [str(output.view.layer.name) for output in self.outputs]
        nodes = {name: graph.nodes_by_layer[name] for name in layer_names}
        try:
            results = self.model.run_nodes({name: network_inputs[name] for name in graph.inputs}, nodes)
        except UserError as error:
            raise (error if padding_token is None else _PaddingError(error)) from None
        differences = []
        for name, output, expected in zip(layer_names, self.outputs, expected_outputs, strict=True):
            actual = results[name].reshape(sample_count, -1)[:, output.view.indices.ravel()]
            expected = expected.reshape(actual.shape).astype(np.float64)
            if token_input := nodes[name].token_input:  # padded positions have no meaning
                is_valid = (network_inputs[token_input] != PADDING).repeat(results[name].shape[-1], 1)
                expected = np.where(is_valid[:, output.view.indices.ravel()], expected, 0)
            differences.append(_compute_relative_difference(actual, expected))
        return float(np.max(differences))


def _compute_relative_difference(actual: np.ndarray, expected: np.ndarray) -> float:
    """Values that are not finite, as the logarithm of a random input may be, must be the same in both."""
    is_finite = np.isfinite(expected)
    if not is_finite.any():
        raise UserError("the graph's own output is not finite for random inputs, so nothing was written")
    if np.isfinite(actual[~is_finite]).any():
        return np.inf
    scale = abs(expected[is_finite]).max() or 1
    return abs(actual[is_finite] - expected[is_finite]).max() / scale
