"""Names the draft layers, and turns them into the sections of a config and a dict of tensors."""

import ast
import re
from collections import Counter
from typing import Any

import numpy as np

from minidl.errors import UserError
from minidl.onnx.importing.draft import DraftLayer
from minidl.utils.shapes import Arrays

MAX_NAME_LENGTH = 64


def assign_names(layers: list[DraftLayer]) -> None:
    """Give each layer a unique name of letters, digits and underscores, from the file's if it has one."""
    used_names: set[str] = set()
    type_counts: Counter[str] = Counter()
    for layer in layers:
        type_counts[layer.type] += 1
        stem = re.sub("[^A-Za-z0-9]+", "_", layer.name or "")[-MAX_NAME_LENGTH:].strip("_")
        if not stem[:1].isalpha():
            stem = f"{layer.type}_{stem if layer.weights and stem else type_counts[layer.type]}"
        name = stem
        suffix = 1
        while name in used_names:
            suffix += 1
            name = f"{stem}_{suffix}"
        used_names.add(name)
        layer.name = name


def make_config(layers: list[DraftLayer], outputs: list[DraftLayer]) -> tuple[dict[str, Any], Arrays]:
    """Return the `layers` and `outputs` sections, and the tensors by name."""
    entries = []
    tensors = {}
    owners: dict[str, DraftLayer] = {}
    for index, layer in enumerate(layers):
        entry: dict[str, Any] = {"name": layer.name, "type": layer.type}
        if layer.inputs and layer.inputs != [layers[index - 1]]:
            entry["inputs"] = [source.name for source in layer.inputs]
        entry |= layer.options
        if "formula" in entry:
            entry["formula"] = _format_formula(entry["formula"], len(layer.inputs))
        weights = layer.weights
        owner = owners.setdefault(layer.weight_source, layer)
        if layer.weight_source and owner is not layer and _have_equal_weights(layer, owner):
            entry["weights_of"] = owner.name
            weights = {name: array for name, array in weights.items() if name not in owner.weights}
        for name, array in weights.items():
            if not np.isfinite(array).all():
                raise UserError(f"the tensor {layer.name}.{name} has values that are not finite")
            tensors[f"{layer.name}.{name}"] = np.ascontiguousarray(array, np.float32)
        entries.append(entry)
    config: dict[str, Any] = {"layers": entries}
    if len(outputs) > 1:
        config["outputs"] = {layer.name: {"loss": "mse"} for layer in outputs}
    return config, tensors


def _have_equal_weights(layer: DraftLayer, owner: DraftLayer) -> bool:
    names = layer.weights.keys() & owner.weights.keys()
    is_comparable = layer.type == owner.type or {layer.type, owner.type} == {"fc", "embedding"}
    return is_comparable and all(np.array_equal(layer.weights[name], owner.weights[name]) for name in names)


def _format_formula(formula: str, input_count: int) -> str:
    """Return `formula` with the names of its inputs, and without redundant parentheses."""
    variables = [f"x{number}" for number in range(1, input_count + 1)] if input_count > 1 else ["x"]
    return ast.unparse(ast.parse(formula.format(*variables), mode="eval")).replace("+ -", "- ")
