"""Creates models: `build` from a config, and `load` from a model file."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from minidl.api.pretrained import Pretrained, load_pretrained
from minidl.config import Config, Section, load_config
from minidl.config.loading import ConfigSource
from minidl.config.overrides import to_override_list
from minidl.data import SOURCES
from minidl.errors import ConfigError
from minidl.network import build_graph
from minidl.network.memory import require_memory
from minidl.report.monitor import select_monitored_layers
from minidl.serialization.model_file import read_model_file
from minidl.serialization.run_directory import RunDirectory
from minidl.tasks import METRICS, TASKS
from minidl.training.losses import LOSSES
from minidl.training.model import Model
from minidl.training.optimizers import OPTIMIZERS
from minidl.training.schedules import SCHEDULES
from minidl.utils.files import PathLike


def read_config(
    source: ConfigSource,
    overrides: Iterable[str] = (),
    allow_unused_layers: bool = False,
    data: dict[str, Any] | None = None,
) -> Config:
    """Load and validate a config from a file, a shipped name or a dict. One error lists all its problems.

    `overrides` are KEY=VALUE strings. `allow_unused_layers` is for runs that started before such layers were
    an error. `data` replaces the `data` section; if it is empty, that section is kept but not validated.
    """

    def validate_config(config: Config) -> list[str]:
        if data:
            config.data = Section(data)
        return _collect_errors(config, allow_unused_layers, validate_source=data != {})

    config = load_config(source, overrides, validate_config)
    if config.data and config.data.get("task") and not config.source.get("loss"):
        task_type = Section.from_value(config.data["task"])["type"]
        config.loss = Section.from_value(TASKS[task_type].loss)
    return config


def _collect_errors(config: Config, allow_unused_layers: bool, validate_source: bool) -> list[str]:
    """Create each component that `config` names, and return the messages of all errors."""
    validators: list[tuple[Callable[[Any], object], Any]] = []
    if config.layers:
        validators.append(
            (functools.partial(_validate_network, allow_unused_layers=allow_unused_layers), config)
        )
    validators += [
        (LOSSES.create, config.loss),
        (OPTIMIZERS.create, config.optimizer),
        (SCHEDULES.create, config.train.schedule),
        (SOURCES.create, config.data if validate_source else None),
        (_validate_pretrained, config.pretrained),
        (TASKS.create, config.data.get("task") if config.data else None),
    ]
    validators += [(LOSSES.create, output.loss) for output in config.outputs.values()]
    validators += [(TASKS.create, output.task) for output in config.outputs.values()]
    validators += [(METRICS.create, metric) for metric in config.train.metrics]

    messages = []
    for validate, section in validators:
        try:
            if section is not None:
                validate(section)
        except ConfigError as error:
            messages += error.messages
    return messages


def _validate_network(config: Config, allow_unused_layers: bool) -> None:
    graph = build_graph(config)
    select_monitored_layers(config, graph)
    messages = graph.describe_unused_layers()
    if messages and not allow_unused_layers:
        raise ConfigError(*messages)


def _validate_pretrained(section: Section) -> None:
    Pretrained.from_section(section, "pretrained")


def build(config: ConfigSource, seed: int | None = None, overrides: Iterable[str] = ()) -> Model:
    """Return a new model with random or pretrained weights. `seed` defaults to the config's `train.seed`."""
    overrides = to_override_list(overrides)
    if seed is not None:
        overrides = [*overrides, f"train.seed={seed}"]
    validated_config = read_config(config, overrides)
    require_memory(build_graph(validated_config), 1)
    model = Model(validated_config, validated_config.train.seed)
    if validated_config.pretrained:
        load_pretrained(model, validated_config.pretrained)
    return model


def load(run: PathLike, precision: str | None = None) -> Model:
    """Return the model in the model file `run`, or the best model of the run directory `run`.

    `precision` is float32, int16 or int8, and replaces that of every layer.
    """
    if precision is not None:
        Config.from_section(Section({"precision": precision}))
    path = Path(run)
    if path.is_dir():
        directory = RunDirectory(path)
        path = directory.best
        if not directory.best.exists() and directory.last.exists():  # stopped within its first epoch
            path = directory.last
    contents = read_model_file(path)
    if precision is not None:
        for model_file in filter(None, (contents, contents.validated)):
            for layer in model_file.description["config"]["layers"]:
                layer["precision"] = precision
    return Model.from_model_file(contents, path)
