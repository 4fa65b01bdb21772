from pathlib import Path

import pytest

from minidl.config import load_config
from minidl.errors import ConfigError, UserError
from minidl.network import build_graph

DATA = {"name": "x", "type": "data", "size": 4}
DENSE = {"layers": [{"name": "fc", "type": "fc", "size": "$size"}]}


def expand_layers(blocks, *layers, overrides=()):
    return load_config({"blocks": blocks, "layers": [DATA, *layers]}, overrides).layers[1:]


def normalize_layers(layers):
    """Return `layers` with input indices instead of names, and without options that have default values."""
    indices = {layer["name"]: index for index, layer in enumerate(layers)}
    defaults = [("act", None), ("stride", 1), ("padding", 0)]
    normalized_layers = []
    for index, layer in enumerate(layers):
        options = {
            key: value for key, value in layer.items() if key != "name" and (key, value) not in defaults
        }
        options["inputs"] = [indices[name] for name in layer.get("inputs", [])] or [index - 1]
        normalized_layers.append(options)
    return normalized_layers


def test_resnet20_blocks_expand_to_the_explicit_network():
    expected = load_config(Path(__file__).parents[2] / "benchmarks/workloads/resnet20.yaml")
    assert normalize_layers(load_config("resnet20").layers) == normalize_layers(expected.layers)


def test_names_arguments_and_references_are_resolved():
    join = {"layers": [{"type": "addto", "inputs": ["input", "input_2"]}]}
    layers = expand_layers(
        {"dense": DENSE, "join": join},
        {"block": "dense", "name": "a", "size": 3, "repeat": 2, "first": {"size": 5}},
        {"block": "dense", "size": 2, "inputs": ["x"]},
        {"block": "join", "inputs": ["a", "a.0"]},
    )
    assert layers == [
        {"name": "a.0.fc", "type": "fc", "size": 5},
        {"name": "a.1.fc", "type": "fc", "size": 3},
        {"name": "dense_1.fc", "type": "fc", "size": 2, "inputs": ["x"]},
        {"name": "addto_1", "type": "addto", "inputs": ["a.1.fc", "a.0.fc"]},
    ]


def test_overrides_apply_to_block_arguments_and_to_expanded_layers():
    use = {"block": "dense", "name": "a", "size": 3}
    overrides = ["layers.a.repeat=2", "layers.a.size=7", "layers.a.1.fc.size=9"]
    assert [layer["size"] for layer in expand_layers({"dense": DENSE}, use, overrides=overrides)] == [7, 9]


EMPTY = {"layers": []}


@pytest.mark.parametrize(
    ("blocks", "use", "message"),
    [
        ({"dense": DENSE}, {"block": "dens"}, "did you mean 'dense'"),
        ({"dense": DENSE}, {"block": "dense"}, "'size' needs a value"),
        ({"dense": DENSE}, {"block": "dense", "size": 1, "sise": 1}, "did you mean 'size'"),
        ({"dense": DENSE}, {"block": "dense", "size": 1, "repeat": 10**9}, "limit of repeat"),
        ({"dense": DENSE}, {"block": "dense", "size": 1, "repeat": 2000}, "more than 2,000 layers"),
        ({"a": {"layers": [{"block": "a"}]}}, {"block": "a"}, "use itself"),
        (
            {"a": EMPTY, "b": {"layers": [{"block": "a", "repeat": 2000}]}},
            {"block": "b", "repeat": 2000},
            "100,000 values",
        ),
    ],
)
def test_invalid_block_use_is_reported(blocks, use, message):
    with pytest.raises(ConfigError, match=message):
        expand_layers(blocks, use)


@pytest.mark.parametrize("layer_type", ["addto", "multiply", "concat", "average"])
@pytest.mark.parametrize("is_last", [True, False])
def test_disabled_entry_passes_on_its_first_input(layer_type, is_last):
    layers = [
        {"name": "main", "type": "fc", "size": 4},
        {"name": "merged", "type": layer_type, "inputs": ["main", "input"], "when": "$enabled"},
    ]
    if not is_last:
        layers.append({"name": "last", "type": "relu"})
    blocks = {"unit": {"layers": layers}}
    use = {"name": "unit", "block": "unit", "enabled": False, "repeat": 2}
    head = {"name": "head", "type": "fc", "size": 2}
    graph = build_graph(load_config({"blocks": blocks, "layers": [DATA, use, head]}))
    for previous, node in zip(graph.nodes, graph.nodes[1:], strict=False):
        assert node.inputs == [previous.name]
    assert graph.resolve_layer_names("unit.1.merged") == ["unit.1.main"]


def test_disabled_entry_passes_on_the_first_input_of_its_block():
    blocks = {"join": {"layers": [{"type": "addto", "when": False}]}}
    side = {"name": "side", "type": "relu"}
    layers = expand_layers(blocks, side, {"block": "join", "inputs": ["x", "side"]}, {"type": "tanh"})
    assert layers[-1]["inputs"] == ["x"]


UNNAMED_BLOCKS = {
    "inner": {"layers": [{"type": "fc", "size": 3}, {"type": "relu"}]},
    "outer": {"layers": [{"name": "first", "type": "tanh"}, {"name": "nested", "block": "inner"}]},
}
UNNAMED_LAYERS = [DATA, {"name": "stage", "block": "outer", "repeat": 2}, {"type": "fc", "size": 2}]


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("fold_count", [1, 2])
def test_block_name_resolves_to_its_unnamed_layers(is_stored, fold_count):
    config = load_config({"blocks": UNNAMED_BLOCKS, "layers": UNNAMED_LAYERS, "train": {"folds": fold_count}})
    if is_stored:  # a run or a model file has the blocks expanded
        config = load_config(config.to_dict())
    graph = build_graph(config)
    first_copy = ["stage.0.first", "fc_1", "relu_1"]
    assert graph.resolve_layer_names("stage") == [*first_copy, "stage.1.first", "fc_2", "relu_2"]
    assert graph.resolve_layer_names("stage.0") == first_copy
    assert graph.resolve_layer_names("stage.1.nested") == ["fc_2", "relu_2"]
    with pytest.raises(UserError, match="'stag'; did you mean 'stage'"):
        graph.resolve_layer_names("stag")


@pytest.mark.parametrize("fold_count", [1, 2])
def test_block_name_can_be_an_output(fold_count):
    sections = {"outputs": {"stage": {}, "fc_3": {}}, "train": {"folds": fold_count}}
    graph = build_graph(load_config({"blocks": UNNAMED_BLOCKS, "layers": UNNAMED_LAYERS, **sections}))
    members = graph.get_member_nodes("stage").values()
    assert [(node.layer.type, node.shape) for node in members] == [("relu", (3,))] * fold_count


def test_enabled_block_takes_the_name_of_a_disabled_alternative():
    alternatives = [{"name": "body", "block": "dense", "size": 3, "when": flag} for flag in (False, True)]
    blocks = {"dense": DENSE, "unit": {"layers": alternatives}}
    graph = build_graph(load_config({"blocks": blocks, "layers": [DATA, {"name": "unit", "block": "unit"}]}))
    assert graph.resolve_layer_names("unit.body") == ["unit.body.fc"]
