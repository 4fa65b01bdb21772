import numpy as np

from minidl.config import load_config
from minidl.network import Ensemble, Network, build_graph

LAYERS = [
    {"name": "x", "type": "data", "size": 3},
    {"name": "backbone", "type": "fc", "size": 4, "frozen": True, "act": "relu"},
    {"name": "hidden", "type": "fc", "size": 4},
    {"name": "tied", "type": "fc", "size": 4, "weights_of": "hidden"},
    {"name": "y", "type": "fc", "size": 2},
]


def build_ensemble_graph(fold_count, **sections):
    return build_graph(load_config({"layers": LAYERS, "train": {"folds": fold_count}, **sections}))


def test_members_share_the_frozen_prefix_and_keep_the_stored_tensor_names():
    graph = build_ensemble_graph(2)
    weight_names = [name for name in graph.get_parameters() if name.endswith(".weight")]
    assert weight_names == [
        "backbone.weight",
        "hidden.weight",
        "fold1.y.weight",
        "fold2.hidden.weight",
        "fold2.y.weight",
    ]
    config_names = {graph.ensemble.get_config_name(name) for name in weight_names}
    assert config_names == {"backbone.weight", "hidden.weight", "y.weight"}
    assert graph["fold2.tied"].layer.weights_of == "fold2.hidden"


def test_output_is_the_mean_of_the_members():
    graph = build_ensemble_graph(3)
    members = graph.get_member_nodes("y")
    x = np.random.default_rng(0).standard_normal((4, 3))
    outputs = Network(graph, graph.outputs | members).forward({"x": x}, training=False).outputs
    first, second, third = (outputs[name] for name in members)
    assert not np.allclose(first, second)
    np.testing.assert_allclose(outputs["y"], (first + second + third) / 3, atol=1e-6)
    selected = graph.ensemble.select_out_of_fold(outputs, "y", np.array([2, 0, 1, 0]))
    np.testing.assert_array_equal(selected, [third[0], first[1], second[2], first[3]])


def test_model_without_folds_is_an_ensemble_of_one():
    graph = build_ensemble_graph(1)
    assert graph.get_member_nodes("y") == graph.outputs
    assert graph.ensemble.get_config_name("fold2.own_layer") == "fold2.own_layer"


def test_first_member_is_promoted_to_the_config_names():
    tensors = {"hidden.weight": 1, "fold1.y.weight": 2, "fold2.y.weight": 3}
    assert Ensemble.promote_first_member(tensors) == {"hidden.weight": 1, "y.weight": 2, "fold2.y.weight": 3}
