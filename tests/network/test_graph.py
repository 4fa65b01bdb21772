import numpy as np
import pytest

import minidl
from minidl.config import load_config
from minidl.layers import TensorSpec
from minidl.layers.data import make_data_layer_options
from minidl.network import Graph

IMAGE = {"name": "image", "type": "data", "image_conf": {"channels": 3, "img_size": 9, "img_size_y": 7}}
ROW = {"type": "data", "size": 24}
TOKENS = {"name": "text", "type": "data", "token_conf": {"vocabulary": 5, "length": 4}}


def make_graph(layers):
    return Graph(load_config({"layers": list(layers)}).layers)


def infer_output_shape(*layers):
    return make_graph(layers).live_nodes[-1].shape


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        ({"type": "conv", "num_filters": 4, "filter_size": [3, 5]}, (5, 5, 4)),
        ({"type": "conv", "num_filters": 4, "filter_size": 4, "padding": "same"}, (7, 9, 4)),
        ({"type": "conv", "num_filters": 4, "filter_size": 3, "padding": "same", "stride": 2}, (4, 5, 4)),
        ({"type": "conv", "num_filters": 3, "filter_size": 3, "dilation": 2, "groups": 3}, (3, 5, 3)),
        (
            {"type": "conv_transpose", "num_filters": 2, "filter_size": 4, "stride": 2, "padding": 1},
            (14, 18, 2),
        ),
        ({"type": "pool", "size": 2}, (3, 4, 3)),
        ({"type": "pool", "size": 2, "ceil_mode": True}, (4, 5, 3)),
        ({"type": "pool", "size": 2, "padding": 1, "ceil_mode": True}, (4, 5, 3)),
        ({"type": "global_pool"}, (3,)),
        ({"type": "fc", "size": 5, "act": "relu"}, (5,)),
    ],
)
def test_output_shape_is_inferred(layer, shape):
    assert infer_output_shape(IMAGE, layer) == shape


def test_signal_keeps_one_spatial_axis():
    signal = {"type": "data", "signal_conf": {"channels": 2, "length": 20}}
    conv = {"type": "conv", "num_filters": 6, "filter_size": 5}
    graph = make_graph([signal, conv, {"type": "pool", "size": 4}])
    assert graph.live_nodes[-1].shape == (4, 6)
    assert graph.get_parameters()["conv_1.weight"].to_stored_layout().shape == (6, 2, 5)


def test_image_conf_reads_a_flat_input_in_channel_row_column_order():
    conf = {"channels": 2, "img_size": 4, "img_size_y": 3}
    model = minidl.build({"layers": [ROW, {"type": "pool", "size": 1, "image_conf": conf}]})
    x = np.arange(48, dtype=np.float32).reshape(2, 24)
    np.testing.assert_array_equal(model.forward(x), x.reshape(2, 2, 3, 4).transpose(0, 2, 3, 1))


def test_image_conf_does_not_reshape_an_image():
    layer = {"type": "pool", "size": 1, "image_conf": {"channels": 3, "img_size": 50}}
    assert infer_output_shape(IMAGE, layer) == (7, 9, 3)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([ROW, {"type": "pool", "size": 2}], "give it an image_conf"),
        ([ROW, {"type": "pool", "size": 2, "image_conf": {"channels": 2, "img_size": 4}}], "input has 24"),
        (
            [IMAGE, {"type": "pool", "size": 2, "image_conf": {"channels": 2}}],
            "2 channels, but 'image' has 3",
        ),
        ([IMAGE, {"type": "conv", "num_filters": 4, "filter_size": 8}], "height of 7"),
        ([IMAGE, {"type": "conv", "num_filters": 4, "filter_size": 1, "groups": 2}], "must divide"),
        ([IMAGE, {"type": "pool", "size": 2, "padding": 2}], "less than the size"),
        ([IMAGE, {"type": "relu", "inputs": ["imag"]}], "did you mean 'image'"),
        ([IMAGE, {"type": "relu", "inputs": ["image", "image"]}], "takes 1 input, not 2"),
        ([IMAGE, {"type": "relu", "inputs": []}], "not 0"),
        ([IMAGE, {"type": "relu", "name": "image"}], "has this name"),
        ([IMAGE, {"type": "fc", "size": 2, "act": "rleu"}], "did you mean 'relu'"),
        (
            [IMAGE, {"type": "fc", "size": 2}, {"type": "addto", "inputs": ["image", "fc_1"]}],
            r"same shape, not \(7, 9, 3\) and \(2,\)",
        ),
        ([TOKENS, {"type": "fc", "size": 2}], "'fc_1'.*'text' outputs tokens"),
        ([{"type": "relu"}], "'relu_1'.*must be a data layer"),
    ],
)
def test_invalid_layer_is_reported(layers, message):
    with pytest.raises(minidl.ConfigError, match=message):
        make_graph(layers)


def test_all_errors_are_reported_with_their_lines(tmp_path):
    path = tmp_path / "net.yaml"
    path.write_text(
        "layers:\n"
        "  - {name: row, type: data, size: 4}\n"
        "  - {type: fc, sise: 3}\n"
        "  - {type: relu}\n"
        "  - {name: head, type: pool, size: 2, inputs: [row]}\n"
    )
    with pytest.raises(minidl.ConfigError) as error_info:
        Graph(load_config(path).layers)
    first, second = error_info.value.messages
    assert "net.yaml:3" in first and "'size'" in first
    assert "net.yaml:5" in second and "'head'" in second


def test_unused_layer_is_an_error_unless_it_is_a_histogram():
    last = {"type": "fc", "size": 2, "inputs": ["data_1"]}
    with pytest.raises(minidl.ConfigError, match="'unused' feeds no output"):
        minidl.build({"layers": [ROW, {"name": "unused", "type": "fc", "size": 2}, last]})
    assert not minidl.build({"layers": [ROW, {"type": "histogram"}, last]}).graph.describe_unused_layers()


def test_memory_estimate_allocates_nothing():
    graph = make_graph([{"type": "data", "size": 10**6}, {"type": "fc", "size": 10**6}])
    assert graph.estimate_memory(1)["fc_1"] > 4 * 10**12


@pytest.mark.parametrize(
    "spec",
    [TensorSpec((3,)), TensorSpec((5, 2)), TensorSpec((4, 6, 1)), TensorSpec((7,), np.dtype(np.int32), 9)],
)
def test_data_layer_options_round_trip(spec):
    graph = Graph([{"name": "x", "type": "data", **make_data_layer_options(spec)}])
    assert graph.inputs["x"].tensor_spec == spec


def test_frozen_prefix_ends_at_a_trainable_or_random_layer():
    frozen = {"name": "backbone", "type": "fc", "size": 3, "frozen": True}
    for layer in ({"type": "dropout"}, {"type": "fc", "size": 3}):
        graph = make_graph([IMAGE, frozen, layer, {"type": "relu"}])
        assert graph.find_constant_nodes() == {"image", "backbone"}
        assert graph.find_constant_nodes(varying_inputs=["image"]) == set()
