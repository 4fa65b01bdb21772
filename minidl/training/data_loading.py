"""Loads the data that a config names, and sizes the config's layers to fit it."""

from minidl.config import Config
from minidl.data import SOURCES, Data, Pipeline, SplitAssignment, load_data
from minidl.data.source import InMemoryData
from minidl.errors import UserError
from minidl.layers.data import make_data_layer_options
from minidl.network import build_graph
from minidl.serialization.model_file import StoredSplit
from minidl.training.objective import (
    bind_pipeline,
    create_objectives,
    create_pipeline,
    list_inferred_outputs,
    require_matching_pipeline,
)


def load_config_data(
    config: Config,
    pipeline: Pipeline | None = None,
    in_memory: InMemoryData | None = None,
    stored_split: StoredSplit | None = None,
) -> Data:
    """Read and split the data of `config`, or `in_memory` in place of its files.

    To resume or evaluate a run, pass its fitted `pipeline` and its `stored_split`. Otherwise a new pipeline
    is fitted, and `config` receives the inferred data options and the layer sizes that depend on the data.
    """
    if config.data is None:
        raise UserError("the config has no `data` section; add one, such as `data: {type: digits}`")
    graph = build_graph(config)
    objectives = create_objectives(config, graph)
    for objective in objectives.values():
        objective.require_trainable()

    is_new_pipeline = pipeline is None
    inferred_outputs: tuple[str, ...] = ()
    if pipeline is None:
        pipeline = create_pipeline(config, graph, objectives)
        inferred_outputs = list_inferred_outputs(config, objectives)
    else:
        require_matching_pipeline(pipeline, graph)
    bind_pipeline(pipeline, graph, objectives)

    source = SOURCES.create(config.data)
    source.in_memory = in_memory
    takes_targets = any(objective.loss.takes_targets for objective in objectives.values())
    if not takes_targets and not pipeline.first_task.has_optional_labels():
        source.reconstruct = True  # so that the data needs no targets
    arrays, splits_csv = stored_split or StoredSplit()
    data = load_data(
        source,
        pipeline,
        config.train.seed,
        inferred_outputs,
        config.train.folds,
        assignment=SplitAssignment.from_arrays(arrays) if arrays else None,
        splits_csv=splits_csv,
    )
    if is_new_pipeline:
        config.data.update(data.inferred_options)
        resolve_layer_sizes(config, data.pipeline)
    return data


def resolve_layer_sizes(config: Config, pipeline: Pipeline) -> None:
    """Write the sizes that the fitted `pipeline` determines, such as a table's width, into the config."""
    for layer in config.layers:
        name = layer["name"]
        if name in pipeline.encoders:
            spec = pipeline.encoders[name].tensor_spec
            if spec.vocabulary or len(spec.shape) == 1:
                layer.update(make_data_layer_options(spec))
        elif name in pipeline.tasks:
            for key, value in pipeline.tasks[name].get_fitted_layer_options().items():
                if key in layer:
                    layer[key] = value
