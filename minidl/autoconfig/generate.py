"""Generates a config from a data set's profile, by filling in and joining recipes."""

import math
from collections.abc import Iterable
from typing import Any

from minidl.autoconfig import anomalies
from minidl.autoconfig.profile import BackboneSpec, DatasetProfile
from minidl.autoconfig.profilers import profile_source
from minidl.autoconfig.recipes import fill_recipe, load_shipped_backbone
from minidl.config import Section, load_config, to_plain_data
from minidl.config.overrides import Override
from minidl.data import SOURCES
from minidl.data.source import InitOptions, detect_source_type
from minidl.diagnostics import report_info
from minidl.errors import UserError
from minidl.layers.data import make_data_layer_options
from minidl.network import Graph
from minidl.tasks import Proposal, select_task_type
from minidl.tasks.base import is_one_class_task
from minidl.training.benchmark import estimate_duration
from minidl.training.losses import LOSSES
from minidl.training.model import Model
from minidl.utils.formatting import format_count

type PlainConfig = dict[str, Any]

MIN_SAMPLES_PER_FOLD = 4


def generate_config(
    init_options: InitOptions, overrides: Iterable[str] = ()
) -> tuple[PlainConfig, DatasetProfile]:
    """Profile the data that `init_options` names, and return a config for it, with the profile.

    `overrides` are data.KEY=VALUE settings. They apply while the data is read, and stay in the config.
    """
    if init_options.in_memory:
        data_section = Section(init_options.options)
    else:
        source_class = detect_source_type(init_options)
        data_section = Section({"type": source_class.type, **source_class.get_location_options(init_options)})
    location_keys = set(data_section)
    for override in overrides:
        if not override.startswith("data."):
            raise UserError(
                f"init takes only overrides that start with `data.`, not {override!r}; "
                "edit the config for others"
            )
        Override.parse(override).apply(data_section, "data.")
    init_options.task = init_options.task or Section.from_value(data_section.get("task", {})).get("type")
    if is_one_class_task(init_options.task):  # it changes how the data is read
        data_section["task"] = Section(
            {"type": init_options.task, **Section.from_value(data_section.get("task", {}))}
        )
    source = SOURCES.create(data_section)
    source.in_memory = init_options.in_memory
    profile = profile_source(source, init_options)
    if source.is_one_class:
        profile = anomalies.adapt_profile(profile, source)

    config = assemble_config(profile)
    config["data"] = data_section | config.get("data", {}) | profile.data
    for key, value in data_section.items():
        if key not in location_keys:
            config["data"][key] = _merge_override(value, profile.data.get(key))
    if init_options.pretrained not in (None, "none") and "pretrained" not in config:
        raise UserError(f"--pretrained {init_options.pretrained} does not suit this data")
    for proposal in profile.outputs.values():
        task_type = Section.from_value(proposal.task)["type"]
        message = f"Task: {task_type}, with {format_count(proposal.size, 'output')}. {proposal.description}"
        report_info("task-selected", message.strip())
    return config, profile


def _merge_override(override: Any, inferred: Any) -> Any:
    """Return the value of a `data` option that the user set to `override` and the profile to `inferred`.

    The override wins. Where both map names to options, as `inputs` does, the other inferred options stay,
    since the network depends on them.
    """
    if not (_is_nested_mapping(override) and _is_nested_mapping(inferred)):
        return override
    return inferred | {name: inferred.get(name, {}) | options for name, options in override.items()}


def _is_nested_mapping(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(child, dict) for child in value.values())


def estimate_config_duration(config: PlainConfig, profile: DatasetProfile) -> str:
    """Return a sentence that says how long `config` will take to train."""
    model = Model(load_config(config))
    examples = {name: spec.examples for name, spec in profile.inputs.items() if spec.examples is not None}
    validation_count = 0
    if model.config.train.folds == 1:
        validation_count = round(profile.sample_count * config["data"].get("validation", 0.15))
    augmented_inputs = []
    augmentation = config["data"].get("augment")
    if augmentation and not augmentation.get("features"):
        augmented_inputs = [name for name, spec in model.pipeline.ports.items() if len(spec.shape) > 1]
    training_count = max(1, profile.sample_count - validation_count)
    return estimate_duration(
        model, training_count, validation_count or profile.sample_count, augmented_inputs, examples
    )


def assemble_config(profile: DatasetProfile) -> PlainConfig:
    """Return a config with a backbone for each input of `profile` and a head for each output.

    The first input's recipe supplies the training options.
    """
    recipes = {name: _load_recipe(name, spec) for name, spec in profile.inputs.items()}
    main_recipe = next(iter(recipes.values()))
    config: PlainConfig = {"blocks": {}, "layers": []}
    feature_names = [_add_backbone(config, profile, name, recipe) for name, recipe in recipes.items()]
    head = main_recipe["head"]
    if len(recipes) > 1:
        join_recipe = fill_recipe("join", {"features": feature_names})
        config["layers"] += join_recipe["layers"]
        head = join_recipe["head"]
    _add_heads(config, head, profile.outputs)
    config |= {key: main_recipe[key] for key in ("optimizer", "train", "data") if key in main_recipe}
    _add_losses(config, profile.outputs, main_recipe.get("losses", {}))
    for spec in profile.inputs.values():
        if "pretrained" in spec.prefix_network:
            new_layers = _list_new_layers(config, spec.prefix_network["layers"])
            config["pretrained"] = spec.prefix_network["pretrained"] | {"new": new_layers}
    _fit_schedule_to_data(config["train"], main_recipe.get("budget"), profile.sample_count)
    return to_plain_data({key: value for key, value in config.items() if value})


def _load_recipe(input_name: str, spec: BackboneSpec) -> dict[str, Any]:
    """Return the filled recipe of `spec`, with the blocks and layers of the network that precedes it."""
    recipe = fill_recipe(spec.recipe, {"input": input_name, **spec.arguments})
    prefix = load_shipped_backbone(recipe["start"]) if "start" in recipe else spec.prefix_network
    blocks = prefix.get("blocks", {}) | recipe.get("blocks", {})
    layers = prefix.get("layers", []) + recipe.get("layers", [])
    return prefix | recipe | {"blocks": blocks, "layers": layers}


def _add_backbone(
    config: PlainConfig, profile: DatasetProfile, input_name: str, recipe: dict[str, Any]
) -> str:
    """Append one input's data layer and the layers of its `recipe`. Return the name of the last one."""
    has_several_inputs = len(profile.inputs) > 1
    data_options = make_data_layer_options(profile.inputs[input_name].tensor_spec)
    config["blocks"] |= recipe["blocks"]
    config["layers"].append({"name": input_name, "type": "data", **data_options})
    if has_several_inputs and recipe["layers"] and "pretrained" not in recipe:
        # A block keeps the recipes' layer names distinct.
        config["blocks"][f"from_{input_name}"] = {"layers": recipe["layers"]}
        config["layers"].append({"name": f"{input_name}_features", "block": f"from_{input_name}"})
    else:
        config["layers"] += recipe["layers"]
    last_layer = config["layers"][-1]
    feature_name = last_layer.get("name") or f"{input_name}_features"
    if has_several_inputs or len(profile.outputs) > 1:
        last_layer["name"] = feature_name
    return feature_name


def _add_heads(config: PlainConfig, head: dict[str, Any], proposals: dict[str, Proposal]) -> None:
    """Append a copy of the layer `head` for each output, each reading the current last layer."""
    feature_name = config["layers"][-1].get("name")
    for index, (name, proposal) in enumerate(proposals.items()):
        layer: dict[str, Any] = {"name": name}
        layer |= {key: proposal.size if value == "$outputs" else value for key, value in head.items()}
        if index > 0:
            layer["inputs"] = [feature_name]
        config["layers"].append(layer)


def _add_losses(
    config: PlainConfig, proposals: dict[str, Proposal], options_by_loss: dict[str, dict[str, Any]]
) -> None:
    """Set each output's loss and task. `options_by_loss` is the recipe's `losses`."""
    losses = {name: _add_loss_options(proposal.loss, options_by_loss) for name, proposal in proposals.items()}
    if len(proposals) > 1:
        config["outputs"] = {name: {"task": proposals[name].task, "loss": losses[name]} for name in proposals}
        return
    ((name, proposal),) = proposals.items()
    config["loss"] = losses[name]
    output_shape = (2, 2, proposal.size) if proposal.is_dense else (proposal.size,)
    loss = LOSSES.create(losses[name])
    loss.setup(output_shape, "float32")
    if proposal.task != select_task_type(loss.link, output_shape):  # otherwise the loss implies it
        config["data"] = config.get("data", {}) | {"task": proposal.task}


def _add_loss_options(loss: Any, options_by_loss: dict[str, dict[str, Any]]) -> Any:
    """Return the config of `loss` with the options for its type, also inside a sum of losses."""
    section = dict(Section.from_value(loss))
    section |= options_by_loss.get(section["type"], {})
    if "losses" in section:
        section["losses"] = [_add_loss_options(term, options_by_loss) for term in section["losses"]]
    return section if len(section) > 1 else section["type"]


def _list_new_layers(config: PlainConfig, pretrained_layers: list[dict[str, Any]]) -> list[str]:
    """Return the top-level layers and blocks of `config` that have parameters and are not pretrained."""
    network_config = load_config({key: config[key] for key in ("blocks", "layers")})
    names = dict.fromkeys(name.partition(".")[0] for name in Graph(network_config.layers).get_parameters())
    pretrained_names = {layer.get("name") for layer in pretrained_layers}
    return [name for name in names if name not in pretrained_names]


def _fit_schedule_to_data(train: dict[str, Any], budget: dict[str, Any] | None, sample_count: int) -> None:
    """Limit the folds in `train`, and set its epochs from the recipe's `budget` of steps and epochs."""
    if train.get("folds", 1) > 1:
        train["folds"] = min(train["folds"], max(1, sample_count // MIN_SAMPLES_PER_FOLD))
    if budget:
        min_epochs, max_epochs = budget["epochs"]
        steps_per_epoch = math.ceil(sample_count / train["batch_size"])
        train["epochs"] = min(max(round(budget["steps"] / steps_per_epoch), min_epochs), max_epochs)
