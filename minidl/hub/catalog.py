"""Recognizes a published model by its config.json, and provides its network as config sections."""

import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

from minidl.config import format_value
from minidl.config.loading import list_shipped_configs
from minidl.config.section import Origin
from minidl.config.yaml_text import parse_yaml
from minidl.errors import UserError
from minidl.hub.download import WEIGHTS_FILENAME, Repository

MODEL_CONFIG_FILENAME = "config.json"
FEATURES_LAYER = "features"  # the last layer of every backbone


class FeatureLevel(NamedTuple):
    """A spatial feature map of a backbone, as in timm's `feature_info`."""

    layer: str
    """The layer or block that outputs it."""
    channels: int
    reduction: int
    """Input pixels for each position of the map, along each axis."""
    block: str | None = None
    """The block that reshapes the layer's tokens into an image, if it outputs tokens."""


class CatalogEntry(NamedTuple):
    """A model in catalog.yaml. Any model with a matching config.json, such as a fine-tuned one, loads too."""

    config: str
    """The name of the shipped config."""
    family: dict[str, Any]
    """The config.json values of every model that has these tensor names."""
    architecture: dict[str, Any]
    """Further config.json values, which must match or be absent for the shipped config to fit."""
    layer_options: dict[str, dict[str, Any]] = {}
    """The options in which its layers differ from the shipped config's, by layer name."""
    tensors: dict[str, Any] = {}
    """Conversion rules for `convert_tensors`."""
    tokenizer: str | None = None
    """The tokenizer's file name, for a text model."""
    patch_size: int | None = None
    """The side of a patch in pixels, for a vision transformer."""
    feature_levels: list[dict[str, Any]] = []
    """The fields of each FeatureLevel, from the shallowest to the deepest."""
    fine_tuned_layer_count: int = 0
    """The number of trailing layers or blocks that fine-tuning trains."""

    def format_mismatches(self, model_config: dict[str, Any]) -> str:
        """Describe where `model_config` differs from `architecture`. Return "" if it does not."""
        return ", ".join(
            f"{key} is {format_value(model_config[key])}, not {format_value(expected)}"
            for key, expected in self.architecture.items()
            if model_config.get(key) not in (None, expected)
        )


class Backbone(NamedTuple):
    """A pretrained network without its head, as sections of a config."""

    config: str
    """The name of the shipped config."""
    blocks: dict[str, Any]
    layers: list[dict[str, Any]]
    """From the data layer to the layer named `features`."""
    pretrained: dict[str, Any]
    """The `pretrained` section, to which the caller adds `new`."""
    data: dict[str, Any]
    """Image preprocessing: mean and std for pixels from 0 to 255, crop_fraction and interpolation."""
    tokenizer: Path | None
    """For a text model, a file for the `tokenizers` library."""
    patch_size: int | None = None
    """The side of a patch in pixels, for a vision transformer."""
    feature_levels: list[FeatureLevel] = []
    """From the shallowest to the deepest."""
    fine_tuned_layer_count: int = 0
    """The number of trailing `layers` that fine-tuning trains."""
    fixed_shape: tuple[int, ...] | None = None
    """The only input shape that it takes. An imported network has its sizes built in."""
    vocabulary: int | None = None
    """The rows of a text model's embedding, which may outnumber its tokenizer's tokens."""

    @property
    def input_size(self) -> int | None:
        """The image width that the model was published with, or None for a text model."""
        return self.layers[0].get("image_conf", {}).get("img_size")

    def get_layers(self, through: str = FEATURES_LAYER) -> list[dict[str, Any]]:
        """Return the layers after the data layer, up to and including the one named `through`."""
        return _truncate_layers(self.layers, through)[1:]


def _truncate_layers(layers: list[dict[str, Any]], last_name: str) -> list[dict[str, Any]]:
    names = [layer["name"] for layer in layers]
    return layers[: names.index(last_name) + 1]


def _read_yaml(path: Path) -> dict[str, Any]:
    return parse_yaml(path.read_bytes(), Origin(str(path), str(path.parent)))[0]


@functools.cache
def load_catalog() -> dict[str, CatalogEntry]:
    """Return the entries of catalog.yaml, by OWNER/NAME."""
    catalog = _read_yaml(Path(__file__).with_suffix(".yaml"))
    return {name: CatalogEntry(**fields) for name, fields in catalog.items()}


def identify_model(repository: Repository) -> tuple[CatalogEntry | None, dict[str, Any]]:
    """Return the model's catalog entry, or else its family's first, and the contents of its config.json."""
    path = repository.find_file(MODEL_CONFIG_FILENAME)
    try:
        model_config = json.loads(path.read_bytes()) if path else {}
        model_config = {**model_config.get("pretrained_cfg", {}), **model_config}  # timm's preprocessing
    except OSError, ValueError, AttributeError, TypeError, RecursionError:
        model_config = {}  # another program's file with the same name
    family = [entry for entry in load_catalog().values() if entry.family.items() <= model_config.items()]
    matches = [entry for entry in family if not entry.format_mismatches(model_config)]
    return next(iter(matches or family), None), model_config


def get_patch_size(source: str) -> int | None:
    """Return the patch size of the catalog's model `source`, without contacting the hub."""
    return load_catalog()[source].patch_size


def get_download_size(source: str, revision: str | None = None) -> int:
    """Return the bytes that loading `source` would download (0 if cached), or raise HubUnavailableError."""
    filenames = [WEIGHTS_FILENAME, MODEL_CONFIG_FILENAME]
    entry = load_catalog().get(source)
    if entry and entry.tokenizer:
        filenames.append(entry.tokenizer)
    return Repository.from_source(source, revision).get_download_size(filenames)


def load_backbone(source: str, revision: str | None = None) -> Backbone:
    """Return the network of a model on the hub or in a directory, without downloading its weights."""
    try:
        repository = Repository.from_source(source, revision)
        entry, model_config = identify_model(repository)
    except UserError as error:
        if source in load_catalog():
            raise
        raise UserError(f"{error}\n{_format_supported_models()}") from None
    entry = _require_supported(source, entry, model_config)

    config = _read_yaml(list_shipped_configs()[entry.config])
    layers = _truncate_layers(config["layers"], FEATURES_LAYER)
    for layer in layers:
        layer.update(entry.layer_options.get(layer["name"], {}))
    preprocessing = {
        key: value for key, value in config.get("data", {}).items() if key not in ("type", "path")
    }
    if "architecture" in model_config:
        preprocessing, layers[0]["image_conf"] = _parse_timm_preprocessing(source, model_config)
    pretrained = {"source": repository.source}
    if revision:
        pretrained["revision"] = revision
    return Backbone(
        config=entry.config,
        blocks=config["blocks"],
        layers=layers,
        pretrained=pretrained,
        data=preprocessing,
        tokenizer=repository.require_file(entry.tokenizer) if entry.tokenizer else None,
        vocabulary=model_config.get("vocab_size"),
        patch_size=entry.patch_size,
        feature_levels=[FeatureLevel(**fields) for fields in entry.feature_levels],
        fine_tuned_layer_count=entry.fine_tuned_layer_count,
    )


def _require_supported(source: str, entry: CatalogEntry | None, model_config: dict[str, Any]) -> CatalogEntry:
    """Return `entry`, or raise UserError if no shipped config matches `model_config`."""
    architecture = model_config.get("architecture") or model_config.get("model_type")
    if entry is not None:
        mismatches = entry.format_mismatches(model_config)
        if not mismatches:
            return entry
        cause = f"is not the network of {entry.config}: its {mismatches}"
    elif architecture:
        cause = f"has the architecture {format_value(architecture)}"
    else:
        cause = f"has no readable {MODEL_CONFIG_FILENAME} that names an architecture"
    raise UserError(f"{source} {cause}; {_format_supported_models()}")


def _format_supported_models() -> str:
    return (
        f"minidl ships networks for {', '.join(load_catalog())}, and for fine-tuned versions of them. "
        "For another model, write its layers and add `pretrained: SOURCE`"
    )


def _parse_timm_preprocessing(
    source: str, model_config: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, int]]:
    """Return the `data` options and the data layer's `image_conf` that a timm config.json specifies."""
    try:
        channels, height, width = map(int, model_config["input_size"])
        preprocessing = {
            "mean": [round(255 * float(value), 6) for value in model_config["mean"]],
            "std": [round(255 * float(value), 6) for value in model_config["std"]],
            "crop_fraction": float(model_config["crop_pct"]),
            "interpolation": model_config["interpolation"],
        }
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(
            f"{source} has no {MODEL_CONFIG_FILENAME} in timm's format ({type(error).__name__}: {error})"
        ) from None
    image_conf = {"channels": channels, "img_size": width}
    if height != width:
        image_conf["img_size_y"] = height
    return preprocessing, image_conf
