"""Imports an ONNX file as a config and a safetensors file, after checking them against ONNX Runtime."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.numpy

from minidl.config import dump_yaml, load_config
from minidl.diagnostics import collect_diagnostics, report_info
from minidl.errors import ConfigError, UserError
from minidl.network import build_graph
from minidl.network.memory import require_memory
from minidl.onnx.importing.conversion import convert_graph, select_output_names
from minidl.onnx.importing.inputs import GraphInput, read_inputs
from minidl.onnx.importing.naming import assign_names, make_config
from minidl.onnx.importing.reading import read_model
from minidl.onnx.importing.simplification import simplify_layers
from minidl.onnx.importing.verification import verify_import
from minidl.training.model import Model
from minidl.utils.files import is_stream, require_replaceable, write_atomically
from minidl.utils.shapes import Arrays, Shape
from minidl.utils.terminal import escape_text

FINE_TUNING_OPTIMIZER = {"type": "adamw", "lr": 1e-4}  # a tenth of the default, since the weights are trained
_AUXILIARY_INPUT_DESCRIPTIONS = {
    "mask": "is replaced by padding the tokens at the end with -1",
    "segments": "is fixed at 0",
    "positions": "is fixed at 0, 1, 2 and so on",
}


class ImportResult(NamedTuple):
    model: Model
    weights_path: Path
    difference: float
    """The largest difference from ONNX Runtime on random samples, relative to the largest output."""


def import_onnx(
    path: Path,
    config_path: Path,
    shapes: Mapping[str, Shape] | None = None,
    output_names: Sequence[str] = (),
    overwrite: bool = False,
) -> ImportResult:
    """Write the graph in `path` as the config `config_path`, with its weights in a file of the same stem.

    `shapes` has one sample's shape in the graph's layout, by input name or by "" for all inputs.
    `output_names` are the tensors to compute (default: the graph's outputs).
    """
    if is_stream(config_path) or config_path.suffix not in (".yaml", ".yml"):
        raise UserError(f"--out is {config_path}, expected a file name that ends in .yaml")
    weights_path = config_path.with_suffix(".safetensors")
    for output_path in (config_path, weights_path):
        require_replaceable(output_path, "import", overwrite)
    onnx_model = read_model(path)
    with collect_diagnostics(propagate=True) as diagnostics:
        try:
            inputs = read_inputs(onnx_model, shapes or {})
            outputs = convert_graph(onnx_model, inputs, select_output_names(onnx_model, output_names))
            output_layers = list(dict.fromkeys(output.view.layer for output in outputs))
            layers = simplify_layers(output_layers)
            if len(output_layers) > 1:
                for output in outputs:
                    output.view.layer.name = output.name
            assign_names(layers)
            config, tensors = make_config(layers, output_layers)
            model = _build_model(config, tensors)
            _report_inputs(inputs)
            difference = verify_import(onnx_model, inputs, outputs, model)
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
    comments = [f"Imported from {path.name}.", *map(str, diagnostics)]
    text = "".join(f"# {escape_text(' '.join(comment.split()))}\n" for comment in comments)
    text += dump_yaml(
        config | {"optimizer": FINE_TUNING_OPTIMIZER} | ({"pretrained": weights_path.name} if tensors else {})
    )
    with write_atomically(weights_path, "import", overwrite) as file:
        file.write(safetensors.numpy.save(tensors))
    with write_atomically(config_path, "import", overwrite) as file:
        file.write(text.encode(errors="backslashreplace"))
    return ImportResult(model, weights_path, difference)


def _build_model(config: dict[str, Any], tensors: Arrays) -> Model:
    """Return the network of `config`. Set its `loss` if the default one does not suit its output."""
    try:
        graph = build_graph(load_config(config))
        require_memory(graph, 1)
        if any(node.shape[-1] == 1 for node in graph.outputs.values()) and "outputs" not in config:
            config["loss"] = "mse"
        model = Model(load_config(config))
    except ConfigError as error:
        raise UserError(f"the graph's layers are not a valid network: {error.messages[0]}") from None
    model.load_state_dict(tensors)
    return model


def _report_inputs(inputs: list[GraphInput]) -> None:
    """Report where the network's inputs differ from the graph's."""
    for entry in inputs:
        if entry.role in _AUXILIARY_INPUT_DESCRIPTIONS:
            report_info(
                "import-input-fixed",
                f"The input {entry.name!r:.80} {_AUXILIARY_INPUT_DESCRIPTIONS[entry.role]}.",
            )
        elif entry.is_channels_first and entry.layer:
            report_info(
                "import-channels-last",
                f"Samples of {entry.name!r:.80} are channels-last: {entry.layer.shape}, "
                f"where the graph takes {entry.shape[1:]}.",
            )
