import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import minidl
from minidl import hub
from minidl.errors import UserError

PREPROCESSING = {
    "input_size": [3, 96, 128],
    "mean": [0.5] * 3,
    "std": [0.2] * 3,
    "crop_pct": 0.9,
    "interpolation": "bicubic",
}
RESNET = {"architecture": "resnet50", "pretrained_cfg": PREPROCESSING}
NETWORK = {"layers": [{"type": "data", "size": 1}, {"name": "fc", "type": "fc", "size": 1, "bias": False}]}


def write_model(directory, model_config):
    (directory / "config.json").write_text(json.dumps(model_config))
    save_file({"fc.weight": np.ones((1, 1), np.float32)}, directory / "model.safetensors")
    return str(directory)


def test_timm_model_provides_its_network_and_preprocessing(tmp_path):
    backbone = hub.load_backbone(write_model(tmp_path, RESNET))
    assert backbone.layers[0]["image_conf"] == {"channels": 3, "img_size": 128, "img_size_y": 96}
    assert backbone.input_size == 128
    assert backbone.data == {
        "mean": [127.5] * 3,
        "std": [51.0] * 3,
        "crop_fraction": 0.9,
        "interpolation": "bicubic",
    }
    model = minidl.build({"blocks": backbone.blocks, "layers": backbone.layers})
    assert model.forward(np.zeros((1, 96, 128, 3))).shape == (1, 2048)
    assert hub.get_download_size(backbone.pretrained["source"]) == 0


@pytest.mark.parametrize(
    "model_config", [RESNET, RESNET | {"architecture": "resnet18"}, {"model_type": "dinov2"}]
)
def test_feature_levels_match_the_network(tmp_path, model_config):
    backbone = hub.load_backbone(write_model(tmp_path, model_config))
    image = {"type": "data", "image_conf": {"channels": 3, "img_size": 224}}
    assert backbone.feature_levels
    for level in backbone.feature_levels:
        layers = [image, *backbone.get_layers(level.layer)]
        if level.block:
            layers.append({"block": level.block})
            assert backbone.patch_size == level.reduction
        model = minidl.build({"blocks": backbone.blocks, "layers": layers})
        side = 224 // level.reduction
        assert model.pipeline.output_shape == (side, side, level.channels)


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"model_args": {"act_layer": "silu"}}, "model_args"),
        ({"global_pool": "max"}, "global_pool"),
        ({"pretrained_cfg": PREPROCESSING | {"crop_mode": "squash"}}, "crop_mode"),
    ],
)
def test_variant_of_a_shipped_network_is_rejected(tmp_path, change, key):
    source = write_model(tmp_path, RESNET | change)
    with pytest.raises(UserError, match=f"its {key} is"):
        hub.load_backbone(source)
    with pytest.raises(UserError, match=f"its {key} is"):
        minidl.build(NETWORK | {"pretrained": source})
    assert minidl.build(NETWORK | {"pretrained": {"source": source, "adapted": True}}).values[0] == 1


@pytest.mark.parametrize(
    "model_config", [{"architecture": "vit_tiny"}, {"model_type": "bert", "num_hidden_layers": 24}, [], {}]
)
def test_unsupported_model_is_rejected_with_the_supported_ones(tmp_path, model_config):
    with pytest.raises(UserError, match=r"timm/resnet18.a1_in1k, .*facebook/dinov2-small, .*MiniLM-L6-v2"):
        hub.load_backbone(write_model(tmp_path, model_config))


def test_missing_file_is_not_requested_from_the_hub():
    with pytest.raises(UserError, match="does not exist"):
        minidl.build(NETWORK | {"pretrained": "directory/net.safetensors"})
