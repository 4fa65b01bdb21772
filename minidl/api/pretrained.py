"""Loads pretrained weights: safetensors in PyTorch's layout, from a file or the Hugging Face hub."""

import contextlib
from collections.abc import Iterable

import numpy as np

from minidl.config import Options, Section, format_value, suggest_name
from minidl.data.protocols import TrimmedVocabulary
from minidl.errors import ConfigError, UserError
from minidl.hub.catalog import CatalogEntry, identify_model
from minidl.hub.download import WEIGHTS_FILENAME, Repository
from minidl.hub.tensors import convert_tensors, read_tensors
from minidl.inference.predictor import Predictor
from minidl.layers.traits import TableLookup
from minidl.network import Graph
from minidl.utils.shapes import Arrays, Shape

MAX_LISTED_NAMES = 12  # in one line of a message


class Pretrained(Options):
    """Pretrained weights to start from (transfer learning)."""

    source: str
    """A .safetensors file, a directory with model.safetensors, or OWNER/NAME on the Hugging Face hub."""
    new: list[str] = []
    """Layers or blocks to initialize randomly, such as a new head. The rest must be in the source."""
    revision: str | None = None
    """A commit, tag or branch on the hub (default: the cached copy, or else the latest)."""
    adapted: bool = False
    """The layers were changed to fit a model whose config.json differs from a shipped network's."""


def load_pretrained(model: Predictor, section: Section) -> str:
    """Load the weights that a `pretrained` section names. Return lines that list loaded, new and unused ones.

    Each member of an ensemble takes its own tensors if the source has them, and otherwise the first member's.
    """
    options = Pretrained.from_section(section, "pretrained")
    weights = model.state_dict()
    ensemble = model.graph.ensemble
    shapes = {ensemble.get_config_name(name): array.shape for name, array in weights.items()}
    new_names = _list_new_tensors(model.graph, options, section, list(shapes))
    required_shapes = {name: shape for name, shape in shapes.items() if name not in new_names}

    repository = Repository.from_source(
        options.source, options.revision, section.resolve_path(options.source, "source")
    )
    section["source"] = repository.source
    entry = _identify_architecture(repository, options, section)
    tensors = read_tensors(repository.require_file(WEIGHTS_FILENAME))
    tensors = ensemble.promote_first_member(tensors)
    layer_shapes = {node.name: node.shape for node in model.graph.live_nodes}
    tensors = convert_tensors(tensors, entry.tensors if entry else {}, required_shapes, layer_shapes)
    if entry and entry.tokenizer:
        _trim_embeddings(model, tensors)

    loaded_names = [name for name in weights if ensemble.get_config_name(name) in required_shapes]
    used_names = {*required_shapes, *loaded_names}
    # PyTorch's batch norm counts its batches, which minidl does not need.
    unused_names = [
        name for name in tensors if name not in used_names and not name.endswith(".num_batches_tracked")
    ]
    mismatches = _list_mismatches(required_shapes, tensors, unused_names)
    if mismatches:
        heading = section.format_error(f"the weights in {options.source} do not fit this network", "source")
        advice = "Fix the layers' names or sizes, or list the randomly initialized ones under pretrained.new."
        raise UserError("\n".join([heading, *mismatches, advice]))

    for name in loaded_names:
        weights[name] = tensors.get(name, tensors[ensemble.get_config_name(name)])
    model.load_state_dict(weights)
    top_level_names = dict.fromkeys(name.partition(".")[0] for name in required_shapes)
    return (
        f"Loaded {len(required_shapes)} tensors from {options.source}, for {_join_names(top_level_names)}\n"
        f"New: {_join_names(new_names)}\n"
        f"Unused: {_join_names(unused_names)}"
    )


def _trim_embeddings(model: Predictor, tensors: Arrays) -> None:
    """Keep only the rows of each embedding in `tensors` whose tokens its input's encoder has kept."""
    for node in model.graph.live_nodes:
        name = f"{node.name}.weight"
        if isinstance(node.layer, TableLookup) and name in tensors:
            encoder = model.pipeline.encoders[model.graph.find_ancestors([node])[0].name]
            token_ids = encoder.get_pretrained_token_ids() if isinstance(encoder, TrimmedVocabulary) else None
            if token_ids and max(token_ids) < len(tensors[name]):
                tensors[name] = tensors[name][token_ids]


def _list_new_tensors(
    graph: Graph, options: Pretrained, section: Section, tensor_names: list[str]
) -> list[str]:
    """Return the `tensor_names` under `options.new`. Raise ConfigError for an entry that matches none."""
    new_names: set[str] = set()
    for entry in options.new:
        layer_names = [entry]
        with contextlib.suppress(UserError):  # an unknown name is reported below, with its location
            layer_names += graph.resolve_layer_names(entry)
        prefixes = tuple(f"{layer_name}." for layer_name in layer_names)
        matches = [name for name in tensor_names if name.startswith(prefixes)]
        if not matches:
            known_layers = dict.fromkeys(name.rpartition(".")[0] for name in tensor_names)
            suggestion = suggest_name(entry, known_layers)
            message = f"pretrained: new: no layer {format_value(entry)} has weights; {suggestion}"
            raise ConfigError(section.format_error(message, "new"))
        new_names.update(matches)
    return [name for name in tensor_names if name in new_names]


def _identify_architecture(
    repository: Repository, options: Pretrained, section: Section
) -> CatalogEntry | None:
    """Return the source's catalog entry, if any. Reject a variant of it unless `options.adapted` is set."""
    entry, model_config = identify_model(repository)
    if entry is None or options.adapted:
        return entry
    mismatches = entry.format_mismatches(model_config)
    if mismatches:
        message = (
            f"{options.source} is not the network of {entry.config}: its {mismatches}. "
            "Write matching layers, and set pretrained.adapted"
        )
        raise ConfigError(section.format_error(message, "source"))
    return entry


def _list_mismatches(
    required_shapes: dict[str, Shape], tensors: Arrays, unused_names: list[str]
) -> list[str]:
    """Return one indented line for each way in which `tensors` do not fit, or no lines if they fit."""
    missing = []
    misshapen = []
    invalid = []
    for name, shape in required_shapes.items():
        tensor = tensors.get(name)
        if tensor is None:
            missing.append(name)
            continue
        if tensor.shape != shape:
            misshapen.append(f"{name} ({tensor.shape} in the source, expected {shape})")
        if tensor.dtype.kind != "f" or not np.isfinite(tensor).all():
            invalid.append(name)
    if not (missing or misshapen or invalid):
        return []
    groups = {
        "missing": missing,
        "wrong shape": misshapen,
        "not finite floats": invalid,
        "unused": unused_names,
    }
    return [f"  {title}: {_join_names(names)}" for title, names in groups.items() if names]


def _join_names(names: Iterable[str]) -> str:
    """Return the first MAX_LISTED_NAMES of `names`, then the number omitted."""
    names = list(names)
    text = ", ".join(names[:MAX_LISTED_NAMES]) or "none"
    if len(names) > MAX_LISTED_NAMES:
        text += f" and {len(names) - MAX_LISTED_NAMES} more"
    return text
