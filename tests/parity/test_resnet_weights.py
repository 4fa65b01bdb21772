"""timm's weights, which are downloaded from the Hugging Face hub."""

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.nn import functional

import minidl
from minidl.hub import load_backbone


def run_reference_resnet(weights, x):
    """torchvision's forward pass, with the blocks inferred from the tensor names."""

    def apply_conv_and_norm(x, conv, norm, stride=1):
        filters = weights[f"{conv}.weight"]
        x = functional.conv2d(x, filters, stride=stride, padding=filters.shape[-1] // 2)
        keys = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(weights[f"{norm}.{key}"] for key in keys))

    x = functional.max_pool2d(apply_conv_and_norm(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in sorted({key[:8] for key in weights if key.startswith("layer")}):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        depth = 3 if f"{block}.conv3.weight" in weights else 2
        y = x
        for index in range(1, depth + 1):
            y = apply_conv_and_norm(
                y, f"{block}.conv{index}", f"{block}.bn{index}", stride if index == depth - 1 else 1
            )
            y = y.relu() if index < depth else y
        if f"{block}.downsample.0.weight" in weights:
            x = apply_conv_and_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + y).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_logits_and_preprocessing_match_timm(name):
    source = f"timm/{name}.a1_in1k"
    model = minidl.build(name, overrides=[f"pretrained.source={source}"])
    x = minidl.ops.bilinear(np.random.default_rng(0).standard_normal((2, 30, 30, 3), np.float32), 224)
    weights = load_file(hf_hub_download(source, "model.safetensors"))
    expected = run_reference_resnet(weights, torch.from_numpy(x).permute(0, 3, 1, 2))
    np.testing.assert_allclose(model.forward(x), expected, rtol=0, atol=1e-3)

    published = load_backbone(source)
    assert published.config == name
    assert published.layers[0]["image_conf"] == model.config.layers[0]["image_conf"]
    assert published.data.items() <= model.config.data.items()
