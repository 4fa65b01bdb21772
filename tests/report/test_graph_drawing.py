import itertools

import pytest

from minidl.config import load_config
from minidl.network import build_graph
from minidl.report.graph_drawing import lay_out_graph
from minidl.report.summary import _describe_layers


@pytest.mark.parametrize("name", ["vae", "unet", "resnet20", "mobilenet_v3"])
def test_every_layer_and_connection_is_drawn_without_overlap(name):
    config = load_config(name)
    drawing = lay_out_graph(_describe_layers(build_graph(config)))
    assert [box.name for box in drawing.boxes] == [layer["name"] for layer in config.layers]
    assert len(drawing.edges) == sum(len(layer.get("inputs", [0])) for layer in config.layers[1:])
    for first, second in itertools.combinations(drawing.boxes, 2):
        assert first.y != second.y or abs(first.x - second.x) > (first.width + second.width) / 2
    for box in drawing.boxes:
        assert box.width / 2 <= box.x <= drawing.width - box.width / 2
        assert all(source.y + source.height < box.y for source in box.inputs)


def test_check_shows_inputs_and_flops(cli):
    rows = {
        line.split()[0]: line for line in cli.run("check", "unet", "data=null").stdout.splitlines() if line
    }
    assert "up2.resize, down2.norm2.relu" in rows["up2.join"]
    assert f"{2 * 96 * 96 * 3 * 3 * 3 * 16:,}" in rows["down1.conv1"]
