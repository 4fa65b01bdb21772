from pathlib import Path

import numpy as np
import pytest

import minidl
from minidl.config import load_config
from minidl.config.loading import list_shipped_configs
from minidl.network import Graph

BENCHMARKS = sorted((Path(__file__).parents[2] / "benchmarks").glob("*/*.yaml"))
PATHS = [*list_shipped_configs().values(), *BENCHMARKS]


@pytest.mark.parametrize("path", PATHS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_config_builds_and_trains_one_step(path):
    model = minidl.build(path, overrides=["pretrained=null"])
    rng = np.random.default_rng(0)
    (input_node,) = model.graph.inputs.values()
    vocabulary = input_node.tensor_spec.vocabulary
    input_shape = (2, *input_node.shape)
    (output_name,) = model.pipeline.tasks
    shape = (2, *model.graph.outputs[output_name].shape)
    x = rng.integers(vocabulary, size=input_shape) if vocabulary else rng.standard_normal(input_shape)
    objective = model.objectives[output_name]
    y = rng.integers(shape[-1], size=shape[:-1]) if objective.loss.takes_labels else rng.random(shape)
    if objective.loss.type == "ctc":
        y = objective.loss.generate_targets(rng, 2)
    if objective.loss.type == "triplet":  # it needs a positive that is farther than a negative
        x, y = x[[0, 1, 0]], np.array([0, 0, 1])
    initial_values = model.values.copy()
    assert np.isfinite(model.train_batch(x, y))
    assert np.isfinite(model.forward(x, output_name)).all()
    for name, indices in model.network.slices.items():
        if name.endswith(".weight"):
            assert (model.values[indices] != initial_values[indices]).any(), name


@pytest.mark.parametrize(
    ("name", "count"), [("lenet", 431_080), ("smallnet", 149_674), ("alexnet", 60_965_224)]
)
def test_classic_network_has_its_published_parameter_count(name, count):
    assert (
        sum(parameter.size for parameter in Graph(load_config(name).layers).get_parameters().values())
        == count
    )
